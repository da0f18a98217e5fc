"""Building a compressed-tensors or a 2:4 checkpoint, through the cache."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from quantgate.checkpoints.builders import Job
from quantgate.checkpoints.cache import cached
from quantgate.checkpoints.identity import file_digest, source_digest
from quantgate.errors import missing_extra
from quantgate.matrix.variant import Variant
from quantgate.process.remote import Remote, Wait
from quantgate.progress import Progress
from quantgate.workloads.calibration import calibration_file, calibration_samples
from quantgate.workloads.tokenizer import Tokenizer

# Raise this when a change to the builders changes what they build.
_BUILDERS_VERSION = 1


def compressed_checkpoint(
    variant: Variant, source: Path, tokenizer: Tokenizer, log: Path, progress: Progress
) -> Path:
    recipe, name = variant.recipe, variant.quantization
    builder = Remote(
        variant.id,
        python=recipe.python,
        env=variant.env,
        log=log,
        progress=progress,
        on_missing=lambda module: missing_extra(module, "quantize", recipe.python),
    )
    wait = Wait(f"building the {name} checkpoint", recipe.timeout, "recipe.timeout")

    def build(target: Path) -> None:
        samples = calibration_samples(recipe, tokenizer) if variant.scheme.calibrated else []
        builder.call("build", str(target), samples, wait=wait)

    try:
        job = Job(str(source), name, recipe, variant.trust_remote_code)
        builder.build("quantgate.checkpoints.builders:Builder", job, wait)
        key = {
            "source": source_digest(source, progress),
            "quantization": name,
            "recipe": _settings_that_matter(variant, tokenizer),
            "tools": builder.call("tool_versions", wait=wait).value,
            "builders": _BUILDERS_VERSION,
        }
        return cached(f"{variant.folder.name}-{name}", key, build, progress)
    finally:
        builder.close()


def _settings_that_matter(variant: Variant, tokenizer: Tokenizer) -> dict[str, Any]:
    recipe = asdict(variant.recipe)
    if not variant.scheme.calibrated:
        return {"group_size": recipe["group_size"]} if variant.quantization == "w4a16" else {}
    settings = {k: v for k, v in recipe.items() if k.startswith(("calibration", "sample"))}
    settings |= {"bits": recipe["bits"], "group_size": recipe["group_size"]}
    if local := calibration_file(variant.recipe):
        files = sorted(f for f in local.rglob("*") if f.is_file()) if local.is_dir() else [local]
        settings["calibration"] = [file_digest(file) for file in files]
    return {**settings, "tokenizer": tokenizer.fingerprint}
