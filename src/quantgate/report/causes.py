"""Says what most likely caused a red check, in one sentence."""

from collections.abc import Mapping

from quantgate.config.formats import DENSE_TYPES
from quantgate.core.payloads import SpeedPayload
from quantgate.core.results import Check
from quantgate.core.rule import RED, GateName

_COARSE = "the quantization is too coarse for this model, or the checkpoint is damaged"
_DECODING = "a fault in the KV cache, the prefix cache or the decoding kernels"
_OTHER_MODEL = "other weights, another chat template, or a sampling default in the server"
# By gate, what its failure usually means. It is given only where no suspect was found.
_USUAL_CAUSES: dict[GateName, str] = {
    **dict.fromkeys(("kl_budget", "top1_budget", "degenerate_answers", "accuracy_drop"), _COARSE),
    **dict.fromkeys(("identity", "identity_regression", "token_ranks"), _OTHER_MODEL),
    **dict.fromkeys(("decode_gap", "served_gap"), _DECODING),
    "trusted_reference": "the engine, its arguments or the conversion has changed the model",
    "unlikely_tokens": "a fault in the sampler or in speculative decoding",
}


def likely_cause(check: Check) -> str:
    """The first suspect, or else what is known about the cause. It may be empty."""
    if check.suspects:
        # A check that could not be judged may have an error that no change explains.
        return f"{'Likely' if check.verdict == 'fail' else 'Possible'} cause: {check.suspects[0]}."
    if check.failed_gates == {"behaviour"}:  # The finding itself says what the server did wrong.
        return ""
    failed = (gate.name for gate in check.gates if gate.verdict == "fail")
    usual = next(filter(None, map(_USUAL_CAUSES.get, failed)), "")
    # Coarse quantization explains neither an unquantized build nor a change since the snapshot.
    has_changed = check.has_regressed or check.failed_gates & {"own_logprobs", "layer_trace"}
    is_unquantized = check.is_reference or check.quantization in DENSE_TYPES
    if not usual or (usual == _COARSE and (is_unquantized or has_changed)):
        return no_cause_found(check)
    return f"Likely cause: {usual}."


def no_cause_found(check: Check) -> str:
    """For a failure with no suspect: what was compared, and what could not be."""
    is_set_up_wrongly = check.verdict != "fail" and check.remedy
    if check.suspects or check.verdict not in RED or not check.diagnosis or is_set_up_wrongly:
        return ""
    if not check.ran:  # The engine did not start, and its own error is the cause.
        return ""
    is_speed = check.kind == "speed"
    if check.diagnosis.changed is None:
        is_paired = isinstance(check.payload, SpeedPayload) and check.payload.interleaved
        if check.verdict != "fail" or is_paired:
            return ""
        earlier = "earlier run" if is_speed else "snapshot"
        return f"No cause found. This build has no {earlier} to compare with."
    then = "the last good run" if is_speed else "the snapshot"
    if hidden := hidden_facts(check.provenance):
        return (
            f"No cause found. The engine does not reveal its {hidden}, so a change there since "
            f"{then} cannot be ruled out."
        )
    traced = ", and no block's output differs beyond noise" if check.blocks else ""
    return (
        f"No cause found. The weights, settings, versions and device have not changed since "
        f"{then}{traced}."
    )


def hidden_facts(provenance: Mapping[str, str]) -> str:
    """Lists what a build does not reveal, such as a server's weights. Empty if it reveals all."""
    versions = {value for key, value in provenance.items() if key.startswith("version.")}
    facts = {
        "weights": "weights" not in provenance,
        "version": not versions or "unknown" in versions,
        "settings": provenance.get("device_type") == "server",
        "device": provenance.get("device_type") == "server",
    }
    hidden = [name for name, is_hidden in facts.items() if is_hidden]
    return " or ".join(filter(None, [", ".join(hidden[:-1]), *hidden[-1:]]))
