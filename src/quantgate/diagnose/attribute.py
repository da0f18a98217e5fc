"""Shares out a build's KL from the reference among its modules."""

import re
import shutil
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from quantgate.checkpoints.builders import GROUP_SIZES
from quantgate.checkpoints.declared import declared_format, declared_group_size, read_config
from quantgate.checkpoints.fetch import fetch_weights, weight_files
from quantgate.checkpoints.gguf import is_gguf
from quantgate.config.variant import Variant
from quantgate.core.results import Check
from quantgate.diagnose.sensitivity.client import Sensitivities, child_process, sample
from quantgate.diagnose.sensitivity.protocol import (
    Dequantized,
    GgufFile,
    ScoredText,
    Source,
    Weight,
    place_of,
)
from quantgate.drift.metrics import PromptDrift, token_mean
from quantgate.engines.protocol import Launch
from quantgate.errors import InputError, Unsupported
from quantgate.process.remote import Wait
from quantgate.progress import Progress
from quantgate.store.attribution import Attribution, ModuleShare

_WRITE = "quantgate.diagnose.sensitivity.sources:write_dequantized"


def unquantized_weights(variant: Variant, progress: Progress) -> Path:
    """The model's own folder, through which gradients can be taken."""
    if is_gguf(Path(variant.model)):
        raise Unsupported(f"that needs the model's own folder, and {variant.model_name} is in GGUF")
    folder = fetch_weights(variant.model, variant.revision, progress)
    if "model_type" not in read_config(folder):
        raise Unsupported(
            f"that needs a model that transformers loads, unlike {variant.model_name}"
        )
    if method := declared_format(folder).method:
        raise InputError(
            f"that needs an unquantized model, and {variant.model_name} is in {method}"
        )
    return folder


def attribute(
    check: Check,
    variant: Variant,
    weights: Path,
    texts: Sequence[ScoredText],
    drifts: Sequence[PromptDrift],
    out: Path,
    progress: Progress,
) -> Attribution:
    """`drifts` are the build's on each of `texts`, and `weights` are what its engine loaded."""
    model, log = unquantized_weights(variant, progress), out / "attribution.log"
    out.mkdir(parents=True, exist_ok=True)
    with (
        TemporaryDirectory(dir=out) as scratch,
        closing(Sensitivities(variant, model, log, progress)) as sensitivities,
    ):

        @cache
        def sources() -> list[Source]:
            if is_gguf(weights):
                return [GgufFile(str(weights))]
            # On disk, and before the model is loaded, so that the two are never both in memory.
            needed = sum(file.stat().st_size for file in weight_files(model))
            if needed > shutil.disk_usage(scratch).free:
                raise InputError(f"that needs {needed / 2**30:.1f} GiB of free disk space in {out}")
            # compressed-tensors expands its weights where they lie, far beyond a GPU's memory.
            expands = declared_format(weights).method == "compressed-tensors"
            args = {"device": "cpu" if expands else "auto"}
            args = {**variant.args} if variant.engine == "transformers" else args
            launch = Launch(
                variant=replace(variant, args=args),
                weights=str(weights),
                tokenizer=str(model),
                end_ids=(),
                sample=(),
            )
            wait = Wait("dequantizing its weights", variant.load_timeout, "load_timeout")
            with closing(child_process(variant, log, progress)) as child:
                child.call(_WRITE, launch, scratch, wait=wait)
            return [Dequantized(scratch)]

        key = [variant.quantization, check.provenance.get("weights"), str(variant.args)]
        found = {effect.weight: effect.kl for effect in sensitivities.measure(texts, sources, key)}
        everything = sensitivities.layout.weights
    if not any(found.values()):
        raise Unsupported(
            "its weights are the model's own"
            if found
            else "its weights are not the model's with small errors, as after a rotation"
        )
    modules = []
    for weight in (weight for weight in everything if weight.name in found):
        _, layer, kind = place_of(weight.name)
        kind = ".".join(part for part in kind.split(".") if not part.isdecimal())
        modules.append(ModuleShare(weight.name, layer, kind, weight.count, found[weight.name]))
    used = sample(texts)
    return Attribution(
        variant=check.variant,
        workload=check.workload,
        weights=check.provenance.get("weights", ""),
        measured_kl=token_mean(drifts[at].forced.kl for at in used) or 0.0,
        prompts=len(used),
        is_cut=any(texts[at] != text for at, text in used.items()),
        is_weight_only=bool(check.ran and check.ran.format and check.ran.format.is_weight_only),
        modules=modules,
        # An expert that no token reached has no share, and is no gap.
        unmatched=[w.name for w in everything if w.name not in found and w.bank in ("", w.module)],
        finer_groups=_finer_groups(weights, everything),
    )


def _finer_groups(checkpoint: Path, layers: Sequence[Weight]) -> list[int]:
    schemes = declared_format(checkpoint).quantized if checkpoint.is_dir() else ()
    if not any(re.fullmatch("int[2-7]", scheme.weights) for scheme in schemes):
        return []
    own, widths = declared_group_size(checkpoint), {w.width for w in layers if w.is_quantizable}
    fitting = (size for size in GROUP_SIZES if not any(width % size for width in widths))
    return [size for size in fitting if own is None or size < own]
