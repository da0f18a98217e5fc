"""Runs many requests on a server's completion API: as fast as it answers, or on a schedule."""

import resource
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Literal, NamedTuple, TypeVar

from quantgate.config.sampling import Sampling
from quantgate.engines.http import Client
from quantgate.engines.protocol import Completion, Position, Served, Tokens, Traffic, samplings
from quantgate.errors import EngineError
from quantgate.progress import StepProgress

T = TypeVar("T")
R = TypeVar("R")

_REPORT_SECONDS = 1.0
# After this many failed requests, a round with no `concurrency` sends no more.
_MOST_ERRORS = 8
# A stream with this many chunks for each token sends them singly. Some tokens have no text.
_ONE_BY_ONE = 0.8


class ApiRequest(NamedTuple):
    prompt: Tokens
    sampling: Sampling


class Api(ABC):
    """A server's completion API. Subclasses make one call; this class runs many, in order."""

    # How many prompts one call may carry.
    batch_size = 1
    # How it scores, in words, and the fields of `EngineInfo` that follow from that.
    scoring: str
    logprobs: Literal["full", "partial", "none"] = "full"
    beyond_top: Literal["any", "wide", "none"] = "none"
    scores_by_decoding = False

    def __init__(self, client: Client, url: str, workers: int, progress: StepProgress) -> None:
        self.url, self._workers = url, workers
        self._client, self._progress = client, progress
        # By thread, how much of its request is done.
        self._shares: dict[int, float] = {}

    def require_sampling(self, sampling: Sampling) -> None:  # noqa: B027
        """Raise `InputError` if the server would ignore one of these sampling fields."""

    def generate(
        self, prompts: Sequence[Tokens], sampling: Sampling, lengths: Sequence[int] = ()
    ) -> list[Completion]:
        self.require_sampling(sampling)
        requests = [*map(ApiRequest, prompts, samplings(prompts, sampling, lengths))]
        if lengths:  # A call has only one length.
            return self._map(self._complete, requests, 1, self._workers * self.batch_size)
        return self._map(self._complete, requests, self.batch_size, self._workers)

    def serve(self, traffic: Traffic) -> Served:
        """Stream each request when it is due. A failed one is counted, and not retried.

        In an open loop, a request's time starts when it was due, even if it went out later.
        """
        self.require_sampling(traffic.sampling)
        prompts, errors, lag = traffic.prompts, list[str](), 0.0
        requests = map(ApiRequest, prompts, samplings(prompts, traffic.sampling, traffic.lengths))
        # A dead server would cost a timeout for each remaining request.
        most_errors = traffic.concurrency or _MOST_ERRORS

        def stream(request: ApiRequest, due: float | None) -> list[Completion]:
            nonlocal lag
            if len(errors) >= most_errors:
                return []  # Its thread took it up before it could be cancelled.
            try:
                answer = self._stream(*request)
            except EngineError as error:
                errors.append(str(error))
                if len(errors) >= most_errors:
                    raise
                return []
            if due is None or not answer.times:
                return [answer]
            if not traffic.concurrency:  # Under a cap, it is meant to wait.
                lag = max(lag, answer.times[0] - due)
            return [replace(answer, times=(due, *answer.times[1:]))]

        _allow_connections(traffic.concurrency or len(prompts))
        answers = []
        busy, start = time.process_time(), time.perf_counter()
        with suppress(EngineError), self._pool(traffic.concurrency or len(prompts)) as submit:
            futures: list[Future[list[Completion]]] = []
            for number, request in enumerate(requests):
                due = start + traffic.arrivals[number] if traffic.arrivals else None
                while due and len(errors) < most_errors:
                    early = due - time.perf_counter()
                    if early <= 0:
                        break
                    time.sleep(min(early, _REPORT_SECONDS))
                    self._progress(float(sum(map(Future.done, futures))), len(prompts))
                futures.append(submit(stream, request, due))
            answers = self._results(futures, 1, len(prompts))
        return Served(answers, errors, time.process_time() - busy, lag)

    def each(self, work: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """Run `work` on each item, with as many at a time as there are workers."""
        return self._map(lambda one: [work(one[0])], items, 1, self._workers)

    @abstractmethod
    def score(
        self, prompts: Sequence[Tokens], answers: Sequence[Tokens], top: int
    ) -> list[tuple[Position, ...]]: ...

    @abstractmethod
    def _complete(self, requests: Sequence[ApiRequest]) -> list[Completion]: ...

    @abstractmethod
    def _stream(self, prompt: Tokens, sampling: Sampling) -> Completion:
        """One streamed completion, with `times` measured by the client."""

    def _under_way(self, share: float) -> None:
        """Says how much of this thread's request is done."""
        self._shares[threading.get_ident()] = share

    def _share_under_way(self) -> float:
        """How many requests' worth of those in flight is done, if the server can be asked."""
        return 0.0

    def _map(
        self, work: Callable[[Sequence[T]], list[R]], items: Sequence[T], size: int, workers: int
    ) -> list[R]:
        """Run `work` on batches of `size` items. The first error cancels those not yet begun."""
        with self._pool(workers) as submit:
            batches = (items[at : at + size] for at in range(0, len(items), size))
            return self._results([submit(work, batch) for batch in batches], size, len(items))

    @contextmanager
    def _pool(self, workers: int) -> Iterator[Callable[..., "Future[list[R]]"]]:
        def run(work: Callable[..., list[R]], *arguments: object) -> list[R]:
            try:
                return work(*arguments)
            finally:
                self._shares.pop(threading.get_ident(), None)

        pool = ThreadPoolExecutor(workers)
        try:
            yield lambda work, *arguments: pool.submit(run, work, *arguments)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _results(self, futures: Sequence["Future[list[R]]"], size: int, total: int) -> list[R]:
        """Wait for the results. Only real progress is reported, so a silent server times out."""
        pending, reported = set(futures), 0.0
        while pending:
            done, pending = wait(pending, _REPORT_SECONDS, FIRST_EXCEPTION)
            for future in done:
                future.result()
            reached: float = size * (len(futures) - len(pending))
            if pending:
                reached += sum(self._shares.copy().values()) or self._share_under_way()
            reached = float(min(reached, total))
            if reached != reported:
                reported = reached
                self._progress(reached, total)
        return [result for future in futures for result in future.result()]


def _allow_connections(count: int) -> None:
    """Raise the limit on open files: an overloaded server may keep over 1,024 requests waiting."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(count + 1024, hard)), hard))


def tokens_in_first(sizes: Sequence[int], tokens: int) -> int:
    """How many of a stream's tokens were in its first chunk, by each chunk's ids or characters."""
    if len(sizes) >= _ONE_BY_ONE * tokens or not sum(sizes):
        return 1
    return max(round(tokens * sizes[0] / sum(sizes)), 1)
