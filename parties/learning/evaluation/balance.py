"""The balance of a propensity model's inputs: their standardised differences between two treatments.

A difference of means is divided by the root of the mean of the two treatments' variances. Those are the unweighted ones
both before and after weighting, so that the two figures differ only as the means do.
"""

from collections.abc import Callable

import numpy as np

from mpc_service.contract.plan.plan import Plan
from parties.learning.linear_algebra import PRECISION, identity
from parties.learning.local.summaries import balance_cells, same_term
from parties.learning.owners import Asked, Owners
from parties.learning.table.factored_rows import FactoredRows
from parties.learning.table.white_rows import WhiteRows, row_precision
from parties.tensor import SecretTensor

# From counts, and counts that are above 0 where those may not be 0, to flags for the counts that must be hidden.
IsHidden = Callable[[SecretTensor, SecretTensor], SecretTensor]

_LEAST_VARIANCE = 2.0**-20  # Of a standardised input within the treatments.
_PRECISION = 12  # Further bits of a difference would be only a checksum of the rows.


def balance(rows: FactoredRows, weights: SecretTensor, is_hidden: IsHidden) -> SecretTensor:
    """Give four lines with a column for each input: whether it varies, whether it is shown, and the two differences.

    `rows` are those of the propensity model, whose label is the treatment. `weights` have a mean of 1.
    """
    design = rows.plan.design
    columns = 1 + design.inputs
    treatments = rows.label.at(PRECISION)
    standardised = WhiteRows(rows, identity(columns), row_precision(rows.size, is_fine=True))
    by_treatment = SecretTensor.cat([treatments, rows.label * weights], 1)
    sums, grams = standardised.moments(by_treatment, treatments, (rows.size.bit_length(), 0))

    inverse_totals = sums[:1].reciprocal(is_signed=False).at(PRECISION)
    means = (sums[1:] * inverse_totals).at(PRECISION)
    inputs = np.arange(1, columns)
    variances = (grams[:, inputs, inputs].t() * inverse_totals[:, :2]).at(PRECISION) - means[:, :2].square()
    # A number has the sample variance, and an indicator that of a proportion.
    is_number = np.array([[not design.features[group].is_indicator] for group in design.input_groups], np.int64)
    corrections = (rows.label.sum(0) - 1).at(PRECISION).reciprocal(is_signed=False).at(PRECISION) * is_number + 1
    pooled_variances = ((variances * corrections).sum(1) * 0.5).at(PRECISION)
    differences = (means[:, 1::2] - means[:, ::2]).t() * pooled_variances.inv_sqrt().at(PRECISION)

    varies = pooled_variances.gt(_LEAST_VARIANCE).at(0)
    is_shown = _shown_inputs(rows.plan, rows.owners, is_hidden) * varies
    return SecretTensor.cat([varies.unsqueeze(0), is_shown.unsqueeze(0), differences.at(_PRECISION) * is_shown])


def _shown_inputs(plan: Plan, owners: Owners, is_hidden: IsHidden) -> SecretTensor:
    """Flag the inputs of the terms that have no small cell under either treatment.

    With a level's total, its difference gives its count under each treatment, and the other levels' give that back.
    """
    counts = owners.summed(Asked(balance_cells, (plan.design.inputs, 3, 2), 0))
    totals = counts.sum(2, keepdim=True).expand(counts.shape)
    small_cells = is_hidden(counts.reshape(-1), totals.reshape(-1)).reshape(len(counts), -1).sum(1, keepdim=True)
    return (small_cells.t() @ same_term(plan))[0].le(0).at(0)
