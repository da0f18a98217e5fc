"""A variant: one model in one quantization on one engine, with its budget and build recipe."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from quantgate.config.quantizations import Quantization, labelled
from quantgate.errors import InputError
from quantgate.masking import hidden, remember, suspect

# Arguments of `apply_chat_template` that are no variables of the template.
_NOT_TEMPLATE_VARIABLES = re.compile(
    r"self|conversation|messages|tools|chat_template|add_generation_prompt|continue_final_message"
    r"|tokenize|tokenizer_kwargs|padding|truncation|max_length|return_\w+"
)


def check_template_kwargs(kwargs: Mapping[str, Any]) -> None:
    for name in kwargs:
        if _NOT_TEMPLATE_VARIABLES.fullmatch(name):
            raise InputError(f"chat_template_kwargs cannot set {name!r}: quantgate sets it")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How quantgate builds a checkpoint that the matrix does not name."""

    #: The bits per weight, for `gptq` and `awq`.
    bits: int = 4
    #: The weights that share a scale. Unset, the largest of 128, 64 and 32 that fits.
    group_size: int | None = None
    #: More layers to leave unquantized: a module's name, or `re:` and a regular expression. One
    #: that matches nothing is an error.
    ignore: tuple[str, ...] = ()
    #: For `gptq`, `awq` and `nvfp4`: a prompt file or a `datasets` source. Unset, the model's own
    #: sampled answers to 48 shipped prompts. Use long rows of text like that which you serve. With
    #: many short rows, GPTQ fits the huge activations of each first token, and does no better than
    #: plain rounding.
    calibration: str | None = None
    #: The configuration of that data set.
    calibration_config: str | None = None
    #: Its split.
    calibration_split: str = "train"
    #: Its column of text.
    calibration_column: str | None = None
    #: The number of calibration rows.
    samples: int = 256
    #: The most tokens in each.
    sample_tokens: int = 1024
    #: The interpreter that has llm-compressor, or the dependencies of llama.cpp's converter.
    python: str | None = None
    #: llama.cpp's converter, by its path or its name on PATH.
    converter: str = "convert_hf_to_gguf.py"
    #: llama.cpp's quantizer, likewise.
    quantizer: str = "llama-quantize"
    #: More arguments for the quantizer, such as `--imatrix FILE`.
    quantizer_args: tuple[str, ...] = ()
    #: The seconds that building may take.
    timeout: float = 86_400.0

    def __post_init__(self) -> None:
        # msgspec adds the place to a ValueError.
        if not 2 <= self.bits <= 8:
            raise ValueError(f"bits must be from 2 to 8, not {self.bits}")
        for pattern in self.ignore:
            try:
                re.compile(pattern[3:] if pattern.startswith("re:") else "")
            except re.error as error:
                raise ValueError(f"ignore: {pattern!r} is no regular expression: {error}") from None
        for name in ("group_size", "samples", "sample_tokens", "timeout"):
            value = getattr(self, name)
            if value is not None and not 0 < value <= 1e7:
                raise ValueError(f"{name} must be positive, not {value}")


@dataclass(frozen=True)
class Budget:
    """The keys of a `[budget]` table: how much a variant may lose, and what it must deliver."""

    # The user's, or else the default for the quantization.
    kl: float
    top1_agreement: float = 0.0
    own_logprob: float | None = None
    layer_trace: float | None = None
    accuracy_drop: float = 0.0
    relative_loss: float | None = None
    length_ratio: float | None = None
    min_speedup: float | None = None
    peak_memory_gib: float | None = None
    # The keys that the user set.
    user_keys: frozenset[str] = frozenset()

    @property
    def user_limits(self) -> dict[str, float]:
        return {key: getattr(self, key) for key in self.user_keys}

    def with_limits(self, limits: Mapping[str, Any]) -> "Budget":
        return replace(self, **limits, user_keys=self.user_keys.union(limits))

    def tightest(self, other: "Budget") -> "Budget":
        """Merge two budgets, taking the stricter limit for each key that the user set."""
        limits = {}
        for key in self.user_keys | other.user_keys:
            stricter = max if key in ("top1_agreement", "min_speedup") else min
            limits[key] = stricter({getattr(self, key), getattr(other, key)} - {None})
        return self.with_limits(limits)


