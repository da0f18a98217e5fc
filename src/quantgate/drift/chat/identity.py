"""Whether a server runs the model that it claims to, from the model's scores of its answers.

Pure functions. The prompt is the unit, and the evidence is looked at after 12 prompts, 24, 48 and
so on. The error rates are shared out among those looks, so it may stop at any of them.

# A chat server's identity

The server answers the drift prompts greedily, and the unquantized model scores each answer. That
gives the logit gap, in which one token counts for at most 3 nats. If the server shows its top
logprobs, it also gives a lower bound on KL, which is far less noisy. Plain rounding scores the same
answers, which gives the equivalent bits with their 95% interval.

If the server gives no token ids, its text is tokenized again, which may split it differently. Where
that could explain an unlikely token, the rest of that answer is left out. If that is over half of
the tokens, the check is `inconclusive`.

- **`identity`** judges the logit gap and any KL. The tolerance is 1.5 times the figure of plain
  rounding to the claimed format, plus the larger of 0.01 and 3 times the figure at 8 bits. Your own
  `kl` budget replaces it. A pass rules out twice the tolerance.
- **`identity_regression`** judges their rise since the server was accepted. The tolerance is 25%,
  or 0.01 if that is more. A pass rules out twice the tolerance, or a doubling if that is more.
- **`token_ranks`** judges sampled tokens: the mean probability of the likelier tokens should be
  0.5. The tolerance is 0.04, or a third of what ignoring the sampling field would cause if that is
  less, plus half the logit gap. A pass rules out 0.12 plus half the logit gap. A server that cannot
  decode greedily is judged by this gate alone.

The evidence is tested after 12 prompts, 24, 48 and so on, and the check stops as soon as it
decides. Those tests share a false-alarm rate of 1% for each gate. A recording uses every prompt.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from msgspec import Struct

from quantgate.config.sampling import Sampling
from quantgate.core.rule import Estimate, Gate, Limits
from quantgate.core.statistics import Ratio, fewest_units
from quantgate.core.thresholds import Thresholds
from quantgate.drift.chat.answers import LARGEST_GAP, Scored
from quantgate.drift.ladder import Divergences, Ladder
from quantgate.drift.limits import other_engine_floor
from quantgate.drift.metrics import token_mean
from quantgate.drift.noise import ALPHA
from quantgate.engines.logprobs import Logprobs

_FIRST_LOOK = 12
# Over all the looks, the chance that a gate fails a server which is just at its tolerance.
_FALSE_ALARMS = 0.01
# A figure has to come from this share of the answers' tokens.
_LEAST_SHOWN = 0.5


class Total(Struct, frozen=True, array_like=True):
    """One figure of one answer, summed over its tokens."""

    nats: float
    tokens: int


# By metric, and then by prompt id.
Totals = Mapping[str, Mapping[str, Total]]


def totals_of(scored: Sequence[Scored], others: Sequence[Logprobs] = ()) -> Totals:
    """The figures of the server, or of `others` in its place. KL needs the server's logprobs."""
    found: dict[str, dict[str, Total]] = {"logit_gap": {}, "kl": {}}
    for at, one in enumerate(scored):
        for metric, values in one.figures(others[at] if others else None).items():
            if len(values):
                found[metric][one.answer.prompt.id] = Total(
                    round(float(values.sum()), 5), len(values)
                )
    least = _LEAST_SHOWN * sum(len(one.answer.tokens) for one in scored)
    return {k: by_id for k, by_id in found.items() if sum(t.tokens for t in by_id.values()) > least}


def mean_of(totals: Mapping[str, Total]) -> float:
    return _ratio(totals).value


def _ratio(totals: Mapping[str, Total]) -> Ratio:
    return Ratio.of([one.nats for one in totals.values()], [one.tokens for one in totals.values()])


def shift_if_ignored(scored: Sequence[Scored], sampling: Sampling) -> float:
    """The least that the mean quantile of these tokens moves if `sampling` is not honoured."""
    cases = zip(*(one.quantiles_if_ignored(sampling) for one in scored), strict=True)
    return min(abs((token_mean(case) or 0.5) - 0.5) for case in cases)


def looks_at(prompts: int) -> list[int]:
    """After how many prompts the evidence is looked at."""
    sizes = (_FIRST_LOOK * 2**n for n in range(prompts.bit_length()))
    return [*(size for size in sizes if size < prompts), prompts]


