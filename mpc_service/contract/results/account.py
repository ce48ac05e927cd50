"""The account of what a job did to the owners' values: a count for each column and change, and the warnings."""

from collections import defaultdict
from collections.abc import Iterator

from mpc_service.contract.job.resolved import ResolvedCategory, ResolvedNumber, ResolvedSurvivalLabel
from mpc_service.contract.models.cards import TALLIES, Opened
from mpc_service.contract.plan.changes import Change, changes_of, counted_changes
from mpc_service.contract.plan.outputs import CHANGES
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.privacy.disclosure_limits import HIDDEN, NEARLY_ALL
from mpc_service.contract.results.result import ChangedValues, Result

# A change to this fraction of a column's values is a warning. Clamping always is, since it alters the very values that
# weigh most in an estimate.
_MATERIAL_FRACTION = 0.05


def add_account(result: Result, plan: Plan, opened: Opened) -> None:
    """Add the counts of changed values, and a warning for each kind of change that can move an estimate."""
    if plan.format < 5 or not plan.job.describes_rows:
        return
    if plan.job.privacy:
        uncounted = "Under privacy they are not counted, and there may be none."
        result.warnings += [f"{what} {uncounted} {remedy}" for what, remedy in described(plan, _uncounted(plan))]
        return

    tallies = dict(zip(TALLIES, map(int, opened["tallies"]), strict=True))
    if not tallies["training"]:  # The rows of a job of statistics are too few to be counted.
        return
    counts = dict(zip(counted_changes(plan), map(int, opened[CHANGES]), strict=True))
    result.changes = []
    material = {}
    for change, count in counts.items():
        if not count:
            continue
        entry = _entry(change, count, tallies["training"])
        result.changes.append(entry)
        if change.kind == "clamped" or count == NEARLY_ALL or count >= _MATERIAL_FRACTION * entry.of:
            material[change] = entry.amount
    result.warnings += [f"{what} {remedy}" for what, remedy in described(plan, material)]
    if plan.job.data.holdout:
        result.warnings += _holdout_warning(counts, tallies["clamped"])


def last_bin_note(labels: dict[str, str]) -> list[str]:
    """Warn a program's author that the key of a last bin is not its true name, if there are such `labels`."""
    for key, label in labels.items():
        return [f"A last bin includes its upper edge. In JSON, CSV and DataFrames, {label} keeps the key {key}."]
    return []


def _entry(change: Change, count: int, rows: int) -> ChangedValues:
    entry = ChangedValues(column=change.column, change=change.kind, values=count, of=rows * change.width)
    if count in (HIDDEN, NEARLY_ALL):
        entry.values = None
        entry.hidden = "few or none" if count == HIDDEN else "all or nearly all"
    return entry


def _uncounted(plan: Plan) -> dict[Change, str]:
    """Give the changes that a private job makes to any such values. Its declared ranges clamp by design."""
    return {change: "" for change in changes_of(plan) if change.kind in ("imputed", "omitted", "merged")}


def _holdout_warning(counts: dict[Change, int], clamped: int) -> Iterator[str]:
    """Warn of clamped values in the holdout, which the total has and the counts by column do not."""
    by_column = [count for change, count in counts.items() if change.kind == "clamped"]
    if clamped == HIDDEN:
        yield "Held-out values that lay outside their columns' ranges, if any did, were clamped too."
    elif held_out := clamped - sum(by_column):
        yield f"{held_out:,} held-out values lay outside their columns' ranges, and were clamped before scoring."


def described(plan: Plan, amounts: dict[Change, str], most_columns: int = 12) -> Iterator[tuple[str, str]]:
    """Give two sentences for each method: which columns it touched and how much of each, and how to avoid it."""
    by_method: dict[tuple[str, str], list[str]] = defaultdict(list)
    for change, amount in amounts.items():
        named = f"{change.column!r} ({amount})" if amount else repr(change.column)
        by_method[_method(plan, change)].append(named)
    for (method, remedy), columns in by_method.items():
        listed = ", ".join(columns[:most_columns])
        if len(columns) > most_columns:
            listed += f" and {len(columns) - most_columns:,} more"
        if plan.stored and not plan.model.is_baseline:
            remedy = "The stored model fixes that, so check that these columns have its codes and units."
        yield f"{method}, in {listed}.", remedy


def _method(plan: Plan, change: Change) -> tuple[str, str]:
    """Say what a change does to a value, as the start of a sentence, and how a job can avoid it."""
    data = plan.job.data
    is_time = isinstance(data.label, ResolvedSurvivalLabel) and change.column == data.label.column
    if change.kind == "imputed":
        remedy = "Set data.incomplete: drop to leave such rows out, or leave out the column."
        return _imputation(plan, change.column), remedy
    if change.kind == "omitted":
        method = "Missing values were left out of the statistics that use them"
        return method, "Set data.incomplete: drop to have all statistics describe the same rows."
    if change.kind == "merged":
        key = "data.label.strata" if change.column in data.labels else "data.features"
        method = "Values that the job does not list were merged into the level (other)"
        return method, f"The schemas publish no rare value, so list every level as {key}.COLUMN.values."
    if change.kind == "rounded" and is_time:
        return "Times were rounded up to the step", "Shorten data.label.step or, for exact times, leave it out."
    if change.kind == "rounded":
        method = "Values that are tiny beside their column's range were rounded to under three digits"
        return method, "List an absurd value under data.missing, and narrow data.features.COLUMN.range."
    if is_time:
        return "Times outside the range were clamped, and later ones censored at its end", "Widen data.label.range."
    return "Values outside the range were clamped to it", f"Widen {_range_key(plan, change.column)}, or correct them."


def _imputation(plan: Plan, column: str) -> str:
    feature = plan.job.encoded_features[column]
    if isinstance(feature, ResolvedCategory) or (isinstance(feature, ResolvedNumber) and feature.bins):
        if plan.stored:
            return "Missing values were given the level (missing) or, if training saw none, the mean of each level"
        return "Missing values were given a level of their own, (missing)"
    if plan.model.kind.keeps_missing_values:
        return "Missing values were sent to one side of each split"
    return "Missing values were imputed with the mean of the training rows"


def _range_key(plan: Plan, column: str) -> str:
    data = plan.job.data
    for role, given in data.numbers_by_role.items():
        if given.column == column:
            return f"data.{role}.range"
    return "data.label.range" if column in data.labels else "data.features.COLUMN.range"
