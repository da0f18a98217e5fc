"""Decides which variants are also tested with images, before any of them is loaded."""

from dataclasses import replace

from quantgate.checkpoints.fetch import fetch_configs
from quantgate.checkpoints.processor import takes_images
from quantgate.config.matrix import Matrix
from quantgate.config.variant import Variant
from quantgate.engines.engine import Engine
from quantgate.engines.registry import engine_spec
from quantgate.errors import InputError


class ImagePlan:
    def __init__(self) -> None:
        # By model and revision, whether it takes images. None if its files could not be fetched.
        self._models: dict[tuple[str, str | None], bool | None] = {}

    def includes(self, variant: Variant) -> bool:
        engines = variant.engine, variant.on_reference_engine.engine
        return all(engine_spec(one).takes_images for one in engines) and self._wants(variant)

    def added_to(self, matrix: Matrix) -> Matrix:
        """The matrix with its `images` workload, if a variant needs one that it does not list."""
        table, variants = matrix.default_images, matrix.variants.values()
        is_needed = any(map(self.includes, variants))
        if not is_needed and any(one.preset == "images" for one in matrix.drift.values()):
            raise InputError(
                "the preset `images` would test nothing: it needs a model that takes images, on "
                "transformers, vllm or chat"
            )
        if table is None:
            return matrix
        warnings = [
            f"{one.id} is tested on text alone, since its engine cannot be sent images. If that "
            "is enough, set `images = false` on it."
            for one in variants
            if self._wants(one) and not self.includes(one)
        ]
        matrix = replace(matrix, warnings=[*matrix.warnings, *warnings], default_images=None)
        if not is_needed:
            return matrix
        drift, every = {**matrix.drift, table.name: table}, [*matrix.all_drift, table]
        return replace(matrix, drift=drift, all_drift=every)

    def confirm(self, engine: Engine) -> None:
        """Raise if the model turns out to take images, which could not be known in time."""
        variant = engine.variant
        is_unknown = self._models.get((variant.model, variant.revision), False) is None
        if is_unknown and variant.images and takes_images(engine.tokenizer.folder):
            raise InputError(
                f"the Hub did not serve {variant.model} while this run was planned, so its test "
                "with images is missing. Run it again."
            )

    def _wants(self, variant: Variant) -> bool:
        source = variant.model, variant.revision
        if variant.images and source not in self._models:
            try:
                self._models[source] = takes_images(fetch_configs(*source))
            except InputError:  # Its checks will give the cause.
                self._models[source] = None
        return variant.images and bool(self._models[source])
