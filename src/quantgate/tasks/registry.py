"""The tasks by kind. Each is imported when it is used, which keeps `score` quick to start."""

import pkgutil

from quantgate.matrix.task_spec import TaskSpec
from quantgate.tasks.base import Task

_CLASSES = {
    "gsm8k": "Gsm8k",
    "math500": "Math500",
    "gpqa": "Gpqa",
    "translation": "Translation",
    "health_literacy": "HealthLiteracy",
    "greedy": "Greedy",
    "own": "OwnTask",
}


def make_task(spec: TaskSpec) -> Task:
    task: Task = pkgutil.resolve_name(f"quantgate.tasks.{spec.kind}:{_CLASSES[spec.kind]}")(spec)
    return task
