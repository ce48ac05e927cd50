"""Cumulative incidence under competing risks against R's survival and cmprsk, and under the disclosure limits."""

import numpy as np
import pandas as pd
import pytest
from support.oracles import deal, private, statistics
from support.owners import result_of, run_approved
from support.r import run_r

from mpc_service.contract.errors import JobError
from mpc_service.contract.job.parsing import validated
from mpc_service.contract.stats.incidence import aalen_johansen, gray
from mpc_service.contract.tasks.opening import disclosure_of, reconstruct
from mpc_service.contract.validation.draft import Job

LABEL = {"column": "time", "type": "survival", "event": "status", "positive": [1, 2], "range": [0, 40]}
# For each cause and then each arm: the curve at each of `times`. Gray's tests take the rows as censored after `last`.
ORACLE = """
library(survival)
curves <- lapply(1:2, function(cause) lapply(split(rows, rows$arm), function(own) {
  fit <- survfit(Surv(time, factor(status, 0:2)) ~ 1, own, conf.type = "log-log")
  at <- summary(fit, times = asked$time, extend = TRUE)
  lapply(at[c("pstate", "std.err", "lower", "upper")], function(figures) figures[, 1 + cause])
}))
status <- ifelse(rows$time > asked$last[1], 0, rows$status)
list(curves = curves, gray = unname(cmprsk::cuminc(rows$time, status, rows$arm)$Tests[, "stat"]))
"""


def cohort(rows, seed=0):
    """Three arms of unequal size, with heavy-tailed times, ties, and censoring that differs between them."""
    chance = np.random.default_rng(seed)
    arm = chance.choice(3, rows, p=[0.5, 0.3, 0.2])
    times = [chance.exponential(60 / (1 + arm)), chance.lognormal(3.3 - arm / 4, 1), chance.exponential(40, rows)]
    time = np.min(times, axis=0).round(1) + 0.1
    return pd.DataFrame({"id": range(rows), "arm": arm, "time": time.round(1), "status": np.argmin(times, axis=0)})


def incidence(by="arm", **label):
    return statistics({"risk": {"kind": "incidence", "by": by}}, label=LABEL | label)


def oracle(rows, times, last):
    return run_r(ORACLE, rows=rows, asked=pd.DataFrame({"time": times, "last": last}))


def assert_curve(expected, value, error, ends):
    """The figures of the times that have any, where R has no interval for an incidence of 0 or 1."""
    assert value == pytest.approx(expected["pstate"][: len(value)], abs=1e-9)
    assert error == pytest.approx(expected["std.err"][: len(value)], abs=1e-7)
    for own, found, lower, upper in zip(value, ends, expected["lower"], expected["upper"], strict=False):
        assert list(found) == pytest.approx([lower, upper] if 0 < own < 1 else [own, own], abs=1e-6)


@pytest.mark.slow
def test_the_estimators_agree_with_r_on_heavily_tied_times():
    rows = cohort(150, seed=3)
    rows["time"] = np.ceil(rows.time / 4)
    times = np.arange(1, rows.groupby("arm").time.max().min() + 1)
    by_arm = [own for _, own in rows.groupby("arm")]
    at_risk = np.array([[(own.time >= time).sum() for time in times] for own in by_arm], float)
    by_cause = np.array(
        [[[((own.time == time) & (own.status == cause)).sum() for time in times] for own in by_arm] for cause in (1, 2)]
    )
    expected = oracle(rows, times, times[-1])
    for own, curves, statistic in zip(by_cause, expected["curves"], expected["gray"], strict=True):
        for curve, *found in zip(curves.values(), *aalen_johansen(own, by_cause.sum(0), at_risk), strict=True):
            assert_curve(curve, *found)
        test = gray(own, by_cause.sum(0), at_risk)
        assert (test.chi2, test.df) == (pytest.approx(statistic), 2)


@pytest.mark.slow
@pytest.mark.parametrize(("step", "split"), [(5, "rows"), (None, "rows"), (5, "columns")])
def test_a_job_agrees_with_r(clusters, step, split):
    rows = cohort(200)
    spec = incidence(step=step)
    spec["statistics"]["any"] = {"kind": "survival", "by": "arm"}
    tables = deal(rows, 1, 1)
    if split == "columns":
        spec["data"] |= {"split": "columns", "id": "id"}
        tables = [rows[["id", "arm", "time"]], rows[["id", "status"]][::-1]]
    result = result_of(clusters(2), spec, tables)
    found, any_cause = result.statistics.values()
    assert (found.value, found.at_risk) == (any_cause.value, any_cause.at_risk)

    times = list(found.value["0"])
    last = [time for time in times if all(curve[time] is not None for curve in found.value.values())][-1]
    assert any(f"cover the events up to time {last}," in warning for warning in result.warnings)
    if step:
        rows["time"] = np.ceil(rows.time / step) * step
    expected = oracle(rows, list(map(float, times)), float(last))
    for cause, curves, statistic in zip(found.causes.values(), expected["curves"], expected["gray"], strict=True):
        assert cause.gray.chi2 == pytest.approx(statistic)
        for arm, curve in curves.items():
            shown = [time for time in times if found.at_risk[arm][time]]
            assert len(shown) > 4 and all(cause.value[arm][time] is None for time in times[len(shown) :])
            by_time = (cause.value[arm], cause.standard_error[arm], cause.confidence[arm])
            assert_curve(curve, *([figures[time] for time in shown] for figures in by_time))


def test_curves_end_before_a_small_set_of_one_cause(enforcing):
    """At time 20 there are many events, but one alone of the second cause."""
    counts = {(10, 1): 10, (10, 2): 20, (20, 1): 20, (20, 2): 1, (30, 1): 10, (30, 2): 10, (40, 0): 29}
    rows = pd.DataFrame([key for key, count in counts.items() for _ in range(count)], columns=["time", "status"])
    plan = enforcing.plan(incidence(None, step=10), [rows[::2], rows[1::2]])
    found = run_approved(enforcing, plan).statistics["risk"]
    assert found.causes["2"].value == {"0": 0, "10": pytest.approx(0.2), "20": None, "30": None, "40": None}
    assert not reconstruct(plan, enforcing.shares)["statistic:0"].reshape(3, 5)[:, 2:].any()
    assert any("opens those events for each cause: 1, 2" in line for line in disclosure_of(plan))


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (private(incidence()), "incidence is exact; remove privacy"),
        (incidence(positive=[1]), "list 2 to 10 values of 'status'"),
        (incidence(positive=list(range(1, 12))), "list 2 to 10 values of 'status'"),
        (incidence(start="entry"), "this is for kind: cox"),
        (statistics({"risk": {"kind": "incidence"}}), "type: survival"),
        (statistics({"risk": {"kind": "incidence", "column": "cause"}}, label=LABEL), "incidence is of the label"),
    ],
)
def test_wrong_jobs_are_refused(spec, message):
    with pytest.raises(JobError, match=message):
        validated(Job, spec)
