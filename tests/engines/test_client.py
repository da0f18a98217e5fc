import time
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import pytest
from support.server import Handler, serving

from quantgate import EngineError
from quantgate.engines.http import Client


def pauses_before_success(monkeypatch, faults, retries=3):
    pauses, faults = [], list(faults)
    monkeypatch.setattr("time.sleep", pauses.append)
    monkeypatch.setattr("time.monotonic", lambda now=time.monotonic: now() + sum(pauses))
    with serving() as server:
        server.fault = lambda handler, body: faults and faults.pop(0)(handler)
        client = Client(key=None, key_name="KEY", timeout=30, retries=retries)
        assert client.json(f"{server.url}/models")["data"][0]["id"] == "tiny"
    return pauses


def test_back_off_doubles_over_each_kind_of_passing_fault(monkeypatch):
    faults = [lambda h: h.reply("", 429), lambda h: h.reply("", 503), lambda h: h.hang_up()]
    assert pauses_before_success(monkeypatch, faults) == [0.5, 1, 2]


def test_retry_after_is_honoured_as_seconds_or_a_date(monkeypatch):
    soon = format_datetime(datetime.now(UTC) + timedelta(seconds=55), usegmt=True)
    faults = [lambda h, v=value: h.reply("", 429, Retry_After=v) for value in (7, soon, "soon")]
    seconds, until, unreadable = pauses_before_success(monkeypatch, faults)
    assert (seconds, unreadable) == (7, 2)
    assert 7 < until <= 55


def test_retries_are_bounded(monkeypatch):
    with pytest.raises(EngineError, match=r"HTTP 500: nothing \(3 attempts\)"):
        pauses_before_success(monkeypatch, [lambda h: h.reply("", 500)] * 3, retries=2)


def test_a_long_retry_after_is_an_error_and_not_a_wait(monkeypatch):
    with pytest.raises(EngineError, match=r"HTTP 429.*a wait of 3600 s"):
        pauses_before_success(monkeypatch, [lambda h: h.reply("", 429, Retry_After=3600)])


def test_a_bad_request_is_not_retried(monkeypatch):
    with pytest.raises(EngineError, match=r"HTTP 400: nothing$"):
        pauses_before_success(monkeypatch, [lambda h: h.reply("", 400)])


def test_events_may_hold_u2028_comments_and_several_lines():
    stream = (
        ': ping\n\ndata: {"text": "a\u2028b\x85"}\r\n\r\n'
        'event: more\ndata: {"text":\ndata: "c"}\n\ndata: [DONE]\n\n'
    )
    with serving() as server:
        server.fault = lambda h, body: h.reply(stream, Content_Type="text/event-stream")
        client = Client(key=None, key_name="KEY", timeout=30, retries=0)
        assert list(client.events(server.url, {})) == [{"text": "a\u2028b\x85"}, {"text": "c"}]


@pytest.mark.parametrize(("name", "connections"), [("llama.cpp", 3), ("uvicorn", 1)])
def test_a_connection_is_not_reused_after_a_stream_from_llama_server(
    monkeypatch, name, connections
):
    monkeypatch.setattr(Handler, "version_string", lambda _: name)
    with serving() as server:
        client = Client(key=None, key_name="KEY", timeout=30, retries=0)
        client.json(f"{server.url}/models")
        for _ in range(3):
            assert list(
                client.events(
                    f"{server.url}/completions", {"stream": True, "max_tokens": 2, "prompt": [5]}
                )
            )
    assert len(server.connections) == connections
