"""The text that GPTQ and AWQ calibrate on."""

from itertools import islice
from pathlib import Path

from quantgate.config.variant import Recipe
from quantgate.data.prompts import prompt_from
from quantgate.data.sources import read_source
from quantgate.data.tokenizer import Tokenizer
from quantgate.errors import InputError, nearest
from quantgate.files import shipped_root

_COLUMNS = ("text", "messages", "prompt")


def calibration_file(recipe: Recipe) -> Path | None:
    """None for a data set on the Hub."""
    if recipe.calibration is None:
        return shipped_root() / "fixtures" / "calibration.jsonl"
    return Path(recipe.calibration) if Path(recipe.calibration).is_absolute() else None


def calibration_samples(recipe: Recipe, tokenizer: Tokenizer) -> list[tuple[int, ...]]:
    """The first `samples` rows that hold anything. A list of messages is templated as a chat."""
    source = str(calibration_file(recipe) or recipe.calibration)
    columns = [recipe.calibration_column] if recipe.calibration_column else _COLUMNS
    rows = read_source(
        source,
        columns,
        config=recipe.calibration_config,
        split=recipe.calibration_split,
        stream=True,
    )
    samples = []
    for place, fields in islice(rows, 100 * recipe.samples):
        column = next((name for name in columns if name in fields), None)
        if column is None:
            raise InputError(
                f"{place}: no column {columns[0]!r}; set `calibration_column`. "
                f"{nearest(columns[0], fields)}"
            )
        value = fields[column]
        if value and str(value).strip():
            kind = (
                "messages" if isinstance(value, list) else column if column in _COLUMNS else "text"
            )
            samples.append(
                tokenizer.encode(prompt_from(place, {kind: value}))[: recipe.sample_tokens]
            )
        if len(samples) == recipe.samples:
            break
    if not samples:
        raise InputError(f"{source} holds no calibration text")
    return samples
