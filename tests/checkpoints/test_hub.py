"""Downloads from a scripted Hub on loopback."""

import errno
import hashlib
from urllib.parse import urlsplit

import pytest
from huggingface_hub import constants, file_download
from support.server import Handler, serving

from quantgate import InputError
from quantgate.checkpoints import hub
from quantgate.checkpoints.fetch import fetch_configs

FIRST, SECOND = "1" * 40, "2" * 40


class HubHandler(Handler):
    def do_HEAD(self):
        self.close_connection = True  # What follows the headers is then never read.
        self.do_GET()


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Its one file holds the id of its commit. `head` is where `main` is."""

    def answer(handler, _):
        path = urlsplit(handler.path).path
        commit = next((one for one in (FIRST, SECOND) if one in path), server.head)
        etag = hashlib.sha1(commit.encode()).hexdigest()
        if server.state == "stalled":
            return handler.stall()
        if server.state:
            return handler.reply("", server.state[0], X_Error_Code=server.state[1])
        if "/tree/" in path:
            return handler.reply([{"type": "file", "path": "config.json", "size": 40, "oid": etag}])
        if path.startswith("/api/"):
            return handler.reply({"id": "org/model", "sha": commit})
        return handler.reply(commit, X_Repo_Commit=commit, ETag=etag, Connection="close")

    with serving(HubHandler) as server:
        server.fault, server.head, server.state = answer, FIRST, None
        root = server.url.removesuffix("/v1")
        monkeypatch.setattr(constants, "ENDPOINT", root)
        template = root + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(hub, "_commits", {})
        monkeypatch.delenv("PYTEST_XDIST_TESTRUNUID", raising=False)
        yield server


def fetched(revision=None):
    return (fetch_configs("org/model", revision) / "config.json").read_text()


def test_a_push_changes_nothing_until_the_next_run(server):
    assert fetched() == FIRST
    server.head = SECOND
    assert fetched() == FIRST
    hub.forget_commits()
    assert fetched() == SECOND


def test_parallel_workers_use_one_commit(server, monkeypatch, tmp_path):
    monkeypatch.setenv("PYTEST_XDIST_TESTRUNUID", str(tmp_path))
    assert fetched() == FIRST
    server.head = SECOND
    hub.forget_commits()
    assert fetched() == FIRST


@pytest.mark.parametrize("state", ["stalled", (404, "RepoNotFound"), (503, "")])
def test_a_model_in_the_cache_outlasts_the_hub(server, monkeypatch, state):
    fetched()
    hub.forget_commits()
    monkeypatch.setattr(hub, "TIMEOUT", 0.1)
    server.state = state
    assert fetched() == FIRST


@pytest.mark.parametrize(
    ("state", "advice"),
    [
        ("stalled", "timed out.*Check the network"),
        ((404, "RepoNotFound"), "the Hub has no such model"),
        ((403, "GatedRepo"), "is gated. Accept its terms"),
        ((404, "RevisionNotFound"), "has no revision 'v2'"),
        ("offline", "HF_HUB_OFFLINE is set"),
        ("full", "the disk is full"),
    ],
)
def test_each_cause_has_its_own_advice(server, monkeypatch, state, advice):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(hub, "TIMEOUT", 0.1 if state == "stalled" else 30)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", state == "offline")
    monkeypatch.setattr(file_download, "http_get", full)
    server.state = None if state in ("offline", "full") else state
    with pytest.raises(InputError, match=advice):
        fetched("v2")
