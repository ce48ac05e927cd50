"""The test of proportional hazards, against survival::cox.zph."""

import numpy as np
import pandas as pd
import pytest
from support.oracles import deal, job
from support.r import run_r
from support.sweeps import slow_except

from mpc_service.contract.errors import JobError
from mpc_service.contract.tasks.opening import disclosure_of

LABEL = {"column": "stop", "type": "survival", "event": "died"}
FEATURES = {"age": {"type": "number"}, "dose": {"type": "number"}, "ward": {"type": "category"}}
ASKED = {"proportional_hazards": True}


def table_of(rows=200):
    """Tied times, a heavy tail that follows the age, a rare level, and a level whose hazard ratio changes."""
    random = np.random.default_rng(0)
    table = pd.DataFrame(
        {"age": random.normal(60, 10, rows), "ward": random.choice(list("abc"), rows, p=[0.5, 0.42, 0.08])}
    )
    table["dose"] = random.lognormal(table.age / 15 - 4, 0.7)
    times = random.weibull(np.where(table.ward == "b", 2, 0.9)) * np.exp((60 - table.age) / 30)
    table["stop"] = np.ceil(12 * times)
    table["start"] = np.floor(table.stop * random.random(rows) ** 3)
    table["w"] = random.lognormal(0, 0.5, rows)
    return table.assign(died=(random.random(rows) < 0.7) * 1, site=np.resize(["x", "y"], rows), id=range(rows))


# The job's keys of the label, the model and the data, and then what R's coxph takes.
CASES = {
    "plain": ({"step": 1}, {}, {}, 'Surv(stop, died) ~ age + dose + ward, ties = "breslow"'),
    "strata, starts and Efron's ties": (
        {"start": "start"},
        {"strata": ["site"], "ties": "efron"},
        {},
        "Surv(start, stop, died) ~ age + dose + ward + strata(site)",
    ),
    "weights on linked rows": (
        {"step": 1},
        {"ties": "efron"},
        {"weights": "w", "split": "columns", "id": "id"},
        "Surv(stop, died) ~ age + dose + ward, weights = w / mean(w)",
    ),
}


@pytest.mark.parametrize("case", slow_except(CASES, "plain"))
def test_each_statistic_is_that_of_cox_zph(clusters, case):
    label, model, data, call = CASES[case]
    table = table_of()
    tables = [table[["id", "age"]], table.drop(columns="age")] if "split" in data else deal(table, 1, 2)
    plan = clusters(2).plan(job("cox", LABEL | label, ASKED | model, features=FEATURES, **data), tables)
    result, _ = clusters(2).run(plan)
    expected = run_r(f"library(survival); unname(cox.zph(coxph({call}, data = table))$table)", table=table)
    tests = result.model.proportional_hazards
    assert list(tests) == [*FEATURES, "GLOBAL"]
    for test, (chi2, df, _) in zip(tests.values(), expected, strict=True):
        assert (test.chi2, test.df) == (pytest.approx(chi2, rel=0.02, abs=1e-3), df)
    assert result.model.time_transform == "km"
    assert any("do not look proportional" in warning for warning in result.warnings) == (expected[-1][2] < 0.05)
    assert "test of proportional hazards" in " ".join(disclosure_of(plan))


@pytest.mark.slow
def test_events_at_one_time_show_no_trend_to_test(clusters):
    table = table_of(80)
    table.loc[table.died == 1, "stop"] = 5
    spec = job("cox", LABEL | {"step": 1}, ASKED, features={"age": FEATURES["age"]})
    result, _ = clusters(2).train(spec, deal(table, 1, 1))
    assert [test.chi2 for test in result.model.proportional_hazards.values()] == [None, None]
    assert any("no test of proportional hazards for age, GLOBAL" in warning for warning in result.warnings)


def test_a_penalised_model_is_not_tested(clusters):
    with pytest.raises(JobError, match="the test is not for l2"):
        clusters(2).plan(job("cox", LABEL, ASKED | {"l2": 1}, features=FEATURES), deal(table_of(40), 1, 1))
