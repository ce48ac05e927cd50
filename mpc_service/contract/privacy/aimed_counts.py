"""The counts that an analyst can aim, by an expression, at one person's values of several columns.

A count of 0 is normally shown, as it only tells that some value of one column does not occur. But the rows that
`not (age == 77 and hiv == 1)` drops are one person or nobody, according to that person's `hiv`. Under enforced limits
such a count is therefore reported as "at most a few", even if it is 0.
"""

from mpc_service.contract.job.data_section import Data
from mpc_service.contract.job.declarations import SurvivalLabel
from mpc_service.contract.job.expressions.expression import Expression
from mpc_service.contract.job.expressions.intervals import UNBOUNDED, Ranges, range_of, step_intervals, values_of
from mpc_service.contract.job.expressions.operations import is_partial
from mpc_service.contract.plan.changes import FAINT, Change, always_fits, is_derived
from mpc_service.contract.plan.plan import Plan

CHOICES = ("ifelse", "coalesce", "and", "or")  # These can have a value although one of their inputs has none.


def can_aim_rules(plan: Plan) -> bool:
    """Tell whether an entry of `data.where` reads several columns."""
    data = plan.job.data
    return any(len(data.columns_of_rule(rule)) > 1 for rule in data.where)


def can_aim_incomplete_rows(plan: Plan) -> bool:
    """Tell whether the rows that are dropped for a missing value can be picked by several columns together."""
    if plan.propensity and can_aim_incomplete_rows(plan.propensity):
        return True
    return any(_can_aim_gaps(plan.job.data, column) for column in dropping_columns(plan))


def can_aim_change(data: Data, change: Change, published: Ranges) -> bool:
    """Tell whether the values that a change touches can be picked so, given the ranges of the owner's columns."""
    if change.kind not in ("clamped", "rounded") and _can_aim_gaps(data, change.column):
        return True
    expression = _expression(data, change.column)
    if not expression or len(expression.columns) < 2:
        return False
    if change.kind == "undefined":
        # A code for a missing value in a second column can hide a 0 in a divisor, or show a gap that was filled.
        return any(
            step.operation in (*CHOICES, "is_missing")
            or (is_partial(step, expression.steps) and len(expression.columns_by_step[step.inputs[-1]]) > 1)
            for step in expression.steps
        )
    if change.kind not in ("clamped", "rounded"):
        return False
    role = data.declarations[change.column]
    bottom, top = getattr(role, "range", None) or (0.0, 0.0)
    low, high = range_of(expression, published) or UNBOUNDED
    if change.kind == "clamped":
        return low < bottom or high > top or _has_floored_log(expression, published)
    if isinstance(role, SurvivalLabel):
        return True
    faint = FAINT * (top - bottom)
    if values := values_of(expression, published):
        return any(0 < abs(float(value)) < faint for value in values)
    return low < faint and high > -faint


def dropping_columns(plan: Plan) -> list[str]:
    """List the columns in which a missing value drops the row."""
    data = plan.job.data
    features = list(data.features or {}) if plan.job.drops_incomplete_rows else []
    return [*data.required, *features]


def has_entangled_gaps(data: Data, column: str) -> bool:
    """Tell whether a derived column or a rule can be undefined because of how several of a row's values meet.

    `weight / height^2` cannot, since its height alone decides. `1 / (age - 77 * hiv)` can, and so can
    `sqrt((76.5 - age) * hiv)`, where one factor's 0 excuses the other's sign.
    """
    expression = _expression(data, column)
    if not expression:
        return False
    steps = expression.steps
    is_product: list[bool] = []  # Whether each step is a product of parts that each read one column.
    for step, columns in zip(steps, expression.columns_by_step, strict=True):
        is_root = step.operation == "sqrt" or (step.operation == "^" and step.values[0] % 1)
        if len(columns) > 1 and is_partial(step, steps) and (is_root or not is_product[step.inputs[-1]]):
            return True
        multiplies = step.operation in ("*", "/", "^") and all(is_product[own] for own in step.inputs)
        is_product.append(len(columns) < 2 or multiplies)
    return len(expression.columns) > 1 and column in data.declarations and not always_fits(data, column)


def chooses_across_columns(expression: Expression) -> bool:
    """Tell whether one column can decide if another's gap shows, as in `ifelse(hiv == 1, sqrt(76.5 - age), 0)`."""
    by_step = zip(expression.steps, expression.columns_by_step, strict=True)
    return any(step.operation in CHOICES and len(columns) > 1 for step, columns in by_step)


def _can_aim_gaps(data: Data, column: str) -> bool:
    if isinstance(data.label, SurvivalLabel) and column == data.label.start and is_derived(data, column):
        return True  # It is undefined if it is not before its stop.
    expression = _expression(data, column)
    return bool(expression and chooses_across_columns(expression)) or has_entangled_gaps(data, column)


def _has_floored_log(expression: Expression, published: Ranges) -> bool:
    """Tell whether the analyst can put a logarithm's argument below `LOG_FLOOR`, and so outside the inferred range."""
    steps = expression.steps
    intervals = step_intervals(expression, published)
    arguments = [step.inputs[0] for step in steps if step.operation == "log"]
    return any(intervals[place][0] <= 0 and not steps[place].column for place in arguments)


def _expression(data: Data, column: str) -> Expression | None:
    return data.expression_of(column) or data.rule_expressions.get(column)
