"""Works out a language model's perplexity from the noisy sums that its job opened. docs/language.md has the method."""

import math

import numpy as np

from mpc_service.contract.errors import required
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.plan.texts import loss_cap, scoring_rate
from mpc_service.contract.privacy.mechanisms import MINOR_WEIGHT, noise_standard_deviation
from mpc_service.contract.results.metrics import MIN_SIGNAL_TO_NOISE, NORMAL_QUANTILE
from mpc_service.contract.results.result import Metrics

_CLEAR_SIGNAL = 3  # In standard deviations of the noise.


def noisy_perplexity(plan: Plan, sums: np.ndarray) -> Metrics | None:
    """Estimate the perplexity, with an interval by the delta method. Return None if the noise drowns it.

    The sums are over privacy units: of their weights times their mean token losses, taken to the range -1 to 1; of
    their weights; of their rows; and of whether their losses were capped.
    """
    losses, weights, rows = map(float, sums[:3])
    noise = noise_standard_deviation(plan, "metrics")
    if weights < MIN_SIGNAL_TO_NOISE * noise:
        return None
    mean = losses / weights
    margin = NORMAL_QUANTILE * noise * math.hypot(1, mean) / weights

    def perplexity_at(value: float) -> float:
        return math.exp((min(max(value, -1), 1) + 1) / 2 * loss_cap(plan))

    return Metrics(
        rows=max(0, round(rows / MINOR_WEIGHT * required(plan.job.privacy).rows_per_unit)),
        perplexity=perplexity_at(mean),
        perplexity_interval=(perplexity_at(mean - margin), perplexity_at(mean + margin)),
    )


def perplexity_notes(plan: Plan, sums: np.ndarray) -> list[str]:
    """Say which texts the perplexity is of and how they are weighted, and warn if the cap on losses has moved it."""
    privacy = required(plan.job.privacy)
    unit = privacy.unit or "row"
    cap = math.exp(loss_cap(plan))
    notes = [
        f"In the perplexity, one {unit} weighs as its tokens, up to {privacy.tokens_per_unit:,} "
        f"(privacy.tokens_per_unit), and its own perplexity is capped at {cap:,.0f}."
    ]
    if (rate := scoring_rate(plan)) < 1:
        notes.append(f"A random {100 * rate:.2g}% of the rows that could be scored were (data.scored_rows).")
    capped = sums[3]
    if capped > _CLEAR_SIGNAL * noise_standard_deviation(plan, "metrics"):
        notes.append(
            f"About {capped / MINOR_WEIGHT:,.0f} privacy units were at that cap, so the true perplexity is higher. "
            "Check that the base model knows the texts' language, and lower any learning rate."
        )
    return notes
