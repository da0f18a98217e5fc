"""The graders' time on looping answers, and lm-eval's tasks on a real model."""

import json
import random
import time
from contextlib import closing

import numpy as np
from support import harness, real
from support.data import installed, public, task
from support.tiny import write_tokenizer

from quantgate.accuracy.measure import AccuracyProbe
from quantgate.accuracy.tasks.metrics import read_metric
from quantgate.data.records import Record
from quantgate.data.thinking import after_reasoning
from quantgate.data.tokenizer import Tokenizer

LOOPS = [
    *("27,", "27, ", "270,", "1", "1.", "1 ", "1/", "-", "1+", "1=", "1 = ", "$", ".", ",", "e1"),
    *(" ", "\n", "\t", " \n", "a", "a ", "A ", "(A) ", "A)\n", "is (A) ", "Dr. ", "No. ", "एक "),
    *("#", "#### ", "#### 1\n", "A: 1\n", "A:", "\nQ: 1.", "\nQuestion: ", "- ", "*", "**1** "),
    *("answer is ", "answer is 1+", "Answer: (", "answer is 1=1=", "<answer>", '"answer": '),
    *("\\boxed{", "\\boxed{1}, ", "\\boxed{a}", "\\boxed ", "\\frac{1}", "\\", "{", "}", "[", "("),
    *('{"a":', '{"a":1}', '["', "[1,", "1_", "1th", "<think>", "</think>", "<", "<|", "twenty "),
    *("<tool_call>", '{"name": "f", "arguments": {}}', "to=functions.f", "<parameter=a>", "f(a="),
]  # fmt: skip


