"""Cumulative incidence under competing risks, and Gray's test, from counts by time. Each line is one group.

`own` always counts the events of one cause, and `events` those of any cause.
"""

import numpy as np
from scipy import special

from mpc_service.contract.models.fitted import ChiSquareTest
from mpc_service.contract.stats import survival
from mpc_service.contract.stats.survival import Floats


def aalen_johansen(own: Floats, events: Floats, at_risk: Floats) -> tuple[Floats, Floats, Floats]:
    """Estimate one cause's incidence by each time, its standard error, and its 95% interval on the log-log scale.

    The variance is the delta method's, which is Greenwood's if no other cause occurs.
    """
    alive_before = _before(np.cumprod(1 - events / at_risk, axis=1, dtype=np.float64), 1)
    incidence = np.cumsum(alive_before * own / at_risk, axis=1).clip(0, 1)

    # Each time s up to t adds its own terms, and two in F(t) - F(s). Expanding that difference makes all running sums.
    greenwood = _ratio(events, at_risk * (at_risk - events))
    cross = alive_before * own / at_risk**2
    direct = alive_before * cross * (at_risk - own) / at_risk
    variance = (
        incidence**2 * greenwood.cumsum(1)
        - 2 * incidence * (incidence * greenwood + cross).cumsum(1)
        + (incidence**2 * greenwood + 2 * incidence * cross + direct).cumsum(1)
    )
    error = np.sqrt(variance.clip(0))
    with np.errstate(divide="ignore", invalid="ignore"):
        margin = special.ndtri(0.975) * _ratio(error, -incidence * np.log(incidence))
    return incidence, error, incidence[..., None] ** np.exp(margin.clip(0, 700)[..., None] * [1, -1])


def gray(own: Floats, events: Floats, at_risk: Floats) -> ChiSquareTest | None:
    """Compute Gray's test of equal incidence, as R's cmprsk does. Every group must be at risk at every time.

    Return None if no event tells the groups apart.
    """
    alive = np.cumprod(1 - events / at_risk, axis=1, dtype=np.float64)
    alive_before = _before(alive, 1)
    uncensored = at_risk / alive_before  # The group's size, less the part that has been censored.
    all_uncensored = uncensored.sum(0)
    all_own = own.sum(0)
    free_of_cause = uncensored * (1 - _before(np.cumsum(own / uncensored, axis=1), 0))
    excess = (own - all_own * free_of_cause / free_of_cause.sum(0)).sum(1)

    # Under the null hypothesis: the common incidence's rises, and what is left of 1 after each.
    rises = all_own / all_uncensored
    left = 1 - rises.cumsum()
    hazard = _ratio(rises, left + rises)
    others = events - own
    own_variances = rises / uncensored * _tie_correction(all_own, all_uncensored * alive_before)
    other_variances = others / uncensored**2 * _tie_correction(others, at_risk)
    left_by_alive = _ratio(left, alive)

    # A group's events move every score, at their own time and through all later risk sets.
    covariance = np.zeros((len(own), len(own)))
    for group, is_own in enumerate(np.eye(len(own))):
        at_once = uncensored[group] * (is_own[:, None] - uncensored / all_uncensored)
        later = (at_once * hazard).sum(1, keepdims=True) - (at_once * hazard).cumsum(1)
        by_own = at_once + (1 - left_by_alive[group]) * later
        by_other = left_by_alive[group] * later
        covariance += (by_own * own_variances[group]) @ by_own.T + (by_other * other_variances[group]) @ by_other.T
    test = survival.log_rank(excess, covariance)
    return ChiSquareTest(chi2=test.chi_square, df=test.freedom, p=test.p_value) if test else None


def _tie_correction(tied: Floats, at_risk: Floats) -> Floats:
    return np.where(tied > 1, 1 - _ratio(tied - 1, at_risk - 1), 1)


def _before(curves: Floats, start: float) -> Floats:
    """Give each curve's value just before each time."""
    return np.pad(curves, [(0, 0), (1, 0)], constant_values=start)[:, :-1]


def _ratio(above: Floats, below: Floats) -> Floats:
    """Divide, with 0 wherever the divisor is not positive."""
    return np.divide(above, below, out=np.zeros(np.broadcast(above, below).shape), where=below > 0)
