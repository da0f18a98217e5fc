"""Runs the unquantized model on transformers: for a reference's ladder, and for builds' peers."""

from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from quantgate.checkpoints.cache import cached_value, source_digest
from quantgate.checkpoints.declared import (
    declared_format,
    declared_group_size,
    read_config,
    safetensors_header,
)
from quantgate.checkpoints.fetch import fetch_weights, is_downloaded
from quantgate.checkpoints.gguf import is_gguf, read_gguf
from quantgate.config.grids import Peer, Rung, WeightError
from quantgate.config.variant import Recipe, Variant
from quantgate.data.image_tokens import images_of
from quantgate.data.stored import compact
from quantgate.drift.kl import divergence
from quantgate.drift.ladder import RUNGS, Divergences, Ladder, PlainPeer
from quantgate.drift.measure import score_reference, trace_sample
from quantgate.drift.metrics import best_divergence, token_mean
from quantgate.drift.reference import Reference
from quantgate.drift.trace import Traced
from quantgate.drift.workload import Workload
from quantgate.engines.engine import Engine
from quantgate.engines.logprobs import Logprobs
from quantgate.errors import EngineError, InputError, QuantgateError, Unsupported
from quantgate.process.remote import Remote, Wait
from quantgate.steps import Reload

# Raise this when a change alters what a peer is, or what is measured of it.
_VERSION = 1
_COMPARER = "quantgate.engines.transformers.weight_errors:WeightComparer"
_COMPRESSED, _EXTRA = "compressed-tensors", "transformers"


