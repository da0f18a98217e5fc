"""Answers lm-eval's requests on an engine, and has lm-eval's filters and metrics grade them.

Text becomes tokens as in lm-eval's `hf` model, so that the two give the same scores.
"""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import islice
from typing import Any, NamedTuple

from quantgate.accuracy.answering import Answerer, before_stop
from quantgate.accuracy.tasks.base import Item
from quantgate.accuracy.tasks.lm_eval import LmEvalTask, harness_code
from quantgate.accuracy.tasks.metrics import (
    GOLD_PROBABILITY,
    ItemValue,
    is_usually_lower_better,
    metric_name,
    read_metric,
)
from quantgate.config.sampling import Sampling
from quantgate.config.schema import as_list
from quantgate.data.layouts import Row
from quantgate.data.prompts import Prompt
from quantgate.data.thinking import reply_of
from quantgate.engines.engine import Engine
from quantgate.engines.protocol import Tokens
from quantgate.errors import InputError, nearest
from quantgate.files import digest

# lm-eval's, for a model that states no length.
_DEFAULT_LENGTH = 2048


class _Tokenized(str):
    """The text of a chat, from a tokenizer that can encode it only as a chat, as Mistral's."""

    tokens: Tokens


class _Generated(NamedTuple):
    output: str
    reply: str
    n_tokens: int
    is_cut_off: bool


