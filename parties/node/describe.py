"""A request in plain words, for the owner who decides on it. All of it is worked out on the owner's node."""

import math
from datetime import UTC, datetime

from mpc_service.contract.design import declared, level_name
from mpc_service.contract.job import (
    ArrayFeature,
    BinaryLabel,
    CategoryFeature,
    CategoryLabel,
    Feature,
    Label,
    NumberFeature,
    Rule,
)
from mpc_service.contract.levels import fold
from mpc_service.contract.outcome import DryRun
from mpc_service.contract.outputs import outputs_of
from mpc_service.contract.plan import Plan
from mpc_service.contract.process import one_line
from parties.node.policy import Policy
from parties.node.requests import Request

_KINDS = {"linear": "a linear regression", "logistic": "a logistic regression", "mlp": "a neural network"}


def describe(request: Request, policy: Policy) -> list[tuple[str, list[str]]]:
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
    if data.group:
        columns.append(f"{_named(plan, data.group)}: names the rows that belong together")
    if data.keys:
        columns.append(
            f"{', '.join(data.keys)}: links the parties' rows. The dealer gets hashes under a key that it lacks"
        )
    sections = [
        ("Request", [f"{plan.id} is {state}. It stands until {expires:%Y-%m-%d %H:%M} UTC.", f"SHA-256 {plan.hash}"]),
        ("Who asks", [_asker(plan, policy)]),
        (
            "What for",
            [f"To train {_KINDS[plan.job.model.kind]} on the data set {data.dataset!r} of {sizes}.", _how(plan)],
        ),
        (
            "Columns used",
            [f"{_named(plan, data.label.column)}, which the model predicts: {_kind(data.label)}", *columns],
        ),
        ("What is opened", _opened(plan)),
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


def _how(plan: Plan) -> str:
    job = plan.job
    settings = job.model.model_dump(exclude={"kind"}, exclude_none=True) | job.training.model_dump(exclude_none=True)
    seeded = "" if job.data.seed is None else f", by the public seed {job.data.seed}"
    held = "" if job.data.holdout_rule else f"{job.data.holdout_share * 100:g}% of the rows are held out{seeded}. "
    gaps = "dropped" if job.data.incomplete == "drop" else "filled in"
    codes = f" These count as missing: {', '.join(map(level_name, job.data.missing))}." if job.data.missing else ""
    return (
        f"{held}Incomplete rows are {gaps}.{codes} "
        f"Settings: {', '.join(f'{key} {value}' for key, value in settings.items())}."
    )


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


def _opened(plan: Plan) -> list[str]:
    outputs = outputs_of(plan)
    weights = sum(math.prod(output.shape) for name, output in outputs.items() if name.startswith(("weight", "bias")))
    lines = [
        f"The model's {weights:,} coefficients, with their standard errors and how well they fit."
        if plan.by_newton
        else f"The model's {weights:,} weights.",
        "The mean and the deviation of each column, over all parties. For a category, that is each value's share.",
        "How many rows were used, held out or dropped, and how many values were filled in or clamped, in all.",
    ]
    if "groups" in outputs:
        lines.append("How many groups the training rows form.")
    if plan.by_columns:
        lines.append(
            "How many IDs the parties have in common, but not which. Every member learns that number, and the "
            "dealer also how many any two parties share."
        )
    if plan.job.data.holdout:
        binary = "accuracy, AUC and number of positive rows" if plan.design.classes == 2 else "accuracy"
        lines.append(f"The model's {binary if plan.design.classes else 'error and R2'} on the held-out rows.")
    return [
        *lines,
        "Whether the fit failed and why, and which of your columns, if any, does not fit the job.",
        "No row is opened, but no noise is added either: these figures can tell about single rows.",
    ]


def _recipients(plan: Plan) -> str:
    if plan.job.release == "analyst":
        return "The analyst who asks, the front end's operator, and its admins."
    return (
        f"The nodes of {', '.join(plan.job.release)} alone. "
        "The analyst learns the cost, whether it failed, and which column, if any, does not fit."
    )
