"""Times two builds in alternation, with as few loads as the machine's memory allows.

# Speed against another build

With `speed_against`, two builds are timed in turn, AB and then BA, so that the machine's noise
falls on both. The gate **`slowdown`** fails a significant slowdown of `min_slowdown` or more, and
passes once `max_slowdown` is ruled out. It is a paired t test on log times, corrected for testing
after every pair. The slowest pairs are capped where that gives the strongest evidence, so one of
them cannot hide a slowdown.

1. If the free memory holds both builds, both stay loaded and single rounds alternate. That takes 4
   to 6 loads. On vLLM, a `gpu_memory_utilization` of 0.4 on both leaves room.
2. Otherwise, on vLLM on a GPU, the waiting build is put to sleep. That takes 5 to 7 loads, and host
   memory for both sets of weights.
3. Otherwise, or with `keep_loaded = false`, each timing has a load of its own: 11 to 81 loads.

If a second load fails, the comparison starts again in the next way, and a note gives the error.

Loads of one build differ a little in speed, so both builds are loaded afresh once their rounds have
settled. A pass takes two such pairs of loads. A failure takes three, and each must show
`min_slowdown` to within its standard error. If they disagree, the verdict is `inconclusive`, and if
they are over 15% apart, the comparison starts again in the third way. For an engine whose loads
differ by 5% or more, set `keep_loaded = false`. A server is never restarted, so the luck of its one
start is a part of the result.
"""

from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace

from quantgate.config.schema import ThroughputWorkload
from quantgate.config.variant import Variant
from quantgate.core.payloads import Mode
from quantgate.engines.engine import Engine
from quantgate.engines.registry import engine_spec
from quantgate.errors import EngineError, Unsupported
from quantgate.speed.measure import RequestsFailed, ThroughputProbe
from quantgate.speed.paired_gates import Interleaving, Need, Pair
from quantgate.steps import Reload

# Room for what a second engine takes beyond the estimate.
_MARGIN = 1.15


