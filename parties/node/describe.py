"""A request in plain words, for the owner who decides on it. All of it is worked out on the owner's node."""

import math
from datetime import UTC, datetime

from mpc_service.contract.charges import charge_for, misfit
from mpc_service.contract.design import declared, level_name
from mpc_service.contract.guarantee import guarantee_of
from mpc_service.contract.job import (
    ArrayFeature,
    BinaryLabel,
    CategoryFeature,
    CategoryLabel,
    Feature,
    Label,
    NumberFeature,
    Rule,
    Statistic,
)
from mpc_service.contract.levels import fold
from mpc_service.contract.outcome import DryRun
from mpc_service.contract.outputs import outputs_of
from mpc_service.contract.plan import Plan
from mpc_service.contract.process import one_line
from parties.node.ledger import Account
from parties.node.policy import Policy
from parties.node.requests import Request

_KINDS = {
    "linear": "a linear regression",
    "logistic": "a logistic regression",
    "poisson": "a Poisson regression",
    "mlp": "a neural network",
}


def describe(request: Request, policy: Policy, account: Account) -> list[tuple[str, list[str]]]:
    """Headings, each with its lines."""
    plan, data = request.parsed, request.parsed.job.data
    expires = datetime.fromtimestamp(request.expires, UTC)
    state = f"{request.state}: {request.reason}" if request.reason else request.state
    sizes = ", ".join(f"{party} (up to {rows:,} rows)" for party, rows in plan.rows.items())
    if given := plan.contributed:
        sizes += f", and {given.rows:,} rows in {given.uploads:,} uploads from contributors whom the front end invited"
    columns = [f"{_named(plan, name)}: {_kind(feature)}" for name, feature in declared(data.features).items()]
    columns += [f"{left} times {right}" for left, right in data.interactions]
    columns += [f"{_named(plan, rule.column)}: only rows where it is {_rule(rule)} are used" for rule in data.where]
    if rule := data.holdout_rule:
        columns.append(f"{_named(plan, rule.column)}: rows where it is {_rule(rule)} are held out")
    if data.exposure:
        low, high = declared(data.exposure.range)
        columns.append(f"{_named(plan, data.exposure.column)}: the exposure, from {low:g} to {high:g}")
    if data.group:
        columns.append(f"{_named(plan, data.group)}: names the rows that belong together")
    if data.keys:
        columns.append(
            f"{', '.join(data.keys)}: links the parties' rows. The dealer gets hashes under a key that it lacks"
        )
    if data.label:
        columns.insert(0, f"{_named(plan, data.label.column)}, which the model predicts: {_kind(data.label)}")
    purpose = f"train {_KINDS[plan.model.kind]}" if plan.job.model else "work out statistics"
    sections = [
        ("Request", [f"{plan.id} is {state}. It stands until {expires:%Y-%m-%d %H:%M} UTC.", f"SHA-256 {plan.hash}"]),
        ("Who asks", [_asker(plan, policy)]),
        ("What for", [f"To {purpose} on the data set {data.dataset!r} of {sizes}.", *_how(plan)]),
        ("Columns used", columns),
        ("What is opened", _noisy(plan) if plan.job.privacy else _opened(plan, policy)),
        ("Privacy", _privacy(request, account)),
        ("To whom", [_recipients(plan)]),
    ]
    return [(heading, [one_line(line) for line in lines]) for heading, lines in sections]


def describe_cost(run: DryRun) -> str:
    return (
        f"{run.rounds:,} rounds and {run.bytes / 1e6:,.1f} MB over all links. This node needs about "
        f"{run.memory_bytes / 1e9:.1f} GB of memory and {math.ceil(run.seconds):,} s of computing."
    )


def _asker(plan: Plan, policy: Policy) -> str:
    if signer := policy.signer(plan):
        return f"{signer}, who signed the job with the key in your policy."
    unknown = " The job is signed, but with no key in your policy." if plan.signed else ""
    return f"{plan.requester}, says the front end. You have only its word for that.{unknown}"


def _how(plan: Plan) -> list[str]:
    job = plan.job
    gaps = "dropped" if job.data.incomplete == "drop" else "filled in" if job.model else "used where they can be"
    codes = f" These count as missing: {', '.join(map(level_name, job.data.missing))}." if job.data.missing else ""
    incomplete = f"Incomplete rows are {gaps}.{codes}"
    if not job.model:
        return [incomplete, *(f"{name}: {_statistic(statistic)}" for name, statistic in job.statistics.items())]
    settings = job.model.model_dump(exclude={"kind"}, exclude_none=True) | job.training.model_dump(exclude_none=True)
    seeded = "" if job.data.seed is None else f", by the public seed {job.data.seed}"
    held = "" if job.data.holdout_rule else f"{job.data.holdout_share * 100:g}% of the rows are held out{seeded}. "
    return [f"{held}{incomplete} Settings: {', '.join(f'{key} {value}' for key, value in settings.items())}."]


