"""Keeps keys, tokens and passwords out of everything that quantgate writes or prints.

In settings, a secret is known by its place: its key, the flag before it, or its part of a URL.
`hidden` replaces those, and `remember` keeps their values so that `mask` finds them in free text,
such as a log. An engine's own process imports this module, so it uses the standard library alone.

# Secrets

Snapshots, results, logs, reports and test output hold `(hidden)` in place of a secret. quantgate
looks for secrets in `args`, `env`, `quantizer_args`, the options and its own environment:

- By name: `HF_TOKEN`, `apikey`, `client_secret`, `DB_PASSWORD`, `headers.Authorization`, and the
  variable that `api_key_env` names. `max_tokens`, `eos_token` and a dummy such as
  `api_key = "EMPTY"` are no secrets.
- By flag or label: `["--hf-token", "S"]`, `"--api-key=S"`, `"Authorization: Bearer S"`.
- By form: a token of the Hugging Face Hub, OpenAI or GitHub, under any name.
- In a URL: `https://user:S@host`, `https://host/?token=S`.

Changing a secret is no change to a snapshot or the history. A suggested command names the variable
that holds the secret, or else `$SECRET_1` for you to set.

A secret may have an ordinary name, so only these arguments and variables are stored as they are:
numbers, switches, flags, words that choose among an engine's options, and the names of a model, a
file or a server. Any other value is kept as a hash, such as `(hash 873b)`, which still shows a
change. It is also masked in logs and messages, unless it is a path, is made of plain words or holds
a space.

In free text, a secret is missed if it is split, is encoded other than for a URL or JSON, or has
under 6 characters (8 for a word, 12 for a number). Prompts and the model's answers are stored as
they are.
"""

import json
import os
import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

from quantgate.allow_list import opaque_values

HIDDEN = "(hidden)"
# Given a secret, returns the text that takes its place.
_Replace = Callable[[str], str]
# Secrets, and a pattern that matches any of them.
_Known = tuple[list[str], re.Pattern[str]]

# These two match a name in snake case.
_SECRET_NAME = re.compile(
    r"(secrets?|passw(or)?d|passphrase|credentials?|api_?keys?|(hf|hub|auth|access)_?token)(_|\d|$)"
    r"|(token|(^|_|access|secret|private)key|authorization|cookie)$"
    r"|(^|_)(auth|bearer|pass|pwd|pat|sig|signature|hft)$"
)
_ORDINARY_NAME = re.compile(
    r"_(env|file|path|dir|name|url)$|(^|_)(cache|sort|public)_key$"
    r"|(^|_)(bos|eos|pad|unk|sep|cls|mask|stop|start|end|image|video|audio|max|min|per)_token$"
)
# The tokens of the Hugging Face Hub, OpenAI and GitHub, which are secret under any name.
_TOKEN = re.compile(r"hf_[A-Za-z0-9]{30,}|sk-[\w-]{30,}|(gh[pousr]|github_pat)_\w{30,}")
# What stands where a secret could: a switch, a small number, a model's token or a customary dummy.
_NO_SECRET = re.compile(r"(?i)|true|false|none|null|empty|dummy|-?[\d.]{1,5}|<.*>|\(hidden\)")

# The first form allows one slash, which is what is left of a URL that was taken for a path.
_USERINFO = re.compile(r'(?:https?:/|://)/?([^\s/"]+)@|^([^\s/:="]+:[^\s/"]+)@[\w.-]+:\d+/?$')
_QUERY = re.compile(r"""[?&]([\w.-]+)=([^\s&#"']+)""")
# `name=`, `name:` or `--name `. The name may be quoted, as in JSON.
_LABEL = re.compile(
    r"""(?<![\w./?&-])(?:(?P<flag>--?\w[\w.-]*)["']?(?:=|,\s*|\s+(?!-))"""
    r"""|(?P<key>\w[\w.-]*)["']?\s*(?P<sign>[=:])(?![=:])\s*)"""
)
_VALUE = re.compile(
    r""""((?:\\.|[^"\\])*)"|'([^']*)'|\[([^]]*)]|((?i:(?:bearer|basic|token) +)?[^\s"']+)"""
)
# pytest shortens a long value to its two ends, with "..." between them.
_CUT_SHORT = re.compile(r"(?<![\w-])[\w-]{6,}(?=\.{3})|(?<=\.{3})[\w-]{6,}")

