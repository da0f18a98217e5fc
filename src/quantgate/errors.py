"""The errors that users can act on. They are shown as a message, without a traceback."""

import difflib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from quantgate.masking import masked


class QuantgateError(Exception):
    """The first line of the message names the cause; later lines add detail."""

    # If it stopped an engine's load: the weights, if they had been found by then.
    weights: Path | None = None

    def __init__(self, *args: object) -> None:
        # A message may quote a setting, an engine or a server.
        super().__init__(*masked(args))

    @property
    def headline(self) -> str:
        """The first line of the message."""
        return str(self).partition("\n")[0]


class InputError(QuantgateError):
    """A file, an option or a request is wrong. It makes a check `invalid`."""


class ReferenceUnusable(InputError):
    """The reference snapshot is missing, damaged or stale. Recording it again is the remedy."""


class SnapshotLost(ReferenceUnusable):
    """A snapshot that was recorded is missing or damaged, so nothing can be compared with it."""


class EngineError(QuantgateError):
    """An engine crashed, hung, or gave an unusable answer. It makes a check `invalid`."""


class Unsupported(QuantgateError):
    """This machine or engine cannot run the build. It makes a check `skipped`."""


@contextmanager
def trying_to(action: str, advice: str = "") -> Iterator[None]:
    """Turn an `OSError` into an `InputError` that says "cannot ACTION", and why."""
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot {action}: {error.strerror}{advice and f'. {advice}'}") from None


@contextmanager
def located(place: object, *unless: type[InputError]) -> Iterator[None]:
    """Put `place` before the message of an `InputError`, unless it is of one of the given types."""
    try:
        yield
    except unless:
        raise
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


def some(names: Sequence[str], separator: str = ", ", most: int = 3) -> str:
    """The first few of `names` for a message, and how many more there are."""
    if len(names) <= most + 1:  # The last name says more than "and 1 more" would.
        return separator.join(names)
    return f"{separator.join(names[:most])} and {len(names) - most} more"


def nearest(word: str, known: Iterable[str]) -> str:
    """A sentence that suggests the closest known word, or lists them all."""
    choices = sorted(known)
    close = difflib.get_close_matches(word.lower(), choices, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"Choose from: {', '.join(choices)}."


def missing_extra(module: str, extra: str | None, python: str | None = None) -> Unsupported:
    """The one-line error for an optional dependency; `python` is a variant's own interpreter."""
    if python:
        return Unsupported(f"{module} is not installed in {python}: install it there")
    package = f"'pytest-quantgate[{extra}]'" if extra else module
    return Unsupported(f"{module} is not installed: pip install {package}")
