"""Teacher-forced scoring, in slices that bound the memory taken by logits."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

import torch

from quantgate.engines.protocol import Position, Tokens, Wanted, fill_batches, tail_quantiles
from quantgate.engines.transformers.batching import Batching, reporting_layers, sharing_prefixes
from quantgate.engines.transformers.decoding import listed
from quantgate.progress import StepProgress

# 128 MiB in fp32: 223 positions of a 150,000-token vocabulary.
MAX_LOGITS = 32 * 1024 * 1024
_CPU_ROWS = 16


class _Request(NamedTuple):
    """An answer, whose tokens the last positions of `context` predict."""

    number: int
    context: Tokens
    targets: Tokens


class _Row(NamedTuple):
    """A position to score, and the further tokens to look up there, or else where to draw them."""

    token: int
    wanted: Sequence[int] = ()
    quantiles: Sequence[float] = ()


def score(
    model: Any,
    prompts: Sequence[Tokens],
    answers: Sequence[Tokens],
    top: int,
    batching: Batching,
    progress: StepProgress,
    wanted: Sequence[Wanted] = (),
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
        rows = [row for r in batch for row in _rows(r.targets, wanted[r.number] if wanted else ())]
        slices = chain([logits], map(partial(logits_of, model), torch.split(hidden, limit)[1:]))
        parts = (rows[at : at + limit] for at in range(0, len(rows), limit))
        found = chain.from_iterable(map(partial(_positions, top=top), slices, parts))
        for request in batch:
            scored[request.number] = tuple(islice(found, len(request.targets)))
        done += size
    return scored


def input_device(model: Any) -> torch.device:
    """Where inputs go. An offloaded model has no device of its own, and moves them itself."""
    return torch.device("cpu" if model.device.type == "meta" else model.device)


def padded(model: Any, texts: Sequence[Tokens]) -> torch.Tensor:
    """Input ids. Padding on the right needs no mask: a causal model never looks ahead."""
    width = max(map(len, texts))
    ids = [[*text, *[0] * (width - len(text))] for text in texts]
    return torch.tensor(ids, device=input_device(model))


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
        token = torch.tensor([[0]], device=input_device(model))
        logits: torch.Tensor = model(token, use_cache=False).logits
    return logits[0]


def _rows(tokens: Tokens, wanted: Wanted) -> list[_Row]:
    if wanted is None:
        return [_Row(token, (), tail_quantiles(token, at)) for at, token in enumerate(tokens)]
    return [_Row(token, wanted[at] if wanted else ()) for at, token in enumerate(tokens)]


def _positions(logits: torch.Tensor, rows: Sequence[_Row], top: int) -> list[Position]:
    # On a CPU, a few rows at a time stay in its cache.
    size = _CPU_ROWS if logits.is_cpu else len(rows)
    found = []
    for at in range(0, len(rows), size):
        logprobs, some = logits[at : at + size].float().log_softmax(-1), rows[at : at + size]
        tokens = torch.tensor([row.token for row in some], device=logits.device)
        plain = listed(logprobs, tokens, top)
        found += _with_others(plain, logprobs, some) if any(any(r[1:]) for r in some) else plain
    return found


def _with_others(
    plain: Sequence[Position], logprobs: torch.Tensor, rows: Sequence[_Row]
) -> list[Position]:
    ids = [
        _drawn(own, position, row.quantiles) if row.quantiles else [*row.wanted]
        for own, position, row in zip(logprobs, plain, rows, strict=True)
    ]
    width = max(map(len, ids))
    index = torch.tensor([some + [0] * (width - len(some)) for some in ids], dtype=torch.long)
    # The reference's engine may have padded the vocabulary.
    values = logprobs.gather(-1, index.clamp(max=logprobs.shape[-1] - 1).to(logprobs.device))
    return [
        replace(position, others=tuple(zip(some, found, strict=False)))
        for position, some, found in zip(plain, ids, values.tolist(), strict=True)
    ]


def _drawn(logprobs: torch.Tensor, position: Position, quantiles: Sequence[float]) -> list[int]:
    """The tokens at these quantiles of the distribution, with its top tokens left out."""
    shares = logprobs.double().exp()
    shares[[token for token, _ in position.top]] = 0
    totals = shares.cumsum(0)
    if not totals[-1] > 0:
        return []
    return list(torch.searchsorted(totals, totals[-1] * totals.new_tensor(quantiles)).tolist())