# The secrets of every run in this process.
_remembered: set[str] = set()
# Values that may be secrets. They are masked in free text, but a change in one is still a change.
_suspected: set[str] = set()


def remember(settings: Any, env: Mapping[str, str] | None = None) -> None:
    """Have `mask` hide the secrets in `settings` and in `env`, an engine's own variables."""
    env = env or {}
    _remembered.update(_secrets_in([settings, env]))
    # A key such as `api_key_env` names a variable that is secret whatever it is called.
    for key, variable in settings.items() if isinstance(settings, Mapping) else ():
        if key.endswith("_env"):
            value = env.get(str(variable)) or os.environ.get(str(variable))
            _remembered.update(_secrets_in({key.removesuffix("_env"): value}))


def suspect(arguments: Any, env: Mapping[str, str] | None = None) -> None:
    """Have `mask` hide the values in `arguments` and `env` that look like keys, under any name."""
    values = opaque_values([arguments, env or {}])
    _suspected.update(value for value in values if _is_distinctive(value))


def mask(text: str) -> str:
    """`text` without the remembered secrets, those of the environment, or those in a URL."""
    return masker()(text)


def masker(with_suspected: bool = True) -> Callable[[str], str]:
    """`mask` with the secrets that are known now, for many texts or for another thread."""
    secrets, known = _known(with_suspected)

    def hide_part(match: re.Match[str]) -> str:
        return HIDDEN if any(match[0] in secret for secret in secrets) else match[0]

    return lambda text: _in_urls(_CUT_SHORT.sub(hide_part, known.sub(HIDDEN, text)), _hide)


def masked(data: Any, with_suspected: bool = True) -> Any:
    """Plain data with `mask` applied to each string in it. Keys and numbers are left alone."""
    mask_text = masker(with_suspected)

    def walk(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: walk(one) for key, one in value.items()}
        if isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)(map(walk, value))
        return mask_text(value) if isinstance(value, str) else value

    return walk(data)


def hidden(settings: Any, name: str = "") -> Any:
    """`settings` with each secret replaced, however short it is. `name` is their key."""
    return masked(_in_settings(settings, name, _hide), with_suspected=False)


def hidden_text(name: str, text: str) -> str:
    """`hidden` for a value in a stored provenance, where a list is JSON."""
    if text.startswith("["):
        with suppress(ValueError):
            value = hidden(stored := json.loads(text), name)
            return text if value == stored else json.dumps(value)
    return str(hidden(text, name))


def differ(before: object, after: object) -> bool:
    """Whether two stored values differ in more than a secret, which only one of them may hide."""
    if before == after or HIDDEN in (before, after):
        return False
    if not (isinstance(before, str) and isinstance(after, str) and HIDDEN in after):
        return True
    pattern = r'[^\s"&]*'.join(map(re.escape, after.split(HIDDEN)))
    return not re.fullmatch(pattern, before)


def shell_command(words: Sequence[str]) -> str:
    """A command to paste into a shell, with a variable in the place of each secret."""
    secrets: dict[str, int] = {}

    def mark(secret: str) -> str:
        # No argument can hold a NUL.
        return f"\0{secrets.setdefault(secret, len(secrets))}\0"

    _, known = _known()
    marked = [known.sub(lambda m: mark(m[0]), word) for word in _in_settings(words, "", mark)]
    holders = {value: name for name, value in os.environ.items() if name.isidentifier()}
    variables = [
        f'"${holders[secret]}"'
        if secret in holders
        else f'"${{SECRET_{n}:?set it to what you gave here}}"'
        for n, secret in enumerate(secrets, 1)
    ]

    def quoted(word: str) -> str:
        parts = enumerate(word.split("\0"))
        return "".join(variables[int(p)] if at % 2 else p and shlex.quote(p) for at, p in parts)

    return " ".join(quoted(word) or "''" for word in marked)


def _hide(secret: str) -> str:
    return HIDDEN


def _is_secret(name: str, value: object) -> bool:
    if _TOKEN.fullmatch(str(value).strip()):
        return True
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", "_", name).lower()
    is_named = _SECRET_NAME.search(words) and not _ORDINARY_NAME.search(words)
    return bool(is_named and not _NO_SECRET.fullmatch(str(value).strip()))


