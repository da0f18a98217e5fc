"""What the two HTTP engines do alike, over either server dialect."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from typing import Protocol, TypeVar

from quantgate.config.sampling import Sampling
from quantgate.engines.protocol import Completion, Position, Served, Tokens, request_seeds
from quantgate.errors import EngineError

T = TypeVar("T")
R = TypeVar("R")
Request = tuple[Tokens, int]


class Api(Protocol):
    """A server's dialect. A request is a prompt and its seed."""

    # How many prompts one call may carry.
    batch_size: int

    def complete(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion]: ...

    def stream(self, request: Request, sampling: Sampling) -> Completion:
        """With `times` as the client saw them."""

    def score(
        self, pairs: Sequence[tuple[Tokens, Tokens]], top: int
    ) -> list[tuple[Position, ...]]: ...


class Driver:
    """Spreads work over threads, and puts the answers back in order."""

    def __init__(self, api: Api, progress: Callable[[int, int], None]) -> None:
        self._api, self._progress = api, progress

    def generate(
        self, prompts: Sequence[Tokens], sampling: Sampling, workers: int
    ) -> list[Completion]:
        requests = _requests(prompts, sampling)
        return self._batched(lambda batch: self._api.complete(batch, sampling), requests, workers)

    def score(
        self, prompts: Sequence[Tokens], answers: Sequence[Tokens], top: int, workers: int
    ) -> list[tuple[Position, ...]]:
        pairs = list(zip(prompts, answers, strict=True))
        return self._batched(lambda batch: self._api.score(batch, top), pairs, workers)

    def serve(self, prompts: Sequence[Tokens], sampling: Sampling, concurrency: int) -> Served:
        """Keep `concurrency` streams open. A failed one is counted, and not tried again."""
        errors: list[str] = []

        def one(request: Request) -> Completion | None:
            try:
                return self._api.stream(request, sampling)
            except EngineError as error:
                errors.append(str(error))
                if len(errors) >= concurrency:
                    raise  # A server that has gone would cost a time-out for each request left.
                return None

        start = time.process_time()
        answers: list[Completion | None] = []
        try:
            answers = self._map(one, _requests(prompts, sampling), concurrency, 1, len(prompts))
        except EngineError:
            if not errors:
                raise
        return Served([a for a in answers if a], errors, time.process_time() - start)

    def _batched(
        self, work: Callable[[Sequence[T]], list[R]], items: list[T], workers: int
    ) -> list[R]:
        size = self._api.batch_size
        batches = [items[at : at + size] for at in range(0, len(items), size)]
        return [
            r for answers in self._map(work, batches, workers, size, len(items)) for r in answers
        ]

    def _map(
        self, work: Callable[[T], R], items: Sequence[T], workers: int, size: int, total: int
    ) -> list[R]:
        pool = ThreadPoolExecutor(workers)
        try:
            futures = [pool.submit(work, item) for item in items]
            for done, future in enumerate(as_completed(futures), 1):
                future.result()
                self._progress(min(done * size, total), total)
            return [future.result() for future in futures]
        finally:
            pool.shutdown(wait=False, cancel_futures=True)


def _requests(prompts: Sequence[Tokens], sampling: Sampling) -> list[Request]:
    return list(zip(prompts, request_seeds(prompts, sampling.seed), strict=True))


@contextmanager
def expecting_shape(url: str) -> Iterator[None]:
    """Turn an answer that lacks a field, or has one of the wrong type, into a plain error."""
    try:
        yield
    except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
        raise EngineError(
            f"{url} answered in an unexpected shape ({type(error).__name__}: {error})"
        ) from None
