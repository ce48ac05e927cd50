"""Describes the `data` section of a job for an owner: its columns, its expressions, and the rules that pick rows."""

from mpc_service.contract.errors import required
from mpc_service.contract.job.declarations import (
    ArrayFeature,
    BinaryLabel,
    CategoryFeature,
    CategoryLabel,
    EmbeddedFeature,
    Feature,
    Label,
    NumberFeature,
    Prompt,
    SurvivalLabel,
    TextLabel,
)
from mpc_service.contract.job.design import level_name
from mpc_service.contract.job.rule_texts import rule_condition, rule_text
from mpc_service.contract.levels import fold
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.results.linkage import rule_of
from mpc_service.contract.tasks.opening import matchers_of


def column_lines(plan: Plan) -> list[str]:
    """Say what each column that the job uses is for, and how it is declared."""
    data = plan.job.data
    lines = []
    if data.label:
        lines.append(f"{_named(plan, data.label.column)}, which the model predicts: {_declaration(data.label)}")
    if isinstance(data.label, SurvivalLabel):
        lines.append(f"{_named(plan, data.label.event)}: the event, {_classes(data.label)}")
        if data.label.start:
            lines.append(f"{_named(plan, data.label.start)}: the time after which a row is at risk")
    for name, feature in (data.features or {}).items():
        lines.append(f"{_named(plan, name)}: {_declaration(feature)}")
    for left, right in data.interactions:
        lines.append(f"{left} times {right}")
    for role, given in data.numbers_by_role.items():
        low, high = required(given.range)
        lines.append(f"{_named(plan, given.column)}: the {role}, from {low:g} to {high:g}")
    for name in data.verbatim or []:
        lines.append(f"{name}: codes, which are compared as they are written, with any leading zeros")
    if data.group:
        lines.append(f"{_named(plan, data.group)}: names the rows that belong together")
    if keys := ", ".join(data.distinct or data.keys):
        use = "finds people who are at several parties" if data.distinct else "links the parties' rows"
        lines.append(f"{keys}: {use}. Hashes of it go to {matchers_of(plan)}, without their key")
    if data.is_approximate:
        lines.append(f"Two rows match if {rule_of(data)}")
    if isinstance(data.label, SurvivalLabel):
        for name, stratum in data.label.strata.items():
            lines.append(f"{_named(plan, name)}: strata, {_declaration(stratum)}")
    return lines


def derivation_lines(plan: Plan) -> list[str]:
    """Say how each derived column that the job uses is worked out, and which raw columns all its expressions read."""
    data = plan.job.data
    nested = [name for expression in data.expressions for name, _ in expression.derived]
    used = set(map(fold, [*data.derived_columns, *nested]))
    lines = [f"{name} is derived as {rule_text(text)}" for name, text in data.definitions if fold(name) in used]
    if read := data.raw_columns(name for expression in data.expressions for name in expression.columns):
        lines.append(f"The expressions read these columns: {', '.join(_named(plan, name) for name in read)}")
    for name, operand in (data.operands or {}).items():
        if operand.missing:
            lines.append(f"{name}: {', '.join(map(level_name, operand.missing))} counts as missing")
    return lines


def rule_lines(plan: Plan) -> list[str]:
    """Say which rows the job's rules let in, and which they hold out."""
    data = plan.job.data
    lines = []
    for rule in data.where:
        if isinstance(rule, str):
            lines.append(f"Only rows where this holds are used: {rule_text(rule)}")
        else:
            lines.append(f"{_named(plan, rule.column)}: only rows where it is {rule_condition(rule)} are used")
    if holdout := data.holdout_rule:
        lines.append(f"{_named(plan, holdout.column)}: rows where it is {rule_condition(holdout)} are held out")
    return lines


def _named(plan: Plan, column: str) -> str:
    """Return a column's name with, under a vertical split, the party that owns it."""
    return f"{column} of {plan.owner(column)}" if fold(column) in plan.owners else column


def _classes(label: BinaryLabel | SurvivalLabel) -> str:
    return " against ".join(", ".join(map(level_name, values)) for values in (label.positive, label.negative))


def _declaration(column: Feature | Label) -> str:
    """Put a column's declaration in words: its type, its range or levels, and its codes for a missing value."""
    if isinstance(column, BinaryLabel):
        return _classes(column)
    if isinstance(column, Prompt):
        return "the prompt, which the model reads"
    if isinstance(column, TextLabel):
        return "the assistant's messages in a chat" if column.type == "chat" else "a text"
    if isinstance(column, EmbeddedFeature):
        return f"{column.type}, which its owner embeds with the public encoder {column.encoder} ({column.digest})"
    codes = getattr(column, "missing", [])
    missing = f"; {', '.join(map(level_name, codes))} counts as missing" if codes else ""
    if isinstance(column, CategoryFeature | CategoryLabel):
        other = ", or any other" if isinstance(column, CategoryFeature) and column.other else ""
        return f"one of {', '.join(map(level_name, required(column.values)))}{other}{missing}"
    what = f"an array of shape {column.shape}" if isinstance(column, ArrayFeature) else "a number"
    form = ""
    if isinstance(column, NumberFeature) and column.bins:
        form = f", in bins cut at {', '.join(map(level_name, column.bins))}"
    elif isinstance(column, NumberFeature) and column.transform:
        form = ", as its logarithm"
    if isinstance(column, SurvivalLabel):
        what = "a time"
        form = f", in steps of {column.step:g}" if column.step else ", exact"
    low, high = required(column.range)
    return f"{what} from {low:g} to {high:g}{form}{missing}"
