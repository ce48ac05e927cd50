"""Works out which of a party's rows a job without privacy would use, for the node's history of releases."""

from collections.abc import Sequence

import numpy as np

from mpc_service.common.home import Home
from mpc_service.contract.job.declarations import PARTY
from mpc_service.contract.levels import fold
from mpc_service.contract.members.signing import canonical, sha256
from mpc_service.contract.plan.plan import Plan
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
    return _row_sets(plan, home.card().name, table, fingerprint)


def _row_sets(plan: Plan, party: str, table: CheckedTable, snapshot: str) -> list[Selection]:
    """Return the rows that are used and, if the analyst can steer the holdout, its two sides."""
    data = plan.job.data
    own_columns = plan.columns_of(party)
    row_sets = [table.usable]
    sides = [table.usable & ~table.held, table.usable & table.held]
    rule = data.holdout_rule
    if rule and fold(rule.column) != PARTY and fold(rule.column) in map(fold, own_columns):
        row_sets += sides  # An empty side counts, or the wait for approval would tell one row from none.
    elif data.seed is not None and table.held.any():
        row_sets += [rows for rows in sides if rows.any()]
    columns = table.features | table.label | table.weights
    incomplete = [name for name in _dropping_columns(plan) if name in columns and columns[name].missing.any()]
    rules = _digest_of_rules(plan, own_columns, sorted(map(fold, incomplete)))
    return [Selection(snapshot, rules, rows) for rows in row_sets]


def contributed_selections(plan: Plan) -> list[Selection]:
    """Return all the contributed rows, since no party sees which a rule takes. Later uploads follow earlier ones."""
    if not plan.contributed or not is_remembered(plan):
        return []
    # A contributed value that its column does not list is a missing value too, so the declarations also pick rows.
    data = plan.job.data.model_dump(mode="json")
    features = data["features"] if data["incomplete"] == "drop" else None
    fixed_term = data["exposure"] or data.get("offset")
    rules = _digest_of_rules(plan, plan.job.data.columns, [data["label"], fixed_term, features])
    return [Selection(CONTRIBUTED + plan.job.data.dataset, rules, np.ones(plan.contributed.rows, bool))]


def _dropping_columns(plan: Plan) -> list[str]:
    """Return the columns in which a missing value drops the row."""
    data = plan.job.data
    columns = list(data.required)
    if data.incomplete == "drop" and data.features:
        columns.extend(data.features)
    return columns


def _digest_of_rules(plan: Plan, columns: list[str], dropping: Sequence[object]) -> str:
    """Hash all that the analyst can write to pick rows: by their values in `columns`, or by `dropping` missing ones."""
    data = plan.job.data
    own_columns = set(map(fold, columns))
    rules = [rule.model_dump() for rule in data.rules if fold(rule.column) in own_columns]
    features = dict(data.features or {}) | getattr(data.label, "strata", {})
    missing_codes = {}
    for name, feature in features.items():
        if codes := getattr(feature, "missing", []):
            missing_codes[name] = codes
    return sha256(canonical([rules, data.missing, missing_codes, dropping]))
