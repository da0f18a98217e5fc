"""Numbers and foreign text, as they are shown to people."""

from collections.abc import Callable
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


def _or_dash(form: str) -> Callable[[float | None], str]:
    """A function that formats a figure, and gives a dash for a missing one."""
    return lambda value: "-" if value is None else form.format(value)


whole = _or_dash("{:,.0f}")
hundredths = _or_dash("{:.2f}")
times = _or_dash("{:.2f}x")
percent = _or_dash("{:.1%}")
nats = _or_dash("{:.4f}")


def equivalent_bits(value: float | None) -> str:
    """A place on the ladder, which ends at 8 bits."""
    if value is None:
        return "-"
    return "8+ bits" if value >= 8 else f"{value:.1f} bits"


def rate(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}"


def request_rate(value: float | None) -> str:
    return rate(value) if value is None or value >= 10 else f"{value:.2f}"


def price(value: float | None) -> str:
    """In the user's own currency, to three figures."""
    return rate(value) if value is None or value >= 10 else f"{value:#.3g}"


def milliseconds(seconds: float | None) -> str:
    return rate(None if seconds is None else seconds * 1000)


def size(value: float | None) -> str:
    if value is None:
        return "-"
    if value < 2**20:
        return f"{value / 2**10:.0f} KiB"
    return f"{value / 2**30:.2f} GiB" if value >= 2**30 else f"{value / 2**20:.0f} MiB"


def when(started: str) -> str:
    return f"{started[:10]} {started[11:16]} UTC"


def count(number: float, noun: str) -> str:
    return f"{number:,.0f} {noun}{'' if number == 1 else 's'}"
