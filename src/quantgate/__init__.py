"""Gate the speed and the quality drift of quantized LLMs with pytest.

The names in `__all__` are the public Python API; every submodule is internal.

PYTEST_DONT_REWRITE: `quantgate run` has imported this package before pytest starts.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from quantgate.api import check, run
    from quantgate.config.sampling import Sampling
    from quantgate.config.variant import Variant
    from quantgate.data.prompts import Prompt
    from quantgate.engines.engine import Engine
    from quantgate.engines.protocol import Adapter, Completion, EngineInfo, Launch, Position
    from quantgate.engines.registry import EngineSpec
    from quantgate.errors import EngineError, InputError, Unsupported

__all__ = [
    "Adapter",
    "Completion",
    "Engine",
    "EngineError",
    "EngineInfo",
    "EngineSpec",
    "InputError",
    "Launch",
    "Position",
    "Prompt",
    "Sampling",
    "Unsupported",
    "Variant",
    "check",
    "run",
]

# Imported on first use, lightest first: every pytest run imports this package, and so do
# engine processes whose interpreters lack quantgate's dependencies.
_HOMES = (
    "errors",
    "config.sampling",
    "config.variant",
    "engines.protocol",
    "engines.registry",
    "data.prompts",
    "engines.engine",
    "api",
)


def __getattr__(name: str) -> Any:
    if name in __all__:
        for home in _HOMES:
            module = import_module(f"{__name__}.{home}")
            if hasattr(module, name):
                return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
