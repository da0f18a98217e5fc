"""Plays a GitHub Actions workflow from its own file, with a failure planted in any one step.

The cache follows actions/cache 4: a restore or a save that fails only logs a warning. Nothing is
installed, and the shell leaves its Python commands to this process, which is much faster.
"""

import os
import re
import shutil
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path

import yaml

from quantgate.cli.main import main

_STUBS = """
python() {{
    mkdir -p "$3/bin"
    ln -sf "$(type -P true)" "$3/bin/pip"
    ln -sf {python} "$3/bin/python"
}}
pip() {{ test -f "${{@: -1}}"; }}
nvidia-smi() {{ :; }}
ask() {{
    output=$(readlink /proc/$$/fd/1)
    {{ printf '%s\\0' "$output" "$@"; echo; }} >&{requests}
    read -r status <&{replies}
    return "$status"
}}
pytest() {{ ask pytest "$@"; }}
quantgate() {{ ask quantgate "$@"; }}
"""


class Runner:
    def __init__(self, project, monkeypatch):
        self._project, self._runs = project, 0
        self.temp = project.pytester.mkdir("runner-temp")
        self.summary = self.temp / "summary.md"
        monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(self.summary))
        # By key, the oldest first: each file's content.
        self._cache = {}
        # The steps that the last job did not skip.
        self.ran = []

    def newest_cache(self, prefix):
        return next(
            (self._cache[key] for key in reversed(self._cache) if key.startswith(prefix)), {}
        )

    def run(self, name, inputs, failing=None):
        """Whether the job ends green."""
        workflow = yaml.safe_load(Path(f".github/workflows/quantgate-{name}.yml").read_text())
        self._runs, self.ran, is_green = self._runs + 1, [], True
        values = {f"inputs.{key}": value for key, value in inputs.items()}
        values |= {"github.run_id": self._runs, "github.run_attempt": 1}
        self.summary.write_text("")
        for folder in ("quantgate-history", "quantgate-results"):  # As a checkout cleans them.
            shutil.rmtree(folder, ignore_errors=True)
        for step in workflow["jobs"]["gate"]["steps"]:
            condition, title = step.get("if", "${{ true }}"), step.get("name") or step["uses"]
            runs_anyway = re.search(r"always\(|cancelled\(", condition)
            outcome = "skipped"
            if (is_green or runs_anyway) and _evaluated(condition.strip()[3:-2], values):
                self.ran.append(title)
                outcome = "success" if self._step(step, values, title == failing) else "failure"
            values[f"steps.{step.get('id')}.outcome"] = outcome
            is_green &= outcome != "failure"
        return is_green

    def _step(self, step, values, fails):
        given, env = (
            {key: _filled(value, values) for key, value in step.get(table, {}).items()}
            for table in ("with", "env")
        )
        action = step.get("uses", "").partition("@")[0]
        if action == "actions/cache/restore":
            key = "" if fails else self._restore(given)
            values[f"steps.{step.get('id')}.outputs.cache-matched-key"] = key
            return bool(key) or given.get("fail-on-cache-miss") != "True"
        if action == "actions/cache/save":
            if not fails and Path(given["path"]).exists():
                self._cache[given["key"]] = {
                    f: f.read_bytes() for f in Path(given["path"]).iterdir()
                }
            return True
        return not fails and (bool(action) or self._shell(step["run"], env) == 0)

    def _restore(self, given):
        prefixes = (given["key"], given.get("restore-keys", given["key"]))
        key = next((key for key in reversed(self._cache) if key.startswith(prefixes)), "")
        if key and given.get("lookup-only") != "True":
            Path(given["path"]).mkdir()
            for file, content in self._cache[key].items():
                file.write_bytes(content)
        return key

    def _shell(self, script, env):
        (asked, requests), (replies, answer) = os.pipe(), os.pipe()
        stubs = _STUBS.format(python=sys.executable, requests=requests, replies=replies)
        files = {name: str(self.temp / name) for name in ("GITHUB_ENV", "GITHUB_PATH")}
        env = (
            os.environ
            | env
            | files
            | dict.fromkeys(("RUNNER_TEMP", "RUNNER_TOOL_CACHE"), str(self.temp))
        )
        with subprocess.Popen(
            ["bash", "-ec", stubs + script], env=env, pass_fds=(requests, replies)
        ) as shell:
            os.close(requests)
            os.close(replies)
            with os.fdopen(asked) as lines, os.fdopen(answer, "w") as statuses:
                for line in lines:
                    print(self._command(*line.split("\0")[:-1]), file=statuses, flush=True)
        return shell.returncode

    def _command(self, output, program, *words):
        if program == "pytest":
            return int(self._project.run(*words).ret)
        if not output.endswith(".txt"):
            return main([*words])
        with Path(output).open("w") as file, redirect_stdout(file):
            return main([*words])


def _filled(value, values):
    return re.sub(r"\$\{\{(.*?)\}\}", lambda m: str(_evaluated(m[1], values) or ""), str(value))


def _evaluated(expression, values):
    words = {"&&": " and ", "||": " or ", "!": " not ", "true": "True"}
    words |= {"cancelled()": "False", "always()": "True"}

    def translated(match):
        word = match[0]
        return word if word[0] == "'" else words.get(word) or repr(values.get(word, ""))

    tokens = r"hashFiles\(.*\)|'[^']*'|&&|\|\||!(?!=)|[a-zA-Z][\w.-]*(?:\(\))?"
    return eval(re.sub(tokens, translated, " ".join(expression.split())).strip())
