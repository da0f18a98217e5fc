import os
import sys

import _pytest.pytester
import pytest
from huggingface_hub import constants
from hypothesis import settings
from support import in_process
from support.project import CHECKOUT, Project
from support.tiny import write_random_model, write_tokenizer

from quantgate.data.tokenizer import Tokenizer
from quantgate.engines import loading

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def is_library(module):
    top = module.partition(".")[0]
    installed = "site-packages" in (getattr(sys.modules.get(top), "__file__", None) or "")
    return installed or top in sys.stdlib_module_names or top in ("quantgate", "support")


class KeepingLibraries(_pytest.pytester.SysModulesSnapshot):
    """pytester forgets what a test imported, but torch and SciPy cannot be imported twice."""

    def __init__(self, preserve=None):
        super().__init__(preserve=is_library)


_pytest.pytester.SysModulesSnapshot = KeepingLibraries


def pytest_collection_modifyitems(items):
    """The slowest go first, so that no worker is left alone with one at the end."""
    items.sort(key=lambda item: item.path.parent.name != "real")


@pytest.fixture(scope="session", autouse=True)
def _own_caches(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        if "QUANTGATE_CACHE" not in os.environ:
            patch.setenv("QUANTGATE_CACHE", str(tmp_path_factory.mktemp("cache")))
        for name in ("GITHUB_STEP_SUMMARY", "PYTEST_XDIST_WORKER"):
            patch.delenv(name, raising=False)
        # pytester moves HOME, and the models should not be downloaded again.
        patch.setenv("HF_HOME", constants.HF_HOME)
        yield


@pytest.fixture(scope="session")
def tiny_tokenizer(tmp_path_factory):
    return Tokenizer(write_tokenizer(tmp_path_factory.mktemp("tokenizer")))


@pytest.fixture
def project(pytester, monkeypatch, tiny_tokenizer):
    """The scripted engine is added as a third party would add one: through an entry point."""
    site = pytester.mkdir("site")
    info = site / "scripted-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: scripted\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[quantgate.engines]\nscripted = support.scripted:Scripted\nsolver = support.solver:Solver"
    )
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(site), str(CHECKOUT / "tests")]))
    monkeypatch.setenv("SCRIPTED_JOURNAL", str(pytester.path / "journal"))
    monkeypatch.setattr("quantgate.engines.engine.load", in_process.load)
    return Project(pytester)


@pytest.fixture
def child_processes(project, monkeypatch):
    """Gives every scripted engine a process of its own, as a real engine has."""
    monkeypatch.setattr("quantgate.engines.engine.load", loading.load)


@pytest.fixture(scope="session")
def random_model(tmp_path_factory):
    return write_random_model(tmp_path_factory.mktemp("models") / "random")
