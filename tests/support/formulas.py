"""A table with many kinds of column, and plans and checked tables for jobs on it, without a cluster."""

import numpy as np
import pandas as pd

from mpc_service.common.reading.reader import read_source
from mpc_service.common.reading.settings import Settings
from mpc_service.contract.privacy.row_sets import terms_of
from parties.data.census import count_sets
from parties.data.checking import CheckedTable
from parties.data.draft import draft_schema
from parties.data.snapshot import Snapshot, serialise_snapshot
from support.cluster import plan_of


def patients(rows=400):
    """Row 0 is the only person over 75, and has `hiv`. `cost` has a heavy tail, and `chol` codes a gap as 0."""
    random = np.random.default_rng(3)
    admitted = pd.Timestamp("2019-11-01") + pd.to_timedelta(random.integers(0, 500, rows), "D")
    table = pd.DataFrame(
        {
            "id": [f"P{row:04}" for row in range(rows)],
            "age": random.integers(30, 75, rows),
            "sex": random.integers(2, size=rows),
            "hiv": random.integers(2, size=rows),
            "cp": random.integers(1, 5, rows),
            "ward": random.choice(["east", "icu", "west"], rows),
            "weight": random.normal(78, 12, rows).round(1),
            "body height": random.normal(1.72, 0.09, rows).round(2),
            "cost": np.exp(random.normal(5, 1, rows)).round(2),
            "chol": np.where(np.arange(rows) % 20 == 7, 0, random.normal(230, 40, rows).round()),
            "admitted": admitted.strftime("%Y-%m-%d"),
            "left": (admitted + pd.to_timedelta(random.integers(1, 60, rows), "D")).strftime("%Y-%m-%d"),
        }
    )
    table.loc[0, ["age", "hiv"]] = 77, 1
    risk = (table.age - 52) / 15 + table.sex * (table.cp == 2) - (table.ward == "icu") + random.logistic(size=rows)
    return table.assign(num=np.digitize(risk, [0, 1, 2]), visits=random.poisson(table.cost**0.5 / 4))


def regression(formula, kind="logistic", **data):
    return {"formula": formula, "model": {"kind": kind}, "data": {"holdout": 0, "incomplete": "drop", **data}}


class Owners:
    """The owners of some tables, which are called site0, site1 and so on."""

    def __init__(self, folder, tables):
        self.snapshots = {}
        for rank, table in enumerate(tables):
            table.to_csv(path := folder / f"site{rank}.csv", index=False)
            source = read_source(Settings(file=path))
            path.with_suffix(".arrow").write_bytes(b"".join(serialise_snapshot(source)))
            snapshot = Snapshot(path.with_suffix(".arrow"), draft_schema(source), None, folder / "cache")
            self.snapshots[f"site{rank}"] = snapshot
        self.schemas = {party: snapshot.published for party, snapshot in self.snapshots.items()}

    def plan(self, spec, **keys):
        return plan_of(spec, {party: {"data": schema} for party, schema in self.schemas.items()}, **keys)

    def checked(self, plan, party="site0", enforced_count=0):
        return CheckedTable(plan, party, self.snapshots[party], "secret", None, enforced_count)


def small_sets(owners, spec):
    """The terms with a set that the threshold rule refuses, as `check_row_sets` decides that on shares."""
    plan = owners.plan(spec)
    terms = terms_of(plan)
    tables = [owners.checked(plan, party, 5) for party in owners.snapshots]
    counts = zip(*(count_sets(plan, table, terms, table.usable) for table in tables), strict=True)
    refused = set()
    for term, (offered, used) in zip(terms, map(sum, counts), strict=True):
        if ((used < 5) & (offered * ~term.ruled_out + used + term.must_be_filled > 0)).any():
            refused.add(term.name)
    return refused
