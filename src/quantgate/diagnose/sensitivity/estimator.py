"""The second-order estimate of each weight's KL, in a child process that holds the model.

Quantizing a weight changes its module's output by some error. The KL that this adds is half the
square of the error times the gradient at that output, where the gradient is of a random probe
whose covariance is the Fisher information of the model's predictions. One backward pass so serves
every weight and every candidate. No gradient of a weight is kept, and blocks are recomputed.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import psutil
import torch
from torch.utils.checkpoint import checkpoint
from transformers import AutoConfig

from quantgate.checkpoints import structure
from quantgate.config.variant import Variant
from quantgate.diagnose.sensitivity import sources
from quantgate.diagnose.sensitivity.protocol import (
    Effect,
    Form,
    Layout,
    ScoredText,
    Source,
    Weight,
    place_of,
)
from quantgate.engines.transformers.scoring import final_states, logits_of
from quantgate.errors import InputError
from quantgate.progress import StepProgress

# The logits that are held at a time: 32 MiB in fp32, and a few times that for their gradient.
_LOGITS = 8 * 1024 * 1024
# Beside the weights, a GPU needs room for one block's activations and one quantized matrix.
_GPU_HEADROOM = 1.25


class _Tap(torch.autograd.Function):
    """Shows the gradient at a module's output, with the module's inputs, to a callback."""

    @staticmethod
    def forward(context: Any, output: Any, callback: Callable[..., None], *inputs: Any) -> Any:
        context.callback = callback
        context.save_for_backward(*inputs)
        return output.clone()

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        inputs = context.saved_tensors
        context.callback(gradient, inputs)
        return gradient, None, *[None] * len(inputs)


class Estimator:
    def __init__(self, variant: Variant, folder: str, progress: StepProgress) -> None:
        self._progress = progress
        self._model = model = _load(variant, folder)
        sizes, modules = structure.block_weights(model), dict(model.named_modules())
        if not sizes:
            raise InputError(f"{type(model).__name__} has no decoder blocks to quantize")
        left_alone = structure.left_alone(model, variant.recipe.ignore)
        self._weights = [*_weights_of(model, {name: modules[name] for name in sizes}, left_alone)]
        biases = sum(
            parameter.numel()
            for name in sizes
            for key, parameter in modules[name].named_parameters(recurse=False)
            if parameter.ndim == 1 or "bias" in key
        )
        self._layout = Layout(self._weights, sum(sizes.values()), biases, left_alone)
        for block in {"{}.{}".format(*place_of(name)[:2]) for name in sizes} & modules.keys():
            forward = modules[block].forward
            modules[block].forward = partial(checkpoint, forward, use_reentrant=False)
        self._opened: dict[Source, sources.Reader] = {}

    def layout(self) -> Layout:
        return self._layout

    def measure(
        self, texts: Sequence[ScoredText], seed: int, given: Sequence[Source]
    ) -> list[Effect]:
        """Estimate each weight's KL in each form of the sources, summed over the scored tokens."""
        self._opened = {
            one: self._opened.get(one) or sources.reader(one, self._model) for one in given
        }
        totals: Counter[tuple[str, Form]] = Counter()
        by_module = defaultdict(list)
        for weight in self._weights:
            by_module[weight.module].append(weight)
        done = 0

        def add(name: str, keys: Sequence[str], gradient: Any, inputs: Any) -> None:
            nonlocal done
            module = self._model.get_submodule(name)
            # The keyword arguments come last.
            count = len(inputs) - len(keys)
            args, kwargs = inputs[:count], dict(zip(keys, inputs[count:], strict=True))
            for weight in by_module[name]:
                for form, error in self._output_errors(weight, module, args, kwargs):
                    products = (gradient.float() * error.float()).sum(-1)
                    totals[weight.name, form] += 0.5 * products.square().sum().item()
            done += 1
            self._progress(min(done / len(by_module), 1.0), 1)

        def tap(name: str, module: Any, args: Any, kwargs: Any, output: Any) -> Any:
            if not (torch.is_grad_enabled() and getattr(output, "requires_grad", False)):
                return None
            callback = partial(add, name, [*kwargs])
            return _Tap.apply(output, callback, *args, *kwargs.values())  # type: ignore[no-untyped-call]

        with ExitStack() as hooks, torch.enable_grad():
            for name in by_module:
                module = self._model.get_submodule(name)
                hook = module.register_forward_hook(partial(tap, name), with_kwargs=True)
                hooks.enter_context(hook)
            hidden = self._final_hidden_states(texts)
            hidden.backward(self._probe_gradient(hidden.detach(), seed))
        return [Effect(name, form, kl) for (name, form), kl in totals.items()]

    def _final_hidden_states(self, texts: Sequence[ScoredText]) -> Any:
        """The head's inputs at the positions that predict the scored tokens."""
        contexts = [text.tokens[:-1] for text in texts]
        counts = [len(text.tokens) - text.start for text in texts]
        with self._model.get_input_embeddings().register_forward_hook(
            lambda _, __, output: output.requires_grad_().clone()
        ):
            return final_states(self._model, contexts, counts, limit=1)[0]

    def _probe_gradient(self, hidden: Any, seed: int) -> Any:
        """The gradient of a sum of ±2√p over the whole vocabulary."""
        generator, parts = torch.Generator().manual_seed(seed), []
        rows = max(1, _LOGITS // self._model.config.get_text_config().vocab_size)
        for some in hidden.split(rows):
            some = some.clone().requires_grad_()
            logprobs = logits_of(self._model, some).float().log_softmax(-1)
            roots = (logprobs / 2).exp()
            signs = 2 * torch.randint(2, roots.shape, generator=generator) - 1
            parts += torch.autograd.grad((2 * roots * signs.to(roots.device)).sum(), some)
        return torch.cat(parts)

    def _output_errors(
        self, weight: Weight, module: Any, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Iterator[tuple[Form, Any]]:
        key = "weight" if weight.name == weight.module else weight.name.rpartition(".")[2]
        original = structure.as_rows(module, getattr(module, key))
        exact = module(*args, **kwargs) if key != "weight" else None
        forms = {reader.form(weight): reader for reader in self._opened.values()}
        for form, reader in forms.items():
            values = None if form is None else reader.values(weight, original)
            if form is None or values is None:
                continue
            if exact is None:
                yield form, args[0] @ (values - original).to(args[0].dtype).T
            else:
                changed = {key: structure.as_rows(module, values.to(original.dtype)).contiguous()}
                yield form, torch.func.functional_call(module, changed, (*args,), kwargs) - exact


def _load(variant: Variant, folder: str) -> Any:
    """Load the model, on the GPUs if it fits. A CPU uses fp32 if memory allows: it is faster."""
    trust = variant.trust_remote_code
    config = AutoConfig.from_pretrained(folder, trust_remote_code=trust)
    count = sum(p.numel() for p in structure.skeleton(config, trust).parameters())
    free = sum(torch.cuda.mem_get_info(n)[0] for n in range(torch.cuda.device_count()))
    is_on_gpu = variant.args.get("device") != "cpu" and 2 * count * _GPU_HEADROOM < free
    host = psutil.virtual_memory().available
    if not is_on_gpu and 2 * count > host:
        raise InputError(
            f"the unquantized model takes {2 * count / 2**30:.0f} GiB, and the GPUs have "
            f"{free / 2**30:.0f} GiB free and the host {host / 2**30:.0f} GiB"
        )
    is_wide = not is_on_gpu and 4 * count < host / 2
    model = structure.model_class(config).from_pretrained(
        folder,
        trust_remote_code=trust,
        dtype=torch.float32 if is_wide else torch.bfloat16,
        device_map="auto" if is_on_gpu else "cpu",
    )
    return model.eval().requires_grad_(False)


def _weights_of(model: Any, modules: dict[str, Any], left_alone: Sequence[str]) -> Iterator[Weight]:
    banks = [name for name, module in model.named_modules() if structure.is_expert_bank(module)]
    banks = [name for name in banks if place_of(name)[0]]  # A list of blocks is no bank.
    groups = _sharing_an_input(model, modules)
    for name, module in modules.items():
        bank = next((one for one in banks if f"{name}.".startswith(f"{one}.")), "")
        is_free = name not in left_alone and bank not in left_alone
        for key, parameter in module.named_parameters(recurse=False):
            if structure.is_matrix(module, key):
                width = structure.as_rows(module, parameter).shape[-1]
                yield Weight(
                    name=name if key == "weight" else f"{name}.{key}",
                    rows=parameter.numel() // width,
                    width=width,
                    group=bank or groups.get(name, name),
                    module=name,
                    bank=bank,
                    is_quantizable=is_free and bool(bank or isinstance(module, torch.nn.Linear)),
                )


def _sharing_an_input(model: Any, modules: dict[str, Any]) -> dict[str, str]:
    """By module, the first of its siblings that reads the same tensor. Engines fuse those."""
    first: dict[tuple[str, int], str] = {}
    # The inputs are kept, so that no address is used twice.
    groups, kept = {}, []

    def see(name: str, _: Any, inputs: tuple[Any, ...]) -> None:
        kept.append(inputs[0])
        groups[name] = first.setdefault((name.rpartition(".")[0], inputs[0].data_ptr()), name)

    with ExitStack() as hooks, torch.no_grad():
        for name, module in modules.items():
            if isinstance(module, torch.nn.Linear):
                hooks.enter_context(module.register_forward_pre_hook(partial(see, name)))
        model(torch.tensor([[3, 4, 5]], device=model.device), use_cache=False)
    return groups
