"""Which model a chat server runs, from its text alone. The model is tiny, with random weights."""

import pytest
import tomli_w
import torch
from support.chat_server import serving_chat
from support.tiny import write_random_model
from transformers import AutoModelForCausalLM

import quantgate
from quantgate.cli.main import main
from quantgate.config.grids import Rung
from quantgate.data.tokenizer import Tokenizer
from quantgate.drift.chat.answers import Answer, Scored
from quantgate.engines.logprobs import Logprobs
from quantgate.engines.openai import BEHAVIOURS
from quantgate.engines.protocol import PackedPositions, Position, ServerReply
from quantgate.engines.transformers.rounding import rounded
from quantgate.report.failure import failure_note

pytestmark = pytest.mark.usefixtures("in_this_process")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """It writes printable ASCII alone, and is about as sure of its tokens as a trained model."""
    folder = write_random_model(tmp_path_factory.mktemp("chat") / "tiny")
    loaded = AutoModelForCausalLM.from_pretrained(folder)
    loaded.lm_head.weight.data[3:97] *= 5
    loaded.lm_head.weight.data[:3] = loaded.lm_head.weight.data[97:] = 0
    loaded.save_pretrained(folder)
    return folder


@pytest.fixture
def server(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(server, prompt, body):
        settings = {name: body.get(name, 1.0) for name in ("temperature", "top_p")} | server.fixed
        generator, tokens = torch.Generator().manual_seed(body.get("seed", 0)), []
        step = server.weights(torch.tensor([prompt]))
        for _ in range(body["max_tokens"]):
            logits = step.logits[0, -1] / max(settings["temperature"], 1e-6)
            shares, order = logits.softmax(0).sort(descending=True)
            shares *= shares.cumsum(0) - shares < settings["top_p"]
            tokens.append(int(order[torch.multinomial(shares, 1, generator=generator)]))
            step = server.weights(torch.tensor([tokens[-1:]]), past_key_values=step.past_key_values)
        return tokens

    with serving_chat(Tokenizer(model), write) as running:
        running.weights = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        running.weights.requires_grad_(False)
        running.fixed = {}
        yield running


def round_to(server, bits):
    for layer in server.weights.model.layers.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.data = rounded(layer.weight.data, Rung(bits).grid)


def options(server, *kept, **args):
    args |= {"skip": [name for name in BEHAVIOURS if name not in kept], "workers": 1}
    return {"model": server.tokenizer.folder, "arg": args}


def checked(server, *kept, quant="bf16", **args):
    [check] = quantgate.check(server.url, quant=quant, **options(server, *kept, **args)).checks
    return check


def test_an_honest_server_passes_at_the_first_look(server):
    check = checked(server, "prompt_tokens")
    assert (check.verdict, check.payload.shown) == ("pass", "text")
    assert (check.metrics["prompts"], check.metrics["completion_tokens"]) == (12, 12 * 32)
    assert check.metrics["equivalent_bits"] > 6.5


def test_four_bits_fail_as_bf16_and_pass_as_what_they_are(server, capsys):
    round_to(server, 4)
    check = checked(server)
    assert (check.failed_gates, check.metrics["completion_tokens"] <= 1000) == ({"identity"}, True)
    assert check.metrics["equivalent_bits_low"] < 4 < check.metrics["equivalent_bits_high"] < 5
    assert "where the model would choose" in failure_note(check)
    assert main(["report", "quantgate-results", "--html=report.html"]) == 0
    assert checked(server, quant="w4a16").verdict == "pass"
    assert checked(server, quant="w8a16").verdict == "fail"


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("hidden system prompt", "a hidden system prompt"), ("second BOS", "a second BOS")],
)
def test_a_prompt_that_is_not_the_templates_is_named(server, fault, cause):
    server.faults.add(fault)
    assert f"Suspect {cause}" in checked(server, "prompt_tokens").reason


