"""Plans, builds and measures until a checkpoint meets the budget, and then writes it out."""

import math
import os
import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import tomli_w
from msgspec import to_builtins

from quantgate.checkpoints.cache import weights_digest
from quantgate.checkpoints.fetch import detect_label, load_tokenizer
from quantgate.config.schema import DriftWorkload
from quantgate.config.variant import Variant, checkpoint_name
from quantgate.diagnose.attribute import unquantized_weights
from quantgate.diagnose.sensitivity.client import Sensitivities
from quantgate.diagnose.tune.allocate import Knapsack, Plan
from quantgate.diagnose.tune.prompts import HeldOut, Measured, Split, split_prompts
from quantgate.diagnose.tune.targets import Target, target_type
from quantgate.errors import InputError, Unsupported, trying_to
from quantgate.files import digest, shown, write_atomic
from quantgate.masking import hidden
from quantgate.ownership import Output, locked
from quantgate.progress import Progress

CHECKPOINT, MATRIX = "checkpoint", "quantgate.toml"
_WORK = "quantgate-tune-work"
# A KL budget is aimed at from just below. A build far below it is followed by a smaller one.
_AIM, _NEAR_ENOUGH, _MOST_REFINEMENTS = 0.97, 0.85, 3
# The gate records its own reference. Other hardware gives it other answers, and so another KL.
_KL_MARGIN = 1.06
# In bits a weight.
_NEARLY_AS_LARGE = 0.5
_NEARBY_BITS = (-1.0, -0.5, -0.25, 0.25, 0.5, 1.0, 2.0)
_LOADING_KEYS = (
    *("engine", "model", "quantization", "revision", "tokenizer", "python", "checkpoint"),
    *("checkpoint_revision", "trust_remote_code", "chat_template_kwargs", "args", "env"),
)


@dataclass(frozen=True)
class TuneRequest:
    variant: Variant
    reference: Variant
    table: DriftWorkload
    out: Path
    # One of the two is set.
    max_bits: float | None
    max_kl: float | None
    widths: Sequence[int] = ()

    def admits(self, build: Measured) -> bool:
        return build.bits <= (self.max_bits or math.inf) and (
            build.kl <= (self.max_kl or math.inf) / _KL_MARGIN
        )

    def cost(self, build: Measured) -> float:
        """What is to be as small as the budget allows."""
        return build.bits if self.max_kl else build.kl


@dataclass(frozen=True)
class Built:
    plan: Plan
    measured: Measured
    # Holds the checkpoint and its recipe.
    folder: Path


@dataclass(frozen=True)
class Tuned:
    measured: Measured
    held_out: int
    # By form, its share of the groups.
    forms: dict[str, float]
    # Bits, and the KL that is estimated for them, on the scale of the measured one.
    nearby: list[tuple[float, float]]
    files: list[Path]


def tune(request: TuneRequest, progress: Progress, say: Callable[[str], None]) -> Tuned:
    variant, kind = request.variant, target_type(request.variant)
    try:
        model = unquantized_weights(variant, progress)
    except (InputError, Unsupported) as error:
        raise InputError(f"cannot tune: {error}") from None
    tokenizer = load_tokenizer(variant, progress)
    split = split_prompts(request.table, tokenizer, variant.recipe)
    with _working_in(request.out, kind.recipe_name) as work:
        log = work / "logs" / "sensitivity.log"
        sensitivities = Sensitivities(variant, model, log, progress)
        target = kind(variant, model, tokenizer, sensitivities, request.widths, work, progress)
        with closing(sensitivities):
            _refuse_under(target.least_bits(), request)
        held_out = HeldOut(request.reference, split, sensitivities.key, work, progress)
        with closing(sensitivities):
            problem = target.problem(held_out.tuning_texts(variant, tokenizer))
        _refuse_under(problem.smallest.bits, request)

        kept: list[Built] = []

        def build(plan: Plan) -> Built:
            """Of the trials, only the best that is within the budget stays on disk."""
            made = build_and_measure(plan, target, held_out)
            trials = {one.folder: one for one in (*kept, made)}.values()
            fitting = (one for one in trials if request.admits(one.measured))
            kept[:] = sorted(fitting, key=lambda one: request.cost(one.measured))[:1]
            for one in trials:
                if one not in kept:
                    shutil.rmtree(one.folder)
            say(f"Built {made.measured.bits:.2f} bits a weight: KL {made.measured.kl:.4f}.")
            return made

        if request.max_kl is not None:
            mixed = smallest_within_kl(problem, request.max_kl, build)
        else:
            mixed = closest_within_bits(problem, request.max_bits or 0.0, build)
        # The estimates cannot tell close forms apart, such as two group sizes. So a build in one
        # form throughout is measured too, where it is nearly as large as the mix.
        for plan in problem.uniform_within(request.max_bits or mixed.plan.bits)[:1]:
            if plan.bits > mixed.plan.bits - _NEARLY_AS_LARGE and plan != mixed.plan:
                build(plan)
        [best] = kept
        files = _publish(best, target, request, split)
    return Tuned(
        best.measured, len(split.held_out), _forms(best.plan), _nearby(problem, best), files
    )


