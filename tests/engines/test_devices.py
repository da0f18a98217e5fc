import pytest

from quantgate import Variant
from quantgate.engines.devices import Devices, contended, gpus_needed, share_out, visible_devices


def host(gpus, cores=16, name="a"):
    return Devices(name, tuple(map(str, range(gpus))), tuple(range(cores)))


@pytest.mark.parametrize(
    ("gpus", "workers", "needs", "expected", "shared"),
    [
        (1, 1, [1, 2], "0", False),
        (1, 2, [1, 1], "0 0", True),
        (1, 2, [0, 0], "- -", False),
        (2, 2, [1, 1, 1], "0 1", False),
        (2, 2, [1, 2], "01 -", False),
        (2, 3, [1, 2], "01 01 01", True),
        (8, 8, [1] * 9, "0 1 2 3 4 5 6 7", False),
        (8, 4, [1, 4, 2, 1], "0123 45 6 7", False),
        (8, 2, [4, 1, 4, 2], "0123 4567", False),
        (8, 5, [4, 4, 2, 1], "0123 4 5 6 7", False),
        (8, 8, [4, 1, 1], "0123 4 5 6 7 - - -", False),
        (8, 4, [2, 2, 2, 2], "01 23 45 67", False),
        (8, 3, [8, 1], "01234567 - -", False),
        (8, 2, [16, 2], "01234567 -", False),
    ],
)
def test_each_worker_gets_its_own_gpus_and_the_widest_variant_fits(
    gpus, workers, needs, expected, shared
):
    shares = share_out([host(gpus)] * workers, needs)
    assert " ".join("".join(share.gpus) or "-" for share in shares) == expected
    assert bool(contended(shares, on_cpu=False)) is shared


def test_cores_are_divided_evenly_on_each_host():
    shares = share_out([host(0, 5), host(0, 2, "b"), host(0, 5)], [1])
    assert [share.cores for share in shares] == [(0, 1), (0, 1), (2, 3)]
    assert contended(shares, on_cpu=True) is None
    assert contended(share_out([host(0, 2)] * 3, [1]), on_cpu=True) == "core 0 of a"


@pytest.mark.parametrize(
    ("listed", "gpus"),
    [("3, 1", ("3", "1")), ("GPU-8f,MIG-1c", ("GPU-8f", "MIG-1c")), ("0,-1,2", ("0",)), ("", ())],
)
def test_cuda_visible_devices_is_honoured(monkeypatch, listed, gpus):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listed)
    assert visible_devices().gpus == gpus


def test_without_it_the_gpus_are_those_that_nvidia_smi_lists(monkeypatch, tmp_path):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho GPU-aa; echo GPU-bb")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert visible_devices().gpus == ("GPU-aa", "GPU-bb")


@pytest.mark.parametrize(
    ("engine", "fields", "count"),
    [
        ("vllm", {"args": {"tensor_parallel_size": 4, "pipeline_parallel_size": 2}}, 8),
        ("transformers", {"args": {"device": "cpu"}}, 0),
        ("transformers", {"gpus": 3}, 3),
        ("openai", {}, 0),
    ],
)
def test_how_many_gpus_a_variant_needs(engine, fields, count):
    assert gpus_needed(Variant(engine=engine, model="m", quantization="bf16", **fields)) == count
