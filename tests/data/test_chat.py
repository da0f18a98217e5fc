"""Chat templates: small ones for each rule, and real ones against transformers' own rendering."""

import json
import shutil

import pytest
from support.data import installed
from support.tiny import write_tokenizer
from transformers import AutoTokenizer

from quantgate import InputError, Prompt
from quantgate.data import chat
from quantgate.data.tokenizer import Tokenizer

STRINGS_ONLY = (
    "{% for m in messages %}[{{ m.role }}]{% if m.content is string %}{{ m.content }}{% endif %}"
    "{% for c in m.tool_calls or [] %}{{ c.function.name }}("
    "{% for k, v in c.function.arguments | items %}{{ k }}={{ v }}{% endfor %}){% endfor %}"
    "{% endfor %}"
)
PARTS_ONLY = "{% for m in messages %}{% for p in m.content %}<{{ p.text }}>{% endfor %}{% endfor %}"
QUESTION = "How many lamps are left?"
ASKED = [{"role": "user", "content": QUESTION}]
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "stock",
            "description": "Looks it up",
            "parameters": {
                "type": "object",
                "properties": {"item": {"type": "string", "description": "What to count"}},
                "required": ["item"],
            },
        },
    }
]


def parts(*texts):
    return [{"role": "user", "content": [{"type": "text", "text": text} for text in texts]}]


