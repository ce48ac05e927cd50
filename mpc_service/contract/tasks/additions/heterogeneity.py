"""`model.heterogeneity`: one coefficient at each site, pooled by a random-effects meta-analysis."""

import math

from scipy import special

from mpc_service.contract.errors import Faults, JobError, required
from mpc_service.contract.job.parsing import near
from mpc_service.contract.job.sections import BaseJob
from mpc_service.contract.kinds.cox import CoxRegression
from mpc_service.contract.kinds.linear import LinearRegression
from mpc_service.contract.kinds.logistic import LogisticRegression
from mpc_service.contract.kinds.poisson import PoissonRegression
from mpc_service.contract.levels import fold
from mpc_service.contract.models.cards import Opened, Output
from mpc_service.contract.models.fitted import ChiSquareTest, Heterogeneity, SiteEstimate
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.results.result import Result
from mpc_service.contract.tasks.additions.base import Addition

LEAST_SITES = 3  # The pooled figures of two sites can be solved for the estimates of both.
LARGEST_Z = 2**13  # Of a site's estimate over its standard error. The squares of larger ones could overflow.
Q_UNIT = 4096  # Cochran's Q is opened over this, which keeps it in the engine's range.
PRECISION = 30
POOLED = "heterogeneity"  # The sites pooled, the estimate's z, the logarithms of its error and of tau2, and Q.
SITES = "heterogeneity:sites"  # For each party: whether its estimate is shown, its z, and the logarithm of its error.

_KINDS = [kind.name for kind in (LinearRegression, LogisticRegression, PoissonRegression, CoxRegression)]
_FEW_SITES = 10


class SiteHeterogeneity(Addition):
    """Each owner fits the job's model to its own rows, and only the meta-analysis of one coefficient is opened."""

    key = "model.heterogeneity"

    def is_asked(self, job: BaseJob) -> bool:
        """Tell whether the job names a term, or asks for the sites' estimates of one."""
        return bool(job.model and (job.model.heterogeneity or job.model.site_estimates)) and _is_new_fit(job)

    def faults(self, job: BaseJob) -> Faults:
        """Refuse the keys that a site's own fit would not follow."""
        settings = required(job.model)
        if not settings.heterogeneity:
            yield self.key, "site_estimates needs this to name a term; add it"
        if settings.kind not in _KINDS:
            yield self.key, f"this is for kind: {', '.join(_KINDS)}; remove it"
        unsupported = {
            "model.l2": settings.l2,
            "model.class_weight": settings.class_weight,
            "model.errors": settings.errors,
            "data.weights": job.data.weights,
            "data.group": job.data.group,
            "incomplete: multiple": job.data.incomplete == "multiple",
            "a release gate, which the job or an owner's policy sets": job.gate,
            "release: none": job.release == "none",
        }
        for key, value in unsupported.items():
            if value:
                yield self.key, f"this does not go with {key}; keep one of them"

    def check_plan(self, plan: Plan) -> None:
        """Check that the term is one coefficient, and that there are enough sites to hide each one's estimate."""
        chosen_input(plan)
        if plan.design.classes > 2:
            raise JobError((self.key, "this is for a label of two classes; remove it"))
        if len(plan.sources) < LEAST_SITES and not plan.model.settings.site_estimates:
            message = (
                "with two parties the pooled figures give away each one's own estimate; add a party, or set "
                "model.site_estimates if both owners allow that"
            )
            raise JobError((self.key, message))

    def outputs(self, plan: Plan) -> dict[str, Output]:
        """Lay out the pooled figures, and the sites' own if the job asks for them."""
        outputs = {POOLED: Output((5,), PRECISION)}
        if plan.model.settings.site_estimates:
            outputs[SITES] = Output((len(plan.parties), 3), PRECISION)
        return outputs

    def disclose(self, plan: Plan) -> list[str]:
        """Name the meta-analysis, and say how the site's own estimate can leave."""
        name = plan.design.input_names[chosen_input(plan)]
        lines = [
            f"A meta-analysis of the coefficient of {name!r} that each party finds in its own rows: the pooled "
            "estimate, its standard error, how much the parties differ, and how many of them have an estimate."
        ]
        if plan.model.settings.site_estimates:
            lines.append(f"YOUR OWN ESTIMATE for {name!r} and its standard error, under your name.")
        else:
            lines.append("If only three parties have an estimate, another of them can solve for YOUR OWN COEFFICIENT.")
        return lines

    def assemble(self, result: Result, plan: Plan, opened: Opened) -> None:
        """Add the meta-analysis, with a warning for each way in which it can mislead."""
        count, z, log_error, log_tau2, scaled_q = map(float, opened[POOLED])
        sites = round(count)
        name = plan.design.input_names[chosen_input(plan)]
        if sites < len(plan.sources):
            result.warnings.append(_left_out(plan, name, sites))
        if not sites:
            return

        error = math.exp(log_error)
        margin = float(special.ndtri(0.975))
        q = max(0.0, scaled_q * Q_UNIT)
        heterogeneity = Heterogeneity(
            term=name,
            method="DerSimonian and Laird",
            estimate=z * error,
            standard_error=error,
            interval=((z - margin) * error, (z + margin) * error),
            tau2=math.exp(log_tau2),
            i2=1 - (sites - 1) / q if q > sites - 1 else 0,
            test=ChiSquareTest(chi2=q, df=sites - 1, p=float(special.chdtrc(sites - 1, q))),
            sites=_site_estimates(plan, opened),
        )
        required(result.model).heterogeneity = heterogeneity
        result.warnings += _caveats(plan, heterogeneity, sites)