@pytest.mark.parametrize(("fixed", "failed"), [({}, []), ({"top_p": 1.0}, ["top_p"])])
def test_a_sampling_setting_that_is_ignored_shows_in_the_ranks(server, fixed, failed):
    server.fixed = fixed
    gates = checked(server, "temperature", "top_p").gates
    assert ([gate.group for gate in gates if gate.verdict != "pass"], len(gates)) == (failed, 3)


@pytest.mark.parametrize(("temperature", "verdict"), [(1.0, "pass"), (0.5, "fail")])
def test_a_server_with_no_greedy_decoding_is_judged_by_ranks(server, temperature, verdict):
    server.refused, server.fixed = {"temperature"}, {"temperature": temperature}
    check = checked(server)
    assert ([gate.name for gate in check.gates], check.verdict) == (["token_ranks"], verdict)


def test_a_server_within_its_claim_is_still_held_to_its_snapshot(server):
    given = options(server, base_url=server.url) | {"engine": "chat", "quant": "w4a16"}
    assert quantgate.run(kinds=["drift"], update=True, **given).ok
    assert quantgate.run(kinds=["drift"], **given).ok
    round_to(server, 4)
    for update in (False, True):
        [check] = quantgate.run(kinds=["drift"], update=update, **given).checks
        assert check.failed_gates == {"identity_regression"}
    [check] = quantgate.run(kinds=["drift"], update=True, accept_regression=True, **given).checks
    assert check.updated.startswith("logit gap ")


def test_a_check_sends_no_other_servers_key_and_publishes_no_address(server, monkeypatch, tmp_path):
    monkeypatch.setenv("GATEWAY_KEY", "the-gateways-own-secret")
    args = {"base_url": "http://127.0.0.1:1/v1", "api_key_env": "GATEWAY_KEY"}
    entry = {"engine": "chat", "model": str(server.tokenizer.folder), "quantization": "bf16"}
    (tmp_path / "quantgate.toml").write_text(tomli_w.dumps({"variants": [entry | {"args": args}]}))
    keys, given = set(), options(server, "tool_calls") | {"card": "card.md", "max_tokens": 8}
    server.fault = lambda handler, _: keys.add(handler.headers["Authorization"])
    assert quantgate.check(f"{server.url}/chat/completions", **given).ok
    card = (tmp_path / "card.md").read_text()
    assert ("gateway" in str(keys), "127.0.0.1" in card) == (False, False)
    server.fault = lambda handler, _: handler.reply("who are you?", 401)
    assert not quantgate.check(server.url, **given).ok
    assert (tmp_path / "card.md").read_text() == card


def test_answers_that_turn_into_broken_characters_are_no_pass(server):
    write, garbage = server.write, server.tokenizer.encode_text("\ufffd!" * 7)
    server.write = lambda *asked: [*write(*asked)[:4], *garbage][: asked[2]["max_tokens"]]
    assert checked(server).verdict == "fail"


class Words:
    """A tokenizer in which "ab" is one token, and also two."""

    end_ids, texts = (9,), ("a", "b", "ab", "c", "x")

    def decode(self, tokens, special=False):
        return "".join(self.texts[token] for token in tokens)


@pytest.mark.parametrize(
    ("preferred", "is_exact", "kept"), [(0, False, 1), (0, True, 3), (4, False, 3)]
)
def test_text_that_may_have_been_other_tokens_is_not_held_against_it(preferred, is_exact, kept):
    rows = [
        Position(3, -0.1, ((3, -0.1),)),
        Position(2, -3.0, ((preferred, -0.1), (2, -3.0))),
        Position(3, -0.1, ((3, -0.1),)),
    ]
    answer = Answer(None, ServerReply(curl=""), (3, 2, 3), is_exact, Logprobs.unknown(()))
    assert len(Scored.of(answer, Logprobs.unpack(PackedPositions.of(rows)), Words()).model) == kept
