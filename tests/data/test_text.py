import pytest

from quantgate import InputError
from quantgate.text import read_lines, read_text

UNMARKED = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "text.txt"


def lines(path):
    return [line for _, line in read_lines(path)]


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", UNMARKED)
@pytest.mark.parametrize("text", ["a", "é 5€ “नमस्ते” 😀\n", "!!\x1b[0m ÿ的ж{}#\n"])
def test_every_unicode_encoding_is_read(path, text, encoding, mark):
    path.write_bytes((mark + text).encode(encoding))
    assert lines(path) == [read_text(path, 100)] == [text]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_joined_files_lose_their_byte_order_marks(path, encoding):
    path.write_bytes("एक\r\n".encode(encoding) + "two\r".encode(encoding))
    assert lines(path) == ["एक\n", "two\n"]


@pytest.mark.parametrize("text", ["café!\n", "It’s “fine”\n", "fine\n" * 9000 + "Größe\n"])
def test_a_legacy_encoding_is_refused_at_its_line(path, text):
    path.write_bytes(text.encode("cp1252"))
    for read in (lines, lambda path: read_text(path, 100_000)):
        with pytest.raises(InputError, match=f"line {len(text.splitlines())}: not UTF-8"):
            read(path)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_unmarked_utf_16_that_starts_in_another_script_is_never_misread(path, encoding):
    path.write_bytes("नमस्ते दुनिया\n".encode(encoding))
    for read in (lines, lambda path: read_text(path, 100)):
        with pytest.raises(InputError, match="Save it as UTF-8"):
            read(path)
