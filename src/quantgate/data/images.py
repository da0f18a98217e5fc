"""Reads the images of a conversation, in the forms in which they are logged.

Each becomes an `image_url` part with a data URL, which is what a chat server is sent.

# Images

A prompt may hold up to 16 images, each of up to 20 MB and 40 million pixels. Paths are relative to
the prompt file.

```json
{"prompt": "Compare <image> with <image>.", "images": ["a.png", "b.png"]}
```

In `messages`, these content parts are read: `image_url` with a data URL, `image` with a `path`, the
Responses API's `input_image`, and Anthropic's `source`. The images are part of the workload, so a
snapshot is not comparable once one has changed.

An image is never dropped. It is an error if an image is missing, damaged or on the web, or if the
model or the engine takes none. Images are also refused in the `production` preset, in a task of
your own, and when a chat server is timed.
"""

import base64
import hashlib
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from io import BytesIO
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from quantgate.data.image_tokens import Image
from quantgate.data.layouts import Row, parsed_cell
from quantgate.errors import InputError

MAX_IMAGES, MAX_IMAGE_BYTES, MAX_PIXELS = 16, 20_000_000, 40_000_000
_TYPES = ("image_url", "input_image", "image")
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
# Where the text of a data set marks the place of the next image in its `images` column.
_TAG = "<image>"


def is_image(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") in _TYPES


def image_parts(messages: Sequence[Mapping[str, Any]]) -> Iterator[Mapping[str, Any]]:
    contents = (one.get("content") for one in messages)
    return (part for one in contents if isinstance(one, list) for part in one if is_image(part))


def listed_images(row: Mapping[str, Any]) -> object:
    """The value of a row's or a message's own column of images, if it has one."""
    names = (
        "images",
        "image",
        "image_url",
        "image_urls",
        "image_path",
        "image_paths",
        "image_file",
    )
    return next(filter(None, map(row.get, names)), None)


def as_part(data: bytes) -> Row:
    """The content part for the bytes of an image file."""
    url = f"data:{_checked(data)[1]};base64,{base64.b64encode(data).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def image_of(part: Mapping[str, Any]) -> Image:
    return _checked(_read(_source(part), Path()))[0]


def with_images_read(messages: list[Row], listed: object, folder: Path) -> list[Row]:
    """Read each image into its message. `listed` is the row's own column of them, if it has one."""
    # Ollama's API lists them on the message, in base64.
    messages = [_with_own_images(one) if listed_images(one) else one for one in messages]
    listed = parsed_cell(listed) or listed or []
    files = [*listed] if isinstance(listed, list) else [listed]
    if files and not any(image_parts(messages)):
        messages = _with_places(messages, len(files))
    parts = [*image_parts(messages)]
    if len(parts) > MAX_IMAGES:
        raise InputError(f"it has {len(parts):,} images, and the limit is {MAX_IMAGES}")
    places = sum(not _source(part) for part in parts)
    if places != len(files):
        raise InputError(f"it has places for {places} images, and lists {len(files)}")

    def read(part: Any) -> Any:
        return as_part(_read(_source(part) or files.pop(0), folder)) if is_image(part) else part

    return [
        {**one, "content": [*map(read, one["content"])]} if any(image_parts([one])) else one
        for one in messages
    ]


def _with_own_images(message: Row) -> Row:
    listed, content = listed_images(message), message.get("content") or ""
    parts = [
        {"type": "image", "data" if re.fullmatch(r"[\w+/=]{64,}", str(one)) else "path": one}
        for one in (listed if isinstance(listed, list) else [listed])
    ]
    parts += content if isinstance(content, list) else [{"type": "text", "text": content}]
    return {key: value for key, value in message.items() if value is not listed} | {
        "content": parts
    }


def _with_places(messages: list[Row], count: int) -> list[Row]:
    """Put an empty image part at each tag, or with no tags, before the first user's text."""
    is_tagged = any(_TAG in str(one.get("content")) for one in messages)
    first = next((one for one in messages if one.get("role") == "user"), None)
    placed = []
    for one in messages:
        content = one.get("content")
        if isinstance(content, str) and (_TAG in content or (one is first and not is_tagged)):
            pieces = re.split(f"({_TAG})", content if is_tagged else _TAG * count + content)
            parts = [
                {"type": "image"} if piece == _TAG else {"type": "text", "text": piece}
                for piece in pieces
                if piece
            ]
            one = {**one, "content": parts}
        placed.append(one)
    return placed


def _source(part: Mapping[str, Any]) -> object:
    """The file or the data that a part names, in OpenAI's, Anthropic's or transformers' form."""
    for key in ("image_url", "image", "url", "path", "source", "file_id", "data", "base64"):
        if isinstance(value := part.get(key), Mapping):
            return _source(value)
        if value:
            return f"data:;base64,{value}" if key in ("data", "base64") else value
    return None


def _read(source: object, folder: Path) -> bytes:
    if isinstance(source, Mapping):  # As `datasets` stores an image.
        source = source.get("bytes") or _source(source)
    if isinstance(source, bytes):
        return source
    if not isinstance(source, str):
        raise InputError("an image needs the path of a file, or a data URL")
    if source.startswith("data:"):
        try:
            return base64.b64decode(source.partition(",")[2])
        except ValueError:
            raise InputError("the data URL of an image is not valid base64") from None
    if re.match(r"(?!file:)\w+://", source):
        raise InputError("an image is on the web, where it may change: give it as a local file")
    name = unquote(source[len("file://") :]) if source.startswith("file://") else source
    try:
        if not (file := folder / Path(name).expanduser()).is_file():
            raise InputError(f"there is no image at {file}")
        with file.open("rb") as stream:
            return stream.read(MAX_IMAGE_BYTES + 1)
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"cannot read the image {name[:80]!r}: {type(error).__name__}") from None


@lru_cache(maxsize=MAX_IMAGES)
def _checked(data: bytes) -> tuple[Image, str]:
    """The image and its media type. Its size is checked before it is decoded."""
    from PIL import Image as Pillow

    if len(data) > MAX_IMAGE_BYTES:
        raise InputError(f"an image is over the limit of {MAX_IMAGE_BYTES:,} bytes")
    too_large = InputError(f"an image is over the limit of {MAX_PIXELS:,} pixels")
    try:
        with warnings.catch_warnings(action="ignore"):
            opened = Pillow.open(BytesIO(data), formats=_FORMATS)
        if opened.width * opened.height > MAX_PIXELS:
            raise too_large
        pixels = repr(opened.size).encode() + opened.convert("RGB").tobytes()
    except Pillow.DecompressionBombError:
        raise too_large from None
    except (OSError, ValueError, SyntaxError):
        raise InputError(f"an image is damaged, or is none of {', '.join(_FORMATS)}") from None
    # Libraries compress a PNG to different bytes, and decode a JPEG to different pixels.
    key = hashlib.sha256(pixels if opened.format == "PNG" else data).hexdigest()[:16]
    return Image(key, data), Pillow.MIME[opened.format or ""]
