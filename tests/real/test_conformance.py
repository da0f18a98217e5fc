"""What every engine must do, checked against the real thing."""

import math
from contextlib import closing

import pytest
from support import harness, real
from support.data import public, task
from support.project import CHECKOUT

from quantgate import InputError, Prompt
from quantgate.accuracy.measure import AccuracyProbe
from quantgate.config.schema import Range, ThroughputWorkload
from quantgate.data.prompts import read_prompts
from quantgate.drift.kl import divergence
from quantgate.drift.reference import Reference
from quantgate.speed.machine import Yardstick
from quantgate.speed.measure import ThroughputProbe

STORY = Prompt(text="Once upon a time, there was a")
HINDI = Prompt(text="भारत एक विशाल देश है। भारत की")


@pytest.fixture(
    scope="module",
    params=[
        pytest.param("transformers", marks=pytest.mark.real),
        pytest.param("vllm", marks=pytest.mark.vllm),
        pytest.param("openai on vllm_server", marks=pytest.mark.vllm),
        pytest.param("llamacpp", marks=pytest.mark.llamacpp),
        pytest.param("openai on llama_server", marks=pytest.mark.llamacpp),
    ],
)
def subject(request, logs):
    name, _, server = request.param.partition(" on ")
    fields = {"args": {"base_url": request.getfixturevalue(server)}} if server else {}
    if name == "vllm":
        fields = {"args": real.VLLM_ARGS, "python": real.vllm_python()}
    with real.engine(name, logs, real.QUICK, **fields) as engine:
        yield engine


def mean_kl(expected, found):
    assert [p.token for p in found] == [p.token for p in expected]
    return divergence(real.as_arrays(expected), real.as_arrays(found)).kl.mean()


def test_it_describes_what_ran(subject):
    info = subject.info
    assert info.versions
    assert info.logprobs == "full"
    if subject.variant.engine != "openai":
        assert (info.quantization, info.kernels) == ("fp32", "dense")
        assert round(info.bits_per_weight) == 32
        assert info.weight_bytes == pytest.approx(4 * 134.5e6, rel=0.02)
        assert subject.peak_memory() > 0


def test_answers_come_in_order_and_end_by_themselves(subject):
    questions = [
        "I am writing a quiz for my friends and need one more fact. What is the capital of Japan?",
        "What is the capital of France?",
    ]
    tokyo, paris = subject.generate(questions, max_tokens=16)
    assert "Tokyo" in tokyo.text
    assert "Paris" in paris.text
    assert paris.finish_reason == "stop"
    assert paris.tokens[-1] in subject.tokenizer.end_ids
    assert "<|" not in paris.text


def test_ignoring_eos_gives_every_token(subject):
    [answer] = subject.generate(["What is the capital of France?"], max_tokens=14, ignore_eos=True)
    assert (len(answer.tokens), answer.finish_reason) == (14, "length")


def test_a_stop_string_ends_the_text(subject):
    [answer] = subject.generate([Prompt(text="1, 2, 3, 4,")], max_tokens=20, stop=" 7")
    assert (answer.text, answer.finish_reason) == (" 5, 6,", "stop")
    assert len(answer.tokens) < 12


@pytest.mark.parametrize("prompt", [STORY, HINDI], ids=["english", "hindi"])
def test_scoring_agrees_with_decoding_token_by_token(subject, prompt):
    [answer] = subject.generate([prompt], max_tokens=10, logprobs=20, ignore_eos=True)
    [scored] = subject.score([prompt], [answer.tokens])
    assert {len(position.top) for position in (*scored, *answer.logprobs)} == {20}
    assert mean_kl(answer.logprobs, scored) < 0.005
    assert all(position.logprob > position.top[0][1] - 0.3 for position in scored)
    if prompt is HINDI:
        assert "" in subject.tokenizer.pieces(answer.tokens), "no character was split"


def test_it_agrees_with_the_shipped_reference(subject):
    [path] = CHECKOUT.glob("snapshots/transformers/*135M*/default/bf16.json")
    expected = Reference.read(path).answers
    prompts = [p for p in read_prompts(None) if p.id in ("code-python", "script-hindi")]
    scored = subject.score(prompts, [expected[p.id].completion.tokens[:12] for p in prompts])
    for prompt, positions in zip(prompts, scored, strict=True):
        assert mean_kl(expected[prompt.id].logprobs[:12].positions(), positions) < 0.005


def test_an_unlikely_token_is_scored_as_unlikely(subject):
    [[position]] = subject.score([STORY], [subject.tokenizer.encode_text(" }")])
    assert position.token not in dict(position.top)
    assert position.logprob is None or position.logprob < position.top[-1][1]


