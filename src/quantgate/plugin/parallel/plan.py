"""What a worker tells the controller once it has collected."""

from msgspec import Struct

from quantgate.engines.devices import Devices
from quantgate.store.results import Check, Shard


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


class Plan(Struct):
    devices: Devices
    units: list[Unit]
    # By position, the checks of each test before they are made.
    checks: dict[int, list[Check]]
    is_timed: bool
    # A hash of the matrix file, which each worker reads from its own disk.
    matrix: str
    shard: Shard | None
