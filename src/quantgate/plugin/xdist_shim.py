"""The only code that touches xdist's privates. `tests/plugin/test_shims.py` checks what it uses.

Every pytest run imports this module, so it imports nothing but pytest.
"""

from collections.abc import Callable
from typing import Any

import pytest

# xdist's `WorkerController`: the controller's handle on one worker.
Node = Any
# pytest's options under which it only lists things.
_LISTINGS = (
    *("help", "version", "markers", "cacheshow", "collectonly"),
    *("showfixtures", "show_fixtures_per_test", "setuponly", "setupplan"),
)


def is_worker(config: pytest.Config) -> bool:
    return hasattr(config, "workerinput")


def keeps_results(config: pytest.Config) -> bool:
    """Whether this process writes `results.json`: it is no worker, and is meant to run tests."""
    parsed = (config.option, getattr(config, "known_args_namespace", None))
    is_listing = any(getattr(one, name, False) for one in parsed for name in _LISTINGS)
    return not is_worker(config) and not is_listing


def open_channel(node: Node, answer: Callable[[tuple[Any, ...]], object]) -> None:
    """Give a worker a line to this process. `answer` runs in xdist's receiving thread."""
    channel, spec = node.gateway.newchannel(), node.gateway.spec
    channel.setcallback(lambda message: channel.send(answer(message)))
    node.workerinput["quantgate"] = (channel, bool(not spec.popen or spec.chdir))


def worker_channel(config: pytest.Config) -> tuple[Any, bool]:
    """The worker's end of the line, and whether it may be on another host."""
    return config.workerinput["quantgate"]  # type: ignore[attr-defined,no-any-return]


def worker_name(node: Node) -> str:
    return str(node.gateway.id)


def worker_place(node: Node) -> str:
    """Where a worker runs. A crashed worker and the one that replaces it share this."""
    return str(node.gateway.spec)


def replace_scheduler(config: pytest.Config, make: Callable[[int], Any]) -> None:
    """Schedule by `make(workers)`. `pytest_xdist_make_scheduler` is called too early for that."""
    session = _session(config)
    scheduler = make(len(session.nodemanager.specs))
    for node in session.sched.nodes:
        scheduler.add_node(node)
    session.sched = scheduler


def is_stopping(config: pytest.Config) -> bool:
    return bool(_session(config).shouldstop or _session(config)._summary_report)


def _session(config: pytest.Config) -> Any:
    return config.pluginmanager.get_plugin("dsession")
