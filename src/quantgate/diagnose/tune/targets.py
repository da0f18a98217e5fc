"""The formats that can be tuned: what each offers for a weight, its recipe, and its build."""

import re
import shutil
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cache, cached_property, partial
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import msgspec

from quantgate.checkpoints import build
from quantgate.checkpoints.builders import GROUP_SIZES, gptq_options
from quantgate.checkpoints.cache import file_digest
from quantgate.checkpoints.gguf import layer_tensors, read_gguf
from quantgate.config.formats import bits_of
from quantgate.config.quantizations import QUANTIZATIONS
from quantgate.config.variant import Variant
from quantgate.data.tokenizer import Tokenizer
from quantgate.diagnose.sensitivity.client import Sensitivities
from quantgate.diagnose.sensitivity.protocol import (
    GgufFile,
    Rounding,
    ScoredText,
    Source,
    Weight,
    place_of,
)
from quantgate.diagnose.tune.allocate import Knapsack, Option, Plan
from quantgate.engines.registry import engine_spec
from quantgate.errors import EngineError, InputError
from quantgate.files import write_atomic
from quantgate.progress import Progress

# The widths that vLLM's Marlin kernels run, for linear layers and for experts, since Ampere.
SERVED_WIDTHS = (4, 8)
# By the size of their blocks, the tensor types that need no importance matrix. A tensor is offered
# the first of these lists that its rows can be cut into.
_GGUF_TYPES = {
    256: ("q2_k", "q3_k", "iq4_xs", "q4_k", "q5_k", "q6_k", "q8_0"),
    32: ("iq4_nl", "q4_1", "q5_0", "q5_1", "q8_0"),
}


@dataclass
class Target(ABC):
    """A checkpoint format to tune: it poses the problem, and builds the chosen plan."""

    variant: Variant
    # The unquantized model's folder.
    model: Path
    tokenizer: Tokenizer
    sensitivities: Sensitivities
    # The bit widths to choose from, if the user named any.
    widths: Sequence[int]
    work: Path
    progress: Progress

    recipe_name = ""

    @abstractmethod
    def problem(self, texts: Sequence[ScoredText]) -> Knapsack: ...

    @abstractmethod
    def recipe(self, plan: Plan) -> str: ...

    @abstractmethod
    def build(self, recipe: Path, folder: Path) -> None:
        """Build a checkpoint in `folder` from the recipe file, as a user would."""

    def least_bits(self) -> float:
        """A lower bound on the bits per weight, known before anything is measured."""
        return 0.0

    def weights_in(self, folder: Path) -> Path:
        return folder

    @property
    def log(self) -> Path:
        return self.work / "logs" / "build.log"


def target_type(variant: Variant) -> type[Target]:
    """Choose the tuning target for a variant, or refuse one that cannot be tuned."""
    if variant.scheme.is_tunable:
        is_gguf = variant.scheme.builder == "gguf"
        if engine_spec(variant.engine).weights != ("gguf" if is_gguf else "folder"):
            raise InputError(
                f"the build is measured on --engine, and {variant.engine} does not load "
                f"{variant.quantization}"
            )
        return Gguf if is_gguf else Compressed
    known = [name for name, one in QUANTIZATIONS.items() if one.is_tunable and not one.gguf]
    raise InputError(
        f"{variant.quantization} cannot be tuned. Give --quant one of {', '.join(known)}, or a "
        "GGUF type such as q4_k_m."
    )


