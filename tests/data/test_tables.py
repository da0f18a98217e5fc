import csv
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from quantgate import InputError
from quantgate.data.prompts import read_prompts
from quantgate.data.records import read_records

COLUMNS = ["prompt", "text", "id", "tags"]
FORMS = [(".csv", ","), (".csv", ";"), (".csv", "|"), (".tsv", "\t")]


def read(folder, content, columns=COLUMNS, suffix=".csv"):
    path = folder / f"table{suffix}"
    path.write_text(content, "utf-8")
    return [record.fields for record in read_records(path, columns)]


@pytest.mark.parametrize(("suffix", "delimiter"), FORMS)
@pytest.mark.parametrize("inner", [",", ";", " | ", "\t"])
@pytest.mark.parametrize("header", [["prompt", "topic"], ["topic", "prompt"]])
def test_a_table_in_a_cell_is_text(tmp_path, suffix, delimiter, inner, header):
    table = "Add a row:\nid,text,tags\n7,oak,tree\n8,fern,plant".replace(",", inner)
    rows = [{name: cell if name == "prompt" else "x" for name in header} for cell in ("Hi", table)]
    with (tmp_path / f"table{suffix}").open("w", newline="") as file:
        writer = csv.DictWriter(file, header, delimiter=delimiter)
        writer.writeheader()
        writer.writerows(rows)
    assert [r.fields for r in read_records(tmp_path / f"table{suffix}", COLUMNS)] == rows


def test_a_table_in_the_only_column_is_text(tmp_path):
    table = "Add a row:\nid | text\n7 | oak"
    assert read(tmp_path, f'prompt\n"{table}"\nid | text\n') == [
        {"prompt": table},
        {"prompt": "id | text"},
    ]


@given(st.lists(st.sampled_from(["id", "text", "id|text", "tags;id", "a"]), min_size=2, max_size=2))
def test_a_later_row_never_displaces_the_header(tmp_path_factory, cells):
    content = f"prompt,topic\n{','.join(cells)}\nHi,x\n"
    assert [row["prompt"] for row in read(tmp_path_factory.getbasetemp(), content)] == [
        cells[0],
        "Hi",
    ]


@pytest.mark.parametrize(
    "title",
    [
        '"Columns:\nid,text\n' + "more\n" * 30 + 'end",\n',
        'Notes;"Columns:\nid|text\nend"\n',
        '"An open quote\n',
        "Prompt,\n",
        "Text\n\n",
    ],
)
def test_a_title_is_not_the_header(tmp_path, title):
    assert read(tmp_path, f'{title}id,prompt\n1,"a, b"\n') == [{"id": "1", "prompt": "a, b"}]


@pytest.mark.parametrize(
    "content", ['prompt\n"Sort:\noak"\n', 'id\tprompt\n1\t"Sort:\nname\tkind\noak\ttree"\n']
)
def test_a_tsv_cell_whose_lines_could_be_rows_is_refused(tmp_path, content):
    with pytest.raises(InputError, match="line 2: this quote may open a cell"):
        read(tmp_path, content, suffix=".tsv")


def test_a_leading_space_is_kept_unless_the_header_has_one_too(tmp_path):
    assert read(tmp_path, "id,text\n1, a\n") == [{"id": "1", "text": " a"}]
    assert read(tmp_path, "text\n a\n") == [{"text": " a"}]


def test_a_header_cell_may_span_lines(tmp_path):
    assert read(tmp_path, '"Notes\n(draft)",prompt\nx,Hi\n') == [
        {"Notes\n(draft)": "x", "prompt": "Hi"}
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('question\n"Add a row:\nid | text\n7 | oak"\n', "no header"),
        ("Text,English\n\nid,prompt\n1,Hi\n", "lines 1 and 3 could both be the header"),
    ],
)
def test_a_doubtful_header_is_refused(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content)


@pytest.mark.parametrize(("suffix", "delimiter"), FORMS)
def test_columns_by_number_are_counted_in_rows_and_not_lines(tmp_path, suffix, delimiter):
    content = '"a\nb"~"c\nd"~e\nf~g~h\n'.replace("~", delimiter)
    assert read(tmp_path, content, ["1"], suffix) == [
        {"1": "a\nb", "2": "c\nd", "3": "e"},
        {"1": "f", "2": "g", "3": "h"},
    ]


@pytest.mark.parametrize(
    "answer", ["1,125", "1.125", "-12,500", "#### 1,125", "1,125 €", "0,125 kg"]
)
def test_a_number_that_semicolons_make_ambiguous_is_refused_by_its_row(tmp_path, answer):
    path = tmp_path / "t.csv"
    path.write_text(f"question;answer\nA?;0.125\nB?;{answer}\n")
    with pytest.raises(InputError, match="line 3: in a file with semicolons"):
        [*read_records(path, ["question", "answer"], ["answer"])]
    path.write_text(f'question,answer\nA?,"{answer}"\n')
    assert len([*read_records(path, ["question", "answer"], ["answer"])]) == 1


@pytest.mark.parametrize(
    "last",
    [
        "Total,7",
        "Total (4 questions),7",
        'Total,"1,234"',
        "Total,$10",
        "Grand total:,12",
        "Gesamt,40",
        "Среднее итого,40",
    ],
)
def test_a_row_of_totals_is_refused(tmp_path, last):
    path = tmp_path / "t.csv"
    path.write_text("question,answer\n" + "What is 5+5?,10\n" * 4 + last)
    with pytest.raises(InputError, match=r"line 6: this looks like a row of totals"):
        [*read_records(path, ["question", "answer"])]


@pytest.mark.parametrize("error", ["#N/A", "#REF!", "#NAME?", "Err:502"])
def test_a_formulas_error_is_refused_in_a_column_that_is_read(tmp_path, error):
    path = tmp_path / "t.csv"
    path.write_text(f"question,answer,notes\nA?,a,{error}\nB?,{error},")
    with pytest.raises(InputError, match=r"line 3: .* is a formula's error"):
        [*read_records(path, ["question", "answer"])]


def test_short_rows_and_the_word_total_are_no_totals(tmp_path):
    path = tmp_path / "t.csv"
    path.write_text(
        "question,answer\nsum,1\ncat,1\ndog,1\nbanana,3\nTotal,Gesamt\nTotal of 2 and 2?,4"
    )
    assert len([*read_records(path, ["question", "answer"])]) == 6


@pytest.mark.parametrize(
    ("item", "words"),
    [("[" * 100_000, "item 2: nested more than 64"), (str([0] * 999), "item 2: it holds over 500")],
    ids=["deep", "wide"],
)
def test_a_streamed_item_is_refused_before_it_is_built(tmp_path, monkeypatch, item, words):
    monkeypatch.setattr("quantgate.data.records._STREAMED", 0)
    monkeypatch.setattr("quantgate.data.records._MOST_VALUES", 500)
    (tmp_path / "t.json").write_text(f'[{{"prompt": "a", "b": [1]}}, {item}')
    with pytest.raises(InputError, match=words):
        [*read_records(tmp_path / "t.json", ["prompt"])]


@pytest.mark.parametrize("key", ["prompt", "text"])
def test_a_huge_prompt_is_refused_before_it_is_tokenized(tmp_path, key):
    (tmp_path / "t.jsonl").write_text(json.dumps({key: "a " * 2_100_000}))
    with pytest.raises(InputError, match=r"line 1: the prompt has 4,200,0\d\d characters"):
        read_prompts(str(tmp_path / "t.jsonl"))