@dataclass(frozen=True)
class IdentityJudge:
    """Makes the gates of one server."""

    thresholds: Thresholds
    # How many looks the error rates are shared among.
    looks: int

    def identity(
        self, totals: Totals, peer: Totals | None, is_dense: bool, finest: Totals | None = None
    ) -> list[Gate]:
        """Each figure against what the claimed quantization explains, which `peer` has measured.

        `finest` is from the ladder's finest rung, which shows how much other kernels may cost.
        """
        if not totals:
            return [Gate("identity", Estimate(None), self._budget(None), metric="logit_gap")]
        gates = []
        for metric, by_id in totals.items():
            usual = mean_of(peer[metric]) if peer else 0.0 if is_dense else None
            limits = self._budget(usual, mean_of(finest[metric]) if finest else 0.0)
            gates.append(
                Gate("identity", self._estimate(_ratio(by_id), limits), limits, metric=metric)
            )
        return gates

    def regression(self, totals: Totals, accepted: Totals) -> Iterator[Gate]:
        """The rise in each figure since it was accepted, paired by prompt."""
        thresholds = self.thresholds
        for metric in (metric for metric in totals if metric in accepted):
            then, was = accepted[metric], mean_of(accepted[metric])
            rises = {
                id_: Total(now.nats - now.tokens * then[id_].nats / then[id_].tokens, now.tokens)
                for id_, now in totals[metric].items()
                if id_ in then
            }
            source = thresholds.source("ratio")
            share = thresholds.ratio - 1 if source == "user" else thresholds.identity_rise
            tolerance = max(share * was, thresholds.other_engine_kl)
            # A pass rules out a doubled figure, as it does for other engines.
            most = max(thresholds.max_loss_factor * tolerance, 0 if source == "user" else was)
            limits = Limits(tolerance, most, source)
            estimate = self._estimate(_ratio(rises), limits, 2 * was) if rises else Estimate(None)
            yield Gate("identity_regression", estimate, limits, metric=metric)

    def ranks(self, name: str, scored: Sequence[Scored], sampling: Sampling, gap: float) -> Gate:
        """How far the sampled tokens' mean quantile is from 0.5. `gap` is what the weights cost."""
        each = [one.quantiles(sampling) - 0.5 for one in scored if len(one.model)]
        shift = self.thresholds.rank_shift
        # A confident model leaves a sampler little to choose, so its faults move the ranks less.
        least = min(shift, shift_if_ignored(scored, sampling) / 3) if name else shift
        limits = Limits(least + gap / 2, 3 * shift + gap / 2)
        if not each:
            return Gate("token_ranks", Estimate(None), limits, group=name)
        sums, counts = np.array([*map(np.sum, each)]), [*map(len, each)]
        up, down = (self._bounds(Ratio.of(sign * sums, counts)) for sign in (1, -1))
        is_up = sums.sum() > 0
        shifted = replace(up if is_up else down, high=max(up.high, down.high))
        return Gate("token_ranks", shifted, limits, name, "rise" if is_up else "fall")

    def _budget(self, usual: float | None, finest: float = 0.0) -> Limits:
        """`usual` is the figure that the claimed format gives, if that is known."""
        thresholds, source = self.thresholds, self.thresholds.source("kl")
        if source == "user" or usual is None:
            return Limits.budget(thresholds.budget.kl, source)
        tolerance = thresholds.peer_factor * usual + other_engine_floor(finest, thresholds)
        return Limits(
            tolerance, thresholds.max_loss_factor * tolerance, "peer" if usual else source
        )

    def _estimate(self, figure: Ratio, limits: Limits, usual: float = 0.0) -> Estimate:
        """A prompt is ruined if it is far over the limit by more than two tokens can explain."""
        allowed = 2 * (limits.max_loss + usual) * figure.denominators + 2 * LARGEST_GAP
        return replace(self._bounds(figure), ruined=int((figure.numerators > allowed).sum()))

    def _bounds(self, figure: Ratio) -> Estimate:
        to_fail, to_pass = _FALSE_ALARMS / self.looks, ALPHA / self.looks
        return Estimate(
            figure.value,
            low=figure.lower_bound(to_fail),
            high=figure.upper_bound(to_pass),
            sample_size=figure.units,
            min_sample_size=fewest_units(to_pass),
            standard_error=figure.standard_error,
        )


class Placing(NamedTuple):
    """A server's equivalent bits, with their 95% interval."""

    bits: float | None
    low: float | None
    high: float | None

    @classmethod
    def on(cls, rungs: Mapping[int, Totals], totals: Totals) -> Self:
        """By KL where the server shows its logprobs, and else by the logit gap."""
        metric = "kl" if "kl" in totals else "logit_gap"
        means, figure = {}, _ratio(totals[metric])
        least, coarser = 0.0, min(rungs)
        for bits in sorted(rungs):
            # A fine rung may choose no other token at all. A bit leaves at least a sixth.
            least = max(mean_of(rungs[bits][metric]), least / 6 ** (bits - coarser))
            means[bits], coarser = Divergences(least, least), bits
        # The rungs are measured on as few tokens as the server, so the error counts twice.
        spread = np.exp(2 * np.sqrt(2) * figure.standard_error / (figure.value or 1))
        ends = figure.value, figure.value * spread, figure.value / spread
        return cls(*(Ladder(means).equivalent_bits(float(end), is_whole=False) for end in ends))
