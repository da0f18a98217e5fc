"""Prompts as they are logged, and sampling a large log."""

import json
import re
import tracemalloc

import pytest
from support.data import write_rows

from quantgate import InputError
from quantgate.data import records
from quantgate.data.prompts import COUNTED_ROWS, read_prompts, sample_prompts

QUESTION = "Name a long river."
ASKED = [{"role": "user", "content": QUESTION}]
ANSWER = {"role": "assistant", "content": "Marigold."}
TURNS = [{"from": "human", "value": QUESTION}, {"from": "gpt", "value": "Marigold."}]
AUDIO = {"role": "user", "content": [{"type": "input_audio", "input_audio": {"data": ""}}]}


def batch(body, url="/v1/chat/completions"):
    return {"custom_id": "r1", "method": "POST", "url": url, "body": {"model": "m", **body}}


@pytest.fixture
def sample(tmp_path):
    return lambda rows, *choice: sample_prompts(
        str(write_rows(tmp_path / "p.jsonl", rows)), *choice
    )


@pytest.mark.parametrize(
    ("row", "id_"),
    [
        ({"instruction": QUESTION, "input": "", "output": "Marigold."}, "prompt-1"),
        ({"instruction": QUESTION, "output": "Marigold.", "text": "### Marigold."}, "prompt-1"),
        (batch({"messages": ASKED}), "r1"),
        (batch({"input": QUESTION}, "/v1/responses"), "r1"),
        ({"request_id": "a", "request": {"messages": ASKED}, "response": {}}, "a"),
        ({"model": "m", "messages": ASKED, "temperature": 1, "tools": None}, "prompt-1"),
        ({"prompt": QUESTION, "prompt_id": "p1", "messages": [*ASKED, ANSWER]}, "p1"),
        ({"prompt": ASKED, "completion": [ANSWER]}, "prompt-1"),
        ({"messages": [*ASKED, ANSWER, ANSWER]}, "prompt-1"),
        ({"id": "s1", "conversations": TURNS}, "s1"),
        ({"id": "s1", "conversations": [{"from": "bard", "value": "So."}, *TURNS]}, "s1"),
        ({"conversation_id": "c", "conversation": [*ASKED, ANSWER]}, "c"),
    ],
)
def test_each_layout_gives_the_question_without_its_answer(sample, row, id_):
    [prompt] = sample([row]).prompts
    assert (prompt.messages, prompt.id) == (ASKED, id_)


def test_alpaca_joins_its_input_and_keeps_its_history(tmp_path):
    table = 'Instruction,Input,history\nSort these.,"b, a","[[""Hi"", ""Hello""]]"\n'
    (tmp_path / "p.csv").write_text(table)
    [prompt] = read_prompts(str(tmp_path / "p.csv"))
    assert [m["content"] for m in prompt.messages] == ["Hi", "Hello", "Sort these.\n\nb, a"]


def test_a_request_to_the_completions_api_is_plain_text(sample):
    assert sample([batch({"prompt": "1, 2,"}, "/v1/completions")]).prompts[0].text == "1, 2,"


def test_a_responses_request_becomes_a_chat(sample):
    call = {"type": "function_call", "call_id": "c", "name": "stock", "arguments": "{}"}
    result = {"type": "function_call_output", "call_id": "c", "output": "3"}
    row = {
        "instructions": "Be brief.",
        "input": [*ASKED, {"type": "reasoning"}, call, result],
        "tools": [{"type": "function", "name": "stock"}],
    }
    [prompt] = sample([row]).prompts
    assert [m["role"] for m in prompt.messages] == ["system", "user", "assistant", "tool"]
    assert prompt.messages[2]["tool_calls"][0]["function"]["name"] == "stock"
    assert prompt.tools == [{"type": "function", "function": {"name": "stock"}}]


@pytest.mark.parametrize(
    "fields",
    [
        {"chat_template_kwargs": {"reasoning_effort": "low"}},
        {"chat_template_kwargs": '{"reasoning_effort": "low"}'},
        {"extra_body": {"chat_template_kwargs": {"reasoning_effort": "low"}}},
        {"reasoning_effort": "low"},
    ],
)
def test_a_row_sets_template_variables(sample, fields):
    [prompt] = sample([batch({"messages": ASKED, **fields})]).prompts
    assert prompt.chat_template_kwargs == {"reasoning_effort": "low"}


