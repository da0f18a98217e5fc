"""Decides which variants are also tested with images, before any of them is loaded.

# Images

A model that takes images also gets the drift workload `images`: 12 questions about seeded pictures
of text, bar charts and shapes, in several sizes. It has its own snapshots and ladder, and the same
gates as text. It runs on transformers, vLLM and chat servers. Elsewhere, with arguments that switch
images off, or with no processor, the model is tested on text and the run warns of that.

Each engine prepares the images with the checkpoint's own processor, so that is under test too. The
layer trace covers the vision tower and the projector. Plain rounding leaves the tower unquantized,
so a quantized tower earns no wider budget.
"""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from quantgate.checkpoints.fetch import fetch_configs
from quantgate.checkpoints.processor import may_take_images, takes_images
from quantgate.config.matrix import Matrix
from quantgate.config.variant import Variant
from quantgate.engines.engine import Engine
from quantgate.engines.registry import engine_spec
from quantgate.errors import InputError


class ImagePlan:
    def __init__(self) -> None:
        # By model and revision, the folder of its configs. None if they could not be fetched.
        self._folders: dict[tuple[str, str | None], Path | None] = {}

    def includes(self, variant: Variant) -> bool:
        return self._wants(variant) and not self._obstacle(variant)

    def added_to(self, matrix: Matrix) -> Matrix:
        """The matrix with its `images` workload, if a variant needs one that it does not list."""
        table, variants = matrix.default_images, matrix.variants.values()
        is_needed = any(map(self.includes, variants))
        if not is_needed and any(one.preset == "images" for one in matrix.drift.values()):
            raise InputError(
                "the preset `images` would test nothing: it needs a model that takes images, on "
                "transformers, vllm or chat"
            )
        for variant in filter(self.includes, variants):
            reference = matrix.all_variants.get(variant.reference_id, variant)
            has_none = engine_spec(variant.engine).takes_messages
            if table and not (has_none or self.includes(reference)):
                raise InputError(
                    f"{variant.id} is tested with images, and its reference {reference.id} is "
                    "not: set `images = false` on both, or on neither"
                )
        if table is None:
            return matrix
        warnings = [
            f"{one.id} is tested on text alone, since {self._obstacle(one)}. If that "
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
        is_unknown = self._folders.get((variant.model, variant.revision), "") is None
        if is_unknown and variant.images and takes_images(engine.tokenizer.folder):
            raise InputError(
                f"the Hub did not serve {variant.model} while this run was planned, so its test "
                "with images is missing. Run it again."
            )

    def _wants(self, variant: Variant) -> bool:
        source = variant.model, variant.revision
        if variant.images and source not in self._folders:
            self._folders[source] = None
            with suppress(InputError):  # Its checks will give the cause.
                folder = fetch_configs(*source)
                takes_images(folder)  # A damaged file raises here, and not while planning.
                self._folders[source] = folder
        known = self._folders.get(source)
        return bool(variant.images and known and may_take_images(known))

    def _obstacle(self, variant: Variant) -> str | None:
        """Why a variant that wants images cannot be tested with them."""
        for engine in variant.engine, variant.on_reference_engine.engine:
            if not engine_spec(engine).takes_images:
                return f"{engine} cannot be sent images"
        limits = variant.args.get("limit_mm_per_prompt")
        if variant.args.get("language_model_only") or (
            isinstance(limits, dict) and limits.get("image") == 0
        ):
            return "its arguments switch images off"
        if not takes_images(self._folders[variant.model, variant.revision] or Path()):
            return "the model has no image processor that transformers can load"
        return None
