"""A secret reaches no file and no output, and nothing else is taken for one. All are made up."""

import json
import os
import subprocess
import sys
import time
from contextlib import closing

import httpx
import pytest

import quantgate
from quantgate import masking
from quantgate.checkpoints.cache import cached
from quantgate.cli.main import main
from quantgate.engines.http import Client
from quantgate.engines.provenance import stored_value
from quantgate.masking import HIDDEN, hidden, mask, remember, shell_command
from quantgate.process.group import ProcessGroup
from quantgate.process.logs import LogWriter
from quantgate.progress import silent
from quantgate.store.snapshots import changes

# Every planted secret holds this.
MARK = "pl4nted"
S = f"{MARK}-0a1b2c"
LEAKY = """
import os
from dataclasses import replace
from support.scripted import Scripted

class Leaky(Scripted):
    def describe(self):
        print(self.args, dict(os.environ), *os.environ.values())
        return replace(super().describe(), settings={"login": os.environ["HF_TOKEN"]})

    def generate(self, prompts, sampling):
        if self.args.get("crash"):
            raise RuntimeError(f"refused {os.environ['HUB_PASSWORD']} with {self.args}")
        return super().generate(prompts, sampling)
"""
OWN_TEST = """
import os

def test_own(qg_variant, drift, record_property):
    args, env = qg_variant.args, qg_variant.env
    print(args, env)
    record_property("token", os.environ["HF_TOKEN"])
    raise RuntimeError(os.environ["HF_TOKEN"])
"""


@pytest.fixture(autouse=True)
def _nothing_remembered(monkeypatch):
    monkeypatch.setattr(masking, "_remembered", set())


def leaks(folder):
    files = [f for f in folder.rglob("*") if f.is_file() and f.name != "quantgate.toml"]
    return [file.name for file in files if MARK.encode() in file.read_bytes()]


@pytest.mark.parametrize(
    "settings",
    [
        *({name: S} for name in ("apikey", "apiKey", "api-key", "HF_TOKEN", "HF_TOKEN_2", "pwd")),
        *({name: S} for name in ("PGPASSWORD", "SECRET_KEY_BASE", "accessKey", "auth", "token")),
        {"headers": {"Authorization": f"Bearer {S}"}},
        {"headers": [["X-Api-Key", S]]},
        {"credentials": {"login": S}},
        {"api_keys": ["first-0a1b2c", S]},
        {"servers": [{"password": S}]},
        {"extra": ["--hf-token", S, "--port", "80"]},
        {"extra": ["-hft", S]},
        {"extra": [f"--api-key={S}"]},
        {"extra": f"--port 80 --api-key {S} --fast"},
        {"extra": ["-H", f"Authorization: Bearer {S}"]},
        {"extra": json.dumps({"api_key": S})},
        {"proxy": f"http://me:{S}@proxy.invalid:3128"},
        {"proxy": f"me:{S}@proxy.invalid:3128"},
        {"source": f"https://{S}@host.invalid/model"},
        {"source": f"https://host.invalid/model?v=1&X-Amz-Signature={S}&w=2"},
    ],
    ids=lambda settings: str(settings).replace(S, "S"),
)
def test_a_secret_is_found_by_its_place(settings):
    assert MARK not in str(hidden(settings))
    remember(settings)
    assert mask(f"sent {S}.") == f"sent {HIDDEN}."


def test_ordinary_settings_and_text_are_left_alone(monkeypatch):
    settings = {
        **{"max_tokens": 1000000, "max_num_batched_tokens": 131072, "eos_token_id": 128001},
        **{"tokenizer": "owner/tokenizer", "eos_token": "endoftext", "num_experts_per_token": 8},
        **{"api_key": "EMPTY", "key": "1", "use_auth_token": True, "api_key_env": "SERVER_LOGIN"},
        "extra": ["--no-auth", "--tokenizer", "owner/tokenizer", "--max-tokens=1000000"],
        "base_url": "http://host.invalid:8000/v1?max_tokens=1000000",
    }
    monkeypatch.setenv("SERVER_LOGIN", "1")
    monkeypatch.setenv("PWD", "/home/someone")
    monkeypatch.setenv("COMMIT_MESSAGE", "auth: quantization")
    remember(settings, {"TOKENIZERS_PARALLELISM": "false", "DB_PASSWORD": "131072"})
    text = f"{json.dumps(settings)} false /home/someone quantization unknown key: temperature"
    assert (hidden(settings), mask(text)) == (settings, text)


