"""The limits on a regression: enough rows for each parameter, and no row whose leverage lets the fit isolate it.

A row's leverage is its entry on the diagonal of the hat matrix, without any penalty. Its pooled leverage is at most its
leverage at its own site, where all add up to the number of columns p. So at most p / 0.9 of an owner's rows can pass
0.9, and the owner submits only those with the highest leverage. Linked and contributed rows are all checked.
"""

from collections.abc import Iterator

import numpy as np

from mpc_service.contract.errors import required
from mpc_service.contract.kinds.regression import Regression
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.privacy.disclosure_limits import MAX_LEVERAGE, ROWS_PER_PARAMETER, tabular_inputs
from parties.learning.disclosure.guard import Flags, Guard, is_negative
from parties.learning.linear_algebra import PRECISION
from parties.learning.local.blocks import chunks
from parties.learning.local.derived import most_suspects, suspects
from parties.learning.owners import Owners
from parties.learning.table.gram import FACTOR_PRECISION, Gram, white_precision, whitened_block
from parties.learning.table.pooled import Table, by_length, total
from parties.learning.table.pooling import own_blocks, standardised_table
from parties.tensor import SecretTensor, each_positive, linear, padded


def regression_breaches(
    guard: Guard,
    owners: Owners,
    gram: Gram,
    scaling: tuple[SecretTensor, SecretTensor],
    rows: SecretTensor,
    lost_columns: SecretTensor | None = None,
) -> Flags:
    """Flag, on shares, the breaches of the limits on rows per parameter and on leverage.

    `rows` is the number of training rows. `lost_columns` counts the columns that vary, but too little for the scaling
    to keep them. Their leverage is not known, which is a breach of the last term.
    """
    plan = guard.plan
    # Cox's model has no intercept, and the coefficient of an offset is fixed.
    fixed = bool(plan.design.survival) + plan.job.data.has_fixed_term
    columns = SecretTensor([1 + plan.design.inputs - fixed], precision=0)
    if "leverage" in guard.checks:
        columns = columns + (gram.whitening.kept.at(0) - 1).sum()  # A redundant column has no parameter.

    lacking_rows = count_parameters(plan, columns) * ROWS_PER_PARAMETER - rows
    if "leverage" in guard.checks:
        running = _excess_by_term(plan, gram, _suspect_blocks(plan, owners, gram.table, scaling))
        if lost_columns is not None:
            running = running + padded(lost_columns.reshape(1), [(len(running) - 1, 0)])
        has_too_few, is_reached = each_positive([lacking_rows * (1 / gram.size), running - MAX_LEVERAGE / 2])
        first_reached = linear(is_reached, lambda ring: np.diff(ring, prepend=0))
        return {"parameters": has_too_few, "leverage": first_reached}
    if "width" in guard.checks:
        return {"parameters": is_negative(lacking_rows.neg()), "width": SecretTensor([1], precision=0)}
    return {"parameters": is_negative(lacking_rows.neg())}


def count_parameters(plan: Plan, columns: SecretTensor) -> SecretTensor:
    """Count the parameters of a regression that estimates the coefficients of that many columns."""
    kind = plan.model.kind
    if isinstance(kind, Regression) and (thresholds := kind.thresholds(plan.design)):
        return columns + (len(thresholds) - 1)
    return columns * max(1, plan.design.classes - 1)


def _excess_by_term(plan: Plan, gram: Gram, blocks: Iterator[SecretTensor]) -> SecretTensor:
    """Sum, for each term, the leverage that it and the earlier terms give to the rows whose leverage is too high.

    Whitening keeps the columns' order, so a row's whitened squares are what each column adds to its leverage.
    """
    factor = gram.whitening.factor.at(FACTOR_PRECISION)

    def excess(block: SecretTensor) -> SecretTensor:
        white = whitened_block(block[:, gram.columns], factor, gram.size, white_precision(gram.size)).masked()
        leverages = white.rowwise_dot(white, bound=2 * gram.size)
        margins = (leverages - MAX_LEVERAGE * gram.size) * (1 / gram.size)  # The size can pass the engine's range.
        isolated = white.gated(margins.unsqueeze(1).positive())
        return (isolated.t().rowwise_dot(white.t(), bound=2 * gram.size) * (1 / gram.size)).at(PRECISION)

    terms = list(tabular_inputs(plan).values())
    last_columns = list({term: 1 + place for place, term in enumerate(terms)}.values())
    running = linear(total(map(excess, blocks)), lambda ring: ring.cumsum()[last_columns])
    # Where the whitening failed no leverage is known, and the last term takes the blame.
    return running + padded(gram.whitening.failed.reshape(1), [(len(last_columns) - 1, 0)])


def _suspect_blocks(
    plan: Plan,
    owners: Owners,
    table: Table | None,
    scaling: tuple[SecretTensor, SecretTensor],
) -> Iterator[SecretTensor]:
    """Yield the standardised rows that could pass the limit: each owner's highest, and then all shared rows."""
    design = plan.design
    slots = plan.layout.own_slots("training")
    if any(slots):
        counts = [min(most_suspects(plan), count) for count in slots]
        blocks = own_blocks(design, owners.derived(suspects), "training", counts)
        submitted = standardised_table(plan, blocks, sum(counts), scaling, lambda _: None)
        for index in by_length(chunks(submitted.store.rows, design.width)):
            yield submitted.store.read(index)
    shared_rows = len(plan.layout.shared_slots("training"))
    for index in by_length(chunks(shared_rows, design.width)):
        store = required(table).store
        first = store.rows - shared_rows
        yield store.read(slice(first + index.start, first + index.stop))