def _is_new_fit(job: BaseJob) -> bool:
    """A job that uses or releases a stored model inherits its settings, and does not repeat its meta-analysis."""
    return job.trains or not (job.model and job.model.id)


def chosen_input(plan: Plan) -> int:
    """Find the input that `model.heterogeneity` names, as a coefficient or as a term that has only one."""
    design = plan.design
    asked = required(plan.model.settings.heterogeneity)
    first = int(plan.job.data.has_fixed_term)
    by_name = {name: [place] for place, name in enumerate(design.input_names) if place >= first}
    is_level_of_missing = [design.features[group].kind == "missing" for group in design.input_groups]
    for term, places in design.terms.items():
        if own := [place for place in places if place >= first and not is_level_of_missing[place]]:
            by_name.setdefault(term, own)
    places = next((places for name, places in by_name.items() if fold(name) == fold(asked)), [])
    if not places:
        raise JobError((SiteHeterogeneity.key, f"the model has no term {asked!r}; name one{near(asked, by_name)}"))
    if any(places[0] in own for term, own in design.terms.items() if "rcs(" in term):
        message = f"{asked!r} is a spline or a part of one, and no single coefficient is its effect; name another term"
        raise JobError((SiteHeterogeneity.key, message))
    if len(places) > 1:
        example = design.input_names[places[0]]
        raise JobError((SiteHeterogeneity.key, f"{asked!r} has several coefficients; name one, such as {example!r}"))
    return places[0]


def _site_estimates(plan: Plan, opened: Opened) -> dict[str, SiteEstimate | None] | None:
    if SITES not in opened or not opened[SITES][:, 0].any():
        return None
    estimates: dict[str, SiteEstimate | None] = {}
    for party, (is_shown, z, log_error) in zip(plan.parties, opened[SITES], strict=True):
        error = math.exp(log_error)
        estimates[party] = SiteEstimate(estimate=z * error, standard_error=error) if is_shown else None
    return estimates


def _left_out(plan: Plan, name: str, sites: int) -> str:
    if sites:
        outcome = f"The meta-analysis of {name!r} has only {sites} of the {len(plan.sources)} sites, which can bias it."
    else:
        outcome = f"There is no meta-analysis of {name!r}, since too few sites have an estimate to hide each one's."
    can_take_firth = plan.design.classes and not plan.model.settings.firth
    remedy = "Set model.firth, or use a simpler model." if can_take_firth else "Use a simpler model."
    return (
        f"{outcome} A site has no estimate if that term is constant, redundant or separated there, if it is over "
        f"{LARGEST_Z:,} standard errors from 0, or if the site's own rows are too few for its disclosure limits. "
        f"{remedy}"
    )


def _caveats(plan: Plan, heterogeneity: Heterogeneity, sites: int) -> list[str]:
    method = f"The sites' estimates of {heterogeneity.term!r} are pooled by DerSimonian and Laird's method."
    if sites < _FEW_SITES:
        method += f" With {sites} sites, tau2 and I2 are very uncertain, and the interval tends to be too narrow."
    caveats = [method]
    if any(map(plan.may_be_missing, plan.design.features)):
        caveats.append("In its own fit, a site replaces a missing number by its own mean, not by the pooled one.")
    if plan.model.settings.site_estimates and not heterogeneity.sites:
        caveats.append("The sites' own estimates are hidden: one rests on fewer rows than an owner's least_count.")
    return caveats
