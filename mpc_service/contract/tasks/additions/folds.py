"""`data.folds`: metrics from cross-validation, beside the fit on all rows."""

from mpc_service.contract.errors import Faults, JobError, required
from mpc_service.contract.job.declarations import PARTY
from mpc_service.contract.job.sections import BaseJob, ModelSettings
from mpc_service.contract.kinds.linear import LinearRegression
from mpc_service.contract.kinds.logistic import LogisticRegression
from mpc_service.contract.levels import fold
from mpc_service.contract.models.cards import Opened, Output
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.privacy.disclosure_limits import ENFORCED
from mpc_service.contract.results.result import Result
from mpc_service.contract.tasks.additions.base import Addition, FurtherFits

# Whether any fold's fit failed, was separated, or had to leave out a column. Which fold it was stays secret, since a
# fold can be one site.
FOLD_FLAGS = "folds"
BREACH = "folds:limits"  # Whether the fit without some site breaches a limit on cells, parameters or leverage.

_KINDS = [kind.name for kind in (LogisticRegression, LinearRegression)]
_FITTING_KEYS = {"kind", "l2", "class_weight", "firth"}  # The keys of `model` that move a prediction.


def fold_count(plan: Plan) -> int:
    """Count the folds of a job that has some."""
    folds = required(plan.job.data.folds)
    return len(plan.parties) if folds == "party" else folds


def fold_plan(plan: Plan) -> Plan:
    """Give the plan of the fit that leaves one fold out. It lacks all that only inference needs."""
    data = plan.job.data.model_copy(update={"folds": None, "group": None})
    model = ModelSettings.model_validate(plan.model.settings.model_dump(include=_FITTING_KEYS))
    return plan.model_copy(update={"job": plan.job.model_copy(update={"data": data, "model": model})})


class Folds(Addition):
    """Cross-validation over random folds, or by leaving out one site at a time."""

    key = "data.folds"

    def is_asked(self, job: BaseJob) -> bool:
        """Tell whether the job has folds."""
        return job.data.folds is not None

    def faults(self, job: BaseJob) -> Faults:
        """Refuse a holdout, the kinds that have no cross-validation, folds of whole sites, weights and imputation."""
        kind = required(job.model).kind
        if kind and kind not in _KINDS:
            yield self.key, f"this is for kind: {' or '.join(_KINDS)}; remove it, and set data.holdout for metrics"
        if job.data.holdout:
            yield "data.holdout", "data.folds scores every row, so none is held out; remove one of the two"
        if job.data.folds != "party" and fold(job.data.group or "") == PARTY:
            yield self.key, "with data.group: party, a fold leaves out whole sites; write folds: party"
        if job.gate:
            yield self.key, "the release gate, which the job or an owner's policy sets, needs a holdout; remove this"
        if job.data.weights:
            yield self.key, "metrics are unweighted, so this does not go with data.weights; keep one of them"
        if job.data.incomplete == "multiple":
            message = (
                "multiple imputation draws on the labels that each fold hides; set data.incomplete: drop or impute"
            )
            yield self.key, message

    def check_plan(self, plan: Plan) -> None:
        """Refuse more than two classes, and leaving out a site whose own coefficient the model needs."""
        if plan.design.classes > 2:
            raise JobError((self.key, "this is for a number or two classes; remove it, and set data.holdout"))
        if plan.job.data.folds == "party" and PARTY in map(fold, plan.job.data.features or {}):
            message = (
                "the model has party in it, and a fit that leaves a site out has no coefficient to predict that site "
                "with; take party out of the model, or give a number of folds"
            )
            raise JobError((self.key, message))

    def further_fits(self, plan: Plan) -> list[FurtherFits]:
        """List the fit that leaves out each fold."""
        left_out = "sites" if plan.job.data.folds == "party" else "folds"
        return [FurtherFits(f"the fit without each of the {fold_count(plan)} {left_out}", fold_plan(plan))]

    def outputs(self, plan: Plan) -> dict[str, Output]:
        """Lay out the flags of the folds' fits. The metrics are laid out as those of a holdout are."""
        return {FOLD_FLAGS: Output((3,))} | ({BREACH: Output(())} if plan.job.data.folds == "party" else {})

    def disclose(self, plan: Plan) -> list[str]:
        """Name the flags, and say if the metrics can be solved for a site's coefficients."""
        breached = "breached a disclosure limit, " if plan.job.data.folds == "party" else ""
        lines = [
            f"Whether any of the {fold_count(plan)} fits of the cross-validation failed, {breached}was separated or "
            "lacked a column, but not which. Their coefficients are never opened."
        ]
        if plan.job.data.folds == "party" and plan.job.by_party:
            lines.append("Each party's metrics, from the fit without it, can give YOUR OWN COEFFICIENTS away.")
        return lines

    def assemble(self, result: Result, plan: Plan, opened: Opened) -> None:
        """Mark the metrics as cross-validated, and warn of any fold whose fit failed or is in doubt."""
        count = fold_count(plan)
        for metrics in (result.metrics, *(result.metrics_by_party or {}).values()):
            if metrics:
                metrics.folds = count
        has_failed, is_separated, lacks_column = opened[FOLD_FLAGS]
        by_site = plan.job.data.folds == "party"
        fit = f"the fit without some {'site' if by_site else 'fold'}"
        other_folds = "random folds" if by_site else "more folds"
        if opened.get(BREACH):
            outcome = "There are no metrics" if opened[ENFORCED] else "The metrics breach a disclosure limit"
            result.warnings.append(
                f"{outcome}, because {fit} has a level, class or cell with fewer rows than an owner's least_count, "
                "too few rows for each parameter, or a row with too much leverage. That site's metrics could give "
                "those rows away. Merge rare levels, or use fewer features or random folds."
            )
            if opened[ENFORCED]:
                return
        if has_failed:
            result.warnings.append(
                f"There are no metrics, because {fit} failed. The other rows may be too few, have one label only, or "
                f"be separable. Use {other_folds} or fewer features, or set model.l2."
            )
            return
        if is_separated:
            result.warnings.append(
                f"In {fit} a coefficient has no finite estimate, so some predictions are near 0 or 1, and the log loss "
                "and the calibration slope may be far off. Set model.firth or model.l2, or merge rare levels."
            )
        if lacks_column:
            result.warnings.append(
                f"In {fit} a level or column was constant or redundant, so the rows left out were predicted without "
                f"it. Merge rare levels, or use {other_folds}."
            )
        groups = required(result.model).groups
        if groups and groups < count and not by_site:
            result.warnings.append(f"The rows form only {groups} groups, so some of the {count} folds are empty.")
