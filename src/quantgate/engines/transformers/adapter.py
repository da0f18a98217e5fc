"""Hugging Face transformers, on CPU or CUDA."""

import platform
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from transformers import AutoTokenizer, GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from quantgate.checkpoints.builders import rounded
from quantgate.checkpoints.declared import declared_format
from quantgate.config.grids import Peer, Rung
from quantgate.config.sampling import Sampling
from quantgate.config.variant import Variant
from quantgate.data.image_tokens import images_of
from quantgate.engines import host, torch_facts
from quantgate.engines.blocks import Blocks
from quantgate.engines.protocol import (
    Completion,
    EngineInfo,
    Launch,
    Load,
    Memory,
    Position,
    RawTrace,
    Tokens,
    Wanted,
    samplings,
)
from quantgate.engines.transformers import layers, loading, scoring
from quantgate.engines.transformers.batching import (
    Batching,
    grouping_queries,
    reporting_layers,
    sharing_prefixes,
)
from quantgate.engines.transformers.decoding import Decoder
from quantgate.engines.transformers.images import ImageInputs
from quantgate.engines.transformers.lora import add_lora, without_lora_layers
from quantgate.engines.transformers.rounding import rounding
from quantgate.errors import Unsupported
from quantgate.progress import StepProgress, ignore_steps

# With fewer input rows, converting the weights to fp32 costs more than it saves.
_MIN_UPCAST_ROWS, _MIN_ATTENTION_ROWS = 9, 1024
_CPU_BATCH_TOKENS = 4096


