"""`attribution.json`: each module's share of one build's drift, as `quantgate explain` found it."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from msgspec import Struct

from quantgate.core.results import Check
from quantgate.data.stored import compact, read_stored
from quantgate.errors import InputError
from quantgate.files import write_atomic

FORMAT, VERSION = "quantgate-attribution", 1
FILE = "attribution.json"
K = TypeVar("K", bound=Hashable)


class ModuleShare(Struct):
    """One module, and the KL that quantizing it adds."""

    name: str
    layer: int
    # Its name within a block, without the number of any expert.
    kind: str
    weights: int
    # The KL that quantizing it alone is estimated to add, in nats.
    kl: float


class Attribution(Struct, kw_only=True):
    """What `quantgate explain` writes in `explain/BUILD/`, beside the results."""

    #: `quantgate-attribution`.
    format: str = FORMAT
    #: The format's version.
    version: int = VERSION
    #: The build's id.
    variant: str
    #: The drift workload.
    workload: str
    #: The hash of the build's weights, as in its provenance.
    weights: str
    #: The KL on the prompts that the estimates are from.
    measured_kl: float
    #: How many prompts those are.
    prompts: int
    #: Whether long prompts were cut for the estimates.
    is_cut: bool
    #: Whether only the build's weights are quantized.
    is_weight_only: bool
    #: Each module's `name`, `layer`, `kind`, number of `weights`, and the `kl` that it is estimated
    #: to add.
    modules: list[ModuleShare]
    #: The modules that could not be matched with the model's.
    unmatched: list[str]
    #: For integer weights under 8 bits: the smaller group sizes that divide every layer.
    finer_groups: list[int] = []

    @property
    def estimated_kl(self) -> float:
        return sum(module.kl for module in self.modules)

    def shares(self, by: Callable[[ModuleShare], K]) -> Counter[K]:
        """Each group's share of the estimated KL."""
        totals: Counter[K] = Counter()
        total = self.estimated_kl or 1.0
        for module in self.modules:
            totals[by(module)] += module.kl / total  # type: ignore[assignment]
        return totals

    def write(self, folder: Path) -> None:
        write_atomic(folder / FILE, compact(self) + "\n")


def attributions_of(checks: Sequence[Check], out: Path) -> Iterator[tuple[Check, Attribution]]:
    """The attributions beside a run's results that are of the very weights that it ran."""
    drift = {(check.variant, check.workload): check for check in checks if check.kind == "drift"}
    for file in sorted(out.glob(f"explain/*/{FILE}")):
        with suppress(InputError):
            found = read_stored(file, Attribution, FORMAT, VERSION)
            check = drift.get((found.variant, found.workload))
            if check and found.modules and check.provenance.get("weights") == found.weights:
                yield check, found