class Compressed(Target):
    """Tunes compressed-tensors builds. Round-to-nearest errors stand in for GPTQ's and AWQ's."""

    recipe_name = "recipe.yaml"

    @cached_property
    def _roundings(self) -> dict[str, Rounding]:
        variant = self.variant
        own = variant.recipe.bits if variant.scheme.takes_bits else bits_of(variant.quantization)
        widths = self.widths or sorted({*SERVED_WIDTHS, own or 4})
        sizes = [variant.recipe.group_size] if variant.recipe.group_size else GROUP_SIZES
        # Marlin takes zero points only at 4 bits.
        is_awq = variant.quantization == "awq"
        found = (Rounding(b, size, not is_awq or b > 4) for b in widths for size in sizes)
        return {rounding.label: rounding for rounding in found}

    @cached_property
    def _groups(self) -> dict[str, list[Weight]]:
        """The groups of fused weights that can be quantized as a whole."""
        groups = defaultdict(list)
        for weight in self.sensitivities.layout.weights:
            groups[weight.group].append(weight)
        found = {
            name: weights
            for name, weights in groups.items()
            if all(weight.is_quantizable for weight in weights) and self._fitting(weights)
        }
        if not found:
            raise InputError(f"{self.variant.model_name} has no layer that these groups divide")
        return found

    def _fitting(self, weights: Sequence[Weight]) -> list[Rounding]:
        every = self._roundings.values()
        return [r for r in every if not any(weight.width % r.group_size for weight in weights)]

    def _problem(self, kl: Mapping[tuple[str, str], float]) -> Knapsack:
        layout = self.sensitivities.layout
        options = {
            name: [
                Option(
                    rounding.label,
                    sum(map(rounding.bytes_of, weights)),
                    # An expert that no token reached has no estimate.
                    sum(kl.get((weight.name, rounding.label), 0.0) for weight in weights),
                )
                for rounding in self._fitting(weights)
            ]
            for name, weights in self._groups.items()
        }
        chosen = sum(weight.count for weights in self._groups.values() for weight in weights)
        return Knapsack(options, layout.count, 2 * (layout.count - chosen + layout.biases))

    def least_bits(self) -> float:
        return self._problem({}).smallest.bits

    def problem(self, texts: Sequence[ScoredText]) -> Knapsack:
        roundings = [*self._roundings.values()]
        effects = self.sensitivities.measure(texts, lambda: roundings, roundings)
        return self._problem({(one.weight, one.form.label): one.kl for one in effects})

    def recipe(self, plan: Plan) -> str:
        chosen: dict[str, list[Weight]] = defaultdict(list)
        for group, label in plan.choices.items():
            chosen[label] += self._groups[group]
        groups: dict[str, Any] = {}
        for label, rounding in self._roundings.items():
            if label in chosen:
                weights = {"num_bits": rounding.bits, "type": "int", "strategy": "group"}
                weights |= {"group_size": rounding.group_size, "symmetric": rounding.symmetric}
                groups[f"group_{len(groups)}"] = {
                    "targets": _targets(chosen[label]),
                    "weights": weights,
                }
        scheme: dict[str, Any] = {
            "config_groups": groups,
            "ignore": self.sensitivities.layout.left_alone,
        }
        method = self.variant.quantization
        modifiers: dict[str, Any] = {"AWQModifier": {}} if method == "awq" else {}
        scheme |= gptq_options(self.variant.recipe) if method == "gptq" else {}
        name = "GPTQModifier" if method == "gptq" else "QuantizationModifier"
        stage = {"default_modifiers": modifiers | {name: scheme}}
        return msgspec.yaml.encode({"default_stage": stage}).decode()

    def build(self, recipe: Path, folder: Path) -> None:
        with closing(build.Compressor(self.variant, self.log, self.progress)) as compressor:
            compressor.build(self.model, self.tokenizer, folder, recipe)


def _targets(weights: Iterable[Weight]) -> list[str]:
    """Patterns that hold under the names of the checkpoint, of transformers and of vLLM.

    Those differ above the list of blocks, and between a block and its experts.
    """
    layers: dict[tuple[str, str], dict[int, None]] = defaultdict(dict)
    for weight in weights:
        blocks, layer, rest = place_of(weight.bank or weight.name)
        ending = re.escape(rest)
        if weight.bank:
            bank = re.escape(rest.rpartition(".")[2])
            ending = rf"(.*\.)?{bank}\.\d+\.(\w*proj|w\d|(linear_)?fc\d)"
        layers[blocks.rpartition(".")[2], ending][layer] = None
    return [
        rf"re:(.*\.)?{re.escape(blocks)}\.({'|'.join(map(str, sorted(numbers)))})\.{ending}$"
        for (blocks, ending), numbers in layers.items()
    ]


