"""An owner's summaries of its columns, for the scaling, the diagnosis of a fit, and the balance of treatments."""

import numpy as np

from mpc_service.common.reading.cells import Index
from mpc_service.contract.job.design import SPAN
from mpc_service.contract.models.scaling import padded_size
from mpc_service.contract.plan.layout import Part
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.privacy.row_sets import encoded_ends
from parties.learning.inputs import Floats
from parties.learning.local.blocks import chunks
from parties.learning.local.holding import Holding


def scaling_summary(own: Holding) -> Floats | None:
    """Summarise an owner's rows, with a column for each group and a line for each figure.

    The figures are the training count and sum over the size, the root of the whole count over that, the mean, the root
    of the squared distances from it over the size, and whether the group varies.
    """
    plan = own.plan
    rows = own.inputs.rows
    if not rows:
        return None
    size = padded_size(plan.layout.size)
    widths = np.array([group.width for group in plan.design.groups])
    starts = np.cumsum(widths) - widths

    def sums(parts: list[Part], centres: Floats | None = None) -> tuple[Floats, Floats]:
        """By group, and counting an array's row as one: the values present, and their sum or squared distances."""
        count, summed = np.zeros((2, widths.sum()))
        for part in parts:
            for index in chunks(max(plan.rows.values()), plan.design.width):
                values = rows.encoded(part, index)[:, : widths.sum()]
                count += (~np.isnan(values)).sum(0)
                summed += np.nansum(values if centres is None else (values - centres.repeat(widths)) ** 2, axis=0)
        return np.add.reduceat(count, starts) / widths, np.add.reduceat(summed, starts) / widths

    training_count, training_sum = sums(["training"])
    holdout_count, holdout_sum = sums(["holdout"])
    count = training_count + holdout_count
    means = (training_sum + holdout_sum) / np.maximum(count, 1)
    _, squares = sums(["training", "holdout"], means)
    # Rounding alone leaves a constant column a standard deviation of about 1e-12 of its mean.
    varies = (squares > count * (1e-11 * means) ** 2) & (training_count > 0)
    root_fraction = np.sqrt(count / size)
    spread = np.sqrt(squares / size)
    return np.stack([training_count / size, training_sum / size, root_fraction, means, spread, varies])


def typical_spreads(own: Holding) -> Floats:
    """Give how far apart the typical values of each input are. An owner without any has the widest range."""
    spreads = own.inputs.spreads
    return np.full(len(own.plan.design.features), 2.0 * SPAN) if spreads is None else spreads.astype(np.float64)


def balance_cells(own: Holding) -> Index | None:
    """Count an owner's rows by input, set and treatment.

    An input's sets are the rows above the bottom of its range, those below the top, and those at its term's reference.
    """
    plan = own.plan
    design = plan.design
    rows = own.inputs.rows
    if not rows:
        return None
    counts = np.zeros((design.inputs, 3, 2), np.int64)
    groups = [design.features[group] for group in design.input_groups]
    bottoms, tops = np.transpose([encoded_ends(group, group.bounds) for group in groups])
    is_indicator = np.array([group.is_indicator for group in groups])
    for index in chunks(max(plan.rows.values()), design.width):
        encoded = rows.encoded("training", index)
        inputs = encoded[:, : design.inputs]
        is_reference = ((inputs > bottoms) @ same_term(plan) == 0) & is_indicator
        sets = np.stack([inputs > bottoms, inputs < tops, is_reference], 2)
        counts += np.einsum("ris,rt->ist", sets, encoded[:, design.inputs :] > SPAN / 2, dtype=np.int64)
    return counts


def same_term(plan: Plan) -> np.ndarray:
    """Give a square matrix with a 1 for each pair of inputs that belong to one term."""
    matrix = np.zeros((plan.design.inputs, plan.design.inputs), np.int64)
    for places in plan.design.terms.values():
        matrix[np.ix_(places, places)] = 1
    return matrix
