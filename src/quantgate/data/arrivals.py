"""Reads when each request of a serving log arrived, so that the log can be replayed."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from quantgate.errors import InputError

# In order of preference. `created` is OpenAI's, and `start_times` is that of `vllm bench`.
TIME_COLUMNS = (
    "arrival_time", "start_time", "start_times", "startTime", "timestamp", "timestamp_ms",
    "created_at", "created",
)  # fmt: skip
LONGEST_REPLAY_SECONDS = 3600
# In seconds since 1970 this is the year 5138, so a larger number is in smaller units.
_LATEST = 1e11
# A spreadsheet stores a date as days since 1900. These are the years 2009 to 2064.
_SPREADSHEET_DAYS = (40_000, 60_000)


def time_column(fields: Mapping[str, Any]) -> str:
    """The column that holds a row's time of arrival."""
    for name in TIME_COLUMNS:
        if fields.get(name) not in (None, ""):
            return name
    raise InputError('request_rate = "logged" needs a time in each row, such as `timestamp`')


def seconds_of(column: str, value: object, in_milliseconds: bool = False) -> float:
    """A time of arrival in seconds, from an ISO 8601 date and time or from a number."""
    text = str(value).strip()
    with suppress(ValueError):
        seconds = float(text) / (1000 if in_milliseconds or column.endswith("_ms") else 1)
        if math.isfinite(seconds) and seconds >= 0:
            while seconds > _LATEST:
                seconds /= 1000
            return seconds
    with suppress(ValueError):
        moment = datetime.fromisoformat(text)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    raise InputError(
        f"`{column}` must be a number of seconds or a time such as 2026-03-01T12:00:00.250, "
        f"not {text[:40]!r}"
    )


def schedule(times: Sequence[float], requests: int, file: str) -> list[float]:
    """Each time in seconds after the earliest. Refuses a log that cannot be replayed."""
    if len(times) < requests:
        raise InputError(
            f"{file} has only {len(times):,} requests to replay: set `requests` to that or less"
        )
    first = min(times)
    span = max(times) - first
    if not span:
        raise InputError(f"the first {requests:,} requests of {file} all have the same time")
    if _SPREADSHEET_DAYS[0] < first < _SPREADSHEET_DAYS[1] and span < 1:
        raise InputError(
            f"the times in {file}, such as {first:.5f}, look like a spreadsheet's dates in days. "
            "Write them as seconds, or as in 2026-03-01T12:00:00.250."
        )
    if span > LONGEST_REPLAY_SECONDS:
        raise InputError(
            f"the first {requests:,} requests of {file} span {span / 3600:,.1f} hours, and a round "
            "may last one. Lower `requests`, or if the times are in milliseconds, name their "
            "column `timestamp_ms`."
        )
    return [time - first for time in times]
