"""Whether a job fits an owner's budget, and what it is charged there.

Charges add up, in epsilon and in delta, which is sound however each job was chosen. A job gets the same part of the
budget's delta as it takes of its epsilon, so that the two run out together.
"""

import math

from mpc_service.contract.errors import required
from mpc_service.contract.job.schema import Budget
from mpc_service.contract.levels import fold
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.privacy.accounting import Release, epsilon_of
from mpc_service.contract.privacy.coalitions import (
    FOR_MORE_COLLUDERS,
    colluders_of,
    most_colluders,
    trusts_its_core,
    why_only_one,
)
from mpc_service.contract.privacy.mechanisms import calibrate, hides_presence, releases_of

_MIN_DELTA = 1e-10  # The accountant's floats are not to be trusted below this.


def charge_of(releases: tuple[Release, ...], delta: float, budget: Budget) -> float:
    """Return the epsilon that the releases are charged against a budget.

    It is never a smaller fraction of the budget's epsilon than the job takes of the budget's delta.
    """
    if not budget.epsilon or all(release.kind == "laplace" for release in releases):
        return epsilon_of(releases, delta)
    delta = min(delta, max(_MIN_DELTA, budget.delta * epsilon_of(releases, delta) / budget.epsilon))
    return max(epsilon_of(releases, delta), budget.epsilon * delta / budget.delta)


def charge_for(plan: Plan, budget: Budget) -> float:
    """Return the epsilon that a private job is charged against a budget."""
    return charge_of(tuple(releases_of(plan).values()), required(plan.job.privacy).delta or 0, budget)


def budget_conflict(plan: Plan, budget: Budget) -> str | None:
    """Say why the job conflicts with the terms of an owner's budget, and how to fix that. Return None if it fits."""
    privacy, data = plan.job.privacy, plan.job.data
    if not privacy:
        return f"{data.dataset!r} has a privacy budget; add privacy to the job" if budget.epsilon else None
    # A linked row is the only one with its ID, so that ID as the unit means the same as a row.
    row_units = {"", *map(fold, data.keys)} if len(data.keys) == 1 else {""}
    units = {fold(privacy.unit or ""), fold(budget.unit or "")}
    if len(units) > 1 and not units <= row_units:
        if budget.unit:
            return f"its owner has fixed the unit of {data.dataset!r} as {budget.unit!r}; set privacy.unit to that"
        return (
            f"its owner has not fixed {privacy.unit!r} as the unit of {data.dataset!r}; remove privacy.unit, or have "
            "the owner run `mpc-party budget set --unit`"
        )
    if budget.hides == "presence" and plan.by_columns:
        return (
            "its budget hides who is in the data, which linking does not; ask the owner for `--hides values --unit ID`"
        )
    if budget.epsilon and plan.by_columns and list(map(fold, data.keys)) != [fold(budget.unit or "")]:
        # The number of matches is exact, and would tell the values of any other column that was called an ID.
        return f"its budget allows linking only on its unit, {budget.unit!r}; set data.id to that"
    if budget.hides == "values" and hides_presence(plan):
        return (
            "its budget is for changes to a row's values, as under a column split; ask the owner for `--hides presence`"
        )
    if not plan.by_columns and privacy.sites < budget.sites:
        return f"its owner says that one person can be at {budget.sites} parties; set privacy.sites to that"
    if budget.epsilon and (privacy.delta or 0) > budget.delta:
        return f"its owner has fixed delta as {budget.delta:g}; set privacy.delta to that or less"
    return _too_few_colluders(plan, budget)


def _too_few_colluders(plan: Plan, budget: Budget) -> str | None:
    """Say how the job falls short of the colluders that the budget insists on, or return None if it does not."""
    topology = plan.topology
    if budget.colluders:
        floor = min(budget.colluders, len(topology.owners) - 1)
    elif budget.epsilon:
        floor = most_colluders(topology)
    else:
        return None
    if colluders_of(plan) >= floor:
        return None
    if trusts_its_core(topology):
        return f"its owner allows for {floor} colluders, and {why_only_one(topology)}; {FOR_MORE_COLLUDERS}"
    return (
        f"its owner allows for {floor} colluders; set privacy.colluders to that, or have the owner run "
        "`mpc-party budget set --colluders`"
    )


def largest_affordable_epsilon(plan: Plan, budget: Budget, left: float) -> float | None:
    """Suggest an epsilon at which the job would be charged no more than `left`, or None if there is none.

    It has two significant digits, and is near the largest that fits.
    """
    privacy = required(plan.job.privacy)
    epsilon = min(left, privacy.epsilon * 0.99)
    while epsilon >= 0.01:
        digits = 1 - math.floor(math.log10(epsilon))
        epsilon = math.floor(epsilon * 10**digits + 1e-6) / 10**digits
        job = plan.job.model_copy(update={"privacy": privacy.model_copy(update={"epsilon": epsilon})})
        smaller = plan.model_copy(update={"job": job})
        charge = charge_for(smaller.model_copy(update={"noise": calibrate(smaller)}), budget)
        if charge <= left:
            return float(epsilon)
        epsilon *= min(0.999, left / charge)
    return None
