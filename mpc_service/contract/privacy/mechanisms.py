"""The noisy sums of a private job, the sensitivity of each, and the calibration of their noise.

All of it follows from the plan. docs/privacy.md has the arguments.
"""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

from mpc_service.contract.errors import JobError, required
from mpc_service.contract.job.resolved import ResolvedPrivacy
from mpc_service.contract.plan.plan import Noise, Plan
from mpc_service.contract.plan.texts import scoring_rate
from mpc_service.contract.privacy.accounting import Release, epsilon_of, least_multiplier
from mpc_service.contract.privacy.coalitions import total_variance
from mpc_service.contract.stats.tabulation import tabulations

Kind = Literal["laplace", "gaussian"]

SUM_PRECISION = 20
SCORE_EDGES = [-8, -7, -6, *(step / 8 for step in range(-40, 41)), 6, 7, 8]  # Logits in one bin are tied for the AUC.
ERROR_CAP = 3.0  # In standard deviations of the label.
MINOR_WEIGHT = 0.375  # The weight of the counts and the label's sum among the metrics. They need less precision.
_ROUNDING = 1.001  # Terms that are worked out on shares can be a few units of 2^-20 too large.
# The most that 12 standard deviations may be, in noise of up to twice the accounted variance. With the sum, this keeps
# a step within the ring at 32 fractional bits.
_MAX_NOISE = 2.0**26
# The parts of a job's allowance, in squared sensitivity over variance, that do not go to its steps.
# The keys name releases in a plan. "deviations" is the one from which the standard deviations are estimated.
_BUDGET_FRACTIONS = {"means": 0.06, "deviations": 0.03, "scores": 0.05, "metrics": 0.15}
_HOLDOUT = ("scores", "metrics")


class _RowNorm(NamedTuple):
    """Bounds on the L1 and L2 norms of what one row adds to a release, and whether its terms can be negative."""

    l1: float
    l2: float
    is_signed: bool = True


def hides_presence(plan: Plan) -> bool:
    """Tell whether neighbouring data sets differ by adding or removing a privacy unit's rows.

    Otherwise they have the same rows, and differ in the values of one.
    """
    return not plan.layout.shared_rows


def releases_of(plan: Plan) -> dict[str, Release]:
    """List the job's noisy releases by name, with the noise that its plan states. A job without privacy has none."""
    if not plan.job.privacy:
        return {}
    noise = required(plan.noise)
    norms = _row_norms(plan)
    if noise.multipliers.keys() != norms.keys() or (plan.job.model and noise.kind != "gaussian"):
        raise JobError(("privacy", "the plan's noise is not that of this job"))
    releases = {name: _release(plan, name, norms[name], noise.kind, noise.multipliers[name]) for name in norms}
    excess = math.sqrt(max(1, total_variance(plan) / 2))
    if max(release.scale for release in releases.values()) * excess > _MAX_NOISE / 12:
        raise JobError(("privacy.epsilon", "so small an epsilon would leave nothing but noise; raise it, or ask less"))
    return releases


def calibrate(plan: Plan) -> Noise:
    """Find the smallest noise multipliers that keep the job within its epsilon."""
    privacy = required(plan.job.privacy)
    norms = _row_norms(plan)
    if plan.job.statistics:
        return _statistics_noise(plan, privacy, norms)
    if plan.job.trains:
        return _training_noise(plan, privacy, norms)
    return _evaluation_noise(plan, privacy, norms)


def _statistics_noise(plan: Plan, privacy: ResolvedPrivacy, norms: dict[str, _RowNorm]) -> Noise:
    """Split the budget evenly over the statistics, with Laplace or Gaussian noise, whichever has less variance."""
    laplace = len(norms) * privacy.sites / privacy.epsilon
    options = [Noise(kind="laplace", multipliers=dict.fromkeys(norms, laplace))]
    if privacy.delta:
        options.append(_smallest_gaussian(plan, privacy, norms, lambda each: dict.fromkeys(norms, each), laplace))
    return min(options, key=lambda noise: _variance(plan, norms, noise))


def _evaluation_noise(plan: Plan, privacy: ResolvedPrivacy, norms: dict[str, _RowNorm]) -> Noise:
    """Split the whole budget over the releases of the metrics, in their usual proportions."""

    def multipliers(whole: float) -> dict[str, float]:
        return {name: whole / math.sqrt(_BUDGET_FRACTIONS[name]) for name in norms}

    return _smallest_gaussian(plan, privacy, norms, multipliers, 2 / privacy.epsilon)


def _training_noise(plan: Plan, privacy: ResolvedPrivacy, norms: dict[str, _RowNorm]) -> Noise:
    """Give fixed fractions of the budget to the scaling and the metrics, and all the rest to the steps of DP-SGD."""
    # This is the multiplier of a single release that would take the whole budget.
    any_sum = {"means": _RowNorm(math.inf, 1)}
    single = _smallest_gaussian(plan, privacy, any_sum, lambda multiplier: {"means": multiplier}, 4 / privacy.epsilon)
    whole = single.multipliers["means"]

    fractions = {name: fraction for name, fraction in _BUDGET_FRACTIONS.items() if name in norms}
    holdout_fraction = sum(fractions.get(name, 0) for name in _HOLDOUT)
    if _is_holdout_apart(plan) and holdout_fraction:
        # By parallel composition, the holdout's releases have a whole budget to themselves.
        fractions |= {name: 0.999 * fractions[name] / holdout_fraction for name in _HOLDOUT if name in fractions}
    others = {name: whole / math.sqrt(fraction) for name, fraction in fractions.items()}

    steps = _release(plan, "steps", norms["steps"], "gaussian", 1)
    start = max(1, whole * steps.rate * math.sqrt(steps.times))
    return _smallest_gaussian(plan, privacy, norms, lambda multiplier: others | {"steps": multiplier}, start)


