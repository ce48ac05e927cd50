"""Joint Wald statistics and the standard errors of contrasts, from coefficients and their covariance on shares.

`contract.models.hypotheses` lays these findings out, and turns them into tests.
"""

from collections.abc import Iterator

import numpy as np

from mpc_service.contract.kinds import hypotheses_of
from mpc_service.contract.models.cards import Card
from mpc_service.contract.models.hypotheses import WALD_UNIT
from mpc_service.contract.models.scaling import combination_divisors
from parties.learning.glm.covariance import Covariance, for_each_predictor
from parties.learning.inputs import Floats
from parties.learning.linear_algebra import PRECISION, balanced, diagonal
from parties.learning.table.pooled import Outputs
from parties.learning.table.scaling import Scaling
from parties.tensor import SecretTensor, each_positive, linear, padded

_LEAST_EIGENVALUE = 2.0**-24  # Of a block's matrix of correlations. Below it, the block counts as singular.
_LEAST_INVERTIBLE = 2.0**-31  # Of a matrix whose eigenvalues are at most 1.
_LARGEST_SHORTFALL = 0.01  # Of the inverse, summed over a block's eigenvalues.
_LEAST_UNIT = 2.0**-20
_LARGEST_RATIO = 2.0**12  # Of a coefficient to its unit. So many can be added up for all the coefficients.
_BATCH_COLUMNS = 64  # Blocks are inverted together up to this size, since traffic grows with its square.


def findings_from(
    card: Card, scaling: Scaling, coefficients: SecretTensor, covariance: Covariance, kept: SecretTensor
) -> Outputs:
    """Give the coefficients, standard errors and tests of estimates that were pooled from several fits.

    `spread` then holds the standardised coefficients' standard errors times the root of the padded size, whatever the
    kind. The arguments are as for `hypothesis_findings`.
    """
    columns, predictors = coefficients.shape
    weights, scale = raw_weights(card, scaling, np.eye(1, 1 + card.design.inputs))
    intercepts = covariance.spreads(_for_all_coefficients(weights, coefficients))
    slopes = (diagonal(covariance.matrix).sqrt() * covariance.units).reshape(predictors, columns)[:, 1:]
    return {
        **coefficient_findings(card, coefficients),
        "spread": SecretTensor.cat([intercepts.unsqueeze(1), slopes], 1),
        "intercept_scale": scale[0],
        "kept": kept,
        **hypothesis_findings(card, scaling, coefficients, covariance, kept),
    }


def coefficient_findings(card: Card, coefficients: SecretTensor) -> Outputs:
    """Lay the coefficients out as the values of a model. Any that follow the inputs' are thresholds."""
    columns = 1 + card.design.inputs
    findings = {"weight:0": coefficients[1:columns].t(), "bias:0": coefficients[0]}
    if len(coefficients) > columns:
        findings["thresholds"] = coefficients[columns:, 0]
    return findings


def hypothesis_findings(
    card: Card, scaling: Scaling, coefficients: SecretTensor, covariance: Covariance, kept: SecretTensor
) -> Outputs:
    """Give what the model's joint tests and contrasts follow from.

    Args:
        card: The model.
        scaling: That of the table.
        coefficients: Those of the standardised table, with a column for each linear predictor.
        covariance: Theirs.
        kept: Which columns have an estimate.
    """
    hypotheses = hypotheses_of(card)
    width, predictors = coefficients.shape
    outputs = Outputs()
    if hypotheses.joint_terms:
        blocks = [
            [predictor * width + column for predictor in range(predictors) for column in columns]
            for columns in hypotheses.joint_terms.values()
        ]
        all_kept = SecretTensor.cat([kept] * predictors)
        flat = coefficients.t().reshape(-1)
        outputs["wald"], outputs["wald_resolved"] = chi_square_roots(flat, covariance, all_kept, blocks)
    if len(hypotheses.multipliers):
        weights, outputs["contrast_scale"] = raw_weights(card, scaling, hypotheses.multipliers)
        spreads = covariance.spreads(_for_all_coefficients(weights, coefficients))
        outputs["contrast_spread"] = spreads.reshape(predictors, -1)
    return outputs


def raw_weights(card: Card, scaling: Scaling, multipliers: Floats) -> tuple[SecretTensor, SecretTensor]:
    """Turn rows of multipliers of the raw coefficients into balanced weights of the standardised ones.

    The raw intercept is at values of zero, which may lie very far from the data. Each row is therefore divided by its
    `combination_divisors` and by the second result, which depend only on what is released anyway.
    """
    groups = card.design.features
    divisors = combination_divisors(card.design, multipliers)[:, None]
    intercepts = multipliers[:, :1] / divisors
    origins = np.array([group.origin for group in groups])
    units = np.array([group.unit for group in groups])
    at_origins = (multipliers[:, 1 : 1 + len(groups)] - multipliers[:, :1] * origins) / units / divisors
    from_means = (scaling.means[: len(groups)].at(PRECISION).unsqueeze(0) * intercepts).at(PRECISION)
    slopes = (from_means.neg() + at_origins) * scaling.inverse_scales[: len(groups)]
    parts = [SecretTensor(intercepts, precision=PRECISION), slopes]
    if (of_thresholds := multipliers[:, 1 + len(groups) :]).size:
        parts.append(SecretTensor(of_thresholds / divisors, precision=PRECISION))
    weights, scales, _ = balanced(SecretTensor.cat(parts, 1))
    return weights, scales[:, 0]


