"""What a private job guarantees, in plain words, for its result, its quote and the owners who approve it."""

from collections.abc import Mapping

from mpc_service.contract.errors import JobError, required
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.plan.study_part import StudyBudget
from mpc_service.contract.privacy.coalitions import colluders_of, most_colluders, trusts_its_core
from mpc_service.contract.privacy.mechanisms import hides_presence
from mpc_service.contract.privacy.reports import Guarantee
from mpc_service.contract.privacy.study_budget import exactly


def guarantee_of(plan: Plan) -> Guarantee | None:
    """State the job's differential privacy guarantee and what it leaves out, or return None if it has none."""
    privacy = plan.job.privacy
    if not privacy:
        return None
    kind = required(plan.noise).kind
    delta = (privacy.delta or 0) if kind == "gaussian" else 0
    outside = [
        "The published schemas and sizes, which are usually drafted from the data.",
        "Other jobs on the same people. Their epsilons add up, and each owner's budget limits the sum.",
        _uncovered_members(plan),
    ]
    if plan.stored and not plan.model.is_baseline:
        outside.append(f"Whatever {plan.stored.id} had already learnt about these people.")
    if plan.by_columns:
        outside.append("Who is in the data, the columns of the ID, and how many IDs the parties have in common.")
    elif plan.contributed:
        outside.append("Who contributed, and how many rows.")
    if not plan.by_columns:
        most = "more than one row" if not plan.job.data.group else f"more than one {privacy.unit}"
        sites = "at more than one party" if privacy.sites == 1 else f"at more than {privacy.sites} parties"
        outside.append(f"A person who has {most} at a party, or is {sites}, is protected less.")
    return Guarantee(
        epsilon=privacy.epsilon,
        delta=delta,
        unit=privacy.unit or "row",
        noise=kind,
        statement=_statement(plan, "any outcome", privacy.epsilon, delta, _coalition(plan)),
        outside=outside,
    )


def study_guarantee(budget: StudyBudget | None, plans: Mapping[str, Plan]) -> Guarantee | None:
    """State the guarantee of a private study's analyses together, which follows from theirs by basic composition.

    Raises `JobError` unless all hide the same change to the data, and together spend no more than the budget.
    """
    if not budget or not plans:
        return None
    of_values = [name for name, plan in plans.items() if not hides_presence(plan)]
    if 0 < len(of_values) < len(plans):
        message = (
            f"the rows of {', '.join(of_values)} are linked or contributed, and so protected in another sense than "
            "the other analyses'; make two studies"
        )
        raise JobError(("privacy", message))
    parts = [part for part in map(guarantee_of, plans.values()) if part]
    if len(parts) < len(plans) or not _compose_to(budget, parts):
        raise JobError(("privacy", "the analyses do not keep to the study's budget; do not trust the front end"))
    outside = dict.fromkeys(line for part in parts for line in part.outside)
    plan = next(iter(plans.values()))
    coalitions = set(map(_coalition, plans.values()))
    coalition = coalitions.pop() if len(coalitions) == 1 else "any members against whom each analysis's guarantee holds"
    return Guarantee(
        epsilon=budget.epsilon,
        delta=budget.delta,
        unit=parts[0].unit,
        noise="gaussian" if any(part.noise == "gaussian" for part in parts) else "laplace",
        statement=_statement(plan, "any outcome of all the analyses together", budget.epsilon, budget.delta, coalition),
        outside=[line.replace("Other jobs", "Jobs outside this study") for line in outside],
    )


def _compose_to(budget: StudyBudget, parts: list[Guarantee]) -> bool:
    return (
        len({part.unit for part in parts}) == 1
        and sum(exactly(part.epsilon) for part in parts) <= exactly(budget.epsilon)
        and sum(exactly(part.delta) for part in parts) <= exactly(budget.delta)
    )


def _statement(plan: Plan, outcome: str, epsilon: float, delta: float, coalition: str) -> str:
    unit = f"any one {required(plan.job.privacy).unit}, with all its rows," if plan.job.data.group else "any one row"
    change = f"Adding or removing {unit}" if hides_presence(plan) else f"Changing all the values of {unit}"
    plus_delta = f", plus {delta:g}" if delta else ""
    return (
        f"{change} changes the probability of {outcome} by at most a factor of exp({epsilon:g}){plus_delta}. That "
        f"holds against the analyst and the front end, together with {coalition}."
    )


def _coalition(plan: Plan) -> str:
    """Name the members who may pool what they know. Those who add no noise may join any coalition."""
    topology = plan.topology
    if trusts_its_core(topology):
        others = ", and any parties besides those" if topology.input_only else ""
        return f"any one of {', '.join(topology.core)}{others}"
    colluders = colluders_of(plan)
    parties = "all the other parties" if colluders == most_colluders(topology) else f"any {colluders} of the parties"
    coalition = f"either the dealer or {parties}" if topology.dealer else parties
    if helpers := [holder for holder in topology.holders if holder not in topology.owners]:
        return f"{coalition}, and {' and '.join(helpers)}"
    return coalition


def _uncovered_members(plan: Plan) -> str:
    """Name the coalitions and the conduct that the guarantee does not hold against."""
    topology = plan.topology
    uncovered = []
    if trusts_its_core(topology):
        uncovered.append(f"any two of {', '.join(topology.core)} together")
    else:
        if colluders_of(plan) < most_colluders(topology):
            uncovered.append(f"{colluders_of(plan) + 1} or more parties together")
        if topology.dealer:
            uncovered.append("the dealer together with a party")
    line = ", ".join([*uncovered, "members who do not follow the protocol", "and how long the steps take."])
    return line[0].upper() + line[1:]


def capping_note(plan: Plan, what: str) -> list[str]:
    """Give the warning that each privacy unit's weight in `what` is capped, if units can have several rows."""
    if not plan.job.privacy or not plan.job.data.group:
        return []
    unit = plan.job.privacy.unit
    cap = plan.job.privacy.rows_per_unit
    return [f"In the {what}, the rows of one {unit} together weigh at most {cap}. privacy.rows_per_unit sets that."]
