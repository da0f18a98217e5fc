"""A fingerprint of each tensor in a checkpoint, to tell later which ones changed and by how much.

It is a checksum of the tensor's bytes, its norm, and a few random projections of a sample of its
values. Files are streamed, and what was found is cached until the file changes. Snapshots store
these fingerprints, so the sampling and the projections must never change.
"""

import base64
import hashlib
import json
import math
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from quantgate.checkpoints.declared import safetensors_header
from quantgate.checkpoints.gguf import shards
from quantgate.errors import InputError
from quantgate.files import read_json_object, remembered
from quantgate.progress import Progress, ticking

# By tensor, its fingerprint in base64. Experts are pooled: see `_pooled`.
Fingerprints = dict[str, str]
Decode = Callable[[NDArray[np.uint8]], NDArray[Any]]

# The sample is `_SPANS` spans of `_SPAN` values each. A span holds whole blocks of any GGUF type.
_SPANS, _SPAN, _PROJECTIONS = 1024, 256, 8
_SPANS_PER_READ = 8192
_STORED = np.dtype(
    [("checksum", "<u4"), ("norm", "<f4"), ("projections", "<f2", _PROJECTIONS), ("packed", "?")]
)
_NUMBERS = {
    "F64": "<f8",
    "F32": "<f4",
    "F16": "<f2",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
    "I8": "i1",
}
# The bank, the number and the rest of the name, of a tensor in a list within a layer.
_EXPERT = re.compile(r"(.*?\.\d+\..+?)\.(\d+)\.(.+)")
_MOST_EXPERTS_UNPOOLED = 4


class TensorFingerprint(NamedTuple):
    checksum: int
    norm: float
    projections: NDArray[np.float64]
    # Whether its values are packed or of an unknown type, so that its bytes stand in for them.
    packed: bool

    def encode(self) -> str:
        row = (self.checksum, self.norm, self.projections / (self.norm or 1), self.packed)
        return base64.b64encode(np.array(row, _STORED).tobytes()).decode()

    @classmethod
    def decode(cls, text: str) -> Self:
        [row] = np.frombuffer(base64.b64decode(text), _STORED)
        norm = float(row["norm"])
        projections = row["projections"].astype(float) * (norm if math.isfinite(norm) else 0)
        return cls(int(row["checksum"]), norm, projections, bool(row["packed"]))


class TensorChange(NamedTuple):
    name: str
    # "changed", "added", "removed", "zeroed", or "not finite" for a new NaN or infinity.
    how: str
    # An estimate: the norm of the difference over the old norm, or if packed, the share of bytes.
    size: float = 1.0
    norm_ratio: float | None = None
    packed: bool = False
    # For a name with `*`: the numbers of the experts that changed.
    experts: tuple[int, ...] = ()


def fingerprints(checkpoint: Path, progress: Progress) -> Fingerprints:
    """Fingerprint each tensor of a safetensors folder or GGUF file. Damage raises `InputError`."""
    found: Fingerprints = {}
    for file in _loaded_files(checkpoint) if checkpoint.is_dir() else shards(checkpoint):
        with ticking(progress, f"fingerprinting the tensors in {file.name}"):
            found |= json.loads(remembered("tensors", [file], partial(_read, file)))
    return _pooled(found)


def _loaded_files(folder: Path) -> list[Path]:
    """The weight files that an engine loads, without any backup that lies beside them."""
    if (folder / "model.safetensors").exists():
        return [folder / "model.safetensors"]
    listed = read_json_object(folder / "model.safetensors.index.json").get("weight_map")
    names = sorted({*map(str, listed.values())}) if isinstance(listed, dict) else []
    return [folder / name for name in names] or sorted(folder.glob("*.safetensors"))


def changed_tensors(before: Mapping[str, str], after: Mapping[str, str]) -> list[TensorChange]:
    """Compare the tensor fingerprints of two checkpoints. The largest change comes first."""
    found = []
    for name in {**before, **after}:
        if before.get(name) == after.get(name) or name.endswith(".*"):
            continue
        if name in before and name in after:
            with suppress(ValueError):  # A fingerprint that was edited says nothing.
                found += _changes(name, before, after)
        else:
            found.append(TensorChange(name, "added" if name in after else "removed"))
    return sorted(found, key=lambda change: -change.size)


