"""One server's connection pool, with bounded retries and errors that name the cause."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any, NoReturn

import httpx
import tenacity
from httpx_sse import EventSource

from quantgate.errors import EngineError

_MAX_WAIT = 60.0
_BACKOFF = tenacity.wait_exponential(multiplier=0.5, max=_MAX_WAIT)
_RESETS = (httpx.NetworkError, httpx.RemoteProtocolError)
_EXCERPT = 300


class Refused(EngineError):
    """The server answered, and said no."""

    def __init__(self, message: str, status: int, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.status, self.retry_after = status, retry_after


class _Reset(EngineError):
    pass


class Client:
    """Safe to share between threads. `key_name` is the variable that `key` came from."""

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
        """GET, or POST `body`. 429, 5xx and broken connections are tried again."""
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_is_transient),
            stop=tenacity.stop_after_attempt(self.retries + 1),
            wait=_wait,
            before_sleep=_refuse_long_wait,
            retry_error_callback=_give_up,
        )
        return retrying(self._request, url, body)

    def optional_json(self, url: str) -> dict[str, Any]:
        """For an address that only some servers have: empty if this one lacks it."""
        try:
            return self._request(url, None)
        except EngineError:
            return {}

    def events(self, url: str, body: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
        """Server-sent events. Never retried: streams are for timing."""
        with self._open(url, body) as response:
            if "text/event-stream" not in response.headers.get("content-type", ""):
                response.read()
                self._parse(response.text, url)
                raise EngineError(f"{url} ignored `stream`, and answered in one piece")
            for event in EventSource(response).iter_sse():
                if event.data.strip() not in ("", "[DONE]"):
                    yield self._parse(event.data, url)

    def hide_key(self, text: str) -> str:
        return text.replace(self._key, "[key]") if self._key else text

    def _request(self, url: str, body: Mapping[str, Any] | None) -> dict[str, Any]:
        with self._open(url, body) as response:
            response.read()
            return self._parse(response.text, url)

    @contextmanager
    def _open(self, url: str, body: Mapping[str, Any] | None) -> Iterator[httpx.Response]:
        # llama-server (b9222) hangs up after a stream without saying so. A request that reused
        # the connection at that moment would fail.
        once = {"Connection": "close"} if self._is_llama and body and body.get("stream") else {}
        try:
            with self._http.stream(
                "GET" if body is None else "POST", url, json=body, headers=once
            ) as response:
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
        except _RESETS as error:
            raise _Reset(f"{url} dropped the connection ({self.hide_key(str(error))})") from None
        except httpx.HTTPError as error:
            raise EngineError(f"{url} failed: {self.hide_key(str(error))}") from None

    def _refusal(self, response: httpx.Response, url: str) -> Refused:
        status = response.status_code
        if status in (401, 403):
            # The body is left out: servers quote the key back, whole or in part.
            problem = "rejected the key in" if self._key else "wants a key: set"
            return Refused(f"{url} {problem} ${self._key_name} (HTTP {status})", status)
        wait = _seconds(response.headers.get("retry-after"))
        return Refused(
            f"{url} answered HTTP {status}: {self._excerpt(response.text)}", status, wait
        )

    def _parse(self, text: str, url: str) -> dict[str, Any]:
        try:
            # A short key, such as the customary "EMPTY", is no secret and may be part of the JSON.
            data = json.loads(self.hide_key(text) if len(self._key or "") >= 12 else text)
        except (ValueError, RecursionError):
            data = None
        if not isinstance(data, dict):
            raise EngineError(
                f"{url} did not answer with a JSON object, but with {self._excerpt(text)}. "
                "Is this the API's address?"
            )
        if data.get("error"):
            raise EngineError(f"{url} answered with an error: {self._excerpt(str(data['error']))}")
        return data

    def _excerpt(self, text: str) -> str:
        flat = " ".join(self.hide_key(text).split())
        kind = "HTML: " if flat.startswith("<") else ""
        return f"{kind}{flat[:_EXCERPT] or 'nothing'}"


def _is_transient(error: BaseException) -> bool:
    if isinstance(error, Refused):
        return error.status == 429 or error.status >= 500
    return isinstance(error, _Reset)


def _last_error(state: tenacity.RetryCallState) -> BaseException | None:
    return state.outcome.exception() if state.outcome else None


def _wait(state: tenacity.RetryCallState) -> float:
    """The server's `Retry-After`, or else exponential backoff."""
    error = _last_error(state)
    if isinstance(error, Refused) and error.retry_after is not None:
        return error.retry_after
    return _BACKOFF(state)


def _refuse_long_wait(state: tenacity.RetryCallState) -> None:
    if (seconds := state.upcoming_sleep) > _MAX_WAIT:
        raise EngineError(
            f"{_last_error(state)} (it asks for a wait of {seconds:.0f} s, which is too long)"
        )


def _give_up(state: tenacity.RetryCallState) -> NoReturn:
    """Raise the last error, with the number of attempts."""
    error = _last_error(state)
    assert error is not None
    if state.attempt_number > 1:
        error.args = (f"{error} ({state.attempt_number} attempts)",)
    raise error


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
