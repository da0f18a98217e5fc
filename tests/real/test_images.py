"""Images on real engines, with a random vision-language model."""

import shutil

import pytest
import tomli_w
from support import real, tiny
from support.data import write_rows
from support.vision import FAULTS, with_fault

import quantgate
from quantgate import Engine, InputError, Prompt, Variant
from quantgate.checkpoints.fetch import load_tokenizer
from quantgate.cli.main import main
from quantgate.config.schema import ThroughputWorkload
from quantgate.data.image_tokens import images_of
from quantgate.data.tokenizer import Tokenizer
from quantgate.drift.pictures import picture_prompts
from quantgate.engines.loading import weights_for
from quantgate.progress import silent
from quantgate.speed.requests import Requests

pytestmark = pytest.mark.usefixtures("in_this_process")
SMALL = {"max_prompts": 6, "max_tokens": 8}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.write_vision_model(tmp_path_factory.mktemp("vision") / "tiny")


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def gate(**options):
    checks = quantgate.run(kinds=["drift"], **SMALL | options).checks
    return {(check.quantization, check.workload): check for check in checks}


def test_faults_that_text_does_not_show_fail_with_the_right_suspect(model, tmp_path):
    both = {"quant": ["bf16", "nf4"]}
    for update in (True, False):
        checks = gate(model=model, update=update, **both)
        assert [one.reason for one in checks.values() if one.verdict != "pass"] == []
        assert len(checks) == 4
    for fault in FAULTS:
        right = with_fault(model, tmp_path / fault / model.name, fault)
        for (_, workload), check in gate(model=tmp_path / fault / model.name, **both).items():
            assert check.verdict == ("fail" if workload == "images" else "pass"), check.reason
            assert workload != "images" or check.suspects[0].where.startswith(right)
    assert main(["report", "quantgate-results", "--html=report.html"]) == 0


@pytest.mark.parametrize(
    ("fault", "suspect"),
    [("tower", "layers.1.mlp"), ("projector", "connector"), ("mean", "processor_config.json")],
)
def test_a_check_finds_them_with_no_snapshot(model, tmp_path, fault, suspect):
    variant = Variant(engine="transformers", model=str(model), quantization="w8a16")
    built = weights_for(variant, load_tokenizer(variant, silent), tmp_path / "log", silent)
    sound = shutil.copytree(built, tmp_path / "sound")
    with_fault(sound, tmp_path / "broken", fault)
    checks = quantgate.check(sound, tmp_path / "broken", model=model, **SMALL).checks
    [failed] = [check for check in checks if check.verdict != "pass" and check.workload == "images"]
    assert {check.verdict for check in checks if check.name == "sound"} == {"pass"}
    assert (failed.name, suspect in failed.suspects[0].where) == ("broken", True), failed.suspects


def test_the_same_words_about_another_image_get_another_answer(model, tmp_path):
    text, _, _, chart, *_ = picture_prompts(4)
    question = text.messages[0]["content"][1]
    other = Prompt(
        messages=[{"role": "user", "content": [chart.messages[0]["content"][0], question]}]
    )
    with Engine(
        Variant(engine="transformers", model=str(model), quantization="fp32"), tmp_path
    ) as engine:
        answers = engine.generate([text, "Hello", other], max_tokens=6, logprobs=5)
        [scored] = engine.score_tokens([other], [answers[2].tokens])
    first, _, second = ([position.logprob for position in one.logprobs] for one in answers)
    assert first != pytest.approx(second, abs=1e-3)
    assert scored.chosen == pytest.approx(second, abs=1e-3)


def test_a_changed_image_file_is_another_workload(model, tmp_path):
    text, _, _, chart, *_ = picture_prompts(4)
    write_rows(
        tmp_path / "own.jsonl", [{"prompt": f"Question {n}?", "image": "a.png"} for n in range(6)]
    )
    (tmp_path / "a.png").write_bytes(text.images[0].data)
    options = {"model": model, "quant": "bf16", "prompts": "own.jsonl"}
    assert gate(update=True, **options)["bf16", "default"].verdict == "pass"
    (tmp_path / "a.png").write_bytes(chart.images[0].data)
    assert "is not comparable" in gate(**options)["bf16", "default"].reason


def test_an_image_that_cannot_be_sent_is_an_error(model, tmp_path):
    text_only = tiny.write_random_model(tmp_path / "text")
    variant = Variant(engine="transformers", model=str(text_only), quantization="bf16")
    with Engine(variant, tmp_path) as engine, pytest.raises(InputError, match="has no place"):
        engine.generate(picture_prompts(1))
    with pytest.raises(InputError, match="would test nothing"):
        gate(model=text_only, preset="images")


def test_a_timing_sends_the_images_of_its_prompts(model, tmp_path):
    (tmp_path / "a.png").write_bytes(picture_prompts(1)[0].images[0].data)
    write_rows(tmp_path / "own.jsonl", [{"prompt": "What?", "image": "a.png"}])
    workload = ThroughputWorkload(prompts=str(tmp_path / "own.jsonl"), requests=2)
    assert all(map(images_of, Requests(workload, Tokenizer(model)).for_round(1).prompts))
    timed = {"throughput_prompts": "own.jsonl", "requests": 2, "rounds": 1, "output_len": 2}
    assert quantgate.run(kinds=["speed"], model=model, quant="bf16", **timed).ok


def test_a_model_that_has_lost_its_processor_gets_a_warning(model, tmp_path):
    bare = shutil.copytree(model, tmp_path / "bare", ignore=shutil.ignore_patterns("*processor*"))
    results = quantgate.run(kinds=["drift"], model=bare, quant="bf16", update=True, **SMALL)
    assert "is tested on text alone, since the model has no image" in results.warnings[0]


def test_images_can_be_switched_off(model, tmp_path):
    entry = {"model": str(model), "quantization": "bf16", "images": False, "ladder": False}
    (tmp_path / "quantgate.toml").write_text(tomli_w.dumps({"variants": [entry]}))
    assert [*gate(update=True)] == [("bf16", "default")]


@pytest.mark.vllm
@pytest.mark.usefixtures("vllm_in_one_process")
def test_vllm_sees_images_as_transformers_does(model, tmp_path):
    on_vllm = {"engine": "vllm", "python": real.vllm_python(), "arg": real.VLLM_ARGS}
    options = {"quant": "bf16", "preset": "images", **on_vllm}
    [check] = gate(model=model, update=True, **options).values()
    assert check.verdict == "pass", check.reason
    assert "trusted_reference" in [one.name for one in check.gates]
    right = with_fault(model, tmp_path / "broken" / model.name, "tower")
    [check] = gate(model=tmp_path / "broken" / model.name, **options).values()
    assert (check.verdict, check.suspects[0].where) == ("fail", right)


@pytest.mark.vllm
@pytest.mark.usefixtures("vllm_in_one_process")
def test_a_chat_server_is_sent_them(model, tmp_path, server_key):
    served = shutil.copytree(model, tmp_path / "served")
    command = real.vllm_server_command(served)
    with real.server(command, tmp_path / "log", {"VLLM_NO_USAGE_STATS": "1"}) as url:
        options = {"engine": "chat", "quant": "bf16", "preset": "images", "max_prompts": 12}
        [check] = gate(model=model, arg={"base_url": url}, update=True, **options).values()
        assert check.verdict == "pass", check.reason
        # To the model that it is now compared with, the server's image mean is wrong.
        with_fault(model, tmp_path / "other" / model.name, "mean")
        [check] = gate(
            model=tmp_path / "other" / model.name, arg={"base_url": url}, **options
        ).values()
        assert "identity" in check.failed_gates
