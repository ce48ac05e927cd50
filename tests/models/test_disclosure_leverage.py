"""No result lets a fit isolate one row: the limits on leverage, on rows for each parameter, and on width."""

import numpy as np
import pandas as pd
import pytest
from support.disclosure import (
    LAYOUTS,
    ONE_EPOCH,
    QUESTIONS,
    ROWS,
    SURVIVAL,
    TABLE,
    X,
    changed,
    hidden_levels,
    leverages,
    limit_in,
    run,
)
from support.oracles import deal, job, statistics
from support.owners import refusal_of, result_of, run_approved
from support.sweeps import slow_except, slow_off_diagonal

from mpc_service.contract.errors import InputError
from mpc_service.contract.tasks.opening import reconstruct

REGRESSIONS = {
    "plain": job("linear", features={"age": QUESTIONS["age"]} | X),
    "penalised": job("linear", model={"l2": 1e6}, features={"age": QUESTIONS["age"]} | X),
    "by descent": job("logistic", training=ONE_EPOCH, features={"age": QUESTIONS["age"]} | X),
}


@pytest.mark.parametrize(("name", "layout"), slow_off_diagonal(REGRESSIONS, LAYOUTS))
def test_the_limit_on_leverage_turns_where_statsmodels_says(enforcing, name, layout):
    spec = REGRESSIONS[name]
    passing, failing = (changed([ROWS - 7], x=outlier) for outlier in (44, 49))
    assert 0.885 < leverages(passing, ["age", "x"]).max() < 0.9 < leverages(failing, ["age", "x"]).max() < 0.915
    assert run(enforcing, spec, passing, layout).disclosure.breaches == []
    assert limit_in(refusal_of(run, enforcing, spec, failing, layout)) == ("leverage", "x")


@pytest.mark.parametrize("kind", ["linear", "cox"])
def test_two_columns_that_differ_in_one_row_are_withheld(enforcing, kind):
    table = TABLE.assign(twin=TABLE.age + (TABLE.id == 200))
    features = {name: {"type": "number"} for name in ("age", "twin", "x")}
    spec = job(kind, SURVIVAL if kind == "cox" else None, features=features)
    assert limit_in(refusal_of(run, enforcing, spec, table)) == ("leverage", "twin")


@pytest.mark.parametrize("layout", slow_except(LAYOUTS, "rows"))
def test_the_mean_of_an_interaction_isolates_no_row_in_a_network_either(enforcing, layout):
    spec = job("mlp", training=ONE_EPOCH, features={"age": QUESTIONS["age"]} | X, interactions=[["age", "x"]])
    assert run(enforcing, spec, layout=layout).disclosure.breaches == []
    table = TABLE.assign(age=50 + 27 * (TABLE.id == 200))
    assert limit_in(refusal_of(run, enforcing, spec, table, layout)) == ("leverage", "age:x")


def test_nor_when_an_array_comes_before_its_columns(enforcing):
    features = {"scan": {"type": "array", "shape": [3], "range": [0, 1]}, "age": QUESTIONS["age"]} | X
    spec = job("mlp", training=ONE_EPOCH, features=features, interactions=[["age", "x"]])
    columns = {"scan": np.random.default_rng(0).random((ROWS, 3)), "x": TABLE.x.to_numpy(), "y": TABLE.y.to_numpy()}
    tables = [columns | {"age": np.full(ROWS, 50)}, columns | {"age": 50 + 27 * (np.arange(ROWS) == 0)}]
    assert limit_in(refusal_of(result_of, enforcing, spec, tables)) == ("leverage", "age:x")


@pytest.mark.parametrize(("sign", "layout"), slow_off_diagonal([-1, 1], LAYOUTS))
def test_a_correlation_is_hidden_at_the_leverage_that_statsmodels_gives(enforcing, layout, sign):
    asked = {"it": {"kind": "correlation", "column": ["weeks", "x"], "by": "ward"}}
    wards = {"type": "category", "values": list("abc"), "missing": ["d"]}
    spec = statistics(asked, features=X | {"weeks": QUESTIONS["weeks"], "ward": wards})
    passing, failing = (changed([0], x=sign * outlier) for outlier in (28, 29))
    highest = [leverages(table[table.ward == "a"], ["x"]).max() for table in (passing, failing)]
    assert 0.89 < highest[0] < 0.9 < highest[1] < 0.91
    assert hidden_levels(run(enforcing, spec, passing, layout)) == {"it": ""}
    assert hidden_levels(run(enforcing, spec, failing, layout)) == {"it": "ac"}


