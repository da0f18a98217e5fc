"""A user's project in a temporary folder, with the shipped benchmarks and a scripted engine."""

import json
import shutil
import subprocess
from pathlib import Path

import tomli_w

from support.tiny import write_scripted_model

CHECKOUT = Path(__file__).parents[2]
# From a project's files to those that recording its snapshots wrote.
_RECORDINGS = {}
# Plugins that no test uses. Each adds to the start of every run.
_UNUSED = """
    anyio doctest huggingface_hub hypothesispytest pastebin platformdirs subtests
    threadexception unittest unraisableexception
"""


class Project:
    def __init__(self, pytester):
        self.pytester, self.path = pytester, pytester.path
        shutil.copytree(CHECKOUT / "benchmarks", self.path / "benchmarks")
        unused = " ".join(f"-p no:{name}" for name in _UNUSED.split())
        pytester.makeini(f"[pytest]\naddopts = --import-mode=importlib {unused}")
        self.model = write_scripted_model(self.path / "tiny")
        self.snapshots = self.path / "snapshots" / "scripted" / "tiny" / "default"
        self.write_prompts([f"Question {number}?" for number in range(12)])
        self.configure()

    def write_prompts(self, prompts):
        rows = [json.dumps({"id": f"q{n}", "prompt": text}) for n, text in enumerate(prompts)]
        (self.path / "prompts.jsonl").write_text("\n".join(rows))

    def configure(self, variants=None, **tables):
        """`variants` maps a quantization to its engine arguments, or lists whole entries."""
        variants = variants or {"nf4": {}, "bf16": {}}
        if isinstance(variants, dict):
            variants = [{"quantization": name, "args": args} for name, args in variants.items()]
        matrix = {
            "variants": [{"engine": "scripted", "model": "tiny", **entry} for entry in variants],
            "drift": [{"prompts": "prompts.jsonl", "max_tokens": 12}],
            "throughput": [{"requests": 2, "input_len": 8, "output_len": 4}],
            **tables,
        }
        (self.path / "quantgate.toml").write_text(tomli_w.dumps(matrix))

    def run(self, *args):
        (self.path / "journal").write_text("")
        return self.pytester.runpytest_inprocess(*args)

    def drift(self, *args):
        return self.run("benchmarks/test_drift.py", *args)

    def speed(self, *args):
        return self.run("benchmarks/test_throughput.py", *args)

    def record(self):
        """Record the drift snapshots. Projects whose files are the same share one recording.

        To record with a part of quantgate patched, call `drift("--snapshot-update")` instead.
        """
        before = self._files()
        key = frozenset(before.items())
        if key not in _RECORDINGS:
            assert self.drift("--snapshot-update").ret == 0
            _RECORDINGS[key] = self._files().items() - before.items()
            return
        for name, content in _RECORDINGS[key]:
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (self.path / name).write_bytes(content)

    def results(self):
        return json.loads((self.path / "quantgate-results" / "results.json").read_text())

    def check(self, quantization, kind="drift"):
        checks = self.results()["checks"]
        [found] = [c for c in checks if (c["quantization"], c["kind"]) == (quantization, kind)]
        return found

    def verdicts(self, kind="drift"):
        return {
            c["quantization"]: c["verdict"] for c in self.results()["checks"] if c["kind"] == kind
        }

    def journal(self, event):
        lines = (self.path / "journal").read_text().splitlines()
        return [line.partition(" ")[2] for line in lines if line.startswith(f"{event} ")]

    def stored(self):
        """The snapshots, and any other file in their folder but the list of them."""
        files = (f for f in (self.path / "snapshots").rglob("*") if f.name != "recorded.txt")
        return {str(f.relative_to(self.path)): f.read_bytes() for f in files if f.is_file()}

    def _files(self):
        files = (f for f in self.path.rglob("*") if f.is_file() and f.suffix != ".pyc")
        return {f.relative_to(self.path): f.read_bytes() for f in files}


def git(*words):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    done = subprocess.run(["git", *identity, *words], check=True, capture_output=True, text=True)
    return done.stdout
