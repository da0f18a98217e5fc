import json

import pytest
from support.data import read_rows, task, write_rows

from quantgate import InputError
from quantgate.accuracy.tasks.tool_calls import _fault
from quantgate.cli.main import main
from quantgate.data.records import Record

SCHEMA = {
    "type": "object",
    "properties": {"item": {"type": "string"}, "least": {"type": "integer", "default": 1}},
    "required": ["item"],
}
TOOLS = [{"type": "function", "function": {"name": "stock", "parameters": SCHEMA}}]
SHOWS_TOOLS = "{{ tools | length }}{% for m in messages %}{{ m.content }}\n{% endfor %}"


def call(name="stock", **arguments):
    return {"name": name, "arguments": arguments}


LAMP, DESK = call(item="lamp"), call(item="desk")


@pytest.mark.parametrize(
    ("calls", "gold", "outcome"),
    [
        ([LAMP], [LAMP], "correct"),
        ([DESK, LAMP], [LAMP, DESK], "correct"),
        ([call(item="lamp", least=1)], [LAMP], "correct"),
        ([], [], "correct"),
        ([LAMP, LAMP], [LAMP, DESK], "wrong_arguments"),
        ([call(item="lamp", least=2)], [LAMP], "wrong_arguments"),
        ([call("clock")], [LAMP], "wrong_tool"),
        ([call("order")], [LAMP], "unknown_tool"),
        ([call(item=7)], [LAMP], "bad_arguments"),
        ([call()], [LAMP], "bad_arguments"),
        ([], [LAMP], "no_call"),
        ([LAMP], [], "needless_call"),
        (None, [], "unparsed"),
    ],
)
def test_outcomes(calls, gold, outcome):
    schemas = {"stock": SCHEMA, "clock": {}}
    row = {"output": "Words", "calls": calls, "gold_calls": gold, "schemas": schemas}
    graded = task("tool_calls").grade(Record("here", row))
    assert (graded["outcome"], graded["correct"]) == (outcome, outcome == "correct")


def test_the_shipped_gold_calls_fit_their_schemas_and_some_requests_need_none():
    items = task("tool_calls").items
    rows = [{**item.fields, "calls": item.fields["gold_calls"], "output": "a"} for item in items]
    assert [_fault(row, "a", False) for row in rows] == [None] * len(rows)
    assert {min(len(row["calls"]), 2) for row in rows} == {0, 1, 2}


def test_each_turn_of_a_log_is_an_item(tmp_path):
    function = {"name": "stock", "arguments": json.dumps(LAMP["arguments"])}
    messages = [
        {"role": "user", "content": "Are there any lamps?"},
        {
            "role": "assistant",
            "tool_calls": [{"id": "1", "type": "function", "function": function}],
        },
        {"role": "tool", "tool_call_id": "1", "content": "4"},
    ]
    log = write_rows(tmp_path / "log.jsonl", [{"messages": messages, "tools": TOOLS}])
    items = task("tool_calls", data=str(log)).items
    assert [item.fields["gold_calls"] for item in items] == [[LAMP], None]
    assert [item.prompt.messages[-1]["role"] for item in items] == ["user", "tool"]


@pytest.mark.parametrize(
    ("tools", "message"),
    [
        (None, "no request in .* has `tools`"),
        ([{"name": "stock", "parameters": {"type": "thing"}}], "line 1.*not a JSON schema"),
    ],
)
def test_a_log_that_cannot_be_graded_is_refused(tmp_path, tools, message):
    row = {"messages": [{"role": "user", "content": "Hi"}], "tools": tools}
    with pytest.raises(InputError, match=message):
        _ = task("tool_calls", data=str(write_rows(tmp_path / "log.jsonl", [row]))).items


