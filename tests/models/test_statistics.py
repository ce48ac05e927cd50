"""Statistics against pandas: exact ones, their hidden cells, and the intervals of noisy ones."""

import numpy as np
import pandas as pd
import pytest
from support.oracles import deal, private, statistics
from support.studies import people
from support.sweeps import slow_except

from mpc_service.contract.tasks.opening import reconstruct
from mpc_service.contract.validation.draft import parse_job

TABLE = people(600)
FEATURES = {
    "weight": {"type": "number", "range": [40, 140], "bins": [70, 90.5]},
    "ward": {"type": "category", "values": list("abcd")},
}
KINDS = {
    "count": {"kind": "count"},
    "weighed": {"kind": "count", "column": "weight"},
    "sum": {"kind": "sum", "column": "weight"},
    "mean": {"kind": "mean", "column": "weight"},
    "variance": {"kind": "variance", "column": "weight"},
    "correlation": {"kind": "correlation", "column": ["age", "weight"]},
    "quantiles": {"kind": "quantiles", "column": "weight", "at": [0.1, 0.5, 0.975]},
    "bins": {"kind": "histogram", "column": "weight"},
    "outcomes": {"kind": "histogram", "column": "y"},
}
EVERYTHING = KINDS | {f"{name} by": asked | {"by": "ward"} for name, asked in KINDS.items()}
STUDY = {"features": FEATURES, "missing": ["x"], "where": [{"column": "age", "at_least": 25}]}


def by_pandas(table):
    bins = pd.cut(table.weight, [40, 70, 90.5, 140], right=False, labels=["[40,70)", "[70,90.5)", "[90.5,140)"])
    return {
        "count": len(table),
        "weighed": table.weight.count(),
        "sum": table.weight.sum(),
        "mean": table.weight.mean(),
        "variance": table.weight.var(),
        "correlation": table.age.corr(table.weight),
        "quantiles": table.weight.quantile([0.1, 0.5, 0.975]).rename(str).to_dict(),
        "bins": bins.value_counts().to_dict(),
        "outcomes": table.y.value_counts().rename(str).to_dict(),
    }


def expected(table):
    table = table[table.age >= 25]
    wards = {ward: by_pandas(rows) for ward, rows in table[table.ward != "x"].groupby("ward")}
    return flat(by_pandas(table) | {f"{name} by": {ward: own[name] for ward, own in wards.items()} for name in KINDS})


def flat(nested, path=()):
    if not isinstance(nested, dict):
        return {path: nested}
    return {key: value for name, inner in nested.items() for key, value in flat(inner, (*path, name)).items()}


def figures(result, field="value"):
    return flat({name: getattr(statistic, field) for name, statistic in result.statistics.items()})


SPLITS = {
    "rows": ({}, deal(TABLE, 3, 2, 1)),
    "columns": ({"split": "columns", "id": "id"}, [TABLE[["id", "age", "ward"]], TABLE[["id", "weight", "y"]][::-1]]),
}


@pytest.mark.parametrize("split", slow_except(SPLITS, "columns"))
def test_exact_statistics_are_those_of_the_pooled_table(clusters, split):
    data, tables = SPLITS[split]
    result, onnx = clusters(len(tables)).train(statistics(EVERYTHING, **STUDY, **data), tables)
    assert figures(result) == pytest.approx(expected(TABLE), rel=1e-9, abs=1e-6)
    assert result.statistics["sum"].value == TABLE.weight[TABLE.age >= 25].sum()
    assert (result.rows, result.privacy, onnx) == ((TABLE.age >= 25).sum(), None, b"")


@pytest.mark.slow
def test_quantiles_of_tied_and_far_values_and_of_groups_without_any(clusters):
    values = [-1e6, *[-2.5] * 9, 0, *[7] * 8, 1e6, *[3.25] * 5, np.nan]
    table = pd.DataFrame({"weight": values, "ward": [*"a" * 20, *"b" * 5, "c"]})
    at = [0.01, 0.25, 0.5, 0.99]
    spec = statistics(
        {"by": {"kind": "quantiles", "column": "weight", "at": at, "by": "ward"}},
        features={"weight": {"type": "number"}, "ward": FEATURES["ward"]},
    )
    found = clusters(2).train(spec, deal(table, 1, 1))[0].statistics["by"].value
    for ward in "ab":
        assert list(found[ward].values()) == pytest.approx(table.weight[table.ward == ward].quantile(at), abs=1e-3)
    assert {*found["c"].values(), *found["d"].values()} == {None}


