"""Real builds with llm-compressor, of a small random Llama."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import tomli_w
import torch
from safetensors.torch import load_file, save_file
from support.real import as_arrays

from quantgate import Engine, EngineError, InputError, Launch, Variant
from quantgate.checkpoints import build
from quantgate.checkpoints.builders import _with_own_answers
from quantgate.checkpoints.calibration import calibration_samples
from quantgate.checkpoints.gguf import pick_gguf, shards
from quantgate.cli.main import main
from quantgate.config.variant import Recipe
from quantgate.data.prompts import read_prompts
from quantgate.drift.kl import divergence
from quantgate.engines.transformers.adapter import TransformersAdapter
from quantgate.progress import silent

FEW = {"samples": 4, "sample_tokens": 64}


@pytest.fixture
def prepare(random_model, tmp_path, monkeypatch, capsys):
    def prepare(quantization, **entry):
        monkeypatch.chdir(tmp_path)
        entry = {"model": str(random_model), "quantization": quantization, **entry}
        Path("quantgate.toml").write_text(tomli_w.dumps({"variants": [entry]}))
        status = main(["prepare"])
        out, err = capsys.readouterr()
        return status, [Path(line.partition("\t")[2]) for line in out.splitlines()], err

    return prepare


def load(folder, quantization):
    variant = Variant(engine="transformers", model="m", quantization=quantization)
    path = str(folder)
    return TransformersAdapter(
        Launch(variant=variant, weights=path, tokenizer=path, end_ids=(), sample=())
    )


@pytest.mark.parametrize(
    ("name", "recipe", "found", "bits"),
    [
        ("gptq", {"bits": 8, "group_size": 32, **FEW}, "w8a16", 8.5),
        ("awq", FEW, "w4a16", 4.3),
        ("fp8", {}, "fp8", 8.2),
        ("sparse24", {}, "sparse24", 16),
    ],
)
def test_a_build_is_what_it_says_and_resembles_its_source(
    prepare, random_model, name, recipe, found, bits
):
    status, [folder], _ = prepare(name, recipe=recipe)
    assert status == 0
    assert (folder / "tokenizer.json").exists()
    adapter = load(folder, name)
    info = adapter.describe()
    assert (info.quantization, info.kernels) == (found, "expanded")
    assert info.bits_per_weight == pytest.approx(bits, abs=0.3)
    task = [(5, 6, 7)], [tuple(range(40, 60))], 20
    [before], [after] = load(random_model, "bf16").score(*task), adapter.score(*task)
    mean_kl = divergence(as_arrays(before), as_arrays(after)).kl.mean()
    assert 0 < mean_kl < (0.3 if name == "sparse24" else 0.03)


def test_pruning_keeps_the_larger_two_of_every_four(prepare, random_model):
    _, [folder], _ = prepare("sparse24")
    name = "model.layers.0.mlp.up_proj.weight"
    dense, sparse = (
        load_file(f / "model.safetensors")[name].view(-1, 4) for f in (random_model, folder)
    )
    assert ((sparse != 0).sum(1) == 2).all()
    assert torch.equal(sparse.abs().topk(2).values, dense.abs().topk(2).values)


def test_the_key_follows_weights_recipe_and_tools_but_not_paths(
    random_model, tiny_tokenizer, tmp_path, monkeypatch
):
    monkeypatch.setattr(build, "cached", lambda label, key, *_: key)
    base = Variant(engine="transformers", model="m", quantization="gptq")

    def key(source=random_model, **recipe):
        variant = replace(base, recipe=Recipe(**recipe))
        return build.compressed_checkpoint(
            variant, source, tiny_tokenizer, tmp_path / "log", silent
        )

    copy = shutil.copytree(random_model, tmp_path / "copy")
    assert key() == key(copy, timeout=99)
    assert key()["tools"]["llmcompressor"]
    with (copy / "model.safetensors").open("ab") as file:
        file.write(b" ")
    text = tmp_path / "text.txt"
    keys = [key(), key(copy), key(bits=3), key(group_size=32)]
    for content in ("one", "other"):
        text.write_text(content)
        keys.append(key(calibration=str(text)))
    assert len({json.dumps(k) for k in keys}) == 6


def test_a_group_size_that_does_not_fit_names_one_that_does(prepare):
    status, built, error = prepare("w4a16", recipe={"group_size": 128})
    assert (status, built) == (1, [])
    assert "group_size 128 does not divide the layer widths [64, 128]: use 64" in error


def test_a_missing_tool_is_a_skip_with_its_fix(prepare):
    status, _, error = prepare("q8_0", engine="llamacpp", recipe={"quantizer": "no-such-quantizer"})
    assert status == 1
    assert "skipped: llamacpp-random-q8_0: no-such-quantizer was not found" in error


def test_a_checkpoint_labelled_awq_that_is_bf16_is_refused(random_model, tmp_path):
    path = str(random_model)
    variant = Variant(engine="transformers", model=path, checkpoint=path, quantization="awq")
    with Engine(variant, tmp_path) as engine:
        with pytest.raises(EngineError, match="labelled awq, but the loaded weights are bf16"):
            engine.generate(["Hello"])


def test_the_default_calibration_is_the_models_own_text_in_long_rows(random_model, tiny_tokenizer):
    from transformers import AutoModelForCausalLM

    variant = Variant(engine="transformers", model=str(random_model), quantization="gptq")
    prompts = calibration_samples(variant.recipe, tiny_tokenizer)
    rows = _with_own_answers(AutoModelForCausalLM, variant.model, variant, prompts)
    assert all(any(tuple(row[: len(prompt)]) == prompt for prompt in prompts) for row in rows)
    assert 512 < len(rows[0]) <= variant.recipe.sample_tokens
    assert not {*prompts} & {*map(tiny_tokenizer.encode, read_prompts(None))}


def test_calibration_comes_through_datasets(tiny_tokenizer, tmp_path):
    rows = [{"body": ""}, {"body": "first text"}, {"body": "second"}, {"body": "third"}]
    (tmp_path / "train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    recipe = Recipe(
        calibration=str(tmp_path), calibration_column="body", samples=2, sample_tokens=7
    )
    samples = calibration_samples(recipe, tiny_tokenizer)
    assert [tiny_tokenizer.decode(sample) for sample in samples] == ["first ", "second"]
    with pytest.raises(InputError, match=r"no column 'text'; set `calibration_column`.*body"):
        calibration_samples(replace(recipe, calibration_column=None), tiny_tokenizer)


def test_a_gguf_file_is_picked_by_its_type(tmp_path):
    parts = [f"m-Q8_0-0000{n}-of-00002.gguf" for n in (1, 2)]
    for name in [
        "m-BF16.gguf",
        "m.f16.gguf",
        "mmproj-f16.gguf",
        "m-Q2_K.gguf",
        "m-Q2_K_S.gguf",
        *parts,
    ]:
        (tmp_path / name).touch()
    assert pick_gguf(tmp_path, "F16").name == "m.f16.gguf"
    assert pick_gguf(tmp_path, "Q2_K").name == "m-Q2_K.gguf"
    assert [file.name for file in shards(pick_gguf(tmp_path, "Q8_0"))] == parts
    assert pick_gguf(tmp_path, "Q4_K_M") is None


@pytest.mark.usefixtures("in_this_process")
@pytest.mark.parametrize(("name", "recipe"), [("gptq", FEW), ("w4a16", {})])
def test_what_the_model_keeps_in_fp32_stays_so(prepare, random_model, tmp_path, name, recipe):
    model = shutil.copytree(random_model, tmp_path / "mixed")
    tensors = load_file(model / "model.safetensors")
    whole = tensors["model.norm.weight"] = 1 + torch.rand(len(tensors["model.norm.weight"])) / 100
    save_file(tensors, model / "new", metadata={"format": "pt"})
    (model / "new").replace(model / "model.safetensors")
    _, [built], _ = prepare(name, model=str(model), recipe=recipe)
    stored = load_file(built / "model.safetensors")
    assert torch.equal(stored["model.norm.weight"], whole)
    assert stored["model.embed_tokens.weight"].dtype == torch.bfloat16
