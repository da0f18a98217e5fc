"""The weights that a variant loads: ready-made, or built into the cache if they are missing."""

import shutil
import sys
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import asdict
from functools import partial
from itertools import islice, product
from pathlib import Path
from typing import Any

from quantgate.checkpoints.cache import cached, file_digest, source_digest
from quantgate.checkpoints.declared import declared_format
from quantgate.checkpoints.fetch import fetch_gguf, fetch_weights
from quantgate.checkpoints.gguf import read_gguf
from quantgate.config.variant import Recipe, Variant
from quantgate.data.layouts import LeftOut, in_own_layout
from quantgate.data.prompts import Prompt, prompt_from
from quantgate.data.records import Record, read_source
from quantgate.data.tokenizer import Tokenizer
from quantgate.errors import InputError, Unsupported, missing_extra, nearest
from quantgate.files import shipped_root
from quantgate.process.group import run_command
from quantgate.process.remote import Remote, Wait
from quantgate.progress import Progress

# Raise this when a change to the builders changes what they build.
_BUILDERS_VERSION = 2
_BUILDERS = "quantgate.checkpoints.builders"
_CALIBRATION_COLUMNS = ("text", "messages", "prompt")
_FILE = "model.gguf"


def locate_weights(
    variant: Variant, tokenizer: Tokenizer, *, gguf: bool, log: Path, progress: Progress
) -> Path:
    """Fetch or build the weights to load. `gguf` is set for an engine that loads nothing else."""
    scheme = variant.scheme
    source = variant.checkpoint or variant.model
    revision = variant.checkpoint_revision if variant.checkpoint else variant.revision
    if gguf or variant.is_gguf:
        ready = fetch_gguf(source, revision, str(scheme.gguf), progress)
        # Only an unquantized file of the model itself is quantized further.
        if ready and (variant.checkpoint or scheme.dtype or not read_gguf(ready).is_dense):
            return ready
        unquantized = ready or fetch_weights(source, revision, progress)
        return gguf_checkpoint(variant, unquantized, log, progress)
    weights = fetch_weights(source, revision, progress)
    quantized = declared_format(weights).method or "quantization" in variant.args
    if variant.checkpoint or quantized or scheme.builder is None:
        return weights
    return compressed_checkpoint(variant, weights, tokenizer, log, progress)


class Compressor:
    """Quantizes with llm-compressor, or prunes, in a child process."""

    def __init__(self, variant: Variant, log: Path, progress: Progress) -> None:
        self._variant, recipe = variant, variant.recipe
        doing = f"building the {variant.quantization} checkpoint"
        self._wait = Wait(doing, recipe.timeout, "recipe.timeout")
        self._remote = Remote(
            variant.id,
            python=recipe.python,
            env=variant.env,
            log=log,
            progress=progress,
            on_missing=lambda module: missing_extra(module, "quantize", recipe.python),
        )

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


def calibration_file(recipe: Recipe) -> Path | None:
    """The local text that GPTQ and AWQ calibrate on, or None for a data set on the Hub."""
    if recipe.calibration is None:
        return shipped_root() / "fixtures" / "calibration.jsonl"
    return Path(recipe.calibration) if Path(recipe.calibration).is_absolute() else None


def calibration_samples(recipe: Recipe, tokenizer: Tokenizer) -> list[tuple[int, ...]]:
    """Token ids of the first `recipe.samples` non-empty rows. Messages use the chat template."""
    source = str(calibration_file(recipe) or recipe.calibration)
    columns = [recipe.calibration_column] if recipe.calibration_column else _CALIBRATION_COLUMNS
    rows = read_source(
        source,
        columns,
        config=recipe.calibration_config,
        split=recipe.calibration_split,
        stream=True,
    )
    samples = []
    for record in islice(rows, 100 * recipe.samples):
        with suppress(LeftOut):
            if prompt := _calibration_prompt(record, columns):
                samples.append(tokenizer.encode(prompt)[: recipe.sample_tokens])
        if len(samples) == recipe.samples:
            break
    if not samples:
        raise InputError(f"{source} holds no calibration text")
    return samples


