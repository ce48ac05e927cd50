"""Cross-validation: each row is predicted by a fit to the rows of all other folds.

An owner alone knows which of its rows are in which fold. Every fit has all the job's slots, so that no shape or traffic
shows the size of a fold. It has its own scaling too, so that the mean which imputes a value owes nothing to the fold.
"""

import numpy as np

from mpc_service.contract.errors import required
from mpc_service.contract.tasks.additions.folds import BREACH, FOLD_FLAGS, fold_count, fold_plan
from parties.learning.disclosure.guard import Guard, is_any
from parties.learning.disclosure.leverage import regression_breaches
from parties.learning.evaluation.scoring import Scored
from parties.learning.linear_algebra import PRECISION
from parties.learning.local.counts import training_census
from parties.learning.local.derived import is_in_fold, without_fold
from parties.learning.owners import Asked, Owners
from parties.learning.table.census import Census
from parties.learning.table.factored_rows import SCORING_PRECISION, FactoredRows
from parties.learning.table.pooled import Outputs
from parties.learning.tasks.fitting import Fit, count_faults, refit
from parties.learning.tasks.steps import CheckedRows, Work
from parties.tensor import SecretTensor, alike, kept_where


def cross_validate(work: Work, checked: CheckedRows, fit: Fit) -> tuple[Scored, Outputs]:
    """Give the out-of-fold predictions of all rows, and flag whether any fold's fit failed or is in doubt.

    After a failure there are no rows, since its predictions mean nothing and might tell more than metrics do. Nor
    are there any under enforced limits if the fit without some site breaches one: a site's metrics follow from the
    other sites' coefficients, so they would give away what a few rows there hold.
    """
    plan = work.plan
    rows = fit.factored_rows
    count = fold_count(plan)
    bases = rows.share_bases(SCORING_PRECISION)
    scores = SecretTensor(np.zeros((bases.rows, 1)), precision=PRECISION)
    doubts = SecretTensor(np.zeros(3), precision=0)
    by_site = plan.job.data.folds == "party"
    breaches = SecretTensor([0], precision=0)
    for fold in alike(range(count), lambda _: 0):
        stage = f"fitting fold {fold + 1} of {count}"
        owners = work.owners.derived(without_fold, fold)
        further = refit(work, fold_plan(plan), owners, stage)
        if by_site:
            breaches = breaches + _count_breaches(checked.guard, owners, further)
        model = further.outputs
        del further  # Its rows make room for the next fold's.
        predicted = bases.times(_coefficients_by_owner(rows, fit.outputs, model), in_full=True)
        scores = scores + predicted * work.owners.rows(Asked(is_in_fold, (1,), 0, (fold,)), rows.slots)
        doubts = doubts + _doubts(fit.outputs, model)

    label = bases.times(required(rows.maps)[..., -1:], in_full=True) if plan.design.label else rows.label
    flags = doubts.gt(0).at(0)
    is_sound = (flags[:1].neg() + 1).expand([3])
    outputs = {FOLD_FLAGS: flags}
    if by_site:
        outputs[BREACH] = is_any(SecretTensor.cat([breaches, _small_cells(work, checked.guard)]))
        is_sound = is_sound * ((outputs[BREACH] * checked.guard.enforces).neg() + 1)
    return Scored(*kept_where(is_sound, [rows.is_row, scores, label])), outputs


def _count_breaches(guard: Guard, owners: Owners, fit: Fit) -> SecretTensor:
    """Count a fit's breaches of the limits on parameters and on leverage. Opening them here would name the site."""
    scaling = fit.outputs["means"], fit.outputs["gains"]
    rows = fit.outputs["tallies"][0]
    flags = regression_breaches(guard, owners, required(fit.gram), scaling, rows)
    return SecretTensor.cat(list(flags.values())).at(0).sum().reshape(1)


def _small_cells(work: Work, guard: Guard) -> SecretTensor:
    """Apply the threshold rule to the rows of all sites but one, for each site in turn."""
    by_site = work.owners.each(Asked(training_census, (Census(work.plan).width,), 0))
    return guard.is_small((by_site.sum(0) - by_site).reshape(-1))


def _coefficients_by_owner(rows: FactoredRows, main: Outputs, model: Outputs) -> SecretTensor:
    """Take a fold's coefficients to each owner's basis. A number is predicted on the label's scale in the main fit."""
    coefficients = SecretTensor.cat([model["bias:0"].unsqueeze(0), model["weight:0"].t()])
    if rows.plan.design.label:
        gain = main["gains"][-1].at(PRECISION)
        shift = (model["means"][-1] - main["means"][-1]) * gain
        ratio = gain * model["gains"][-1].at(PRECISION).reciprocal(is_signed=False)
        coefficients = coefficients * ratio + shift * np.eye(len(coefficients), 1)
    maps = rows.maps_under(model["means"], model["gains"])[..., : len(coefficients)]
    owners, width, _ = maps.shape
    return (maps.reshape(owners * width, -1) @ coefficients).reshape(owners, width, -1)


def _doubts(main: Outputs, model: Outputs) -> SecretTensor:
    """Count a fold's faults, its separated coefficients, and the main fit's columns that it found redundant."""
    kept = model["kept"].at(0)
    separated = (model["separated"].at(0) * kept).sum() if "separated" in model else SecretTensor(0, precision=0)
    lost = (main["kept"].at(0) * (kept.neg() + 1)).sum()
    return SecretTensor.cat([count.at(0).reshape(1) for count in (count_faults(model), separated, lost)])
