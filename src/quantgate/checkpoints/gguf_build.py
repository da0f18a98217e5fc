"""Building GGUF files with llama.cpp's own converter and quantizer, through the cache."""

import shutil
import sys
from pathlib import Path

from quantgate.checkpoints.cache import cached
from quantgate.checkpoints.identity import file_digest, source_digest
from quantgate.errors import Unsupported
from quantgate.matrix.variant import Variant
from quantgate.process.command import run_command
from quantgate.progress import Progress

_FILE = "model.gguf"


def gguf_checkpoint(variant: Variant, source: Path, log: Path, progress: Progress) -> Path:
    """`source` is a model folder, or an unquantized GGUF file."""
    kind, recipe = str(variant.scheme.gguf), variant.recipe

    def run(command: list[str], doing: str) -> None:
        run_command(command, f"{variant.id}: {doing}", log, variant.env, recipe.timeout, progress)

    def convert(outtype: str) -> Path:
        converter = _tool(recipe.converter, "converter")
        command = [recipe.python or sys.executable] if converter.suffix == ".py" else []
        command += [str(converter), str(source), "--outtype", outtype, "--outfile"]
        # Newer converters are a short script over the package beside it.
        code = [converter, *sorted(converter.parent.glob("conversion/*.py"))]
        key = {
            "source": source_digest(source, progress),
            "type": outtype,
            "converter": [file_digest(file) for file in code],
        }
        label = f"{variant.folder.name}-{outtype}-gguf"
        return (
            cached(label, key, lambda t: run([*command, str(t / _FILE)], "converting"), progress)
            / _FILE
        )

    if source.is_dir() and variant.scheme.dtype:
        return convert(kind.lower())
    quantizer = _tool(recipe.quantizer, "quantizer")
    whole = convert("bf16") if source.is_dir() else source
    # A shared build keeps the quantizer's logic in its libraries.
    places = (quantizer.parent, quantizer.parent.parent / "lib")
    libraries = {
        f.resolve() for p in places for n in ("llama", "ggml-base") for f in p.glob(f"lib{n}.*")
    }
    inputs = [Path(word) for word in recipe.quantizer_args if Path(word).is_file()]
    key = {
        "source": source_digest(whole, progress),
        "type": kind,
        "arguments": [*recipe.quantizer_args, *map(file_digest, inputs)],
        "quantizer": sorted(map(file_digest, [quantizer, *libraries])),
    }

    def quantize(target: Path) -> None:
        words = [str(quantizer), *recipe.quantizer_args, str(whole), str(target / _FILE), kind]
        run(words, "quantizing")

    return cached(f"{variant.folder.name}-{variant.quantization}", key, quantize, progress) / _FILE


def _tool(name: str, key: str) -> Path:
    # A script that is run through Python need not be executable.
    found = name if "/" in name and Path(name).is_file() else shutil.which(name, mode=0)
    if not found:
        raise Unsupported(
            f"{name} was not found: put llama.cpp's on PATH, set `recipe.{key}` in the matrix, "
            "or give a .gguf file as `checkpoint`"
        )
    return Path(found).resolve()