def graders(scratch, characters=200_000):
    """The slowest loop for each grader, alone and between the marks of an answer."""
    own = {"exact": "a", "numeric": "1", "choice": "A", "chrf": "a b", "json": "{}"}
    rewriting = {"gold_label": "low_health_literacy", "summary_text": "It works well in 3 of us."}
    graded = {
        "gsm8k": (task("gsm8k"), {"gold_answer": "1"}),
        "math500": (task("math500"), {"gold_answer": "1"}),
        "gpqa": (task("gpqa"), {"gold_answer": "A"}),
        "translation": (task("translation", src="en", tgt="hi"), {"reference": "एक दो"}),
        "health_literacy": (task("health_literacy"), {**rewriting, "input_text": "It works."}),
        **{f"own {s}": (task("own", scorer=s), {"gold_answer": gold}) for s, gold in own.items()},
    }
    loops = [loop * (int(characters) // len(loop)) for loop in LOOPS]
    for name, (grader, row) in graded.items():
        if name == "math500":  # math-verify has a time limit of its own.
            grader._equivalence.check = lambda *_: False
        frames = [str, lambda text: f"The answer is \\boxed{{{text}}}"]
        if name == "health_literacy":
            frames[1] = lambda text: json.dumps({"low_health_literacy": text})
        texts = [frame(loop) for loop in loops for frame in frames]
        columns = grader.graded_columns[0]
        with closing(grader):
            yield slowest(
                name, lambda t, g=grader, r=row, c=columns: g.grade(Record("", {c: t, **r})), texts
            )
    tokenizer = Tokenizer(write_tokenizer(scratch))
    templates = (
        tokenizer.with_template(f.read_text())
        for f in installed("trl", "trl/chat_templates/*.jinja")
    )
    formats = {type(t.call_format): (t.call_format, t.marks) for t in templates}
    for kind, (found, marks) in formats.items():
        texts = [opening + loop for loop in loops for opening in ("", f"{found.opener}f")]

        def parse(text, found=found, marks=marks):
            return found.parse(after_reasoning(text, marks), {"f": {}})

        yield slowest(f"tool_calls, {kind.__name__}", parse, texts)
    for metric in ("bleu", "chrf", "ter"):
        yield slowest(
            f"lm-eval's {metric}", lambda t, m=metric: read_metric(m, ["a b c", t]), loops
        )


def slowest(name, work, texts):
    work("warm")
    times = []
    for text in texts:
        start = time.process_time()
        work(text)
        times.append((time.process_time() - start, text[:28]))
    seconds, text = max(times)
    return f"{name}: at most {seconds:.2f} s over {len(texts)} answers, on {text!r}"


def continuations(count, words=12):
    """From WikiText-2: the start of a sentence, its next three words, and three from elsewhere."""
    lines = public("wikitext2", "wiki.test.raw").read_text().splitlines()
    sentences = [s.split() for line in lines for s in line.split(" . ") if "@" not in s]
    long = [s for s in sentences if len(s) > words + 3 and "=" not in s]
    rng = random.Random(0)
    rng.shuffle(long)
    for n, sentence in enumerate(long[:count]):
        choices = [" ".join(other[words : words + 3]) for other in rng.sample(long[count:], 3)]
        choices.insert(n % 4, " ".join(sentence[words : words + 3]))
        yield {"start": " ".join(sentence[:words]), "choices": choices, "label": n % 4}


def parity(scratch):
    """Item scores against those of `lm_eval --model hf`, both in fp32."""
    harness.write_tasks(scratch)
    harness.write_task(scratch, "wiki_choice", "choice", continuations(100), doc_to_text="start")
    lines = public("wikitext2", "wiki.test.raw").read_text().splitlines()
    texts = [{"text": "\n".join(lines[at : at + 4])} for at in range(0, 32, 4)]
    harness.write_task(scratch, "wiki_text", "text", texts)
    problems = public("gsm8k", "test.jsonl").read_text().splitlines()[:16]
    harness.write_task(
        scratch,
        "gsm8k_local",
        "generate",
        map(json.loads, problems),
        doc_to_text="Question: {{question}}\nAnswer:",
        doc_to_target="{{answer.split('#### ')[-1]}}",
        generation_kwargs={"until": ["Question:"], "max_gen_toks": 64, "do_sample": False},
        filter_list=[
            {
                "name": "last",
                "filter": [
                    {"function": "regex", "regex_pattern": "(\\d+)", "group_select": -1},
                    {"function": "take_first"},
                ],
            }
        ],
    )
    runs = [
        ("local_all", {}),
        ("local_questions", {"shots": 2}),
        ("local_questions", {"shots": 2, "chat": True, "limit": 12}),
        ("wiki_choice", {}),
        ("wiki_text", {"max_length": 256}),
        ("gsm8k_local", {"chat": True}),
    ]
    with real.engine("transformers", scratch, "fp32") as engine:
        for name, keys in runs:
            count, gap, different = harness.differences(scratch, engine, real.MODEL, name, **keys)
            yield f"{name} {keys}: {count} scores, largest gap {gap:.1e}, differing: {different}"


def gold_logprob(scratch, count=600):
    """Whether the gold choice's probability tells a worse build from a sound one better than flips.

    Each build is paired with fp32. A z is the mean fall over its standard error.
    """
    harness.write_task(scratch, "wiki", "choice", continuations(int(count)), doc_to_text="start")
    labels = np.arange(int(count)) % 4
    signals = {}
    for quantization in ("fp32", "bf16", "w8a8", "nf4"):
        with real.engine("transformers", scratch, quantization) as engine:
            probe = AccuracyProbe(engine, harness.task(scratch, "wiki"))
            probe.scores({}, keep_outputs=False)
        found = np.array([row["loglikelihoods"] for row in probe.graded[0]])
        gold = found[np.arange(len(labels)), labels]
        signals[quantization] = {
            "accuracy": found.argmax(1) == labels,
            "logprob": gold,
            "probability among the choices": np.exp(gold - np.logaddexp.reduce(found, 1)),
        }
        falls = {k: signals["fp32"][k] * 1.0 - v for k, v in signals[quantization].items()}
        yield f"{quantization}: " + "; ".join(
            f"{name} {signals[quantization][name].mean():.3f}, falls by {fall.mean():.4f}, "
            f"z = {fall.mean() / (fall.std() / len(fall) ** 0.5 or 1):.1f}"
            for name, fall in falls.items()
        )


def tool_calls(scratch, model=real.MODEL, *quantizations):
    """The shipped set on a real model."""
    from quantgate import Engine, Variant

    for quantization in quantizations or ("bf16", "nf4"):
        variant = Variant(engine="transformers", model=model, quantization=quantization)
        with Engine(variant, scratch) as engine:
            probe = AccuracyProbe(engine, task("tool_calls", max_tokens=80))
            probe.scores({}, keep_outputs=False)
        yield f"{quantization}: {dict(probe.tally(*probe.graded).outcomes)}"
