"""Exact statistics beside an outlier: each keeps its digits, or is null with the reason."""

import numpy as np
import pandas as pd
import pytest
from support.oracles import deal, statistics
from support.sweeps import slow_except

from mpc_service.contract.tasks.opening import reconstruct

ASKED = {
    "sum": {"kind": "sum", "column": "x", "by": "ward"},
    "mean": {"kind": "mean", "column": "x", "by": "ward"},
    "variance": {"kind": "variance", "column": "x", "by": "ward"},
    "correlation": {"kind": "correlation", "column": ["x", "z"], "by": "ward"},
}
NUMBERS = {"x": {"type": "number"}, "z": {"type": "number"}, "ward": {"type": "category"}}


def wards(outlier, rows=200):
    """Ward a is ordinary, b has the outlier, c is constant, and d is all 0."""
    random = np.random.default_rng(5)
    x = random.standard_normal(rows)
    table = pd.DataFrame({"id": range(rows), "x": x + 3, "z": x + random.standard_normal(rows)})
    table["ward"] = np.tile(list("aaabbbcd"), rows // 8)
    table.loc[table.ward == "c", "x"] = outlier / 7
    table.loc[table.ward == "d", "x"] = 0
    table.loc[3, "x"] = outlier
    return table


def run(cluster, table, split="rows", asked=ASKED):
    if split == "rows":
        return cluster.train(statistics(asked, features=NUMBERS), deal(table, 1, 1))[0]
    tables = [table[["id", "x"]], table[["id", "z", "ward"]]]
    return cluster.train(statistics(asked, features=NUMBERS, split="columns", id="id"), tables)[0]


CASES = [(split, outlier) for split in ("rows", "columns") for outlier in (9, 9_999, 999_999, 99_999_999)]


@pytest.mark.parametrize(("split", "outlier"), slow_except(CASES, ("rows", 999_999)))
def test_a_group_keeps_its_digits_beside_another_groups_outlier(clusters, split, outlier):
    table = wards(outlier)
    result = run(clusters(2), table, split)
    found = {name: statistic.value for name, statistic in result.statistics.items()}
    step = max(1e-10, 1e-10 * outlier)
    for ward in "ab":
        rows = table[table.ward == ward]
        assert found["mean"][ward] == pytest.approx(rows.x.mean(), abs=step)
        assert found["variance"][ward] == pytest.approx(rows.x.var(), rel=step / 2)
        assert found["correlation"][ward] == pytest.approx(rows.x.corr(rows.z), abs=max(1e-6, step / 10))
    assert (found["variance"]["c"], found["variance"]["d"]) == (0, 0)
    assert any("A variance of 0 in 'variance' means" in warning for warning in result.warnings)
    assert (found["correlation"]["c"], found["correlation"]["d"]) == (None, None)


def test_a_value_without_three_digits_is_null_with_the_reason(clusters):
    table = wards(1e13)
    result = run(clusters(2), table, asked=ASKED | {"median": {"kind": "quantiles", "column": "x", "at": [0.5]}})
    assert [result.statistics[name].value["a"] for name in ASKED] == [None] * 4
    assert result.statistics["median"].value == {"0.5": None}
    assert result.statistics["mean"].value["b"] == pytest.approx(table.x[table.ward == "b"].mean())
    for name in [*ASKED, "median"]:
        assert any(
            f"Values of {name!r} are null" in warning and "data.missing" in warning for warning in result.warnings
        )


@pytest.mark.slow
def test_a_small_groups_sum_keeps_its_digits_in_a_large_table(clusters):
    table = pd.DataFrame({"x": np.resize([2.05, 5.25], 20_000), "ward": ["a"] * 10 + ["b"] * 19_990})
    table.loc[99, "x"] = 999_999_999
    asked = {name: ASKED[name] for name in ("sum", "mean")}
    result, _ = clusters(2).train(statistics(asked), deal(table, 1, 1))
    assert [result.statistics[name].value["a"] for name in asked] == [36.5, 3.65]


@pytest.mark.slow
def test_the_opened_root_is_no_checksum_of_the_rows(clusters):
    """Exact sums of squares of the rounded values would tell apart sets of ages that have one mean and variance."""
    cluster = clusters(2)
    roots = []
    for ages in ([21, 25, 26, 41, 45, 46], [22, 23, 27, 42, 43, 47]):
        spec = statistics(
            {"v": {"kind": "variance", "column": "x"}}, features={"x": {"type": "number", "range": [0, 117]}}
        )
        cluster.forget()
        plan = cluster.plan(spec, deal(pd.DataFrame({"x": ages}), 1, 1))
        opened = reconstruct(plan, [outcome.share for outcome in cluster.attempt(plan)[:-1]])
        assert opened["statistic:0"].shape == (1, 3)
        roots.append(opened["statistic:0"][0, 2])
    assert roots[0] == pytest.approx(np.std(ages) * 6**0.5 / 58.5, abs=1e-10)
    assert roots[0] == pytest.approx(roots[1], abs=2.0**-36)
