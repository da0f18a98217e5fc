import os
import tracemalloc
from contextlib import contextmanager

import msgspec
import pytest

from quantgate import InputError
from quantgate.data.prompts import read_template
from quantgate.data.records import read_records
from quantgate.data.stored import MAX_STORED_BYTES, Damaged, read_stored

STORED = '{\n "format": "quantgate-note",\n "version": 1,\n "text": "नदी"\n}\n'


class Note(msgspec.Struct):
    text: str


@pytest.fixture
def path(tmp_path):
    return tmp_path / "note.json"


def read(path):
    return read_stored(path, Note, "quantgate-note", 1)


@contextmanager
def allocating_under(limit):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < limit
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_copy_saved_by_another_program_opens(path, encoding, line_end):
    path.write_bytes(STORED.replace("\n", line_end).encode(encoding))
    assert read(path) == Note("नदी")


@pytest.mark.parametrize("encoding", ["utf-16", "utf-32", "latin-1"])
def test_a_copy_in_another_encoding_is_refused_and_not_taken_for_damaged(path, encoding):
    path.write_bytes(STORED.replace("नदी", "café").encode(encoding))
    with pytest.raises(InputError, match="Save it as UTF-8") as raised:
        read(path)
    assert not isinstance(raised.value, Damaged)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "truncated"),
        (b"<<<<<<< HEAD\n" + STORED.encode(), "merge conflict"),
        (STORED.replace("\n", "\r\n<<<<<<< HEAD\r\n", 1).encode(), "merge conflict"),
    ],
)
def test_damage_is_named(path, content, cause):
    path.write_bytes(content)
    with pytest.raises(Damaged, match=cause):
        read(path)


@pytest.mark.parametrize("reader", [read, read_template, lambda p: list(read_records(p, ["a"]))])
def test_a_huge_file_is_refused_unread_and_not_called_damaged(path, reader):
    path.write_text(STORED)
    os.truncate(path, MAX_STORED_BYTES + 1)
    with allocating_under(200_000), pytest.raises(InputError, match="over the limit") as caught:
        reader(path)
    assert type(caught.value) is InputError


def test_a_missing_file_is_not_called_damaged(path):
    with pytest.raises(InputError, match="cannot read") as caught:
        read(path)
    assert type(caught.value) is InputError


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_one_copy_of_the_file_is_held(path, encoding):
    path.write_text(STORED + " " * 5_000_000, encoding)
    with allocating_under(5_500_000):
        read(path)
