import msgspec
import numpy as np
import pytest

from quantgate.core.rule import decide
from quantgate.core.thresholds import Thresholds
from quantgate.drift.trace import Sample, Trace, Traced, TracePair
from quantgate.files import digest
from quantgate.report.drift import block_change

NAMES = [f"model.layers.{layer}.{part}" for layer in range(3) for part in ("self_attn", "mlp")]
BLOCK = NAMES[3]
LIMIT = Thresholds.layer_trace


def outputs(seed=0, noise=0.0, flips=0.0):
    """The same outputs, with noise at every position and other experts at some."""
    clean, random = np.random.default_rng(0), np.random.default_rng(seed + 1)
    found = {}
    for name in NAMES:
        values = clean.normal(size=(96, 8)) * 10 ** clean.uniform(-2, 5)
        values *= 1 + noise * random.normal(size=values.shape)
        flipped = random.permutation(96)[: round(flips * 96)]
        values[flipped] = values[flipped][:, ::-1]
        found[name] = values
    return found


def stored(noise=0.01, flips=0.0):
    trace = Traced("s", outputs(), [outputs(seed, noise, flips) for seed in (1, 2)]).stored()
    return msgspec.json.decode(msgspec.json.encode(trace), type=Trace)


def beyond(values, trace):
    return [block.name for block in Traced("s", values).shifts(trace, LIMIT) if block.is_beyond]


def test_a_repeat_has_not_moved_and_noise_stays_within_the_limit():
    assert not any(block.has_moved for block in Traced("s", outputs()).shifts(stored(), LIMIT))
    assert [beyond(outputs(seed, 0.01), stored()) for seed in range(3, 30)] == [[]] * 27


@pytest.mark.parametrize("factor", [1.05, 0.95, 0, -1, np.nan, np.inf])
def test_a_scaled_block_is_the_only_one_to_leave_its_noise(factor):
    values = outputs(7, 0.04)
    values[BLOCK] *= factor
    assert beyond(values, stored(noise=0.04)) == [BLOCK]
    assert b"null" not in msgspec.json.encode(Traced("s", values).shifts(stored(), LIMIT))


def test_a_block_with_one_output_everywhere_may_have_one_large_error():
    """As in SmolLM2-135M's layer 24, whose attention goes to the first token."""
    random = np.random.default_rng(0)
    same = np.ones((96, 8)) + 0.1 * random.normal(size=(96, 8))
    repeats = [{BLOCK: same * (1 + 0.006 * random.normal(size=same.shape))} for _ in range(2)]
    trace = Traced("s", {BLOCK: same}, repeats).stored()
    assert beyond({BLOCK: same * 0.985}, trace) == []
    assert beyond({BLOCK: same * 1.05}, trace) == [BLOCK]


def test_routing_flips_are_noise_unless_their_rate_changes():
    trace = stored(flips=0.08)
    assert beyond(outputs(9, 0.01, flips=0.12), trace) == []
    values = outputs(9, 0.01, flips=0.08) | {BLOCK: outputs(9, 0.005, flips=0.4)[BLOCK]}
    [block] = [b for b in Traced("s", values).shifts(trace, LIMIT) if b.is_beyond]
    assert (block.name, "other experts" in block_change(block)) == (BLOCK, True)


def test_blocks_are_paired_by_place_and_only_on_the_same_tokens():
    renamed = {
        f"language_model.{name.replace('mlp', 'feed_forward')}": values
        for name, values in outputs().items()
    }
    shifts = Traced("s", renamed).shifts(stored(), LIMIT)
    assert [(block.name, block.has_moved) for block in shifts] == [(n, False) for n in renamed]
    assert Traced("other tokens", outputs()).shifts(stored(), LIMIT) == []


@pytest.mark.parametrize("values", ["", "AAAA", "not base64!"])
def test_an_edited_trace_is_damage(values):
    block = {"noise": 0.01, "jumps": 0, "scale": 1, "values": values}
    with pytest.raises(msgspec.ValidationError):
        msgspec.convert({"sample": "s", "blocks": {"b": block}}, Trace)


def test_the_sample_is_bounded_and_never_changes():
    """A snapshot's trace is compared only with one of the same sample."""
    texts = [(*range(30), *range(n, 40 * n)) for n in range(1, 50)]
    sample = Sample.of(texts)
    assert (len(sample.texts), max(map(len, sample.texts))) == (8, 128)
    assert sum(map(len, sample.places)) == 96
    assert digest(sample) == "97b8cae72baf120c"


THEN = {"device": "H100", "dtype": "bf16"}


def compared(traced, now=None, limits=None):
    """The verdicts of the trace's gates, and the cause of any problem."""
    pair = TracePair(traced, THEN | (now or {}), stored(), THEN, Thresholds.of(limits or {}))
    gates, problem = pair.compare()
    return [decide(gate).verdict for gate in gates], problem and problem.cause


@pytest.mark.parametrize(
    ("now", "limits", "expected"),
    [
        ({}, {}, ["fail"]),
        ({}, {"layer_trace": 3}, ["pass"]),
        ({}, {"layer_trace": np.inf}, []),
        ({"device": "B200"}, {}, ["pass"]),
        ({"device": "B200"}, {"layer_trace": 1.5}, ["fail"]),
        ({}, {"own_logprob": 1}, []),
        ({}, {"own_logprob": 1, "layer_trace": 1.5}, ["fail"]),
        ({"dtype": "fp32"}, {}, []),
        ({"dtype": "fp32", "config.dtype": "bfloat16"}, {}, ["fail"]),
    ],
)
def test_when_a_block_that_moves_by_twice_its_noise_fails(now, limits, expected):
    values = outputs()
    values[BLOCK] *= 1.01
    assert compared(Traced("s", values), now, limits) == (expected, None)


@pytest.mark.parametrize(
    "traced",
    [
        Traced(error="out of memory"),
        Traced("other tokens", outputs()),
        Traced("s", {name: values for name, values in outputs().items() if name != BLOCK}),
    ],
    ids=["error", "other tokens", "a block less"],
)
def test_a_lost_trace_is_a_problem(traced):
    assert compared(traced)[1] == "lost_trace"
