"""`quantgate init`: a starting point in the user's own project."""

import json
from argparse import ArgumentParser
from contextlib import suppress
from importlib.metadata import distribution
from pathlib import Path
from urllib.parse import urlsplit

from quantgate.cli.prepare import DISTRIBUTION
from quantgate.config.options import CONFIG_NAME
from quantgate.config.settings import Settings
from quantgate.errors import InputError
from quantgate.files import shipped_root, write_atomic

_FILES = {"quantgate.toml": "quantgate.toml", "test_quantgate.py": "example_test.py"}
_NIGHTLY = {".github/workflows/quantgate-nightly.yml": "nightly.yml"}
_PULL_REQUEST = {".github/workflows/quantgate-pull-request.yml": "pull-request.yml"}
# The template has this as a comment, and a nightly gets it switched on.
_PRODUCTION = '# [[drift]]\n# preset = "production"\n'
_REQUIREMENTS = "requirements-quantgate.txt"


def main(parser: ArgumentParser, argv: list[str]) -> int:
    parser.epilog = "Files that are already there are kept."
    parser.add_argument("folder", nargs="?", type=Path, default=Path(), help="default: here")
    parser.add_argument("--github", action="store_true", help="write GitHub Actions workflows too")
    parsed = parser.parse_args(argv)
    templates = shipped_root() / "fixtures" / "init"
    names = _FILES | (_NIGHTLY if parsed.github else {})
    if parsed.github and _runs_on_a_cpu(parsed.folder):
        names |= _PULL_REQUEST
    elif parsed.github:
        print("Wrote no workflow for pull requests: every build runs on vLLM, which needs a GPU.")
    files = {name: (templates / source).read_text("utf-8") for name, source in names.items()}
    if parsed.github:
        files[CONFIG_NAME] = files[CONFIG_NAME].replace(_PRODUCTION, _PRODUCTION.replace("# ", ""))
        files[_REQUIREMENTS] = (
            "# The workflows install this, and then whatever else the matrix needs.\n"
            "# Pin your engine's version here.\n"
            f"{_requirement()}\n"
        )
    for name, text in files.items():
        target = parsed.folder / name
        if target.exists() or target.is_symlink():
            print(f"Kept {target}: it is already there.")
        else:
            write_atomic(target, text)
            print(f"Wrote {target}.")
    print(
        "`pytest` now runs the same checks as `quantgate run`. If you have not yet done so, name "
        "your model in quantgate.toml and record with `pytest --snapshot-update`. Commit these "
        "files and `snapshots`.\n"
        "Add quantgate-results/ and quantgate-history/ to your .gitignore."
    )
    if parsed.github:
        print(
            f"Check that your runners can install what {_REQUIREMENTS} names. For the first "
            'night, start the nightly by hand with "record" ticked, and commit its snapshots.'
        )
    return 0


def _runs_on_a_cpu(folder: Path) -> bool:
    """Whether a pull request has anything to gate on a hosted runner, which has no GPU."""
    with suppress(InputError):
        matrix = Settings.at({"config": CONFIG_NAME}, folder.absolute()).matrix_offline()
        return any(variant.engine != "vllm" for variant in matrix.variants.values())
    return True


def _requirement() -> str:
    """A pip requirement for the installed quantgate, from where it was installed."""
    installed = distribution(DISTRIBUTION)
    origin = json.loads(installed.read_text("direct_url.json") or "{}")
    if not origin:
        return f"{DISTRIBUTION}=={installed.version}"
    vcs = origin.get("vcs_info")
    url = f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}" if vcs else origin["url"]
    note = "# It was installed from a local path: put a URL here that your runners can reach.\n"
    is_local = urlsplit(origin["url"]).scheme == "file"
    return f"{note * is_local}{DISTRIBUTION} @ {url}"
