"""Teacher-forced scoring, in slices that bound the memory taken by logits."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from quantgate.engines.protocol import Position, Tokens
from quantgate.engines.transformers.batching import Batching, reporting_layers, sharing_prefixes
from quantgate.engines.transformers.decoding import positions
from quantgate.progress import Steps

# 128 MiB in fp32: 223 positions of a 150,000-token vocabulary.
MAX_LOGITS = 32 * 1024 * 1024
_CPU_ROWS = 16


class _Piece(NamedTuple):
    """A run of one answer's tokens, which the last positions of `context` predict."""

    request: int
    context: Tokens
    targets: Tokens


def score(
    model: Any,
    prompts: Sequence[Tokens],
    answers: Sequence[Tokens],
    top: int,
    batching: Batching,
    progress: Steps,
) -> list[tuple[Position, ...]]:
    limit = max(1, MAX_LOGITS // model.config.get_text_config().vocab_size)
    pieces = [
        _Piece(request, (prompt + answer[: at + limit])[:-1], answer[at : at + limit])
        for request, (prompt, answer) in enumerate(zip(prompts, answers, strict=True))
        for at in range(0, len(answer), limit)
    ]
    # By length, to pad little. One answer's pieces stay in order, and one prompt's answers meet.
    pieces.sort(key=lambda p: (len(p.context) - len(p.targets), prompts[p.request]))
    scored: list[list[Position]] = [[] for _ in prompts]
    total, done, size = sum(len(piece.context) for piece in pieces), 0, 0
    with reporting_layers(model, lambda share: progress(done + share * size, total)):
        for batch in _batches(pieces, batching, limit):
            size = sum(len(piece.context) for piece in batch)
            found = iter(_forward(model, batch, top))
            for piece in batch:
                scored[piece.request] += [next(found) for _ in piece.targets]
            done += size
    return [tuple(rows) for rows in scored]


def _batches(pieces: list[_Piece], batching: Batching, limit: int) -> Iterator[list[_Piece]]:
    batch: list[_Piece] = []
    for piece in pieces:
        grown = [*batch, piece]
        has_room = sum(len(p.targets) for p in grown) <= limit
        if not (has_room and batching.takes([len(p.context) for p in grown])):
            yield batch
            batch = []
        batch.append(piece)
    if batch:
        yield batch


def _forward(model: Any, batch: list[_Piece], top: int) -> list[Position]:
    width = max(len(piece.context) for piece in batch)
    # Padding on the right needs no mask: a causal model never looks ahead.
    input_ids = [[*piece.context, *[0] * (width - len(piece.context))] for piece in batch]
    rows = [row for row, piece in enumerate(batch) for _ in piece.targets]
    columns = [
        column
        for piece in batch
        for column in range(len(piece.context) - len(piece.targets), len(piece.context))
    ]
    # Only the wanted hidden states reach the head. Unlike calling the head by hand, this keeps
    # whatever the model does to its logits afterwards, such as scaling or soft-capping.
    head = model.get_output_embeddings()
    with (
        head.register_forward_pre_hook(lambda _, inputs: (inputs[0][rows, columns][None],)),
        sharing_prefixes(model, [piece.context for piece in batch], pad_left=False),
    ):
        logits = model(torch.tensor(input_ids, device=model.device), use_cache=False).logits[0]
    targets = torch.tensor([t for piece in batch for t in piece.targets], device=logits.device)
    # On a CPU, a few rows at a time stay in its cache.
    size = _CPU_ROWS if logits.is_cpu else len(targets)
    slices = zip(torch.split(logits, size), torch.split(targets, size), strict=True)
    return [position for some, tokens in slices for position in positions(some, tokens, top)]