class Gguf(Target):
    """Tunes GGUF files tensor by tensor. The embeddings and the head keep `--quant`'s types."""

    recipe_name = "tensor-types.txt"
    # By weight, the names of its tensors.
    _tensors: Mapping[str, Sequence[str]]

    @property
    def _builder(self) -> build.GgufBuilder:
        return build.GgufBuilder(self.variant, self.log, self.progress)

    @cached_property
    def _whole(self) -> Path:
        return self._builder.converted(self.model, "bf16")

    def problem(self, texts: Sequence[ScoredText]) -> Knapsack:
        stock = self._builder.checkpoint(self.model)
        tensors = layer_tensors(stock)
        fitting = {name: self._types_for(tensor.width) for name, tensor in tensors.items()}
        offered = {name: types for name, types in fitting.items() if types}
        # One trial file has each tensor in its first type, the next in its second, and so on.
        trials = [
            _type_lines((name, types[min(n, len(types) - 1)]) for name, types in offered.items())
            for n in range(max(map(len, offered.values()), default=0))
        ]
        # As many files at a time as half of the free disk holds. Each is under 0.6 of the whole.
        room = shutil.disk_usage(self.work).free / 2
        at_once, effects = max(1, int(room / (0.6 * self._whole.stat().st_size))), []
        for at in range(0, len(trials), at_once):
            with TemporaryDirectory(dir=self.work, prefix="scratch") as scratch:
                some = trials[at : at + at_once]
                files = cache(partial(self._trial_files, some, Path(scratch)))
                # The stock file's hash stands for the quantizer and its arguments.
                effects += self.sensitivities.measure(texts, files, [some, file_digest(stock)])
        self._tensors = {effect.weight: effect.form.tensors for effect in effects}
        weights = self.sensitivities.layout.weights
        free = {weight.name for weight in weights if weight.is_quantizable}
        forms: dict[str, dict[str, Option]] = {name: {} for name in self._tensors if name in free}
        for name, form, kl in effects:
            if name in forms and (bits_of(form.label) or 16) < 16:
                forms[name][form.label] = Option(form.label, form.size, kl)
        options = {name: [*found.values()] for name, found in forms.items() if found}
        if not options:
            raise InputError(f"no tensor of {stock} matches the model's, or has a type of --widths")
        tuned = {tensor for name in options for tensor in self._tensors[name]}
        fixed = sum(tensor.size for name, tensor in tensors.items() if name not in tuned)
        return Knapsack(options, sum(read_gguf(stock).sizes.values()), fixed)

    def _types_for(self, width: int) -> list[str]:
        fitting = next((types for size, types in _GGUF_TYPES.items() if width % size == 0), ())
        return [one for one in fitting if not self.widths or bits_of(one) in self.widths]

    def _trial_files(self, recipes: Sequence[str], folder: Path) -> list[Source]:
        files: list[Source] = []
        for number, recipe in enumerate(recipes):
            write_atomic(folder / self.recipe_name, recipe)
            file = folder / f"{number}.gguf"
            # The embeddings are not measured, and this type is the quickest to make.
            self._quantize(folder / self.recipe_name, file, "Q8_0")
            files.append(GgufFile(str(file)))
        return files

    def _quantize(self, recipe: Path, file: Path, kind: str) -> None:
        self._builder.quantize(self._whole, kind, file, "--tensor-type-file", recipe)

    def recipe(self, plan: Plan) -> str:
        # A bank's gate and up projections are one weight, and two tensors.
        return _type_lines(
            pair
            for name, label in plan.choices.items()
            for pair in zip(self._tensors[name], cycle(label.split("+")))
        )

    def build(self, recipe: Path, folder: Path) -> None:
        file = self.weights_in(folder)
        self._quantize(recipe, file, str(self.variant.scheme.gguf))
        built = _type_lines((name, tensor.type) for name, tensor in layer_tensors(file).items())
        if lost := sorted({*recipe.read_text().split()} - {*built.split()}):
            raise EngineError(f"llama-quantize ignored {len(lost)} types, such as {lost[0]}")

    def weights_in(self, folder: Path) -> Path:
        return folder / "model.gguf"


def _type_lines(types: Iterable[tuple[str, str]]) -> str:
    """Tensors and their types, as `llama-quantize --tensor-type-file` reads them."""
    in_order = sorted(types, key=lambda pair: place_of(pair[0]))
    return "".join(f"^{re.escape(name)}$={kind}\n" for name, kind in in_order)
