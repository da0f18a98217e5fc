"""`quantgate compare`: a paired comparison of two stored files or runs."""

import json
from argparse import ArgumentParser, Namespace
from contextlib import closing
from pathlib import Path
from typing import Any

from quantgate.accuracy.batch.compare import (
    NotComparable,
    Scores,
    check_evidence,
    graded_scores,
    mean_of_runs,
    read_scores,
    run_files,
)
from quantgate.accuracy.batch.greedy import compare_greedy, read_greedy
from quantgate.accuracy.batch.outputs import graded_rows, unfinished
from quantgate.accuracy.batch.runs import unchecked_note
from quantgate.accuracy.gates import Comparison, DropTest, compare_scores
from quantgate.cli import task_options
from quantgate.cli.arguments import say
from quantgate.data.records import Record
from quantgate.data.stored import refuse_overwriting
from quantgate.errors import InputError, nearest
from quantgate.files import write_atomic
from quantgate.report.figures import percent, printable
from quantgate.report.reasons import accuracy_wording
from quantgate.report.task_summary import flip_lines
from quantgate.verdicts.check import worst
from quantgate.verdicts.thresholds import Thresholds

_EXIT = {"fail": 1, "invalid": 2}
# The JSON result, and the lines for the terminal.
_Report = tuple[dict[str, Any], list[str]]


def main(parser: ArgumentParser, argv: list[str]) -> int:
    parser.epilog = "Exits with 1 on fail, and 2 on invalid or bad input."
    kinds = "graded rows, a folder of runs, greedy outputs or lm-eval's samples"
    parser.add_argument("reference", type=Path, metavar="REF", help=kinds)
    parser.add_argument("new", type=Path, metavar="NEW", help="the same kind as REF")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--out", type=Path, metavar="FILE", help="write the JSON here too")
    parser.add_argument("--label", help="names the comparison (default: NEW's name)")
    parser.add_argument("--strict", action="store_true", help="exit with 1 on inconclusive too")
    parser.add_argument("--task", metavar="NAME", help="grade the outputs as this task first")
    parser.add_argument(
        "--config", metavar="FILE", help="the matrix file, for [accuracy] and tasks"
    )
    parser.add_argument("--filter", help="lm-eval: only this filter (default: each)")
    parser.add_argument("--metric", help="lm-eval: the metric (default: its first)")
    task_options.add_for_grading(parser)
    parsed = parser.parse_args(argv)
    if parsed.out and parsed.out.resolve() in (parsed.reference.resolve(), parsed.new.resolve()):
        raise InputError(f"--out would overwrite {parsed.out}, which is being compared")
    if parsed.out:
        refuse_overwriting(parsed.out)
    label = parsed.label or parsed.new.stem
    try:
        result, lines = _greedy(parsed, label) or _paired(parsed, label)
    except NotComparable as error:
        result = {"label": label, "verdict": "invalid", "reason": str(error)}
        lines = [f"INVALID: {printable(str(error))}"]
    text = json.dumps(result, indent=1, allow_nan=False)
    if parsed.out:
        write_atomic(parsed.out, text + "\n")
    print(text if parsed.json else "\n".join(lines))
    verdict = result.get("verdict", "pass")
    return _EXIT.get(verdict, int(parsed.strict and verdict == "inconclusive"))


def _greedy(parsed: Namespace, label: str) -> _Report | None:
    reference, new = read_greedy(parsed.reference), read_greedy(parsed.new)
    if reference is None and new is None:
        return None
    if reference is None or new is None:
        raise NotComparable("only one of the two files holds greedy outputs")
    result = compare_greedy(reference, new, label)
    kept = percent(result["mean_prefix_kept"])
    lines = [f"{printable(label)}: {result['exact_match']} exact, {kept} of the text kept"]
    if "verdict" in result:
        lines.append(f"{result['verdict'].upper()}: {result['reason']}")
    return result, lines


def _paired(parsed: Namespace, label: str) -> _Report:
    reference, new = _read(parsed, parsed.reference), _read(parsed, parsed.new)
    if parsed.filter:
        if parsed.filter not in reference.keys() & new.keys():
            raise InputError(
                f"no filter {parsed.filter!r} in both. {nearest(parsed.filter, reference)}"
            )
    elif reference.keys() != new.keys():
        raise NotComparable("the two are not the same kind of file, or have different filters")
    test = DropTest(Thresholds.with_user_limits(task_options.matrix_file(parsed)[0].limits))
    results, lines = {}, []
    for name in [parsed.filter] if parsed.filter else sorted(reference):
        check_evidence(parsed.reference, reference[name], parsed.new, new[name])
        found = compare_scores(reference[name].by_id, new[name].by_id, test)
        results[name] = result = _as_json(found)
        where = f" ({printable(name)})" if name else ""
        lines.append(f"{found.gate.verdict.upper()}{where}: {result['reason']}")
        lines += flip_lines(found.causes, found.fallen, found.statistics.is_binary)
        lines.append(f"  could have seen: {result['could_see']}")
    verdict = worst(result["verdict"] for result in results.values())
    deciding = next(name for name, result in results.items() if result["verdict"] == verdict)
    filters = {"filter": deciding, "filters": results} if deciding else {}
    return {"label": label, **results[deciding], **filters}, lines


def _read(parsed: Namespace, path: Path) -> dict[str, Scores]:
    files = run_files(path, parsed.task) if path.is_dir() else [path]
    if not parsed.task and files == [path]:
        return read_scores(path, parsed.metric)
    runs = {}
    for file in files:
        name = parsed.task or file.name.rpartition("_run")[0]
        with closing(task_options.task_for_grading(parsed, name, file)) as task:
            rows = [
                Record(f"{file}, row {n}", row) for n, row in enumerate(graded_rows(task, file), 1)
            ]
        if problem := unfinished(file, len(rows)):
            raise NotComparable(problem)
        runs[file] = graded_scores(rows)
    if note := unchecked_note(files):
        say(printable(note))
    return {"": mean_of_runs(runs)}


def _as_json(found: Comparison) -> dict[str, Any]:
    statistics = found.statistics
    return {
        "verdict": found.gate.verdict,
        **accuracy_wording(found.gate)._asdict(),
        "n": statistics.n,
        "reference": statistics.reference,
        "new": statistics.new,
        "drop": statistics.drop,
        "interval": statistics.interval,
        "p_value": statistics.p_value,
        "test": statistics.test,
        "right_to_wrong": statistics.right_to_wrong,
        "wrong_to_right": statistics.wrong_to_right,
        "causes": found.causes,
        "fallen": found.fallen,
    }