def closest_within_bits(problem: Knapsack, limit: float, build: Callable[[Plan], Built]) -> Built:
    """The engine has the last word on the size, as it may count what the plan does not."""
    aim = limit
    while (made := build(problem.within_bits(aim))).measured.bits > limit:
        if made.plan.bits <= problem.smallest.bits:
            raise _too_few_bits(limit, made.measured.bits)
        aim = made.plan.bits - (made.measured.bits - limit)
    return made


def smallest_within_kl(problem: Knapsack, budget: float, build: Callable[[Plan], Built]) -> Built:
    """Each measurement corrects the scale of the estimates. Only a measured build is returned."""
    within: list[Built] = []
    over: list[Built] = []
    limit = budget / _KL_MARGIN
    aim = _AIM * limit
    while True:
        plan = problem.within_kl(aim)
        is_new = all(plan.bits < b.plan.bits for b in within) and all(
            plan.kl < b.plan.kl for b in over
        )
        if within and (not is_new or len(within + over) > _MOST_REFINEMENTS):
            return within[-1]
        made = build(plan)
        (within if made.measured.kl <= limit else over).append(made)
        if _NEAR_ENOUGH * limit <= made.measured.kl <= limit:
            return made
        if not within and plan.kl <= problem.closest.kl:
            nearest = min(over, key=lambda one: one.measured.kl).measured
            raise InputError(
                f"no mix has a KL safely under {budget:g}. The nearest budget that can be met is "
                f"--max-kl {_rounded_up(nearest.kl * _KL_MARGIN, 4):g}, at {nearest.bits:.2f} bits "
                "a weight."
            )
        # Part of a KL is the engine's own noise, which no bit removes. So misses aim ever lower.
        margin = _AIM ** (2 ** max(len(over) - 1, 0) if not within else 1)
        aim = plan.kl * margin * limit / max(made.measured.kl, 1e-12)
        if not within and len(over) >= _MOST_REFINEMENTS:
            aim = 0.0


def _refuse_under(least: float, request: TuneRequest) -> None:
    if request.max_bits is not None and request.max_bits < round(least, 2):
        raise _too_few_bits(request.max_bits, least)


def _too_few_bits(limit: float, least: float) -> InputError:
    return InputError(
        f"no mix fits in {limit:g} bits a weight, with its scales and the layers that are left "
        f"alone. The nearest budget that can be met is --max-bits {least:.2f}."
    )


def _rounded_up(value: float, digits: int) -> float:
    return float(math.ceil(value * 10**digits) / 10**digits)


@contextmanager
def _working_in(out: Path, recipe_name: str) -> Iterator[Path]:
    """A folder for the builds, which a killed run leaves for the next."""
    work = out / _WORK
    _refuse_taken(out, recipe_name)
    with trying_to(f"write in {shown(out)}"):
        with locked(work / "scratch"):
            (work / "logs").mkdir(exist_ok=True)
            for left in work.glob("scratch*"):
                shutil.rmtree(left)
            yield work
        shutil.rmtree(work)


