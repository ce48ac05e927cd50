"""An owner's own estimate of one coefficient, which it gives only if its rows pass the limits that it enforces."""

import math
from collections.abc import Iterator

import numpy as np

from mpc_service.contract.errors import required
from mpc_service.contract.job.design import Survival
from mpc_service.contract.levels import fold
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.privacy.disclosure_limits import MAX_LEVERAGE, ROWS_PER_PARAMETER
from mpc_service.contract.privacy.row_sets import terms_of
from mpc_service.contract.tasks.additions.heterogeneity import LARGEST_Z, chosen_input
from parties.learning.inputs import Floats, Inputs
from parties.learning.local.holding import Holding
from parties.learning.local.site_fit import SiteRows, fit_site, site_rows

ABSENT = 1000.0  # The logarithm of the standard error of a site without an estimate, which gives it no weight.
_NO_ESTIMATE = np.array([0, ABSENT, 0, 0], np.float64)
_LEAST_FREEDOM = 1e-9  # A row that the other inputs fit to within this is fitted exactly, and moves no estimate.


def site_figures(holding: Holding) -> Floats:
    """Give this owner's z, the logarithm of its standard error, a 1, and its smallest cell, if it has an estimate.

    An owner who enforces the disclosure limits has none unless its own rows pass them.
    """
    plan = holding.plan
    own = holding.inputs
    if not own.rows:
        return _NO_ESTIMATE
    encoded = own.rows.encoded("training", slice(None))
    chosen = chosen_input(plan)
    rows = site_rows(plan, encoded, chosen) if len(encoded) else None
    if not rows:
        return _NO_ESTIMATE
    smallest_cell = min([_smallest_cell(plan, rows, encoded[:, chosen]), *_compared_cells(plan, own, chosen)])
    if own.enforces and smallest_cell < own.least_count:
        return _NO_ESTIMATE
    found = fit_site(plan, rows)
    if not found or abs(found.estimate) > LARGEST_Z * found.standard_error:
        return _NO_ESTIMATE
    return np.array([found.estimate / found.standard_error, math.log(found.standard_error), 1, smallest_cell])


def _smallest_cell(plan: Plan, rows: SiteRows, values: Floats) -> int:
    """Count the fewest rows that are off an end of the chosen input or of the label, such as those of one class.

    The count is 0 if the site has too few rows for each parameter, or if the estimate rests on one row. It does if the
    chosen input gives some row nearly all of the leverage that the other inputs have not.
    """
    count, parameters = rows.basis.shape
    freedom = 1 - np.square(rows.basis[:, :-1]).sum(1)
    isolates_a_row = (np.square(rows.basis[:, -1]) > MAX_LEVERAGE * freedom + _LEAST_FREEDOM).any()
    if isolates_a_row or count < ROWS_PER_PARAMETER * parameters:
        return 0
    label = rows.label[:, -1]
    if plan.design.survival:
        label = rows.label[:, Survival.WITHIN] * rows.label[:, Survival.EVENT]
    cells = [(own > np.nanmin(own), own < np.nanmax(own)) for own in (values, label)]
    return int(np.sum(cells, axis=-1).min())


def _compared_cells(plan: Plan, own: Inputs, chosen: int) -> Iterator[int]:
    """Yield the size of each further set of this site's rows that the estimate describes, unless that set is empty.

    Those are the chosen input's reference level, the cells of its interactions, and the sets of any expression behind
    it or the label. The pooled rows have passed the threshold rule, which says nothing of one site's part of a set.
    """
    features = plan.design.features
    group = features[plan.design.input_groups[chosen]]
    factors = [features[factor] for factor in group.factors] if group.factors else [group]
    columns = {fold(name) for name in [*(factor.column for factor in factors), *plan.job.data.labels]}
    terms = terms_of(plan)
    ends = np.cumsum([len(term.ruled_out) for term in terms])
    for term, counts in zip(terms, np.split(required(own.census)[1], ends[:-1]), strict=True):
        if not any(fold(factor.column) in columns for factor in term.factors):
            continue
        kinds = [factor.kind for factor in term.factors]
        if kinds == ["levels"]:
            yield from filter(None, counts[:1].tolist())
        elif kinds == ["expression"] or len(kinds) > 1:
            yield from filter(None, counts.tolist())
