"""The terms that messages and reports use, and their definitions.

A report or a failure message defines each term where it first appears, so that it can be read
without the manual. The manual's glossary has the same definitions.
"""

import re
from collections.abc import Collection
from typing import NamedTuple


class Term(NamedTuple):
    """A term, a regular expression that finds it in a text, and its definition."""

    name: str
    pattern: str
    definition: str


TERMS = (
    Term("build", r"builds?", "One model, in one quantization, on one engine."),
    Term("run", r"runs?", "One invocation of quantgate, such as one night's."),
    Term("check", r"checks?", "One test of a build: of its drift, its speed or a task's score."),
    Term("gate", r"gate[sd]?", "One pass-or-fail rule within a check."),
    Term("fail", r"fail\w*", "The build is worse than a limit allows."),
    Term(
        "invalid",
        r"invalid|could not be judged",
        "The check could not be judged: for example, the engine crashed.",
    ),
    Term("inconclusive", r"inconclusive", "There was too little evidence to pass or to fail."),
    Term("skipped", r"skipped", "This machine cannot run the check."),
    Term("measured", r"only measured", "Reported, but not judged. It does not fail the run."),
    Term(
        "reference",
        r"reference",
        "The unquantized build, usually bf16, that the others are compared with.",
    ),
    Term("drift", r"drift", "How far a build's next-token probabilities are from the reference's."),
    Term(
        "KL",
        r"KL",
        "KL divergence, the measure of drift, in nats per token. 0 means no drift.",
    ),
    Term("snapshot", r"snapshots?", "A file of a build's recorded outputs, kept in git."),
    Term("history", r"history", "A folder of earlier runs, which timings are compared with."),
    Term(
        "accepted",
        r"accept(?!able)\w*",
        "Recorded as the result that later runs are compared with.",
    ),
    Term("budget", r"budgets?", "A limit that does not depend on earlier runs."),
    Term(
        "plain rounding",
        r"plain[ -]rounding",
        "Round-to-nearest (RTN) quantization of the same model, with no calibration.",
    ),
    Term(
        "equivalent bits",
        r"equiv(?:\.|alent) bits",
        "The bit width at which plain rounding drifts as far as the build. More is better.",
    ),
    Term("ladder", r"ladder", "The KL of plain rounding at 8, 6, 5, 4 and 3 bits."),
    Term("top-1", r"top-1", "How often the build's likeliest next token is the reference's."),
    Term(
        "exact match",
        r"exact match",
        "The share of answers whose text equals the reference's. It is low even for sound builds.",
    ),
    Term(
        "teacher-forced",
        r"teacher-forced",
        "Scoring a given text in one pass, without generating.",
    ),
    Term(
        "decode gap",
        r"decode gap",
        "The KL between a build's own logprobs in decode and in prefill, on the same text.",
    ),
    Term(
        "logit gap",
        r"logit gap",
        "The reference's top logprob minus its logprob of each token that a server generated.",
    ),
    Term("block", r"blocks?", "The attention part or the MLP part of one layer."),
    Term("layer trace", r"layer trace", "Saved activations, to find the first block that changed."),
    Term("speed", r"speed", "Output tokens per second, unless another metric is named."),
    Term("matrix file", r"matrix file", "quantgate.toml, which lists the builds and their limits."),
    Term("hash", r"(?<=\()hash", "Shown in place of a value that may be a secret."),
    Term("round", r"rounds?(?!-)", "One timed pass through a set of requests."),
    Term("SLO", r"SLO", "Service-level objective: your latency targets for a request."),
    Term("goodput", r"goodput", "The requests per second that meet the SLO."),
)
# A message in a terminal takes these as known, and defines only the technical terms.
EVERYDAY_TERMS = ("build", "run", "check", "gate", "fail", "invalid", "inconclusive", "skipped")


class Glossary:
    """Gives the definition of each term once, for the first text that uses it."""

    def __init__(self, known: Collection[str] = ()) -> None:
        self._undefined = [term for term in TERMS if term.name not in known]

    def new_terms(self, text: str) -> list[Term]:
        """The terms in `text`, or in their own definitions, that have not been defined yet."""
        used = [t for t in self._undefined if re.search(rf"\b(?:{t.pattern})\b", text, re.I)]
        if not used:
            return []
        self._undefined = [term for term in self._undefined if term not in used]
        needed = self.new_terms(" ".join(term.definition for term in used))
        return sorted([*used, *needed], key=TERMS.index)


def term_lines(text: str) -> list[str]:
    """For a terminal: a line for each technical term in `text`."""
    terms = Glossary(EVERYDAY_TERMS).new_terms(text)
    return ["Terms:", *(f"  {one.name}: {one.definition}" for one in terms)] if terms else []
