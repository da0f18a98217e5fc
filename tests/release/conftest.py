import shutil
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.fixture
def release(request, pytester, monkeypatch, tiny_tokenizer, forked_python):
    """Works in a copy of the project in which a release wrote its files. By default, 0.1's."""
    name, first = getattr(request, "param", "v1"), HERE / "v1" / "project"
    for folder in ("data", "site", "tiny"):
        shutil.copytree(first / folder, folder)
    shutil.copy(first / "gates.py", ".")
    shutil.copytree(HERE / name / "project", ".", dirs_exist_ok=True)
    if Path("served").exists():
        shutil.copytree("tiny", "served", dirs_exist_ok=True)
    pytester.makeini("[pytest]\naddopts = --import-mode=importlib -p no:hypothesispytest")
    monkeypatch.syspath_prepend(pytester.path / "site")
    monkeypatch.setenv("PYTHONPATH", str(pytester.path / "site"), prepend=":")
    monkeypatch.setattr("sys.dont_write_bytecode", False)  # `quantgate run` sets it.
    return name