@dataclass(frozen=True)
class PlainModel:
    """The trusted model, as one build needs it on one workload."""

    engine: Engine
    # The build's reference, whose weights and data type the model has.
    like: Variant
    workload: Workload
    reload: Reload

    @property
    def is_wanted(self) -> bool:
        """A preset is too long to score six times, and a model's files may name no architecture."""
        is_switched_on = self.engine.variant.ladder and self.like.ladder
        is_known = "model_type" in read_config(self.engine.tokenizer.folder)
        return is_switched_on and is_known and self.workload.is_plain

    def ladder(self, reference: Reference) -> Ladder | None:
        """Score the reference's answers on each rung. Where none can be made, it says why."""
        if not (self.is_wanted and reference.has_logprobs):
            return None
        try:
            with self._loaded() as model:
                exact, rungs, noise = self._scored(model, reference, is_known=True), {}, 0.0
                for bits in RUNGS:
                    with model.rounded_like(Rung(bits)):
                        scored = self._scored(model, reference)
                    rungs[bits] = _divergences(reference, scored)
                    if bits == RUNGS[0]:
                        noise = token_mean(divergence(exact[i], scored[i]).kl for i in exact) or 0.0
                is_own = model is self.engine
        except Unsupported as error:
            return Ladder(error=error.headline)
        return Ladder(
            rungs, None if is_own else _divergences(reference, exact).best, round(noise, 6)
        )

    def peer(self, reference: Reference, with_trace: bool) -> PlainPeer:
        """The build's plain peer. Raises if none can be made."""
        peer = self._as_peer()

        def measured() -> PlainPeer:
            with self._loaded() as model:
                sample = trace_sample(model, self.workload, reference)
                exact = Traced.of(model, sample, calibrate=False) if with_trace else Traced()
                with model.rounded_like(peer):
                    scored = self._scored(model, reference)
                    traced = Traced.of(model, sample, calibrate=False) if exact.values else Traced()
                repeats = [traced.values]
                if traced.values and any(map(images_of, sample.texts)):
                    # A build may have quantized its tower, or left it alone.
                    with model.rounded_like(replace(peer, with_towers=True)):
                        repeats.append(Traced.of(model, sample, calibrate=False).values)
            trace = replace(exact, repeats=repeats).stored() if traced.values else None
            return PlainPeer(_divergences(reference, scored), trace)

        own = peer.checkpoint and _layout(Path(peer.checkpoint))
        parts = [
            reference.hash,
            reference.has_tails,
            replace(peer, checkpoint=None),
            own,
            with_trace,
        ]
        return cached_value("peers", [_VERSION, compact(parts)], PlainPeer, measured)

    @contextmanager
    def as_scorer(self) -> Iterator[Engine]:
        """The model, to score a chat server's answers. It is fetched if it is not here."""
        if self.like.adapter and not self.like.has_adapter_files:
            raise InputError(
                "the server's answers are scored by the model with its adapter, so give the "
                "adapter's folder or Hub id as `adapter`, and its name as `served_model`"
            )
        with self.reload(_on_transformers(self.like)) as model:
            try:
                _ = model.info
            except QuantgateError as error:
                raise EngineError(
                    "the unquantized model, which scores the server's answers, failed on "
                    "transformers. To gate only the server's behaviours, set `ladder = false` on "
                    f"this variant. {error}"
                ) from None
            yield model

    def weight_errors(self) -> list[WeightError]:
        """How far each of the build's matrices is from the model's. Some formats give none."""
        build, model = self.engine.weights, _on_transformers(self.like)
        if not (build and (is_gguf(build) or declared_format(build).method == _COMPRESSED)):
            return []
        progress, source = self.engine.progress, fetch_weights(*model.source, self.engine.progress)

        def measured() -> list[WeightError]:
            wait = Wait(
                "comparing its weights with the model's", model.load_timeout, "load_timeout"
            )
            name, log = self.engine.variant.id, self.engine.log
            with closing(Remote(name, log, progress, model.python, model.env, _EXTRA)) as child:
                child.call("build", _COMPARER, wait=wait)
                found: list[WeightError] = child.call("errors", source, build, wait=wait).value
            return found

        key = [_VERSION, source_digest(source, progress), source_digest(build, progress)]
        return cached_value("weight-errors", key, list[WeightError], measured)

    def _as_peer(self) -> Peer:
        found, weights = self.engine.info.format, self.engine.weights
        if found is None:
            raise Unsupported("its number format cannot be seen")
        peer = Peer(found)
        if weights and is_gguf(weights):
            facts = read_gguf(weights)
            peer = Peer(found, architecture=facts.architecture, tensor_types=facts.types)
        elif weights and declared_format(weights).method:
            peer = Peer(found, declared_group_size(weights), str(weights))
        if peer.unknown_types:
            raise Unsupported(f"plain rounding cannot imitate {' or '.join(peer.unknown_types)}")
        return peer

    def _scored(
        self, model: Engine, reference: Reference, is_known: bool = False
    ) -> dict[str, Logprobs]:
        """The model's logprobs of the reference's answers. The reference's own need no pass."""
        if is_known and model is self.engine:
            return {id_: answer.logprobs for id_, answer in reference.answers.items()}
        return dict(score_reference(model, self.workload, reference))

    @contextmanager
    def _loaded(self) -> Iterator[Engine]:
        """A failure is an error: the looser budget must not stand in for want of memory."""
        try:
            with self._model() as model:
                yield model
        except (EngineError, InputError) as error:
            raise EngineError(
                "the unquantized model, which sets the default budgets, failed on transformers. "
                f"To gate on fixed budgets instead, set `ladder = false` on this build. {error}"
            ) from None

    @contextmanager
    def _model(self) -> Iterator[Engine]:
        engine, like = self.engine, self.like
        if not like.scheme.dtype:
            raise Unsupported(f"the reference is {like.quantization}, and not unquantized")
        if engine.variant.is_reference and like.engine == "transformers":
            yield engine
            return
        if like.adapter and not like.has_adapter_files:
            raise Unsupported(f"only the server has the adapter {like.adapter}")
        variant = _on_transformers(like)
        source, revision = variant.source
        if engine.weights is None and not is_downloaded(source, revision):
            raise Unsupported(f"{source} is not on this machine, and is not fetched for a server")
        if engine.info.device_type not in ("cpu", "server"):
            engine.unload()
        with self.reload(variant) as model:
            yield model


def _layout(checkpoint: Path) -> list[object]:
    """All that a peer takes from a checkpoint: the name and the size of each tensor."""
    with suppress(ValueError):
        return [*map(safetensors_header, sorted(checkpoint.glob("*.safetensors")))]
    return [str(checkpoint)]


def _on_transformers(like: Variant) -> Variant:
    """The reference's weights on transformers. It also runs where a checkpoint's builder would."""
    if like.engine == "transformers":
        return replace(like, name="plain")
    is_folder = like.checkpoint and not is_gguf(Path(like.checkpoint))
    return replace(
        like,
        engine="transformers",
        name="plain",
        checkpoint=like.checkpoint if is_folder else None,
        python=like.recipe.python,
        args={"device": "auto"},
        recipe=Recipe(),
    )


def _divergences(reference: Reference, scored: dict[str, Logprobs]) -> Divergences:
    pairs = [(answer.logprobs, scored[id_]) for id_, answer in reference.answers.items()]
    kinds = (best_divergence, divergence)
    means = (token_mean(kind(*pair).kl for pair in pairs) or 0.0 for kind in kinds)
    return Divergences(*(float(f"{mean:.6g}") for mean in means))
