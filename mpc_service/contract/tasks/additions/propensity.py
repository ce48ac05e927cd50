"""`data.weights: {propensity: FORMULA}`: stabilised inverse-probability weights, and the balance that they give."""

import numpy as np

from mpc_service.contract.errors import Faults, InputError, JobError, required
from mpc_service.contract.job.sections import BaseJob
from mpc_service.contract.models.cards import TALLIES, Opened, Output
from mpc_service.contract.models.fitted import Balance
from mpc_service.contract.plan.changes import counted_changes
from mpc_service.contract.plan.outputs import CHANGES
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.privacy.disclosure_limits import FLAGS, breaches_in, checks_of, explained
from mpc_service.contract.privacy.reports import Limit
from mpc_service.contract.results.account import read_changes
from mpc_service.contract.results.result import Result
from mpc_service.contract.tasks.additions.base import Addition, FurtherFits

PREFIX = "propensity/"  # Before the name of an output of the propensity model's own plan.
FAULTS = "fault:propensity"  # Whether all rows have one treatment, the fit failed, and a weight is extreme.
BALANCE = "balance"  # For each input: whether it varies, whether it is shown, and its difference before and after.
EFFECTIVE_PART = "effective_part"  # Kish's effective number of rows over their number.
SEPARATED = PREFIX + "separated"
LARGEST_LOG_ODDS = 12  # Against the treatment that a row had. Its weight would be some 100,000 times the others'.
LIMITS: tuple[Limit, ...] = ("cell", "parameters", "leverage")  # Those that the model can breach apart from its job.

_IMBALANCE = 0.1
_LOW_EFFECTIVE_PART = 0.5


class PropensityWeighting(Addition):
    """Weights each row by the inverse probability of the treatment that it had. No weight or coefficient is opened."""

    key = "data.weights"
    replaces_fit = True

    def is_asked(self, job: BaseJob) -> bool:
        """Tell whether the job's weights come from a propensity model."""
        return bool(job.data.propensity)

    def faults(self, job: BaseJob) -> Faults:
        """Refuse what would take rows out of the propensity model, or keep the weighted fit from being released."""
        if job.data.holdout or job.data.folds:
            yield self.key, "propensity weights are for all the rows; remove data.holdout and data.folds"
        if job.gate:
            yield self.key, "the release gate, which the job or an owner's policy sets, needs a holdout; remove this"
        if required(job.model).class_weight:
            yield "model.class_weight", "this would undo the balance that propensity weights give; remove it"
        if job.release == "none":
            yield self.key, "a model with propensity weights cannot stay as shares; name a recipient"

    def check_plan(self, plan: Plan) -> None:
        """Check that there are two treatments."""
        design = required(plan.propensity).design
        if design.classes != 2:
            message = "the treatment has more than two values; write a test before the ~, as in dose > 0 ~ age"
            raise JobError((f"{self.key}.propensity", message))

    def further_fits(self, plan: Plan) -> list[FurtherFits]:
        """Name the propensity model."""
        return [FurtherFits("the fit of the propensity model", required(plan.propensity))]

    def outputs(self, plan: Plan) -> dict[str, Output]:
        """Lay out the balance, and what the propensity model's warnings follow from."""
        model = required(plan.propensity)
        checks = checks_of(model)
        return {
            FAULTS: Output((3,)),
            BALANCE: Output((4, model.design.inputs), 20),
            EFFECTIVE_PART: Output((), 20),
            SEPARATED: Output(()),
            PREFIX + CHANGES: Output((2, len(counted_changes(model)))),
            **{PREFIX + FLAGS + limit: Output((len(checks[limit]),)) for limit in LIMITS if limit in checks},
        }

    def disclose(self, plan: Plan) -> list[str]:
        """Name the balance, and say what stays secret."""
        return [
            "For each input of the propensity model, the standardised difference between the two treatments before and "
            "after weighting, and how many of its values were changed. The effective number of rows, and whether that "
            "model is separated. Its coefficients and the rows' weights are not opened."
        ]

    def raise_fault(self, plan: Plan, opened: Opened) -> None:
        """Say why the rows have no weights."""
        treatment = required(required(plan.propensity).job.data.label).column
        is_constant, has_failed, is_extreme = opened[FAULTS]
        if is_constant:
            raise InputError(f"The treatment {treatment!r} is the same in all rows. Check data.weights and the rules.")
        if has_failed:
            raise InputError(
                "The propensity model could not be fitted. Run its formula as a job of its own to learn why, raise "
                "any training.iterations, or use fewer terms."
            )
        if is_extreme:
            raise InputError(
                f"By the propensity model some row had almost no chance of its value of {treatment!r}, so its weight "
                "would swamp the rest. Narrow the ranges of covariates with outliers, or restrict the cohort."
            )

    def assemble(self, result: Result, plan: Plan, opened: Opened) -> None:
        """Add the balance, and the warnings that say how the weights were made and whether they work."""
        model = required(plan.propensity)
        balance = {}
        for name, (varies, is_shown, before, after) in zip(model.design.input_names, opened[BALANCE].T, strict=True):
            if varies:
                balance[name] = Balance(before=before if is_shown else None, after=after if is_shown else None)
        fitted = required(result.model)
        fitted.balance = balance
        rows = int(opened["tallies"][TALLIES.index("training")])
        fitted.effective_rows = round(float(opened[EFFECTIVE_PART]) * rows)

        own = {name.removeprefix(PREFIX): value for name, value in opened.items() if name.startswith(PREFIX)}
        _, found = read_changes(model, own[CHANGES], (rows, 0))
        found += [f"Released past the disclosure limit {explained(breach)}" for breach in breaches_in(model, own)]
        result.warnings += [f"In the propensity model: {warning}" for warning in found]
        result.warnings += _caveats(model, opened, balance)


def _caveats(model: Plan, opened: Opened, balance: dict[str, Balance]) -> list[str]:
    treatment = required(model.job.data.label).column
    caveats = [
        f"The weights are stabilised inverse probabilities of {treatment!r}, for the average effect in all rows, and "
        "are not trimmed. The standard errors take them as known, which usually makes them a little too large."
    ]
    if opened[SEPARATED]:
        caveats.append(
            f"Some covariate pattern always has the same {treatment!r}, so positivity fails, and no weights can "
            "balance it. Merge rare levels, or leave those rows out."
        )
    if unbalanced := [name for name, own in balance.items() if np.abs(own.after or 0) > _IMBALANCE]:
        caveats.append(
            f"After weighting, the standardised difference is still above {_IMBALANCE} for {', '.join(unbalanced)}. "
            "Add interactions or splines to the propensity model."
        )
    if opened[EFFECTIVE_PART] < _LOW_EFFECTIVE_PART:
        caveats.append(
            f"The weights are so uneven that the rows count as {float(opened[EFFECTIVE_PART]):.0%} of their number. "
            "The treatments overlap little, so the estimate rests on few rows."
        )
    if hidden := [name for name, own in balance.items() if own.after is None]:
        caveats.append(
            f"The balance of {', '.join(hidden)} is hidden, since a level of that term has fewer rows under one "
            "treatment than an owner's least_count."
        )
    return caveats
