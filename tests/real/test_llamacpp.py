import re
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from gguf import GGUFReader
from support import real

import quantgate
from quantgate import Engine, EngineError, Variant
from quantgate.checkpoints.served_files import compare_files
from quantgate.cli.main import main

pytestmark = pytest.mark.llamacpp
SMALL = {"requests": 2, "input_len": 8, "output_len": 6, "rounds": 2}


def servers():
    return [p for p in psutil.Process().children(recursive=True) if "--cache-ram" in p.cmdline()]


def test_a_matrix_converts_quantizes_times_and_gates(real_project):
    real_project.configure(
        [{"engine": "llamacpp", "quantization": ["bf16", "Q8_0", "q4_k_m", "nf4"]}],
        drift={"max_prompts": 3, "max_tokens": 12},
        throughput=[SMALL, {"name": "serve", "concurrency": 2, **SMALL}],
    )
    checks = real_project.run("--snapshot-update", "--qg-allow-skips")
    assert {c["verdict"] for key, c in checks.items() if key[0] != "nf4"} == {"pass", "measured"}
    assert checks["nf4", "drift"]["verdict"] == "skipped"
    kl = [checks[name, "drift"]["metrics"]["kl"] for name in ("bf16", "q8_0", "q4_k_m")]
    assert kl[0] == 0 < kl[1] < kl[2]
    ran = checks["q4_k_m", "drift"]["ran"]
    assert (ran["quantization"], ran["kernels"]) == ("q4_k_m", "quantized")
    assert ran["settings"]["tensor_types"].startswith("q5_0")
    assert checks["q8_0", "drift"]["ran"]["bits_per_weight"] == 8.5
    assert checks["q8_0", "speed"]["metrics"]["decode_tokens_per_second"] > 0
    serving = checks["q8_0", "serve-c2"]["metrics"]
    assert 0 < serving["ttft_p50"] < serving["latency_p50"] <= serving["latency_p99"]
    log = (
        real_project.path / "quantgate-results/logs/llamacpp-SmolLM2-135M-Instruct-q8_0.log"
    ).read_text()
    assert log.index("--parallel 1") < log.index("--parallel 2")
    assert real.verdicts(real_project.run("-k", "drift and q8_0")) == {"pass"}
    assert not servers()


def test_under_load_runs_on_several_slots_with_the_prefix_cache(real_project):
    real_project.configure(
        [{"engine": "llamacpp", "quantization": "q8_0"}],
        reference="q8_0",
        drift={"preset": "under-load", "max_prompts": 3, "max_tokens": 6},
    )
    [check] = real_project.run("-k", "drift", "--snapshot-update").values()
    gaps = [gate["group"] for gate in check["gates"] if gate["name"] == "decode_gap"]
    assert gaps == ["alone", "under load"]
    assert check["verdict"] == "pass"
    [log] = real_project.path.glob("quantgate-results/logs/again/*/*.log")
    assert "--parallel 4" in log.read_text()


def test_a_ready_made_file_is_checked_against_its_label(logs):
    file = str(real.weights("llamacpp", "q8_0", logs))
    with real.engine("llamacpp", logs, "q8_0", checkpoint=file) as engine:
        assert engine.generate(["Hello"], max_tokens=2)[0].text
    with real.engine("llamacpp", logs, "q4_k_m", checkpoint=file) as engine:
        with pytest.raises(EngineError, match="labelled q4_k_m, but the loaded weights are q8_0"):
            engine.generate(["Hello"])


def test_a_file_with_no_label_is_detected_and_its_own_template_is_judged(real_project, logs):
    file = shutil.copyfile(real.weights("llamacpp", "q8_0", logs), "mine.gguf")
    real_project.configure([{"checkpoint": file}], drift={"max_prompts": 2, "max_tokens": 2})
    check = real_project.run("-k", "drift", "--snapshot-update")["q8_0", "drift"]
    assert (check["engine"], check["verdict"]) == ("llamacpp", "pass")
    with Path(file).open("r+b") as stream:
        stream.seek(stream.read(2**23).index(b"<|im_start|>assistant"))
        stream.write(b"<|im_start|>Assistant")
    [check] = real_project.run("-k", "drift").values()
    assert check["verdict"] == "fail"
    assert "mine.gguf's tokenizer.chat_template changes the tokens" in check["reason"]