class TransformersAdapter:
    @staticmethod
    def require(variant: Variant) -> None:
        if variant.is_gguf:
            raise Unsupported(f"{variant.build} is in GGUF: use the llamacpp engine")

    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        args = launch.variant.args
        if "threads" in args:
            torch.set_num_threads(args["threads"])
        self._model, self._layers = loading.load_model(launch)
        if launch.lora:
            add_lora(self._model, launch.lora)
        found = {parameter.device for parameter in self._model.parameters()}
        self._is_offloaded = any(device.type == "meta" for device in found)
        gpus = sorted((device for device in found if device.type == "cuda"), key=str)
        self._devices = gpus or [scoring.input_device(self._model)]
        self._batch_size: int = args.get("batch_size", 8 if self._devices[0].type == "cpu" else 32)
        self._upcast: bool = args.get("upcast", _emulates_16_bits(self._devices[0]))
        self._timed = False
        self._images = ImageInputs(self._model, launch)
        self._rounded_like: Rung | Peer | None = None
        self._weight_bytes: int | None = None
        if args.get("sparse_kernels") and launch.variant.quantization == "sparse24":
            self._use_sparse_kernels()
        # Weights are repacked or expanded on first use. That is load time, not part of a round.
        with torch.no_grad():
            self._model(scoring.padded(self._model, [(0, 0)]))

    def describe(self) -> EngineInfo:
        found = torch_facts.summarize(self._layers, layers.kv_cache_type(self._model))
        method = declared_format(Path(self._launch.weights)).method
        if found["quantization"] in ("nf4", "int8"):
            method = "bitsandbytes"
        libraries = ["torch", "transformers", *filter(None, [method, self._launch.lora and "peft"])]
        config = self._model.config
        return EngineInfo(
            versions=host.versions(*libraries),
            device_type=self._devices[0].type,
            device=torch_facts.device_name(self._devices),
            dtype=torch_facts.dtype_name(self._model.dtype),
            **found,
            weight_bytes=self._weight_bytes or layers.weight_bytes(self._model),
            max_length=getattr(config.get_text_config(), "max_position_embeddings", None),
            batch_size=self._batch_size,
            beyond_top="any",
            traces=True,
            settings={
                "batch_size": str(self._batch_size),
                "threads": str(torch.get_num_threads()),
                "attention": str(config._attn_implementation),
                "upcast": str(self._upcast).lower(),
                **({"offloaded": "true"} if self._is_offloaded else {}),
            },
        )

    def expect(self, load: Load | None) -> None:
        self._timed = load is not None

    def generate(
        self, prompts: Sequence[Tokens], sampling: Sampling, lengths: Sequence[int] = ()
    ) -> list[Completion]:
        each = samplings(prompts, sampling, lengths)
        done: dict[int, Completion] = {}
        plain, alone = _by_images(prompts)
        batches = self._batching.split([len(prompts[at]) + sampling.max_tokens for at in plain])
        for indices in [
            *([plain[at] for at in batch] for batch in batches),
            *([at] for at in alone),
        ]:

            def report(share: float, size: int = len(indices)) -> None:
                self._launch.progress(len(done) + share * size, len(prompts))

            answers = self._generate_batch(
                [prompts[index] for index in indices], [each[index] for index in indices], report
            )
            done.update(zip(indices, answers, strict=True))
        return [done[index] for index in range(len(prompts))]

    def score(
        self,
        prompts: Sequence[Tokens],
        answers: Sequence[Tokens],
        top: int,
        wanted: Sequence[Wanted] = (),
    ) -> list[tuple[Position, ...]]:
        plain, alone = _by_images(prompts)
        found: dict[int, tuple[Position, ...]] = {}

        def scored(places: list[int], texts: list[Tokens], progress: StepProgress) -> None:
            asked = [wanted[at] for at in places] if wanted else ()
            forced, batching = [answers[at] for at in places], self._batching
            rows = scoring.score(self._model, texts, forced, top, batching, progress, asked)
            found.update(zip(places, rows, strict=True))

        with torch.no_grad(), self._kernels():
            scored(plain, [prompts[at] for at in plain], self._launch.progress)
            for at in alone:
                with self._images.shown(prompts[at]) as text, self._reusing(prompts[at]):
                    scored([at], [text], ignore_steps)
                self._launch.progress(len(found), len(prompts))
        return [found[at] for at in range(len(prompts))]

    def trace(
        self, texts: Sequence[Tokens], places: Sequence[Sequence[int]], dither: int
    ) -> RawTrace:
        if not any(map(images_of, texts)):
            return self._trace(texts, places, dither, with_towers=False)
        found: RawTrace = {}
        for done, (text, some) in enumerate(zip(texts, places, strict=True), 1):
            with self._images.shown(text) as expanded:
                moved = [place + len(expanded) - len(text) for place in some]
                for name, rows in self._trace([expanded], [moved], dither, True).items():
                    found[name] = found.get(name, []) + rows
            self._launch.progress(done, len(texts))
        return found

    def _trace(
        self,
        texts: Sequence[Tokens],
        places: Sequence[Sequence[int]],
        dither: int,
        with_towers: bool,
    ) -> RawTrace:
        model, length, blocks = self._model, max(map(len, texts)), self._blocks
        rows = [at * length + place for at, some in enumerate(places) for place in some]
        width = model.config.get_text_config().hidden_size
        head = model.get_output_embeddings()
        with (
            torch.no_grad(),
            self._kernels(),
            blocks.recording(width, dither, with_towers) as found,
            head.register_forward_pre_hook(lambda _, inputs: (inputs[0][:, :1],)),
        ):
            model(scoring.padded(model, texts), use_cache=False)
        trace = blocks.take_tower_rows(found, len(rows))
        # A block that is shared among layers runs several times. Its last run has seen the most.
        whole = {name: runs[-1] for name, runs in found.items()}
        trace |= {n: t[rows].tolist() for n, t in whole.items() if len(t) == length * len(texts)}
        return trace | {name: [] for name in blocks.by_name if name not in trace}

    def round_like(self, like: Rung | Peer | None) -> None:
        """From now on, compute as this plain rounding of the model. None ends that."""
        self._rounded_like = like

    def scale_block(self, name: str, factor: float) -> None:
        self._blocks.scale(name, factor)

    def peak_memory(self) -> int | None:
        return torch_facts.take_peak_memory(self._devices)

    def gpu_memory(self) -> list[Memory]:
        return torch_facts.gpu_memory(self._devices)

    @property
    def _blocks(self) -> Blocks:
        return Blocks(self._model, self._model.get_decoder())

    @property
    def _batching(self) -> Batching:
        """A CPU has memory to spare, and may dequantize all the weights again at each step."""
        may_grow = self._devices[0].type == "cpu" and "batch_size" not in self._launch.variant.args
        return Batching(self._batch_size, _CPU_BATCH_TOKENS if may_grow and not self._timed else 0)

    def _reusing(self, prompt: Tokens) -> AbstractContextManager[None]:
        return nullcontext() if self._timed else self._images.reusing_features(prompt)

    @contextmanager
    def _kernels(self) -> Iterator[None]:
        """Timed rounds run on the kernels that transformers itself would use."""
        with ExitStack() as changes:
            if self._upcast and not self._timed:
                changes.enter_context(_upcast_products())
            if self._devices[0].type == "cpu" and not self._timed:
                changes.enter_context(grouping_queries())
            if self._rounded_like:
                ignore = self._launch.variant.recipe.ignore
                with without_lora_layers(self._model):
                    changes.enter_context(rounding(self._model, self._rounded_like, ignore))
            yield

    def _use_sparse_kernels(self) -> None:
        dense_bytes, before = layers.weight_bytes(self._model), torch.cuda.memory_allocated()
        loading.use_sparse_kernels(self._model)
        # A semi-structured tensor reports its dense size, so the allocator is asked.
        self._weight_bytes = dense_bytes + torch.cuda.memory_allocated() - before
        self._layers = [
            replace(layer, kernels="sparse") if layer.scheme.weights == "sparse24" else layer
            for layer in self._layers
        ]

    def _generate_batch(
        self, prompts: list[Tokens], each: list[Sampling], report: Callable[[float], None]
    ) -> list[Completion]:
        # A prompt with images is in a batch of its own.
        reusing, (first, images) = self._reusing(prompts[0]), self._images.of(prompts[0])
        prompts = [first, *prompts[1:]]
        model, width = self._model, max(map(len, prompts))
        steps = max(sampling.max_tokens for sampling in each)
        pads = [[0] * (width - len(prompt)) for prompt in prompts]
        input_ids = [[*pad, *prompt] for pad, prompt in zip(pads, prompts, strict=True)]
        mask = [pad + [1] * (width - len(pad)) for pad in pads]
        prefill = ExitStack()

        def on_step(step: int) -> None:
            prefill.close()
            report((width + step) / (width + steps))

        with self._kernels(), reusing, prefill:
            if not self._timed:
                share = width / (width + steps)
                prefill.enter_context(reporting_layers(model, lambda done: report(done * share)))
                prefill.enter_context(sharing_prefixes(model, prompts, pad_left=True))
            decoder = Decoder(prompts, each, self._end_rule(each[0]), on_step)
            model.generate(
                input_ids=torch.tensor(input_ids, device=scoring.input_device(model)),
                attention_mask=torch.tensor(mask, device=scoring.input_device(model)),
                generation_config=GenerationConfig(
                    max_new_tokens=steps, do_sample=False, use_cache=True, pad_token_id=0
                ),
                logits_processor=LogitsProcessorList([decoder.choose]),
                stopping_criteria=StoppingCriteriaList([decoder.finished]),
                **images,
            )
        return decoder.completions()

    def _end_rule(self, sampling: Sampling) -> Callable[[list[int]], bool]:
        end_ids = () if sampling.ignore_eos else self._launch.end_ids
        # A token is at least one byte, so this many tokens hold any stop string that just ended.
        window = max((len(stop.encode()) for stop in sampling.stop), default=0) + 1

        def has_ended(tokens: list[int]) -> bool:
            if tokens[-1] in end_ids or not sampling.stop:
                return tokens[-1] in end_ids
            tail = self._tokenizer.decode(tokens[-window:], clean_up_tokenization_spaces=False)
            return any(stop in tail for stop in sampling.stop)

        return has_ended

    @cached_property
    def _tokenizer(self) -> Any:
        trust = self._launch.variant.trust_remote_code
        return AutoTokenizer.from_pretrained(self._launch.tokenizer, trust_remote_code=trust)