@pytest.mark.parametrize("top", [120, 1e5, 1e9])
def test_no_range_lets_a_correlation_s_sums_isolate_a_row(enforcing, top):
    asked = {"it": {"kind": "correlation", "column": ["age", "x"]}}
    spec = statistics(asked, features=X | {"age": {"type": "number", "range": [-top, top / 2 + 50]}})
    run_approved(enforcing, plan := enforcing.plan(spec, deal(TABLE.assign(age=50 + 27 * (TABLE.id == 200)), 1, 1)))
    assert not reconstruct(plan, enforcing.shares)["statistic:0"].any()


@pytest.mark.parametrize(("rows", "passes"), [(17, False), (18, True)])
def test_a_regression_needs_three_rows_for_each_parameter(enforcing, rows, passes):
    table = pd.DataFrame(np.random.default_rng(1).normal(size=(rows, 6)), columns=list("abcdey")).assign(
        copy=lambda own: own.a
    )
    if passes:
        assert run(enforcing, job("linear"), table).model.redundant == ["copy"]
    else:
        assert limit_in(refusal_of(run, enforcing, job("linear"), table)) == ("parameters", None)


@pytest.mark.slow
def test_a_regression_that_is_too_wide_to_check_is_withheld(enforcing):
    """It has three rows for each parameter, since that limit comes first."""
    values = np.random.default_rng(1).integers(4, size=(1600, 513))
    table = pd.DataFrame(values).add_prefix("x").rename(columns={"x0": "y"})
    spec = job("linear", training=ONE_EPOCH, incomplete="drop")
    assert limit_in(refusal_of(run, enforcing, spec, table)) == ("width", None)


@pytest.mark.parametrize(
    ("roles", "split"),
    [
        ({}, {}),
        pytest.param({}, {"split": "columns", "id": "id"}, marks=pytest.mark.slow),
        pytest.param({"parties": 3, "dealer": "dealer", "holders": ["site0", "site1"]}, {}, marks=pytest.mark.slow),
    ],
    ids=["rows", "columns", "input only"],
)
def test_leverage_is_checked_on_rows_that_lie_far_from_a_stored_models(clusters, roles, split):
    """Under the stored scaling, the new rows' squares add up to three times what fixed point can hold."""
    cluster = clusters(**{"parties": 2} | roles)
    random = np.random.default_rng(0)

    def tables(rows, mean, outlier=None):
        table = pd.DataFrame({"x": random.normal(mean, 1, rows), "z": random.normal(size=rows)}).round(3)
        table = table.assign(y=random.integers(2, size=rows), id=[f"p{row}" for row in range(rows)])
        table.loc[rows - 1, "x"] = outlier or mean
        return [table[["id", "x"]], table[["id", "z", "y"]]] if split else deal(table, *[1] * len(cluster.parties))

    features = {"x": {"type": "number", "range": [-2000, 2000]}, "z": {"type": "number", "range": [-10, 10]}}
    training = {"epochs": 1, "batch_size": 500, "learning_rate": 1e-4}
    stored = cluster.store(job("logistic", training=training, features=features, **split), tables(400, 0))
    cluster.homes[0].write("policy.yaml", b"{auto_approve: all, disclosure: enforce}")
    more = {"training": training, "data": {"holdout": 0} | split}
    assert cluster.use(stored, "train", tables(2000, 75), **more)[0].disclosure.breaches == []
    with pytest.raises(InputError, match="leverage"):
        cluster.use(stored, "train", tables(2000, 75, outlier=1000), **more)


def test_a_column_that_is_too_narrow_for_its_own_scaling_does_not_escape_the_limit(clusters):
    """A wide range leaves the stored scaling just enough digits. The new rows are constant but for one."""
    cluster = clusters(2)
    random = np.random.default_rng(0)
    first = pd.DataFrame({"x": random.normal(size=400).round(3), "y": random.integers(2, size=400)})
    features = {"x": {"type": "number", "range": [-2e7, 2e7]}}
    training = {"epochs": 1, "batch_size": 500, "learning_rate": 1e-4}
    stored = cluster.store(job("logistic", training=training, features=features), deal(first, 1, 1))
    cluster.homes[0].write("policy.yaml", b"{auto_approve: all, disclosure: enforce}")
    later = pd.DataFrame({"x": [0.0] * 1999 + [1.0], "y": random.integers(2, size=2000)})
    with pytest.raises(InputError, match="leverage"):
        cluster.use(stored, "train", deal(later, 1, 1), training=training, data={"holdout": 0})
