import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, closing
from importlib import import_module
from pathlib import Path

import pytest

from quantgate import EngineError
from quantgate.process.remote import Remote, Wait
from quantgate.progress import silent

CHILD = """
import importlib, os, sys, time

class Child:
    def __init__(self, progress):
        pass

    def echo(self, value):
        return value

    def origin(self, module):
        return importlib.import_module(module).__file__

    def half_reply(self, then_exit):
        os.write(int(sys.argv[1]), (1000).to_bytes(4, "big") + b"half")
        os._exit(3) if then_exit else time.sleep(600)
"""
PATIENT, BRIEF = Wait("working", 120, "timeout"), Wait("working", 0.5, "timeout")


@pytest.fixture
def start(tmp_path):
    (tmp_path / "test_child.py").write_text(CHILD)

    def start(python=None):
        remote = Remote("child", tmp_path / "log", silent, python, {"PYTHONPATH": str(tmp_path)})
        stack.enter_context(closing(remote))
        remote.call("build", "test_child:Child", wait=PATIENT)
        return remote

    with ExitStack() as stack:
        yield start


def test_large_messages_pass_whatever_the_default_socket_timeout(start):
    socket.setdefaulttimeout(5)
    try:
        remote = start()
    finally:
        socket.setdefaulttimeout(None)
    message = os.urandom(5_000_000)
    assert remote.call("echo", message, wait=PATIENT).value == message


def test_a_child_that_stops_reading_times_out(start):
    remote = start()
    remote.group.process.send_signal(signal.SIGSTOP)
    with pytest.raises(EngineError, match="hung while working"):
        remote.call("echo", bytes(20_000_000), wait=BRIEF)


def test_a_child_that_stalls_in_a_reply_times_out(start):
    with pytest.raises(EngineError, match="hung while working"):
        start().call("half_reply", False, wait=BRIEF)


def test_a_child_that_dies_in_a_reply_is_reported(start):
    with pytest.raises(EngineError, match="exited with status 3"):
        start().call("half_reply", True, wait=PATIENT)


@pytest.fixture
def python_with_httpx(tmp_path):
    """An interpreter with nothing but httpx, and its site-packages."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    [site] = (tmp_path / "env").glob("lib/*/site-packages")
    for name in ("httpx", "httpcore", "h11", "idna", "certifi"):
        (site / name).symlink_to(Path(import_module(name).__file__).parent)
    return str(tmp_path / "env" / "bin" / "python"), site


def test_httpx_is_all_that_the_http_engines_need(start, python_with_httpx):
    remote = start(python_with_httpx[0])
    for engine in ("openai", "llamacpp"):
        remote.call("origin", f"quantgate.engines.{engine}.adapter", wait=PATIENT)


def test_a_child_keeps_its_own_tenacity_but_not_its_own_httpx_sse(start, python_with_httpx):
    python, site = python_with_httpx
    for name in ("tenacity", "httpx_sse"):
        (site / f"{name}.py").touch()
    remote = start(python)
    assert remote.call("origin", "tenacity", wait=PATIENT).value == str(site / "tenacity.py")
    assert remote.call("origin", "httpx_sse", wait=PATIENT).value.endswith("__init__.py")


def test_the_tools_beside_its_interpreter_are_on_a_childs_path(start, python_with_httpx):
    ninja = Path(python_with_httpx[0]).with_name("ninja")
    ninja.touch(0o755)
    assert start(python_with_httpx[0]).call("shutil:which", "ninja", wait=PATIENT).value == str(
        ninja
    )
