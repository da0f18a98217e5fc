"""The weights that a variant loads: ready-made, or built into the cache if they are missing.

# Building

A build with no `checkpoint` is made when it is first needed, or ahead of a run by
`quantgate prepare`. Except in GGUF, the head, routers, vision towers, projectors and the gates of
recurrent mixers stay unquantized. `sparse24` zeroes the two smallest of every four weights with no
retraining, so expect it to fail on a small model. Nothing is built from a model that is published
only in a quantized format.

Checkpoints are kept in `$QUANTGATE_CACHE`, by default the user's cache folder, keyed by weights,
recipe and tool version. Parallel runs share one, and a half-built one is never used. Nothing is
evicted, and anything in the cache may be deleted.
"""

import shutil
import sys
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from quantgate.checkpoints.cache import cached, file_digest, source_digest
from quantgate.checkpoints.calibration import calibration_file, calibration_samples
from quantgate.checkpoints.declared import declared_format
from quantgate.checkpoints.fetch import fetch_gguf, fetch_weights
from quantgate.checkpoints.gguf import is_gguf, read_gguf
from quantgate.config.formats import UNKNOWN, Format
from quantgate.config.variant import Variant
from quantgate.data.tokenizer import Tokenizer
from quantgate.errors import InputError, Unsupported
from quantgate.files import cache_root
from quantgate.process.group import run_command
from quantgate.process.remote import Remote, Wait
from quantgate.progress import Progress

# Raise this when a change to the builders changes what they build.
_BUILDERS_VERSION = 2
_BUILDERS = "quantgate.checkpoints.builders"
_FILE = "model.gguf"


def locate_weights(
    variant: Variant, tokenizer: Tokenizer, *, gguf: bool, log: Path, progress: Progress
) -> Path:
    """Fetch or build the weights to load. `gguf` is set for an engine that loads nothing else."""
    scheme = variant.scheme
    source, revision = variant.source
    if gguf or variant.is_gguf:
        ready = fetch_gguf(source, revision, str(scheme.gguf), progress)
        # Only an unquantized file of the model itself is quantized further.
        if ready and (variant.checkpoint or scheme.dtype or not read_gguf(ready).is_dense):
            return ready
        unquantized = ready or fetch_weights(source, revision, progress)
        return GgufBuilder(variant, log, progress).checkpoint(unquantized)
    weights = fetch_weights(source, revision, progress)
    published = declared_format(weights)
    if published.quantized and not (variant.checkpoint or "quantization" in variant.args):
        _refuse_other_format(variant, published)
    quantized = published.method or "quantization" in variant.args
    if variant.checkpoint or quantized or scheme.builder is None:
        return weights
    return compressed_checkpoint(variant, weights, tokenizer, log, progress)


def _refuse_other_format(variant: Variant, published: Format) -> None:
    """A model with no bf16 release runs as it is published, or on transformers also expanded."""
    label, scheme = published.label, variant.scheme
    is_own = variant.quantization == label or any(
        scheme.matches(s.label) for s in published.quantized
    )
    if is_own or label == UNKNOWN or (scheme.dtype and variant.engine == "transformers"):
        return
    if scheme.dtype:
        raise InputError(
            f"{variant.model_name} is published in {label}, so {variant.engine} has no "
            f"{variant.quantization} to run. Take {label} as the reference: give --reference "
            f'{label} --quant {label}, or set reference = "{label}" in the matrix file.'
        )
    raise InputError(
        f"{variant.model_name} is published in {label}, and {variant.quantization} is built only "
        f"from an unquantized model. Give a ready-made {variant.quantization} as a `checkpoint`."
    )


def source_of(variant: Variant, weights: Path, progress: Progress) -> Path | None:
    """The model's own weights, if quantgate built `weights` from them."""
    folder = weights if weights.is_dir() else weights.parent
    if variant.checkpoint or folder.parent != cache_root() / "checkpoints":
        return None
    model, revision = variant.model, variant.revision
    ready = is_gguf(weights) and fetch_gguf(model, revision, str(variant.scheme.gguf), progress)
    return ready or fetch_weights(model, revision, progress)


class Compressor:
    """Quantizes with llm-compressor, or prunes, in a child process."""

    def __init__(self, variant: Variant, log: Path, progress: Progress) -> None:
        self._variant, recipe = variant, variant.recipe
        doing = f"building the {variant.quantization} checkpoint"
        self._wait = Wait(doing, recipe.timeout, "recipe.timeout")
        self._remote = Remote(variant.id, log, progress, recipe.python, variant.env, "quantize")

    def versions(self) -> object:
        name = self._variant.quantization
        return self._remote.call(f"{_BUILDERS}:tool_versions", name, wait=self._wait).value

    def build(
        self, source: Path, tokenizer: Tokenizer, target: Path, recipe: Path | None = None
    ) -> None:
        variant, samples = self._variant, []
        if variant.scheme.calibrated:
            samples = calibration_samples(variant.recipe, tokenizer)
        arguments = variant, str(source), str(target), samples, str(recipe) if recipe else None
        self._remote.call(f"{_BUILDERS}:build", *arguments, wait=self._wait)

    def close(self) -> None:
        self._remote.close()


