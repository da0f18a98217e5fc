"""Open loops, goodput and sweeps: on a scripted server, and on a simulated queue."""

import json
import threading
import time
from functools import partial
from itertools import accumulate
from pathlib import Path

import pytest
from support.gated import run_checks
from support.server import serving
from support.timings import md1_rate, simulated_engine, through_a_queue

from quantgate import Completion, Engine, InputError, Sampling, Variant
from quantgate.cli.main import main
from quantgate.config.parse import convert
from quantgate.config.schema import ThroughputWorkload
from quantgate.engines.completions import tokens_in_first
from quantgate.engines.protocol import Traffic
from quantgate.speed.measure import ThroughputProbe
from quantgate.speed.metrics import token_cost
from quantgate.speed.requests import poisson_arrivals


@pytest.fixture
def server():
    with serving() as running:
        yield running


@pytest.fixture
def serve(project, server, forked_python):
    def serve(options=None, speed=None, **workload):
        variant = {"engine": "openai", "quantization": "bf16", "args": {"base_url": server.url}}
        shape = {"requests": 6, "output_len": 3, "warmup": 0, "rounds": 1}
        project.configure([variant], throughput=shape | workload, speed=speed or {})
        return run_checks(project, "speed", **options or {})

    return serve


@pytest.mark.parametrize("concurrency", [None, 1])
def test_a_stall_shows_in_every_request_that_was_due_in_it(
    server, forked_python, tiny_tokenizer, tmp_path, concurrency
):
    """With one connection most of them go out late, which is how a closed loop hides a stall."""
    turn, stall = threading.Lock(), []

    def stall_on_the_fifth(handler, body):
        with turn:
            if body.get("prompt") == [1, 14] and body.get("stream"):
                stall.append(time.perf_counter())
                time.sleep(1)
                stall.append(time.perf_counter())

    server.fault, args = stall_on_the_fifth, {"base_url": server.url}
    variant = Variant(
        engine="openai", model=str(tiny_tokenizer.folder), quantization="bf16", args=args
    )
    arrivals = poisson_arrivals(40, 30, seed=0)
    prompts = [(1, 10 + number) for number in range(40)]
    with Engine(variant, tmp_path) as engine:
        traffic = Traffic(prompts, Sampling(max_tokens=2), (), concurrency, arrivals)
        served, _ = engine.run_round(traffic, "")
    times = [answer.times for answer in served.completions]
    assert [due - times[0][0] for due, *_ in times] == pytest.approx(
        [arrival - arrivals[0] for arrival in arrivals], abs=1e-6
    )
    waits = [(first - due, stall[1] - due) for due, first, _ in times if stall[0] <= due < stall[1]]
    assert len(waits) > 5
    assert all(ttft >= rest_of_the_stall for ttft, rest_of_the_stall in waits)


def test_an_open_loop_does_not_wait_for_answers(serve, server):
    everyone = threading.Barrier(6, timeout=20)
    server.fault = lambda handler, body: body.get("stream") and everyone.wait() is None
    [check] = serve(request_rate=500)
    assert (check.workload, check.verdict) == ("default-r500", "measured")
    assert check.metrics["relative_speed"] is None


def test_a_dead_server_is_not_sent_the_rest_of_the_round(serve, server):
    server.fault = lambda handler, body: body.get("stream") and handler.reply("", 503)
    [check] = serve(request_rate=100, requests=6000)
    assert (check.verdict, "HTTP 503" in check.reason) == ("invalid", True)
    assert 8 <= check.metrics["errors"] < 3000


@pytest.mark.parametrize("keys", [{}, {"concurrency": 2}])
def test_each_request_gets_its_own_length(serve, server, keys):
    [check] = serve({"output_len": "2-9"}, **keys)
    asked = [body["max_tokens"] for body in server.requests if body["ignore_eos"]]
    asked = [tokens for tokens in asked if tokens > 1]
    assert (len(asked), sum(asked)) == (6, check.metrics["output_tokens"])
    assert len(set(asked)) > 2


def test_an_engine_that_takes_one_length_says_so(project):
    assert "takes one `output_len`" in run_checks(project, "speed", output_len="2-9")[-1].reason


@pytest.mark.parametrize(
    ("keys", "verdict", "words"),
    [
        ({"slo": {"ttft": 99, "attainment": 1}}, "pass", "meet the SLO is 100.0%"),
        ({"slo": {"ttft": 1e-9}}, "measured", "0% of requests met the SLO. To fail on that"),
        (
            {"slo": {"ttft": 1e-9, "attainment": 0.5}},
            "fail",
            "is 0.0% (at least 50.0% is required)",
        ),
        ({"slo": {"ttft": 99}, "at_least": {"goodput": 199.99}}, "fail", "with 100% of the"),
        (
            {"slo": {"ttft": 1e-9}, "request_rate": "sweep"},
            "fail",
            "no rate meets the SLO: even at",
        ),
        ({"slo": {"ttft": 99}, "request_rate": "sweep"}, "pass", "With more `requests`"),
    ],
)
def test_goodput_and_sweeps_are_gated(serve, keys, verdict, words):
    [check] = serve(speed={"confirmations": 0}, **{"request_rate": 200} | keys)
    assert check.verdict == verdict
    assert words in " ".join([check.reason, *check.notes])


