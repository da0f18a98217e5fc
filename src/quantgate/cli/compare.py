"""`quantgate compare`: a paired comparison of two stored files or runs.

# Details

Rows are paired by `problem_id`. The verdict is `invalid` if the ids differ or repeat, a row has an
error, over half of the reference's answers are empty, a meta file has lost its rows, the sampling
or `max_tokens` differ, or NEW has fewer sampled runs than REF. `--json` gives `verdict`, `n`,
`right_to_wrong`, `wrong_to_right`, `p_value`, `drop`, `interval` and `causes`, which counts the
outcomes of the items that changed.

Files from different graders are both graded again, or compared with a warning if they lack their
outputs. Runs whose prompts differ get a warning too.

Folders that lm-eval wrote with `--log_samples` are paired by task, and judged as one group. Every
metric and filter is compared, in the direction that lm-eval's results file states or else in its
usual one. `metric` names the one that decided.

Harmless noise changes greedy text, so comparing greedy outputs catches only a collapse. It is
`fail` if over half of the answers have become empty or chrF++ is under 10, and `inconclusive` if
under a quarter begin with the same word.
"""

import json
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

from quantgate.accuracy.batch.compare import (
    NotPaired,
    Scores,
    check_evidence,
    check_same_sampling,
    graded_scores,
    mean_of_runs,
    read_graded,
    run_files,
)
from quantgate.accuracy.batch.greedy import compare_greedy, read_greedy
from quantgate.accuracy.batch.outputs import (
    Peers,
    graded_rows,
    reference_answers,
    stored_settings,
    unchecked_note,
    unfinished,
)
from quantgate.accuracy.batch.samples import MetricChoice, is_samples, read_samples
from quantgate.accuracy.gates import compare_tables, length_ratio
from quantgate.cli import arguments
from quantgate.cli.arguments import say
from quantgate.core.thresholds import Thresholds
from quantgate.data.records import Record
from quantgate.errors import InputError
from quantgate.ownership import Output
from quantgate.report.comparison import Report, greedy_report, paired_report
from quantgate.report.figures import printable


def main(parser: ArgumentParser, argv: list[str]) -> int:
    parser.epilog = "Exits with 1 on fail or inconclusive, and 2 on invalid or bad input."
    kinds = "graded rows, a folder of runs, greedy outputs, or a file or folder of lm-eval samples"
    parser.add_argument("reference", type=Path, metavar="REF", help=kinds)
    parser.add_argument("new", type=Path, metavar="NEW", help="the same kind as REF")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--out", type=Path, metavar="FILE", help="write the JSON here too")
    parser.add_argument("--label", help="names the comparison (default: NEW's name)")
    parser.add_argument(
        "--allow-inconclusive", action="store_true", help="exit with 0 on an inconclusive verdict"
    )
    parser.add_argument("--strict", action="store_true", help="override --allow-inconclusive")
    parser.add_argument("--task", metavar="NAME", help="grade the outputs as this task first")
    parser.add_argument("--config", metavar="FILE", help="the matrix, for [accuracy] and tasks")
    parser.add_argument("--filter", help="lm-eval: only this filter (default: each)")
    parser.add_argument("--metric", help="lm-eval: only this metric (default: each)")
    arguments.add_for_grading(parser)
    parsed = parser.parse_args(argv)
    if parsed.out and parsed.out.resolve() in (parsed.reference.resolve(), parsed.new.resolve()):
        raise InputError(f"--out would overwrite {parsed.out}, which is being compared")
    if parsed.out:
        Output.COMPARISON.check_replaceable(parsed.out)
        Output.COMPARISON.discard(parsed.out)  # After an error, it would be taken for this one.
    label = parsed.label or parsed.new.stem
    try:
        verdict, result, lines = _greedy(parsed, label) or _paired(parsed)
    except NotPaired as error:
        verdict, result = "invalid", {"verdict": "invalid", "reason": str(error)}
        lines = [f"INVALID: {printable(str(error))}"]
    text = json.dumps({"label": label, **result}, indent=1, allow_nan=False)
    if parsed.out:
        Output.COMPARISON.write(parsed.out, text + "\n")
    print(text if parsed.json else "\n".join(lines))
    if verdict == "inconclusive" and parsed.allow_inconclusive and not parsed.strict:
        return 0
    return {"pass": 0, "invalid": 2}.get(verdict, 1)


def _greedy(parsed: Namespace, label: str) -> Report | None:
    reference, new = read_greedy(parsed.reference), read_greedy(parsed.new)
    if reference is None and new is None:
        return None
    if reference is None or new is None:
        raise NotPaired("only one of the two files holds greedy outputs")
    check_same_sampling(stored_settings(parsed.reference), stored_settings(parsed.new))
    return greedy_report(compare_greedy(reference, new), label)


