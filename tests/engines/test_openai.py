"""The `openai` engine against a server with injected faults."""

import random
from contextlib import ExitStack
from importlib import import_module
from itertools import count

import pytest
from support.gated import run_checks
from support.real import free_port
from support.server import greedy, serving, text

import quantgate
from quantgate import Engine, EngineError, InputError, Variant

KEY = "sk-very-secret-0123456789"
PROMPTS = [[1, 10 + n, 20 + n] for n in range(20)]


@pytest.fixture(scope="module", autouse=True)
def _imports_for_the_forks():
    for module in ("httpcore", "quantgate.engines.openai.adapter"):
        import_module(module)


@pytest.fixture
def server():
    with serving() as running:
        yield running


@pytest.fixture
def connect(server, forked_python, tiny_tokenizer, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with ExitStack() as engines:

        def connect(**args):
            args = {"base_url": server.url, "retries": 1, **args}
            model = str(tiny_tokenizer.folder)
            variant = Variant(engine="openai", model=model, quantization="bf16", args=args)
            return engines.enter_context(Engine(variant, tmp_path))

        yield connect


@pytest.fixture
def served(project, server, forked_python, monkeypatch):
    """A project whose one variant is on the server."""
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    args = {"base_url": server.url}
    project.configure([{"engine": "openai", "quantization": "bf16", "args": args}])
    return project


def test_shuffled_choices_land_on_their_own_prompts_over_pooled_connections(server, connect):
    server.tamper = lambda answer: random.Random(0).shuffle(answer["choices"])
    engine = connect(batch_size=3, workers=2)
    answers = engine.generate(PROMPTS, max_tokens=4)
    assert [answer.text for answer in answers] == [text(greedy(p, 4)) for p in PROMPTS]
    assert len(server.connections) <= 2


def test_an_empty_choice_stays_empty_and_in_its_place(server, connect):
    engine = connect()
    empty = {"text": "", "token_ids": [2], "finish_reason": "stop"}
    server.tamper = lambda answer: answer["choices"][1].update(empty)
    answers = engine.generate(PROMPTS[:3], max_tokens=4)
    assert [a.text for a in answers] == [
        text(greedy(PROMPTS[0], 4)),
        "",
        text(greedy(PROMPTS[2], 4)),
    ]


@pytest.mark.parametrize(
    ("tamper", "message"),
    [
        (lambda a: a["choices"].pop(1), r"3 prompts with the choices \[0, 2\]"),
        (lambda a: a["choices"][2].update(index=0), r"3 prompts with the choices \[0, 0, 1\]"),
        (lambda a: a["choices"][0].pop("index"), "unexpected shape"),
        (lambda a: a.pop("choices"), "unexpected shape"),
        (lambda a: a["choices"][1]["token_ids"].pop(), "gave 3 tokens for prompt 2, not the 4"),
        (lambda a: a["choices"][0].update(prompt_token_ids=[9]), "answered another prompt"),
        (lambda a: a["choices"][0].update(finish_reason="abort"), "ended an answer with 'abort'"),
        (lambda a: a.update(error={"message": "overheated"}), "with an error.*overheated"),
    ],
)
def test_a_broken_answer_is_an_error(server, connect, tamper, message):
    engine = connect()
    server.tamper = tamper
    with pytest.raises(EngineError, match=message):
        engine.generate(PROMPTS[:3], max_tokens=4)


def test_a_server_that_is_down(connect):
    with pytest.raises(EngineError, match=r"cannot connect to .*/v1/models.*is the server up"):
        connect(base_url=f"http://127.0.0.1:{free_port()}").generate(PROMPTS)


@pytest.mark.parametrize(
    ("fault", "message", "attempts"),
    [
        (lambda h: h.hang_up(), r"dropped the connection.*\(2 attempts\)", 2),
        (lambda h: h.stall(), "sent nothing for 3 s.*request_timeout", 1),
        (lambda h: h.reply("<html>\n<h1>Sign in</h1>"), "but with HTML: <html> <h1>Sign in", 1),
        (lambda h: h.reply("<html>Bad gateway", 502), "HTTP 502: HTML: <html>Bad gateway", 2),
        (lambda h: h.reply(f"bad key {KEY}", 401), r"rejected the key in \$OPENAI_API_KEY", 1),
        (lambda h: h.reply(f"{h.headers}", 400), r"HTTP 400.*Bearer \(hidden\)", 1),
        (lambda h: h.reply("", 429, Retry_After=3600), "asks for a wait of 3600 s", 1),
    ],
    ids=["dies", "stalls", "html", "gateway", "key", "echo", "long wait"],
)
def test_a_fault_mid_run_ends_clearly_and_without_the_key(
    server, connect, fault, message, attempts
):
    engine = connect(request_timeout=3, workers=1, batch_size=1)
    assert engine.info
    server.requests.clear()
    server.fault = lambda handler, body: body["prompt"] == PROMPTS[2] and fault(handler)
    with pytest.raises(EngineError, match=message) as raised:
        engine.generate(PROMPTS[:3], max_tokens=2)
    assert len(server.requests) == 2 + attempts
    assert KEY not in str(raised.value) + engine.log.read_text()


def test_an_unlisted_model_is_named_before_any_completion(server, connect):
    server.models = ["small-awq", "small-bf16"]
    with pytest.raises(InputError, match=r"does not list 'smal-bf16'.*Did you mean 'small-bf16'"):
        connect(served_model="smal-bf16").generate(PROMPTS)
    assert not server.requests


def test_every_sampling_field_is_sent(server, connect):
    connect().generate(PROMPTS[:1], max_tokens=2)
    fields = {"temperature", "top_p", "top_k", "min_p", "seed", "stop", "ignore_eos"}
    penalties = {f"{kind}_penalty" for kind in ("repetition", "frequency", "presence")}
    assert fields | penalties <= server.requests[-1].keys()


@pytest.mark.parametrize("field", ["temperature", "repetition_penalty", "presence_penalty"])
def test_a_field_that_the_server_ignores_is_refused(connect, field):
    with pytest.raises(InputError, match=f"does not apply {field}"):
        connect().generate(PROMPTS[:1], **{field: 1.5})


def test_a_server_without_extensions_cannot_apply_top_k(server, connect):
    server.features = {"logprobs"}
    with pytest.raises(InputError, match="does not apply top_k"):
        connect().generate(PROMPTS[:1], top_k=5)


@pytest.mark.parametrize(
    ("features", "route", "logprobs"),
    [
        ({"ids", "prompt_logprobs", "logprobs", "extensions"}, "prompt_logprobs", "full"),
        ({"ids", "logprobs", "extensions"}, "stepwise", "full"),
        ({"logprobs"}, "stepwise", "partial"),
    ],
)
def test_the_best_route_is_found_and_gives_the_same_scores(
    server, connect, features, route, logprobs
):
    server.features = features
    engine = connect()
    assert (engine.info.settings["scoring"], engine.info.logprobs) == (f"{route}, top 20", logprobs)
    answer = greedy(PROMPTS[0], 5)
    [scored] = engine.score(PROMPTS[:1], [answer])
    assert [position.top[0][0] for position in scored] == answer
    assert engine.generate(PROMPTS[:1], max_tokens=5)[0].tokens == tuple(answer)


def test_with_no_logprobs_text_is_reported_and_kl_is_not_made_up(served, server):
    server.features = set()
    served.record()
    served.drift().stdout.fnmatch_lines(["*KL is unavailable*"])
    metrics = served.check("bf16")["metrics"]
    assert (served.verdicts(), metrics["kl"], metrics["exact_match"]) == ({"bf16": "pass"}, None, 1)
    server.noise = 1.0
    served.drift()
    assert served.verdicts() == {"bf16": "inconclusive"}
    assert served.check("bf16")["metrics"]["exact_match"] < 1


@pytest.mark.parametrize(("noise", "verdict"), [(0, "invalid"), (0.5, "pass")])
def test_a_quantized_label_on_a_copy_of_the_reference_is_invalid(served, server, noise, verdict):
    with serving() as other:
        other.noise = noise
        served.configure(
            [
                {"engine": "openai", "quantization": name, "args": {"base_url": s.url}}
                for name, s in (("bf16", server), ("awq", other))
            ]
        )
        served.drift("--snapshot-update").stdout.fnmatch_lines(["*label is unverified*"])
    assert served.verdicts() == {"bf16": "pass", "awq": verdict}


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--qg-quant=bf16,awq"], "are the same model on"),
        (["--qg-arg=base_url=localhost:8000"], "needs the argument base_url"),
        ([f"--qg-arg=base_url=http://me:{KEY}@127.0.0.1/v1"], "takes no password"),
        ([f"--qg-arg=api_key={KEY}"], "Did you mean 'api_key_env'?"),
        ([f"--qg-arg=api_key_env={KEY}"], "the name of a variable"),
        (["--qg-concurrency=3"], "a concurrency of 3 needs at least that many `requests`"),
    ],
)
def test_bad_settings_are_usage_errors(served, args, message):
    error = served.speed(*args).stderr.str()
    assert message in error
    assert KEY not in error


