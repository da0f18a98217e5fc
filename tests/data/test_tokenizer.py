import pytest
from support.tiny import write_tokenizer

from quantgate import InputError, Prompt
from quantgate.config.schema import ThroughputWorkload
from quantgate.data.tokenizer import Tokenizer
from quantgate.speed.requests import Requests

HELLO = [{"role": "user", "content": "Hello"}]


def sent(folder, template, **prompt):
    tokenizer = Tokenizer(write_tokenizer(folder, template))
    return tokenizer.decode(tokenizer.encode(Prompt(**prompt)), special=True)


@pytest.mark.parametrize("prompt", [{"messages": HELLO}, {"text": "Hello"}, {"text": "<s>Hello"}])
def test_there_is_exactly_one_bos(tiny_tokenizer, prompt):
    tokens = tiny_tokenizer.encode(Prompt(**prompt))
    assert (tokens[0], tokens.count(1)) == (1, 1)


def test_a_template_that_prints_the_date_is_the_same_every_day(tmp_path):
    assert sent(tmp_path, "{{ strftime_now('%d %b %Y') }}", messages=HELLO) == "01 Jan 2025"


def test_a_model_with_no_template_still_chats(tmp_path):
    assert sent(tmp_path, None, messages=HELLO) == "<s>User: Hello\n\nAssistant:"


def test_a_template_with_no_system_role_still_gets_its_text(tmp_path):
    template = (
        "{% if messages[0].role == 'system' %}{{ raise_exception('no system') }}{% endif %}"
        "{{ messages[0].content }}"
    )
    messages = [{"role": "system", "content": "Be brief"}, *HELLO]
    assert sent(tmp_path, template, messages=messages) == "Be brief\n\nHello"


@pytest.mark.parametrize("template", ["{{ tools }}", "{{ messages[0].content }}", None])
def test_tools_always_reach_the_model(tmp_path, template):
    assert "forecast" in sent(tmp_path, template, messages=HELLO, tools=[{"name": "forecast"}])


def test_a_folder_with_no_tokenizer_is_named(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    with pytest.raises(InputError, match="tokenizer"):
        Tokenizer(tmp_path)


def test_pieces_keep_split_characters_whole(tiny_tokenizer):
    assert tiny_tokenizer.pieces(tiny_tokenizer.encode_text("aनb")) == ["a", "", "", "न", "b"]


def test_synthetic_prompts_are_seeded_exact_and_ordinary(tiny_tokenizer):
    def draw(seed, number):
        workload = ThroughputWorkload(requests=5, input_len=40, seed=seed)
        return Requests(workload, tiny_tokenizer).for_round(number).prompts

    assert draw(0, 1) == draw(0, 1)
    assert len({*draw(0, 1), *draw(0, 2), *draw(1, 1)}) == 15
    assert all(len(p) == 40 and p[0] == 1 and min(p[1:]) > 2 for p in draw(0, 1))
