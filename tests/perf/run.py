"""Measures quantgate itself: `tox -e perf`, or `tox -e perf -- NAME[:ARGUMENT...]...`."""

import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from perf import (
    chat,
    diagnosis,
    drift_memory,
    drift_rules,
    files,
    harness,
    outside,
    replay,
    serving,
    simulated,
    sound_nights,
    soundness,
    speed_nights,
    speed_rules,
    tasks,
    traffic,
    true_kl,
    tuning,
    verdict,
)

BENCHMARKS = {
    "startup": harness.startup,
    "overhead": harness.overhead,
    "forced": harness.forced,
    "calibration": harness.calibration,
    "trace-time": diagnosis.trace_time,
    "snapshot-size": diagnosis.snapshot_size,
    "logits": harness.logits,
    "streaming": harness.streaming,
    "drift-memory": drift_memory.peaks,
    "report": files.report,
    "replay": replay.replay,
    "drift-rules": drift_rules.table,
    "speed-rules": speed_rules.table,
    "speed-history": speed_nights.history_table,
    "accuracy-rules": simulated.accuracy,
    "gpu-noise": simulated.gpu_noise,
    "night": sound_nights.red_nights,
    "small-task": sound_nights.small_task,
    "night-power": simulated.night_power,
    "pooled": simulated.pooled,
    "fastest": simulated.fastest,
    "cheapest": serving.equal_builds,
    "graders": tasks.graders,
}
# These are slow or need public data, and run only when named.
ON_REQUEST = {
    "verdict-time": verdict.seconds,
    "score": files.score,
    "lm-eval": tasks.parity,
    "gold-logprob": tasks.gold_logprob,
    "tool-calls": tasks.tool_calls,
    "tune": tuning.against_others,
    "tune-gguf": tuning.against_stock_gguf,
    "tune-promise": tuning.promise,
    "tune-cost": tuning.cost,
    "vllm-steps": serving.step_times,
    "vllm-tools": serving.other_tools,
    "soundness": soundness.verdicts,
    "chat-identity": chat.identity,
    "chat-tools": chat.tool_parsers,
    "images": traffic.images,
    "production-vllm": traffic.on_vllm,
    "production-corruption": traffic.corruption,
    "production-scale": traffic.scale,
    "unlikely-tokens": traffic.unlikely_tokens,
    "offload": soundness.offloaded,
    "true-kl": true_kl.against_exact,
    "check-time": outside.check_time,
    "llama-kl": outside.llama_kl,
    "llama-forced": outside.llama_forced,
    "llama-speed": outside.llama_speed,
    "measure-drift": drift_rules.measure,
    "suspects": diagnosis.suspects,
    "explain-vllm": diagnosis.on_vllm,
    "presets": drift_rules.presets,
    "measure-pairs": speed_rules.measure_pairs,
    "measure-history": speed_nights.measure_history,
    "speed-ratio": speed_nights.ratio_to_itself,
    "capacity": serving.known_capacity,
}

if __name__ == "__main__":
    for word in sys.argv[1:] or BENCHMARKS:
        name, *arguments = word.split(":")
        with tempfile.TemporaryDirectory() as scratch:
            for line in (BENCHMARKS | ON_REQUEST)[name](Path(scratch), *arguments):
                print(f"{name}: {line}", flush=True)
