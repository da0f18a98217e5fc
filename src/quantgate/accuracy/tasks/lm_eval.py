"""`lm_eval:NAME`: a task or a group of lm-evaluation-harness, which supplies prompts and metrics.

lm-eval is imported only when the task's items are read. Written against 0.4.13.

# lm-eval's tasks

With the `lm-eval` extra, `task = "lm_eval:NAME"` gates any task, group or tag of
lm-evaluation-harness, or the path of a YAML file. Its `name` is `lm_eval-NAME` unless you give one.
`limit` applies to each subtask. lm-eval supplies the prompts, filters and metrics, and the build
answers. A task whose version, prompts, filters or metrics have changed is `invalid` until it is
recorded again.

- Multiple choice, log-likelihood and perplexity need teacher-forced logprobs, so a server without
  them skips the task. llama.cpp takes a request for each scored token, which is slow.
- Tasks with images or audio are refused.
- A metric of the whole corpus, such as BLEU, is gated on each item's own score, and reported as
  lm-eval aggregates it. One that gives an item no score gets a note.
- With `chat`, a reasoning model's stop strings and filters apply to its reply alone.
- The tests use local task files. Fetching a shipped task's data from the Hub is untested.
"""

import inspect
import logging
import os
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import chdir, contextmanager, redirect_stderr, suppress
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import cache, cached_property
from io import StringIO
from pathlib import Path
from typing import Any, ClassVar, Self

from msgspec import structs

from quantgate.accuracy.tasks.base import Item, Tally, Task
from quantgate.accuracy.tasks.metrics import figure
from quantgate.accuracy.tasks.spec import Options, TaskSpec
from quantgate.config.options import option
from quantgate.config.parse import resolve_path
from quantgate.config.sampling import Sampling
from quantgate.config.schema import Count, Index, Text, Texts, as_list
from quantgate.core.payloads import Metrics
from quantgate.data.layouts import Row
from quantgate.data.prompts import Prompt, take_subset
from quantgate.data.records import Record
from quantgate.errors import InputError, QuantgateError, missing_extra, nearest
from quantgate.files import digest

PREFIX = "lm_eval:"
# lm-eval's own defaults, so that its few-shot examples and shuffled choices are the same here.
_SEED, _FEWSHOT_SEED = 0, 1234
# The parts of a task's config that decide a score. Those that shape a prompt show in its hash.
_SCORING_KEYS = (
    "output_type", "metric_list", "filter_list", "process_results", "generation_kwargs",
    "repeats", "num_fewshot", "doc_to_target", "doc_to_choice",
)  # fmt: skip
_LENGTH_KEYS = ("max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens")
_SAMPLING_KEYS = (
    "temperature", "top_p", "top_k", "repetition_penalty", "frequency_penalty", "presence_penalty",
)  # fmt: skip


class LmEvalSpec(TaskSpec, frozen=True, kw_only=True):
    #: As lm-eval's `--apply_chat_template`.
    chat: bool = False
    #: As its `--num_fewshot`. Unset, the task's own.
    shots: Index | None = None
    #: As its option of that name.
    fewshot_as_multiturn: bool = True
    #: A folder with lm-eval tasks of your own.
    include_path: Text | None = None
    #: One metric or a list, such as `acc_norm` or `exact_match,strict-match`. Only these are gated.
    #: Unset, all are.
    metric: Text | Texts | None = None
    #: The context length. Unset, the engine's. A longer prompt loses its start, with a note, and a
    #: longer text is scored in windows.
    max_length: Count | None = None
    #: As lm-eval's `--metadata`.
    metadata: dict[str, Any] = {}  # noqa: RUF012 (msgspec copies it)
    #: Needed for a task that runs the model's code, such as HumanEval. quantgate has no sandbox.
    confirm_run_unsafe_code: bool = False
    #: The folder that a task file's relative paths start from. Unset, the matrix file's.
    root: Text | None = None

    path_keys = ("include_path", "root")
    options: ClassVar[Options] = {
        "include-path": option("a folder with lm-eval tasks of your own", "DIR")
    }

    @property
    def target(self) -> str:
        """lm-eval's name for it, or the path of a YAML file."""
        return str(self.task).removeprefix(PREFIX)

    def check(self) -> None:
        if not self.target.strip():
            raise InputError(f"name one of lm-eval's tasks, as in {PREFIX}hellaswag")
        if given := [key for key in ("data", "data_config", "split") if getattr(self, key)]:
            raise InputError(f"`{given[0]}` does not apply to it: its YAML names the data")
        super().check()

    def resolve_paths(self, base: Path) -> Self:
        spec = super().resolve_paths(base)
        if self.target.endswith((".yaml", ".yml")):
            spec = structs.replace(spec, task=f"{PREFIX}{resolve_path(self.target, base)}")
        return structs.replace(spec, root=spec.root or str(base))

    @classmethod
    def keys_for_grading(cls, file: Path, given: Mapping[str, Any]) -> dict[str, Any]:
        return dict(given)


