"""Terminal output: the summary at the end of a run, and the progress line."""

import shutil
import time
from collections.abc import Callable, Sequence

from rich.console import Console
from rich.table import Table as Grid
from rich.text import Text

from quantgate.core.payloads import SpeedPayload
from quantgate.core.results import Check
from quantgate.progress import duration
from quantgate.report.figures import printable, quoted
from quantgate.report.tables import (
    Table,
    accuracy_table,
    kl_legend,
    matrix_tables,
    serving_table,
    speed_legend,
)
from quantgate.report.tradeoff import tradeoffs

_COLOURS = {
    **dict.fromkeys(("pass", "caught", "quiet"), "green"),
    "measured": "default",
    **dict.fromkeys(("fail", "invalid", "false alarm", "error"), "red"),
}


def closing_lines(checks: Sequence[Check], colour: bool) -> list[str]:
    """The summary that ends a run: its tables, its notes, and each check that did not pass."""
    lines = [line for check in checks for line in _outputs(check)]
    for table in matrix_tables(checks):
        costs = [one for one in tradeoffs(checks) if one.is_cost and one.model == table.title]
        advice = [printable(one.advice) for one in costs]
        lines += [printable(table.title), *lines_of(table, colour), *advice, ""]
    for table in (serving_table(checks), accuracy_table(checks)):
        lines += [*lines_of(table, colour), ""] if table.rows else []
    if any(check.metrics.get("kl") is not None for check in checks):
        lines.append(printable(kl_legend(checks)))
    lines += filter(None, [speed_legend(checks)])
    if judged := [check for check in checks if check.could_see]:
        lines.append("Each check would reliably catch the following, and may miss less:")
        lines += [printable(f"  {c.variant}, {c.subject}: {c.could_see}") for c in judged]
    lines += dict.fromkeys(printable(note) for check in checks for note in check.notes)
    told: dict[tuple[str, str, str], list[str]] = {}
    for check in checks:
        if check.verdict != "pass" or check.update == "refused":
            told.setdefault((check.verdict, check.variant, check.reason), []).append(check.subject)
    for (verdict, variant, reason), kinds in told.items():
        lines.append(
            f"{verdict}: {variant}, {' and '.join(dict.fromkeys(kinds))}: {printable(reason)}"
        )
    return lines


def lines_of(table: Table, colour: bool) -> list[str]:
    rows = [[row.name, *(c.text or "-" for c in row.cells), row.outcome] for row in table.rows]
    return table_lines(table.heads, rows, colour)


def table_lines(heads: Sequence[str], rows: Sequence[Sequence[str]], colour: bool) -> list[str]:
    """Lay out a table, with words to the left and figures to the right. A verdict ends a row."""
    table = Grid(box=None, pad_edge=False, header_style="bold")
    for index, head in enumerate(heads):
        table.add_column(Text(head), justify="right" if 0 < index < len(heads) - 1 else "left")
    for *cells, verdict in rows:
        marked = Text(printable(verdict), style=_COLOURS.get(verdict.partition(":")[0], "yellow"))
        table.add_row(*(Text(printable(cell)) for cell in cells), marked)
    # Wide enough never to wrap or cut a figure, whatever a CI log claims its width to be.
    console = Console(
        width=1000, force_terminal=colour, color_system="standard" if colour else None
    )
    with console.capture() as captured:
        console.print(table)
    return [line.rstrip() for line in captured.get().splitlines()]


def _outputs(check: Check) -> list[str]:
    payload = check.payload_as(SpeedPayload)
    if not (payload and payload.outputs):
        return []
    lines = [f"{check.variant}, {check.workload}: the last round"]
    for prompt, output in payload.outputs:
        lines += [f"  prompt  {quoted(prompt)}", f"  output  {quoted(output)}"]
    return [*lines, ""]


_ERASE = "\r\x1b[K"


class Status:
    """The progress line of a terminal. Work that ends within two seconds shows nothing."""

    def __init__(self, write: Callable[[str], object], live: bool) -> None:
        self._emit, self._live = write, live
        self.showing = False
        self._start = self._due = 0.0
        self.clear()

    def __call__(self, status: str) -> None:
        now = time.monotonic()
        if now < self._due:
            return
        line = f"{printable(status)} ({duration(now - self._start)} so far)"
        if self._live:
            self._emit(_ERASE + line[-(shutil.get_terminal_size().columns - 1) :])
            self.showing = True
        else:
            self._emit(f"  {line}\n")
        # In a log, the lines of a long step get further apart, up to a minute.
        self._due = now + (0.5 if self._live else min(max(5.0, (now - self._start) / 10), 60.0))

    def say(self, text: str) -> None:
        """Write a line that stays, in place of the progress line."""
        self.clear()
        self._emit(f"{text}\n")

    def clear(self) -> None:
        """End one piece of work and start the clock for the next."""
        if self.showing:
            self._emit(_ERASE)
        self.showing = False
        self._start = time.monotonic()
        self._due = self._start + 2.0