def test_rows_with_no_text_prompt_are_counted_and_passed_over(sample):
    rows = [
        {"messages": [AUDIO]},
        batch({"input": "x"}, "/v1/embeddings"),
        {"conversations": []},
        {"conversations": TURNS[1:]},
        {"prompt": QUESTION},
    ]
    found = sample(rows, 1)
    assert [prompt.id for prompt in found.prompts] == ["prompt-5"]
    assert [*found.left_out.values()] == [1, 1, 2]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [AUDIO]}, "holds no prompts: its rows hold more than text"),
        ({"conversations": [{"speaker": "a"}]}, "line 1: each turn of a conversation needs `from`"),
        ({"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "needs a `text`"),
        ({"instruction": " ", "output": "a"}, "`instruction` is empty"),
        ({"prompt": "a", "chat_template_kwargs": [1]}, "must be an object"),
        ({"prompt": "a", "chat_template_kwargs": {"tokenize": 1}}, "cannot set 'tokenize'"),
        ({"messages": [{"role": "user", "tool_calls": 3}]}, "`tool_calls` must be a list"),
    ],
)
def test_mistakes_are_named(sample, row, message):
    with pytest.raises(InputError, match=re.escape(message)):
        sample([row])


def test_a_random_sample_follows_its_seed_and_grows_by_adding(sample):
    rows = [{"prompt": str(number)} for number in range(1000)]

    def drawn(count, seed):
        return [int(prompt.gist) for prompt in sample(rows, count, seed).prompts]

    assert drawn(40, 1) == sorted(drawn(40, 1)) != drawn(40, 2)
    assert set(drawn(40, 1)) < set(drawn(80, 1))
    assert 400 < sum(drawn(80, 1)) / 80 < 600
    assert drawn(3, None) == [0, 1, 2]


def test_the_first_prompts_of_a_long_log_do_not_read_all_of_it(tmp_path):
    path = write_rows(tmp_path / "p.jsonl", [{"prompt": "a"}] * (COUNTED_ROWS + 10))
    path.write_text(path.read_text() + '{"prompt": "cut o')
    found = sample_prompts(str(path), 2)
    assert (found.rows, found.has_more) == (COUNTED_ROWS + 2, True)


@pytest.mark.parametrize("suffix", [".jsonl", ".json"])
def test_a_log_is_sampled_without_being_held(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(records, "_STREAMED", 1000)
    rows = [json.dumps({"prompt": f"{number} " * 1000}) for number in range(2000)]
    path = tmp_path / f"log{suffix}"
    path.write_text("\n".join(rows) if suffix == ".jsonl" else f"[{','.join(rows)}]", "utf-8-sig")
    sample_prompts(str(path), 1)
    tracemalloc.start()
    found = sample_prompts(str(path), 8, 0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (len(found.prompts), found.rows) == (8, 2000)
    assert peak < path.stat().st_size / 10


def test_a_long_array_that_is_cut_off_says_where(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "_STREAMED", 10)
    (tmp_path / "p.json").write_text('[{"prompt": "a"}, {"prompt": "b"}, {"pro')
    with pytest.raises(InputError, match="after item 2: not valid JSON"):
        read_prompts(str(tmp_path / "p.json"))


def test_a_sharegpt_turn_that_calls_a_function_is_a_tool_call(sample):
    def row(call):
        turns = ("human", "Book."), ("function_call", call), ("observation", "Done.")
        return {"conversations": [{"from": who, "value": text} for who, text in turns]}

    [prompt] = sample([row('{"name": "book", "arguments": {"room": "Elm"}}')]).prompts
    [call] = prompt.messages[1]["tool_calls"]
    assert call["function"] == {"name": "book", "arguments": {"room": "Elm"}}
    with pytest.raises(InputError, match="line 1: a turn that calls a function needs JSON"):
        sample([row("book(Elm)")])


def test_of_a_users_turns_with_no_answers_the_first_is_the_prompt(sample):
    [prompt] = sample([{"question_id": 1, "turns": ["Describe it.", "Now briefly."]}]).prompts
    assert prompt.gist == "Describe it."