def _smallest_gaussian(
    plan: Plan,
    privacy: ResolvedPrivacy,
    norms: dict[str, _RowNorm],
    multipliers: Callable[[float], dict[str, float]],
    start: float,
) -> Noise:
    """Search from `start` for the smallest argument of `multipliers` whose noise keeps within the job's epsilon."""

    def is_enough(candidate: float) -> bool:
        given = multipliers(candidate)
        releases = tuple(_release(plan, name, norms[name], "gaussian", value) for name, value in given.items())
        return epsilon_of(releases, privacy.delta or 0) <= privacy.epsilon

    return Noise(kind="gaussian", multipliers=multipliers(least_multiplier(is_enough, start)))


def default_delta(rows: int) -> float:
    """Choose delta as a power of ten that is below 1 / rows, and at most 1e-5."""
    return float(f"1e-{max(5, len(str(rows)))}")


def noise_standard_deviation(plan: Plan, name: str) -> float:
    """Return the standard deviation of all the Gaussian noise on each sum of the named release."""
    return releases_of(plan)[name].scale * math.sqrt(total_variance(plan))


def _variance(plan: Plan, norms: dict[str, _RowNorm], noise: Noise) -> float:
    scales = (_release(plan, name, norms[name], noise.kind, value).scale for name, value in noise.multipliers.items())
    return sum(scale**2 for scale in scales) * (2 if noise.kind == "laplace" else 1)


def _is_holdout_apart(plan: Plan) -> bool:
    """Tell whether each privacy unit is wholly in the training rows or in the holdout, whatever its values."""
    return plan.job.trains and not plan.job.data.holdout_rule and required(plan.job.privacy).sites == 1


def _release(plan: Plan, name: str, bound: _RowNorm, kind: Kind, multiplier: float) -> Release:
    """Describe one release to the accountant, with the sensitivity that follows from a row's norm."""
    privacy = required(plan.job.privacy)
    training = plan.job.training
    sites = privacy.sites
    sensitivity = bound.l1 if kind == "laplace" else bound.l2
    if not hides_presence(plan):
        # Replacing a row removes one vector and adds another. Two without negative terms are at most orthogonal.
        sensitivity *= 2 if bound.is_signed or kind == "laplace" else math.sqrt(2)
    if name != "steps":
        is_apart = name in _HOLDOUT and _is_holdout_apart(plan)
        if plan.job.data.text_label and name == "metrics":  # Its terms are those of a whole unit, which is sampled.
            return Release(kind, multiplier, sensitivity * _ROUNDING, 1, scoring_rate(plan), sites, is_apart)
        sensitivity *= privacy.rows_per_unit * _ROUNDING
        return Release(kind, multiplier, sensitivity, sites=sites, is_apart=is_apart)
    if plan.model.is_federated:
        rate = min(1, required(training.batch_size) / plan.layout.expected_rows)
        return Release(kind, multiplier, sensitivity, plan.model.steps, rate, sites)
    # The parties know the batches, so nothing is claimed for sampling. A row is in one step of each epoch.
    return Release(kind, multiplier, sensitivity, required(training.epochs), sites=sites)


def _row_norms(plan: Plan) -> dict[str, _RowNorm]:
    """Bound what one row adds to each of the job's releases. A model's noise is Gaussian, so it needs no L1 bound."""
    design = plan.design
    if plan.job.statistics:
        return {
            name: _RowNorm(table.terms, math.sqrt(table.terms), not table.is_histogram)
            for name, table in tabulations(plan).items()
        }
    if plan.job.data.text_label:
        return _text_norms(plan)
    columns = len({(group.column, group is design.label) for group in design.groups})
    norms = {}
    if plan.job.trains:
        norms["means"] = _RowNorm(math.inf, math.sqrt(1 + columns))
        numbers = len(design.numbers)
        if numbers and not plan.stored:
            norms["deviations"] = _RowNorm(math.inf, math.sqrt(numbers), is_signed=False)
        norms["steps"] = _RowNorm(math.inf, plan.model.clipping_norm)
    if plan.job.is_scored:
        if design.classes == 2:
            norms["scores"] = _RowNorm(math.inf, 1, is_signed=False)
            squared_norm = 1 + 2 * MINOR_WEIGHT**2
        elif design.classes == 0:
            minor_terms = 3 if plan.format >= 5 else 2  # Earlier plans did not count the rows that were capped.
            squared_norm = 2 + minor_terms * MINOR_WEIGHT**2
        else:
            squared_norm = MINOR_WEIGHT**2
        norms["metrics"] = _RowNorm(math.inf, math.sqrt(squared_norm))
    return norms


def _text_norms(plan: Plan) -> dict[str, _RowNorm]:
    """Bound what one privacy unit adds to the releases of a language model."""
    norms = {}
    if plan.job.trains:
        norms["steps"] = _RowNorm(math.inf, plan.model.clipping_norm)
    if plan.job.is_scored:
        norms["metrics"] = _RowNorm(math.inf, math.sqrt(2 + 2 * MINOR_WEIGHT**2))
    return norms
