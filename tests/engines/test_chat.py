"""The `chat` engine and its gates on behaviour, against a scripted server that gives only text."""

import json
import os
import subprocess
import time
from itertools import chain, count, repeat
from pathlib import Path

import pytest
import tomli_w
from support.chat_server import TEMPLATE, serving_chat
from support.data import write_rows
from support.in_process import InProcess
from support.tiny import write_tokenizer

import quantgate
from quantgate import Engine, InputError, Prompt, Variant
from quantgate.cli.main import main
from quantgate.config.grids import claimed_format
from quantgate.data.tokenizer import Tokenizer
from quantgate.engines.openai import ServerSettings
from quantgate.report.failure import failure_note

KEY = "sk-very-secret-0123456789"


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return Tokenizer(write_tokenizer(tmp_path_factory.mktemp("chat") / "tiny", TEMPLATE))


@pytest.fixture
def server(tokenizer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setattr("quantgate.engines.loading.Remote", InProcess)
    with serving_chat(tokenizer) as running:
        yield running


def configure(server, args=None, **tables):
    variant = {"engine": "chat", "model": str(server.tokenizer.folder), "quantization": "bf16"}
    variant |= {"ladder": False, "args": {"base_url": server.url, **(args or {})}}
    Path("quantgate.toml").write_text(tomli_w.dumps({"variants": [variant], **tables}))


def drift(server, args=None, update=True, **options):
    configure(server, args)
    [check] = quantgate.run(kinds=["drift"], update=update, **options).checks
    return check


def outcomes(check):
    return {one.name: one.outcome for one in check.behaviours}


def not_passed(check):
    return [one.name for one in check.behaviours if one.outcome != "pass"]


def test_a_sound_server_passes_every_behaviour_and_is_then_gated(server):
    recorded, again = drift(server), drift(server, update=False)
    assert (recorded.update, again.verdict) == ("stored", "pass")
    assert (not_passed(again), len(again.gates)) == (["temperature", "top_p"], 10)
    assert any("which model it runs was not checked" in note for note in again.notes)
    assert main(["report", "quantgate-results", "--html=report.html"]) == 0


@pytest.mark.parametrize(
    ("fault", "behaviour", "words"),
    [
        ("context cut", "long_prompt", "to 600, with no error"),
        ("bytes decoded singly", "text", "characters that span tokens are broken"),
        ("end called length", "end_token", "ended early has the `finish_reason` 'length'"),
        ("stop ignored", "stop_strings", "is in its answer"),
        ("stop string kept", "stop_strings", "is in its answer"),
        ("max_tokens exceeded", "max_tokens", "of 5, it stopped after 8"),
        ("length called stop", "max_tokens", "its `finish_reason` is 'stop'"),
        ("end mark leaks", "marks", "</s> is in the content"),
        ("thinking leaks", "marks", "<think> is in the content"),
        ("stream drops text", "streaming", "the streamed text is"),
        ("call left as text", "tool_calls", "did not arrive as a tool call"),
        ("arguments cut", "tool_calls", "arrived damaged"),
        ("streamed call lost", "tool_calls", "the streamed tool call is '[]'"),
        ("streamed arguments lost", "tool_calls", "the streamed tool call is"),
        ("hidden system prompt", "prompt_tokens", "Suspect a hidden system prompt"),
        ("schema ignored", "json_schema", "does not fit the schema"),
    ],
)
def test_a_fault_fails_its_own_behaviour_and_is_never_accepted(server, fault, behaviour, words):
    server.faults.add(fault)
    check = drift(server, accept_regression=True)
    failed = {name for name, outcome in outcomes(check).items() if outcome == "fail"}
    assert (check.verdict, check.update) == ("fail", "refused")
    # Text after the schema's object, and a wrong `finish_reason`, show in more than one place.
    assert behaviour in failed
    assert len(failed) <= 2
    assert (f"{behaviour}: " in check.reason, words in check.reason) == (True, True)
    assert f"failed the test {behaviour}:\n  curl -sS {server.url}/" in failure_note(check)


def test_a_behaviour_can_be_skipped(server):
    server.faults.add("stop ignored")
    assert drift(server, {"skip": ["stop_strings"]}).verdict == "pass"


@pytest.mark.parametrize(("fault", "outcome"), [("", "pass"), ("streamed content lost", "fail")])
def test_streams_are_judged_though_the_reasoning_never_repeats(server, fault, outcome):
    numbers, encode = count(), server.tokenizer.encode_text
    thought = "<think>Let me think about this, try {}.</think>It is so."
    server.write = lambda *_: [*encode(thought.format(next(numbers))), 2]
    server.faults.add(fault)
    assert outcomes(drift(server))["streaming"] == outcome


def test_a_budget_that_cannot_be_judged_is_no_pass(server):
    configure(server, budget={"bf16": {"kl": 0.1}})
    [check] = quantgate.run(kinds=["drift"], update=True).checks
    assert (check.verdict, "with `ladder = false`" in check.reason) == ("inconclusive", True)


@pytest.mark.parametrize(
    ("args", "key"),
    [
        ({"base_url": "http://localhost:8000"}, KEY),
        ({"base_url": "https://provider.example/v1"}, None),
        ({"base_url": "https://provider.example/v1", "api_key_env": "OPENAI_API_KEY"}, KEY),
    ],
)
def test_another_host_gets_only_a_key_that_was_named_for_it(monkeypatch, args, key):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    assert ServerSettings.of(args).key() == key


def test_a_gateway_need_not_list_its_models(server):
    server.fault = lambda handler, _: "models" in handler.path and handler.reply("no", 404)
    assert drift(server).verdict == "invalid"
    assert drift(server, {"served_model": "any"}).verdict == "pass"


def test_the_curl_line_repeats_the_request_and_no_file_has_the_key(server):
    server.faults.add("context cut")
    command, seen = str(drift(server).next_steps[0].run), []
    sent = max(server.requests, key=lambda body: len(str(body)))
    server.fault = lambda handler, body: seen.append((handler.headers["Authorization"], body))
    subprocess.run(["sh", "-c", command], check=True, env=os.environ | {"no_proxy": "*"})
    assert (seen, len(command) < 700) == ([(f"Bearer {KEY}", sent)], True)
    written = b"".join(file.read_bytes() for file in Path().rglob("*") if file.is_file())
    assert (KEY in command, KEY.encode() in written) == (False, False)
    assert json.dumps(command).encode() in written


def test_a_refused_feature_is_absent_and_a_lost_one_fails(server):
    server.refused = {"tools"}
    assert outcomes(drift(server))["tool_calls"] == "absent"
    server.refused = {"tools", "response_format"}
    for update in (False, True):
        check = drift(server, update=update)
        assert "json_schema: this worked when the server was accepted" in check.reason
        assert [gate.group for gate in check.gates if gate.verdict == "fail"] == ["json_schema"]
    assert drift(server, accept_regression=True).update == "stored"
    assert drift(server, update=False).verdict == "pass"


def test_a_missing_or_damaged_snapshot_is_no_pass(server):
    assert drift(server, update=False).cause == "not_accepted"
    drift(server)
    next(Path("snapshots").rglob("bf16.json")).write_text("{")
    assert {drift(server, update=update).verdict for update in (False, True)} == {"invalid"}
    assert drift(server, accept_regression=True).update == "stored"


def test_a_strict_api_is_sent_only_what_it_takes(server):
    server.refused = {"max_tokens", "top_k", "min_p", "seed", "logprobs", "return_token_ids"}
    assert not_passed(drift(server)) == ["temperature", "top_p"]


def stalling(server):
    def change(events):
        yield from events[:2]
        server.closing.wait(60)

    return change


def pinging(server):
    def change(events):
        yield from events[:2]
        while not server.closing.wait(0.05):
            yield b": ping\n\n"

    return change


def hanging_up(events):
    yield from events[:2]
    raise ConnectionError


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (stalling, "sent nothing for 0.5 s"),
        (pinging, "sent nothing for 0.5 s"),
        (lambda _: hanging_up, "dropped the connection"),
        (lambda _: lambda events: events[:-2], "ended early"),
        (lambda _: lambda events: [events[0], '{"choices": [', *events[1:]], "JSON object"),
        (lambda _: lambda events: [{"choices": [{"delta": {"content": 7}}]}, *events], "shape"),
        (lambda _: lambda events: [*events[:2], {"error": "out of memory"}], "out of memory"),
        (lambda _: lambda events: chain(events[:2], repeat(events[2])), "far past `max_tokens`"),
    ],
)
def test_a_broken_stream_is_invalid(server, change, words):
    server.change_stream = change(server)
    check = drift(server, {"request_timeout": 0.5 if change in (stalling, pinging) else 60})
    assert (check.verdict, words in check.reason) == ("invalid", True), check.reason


