"""Loads a variant's adapter in a child process, and records what it loaded."""

from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from quantgate.checkpoints.build import locate_weights
from quantgate.checkpoints.declared import declared_format, format_of_config
from quantgate.checkpoints.fetch import fetch_lora, load_tokenizer
from quantgate.checkpoints.gguf import is_gguf, read_gguf
from quantgate.config.formats import UNKNOWN
from quantgate.config.quantizations import is_label
from quantgate.config.variant import Variant
from quantgate.data.tokenizer import Tokenizer
from quantgate.engines import nvml
from quantgate.engines.protocol import EngineInfo, Launch
from quantgate.engines.registry import engine_spec
from quantgate.errors import EngineError, QuantgateError
from quantgate.masking import hidden, masked
from quantgate.process.remote import Remote, Wait
from quantgate.progress import Progress

_HOST = "quantgate.engines.protocol:AdapterHost"
_SAMPLE = "The old mill stood beside the river, and"
# A model quantized to 8 bits or fewer averages under this many a weight, embeddings included.
_PLAIN_BITS = 15


@dataclass(frozen=True)
class Loaded:
    remote: Remote
    tokenizer: Tokenizer
    weights: Path | None
    info: EngineInfo
    seconds: float
    # The processes that appeared on its GPUs as it loaded.
    new_on_gpus: set[nvml.GpuProcess]


def load(variant: Variant, log: Path, progress: Progress, adapter: str) -> Loaded:
    """Start the engine's process, load the variant in it, and check the weights' label."""
    extra, on_gpus = engine_spec(variant.engine).extra, nvml.gpu_processes()
    remote = Remote(variant.id, log, progress, variant.python, variant.env, extra)
    wait = Wait("loading", variant.load_timeout, "load_timeout")
    weights = None
    try:
        # This checks the variant first, so that nothing is built for one that cannot run. Both
        # processes spend seconds on imports, so they do it side by side.
        own_tokenizer = cache(lambda: load_tokenizer(variant, progress))
        remote.call("build", _HOST, adapter, variant, wait=wait, meanwhile=own_tokenizer)
        tokenizer = own_tokenizer()
        weights = weights_for(variant, tokenizer, log, progress)
        launch = Launch(
            variant=variant,
            weights=str(weights or ""),
            lora=str(fetch_lora(variant.adapter, progress)) if variant.adapter and weights else "",
            tokenizer=str(tokenizer.folder),
            end_ids=tokenizer.end_ids,
            sample=tokenizer.start_ids + tokenizer.encode_text(_SAMPLE),
        )
        reply = remote.call("load", launch, wait=wait, meanwhile=lambda: tokenizer.fingerprint)
        info: EngineInfo = remote.call("describe", wait=wait).value
        fields = masked(vars(info) | {"settings": hidden(info.settings)})
        info = _with_files(replace(info, **fields), variant, weights)
        _check_label(variant, info)
    except BaseException as error:
        remote.close()
        if isinstance(error, QuantgateError):
            error.weights = weights
        raise
    return Loaded(
        remote, tokenizer, weights, info, reply.seconds, nvml.started_since(on_gpus, variant.env)
    )


def weights_for(
    variant: Variant, tokenizer: Tokenizer, log: Path, progress: Progress
) -> Path | None:
    """Fetch or build a variant's weights. None for a server, which has its own."""
    form = engine_spec(variant.engine).weights
    if form is None:
        return None
    return locate_weights(variant, tokenizer, gguf=form == "gguf", log=log, progress=progress)


def _with_files(info: EngineInfo, variant: Variant, weights: Path | None) -> EngineInfo:
    """What the engine found, completed from the checkpoint's files."""
    if weights and is_gguf(weights) and "gguf" in (info.quantization or ""):
        # vLLM's plugin reports only that the layers came from a GGUF file, not their type.
        facts = read_gguf(weights)
        kv_cache = info.format.kv_cache if info.format else None
        return replace(info, quantization=facts.quantization, format=facts.format(kv_cache))
    if not info.format or not weights or not weights.is_dir():
        return info
    declared = declared_format(weights)
    method = variant.args.get("quantization")
    if not declared.method and isinstance(method, str):
        declared = format_of_config({"quant_method": method})  # It is quantized as it loads.
    found = info.format.with_declared(declared)
    if declared.method and declared.label == UNKNOWN and not found.quantized:
        # The rounding may be in dense weights, where no engine can see it.
        found = replace(found, schemes=found.schemes if variant.scheme.dtype else declared.schemes)
    label = found.main_label
    return replace(info, format=found, quantization=None if label == UNKNOWN else label)


def _check_label(variant: Variant, info: EngineInfo) -> None:
    found, bits, scheme = info.quantization, info.bits_per_weight, variant.scheme
    if found is None and info.format:
        if not scheme.dtype:
            return
        found = "quantized in an unknown format"
    elif found is None:
        # A server may report only the size of its weights.
        if bits is None or (bits >= _PLAIN_BITS) == bool(scheme.dtype):
            return
        found = f"{bits:g} bits each"
    if not scheme.matches(found):
        advice = "Correct the label, the checkpoint or the engine arguments."
        if variant.is_reference and not variant.checkpoint and is_label(found):
            advice += f" If the model is only published so, give --reference {found}."
        raise EngineError(
            f"{variant.id} is labelled {variant.quantization}, but the loaded weights are "
            f"{found}. {advice}"
        )
