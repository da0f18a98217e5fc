"""Downloads from the Hugging Face Hub, at one commit for a whole run.

# The Hub

A branch is resolved to a commit once in a run, and parallel workers share that commit. If the Hub
fails, or is silent for 30 seconds, the commit in the cache is used. Shards on different machines
each resolve the branch, so give those a `revision`.
"""

import errno
import os
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path

from filelock import FileLock

from quantgate.errors import InputError
from quantgate.files import cache_root, digest, write_atomic
from quantgate.progress import Progress, ticking

# The seconds that the Hub may stay silent. huggingface_hub 2.8 would wait for ever.
TIMEOUT = 30.0
# By repository and revision.
_commits: dict[tuple[str, str | None], str] = {}


def forget_commits() -> None:
    """End a run: the next one asks the Hub again where each branch is."""
    _commits.clear()


def download(
    source: str,
    revision: str | None,
    wanted: list[str],
    ignored: list[str] | None,
    progress: Progress,
) -> Path:
    """The folder in the Hub's cache that holds the files which match `wanted`."""
    from huggingface_hub import get_session, snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    # The Hub draws its bars even for files that are cached. The user's own setting is kept.
    quiet = nullcontext if "HF_HUB_DISABLE_PROGRESS_BARS" in os.environ else disable_progress_bars
    try:
        with ticking(progress, f"fetching {source}"), quiet():
            if get_session().timeout.read is None:
                get_session().timeout = TIMEOUT
            commit = _commit_of(source, revision)
            folder = snapshot_download(
                source, revision=commit, allow_patterns=wanted, ignore_patterns=ignored
            )
    except InputError:
        raise
    except Exception as error:  # The Hub's errors and its HTTP client's share no base class.
        raise InputError(_advice(source, revision, error)) from None
    return Path(folder)


def _commit_of(source: str, revision: str | None) -> str:
    """Resolved once, so that a push cannot change the weights between two loads."""
    key, workers_run = (source, revision), os.environ.get("PYTEST_XDIST_TESTRUNUID")
    if key not in _commits and workers_run:  # The first of the workers decides for them all.
        file = cache_root() / "commits" / digest([workers_run, *key])
        file.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(file.parent / "lock"):
            if not file.exists():
                write_atomic(file, _resolve(source, revision))
            _commits[key] = file.read_text()
    if key not in _commits:
        _commits[key] = _resolve(source, revision)
    return _commits[key]


def _resolve(source: str, revision: str | None) -> str:
    """If the Hub is down, or denies a repository that it has served before, the cache decides."""
    from huggingface_hub import HfApi, errors

    api = HfApi()
    api.repo_info = partial(api.repo_info, timeout=TIMEOUT)  # type: ignore[method-assign]
    try:
        return api.resolve_revision(source, revision=revision).resolved
    except errors.HfHubHTTPError as error:
        if not isinstance(error, errors.RevisionNotFoundError):
            with suppress(errors.RevisionResolutionError):
                return api.resolve_revision(
                    source, revision=revision, local_files_only=True
                ).resolved
        raise


def _advice(source: str, revision: str | None, error: BaseException) -> str:
    from huggingface_hub import constants, errors

    causes = [error]
    while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
        causes.append(cause)

    def has(*kinds: type[BaseException]) -> bool:
        return any(isinstance(one, kinds) for one in causes)

    if any(
        getattr(one, "errno", 0) in (errno.ENOSPC, errno.EDQUOT) or "No space left" in str(one)
        for one in causes
    ):
        return (
            f"the disk is full, so {source} cannot be stored in {constants.HF_HUB_CACHE}. Free "
            "some space, or set HF_HOME."
        )
    if has(errors.GatedRepoError):
        return (
            f"{source} is gated. Accept its terms on its page on the Hub, and then set HF_TOKEN or "
            "run `hf auth login`."
        )
    if has(errors.RevisionNotFoundError):
        return f"{source} has no revision {revision!r} on the Hub. Check the branch, tag or commit."
    if has(errors.RepositoryNotFoundError, errors.HFValidationError):
        return (
            f"{source} is not a folder here, and the Hub has no such model. Check the name. If it "
            "is private, set HF_TOKEN or run `hf auth login`."
        )
    if has(errors.OfflineModeIsEnabled):
        return f"{source} is not in the cache, and HF_HUB_OFFLINE is set. Unset it for one run."
    lines = (line for one in reversed(causes) for line in str(one).strip().splitlines())
    return (
        f"{source} is not a folder here or in the cache, and the Hub did not serve it "
        f"({next(lines, type(error).__name__)}). Check the network and any proxy, and try again."
    )
