"""`data.incomplete: multiple`: multiple imputation at each site, pooled by Rubin's rules on shares."""

from collections.abc import Iterator

from mpc_service.contract.errors import Faults, InputError, required
from mpc_service.contract.job.sections import BaseJob
from mpc_service.contract.models.cards import Opened, Output
from mpc_service.contract.models.fitted import Imputation
from mpc_service.contract.plan.changes import imputed_columns
from mpc_service.contract.plan.outputs import FAULT
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.results.imputation import RELATIVE_INCREASE, WITHIN, WITHIN_FINDINGS, PooledInference
from mpc_service.contract.results.result import Result
from mpc_service.contract.tasks.additions.base import Addition, FurtherFits

# Whether the fits differ in which columns they keep, and whether their estimates are too far apart to be pooled.
DISAGREEMENT = FAULT + "imputations"

_LEAST_IMPUTATIONS = 3  # The mean and the variance of two estimates give both away.
_TOLERABLE_ERROR = 0.2  # The Monte Carlo error of an estimate, in standard errors, above which there is a warning.


class MultipleImputation(Addition):
    """Each owner completes its rows several times, and the fits to the completed tables are pooled."""

    key = "data.incomplete"
    replaces_fit = True

    def is_asked(self, job: BaseJob) -> bool:
        """Tell whether the job has either key. One that uses a stored model only inherits `incomplete` from it."""
        is_inherited = not job.trains and bool(job.model and job.model.id)
        return job.data.imputations is not None or (job.data.incomplete == "multiple" and not is_inherited)

    def unsuited(self, job: BaseJob) -> str | None:
        """Also refuse a number of imputations without the method."""
        if job.data.incomplete != "multiple":
            return "data.imputations goes with multiple; set that here, or remove data.imputations"
        reason = super().unsuited(job)
        return reason and f"multiple imputation does not apply, since {reason}"

    def faults(self, job: BaseJob) -> Faults:
        """Refuse all that the imputation model lacks, and all that would need a single table or a single fit."""
        data = job.data
        if data.imputation_count < _LEAST_IMPUTATIONS:
            yield "data.imputations", "the pooled figures of 2 would give each one's estimates away; give 3 or more"
        if data.holdout:
            yield "data.holdout", "multiple imputation draws on the labels, so it gives no fair metrics; set this to 0"
        if job.gate:
            yield (
                self.key,
                "the release gate, which the job or an owner's policy sets, needs a holdout; set this to drop",
            )
        if job.release == "none":
            yield "release", "a model from multiple imputation cannot stay as shares; name a recipient"
        for key, what, given in [
            ("data.weights", "weights", data.weight_column),
            ("data.group", "groups", data.group),
            ("data.features", "texts or images", data.embedded),
        ]:
            if given:
                yield key, f"the imputation model takes no account of {what}; remove them, or set data.incomplete: drop"

    def further_fits(self, plan: Plan) -> list[FurtherFits]:
        """List the fit to each completed table."""
        return [FurtherFits(f"the fit to each of the {plan.job.data.imputation_count} completed tables", plan)]

    def outputs(self, plan: Plan) -> dict[str, Output]:
        """Lay out the flags, and what the degrees of freedom follow from."""
        findings = plan.model.shape.findings
        outputs = {DISAGREEMENT: Output((2,))}
        outputs |= {WITHIN + name: findings[name] for name in WITHIN_FINDINGS if name in findings}
        if "wald" in findings:
            outputs[RELATIVE_INCREASE] = findings["wald"]
        return outputs

    def disclose(self, plan: Plan) -> list[str]:
        """Say what an owner's node does with its rows, and what is opened besides the model."""
        return [
            f"Each party fills its gaps {plan.job.data.imputation_count} times with values of its own other rows. The "
            "model is pooled over those tables, and no single table's estimates are opened. For each coefficient, "
            "contrast and test: the part of its variance that is due to the gaps."
        ]

    def raise_fault(self, plan: Plan, opened: Opened) -> None:
        """Raise if the fits cannot be pooled."""
        differ_in_columns, are_far_apart = opened[DISAGREEMENT]
        if differ_in_columns:
            raise InputError(
                "Some column is constant or redundant in only some of the completed tables, so their fits cannot be "
                "pooled. Merge rare levels, or leave out an interaction or one of two related columns."
            )
        if are_far_apart:
            raise InputError(
                "The completed tables give estimates that are hundreds of standard errors apart, so they cannot be "
                "pooled. Check whether the features determine the label, or set data.incomplete: drop."
            )

    def assemble(self, result: Result, plan: Plan, opened: Opened) -> None:
        """Restate the inference at Barnard and Rubin's degrees of freedom, and announce what can move it."""
        model = required(result.model)
        PooledInference(plan, opened).restate(model)
        result.warnings += _caveats(plan, required(model.imputation))


def _caveats(plan: Plan, imputation: Imputation) -> Iterator[str]:
    data = plan.job.data
    count = imputation.imputations
    default = " (the default, which data.imputations changes)" if data.imputations is None else ""
    yield (
        f"The estimates are pooled over {count} imputations{default}, so they differ a little from run to run and have "
        "no log-likelihood. Each site imputes from its own rows, and takes values to be missing at random given the "
        "label and the other features."
    )
    imputed = imputed_columns(plan)
    if derived := [name for name in imputed if data.expression_of(name)]:
        yield (
            f"Any gaps in {', '.join(derived)} are imputed as variables of their own, and not derived from imputed "
            "columns. Those that lack the same rows, as a spline's do, take their values from one row together."
        )
    if products := [":".join(pair) for pair in data.interactions if set(pair) & set(imputed)]:
        yield (
            f"Interactions are worked out from the imputed values, by a model that lacks them. Any gaps therefore draw "
            f"{', '.join(products)} towards 0."
        )
    noisy = [name for name, part in imputation.missing_information.items() if (part or 0) / count > _TOLERABLE_ERROR**2]
    if noisy:
        yield (
            f"So much is missing that another run could move {', '.join(noisy)} by over {_TOLERABLE_ERROR:g} standard "
            "errors. Raise data.imputations."
        )
