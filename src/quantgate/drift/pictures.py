"""Seeded pictures of text, charts and shapes, with questions that only the picture can answer.

They are drawn as arrays, so that no release of a library can change a pixel and void a snapshot.
"""

import random
from collections.abc import Callable, Iterator
from functools import cache
from io import BytesIO
from itertools import count, islice

import numpy as np
from numpy.typing import NDArray

from quantgate.data.images import as_part
from quantgate.data.prompts import Prompt

Canvas = NDArray[np.uint8]
# Gives a seeded whole number below its argument.
Draw = Callable[[int], int]

# Wide and tall, since processors cut them into different grids of tiles.
_SIZES = ((768, 192), (448, 224), (160, 640), (1024, 352), (336, 336))
_COLOURS = ((220, 30, 30), (30, 160, 50), (30, 70, 220), (245, 200, 20), (140, 40, 170))
_WORDS = ("HOTEL", "STOP", "SALT", "SHOP", "POST", "LATE")
# Each glyph is seven rows of five pixels, with a row in two hexadecimal digits.
_GLYPHS = {
    "A": "0e11111f111111", "E": "1f10101e10101f", "H": "1111111f111111", "L": "1010101010101f",
    "O": "0e11111111110e", "P": "1e11111e101010", "S": "0f10100e01011e", "T": "1f040404040404",
    "2": "0e11010608101f", "3": "1e01010e01011e", "4": "1111111f010101", "7": "1f010204040404",
    " ": "00000000000000",
}  # fmt: skip
_DESCRIBE = "Describe this picture in detail."


def picture_prompts(number: int) -> list[Prompt]:
    return [*islice(_prompts(), number)]


def _prompts() -> Iterator[Prompt]:
    for at in count():
        kind, (_, *questions) = [*_KINDS.items()][at % len(_KINDS)]
        for turn, question in enumerate([*questions, _DESCRIBE], 1):
            content = [as_part(_picture(at)), {"type": "text", "text": question}]
            messages = [{"role": "user", "content": content}]
            yield Prompt(messages=messages, id=f"{kind}-{at + 1}-{turn}", tags=[kind])


@cache
def _picture(number: int) -> bytes:
    from PIL import Image

    chance, (width, height) = random.Random(f"picture {number}"), _SIZES[number % len(_SIZES)]
    canvas, file = np.full((height, width, 3), 255, np.uint8), BytesIO()
    # Only `random()` is promised to give the same numbers in every version of Python.
    [*_KINDS.values()][number % len(_KINDS)][0](canvas, lambda below: int(chance.random() * below))
    Image.fromarray(canvas).save(file, "PNG")
    return file.getvalue()


def _text(canvas: Canvas, draw: Draw) -> None:
    text = f" {_WORDS[draw(len(_WORDS))]} {'2347'[draw(4)]}{'2347'[draw(4)]} "
    rows = np.array([[*bytes.fromhex(_GLYPHS[letter])] for letter in text], np.uint8).T
    dots = np.unpackbits(rows[..., None], axis=2)[..., 2:].reshape(7, -1)
    scale = min(canvas.shape[1] // dots.shape[1], canvas.shape[0] // 9)
    ink = dots.repeat(scale, 0).repeat(scale, 1).astype(bool)
    top = (canvas.shape[0] - len(ink)) // 2
    canvas[top : top + len(ink), : ink.shape[1]][ink] = _COLOURS[draw(3)]


def _chart(canvas: Canvas, draw: Draw) -> None:
    (height, width, _), first, bars = canvas.shape, draw(5), 3 + draw(3)
    step, base = width // (bars + 1), height * 9 // 10
    canvas[base : base + 3, step // 4 :] = canvas[:base, step // 4 : step // 4 + 3] = 0
    for bar in range(bars):
        left, top = step // 2 + bar * step, base - base * (2 + draw(8)) // 10
        canvas[top:base, left : left + step * 2 // 3] = _COLOURS[(first + bar) % len(_COLOURS)]


def _shapes(canvas: Canvas, draw: Draw) -> None:
    canvas = canvas if canvas.shape[1] >= canvas.shape[0] else canvas.transpose(1, 0, 2)
    (height, width, _), first = canvas.shape, draw(15)
    radius = min(height, width // 3) * 2 // 5
    for at in range(3):
        y, x = np.ogrid[-(height // 2) : height - height // 2, :width]
        x = x - width * (2 * at + 1) // 6
        square = np.maximum(abs(x), abs(y)) < radius
        shapes = (x**2 + y**2 < radius**2, square, square & (2 * abs(x) < y + radius))
        canvas[shapes[(first + at) % 3]] = _COLOURS[(first + at) % len(_COLOURS)]


# By kind: what draws it, and two questions about it.
_KINDS: dict[str, tuple[Callable[[Canvas, Draw], None], str, str]] = {
    "text": (_text, "What is written here?", "Describe the colour and the style of the letters."),
    "chart": (_chart, "Which bar is the tallest? Explain.", "List the colours of all the bars."),
    "shapes": (_shapes, "Name each shape and its colour.", "Describe where the circle is."),
}
