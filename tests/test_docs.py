"""The manual's commands, matrices and links. A scripted engine stands in for the models."""

import configparser
import json
import re
import shlex
import shutil

import msgspec
import pytest
from support.data import sums, write_rows
from support.project import CHECKOUT

from quantgate.accuracy.tasks.registry import SPEC_TYPES
from quantgate.cli.main import main
from quantgate.config import schema
from quantgate.config.parse import parse_matrix

PAGES = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def commands(page):
    lines = "".join(blocks(page, "console")).splitlines()
    return [
        shlex.split(re.sub(r"HuggingFaceTB/\S+", "tiny", line[2:]))
        for line in lines
        if line[:2] == "$ "
    ]


@pytest.mark.parametrize(
    "page", [p for p in PAGES if commands(p) or blocks(p, "python")], ids=lambda page: page.name
)
def test_the_commands_run(page, project, forked_python, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    project.configure(
        [{"engine": "solver", "quantization": ["bf16", "nf4"], "args": {"seconds": 1}}]
    )
    shutil.copytree(project.model, "models/mine")
    data = write_rows(project.path / "data" / "gsm8k.jsonl", sums(100)).parent
    for language in ("en", "hi", "ta"):
        (data / f"{language}.txt").write_text("One line\n")
    row = {"doc_id": 1, "label": "low_health_literacy", "fulltext": "Text", "summary": ""}
    (data / "health.json").write_text(json.dumps([row]))
    for program, *words in commands(page):
        assert program in ("quantgate", "pytest")
        run = project.pytester.runpytest_subprocess if "-n" in words else project.run
        assert (main(words) if program == "quantgate" else run(*words).ret) == 0, words
    for code in blocks(page, "python"):
        if "def test_" not in code:
            exec(re.sub(r"HuggingFaceTB/[\w.-]+", "tiny", code), {})
            continue
        project.pytester.makepyfile(test_page=code)
        assert project.run("test_page.py", "--snapshot-update").ret == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_matrices_parse_and_links_and_environments_exist(page, tmp_path):
    for text in blocks(page, "toml"):
        (tmp_path / "m.toml").write_text(text)
        parse_matrix(tmp_path / "m.toml")
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists()
        headings = re.findall(r"^#+ (.*)", file.read_text() if anchor else "", re.MULTILINE)
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings
        ]
    tox = configparser.ConfigParser()
    tox.read(CHECKOUT / "tox.ini")
    assert set(re.findall(r"tox -e (\w+)", page.read_text())) <= set(
        re.findall(r"\w+", str(tox.sections()))
    )


def test_every_key_of_the_matrix_is_documented():
    manual = "".join(page.read_text() for page in PAGES)
    tables = {t for t in vars(schema).values() if isinstance(t, msgspec.StructMeta)}
    tables.update(SPEC_TYPES)
    keys = {key for table in tables for key in table.__struct_fields__}
    assert {key for key in keys if not re.search(rf"[`\[]{key}[`\]. ]", manual)} == set()
