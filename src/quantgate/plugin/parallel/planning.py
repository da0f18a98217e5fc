"""From a worker's collected tests to its plan."""

from collections.abc import Sequence

import pytest

from quantgate.config.matrix import Matrix
from quantgate.config.variant import Variant
from quantgate.engines.devices import gpus_needed, visible_devices
from quantgate.engines.registry import engine_spec
from quantgate.errors import InputError
from quantgate.plugin.items import checks_of, variant_id, workloads_of
from quantgate.plugin.parallel.plan import Plan, Unit
from quantgate.plugin.places import matrix_digest
from quantgate.plugin.run import Run
from quantgate.plugin.throughput import timing_is_off


def make_plan(run: Run, items: Sequence[pytest.Item]) -> Plan:
    ours = {index: item for index, item in enumerate(items) if variant_id(item)}
    tests: dict[str, list[int]] = {}
    for index, item in ours.items():
        tests.setdefault(variant_id(item), []).append(index)
    has_timings = any("speed" in workloads_of(item) for item in ours.values())
    return Plan(
        devices=visible_devices(),
        units=[_unit(run.matrix, run.matrix.variants[name], at) for name, at in tests.items()],
        checks={index: list(checks_of(item).values()) for index, item in ours.items()},
        is_timed=has_timings and not timing_is_off(run.config),
        matrix=matrix_digest(run.config),
        shard=run.shard,
    )


def _unit(matrix: Matrix, variant: Variant, tests: list[int]) -> Unit:
    # Those that it is timed against load on its worker too.
    builds = {variant.speed_against, variant.budget.min_speedup and variant.reference}
    loaded = [variant, *(v for v in matrix.family(variant) if v.build in builds)]
    for one in loaded:
        if "CUDA_VISIBLE_DEVICES" in one.env or str(one.args.get("device")).startswith("cuda:"):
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
