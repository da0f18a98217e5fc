"""Reads the format that a checkpoint's own files declare, in each vendor's terms.

Engines' processes import this module, so it uses the standard library alone.

# Formats

A checkpoint's label comes from its config, and is then checked against the loaded layers. A build
whose weights do not match its label is `invalid`.

*Run* means gated on a CPU with the real engine. *Layers* means that the format was detected in
layers which vLLM 0.36's own classes made for an A100, an H100 and a B200, but no kernel ran. *Read*
means written from the library's source alone.

| Format | transformers | vllm |
|---|---|---|
| compressed-tensors: W8A8 | run | run |
| compressed-tensors: W8A16, W4A16, FP8, FP8 by block, NVFP4, MXFP4 | run | layers |
| compressed-tensors: W4A8 | run | layers, only for FP8 activations on an H100 |
| compressed-tensors: mixed groups, a quantized KV cache | run | read |
| GPTQ, AWQ, AutoRound, Quark, torchao, `quant_method = "fp8"` | read, with its package | layers |
| ModelOpt | refused, since it would load without its scales | layers |
| Native MXFP4, as in gpt-oss | run | layers |
| bitsandbytes | run | read |

- A note names a fallback kernel, such as FP8 that runs as `fp8a16` on an A100, and scales for a KV
  cache that the engine does not use. transformers leaves the inputs of fused experts unquantized,
  which is such a fallback.
- A note says when under 80% of the weights are quantized, as with nf4 on a mixture of experts.
- An unknown format is labelled `unknown`, and is judged on its outputs.
- A server's weights cannot be inspected. Their size, if the server reports it, must fit the label,
  and a quantized build's logprobs must differ from the reference's.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from quantgate.config.formats import UNKNOWN, Format, Scheme
from quantgate.files import read_json_object

Config = Mapping[str, Any]
LORA_CONFIG, LORA_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# The format's own limit.
_MAX_HEADER_BYTES = 100_000_000
_DTYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}


def read_config(checkpoint: Path) -> dict[str, Any]:
    """Read a model's `config.json`, or else Mistral's `params.json`."""
    config = read_json_object(checkpoint / "config.json")
    return config or read_json_object(checkpoint / "params.json")


class StoredTensor(NamedTuple):
    dtype: str
    # In bytes. `start` is counted from the start of the file.
    start: int
    size: int


def safetensors_header(file: Path) -> dict[str, StoredTensor]:
    """List the tensors of a file by name, with the byte offsets that safetensors' API hides."""
    with file.open("rb") as stream:
        size = int.from_bytes(stream.read(8), "little")
        if size > min(file.stat().st_size, _MAX_HEADER_BYTES):
            raise ValueError("it has no safetensors header")
        header = dict(json.loads(stream.read(size)))
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        start, end = entry["data_offsets"]
        tensors[name] = StoredTensor(entry["dtype"], 8 + size + start, end - start)
    return tensors


def declared_format(checkpoint: Path) -> Format:
    """The quantization that a model folder's config declares, or else its data type."""
    config = read_config(checkpoint)
    tables = [table for table in (config, config.get("text_config")) if isinstance(table, dict)]
    if found := _quantization_config(checkpoint, tables):
        # DeepSeek states its experts' type apart from the rest.
        return format_of_config({"expert_dtype": config.get("expert_dtype"), **found})
    dtypes = (str(table.get(key)) for table in tables for key in ("dtype", "torch_dtype"))
    return Format((Scheme(next((_DTYPES[d] for d in dtypes if d in _DTYPES), "bf16")),))


def declared_group_size(checkpoint: Path) -> int | None:
    """The largest group size of integer weights that a folder's config states, if any."""
    config = read_config(checkpoint)
    tables = [table for table in (config, config.get("text_config")) if isinstance(table, dict)]
    text = json.dumps(_quantization_config(checkpoint, tables))
    return max(map(int, re.findall(r'"(?:q_)?group_size": ([1-9]\d*)', text)), default=None)


def format_of_config(config: Config) -> Format:
    """Parse a `quantization_config`. A method or layout that is not recognized is `unknown`."""
    method = str(config.get("quant_method") or _unnamed_method(config)).lower().replace("_", "-")
    method = next((name for name in _READERS if method.startswith(name)), method)
    try:
        schemes = tuple(dict.fromkeys([*_experts(config), *_READERS[method](config)]))
        kv_cache = _kv_cache(config)
    except (LookupError, TypeError, ValueError, AttributeError):
        schemes, kv_cache = (), None
    return Format(schemes or (Scheme("bf16" if kv_cache else UNKNOWN),), method, kv_cache)