class CoarseKeysAdapter(TransformersAdapter):
    """For the self-test: rounds attention keys to 4 bits in decoding, but not in prefill."""

    # How many tokens of each answer keep exact keys.
    exact_tokens = 0

    def __init__(self, launch: Launch) -> None:
        super().__init__(launch)
        keys = [module for name, module in self._model.named_modules() if name.endswith(".k_proj")]
        if not keys:
            raise Unsupported("the model has no k_proj layers")
        self._steps = dict.fromkeys(keys, 0)
        for module in keys:
            module.register_forward_hook(self._coarsen)

    def _coarsen(self, module: Any, inputs: object, keys: Any) -> Any:
        self._steps[module] = self._steps[module] + 1 if keys.shape[1] == 1 else 0
        is_coarse = self._steps[module] > self.exact_tokens
        return rounded(keys.float(), 4).to(keys.dtype) if is_coarse else keys


class LateCoarseKeysAdapter(CoarseKeysAdapter):
    exact_tokens = 128


def _by_images(prompts: Sequence[Tokens]) -> tuple[list[int], list[int]]:
    """The indices of the prompts with no images, and of the others."""
    every = range(len(prompts))
    alone = [at for at in every if images_of(prompts[at])]
    return sorted({*every} - {*alone}), alone


def _emulates_16_bits(device: torch.device) -> bool:
    on_x86 = device.type == "cpu" and platform.machine() in ("x86_64", "AMD64")
    return on_x86 and not torch.cpu._is_avx512_bf16_supported()


@contextmanager
def _upcast_products() -> Iterator[None]:
    """Multiply matrices in fp32, which is faster on CPUs that emulate 16-bit arithmetic.

    The 16-bit kernels accumulate in fp32 too, so only the order of the sums changes.
    """

    def upcast(original: Any, least_rows: int) -> Any:
        def product(input: Any, *rest: Any, **more: Any) -> Any:
            is_narrow = input.dtype in (torch.bfloat16, torch.float16)
            if more or not is_narrow or input.numel() < least_rows * input.shape[-1]:
                return original(input, *rest, **more)
            wide = (one.float() if torch.is_tensor(one) else one for one in (input, *rest))
            return original(*wide).to(input.dtype)

        return product

    functional = torch.nn.functional
    with (
        patch.object(functional, "linear", upcast(functional.linear, _MIN_UPCAST_ROWS)),
        # A vision tower spends most of its time in these: its patches, and eager attention.
        patch.object(functional, "conv2d", upcast(functional.conv2d, _MIN_UPCAST_ROWS)),
        patch.object(torch, "matmul", upcast(torch.matmul, _MIN_ATTENTION_ROWS)),
    ):
        yield
