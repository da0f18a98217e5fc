import pytest

from quantgate.files import write_atomic


def test_pieces_reach_the_draft_before_the_last_is_made(tmp_path):
    def pieces():
        yield "न" * 100_000
        [draft] = tmp_path.iterdir()
        assert draft.stat().st_size
        yield "\r\n"

    write_atomic(tmp_path / "out", pieces())
    assert (tmp_path / "out").read_bytes() == ("न" * 100_000 + "\r\n").encode()


def test_a_failure_between_pieces_keeps_the_old_file(tmp_path):
    write_atomic(tmp_path / "out", "old")
    with pytest.raises(ZeroDivisionError):
        write_atomic(tmp_path / "out", (str(1 / n) for n in (1, 0)))
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
