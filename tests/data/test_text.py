import pytest

from quantgate import InputError
from quantgate.text import read_lines, read_text, read_utf8

WIDE = ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]
TEXTS = ["a", "é 5€ “नमस्ते” 😀\n", "!!\x1b[0m ÿ的ж{}#\n", "नमस्ते दुनिया\n"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "text.txt"


def lines(path):
    return [line for _, line in read_lines(path)]


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("text", TEXTS)
def test_utf_8_is_read_with_or_without_a_byte_order_mark(path, text, mark):
    path.write_bytes((mark + text).encode())
    assert lines(path) == [read_text(path, 100)] == [read_utf8(path).decode()] == [text]


def test_joined_files_lose_their_byte_order_marks(path):
    path.write_bytes("एक\r\n".encode("utf-8-sig") + "two\r".encode("utf-8-sig"))
    assert lines(path) == ["एक\n", "two\n"]


@pytest.mark.parametrize("text", ["café!\n", "It’s “fine”\n", "fine\n" * 9000 + "Größe\n"])
def test_a_legacy_encoding_is_refused_at_its_line(path, text):
    path.write_bytes(text.encode("cp1252"))
    for read in (lines, lambda path: read_text(path, 100_000)):
        with pytest.raises(InputError, match=f"line {len(text.splitlines())}: not UTF-8"):
            read(path)


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", WIDE)
@pytest.mark.parametrize("text", TEXTS)
def test_utf_16_and_utf_32_are_refused_and_never_misread(path, text, encoding, mark):
    path.write_bytes((mark + text).encode(encoding))
    for read in (lines, lambda path: read_text(path, 100)):
        with pytest.raises(InputError, match=r"line 1: .*UTF-16.*Save it as UTF-8"):
            read(path)
