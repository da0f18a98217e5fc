"""LoRA adapters on real engines, with a random model."""

import pytest
import tomli_w
from support import real, tiny
from support.lora import renamed_copy, scaled_copy, write_lora

import quantgate

pytestmark = pytest.mark.usefixtures("in_this_process")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.write_random_model(tmp_path_factory.mktemp("lora") / "model")


@pytest.fixture(scope="module")
def lora(model):
    return write_lora(model, model.parent / "sql")


@pytest.fixture
def gate(tmp_path, monkeypatch, model):
    monkeypatch.chdir(tmp_path)

    def run(*entries, **options):
        variants = [{"model": str(model), **{k: v for k, v in e.items() if v}} for e in entries]
        drift = [{"max_prompts": 8, "max_tokens": 8}]
        text = tomli_w.dumps({"variants": variants, "drift": drift})
        (tmp_path / "quantgate.toml").write_text(text)
        return quantgate.run(kinds=["drift"], **options).checks

    return run


def test_an_adapter_that_is_left_out_or_scaled_wrongly_fails(gate, lora, tmp_path):
    both = {"quantization": ["bf16", "nf4"], "adapter": str(lora)}
    reference, build = gate(both, update=True)
    assert (reference.verdict, build.verdict) == ("pass", "pass"), build.reason
    # The peer rounds the model's own layers, and not the adapter's.
    assert build.metrics["plain_kl"] == pytest.approx(build.metrics["kl"], rel=0.2)
    assert [check.verdict for check in gate(both)] == ["pass", "pass"]
    doubled = str(scaled_copy(lora, tmp_path / "doubled", 2))
    for adapter, suspect in (None, "adapter.weights"), (doubled, "adapter.lora_alpha"):
        for check in gate(both | {"adapter": adapter}):
            assert (check.verdict, check.suspects[0].where) == ("fail", suspect)


def test_a_reference_with_no_adapter_gets_a_copy_that_has_it(gate, lora):
    entries = {"quantization": "bf16"}, {"quantization": "nf4", "adapter": str(lora)}
    checks = gate(*entries, update=True)
    found = [(check.variant.partition("model-")[2], check.verdict) for check in checks]
    assert found == [("bf16", "pass"), ("bf16-sql", "pass"), ("nf4-sql", "pass")]


def test_an_adapter_that_peft_would_ignore_is_refused(gate, model, lora, tmp_path):
    for adapter, cause in [
        (renamed_copy(lora, tmp_path / "renamed"), "missing or have no place"),
        (write_lora(model, tmp_path / "untrained", size=0), "changes nothing"),
        (model, "is not an adapter"),
    ]:
        [check] = gate({"quantization": "bf16"}, update=True, adapter=adapter)
        assert (check.verdict, cause in check.reason) == ("invalid", True), check.reason


def test_an_engine_with_no_adapters_refuses_one(gate, lora):
    with pytest.raises(quantgate.InputError, match="llamacpp cannot apply an `adapter`"):
        gate({"quantization": "bf16", "engine": "llamacpp", "adapter": str(lora)})


@pytest.mark.vllm
@pytest.mark.usefixtures("vllm_in_one_process")
def test_vllm_applies_an_adapter_as_peft_does(gate, lora, tmp_path):
    on_vllm = {"engine": "vllm", "python": real.vllm_python(), "args": real.VLLM_ARGS}
    entry = {"quantization": "bf16", "adapter": str(lora), **on_vllm}
    [check] = gate(entry, update=True)
    assert check.verdict == "pass", check.reason
    assert "trusted_reference" in [one.name for one in check.gates]
    assert check.metrics["bits_per_weight"] == 16
    [check] = gate(entry, adapter=scaled_copy(lora, tmp_path / "halved", 0.5))
    assert (check.verdict, check.suspects[0].where) == ("fail", "adapter.lora_alpha")
    [check] = gate(entry, adapter=renamed_copy(lora, tmp_path / "renamed"))
    assert "does not apply the adapter" in check.reason
