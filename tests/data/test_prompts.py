import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from quantgate import InputError
from quantgate.data.prompts import read_prompts

TEXTS = ['Say "hi", then stop', "नमस्ते; 007", "NA"]
JSONL = "".join(json.dumps({"prompt": text}, ensure_ascii=False) + "\n" for text in TEXTS)
CSV = 'id,prompt\n1,"Say ""hi"", then stop"\n2,नमस्ते; 007\n3,NA\n'


def read(folder, name, content):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_prompts(str(path))


def test_the_shipped_workload_has_every_kind():
    prompts = read_prompts(None)
    assert len(prompts) >= 32
    kinds = {"chat", "long-chat", "tool", "code", "arithmetic", "script", "completion"}
    assert {tag for prompt in prompts for tag in prompt.tags} == kinds


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.jsonl", JSONL),
        ("p.jsonl", JSONL.encode("utf-8-sig")),
        ("p.JSONL", JSONL.replace("\n", "\r\n\r\n").replace("prompt", " Prompt ")),
        ("p.jsonl", json.dumps([{"prompt": text} for text in TEXTS], indent=2)),
        ("p.json", json.dumps(TEXTS)),
        ("p.txt", "\r\n\r\n".join(TEXTS)),
        ("p.csv", CSV),
        (
            "p.csv",
            "Our prompts, 2025\n\n" + CSV.replace("\n2", "\n,\n2").replace("prompt", "PROMPT"),
        ),
        ("p.csv", 'id;prompt\n1;"Say ""hi"", then stop"\n2;"नमस्ते; 007"\n3;NA\n'),
        ("p.csv", 'id, prompt\n1, "Say ""hi"", then stop"\n2, नमस्ते; 007\n3, NA\n'),
        ("p.tsv", "prompt\n" + "\n".join(TEXTS)),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content):
    assert [prompt.gist for prompt in read(tmp_path, name, content)] == TEXTS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.jsonl", "", "holds no prompts"),
        ("p.jsonl", JSONL + "{oops", "line 4, column 2: not valid JSON"),
        ("p.jsonl", '{"promt": "a"}', "Found 'promt'. Did you mean 'prompt'?"),
        ("p.jsonl", '{"prompt": "a", "text": "b"}', "line 1: give exactly one"),
        ("p.jsonl", '{"prompt": "a", "prompt": "b"}', "'prompt' is given twice"),
        ("p.jsonl", '{"prompt": 4}', "`prompt` must be a string"),
        ("p.jsonl", '{"messages": [{"content": "a"}]}', "needs a `role`"),
        ("p.jsonl", '{"id": 1, "prompt": "a"}\n' * 2, "line 2: the id '1' is used twice"),
        ("p.jsonl", '{"prompt": "\\ud83d"}', "half of a character"),
        ("p.json", "[" * 100_000, "nested more than 64"),
        ("p.jsonl", JSONL.encode("utf-16"), "line 1: not UTF-8, but perhaps UTF-16"),
        ("p.jsonl", JSONL.encode("utf-16-be"), "line 1: a NUL byte, so this is UTF-16"),
        ("p.tsv", "prompt\r\nHi\r\n".encode("utf-16"), "line 1: not UTF-8, but perhaps UTF-16"),
        ("p.txt", b"fine\ncaf\xe9\n", "line 2: not UTF-8"),
        ("p.csv", "prompt\nOne, two\n", "line 2: 2 cells under 1 columns"),
        ("p.csv", 'prompt\n"Open\nNext\n', "line 2: a quoted cell is malformed"),
        ("p.csv", "a,b\n1,2\n", "no header"),
        ("p.csv", "", "is empty"),
        ("p.csv", "id,prompt\n1,\n", "line 2: `prompt` is empty"),
        ("p.csv", "prompt\nHi\0\n", "line 2: a NUL byte"),
        ("p.jsonl", '{"messages": [{"role": "", "content": "a"}]}', "needs a `role`"),
        ("p.xlsx", "PK", "cannot read .xlsx"),
    ],
)
def test_mistakes_name_the_place(tmp_path, name, content, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read(tmp_path, name, content)


@given(st.lists(st.text().filter(str.strip), min_size=1), st.booleans())
def test_any_text_survives_json_lines(tmp_path_factory, texts, ascii_only):
    content = "\n".join(json.dumps({"text": text}, ensure_ascii=ascii_only) for text in texts)
    assert [p.text for p in read(tmp_path_factory.getbasetemp(), "p.jsonl", content)] == texts