def test_a_changed_tensor_is_named_and_the_script_shows_it_on_a_server(real_project, logs):
    sound = real.weights("llamacpp", "q8_0", logs)
    entry = {"engine": "llamacpp", "quantization": "q8_0", "checkpoint": "mine.gguf"}
    real_project.configure([entry], reference="q8_0", drift={"max_prompts": 2, "max_tokens": 4})
    shutil.copyfile(sound, "mine.gguf")
    assert real.verdicts(real_project.run("-k", "drift", "--snapshot-update")) == {"pass"}
    tensors = {tensor.name: tensor for tensor in GGUFReader("mine.gguf", "r+").tensors}
    tensors["blk.9.ffn_norm.weight"].data[:] *= 3
    [check] = real_project.run("-k", "drift").values()
    assert check["suspects"][0]["where"] == "blk.9.ffn_norm.weight"
    assert main(["explain"]) == 0
    [script] = Path("quantgate-results/explain").glob("*/reproduce.py")
    for file, status in (("mine.gguf", 1), (sound, 0)):
        with real.server(["llama-server", "--model", file, "-c", 512], logs / "script.log") as url:
            env = {"OPENAI_API_KEY": real.KEY}
            run = subprocess.run([sys.executable, script, url], env=env, capture_output=True)
        assert (run.returncode, b"The mean difference is" in run.stdout) == (status, True)


def test_a_timed_prompt_may_end_within_a_character(logs):
    with real.engine("llamacpp", logs, "q8_0") as engine:
        # Each of these letters takes two tokens, so the answer would start in the middle of one.
        prompt = engine.tokenizer.encode_text("რუ" * 5)[:-1]
        [answer] = engine.generate([prompt], max_tokens=6, ignore_eos=True)
    assert len(answer.tokens) == 6


def test_many_answers_are_scored_eight_in_a_step_with_no_prompt_computed_twice(logs):
    prompts = [(1, 2, 3, 100 + number) for number in range(9)]
    answers = [tuple(range(300 + number, 312 + 2 * number)) for number in range(9)]
    with real.engine("llamacpp", logs, "q8_0") as engine:
        engine.score(prompts, answers)
    log = engine.log.read_text()
    assert "--parallel 8 --ctx-size 2048" in log
    computed = map(int, re.findall(r"prompt eval time = .*? / +(\d+) tokens", log))
    assert sum(computed) == sum(len(p + a) - 1 for p, a in zip(prompts, answers, strict=True))


def test_progress_moves_within_one_long_answer(logs):
    seen = set()
    variant = Variant(engine="llamacpp", model=real.MODEL, quantization="bf16")
    with Engine(variant, logs, seen.add) as engine:
        engine.generate(["Hello"], max_tokens=48, ignore_eos=True)
    shares = {float(share) for line in seen for share in re.findall(r"generating, (.*)%", line)}
    assert shares - {0, 100}


def test_a_server_that_dies_is_reported_with_its_log(logs):
    with real.engine("llamacpp", logs, "q8_0") as engine:
        [server] = servers()
        server.kill()
        with pytest.raises(EngineError, match=r"(?s)llama-server was killed.*The end of"):
            engine.generate(["Hello"])


def test_extra_arguments_reach_the_server(logs):
    with real.engine("llamacpp", logs, "q8_0", args={"extra_args": ["--no-such-flag"]}) as engine:
        with pytest.raises(EngineError, match=r"(?s)exited with status 1.*--no-such-flag"):
            engine.generate(["Hello"])


def test_a_pair_of_files_with_the_wrong_rope_base_is_refused(logs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("bf16", "q8_0"):
        shutil.copyfile(real.weights("llamacpp", name, logs), f"{name}.gguf")
        field = GGUFReader(f"{name}.gguf", "r+").fields["llama.rope.freq_base"]
        field.parts[field.data[0]][0] = 10_000
    options = {"model": real.MODEL, "max_prompts": 3, "max_tokens": 12}
    sound = real.weights("llamacpp", "q8_0", logs)
    checks = quantgate.check(sound, "q8_0.gguf", **options).checks
    assert [check.verdict for check in checks] == ["pass", "fail"]
    # At 4 bits, rounding would hide most of it from the KL.
    assert "rope_theta = 10000, where the model has 100000" in checks[1].reason
    options |= {"engine": "llamacpp", "quant": "bf16", "checkpoint": "bf16=bf16.gguf"}
    [check] = quantgate.run(kinds=["drift"], update=True, **options).checks
    assert (check.failed_gates, check.update) == ({"files", "trusted_reference"}, "refused")


def test_a_file_that_splits_text_by_another_rule_is_refused(logs, tmp_path):
    sound = real.weights("llamacpp", "q8_0", logs)
    bad = shutil.copyfile(sound, tmp_path / "bad.gguf")
    field = GGUFReader(bad, "r+").fields["tokenizer.ggml.pre"]
    field.parts[field.data[0]][:] = list(b"falcon")

    def differences(file):
        with real.engine("llamacpp", logs, "q8_0", checkpoint=str(file)) as engine:
            return [
                one.file for one in compare_files(engine.tokenizer, file, [], engine.own_tokens)
            ]

    assert (differences(sound), differences(bad)) == ([], ["bad.gguf's tokenizer"])
