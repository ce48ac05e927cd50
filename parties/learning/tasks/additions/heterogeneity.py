"""Site heterogeneity: each owner shares its own estimate of one coefficient, and they are pooled on shares."""

import math

import numpy as np

from mpc_service.contract.job.design import Survival
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.privacy.disclosure_limits import MAX_LEVERAGE, ROWS_PER_PARAMETER
from mpc_service.contract.tasks.additions.heterogeneity import LEAST_SITES, POOLED, SITES, chosen_input
from parties.learning.glm import random_effects
from parties.learning.glm.site_fit import SiteRows, fit_site, site_rows
from parties.learning.inputs import Floats, Inputs
from parties.learning.linear_algebra import PRECISION
from parties.learning.table.pooled import Outputs
from parties.learning.tasks.fitting import Fit
from parties.learning.tasks.steps import CheckedRows, Work
from parties.tensor import SecretTensor, kept_where, share_one_per_party

_NO_ESTIMATE = np.array([0, random_effects.ABSENT, 0, 0], np.float64)
_FIGURE_PRECISION = 20  # The lower bits of what is opened would be only a checksum of the rows.


def follow(work: Work, checked: CheckedRows, fit: Fit) -> Outputs:
    """Pool the sites' estimates, and keep back whatever would show one that the job may not release."""
    plan = work.plan
    shared = share_one_per_party(_own_figures(plan, work.own), PRECISION)
    z = shared[:, 0]
    log_errors = shared[:, 1]
    has_estimate = shared[:, 2].at(0)
    count = has_estimate.sum()
    pooled = random_effects.pool(z, log_errors, count)

    outputs = Outputs()
    least_sites: SecretTensor | int = LEAST_SITES
    if plan.model.settings.site_estimates:
        # All are shown or none is, since the pooled figures would give back the only one that was hidden.
        shows_sites = (checked.guard.is_below(shared[:, 3]) * has_estimate).sum().le(0).at(0)
        figures = SecretTensor.cat([has_estimate.unsqueeze(1), shared[:, :2].at(_FIGURE_PRECISION)], 1)
        outputs[SITES] = figures * (has_estimate * shows_sites).unsqueeze(1)
        least_sites = shows_sites.neg() + LEAST_SITES

    parts = [count, *(figure.at(_FIGURE_PRECISION) for figure in pooled[:-1]), pooled.q]
    figures = SecretTensor.cat([part.reshape(1) for part in parts])
    (outputs[POOLED],) = kept_where(count.ge(least_sites).reshape(1), [figures])
    return outputs


def _own_figures(plan: Plan, own: Inputs) -> Floats:
    """Give this owner's z, the logarithm of its standard error, a 1, and its smallest cell, if it has an estimate.

    An owner who enforces the disclosure limits has none unless its own rows pass them.
    """
    if not own.rows:
        return _NO_ESTIMATE
    encoded = own.rows.encoded("training", slice(None))
    chosen = chosen_input(plan)
    rows = site_rows(plan, encoded, chosen) if len(encoded) else None
    if not rows:
        return _NO_ESTIMATE
    smallest_cell = _smallest_cell(plan, rows, encoded[:, chosen])
    if own.enforces and smallest_cell < own.least_count:
        return _NO_ESTIMATE
    found = fit_site(plan, rows)
    if not found or abs(found.estimate) > random_effects.LARGEST_Z * found.standard_error:
        return _NO_ESTIMATE
    return np.array([found.estimate / found.standard_error, math.log(found.standard_error), 1, smallest_cell])


def _smallest_cell(plan: Plan, rows: SiteRows, values: Floats) -> int:
    """Count the fewest rows that are off an end of the chosen input or of the label, such as those of one class.

    The count is 0 if the estimate rests on one row, or if the site has too few rows for each parameter.
    """
    count, parameters = rows.basis.shape
    if np.square(rows.basis[:, -1]).max() > MAX_LEVERAGE or count < ROWS_PER_PARAMETER * parameters:
        return 0
    label = rows.label[:, -1]
    if plan.design.survival:
        label = rows.label[:, Survival.WITHIN] * rows.label[:, Survival.EVENT]
    cells = [(own > np.nanmin(own), own < np.nanmax(own)) for own in (values, label)]
    return int(np.sum(cells, axis=-1).min())
