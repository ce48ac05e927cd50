"""An affine model that one party holds whole, as the whole numbers that multiply a caller's encrypted vector."""

import math
from typing import NamedTuple

import numpy as np

from mpc_service.contract.errors import InputError
from mpc_service.contract.job.design import SPAN
from mpc_service.contract.kinds import affine_scores_of
from mpc_service.contract.models.cards import decoded
from mpc_service.contract.models.scaling import CONSTANT_OFFSET_SCALE, unused_levels
from mpc_service.contract.plan.endpoint import ENCRYPTED_SCORE_BITS, Endpoint
from parties.engine.ring import Ring, encode

_TOLERANCE = 1e-3  # In logits, or in standard deviations of the label.
_ERROR_DEVIATIONS = 6  # The sum of the rounding errors is within this many of its standard deviations.


class IntegerWeights(NamedTuple):
    """A row of weights for each score. Their products with a vector have `precision` fractional bits."""

    words: Ring
    precision: int


def integer_weights(endpoint: Endpoint, model_words: Ring) -> IntegerWeights:
    """Fold the scaling and the imputation into the weights, and give those as many bits as no score can overflow with.

    Raises `InputError` if that leaves the scores too few digits.
    """
    card = endpoint.card
    design = card.design
    values = decoded(endpoint.plan.model.shape.values, model_words)
    if card.job.data.exposure and not values["gains"][0]:
        values["gains"][0] = CONSTANT_OFFSET_SCALE
    affine = affine_scores_of(card, values)
    slopes = affine.weights * values["gains"][design.input_groups]

    is_unused = unused_levels(card, values)
    offsets = [
        0 if is_unused[list(case.missing)].any() else case.value - values["means"][case.group]
        for case in endpoint.inputs.cases
    ]
    by_group = np.add.reduceat(slopes, np.flatnonzero(np.diff(design.input_groups, prepend=-1)), axis=1)
    weights = np.column_stack([slopes * SPAN, by_group[:, endpoint.inputs.case_groups] * offsets, affine.biases])

    # No value of a vector is above 1 in magnitude.
    largest_score = max(1.0, float(np.abs(weights).sum(1).max()))
    precision = ENCRYPTED_SCORE_BITS - math.ceil(math.log2(largest_score))
    weight_bits = precision - endpoint.vector_precision
    from_vector = np.linalg.norm(slopes * SPAN, axis=1).max() * 2.0**-endpoint.vector_precision
    from_weights = math.sqrt(weights.shape[1]) * 2.0**-weight_bits
    if _ERROR_DEVIATIONS * math.hypot(from_vector, from_weights) / math.sqrt(12) > _TOLERANCE * affine.unit:
        raise InputError(
            f"within its declared ranges the scores of {card.id} can be so large that homomorphic encryption would "
            "leave them too few digits; set serve.method: shares"
        )
    return IntegerWeights(encode(weights, weight_bits), precision)
