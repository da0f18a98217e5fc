"""Small lm-eval tasks of each output type, in local files."""

import json

from quantgate.accuracy.tasks.lm_eval import LmEvalSpec, LmEvalTask
from support.data import write_rows

CAPITALS = dict(
    pair.split(":")
    for pair in """France:Paris Australia:Canberra Japan:Tokyo Nigeria:Abuja Italy:Rome
    Turkey:Ankara Egypt:Cairo Morocco:Rabat Spain:Madrid Bhutan:Thimphu Kenya:Nairobi
    Canada:Ottawa Peru:Lima Ghana:Accra Norway:Oslo Laos:Vientiane Cuba:Havana Mali:Bamako
    Poland:Warsaw Latvia:Riga Chile:Santiago Oman:Muscat Greece:Athens Fiji:Suva""".split()  # noqa: SIM905
)
_QUESTION = {"doc_to_text": "The capital of {{country}} is", "doc_to_target": "city"}
_METRICS = {
    "choice": ["acc", "acc_norm"],
    "word": ["perplexity", "acc"],
    "text": ["word_perplexity", "byte_perplexity", "bits_per_byte"],
    "generate": ["exact_match"],
}
_FIRST_WORD = [{"function": "regex", "regex_pattern": "([A-Z]\\w+)"}, {"function": "take_first"}]
TASKS = {
    "choice": {
        **_QUESTION,
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
    },
    "word": {**_QUESTION, "output_type": "loglikelihood", "doc_to_target": " {{city}}"},
    "text": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"},
    "generate": {
        **_QUESTION,
        "output_type": "generate_until",
        "generation_kwargs": {"until": [".", "\n"], "max_gen_toks": 8, "do_sample": False},
        "filter_list": [
            {"name": "whole", "filter": [{"function": "take_first"}]},
            {"name": "first-name", "filter": _FIRST_WORD},
        ],
    },
}


def capitals():
    cities = list(CAPITALS.values())
    for n, (country, city) in enumerate(CAPITALS.items()):
        choices = [cities[(n + step) % len(cities)] for step in (5, 11)] + [f"{country} City"]
        choices.insert(n % 4, city)
        text = f"{city} is the capital of {country}, and the seat of its government. " * (1 + n % 3)
        yield {"country": country, "city": city, "choices": choices, "label": n % 4, "text": text}


def write_task(folder, name, kind, rows, **config):
    """JSON is YAML too."""
    write_rows(folder / f"{name}.jsonl", rows)
    whole = {
        "task": name,
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": f"{name}.jsonl"}},
        "test_split": "test",
        "fewshot_split": "test",
        "metric_list": [{"metric": metric} for metric in _METRICS[kind]],
        "metadata": {"version": 1},
        **TASKS[kind],
        **config,
    }
    (folder / "tasks").mkdir(exist_ok=True)
    (folder / "tasks" / f"{name}.yaml").write_text(json.dumps(whole))


def write_group(folder, name, members):
    (folder / "tasks" / f"{name}.yaml").write_text(json.dumps({"group": name, "task": members}))


def write_tasks(folder):
    for kind in TASKS:
        write_task(folder, f"local_{kind}", kind, capitals())
    write_group(folder, "local_all", [f"local_{kind}" for kind in TASKS])
    write_group(folder, "local_questions", [f"local_{kind}" for kind in TASKS if kind != "text"])


def task(folder, name, **keys):
    spec = LmEvalSpec(name=name, task=f"lm_eval:{name}", include_path="tasks", **keys)
    return LmEvalTask(spec.resolve_paths(folder))


def differences(folder, engine, model, name, **keys):
    """Runs a task here and on lm-eval's `hf` model.

    Returns the number of scores, the largest gap in a log-likelihood, and the scores that differ.
    """
    from contextlib import chdir

    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    from quantgate.accuracy.measure import AccuracyProbe
    from quantgate.accuracy.tasks.metrics import metric_name, read_metric

    probe = AccuracyProbe(engine, task(folder, name, **keys))
    probe.scores({}, keep_outputs=False)
    ours = {row["problem_id"]: row for row in probe.graded[0]}
    arguments = {"pretrained": str(model), "dtype": "float32"}
    if "max_length" in keys:
        # With its cache, 0.4.13 mis-scores a window that has the tokens of another, longer one.
        arguments |= {"max_length": keys["max_length"], "logits_cache": False}
    with chdir(folder):
        theirs = simple_evaluate(
            "hf",
            arguments,
            tasks=[name],
            task_manager=TaskManager(include_path="tasks", include_defaults=False),
            device="cpu",
            batch_size=8,
            bootstrap_iters=0,
            limit=keys.get("limit"),
            num_fewshot=keys.get("shots"),
            apply_chat_template=keys.get("chat", False),
            fewshot_as_multiturn=keys.get("chat", False) and keys.get("fewshot_as_multiturn", True),
            system_instruction=keys.get("system"),
        )["samples"]
    assert ours.keys() == {f"{part}/{row['doc_id']}" for part in theirs for row in theirs[part]}
    count, gap, different = 0, 0.0, []
    for part, sample in ((key, one) for key in theirs for one in theirs[key]):
        row = ours[f"{part}/{sample['doc_id']}"]
        found = [first[0] if isinstance(first, tuple) else first for first, *_ in sample["resps"]]
        if "output" in row and [row["output"]] != found:
            different.append((row["problem_id"], "output", row["output"], found[0]))
        pairs = zip(row.get("loglikelihoods", ()), found, strict=False)
        gap = max([gap, *(abs(a - b) for a, b in pairs)])
        for metric in sample["metrics"]:
            key, count = metric_name(metric, sample["filter"]), count + 1
            value = read_metric(key, sample[metric]).value
            if abs(row["metrics"][key] - value) > 1e-3:
                different.append((row["problem_id"], key, row["metrics"][key], value))
    return count, gap, different
