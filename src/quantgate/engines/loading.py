"""Loads a variant's adapter in a child process, and records what it loaded."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from quantgate.checkpoints.build import locate_weights
from quantgate.checkpoints.cache import weights_digest
from quantgate.checkpoints.declared import declared_format, format_of_config, read_config
from quantgate.checkpoints.fetch import load_tokenizer
from quantgate.checkpoints.gguf import is_gguf, read_gguf
from quantgate.config.formats import UNKNOWN
from quantgate.config.quantizations import is_label
from quantgate.config.variant import Variant, portable_name
from quantgate.data.tokenizer import Tokenizer
from quantgate.engines.protocol import EngineInfo, Launch
from quantgate.engines.registry import engine_spec
from quantgate.errors import EngineError, QuantgateError, Unsupported, missing_extra
from quantgate.files import digest
from quantgate.masking import HIDDEN, hidden, masked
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


def load(variant: Variant, log: Path, progress: Progress, adapter: str) -> Loaded:
    spec = engine_spec(variant.engine)

    def on_missing(module: str) -> QuantgateError:
        if spec.extra:
            return missing_extra(module, spec.extra, variant.python)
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
        # This checks the variant first, so that nothing is built for one that cannot run.
        remote.build(_HOST, adapter, variant, wait=wait)
        weights = weights_for(variant, tokenizer, log, progress)
        launch = Launch(
            variant=variant,
            weights=str(weights or ""),
            tokenizer=str(tokenizer.folder),
            end_ids=tokenizer.end_ids,
            sample=tokenizer.start_ids + tokenizer.encode_text(_SAMPLE),
        )
        seconds = remote.call("load", launch, wait=wait).seconds
        info: EngineInfo = remote.call("describe", wait=wait).value
        info = replace(info, **masked(vars(info)) | {"settings": hidden(info.settings)})
        info = _with_files(info, variant, weights)
        _check_label(variant, info)
    except BaseException:
        remote.close()
        raise
    return Loaded(remote, tokenizer, weights, info, seconds)


def weights_for(
    variant: Variant, tokenizer: Tokenizer, log: Path, progress: Progress
) -> Path | None:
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
    if not declared.method and isinstance(method := variant.args.get("quantization"), str):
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
            advice += f' If the model is only published so, set reference = "{found}".'
        raise EngineError(
            f"{variant.id} is labelled {variant.quantization}, but the loaded weights are "
            f"{found}. {advice}"
        )


_BOOKKEEPING = {"_name_or_path", "transformers_version", "transformers.js_config"}


def provenance(
    variant: Variant, info: EngineInfo, weights: Path | None, progress: Progress
) -> dict[str, str]:
    """Everything that could explain a change in results, as flat keys with secrets hidden."""
    config = read_config(weights) if weights else {}
    # The Hub's cache keeps each commit in `snapshots/COMMIT`.
    commit = weights.name if weights and weights.parent.name == "snapshots" else None
    facts = {
        "weights": weights and weights_digest(weights, progress),
        "checkpoint": variant.checkpoint,
        "revision": commit or variant.revision,
        "device_type": info.device_type,
        "device": info.device,
        "dtype": info.dtype,
        "quantization": info.quantization,
        "kernels": info.kernels,
        "version": info.versions,
        "setting": info.settings,
        "arg": variant.args,
        "chat_template_kwargs": variant.chat_template_kwargs,
        "config": {key: value for key, value in config.items() if key not in _BOOKKEEPING},
    }
    return dict(_flat(hidden(facts), ""))


def _flat(facts: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, str]]:
    for key, value in facts.items():
        name = f"{prefix}{key}"
        if isinstance(value, Mapping):
            yield from _flat(value, f"{name}.")
        elif value is not None:
            text = (
                portable_name(value) if isinstance(value, str) else json.dumps(value, default=str)
            )
            # Without its mark, a hash could not be told from one that covers the secret.
            is_kept = len(text) <= 120 or HIDDEN in text
            yield name, text if is_kept else f"(long; hash {digest(text)})"
