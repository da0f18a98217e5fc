"""From data to prompts."""

import csv
from collections import Counter

import datasets
import pytest
from support.data import science, sums, task, write_rows

from quantgate import InputError


def texts(made):
    return [item.prompt.gist for item in made.items]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gsm8k", {"path": "openai/gsm8k", "name": "main", "split": "test"}),
        ("math500", {"path": "HuggingFaceH4/MATH-500", "name": None, "split": "test"}),
        ("gpqa", {"path": "Idavidrein/gpqa", "name": "gpqa_diamond", "split": "train"}),
    ],
)
def test_the_hub_is_asked_for_the_published_set_and_a_refusal_says_how_to_get_it(
    monkeypatch, name, expected
):
    def refuse(streaming, **asked):
        assert asked == expected
        raise PermissionError("gated")

    monkeypatch.setattr(datasets, "load_dataset", refuse)
    with pytest.raises(InputError, match=r"\(gated\).*accept its terms.*hf auth login"):
        texts(task(name))


def test_a_copy_of_the_hubs_folder_loads_through_datasets_with_its_shots(tmp_path):
    for split, rows in {"test": sums(3), "train": sums(9)[5:]}.items():
        datasets.Dataset.from_list(rows).to_parquet(tmp_path / "main" / f"{split}-00000.parquet")
    items = task("gsm8k", data=str(tmp_path), shots=2).items
    assert [item.id for item in items] == ["gsm8k_0", "gsm8k_1", "gsm8k_2"]
    turns = [message["content"].partition("\n")[0] for message in items[1].prompt.messages]
    assert turns == ["What is 5+7?", "#### 12", "What is 6+7?", "#### 13", "What is 1+7?"]


def test_math500_loads_through_datasets(tmp_path):
    write_rows(tmp_path / "test.jsonl", [{"problem": "Halve 1.", "answer": "\\frac12"}])
    [item] = task("math500", data=str(tmp_path)).items
    assert item.fields == {"question": "Halve 1.", "gold_answer": "\\frac12"}


def test_a_shot_that_is_also_an_item_is_refused(tmp_path):
    data = str(write_rows(tmp_path / "d.jsonl", sums(3)))
    with pytest.raises(InputError, match="gives it away"):
        texts(task("gsm8k", data=data, shots=1, shots_data=data))


def test_subsets_keep_their_ids_and_grow_by_adding(tmp_path):
    data = str(write_rows(tmp_path / "d.jsonl", sums(100)))

    def ids(**keys):
        return [item.id for item in task("gsm8k", data=data, **keys).items]

    assert ids(limit=2) == ["gsm8k_0", "gsm8k_1"]
    small, large = ids(limit=10, subset="random"), ids(limit=30, subset="random")
    assert set(small) < set(large)
    assert ids(limit=10) != small != ids(limit=10, subset="random", subset_seed=1)


def test_gpqa_shows_each_choice_verbatim_in_an_order_fixed_by_the_question(tmp_path):
    rows = science(400)
    rows[0]["Incorrect Answer 1"] = "None"
    with (tmp_path / "gpqa_diamond.csv").open("w") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    items = task("gpqa", data=str(tmp_path)).items
    assert ") None\n" in items[0].prompt.gist
    for row, item in zip(rows, items, strict=True):
        assert f"\n{item.fields['gold_answer']}) {row['Correct Answer']}\n" in item.prompt.gist
    assert min(Counter(item.fields["gold_answer"] for item in items).values()) > 75
    backwards = task("gpqa", data=str(write_rows(tmp_path / "b.jsonl", rows[::-1])), seed=5)
    assert texts(backwards)[::-1] == [item.prompt.gist for item in items]


@pytest.mark.parametrize(
    ("scorer", "gold", "right", "wrong"),
    [
        ("exact", "New Delhi", "new  delhi.", "Delhi"),
        ("numeric", "1200", "About 1,200.", "12"),
        ("choice", "F", "Answer: F", "Answer: E"),
        ("json", '{"ok": true}', '```json\n{"ok":true}\n```', '{"ok": 1}'),
        ("chrf", "a small boat", "a small boat", "xyz"),
        ("{folder}/own.py:starts", "ab", "abc", "cab"),
    ],
)
def test_each_scorer_of_ones_own_task(tmp_path, scorer, gold, right, wrong):
    (tmp_path / "own.py").write_text("def starts(output, gold): return output.startswith(gold)")
    data = write_rows(tmp_path / "d.jsonl", [{"Q": "Why {answer}?", "answer": gold}])
    made = task(
        "mine", data=str(data), template='{q} {"a": 1}', scorer=scorer.format(folder=tmp_path)
    )
    [item] = made.items
    assert item.prompt.gist == 'Why {answer}? {"a": 1}'
    graded = [made.judge(text, item.fields, False) for text in (right, wrong)]
    assert [row.get("score", row.get("correct")) for row in graded] == [1, 0]


def test_a_tasks_template_variables_are_on_its_prompts(tmp_path):
    data, kwargs = str(write_rows(tmp_path / "sums.jsonl", sums(2))), {"enable_thinking": False}
    items = task("gsm8k", data=data, chat_template_kwargs=kwargs).items
    assert [item.prompt.chat_template_kwargs for item in items] == [kwargs] * 2


@pytest.mark.parametrize("cell", ["#DIV/0!", "Err:502", "#N/A"])
def test_a_spreadsheets_error_is_not_a_gold_number(tmp_path, cell):
    (tmp_path / "sums.csv").write_text(f"question,answer\nWhat is 6/2?,{cell}\n")
    with pytest.raises(InputError, match=r"line 2: .* is a formula's error"):
        _ = task("gsm8k", data=str(tmp_path / "sums.csv")).items
