"""Opens the files of earlier releases, by bringing each up to today's format as it is loaded.

No other code knows which release wrote a file. Releases 0.1 and 0.2 both wrote version 1, and
0.2 added optional fields to it.
"""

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
Format = Literal[
    "quantgate-reference",
    "quantgate-accepted",
    "quantgate-task-reference",
    "quantgate-task-accepted",
    "quantgate-results",
]
# The version of each of those formats that is written today.
VERSION = 2


def read_migrated(path: Path, kind: type[T], name: Format) -> T:
    """Read a snapshot or a results file of any release as `kind`."""
    return read_stored(path, kind, name, VERSION, partial(_from_version_1, name))


def _from_version_1(name: Format, data: bytes) -> bytes:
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
    return json.encode(fields | migrated)


def _provenance(old: dict[str, str]) -> dict[str, str]:
    """Release 0.1 hid fewer secrets, and recorded neither variables nor files."""
    new = {key: hidden_text(key, value) for key, value in old.items() if key != "records"}
    if old and "records" not in old:
        new |= {"env": NOT_RECORDED, "file": NOT_RECORDED}
    return new


def _accepted_prompt(old: Json) -> Json:
    """Release 0.1 did not count the top logprobs. To assume fewer would let a run see less."""
    return {"top_logprobs": MAX_LOGPROBS if old["logprobs"] else 0, **old}


# The gates of version 1 that are now preconditions, and those that have been merged.
_PRECONDITIONS = {
    "error": "input",
    "evidence": "lost_logprobs",
    "quantized": "input",
    "reported": "input",
}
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
    details, gates = old.get("details", {}), old.get("gates", [])
    payloads = {"drift": _drift_payload, "accuracy": _accuracy_payload, "speed": _speed_payload}
    new = old | {
        "gates": [_gate(gate) for gate in gates if gate["name"] not in _PRECONDITIONS],
        "problem": _problem(old, details),
        "payload": payloads[old["kind"]](details),
        "provenance": _provenance(old.get("provenance", {})),
        "remedy": details.get("remedy"),
        "update": details.get("update"),
        "next_steps": _next_steps(details.get("next", [])),
        "unused_template_kwargs": details.get("unused_template_kwargs", []),
    }
    if "changed" in details:
        new["diagnosis"] = {"changed": details["changed"], "is_damaged": details["is_damaged"]}
    if old.get("timing") and "revisions" not in old["timing"]:
        new["metrics"] = {
            f"{name}_v1" if name in _REDEFINED_METRICS else name: value
            for name, value in old["metrics"].items()
        }
    return new


def _problem(old: Json, details: Json) -> Json | None:
    names = [gate["name"] for gate in old.get("gates", []) if gate["name"] in _PRECONDITIONS]
    if not names and old["verdict"] not in ("invalid", "skipped"):
        return None
    cause = _PRECONDITIONS[names[0]] if names else "input"
    if old["verdict"] == "skipped":
        cause = "skipped"
    elif details.get("is_engine_error"):
        cause = "engine"
    elif details.get("remedy") == "record_reference":
        cause = "reference"
    messages = (g["details"].get("message") for g in old.get("gates", []) if g["name"] == "error")
    message = next(messages, None) or old["reason"]
    return {"cause": cause, "message": message, "log": details.get("error", [])}


def _gate(old: Json) -> Json:
    details = old.get("details", {})
    basis = None
    if "score" in details:
        basis = {
            "type": "score",
            "score": details["score"],
            "baseline": details["baseline_score"],
            "p_value": details["p_value"],
            "interval": old["interval"] or [None, None],
            "is_share": not old["name"].startswith("metric_"),
        }
    elif "accepted_kl" in details:
        basis = {"type": "kl", "kl": details["kl"], "accepted_kl": details["accepted_kl"]}
    elif "against" in details:
        basis = {"type": "pairs", "against": details["against"]}
    return old | {
        "name": _MERGED_GATES.get(old["name"], old["name"]),
        "metric": details.get("metric", ""),
        "ruined": details.get("broken_prompts", 0),
        "basis": basis,
    }


def _next_steps(lines: list[str]) -> list[Json]:
    """Each indented command followed its sentence."""
    return [
        {"text": text, "run": {"command": command.strip()}}
        for text, command in pairwise(lines)
        if command.startswith(" ")
    ]


def _kept(details: Json, *keys: str) -> Json:
    return {key: details[key] for key in keys if details.get(key) is not None}


def _drift_payload(details: Json) -> Json:
    return {
        "type": "drift",
        "is_quick": details.get("quick", False),
        **_kept(details, "kl_by_tag", "prompts_listed", "more_listed", "left_out", "forgotten"),
    }


def _accuracy_payload(details: Json) -> Json:
    if "drops" in details:
        return {"type": "pooled", "drops": details["drops"], "members": details["members"]}
    payload = {
        "type": "accuracy",
        "group": details.get("metric") or "",
        **_kept(details, "outputs_in", "task_notes", "runs", "reference_items", "accepted_items"),
    }
    if "causes" in details:
        flips = {"fallen": details["fallen"], "is_binary": details["binary"]}
        payload["flips"] = details["causes"] | flips
    return payload


def _speed_payload(details: Json) -> Json:
    payload = {
        "type": "speed",
        "outputs": [[pair["prompt"], pair["output"]] for pair in details.get("outputs", [])],
        **_kept(details, "round_seconds", "slo_share", "sweep", "confirmations", "yardstick"),
    }
    if "level" in details:
        keys = ("table", "concurrency", "request_rate")
        payload["level"] = dict(zip(keys, details["level"], strict=True))
    return payload
