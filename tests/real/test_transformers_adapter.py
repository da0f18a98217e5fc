"""The transformers adapter in this process, on a small random Llama."""

import json
import shutil
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.tiny import ARCHITECTURES, write_architecture
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from quantgate import InputError, Launch, Sampling, Unsupported, Variant
from quantgate.engines import host
from quantgate.engines.protocol import Load
from quantgate.engines.transformers import scoring
from quantgate.engines.transformers.adapter import TransformersAdapter
from quantgate.engines.transformers.batching import grouping_queries
from quantgate.engines.transformers.decoding import Decoder
from quantgate.engines.transformers.loading import _device

PROMPTS = [tuple(range(5, 5 + length)) for length in (9, 2, 30, 4, 4)]


def load(folder, quantization="fp32", progress=lambda done, total: None, **args):
    variant = Variant(engine="transformers", model="m", quantization=quantization, args=args)
    path = str(folder)
    launch = Launch(variant=variant, weights=path, tokenizer=path, end_ids=(2,), sample=(5,))
    return TransformersAdapter(replace(launch, progress=progress))


@pytest.mark.parametrize(
    ("name", "bits"), [("bf16", 16), ("fp16", 16), ("fp32", 32), ("nf4", 4.5), ("int8", 8.43)]
)
def test_each_quantization_is_found_in_the_weights_and_runs(random_model, name, bits):
    adapter = load(random_model, name)
    info = adapter.describe()
    assert (info.quantization, info.bits_per_weight) == (name, pytest.approx(bits, abs=0.1))
    assert len(adapter.generate(PROMPTS, Sampling(max_tokens=3, ignore_eos=True))[0].tokens) == 3


@pytest.mark.parametrize("temperature", [0, 1])
def test_batching_and_padding_change_nothing(random_model, temperature):
    sampling = Sampling(max_tokens=8, temperature=temperature, repetition_penalty=1.3)
    alone, together = (load(random_model, batch_size=n).generate(PROMPTS, sampling) for n in (1, 8))
    assert [answer.tokens for answer in alone] == [answer.tokens for answer in together]


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_the_shortcuts_of_untimed_work_change_no_logprob(tmp_path, name):
    """Padding, a shared prefix, and the same tokens after another prefix."""
    adapter = load(write_architecture(tmp_path / name, name))
    prompts = [*PROMPTS, (9, 6, 7, 8), (5, 6, 7, 40, 41)]
    sampling = Sampling(max_tokens=4, logprobs=1, ignore_eos=True)
    answers = adapter.generate(prompts, sampling)
    scored = adapter.score(prompts, [answer.tokens for answer in answers], 1)
    adapter.expect(Load(len(prompts), 40, sampling))
    plain = adapter.generate(prompts, sampling)
    for prompt, answer, positions, timed in zip(prompts, answers, scored, plain, strict=True):
        text = torch.tensor([prompt + answer.tokens])
        whole = adapter._model(text).logits[0, len(prompt) - 1 :].log_softmax(-1).detach()
        expected = [whole[at, token].item() for at, token in enumerate(answer.tokens)]
        assert [p.logprob for p in positions] == pytest.approx(expected, abs=1e-4)
        assert [p.logprob for p in answer.logprobs] == pytest.approx(
            [p.logprob for p in timed.logprobs], abs=1e-4
        )


def test_a_model_may_pass_its_mask_by_name():
    query, key = torch.randn(2, 4, 1, 8), torch.randn(2, 2, 5, 8)
    arguments = SimpleNamespace(num_key_value_groups=2), query, key, key
    mask = torch.tensor([False, True, True, True, True]).expand(2, 1, 1, 5)
    expected, _ = ALL_ATTENTION_FUNCTIONS["sdpa"](*arguments, attention_mask=mask)
    with grouping_queries():
        found, _ = ALL_ATTENTION_FUNCTIONS["sdpa"](*arguments, attention_mask=mask)
    assert torch.allclose(found, expected, atol=1e-6)


def test_a_linear_layer_computes_each_prefix_once_unless_it_is_timed(random_model):
    adapter, rows = load(random_model), []
    layer = adapter._model.model.layers[0].mlp.up_proj
    forward = layer.forward
    layer.forward = lambda hidden: rows.append(hidden.shape[:2].numel()) or forward(hidden)
    adapter.generate(PROMPTS, Sampling(max_tokens=1))
    adapter.expect(Load(5, 31, Sampling()))
    adapter.generate(PROMPTS, Sampling(max_tokens=1))
    assert rows == [30 + 1, 30 * 5]


