"""Says what snapshots accept now that they did not before: after an update, or since a commit."""

import math
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from quantgate.accuracy import scores
from quantgate.data.stored import OtherFormat
from quantgate.drift.accepted import Accepted
from quantgate.drift.chat.accepted import AcceptedChat
from quantgate.drift.production.accepted import AcceptedProduction
from quantgate.drift.reference import read_reference_summary
from quantgate.errors import InputError, trying_to
from quantgate.files import shown
from quantgate.store.snapshots import UNSET, Summary

_LABELS = {
    "kl": "KL",
    "top1_agreement": "top-1 agreement",
    "decode_gap": "decode gap",
    "logit_gap": "logit gap",
    "kl_over": "KL over",
}


def read_summary(path: Path) -> Summary:
    """The summary of any snapshot. It is worked out from the content, so an edit cannot fake it."""
    with suppress(OtherFormat):
        return read_reference_summary(path)
    for kind in (Accepted, AcceptedChat, AcceptedProduction):
        with suppress(OtherFormat):
            return kind.read(path).summary
    with suppress(OtherFormat):
        return scores.TaskScores.read(path, scores.REFERENCE).summary
    return scores.TaskScores.read(path, scores.ACCEPTED).summary


def summary_changes(before: Summary, now: Summary) -> str:
    """Each figure or fact that differs, with both of its values. Empty if none does."""
    changed = (key for key in {**now, **before} if before.get(key) != now.get(key))
    return "; ".join(_change(key, before.get(key), now.get(key)) for key in changed)


def _change(key: str, old: float | str | None, new: float | str | None) -> str:
    label = _LABELS.get(key, key.removeprefix("version."))
    text = f"{label} {UNSET if old is None else old} -> {UNSET if new is None else new}"
    if key == "kl" and isinstance(old, float) and isinstance(new, float) and old:
        text += f" ({new / old:.2f} times as much)"
    return text


def accepted_since(revision: str, snapshots: Path) -> list[str]:
    """A line for each snapshot that differs from its state at a git revision, the worst first."""
    found: list[tuple[float, str]] = []
    for name, old, path in _changed_files(revision, snapshots):
        try:
            before, now = (read_summary(one) if one else None for one in (old, path))
        except InputError:
            found.append((math.inf, f"{name} has changed, and one of its versions cannot be read"))
            continue
        if now is None:
            found.append((math.inf, f"{name} is removed"))
        elif before is None:
            figures = (f"{_LABELS.get(k, k)} {v}" for k, v in now.items() if isinstance(v, float))
            found.append((1.0, ": ".join(filter(None, [f"{name} is new", ", ".join(figures)]))))
        else:
            change = summary_changes(before, now) or "recorded again, with the same summary"
            found.append((_worsening(before, now), f"{name}: {change}"))
    if not (found or any(snapshots.rglob("*.json"))):
        return [f"There are no snapshots in {shown(snapshots)}. --snapshots names another folder."]
    return [line for _, line in sorted(found, key=lambda entry: -entry[0])]


def _worsening(before: Summary, now: Summary) -> float:
    """The largest factor by which the KL has risen, or a score has fallen."""
    factors = [0.0]
    for key, new in now.items():
        old = before.get(key)
        if isinstance(old, float) and isinstance(new, float) and key != "decode_gap":
            worse, better = (new, old) if key in ("kl", "logit_gap") else (old, new)
            factors.append(worse / max(better, 1e-9))
    return max(factors)


def _changed_files(revision: str, folder: Path) -> Iterator[tuple[str, Path | None, Path | None]]:
    """Each one's name in `folder`, a copy of it at `revision`, and its path. None where absent."""
    parent = folder.absolute().parent

    def git(*words: str) -> bytes:
        with trying_to("run git"):
            command = ["git", "--literal-pathspecs", *words]
            done = subprocess.run(command, cwd=parent, capture_output=True, check=False)
        if done.returncode:
            cause = done.stderr.decode(errors="replace").strip().partition("\n")[0]
            raise InputError(
                f"cannot read the snapshots at {revision!r} ({cause}). A shallow clone needs "
                "that commit fetched."
            )
        return done.stdout

    def listed(*words: str) -> set[Path]:
        names = git(*words, "--", folder.name).decode(errors="surrogateescape").split("\0")
        return {parent / name for name in names if name.endswith(".json")}

    commit = git("rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
    commit_id, folder = commit.decode().strip(), parent / folder.name
    then = listed("ls-tree", "-r", "-z", "--name-only", commit_id)
    now = set(folder.rglob("*.json"))
    edited = listed("diff", "-z", "--name-only", "--no-renames", "--relative", commit_id)
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch, "snapshot.json")
        for path in sorted(edited | (now - then)):
            if path in then:
                blob = f"{commit_id}:./{path.relative_to(parent)}"
                copy.write_bytes(git("cat-file", "--filters", blob))
            name = path.relative_to(folder).as_posix()
            yield name, copy if path in then else None, path if path in now else None
