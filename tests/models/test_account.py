"""What a result says was done to the owners' values, and what the disclosure limits hide of that."""

from unittest import mock

import numpy as np
import pandas as pd
import pytest
from support.disclosure import LAYOUTS, ONE_EPOCH, ROWS, TABLE, changed, run, spread
from support.oracles import NUMBER, deal, job, private, statistics
from support.owners import policy
from support.sweeps import slow_except

from mpc_service.contract.plan.changes import changes_of, counted_changes
from mpc_service.contract.tasks.opening import reconstruct
from parties.data.checking import CheckedTable
from parties.node.vault import Vault

FEATURES = {
    "x": {"type": "number", "range": [-1.5, 1.5]},
    "age": {"type": "number", "range": [0, 120]},
    "ward": {"type": "category", "values": ["a", "b"], "other": True},
}
AGE = {"age": FEATURES["age"]}


def counts_in(result, held_out=False):
    entries = [entry for entry in result.changes if entry.held_out == held_out]
    return {(entry.column, entry.change): entry.percent or entry.values for entry in entries}


def warning_with(result, words):
    (found,) = [warning for warning in result.warnings if words in warning]
    return found


@pytest.mark.parametrize("layout", slow_except(LAYOUTS, "rows"))
def test_each_change_is_counted_by_column_and_a_large_one_names_its_key(clusters, layout):
    table = changed(range(0, ROWS, 3), age=np.nan)
    table.loc[1:7, "x"] = np.nan
    spec = job("logistic", features=FEATURES, holdout={"column": "weeks", "at_least": 30})
    result = run(clusters(2), spec, table, layout)
    fitted = table[table.weeks < 30]
    assert counts_in(result) == {
        ("x", "imputed"): fitted.x.isna().sum(),
        ("x", "clamped"): (fitted.x.abs() > 1.5).sum(),
        ("age", "imputed"): fitted.age.isna().sum(),
        ("ward", "merged"): (fitted.ward == "c").sum(),
    }
    imputed = warning_with(result, "imputed with the mean")
    assert f"'age' ({fitted.age.isna().sum()} of {len(fitted)}" in imputed
    assert "data.incomplete: drop" in imputed
    assert "'x'" not in imputed
    assert "data.features.COLUMN.range" in warning_with(result, "clamped to it, in 'x'")
    assert counts_in(result, held_out=True)["ward", "merged"] == (table.ward[table.weeks >= 30] == "c").sum()

    assert (result.model.rows, result.model.events, result.rows) == (len(fitted), fitted.y.sum(), ROWS)


@pytest.mark.slow
def test_levels_that_the_schemas_do_not_publish_are_merged_with_a_warning(clusters):
    random = np.random.default_rng(0)
    levels = random.integers(50, size=400)
    table = pd.DataFrame({"clinic": [f"c{level}" for level in levels], "x": levels / 10 + random.normal(size=400)})
    table["y"] = table.x + levels / 5 + random.normal(size=400)
    plan = clusters(2).plan(job("linear", training=ONE_EPOCH), deal(table, 1, 1))
    merged = (~table.clinic.isin(plan.job.data.features["clinic"].values)).sum()
    warning = warning_with(clusters(2).run(plan)[0], "merged into the level (other)")
    assert merged > 50
    assert f"'clinic' ({merged} of 400" in warning
    assert "data.features.COLUMN.values" in warning


def test_enforced_limits_leave_bands_from_which_no_single_row_follows(clusters):
    """Exact counts of 20 missing and 219 clamped ages would leave one person of 240 within the range."""
    cluster = clusters(2)
    table = changed(range(21, ROWS), age=np.resize([-5, 500], ROWS - 21))
    table.loc[:19, "age"] = np.nan
    table.loc[[30, 200], "x"] = np.nan
    features = AGE | {"x": {"type": "number", "range": [-9, 9]}}
    asked = {name: {"kind": "mean", "column": name} for name in features}
    with policy(cluster):
        result = run(cluster, statistics(asked, features=features), table)
    assert counts_in(result) == {("age", "omitted"): (5, 10), ("age", "clamped"): (90, 100), ("x", "omitted"): None}
    assert "'age' (5 to 10% of 240)" in warning_with(result, "left out of the statistics")


@pytest.mark.slow
def test_what_was_done_to_the_holdout_alone_is_a_warning_too(clusters):
    table = changed(range(180, ROWS), age=np.nan, weeks=99)
    spec = job("logistic", features=AGE, holdout={"column": "weeks", "at_least": 99})
    with policy(clusters(2)):
        result = run(clusters(2), spec, table)
    assert (counts_in(result), result.data.imputed_cells) == ({("age", "imputed"): None}, 60)
    assert "'age' (in the holdout, 90 to 100% of 60)" in warning_with(result, "imputed with the mean")


def test_a_statistic_hides_a_small_count_in_the_shares_too(clusters):
    cluster = clusters(2)
    spec = statistics({"mean": {"kind": "mean", "column": "age"}}, features=AGE)
    plan = cluster.plan(spec, deal(changed(spread(2), age=500), 1, 1))
    result, _ = cluster.run(plan)
    assert counts_in(result) == {("age", "clamped"): None}
    assert 2 not in reconstruct(plan, cluster.shares)["changes"]


def test_a_private_job_names_what_it_may_have_changed_and_counts_nothing(clusters):
    spec = private(statistics({"mean": {"kind": "mean", "column": "age"}}, features=AGE))
    plan = clusters(2).plan(spec, deal(changed(spread(30), age=np.nan), 1, 1))
    result, _ = clusters(2).run(plan)
    assert "not counted" in warning_with(result, "were clamped to it, in 'age'")
    assert (result.changes, counted_changes(plan)) == (None, [])
    assert "not counted" in warning_with(
        result, "Missing values were left out of the statistics that use them, in 'age'"
    )


def test_a_node_makes_no_change_that_the_account_lacks(clusters):
    cluster = clusters(2)
    plan = cluster.plan(job("linear", NUMBER, features=FEATURES), deal(TABLE, 1, 1))
    vault = Vault(cluster.homes[0])
    snapshot = vault.read(plan.job.data.dataset, vault.fingerprint(plan.job.data.dataset))
    without_merging = [change for change in changes_of(plan) if change.kind != "merged"]
    with (
        mock.patch("parties.data.checking.changes_of", lambda _: without_merging),
        pytest.raises(RuntimeError, match=r"does not account for: \[\('ward', 'merged'\)\]"),
    ):
        CheckedTable(plan, "site0", snapshot, "", None)