def test_progress_moves_within_a_batch(random_model):
    seen = []
    adapter = load(random_model, progress=lambda done, total: seen.append(done / total))
    for work, steps in (
        (lambda: adapter.generate(PROMPTS, Sampling(max_tokens=3, ignore_eos=True)), 2 + 3),
        (lambda: adapter.score(PROMPTS, PROMPTS, 1), 2),
    ):
        seen.clear()
        work()
        assert (seen, len(seen), seen[-1]) == (sorted(set(seen)), steps, 1)


def test_the_checkpoints_sampling_defaults_do_not_apply(random_model, tmp_path):
    folder = shutil.copytree(random_model, tmp_path / "opinionated")
    defaults = {"do_sample": True, "repetition_penalty": 5.0, "suppress_tokens": [*range(200)]}
    (folder / "generation_config.json").write_text(json.dumps(defaults))
    sampling = Sampling(max_tokens=8, logprobs=3)
    ours, plain = (load(f).generate(PROMPTS, sampling) for f in (folder, random_model))
    assert [a.logprobs for a in ours] == [a.logprobs for a in plain]


def test_scoring_in_slices_equals_one_whole_pass(random_model, monkeypatch):
    adapter = load(random_model)
    model = adapter._model
    answers = [tuple(range(40, 40 + length)) for length in (1, 23, 7, 3, 8)]
    held = []
    monkeypatch.setattr(scoring, "MAX_LOGITS", 259 * 7)
    with model.lm_head.register_forward_hook(lambda *call: held.append(call[2].numel())):
        scored = adapter.score(PROMPTS, answers, 20)
    assert max(held) <= 259 * 7
    for prompt, answer, positions in zip(PROMPTS, answers, scored, strict=True):
        whole = model(torch.tensor([prompt + answer])).logits[0].log_softmax(-1).detach()
        expected = [whole[len(prompt) - 1 + at, token].item() for at, token in enumerate(answer)]
        assert [p.logprob for p in positions] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"temperature": 1}, [0.1, 0.5, 0.15, 0.25]),
        ({"temperature": 0.5}, [0.029, 0.725, 0.065, 0.181]),
        ({"temperature": 1, "top_k": 2}, [0, 2 / 3, 0, 1 / 3]),
        ({"temperature": 1, "top_p": 0.8}, [0, 0.556, 0.167, 0.278]),
    ],
)
def test_tokens_are_drawn_with_the_right_probabilities(fields, expected):
    draws = 4000
    each = [Sampling(seed=seed, **fields) for seed in range(draws)]
    decoder = Decoder([(1,)] * draws, each, lambda _: False, lambda _: None)
    decoder.choose(None, torch.tensor([0.1, 0.5, 0.15, 0.25]).log().repeat(draws, 1))
    counts = Counter(answer.tokens[0] for answer in decoder.completions())
    assert [counts[token] / draws for token in range(4)] == pytest.approx(expected, abs=0.025)


def test_missing_weights_are_not_replaced_by_random_ones(random_model, tmp_path):
    folder = shutil.copytree(random_model, tmp_path / "holed")
    tensors = load_file(random_model / "model.safetensors")
    del tensors["model.layers.1.mlp.up_proj.weight"]
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    with pytest.raises(
        InputError, match=r"lacks 1 weights, such as model\.layers\.1\.mlp\.up_proj"
    ):
        load(folder)


def test_a_models_own_code_does_not_run_unless_trusted(random_model, tmp_path):
    folder = shutil.copytree(random_model, tmp_path / "custom")
    config = {"model_type": "custom", "auto_map": {"AutoConfig": "own.Config"}}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "own.py").write_text("raise SystemExit('it ran')")
    with pytest.raises(ValueError, match="trust_remote_code"):
        load(folder)


def test_a_device_that_is_not_there_is_a_skip(random_model):
    with pytest.raises(Unsupported, match="cuda:63 is not there"):
        load(random_model, device="cuda:63")


def test_a_gpu_that_torch_cannot_use_is_an_error(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(host, "DEVICES", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert _device(None) == "cpu"
    (tmp_path / "nvidia0").touch()
    with pytest.raises(InputError, match=r"a GPU that torch .* cannot use"):
        _device(None)
    assert _device("cpu") == "cpu"
