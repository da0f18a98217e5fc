"""Finds a GGUF file, and detects its quantization from its tensors."""

import json
import re
from collections import Counter
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from quantgate.config.formats import Format, Scheme
from quantgate.config.quantizations import QUANTIZATIONS
from quantgate.errors import InputError
from quantgate.files import remembered

if TYPE_CHECKING:
    from gguf import TensorNameMap

_PLAIN = {"bf16": "bf16", "f16": "fp16", "f32": "fp32"}
# A converter copies these as they are. It may fold other constants into tensors.
_CONSTANTS = {
    "rope_parameters.rope_theta": "rope.freq_base",
    "rope_parameters.factor": "rope.scaling.factor",
    "rope_parameters.original_max_position_embeddings": "rope.scaling.original_context_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "layer_norm_eps": "attention.layer_norm_epsilon",
    "max_position_embeddings": "context_length",
    "sliding_window": "attention.sliding_window",
    "num_experts_per_tok": "expert_used_count",
    "routed_scaling_factor": "expert_weights_scale",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
}
_LISTS = re.compile(r"tokenizer\.ggml\.(tokens|token_type|scores|merges)")
_HUB_ID = re.compile(r"(?:https://huggingface\.co/)?([\w.-]+/[\w.-]+)/?")
_SHARD = re.compile(r"-\d{5}(-of-\d{5}\.gguf)$")


@dataclass(frozen=True)
class GgufFacts:
    quantization: str
    bits_per_weight: float
    weight_bytes: int
    context: int | None
    chat_template: str | None
    eos_id: int | None
    # How many of the layers' weights each tensor type has: a "q4_k_m" file may be mostly q5_0.
    sizes: dict[str, int]
    architecture: str
    # The type of each matrix, by its name.
    types: dict[str, str]
    # The Hub id of the model that it says it was made from.
    base_model: str | None
    # Those that it states, by their names in a config.json.
    constants: dict[str, float]

    @property
    def mix(self) -> str:
        total = sum(self.sizes.values())
        return ", ".join(f"{name} {size / total:.0%}" for name, size in self.sizes.items())

    def format(self, kv_cache: str | None = None) -> Format:
        """The file's tensor types as a `Format`. Quantized types run with 8-bit activations."""
        schemes = {
            Scheme(_PLAIN.get(name, name), None if name in _PLAIN else "int8"): size
            for name, size in self.sizes.items()
        }
        return replace(Format.of(schemes.items(), kv_cache), method="gguf")

    @property
    def is_dense(self) -> bool:
        return self.quantization in _PLAIN.values()


def is_gguf(path: Path) -> bool:
    return path.suffix.lower() == ".gguf"


def shards(first: Path) -> list[Path]:
    """The files of a model, given its first shard or its only file."""
    match = _SHARD.search(first.name)
    if match is None:
        return [first]
    stem = first.name[: match.start()]
    return sorted(f for f in first.parent.glob(f"*{match[1]}") if _SHARD.sub("", f.name) == stem)


def pick_gguf(folder: Path, kind: str) -> Path | None:
    """The file in a folder of GGUF files whose name ends in `kind`, as publishers name them."""
    named = _named(kind)
    found = [
        f for f in sorted(folder.rglob("*.gguf")) if named.search(f.name) and "mmproj" not in f.name
    ]
    if len(found) > 1:
        raise InputError(f"{folder} has several {kind} files: name one, such as {found[0].name}")
    return next(iter(found), None)


def type_in_name(name: str) -> str | None:
    """The quantization label that a GGUF file's name ends in, if any."""
    rows = (row for row in QUANTIZATIONS.values() if row.gguf and _named(row.gguf).search(name))
    return next((row.name for row in rows), None)


def _named(kind: str) -> re.Pattern[str]:
    return re.compile(rf"(^|[._-]){re.escape(kind)}(-00001-of-\d+)?\.gguf$", re.IGNORECASE)


def read_gguf(path: Path) -> GgufFacts:
    """Read a GGUF file's quantization and metadata. Cached, as a vocabulary is slow to parse."""
    facts = remembered("gguf-5", shards(path), lambda: json.dumps(asdict(_read(path))))
    return GgufFacts(**json.loads(facts))


