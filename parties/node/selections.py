"""Works out which of a party's rows a job without privacy would use, for the node's history of releases."""

from collections.abc import Sequence

import numpy as np

from mpc_service.common.home import Home
from mpc_service.contract.job.data_section import Data
from mpc_service.contract.job.declarations import PARTY
from mpc_service.contract.job.expressions.expression import Expression
from mpc_service.contract.levels import fold
from mpc_service.contract.members.signing import canonical, sha256
from mpc_service.contract.plan.changes import can_be_undefined
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.privacy.aimed_counts import CHOICES, dropping_columns
from parties.data.checking import CheckedTable
from parties.data.fingerprints import row_fingerprints
from parties.data.snapshot import Snapshot
from parties.node.database import transaction
from parties.node.history import CONTRIBUTED, History, Selection, is_remembered


def own_selections(
    home: Home, plan: Plan, table: CheckedTable, snapshot: Snapshot, fingerprint: str
) -> list[Selection]:
    """Return the sets of its own rows that a job would use, and store the row fingerprints of a new snapshot."""
    if not is_remembered(plan):
        return []
    with transaction(home, writes=False) as database:
        is_known = History(database).knows(fingerprint)
    if not is_known:
        fingerprints = row_fingerprints(snapshot)
        with transaction(home) as database:
            History(database).note_snapshot(fingerprint, fingerprints)
    return _row_sets(plan, home.card().name, table, fingerprint, PARTY in snapshot)


def _row_sets(plan: Plan, party: str, table: CheckedTable, snapshot: str, has_party_column: bool) -> list[Selection]:
    """Return the rows that are used and, if the analyst can steer the holdout, its two sides."""
    data = plan.job.data
    own_columns = plan.columns_of(party)
    row_sets = [table.usable]
    sides = [table.usable & ~table.held, table.usable & table.held]
    rule = data.holdout_rule
    alike_in_all_rows = set() if has_party_column else {PARTY}
    if rule and (set(map(fold, data.columns_of_rule(rule))) - alike_in_all_rows) & set(map(fold, own_columns)):
        row_sets += sides  # An empty side counts, or the wait for approval would tell one row from none.
    elif data.seed is not None and table.held.any():
        row_sets += [rows for rows in sides if rows.any()]
    dropping = _reasons_to_drop(plan, table)
    if plan.propensity and table.propensity:
        dropping = sorted({*dropping, *_reasons_to_drop(plan.propensity, table.propensity)})
    rules = _digest_of_rules(plan, own_columns, dropping)
    return [Selection(snapshot, rules, rows) for rows in row_sets]


def contributed_selections(plan: Plan) -> list[Selection]:
    """Return all the contributed rows, since no party sees which a rule takes. Later uploads follow earlier ones."""
    if not plan.contributed or not is_remembered(plan):
        return []
    # A contributed value that its column does not list is a missing value too, so the declarations also pick rows.
    data = plan.job.data.model_dump(mode="json")
    features = data["features"] if plan.job.drops_incomplete_rows else None
    fixed_term = data["exposure"] or data.get("offset")
    rules = _digest_of_rules(plan, plan.job.data.columns, [data["label"], fixed_term, features])
    return [Selection(CONTRIBUTED + plan.job.data.dataset, rules, np.ones(plan.contributed.rows, bool))]


def _reasons_to_drop(plan: Plan, table: CheckedTable) -> list[str]:
    """Name the raw columns whose gaps drop rows here, and the derived ones that the analyst could leave gaps in.

    Those are named whether or not they have a gap, or the wait for approval would tell one row from none.
    """
    data = plan.job.data
    columns = table.features | table.label | table.weights
    undefined = can_be_undefined(data)
    reasons = set()
    for name in dropping_columns(plan):
        if name not in columns:
            continue
        expression = data.expression_of(name)
        if name in undefined or (expression and _chooses_gaps(expression)):
            label = data.label.model_dump() if data.label and name in data.labels else None
            reasons.add(repr([_meaning(data, name), getattr((data.features or {}).get(name), "values", None), label]))
        elif columns[name].missing.any():
            reasons.update(map(fold, data.raw_columns([name])))
    return sorted(reasons)


def _chooses_gaps(expression: Expression) -> bool:
    """Tell whether an expression can be missing other than exactly where one of its columns is."""
    is_choice = any(step.operation in (*CHOICES, "is_missing", "blank") for step in expression.steps)
    return expression.has_null or (is_choice and len(expression.columns) > 1)


def _meaning(data: Data, name: str) -> str:
    """Spell out a column or an expression of `where`, so that no change to a derived column in it goes unseen."""
    expression = data.rule_expressions.get(name) or data.expression_of(name)
    return repr([expression.steps, expression.levels]) if expression else fold(name)


def _digest_of_rules(plan: Plan, columns: list[str], dropping: Sequence[object]) -> str:
    """Hash all that the analyst can write to pick rows: by their values in `columns`, or by `dropping` missing ones."""
    data = plan.job.data
    own_columns = set(map(fold, columns))
    rules: list[object] = []
    ruled_columns: set[str] = set()
    for rule in filter(None, [*data.where, data.holdout_rule]):
        if fold(data.columns_of_rule(rule)[0]) not in own_columns:
            continue
        ruled_columns.update(map(fold, data.columns_of_rule(rule)))
        if isinstance(rule, str):
            rules.append(_meaning(data, rule))
        elif data.expression_of(rule.column):
            rules.append(rule.model_dump() | {"column": _meaning(data, rule.column)})
        else:
            rules.append(rule.model_dump())
    for column in sorted(own_columns):
        if data.is_verbatim(column) and (column in ruled_columns or data.missing_codes(column)):
            rules.append({"verbatim": column})  # This decides which cells equal a rule's value or a code.
    if plan.matches_ids:  # That picks rows which no owner can see. Under `distinct`, so does the parties' order.
        parties = plan.sources if data.distinct else sorted(plan.sources)
        rules.append([sorted(map(fold, data.matched_columns)), data.is_approximate, data.matching.agree, parties])
    features = dict(data.features or {}) | getattr(data.label, "strata", {})
    operands = dict(data.operands or {})
    if plan.propensity_job:
        features |= {f"{name} in weights": own for name, own in (plan.propensity_job.data.features or {}).items()}
        operands |= {f"{name} in weights": own for name, own in (plan.propensity_job.data.operands or {}).items()}
    missing_codes = {}
    for name, feature in features.items():
        if codes := getattr(feature, "missing", []):
            missing_codes[name] = codes
    for name, operand in operands.items():
        if operand.missing:
            missing_codes[name] = [*missing_codes.get(name, []), *operand.missing]
    return sha256(canonical([rules, data.missing, missing_codes, dropping]))
