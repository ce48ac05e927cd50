"""Cross-validation: each row is predicted by a fit to the rows of all other folds.

An owner alone knows which of its rows are in which fold. Every fit has all the job's slots, so that no shape or traffic
shows the size of a fold. It has its own scaling too, so that the mean which imputes a value owes nothing to the fold.
"""

from dataclasses import dataclass

import numpy as np

from mpc_service.common.reading.cells import Flags, Index
from mpc_service.contract.errors import required
from mpc_service.contract.plan.layout import Part
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.tasks.additions.folds import BREACH, FOLD_FLAGS, fold_count, fold_plan
from parties.learning.disclosure.guard import Guard, is_any
from parties.learning.disclosure.leverage import regression_breaches
from parties.learning.evaluation.scoring import Scored
from parties.learning.inputs import Floats, Inputs, OwnRows
from parties.learning.linear_algebra import PRECISION
from parties.learning.table.census import Census
from parties.learning.table.factored_rows import SCORING_PRECISION, FactoredRows
from parties.learning.table.pooled import Outputs
from parties.learning.tasks.fitting import Fit, count_faults, refit
from parties.learning.tasks.steps import CheckedRows, Work
from parties.tensor import SecretTensor, alike, kept_where, own_rank, share_one_per_party


def cross_validate(work: Work, checked: CheckedRows, fit: Fit) -> tuple[Scored, Outputs]:
    """Give the out-of-fold predictions of all rows, and flag whether any fold's fit failed or is in doubt.

    After a failure there are no rows, since its predictions mean nothing and might tell more than metrics do. Nor
    are there any under enforced limits if the fit without some site breaches one: a site's metrics follow from the
    other sites' coefficients, so they would give away what a few rows there hold.
    """
    plan = work.plan
    rows = fit.factored_rows
    count = fold_count(plan)
    folds = assign_folds(plan, own_rank(), int(work.own.tallies_or_zeros[0]), work.own.groups)
    bases = rows.share_bases(SCORING_PRECISION)
    scores = SecretTensor(np.zeros((bases.rows, 1)), precision=PRECISION)
    doubts = SecretTensor(np.zeros(3), precision=0)
    by_site = plan.job.data.folds == "party"
    breaches = SecretTensor([0], precision=0)
    for fold in alike(range(count), lambda _: 0):
        is_left_out = folds == fold
        stage = f"fitting fold {fold + 1} of {count}"
        own = _without(work.own, is_left_out)
        further = refit(work, fold_plan(plan), own, stage)
        if by_site:
            breaches = breaches + _count_breaches(checked.guard, own, further)
        model = further.outputs
        del further  # Its rows make room for the next fold's.
        predicted = bases.times(_coefficients_by_owner(rows, fit.outputs, model), in_full=True)
        scores = scores + predicted * rows.pool_flags(is_left_out)
        doubts = doubts + _doubts(fit.outputs, model)

    label = bases.times(required(rows.maps)[..., -1:], in_full=True) if plan.design.label else rows.label
    flags = doubts.gt(0).at(0)
    is_sound = (flags[:1].neg() + 1).expand([3])
    outputs = {FOLD_FLAGS: flags}
    if by_site:
        outputs[BREACH] = is_any(SecretTensor.cat([breaches, _small_cells(work, checked.guard)]))
        is_sound = is_sound * ((outputs[BREACH] * checked.guard.enforces).neg() + 1)
    return Scored(*kept_where(is_sound, [rows.is_row, scores, label])), outputs


def _count_breaches(guard: Guard, own: Inputs, fit: Fit) -> SecretTensor:
    """Count a fit's breaches of the limits on parameters and on leverage. Opening them here would name the site."""
    scaling = fit.outputs["means"], fit.outputs["gains"]
    rows = fit.outputs["tallies"][0]
    flags = regression_breaches(guard, own.rows, fit.factored_rows, required(fit.gram), scaling, rows)
    return SecretTensor.cat(list(flags.values())).at(0).sum().reshape(1)


def _small_cells(work: Work, guard: Guard) -> SecretTensor:
    """Apply the threshold rule to the rows of all sites but one, for each site in turn."""
    census = work.own.census
    by_site = share_one_per_party(np.zeros(Census(work.plan).width, np.int64) if census is None else census[1], 0)
    return guard.is_small((by_site.sum(0) - by_site).reshape(-1))


def assign_folds(plan: Plan, rank: int, rows: int, groups: Index | None) -> Index:
    """Give the fold of each of an owner's rows.

    The rows are in a random order already, which follows from any `data.seed`. They are dealt to the folds in turn, a
    whole group at a time. Each owner starts at another fold, so that owners with few groups do not fill the same ones.
    """
    if plan.job.data.folds == "party":
        return np.full(rows, rank)
    turns = np.arange(rows)
    if groups is not None:
        _, first_rows, group_of_row = np.unique(groups, return_index=True, return_inverse=True)
        turns = np.argsort(np.argsort(first_rows))[group_of_row]
    return (turns + rank) % fold_count(plan)


@dataclass(frozen=True)
class _SplitRows:
    """An owner's training rows, with one fold of them as the holdout. `slots` has those of each part, rising."""

    rows: OwnRows
    slots: dict[Part, Index]

    def weights(self, part: Part, index: slice) -> Floats:
        return np.ones(len(self.slots[part][index]))

    def encoded(self, part: Part, index: slice) -> Floats:
        slots = self.slots[part][index]
        first, end = (slots[0], slots[-1] + 1) if len(slots) else (0, 0)
        return np.asarray(self.rows.encoded("training", slice(first, end))[slots - first])


def _without(own: Inputs, is_left_out: Flags) -> Inputs:
    """Give this node's inputs to the fit that leaves some of its rows out."""
    if not own.rows:
        return Inputs()
    training = np.flatnonzero(~is_left_out)
    holdout = np.flatnonzero(is_left_out)
    rows = _SplitRows(own.rows, {"training": training, "holdout": holdout})
    return Inputs(rows=rows, tallies=np.array([len(training), len(holdout), 0]), spreads=own.spreads)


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
