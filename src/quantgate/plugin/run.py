"""What the tests of one pytest process share."""

from collections.abc import Iterator
from contextlib import contextmanager

import pytest

from quantgate.engines.engine import Engine
from quantgate.matrix.variant import Variant
from quantgate.measure.drift import DriftProbe
from quantgate.plugin.places import out_folder, project_folder
from quantgate.plugin.status import StatusLine
from quantgate.settings import matrix_from
from quantgate.workloads.prompts import read_prompts

_KEY = pytest.StashKey["Run"]()


class Run:
    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.matrix = matrix_from(
            config.option, config.invocation_params.dir, project_folder(config)
        )
        # Read now, so that a bad file stops the run before any model is loaded.
        self.prompts = {name: read_prompts(w.prompts) for name, w in self.matrix.drift.items()}
        for workload in self.matrix.throughput.values():
            if workload.prompts:
                read_prompts(workload.prompts)
        self.status = StatusLine(config)
        # Output tokens a second of each reference, by engine, model, build and workload.
        self.reference_speeds: dict[tuple[str, str, str, str], float] = {}
        self._probes: dict[str, DriftProbe] = {}

    @contextmanager
    def load(self, variant: Variant) -> Iterator[Engine]:
        with Engine(variant, out_folder(self.config) / "logs", self.status) as engine:
            yield engine
        self._probes.clear()

    def drift_probe(self, engine: Engine, name: str) -> DriftProbe:
        """Shared by the tests of a variant, so that a second one costs no second pass."""
        if name not in self._probes or self._probes[name].engine is not engine:
            workload = self.matrix.drift[name]
            prompts = self.prompts[name][: workload.max_prompts]
            self._probes[name] = DriftProbe(engine, prompts, workload.tokens)
        return self._probes[name]


def current_run(config: pytest.Config) -> Run:
    if _KEY not in config.stash:
        config.stash[_KEY] = Run(config)
    return config.stash[_KEY]