@pytest.mark.parametrize("args", [[], ["--qg-concurrency=2"]], ids=["batch", "serving"])
def test_a_timed_round_is_never_retried(served, server, args):
    timed = count()
    server.fault = lambda h, body: body.get("ignore_eos") and next(timed) == 0 and h.reply("", 503)
    served.speed("--qg-warmup=0", *args).assert_outcomes(failed=1)
    check = served.check("bf16", "speed")
    assert (check["verdict"], "HTTP 503" in check["reason"]) == ("invalid", True)
    assert check["metrics"].get("errors") == (1 if args else None)


def test_a_stream_that_is_cut_short_is_an_error(served, server):
    server.fault = lambda handler, body: body.get("stream") and handler.stream(body, cut=True)
    served.speed("--qg-concurrency=1").stdout.fnmatch_lines(
        ["INVALID: 1 of 2 requests*ended early."]
    )


def test_serving_reports_each_level_and_warns_of_a_busy_client(served, monkeypatch):
    monkeypatch.setattr("quantgate.report.speed._BUSY_CLIENT", 0.0)
    result = served.speed("--qg-concurrency=1,2")
    result.stdout.fnmatch_lines(
        [
            "check *first token: p50 / p90 / p99*",
            "*, default-c1 * ms *",
            "*, default-c2 * ms *",
            "*bottleneck*",
        ]
    )
    for check in served.results()["checks"]:
        metrics = check["metrics"]
        assert (metrics["output_tokens"], metrics["errors"]) == (8, 0)
        assert 0 < metrics["ttft_p50"] <= metrics["latency_p50"] <= metrics["latency_p99"]


