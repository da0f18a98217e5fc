import tracemalloc

import gguf
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from quantgate.checkpoints import fingerprints as module
from quantgate.checkpoints.fingerprints import changed_tensors, fingerprints
from quantgate.errors import InputError
from quantgate.progress import silent

DOWN = "model.layers.1.mlp.down_proj"


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


@pytest.fixture
def saved(tmp_path_factory):
    def saved(*shards):
        folder = tmp_path_factory.mktemp("checkpoint")
        for number, tensors in enumerate(shards):
            save_file(tensors, folder / f"model-{number}.safetensors")
        return fingerprints(folder, silent)

    return saved


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_a_scaled_tensor_is_named_with_its_factor(saved, dtype):
    weights = {f"{DOWN}.weight": normal(700, 900), "lm_head.weight": normal(50, 7, seed=1)}
    before = saved({name: one.astype(dtype) for name, one in weights.items()})
    weights[f"{DOWN}.weight"] *= 1.25
    [change] = changed_tensors(before, saved({n: one.astype(dtype) for n, one in weights.items()}))
    assert change.name == f"{DOWN}.weight"
    assert change.norm_ratio == pytest.approx(1.25, abs=0.005)
    assert change.size == pytest.approx(0.25, abs=0.01)


def test_sharding_it_another_way_changes_nothing(saved):
    a, b = {"a.weight": normal(9, 9)}, {"b.weight": normal(4, seed=1)}
    assert saved(a | b) == saved(b, a) != {}


def test_one_value_outside_the_sample_is_seen(saved):
    weight = normal(2000, 2000)
    before = saved({"w": weight})
    weight[1234, 567] += 0.001
    assert [change.name for change in changed_tensors(before, saved({"w": weight}))] == ["w"]


def test_packed_weights_scales_and_zero_points(saved):
    random = np.random.default_rng(0)
    old = {
        f"{DOWN}.weight_packed": random.integers(-(2**31), 2**31, (64, 64), np.int32),
        f"{DOWN}.weight_scale": np.abs(normal(64, 4)),
        f"{DOWN}.weight_zero_point": random.integers(-8, 8, (64, 4), np.int8),
        f"{DOWN}.g_idx": np.zeros(0, np.int32),
    }
    new = {name: one.copy() for name, one in old.items()}
    new[f"{DOWN}.weight_packed"][:16] = random.integers(-(2**31), 2**31, (16, 64), np.int32)
    new[f"{DOWN}.weight_scale"][3, 1] = np.inf
    new[f"{DOWN}.bias"] = new.pop(f"{DOWN}.weight_zero_point")
    found = {c.name.rpartition(".")[2]: c for c in changed_tensors(saved(old), saved(new))}
    assert {name: change.how for name, change in found.items()} == {
        "weight_scale": "not finite",
        "weight_zero_point": "removed",
        "bias": "added",
        "weight_packed": "changed",
    }
    assert found["weight_packed"].packed
    assert 0.1 < found["weight_packed"].size < 0.5


def test_many_experts_are_pooled_and_the_changed_ones_are_named(saved):
    bank = "model.layers.0.mlp.experts"
    names = [f"{bank}.{n}.{part}.weight" for n in range(128) for part in ("up_proj", "down_proj")]
    weights = {name: normal(16, 16, seed=seed) for seed, name in enumerate(names)}
    before = saved(weights)
    assert len(before) == 3
    weights[f"{bank}.77.down_proj.weight"] *= 2
    [one] = changed_tensors(before, saved(weights))
    assert one.name == f"{bank}.77.down_proj.weight"
    assert one.norm_ratio == pytest.approx(2, rel=0.15)
    weights[f"{bank}.5.down_proj.weight"] *= 2
    [two] = changed_tensors(before, saved(weights))
    assert (two.name, two.experts) == (f"{bank}.*.down_proj.weight", (5, 77))


@pytest.mark.parametrize("kind", ["F16", "Q8_0", "Q4_0"])
def test_gguf_tensors_are_compared_by_their_values(tmp_path, kind):
    def written(name, factor):
        writer, type_ = gguf.GGUFWriter(tmp_path / name, "llama"), gguf.GGMLQuantizationType[kind]
        for layer, scale in enumerate((1, factor)):
            data = gguf.quantize(normal(64, 96) * scale, type_)
            writer.add_tensor(f"blk.{layer}.ffn_down.weight", data, raw_dtype=type_)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return fingerprints(tmp_path / name, silent)

    [change] = changed_tensors(written("old.gguf", 1), written("new.gguf", 2))
    assert (change.name, change.norm_ratio) == ("blk.1.ffn_down.weight", pytest.approx(2, rel=0.01))


def test_a_file_is_streamed_and_read_once(tmp_path, monkeypatch):
    save_file({"w": np.ones((8192, 8192), np.float16)}, tmp_path / "model.safetensors")
    tracemalloc.start()
    found = fingerprints(tmp_path, silent)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (tmp_path / "model.safetensors").stat().st_size / 2
    monkeypatch.setattr(module, "_read", lambda _: pytest.fail("it was read again"))
    assert fingerprints(tmp_path, silent) == found != {}


@pytest.mark.parametrize("cut", [0, 5, 30, -9])
def test_a_damaged_file_is_named(tmp_path, cut):
    file = tmp_path / "model.safetensors"
    save_file({"w": normal(9, 9)}, file)
    file.write_bytes(file.read_bytes()[:cut])
    with pytest.raises(InputError, match=r"model\.safetensors is damaged"):
        fingerprints(tmp_path, silent)


def test_a_backup_beside_the_weights_is_left_out(tmp_path):
    save_file({"w": normal(9, 9)}, tmp_path / "model.safetensors")
    alone = fingerprints(tmp_path, silent)
    save_file({"w": normal(9, 9, seed=1)}, tmp_path / "model_old.safetensors")
    assert fingerprints(tmp_path, silent) == alone


@pytest.mark.parametrize("row", range(4))
def test_one_ruined_row_has_its_size_wherever_it_is(saved, row):
    weight = normal(2048, 1024)
    before = saved({"w": weight})
    weight[row] *= 100
    assert changed_tensors(before, saved({"w": weight}))[0].size > 1
    weight[row, 5] = np.nan
    assert changed_tensors(before, saved({"w": weight}))[0].how == "not finite"


def test_stored_fingerprints_stay_comparable(saved):
    """Snapshots hold these, so a change to the sampling or the projections would break them."""
    values = (np.arange(600_000, dtype=np.float32) % 977) - 400
    [change] = changed_tensors(
        {"w": "v6Wrg7V+X0h/q3DEpynTOfs+pbgnPmI/AA=="}, saved({"w": values * 1.5})
    )
    assert change.norm_ratio == pytest.approx(1.5, abs=1e-4)
    assert change.size == pytest.approx(0.5, abs=0.01)
