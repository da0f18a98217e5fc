"""The HTTP client of the server engines, with bounded retries and errors that name the cause."""

import json
import math
import re
import shlex
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar

import httpx
import tenacity
from httpx_sse import EventSource

from quantgate.errors import EngineError
from quantgate.masking import HIDDEN, as_echoed, hidden, mask, remember

T = TypeVar("T")
_MAX_WAIT = 60.0
_BACKOFF = tenacity.wait_exponential(multiplier=0.5, max=_MAX_WAIT)
_EXCERPT = 300


class Refused(EngineError):
    """The server answered with an HTTP error status."""

    def __init__(self, message: str, status: int, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.status, self.retry_after = status, retry_after

    @property
    def is_unsupported(self) -> bool:
        """Whether the server rejects what was asked, and is not merely busy or broken."""
        return self.status in (400, 404, 405, 413, 422, 501)


class _Reset(EngineError):
    """The connection could not be made, or was dropped."""


class _Watched(httpx.SyncByteStream):
    """Times out a stream of events that sends only the comments which keep a connection alive."""

    def __init__(self, stream: Any, timeout: float) -> None:
        self._stream, self._timeout, self.last_event = stream, timeout, time.monotonic()

    def __iter__(self) -> Iterator[bytes]:
        for chunk in self._stream:
            yield chunk
            if time.monotonic() - self.last_event > self._timeout:
                raise httpx.ReadTimeout("no event")

    def close(self) -> None:
        self._stream.close()


class Client:
    """One server's thread-safe connection pool. `key_name` is the variable that holds `key`."""

    def __init__(
        self,
        *,
        key: str | None,
        key_name: str,
        timeout: float,
        retries: int,
        use_proxies: bool = True,
    ) -> None:
        self.retries = retries
        self._is_llama = False
        # When the last wait that the server asked for ends. It holds back all threads.
        self._quiet_until = 0.0
        remember({"key": key})
        self._key, self._key_name, self._timeout = key, key_name, timeout
        self._http = httpx.Client(
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=httpx.Timeout(timeout, connect=min(timeout, 10.0)),
            # The number of threads is the limit; a queue in the pool would count as latency.
            # Servers drop an idle connection after 5 s, so ours are retired well before that.
            limits=httpx.Limits(
                max_connections=None, max_keepalive_connections=1024, keepalive_expiry=2
            ),
            trust_env=use_proxies,
        )

    def json(self, url: str, body: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """GET a JSON object, or POST `body` for one."""
        return self._object(self._request_with_retries(url, body), url)

    def json_each(self, url: str, body: Mapping[str, Any] | None = None) -> list[dict[str, Any]]:
        """Like `json`, for an endpoint that answers with a list of objects or with one alone."""
        text = self._request_with_retries(url, body)
        items = self._decode(text) if text.lstrip().startswith("[") else None
        return [self._object(text, url)] if items is None else items

    def optional_json(self, url: str) -> dict[str, Any]:
        """GET an endpoint that only some servers have. Empty if this one lacks it."""
        try:
            return self._object(self._request(url, None), url)
        except EngineError:
            return {}

    def optional_text(self, url: str) -> str:
        """GET a page that only some servers have. Empty if this one lacks it."""
        with suppress(EngineError):
            return self._request(url, None)
        return ""

    def events(self, url: str, body: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
        """Stream the server-sent events of a POST. They are not retried here."""
        with self._open(url, body) as response:
            if "text/event-stream" not in response.headers.get("content-type", ""):
                response.read()
                self._object(response.text, url)
                raise EngineError(f"{url} ignored `stream`, and answered in one piece")
            response.stream = stream = _Watched(response.stream, self._timeout)
            for event in EventSource(response).iter_sse():
                stream.last_event = time.monotonic()
                if event.data.strip() not in ("", "[DONE]"):
                    yield self._object(event.data, url)

    def retrying(self, request: Callable[[], T], after_reset: bool = True) -> T:
        """Make a request. 429 and 5xx are retried, and with `after_reset` a broken connection."""

        def is_transient(error: BaseException) -> bool:
            if isinstance(error, Refused):
                return error.status == 429 or (error.status >= 500 and not error.is_unsupported)
            return after_reset and isinstance(error, _Reset)

        def when_allowed() -> T:
            if self.retries and (wait := self._quiet_until - time.monotonic()) > 0:
                time.sleep(wait)
            return request()

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(is_transient),
            stop=tenacity.stop_after_attempt(self.retries + 1),
            wait=_wait,
            reraise=True,
        )
        try:
            return retrying(when_allowed)
        except EngineError as error:
            if is_transient(error) and self.retries:
                error.args = (f"{error} ({self.retries + 1} attempts)",)
            raise

    def as_curl(self, url: str, body: Mapping[str, Any]) -> str:
        """A shell command that posts `body`. It reads the key from its variable."""
        data = shlex.quote(json.dumps(body, separators=(",", ":")))
        # The shell writes out a long run of one word, so that the line stays short.
        data = re.sub(
            r"( [a-z]{1,9})\1{49,}",
            lambda run: f"""'"$(printf '{run[1]}%.0s' $(seq {len(run[0]) // len(run[1])}))"'""",
            data,
        )
        key = f' --oauth2-bearer "${self._key_name}"' if self._key else ""
        return f"curl -sS {shlex.quote(url)}{key} -H 'Content-Type: application/json' -d {data}"

    def _request_with_retries(self, url: str, body: Mapping[str, Any] | None) -> str:
        return self.retrying(lambda: self._request(url, body))

    def _request(self, url: str, body: Mapping[str, Any] | None) -> str:
        with self._open(url, body) as response:
            response.read()
            return response.text

    @contextmanager
    def _open(self, url: str, body: Mapping[str, Any] | None) -> Iterator[httpx.Response]:
        # llama-server (b9222) closes the connection after a stream, unannounced. A request that
        # reused it at that moment would fail.
        once = {"Connection": "close"} if self._is_llama and body and body.get("stream") else {}
        method = "GET" if body is None else "POST"
        try:
            with self._http.stream(method, url, json=body, headers=once) as response:
                self._is_llama = response.headers.get("server") == "llama.cpp"
                if response.status_code != 200:
                    response.read()
                    raise self._refusal(response, url)
                yield response
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            raise _Reset(f"cannot connect to {url} ({error}): is the server up?") from None
        except httpx.TimeoutException:
            raise EngineError(
                f"{url} sent nothing for {self._timeout:g} s "
                "(if it is only slow, raise `request_timeout`)"
            ) from None
        except (httpx.NetworkError, httpx.RemoteProtocolError) as error:
            raise _Reset(f"{url} dropped the connection ({error})") from None
        except httpx.HTTPError as error:
            raise EngineError(f"{url} failed: {error}") from None

    def _refusal(self, response: httpx.Response, url: str) -> Refused:
        status = response.status_code
        if status in (401, 403):
            # The body is left out: servers quote the key back, whole or in part.
            problem = "rejected the key in" if self._key else "wants a key: set"
            where = f"${self._key_name}" if self._key_name else "`api_key_env` to its variable"
            return Refused(f"{url} {problem} {where} (HTTP {status})", status)
        wait = _seconds(response.headers.get("retry-after"))
        if wait and wait <= _MAX_WAIT:
            self._quiet_until = max(self._quiet_until, time.monotonic() + wait)
        page = self._excerpt(response.text)
        return Refused(f"{url} answered HTTP {status}: {page}", status, wait)

    def _decode(self, text: str) -> Any:
        """The JSON in `text`, without the key. None if it is not JSON."""
        # A short key, such as the customary "EMPTY", is no secret and may be part of the JSON.
        key = self._key or ""
        with suppress(ValueError, RecursionError):
            return json.loads(text.replace(key, HIDDEN) if len(key) >= 12 else text)
        return None

    def _object(self, text: str, url: str) -> dict[str, Any]:
        data = self._decode(text)
        if not isinstance(data, dict):
            raise EngineError(
                f"{url} did not answer with a JSON object, but with {self._excerpt(text)}. "
                "Is this the API's address?"
            )
        if data.get("error"):
            raise EngineError(f"{url} answered with an error: {self._excerpt(str(data['error']))}")
        return data

    def _excerpt(self, text: str) -> str:
        """The start of an error page. The key is hidden even where it is too short for `mask`."""
        if self._key and hidden(self._key, "key") == HIDDEN:
            text = re.sub(rf"(?<![A-Za-z]){as_echoed(self._key)}(?![A-Za-z])", HIDDEN, text)
        flat = " ".join(mask(text).split())
        kind = "HTML: " if flat.startswith("<") else ""
        return f"{kind}{flat[:_EXCERPT] or 'nothing'}"


def _wait(state: tenacity.RetryCallState) -> float:
    """The server's `Retry-After`, or else exponential backoff."""
    error = state.outcome.exception() if state.outcome else None
    if not isinstance(error, Refused) or error.retry_after is None:
        return _BACKOFF(state)
    if error.retry_after > _MAX_WAIT:
        raise EngineError(
            f"{error} (it asks for a wait of {error.retry_after:.0f} s, which is too long)"
        )
    return error.retry_after


def _seconds(retry_after: str | None) -> float | None:
    """`Retry-After` is a number of seconds or a date."""
    if not retry_after:
        return None
    try:
        if retry_after.replace(".", "", 1).isdecimal():
            return float(retry_after)
        return max(0.0, (parsedate_to_datetime(retry_after) - datetime.now(UTC)).total_seconds())
    except (ValueError, TypeError):
        return None


@contextmanager
def expecting_shape(url: str) -> Iterator[None]:
    """Turn an answer that lacks a field, or has one of the wrong type, into a plain error."""
    try:
        yield
    except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
        raise EngineError(
            f"{url} answered in an unexpected shape ({type(error).__name__}: {error})"
        ) from None


def json_float(value: Any) -> float:
    # JSON has no NaN: servers write null for it.
    return math.nan if value is None else float(value)
