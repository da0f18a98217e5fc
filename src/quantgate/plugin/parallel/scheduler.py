"""Plans a run's tests by variant, and hands each variant to a worker with the devices for it.

# Parallel runs

Each pytest-xdist worker gets its own cores and GPUs, from `CUDA_VISIBLE_DEVICES` or
`HIP_VISIBLE_DEVICES`, or else from `nvidia-smi` or `rocminfo`. Each MIG slice counts as a GPU. A
build runs whole on one worker that has enough GPUs. Shares are fixed for the run, the widest build
first: with eight GPUs, `-n 4` and builds of 4, 2, 1 and 1 GPUs, the shares have those sizes. A
worker with no GPU stays idle.

- While recording, each build waits for its reference. Builds on one server take turns.
- The controller gathers the timings into one pytest-benchmark file and one `results.json`.
- Timing is a usage error if two workers would share a GPU, or on a CPU a core.
- A worker that dies makes its check `invalid`. Finished results are kept.
- Under `--tx`, no disk is shared. The controller's snapshots and history count, and recorded
  snapshots, results and logs come back to it. A worker whose matrix file differs is a usage error.

Device assignment is tested with made-up GPU names, and `--tx` with sockets on loopback.
"""

from collections.abc import Callable, Iterable, Sequence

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
from quantgate.plugin.xdist_shim import Node, worker_name, worker_place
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


class VariantScheduling:
    """Hands out variants. Once all have collected, `start` shares out devices or returns None."""

    def __init__(
        self,
        count: int,
        units: list[Unit],
        start: Callable[[dict[Node, list[str]]], dict[Node, Devices] | None],
    ) -> None:
        self._count, self._start = count, start
        self._queue = list(units)
        self._collections: dict[Node, list[str]] = {}
        self._pending: dict[Node, list[int]] = {}
        self._owners = {index: unit for unit in units for index in unit.tests}
        self._servers: dict[str, Node] = {}
        # The devices of workers that crashed, for those that replace them.
        self._spare: dict[str, list[Devices]] = {}
        self.collection: list[str] | None = None
        self.shares: dict[Node, Devices] = {}
        self.done: set[int] = set()

    @property
    def nodes(self) -> list[Node]:
        return list(self._pending)

    @property
    def collection_is_completed(self) -> bool:
        return len(self._collections) >= self._count

    @property
    def tests_finished(self) -> bool:
        # A worker runs its last test only once it is told that there are no more.
        waiting = self._queue or any(len(tests) > 1 for tests in self._pending.values())
        return self.collection is not None and not waiting

    @property
    def has_pending(self) -> bool:
        return bool(self._queue) or any(self._pending.values())

    def add_node(self, node: Node) -> None:
        self._pending[node] = []

    def add_node_collection(self, node: Node, collection: Sequence[str], _: object = None) -> None:
        self._collections[node] = list(collection)

    def schedule(self) -> None:
        if self.collection is None:
            self.collection = next(iter(self._collections.values()))
            shares = self._start(self._collections)
            self.shares = shares or {}
            self._queue = self._with_other_tests() if shares else []
        ready = in_order(node for node in self._pending if node in self._collections)
        for node in ready:
            spare = self._spare.get(worker_place(node))
            if spare and node not in self.shares:
                self.shares[node] = spare.pop()
        for _ in range(2):  # One unit each, before anyone gets a second.
            for node in ready:
                self._give(node)
        for node in ready:
            self._feed(node)

    def mark_test_complete(self, node: Node, item_index: int, duration: float = 0) -> None:
        self._pending[node].remove(item_index)
        self.done.add(item_index)
        self._feed(node)

    def mark_test_pending(self, item: str) -> None:
        self._requeue([(self.collection or []).index(item)])

    def remove_pending_tests_from_node(self, node: Node, indices: Sequence[int]) -> None:
        raise NotImplementedError("only work stealing takes tests back")

    def remove_node(self, node: Node) -> str | None:
        """Put a worker's tests back in the queue, and return the one that it crashed in, if any."""
        pending = self._pending.pop(node)
        if node in self.shares:
            self._spare.setdefault(worker_place(node), []).append(self.shares.pop(node))
        self._servers = {url: owner for url, owner in self._servers.items() if owner is not node}
        if not pending or self.collection is None:
            return None
        self.done.add(pending[0])
        self._requeue(pending[1:])
        return self.collection[pending[0]]

    def _with_other_tests(self) -> list[Unit]:
        """Tests that do not use quantgate go first, a file at a time."""
        files: dict[str, list[int]] = {}
        for index, name in enumerate(self.collection or ()):
            if index not in self._owners:
                files.setdefault(name.partition("::")[0], []).append(index)
        others = [Unit("", tests, 0, False, []) for tests in files.values()]
        self._owners |= {index: unit for unit in others for index in unit.tests}
        return others + self._queue

    def _requeue(self, tests: list[int]) -> None:
        for unit in {id(self._owners[index]): self._owners[index] for index in tests}.values():
            left = [index for index in tests if self._owners[index] is unit]
            self._queue.append(Unit(unit.variant, left, unit.gpus, unit.is_local, unit.servers))
        # In the collection's order, each reference is before the variants that wait for it.
        self._queue.sort(key=lambda unit: unit.tests[0])

    def _feed(self, node: Node) -> None:
        while self._give(node):
            pass
        if len(self._pending[node]) < 2 and not node.shutting_down:
            node.shutdown()

    def _give(self, node: Node) -> bool:
        if len(self._pending[node]) > 1 or node.shutting_down or node not in self.shares:
            return False
        unit = next((unit for unit in self._queue if self._fits(unit, node)), None)
        if unit is None:
            return False
        self._queue.remove(unit)
        self._servers |= dict.fromkeys(unit.servers, node)
        self._pending[node] += unit.tests
        node.send_runtest_some(unit.tests)
        return True

    def _fits(self, unit: Unit, node: Node) -> bool:
        owners = [self._servers[url] for url in unit.servers if url in self._servers]
        if owners and owners[0] is not node and not owners[0].shutting_down:
            return False
        # A reference that a crash put back must not queue behind a test that waits for it.
        if any(index > unit.tests[0] for index in self._pending[node]):
            return False
        spare = [share for shares in self._spare.values() for share in shares]
        widest = max(len(share.gpus) for share in [*self.shares.values(), *spare])
        # One that fits nowhere goes to the widest worker, where its engine will say what it lacks.
        return len(self.shares[node].gpus) >= min(unit.gpus, widest)


def in_order(nodes: Iterable[Node]) -> list[Node]:
    """The workers by number, so that a variant's device does not depend on which started first."""
    return sorted(nodes, key=lambda node: (len(worker_name(node)), worker_name(node)))