def _paired(parsed: Namespace) -> Report:
    notes: list[str] = []
    reference, new = _read(parsed, notes)
    check_evidence(parsed.reference, reference, parsed.new, new)
    matrix = arguments.matrix_file(parsed)[0]
    own = (table.get("max_drop") for table in matrix.tasks if table.get("name") == parsed.task)
    thresholds = Thresholds.of(matrix.limits).with_max_drop(
        next(own, None) if parsed.task else None
    )
    if len({*reference.table.parts.values()}) > 1:  # Many tasks are many chances of a false alarm.
        level = max(matrix.false_alarms, thresholds.alpha)
        thresholds = replace(thresholds, levels={"accuracy": level})
    for table in (reference.table, new.table):
        table.lower_is_better = reference.table.lower_is_better | new.table.lower_is_better
    if unjudged := sorted(reference.unjudged):
        notes.append(f"Not compared, as an item has no score of its own: {', '.join(unjudged)}.")
    report = paired_report(
        compare_tables(reference.table, new.table, thresholds),
        length_ratio(reference.table, new.table),
        reference.table.lower_is_better,
    )
    for note in notes:
        say(printable(note))
    if notes:
        report.json["notes"] = notes
    return report


def _read(parsed: Namespace, notes: list[str]) -> Sequence[Scores]:
    """The reference's scores, and the new ones."""
    paths, choice = (parsed.reference, parsed.new), MetricChoice(parsed.metric, parsed.filter)
    kinds = {*map(is_samples, paths)}
    if kinds == {True}:
        return [read_samples(path, choice, notes.append) for path in paths]
    if len(kinds) > 1:
        for path in (path for path in paths if path.is_file() and not is_samples(path)):
            read_graded(path)  # If it is empty or broken, that is the better message.
        raise NotPaired("only one of the two holds lm-eval's samples")
    sides = _own_scores(parsed, notes)
    for path, side in zip(paths, sides, strict=True):
        names = side.table.metrics
        kept = {name: column for name, column in names.items() if choice.includes(name)}
        if not kept:
            has = f"has {', '.join(names)}" if any(names) else "has only one score"
            raise InputError(f"--metric and --filter choose nothing in {path}, which {has}")
        side.table.metrics = kept
    if len({*filter(None, (side.settings.get("prompts") for side in sides))}) > 1:
        notes.append("The two were given different prompts, so a difference may be the prompts'.")
    return sides


def _own_scores(parsed: Namespace, notes: list[str]) -> Sequence[Scores]:
    """Of two files of graded rows, or two folders of runs."""
    paths = parsed.reference, parsed.new
    if parsed.task or any(map(Path.is_dir, paths)):
        return _graded_now(parsed, parsed.task, notes)
    sides = [*map(read_graded, paths)]
    graders = sides[0].graders | sides[1].graders
    if len(graders) == 1:
        return sides
    named = " and ".join(sorted(repr(one) if one else "one that is not named" for one in graders))
    with suppress(InputError):  # The rows may lack their outputs.
        again = _graded_now(parsed, max(graders).rpartition(" ")[0], notes)
        notes.append(f"The files were graded by {named}, so both were graded again.")
        return again
    notes.append(
        f"The files were graded by {named}, so a difference may be the graders'. To rule that "
        "out, compare the outputs with --task."
    )
    return sides


def _graded_now(parsed: Namespace, task_name: str | None, notes: list[str]) -> list[Scores]:
    """Both sides' outputs, by one grader."""
    paths = parsed.reference, parsed.new
    sides = [run_files(path, task_name) if path.is_dir() else [path] for path in paths]
    references: dict[str, str] = {}
    found, peers = [], Peers([*sides[0], *sides[1]])
    for path, files in zip(paths, sides, strict=True):
        if path.is_file() and not task_name:
            found.append(read_graded(path))
            continue
        runs = {}
        for file in files:
            name = task_name or file.name.rpartition("_run")[0]
            with closing(arguments.task_for_grading(parsed, name, file)) as task:
                if file == sides[0][0]:
                    references = reference_answers(task, file)
                graded = graded_rows(task, file, peers, references)
                rows = [Record(f"{file}, row {n}", row) for n, row in enumerate(graded, 1)]
            if problem := unfinished(file, len(rows)):
                raise NotPaired(problem)
            runs[file] = graded_scores(rows)
        notes += filter(None, [unchecked_note(files)])
        found.append(mean_of_runs(runs))
    return found
