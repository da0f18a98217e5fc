import gc
import os
import sys
from functools import cache
from importlib.metadata import Distribution, PathDistribution

import _pytest.pytester
import pytest
from huggingface_hub import constants
from hypothesis import settings
from support import in_process
from support.forking import ForkingPopen
from support.project import CHECKOUT, Project
from support.tiny import write_random_model, write_tokenizer

# Imported once here, and not again by each fork.
import quantgate.plugin.collection
import quantgate.plugin.values  # noqa: F401
from quantgate import masking
from quantgate.data.tokenizer import Tokenizer
from quantgate.engines import loading
from quantgate.speed.machine import Reading, Yardstick
from quantgate.store import shards

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@cache
def is_library(module):
    top = module.partition(".")[0]
    installed = "site-packages" in (getattr(sys.modules.get(top), "__file__", None) or "")
    return installed or top in sys.stdlib_module_names or top in ("quantgate", "support")


class KeepingLibraries(_pytest.pytester.SysModulesSnapshot):
    """pytester forgets what a test imported, but torch and SciPy cannot be imported twice."""

    def __init__(self, preserve=None):
        super().__init__(preserve=is_library)


_pytest.pytester.SysModulesSnapshot = KeepingLibraries


def read_once(name):
    """A property of distributions that is cached for the installed ones."""
    read, known = getattr(Distribution, name).fget, {}

    def cached(distribution):
        path = distribution._path
        if path not in known or "site-packages" not in str(path):
            known[path] = read(distribution)
        return known[path]

    return property(cached)


# Each in-process run of pytest would read every package's metadata several times.
for name in ("entry_points", "files", "metadata"):
    setattr(PathDistribution, name, read_once(name))
# Those runs also make many objects, which the default threshold collects too often.
gc.set_threshold(50_000)


# These start engines, servers or other processes.
_SLOW_FOLDERS = {"real", "process", "engines"}
_SLOW_FIXTURES = {"pytester", "random_model"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Marks the quick tier. The slowest go first, so that no worker is left alone with one."""
    for item in items:
        is_slow = item.path.parent.name in _SLOW_FOLDERS or _SLOW_FIXTURES & {*item.fixturenames}
        if not is_slow and not item.get_closest_marker("tools"):
            item.add_marker("quick")
    items.sort(key=lambda item: item.path.parent.name != "real")


@pytest.fixture(autouse=True)
def _own_secrets(monkeypatch):
    """A secret that one test has had hidden would be hidden in every later one."""
    monkeypatch.setattr(masking, "_remembered", {*masking._remembered})
    monkeypatch.setattr(masking, "_suspected", set())


@pytest.fixture(autouse=True)
def _no_wait_between_timings(monkeypatch):
    monkeypatch.setattr("quantgate.speed.check.wait", lambda *_: None)


@pytest.fixture(scope="session", autouse=True)
def _own_caches(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        if "QUANTGATE_CACHE" not in os.environ:
            patch.setenv("QUANTGATE_CACHE", str(tmp_path_factory.mktemp("cache")))
        for name in ("GITHUB_STEP_SUMMARY", "PYTEST_XDIST_WORKER", *shards._RUN_VARIABLES):
            patch.delenv(name, raising=False)
        # pytester moves HOME, and the models should not be downloaded again.
        patch.setenv("HF_HOME", constants.HF_HOME)
        # Its threads cost more than they save on short prompts, and do not survive a fork.
        patch.setenv("TOKENIZERS_PARALLELISM", "false")
        yield


@pytest.fixture(scope="session")
def tiny_tokenizer(tmp_path_factory):
    tokenizer = Tokenizer(write_tokenizer(tmp_path_factory.mktemp("tokenizer")))
    gc.freeze()  # The large libraries are imported by now, and need not be walked again.
    return tokenizer


@pytest.fixture
def project(pytester, monkeypatch, tiny_tokenizer):
    """The scripted engine is added as a third party would add one: through an entry point."""
    site = pytester.mkdir("site")
    info = site / "scripted-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: scripted\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[quantgate.engines]\nscripted = support.scripted:Scripted\n"
        "twin = support.scripted:Scripted\nsolver = support.solver:Solver"
    )
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(site), str(CHECKOUT / "tests")]))
    monkeypatch.setenv("SCRIPTED_JOURNAL", str(pytester.path / "journal"))
    monkeypatch.setattr("quantgate.engines.engine.load", in_process.load)
    # A scripted engine's clock is not the machine's, so the machine is steady.
    monkeypatch.setattr(Yardstick, "read", lambda *_: Reading(1.0, 0.1, 0.1))
    return Project(pytester)


@pytest.fixture
def child_processes(project, monkeypatch):
    """Gives every scripted engine a process of its own, as a real engine has."""
    monkeypatch.setattr("quantgate.engines.engine.load", loading.load)


@pytest.fixture
def forked_python(monkeypatch):
    """Makes Python subprocesses forks of this process, xdist's workers among them."""
    monkeypatch.setattr("subprocess.Popen", ForkingPopen)
    # xdist gives its workers the path that it saw when it was imported.
    monkeypatch.setattr("xdist.workermanage._sys_path", sys.path)


@pytest.fixture(scope="session")
def random_model(tmp_path_factory):
    return write_random_model(tmp_path_factory.mktemp("models") / "random")
