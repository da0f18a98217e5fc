import subprocess
import sys

import pytest

from quantgate.checkpoints.cache import cached, file_digest
from quantgate.progress import silent

BUILD = """
import os, sys, time
from quantgate.checkpoints.cache import cached

def build(folder):
    with open(sys.argv[1], "a") as journal:
        journal.write("built ")
    (folder / "first").write_text("1")
    if "die" in sys.argv:
        os.kill(os.getpid(), 9)
    time.sleep(0.5)
    (folder / "second").write_text("2")

folder = cached("m", {"k": 1}, build, lambda status: None)
print((folder / "first").read_text() + (folder / "second").read_text())
"""


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("QUANTGATE_CACHE", str(tmp_path / "cache"))


def start(journal, *words):
    command = [sys.executable, "-c", BUILD, journal, *words]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def test_parallel_runs_build_once_and_all_see_it_whole(tmp_path):
    runs = [start(tmp_path / "journal") for _ in range(3)]
    assert [run.communicate()[0] for run in runs] == ["12\n"] * 3
    assert (tmp_path / "journal").read_text() == "built "


def test_a_killed_build_is_never_served(tmp_path):
    assert start(tmp_path / "journal", "die").communicate()[0] == ""
    assert start(tmp_path / "journal").communicate()[0] == "12\n"


@pytest.mark.parametrize("damage", [lambda f: f.unlink(), lambda f: f.write_text("we")])
def test_a_checkpoint_that_lost_data_is_built_again(damage):
    def get():
        return cached("m", {}, lambda folder: (folder / "w").write_text("weights"), silent) / "w"

    damage(get())
    assert get().read_text() == "weights"


def test_a_remembered_hash_does_not_outlive_an_edit_in_place(tmp_path):
    file = tmp_path / "weights"
    file.write_text("aaaa")
    before = file_digest(file)
    assert file_digest(file) == before
    file.write_text("aaab")
    assert file_digest(file) != before
