"""Numbers and foreign text, as they are shown to people."""

from collections.abc import Callable
from typing import NamedTuple


class Wording(NamedTuple):
    """One gate's result, in words."""

    # One clause with the figure and its limit. Empty for a pass that is not worth a mention.
    finding: str
    # The minimum detectable effect.
    detectable: str = ""
    # Whole sentences that say what would mend it, where no command does.
    advice: str = ""

    @property
    def in_full(self) -> str:
        return f"{sentence(self.finding)} {self.advice}" if self.advice else self.finding


def sentence(text: str) -> str:
    """`text` with a full stop, unless it is empty or has one."""
    return text if not text or text.endswith((".", "?")) else f"{text}."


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
    """A build's equivalent bits. The ladder ends at 8, so more than that cannot be told apart."""
    if value is None:
        return "-"
    return "8+" if value >= 8 else f"{value:.1f}"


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
    """A run's start, to the second, so that two runs of one minute can be told apart."""
    return f"{started[:10]} {started[11:19]} UTC"


def count(number: float, noun: str) -> str:
    return f"{number:,.0f} {noun}{'' if number == 1 else 's'}"
