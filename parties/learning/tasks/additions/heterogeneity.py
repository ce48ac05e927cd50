"""Site heterogeneity: each owner shares its own estimate of one coefficient, and they are pooled on shares."""

from mpc_service.contract.tasks.additions.heterogeneity import LEAST_SITES, POOLED, SITES
from parties.learning.glm import random_effects
from parties.learning.linear_algebra import PRECISION
from parties.learning.local.heterogeneity import site_figures
from parties.learning.owners import Asked
from parties.learning.table.pooled import Outputs
from parties.learning.tasks.fitting import Fit
from parties.learning.tasks.steps import CheckedRows, Work
from parties.tensor import SecretTensor, kept_where

_FIGURE_PRECISION = 20  # The lower bits of what is opened would be only a checksum of the rows.


def follow(work: Work, checked: CheckedRows, fit: Fit) -> Outputs:
    """Pool the sites' estimates, and keep back whatever would show one that the job may not release."""
    plan = work.plan
    shared = work.owners.each(Asked(site_figures, (4,), PRECISION))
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
