"""Teacher-forced scoring, in slices that bound the memory taken by logits."""

from collections.abc import Sequence
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

import torch

from quantgate.engines.protocol import Position, Tokens, fill_batches
from quantgate.engines.transformers.batching import Batching, reporting_layers, sharing_prefixes
from quantgate.engines.transformers.decoding import positions
from quantgate.progress import StepProgress

# 128 MiB in fp32: 223 positions of a 150,000-token vocabulary.
MAX_LOGITS = 32 * 1024 * 1024
_CPU_ROWS = 16


class _Request(NamedTuple):
    """An answer, whose tokens the last positions of `context` predict."""

    number: int
    context: Tokens
    targets: Tokens


def score(
    model: Any,
    prompts: Sequence[Tokens],
    answers: Sequence[Tokens],
    top: int,
    batching: Batching,
    progress: StepProgress,
) -> list[tuple[Position, ...]]:
    """Teacher-force each answer: the `top` likeliest tokens at each of its positions."""
    limit = max(1, MAX_LOGITS // model.config.get_text_config().vocab_size)
    requests = [
        _Request(number, (prompt + answer)[:-1], answer)
        for number, (prompt, answer) in enumerate(zip(prompts, answers, strict=True))
        if answer
    ]
    # By length, to pad little, and so that one prompt's answers meet.
    requests.sort(key=lambda r: (len(prompts[r.number]), prompts[r.number]))

    def fits(batch: list[_Request]) -> bool:
        has_room = sum(len(request.targets) for request in batch) <= limit
        return has_room and batching.takes([len(request.context) for request in batch])

    scored: list[tuple[Position, ...]] = [() for _ in prompts]
    total, done, size = sum(len(request.context) for request in requests), 0, 0
    for batch in fill_batches(requests, fits):
        size = sum(len(request.context) for request in batch)
        contexts = [request.context for request in batch]
        counts = [len(request.targets) for request in batch]
        with (
            reporting_layers(model, lambda share: progress(done + share * size, total)),  # noqa: B023
            sharing_prefixes(model, contexts, pad_left=False),
        ):
            hidden, logits = final_states(model, contexts, counts, limit)
        targets = torch.tensor([token for request in batch for token in request.targets])
        slices = chain([logits], map(partial(logits_of, model), torch.split(hidden, limit)[1:]))
        found = chain.from_iterable(
            map(partial(_positions, top=top), slices, torch.split(targets, limit))
        )
        for request in batch:
            scored[request.number] = tuple(islice(found, len(request.targets)))
        done += size
    return scored


def padded(model: Any, texts: Sequence[Tokens]) -> torch.Tensor:
    """Input ids. Padding on the right needs no mask: a causal model never looks ahead."""
    width = max(map(len, texts))
    ids = [[*text, *[0] * (width - len(text))] for text in texts]
    return torch.tensor(ids, device=model.device)


def final_states(
    model: Any, texts: Sequence[Tokens], counts: Sequence[int], limit: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """The head's inputs at each text's last `counts` positions, and the first `limit` logits."""
    rows = [row for row, count in enumerate(counts) for _ in range(count)]
    columns = [
        column
        for text, count in zip(texts, counts, strict=True)
        for column in range(len(text) - count, len(text))
    ]
    found: list[torch.Tensor] = []

    def first_slice(_: Any, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor]:
        found.append(inputs[0][rows, columns])
        return (found[0][None, :limit].detach(),)

    # Only the wanted hidden states reach the head. Unlike calling the head by hand, this keeps
    # whatever the model does to its logits afterwards, such as scaling or soft-capping.
    with model.get_output_embeddings().register_forward_pre_hook(first_slice):
        logits = model(padded(model, texts), use_cache=False).logits[0]
    return found[0], logits


def logits_of(model: Any, hidden: torch.Tensor) -> torch.Tensor:
    """Turn final hidden states into logits, with any scaling or soft-capping of the model's."""
    with model.get_output_embeddings().register_forward_pre_hook(lambda *_: (hidden[None],)):
        token = torch.tensor([[0]], device=model.device)
        logits: torch.Tensor = model(token, use_cache=False).logits
    return logits[0]


def _positions(logits: torch.Tensor, targets: torch.Tensor, top: int) -> list[Position]:
    # On a CPU, a few rows at a time stay in its cache.
    size = _CPU_ROWS if logits.is_cpu else len(targets)
    targets = targets.to(logits.device)
    slices = zip(torch.split(logits, size), torch.split(targets, size), strict=True)
    return [position for some, tokens in slices for position in positions(some, tokens, top)]
