"""How well a score tells members from others, and how well differential privacy lets any score do so."""

import math
from typing import NamedTuple

import numpy as np
from scipy import stats

from parties.engine.ring import Array

FALSE_POSITIVES = (0.01, 0.001)


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


def auc(members: Array, others: Array, tail: float) -> Estimate:
    """DeLong's interval, on the logit scale. Each end errs with the chance `tail`."""
    beaten, beating = 1 - _share_above(others, members), _share_above(members, others)
    value, error = beaten.mean(), math.sqrt(beaten.var(ddof=1) / len(members) + beating.var(ddof=1) / len(others))
    if not 0 < value < 1:
        reach = tail ** (1 / min(len(members), len(others)))
        return Estimate(float(value), reach * value, 1 - reach * (1 - value))
    factor = math.exp(stats.norm.isf(tail) * error / (value * (1 - value)))
    return Estimate(*(float(value * odds / (value * odds + 1 - value)) for odds in (1, 1 / factor, factor)))


def true_positives(members: Array, others: Array, rate: float, tail: float) -> Estimate | None:
    """At this rate of false positives, or nothing if the others are too few to place the threshold.

    Each end spends half of `tail` on which of the others' scores is the threshold, and half on the members above it.
    """
    falling, passing, count = np.append(-np.sort(-others), -np.inf), stats.binom(len(others), rate), len(members)
    if not (strict := int(passing.ppf(tail / 2))):
        return None
    fewest, found = ((members > falling[place]).sum() for place in (strict - 1, int(len(others) * rate)))
    most = (members >= falling[int(passing.isf(tail / 2))]).sum()
    low = stats.beta.ppf(tail / 2, fewest, count - fewest + 1) if fewest else 0
    high = stats.beta.isf(tail / 2, most + 1, count - most) if most < count else 1
    return Estimate(float(found / count), float(low), float(high))


def curve(members: Array, others: Array, rates: Array) -> Array:
    """The true positives at each rate of false ones."""
    thresholds = np.append(-np.sort(-others), -np.inf)[(rates * len(others)).astype(int)]
    return np.asarray(1 - np.searchsorted(np.sort(members), thresholds, "right") / len(members))


def most_true_positives(rates: Array, epsilon: float, delta: float) -> Array:
    factor = math.exp(epsilon)
    return np.asarray(np.minimum(factor * rates + delta, 1 - (1 - delta - rates) / factor).clip(0, 1))


def most_auc(epsilon: float, delta: float) -> float:
    """The area under `most_true_positives`."""
    return 1 - (1 - delta) ** 2 / (1 + math.exp(epsilon))


def _share_above(scores: Array, thresholds: Array) -> Array:
    """A tie counts half."""
    rising = np.sort(scores)
    below = np.searchsorted(rising, thresholds, "left") + np.searchsorted(rising, thresholds, "right")
    return np.asarray(1 - below / (2 * len(scores)))
