"""Accuracy and speed checks without pytest: on bare scores, or on a project's matrix."""

from msgspec import structs

import quantgate
from quantgate.accuracy.gates import TaskMeasurement, compare_task
from quantgate.accuracy.scores import ItemScores, TaskScores
from quantgate.core.rule import decide, worst
from quantgate.core.thresholds import Thresholds
from quantgate.store.snapshots import WorkloadFingerprint
from support.data import write_rows

SIZES = {"a": 200, "b": 200, "c": 200}
# Four items of each task: 2 points, with p = 0.06 alone.
A_LITTLE = {"wrong": [1000 * task + n for task in range(3) for n in range(4)]}


def overall(gates):
    return worst(decide(gate).verdict for gate in gates)


def run_checks(project, kind, **options):
    """The checks of one run. The project's journal then holds that run alone."""
    (project.path / "journal").write_text("")
    return quantgate.run(kinds=[kind], **options).checks


def right(count, wrong=()):
    """Scores of 1, but for the items in `wrong`."""
    return [float(n not in wrong) for n in range(count)]


def items(scores, part=""):
    """An item for each score, which is a number or a mapping of metrics."""
    found = []
    for n, score in enumerate(scores):
        item = ItemScores(f"{part}{n}", "", [], ["scored"], part=part)
        fields = {"metrics": score} if isinstance(score, dict) else {"scores": [score]}
        found.append(structs.replace(item, **fields))
    return found


def stored(scores):
    return TaskScores(WorkloadFingerprint(1, "", {}, {}), None, {}, scores)


def task_gates(reference, now, accepted=None, thresholds=None, is_reference=False, **measured):
    """The decided gates of one task. Each side is a list of items."""
    compared = compare_task(
        TaskMeasurement(now, **measured),
        stored(reference),
        accepted and stored(accepted),
        thresholds or Thresholds(),
        is_reference,
    )
    return [decide(one.gate) for one in compared.deciding]


def configure_tasks(project, nf4, sizes=SIZES, others=(), **tables):
    """A matrix of tasks of these sizes, on bf16, on nf4 with these arguments and on `others`."""
    for task, (name, size) in enumerate(sizes.items()):
        terms = range(1000 * task, 1000 * task + size)
        rows = [{"question": f"{n}+7?", "answer": f"#### {n + 7}"} for n in terms]
        write_rows(project.path / f"{name}.jsonl", rows)
    builds = {"bf16": {}, "nf4": nf4, **{name: {} for name in others}}
    tasks = [{"name": n, "task": "gsm8k", "data": f"{n}.jsonl", "max_tokens": 24} for n in sizes]
    project.configure(
        [{"engine": "solver", "quantization": q, "args": args} for q, args in builds.items()],
        **{"tasks": tasks, "drift": [], "throughput": [], **tables},
    )
