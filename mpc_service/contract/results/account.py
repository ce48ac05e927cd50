"""The account of what a job did to the owners' values: a count for each column and change, and the warnings."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from mpc_service.contract.job.resolved import ResolvedCategory, ResolvedNumber, ResolvedSurvivalLabel
from mpc_service.contract.models.cards import Opened
from mpc_service.contract.plan.changes import Change, changes_of, counted_changes
from mpc_service.contract.plan.outputs import CHANGES
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.privacy.disclosure_limits import CHANGE_BANDS, HIDDEN
from mpc_service.contract.results.result import ChangedValues, Result

# A change to this percentage of a column's values is a warning. Clamping always is, since it alters the very values
# that weigh most in an estimate.
_MATERIAL_PERCENT = CHANGE_BANDS[0]


def add_account(result: Result, plan: Plan, opened: Opened) -> None:
    """Add the counts of changed values, and a warning for each kind of change that can move an estimate."""
    if plan.format < 5 or not plan.job.describes_rows:
        return
    result.warnings += _cut_texts(plan)
    if plan.job.privacy:
        uncounted = "Under privacy they are not counted, and there may be none."
        possible = {change: "" for change in changes_of(plan) if change.kind != "rounded"}
        result.warnings += [f"{what} {uncounted} {remedy}" for what, remedy in described(plan, possible)]
        return

    training_rows, held_out_rows = map(int, opened["tallies"][:2])
    if not training_rows:  # The rows of a job of statistics are too few to be counted.
        return
    result.changes, warnings = read_changes(plan, opened[CHANGES], (training_rows, held_out_rows))
    result.warnings += warnings


def read_changes(plan: Plan, counts: np.ndarray, rows: tuple[int, int]) -> tuple[list[ChangedValues], list[str]]:
    """Read the opened counts of the training and the held-out `rows`, and give the warnings that they call for."""
    training = _entries(plan, counts[0], rows[0], held_out=False)
    holdout = _entries(plan, counts[1], rows[1], held_out=True)
    material = {change: entry.amount for change, entry in training.items() if _is_material(entry)}
    for change, entry in holdout.items():
        if _is_material(entry) and change not in material:
            material[change] = f"in the holdout, {entry.amount}"
    warnings = [f"{what} {remedy}" for what, remedy in described(plan, material)]
    return [*training.values(), *holdout.values()], warnings


def last_bin_note(labels: dict[str, str]) -> list[str]:
    """Warn a program's author that the key of a last bin is not its true name, if there are such `labels`."""
    for key, label in labels.items():
        return [f"A last bin includes its upper edge. In JSON, CSV and DataFrames, {label} keeps the key {key}."]
    return []


def _entries(plan: Plan, counts: np.ndarray, rows: int, held_out: bool) -> dict[Change, ChangedValues]:
    """Read the opened counts of one part of the rows, and leave out those that are 0."""
    entries = {}
    edges = [0, *CHANGE_BANDS, 100]
    for change, count in zip(counted_changes(plan), map(int, counts), strict=True):
        if not count or not rows or (held_out and change.kind == "undefined"):
            continue
        band = HIDDEN - 1 - count
        entries[change] = ChangedValues(
            column=change.column,
            change=change.kind,
            held_out=held_out,
            values=count if count > 0 else None,
            of=rows * change.width,
            percent=(edges[band], edges[band + 1]) if band >= 0 else None,
        )
    return entries


def _is_material(entry: ChangedValues) -> bool:
    least_percent = entry.percent[0] if entry.percent else 100 * (entry.values or 0) / entry.of
    return entry.change in ("clamped", "undefined") or least_percent >= _MATERIAL_PERCENT


def _cut_texts(plan: Plan) -> Iterator[str]:
    for name, feature in plan.job.data.embedded.items():
        if feature.type == "text":
            yield f"The encoder reads only the start of a long text in {name!r}, some hundreds of words at most."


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
    if change.kind == "undefined":
        method = (
            "Derived values that were undefined, as after a division by zero or the logarithm of 0, or that did not "
            "fit their declaration, were taken as missing"
        )
        return method, "Leave such rows out with an earlier rule in data.where, or give them a value with ifelse()."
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
    if plan.job.imputes_multiply:
        return "Missing values were imputed several times, from rows of the same site"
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
