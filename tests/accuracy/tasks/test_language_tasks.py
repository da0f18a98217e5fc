import json

import pytest
import sacrebleu
from support.data import public, task, write_rows

from quantgate import InputError
from quantgate.accuracy.tasks import health_literacy
from quantgate.accuracy.tasks.health_literacy import extract_rewrite
from quantgate.data.records import Record

LOW = "low_health_literacy"


def figures(target, outputs, references):
    made = task("translation", src="en", tgt=target)
    tally = made.tally()
    for output, reference in zip(outputs, references, strict=True):
        tally.add(made.grade(Record("here", {"output": output, "reference": reference})))
    return tally.figures(), tally.notes()


def test_chrf_and_bleu_are_sacrebleus_corpus_scores():
    hindi, marathi = (
        public("ntrex", f"newstest2019-ref.{code}.txt").read_text().splitlines()
        for code in ("hin", "mar")
    )
    found, notes = figures("hi", marathi, hindi)
    assert found["chrf"] == sacrebleu.corpus_chrf(marathi, [hindi], word_order=2).score
    assert found["bleu"] == sacrebleu.corpus_bleu(marathi, [hindi], tokenize="intl").score
    assert "nw:2" in notes[0]
    assert figures("hi", hindi, hindi)[0]["chrf"] == 100


def test_the_wrong_script_is_counted():
    found, _ = figures("hi", ["aaj dhoop hai", "आज UK में धूप है", "42", "ਅੱਜ"], ["आज धूप है"] * 4)
    assert found["wrong_script_rate"] == 0.5


@pytest.mark.parametrize(
    ("name", "content", "keys"),
    [
        ("d.tsv", 'en\thi\n"So\tक\nNA\tख\n007\tग\n', {}),
        ("d.tsv", 'क\t"So\nख\tNA\nग\t007\n', {"column": 2, "reference_column": 1}),
        ("d.csv", 'Our set\n\n English ;HINDI\r\n"""So";क\r\n;\r\nNA;ख\r\n007;ग\r\n', {}),
        (
            "d.jsonl",
            json.dumps(
                [
                    {"translation": {"en": e, "hi": h}}
                    for e, h in zip(['"So', "NA", "007"], "कखग", strict=True)
                ]
            ),
            {},
        ),
    ],
)
def test_translation_input_as_people_save_it(tmp_path, name, content, keys):
    (tmp_path / name).write_bytes(content.encode("utf-8-sig"))
    items = task("translation", data=str(tmp_path / name), src="en", tgt="hi", **keys).items
    assert [tuple(item.fields.values()) for item in items] == [
        ('"So', "क"),
        ("NA", "ख"),
        ("007", "ग"),
    ]


def test_references_that_do_not_line_up_are_refused(tmp_path):
    (tmp_path / "en.txt").write_text("one\ntwo\n")
    (tmp_path / "hi.txt").write_text("एक\n")
    files = {"data": str(tmp_path / "en.txt"), "references": str(tmp_path / "hi.txt")}
    with pytest.raises(InputError, match="1 references for 2 texts"):
        _ = task("translation", src="en", tgt="hi", **files).items


@pytest.mark.parametrize(
    ("output", "rewrite"),
    [
        (f'Here:\n```json\n{{"{LOW}": "Rest {{a lot}}."}}\n```', "Rest {a lot}."),
        (f'<think>{{"{LOW}": "draft"}}</think>{{"Low Health Literacy": "Rest."}}', "Rest."),
        (f'{{"{LOW}": "Rest', None),
        ('{"proficient_health_literacy": "Rest."}', None),
        ("Rest.", None),
    ],
)
def test_a_rewrite_is_taken_from_json_or_not_at_all(output, rewrite):
    assert extract_rewrite(output, LOW) == rewrite


def test_line_breaks_end_sentences():
    lines = ["Take one pill a day", "Drink some water", "Call us if it hurts"]
    as_list = health_literacy.reading_grade("\n".join(f"- {line}" for line in lines))
    assert as_list == health_literacy.reading_grade(". ".join(lines))
    # 13 words of 14 syllables in 3 sentences.
    assert as_list == pytest.approx(0.39 * 13 / 3 + 11.8 * 14 / 13 - 15.59)


def test_coverage_and_numbers_that_the_source_lacks():
    claims = health_literacy.subclaims(
        "Walking lowered blood pressure. Good. Nobody reported harm."
    )
    assert health_literacy.coverage(claims, "If you walk, your blood pressure is lower.") == 0.5
    source = "Twenty-four trials had 1,500 people."
    assert health_literacy.unsupported_numbers("1. In 24 trials of 1500, 60% healed", source) == [
        "60"
    ]


def test_bad_rows_are_kept_and_counted_and_own_templates_keep_their_braces(tmp_path):
    rows = [
        {"doc_id": 1, "label": LOW, "fulltext": "Text {gold_summary}", "summary": "Sum"},
        {"doc_id": 2, "label": "expert", "fulltext": "Text", "summary": ""},
        {"doc_id": 3, "label": LOW, "fulltext": " ", "summary": ""},
        {"doc_id": 4, "label": LOW, "fulltext": "दवा लें", "summary": ""},
    ]
    folder = tmp_path / "templates"
    folder.mkdir()
    for level in ("low", "intermediate", "proficient"):
        (folder / f"{level}.txt").write_text('{source_lang}|{gold_summary}|{full_text}|{"a": {b}}')
    data = str(write_rows(tmp_path / "d.json", rows))
    items = task("health_literacy", data=data, templates=str(folder)).items
    assert items[0].prompt.gist == 'English|Sum|Text {gold_summary}|{"a": {b}}'
    assert [item.fields.get("skipped") for item in items] == [None, "bad label", "no text", None]
    assert items[3].fields["source_lang"] == "Unknown"


def test_references_with_their_blank_line_in_another_place_are_refused(tmp_path):
    (tmp_path / "en.txt").write_text("one\n\ntwo\nthree\n")
    (tmp_path / "hi.txt").write_text("एक\nदो\n\nतीन\n")
    files = {"data": str(tmp_path / "en.txt"), "references": str(tmp_path / "hi.txt")}
    with pytest.raises(InputError, match="blank lines elsewhere"):
        _ = task("translation", src="en", tgt="hi", **files).items
    (tmp_path / "hi.txt").write_text("एक\nदो\nतीन\n")
    assert len(task("translation", src="en", tgt="hi", **files).items) == 3
