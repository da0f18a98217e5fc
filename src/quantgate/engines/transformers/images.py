"""Gives a prompt's images to a vision-language model, through the checkpoint's own processor."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, wraps
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from transformers import AutoProcessor

from quantgate.checkpoints.processor import image_settings
from quantgate.data.image_tokens import Image, images_of
from quantgate.engines.protocol import Launch, Tokens
from quantgate.engines.transformers.scoring import input_device
from quantgate.errors import InputError, Unsupported

# The features of this many prompts' images are kept, since each prompt is scored several times.
_KEPT = 16


class ImageInputs:
    def __init__(self, model: Any, launch: Launch) -> None:
        self._model, self._launch = model, launch
        self._features: dict[tuple[Image, ...], Any] = {}

    def of(self, prompt: Tokens) -> tuple[Tokens, dict[str, Any]]:
        """The prompt with its placeholders expanded, and the model's other inputs for it."""
        if not images_of(prompt):
            return prompt, {}
        processor, images = self._processor, [image.opened() for image in images_of(prompt)]
        text = processor.tokenizer.decode([*prompt], clean_up_tokenization_spaces=False)
        found = processor(text=[text], images=images, return_tensors="pt", add_special_tokens=False)
        inputs = dict(found.to(device=input_device(self._model), dtype=self._model.dtype))
        inputs.pop("attention_mask", None)
        return tuple(inputs.pop("input_ids")[0].tolist()), inputs

    @contextmanager
    def shown(self, prompt: Tokens) -> Iterator[Tokens]:
        """Yields the expanded prompt. A forward pass on a text that begins so gets the images."""
        expanded, inputs = self.of(prompt)

        def with_images(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            more = args[0].shape[1] - len(expanded)
            if more < 0:
                return None
            # An input that marks the tokens of the images has to be as long as the text.
            marks = {
                name: torch.nn.functional.pad(value, (0, more))
                for name, value in inputs.items()
                if getattr(value, "shape", None) == (1, len(expanded))
            }
            return args, kwargs | inputs | marks

        with self._model.register_forward_pre_hook(with_images, with_kwargs=True):
            yield expanded

    @contextmanager
    def reusing_features(self, prompt: Tokens) -> Iterator[None]:
        """While this is open, the tower runs only on images that it has not lately seen."""
        key, kept, name = images_of(prompt), self._features, "get_image_features"
        # The innermost method does the work, and the others call it.
        owners = [module for module in self._model.modules() if hasattr(module, name)]
        with ExitStack() as changes:
            if key and owners:
                compute = getattr(owners[-1], name)

                @wraps(compute)  # `generate` reads its signature.
                def features(*args: Any, **kwargs: Any) -> Any:
                    kept[key] = kept.pop(key) if key in kept else compute(*args, **kwargs)
                    if len(kept) > _KEPT:
                        del kept[next(iter(kept))]
                    return kept[key]

                changes.enter_context(patch.object(owners[-1], name, features))
            yield

    @cached_property
    def _processor(self) -> Any:
        launch = self._launch
        folders = [one for one in (launch.weights, launch.tokenizer) if image_settings(Path(one))]
        if not (folders and hasattr(self._model.config, "vision_config")):
            raise InputError(f"a prompt has an image, and {launch.variant.model_name} takes none")
        try:
            trust = launch.variant.trust_remote_code
            return AutoProcessor.from_pretrained(folders[0], trust_remote_code=trust)
        except ImportError as error:  # Some need torchvision.
            raise Unsupported(" ".join(str(error).split())) from None
