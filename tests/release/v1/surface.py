"""A user's tests of every public fixture and name of the first release. Do not edit them."""

import pytest

import quantgate
from quantgate import Completion, Engine, EngineInfo, Position, Prompt, Sampling, Variant

TOOL = {"type": "function", "function": {"name": "add"}}
DRIFT_METRICS = """kl kl_mass_covered kl_max accepted_kl top1_agreement own_logprob_shift decode_gap
    decode_kl exact_match mean_prefix_kept median_first_divergence empty_rate looping_rate
    weight_bytes bits_per_weight"""
SPEED_METRICS = """output_tokens_per_second total_tokens_per_second prefill_tokens_per_second
    decode_tokens_per_second requests_per_second relative_speed load_seconds peak_memory_bytes"""
ACCURACY_METRICS = """score reference_score drop drop_low drop_high p_value right_to_wrong
    wrong_to_right items"""


def test_the_variant(qg_variant):
    assert isinstance(qg_variant, Variant)
    assert (qg_variant.engine, qg_variant.name, qg_variant.args) == ("abacus", "", {})
    assert qg_variant.id == f"abacus-tiny-{qg_variant.quantization}"
    assert qg_variant.budget.kl == {"bf16": 0.005, "nf4": 0.5}[qg_variant.quantization]


def test_the_engine(engine, qg_variant):
    assert isinstance(engine, Engine)
    assert isinstance(engine.info, EngineInfo)
    assert (engine.variant.id, engine.info.device) == (qg_variant.id, "beads")
    chat = Prompt(messages=[{"role": "user", "content": "Hi"}], tools=[TOOL])
    prompts = ["Hi", chat, Prompt(text="Hi"), [5, 6]]
    answers = engine.generate(prompts, max_tokens=3, logprobs=4)
    assert answers == engine.generate(prompts, Sampling(max_tokens=3, logprobs=4))
    for answer in answers:
        assert isinstance(answer, Completion)
        assert (len(answer.text), answer.n_tokens, answer.finish_reason) == (3, 3, "length")
    scored = engine.score(prompts, [answer.tokens for answer in answers])
    for answer, positions in zip(answers, scored, strict=True):
        assert isinstance(positions, tuple)
        assert isinstance(answer.logprobs, tuple)
        assert answer.logprobs == tuple(Position(p.token, p.logprob, p.top[:4]) for p in positions)
    assert [len(positions) for positions in engine.score(["Hi"], ["abc"])] == [3]


def test_the_sampling_keys(engine):
    keys = {"temperature": 0.5, "top_p": 0.9, "top_k": 5, "seed": 1, "repetition_penalty": 1.1}
    [answer] = engine.generate(["Hi"], **keys, frequency_penalty=0.1, stop="llo", ignore_eos=False)
    assert (answer.text, answer.finish_reason) == ("He", "stop")
    with pytest.raises(quantgate.InputError, match="presence_penalty"):
        engine.generate(["Hi"], presence_penalty=1)


def test_the_errors():
    for error in (quantgate.InputError, quantgate.EngineError, quantgate.Unsupported):
        assert str(error("why")) == "why"


def test_drift_metrics(drift, snapshot):
    assert drift.metrics["kl"] < 0.5
    assert drift == snapshot
    assert set(DRIFT_METRICS.split()) - {"accepted_kl"} <= drift.metrics.keys()


def test_speed_metrics(throughput):
    metrics = throughput.measure()
    assert set(SPEED_METRICS.split()) <= metrics.keys()
    assert metrics["output_tokens_per_second"] == 8


def test_accuracy_metrics(accuracy, snapshot):
    assert accuracy.metrics["items"] in (8, 80)
    assert accuracy == snapshot
    assert set(ACCURACY_METRICS.split()) <= accuracy.metrics.keys()