def test_an_option_changes_one_limit_of_the_slo_and_keeps_the_rest(serve):
    slo = {"ttft": 99, "attainment": 0.9}
    [check] = serve({"slo": ["tpot=1e-9", "latency=9"]}, request_rate=200, slo=slo)
    assert check.verdict == "fail"
    assert check.timing.slo == {**slo, "tpot": 1e-9, "latency": 9}


def test_a_limit_that_looks_like_milliseconds_gets_a_warning(serve, project):
    serve(concurrency=1, max_seconds={"ttft_p99": 500})
    assert "For ms, write 0.5" in project.results()["warnings"][0]


def test_an_empty_chunk_that_opens_the_stream_is_no_token(serve, server):
    def open_at_once(handler, body):
        if not body.get("stream"):
            return False
        handler.send_response(200)
        handler.send_header("Content-Type", "text/event-stream")
        handler.end_headers()
        for text, reason in (("", None), ("a", None), ("b", None), ("c", None), ("", "length")):
            event = {"choices": [{"index": 0, "text": text, "finish_reason": reason}]}
            handler.wfile.write(f"data: {json.dumps(event)}\n\n".encode())
            time.sleep(0.1 * (not text))
        return handler.hang_up()

    server.fault = open_at_once
    [check] = serve(request_rate=200)
    assert check.metrics["ttft_p50"] >= 0.1


def test_a_logged_request_that_is_too_long_is_traced_to_its_file(project):
    Path("log.csv").write_text("input_len,output_len\n5,2\n5000,2\n")
    assert "log.csv has 5000 tokens" in run_checks(project, "speed", lengths="log.csv")[-1].reason


def test_goodput_under_another_slo_or_of_nothing_is_no_baseline(serve):
    def night(ttft, **options):
        speed = {"history": "nights", "min_runs": 3, "metrics": ["goodput"], "confirmations": 0}
        [check] = serve(options, speed, request_rate=200, slo={"ttft": ttft})
        return check.verdict, check.reason

    night(99, update=True)
    assert night(1e-9)[1].endswith("only runs with the same `slo` count")
    *_, (verdict, reason) = (night(1e-9) for _ in range(3))
    assert (verdict, reason.partition(",")[0]) == ("inconclusive", "goodput is 0")


def test_the_report_plots_latency_against_throughput(serve, project):
    checks = serve({"request_rate": "100,400", "slo": "ttft=9, tpot=9"})
    assert [check.workload for check in checks] == ["default-r100", "default-r400"]
    project.speed("--qg-request-rate=100,400", "--qg-slo=ttft=9").stdout.fnmatch_lines(
        ["*whole request: p50 / p90 / p99  goodput  in SLO*"]
    )
    assert main(["report", "quantgate-results", "--html", "report.html"]) == 0
    section = (
        Path("report.html").read_text().partition('id="latency"')[2].partition("</section>")[0]
    )
    assert (section.count("<svg"), section.count("openai-tiny-bf16")) == (2, 2)


def queued(service, **keys):
    """The metrics of a server that answers one request at a time, in `service` seconds each."""
    answer = partial(through_a_queue, service=service)
    workload = convert({"requests": 400, "output_len": 2, **keys}, ThroughputWorkload)
    return ThroughputProbe(simulated_engine(answer), workload).measure()


def test_goodput_counts_the_requests_that_meet_every_limit():
    found = queued(0.1, request_rate=5, slo={"latency": 0.1001, "tpot": 1})
    # Half of the time, a request finds the server idle.
    assert found["slo_attainment"] == pytest.approx(0.5, abs=0.05)
    assert found["goodput"] == pytest.approx(5 * found["slo_attainment"], rel=0.01)
    assert queued(0.1, request_rate=5, slo={"latency": 9, "tpot": 0.04})["goodput"] == 0


def test_a_sweep_finds_the_highest_rate_that_meets_the_slo():
    slo = {"latency": 0.25}
    found = queued(0.1, request_rate="sweep", slo=slo, rounds=1)
    best = found["max_request_rate"]
    at, above = (queued(0.1, request_rate=best * more, slo=slo) for more in (1, 1.05))
    assert found["slo_attainment"] == at["slo_attainment"] >= 0.9 > above["slo_attainment"]
    assert found["requests_per_second"] == pytest.approx(10)
    assert queued(0.12, request_rate="sweep", slo=slo)["max_request_rate"] < best / 1.2