@dataclass
class _MetricTally(Tally):
    # lm-eval's own, by metric, for those that are not a mean over the items.
    aggregations: Mapping[str, Callable[[list[Any]], float]] = field(default_factory=dict)
    _weighted_sums: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    _weights: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    _logged: defaultdict[str, list[Any]] = field(default_factory=lambda: defaultdict(list))
    _unjudged: set[str] = field(default_factory=set)

    def add(self, row: Row) -> None:
        super().add(row)
        for name, value in row["metrics"].items():
            weight = row.get("weights", {}).get(name, 1)
            self._weighted_sums[name] += weight * value
            self._weights[name] += weight
        for name, logged in row.get("logged", {}).items():
            self._logged[name].append(logged)
        self._unjudged.update(row.get("logged", {}).keys() - row["metrics"].keys())

    def measures(self, row: Row) -> Iterator[tuple[str, object]]:
        return super().measures(row) if "output" in row else iter(())

    def figures(self) -> Metrics:
        found = {n: figure(n, total, self._weights[n]) for n, total in self._weighted_sums.items()}
        for name, logged in self._logged.items():
            found.pop(name, None)
            with suppress(Exception):  # The task's own code, which no verdict rests on.
                found[name] = float(self.aggregations[name.partition(",")[0]](logged))
        return super().figures() | {PREFIX + name: value for name, value in found.items()}

    def notes(self) -> list[str]:
        notes = super().notes()
        if names := ", ".join(sorted(self._unjudged)):
            notes.append(f"Not gated, as an item has no score of its own: {names}.")
        return notes