def _experts(config: Config) -> Iterator[Scheme]:
    """What a config of any method says of the experts apart. They hold most of the weights."""
    if config.get("quantized_layers"):
        yield from _modelopt(config)
    elif config.get("expert_dtype") == "fp4":
        yield Scheme("mxfp4")


def _quantization_config(checkpoint: Path, tables: Sequence[Config]) -> Config:
    for table in tables:
        for key in ("quantization_config", "compression_config", "quantization"):
            if table.get(key) and isinstance(table[key], dict):
                return dict(table[key])
    # Older exports keep it in a file of its own.
    for name, method in {
        "hf_quant_config.json": "modelopt",
        "quantize_config.json": "gptq",
        "quant_config.json": "awq",
    }.items():
        if found := read_json_object(checkpoint / name):
            return {"quant_method": method, **found}
    return {}


def _unnamed_method(config: Config) -> str:
    if config.get("qformat_weight") == "fp8_e4m3":  # In Mistral's params.json.
        return "fp8"
    marks = {
        "config_groups": "compressed-tensors",
        "quant_algo": "modelopt",
        "load_in_4bit": "bitsandbytes",
        "load_in_8bit": "bitsandbytes",
    }
    return next((method for key, method in marks.items() if key in config), UNKNOWN)


def compressed_scheme(weights: Config, activations: Config | None) -> Scheme:
    """The scheme that one compressed-tensors group's quantization arguments describe."""
    inputs = _compressed_type(activations).removesuffix("_block") if activations else None
    return Scheme(_compressed_type(weights), inputs)


def _compressed_type(args: Config) -> str:
    bits, group = args["num_bits"], args.get("group_size")
    if args.get("type", "int") != "float":
        return f"int{bits}"
    if bits == 4 and group == 16:
        return "nvfp4"
    if group == 32:
        return f"mxfp{bits}"
    return f"fp{bits}_block" if args.get("block_structure") else f"fp{bits}"


def _compressed_tensors(config: Config) -> Iterator[Scheme]:
    for group in (config.get("config_groups") or {}).values():
        if group.get("weights"):
            yield compressed_scheme(group["weights"], group.get("input_activations"))
    sparsity = config.get("sparsity_config") or {}
    if not config.get("config_groups") and sparsity.get("sparsity_structure") == "2:4":
        yield Scheme("sparse24")


def _gptq(config: Config) -> Iterator[Scheme]:
    """Reads AWQ's config too, which has the same keys."""
    yield Scheme(f"int{int(config.get('bits') or config['w_bit'])}")
    for pattern, override in (config.get("dynamic") or {}).items():
        if not pattern.startswith("-:") and "bits" in override:
            yield Scheme(f"int{int(override['bits'])}")


def _bitsandbytes(config: Config) -> Iterator[Scheme]:
    if config.get("load_in_8bit") or config.get("_load_in_8bit"):
        yield Scheme("llm.int8", "int8")
    else:
        yield Scheme(str(config.get("bnb_4bit_quant_type", "fp4")))


def _fp8(config: Config) -> Iterator[Scheme]:
    yield Scheme("fp8_block" if config.get("weight_block_size") else "fp8", "fp8")


_MODELOPT = {
    "FP8_PB_WO": Scheme("fp8_block", "fp8"),
    "FP8": Scheme("fp8", "fp8"),
    "W4A16_NVFP4": Scheme("nvfp4"),
    "W4A8_NVFP4": Scheme("nvfp4", "fp8"),
    "W4A8_MXFP4": Scheme("mxfp4", "fp8"),
    "NVFP4": Scheme("nvfp4", "nvfp4"),
    "MXFP4": Scheme("mxfp4", "mxfp4"),
    "MXFP8": Scheme("mxfp8", "mxfp8"),
    "W4A16": Scheme("int4"),
    "W4A8": Scheme("int4", "fp8"),
    "W8A16": Scheme("int8"),
    "INT8_PB_WO": Scheme("int8"),
    "W8A8": Scheme("int8", "int8"),
}


