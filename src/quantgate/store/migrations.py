"""Opens the files of earlier releases, by bringing each up to today's format as it is loaded.

No other code knows which release wrote a file. Releases 0.1 and 0.2 both wrote version 1, and
0.2 added optional fields to it.

# Versions

Every file that quantgate reads back has a `format` and a `version`, and is written atomically or
appended to. Snapshots and results are at version 2, and the others at version 1. An older file is
migrated in memory, and left as it is on disk. A file from a newer release is named, and never
overwritten.
"""

import re
import shlex
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, TypeVar

from msgspec import Raw, json

from quantgate.config.sampling import MAX_LOGPROBS
from quantgate.data.stored import read_stored
from quantgate.engines.provenance import NOT_RECORDED
from quantgate.masking import hidden_text

T = TypeVar("T")
Json = dict[str, Any]
FormatName = Literal[
    "quantgate-reference",
    "quantgate-accepted",
    "quantgate-chat-accepted",
    "quantgate-production-accepted",
    "quantgate-task-reference",
    "quantgate-task-accepted",
    "quantgate-results",
]
# The version of each of those formats that is written today.
VERSION = 2


def read_migrated(path: Path, kind: type[T], name: FormatName) -> T:
    """Read a snapshot or a results file of any release as `kind`."""
    return read_stored(path, kind, name, VERSION, partial(_from_version_1, name))


def _from_version_1(name: FormatName, data: bytes) -> bytes:
    # A field that no step changes is never decoded: a reference may take gigabytes.
    fields = json.decode(data, type=dict[str, Raw])
    steps: dict[str, Callable[[Any], object]] = {"version": lambda _: VERSION}
    if name == "quantgate-results":
        steps["checks"] = lambda checks: [_check(check) for check in checks]
    else:
        steps["provenance"] = _provenance
    if name == "quantgate-accepted":
        steps["prompts"] = lambda prompts: [_accepted_prompt(prompt) for prompt in prompts]
    migrated = {key: step(json.decode(fields[key])) for key, step in steps.items() if key in fields}
    if name == "quantgate-results":  # Those releases let both through by default.
        migrated["allowed"] = ["inconclusive", "skipped"]
    return json.encode(fields | migrated)


def _provenance(old: dict[str, str]) -> dict[str, str]:
    """Neither release recorded what a build was made from.

    Release 0.1 hid fewer secrets, and recorded neither variables nor files.
    """
    if not old:
        return old
    unknown = {"source_weights": NOT_RECORDED}
    if old.pop("records", ""):
        return old | unknown
    unknown |= {"env": NOT_RECORDED, "file": NOT_RECORDED}
    return {key: hidden_text(key, value) for key, value in old.items()} | unknown


def _accepted_prompt(old: Json) -> Json:
    """Release 0.1 did not count the top logprobs. To assume fewer would let a run see less."""
    return {"top_logprobs": MAX_LOGPROBS if old["logprobs"] else 0, **old}


# The gates of version 1 that are now preconditions, and those that have been merged.
_PRECONDITIONS = ("error", "evidence", "quantized", "reported")
_MERGED_GATES = {
    "noise": "kl_regression",
    "baseline_score": "accuracy_drop",
    "metric_loss": "accuracy_drop",
    "metric_regression": "accuracy_regression",
    "speed_floor": "speed_limit",
    "slo_unmet": "speed_limit",
}
# Release 0.1 defined these otherwise, so its figures get names of their own.
_REDEFINED_METRICS = ("prefill_tokens_per_second", "decode_tokens_per_second")


def _check(old: Json) -> Json:
    """Version 1 kept in an untyped `details` what now has fields and a payload."""
    details, gates = old["details"], old.get("gates", [])
    new = old | {
        "gates": [_gate(gate) for gate in gates if gate["name"] not in _PRECONDITIONS],
        "problem": _problem(old, [gate for gate in gates if gate["name"] in _PRECONDITIONS]),
        "payload": _payload(old["kind"], details) if old["metrics"] else None,
        "provenance": _provenance(old["provenance"]),
        "remedy": "restore_logprobs" if "snapshot" in details else details.get("remedy"),
        "update": details.get("update"),
        # Each indented command followed its sentence.
        "next_steps": [
            {"text": text, "run": _invocation(command.strip())}
            for text, command in pairwise(details.get("next", []))
            if command.startswith(" ")
        ],
        "diagnosis": details if details.keys() & {"changed", "changed_tensors"} else None,
        "unused_template_kwargs": details.get("unused_template_kwargs", []),
    }
    if old["timing"] and not old["timing"].get("revisions"):
        new["metrics"] = {
            f"{name}_v1" if name in _REDEFINED_METRICS else name: value
            for name, value in old["metrics"].items()
        }
    return new


def _problem(old: Json, unmet: list[Json]) -> Json | None:
    details, first = old["details"], unmet[0]["details"] if unmet else {}
    if not unmet and old["verdict"] not in ("invalid", "skipped"):
        return None
    causes = {
        "skipped": old["verdict"] == "skipped",
        "engine": details.get("is_engine_error"),
        "lost_logprobs": "snapshot" in details,
        "reference": details.get("remedy") == "record_reference",
        "not_accepted": details.get("remedy") == "accept" and "message" in first,
    }
    return {
        "cause": next(filter(causes.get, causes), "input"),
        "message": first.get("message", old["reason"]),
        "log": details.get("error", []),
    }


def _gate(old: Json) -> Json:
    details, name = old["details"], old["name"]
    new = old | {"name": _MERGED_GATES.get(name, name), "metric": details.get("metric", "")}
    if "score" in details:
        new["basis"] = details | {
            "type": "score",
            "baseline": details["baseline_score"],
            "interval": old["interval"] or [None, None],
            "is_share": not name.startswith("metric_"),
        }
    elif name == "baseline_score":  # Its value was a score, which would now read as a drop.
        scores = {"score": old["value"], "baseline": old["value"], "p_value": 1.0}
        new |= {"value": None, "basis": details | scores | {"type": "score"}}
    return new


def _invocation(command: str) -> Json:
    found = re.fullmatch(r"(.*) -k ('[^']*'|\w+)", command)
    if not found:
        return {"command": command}
    return {"command": found[1], "tests": shlex.split(found[2])[0].split(" or ")}


def _payload(kind: str, details: Json) -> Json:
    """Most of the details have kept their names. Decoding ignores those that are left over."""
    payload = details | {"type": "pooled" if "drops" in details else kind}
    payload |= {"is_quick": "quick" in details, "group": details.get("metric") or ""}
    if "causes" in details:
        flips = {"fallen": details["fallen"], "is_binary": details["binary"]}
        payload["flips"] = details["causes"] | flips
    if "outputs" in details:
        payload["outputs"] = [[pair["prompt"], pair["output"]] for pair in details["outputs"]]
    if "level" in details:
        keys = ("table", "concurrency", "request_rate")
        payload["level"] = dict(zip(keys, details["level"], strict=True))
    return payload
