import pytest

from quantgate import Variant
from quantgate.engines.devices import (
    Devices,
    confined_to,
    contended,
    gpus_needed,
    share_out,
    visible_devices,
)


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


NVIDIA = """
GPU 0: NVIDIA A100-SXM4-80GB (UUID: GPU-aa)
  MIG 3g.40gb     Device  0: (UUID: MIG-a1)
  MIG 3g.40gb     Device  1: (UUID: MIG-a2)
GPU 1: NVIDIA A100-SXM4-80GB (UUID: GPU-bb)
"""
AMD = "".join(f"Agent\n  Device Type:             {kind}\n" for kind in ("CPU", "GPU", "GPU"))


@pytest.mark.parametrize(
    ("tool", "output", "variables", "gpus"),
    [
        ("nvidia-smi", NVIDIA, {}, ("MIG-a1", "MIG-a2", "GPU-bb")),
        ("nvidia-smi", "No devices were found", {}, ()),
        ("rocminfo", AMD, {}, ("0", "1")),
        ("rocminfo", AMD, {"HIP_VISIBLE_DEVICES": "1", "CUDA_VISIBLE_DEVICES": "0"}, ("1",)),
        ("other", "", {"ROCR_VISIBLE_DEVICES": "4,5,7"}, ("0", "1", "2")),
    ],
    ids=["mig", "none", "amd", "hip", "rocr"],
)
def test_the_vendors_tool_lists_the_gpus(monkeypatch, tmp_path, tool, output, variables, gpus):
    (tmp_path / tool).write_text(f"#!/bin/sh\necho '{output}'")
    (tmp_path / tool).chmod(0o755)
    monkeypatch.setattr("os.environ", {"PATH": str(tmp_path), **variables})
    assert visible_devices().gpus == gpus


def test_an_engine_is_confined_by_every_variable_that_it_reads(monkeypatch):
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "0,1,2")
    assert confined_to(["2"]) == {"HIP_VISIBLE_DEVICES": "2", "CUDA_VISIBLE_DEVICES": "2"}


@pytest.mark.parametrize(
    ("engine", "fields", "count"),
    [
        ("vllm", {"args": {"tensor_parallel_size": 4, "pipeline_parallel_size": 2}}, 8),
        ("vllm", {"args": {"data_parallel_size": 4}}, 1),
        ("transformers", {"args": {"device": "cpu"}}, 0),
        ("transformers", {"gpus": 3}, 3),
        ("openai", {}, 0),
    ],
)
def test_how_many_gpus_a_variant_needs(engine, fields, count):
    assert gpus_needed(Variant(engine=engine, model="m", quantization="bf16", **fields)) == count