def _modelopt(config: Config) -> Iterator[Scheme]:
    config = config.get("quantization", config)
    for table in [*(config.get("quantized_layers") or {}).values()] or [config]:
        if algorithm := str(table.get("quant_algo") or "").upper():
            known = (scheme for name, scheme in _MODELOPT.items() if algorithm.startswith(name))
            yield next(known, Scheme(UNKNOWN))


def _auto_round(config: Config) -> Iterator[Scheme]:
    def data_type(name: str, bits: int) -> str:
        family = re.match(r"nv_?fp|mx_?fp|fp", name)
        return f"{family[0].replace('_', '')}{bits}" if family else f"int{bits}"

    for override in (config, *(config.get("extra_config") or {}).values()):
        table = {**config, **override}
        kind, input_bits = table.get("data_type", "int"), table.get("act_bits") or 16
        if table["bits"] < 16:
            inputs = data_type(table.get("act_data_type") or kind, input_bits)
            yield Scheme(data_type(kind, table["bits"]), inputs if input_bits < 16 else None)


def _quark(config: Config) -> Iterator[Scheme]:
    def data_type(spec: Any) -> str:
        # A list quantizes in stages, and its narrowest type is the one that is stored.
        stages = spec if isinstance(spec, list) else [spec]
        spec = min(stages, key=lambda stage: re.findall(r"\d+", stage["dtype"])[0])
        name = spec["dtype"].partition("_")[0].removeprefix("u")
        if name == "fp4" and spec.get("group_size") == 16:
            return "nvfp4"
        if name.startswith("fp") and spec.get("scale_format") == "e8m0":
            return f"mx{name}"
        return f"{name}_block" if spec.get("qscheme") == "per_block" else str(name)

    for table in (config["global_quant_config"], *config.get("layer_quant_config", {}).values()):
        if weight := table.get("weight"):
            inputs = table.get("input_tensors")
            yield Scheme(data_type(weight), data_type(inputs) if inputs else None)


def torchao_scheme(name: str, settings: str = "") -> Scheme:
    """The scheme that a torchao config class names. `settings` are its fields, as text."""

    def data_type(text: str) -> str:
        text = text.lower().replace("float", "fp").removeprefix("u")
        if text in ("intx", "mx"):
            stated = re.search(r"(?:int|float)(\d)(?!\d)", settings)
            bits = stated[1] if stated else 8
            return f"int{bits}" if text == "intx" else f"mxfp{bits}"
        return text

    kind = r"(U?Int[\dx]|Float\d|NVFP4|MX)"
    found = re.match(rf"(?:{kind}(?:Dynamic|Static)Activation)?{kind}Weight", name, re.IGNORECASE)
    if not found:
        return Scheme(UNKNOWN)
    return Scheme(data_type(found[2]), data_type(found[1]) if found[1] else None)


def _torchao(config: Config) -> Iterator[Scheme]:
    def schemes(table: Config) -> Iterator[Scheme]:
        data = table.get("_data", {})
        by_module = data.get("fqn_to_config") or data.get("module_fqn_to_config")
        if by_module:
            yield from (one for inner in by_module.values() if inner for one in schemes(inner))
        else:
            yield torchao_scheme(table["_type"], json.dumps(data))

    chosen = config["quant_type"]
    if isinstance(chosen, str):
        yield torchao_scheme(chosen.replace("_", ""))
    else:
        yield from schemes(chosen["default"])


def _kv_cache(config: Config) -> str | None:
    config = config.get("quantization", config)
    scheme = config.get("kv_cache_scheme") or config.get("kv_cache_quant_algo")
    if isinstance(scheme, Mapping):
        return _compressed_type(scheme)
    if (config.get("export") or {}).get("kv_cache_group"):  # Quark's is always FP8.
        return "fp8"
    return str(scheme).lower() if scheme else None


# By the start of `quant_method`. A new vendor is a new row.
_READERS: dict[str, Callable[[Config], Iterator[Scheme]]] = {
    "compressed-tensors": _compressed_tensors,
    "gptq": _gptq,
    "awq": _gptq,
    "bitsandbytes": _bitsandbytes,
    "fp8": _fp8,
    "fbgemm-fp8": _fp8,
    "modelopt": _modelopt,
    "auto-round": _auto_round,
    "quark": _quark,
    "torchao": _torchao,
    "mxfp4": lambda _: iter([Scheme("mxfp4")]),
}
