"""Numbers and foreign text, as they are shown to people."""

from collections.abc import Sequence
from typing import NamedTuple


class Wording(NamedTuple):
    """One gate, in words."""

    # Why it got its verdict. Empty for a pass that is not worth a mention.
    reason: str
    # Its minimum detectable effect.
    could_see: str = ""


def printable(text: str) -> str:
    """`text` on one line, with nothing left in it that a terminal would act on."""
    keep = "\u200c\u200d"  # Joiners are part of Indic and Arabic spelling.
    return "".join(c if c.isprintable() or c in keep else repr(c)[1:-1] for c in text)


def quoted(text: str) -> str:
    return f'"{printable(text)}"'


def rate(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}"


def whole(value: float | None) -> str:
    return "-" if value is None else f"{value:,.0f}"


def request_rate(value: float | None) -> str:
    return rate(value) if value is None or value >= 10 else f"{value:.2f}"


def milliseconds(seconds: float | None) -> str:
    return rate(None if seconds is None else seconds * 1000)


def times(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}x"


def percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.1%}"


def nats(value: float | None) -> str:
    return "-" if value is None else f"{value:.4f}"


def size(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value / 2**30:.2f} GiB" if value >= 2**30 else f"{value / 2**20:.0f} MiB"


def when(started: str) -> str:
    return f"{started[:10]} {started[11:16]} UTC"


def count(number: float, noun: str) -> str:
    return f"{number:,.0f} {noun}{'' if number == 1 else 's'}"


def some(names: Sequence[str], separator: str = ", ", most: int = 3) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return separator.join(names[:most]) + more
