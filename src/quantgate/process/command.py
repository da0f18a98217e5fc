"""Running a tool to its end."""

import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from quantgate.errors import EngineError
from quantgate.process.group import ProcessGroup
from quantgate.process.logs import exit_reason, explain
from quantgate.progress import Progress, ticking


def run_command(
    command: Sequence[str],
    doing: str,
    log: Path,
    env: Mapping[str, str],
    timeout: float,
    progress: Progress,
) -> None:
    group = ProcessGroup(command, log, env)
    try:
        with ticking(progress, doing):
            status = group.process.wait(timeout)
    except subprocess.TimeoutExpired:
        raise EngineError(explain(f"{doing} took over {timeout:g} s", log)) from None
    finally:
        group.close()
    if status:
        raise EngineError(explain(f"{doing}: the tool {exit_reason(status)}", log))
