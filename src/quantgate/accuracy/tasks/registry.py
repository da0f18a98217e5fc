"""The tasks by kind. Each is imported when it is used, which keeps `score` quick to start."""

import pkgutil

from quantgate.accuracy.tasks.base import Task
from quantgate.config.task_spec import TaskSpec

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
    task: Task = pkgutil.resolve_name(
        f"quantgate.accuracy.tasks.{spec.kind}:{_CLASSES[spec.kind]}"
    )(spec)
    return task