@pytest.mark.parametrize("split", SPLITS)
def test_noisy_statistics_lie_in_their_intervals(clusters, split):
    data, tables = SPLITS[split]
    result, _ = clusters(len(tables)).train(private(statistics(EVERYTHING, **STUDY, **data), 50), tables)
    truth, values, ends = expected(TABLE), figures(result), figures(result, "interval")
    assert np.mean([ends[key][0] <= value <= ends[key][1] for key, value in truth.items()]) > 0.8
    assert values["mean",] == pytest.approx(truth["mean",], abs=2)
    assert values["count",] != truth["count",]
    assert (result.rows, result.data, result.privacy.epsilon, result.privacy.delta) == (None, None, 50, 0)


def test_small_cells_are_hidden_by_the_strictest_policy_and_are_not_in_the_shares(clusters):
    cluster = clusters(2)
    table = pd.DataFrame({"ward": ["a"] * 20 + ["b"] * 7 + ["c"] * 3, "pay": np.arange(30) * 1000.5})
    asked = {"wards": {"kind": "histogram", "column": "ward"}}
    asked |= {kind: {"kind": kind, "column": "pay", "by": "ward"} for kind in ("sum", "mean", "quantiles")}
    spec = statistics(asked, features={"ward": {"type": "category", "values": list("abc")}})
    result, _ = cluster.train(spec, [table[::2], table[1::2]])
    assert result.statistics["wards"].value == {"a": 20, "b": 7, "c": None}
    assert any("least_count are hidden" in warning for warning in result.warnings)

    cluster.homes[1].write("policy.yaml", b"auto_approve: all\nleast_count: 8")
    outcomes = cluster.attempt(plan := cluster.plan(spec, [table[::2], table[1::2]]))
    opened = reconstruct(plan, [outcome.share for outcome in outcomes[:-1]])
    assert opened["statistic:0"].tolist() == [[20, 0, 0]]
    assert all(opened[name][0].all() and not opened[name][1:].any() for name in ("statistic:1", "statistic:3"))
    cluster.assert_cost_is_quoted(plan)


def test_a_person_weighs_no_more_than_the_job_says(clusters):
    table = pd.DataFrame({"person": [*range(100), *[100] * 300], "a": [0] * 100 + [1] * 300})
    spec = private(statistics({"count": {"kind": "count"}, "sum": {"kind": "sum", "column": "a"}}), 50, unit="person")
    result, _ = clusters(2).train(spec, [table, table])
    assert figures(result) == pytest.approx({("count",): 220, ("sum",): 20}, abs=8)
    assert "one person together weigh at most 10" in result.warnings[-1]


def test_private_quantiles_of_tables_that_overlap_in_part(clusters):
    asked = {name: {"kind": "quantiles", "column": name} for name in ("age", "weight")}
    tables = [TABLE[["id", "age"]][:400], TABLE[["id", "weight"]][340:]]
    result, _ = clusters(2).train(private(statistics(asked, split="columns", id="id"), 50), tables)
    assert result.statistics["age"].value["0.5"] == pytest.approx(TABLE.age[340:400].median(), abs=15)


def test_the_four_hospitals(clusters, reference):
    spec = parse_job((reference / "jobs/heart-statistics.yaml").read_bytes(), False)
    paths = sorted((reference / "data/heart").glob("*.csv"))
    table, (result, _) = pd.concat(map(pd.read_csv, paths)), clusters(4).train(spec, paths)
    counts = table.cp.astype(int).value_counts().rename(str).to_dict()
    truth, ends = flat({"patients": 920, "mean_age": table.age.mean(), "pain": counts}), figures(result, "interval")
    assert truth.keys() == ends.keys()
    for key, value in figures(result).items():
        assert abs(value - truth[key]) < 3 * (ends[key][1] - ends[key][0]) < (15 if key == ("mean_age",) else 80)
