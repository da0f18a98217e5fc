"""Turns the targets of a check into a matrix, with one reference for them all."""

import re
from collections.abc import Sequence
from dataclasses import replace

from quantgate.checkpoints.fetch import detect_label
from quantgate.checkpoints.origin import base_model
from quantgate.config.matrix import Matrix
from quantgate.config.parse import resolve_source
from quantgate.config.quantizations import labelled
from quantgate.config.settings import Settings
from quantgate.config.variant import Variant, checkpoint_name
from quantgate.engines.registry import engine_spec
from quantgate.errors import InputError
from quantgate.progress import Progress

_TRUSTED_ENGINE = "transformers"
_DEFAULT_ENGINES = (_TRUSTED_ENGINE, "llamacpp")


def as_options(targets: Sequence[str], settings: Settings, progress: Progress) -> Settings:
    """The options with which `quantgate run` would run the same builds."""
    given = {"reference_engine": _TRUSTED_ENGINE, **settings.given}
    urls = [target for target in targets if re.match("https?://", target)]
    if bare := [target for target in targets if re.match(r"[\w.-]+:\d+(/|$)", target)]:
        raise InputError(f"a server's URL begins with http:// or https://, and {bare[0]} does not")
    if not targets:
        raise InputError("name a target: a folder, a Hub id, a GGUF file or a server's URL")
    if len(given.get("model", [])) > 1:
        raise InputError("the targets share one reference, so give --model once")
    if urls:
        if len(targets) > 1:
            raise InputError("a server is checked by itself: give its URL as the only target")
        if "model" not in given:
            raise InputError("name the model that the server claims to serve, with --model")
        server = {"engine": ["chat"], "quant": ["bf16"]} | given
        return replace(
            settings, given=server | {"arg": [*given.get("arg", []), f"base_url={urls[0]}"]}
        )
    sources = {target: resolve_source(target, settings.cwd, "the target") for target in targets}
    if "quant" in given:
        if len(targets) > 1 or "model" in given or not _is_dense(sources[targets[0]]):
            raise InputError(
                "--quant builds from one unquantized model: give it as the only target"
            )
        return replace(settings, given=given | {"model": [*targets]})
    model = given.get("model") or [_shared_base(sources, progress)]
    return replace(settings, given=given | {"model": model, "checkpoint": [*targets]})


def _is_dense(source: str) -> bool:
    return bool(labelled(detect_label(source, None)).dtype)


def _shared_base(sources: dict[str, str], progress: Progress) -> str:
    found: dict[str, str] = {}
    for target, source in sources.items():
        # An unquantized model's card names the model that it was trained from.
        if _is_dense(source):
            raise InputError(
                f"{target} is not quantized. Give --quant to check a build of it, as in --quant "
                "nf4, or --model to compare it with the model that it was converted from."
            )
        if model := base_model(source, progress):
            found.setdefault(model, target)
    if not found:
        raise InputError(
            f"{next(iter(sources))} does not say clearly which model it was made from: name "
            "that with --model, as a Hub id or a folder"
        )
    if len(found) > 1:
        pairs = " and ".join(f"{target} from {model}" for model, target in found.items())
        raise InputError(f"the targets were made from different models: {pairs}")
    return next(iter(found))


def matrix_of(settings: Settings) -> tuple[Matrix, Variant]:
    """A matrix of the builds, and their reference, which is offloaded where it does not fit."""
    given = settings.given
    chosen = ",".join([*given.get("engine", _DEFAULT_ENGINES), given["reference_engine"]])
    only = {"only_engines": chosen.lower().split(",")}
    matrix = replace(settings, given={**given, **only}).matrix(detect_label)
    builds = [_named_by_server(one) for one in matrix.variants.values() if not one.is_reference]
    if not builds:
        raise InputError("that build is the reference itself, so there is nothing to check")
    if served := [one for one in builds if one.checkpoint and not engine_spec(one.engine).weights]:
        raise InputError(f"{served[0].engine} loads no files: give the server's URL as the target")
    reference = matrix.reference_of(builds[0])
    if reference.engine == _TRUSTED_ENGINE:
        reference = replace(reference, args={"device": "auto", **reference.args})
    # A build's blocks are compared with its peer's trace, so the reference needs none.
    reference = replace(reference, trace=False)
    variants = {variant.id: variant for variant in (reference, *builds)}
    return replace(matrix, variants=variants, all_variants=variants, standby=()), reference


def _named_by_server(variant: Variant) -> Variant:
    url = variant.args.get("base_url")
    host = re.match(r"\w+://(?:.*@)?([^/?#]*)", str(url))
    return replace(variant, name=checkpoint_name(host[1])) if host else variant
