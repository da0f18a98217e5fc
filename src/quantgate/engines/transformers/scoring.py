"""Teacher-forced scoring, in slices that bound the memory taken by logits."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from quantgate.engines.protocol import Position, Tokens
from quantgate.engines.transformers.decoding import positions

# 128 MiB in fp32: 223 positions of a 150,000-token vocabulary.
MAX_LOGITS = 32 * 1024 * 1024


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
    batch_size: int,
    progress: Callable[[int, int], None],
) -> list[tuple[Position, ...]]:
    limit = max(1, MAX_LOGITS // model.config.get_text_config().vocab_size)
    pieces = [
        _Piece(request, (prompt + answer[: at + limit])[:-1], answer[at : at + limit])
        for request, (prompt, answer) in enumerate(zip(prompts, answers, strict=True))
        for at in range(0, len(answer), limit)
    ]
    # By length, to pad little. That also keeps the pieces of one answer in order.
    pieces.sort(key=lambda piece: len(piece.context))
    scored: list[list[Position]] = [[] for _ in prompts]
    done = 0
    for batch in _batches(pieces, batch_size, limit):
        found = iter(_forward(model, batch, top))
        for piece in batch:
            scored[piece.request] += [next(found) for _ in piece.targets]
        done += len(batch)
        progress(done, len(pieces))
    return [tuple(rows) for rows in scored]


def _batches(pieces: list[_Piece], size: int, limit: int) -> Iterator[list[_Piece]]:
    batch: list[_Piece] = []
    for piece in pieces:
        if len(batch) == size or sum(len(p.targets) for p in [*batch, piece]) > limit:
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
    with head.register_forward_pre_hook(lambda _, inputs: (inputs[0][rows, columns][None],)):
        logits = model(torch.tensor(input_ids, device=model.device), use_cache=False).logits[0]
    targets = [token for piece in batch for token in piece.targets]
    return positions(logits, torch.tensor(targets, device=logits.device), top)
