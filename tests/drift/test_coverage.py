"""A run that can see less than its snapshot could, and a reference that can show nothing."""

import random
from contextlib import ExitStack

import pytest
import tomli_w
from support.server import FIRST, LAST, serving

import quantgate


@pytest.fixture
def servers(project):
    """bf16 and nf4, each on a server of its own."""
    with ExitStack() as stack:
        found = {name: stack.enter_context(serving()) for name in ("bf16", "nf4")}
        found["nf4"].noise = 0.5
        # Some tests replace the token ids, and leave the text as it is.
        args = {"skip": ["text"]}
        entries = [
            {"engine": "openai", "quantization": name, "args": {"base_url": server.url, **args}}
            for name, server in found.items()
        ]
        project.write_prompts([f"{number}?" for number in range(5)])
        project.configure(entries, drift={"prompts": "prompts.jsonl", "max_tokens": 4})
        yield found


def keep_top(count):
    def tamper(answer):
        for choice in answer["choices"]:
            rows = choice.get("prompt_logprobs", []) + choice.get("logprobs", {}).get(
                "top_logprobs", []
            )
            for row in rows:
                for token in [*row][count:]:
                    del row[token]

    return tamper


@pytest.mark.parametrize("name", ["nf4", "bf16"])
def test_a_server_that_stops_giving_logprobs_is_invalid_and_replaces_nothing(
    project, servers, run, name
):
    run(update=True)
    stored = project.stored()
    servers[name].features, servers[name].noise = {"ids", "extensions"}, 9
    for update in (False, True):
        check = run(update, quant=name)[name]
        assert (check.verdict, "there are no logprobs" in check.reason) == ("invalid", True)
    assert project.stored() == stored
    assert f"delete snapshots/openai/tiny/default/{name}.json" in check.next_steps[-1].text


def answer_noise(answer):
    for choice in answer["choices"]:
        choice["token_ids"] = [random.randint(FIRST, LAST) for _ in choice["token_ids"]]


@pytest.mark.parametrize("name", ["nf4", "bf16"])
def test_noise_from_a_server_without_logprobs_is_never_recorded(project, servers, run, name):
    for server in servers.values():
        server.features, server.noise = {"ids", "extensions"}, 0
    servers[name].tamper = answer_noise
    check = run(update=True)[name]
    assert (check.verdict, check.update) == ("inconclusive", "refused")
    assert "100% of its answers differ" in check.reason
    servers[name].tamper = lambda answer: None
    assert {check.update for check in run(update=True).values()} == {"stored"}
    servers[name].tamper = answer_noise
    assert not quantgate.run(kinds=["drift"]).ok


@pytest.mark.parametrize("budget", [{"kl": 0.01}, {"top1_agreement": 0.99}])
def test_a_budget_that_cannot_be_judged_does_not_pass(project, servers, run, budget):
    for server in servers.values():
        server.features = {"ids", "extensions"}
    assert run(update=True, allow_inconclusive=True)["nf4"].update == "stored"
    assert run()["nf4"].verdict == "pass"
    matrix = project.path / "quantgate.toml"
    matrix.write_text(matrix.read_text() + tomli_w.dumps({"budget": {"nf4": budget}}))
    check = run()["nf4"]
    assert check.verdict == "inconclusive"
    assert check.reason.startswith("your budget cannot be judged, because")


def test_fewer_logprobs_are_invalid_and_no_improvement(project, servers, run):
    run(update=True)
    stored = project.stored()
    servers["nf4"].tamper, servers["nf4"].noise = keep_top(3), 0.52
    for update in (True, False):
        check = run(update, quant="nf4")["nf4"]
        assert check.verdict == "invalid"
        assert "gives 3 top logprobs where the snapshot has 20" in check.reason
    assert check.metrics["kl"] < check.metrics["accepted_kl"]
    assert not check.payload.has_improved
    assert project.stored() == stored


@pytest.mark.parametrize(("empty", "verdict"), [(11, "invalid"), (7, "invalid"), (3, "pass")])
def test_a_reference_with_mostly_empty_answers_is_not_recorded(project, run, empty, verdict):
    project.configure({"bf16": {"empty": empty}})
    check = run(update=True)["bf16"]
    assert (check.verdict, bool(project.stored())) == (verdict, verdict == "pass")
    if verdict == "pass":
        assert "25% of the reference's answers" in check.notes[0]
    else:
        assert check.reason.startswith(f"{empty} of 12 answers of the reference are empty")
