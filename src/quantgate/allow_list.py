"""Decides which values of engine arguments and variables may be stored as they are.

Any other value may be a secret under an ordinary name, so only a short hash of it is kept. That
still shows a change. An engine's own process imports this module, so it uses the standard library.
"""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

# How a stored value starts if only its hash is kept.
HASHED = ("(long; hash ", "(hash ")
# The variables of engines, kernels and drivers.
ENGINE_VARIABLE = re.compile(
    r"(VLLM|PYTORCH|TORCH(INDUCTOR|DYNAMO)?|CUDA|CUBLAS(LT)?|CUDNN|NVIDIA_TF32|NCCL|TRITON"
    r"|FLASHINFER|FLASH_ATTENTION|HIP(BLASLT)?|HSA|ROCM|ROCBLAS|GGML|LLAMA_ARG|MKL|ONEDNN|DNNL"
    r"|ATEN|BNB)_.*"
)
# Arguments that choose among an engine's options, by how their name ends, and llama.cpp's flags.
_CHOICE = re.compile(
    r"(^|[._-])(d?type(-[kv])?|backend|mode|format|method|quantization|parser|policy|device(_map)?"
    r"|impl(ementation)?|strategy|runner|scoring|scaling|ops|version|ct[kv]|fa|flash-attn|sm)$"
)
# Arguments that name a model, a file or a server.
_PLACE = re.compile(
    r"(^|[._-])(model(_name)?|tokenizer|revision|path|file|dir|folder|server|base_url|env|lora)$"
)
_SWITCH = re.compile(r"(?i)|true|false|on|off|auto|none|null|-?[\d.]{1,5}")
_NUMBER = re.compile(r"-?\d{1,12}(\.\d+)?(e[+-]?\d+)?")
_FLAG = re.compile(r"(--?[a-zA-Z][a-zA-Z-]{0,39})(?:=(.*))?", re.DOTALL)
_URL = re.compile(r"(https?://[^/?]+)(.*)")
_URL_PART = re.compile(r"([/=])([^/?&=]+)")
# Words and small numbers, such as FLASH_ATTN, fp8_e4m3, :4096:8 or expandable_segments:True.
_WORDS = re.compile(r"(?i)([_:,=.+^ -]*([a-z]{1,14}\d{0,3}|e\dm\d|\d{1,5})(?![a-z\d])){1,8}")


def stored_variable(name: str, value: str) -> str:
    """An environment variable's value, or its hash."""
    is_listed = ENGINE_VARIABLE.fullmatch(name) and _WORDS.fullmatch(value)
    return value if is_listed or _SWITCH.fullmatch(value) or _is_covered(value) else _hashed(value)


def stored_argument(name: str, text: str) -> str:
    """An argument's value, in which a list is JSON, with a hash for each part that is unlisted."""
    if text.startswith("["):
        with suppress(ValueError):
            return json.dumps(_in_value(name, json.loads(text), set()))
    return str(_in_value(name, text, set()))


def opaque_values(arguments: Any) -> Iterator[str]:
    """The unlisted values that are neither words nor paths, and so are also masked in free text."""
    unlisted: set[str] = set()
    _in_value("", arguments, unlisted)
    return (one for one in unlisted if not (_WORDS.fullmatch(one) or re.search(r"^[./~]|\s", one)))


def _in_value(name: str, value: Any, unlisted: set[str]) -> Any:
    if isinstance(value, Mapping):
        return {key: _in_value(f"{name}.{key}", one, unlisted) for key, one in value.items()}
    if isinstance(value, list | tuple):
        # In a command line, a value goes by the flag before it.
        flags = (_FLAG.fullmatch(str(one)) for one in ["", *value])
        names = (flag[1] if flag and flag[2] is None else name for flag in flags)
        return [_in_value(key, one, unlisted) for key, one in zip(names, value, strict=False)]
    text = str(value)
    if flag := _FLAG.fullmatch(text):
        return text if flag[2] is None else f"{flag[1]}={_in_value(flag[1], flag[2], unlisted)}"
    if url := _URL.fullmatch(text):
        return url[1] + _URL_PART.sub(lambda part: _in_url(part, unlisted), url[2])
    is_listed = _PLACE.search(name) or (_CHOICE.search(name) and _WORDS.fullmatch(text))
    if is_listed or _SWITCH.fullmatch(text) or _NUMBER.fullmatch(text) or _is_covered(text):
        return value
    unlisted.add(text)
    return _hashed(text)


def _in_url(part: re.Match[str], unlisted: set[str]) -> str:
    """Gateways take their key as a part of the path, or in the query."""
    lead, text = part.groups()
    if (_WORDS if lead == "/" else _SWITCH).fullmatch(text) or _is_covered(text):
        return part[0]
    unlisted.add(text)
    return lead + _hashed(text)


def _is_covered(text: str) -> bool:
    """Whether it is a hash already, or a secret that was known for one."""
    return bool(re.fullmatch(r"\((hidden|(long; )?hash \w+)\)", text))


def _hashed(text: str) -> str:
    """Too short to confirm a guess at the value, and long enough to show a change."""
    return f"(hash {hashlib.sha256(json.dumps(text).encode()).hexdigest()[:4]})"
