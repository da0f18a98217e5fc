"""The lengths and arrivals of a throughput workload, and the tables that describe them."""

import json

import numpy as np
import pytest
from scipy import stats
from support.tiny import write_tokenizer

from quantgate import InputError
from quantgate.config.parse import convert
from quantgate.config.schema import ThroughputWorkload
from quantgate.config.throughput import expand, gated_metrics, table_name
from quantgate.data.lengths import sample_lengths
from quantgate.data.tokenizer import Tokenizer
from quantgate.speed.requests import Requests, check_files, poisson_arrivals, repeated_share


def levels(**keys):
    return expand([convert(keys, ThroughputWorkload)])


@pytest.fixture
def lengths_of(tmp_path):
    tokenizer = Tokenizer(write_tokenizer(tmp_path / "model"))

    def lengths_of(number=1, **keys):
        [workload] = levels(**keys).values()
        check_files(workload)
        traffic = Requests(workload, tokenizer).for_round(number)
        return list(zip(map(len, traffic.prompts), traffic.answer_lengths, strict=True))

    return lengths_of


def test_arrivals_are_poisson_at_the_rate_asked_for():
    times = poisson_arrivals(2000, 50, seed=0)
    assert times[-1] == pytest.approx(40)
    assert stats.kstest(np.diff(times), "expon", (0, 1 / 50)).pvalue > 0.05
    assert times == poisson_arrivals(2000, 50, seed=0) != poisson_arrivals(2000, 50, seed=1)


def test_lengths_vary_within_a_round_and_not_between_rounds(lengths_of):
    keys = {"requests": 99, "input_len": {"min": 3, "max": 6}, "output_len": {"min": 1, "max": 2}}
    found = lengths_of(**keys)
    assert set(found) == {(given, made) for given in range(3, 7) for made in (1, 2)}
    assert found == lengths_of(2, **keys) != lengths_of(seed=1, **keys)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "TIMESTAMP,ContextTokens,GeneratedTokens\n1,7,2\n2,5,0\n3,9.0,4\n"),
        ("a.csv", "Model;request tokens;Response Tokens\nm;7;2\nm;5;\nm;9;4\n"),
        ("a.csv", "id,usage.prompt_tokens,usage.completion_tokens\na,7,2\nb,,\nc,9,4\n"),
        ("a.json", '{"input_lens": [7, 5, 9], "output_lens": [2, 0, 4]}'),
        (
            "a.jsonl",
            '{"usage": {"input_tokens": 1, "cache_read_input_tokens": 6, "output_tokens": 2}}\n'
            '{"error": "aborted", "input_len": 5, "output_len": 1}\n'
            '{"error": null, "input_len": 9, "output_len": 4}',
        ),
        ("a.jsonl", '{"input_length": 7, "output_length": 2}\n{"input_len": 9, "output_len": 4}'),
        (
            "a.jsonl",
            '{"usage": {"prompt_tokens": 7, "completion_tokens": 2}}\n{"error": "overloaded"}\n'
            '{"response": {"body": {"usage": {"input_tokens": 9, "output_tokens": 4}}}}',
        ),
    ],
)
def test_lengths_come_from_a_log(lengths_of, tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert lengths_of(requests=3, lengths=str(tmp_path / name)) == [(7, 2), (9, 4), (7, 2)]


def test_a_random_subset_is_drawn_from_the_whole_log(tmp_path):
    rows = "".join(f"{n},1\n" for n in range(1, 1001))
    (tmp_path / "a.csv").write_text(f"input_len,output_len\n{rows}")
    assert max(sample_lengths(str(tmp_path / "a.csv"), 20, seed=0))[0] > 500


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "Hi"}, "line 1: it needs two counts"),
        ({"input_len": -3, "output_len": 1}, "input_len must be a number of tokens, not '-3'"),
        ({"input_len": 3, "output_len": 0}, "holds no request with both"),
    ],
)
def test_a_log_that_gives_no_lengths_is_refused(lengths_of, tmp_path, row, message):
    (tmp_path / "a.jsonl").write_text(json.dumps(row))
    with pytest.raises(InputError, match=message):
        lengths_of(lengths=str(tmp_path / "a.jsonl"))


