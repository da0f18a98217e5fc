"""Ranks what may have caused a failure, from what differs between the snapshot and this run.

# Suspects

A red check lists its possible causes, the likeliest first. That takes no further load. The kinds
are:

- `weights`: a tensor that changed, and by about how much. If most did, that is one suspect, beside
  any that changed five times more than the median.
- `layer`: the first block that differs from the snapshot by more than noise, or an earlier one
  if all before it repeat exactly.
- `files`: a tokenizer file, a chat template, remote code, or a key of a small config file.
- `config`, `argument`, `version`, `device`: a key, with its old and new value.
- `environment`: one of the build's `env`, or an inherited variable such as `VLLM_*`, `NCCL_*` or
  `CUBLAS_*`. Ports and visible devices are left out.

A tensor in the first block that changed comes first. A block deep in the model comes before any
setting, since a setting of the whole model shows in the first layer. Batch sizes and other harmless
arguments come last, unless the speed failed.

The old checkpoint need not exist, because a drift snapshot keeps a fingerprint of each tensor: a
checksum, its norm, and eight random projections of up to 262,144 values. So any change is seen, but
its size is a rough estimate unless it is one of scale. A changed tensor alone fails nothing, and
gets a note.
"""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from msgspec import structs

from quantgate.checkpoints.fingerprints import TensorChange, changed_tensors
from quantgate.checkpoints.processor import PROCESSOR_FILES
from quantgate.core.payloads import (
    LAYER_NUMBER,
    BlockShift,
    DriftPayload,
    HistoryBasis,
    decoder_blocks,
    first_beyond,
    layer_of,
)
from quantgate.core.results import Check, Diagnosis, Suspect, SuspectKind
from quantgate.core.rule import RED
from quantgate.core.speeds import MACHINE
from quantgate.engines import host
from quantgate.engines.engine import Engine
from quantgate.engines.registry import engine_spec
from quantgate.errors import InputError, QuantgateError, some
from quantgate.report.drift import block_change
from quantgate.report.speed import gpu_state
from quantgate.speed.prediction import MOST_SENSITIVE
from quantgate.store.snapshots import UNSET, Setup, changed_values

_Ranked = tuple[int, Suspect]
_TENSORS_NAMED = 5
# Among many changed tensors, one stands out if it changed this many times as much as the median.
_OUTLIER = 5
# This share of its noise is more than one kernel that does not repeat itself moves a block by.
_CLEAR_MOVE = 0.5
# A machine that takes this much longer than usual is a suspect.
_SLOW_MACHINE = 0.1
# A fingerprint's own rounding is of this size.
_LEAST_SIZE = 1e-3
# By the start of a provenance key: its kind, and its rank if the outputs or if the speed failed.
_KINDS: dict[str, tuple[SuspectKind, int, int]] = {
    "adapter": ("weights", 95, 50),
    "config": ("config", 70, 50),
    "chat_template_kwargs": ("argument", 68, 30),
    "arg": ("argument", 65, 68),
    "env": ("environment", 60, 64),
    "version": ("version", 58, 66),
    "device": ("device", 55, 70),
    "device_type": ("device", 56, 70),
    # These four follow from something else.
    "dtype": ("argument", 50, 60),
    "quantization": ("weights", 50, 60),
    "kernels": ("weights", 50, 60),
    "setting": ("argument", 15, 55),
    # The gates send their own token ids and sampling settings, whatever these files say.
    "file": ("files", 30, 20),
    "checkpoint": ("weights", 10, 10),
    "revision": ("weights", 10, 10),
}
# Ranks on the same scale as those above. The highest is the first suspect.
_HARMLESS, _SYMPTOM, _WEIGHTS, _LOCATED, _CONFIRMED, _CERTAIN = 20, 45, 80, 85, 90, 100


class Tensors(NamedTuple):
    changes: Sequence[TensorChange]
    # Of all that the checkpoint now has.
    names: Sequence[str]