def chi_square_roots(
    values: SecretTensor,
    covariance: Covariance,
    kept: SecretTensor,
    blocks: list[list[int]],
    least_unit: SecretTensor | float = 0,
) -> tuple[SecretTensor, SecretTensor]:
    """Test whether the kept values in each block of places are all 0.

    The results are the root of each chi-square statistic over WALD_UNIT and the size, and whether it could be worked
    out. It cannot if the block is singular, or if a unit in it is lost in rounding, as one below `least_unit` is.
    """
    units = covariance.units
    shrunk = (values * (1 / _LARGEST_RATIO)).at(PRECISION)
    conditions = each_positive([units - least_unit - _LEAST_UNIT, units - shrunk, units + shrunk])
    is_held = conditions[0].at(0) * conditions[1].at(0) * conditions[2].at(0)
    ratios = (values * is_held * units.reciprocal(is_signed=False)).at(PRECISION)
    roots, is_inverted = _quadratic_forms(ratios, covariance.matrix, kept, blocks)

    is_lost = (is_held.neg() + 1) * kept.at(0)
    losses = SecretTensor.cat([is_lost[block].sum().reshape(1) for block in blocks])
    is_resolved = (is_inverted - losses).gt(0)
    return roots * is_resolved, is_resolved


def _quadratic_forms(
    vector: SecretTensor, matrix: SecretTensor, kept: SecretTensor, blocks: list[list[int]]
) -> tuple[SecretTensor, SecretTensor]:
    """Give the root of v' M^-1 v / WALD_UNIT over each block's kept places, and whether M could be inverted there.

    M has a diagonal near 1, of at most 4. Both M and v are 0 at the places that are not kept, and the magnitudes of v
    add up to less than the engine's limit. A root is 0 if its block is singular.
    """
    roots = []
    flags = []
    for batch in _batches(blocks):
        places = np.concatenate(batch)
        members = np.repeat(np.eye(len(batch), dtype=np.int64), [len(block) for block in batch], axis=1)
        largest = max(map(len, batch))
        idle = (kept[places].neg() + 1) * np.eye(len(places))
        blocked = _masked(matrix[np.ix_(places, places)], members.T @ members) + idle
        bound = 1 << (4 * largest).bit_length()  # On the eigenvalues.
        least = max(_LEAST_EIGENVALUE / bound, _LEAST_INVERTIBLE)
        inverse, _ = (blocked * (1 / bound)).inverse(least, 1, _LARGEST_SHORTFALL / 4 / largest, WALD_UNIT * bound)

        rows, lengths, _ = balanced(_masked(vector[places].unsqueeze(0), members))
        forms = ((rows @ inverse) * rows).sum(1)
        traces = _masked((blocked * inverse).sum(1).unsqueeze(0), members).sum(1) * WALD_UNIT
        shortfalls = traces.neg() + members.sum(1)
        is_below, is_above = each_positive([shortfalls.neg() + _LARGEST_SHORTFALL, shortfalls + _LARGEST_SHORTFALL])
        flags.append(is_below.at(0) * is_above.at(0))
        roots.append(forms.sqrt() * lengths[:, 0] * flags[-1])
    return SecretTensor.cat(roots), SecretTensor.cat(flags)


def _batches(blocks: list[list[int]]) -> Iterator[list[list[int]]]:
    """Yield the blocks in order, in runs of at most _BATCH_COLUMNS places or else singly."""
    batch: list[list[int]] = []
    for block in blocks:
        if batch and sum(map(len, batch)) + len(block) > _BATCH_COLUMNS:
            yield batch
            batch = []
        batch.append(block)
    yield batch


def _masked(tensor: SecretTensor, mask: np.ndarray) -> SecretTensor:
    """Keep the elements where a public mask is 1, with broadcasting. The others are exactly 0."""
    return linear(tensor, lambda ring: ring * mask)


def _for_all_coefficients(weights: SecretTensor, coefficients: SecretTensor) -> SecretTensor:
    """Apply weights of the intercept and the inputs to each linear predictor in turn."""
    width, predictors = coefficients.shape
    return for_each_predictor(padded(weights, [(0, 0), (0, width - weights.size(1))]), predictors)
