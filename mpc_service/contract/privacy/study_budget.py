"""Divides a study's privacy budget among its analyses.

The epsilons add up to at most the study's, and so do the deltas, so basic composition gives the study's guarantee. The
parts follow from the study's text alone, and a node can therefore check them against the signature.
"""

from collections.abc import Collection, Mapping
from decimal import ROUND_DOWN, Context, Decimal
from typing import NamedTuple

from mpc_service.contract.errors import JobError
from mpc_service.contract.job.sections import Privacy

DEFAULT_DELTA = 1e-7  # Below one over the most rows that a job can have.
_LEAST_EPSILON = 0.01
_LEAST_DELTA = 1e-10
_ROUNDING_DOWN = Context(prec=6, rounding=ROUND_DOWN)


class Part(NamedTuple):
    """What one analysis may spend. Without a delta its noise is Laplace's."""

    epsilon: float
    delta: float | None


def divide(budget: Privacy, stated: Mapping[str, float | None], with_model: Collection[str]) -> dict[str, Part]:
    """Give each analysis the epsilon that is `stated` for it, or else an equal part of the rest.

    Delta is divided in proportion to epsilon. If the study gives none, only the analyses `with_model`, which cannot do
    without one, share the default.
    """
    epsilons = _epsilons(budget.epsilon, stated)
    takers = {name: epsilon for name, epsilon in epsilons.items() if budget.delta or name in with_model}
    delta = exactly(budget.delta or DEFAULT_DELTA)
    deltas = {name: float(_ROUNDING_DOWN.divide(delta * own, sum(takers.values()))) for name, own in takers.items()}
    if any(own < _LEAST_DELTA for own in deltas.values()):
        raise JobError(("privacy.delta", f"this leaves an analysis less than {_LEAST_DELTA:g}; raise it"))
    return {name: Part(float(epsilon), deltas.get(name)) for name, epsilon in epsilons.items()}


def exactly(number: float) -> Decimal:
    """Give a number as it was written, so that three times 0.1 is no more than 0.3."""
    return Decimal(repr(number))


def _epsilons(whole: float, stated: Mapping[str, float | None]) -> dict[str, Decimal]:
    taken = {name: exactly(epsilon) for name, epsilon in stated.items() if epsilon}
    left = exactly(whole) - sum(taken.values())
    if left < 0:
        message = f"the analyses' own epsilons add up to {sum(taken.values())}, which is more; raise it or lower them"
        raise JobError(("privacy.epsilon", message))
    others = len(stated) - len(taken)
    if not others:
        return taken
    each = _ROUNDING_DOWN.divide(left, others)
    if each < exactly(_LEAST_EPSILON):
        message = f"this leaves an analysis {float(each):g}, and each needs {_LEAST_EPSILON}; raise it or ask less"
        raise JobError(("privacy.epsilon", message))
    return {name: taken.get(name, each) for name in stated}