def tool_log(arguments='{"item": "lamp"}', content=None, id_="call_1"):
    call = {"id": id_, "type": "function", "function": {"name": "stock", "arguments": arguments}}
    return [
        *ASKED,
        {"role": "assistant", "content": content, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": id_, "content": "3"},
    ]


def text_of(tokenizer, **prompt):
    return tokenizer.decode(tokenizer.encode(Prompt(**prompt)), special=True)


@pytest.fixture
def sent(tmp_path):
    return lambda template, **p: text_of(Tokenizer(write_tokenizer(tmp_path, template)), **p)


@pytest.mark.parametrize(
    ("template", "messages", "expected"),
    [
        (STRINGS_ONLY, parts("One", "two"), "[user]One\ntwo"),
        ("{{ messages[-1].content }}", parts("One"), "One"),
        (None, parts("One"), "<s>User: One\n\nAssistant:"),
        (PARTS_ONLY, parts("One", "two"), "<One><two>"),
        (PARTS_ONLY, ASKED, f"<{QUESTION}>"),
        (STRINGS_ONLY, tool_log(), f"[user]{QUESTION}[assistant]stock(item=lamp)[tool]3"),
        (STRINGS_ONLY, tool_log(""), f"[user]{QUESTION}[assistant]stock()[tool]3"),
        (
            "{{ messages[0].content }}{{ '>' + messages[1].tool_calls[0].function.arguments }}"
            "{{ messages[2].content }}",
            tool_log(),
            f'{QUESTION}>{{"item": "lamp"}}3',
        ),
        (
            "{% for m in messages %}<{{ m.content }}>"
            "{{ m.tool_calls[0].function.arguments.values() | join if m.tool_calls }}{% endfor %}",
            tool_log(),
            f"<{QUESTION}><>lamp<3>",
        ),
        (
            "{% for m in messages if m.role in ('system', 'user') %}{{ m.content }}{% endfor %}",
            [{"role": "developer", "content": "Be brief. "}, *ASKED],
            f"Be brief. {QUESTION}",
        ),
    ],
)
def test_messages_reach_the_template_in_the_form_that_it_takes(sent, template, messages, expected):
    assert sent(template, messages=messages) == expected


def test_an_image_is_refused_and_not_dropped(sent):
    with pytest.raises(InputError, match="has no place"):
        sent(STRINGS_ONLY, messages=[{"role": "user", "content": [{"type": "image"}]}])


def test_a_template_that_only_the_processor_would_read_is_used(tmp_path):
    write_tokenizer(tmp_path, None)
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": PARTS_ONLY}))
    assert text_of(Tokenizer(tmp_path), messages=ASKED) == f"<{QUESTION}>"


def test_a_prompts_variables_win_over_a_workloads_and_those_over_a_variants(tmp_path):
    variant = dict.fromkeys(["a", "b", "c", "misspelt"], "variant")
    tokenizer = Tokenizer(write_tokenizer(tmp_path, "{{ a }} {{ b }} {{ c }}"), False, variant)
    prompt = Prompt(messages=ASKED, chat_template_kwargs={"c": "row"})
    tokens = tokenizer.encode(prompt.with_defaults({"b": "workload", "c": "workload"}))
    assert tokenizer.decode(tokens) == "variant workload row"
    assert tokenizer.template.unused_kwargs == {"misspelt"}


def test_real_templates_give_the_ids_that_transformers_gives(tmp_path, subtests, monkeypatch):
    from transformers.utils import chat_template_utils

    class FixedDay:
        now = staticmethod(lambda: chat._FIXED_DAY)

    monkeypatch.setattr(chat_template_utils, "datetime", FixedDay)
    files = installed("trl", "trl/chat_templates/*.jinja")
    assert len(files) > 100
    theirs = AutoTokenizer.from_pretrained(write_tokenizer(tmp_path))
    ours = Tokenizer(tmp_path)
    dialogue = [*ASKED, {"role": "assistant", "content": "Three."}, *ASKED]
    for file in files:
        theirs.chat_template = file.read_text()
        ours = ours.with_template(theirs.chat_template)
        with subtests.test(file.name):
            for messages in (ASKED, dialogue):
                compare_with_transformers(ours, theirs, messages)
            assert QUESTION in text_of(ours, messages=parts(QUESTION))
            assert "'text'" not in text_of(ours, messages=parts(QUESTION))
            compare_tool_log(ours, theirs)


def own_ids(tokenizer, messages, tools=None):
    """transformers' ids, with the content as parts if the template takes nothing else."""
    as_parts = [{**m, "content": [{"type": "text", "text": m["content"]}]} for m in messages]
    for form in (messages, as_parts):
        try:
            ids = tokenizer.apply_chat_template(
                form, tools=tools, add_generation_prompt=True, return_dict=False
            )
        except Exception:
            continue
        if QUESTION in tokenizer.decode(ids):
            return tuple(ids)
    return None


def compare_with_transformers(ours, theirs, messages):
    plain, with_tools = own_ids(theirs, messages), own_ids(theirs, messages, TOOLS)
    assert ours.encode(Prompt(messages=messages)) == plain
    if with_tools == plain:  # It ignores tools, so they are described in the system message.
        assert "Looks it up" in text_of(ours, messages=messages, tools=TOOLS)
    else:
        assert ours.encode(Prompt(messages=messages, tools=TOOLS)) == with_tools


def compare_tool_log(ours, theirs):
    parsed = tool_log({"item": "lamp"}, content="")
    expected = own_ids(theirs, parsed, TOOLS)
    assert "lamp" in text_of(ours, messages=tool_log(), tools=TOOLS).rpartition(QUESTION)[2]
    has_call = expected and "lamp" in theirs.decode(expected).rpartition(QUESTION)[2]
    if has_call and expected != own_ids(theirs, parsed):
        assert ours.encode(Prompt(messages=tool_log(), tools=TOOLS)) == expected


def test_a_tekken_tokenizer_gives_the_ids_that_transformers_gives(tmp_path):
    [file] = installed("mistral-common", "mistral_common/data/tekken_240911.json")
    shutil.copyfile(file, tmp_path / "tekken.json")
    (tmp_path / "config.json").write_text('{"model_type": "mistral"}')
    ours = Tokenizer(tmp_path, chat_template_kwargs={"enable_thinking": False})
    theirs = ours._inner
    assert type(theirs).__name__ == "MistralCommonBackend"
    for messages in (ASKED, [{"role": "system", "content": "Be brief."}, *ASKED]):
        compare_with_transformers(ours, theirs, messages)
    assert "stock" in text_of(ours, messages=tool_log(), tools=TOOLS).partition("[TOOL_CALLS]")[2]
    assert (ours.start_ids, ours.end_ids, min(ours.ordinary_ids)) == ((1,), (2,), 1000)
    assert ours.decode(ours.encode(Prompt(text="नमस्ते"))) == "नमस्ते"
    assert ours.template.unused_kwargs == {"enable_thinking"}


LISTED_ROLES = (
    "{% for m in messages %}{% if m.role in ('user', 'assistant') %}[{{ m.role }}]{{ m.content }}"
    "{% endif %}{% endfor %}"
)
ALTERNATING = (
    "{% for m in messages %}{% if (m.role == 'user') != (loop.index is odd) %}"
    "{{ raise_exception('alternate') }}{% endif %}[{{ m.role }}]{{ m.content }}{% endfor %}"
)


@pytest.mark.parametrize("template", [LISTED_ROLES, ALTERNATING])
def test_a_template_with_no_place_for_a_turn_still_gets_its_text(sent, template):
    call = {"id": "c", "function": {"name": "book", "arguments": '{"room": "Elm"}'}}
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Book one."},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "Ticket 5"},
        {"role": "user", "content": "Which?"},
    ]
    assert sent(template, messages=messages) == (
        '[user]Be brief.\n\nBook one.[assistant]{"name": "book", "arguments": {"room": "Elm"}}'
        "[user]The tool answered:\n\nTicket 5\n\nWhich?"
    )


def test_a_role_that_the_template_would_drop_is_an_error(sent):
    messages = [{"role": "critic", "content": "Too long."}, {"role": "user", "content": "Again."}]
    with pytest.raises(InputError, match="would drop the turn of 'critic'"):
        sent(LISTED_ROLES, messages=messages)