class HarnessAnswerer(Answerer):
    task: LmEvalTask

    def __init__(self, engine: Engine, task: LmEvalTask) -> None:
        super().__init__(engine, task)
        engine_limit = engine.info.max_length
        limits = [limit for limit in (task.spec.max_length, engine_limit) if limit]
        self._length = min(limits, default=_DEFAULT_LENGTH)
        # lm-eval's length is of the input, which lacks the last token that is scored.
        self._scored_length = min(self._length + 1, engine_limit or self._length + 1)
        self._encode = lru_cache(maxsize=8)(self._encoded)
        self._shortened: set[str] = set()

    @cached_property
    def _instances(self) -> dict[str, list[Any]]:
        return self.task.instances(self._chat if self.task.spec.chat else None)

    @cached_property
    def requests(self) -> Mapping[str, object]:
        return {id_: self._hash(id_, instances) for id_, instances in self._instances.items()}

    def require_engine(self) -> None:
        if any(task.OUTPUT_TYPE != "generate_until" for task in self.task.subtasks.values()):
            # Too unlikely to be among the top tokens, which are all that some servers give.
            ids = self.engine.tokenizer.ordinary_ids
            self.engine.likelihoods([self._encode("Hello")], [(ids[-1], ids[len(ids) // 2])])

    def errors(self, sampling: Sampling, items: Sequence[Item]) -> dict[str, str]:
        return {}

    def notes(self) -> list[str]:
        if not self._shortened:
            return []
        return [
            f"{len(self._shortened)} prompts lost their start to fit in {self._length:,} tokens, "
            "as they do in lm-eval."
        ]

    def _hash(self, id_: str, instances: Sequence[Any]) -> str:
        """Hash an item's texts, and the context length if that changes what the model sees."""
        texts = [[part for part in one.args if isinstance(part, str)] for one in instances]
        first = instances[0]
        is_rolling = first.request_type == "loglikelihood_rolling"
        room = self._scored_length - 1 if is_rolling else self._scored_length
        if first.request_type == "generate_until":
            room = self._length - self.task.sampling_for(first.args[1], 0).max_tokens
        longest = max(map("".join, texts), key=len)
        # A token is at least a byte, so most texts need not be encoded.
        is_cut = len(longest.encode()) >= room and len(self._encode(longest)) > room
        if is_cut and not is_rolling:
            self._shortened.add(id_)
        return digest([texts, self.engine.tokenizer.start_ids, room if is_cut else None])

    def _chat(self, messages: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        tokenizer, spec = self.engine.tokenizer, self.task.spec
        if not tokenizer.template.exists:
            raise InputError(f"{self.engine.variant.model_name} has no chat template for `chat`")
        prompt = Prompt(messages=messages, chat_template_kwargs=spec.chat_template_kwargs)
        rendered = tokenizer.template.render(prompt, continues=not add_generation_prompt)
        if isinstance(rendered, str):
            return rendered
        text = _Tokenized(tokenizer.decode(rendered, special=True))
        text.tokens = rendered
        return text

    def _encoded(self, text: str) -> Tokens:
        if isinstance(text, _Tokenized):
            return text.tokens
        return self.engine.tokenizer.encode(Prompt(text=text)) if text else ()

    @cached_property
    def _start(self) -> Tokens:
        """What a text is conditioned on where there is no context."""
        tokenizer = self.engine.tokenizer
        return tuple(id_ for id_ in (tokenizer.bos_id, tokenizer.eos_id) if id_ is not None)[:1]

    def _answer(self, items: Sequence[Item], sampling: Sampling, status: str) -> list[Row]:
        instances = [one for item in items for one in self._instances[item.id]]
        for instance in instances:
            instance.resps, instance.filtered_resps = [], {}
        self._score([one for one in instances if one.request_type != "generate_until"], status)
        asking = [one for one in instances if one.request_type == "generate_until"]
        generated = self._generate(asking, sampling.seed, status)
        made = self._blank_generation(sampling)
        rows = []
        for item in items:
            own = self._instances[item.id]
            answers = [answer for one in own for answer in generated.get(id(one), ())]
            with harness_code(f"grade {item.id}"):
                graded = self._graded(self.task.subtasks[item.fields["subtask"]], own, answers)
            rows.append({"problem_id": item.id, **self.task.row(item, made), **graded})
        return rows

    def _score(self, instances: Sequence[Any], status: str) -> None:
        windows = [[*self._windows(one)] for one in instances]
        pairs = [pair for own in windows for pair in own]
        found = iter(self.engine.likelihoods([p for p, _ in pairs], [a for _, a in pairs], status))
        for instance, own in zip(instances, windows, strict=True):
            parts = [*islice(found, len(own))]
            total = math.fsum(logprob for logprob, _ in parts)
            is_rolling = instance.request_type == "loglikelihood_rolling"
            answer = total if is_rolling else (total, all(is_greedy for _, is_greedy in parts))
            instance.resps = [answer] * instance.repeats

    def _windows(self, instance: Any) -> Iterator[tuple[Tokens, Tokens]]:
        """The contexts and continuations whose log-likelihoods add up to the request's."""
        most = self._scored_length
        if instance.request_type == "loglikelihood_rolling":
            tokens = self._start + self._encode(instance.args[0])
            for at in range(1, len(tokens), most - 1):
                end = min(at + most - 1, len(tokens))
                yield tokens[max(end - most, 0) : at], tokens[at:end]
            return
        context, continuation = self._pair(*instance.args)
        if len(continuation) >= most:
            raise InputError(f"{instance.task_name}: a continuation is over {most - 1} tokens")
        if continuation:
            yield context[len(continuation) - most :], continuation

    def _pair(self, context: str, continuation: str) -> tuple[Tokens, Tokens]:
        encode_alone = self.engine.tokenizer.encode_text
        if isinstance(context, _Tokenized):
            return context.tokens, encode_alone(continuation)
        if not context.strip():
            tokens = encode_alone(context + continuation)
            return self._start, tokens[1:] if tokens[:1] == self._start else tokens
        # Spaces at the end of the context belong to the continuation's first token.
        prefix = self._encode(context.rstrip())
        return prefix, self._encode(context + continuation)[len(prefix) :]

    def _generate(
        self, instances: Sequence[Any], seed: int, status: str
    ) -> dict[int, list[_Generated]]:
        """Fills in each instance's responses. Returns its answers, by the instance's `id`."""
        groups: dict[Sampling, list[Any]] = defaultdict(list)
        for instance in instances:
            groups[self.task.sampling_for(instance.args[1], seed)] += [instance] * instance.repeats
        found = defaultdict(list)
        for sampling, members in groups.items():
            room = self._length - sampling.max_tokens
            if room < 1:
                raise InputError(
                    f"{self.task.spec.name} answers in up to {sampling.max_tokens} tokens, which "
                    f"leaves no room for a prompt in {self._length}: lower `max_tokens`"
                )
            prompts = [(self._encode(one.args[0]) or self._start)[-room:] for one in members]
            # A task's stop strings are for the reply. In the reasoning they would end it early.
            may_reason = self.task.spec.chat and self.engine.tokenizer.marks
            sent = replace(sampling, stop=()) if may_reason else sampling
            answers, _ = self.engine.generate_timed(prompts, sent, status)
            for instance, prompt, answer in zip(members, prompts, answers, strict=True):
                output, marks = self._marked_text(prompt, answer, sent)
                reply = reply_of(output, marks) if marks else output
                reply = reply if reply == output else reply.lstrip()
                response = before_stop(reply, sampling.stop)
                instance.resps.append(response)
                is_cut_off = answer.finish_reason == "length" and response == reply
                found[id(instance)].append(_Generated(output, reply, answer.n_tokens, is_cut_off))
        return found

    def _graded(self, task: Any, instances: list[Any], answers: Sequence[_Generated]) -> Row:
        task._instances = instances  # The filters work on these, and have no argument for them.
        task.apply_filters()
        row: Row = {"metrics": {}, "weights": {}, "logged": {}, "lower_is_better": []}
        only_reasoned = [a for a in answers if a.output.strip() and not a.reply.strip()]
        never_replied = 0 < len(only_reasoned) == len(answers)
        for name, logged in self._logged(task, instances).items():
            metric = name.partition(",")[0]
            reading = read_metric(name, logged)
            if not _is_mean_over_items(metric, logged, reading):
                row["logged"][name] = logged
            reading = reading or _aggregated_alone(task, metric, logged)
            if reading is None:
                continue
            if not math.isfinite(reading.value):
                raise InputError(f"{name} is {reading.value}, which cannot be compared")
            row["metrics"][name] = reading.value
            higher = task.higher_is_better().get(metric)
            is_lower = is_usually_lower_better(name) if higher is None else not higher
            if is_lower:
                row["lower_is_better"].append(name)
            elif never_replied:  # Some metrics reward silence, as a rule against commas does.
                row["metrics"][name] = min(reading.value, 0.0)
            if reading.weight != 1:
                row["weights"][name] = reading.weight
            row["labels"] = row.get("labels") or reading.labels
        if not row["metrics"]:
            raise InputError(
                f"no metric gives an item a score: {', '.join(row['logged']) or 'none'}"
            )
        is_choice = task.OUTPUT_TYPE == "multiple_choice" and "acc" in row["metrics"]
        # That metric has a second request for each choice.
        if is_choice and "acc_mutual_info" not in task.aggregation():
            row["metrics"][GOLD_PROBABILITY] = _gold_probability(task, instances)
        return {key: value for key, value in row.items() if value} | _described(instances, answers)

    def _logged(self, task: Any, instances: Sequence[Any]) -> dict[str, Any]:
        """What lm-eval would log for one item, for each of the chosen metrics."""
        found = {}
        for name in instances[0].filtered_resps:
            responses = [instance.filtered_resps[name] for instance in instances]
            for metric, value in task.process_results(instances[0].doc, responses).items():
                found[metric_name(metric, name)] = json.loads(json.dumps(value, default=_listed))
        wanted = as_list(self.task.spec.metric or [])
        chosen = {n: found[n] for one in wanted for n in found if one in (n, n.partition(",")[0])}
        if wanted and not chosen:
            raise InputError(
                f"{task.task_name} has no metric {wanted[0]!r}. {nearest(wanted[0], found)}"
            )
        return chosen or found


def _is_mean_over_items(metric: str, logged: Any, reading: ItemValue | None) -> bool:
    """Whether the items' readings give the task's figure, with no need for lm-eval's own code."""
    if reading is None:
        return False
    is_loss = is_usually_lower_better(metric) and metric != "ter"
    if isinstance(logged, int | float) or reading.weight != 1 or is_loss:
        return True
    return all(isinstance(one, bool) for one in logged)


def _gold_probability(task: Any, instances: Sequence[Any]) -> float:
    """The share of the probability on the choices that the task grades as right."""
    likelihoods = [instance.resps[0][0] for instance in instances]
    chances = [math.exp(one - max(likelihoods)) for one in likelihoods]
    right = []
    for choice, chance in enumerate(chances):
        # Grade the item as if this choice were the likeliest.
        responses = [(-1.0 if n == choice else -2.0, False) for n in range(len(chances))]
        if task.process_results(instances[0].doc, responses)["acc"] == 1:
            right.append(chance)
    return math.fsum(right) / math.fsum(chances)


def _listed(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _aggregated_alone(task: Any, metric: str, logged: Any) -> ItemValue | None:
    """An item's score on a metric of the task's own, as that of a corpus with this item alone."""
    with suppress(Exception):
        value = float(task.aggregation()[metric]([logged]))
        return ItemValue(value) if math.isfinite(value) else None
    return None


def _described(instances: Sequence[Any], answers: Sequence[_Generated]) -> Row:
    if not answers:
        responses = [instance.resps[0] for instance in instances]
        scores = [one if isinstance(one, float) else one[0] for one in responses]
        return {"loglikelihoods": scores, "outcome": "scored"}
    first, outcome = answers[0], "scored"
    if first.is_cut_off:
        outcome = "truncated"
    elif not first.output.strip():
        outcome = "empty"
    elif all(found == "[invalid]" for found in instances[0].filtered_resps.values()):
        outcome = "unparsed"
    return {
        "output": first.output,
        "n_tokens": round(sum(answer.n_tokens for answer in answers) / len(answers)),
        "finish_reason": "length" if first.is_cut_off else "stop",
        "outcome": outcome,
    }