def _changes(name: str, before: Mapping[str, str], after: Mapping[str, str]) -> list[TensorChange]:
    old, new = TensorFingerprint.decode(before[name]), TensorFingerprint.decode(after[name])
    if old.checksum == new.checksum:
        return []
    bank, is_pool, _ = name.partition(".*.")
    experts: tuple[int, ...] = ()
    share = 1.0
    if is_pool:
        old_sums = np.frombuffer(base64.b64decode(before.get(f"{bank}.*", "")), "<u2")
        new_sums = np.frombuffer(base64.b64decode(after.get(f"{bank}.*", "")), "<u2")
        experts = tuple(np.flatnonzero(old_sums != new_sums).tolist())
        share = len(experts) / len(old_sums) if experts else 1.0
        if len(experts) == 1:
            name, experts = name.replace(".*.", f".{experts[0]}."), ()
    if math.isfinite(old.norm) and not math.isfinite(new.norm):
        return [TensorChange(name, "not finite", math.inf, experts=experts)]
    if new.norm == 0 < old.norm:
        return [TensorChange(name, "zeroed", experts=experts)]
    if not 0 < old.norm < math.inf or old.packed != new.packed:
        return [TensorChange(name, "changed", experts=experts)]
    # The change in norm is known exactly, so only the change in direction is estimated.
    growth = new.norm / old.norm
    turn = float(np.mean((new.projections / (new.norm or 1) - old.projections / old.norm) ** 2))
    squares = ((growth - 1) ** 2 + growth * turn) / share
    if new.packed:  # Two bytes that differ stand for two independent numbers.
        return [TensorChange(name, "changed", min(squares / 2, 1.0), None, True, experts)]
    ratio = math.sqrt(max(1 + (growth**2 - 1) / share, 0.0))
    size = min(max(math.sqrt(squares), abs(ratio - 1)), ratio + 1)
    return [TensorChange(name, "changed", size, ratio, False, experts)]


class _Tensor(NamedTuple):
    name: str
    start: int
    size: int
    bytes_per_span: int
    # Turns spans of bytes into spans of values. None if they are packed.
    decode: Decode | None
    # Whether decoding is fast enough to take the norm of all the values, and not of the sample.
    has_whole_norm: bool = False


def _read(file: Path) -> str:
    try:
        tensors = _gguf_tensors(file) if file.suffix.lower() == ".gguf" else _safetensors(file)
        with file.open("rb") as stream:
            return json.dumps({one.name: _fingerprint(one, stream).encode() for one in tensors})
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(f"{file} is damaged ({error})") from None


def _safetensors(file: Path) -> Iterator[_Tensor]:
    import ml_dtypes  # noqa: F401 (it teaches numpy the narrow types, and is slow to import)

    for name, (dtype, start, size) in safetensors_header(file).items():
        kind = np.dtype(_NUMBERS.get(dtype, "u1"))
        decode = partial(np.ndarray.view, dtype=kind) if dtype in _NUMBERS else None
        yield _Tensor(name, start, size, _SPAN * kind.itemsize, decode, decode is not None)


