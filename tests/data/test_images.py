"""Images in prompt files, in each form in which they are logged."""

import base64
import pickle
import struct
import zlib

import pytest
from PIL import Image
from support.data import write_rows
from support.tiny import VISION_TEMPLATE, write_tokenizer

from quantgate import InputError
from quantgate.data.image_tokens import images_of
from quantgate.data.prompts import read_prompts
from quantgate.data.tokenizer import Tokenizer
from quantgate.drift.pictures import picture_prompts

ASK = {"type": "text", "text": "What?"}


@pytest.fixture
def folder(tmp_path):
    Image.new("RGB", (4, 3), "red").save(tmp_path / "a b.png")
    Image.new("RGB", (4, 3), "blue").save(tmp_path / "b.png")
    return tmp_path


def read(folder, row):
    write_rows(folder / "prompts.jsonl", [row])
    [prompt] = read_prompts(str(folder / "prompts.jsonl"))
    return prompt


def asking(*parts):
    return {"messages": [{"role": "user", "content": [*parts, ASK]}]}


def test_every_form_gives_the_same_prompt(folder):
    data = base64.b64encode((folder / "a b.png").read_bytes()).decode()
    url = f"data:image/png;base64,{data}"
    in_responses = [{"type": "input_image", "image_url": url}, ASK | {"type": "input_text"}]
    rows = [
        asking({"type": "image_url", "image_url": {"url": url, "detail": "low"}}),
        asking({"type": "image_url", "image_url": (folder / "a b.png").as_uri()}),
        asking({"type": "image", "path": "a b.png"}),
        asking({"type": "image", "image": "a b.png"}),
        asking({"type": "image", "source": {"type": "base64", "data": data}}),
        asking({"type": "image"}) | {"images": ["a b.png"]},
        {"input": [{"role": "user", "content": in_responses}]},
        {"conversations": [{"from": "human", "value": "<image>What?"}], "image": "a b.png"},
        {"prompt": "What?", "image": "a b.png"},
        {"prompt": "What?", "image_url": {"url": url}},
        {"messages": [{"role": "user", "content": "What?", "images": [data]}]},
    ]
    tokenizer = Tokenizer(write_tokenizer(folder / "model", VISION_TEMPLATE, ["<image>"]))
    [tokens] = {tokenizer.encode(read(folder, row)) for row in rows}
    assert tokenizer.decode(tokens, special=True) == "<s>[user]<image>What?[assistant]"
    assert images_of(tokens)[0].opened().getpixel((0, 0)) == (255, 0, 0)
    other = tokenizer.encode(read(folder, {"prompt": "What?", "image": "b.png"}))
    assert (other != tokens, [*other] == [*tokens]) == (True, True)
    kept = pickle.loads(pickle.dumps(((1,) + tokens + (2,))[1:-1]))  # noqa: RUF005
    assert kept == tokens


def claiming(width, height):
    """A PNG file that states this size, and has no pixels."""

    def chunk(data):
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    head = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(head) + chunk(b"IDAT")


@pytest.mark.parametrize(
    ("images", "content", "cause"),
    [
        (["gone.png"], b"", "there is no image at"),
        (["https://example.com/a.png?key=1"], b"", "on the web"),
        (["x"], b"password", "is damaged, or is none of"),
        (["x"], claiming(4, 4), "is damaged, or is none of"),
        (["x"], claiming(7000, 7000), "40,000,000 pixels"),
        (["x"], claiming(70000, 70000), "40,000,000 pixels"),
        pytest.param(["x"], bytes(20_000_001), "20,000,000 bytes", id="large"),
        (["b.png"] * 17, b"", "the limit is 16"),
        (["data:image/png;base64,A"], b"", "not valid base64"),
    ],
)
def test_an_image_that_cannot_be_read_is_an_error(folder, images, content, cause):
    (folder / "x").write_bytes(content)
    with pytest.raises(InputError, match=rf"prompts\.jsonl.*{cause}"):
        read(folder, {"prompt": "What?", "images": images})


@pytest.mark.parametrize(
    "row",
    [
        asking({"type": "image"}),
        {"prompt": "<image> or <image>?", "image": "b.png"},
        {"text": "Once", "image": "b.png"},
    ],
)
def test_each_image_needs_its_place(folder, row):
    with pytest.raises(InputError, match="places for"):
        read(folder, row)


def test_the_shipped_pictures_never_change():
    keys = [prompt.images[0].key for prompt in picture_prompts(12)[::3]]
    assert keys == ["24bd739d567218e4", "e4df07b3e958c440", "a2872799698bf8e2", "ac01da1d4175bcfa"]