@pytest.mark.parametrize(
    ("reply", "verdict", "metric"),
    [
        (json.dumps(LAMP), "pass", "valid"),
        (json.dumps(LAMP)[:-1], "fail", "valid"),
        (json.dumps(DESK), "fail", "same_as_reference"),
        ("I cannot look.", "fail", "same_as_reference"),
    ],
)
def test_with_no_gold_a_build_is_held_to_the_references_calls(project, reply, verdict, metric):
    (project.model / "chat_template.jinja").write_text(SHOWS_TOOLS)
    asked = ([{"role": "user", "content": f"Lamp {n}?"}] for n in range(120))
    write_rows(project.path / "log.jsonl", [{"messages": m, "tools": TOOLS} for m in asked])
    variants = [
        {"engine": "solver", "quantization": name, "args": {"reply": text}}
        for name, text in (("bf16", json.dumps(LAMP)), ("nf4", reply))
    ]
    project.configure(variants, tasks=[{"task": "tool_calls", "data": "log.jsonl"}])
    project.run("benchmarks/test_accuracy.py", "--snapshot-update")
    check = project.check("nf4", "accuracy")
    assert (check["verdict"], check["payload"].get("group", "")) == (verdict, metric)
    for name in ("bf16", "nf4"):
        assert main(["generate", "--task=tool_calls", f"--quant={name}", f"--out={name}"]) == 0
    assert read_rows("bf16/tool_calls_run0.jsonl")[0]["calls"] == [LAMP]
    assert main(["compare", "bf16", "nf4"]) == (verdict == "fail")


def test_losing_every_call_fails_though_few_requests_have_one(project):
    (project.model / "chat_template.jinja").write_text(SHOWS_TOOLS)
    words = (f"{'Lamp' if n < 20 else 'Hello'} {n}" for n in range(200))
    rows = [{"messages": [{"role": "user", "content": one}], "tools": TOOLS} for one in words]
    write_rows(project.path / "log.jsonl", rows)
    builds = {"bf16": {"replies": {"Lamp": json.dumps(LAMP)}}, "nf4": {}}
    variants = [
        {"engine": "solver", "quantization": name, "args": {"reply": "Hi", **args}}
        for name, args in builds.items()
    ]
    project.configure(variants, tasks=[{"task": "tool_calls", "data": "log.jsonl"}])
    project.run("benchmarks/test_accuracy.py", "--snapshot-update")
    check = project.check("nf4", "accuracy")
    assert (check["verdict"], check["metrics"]["drop"]) == ("fail", 1)


def test_a_later_request_brings_an_earlier_ones_gold(tmp_path):
    asked, result = {"role": "user", "content": "Lamp?"}, {"role": "tool", "content": "On"}
    called = {"role": "assistant", "content": "", "tool_calls": [{"function": LAMP}]}
    log = [{"messages": turns, "tools": TOOLS} for turns in ([asked], [asked, called, result])]
    items = task("tool_calls", data=str(write_rows(tmp_path / "log.jsonl", log))).items
    assert [item.fields["gold_calls"] for item in items] == [[LAMP], None]


@pytest.mark.parametrize("has_gold", [True, False])
def test_nothing_passes_against_a_reference_that_never_calls(project, has_gold):
    (project.model / "chat_template.jinja").write_text(SHOWS_TOOLS)
    answers = [
        {"role": "assistant", "content": "", "tool_calls": c} for c in ([], [{"function": LAMP}])
    ]
    turns = ([{"role": "user", "content": f"{n}?"}, answers[n % 2]] for n in range(200))
    write_rows(
        project.path / "log.jsonl", [{"messages": t[: 1 + has_gold], "tools": TOOLS} for t in turns]
    )
    project.configure(
        [{"engine": "solver", "quantization": ["bf16", "nf4"], "args": {"reply": "Hi"}}],
        tasks=[{"task": "tool_calls", "data": "log.jsonl"}],
    )
    project.run("benchmarks/test_accuracy.py", "--snapshot-update")
    check = project.check("nf4", "accuracy")
    assert check["verdict"] == "inconclusive"
    assert "so this task cannot" in check["reason"]