def _in_settings(value: Any, name: str, replace: _Replace) -> Any:
    if isinstance(value, Mapping):
        return {key: _in_settings(one, f"{name}.{key}", replace) for key, one in value.items()}
    if isinstance(value, list | tuple):
        before = ["", *map(str, value)]
        return [
            _in_settings(one, flag if _is_value_of(flag, str(one)) else name, replace)
            for flag, one in zip(before, value, strict=False)
        ]
    if _is_secret(name, value):
        return replace(str(value))
    return _in_pairs(_in_urls(value, replace), replace) if isinstance(value, str) else value


def _is_value_of(flag: str, word: str) -> bool:
    """Whether `word` follows a secret's flag, or its name in a pair such as a header's."""
    is_name = re.fullmatch(r"[\w.-]+", flag) and (flag[0] == "-" or flag[0].isupper())
    return bool(is_name and not word.startswith("--") and _is_secret(flag, word))


def _in_urls(text: str, replace: _Replace) -> str:
    def in_userinfo(match: re.Match[str]) -> str:
        secret = match[1] or match[2]
        return match[0].replace(f"{secret}@", f"{replace(secret)}@")

    def in_query(match: re.Match[str]) -> str:
        name, value = match.groups()
        return (
            match[0].removesuffix(value) + replace(value) if _is_secret(name, value) else match[0]
        )

    return _QUERY.sub(in_query, _USERINFO.sub(in_userinfo, text))


def _in_pairs(text: str, replace: _Replace) -> str:
    """Secrets inside one string: `--api-key=S`, `Authorization: Bearer S` or an inline table."""
    pieces, done = [], 0
    for label in _LABEL.finditer(text):
        value = _VALUE.match(text, label.end())
        if label.start() < done or not value or not value.lastindex:
            continue
        start, end = value.span(value.lastindex)
        if bare := value[4]:
            if label["sign"] == ":" and bare.isalpha():
                continue  # Prose, such as a commit message in the environment.
            if label["sign"] == "=" and re.fullmatch(r"(--[\w-]+=)?", text[: label.start()]):
                end = len(text)  # The value of a KEY=VALUE option may hold anything.
        secret = text[start:end]
        if "\0" not in secret and _is_secret(label["flag"] or label["key"], secret):
            pieces += [text[done:start], replace(secret)]
            done = end
    return "".join([*pieces, text[done:]])


def _secrets_in(settings: Any) -> set[str]:
    found: set[str] = set()

    def note(secret: str) -> str:
        found.update(form for form in _forms(secret.strip()) if _is_distinctive(form))
        return HIDDEN

    _in_settings(settings, "", note)
    return found


def _forms(secret: str) -> Iterator[str]:
    """The ways in which a secret may be printed: whole or in parts, plain or escaped."""
    # The password of `user:password`, the key of `Bearer KEY`, and a line or an item of many.
    last = re.split(r"^[^:]*:|^(?i:bearer|basic|token) +", secret)[-1]
    parts = [p for p in re.split(r"""[\s,;:"']+""", secret) if len(p) >= 12]
    for text in (secret, last, *parts):
        yield from (text, repr(text)[1:-1], json.dumps(text)[1:-1], unquote(text))


def _is_distinctive(text: str) -> bool:
    """Whether it can be replaced wherever it occurs, without harm to numbers and ordinary words."""
    if re.fullmatch(r"[\d.-]*", text):
        return len(text) >= 12
    return len(unquote(text)) >= (8 if text.isalpha() else 6)


def as_echoed(secret: str) -> str:
    """A pattern for a secret as a server may repeat it: any sign may be escaped for a URL."""

    def either(sign: re.Match[str]) -> str:
        escaped = "".join(f"%(?:25)?{byte:02x}" for byte in sign[0].encode(errors="replace"))
        return f"(?:{re.escape(sign[0])}|(?i:{escaped}))"

    return re.sub("[^A-Za-z0-9]", either, secret)


def _known(with_suspected: bool = True) -> _Known:
    values = _remembered | _suspected if with_suspected else _remembered
    return _compiled(frozenset(values), frozenset(os.environ.items()))


@lru_cache(maxsize=2)
def _compiled(remembered: frozenset[str], env: frozenset[tuple[str, str]]) -> _Known:
    variables = {name: value for name, value in env if name != "PWD"}
    secrets = sorted(remembered | _secrets_in(variables), key=len, reverse=True)
    return secrets, re.compile("|".join(map(as_echoed, secrets)) or "(?!)")