@dataclass(frozen=True, kw_only=True)
class Variant:
    """A build, as the matrix lists it: a model, a quantization and the engine that runs them.

    `model`, `checkpoint`, `adapter` and `tokenizer` are Hub ids or absolute paths.
    """

    engine: str
    model: str
    quantization: str
    name: str = ""
    revision: str | None = None
    checkpoint: str | None = None
    checkpoint_revision: str | None = None
    # A LoRA adapter. For a server it may also be just the name under which that holds it.
    adapter: str | None = None
    tokenizer: str | None = None
    python: str | None = None
    trust_remote_code: bool = False
    # How many GPUs it needs, where its arguments do not say.
    gpus: int | None = None
    timeout: float = 600.0
    load_timeout: float = 1800.0
    args: Mapping[str, Any] = field(default_factory=dict, hash=False)
    env: Mapping[str, str] = field(default_factory=dict, hash=False, repr=False)
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict, hash=False)
    recipe: Recipe = field(default_factory=Recipe)
    budget: Budget = Budget(kl=0.0)
    # The `build` of the variant that this one is compared with.
    reference: str = "bf16"
    # The engine of that variant, if it is not this one's. Speed is still compared on its own.
    reference_engine: str | None = None
    speed_against: str | None = None
    # What the hardware that it runs on costs, in any currency.
    price_per_hour: float | None = None
    # Whether to take a layer trace. Unset, it is taken where that needs no further load.
    trace: bool | None = None
    # Whether recording may run the unquantized model on transformers, for the ladder and the peer.
    ladder: bool = True
    # Whether it is also tested with pictures, if its model takes them.
    images: bool = True

    def __post_init__(self) -> None:
        if self.reference_engine == self.engine:
            object.__setattr__(self, "reference_engine", None)
        remember(self.args, self.env)
        remember(self.recipe.quantizer_args)
        suspect([self.args, self.recipe.quantizer_args], self.env)
        check_template_kwargs(self.chat_template_kwargs)

    def __repr__(self) -> str:
        # pytest prints this cut short, which could leave a part of a secret that `mask` would miss.
        shown = {f.name: getattr(self, f.name) for f in fields(self) if f.repr}
        return f"Variant({', '.join(f'{k}={v!r}' for k, v in hidden(shown).items())})"

    @property
    def scheme(self) -> Quantization:
        return labelled(self.quantization)

    @property
    def source(self) -> tuple[str, str | None]:
        """Where its weights come from, and at which revision: its checkpoint, or its model."""
        if self.checkpoint:
            return self.checkpoint, self.checkpoint_revision
        return self.model, self.revision

    @property
    def has_adapter_files(self) -> bool:
        """Whether its adapter is a folder or a Hub id, and not only a server's name for one."""
        return "/" in (self.adapter or "")

    @property
    def is_gguf(self) -> bool:
        """Whether its quantization or its checkpoint is GGUF, whatever the engine."""
        return self.scheme.builder == "gguf" or (self.checkpoint or "").lower().endswith(".gguf")

    @property
    def model_name(self) -> str:
        """The Hub id, or a folder's own name, so that keys travel between machines."""
        return portable_name(self.model)

    @property
    def build(self) -> str:
        """The quantization and `name`, which tell apart the variants of one engine and model."""
        return f"{self.quantization}+{self.name}" if self.name else self.quantization

    @property
    def is_reference(self) -> bool:
        return self.build == self.reference and not self.reference_engine

    @property
    def on_reference_engine(self) -> "Variant":
        """The same build on its reference's engine, without what suits only its own."""
        if not self.reference_engine:
            return self
        return replace(self, engine=self.reference_engine, args={}, env={}, python=None, gpus=None)

    @property
    def id(self) -> str:
        parts = (self.engine, self.model_name.rpartition("/")[2], self.quantization, self.name)
        return "-".join(_slug(part) for part in parts if part)

    @property
    def reference_id(self) -> str:
        quantization, _, name = self.reference.partition("+")
        return replace(self.on_reference_engine, quantization=quantization, name=name).id

    @property
    def folder(self) -> Path:
        """`ENGINE/MODEL`, where this variant's stored files go."""
        return Path(_slug(self.engine), _slug(self.model_name.replace("/", "--")))


def portable_name(source: str) -> str:
    return Path(source).name if Path(source).is_absolute() else source


def checkpoint_name(source: str) -> str:
    """The `name` of a variant whose checkpoint was given no label: the last part of its path."""
    return _slug(Path(source).name)


def _slug(text: str) -> str:
    return re.sub(r"[^\w.-]", "_", text)
