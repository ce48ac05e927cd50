"""The registry of additions to a training job, such as cross-validation."""

from mpc_service.contract.errors import Faults, JobError
from mpc_service.contract.job.sections import BaseJob
from mpc_service.contract.plan.outputs import slope_stops_early
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.tasks.additions.base import Addition, FurtherFits
from mpc_service.contract.tasks.additions.folds import Folds
from mpc_service.contract.tasks.additions.heterogeneity import SiteHeterogeneity
from mpc_service.contract.tasks.additions.imputation import MultipleImputation
from mpc_service.contract.tasks.additions.propensity import PropensityWeighting

ADDITIONS: list[Addition] = [PropensityWeighting(), MultipleImputation(), Folds(), SiteHeterogeneity()]


def additions_of(job: BaseJob) -> list[Addition]:
    """List the additions that a job asks for."""
    return [addition for addition in ADDITIONS if addition.is_asked(job)]


def addition_faults(job: BaseJob) -> Faults:
    """Find what is wrong with the additions that a draft job of any task asks for."""
    additions = additions_of(job)
    for addition in additions:
        if reason := addition.unsuited(job):
            yield addition.key, reason
        else:
            yield from addition.faults(job)
    replacing = [addition.key for addition in additions if addition.replaces_fit]
    for key in replacing[1:]:
        yield key, f"this does not go with {replacing[0]}; keep one of them"


def check_additions(plan: Plan) -> None:
    """Raise a `JobError` unless a plan that trains can run with its additions."""
    for addition in additions_of(plan.job):
        if not plan.model.by_newton:
            message = "this needs Newton's method, and the job is fitted by gradient descent; use fewer features"
            raise JobError((addition.key, message))
        if addition.needs_own_rows and plan.contributed:
            raise JobError((addition.key, "contributed rows cannot have this; set data.contributions to false"))
        addition.check_plan(plan)


def further_fits_of(plan: Plan) -> list[FurtherFits]:
    """List the regressions that a job fits on shares and never opens."""
    return [fits for addition in additions_of(plan.job) for fits in addition.further_fits(plan)]


def opens_stopping_bits(plan: Plan) -> bool:
    """Tell whether any of a job's fits stops early. The dealer must then listen, and a quote is a range."""
    fitted = [plan, *(fits.plan for fits in further_fits_of(plan))]
    return any(own.model.stops_early for own in fitted) or slope_stops_early(plan)
