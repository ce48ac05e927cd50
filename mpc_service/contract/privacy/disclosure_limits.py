"""The disclosure limits of a job without privacy: which checks it gets, and what is said when one fails.

The checks follow from the plan's columns and from the shape of its model, and never from the model's kind. Each gives
one flag for each of its terms. docs/disclosure.md describes them, and `parties.learning.disclosure` runs them.
"""

from typing import Literal

import numpy as np

from mpc_service.contract import limits
from mpc_service.contract.errors import InputError
from mpc_service.contract.levels import fold
from mpc_service.contract.models.cards import Opened
from mpc_service.contract.plan.changes import imputed_columns
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.privacy.reports import Breach, Disclosure, Limit
from mpc_service.contract.privacy.row_sets import terms_of

Mode = Literal["enforce", "warn"]

MAX_LEVERAGE = 0.9
ROWS_PER_PARAMETER = 3

FLAGS = "limit:"  # Before a limit's name: the output with its flags.
ENFORCED = "enforced"  # The output that says whether any owner enforces the limits.
HIDDEN = -1  # What is opened in place of a count that is hidden.
# Under enforced limits, a count of changed values is opened as HIDDEN - 1 less the number of these percentages of its
# column that it reaches. Exact counts could be subtracted from each other, or from a bin's, down to one row.
CHANGE_BANDS = (5, 10, 25, 50, 75, 90)

_FEW = "fewer rows than an owner's least_count"
# For each limit: what is wrong, and how to fix it.
_MESSAGES: dict[Limit, tuple[str, str]] = {
    "least_rows": ("the job has fewer training rows than the policy of {name} asks for", "Hold out or drop fewer"),
    "identifier": (
        "{term} is an ID or free text, which may link or group rows but is no feature, label or subject of a rule",
        "Leave it out, have its owner list it under allow_identifiers, or add privacy",
    ),
    "rows": (f"the job uses {_FEW}", "Widen data.where, hold out or drop fewer rows, or add privacy"),
    "holdout": (f"data.holdout has {_FEW}", "Hold out more rows, set it to 0, or add privacy"),
    "remaining": (
        f"data.distinct leaves {{name}} {_FEW} for training or for the holdout, and the other parties could take their "
        "own rows out of the result",
        "Leave that party out, put it earlier in data.parties, or set data.holdout to 0",
    ),
    "leaves": (f"model.leaf_rows allows a leaf with {_FEW}", "Raise it"),
    "cell": (
        f"{{term}} has a level, class or cell with {_FEW}, or so few of its values are off an end of its range, or "
        "a step of its expression sets so few apart",
        "Merge or leave out its rare levels, widen its bins or range, set incomplete: drop if few of its values are "
        "missing, or add privacy",
    ),
    "width": (
        f"the leverage of a regression on over {limits.NEWTON_PARAMETERS - 1} numbers and levels cannot be checked",
        "Use fewer, or add privacy",
    ),
    "parameters": (
        f"the regression has fewer than {ROWS_PER_PARAMETER} training rows for each parameter",
        "Use fewer features or levels, or add privacy",
    ),
    "leverage": (
        f"{{term}}, with the terms before it, gives a row a leverage above {MAX_LEVERAGE:g} or is too nearly "
        "collinear to tell, so the fit could give that row's values away",
        "Merge levels, narrow the range of a column with a far outlier, leave the term out, or add privacy",
    ),
    "weights": (
        "the weights in {term} let a few rows outweigh the others, or all but a few of them are at one end of their "
        "range, so the fit could give those rows' values away",
        "Declare a range for them that trims only the largest",
    ),
    "donors": (
        "{term} has gaps at a party that has no values of it, or fewer than an owner's least_count, and each site "
        "imputes from its own rows alone",
        "Leave out the column or that party, or set incomplete: drop",
    ),
    "differencing": (
        "at {name}, the job's rows are fewer than its least_count, or differ by fewer from those of an earlier job, so "
        "that subtracting two results can give them away",
        "Use the same rows as before or many others, or add privacy",
    ),
    "statistic": (
        f"the figures of {{term}} give away a set of {_FEW}",
        "Merge levels, widen bins or steps, ask for fewer quantiles, narrow the range of a column with a far outlier, "
        "set incomplete: drop, or add privacy",
    ),
    "metrics": (f"the metrics have cells with {_FEW}", "Hold out more rows, or add privacy"),
    "counts": (
        "the field {name} has, or gives away, a count below an owner's least_count",
        "Do not publish that count, or add privacy",
    ),
}
# A breach of one of these hides a part of the result or holds up the request. Any other withholds the whole result.
PARTIAL: tuple[Limit, ...] = ("differencing", "statistic", "metrics", "counts")


class DisclosureError(InputError):
    """The result is withheld. Every party reaches this verdict at the same point, and gives the same message."""

    def __init__(self, breach: Breach) -> None:
        super().__init__(f"The result is withheld by the disclosure limit {explained(breach)}")


def explained(breach: Breach) -> str:
    """Describe a breach by its limit, its term and a remedy. The text never has a count of rows."""
    what, remedy = _MESSAGES[breach.limit]
    return f"'{breach.limit}': {what.format(term=repr(breach.term), name=breach.term)}. {remedy}."


