"""The manual's commands, matrices and links. A scripted engine stands in for the models."""

import configparser
import json
import re
import shlex
import shutil
from pathlib import Path

import msgspec
import pytest
from support.data import sums, write_rows
from support.project import CHECKOUT
from tools import write_reference

import quantgate
from quantgate.accuracy.tasks.registry import SPEC_TYPES
from quantgate.cli.main import main
from quantgate.config import schema
from quantgate.config.parse import parse_matrix
from quantgate.core.rule import GateName
from quantgate.engines.registry import engine_spec
from quantgate.report.terms import TERMS

DOCS, TUTORIAL = CHECKOUT / "docs", CHECKOUT / "docs" / "tutorial.md"
WRITTEN = [CHECKOUT / "README.md", *sorted([*DOCS.glob("*.md"), *DOCS.glob("how-to/*.md")])]
PAGES = [*WRITTEN, *sorted(DOCS.glob("reference/*.md")), CHECKOUT / "CHANGELOG.md"]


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
    "page",
    [p for p in WRITTEN if p != TUTORIAL and (commands(p) or blocks(p, "python"))],
    ids=lambda page: page.name,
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
        words += ["--engine=solver", "--reference-engine=solver"] * (words[0] == "check")
        run = project.pytester.runpytest_subprocess if "-n" in words else project.run
        assert (main(words) if program == "quantgate" else run(*words).ret) == 0, words
    for code in blocks(page, "python"):
        if "def test_" not in code:
            exec(re.sub(r"HuggingFaceTB/[\w.-]+", "tiny", code), {})
            continue
        project.pytester.makepyfile(test_page=code)
        assert project.run("test_page.py", "--snapshot-update").ret == 0


@pytest.mark.parametrize("page", WRITTEN, ids=lambda page: page.name)
def test_the_commands_that_cannot_run_here_have_options_that_exist(page):
    for line in "".join(blocks(page, "sh")).splitlines():
        if line.startswith("quantgate "):
            _, command, *words = shlex.split(line)
            write_reference.parser_of(command).parse_args(words)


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


def test_the_manual_is_short():
    assert sum(len(page.read_text().split()) for page in WRITTEN) <= 14_000


def test_the_reference_is_up_to_date():
    stored = {page.name: page.read_text() for page in DOCS.glob("reference/*")}
    assert stored == write_reference.pages(), "run `tox -e docs`"


def undocumented(names, *pages):
    text = "".join(Path(DOCS, "reference", page).read_text() for page in pages)
    return {name for name in names if f"`{name}`" not in text}


def test_the_reference_has_every_key_argument_and_gate():
    tables = {t for t in vars(schema).values() if isinstance(t, msgspec.StructMeta)}
    keys = {key for table in {*tables, *SPEC_TYPES} for key in table.__struct_fields__}
    assert undocumented(keys - {"min", "max"}, "matrix.md", "tasks.md") == set()
    for engine in ("transformers", "llamacpp", "openai", "chat"):
        assert undocumented(engine_spec(engine).arguments, "engines.md") == set()
    assert undocumented(GateName.__args__, "gates.md") == set()


def test_the_reference_has_every_metric_of_a_run(project):
    project.configure([{"engine": "solver", "quantization": ["bf16", "nf4"]}])
    results = quantgate.run(kinds=["drift", "speed"], update=True)
    names = {name for check in results.checks for name in check.metrics}
    general = {re.sub(r"(?<!^kl)_p\d+$", "_p50", re.sub("_(low|high)$", "", n)) for n in names}
    assert undocumented(general, "metrics.md") == set()


def test_the_glossary_defines_each_term_as_the_messages_do():
    glossary = (DOCS / "concepts.md").read_text()
    assert [t.name for t in TERMS if f"- **{t.name}:** {t.definition}\n" not in glossary] == []