def test_a_short_secret_is_hidden_in_its_place_alone():
    remember(settings := {"extra": ["--hf-token", "a", "--api-key=a", "a"]})
    assert hidden(settings) == {"extra": ["--hf-token", HIDDEN, f"--api-key={HIDDEN}", "a"]}
    assert mask("a batch") == "a batch"


def test_a_secret_is_masked_when_it_is_escaped_or_on_many_lines():
    secret, lines = f'{MARK}"\\/é', f"{MARK}-first-line\n{MARK}-second-line"
    remember({"password": secret, "private_key": lines, "proxy": f"http://me:{MARK}%40x@host"})
    printed = [repr(secret), json.dumps(secret), *lines.splitlines(), f"{MARK}@x"]
    assert MARK not in mask(" ".join(printed))


def test_a_secret_is_masked_when_pytest_cuts_it_short():
    remember({"token": f"{MARK}-{'0a' * 20}-{MARK}"})
    assert mask(f"Loading... '{MARK}-0a...a-{MARK}'") == f"Loading... '{HIDDEN}...{HIDDEN}'"


def test_a_suggested_command_runs_once_its_variables_are_set(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", S)
    secrets = [f"{MARK} it's $two", f"me:{MARK}", f"Bearer {MARK}3", f"{MARK}4"]
    words = [
        *("--arg", f"login={S}", "--arg", f"apikey={secrets[0]}", ""),
        f"--arg=proxy=http://{secrets[1]}@host/?a=b",
        f'--arg=headers={{Authorization = "{secrets[2]}"}}',
        f'--qg-arg=extra=["--hf-token", "{secrets[3]}", "--fast"]',
    ]
    command = shell_command(["printf", "%s\\n", *words])
    assert MARK not in command
    assert mask(command) == command
    unset = subprocess.run(["sh", "-c", command], capture_output=True, text=True, check=False)
    assert (unset.stdout, "SECRET_1: set it to" in unset.stderr) == ("", True)
    env = {**os.environ, **{f"SECRET_{n}": secret for n, secret in enumerate(secrets, 1)}}
    assert subprocess.check_output(["sh", "-c", command], env=env, text=True).splitlines() == words


@pytest.mark.parametrize(
    ("key", "before", "after", "found"),
    [
        ("arg.apikey", S, HIDDEN, []),
        ("arg.login", S, HIDDEN, []),
        ("arg.api_key", HIDDEN, "EMPTY", []),
        (
            "arg.extra",
            f'["--hf-token", "{S}", "--fast"]',
            f'["--hf-token", "{HIDDEN}"]',
            [f'arg.extra: ["--hf-token", "{HIDDEN}", "--fast"] -> ["--hf-token", "{HIDDEN}"]'],
        ),
        (
            "arg.server",
            f"http://me:{S}@old",
            f"http://{HIDDEN}@new",
            [f"arg.server: http://{HIDDEN}@old -> http://{HIDDEN}@new"],
        ),
    ],
)
def test_changes_since_a_file_that_holds_a_secret(key, before, after, found):
    assert changes({key: before}, {key: after}) == found


def test_a_log_holds_no_secret_while_it_is_written(tmp_path):
    remember({"token": S})
    log = tmp_path / "log"
    with closing(LogWriter(log)) as writer:
        os.write(writer.pipe, f"one {S}\ntwo {S[:9]}".encode())
        deadline = time.monotonic() + 30
        while not log.stat().st_size and time.monotonic() < deadline:
            time.sleep(0.005)
        assert log.read_text() == f"one {HIDDEN}\n"
        os.write(writer.pipe, S[9:].encode() + b" \xff")
    assert log.read_bytes() == f"one {HIDDEN}\ntwo {HIDDEN} ".encode() + b"\xff"


def test_a_build_tools_log_is_whole_and_masked(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", S)
    script = "import os; print((os.environ['HF_TOKEN'] + '\\n') * 20_000, end='end')"
    ProcessGroup([sys.executable, "-c", script], tmp_path / "log", {}).close(grace=60)
    assert (tmp_path / "log").read_text() == f"{HIDDEN}\n" * 20_000 + "end"


@pytest.mark.parametrize(
    "options",
    [
        {"model": f"https://me:{S}@host.invalid/model"},
        {"checkpoint": {"nf4": f"https://host.invalid/model.gguf?token={S}"}},
        {"arg": f"hf_token:{S}"},
    ],
    ids=["model", "checkpoint", "arg"],
)
def test_a_refused_option_is_not_repeated(project, options):
    with pytest.raises(quantgate.InputError, match="hidden") as raised:
        quantgate.run(**options)
    assert (MARK in str(raised.value), leaks(project.path)) == (False, [])


def test_no_file_or_output_of_a_failing_run_holds_a_secret(project, monkeypatch, capfd):
    site = project.path / "site"
    (site / "leaky.py").write_text(LEAKY)
    (site / "scripted-1.dist-info" / "entry_points.txt").write_text(
        "[quantgate.engines]\nscripted = leaky:Leaky"
    )
    (project.path / "benchmarks" / "test_own.py").write_text(OWN_TEST)
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(project.path / "summary.md"))

    def plant(night, **faults):
        monkeypatch.setenv("HF_TOKEN", f"{MARK}-a{night}")
        monkeypatch.setenv("SERVER_LOGIN", f"{MARK}-b{night}")
        monkeypatch.setenv("FTP_PROXY", f"http://me:{MARK}-c{night}@127.0.0.1:9")
        args = {
            "api_key_env": "SERVER_LOGIN",
            "apikey": f"{MARK}-d{night}",
            "headers": {"Authorization": f"Bearer {MARK}-e{night}"},
            "extra": ["--hf-token", f"{MARK}-f{night}", f"--api-key={MARK}-g{night}"],
        }
        env = {"HUB_PASSWORD": f"{MARK}-h{night}"}
        project.configure(
            [
                {"quantization": name, "args": args | faults.get(name, {}), "env": env}
                for name in ("bf16", "nf4")
            ]
        )
        return ["--qg-arg", f"client_secret={MARK}-i{night}", "--qg-history=nights"]

    recorded = project.run("benchmarks", *plant(1), "--snapshot-update", "-k", "not own")
    assert recorded.ret == 0
    options = plant(2, bf16={"crash": True}, nf4={"noise": 0.8})
    failed = project.run("benchmarks", *options, "-lrA", "--junitxml=j.xml", "--benchmark-json=b")
    [check] = [c for c in project.results()["checks"] if c["verdict"] == "fail"]
    assert check["changes"] == ["arg.noise: unset -> 0.8"]
    failed.stdout.fnmatch_lines(["*RuntimeError: refused (hidden) with*"])
    failed.stdout.fnmatch_lines(['*--qg-arg client_secret="${SECRET_1:*--snapshot-update*'])
    assert main(["report", "nights", "--html=r.html", "--markdown=r.md", "--csv=r.csv"]) == 0
    assert main(["selftest", "--quant=bf16", "--only=batch"]) == 1
    assert leaks(project.path) == []
    assert MARK not in "".join([*recorded.outlines, *failed.outlines, *capfd.readouterr()])


def test_an_update_takes_a_secret_out_of_an_old_snapshot_and_voids_nothing(project):
    project.configure({"bf16": {"apikey": "rotated-0a1b2c"}})
    assert quantgate.run(kinds=["drift"], update=True).ok
    file = project.snapshots / "bf16.json"
    clean = file.read_text()
    file.write_text(clean.replace(HIDDEN, S))
    assert leaks(project.path) == ["bf16.json"]
    [check] = quantgate.run(kinds=["drift"], update=True).checks
    # Only a snapshot that was kept has changes to list.
    assert (check.verdict, check.changes, file.read_text()) == ("pass", [], clean)


@pytest.mark.parametrize("escaped", ["a%2Fb%2Bc", "a%2fb%2bc", "a/b%2Bc", "a%252Fb%252Bc"])
def test_a_secret_is_found_however_it_is_escaped_for_a_url(escaped):
    remember({"key": f"{MARK}a/b+c"})
    assert mask(f"no route for {MARK}{escaped}.") == f"no route for {HIDDEN}."


def test_a_builds_manifest_holds_no_secret(tmp_path):
    key = {"arguments": ["--hf-token", S]}
    folder = cached("secret", key, lambda draft: (draft / "weights").write_text("1"), silent)
    assert leaks(folder) == []


@pytest.mark.parametrize("key", ["abcdefg", "k3y"])
def test_an_error_page_does_not_echo_a_short_key(key):
    client = Client(key=key, key_name="KEY", timeout=1, retries=0)
    client._http = httpx.Client(
        transport=httpx.MockTransport(lambda _: httpx.Response(500, text=f"bad key '{key}'"))
    )
    with pytest.raises(quantgate.EngineError, match=r"bad key '\(hidden\)'"):
        client.json("http://127.0.0.1/v1")


@pytest.mark.parametrize("start", ["hf_", "sk-", "ghp_"])
def test_a_token_is_found_by_its_form_under_any_name(start):
    assert hidden({"login": f"{start}{MARK}{'x' * 30}"}) == {"login": HIDDEN}


@pytest.mark.parametrize(
    ("key", "text"),
    [
        ("arg.kv_cache_dtype", "fp8_e4m3"),
        ("arg.max_model_len", "131072"),
        ("arg.kv_cache_memory_bytes", "80000000000"),
        ("arg.speculative_config.model", "owner/Draft-0.5B-v2b"),
        ("arg.compilation_config.custom_ops", '["none", "+rms_norm"]'),
        ("arg.base_url", "http://host.invalid:8000/v1"),
        ("arg.extra_args", '["-ctk", "q8_0", "--flash-attn=off", "-ub", 13, "--rope-scale", "2"]'),
    ],
)
def test_an_engines_ordinary_arguments_are_stored_as_they_are(key, text):
    assert stored_value(key, text) == text


@pytest.mark.parametrize(
    "make",
    [
        lambda value: {"licence": value},
        lambda value: {"plugin": {"account": value}},
        lambda value: {"extra": ["-Z", value, "--port", "80"]},
        lambda value: {"extra": [f"--tenant={value}"]},
        lambda value: {"server": f"http://127.0.0.1:9/v1?code={value}"},
        lambda value: {"quantizer_args": ["--tenant", value]},
    ],
    ids=["name", "table", "flag", "flag with =", "query", "recipe"],
)
@pytest.mark.parametrize("form", ["{}-9f8e7d6c5b4a", "open {} sesame"])
def test_an_unknown_value_is_not_stored_and_a_change_in_it_is_seen(project, make, form):
    project.configure({"bf16": make(form.format(MARK))})
    assert quantgate.run(kinds=["drift"], update=True).ok
    project.configure({"bf16": make(form.format(f"{MARK}x"))})
    [change] = quantgate.run(kinds=["drift"]).checks[0].changes
    assert (change.count("(hash "), leaks(project.path)) == (2, [])


def test_a_key_in_the_path_of_a_url_is_not_stored():
    stored = stored_value("arg.base_url", "http://127.0.0.1:9/openai/v1/k8Jd92LmQx0PzA7")
    assert stored.startswith("http://127.0.0.1:9/openai/v1/(hash ")
    assert stored_value("arg.base_url", stored) == stored


def test_an_unknown_value_that_an_old_snapshot_holds_is_no_change():
    assert changes({"arg.licence": "plain"}, {"arg.licence": stored_value("arg.x", "plain")}) == []


def test_a_value_that_looks_like_a_key_is_masked_in_free_text_under_any_name():
    args = {"licence": "9f8e7d/6c5b4a3f", "style": "quantization"}
    quantgate.Variant(engine="vllm", model="a/b", quantization="bf16", args=args)
    assert mask(str(args)) == str(args | {"licence": HIDDEN})