def limits_apply(plan: Plan) -> bool:
    """Tell whether the disclosure limits apply to the job.

    They do not apply to the release of a stored model, which reads no rows and was checked when it was trained.
    """
    return plan.format >= 3 and not plan.job.privacy and plan.job.reads_rows


def checks_of(plan: Plan) -> dict[Limit, list[str]]:
    """List the terms that each limit checks in the job. A limit on the job as a whole has one term, which is empty.

    Of the limits that withhold a result, the earlier ones are reported first.
    """
    if not limits_apply(plan):
        return {}
    job = plan.job
    if job.predicts:  # No figure describes a set of rows.
        return {"identifier": described_columns(plan) or [""]}
    checks: dict[Limit, list[str]] = {
        "least_rows": plan.parties if plan.layout.shared_rows else [],
        "identifier": described_columns(plan),
        "rows": [""],
        "holdout": [""] if job.data.holdout else [],
        "remaining": plan.sources if job.data.distinct else [],
        "leaves": [""] if plan.job.trains and plan.model.settings.leaf_rows else [],
        "cell": list(dict.fromkeys(term.name for term in terms_of(plan))),
        "differencing": [party for party in plan.parties if plan.draws_on(party)],
        "statistic": list(job.statistics),
        "metrics": [""] if job.is_scored else [],
        "counts": ["dropped_rows", "imputed_cells", "clamped_cells"] if job.model else [],
    }
    if job.model and plan.format >= 5:
        checks["counts"].append("changes")
    if plan.format >= 6:
        checks["counts"].append("flow")
    if job.imputes_multiply:
        checks["donors"] = imputed_columns(plan)
    if is_regression(plan):
        checks["parameters"] = [""]
        if len(tabular_inputs(plan)) < limits.NEWTON_PARAMETERS:
            checks["leverage"] = list(dict.fromkeys(tabular_inputs(plan).values()))
        else:
            checks["width"] = [""]
        if job.data.weights:
            checks["weights"] = [job.data.weight_column.column if job.data.weight_column else "the propensity score"]
    else:
        checks["leverage"] = list(numeric_interactions(plan))
    return {limit: terms for limit, terms in checks.items() if terms}


def described_columns(plan: Plan) -> list[str]:
    """List the raw columns that the job selects rows by or releases figures about. Texts and images are neither."""
    data = plan.job.data
    unstructured = {*data.embedded, *data.text_columns}
    names = [name for name in [*(data.features or {}), *data.required] if name not in unstructured]
    names += [rule.column for rule in data.rules]
    names += [name for expression in data.rule_expressions.values() for name in expression.columns]
    columns = data.raw_columns(names)
    if plan.propensity:
        columns += [name for name in described_columns(plan.propensity) if fold(name) not in map(fold, columns)]
    return columns


def is_regression(plan: Plan) -> bool:
    """Whether the job fits a single layer of weights, by whatever method."""
    return plan.job.trains and plan.model.net is not None and len(plan.model.net.weights) == 1


def numeric_interactions(plan: Plan) -> dict[str, tuple[str, str]]:
    """Give the two columns of each interaction of two numbers. A model holds the mean of that product."""
    return {
        term.name: (term.factors[0].column, term.factors[-1].column)
        for term in terms_of(plan)
        if [factor.kind for factor in term.factors] == ["number", "number"]
    }


def tabular_inputs(plan: Plan) -> dict[int, str]:
    """Map each input that leverage is taken over to its term. An array that is scaled as a whole is left out."""
    features = plan.design.features
    inputs = {}
    for place, index in enumerate(plan.design.input_groups.tolist()):
        group = features[index]
        if group.factors:
            inputs[place] = ":".join(features[factor].column for factor in group.factors)
        elif group.kind != "array":
            inputs[place] = group.column
    return inputs


def breaches_in(plan: Plan, opened: Opened) -> list[Breach]:
    """List the checks whose flags were opened and are set."""
    return [
        Breach(limit=limit, term=terms[place])
        for limit, terms in checks_of(plan).items()
        for place in np.flatnonzero(opened.get(FLAGS + limit, []))
    ]


def read_disclosure(plan: Plan, opened: Opened) -> tuple[Disclosure | None, list[str]]:
    """Report how the limits were applied, and give the warnings that say so."""
    if not limits_apply(plan):
        return None, []
    breaches = breaches_in(plan, opened)
    if not opened[ENFORCED]:
        warnings = [f"Released past the disclosure limit {explained(breach)}" for breach in breaches]
        return Disclosure(enforced=False, breaches=breaches), warnings
    # The differencing flag is set only by an owner who warns. The other flags mark tables that had cells hidden.
    unenforced = [breach for breach in breaches if breach.limit == "differencing"]
    warnings = []
    for breach in breaches:
        outcome = "Released past" if breach in unenforced else "Some figures are hidden by"
        warnings.append(f"{outcome} the disclosure limit {explained(breach)}")
    if plan.job.data.missing and (plan.matches_ids or plan.job.data.group):
        warnings.append(
            "At an owner who enforces the disclosure limits, a code of data.missing that fewer rows than its "
            "least_count have as their ID or group is taken for a real one. That owner is told, and can blank them."
        )
    return Disclosure(enforced=True, breaches=unenforced), warnings