def name_in_gguf(architecture: str, module: str) -> str | None:
    """What GGUF calls the module that has this name in transformers, without `.weight`."""
    block = re.fullmatch(r".*?\.(\d+)\.(.+)", module)
    # The names of every block follow those of the first, so a map for one block serves.
    names = _name_map(architecture)
    if not block:
        return names.get_name(module)
    own = f"{module[: block.start(1)]}0.{block[2]}"
    spellings = own, f"model.layers.0.{block[2]}", own.partition(".")[2]
    found = next(filter(None, map(names.get_name, spellings)), None)
    return found and found.replace(".0.", f".{block[1]}.", 1)


@cache
def _name_map(architecture: str) -> "TensorNameMap":
    import gguf

    known = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    return gguf.get_tensor_name_map(next(known, gguf.MODEL_ARCH.LLAMA), 1)


class Tensor(NamedTuple):
    type: str
    size: int
    # The length of a row.
    width: int


def layer_tensors(path: Path) -> dict[str, Tensor]:
    """The weight matrices of the decoder's blocks by name, which `bits_per_weight` counts."""
    from gguf import GGUFReader

    tensors = filter(_is_in_layer, (t for file in shards(path) for t in GGUFReader(file).tensors))
    return {t.name: Tensor(t.tensor_type.name.lower(), t.n_bytes, int(t.shape[0])) for t in tensors}


def _is_in_layer(tensor: Any) -> bool:
    return bool(tensor.name.startswith("blk.") and len(tensor.shape) > 1)


def _read(path: Path) -> GgufFacts:
    from gguf import GGUFReader, LlamaFileType

    try:
        readers = [GGUFReader(file) for file in shards(path)]
        fields = {k: f.contents() for k, f in readers[0].fields.items() if not _LISTS.fullmatch(k)}
    except (ValueError, OSError, IndexError) as error:
        raise InputError(f"{path} is not a whole GGUF file ({error})") from None
    tensors = [tensor for reader in readers for tensor in reader.tensors]
    layers = [*filter(_is_in_layer, tensors)]
    if not layers:
        raise InputError(f"{path} holds no model layers")
    sizes: Counter[str] = Counter()
    for tensor in layers:
        sizes[tensor.tensor_type.name.lower()] += tensor.n_elements
    commonest = sizes.most_common(1)[0][0]
    # Only the header names a mix of types. If most tensors are unquantized, it is ignored.
    claims = {kind.value: kind.name.lower().removeprefix("mostly_") for kind in LlamaFileType}
    claimed = claims.get(fields.get("general.file_type", -1), commonest)
    mix_name = commonest if claimed in (*_PLAIN, "all_f32") else claimed
    return GgufFacts(
        quantization=_PLAIN.get(commonest, mix_name),
        bits_per_weight=round(8 * sum(t.n_bytes for t in layers) / sizes.total(), 2),
        weight_bytes=sum(tensor.n_bytes for tensor in tensors),
        context=fields.get(f"{fields.get('general.architecture')}.context_length"),
        chat_template=fields.get("tokenizer.chat_template"),
        eos_id=fields.get("tokenizer.ggml.eos_token_id"),
        sizes=dict(sizes.most_common()),
        architecture=str(fields.get("general.architecture")),
        types={t.name: _type_of(t) for t in tensors if len(t.shape) > 1},
        base_model=_base_model(fields),
        constants={
            name: float(fields[key])
            for name, ending in _CONSTANTS.items()
            if isinstance(
                fields.get(key := f"{fields.get('general.architecture')}.{ending}"), int | float
            )
        },
    )


def _type_of(tensor: Any) -> str:
    name: str = tensor.tensor_type.name.lower()
    return _PLAIN.get(name, name)


def _base_model(fields: dict[str, Any]) -> str | None:
    """`general.base_model` is not read: a converter copies there what the model was tuned from."""
    keys = (
        "general.source.repo_url",
        "general.source.url",
        "general.source.huggingface.repository",
    )
    found = (_HUB_ID.fullmatch(str(fields.get(key))) for key in keys)
    return next((match[1] for match in found if match), None)
