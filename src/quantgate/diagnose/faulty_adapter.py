"""For the self-test: transformers with a fault that only decoding meets."""

from typing import Any

from quantgate.diagnose.plant import rounded
from quantgate.engines.protocol import Launch
from quantgate.engines.transformers.adapter import TransformersAdapter
from quantgate.errors import Unsupported


class CoarseKeysAdapter(TransformersAdapter):
    """Rounds the keys of each decoded token to 4 bits. Prompts and forced tokens keep theirs."""

    def __init__(self, launch: Launch) -> None:
        super().__init__(launch)
        keys = [module for name, module in self._model.named_modules() if name.endswith(".k_proj")]
        if not keys:
            raise Unsupported("the model has no k_proj layers")
        for module in keys:
            module.register_forward_hook(_coarsen)


def _coarsen(module: object, inputs: object, keys: Any) -> Any:
    return rounded(keys.float(), 4).to(keys.dtype) if keys.shape[1] == 1 else keys
