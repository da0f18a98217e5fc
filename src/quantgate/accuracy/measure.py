"""Runs a task's items on an engine, and scores the answers."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from msgspec import structs

from quantgate.accuracy.snapshot import ItemScores
from quantgate.accuracy.tasks.answers import after_thinking
from quantgate.accuracy.tasks.base import Generation, Item, Row, Tally, Task, score_of
from quantgate.config.sampling import Sampling
from quantgate.data.records import Record
from quantgate.engines.engine import Engine
from quantgate.engines.protocol import Tokens
from quantgate.errors import InputError
from quantgate.files import digest
from quantgate.store.snapshots import Fingerprint


class Answerer:
    """Turns a task's items into output rows. The gate and `generate` both use it."""

    def __init__(self, engine: Engine, task: Task) -> None:
        self.engine, self.task = engine, task
        # Empty for an item that is skipped.
        self.prompts: dict[str, Tokens] = {
            item.id: engine.tokenizer.encode(item.prompt) if item.prompt else ()
            for item in task.items
        }

    def batches(
        self, sampling: Sampling, items: Sequence[Item], start: int = 0
    ) -> Iterator[list[Row]]:
        """Output rows in the order of the items, a batch at a time, from item `start` on."""
        size = self.engine.info.batch_size
        for at in range(start, len(items), size):
            done = round(20 * at / len(items))
            bar = f"{self.task.spec.name} [{'#' * done:-<20}] {at}/{len(items)}"
            yield self._answer(items[at : at + size], sampling, bar)

    def errors(self, sampling: Sampling, items: Sequence[Item]) -> dict[str, str]:
        """An error message for each item whose prompt does not fit in the context."""
        asked = (item.id for item in items if item.prompt)
        found = {id_: self.engine.overflow(self.prompts[id_], sampling.max_tokens) for id_ in asked}
        return {id_: f"the prompt {problem}" for id_, problem in found.items() if problem}

    def _answer(self, items: Sequence[Item], sampling: Sampling, status: str) -> list[Row]:
        errors = self.errors(sampling, items)
        asked = [item for item in items if item.prompt and item.id not in errors]
        prompts = [self.prompts[item.id] for item in asked]
        answers, seconds = self.engine.generate_timed(prompts, sampling, f"answering {status}")
        answered = dict(zip((item.id for item in asked), answers, strict=True))
        variant = self.engine.variant
        blank = Generation(model=variant.model, quantization=self._label(), sampling=sampling)
        rows = []
        for item in items:
            made = replace(blank, prompt_tokens=len(self.prompts[item.id]))
            ending: Row = {"finish_reason": None}
            if item.id in errors:
                ending = {"finish_reason": "error", "error": errors[item.id]}
            elif answer := answered.get(item.id):
                ending = {"finish_reason": answer.finish_reason}
                made = replace(
                    made,
                    text=answer.text,
                    token_ids=list(answer.tokens) if answer.token_count is None else None,
                    n_tokens=answer.n_tokens,
                    batch_seconds=seconds,
                    seconds=seconds / len(asked),
                )
            columns = self.task.row(item, made)
            rows.append({"problem_id": item.id, **columns, "n_tokens": made.n_tokens, **ending})
        return rows

    def _label(self) -> str:
        """The `quantization` column. Calibrated methods get their bit width, as in `awq_w4`."""
        variant = self.engine.variant
        if not variant.scheme.takes_bits:
            return variant.quantization
        found = self.engine.info.quantization or f"w{variant.recipe.bits}"
        return f"{variant.quantization}_{found.partition('a')[0]}"


# To confirm a borderline result, a sampled task gets this many times as many runs.
_CONFIRMATION_FACTOR = 4


class AccuracyProbe:
    """Generates a task's answers once, on first use, and grades them for the gate."""

    def __init__(self, engine: Engine, task: Task) -> None:
        self.engine, self.task = engine, task
        self._answerer = Answerer(engine, task)
        self._asked = [item for item in task.items if item.prompt]
        # Translations with no reference in the data are scored against the reference variant's.
        self.lacks_references = task.lacks_references()
        self.graded: list[list[Row]] = []
        # By run and id.
        self._answered: dict[tuple[int, str], Row] = {}

    def widened(self, items: int) -> "AccuracyProbe | None":
        """A probe that adds evidence to this one's: up to `items` items, or else more runs.

        None for a greedy task on all its items, which would only give the same answers again.
        """
        spec = self.task.spec
        if spec.limit and items > len(self._asked):
            spec = structs.replace(spec, limit=items + len(self.task.items) - len(self._asked))
        elif spec.temperature:
            spec = structs.replace(spec, runs=_CONFIRMATION_FACTOR * spec.runs)
        else:
            return None
        wider = AccuracyProbe(self.engine, type(self.task)(spec))
        wider._answered = self._answered
        return wider

    @cached_property
    def fingerprint(self) -> Fingerprint:
        tokenizer = self.engine.tokenizer.fingerprint
        return Fingerprint.of(self.task.scorer_identity, tokenizer, self.task.sampling(), {})

    @cached_property
    def hashes(self) -> dict[str, str]:
        prompts, gold = self._answerer.prompts, self.task.gold_fields
        return {
            i.id: digest([prompts[i.id], [i.fields.get(key) for key in gold]]) for i in self._asked
        }

    def own_outputs(self) -> dict[str, str]:
        return {row["problem_id"]: after_thinking(row["output"]).strip() for row in self._runs[0]}

    def scores(self, fallbacks: Mapping[str, str], keep_outputs: bool) -> list[ItemScores]:
        """Grade every run. `fallbacks` are the references for items whose data has none."""
        self.graded = [[self._grade(row, fallbacks) for row in rows] for rows in self._runs]
        return [
            ItemScores(
                id=item.id,
                hash=self.hashes[item.id],
                scores=[round(float(score_of(row) or 0), 6) for row in rows],
                outcomes=[row["outcome"] for row in rows],
                output=fallbacks.get(item.id)
                if keep_outputs and "reference" not in item.fields
                else None,
            )
            for item, *rows in zip(self.task.items, *self.graded, strict=True)
            if item.prompt
        ]

    def tally(self, *runs: list[Row]) -> Tally:
        tally = self.task.tally()
        for row in (row for rows in runs for row in rows):
            tally.add(row)
        return tally

    def _grade(self, row: Row, fallbacks: Mapping[str, str]) -> Row:
        id_ = row["problem_id"]
        with_reference = {"reference": fallbacks[id_], **row} if id_ in fallbacks else row
        return self.task.grade(Record(f"{self.task.spec.name}, {id_}", with_reference))

    @cached_property
    def _runs(self) -> list[list[Row]]:
        task = self.task
        if errors := self._answerer.errors(task.sampling(), task.items):
            id_, problem = next(iter(errors.items()))
            raise InputError(
                f"{len(errors)} items cannot be asked, and none may be left out. {id_}: {problem}"
            )
        for run in range(task.spec.runs):
            wanted = [item for item in task.items if (run, item.id) not in self._answered]
            for rows in self._answerer.batches(task.sampling(run), wanted):
                self._answered.update({(run, row["problem_id"]): row for row in rows})
        return [[self._answered[run, i.id] for i in task.items] for run in range(task.spec.runs)]
