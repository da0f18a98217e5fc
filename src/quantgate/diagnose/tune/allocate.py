"""Chooses one form for each group of weights: a multiple-choice knapsack, solved by HiGHS."""

import ctypes
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp
from scipy.sparse import csr_array

from quantgate.errors import EngineError

# The estimates are far less exact than this.
_SOLVER = {"mip_rel_gap": 1e-3, "time_limit": 60}


class Option(NamedTuple):
    label: str
    # In bytes, with its scales.
    size: int
    kl: float


@dataclass(frozen=True)
class Plan:
    """One allocation of precision, with its bits per weight and its estimated KL."""

    # By group, the label of its form.
    choices: dict[str, str]
    bits: float
    # The sum of the estimates.
    kl: float


@dataclass(frozen=True)
class Knapsack:
    """The choice of one quantized form for each group of weights."""

    options: Mapping[str, Sequence[Option]]
    # The weights that bits are counted over, and the bytes of those for which there is no choice.
    count: int
    fixed_size: int

    @property
    def smallest(self) -> Plan:
        return self.plan({g: min(o, key=lambda x: (x.size, x.kl)) for g, o in self.options.items()})

    @property
    def closest(self) -> Plan:
        return self.plan({g: min(o, key=lambda x: (x.kl, x.size)) for g, o in self.options.items()})

    def uniform_within(self, bits: float) -> list[Plan]:
        """The plans that give all groups the same form and fit into `bits`, from the largest."""
        forms = {g: {one.label: one for one in options} for g, options in self.options.items()}
        shared = set.intersection(*map(set, forms.values()))
        plans = (self.plan({g: own[label] for g, own in forms.items()}) for label in sorted(shared))
        return sorted((plan for plan in plans if plan.bits <= bits), key=lambda plan: -plan.bits)

    def within_bits(self, bits: float) -> Plan:
        """The plan with the least KL within `bits` per weight, or else the smallest plan."""
        return self._solve("kl", "size", bits * self.count / 8 - self.fixed_size) or self.smallest

    def within_kl(self, kl: float) -> Plan:
        """The smallest plan whose estimated KL is within `kl`, or else the one with least KL."""
        return self._solve("size", "kl", kl) or self.closest

    def plan(self, chosen: Mapping[str, Option]) -> Plan:
        size = self.fixed_size + sum(option.size for option in chosen.values())
        labels = {group: option.label for group, option in chosen.items()}
        return Plan(labels, 8 * size / self.count, sum(option.kl for option in chosen.values()))

    def _solve(self, minimized: str, limited: str, limit: float) -> Plan | None:
        """Minimize one field of `Option` under a limit on another. None if nothing fits."""
        flat = [(n, g, o) for n, (g, options) in enumerate(self.options.items()) for o in options]

        def excess(name: str) -> tuple[np.ndarray, float]:
            """Over each group's least, which keeps the solver's tolerances meaningful."""
            least = [min(getattr(o, name) for o in options) for options in self.options.values()]
            return np.array([getattr(o, name) - least[n] for n, _, o in flat], float), sum(least)

        costs, _ = excess(minimized)
        uses, floor = excess(limited)
        if limit <= floor:
            return None
        members = csr_array((np.ones(len(flat)), ([n for n, _, _ in flat], range(len(flat)))))
        limits = [
            LinearConstraint(members, 1, 1),
            LinearConstraint(1e3 * uses / (limit - floor), ub=1e3 - 1e-3),
        ]
        with _without_c_output():
            found = milp(
                1e6 * costs / (costs.sum() or 1.0),
                integrality=np.ones(len(flat)),
                bounds=Bounds(0, 1),
                constraints=limits,
                options=_SOLVER,
            )
        if found.x is None:
            raise EngineError(f"the solver found no allocation: {found.message}")
        return self.plan({g: o for (_, g, o), x in zip(flat, found.x, strict=True) if x > 0.5})


@contextmanager
def _without_c_output() -> Iterator[None]:
    """The HiGHS in SciPy 1.17 prints a debugging line, whatever `disp` says."""
    kept = os.dup(1)
    with Path(os.devnull).open("w") as nowhere:
        os.dup2(nowhere.fileno(), 1)
    try:
        yield
    finally:
        ctypes.CDLL(None).fflush(None)
        os.dup2(kept, 1)
        os.close(kept)