def test_answers_are_as_long_as_the_logged_ones_with_their_reasoning(lengths_of, tmp_path):
    asked = {"role": "user", "content": "Hi"}
    answers = [{"content": "abc"}, {"content": "abc", "reasoning_content": "hmmm"}]
    rows = [{"messages": [asked, {"role": "assistant", **answer}]} for answer in answers]
    file = tmp_path / "chats.json"
    file.write_text(json.dumps([*rows, {"messages": [asked]}]))
    keys = {"prompts": str(file), "output_len": "logged"}
    assert [made for _, made in lengths_of(requests=2, **keys)] == [4, 8]
    with pytest.raises(InputError, match="'prompt-3' has no answer"):
        lengths_of(requests=3, **keys)


@pytest.fixture
def requests_of(tmp_path, tiny_tokenizer):
    def requests_of(name="", text="", key="lengths", **keys):
        if name:
            (tmp_path / name).write_text(text)
            keys[key] = str(tmp_path / name)
        [workload] = levels(**keys).values()
        check_files(workload)
        return Requests(workload, tiny_tokenizer)

    return requests_of


def test_prefixes_are_shared_within_a_round_and_fresh_in_the_next(requests_of):
    requests = requests_of(requests=8, input_len=20, shared_prefix=80, prefixes=2)
    first, second = (requests.for_round(number).prompts for number in (1, 2))
    assert {len(prompt) for prompt in first} == {100}
    assert [len({prompt[:80] for prompt in one}) for one in (first, first + second)] == [2, 4]
    assert repeated_share(first) == pytest.approx(0.6, abs=0.02)
    assert requests.work != requests_of(requests=8, input_len=100).work


def as_jsonl(*rows):
    return "\n".join(map(json.dumps, rows))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "azure.csv",
            "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 18:15:46.6805900,7,2\n"
            "2023-11-16 18:15:48.6805900,9,2\n2023-11-16 18:15:47.1805900,8,2\n",
        ),
        ("burst.csv", "Timestamp,Request tokens,Response tokens\n5,7,2\n5.2,4,0\n5.5,8,2\n7,9,2\n"),
        (
            "bench.json",
            '{"input_lens": [7, 8, 9], "output_lens": [2, 2, 2], "start_times": [1, 1.5, 3]}',
        ),
        *(
            (
                "a.jsonl",
                as_jsonl(
                    *(
                        {**row(7 + n, t), "output_length": 2, "output_len": 2}
                        for n, t in enumerate((0, 0.5, 2))
                    )
                ),
            )
            for row in (
                lambda n, t: {"input_length": n, "timestamp": 1000 * t},
                lambda n, t: {"input_length": n, "timestamp": t, "chat_id": n},
                lambda n, t: {"input_len": n, "timestamp": 1000 * (1.7e9 + t)},
                lambda n, t: {
                    "input_len": n,
                    "created_at": f"2026-01-01T0{n - 7}:00:0{t:.1f}+0{n - 7}:00",
                },
            )
        ),
    ],
)
def test_a_trace_is_replayed_in_its_order_of_arrival(requests_of, name, text):
    requests = requests_of(name, text, requests=3, request_rate="logged")
    traffic = requests.for_round(1)
    assert traffic.arrivals == pytest.approx([0, 0.5, 2])
    assert ([*map(len, traffic.prompts)], requests.rate) == ([7, 8, 9], pytest.approx(1))


def test_a_replay_keeps_what_the_logs_prompts_share(requests_of):
    rows = [
        {"system": "s" * 200, "prompt": f"{n}?", "created": 1_700_000_000 + n} for n in range(4)
    ]
    keys = {"requests": 4, "request_rate": "logged"}
    kept, off = (
        requests_of("a.jsonl", as_jsonl(*rows), "prompts", **keys, **more)
        for more in ({}, {"shared_prefix": 0})
    )
    first, second = (kept.for_round(number).prompts for number in (1, 2))
    assert repeated_share(first) > 0.6
    assert repeated_share([first[0], second[0]]) < 0.02 > repeated_share(off.for_round(1).prompts)