def test_a_sweeps_interval_holds_the_rate_of_an_endless_round():
    keys = {"request_rate": "sweep", "slo": {"latency": 0.25}}
    found = [queued(0.1, seed=10 * seed, **keys) for seed in range(8)]
    truth = md1_rate(service=0.1, wait=0.15, share=0.9)
    assert all(one["max_request_rate_low"] < truth < one["max_request_rate_high"] for one in found)
    assert [one["max_request_rate"] for one in found] == pytest.approx([truth] * 8, rel=0.1)


def test_a_replay_with_shared_prefixes_states_the_hit_rate(serve, server):
    rows = ({"system": "s" * 99, "prompt": str(n), "timestamp": n / 100} for n in range(6))
    Path("log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    options = {"throughput_prompts": "log.jsonl", "request_rate": "logged"}
    [check] = serve(options)
    assert check.metrics["request_rate"] == pytest.approx(100)
    assert "but no cache hit was reported" in " ".join(check.notes)
    server.cached_share = 0.5
    [check] = serve(options)
    assert check.metrics["cache_hit_rate"] == pytest.approx(0.5, abs=0.01)
    assert "50% came from the prefix cache" in " ".join(check.notes)
    assert serve(request_rate=200, input_len=20)[0].verdict == "invalid"


def test_a_sweep_names_no_rate_that_the_server_cannot_sustain():
    assert queued(0.1, request_rate="sweep", slo={"latency": 99})[
        "max_request_rate"
    ] == pytest.approx(10)


def test_any_percentile_is_reported_and_gated(serve):
    speed = {"metrics": ["tpot_p75"], "history": "nights"}
    [check] = serve(
        {"update": True}, speed, concurrency=2, max_seconds={"ttft_p99.9": 1e-9}, percentiles=[10]
    )
    assert (check.verdict, "ttft_p99.9 is" in check.reason) == ("fail", True)
    levels = [check.metrics[f"latency_p{level}"] for level in (10, 50, 75, 95, 99.9)]
    assert levels == sorted(levels)


@pytest.mark.parametrize("name", ["ttft_p101", "ttft_95", "ttft_p95.0", "goodput"])
def test_a_limit_on_no_percentile_is_refused(serve, name):
    with pytest.raises(InputError, match=f"max_seconds: unknown metric '{name}'"):
        serve(concurrency=1, max_seconds={name: 1})


def test_a_cost_is_that_of_a_load_within_the_slo():
    def cost(**keys):
        workload = convert({"requests": 400, "output_len": 2, **keys}, ThroughputWorkload)
        return token_cost(queued(0.1, **keys), 7.2, workload)["cost_per_million_tokens"]

    # The server's capacity is 10 requests a second, or 72,000 tokens an hour.
    assert cost(request_rate="sweep", slo={"latency": 99}) == pytest.approx(100)
    assert cost(request_rate="sweep", slo={"latency": 0.25}) > 150
    assert cost(request_rate=5, slo={"latency": 99}) == pytest.approx(200, rel=0.01)
    assert cost(request_rate=5, slo={"latency": 0.1001}) is None


def test_the_price_is_an_option(serve):
    [check] = serve({"price_per_hour": 3.6}, concurrency=2)
    expected = 1000 / check.metrics["output_tokens_per_second"]
    assert check.metrics["cost_per_million_tokens"] == pytest.approx(expected)


@pytest.mark.parametrize("sizes", [[16, 16, 1], [1, 16, 16], [1] * 33])
def test_tokens_that_come_in_the_first_chunk_are_not_counted_as_decoded_later(sizes):
    """Prefill takes 0.1 s, and each further token 0.01 s."""
    times = (0.0, *(0.09 + 0.01 * count for count in accumulate(sizes)))
    first = tokens_in_first(sizes, 33)
    answer = Completion(tokens=(5,) * 33, finish_reason="length", times=times, first_tokens=first)
    workload = ThroughputWorkload(requests=1, output_len=33, concurrency=1)
    found = ThroughputProbe(simulated_engine(lambda _: [answer]), workload).measure()
    assert (found["decode_tokens_per_second"], found["tpot_p50"]) == pytest.approx((100, 0.01))


@pytest.mark.parametrize(
    ("refused", "verdict"), [("repeat_penalty", "measured"), ("ignore_eos", "invalid")]
)
def test_a_server_is_sent_each_extension_that_it_takes(serve, server, refused, verdict):
    server.fault = lambda handler, body: refused in body and handler.reply({"error": "extra"}, 400)
    [check] = serve(concurrency=1)
    assert (check.verdict, "refuses `ignore_eos`" in check.reason) == (
        verdict,
        verdict == "invalid",
    )
    assert "top_k" in server.requests[-1]