def test_a_rate_limit_holds_back_every_worker_and_loses_no_answer(server, tmp_path):
    variant = Variant(
        engine="chat",
        model=str(server.tokenizer.folder),
        quantization="bf16",
        args={"base_url": server.url, "workers": 2},
    )
    arrivals = []

    def limit(handler, body):
        arrivals.append(time.monotonic())
        if len(arrivals) == 1:
            return handler.reply("slow down", 429, Retry_After=1)
        return time.sleep(0.2)

    with Engine(variant, tmp_path) as engine:
        server.fault = limit
        answers = engine.generate([f"What is {n}+1?" for n in range(6)])
        with pytest.raises(InputError, match="takes messages, and not plain text"):
            engine.generate([Prompt(text="Once")])
    assert [one.text for one in answers] == [
        f"<think>Easy.</think>The answer is {n + 1}" for n in range(6)
    ]
    assert min(arrivals[2:]) - arrivals[0] >= 1


def test_accuracy_and_speed_run_on_it(server):
    rows = [{"question": f"{n}+7?", "answer": f"#### {n + 7}"} for n in range(100)]
    write_rows(Path("sums.jsonl"), rows)
    timed = {"requests": 3, "input_len": 60, "output_len": 30, "rounds": 1}
    tables = {"tasks": [{"task": "gsm8k", "data": "sums.jsonl", "max_tokens": 64}], "drift": []}
    configure(server, throughput=[timed, {"name": "served", "concurrency": 2, **timed}], **tables)
    task, batch, served = quantgate.run(update=True).checks
    assert (task.verdict, task.metrics["score"]) == ("pass", 1)
    assert (batch.metrics["output_tokens"], served.metrics["errors"]) == (90, 0)
    assert served.metrics["ttft_p50"] > 0


def test_a_parsed_call_is_put_back_in_the_models_own_form(tokenizer):
    text = tokenizer.as_written((), "", "", [("f", '{"x": 1}')])
    assert tokenizer.call_format.parse(text, {"f": {}}) == [("f", {"x": 1})]


@pytest.mark.parametrize(
    ("label", "types"),
    [
        ("awq", ("int4", None)),
        ("w8a8", ("int8", "int8")),
        ("w4afp8", ("int4", "fp8")),
        ("fp8", ("fp8", "fp8")),
        ("nvfp4a16", ("nvfp4", None)),
        ("nf4", ("nf4", None)),
        ("q4_k_m", ("q4_k", "q8_0")),
        ("bf16", None),
        ("iq1_s", None),
    ],
)
def test_a_label_gives_the_format_of_its_peer(label, types):
    found = claimed_format(label, bits=4)
    assert (found and (found.schemes[0].weights, found.schemes[0].activations)) == types