def _gguf_tensors(file: Path) -> Iterator[_Tensor]:
    from gguf import GGML_QUANT_SIZES, GGUFReader, dequantize

    for tensor in GGUFReader(file).tensors:
        values, size = GGML_QUANT_SIZES[tensor.tensor_type]
        span = max(_SPAN // values, 1) * size
        decode: Decode | None = partial(dequantize, qtype=tensor.tensor_type)
        try:
            dequantize(np.zeros((1, span), np.uint8), tensor.tensor_type)
        except NotImplementedError:
            decode, span = None, _SPAN
        yield _Tensor(tensor.name, int(tensor.data_offset), int(tensor.n_bytes), span, decode)


def _fingerprint(tensor: _Tensor, stream: BinaryIO) -> TensorFingerprint:
    span = tensor.bytes_per_span
    chosen = _sampled_spans(math.ceil(tensor.size / span))
    sample = [np.zeros((0, span), "u1")]
    checksum, squares = 0, 0.0
    stream.seek(tensor.start)
    for at in range(0, tensor.size, span * _SPANS_PER_READ):
        wanted = min(span * _SPANS_PER_READ, tensor.size - at)
        data = stream.read(wanted)
        if len(data) < wanted:
            raise ValueError(f"it ends within {tensor.name}")
        checksum = zlib.crc32(data, checksum)
        spans = np.frombuffer(data + bytes(-wanted % span), np.uint8).reshape(-1, span)
        if tensor.decode and tensor.has_whole_norm:
            squares += _squares(tensor.decode(spans).astype(np.float32))
        here = chosen - at // span
        sample.append(spans[here[(here >= 0) & (here < len(spans))]])
    raw = np.concatenate(sample)
    with np.errstate(all="ignore"):
        if tensor.decode:
            values = tensor.decode(raw).astype(np.float32)
        else:
            values = _byte_values()[raw]
            values.flat[tensor.size :] = 0  # The padding of the last span.
        rows, columns = _signs("rows", _SPANS)[: len(values)], _signs("columns", values.shape[1])
        projections = ((rows.T @ values) * columns.T).sum(1).astype(float)
        sampled = math.sqrt(_squares(values))
        norm = math.sqrt(squares) if tensor.has_whole_norm else sampled
        projections *= norm / (sampled or 1)
    if not math.isfinite(norm):
        norm, projections = math.inf, np.zeros(_PROJECTIONS)
    return TensorFingerprint(checksum, norm, projections, tensor.decode is None)


def _squares(values: NDArray[Any]) -> float:
    with np.errstate(all="ignore"):
        return float(np.einsum("ij,ij->i", values, values).sum(dtype=float))


def _pooled(found: Fingerprints) -> Fingerprints:
    """Keeps a mixture of many experts small.

    `BANK.*.NAME` is the fingerprint of that tensor in all the experts together, and `BANK.*` holds
    two bytes of checksum for each expert. Between them they locate a change.
    """
    banks: dict[str, dict[int, dict[str, str]]] = defaultdict(lambda: defaultdict(dict))
    for name, text in found.items():
        if parts := _EXPERT.fullmatch(name):
            banks[parts[1]][int(parts[2])][parts[3]] = text
    kept = dict(found)
    for bank, experts in banks.items():
        count = len(experts)
        if count <= _MOST_EXPERTS_UNPOOLED or max(experts) >= count:
            continue
        kinds: dict[str, dict[int, TensorFingerprint]] = defaultdict(dict)
        sums = np.zeros(count, "<u2")
        for number in range(count):
            checksums = []
            for kind, text in sorted(experts[number].items()):
                del kept[f"{bank}.{number}.{kind}"]
                kinds[kind][number] = TensorFingerprint.decode(text)
                checksums.append(kinds[kind][number].checksum)
            sums[number] = _checksum(checksums) & 0xFFFF
        kept[f"{bank}.*"] = base64.b64encode(sums.tobytes()).decode()
        for kind, members in kinds.items():
            kept[f"{bank}.*.{kind}"] = _together(members, count).encode()
    return dict(sorted(kept.items()))


def _together(members: Mapping[int, TensorFingerprint], count: int) -> TensorFingerprint:
    signs = _signs("experts", count)
    return TensorFingerprint(
        _checksum([one.checksum for one in members.values()]),
        math.hypot(*(one.norm for one in members.values())),
        np.sum([signs[number] * one.projections for number, one in members.items()], 0),
        any(one.packed for one in members.values()),
    )


def _checksum(checksums: list[int]) -> int:
    return zlib.crc32(np.array(checksums, "<u4").tobytes())


def _random_bytes(seed: str, count: int) -> bytes:
    """Pseudo-random bytes from a hash, so that no release of NumPy can change them."""
    return hashlib.shake_128(seed.encode()).digest(count)


@lru_cache(maxsize=64)
def _sampled_spans(count: int) -> NDArray[np.int64]:
    """A stratified random sample of the spans. A fixed stride could miss some columns."""
    if count <= _SPANS:
        return np.arange(count)
    starts = np.arange(_SPANS + 1) * count // _SPANS
    draws = np.frombuffer(_random_bytes("runs", 4 * _SPANS), "<u4")
    return np.asarray(starts[:-1] + draws % np.diff(starts))


@lru_cache(maxsize=16)
def _signs(seed: str, count: int) -> NDArray[np.float32]:
    bits = np.frombuffer(_random_bytes(seed, count * _PROJECTIONS), np.uint8) & 1
    return (2 * bits.astype(np.float32) - 1).reshape(count, _PROJECTIONS)


@lru_cache(maxsize=1)
def _byte_values() -> NDArray[np.float32]:
    return np.frombuffer(_random_bytes("bytes", 256), np.uint8).astype(np.float32) - 127.5