def diagnosed(
    check: Check, engine: Engine, before: Mapping[str, str], setups: Iterable[Setup]
) -> Check:
    """`check`, with what changed since its baseline, and if it is red, with its suspects.

    That takes no further load. `before` is the provenance that it was compared with. `setups` come
    from the variant's drift snapshots, and stand in for that if the check had none.
    """
    with suppress(QuantgateError):  # The verdict stands without a diagnosis.
        if check.verdict in RED:
            return _with_suspects(check, engine, before, list(setups))
        # The prompts may never reach a tensor, such as a rare expert's.
        if check.kind == "drift" and check.gates and before and not check.update:
            tensors = _tensors(engine, before, engine.provenance, setups)
            if isinstance(tensors, Tensors) and tensors.changes:
                most = [str(_tensor(one)) for one in tensors.changes[:3]]
                found = Diagnosis(changed_tensors=len(tensors.changes), most_changed=most)
                return structs.replace(check, diagnosis=found)
    return check


def _with_suspects(
    check: Check, engine: Engine, before: Mapping[str, str], setups: Sequence[Setup]
) -> Check:
    if not before and setups and (check.kind != "speed" or not check.ran):
        before = setups[0].provenance
    weights, now = engine.known_setup()
    if "device" not in now:  # It did not load, so much of it is unknown.
        now = {**_unknown(before, weights is not None), **_installed(engine, before), **now}
    tensors = _tensors(engine, before, now, setups)
    is_damaged = isinstance(tensors, InputError)
    if isinstance(tensors, Tensors) and not check.ran:
        is_damaged = any(one.how in ("not finite", "removed") for one in tensors.changes)
    diagnosis = Diagnosis(
        changed=changed_values(before, now) if before else None,
        has_loaded=engine.has_loaded,
        is_damaged=is_damaged,
    )
    suspects = rank_suspects(check, before, now, tensors)
    return structs.replace(check, suspects=suspects, diagnosis=diagnosis)


def _tensors(
    engine: Engine, before: Mapping[str, str], now: Mapping[str, str], setups: Iterable[Setup]
) -> Tensors | InputError | None:
    """The tensors that changed. None if the weights did not, or no snapshot has fingerprints."""
    if before.get("weights") == now.get("weights"):
        return None
    same = (s.tensors for s in setups if s.provenance.get("weights") == before.get("weights"))
    old = next(filter(None, same), {})
    new = engine.fingerprints() if old else {}
    if not new:
        return None
    if isinstance(new, InputError):
        return new
    return Tensors(changed_tensors(old, new), [name for name in new if not name.endswith(".*")])


def _unknown(before: Mapping[str, str], has_weights: bool) -> dict[str, str]:
    """The part of `before` that cannot be compared for a variant that did not load."""
    known = ["arg", "env", "chat_template_kwargs", "checkpoint"]
    if has_weights:
        known += ["config", "adapter"]
    return {key: value for key, value in before.items() if key.partition(".")[0] not in known}


def _installed(engine: Engine, before: Mapping[str, str]) -> dict[str, str]:
    """The versions that have changed, if the variant runs in this interpreter."""
    names = [key.removeprefix("version.") for key in before if key.startswith("version.")]
    found = {} if engine.variant.python else host.versions(*names)
    return {
        f"version.{name}": version
        for name, version in found.items()
        if version.partition("+")[0] != before[f"version.{name}"].partition("+")[0]
    }