def compressed_checkpoint(
    variant: Variant, source: Path, tokenizer: Tokenizer, log: Path, progress: Progress
) -> Path:
    """Quantize or prune `source` into the cache, unless that build is there already."""
    name = variant.quantization
    if not (source / "config.json").is_file():
        raise InputError(
            f"{variant.model} is in Mistral's own layout, which llm-compressor cannot load: give "
            f"{name} as a `checkpoint`"
        )
    with closing(Compressor(variant, log, progress)) as compressor:
        key = {
            "source": source_digest(source, progress),
            "quantization": name,
            "recipe": _recipe_key(variant, tokenizer),
            "tools": compressor.versions(),
            "builders": _BUILDERS_VERSION,
        }
        build = partial(compressor.build, source, tokenizer)
        return cached(f"{variant.folder.name}-{name}", key, build, progress)


def _recipe_key(variant: Variant, tokenizer: Tokenizer) -> dict[str, Any]:
    """The settings that affect the build, for its cache key."""
    recipe = asdict(variant.recipe)
    settings: dict[str, Any] = {"ignore": recipe["ignore"]} if recipe["ignore"] else {}
    if not variant.scheme.calibrated:
        is_grouped = variant.scheme.builder == "compressor" and not variant.scheme.preset
        return settings | ({"group_size": recipe["group_size"]} if is_grouped else {})
    settings |= {k: v for k, v in recipe.items() if k.startswith(("calibration", "sample"))}
    if variant.chat_template_kwargs:
        settings["chat_template_kwargs"] = str(variant.chat_template_kwargs)
    settings |= {"bits": recipe["bits"], "group_size": recipe["group_size"]}
    if local := calibration_file(variant.recipe):
        files = sorted(f for f in local.rglob("*") if f.is_file()) if local.is_dir() else [local]
        settings["calibration"] = [file_digest(file) for file in files]
    return {**settings, "tokenizer": tokenizer.fingerprint}


class GgufBuilder:
    """Converts and quantizes with llama.cpp's tools."""

    def __init__(self, variant: Variant, log: Path, progress: Progress) -> None:
        self._variant, self._log, self._progress = variant, log, progress

    def checkpoint(self, source: Path) -> Path:
        """The variant's file, in the cache. `source` is a folder, or an unquantized GGUF file."""
        variant, recipe = self._variant, self._variant.recipe
        kind = str(variant.scheme.gguf)
        if source.is_dir() and variant.scheme.dtype:
            return self.converted(source, kind.lower())
        quantizer = _tool(recipe.quantizer, "quantizer")
        whole = self.converted(source, "bf16") if source.is_dir() else source
        # A shared build keeps the quantizer's logic in its libraries.
        folders = (quantizer.parent, quantizer.parent.parent / "lib")
        searches = product(folders, ("libllama.*", "libggml-base.*"))
        libraries = {file.resolve() for folder, name in searches for file in folder.glob(name)}
        inputs = [Path(word) for word in recipe.quantizer_args if Path(word).is_file()]
        key = {
            "source": source_digest(whole, self._progress),
            "type": kind,
            "arguments": [*recipe.quantizer_args, *map(file_digest, inputs)],
            "quantizer": sorted(map(file_digest, [quantizer, *libraries])),
        }
        return self._cached(variant.quantization, key, partial(self.quantize, whole, kind))

    def converted(self, source: Path, outtype: str) -> Path:
        """Convert a model folder to an unquantized GGUF file of `outtype`, in the cache."""
        recipe = self._variant.recipe
        converter = _tool(recipe.converter, "converter")
        command = [recipe.python or sys.executable] if converter.suffix == ".py" else []
        command += [str(converter), str(source), "--outtype", outtype, "--outfile"]
        # Newer converters are a short script over the package beside it.
        code = [converter, *sorted(converter.parent.glob("conversion/*.py"))]
        key = {
            "source": source_digest(source, self._progress),
            "type": outtype,
            "converter": [file_digest(file) for file in code],
        }
        return self._cached(f"{outtype}-gguf", key, partial(self._run, "converting", *command))

    def quantize(self, whole: Path, kind: str, target: Path, *more: object) -> None:
        """Run `llama-quantize` on an unquantized file. `more` are options, after the recipe's."""
        recipe = self._variant.recipe
        command = [_tool(recipe.quantizer, "quantizer"), *recipe.quantizer_args, *more]
        self._run(f"quantizing to {kind}", *command, whole, target, kind)

    def _cached(self, name: str, key: dict[str, Any], write: Callable[[Path], None]) -> Path:
        label = f"{self._variant.folder.name}-{name}"
        return cached(label, key, lambda folder: write(folder / _FILE), self._progress) / _FILE

    def _run(self, doing: str, *words: object) -> None:
        variant, command = self._variant, [*map(str, words)]
        status = f"{variant.id}: {doing}"
        run_command(command, status, self._log, variant.env, variant.recipe.timeout, self._progress)


def _tool(name: str, key: str) -> Path:
    # A script that is run through Python need not be executable.
    found = name if "/" in name and Path(name).is_file() else shutil.which(name, mode=0)
    if not found:
        raise Unsupported(
            f"{name} was not found: put llama.cpp's on PATH, set `recipe.{key}` in the matrix, "
            "or give a .gguf file as `checkpoint`"
        )
    return Path(found).resolve()
