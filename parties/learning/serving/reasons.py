"""The reasons for a score: the terms without which it would differ most.

A term's effect is the score less the score with that term's inputs at their typical values. For a regression that is
its usual contribution about the means. Only the ranks and the signs of the largest effects are opened, since their
sizes would give a linear model's weights, or a linked person's values, away at once.
"""

import numpy as np

from mpc_service.contract.plan.endpoint import INPUT_PRECISION, Endpoint
from parties.learning.table.pooled import with_reference
from parties.tensor import SecretTensor

_NEGLIGIBLE = 2.0**-13  # Rounding alone can move a score by less than this.


def with_variants(endpoint: Endpoint, inputs: SecretTensor, typical: SecretTensor) -> SecretTensor:
    """Follow each row by a copy for each term, in which that term's inputs are typical."""
    is_replaced = np.zeros((1 + len(endpoint.reason_terms), inputs.size(1)), np.int64)
    for variant, places in enumerate(endpoint.reason_terms.values(), start=1):
        is_replaced[variant, places] = 1
    variants = inputs.unsqueeze(1) * (1 - is_replaced) + typical.unsqueeze(0) * is_replaced
    return variants.reshape(-1, inputs.size(1))


def ranked_reasons(endpoint: Endpoint, scores: SecretTensor) -> SecretTensor:
    """Give the reasons as `Endpoint.answer_layout` has them, from the scores by row, variant and class."""
    effects = _effects(scores, endpoint.card.design.classes).at(INPUT_PRECISION)
    terms = effects.size(1)
    signs = (effects.gt(_NEGLIGIBLE) - effects.lt(-_NEGLIGIBLE)).at(0)
    ranks = _ranks((effects * signs).at(INPUT_PRECISION))
    return (ranks.neg() + min(terms, endpoint.terms.reasons)).relu() * signs


def _effects(scores: SecretTensor, classes: int) -> SecretTensor:
    """Among more than two classes, the score in question is the log-probability of the likeliest."""
    if classes == 2 and scores.size(2) == 2:
        scores = scores[..., 1:] - scores[..., :1]
    if classes <= 2:
        return scores[:, :1, 0] - scores[:, 1:, 0]
    rows, variants, width = scores.shape
    logits = with_reference(scores.reshape(-1, width), classes).at(INPUT_PRECISION)
    logarithms = logits.log_softmax(1).reshape(rows, variants, classes)
    is_likeliest = _ranks(logits.reshape(rows, variants, classes)[:, 0]).lt(1).at(0)
    return ((logarithms[:, :1] - logarithms[:, 1:]) * is_likeliest.unsqueeze(1)).sum(2)


def _ranks(values: SecretTensor) -> SecretTensor:
    """Rank each row's values from 0 for the largest. Of equal ones, the earlier goes first."""
    is_earlier = np.tri(values.size(1), k=-1) * 2.0**-INPUT_PRECISION
    return (values.unsqueeze(2) - values.unsqueeze(1) - is_earlier).lt(0).at(0).sum(2)