def test_a_trace_shares_the_blocks_that_it_names(requests_of):
    blocks = ([1, 2, 3], [1, 2, 4], [5, 6, 7])
    rows = [{"input_length": 40, "output_length": 2, "hash_ids": ids} for ids in blocks]
    requests = requests_of("a.jsonl", as_jsonl(*rows), requests=6, shared_prefix="logged")
    # Two blocks of 16 tokens, once in each pass over the file.
    assert repeated_share(requests.for_round(1).prompts) == pytest.approx(64 / 240, abs=0.03)


@pytest.mark.parametrize(
    ("times", "message"),
    [
        (["", 1], "line 2: .* needs a time in each row"),
        (["3/1/2026 12:00", 1], "line 2: `timestamp` must be a number of seconds or a time"),
        (["nan", 1], "must be a number of seconds"),
        ([4, 4], "all have the same time"),
        ([46082.5, 46082.50002], "look like a spreadsheet's dates"),
        ([0, 90_000], "span 25.0 hours"),
        ([1], "has only 1 requests to replay"),
    ],
)
def test_a_log_that_cannot_be_replayed_is_refused(requests_of, times, message):
    text = "timestamp,input_len,output_len\n" + "".join(f"{time},5,2\n" for time in times)
    with pytest.raises(InputError, match=message):
        requests_of("a.csv", text, requests=2, request_rate="logged")


def test_a_count_may_have_an_exponent(requests_of):
    requests = requests_of("a.csv", "input_len,output_len\n1.20E+02,2\n", requests=1)
    assert requests.load.tokens == 122


def test_each_rate_and_concurrency_is_a_workload():
    found = levels(name="gpt-r1", request_rate=[0.5, 20], concurrency=4)
    assert [*found] == ["gpt-r1-r0.5-c4", "gpt-r1-r20-c4"]
    assert {*map(table_name, found.values())} == {"gpt-r1"}


@pytest.mark.parametrize(
    ("keys", "gated"),
    [
        ({}, ["output_tokens_per_second"]),
        ({"request_rate": 2}, ["latency_p50"]),
        ({"request_rate": 2, "slo": {"ttft": 1}}, ["goodput"]),
        ({"concurrency": 2, "slo": {"ttft": 1}}, ["output_tokens_per_second", "goodput"]),
    ],
)
def test_throughput_is_not_gated_where_the_rate_fixes_it(keys, gated):
    [workload] = levels(**keys).values()
    assert gated_metrics(workload, ["output_tokens_per_second", "goodput"]) == gated


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"slo": {"ttft": 1}}, "`slo` is for latency"),
        ({"request_rate": "sweep"}, "so it needs one"),
        ({"request_rate": 0}, 'a list of them, "sweep" or "logged"'),
        ({"request_rate": float("inf")}, "request_rate"),
        ({"request_rate": 1, "slo": {"ttft": 500}}, "for 500 ms, write 0.5"),
        ({"request_rate": 1, "slo": {"ttf": 1}}, "unknown key 'ttf' in slo"),
        ({"request_rate": 1, "slo": {"attainment": 0.9}}, "needs a limit"),
        ({"request_rate": 1, "slo": {"ttft": 1, "attainment": 99}}, "a fraction"),
        ({"request_rate": 1, "at_least": {"goodput": 1}}, "needs an `slo`"),
        ({"request_rate": 1, "slo": {"ttft": 1}, "at_least": {"goodput": 1}}, "cannot be met"),
        ({"request_rate": 1, "slo": {"ttft": "500ms"}}, "a number of seconds"),
        ({"input_len": [8, 16]}, "a range such as"),
        ({"input_len": {"min": 9, "max": 8}}, "above its `max`"),
        ({"output_len": "logged"}, "needs `prompts`"),
        ({"request_rate": "logged"}, "needs a log"),
        ({"request_rate": "logged", "lengths": "a.csv", "subset": "random"}, "a lower rate"),
        ({"prefixes": 2}, "needs a number of tokens"),
        ({"lengths": "a.csv", "output_len": 4}, "takes the place of"),
    ],
)
def test_a_table_that_cannot_mean_what_it_says_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        levels(**keys)