def rank_suspects(
    check: Check,
    before: Mapping[str, str],
    now: Mapping[str, str],
    tensors: Tensors | InputError | None,
) -> list[Suspect]:
    """What may have caused a failure, the likeliest first.

    `before` and `now` are provenances. `tensors` is None if the snapshot has no fingerprints.
    """
    changed = changed_values(before, now) if before else {}
    block = _first_block(check.blocks)
    ranked = [*_served_files(check), *_odd_matrices(check), *_settings(check, changed)]
    ranked += _machine(check)
    if "weights" in changed:
        weights = _weights(tensors, changed["weights"], block, check.blocks)
        ranked += [(rank // 3 if check.kind == "speed" else rank, one) for rank, one in weights]
    if "block_error" in check.failed_gates:
        ranked += map(_far_from_peer, [one for one in check.blocks if one.is_beyond][:1])
    elif block:
        ranked.append(_layer(block, check.blocks))
    return [suspect for _, suspect in sorted(ranked, key=lambda entry: -entry[0])]


def _machine(check: Check) -> Iterator[_Ranked]:
    """A slow machine is a suspect: the gate allows for it, but may have allowed too little."""
    timed = [g for g in check.gates if g.verdict != "pass" and g.metric != "peak_memory_bytes"]
    if timed and (state := gpu_state(check)):
        yield _CONFIRMED, Suspect("device", MACHINE, state)
    for basis in [gate.basis for gate in timed if isinstance(gate.basis, HistoryBasis)][:1]:
        could_explain = (1 + basis.machine) ** MOST_SENSITIVE >= 1 + basis.measured
        if basis.machine >= _SLOW_MACHINE and could_explain:
            evidence = f"it ran at {1 / (1 + basis.machine):.2f}x its usual speed"
            yield _SYMPTOM, Suspect("device", MACHINE, evidence)


def _first_block(blocks: Sequence[BlockShift]) -> BlockShift | None:
    """The first beyond its noise, or an earlier one at which an exact repeat clearly ends."""
    beyond = first_beyond(blocks)
    moved = next((block for block in blocks if block.has_moved), None)
    if moved and _is_past_first_layer(moved, blocks) and moved.excess > _CLEAR_MOVE:
        return moved
    return beyond


def _is_past_first_layer(block: BlockShift, blocks: Sequence[BlockShift]) -> bool:
    first, own = ((_stack(one.name), layer_of(one.name)) for one in (blocks[0], block))
    return own != first


def _layer(block: BlockShift, blocks: Sequence[BlockShift]) -> _Ranked:
    lead = "the first block that differs from the snapshot by more than noise"
    if not block.is_beyond:
        lead = "the first block whose output changed at all"
    # A setting of the whole model shows in the first layer, and is then the better answer.
    rank = _LOCATED if _is_past_first_layer(block, blocks) else _SYMPTOM
    return rank, Suspect("layer", block.name, f"{lead}: {block_change(block)}")


def _far_from_peer(block: BlockShift) -> _Ranked:
    evidence = (
        f"the first block with a large error: its output is {block.distance:.0%} off the "
        f"reference's and {block.gain:.2f} times its size, where plain rounding is "
        f"{block.noise:.0%} off"
    )
    return _LOCATED, Suspect("layer", block.name, evidence)


def _odd_matrices(check: Check) -> Iterator[_Ranked]:
    payload = check.payload_as(DriftPayload)
    for one in payload.odd_matrices if payload else ():
        evidence = (
            f"its weights are {_share(one.error)} off the model's, where quantization explains "
            f"{_share(one.expected)}"
        )
        yield _CONFIRMED, Suspect("weights", one.name, evidence)


def _served_files(check: Check) -> Iterator[_Ranked]:
    payload = check.payload_as(DriftPayload)
    for one in payload.failing_files if payload else ():
        where = one.where or one.subject.replace("_", " ")
        evidence = f"unlike the model's in {where}: {one.before or 'readable'} -> {one.after}"
        yield _CERTAIN, Suspect("files", one.file, evidence)


def _settings(check: Check, changed: Mapping[str, tuple[str, str]]) -> Iterator[_Ranked]:
    spec = engine_spec(check.engine)
    harmless = {name for change in spec.harmless_changes.values() for name in change({})}
    harmless = harmless.union(spec.capacity_arguments) - {"device", "base_url", "server"}
    is_incomparable = check.cause == "reference"
    arguments = [values for key, values in changed.items() if key.startswith("arg.")]
    is_lora_moved = UNSET in changed.get("adapter.weights", ())
    for key, (old, new) in changed.items():
        section, _, name = key.partition(".")
        is_echo = section in ("setting", "dtype") and any(new == value for _, value in arguments)
        # An adapter that has come or gone is one suspect, whatever settings it has.
        is_echo |= section == "adapter" and name not in ("", "weights") and is_lora_moved
        if section not in _KINDS or is_echo:
            continue
        kind, rank, speed_rank = _KINDS[section]
        if check.kind == "speed":
            rank = speed_rank
        elif is_incomparable and section in ("file", "chat_template_kwargs"):
            rank = _CONFIRMED
        elif section == "file" and name.startswith(PROCESSOR_FILES):
            rank = _WEIGHTS  # Each engine prepares images by these files.
        elif section == "arg" and name in harmless:
            rank = _HARMLESS
        is_bare = name and section not in ("setting", "chat_template_kwargs", "adapter")
        where = name if is_bare else key
        yield rank, Suspect(kind, where, f"changed from {old} to {new}")


def _weights(
    tensors: Tensors | InputError | None,
    hashes: tuple[str, str],
    block: BlockShift | None,
    blocks: Sequence[BlockShift],
) -> Iterator[_Ranked]:
    if tensors is None:
        evidence = "their hash went from {} to {}, and the snapshot does not list their tensors"
        yield _WEIGHTS, Suspect("weights", "the weight files", evidence.format(*hashes))
        return
    if isinstance(tensors, InputError):
        yield _CERTAIN, Suspect("weights", "the weight files", str(tensors))
        return
    changes, count = tensors.changes, len(tensors.names)
    if not changes:
        evidence = "they were written again, and every tensor is as it was"
        yield 0, Suspect("weights", "the weight files", evidence)
        return

    decoder = decoder_blocks([one.name for one in blocks])
    blocks = [one for one in blocks if one.name in decoder]
    stack = _decoder_stack(tensors.names, blocks)
    moved = {layer_of(one.name) for one in blocks if one.has_moved}

    def rank(change: TensorChange) -> int:
        layer = layer_of(change.name)
        if block and block.name not in decoder:  # The fault is in a tower or a projector.
            is_in_block = f"{block.name.rpartition('.')[2]}." in change.name
            nearness = (layer == layer_of(block.name)) + is_in_block
            return _SYMPTOM if _stack(change.name) == stack else _CONFIRMED + nearness
        if layer is not None and blocks and _stack(change.name) != stack:
            return _HARMLESS  # Text runs through no tower and no draft head.
        if change.how == "not finite":
            return _CERTAIN
        if block is None:  # If no block moved, what comes after them is likeliest.
            return _CONFIRMED if blocks and layer is None else _WEIGHTS
        first = layer_of(block.name) or 0
        if layer is None:
            return _WEIGHTS
        if layer > first or layer not in moved:
            return _SYMPTOM
        is_in_block = layer == first and f".{block.name.rpartition('.')[2]}." in change.name
        return _CONFIRMED + (layer == first) + is_in_block

    named = sorted(changes, key=lambda change: -rank(change))
    if 2 * len(changes) > count > 2 * _TENSORS_NAMED:
        median = statistics.median(change.size for change in changes)
        evidence = f"{len(changes):,} of {count:,} changed, by a median of {_share(median)}"
        yield _WEIGHTS, Suspect("weights", "most tensors", f"{evidence}, as after quantizing again")
        named = [change for change in changes if change.size > _OUTLIER * median]
        yield from ((_CONFIRMED, _tensor(change)) for change in named[:_TENSORS_NAMED])
        return
    yield from ((rank(change), _tensor(change)) for change in named[:_TENSORS_NAMED])
    if rest := named[_TENSORS_NAMED:]:
        evidence = f"they changed too, {rest[0].name} among them"
        yield _HARMLESS, Suspect("weights", f"{len(rest):,} more tensors", evidence)


def _stack(name: str) -> str:
    return LAYER_NUMBER.split(name)[0]


def _decoder_stack(names: Sequence[str], blocks: Sequence[BlockShift]) -> str | None:
    """How the names of the traced layers' tensors start. An engine has its own names for them."""
    layers: dict[str, set[int]] = defaultdict(set)
    for name in names:
        layer = layer_of(name)
        if layer is not None:
            layers[_stack(name)].add(layer)
    traced = {layer_of(block.name) for block in blocks}
    words = {*_stack(blocks[0].name).split(".")} if blocks else set()

    def fit(stack: str) -> tuple[bool, int]:
        return traced <= layers[stack], -len(words ^ {*stack.split(".")})

    return max(layers, key=fit, default=None)


def _tensor(change: TensorChange) -> Suspect:
    share = _share(change.size)
    moved = f"it changed by about {share} of its old norm"
    evidence = {
        "added": "it is new",
        "removed": "it is gone",
        "zeroed": "it is now all zeros",
        "not finite": "it now holds a NaN or an infinity",
        "changed": f"about {share} of its bytes changed" if change.packed else moved,
    }[change.how]
    if change.size < _LEAST_SIZE:
        evidence = "some of its values changed, too few to tell by how much"
    if change.norm_ratio is not None and abs(change.norm_ratio - 1) >= 0.01:
        evidence += f", and its norm is {change.norm_ratio:.3g} times as large"
    if change.experts:
        evidence += (
            f", in {len(change.experts)} experts ({some([*map(str, change.experts)], most=8)})"
        )
    return Suspect("weights", change.name, evidence)


def _share(size: float) -> str:
    return f"{size:.0%}" if size >= 0.01 else f"{100 * size:.1g}%"
