"""What a timing makes of its GPU, on a scripted NVML."""

import os
import time

import pytest
from support.gated import run_checks
from support.nvml import Gpu, Library
from support.scripted import Scripted
from support.server import serving

from quantgate.engines import nvml
from quantgate.speed import gpu as monitor
from quantgate.speed.gpu import GpuMonitor

ENGINE, NEIGHBOUR = 4_100_001, 4_100_002
POWER_CAP, SW_THERMAL, POWER_BRAKE = 0x4, 0x20, 0x80


@pytest.fixture
def gpus(monkeypatch):
    gpus = [Gpu(), Gpu()]
    Library(gpus).install(monkeypatch)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return gpus


def watched(*indexes, seconds=0.0):
    own = {one for one in nvml.gpu_processes() if one.pid == ENGINE and one.gpu in indexes}
    watcher = GpuMonitor(own)
    with watcher.watching() as energy:
        time.sleep(seconds)
    return watcher.conditions, energy.joules


@pytest.mark.parametrize("is_old_driver", [False, True])
@pytest.mark.parametrize(
    ("state", "conditions"),
    [
        ({"reasons": POWER_CAP}, []),
        ({"reasons": SW_THERMAL | POWER_CAP}, ["hot"]),
        ({"reasons": POWER_BRAKE}, ["slowed"]),
        ({"limit_milliwatts": 300_000}, ["power_limited"]),
        ({"pids": [ENGINE, NEIGHBOUR]}, ["shared"]),
    ],
)
def test_only_the_engines_own_gpu_counts(monkeypatch, state, conditions, is_old_driver):
    other = Gpu([NEIGHBOUR], reasons=SW_THERMAL)
    Library([other, Gpu(**{"pids": [ENGINE]} | state)], is_old_driver).install(monkeypatch)
    assert watched(0, 1)[0] == conditions


def test_energy_is_that_of_all_its_gpus_where_it_can_be_measured(gpus, monkeypatch):
    gpus[0].pids = gpus[1].pids = [ENGINE]
    assert watched(0, 1)[1] is None
    monkeypatch.setattr(monitor, "_SHORTEST_FOR_ENERGY", 0.01)
    start = time.monotonic()
    joules = watched(0, 1, seconds=0.05)[1]
    assert 600 * 0.049 < joules < 600 * (time.monotonic() - start)
    gpus[1].watts = None
    assert watched(0, 1, seconds=0.02)[1] is None
    gpus[0].pids = [ENGINE, NEIGHBOUR]
    assert watched(0, seconds=0.02)[1] is None


@pytest.mark.parametrize(("visible", "found"), [("1", [1]), ("GPU-00000000", [0]), ("", [])])
def test_a_process_that_starts_on_another_workers_gpu_is_not_the_engines(gpus, visible, found):
    before = nvml.gpu_processes()
    gpus[0].pids = gpus[1].pids = [ENGINE]
    assert [
        one.gpu for one in nvml.started_since(before, {"CUDA_VISIBLE_DEVICES": visible})
    ] == found


def test_a_server_on_this_machine_is_found_by_its_port():
    with serving() as server:
        assert os.getpid() in nvml.server_pids(server.url)
        assert not nvml.server_pids(server.url.replace("127.0.0.1", "elsewhere.invalid"))


@pytest.fixture
def night(project, gpus, monkeypatch):
    """The engine is in a container: NVML knows it by an id that is not its own."""
    set_clock = Scripted._set_clock

    def night(seconds, neighbours=(), workload=None, **options):
        def load(engine, _):
            gpus[0].pids = [*neighbours, max([NEIGHBOUR, *gpus[0].pids]) + 1]
            set_clock(engine, seconds)

        gpus[0].pids = [*neighbours]
        monkeypatch.setattr(Scripted, "_set_clock", load)
        speed = {"history": "nights", "min_runs": 3}
        args = {"bf16": {"seconds": 1, "device_type": "cuda"}}
        project.configure(args, speed=speed, throughput=workload or {})
        return run_checks(project, "speed", **options)[-1]

    return night


def test_a_throttled_gpu_is_named_and_not_blamed_on_the_build(night, gpus):
    for seconds in (1, 1.01, 0.99):
        night(seconds, accept_speed=seconds == 1)
    gpus[0].reasons = SW_THERMAL
    checks = [night(seconds) for seconds in (1, 1.5, 1.5, 1.5)]
    assert [check.verdict for check in checks] == ["pass", "measured", "measured", "inconclusive"]
    assert "the GPU was throttled by heat" in checks[1].reason
    gpus[0].reasons = 0
    assert [night(seconds).verdict for seconds in (1.5, 1)] == ["fail", "pass"]


def test_a_neighbour_that_the_baseline_had_excuses_nothing(night):
    for seconds in (1, 1.01, 0.99):
        night(seconds, [NEIGHBOUR], accept_speed=seconds == 1)
    check = night(1.5, [NEIGHBOUR])
    assert (check.verdict, check.timing.gpu) == ("fail", ["shared"])
    assert check.suspects[0].evidence == "the GPU was shared with another process"


def test_a_limit_that_is_missed_on_a_shared_gpu_is_inconclusive(night):
    limit = {"at_least": {"output_tokens_per_second": 1000}}
    verdicts = [night(1, others, limit, accept_speed=True).verdict for others in ([NEIGHBOUR], [])]
    assert verdicts == ["inconclusive", "fail"]


def test_a_timing_has_its_joules_for_each_token(night, monkeypatch):
    monkeypatch.setattr(monitor, "_SHORTEST_FOR_ENERGY", 0)
    counter = iter(range(0, 10**9, 4000))
    monkeypatch.setattr(GpuMonitor, "_millijoules", lambda _: next(counter))
    metrics = night(1, accept_speed=True).metrics
    assert metrics["joules_per_token"] == 4 / metrics["output_tokens"]