class LmEvalTask(Task):
    """A task or group of lm-eval. `accuracy.harness` grades its rows as they are generated."""

    kind = "lm_eval"
    spec: LmEvalSpec
    spec_type = LmEvalSpec
    default_max_tokens = 256
    numbers_run_zero = True
    graded_columns = ("output", "metrics")
    gold_fields = ("gold_answer",)

    @cached_property
    def subtasks(self) -> dict[str, Any]:
        """lm-eval's task objects by name, with their data loaded."""
        spec = self.spec
        with harness_code(f"load {spec.target}"), chdir(spec.root or "."):
            manager = _manager_for(spec)
            entry = manager.task_index.get(spec.target)
            # Some tasks run code as they are imported, so the YAML is asked first.
            self._refuse_unsafe(spec.target, bool(entry and (entry.cfg or {}).get("unsafe_code")))
            if spec.confirm_run_unsafe_code:
                os.environ.setdefault("HF_ALLOW_CODE_EVAL", "1")
            tasks: dict[str, Any] = manager.load([spec.target])["tasks"]
        for name, task in tasks.items():
            self._refuse_unsafe(name, getattr(task, "UNSAFE_CODE", False))
            if getattr(task, "MULTIMODAL", False):
                raise InputError(f"{name} shows images or audio, and quantgate sends text alone")
            own = task.get_config("num_fewshot")
            # As in lm-eval, a task that sets no examples for itself takes none.
            shots = own if spec.shots is None or own == 0 else spec.shots
            task.set_config(key="num_fewshot", value=shots or 0)
        if not tasks:
            raise InputError(f"lm-eval's {spec.target} holds no task")
        return tasks

    def _refuse_unsafe(self, name: str, is_unsafe: bool) -> None:
        if is_unsafe and not self.spec.confirm_run_unsafe_code:
            raise InputError(
                f"{name} runs code that the model writes, with your permissions. To allow that, "
                "set `confirm_run_unsafe_code = true` on the task, and run it in a sandbox."
            )

    def read_items(self) -> Iterator[Item]:
        spec = self.spec
        for name, task in self.subtasks.items():
            with harness_code(f"read {name}"):
                # Some tasks process their documents anew each time that they are asked for.
                docs = task.eval_docs
                for index in take_subset(range(len(docs)), spec.limit, spec.random_seed):
                    text, gold = task.doc_to_text(docs[index]), task.doc_to_target(docs[index])
                    fields = {"subtask": name, "doc_id": index, "gold_answer": digest(str(gold))}
                    prompt = Prompt(id=f"{name}/{index}", text=str(text or gold) or name)
                    yield Item(prompt.id, prompt, fields)

    @cached_property
    def items(self) -> list[Item]:
        """The chosen items of every subtask. As in lm-eval, `limit` is for each subtask."""
        if items := [*self.read_items()]:
            return items
        raise InputError(f"lm-eval's {self.spec.target} has no documents")

    def instances(self, chat_template: Callable[..., str] | None) -> dict[str, list[Any]]:
        """lm-eval's requests for each item, with `chat_template` as it would call one."""
        found: dict[str, list[Any]] = {item.id: [] for item in self.items}
        # Examples are drawn in turn, so all earlier documents are built too, whatever the subset.
        ends = {item.fields["subtask"]: item.fields["doc_id"] + 1 for item in self.items}
        for name, end in ends.items():
            task = self.subtasks[name]
            with harness_code(f"build the prompts of {name}"):
                task.set_fewshot_seed(seed=_FEWSHOT_SEED)
                task.build_all_requests(
                    limit=end,
                    system_instruction=self.spec.system,
                    apply_chat_template=bool(chat_template),
                    fewshot_as_multiturn=self.spec.fewshot_as_multiturn and bool(chat_template),
                    chat_template=chat_template,
                )
            for instance in task.instances:
                found.get(f"{name}/{instance.doc_id}", []).append(instance)
        return found

    def sampling(self, run: int = 0) -> Sampling:
        """The sampling settings of the first subtask that generates. Each request has its own."""
        configs = (task.get_config("generation_kwargs") for task in self.subtasks.values())
        return self.sampling_for(next(filter(None, configs), {}), self.spec.seed + run)

    def sampling_for(self, settings: Mapping[str, Any], seed: int) -> Sampling:
        """Convert lm-eval's `generation_kwargs`. The keys that the user set take precedence."""
        spec, plain = self.spec, Sampling()
        known = (*_LENGTH_KEYS, *_SAMPLING_KEYS, "until", "do_sample")
        for key, value in settings.items():
            # The rest change nothing when they are off, as is one beam.
            if key not in known and value and (key, value) != ("num_beams", 1):
                raise InputError(
                    f"{spec.target} sets `{key}`, which quantgate's engines do not take"
                )
        fields = {key: settings[key] for key in _SAMPLING_KEYS if settings.get(key) is not None}
        if settings.get("do_sample") is not None:
            fields["temperature"] = fields.get("temperature", 1.0) if settings["do_sample"] else 0.0
        fields["top_k"] = max(fields.get("top_k", 0), 0)
        for key in _SAMPLING_KEYS:
            if getattr(spec, key) != getattr(plain, key):
                fields[key] = getattr(spec, key)
        lengths = (spec.max_tokens, *map(settings.get, _LENGTH_KEYS), self.default_max_tokens)
        max_tokens = int(next(filter(None, lengths)))
        stop = tuple(filter(None, [*as_list(settings.get("until") or []), *spec.stop]))
        return Sampling(max_tokens=max_tokens, stop=stop, seed=seed, **fields)

    def judge(self, text: str, row: Row, cut_off: bool) -> Row:
        if not isinstance(row.get("metrics"), dict) or "outcome" not in row:
            raise InputError("it is not a row of `quantgate generate` for one of lm-eval's tasks")
        return {}

    def grade(self, record: Record) -> Row:
        return record.fields | self.judge("", record.fields, cut_off=False)

    def tally(self) -> Tally:
        tasks = vars(self).get("subtasks", {}).values()  # Stored rows are scored with no lm-eval.
        return _MetricTally(aggregations={k: v for t in tasks for k, v in t.aggregation().items()})

    def holds_subset(self) -> bool:
        return self.spec.limit in Counter(item.fields["subtask"] for item in self.items).values()

    def limit_to_hold(self, counts: Counter[str]) -> int:
        return max(counts.values())

    @property
    def private(self) -> bool:
        return any("gpqa" in f"{n} {t.DATASET_PATH}".lower() for n, t in self.subtasks.items())

    @property
    def scorer_identity(self) -> str:
        configs = {
            name: [task.VERSION, *(_plain(task.get_config(key)) for key in _SCORING_KEYS)]
            for name, task in self.subtasks.items()
        }
        versions = ", ".join(sorted({str(config[0]) for config in configs.values()}))
        return f"lm-eval task version {versions}, config {digest([configs, self.spec.metric])}"


