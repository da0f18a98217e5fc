"""The token ids that a calibrated build, such as GPTQ or AWQ, starts from."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from quantgate.config.variant import Recipe
from quantgate.data.images import listed_images
from quantgate.data.layouts import LeftOut, in_own_layout
from quantgate.data.prompts import Prompt, prompt_from, read_prompts
from quantgate.data.records import Record, read_source
from quantgate.data.tokenizer import Tokenizer
from quantgate.errors import InputError, nearest
from quantgate.files import shipped_root

_COLUMNS = ("text", "messages", "prompt")


def calibration_file(recipe: Recipe) -> Path | None:
    """The local file or folder that calibration reads, or None for a data set on the Hub."""
    if recipe.calibration is None:
        return shipped_root() / "fixtures" / "prompts" / "calibration.jsonl"
    return Path(recipe.calibration) if Path(recipe.calibration).is_absolute() else None


def calibration_samples(recipe: Recipe, tokenizer: Tokenizer) -> list[tuple[int, ...]]:
    """Token ids of the first `recipe.samples` non-empty rows. Messages use the chat template.

    Where the recipe names no text, they are the shipped prompts, for the model itself to answer.
    """
    source = str(calibration_file(recipe) or recipe.calibration)
    if recipe.calibration is None:
        return [*map(tokenizer.encode, read_prompts(source)[: recipe.samples])]
    columns = [recipe.calibration_column] if recipe.calibration_column else _COLUMNS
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
    kind = column if column in _COLUMNS else "text"
    if isinstance(value, list):
        kind = "conversations" if column == "conversations" else "messages"
    return prompt_from(Record(place, {kind: value, "images": listed_images(fields)}))