def _calibration_prompt(record: Record, columns: Sequence[str]) -> Prompt | None:
    """A row as a prompt, with its answers, which calibration should cover too."""
    place, fields = record
    column = next((name for name in columns if name in fields), None)
    if column is None:
        if len(columns) > 1 and in_own_layout(fields) is not fields:
            return prompt_from(record)
        raise InputError(
            f"{place}: no column {columns[0]!r}; set `calibration_column`. "
            f"{nearest(columns[0], fields)}"
        )
    value = fields[column]
    if not value or not str(value).strip():
        return None
    kind = column if column in _CALIBRATION_COLUMNS else "text"
    if isinstance(value, list):
        kind = "conversations" if column == "conversations" else "messages"
    return prompt_from(Record(place, {kind: value}))


def gguf_checkpoint(variant: Variant, source: Path, log: Path, progress: Progress) -> Path:
    """Convert and quantize with llama.cpp. `source` is a folder, or an unquantized GGUF file."""
    kind, recipe = str(variant.scheme.gguf), variant.recipe
    if source.is_dir() and variant.scheme.dtype:
        return converted_gguf(variant, source, kind.lower(), log, progress)
    quantizer = _tool(recipe.quantizer, "quantizer")
    whole = converted_gguf(variant, source, "bf16", log, progress) if source.is_dir() else source
    # A shared build keeps the quantizer's logic in its libraries.
    folders = (quantizer.parent, quantizer.parent.parent / "lib")
    searches = product(folders, ("libllama.*", "libggml-base.*"))
    libraries = {file.resolve() for folder, pattern in searches for file in folder.glob(pattern)}
    inputs = [Path(word) for word in recipe.quantizer_args if Path(word).is_file()]
    key = {
        "source": source_digest(whole, progress),
        "type": kind,
        "arguments": [*recipe.quantizer_args, *map(file_digest, inputs)],
        "quantizer": sorted(map(file_digest, [quantizer, *libraries])),
    }

    def build(target: Path) -> None:
        quantize_gguf(variant, whole, target / _FILE, kind, [], log, progress)

    return cached(f"{variant.folder.name}-{variant.quantization}", key, build, progress) / _FILE


def converted_gguf(
    variant: Variant, source: Path, outtype: str, log: Path, progress: Progress
) -> Path:
    """Convert a model folder to an unquantized GGUF file of `outtype`, in the cache."""
    recipe, converter = variant.recipe, _tool(variant.recipe.converter, "converter")
    command = [recipe.python or sys.executable] if converter.suffix == ".py" else []
    command += [str(converter), str(source), "--outtype", outtype, "--outfile"]
    # Newer converters are a short script over the package beside it.
    code = [converter, *sorted(converter.parent.glob("conversion/*.py"))]
    key = {
        "source": source_digest(source, progress),
        "type": outtype,
        "converter": [file_digest(file) for file in code],
    }

    def build(target: Path) -> None:
        words, doing = [*command, str(target / _FILE)], f"{variant.id}: converting"
        run_command(words, doing, log, variant.env, recipe.timeout, progress)

    return cached(f"{variant.folder.name}-{outtype}-gguf", key, build, progress) / _FILE


def quantize_gguf(
    variant: Variant,
    whole: Path,
    target: Path,
    kind: str,
    more: Sequence[str],
    log: Path,
    progress: Progress,
) -> None:
    """Run `llama-quantize` on an unquantized file. `more` are options, after the recipe's."""
    recipe = variant.recipe
    quantizer = str(_tool(recipe.quantizer, "quantizer"))
    words = [quantizer, *recipe.quantizer_args, *more, str(whole), str(target), kind]
    doing = f"{variant.id}: quantizing to {kind}"
    run_command(words, doing, log, variant.env, recipe.timeout, progress)


def _tool(name: str, key: str) -> Path:
    # A script that is run through Python need not be executable.
    found = name if "/" in name and Path(name).is_file() else shutil.which(name, mode=0)
    if not found:
        raise Unsupported(
            f"{name} was not found: put llama.cpp's on PATH, set `recipe.{key}` in the matrix, "
            "or give a .gguf file as `checkpoint`"
        )
    return Path(found).resolve()
