"""A model's tool calls are parsed in the form that its own template writes."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.data import installed

from quantgate import InputError
from quantgate.data.thinking import after_reasoning
from quantgate.data.tool_format import MOST_CALLS, Call

SCHEMAS = {"stock": {"properties": {"item": {"type": "string"}, "least": {"type": "integer"}}}}
CALL = Call("stock", {"item": "007", "least": 2})
ARGUMENTS = '{"item": "007", "least": 2}'
WRITTEN = {
    "qwen2_5": f'<tool_call>\n{{"name": "stock", "arguments": {ARGUMENTS}}}\n</tool_call>',
    "qwen3": '<think>{"name": "stock"}?</think>I will look.\n'
    f'<tool_call>{{"arguments": {ARGUMENTS}, "name": "stock"}}</tool_call>',
    "qwen3_5_think": "</think><tool_call>\n<function=stock>\n<parameter=item>\n007\n</parameter>\n"
    "<parameter=least>\n2\n</parameter>\n</function>\n</tool_call>",
    "llama3_1": f'<|python_tag|>{{"name": "stock", "parameters": {ARGUMENTS}}}',
    "gptoss": "<|channel|>analysis<|message|>Use to=functions.other<|end|><|start|>assistant"
    f"<|channel|>commentary to=functions.stock <|constrain|>json<|message|>{ARGUMENTS}",
    "mistral-v3": f'[TOOL_CALLS][{{"name": "stock", "arguments": {ARGUMENTS}}}]',
    "mistral-v13": f"[TOOL_CALLS]stock[ARGS]{ARGUMENTS}",
}
# The part of Mistral's templates that writes a call, in the two forms that its models use.
MISTRAL = {
    "mistral-v3": "[TOOL_CALLS][{{ c.function | tojson }}]",
    "mistral-v13": "[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}",
}


def writing(call):
    return (
        "{% for m in messages %}[{{ m.role }}]{{ m.content }}"
        f"{{% for c in m.tool_calls or [] %}}{call}{{% endfor %}}{{% endfor %}}"
    )


@pytest.fixture(scope="module")
def parsers(tiny_tokenizer):
    files = {f.stem: f.read_text() for f in installed("trl", "trl/chat_templates/*.jinja")}
    files |= {name: writing(call) for name, call in MISTRAL.items()}
    return {name: tiny_tokenizer.with_template(text) for name, text in files.items()}


def parse(tokenizer, text):
    return tokenizer.call_format.parse(after_reasoning(text, tokenizer.marks), SCHEMAS)


@pytest.mark.parametrize("name", WRITTEN)
def test_a_call_is_read_and_a_broken_one_is_not_taken_for_words(parsers, name):
    text = WRITTEN[name]
    assert parse(parsers[name], text) == [CALL]
    assert parse(parsers[name], text[: text.index("least")]) is None
    assert parse(parsers[name], "We have no stock of that.") == []


def test_every_real_template_has_a_format(parsers):
    assert len({type(tokenizer.call_format) for tokenizer in parsers.values()}) == 5


def test_mistrals_own_tokenizer_gives_its_format(tmp_path):
    from quantgate.data.tokenizer import Tokenizer

    [file] = installed("mistral-common", "mistral_common/data/tekken_240911.json")
    (tmp_path / "tekken.json").symlink_to(file)
    (tmp_path / "config.json").write_text('{"model_type": "mistral"}')
    assert parse(Tokenizer(tmp_path), WRITTEN["mistral-v3"]) == [CALL]


def test_a_call_in_another_models_form_or_in_a_loop_does_not_parse(parsers):
    assert parse(parsers["qwen2_5"], WRITTEN["llama3_1"]) is None
    assert parse(parsers["qwen2_5"], WRITTEN["qwen2_5"] * 2) == [CALL, CALL]
    assert parse(parsers["qwen2_5"], WRITTEN["qwen2_5"] * (MOST_CALLS + 1)) is None


def test_an_unknown_form_is_refused(tiny_tokenizer):
    odd = writing("{{ c.function.name }} {{ c.function.arguments.values() | join('~') }}")
    with pytest.raises(InputError, match="writes tool calls in an unknown form"):
        _ = tiny_tokenizer.with_template(odd).call_format


PIECES = [*(text[n : n + 12] for text in WRITTEN.values() for n in range(0, len(text), 12)), "NaN"]


@given(st.lists(st.sampled_from([*PIECES, *WRITTEN.values()])).map("".join))
def test_no_text_breaks_a_parser(parsers, text):
    for name in (*WRITTEN, "gemma4", "lfm2_2_5"):
        assert all(isinstance(call.arguments, dict) for call in parse(parsers[name], text) or ())


@pytest.mark.parametrize(
    "form",
    ['{"tool_name": "NAME", "parameters": ARGS}', '{"fn": "NAME", "in": ARGS}', '{"NAME": ARGS}'],
)
def test_the_keys_of_a_call_come_from_the_template(tiny_tokenizer, form):
    def call(name, arguments):
        return "<|act|>[" + form.replace("NAME", name).replace("ARGS", arguments) + "]<|/act|>"

    source = (
        "{{ tools | tojson }}{% for m in messages %}<|{{ m.role }}|>{{ m.content }}"
        "{% for c in m.tool_calls or [] %}"
        + call("{{ c.function.name }}", "{{ c.function.arguments | tojson }} ")
        + "{% endfor %}<|end|>{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
    )
    written = call(CALL.name, json.dumps(CALL.arguments))
    assert parse(tiny_tokenizer.with_template(source), written) == [CALL]
