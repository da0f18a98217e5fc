"""Translation sets, in the layouts in which they are published."""

import json

import pytest
from support.data import task, write_rows

from quantgate import InputError

TEXTS = {"eng_Latn": ["Open", "Rain"], "hin_Deva": ["खुला", "बारिश"], "tam_Taml": ["திற", "மழை"]}
PAIRS = [*zip(TEXTS["eng_Latn"], TEXTS["hin_Deva"], strict=True)]


def pairs(data, src="en", tgt="hi", **keys):
    items = task("translation", data=str(data), src=src, tgt=tgt, **keys).items
    return [(item.fields["input"], item.fields["reference"]) for item in items]


def data_set(folder, configs):
    """As on the Hub. `configs` has each configuration's rows by split."""
    listed = [
        {
            "config_name": name,
            "data_files": [{"split": s, "path": f"data/{name}-{s}.jsonl"} for s in splits],
        }
        for name, splits in configs.items()
    ]
    for name, splits in configs.items():
        for split, rows in splits.items():
            write_rows(folder / "data" / f"{name}-{split}.jsonl", rows)
    (folder / "README.md").write_text(f"---\nconfigs: {json.dumps(listed)}\n---\n")
    return folder


def plus_rows(code, mark=""):
    language, script = code.split("_")
    return [
        {"id": n, "iso_639_3": language, "iso_15924": script, "text": text + mark}
        for n, text in enumerate(TEXTS[code])
    ]


def test_in22s_source_column_is_where_a_sentence_came_from(tmp_path):
    file = tmp_path / "in22.csv"
    file.write_text(
        "id,context,source,url,domain,eng_Latn,hin_Deva\n"
        "1,,a notice,,daily life,The shop is open.,दुकान खुली है।\n"
        "2,,a newspaper,,weather,It rained all night.,पूरी रात बारिश हुई।\n"
    )
    found = pairs(file)
    assert found[1] == ("It rained all night.", "पूरी रात बारिश हुई।")
    assert pairs(file, "hi", "en") == [pair[::-1] for pair in found]


def test_flores_200_has_a_column_for_each_language_and_no_test_split(tmp_path):
    def rows(mark):
        return [{f"sentence_{c}": TEXTS[c][n] + mark for c in TEXTS} for n in range(2)]

    folder = data_set(tmp_path, {"all": {"dev": rows("?"), "devtest": rows("")}})
    assert pairs(folder) == pairs(folder, split="devtest", data_config="all") == PAIRS
    assert pairs(folder, split="dev")[0] == ("Open?", "खुला?")


@pytest.mark.parametrize("config", [None, "eng_Latn", "hin_Deva"])
def test_flores_plus_has_a_configuration_for_each_language(tmp_path, config):
    configs = {c: {"dev": plus_rows(c, "?"), "devtest": plus_rows(c)} for c in TEXTS}
    configs["hin_Deva"]["devtest"].reverse()
    assert pairs(data_set(tmp_path, configs), data_config=config) == PAIRS


def test_flores_plus_as_one_table_and_as_downloaded(tmp_path):
    whole = write_rows(tmp_path / "all.jsonl", [row for code in TEXTS for row in plus_rows(code)])
    for code in TEXTS:
        write_rows(tmp_path / "flores" / "devtest" / f"{code}.jsonl", plus_rows(code))
    assert pairs(whole) == pairs(tmp_path / "flores") == PAIRS
    with pytest.raises(InputError, match="has no rows in ben_Beng"):
        pairs(whole, src="bn")