class Interleaver:
    """Times pairs of two builds. `engine` is the build under test, already loaded."""

    def __init__(
        self,
        engine: Engine,
        other: Variant,
        reload: Reload,
        workload: ThroughputWorkload,
        metrics: Collection[str],
        keep_loaded: bool,
    ) -> None:
        self._engine, self._reload, self._workload = engine, reload, workload
        # Here and below, the other build comes first.
        self._variants, self._metrics = (other, engine.variant), metrics
        self._probes: dict[int, ThroughputProbe] = {}
        self._awake: Engine | None = None
        self._open = ExitStack()
        self._modes = iter([*_cheaper_modes(engine, other)] if keep_loaded else [])
        self._mode: Mode = next(self._modes, "reloaded")
        self._loads: list[list[Pair]] = []
        self._fell_back: str | None = None

    def provide(self, need: Need) -> Interleaving:
        """Time one more pair, or start again in a dearer mode. Returns all the pairs so far."""
        if need == "reloading":
            self._start_again(
                "reloaded", "the speed differed too much between two loads of one build"
            )
        elif self._mode == "reloaded":
            self._loads.append([self._pair_of_runs()])
        elif need == "rounds" or self._have_loaded():
            self._add_pair_of_rounds()
        return Interleaving(self._mode, [tuple(pairs) for pairs in self._loads], self._fell_back)

    def close(self) -> None:
        self._awake, self._probes = None, {}
        self._open.close()

    def _start_again(self, mode: Mode, why: str) -> None:
        self.close()
        self._engine.unload()
        self._mode, self._loads, self._fell_back = mode, [], why

    def _have_loaded(self) -> bool:
        """Load both builds, or fall back: an error up to the warm-up may be for want of room."""
        try:
            self._load_both()
        except (EngineError, Unsupported) as error:
            if isinstance(error, RequestsFailed) or self._engine.info.device_type == "server":
                raise
            self._start_again(next(self._modes, "reloaded"), error.headline)
            return False
        return True

    def _load_both(self) -> None:
        """The check's own engine serves as the first load. The two take turns to load first."""
        self.close()
        loads, is_asleep = self._loads, self._mode == "asleep"
        device_type = self._engine.info.device_type
        is_own = not loads and not is_asleep
        if not is_own:
            self._engine.unload()
        for side in _order(len(loads) + 1):
            self._make_awake(None)
            variant = self._variants[side]
            if is_asleep:
                changes = engine_spec(variant.engine).sleeping_changes(device_type)
                variant = replace(variant, args={**(changes or {}), **variant.args})
            is_loaded = is_own and side == 1
            engine = self._engine if is_loaded else self._open.enter_context(self._reload(variant))
            probe = ThroughputProbe(engine, self._workload, salt=f"/loads {len(loads)}")
            # Both get a warm-up, since one of them may be warm already.
            with self._alone(side):
                self._open.enter_context(probe.warmed_up(max(self._workload.warmup, 1)))
            self._probes[side], self._awake = probe, engine
        # A GPU that cannot take a build back should show that now.
        self._make_awake(self._probes[_order(len(loads) + 1)[0]].engine)
        loads.append([])

    def _add_pair_of_rounds(self) -> None:
        try:
            self._loads[-1].append(self._pair_of_rounds())
        except EngineError as error:
            if self._mode != "asleep":
                raise
            # What the sleeping build holds grows as it runs. A build's own fault will show again.
            self._start_again("reloaded", error.headline)

    def _pair_of_rounds(self) -> Pair:
        done, found = sum(map(len, self._loads)), {}
        for side in _order(done):
            self._make_awake(self._probes[side].engine)
            with self._alone(side):
                found[side] = self._probes[side].sample(self._metrics, f"pair {done + 1}")
        return found[0], found[1]

    def _pair_of_runs(self) -> Pair:
        self._engine.unload()
        found = {}
        for side in _order(len(self._loads)):
            with self._reload(self._variants[side]) as engine:
                found[side] = ThroughputProbe(engine, self._workload).measure()
        return found[0], found[1]

    def _alone(self, side: int) -> AbstractContextManager[None]:
        """Stops the other build. If it spun while idle, it would hide its own slowness."""
        other = self._probes.get(1 - side)
        return other.engine.paused() if other else nullcontext()

    def _make_awake(self, engine: Engine | None) -> None:
        if self._mode == "asleep" and engine is not self._awake:
            if self._awake:
                self._awake.sleep()
            if engine:
                engine.wake_up()
            self._awake = engine


def _order(turn: int) -> tuple[int, int]:
    """AB, BA, AB: a machine that warms up or slows down then favours neither."""
    return (1, 0) if turn % 2 else (0, 1)


def _cheaper_modes(engine: Engine, other: Variant) -> Iterator[Mode]:
    """The modes that fit in free memory. An engine that is short of it may run slowly."""
    info = engine.info
    if info.device_type == "server":
        yield "resident"
        return
    host, gpus = engine.memory()
    weights = own_weights = info.weight_bytes or 0
    if other.quantization != engine.variant.quantization:  # At most, it is not quantized.
        bits = 32 if other.quantization == "fp32" else 16
        weights = max(weights, round(weights * bits / (info.bits_per_weight or 4)))
    more = weights - own_weights
    on_host = host.used + (more if info.device_type == "cpu" else 0)
    has_room = all(gpu.free >= _MARGIN * (gpu.used + more / len(gpus)) for gpu in gpus)
    if has_room and (gpus or info.device_type == "cpu") and host.free >= _MARGIN * on_host:
        yield "resident"
    can_sleep = engine_spec(other.engine).sleeping_changes(info.device_type) is not None
    if can_sleep and host.free >= _MARGIN * (host.used + own_weights + weights):
        yield "asleep"
