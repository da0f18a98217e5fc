"""What a worker tells the controller once it has collected."""

import pytest
from msgspec import Struct

from quantgate.config.matrix import Matrix
from quantgate.config.parse import parse_matrix
from quantgate.config.settings import Settings
from quantgate.config.variant import Variant
from quantgate.core.results import CheckSpec
from quantgate.engines.devices import GPU_VARIABLES, Devices, gpus_needed, visible_devices
from quantgate.engines.registry import engine_spec
from quantgate.errors import InputError
from quantgate.files import digest
from quantgate.plugin.benchmark_shim import timing_is_off
from quantgate.plugin.run import Run, variant_id, workloads_of
from quantgate.store.results import Shard


class Unit(Struct):
    """The tests of one variant. They run together, on one worker."""

    variant: str
    # Positions in the collection.
    tests: list[int]
    # The GPUs that it needs, on a host that has any.
    gpus: int
    # Whether it computes here, and not on a server.
    is_local: bool
    # The servers that it uses. Units that share one take turns.
    servers: list[str]


class WorkerPlan(Struct):
    devices: Devices
    units: list[Unit]
    # By position, the checks of each test before they are made.
    checks: dict[int, list[CheckSpec]]
    is_timed: bool
    # A hash of the matrix file, which each worker reads from its own disk.
    matrix: str
    shard: Shard | None
    warnings: list[str]


def make_plan(run: Run, session: pytest.Session, warnings: list[str]) -> WorkerPlan:
    ours = {index: item for index, item in enumerate(session.items) if variant_id(item)}
    tests: dict[str, list[int]] = {}
    for index, item in ours.items():
        tests.setdefault(variant_id(item), []).append(index)
    has_timings = any("speed" in workloads_of(item) for item in ours.values())
    return WorkerPlan(
        devices=visible_devices(),
        units=[_unit(run.matrix, run.matrix.variants[name], at) for name, at in tests.items()],
        checks={index: list(run.checks(item).specs.values()) for index, item in ours.items()},
        is_timed=has_timings and not timing_is_off(session.config),
        matrix=matrix_digest(run.settings),
        shard=run.shard,
        warnings=warnings,
    )


def _unit(matrix: Matrix, variant: Variant, tests: list[int]) -> Unit:
    # Those that it is timed against load on its worker too.
    builds = {variant.speed_against, variant.budget.min_speedup and variant.reference}
    loaded = [variant, *(v for v in matrix.family(variant) if v.build in builds)]
    for one in loaded:
        if one.env.keys() & {*GPU_VARIABLES} or str(one.args.get("device")).startswith("cuda:"):
            raise InputError(
                f"{one.id} names its own GPU, but under pytest-xdist each worker is given its "
                "devices: leave that out, and set `gpus` if it needs several"
            )
    spec = engine_spec(variant.engine)
    return Unit(
        variant=variant.id,
        tests=tests,
        gpus=max(map(gpus_needed, loaded)),
        is_local=spec.weights is not None,
        servers=[spec.server_url(one.args) for one in loaded] if spec.server_url else [],
    )


def matrix_digest(settings: Settings) -> str:
    return digest(repr(parse_matrix(settings.matrix_file)))