def test_sampling_follows_its_seed(subject):
    def sample(seed):
        return subject.generate([STORY], max_tokens=8, temperature=1.5, seed=seed)[0].tokens

    assert sample(1) == sample(1) != sample(2)


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 0.001}])
def test_one_candidate_is_greedy_and_logprobs_stay_raw(subject, narrow):
    counting = Prompt(text="1, 2, 3, 4,")
    [greedy] = subject.generate([counting], max_tokens=4, logprobs=5)
    [sampled] = subject.generate([counting], max_tokens=4, logprobs=5, temperature=2, **narrow)
    assert sampled.tokens == greedy.tokens
    assert math.isclose(sampled.logprobs[0].logprob, greedy.logprobs[0].logprob, abs_tol=0.1)


@pytest.mark.parametrize(
    ("name", "against", "towards"),
    [("repetition_penalty", 2, 0.5), ("frequency_penalty", 2, -2), ("presence_penalty", 2, -2)],
)
def test_penalties_move_repetition_both_ways(subject, name, against, towards):
    def distinct(value):
        [answer] = subject.generate([STORY], max_tokens=20, ignore_eos=True, **{name: value})
        return len(set(answer.tokens))

    assert distinct(against) > distinct(towards)


def test_answers_that_are_scored_together_get_their_own_logprobs(subject):
    prompts = [STORY, HINDI, STORY]
    texts = (" little girl who lived by the sea.", " राजधानी", " king.")
    together = subject.score(prompts * 4, texts * 4)
    for at, (prompt, text) in enumerate(zip(prompts, texts, strict=True)):
        [alone] = subject.score([prompt], [text])
        assert max(mean_kl(alone, positions) for positions in together[at::3]) < 0.001


def test_a_timing_has_uneven_lengths_and_both_phases(subject):
    lengths = {"input_len": Range(min=4, max=24), "output_len": Range(min=3, max=9)}
    probe = ThroughputProbe(subject, ThroughputWorkload(requests=3, rounds=3, **lengths))
    metrics = probe.measure()
    made = [answer.n_tokens for answer in probe.rounds[0].served.completions]
    assert made == probe.requests.for_round(1).lengths
    assert metrics["prefill_tokens_per_second"] > 0
    assert metrics["decode_tokens_per_second"] > 0


def test_it_answers_alike_after_a_pause_and_after_sleep(subject):
    [before] = subject.generate([STORY], max_tokens=4)
    assert Yardstick(subject).read(0).seconds > 0
    if subject.variant.engine == "vllm":  # On a CPU, only its scheduler sleeps.
        subject.sleep()
        subject.wake_up()
    host, gpus = subject.memory()
    assert (min(host) > 0, gpus) == (True, [])
    assert subject.generate([STORY], max_tokens=4)[0].tokens == before.tokens


def test_a_task_runs_and_is_graded(subject):
    with closing(
        task("gsm8k", data=str(public("gsm8k", "test.jsonl")), limit=2, max_tokens=8)
    ) as gsm8k:
        probe = AccuracyProbe(subject, gsm8k)
        scores = probe.scores({}, keep_outputs=False)
    assert [(item.id, item.outcomes) for item in scores] == [
        (f"gsm8k_{n}", ["truncated"]) for n in (0, 1)
    ]
    assert all(row["output"].strip() for row in probe.graded[0])


def test_a_log_likelihood_is_given_for_unlikely_tokens_too(subject):
    encode = subject.tokenizer.encode_text
    answers = [encode(text) for text in (" little girl", " quark zebra", " भा")]
    found = subject.likelihoods([subject.tokenizer.encode(STORY)] * 3, answers)
    # From transformers' own forward pass in fp32.
    assert [logprob for logprob, _ in found] == pytest.approx([-5.24, -33.45, -22.44], rel=0.03)
    assert [is_greedy for _, is_greedy in found[1:]] == [False, False]


def test_lm_evals_tasks_are_graded_as_lm_eval_grades_them(subject, tmp_path):
    harness.write_tasks(tmp_path)
    # What `lm_eval --model hf` gives each of the first items. An answer begins with a space.
    expected = {
        "local_choice": {"acc": 1, "acc_norm": 1},
        "local_generate": {"exact_match,whole": 0, "exact_match,first-name": 1},
    }
    for name, scores in expected.items():
        probe = AccuracyProbe(subject, harness.task(tmp_path, name, limit=3))
        items = probe.scores({}, keep_outputs=False)
        assert [{key: item.metrics[key] for key in scores} for item in items] == [scores] * 3


def test_an_overlong_prompt_is_refused_and_the_engine_lives(subject):
    with pytest.raises(InputError, match="maximum length"):
        subject.generate([[500] * subject.info.max_length], max_tokens=2)
    assert subject.generate([STORY], max_tokens=1)[0].tokens