def _plain(value: Any) -> Any:
    """A part of a config as data that is the same on every machine. A function is its source."""
    if isinstance(value, Mapping):
        return {str(key): _plain(one) for key, one in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str):
        return [*map(_plain, value)]
    if callable(value):
        with suppress(OSError, TypeError):
            return inspect.getsource(value)
        return getattr(value, "__qualname__", type(value).__name__)
    return value if isinstance(value, str | int | float | None) else type(value).__name__


@contextmanager
def harness_code(action: str) -> Iterator[None]:
    """Run lm-eval's or a task's code seeded, without progress bars, and with plain errors."""
    import numpy as np

    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    states = random.getstate(), np.random.get_state()
    random.seed(_SEED)
    np.random.seed(_FEWSHOT_SEED)
    try:
        with redirect_stderr(StringIO()):
            yield
    except QuantgateError:
        raise
    except Exception as error:  # A task may raise anything.
        if isinstance(error, ModuleNotFoundError) and (error.name or "").startswith("lm_eval"):
            # Not a skip: no engine or machine could run the task, which would go unchecked.
            raise InputError(str(missing_extra("lm-eval", "lm-eval"))) from None
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:500]
        raise InputError(f"lm-eval cannot {action} ({cause})") from None
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


def _manager_for(spec: LmEvalSpec) -> Any:
    """Indexing lm-eval's own tasks takes ten seconds, so it is done only if one is needed."""
    from lm_eval.tasks import TaskManager
    from lm_eval.tasks._index import TaskIndex

    if spec.include_path and not Path(spec.include_path).is_dir():
        raise InputError(f"include_path: {spec.include_path} is not a folder")
    manager = TaskManager(None, spec.include_path, False, spec.metadata or None)
    index, file = manager.task_index, Path(spec.target)
    if file.suffix in (".yaml", ".yml"):
        entry = TaskIndex.entry_from_path(file) if file.is_file() else None
        if not entry:
            raise InputError(f"{file} is not the YAML file of a task or a group")
        index[spec.target] = entry
    if not _is_within(spec.target, index):
        index.update({**_shipped_index(), **index})
    if spec.target not in index:
        # There are too many tasks to list, so there is a hint only if a name is close.
        close = get_close_matches(spec.target.lower(), index, n=1)
        hint = f" {nearest(spec.target, close)}" if close else ""
        own = "For one of your own, set `include_path`."
        raise InputError(f"lm-eval has no task {spec.target!r}. {own}{hint}")
    return manager


def _is_within(member: Any, index: Mapping[str, Any]) -> bool:
    """Whether a task, and all that is in it if it is a group, is in `index`."""
    if isinstance(member, list):
        return all(_is_within(one, index) for one in member)
    if isinstance(member, dict):
        return _is_within(member.get("task", member.get("group")), index)
    if member not in index:
        return False
    members = (index[member].cfg or {}).get("task")
    return not isinstance(members, list) or _is_within(members, index)


@cache
def _shipped_index() -> dict[str, Any]:
    from lm_eval.tasks import TaskManager

    return dict(TaskManager().task_index)
