"""The weights that a variant loads: ready-made, or built and cached."""

from pathlib import Path

from quantgate.checkpoints.build import compressed_checkpoint, gguf_checkpoint
from quantgate.checkpoints.fetch import fetch_gguf, fetch_settings, fetch_weights
from quantgate.checkpoints.gguf import is_gguf, read_gguf
from quantgate.checkpoints.identity import read_config
from quantgate.config.variant import Variant
from quantgate.data.tokenizer import Tokenizer
from quantgate.errors import InputError
from quantgate.progress import Progress, ticking


def load_tokenizer(variant: Variant, progress: Progress) -> Tokenizer:
    source = variant.tokenizer or variant.model
    revision = None if variant.tokenizer else variant.revision
    if is_gguf(Path(source)):
        raise InputError(
            f"{source} is a GGUF file: give it as `checkpoint` of the model that it was made "
            "from, or set `tokenizer` to that model"
        )
    folder = fetch_settings(source, revision, progress)
    with ticking(progress, f"{variant.id}: loading the tokenizer"):
        return Tokenizer(folder, variant.trust_remote_code)


def locate_weights(
    variant: Variant, tokenizer: Tokenizer, *, gguf: bool, log: Path, progress: Progress
) -> Path:
    """`gguf` is set for an engine that loads nothing else."""
    scheme = variant.scheme
    source = variant.checkpoint or variant.model
    revision = variant.checkpoint_revision if variant.checkpoint else variant.revision
    if gguf or scheme.builder == "gguf":
        ready = fetch_gguf(source, revision, str(scheme.gguf), progress)
        if ready and (variant.checkpoint or not _can_quantize(ready, variant)):
            return ready
        return gguf_checkpoint(
            variant, ready or fetch_weights(source, revision, progress), log, progress
        )
    weights = fetch_weights(source, revision, progress)
    quantized = "quantization_config" in read_config(weights) or "quantization" in variant.args
    if variant.checkpoint or quantized or scheme.builder is None:
        return weights
    return compressed_checkpoint(variant, weights, tokenizer, log, progress)


def _can_quantize(file: Path, variant: Variant) -> bool:
    return not variant.scheme.dtype and read_gguf(file).quantization in ("bf16", "fp16", "fp32")