def _statistic(statistic: Statistic) -> str:
    by = f", by {statistic.by}" if statistic.by else ""
    at = f" at {', '.join(f'{part / 10:g}%' for part in statistic.thousandths)}" * (statistic.kind == "quantiles")
    return f"the {statistic.kind} of {' and '.join(statistic.measured) or 'rows'}{at}{by}"


def _privacy(request: Request, account: Account) -> list[str]:
    plan, budget = request.parsed, account.budget
    lines = [f"THE JOB DOES NOT FIT THE BUDGET: {why}."] if (why := misfit(plan, budget)) else []
    if not (guarantee := guarantee_of(plan)):
        return [*lines, "No row is opened, but no noise is added either: these figures can tell about single rows."]
    standing = f"{account.left:.3g} of {budget.epsilon:g} is left" if budget.epsilon else "No budget limits it"
    when = "before" if request.state == "pending" else "as of now, after"
    return [
        *lines,
        f"The charge is epsilon {charge_for(plan, budget):.3g}. {standing}"
        + (f", {when} any charge for this job." if budget.epsilon else "."),
        guarantee.statement,
        *(f"Not covered: {line}" for line in guarantee.outside),
    ]


def _noisy(plan: Plan) -> list[str]:
    if plan.job.statistics:
        return ["The sums that the statistics follow from, each with noise.", *_linking(plan)]
    model = f"The model's {plan.parameters:,} weights, from noisy gradients."
    return [
        model if plan.releases_model else "No weight of the model, which stays as shares at the parties.",
        "To every party too: a noisy count of the rows, and each column's noisy mean and deviation.",
        *["To every party too: each step's noisy sum of gradients, and so the model."] * plan.is_federated,
        *["Noisy sums over the held-out rows, which give the metrics."] * bool(plan.job.data.holdout),
        *_linking(plan),
    ]


def _linking(plan: Plan) -> list[str]:
    return [
        "How many IDs the parties have in common, but not which. Every member learns that number, and the "
        "dealer also how many any two parties share."
    ] * plan.by_columns


def _named(plan: Plan, column: str) -> str:
    return f"{column} of {plan.owner(column)}" if fold(column) in plan.owners else column


def _rule(rule: Rule) -> str:
    tests = {
        "one of": rule.among and ", ".join(map(level_name, rule.among)),
        "none of": rule.not_in and ", ".join(map(level_name, rule.not_in)),
        "at least": rule.at_least,
        "at most": rule.at_most,
    }
    return " and ".join(
        f"{test} {level_name(value)}" for test, value in tests.items() if isinstance(value, str | float)
    )


def _kind(column: Feature | Label) -> str:
    if isinstance(column, BinaryLabel):
        return " against ".join(", ".join(map(level_name, values)) for values in (column.positive, column.negative))
    codes = getattr(column, "missing", [])
    missing = f"; {', '.join(map(level_name, codes))} counts as missing" if codes else ""
    if isinstance(column, CategoryFeature | CategoryLabel):
        other = ", or any other" if isinstance(column, CategoryFeature) and column.other else ""
        return f"one of {', '.join(map(level_name, declared(column.values)))}{other}{missing}"
    what = f"an array of shape {column.shape}" if isinstance(column, ArrayFeature) else "a number"
    form = ""
    if isinstance(column, NumberFeature) and (column.bins or column.transform):
        form = f", in bins cut at {', '.join(map(level_name, column.bins))}" if column.bins else ", as its logarithm"
    low, high = declared(column.range)
    return f"{what} from {low:g} to {high:g}{form}{missing}"


def _opened(plan: Plan, policy: Policy) -> list[str]:
    if plan.job.statistics:
        return [
            "The exact statistics, with the counts, means and variances that they follow from. A quantile opens the "
            "two values around it.",
            f"No cell of fewer than {policy.least_count:,} rows, though the others can give one away.",
            "How many rows were used and how many values clamped, and which of your columns, if any, does not fit.",
            *_linking(plan),
        ]
    outputs, weights = outputs_of(plan), plan.parameters
    lines = [
        f"The model's {weights:,} coefficients, with their standard errors and how well they fit."
        if plan.by_newton
        else f"The model's {weights:,} weights.",
        "The mean and the deviation of each column, over all parties. For a category, that is each value's share.",
        "How many rows were used, held out or dropped, and how many values were filled in or clamped, in all.",
    ]
    if "groups" in outputs:
        lines.append("How many groups the training rows form.")
    lines += _linking(plan)
    if plan.job.data.holdout:
        binary = "accuracy, AUC and number of positive rows" if plan.design.classes == 2 else "accuracy"
        lines.append(f"The model's {binary if plan.design.classes else 'error and R2'} on the held-out rows.")
    return [
        *lines,
        "Whether the fit failed and why, and which of your columns, if any, does not fit the job.",
    ]


def _recipients(plan: Plan) -> str:
    if not plan.job.to_parties:
        return "The analyst who asks, the front end's operator, and its admins."
    return (
        f"The nodes of {', '.join(plan.job.to_parties)} alone. "
        "The analyst learns the cost, whether it failed, and which column, if any, does not fit."
    )