@pytest.mark.parametrize(("limit", "verdict"), [(1e-9, "fail"), (1e6, "pass")])
def test_a_limit_on_a_latency_percentile(served, server, limit, verdict):
    workload = {"requests": 2, "concurrency": 2, "max_seconds": {"ttft_p90": limit}}
    variant = {"engine": "openai", "quantization": "bf16", "args": {"base_url": server.url}}
    served.configure([variant], throughput=workload)
    served.speed()
    check = served.check("bf16", "speed")
    assert (check["verdict"], "ttft_p90 is" in check["reason"]) == (verdict, True)


def test_the_key_reaches_no_file_even_if_the_server_repeats_it(served, server):
    served.run("benchmarks", "--snapshot-update", "--benchmark-json=b.json").assert_outcomes(2)
    server.fault = lambda handler, body: body and handler.reply(f"{handler.headers}", 418)
    result = served.run("benchmarks", "--junitxml=junit.xml", "--showlocals")
    result.assert_outcomes(failed=2)
    written = [file.read_bytes() for file in served.path.rglob("*") if file.is_file()]
    assert KEY.encode() not in b"".join(written) + result.stdout.str().encode()


def test_a_timing_says_when_not_all_of_its_requests_were_in_flight(served):
    served.speed("--qg-requests=40", "--qg-rounds=1")
    check = served.check("bf16", "speed")
    assert check["metrics"]["requests_in_flight"] == 32
    assert "only 32 of the 40 requests were in flight" in " ".join(check["notes"])
    served.speed("--qg-requests=40", "--qg-rounds=1", "--qg-arg=workers=5")
    assert "in flight" not in " ".join(served.check("bf16", "speed")["notes"])


def test_sglang_is_scored_by_token_ids_through_its_own_route(server, connect):
    server.noise = 0.5
    answers = [greedy(prompt, 4) for prompt in PROMPTS[:3]]
    expected = connect().score(PROMPTS[:3], answers)
    server.kind, server.features = "sglang", {"logprobs", "extensions"}
    engine = connect()
    assert (engine.info.versions, engine.info.logprobs) == ({"sglang": "1.0.0"}, "full")
    assert engine.score(PROMPTS[:3], answers) == expected
    [own] = engine.generate(PROMPTS[:1], max_tokens=4, logprobs=20)
    assert own.logprobs == engine.score(PROMPTS[:1], [own.tokens])[0]


def test_behaviours_of_the_completions_route_are_gated_too(served, server):
    def stream_other_text(handler, body):
        return body.get("stream") and handler.stream(body | {"prompt": [1]})

    assert quantgate.run(kinds=["drift"], update=True).ok
    server.fault = stream_other_text
    [check] = quantgate.run(kinds=["drift"]).checks
    assert (check.failed_gates, check.reason[:11]) == ({"behaviour"}, "streaming: ")
    assert [str(step.run)[:4] for step in check.next_steps] == ["curl", "quan"]


@pytest.mark.parametrize(
    ("fault", "words"),
    [("runs on", "goes on past the model's end token"), ("garbles", "but its tokens spell")],
)
def test_a_server_whose_logprobs_stay_the_same_fails_on_its_answers(served, server, fault, words):
    def tamper(answer):
        for choice in answer["choices"]:
            if fault == "runs on" and len(choice["token_ids"]) > 7:
                choice["token_ids"][6] = 2
                if rows := choice.get("logprobs"):
                    rows["tokens"][6] = "token_id:2"
            elif fault == "garbles":
                choice["text"] = "".join(
                    "\ufffd" if n % 2 else c for n, c in enumerate(choice["text"])
                )

    assert all(check.verdict == "pass" for check in run_checks(served, "drift", update=True))
    server.tamper = tamper
    check = run_checks(served, "drift")[0]
    assert (check.verdict, words in check.reason) == ("fail", True)