def _refuse_taken(out: Path, recipe_name: str) -> None:
    """Only a run that was killed while it published its files leaves any that may be replaced."""
    is_resumed = (out / _WORK).exists() and Output.TUNED_MATRIX.is_at(out / MATRIX)
    for name in (CHECKPOINT, *(() if is_resumed else (MATRIX, recipe_name))):
        if os.path.lexists(out / name):
            raise InputError(
                f"{shown(out / name)} exists, and is not overwritten: give another --out"
            )


def build_and_measure(plan: Plan, target: Target, held_out: HeldOut) -> Built:
    recipe, variant = target.recipe(plan), target.variant
    folder = target.work / digest([recipe, repr(variant), target.sensitivities.key])
    if not folder.exists():
        draft = target.work / "scratch"
        write_atomic(draft / target.recipe_name, recipe)
        (draft / CHECKPOINT).mkdir()
        target.build(draft / target.recipe_name, draft / CHECKPOINT)
        draft.rename(folder)
    weights = target.weights_in(folder / CHECKPOINT)
    built = replace(variant, checkpoint=str(weights), quantization=detect_label(str(weights), None))
    return Built(plan, held_out.measure(built, weights_digest(weights, target.progress)), folder)


def _publish(best: Built, target: Target, request: TuneRequest, split: Split) -> list[Path]:
    """The checkpoint goes last, so that it is there only with the rest."""
    out, variant = request.out, request.variant
    weights = target.weights_in(Path(CHECKPOINT))
    name = checkpoint_name(str(out))
    budget = variant.budget.user_limits | ({"kl": request.max_kl} if request.max_kl else {})
    entry: dict[str, Any] = {
        "quantization": detect_label(str(best.folder / weights), None),
        "name": name,
        "checkpoint": f"./{weights}",
        **({"budget": budget} if budget else {}),
    }
    plain = to_builtins(DriftWorkload())
    table = {key: value for key, value in to_builtins(split.table).items() if value != plain[key]}
    matrix = {
        "reference": request.reference.quantization,
        "variants": [_entry(request.reference, out), _entry(variant, out) | entry],
        # Under a name of its own, recording it replaces no reference of the project's.
        "drift": [table | {"name": f"held-out-{name}"}],
    }
    about = (
        f"# KL {best.measured.kl:.4f} at {best.measured.bits:.2f} bits a weight, on this "
        "matrix's drift prompts, which were held out.\n"
    )
    _refuse_taken(out, target.recipe_name)  # Hours may have passed.
    Output.TUNED_MATRIX.write(out / MATRIX, about + tomli_w.dumps(matrix))
    shutil.copyfile(best.folder / target.recipe_name, out / target.recipe_name)
    (best.folder / CHECKPOINT).rename(out / CHECKPOINT)
    return [out / weights, out / target.recipe_name, out / MATRIX]


def _entry(variant: Variant, out: Path) -> dict[str, Any]:
    """What loads it as it was measured. A secret is left for the user to fill in."""
    entry = {key: value for key in _LOADING_KEYS if (value := getattr(variant, key))}
    for key in entry.keys() & {"model", "tokenizer", "checkpoint"}:
        if Path(entry[key]).is_absolute():  # So that the folder works in another checkout.
            entry[key] = f"./{os.path.relpath(entry[key], out)}"
    if variant.engine == "llamacpp":
        default = type(variant.recipe)()
        tools = {k: getattr(variant.recipe, k) for k in ("converter", "python")}
        tools = {k: v for k, v in tools.items() if v != getattr(default, k)}
        entry |= {"recipe": tools} if tools and variant.is_reference else {}
    return dict(hidden(entry))


def _forms(plan: Plan) -> dict[str, float]:
    counts = Counter(plan.choices.values())
    return {label: count / counts.total() for label, count in counts.most_common()}


def _nearby(problem: Knapsack, best: Built) -> list[tuple[float, float]]:
    scale = best.measured.kl / (best.plan.kl or 1.0)
    plans = (problem.within_bits(best.plan.bits + step) for step in _NEARBY_BITS)
    found = {_rounded_up(plan.bits - 1e-3, 2): scale * plan.kl for plan in plans}
    return sorted((bits, kl) for bits, kl in found.items() if abs(bits - best.plan.bits) > 0.02)
