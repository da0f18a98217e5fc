"""From a variant to a loaded adapter in a child process, with proof of what it loaded."""

from dataclasses import dataclass, replace
from pathlib import Path

from quantgate.checkpoints.gguf_file import is_gguf, read_gguf
from quantgate.checkpoints.locate import load_tokenizer, locate_weights
from quantgate.engines.protocol import EngineInfo, Launch
from quantgate.engines.registry import engine_kind
from quantgate.errors import EngineError, QuantgateError, Unsupported, missing_extra
from quantgate.matrix.variant import Variant
from quantgate.process.remote import Remote, Wait
from quantgate.progress import Progress
from quantgate.workloads.tokenizer import Tokenizer

_SAMPLE = "The old mill stood beside the river, and"
# A model with its matrices quantized to 8 bits or fewer is under this, embeddings and all.
_PLAIN_BITS = 15


@dataclass(frozen=True)
class Loaded:
    remote: Remote
    tokenizer: Tokenizer
    weights: Path | None
    info: EngineInfo
    seconds: float


def load(variant: Variant, log: Path, progress: Progress, adapter: str | None = None) -> Loaded:
    kind = engine_kind(variant.engine)
    adapter = adapter or kind.adapter

    def on_missing(module: str) -> QuantgateError:
        if kind.extra:
            return missing_extra(module, kind.extra, variant.python)
        return Unsupported(f"{module} is not installed, and {variant.engine} needs it")

    remote = Remote(
        variant.id,
        python=variant.python,
        env=variant.env,
        log=log,
        progress=progress,
        on_missing=on_missing,
    )
    wait = Wait("loading", variant.load_timeout, "load_timeout")
    try:
        tokenizer = load_tokenizer(variant, progress)
        # Asked first, so that nothing is downloaded or built for a variant that cannot run.
        remote.require(adapter, variant, wait)
        weights = weights_for(variant, tokenizer, log, progress)
        launch = Launch(
            variant=variant,
            weights=str(weights or ""),
            tokenizer=str(tokenizer.folder),
            end_ids=tokenizer.end_ids,
            sample=tokenizer.start_ids + tokenizer.encode_text(_SAMPLE),
        )
        seconds = remote.build(adapter, launch, wait).seconds
        info: EngineInfo = remote.call("describe", wait=wait).value
        if weights and is_gguf(weights) and "gguf" in (info.quantization or ""):
            # vLLM's plugin knows no more than that the layers came from a GGUF file.
            info = replace(info, quantization=read_gguf(weights).quantization)
        _check_label(variant, info)
    except BaseException:
        remote.close()
        raise
    return Loaded(remote, tokenizer, weights, info, seconds)


def weights_for(
    variant: Variant, tokenizer: Tokenizer, log: Path, progress: Progress
) -> Path | None:
    form = engine_kind(variant.engine).weights
    if form is None:
        return None
    return locate_weights(variant, tokenizer, gguf=form == "gguf", log=log, progress=progress)


def _check_label(variant: Variant, info: EngineInfo) -> None:
    found, bits = info.quantization, info.bits_per_weight
    if found is None:
        # A server may give no more than its size.
        if bits is None or (bits >= _PLAIN_BITS) == bool(variant.scheme.dtype):
            return
        found = f"{bits:g} bits each"
    if not variant.scheme.matches(found):
        raise EngineError(
            f"{variant.id} is labelled {variant.quantization}, but the loaded weights are "
            f"{found}. Correct the label, the checkpoint or the engine arguments."
        )
