"""Cox regression, concordance and Kaplan-Meier curves over exact times, against lifelines, statsmodels and torch."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from lifelines import CoxTimeVaryingFitter, KaplanMeierFitter
from lifelines.statistics import multivariate_logrank_test
from statsmodels.duration.hazard_regression import PHReg
from support.oracles import assert_pooled, deal, job, statistics
from support.sweeps import slow_except

from mpc_service.contract.errors import InputError, JobError, ServiceError
from mpc_service.contract.tasks.opening import reconstruct
from mpc_service.contract.validation.draft import parse_job

LABEL = {"column": "stop", "type": "survival", "event": "died"}
FEATURES = {"age": {"type": "number"}, "drug": {"type": "number"}}


def patients(rows=240, unit=20):
    """Times are multiples of `unit` days, so that many are tied."""
    random = np.random.default_rng(0)
    table = pd.DataFrame(
        {"id": range(rows), "age": random.integers(4, 9, rows) * 10, "drug": random.integers(2, size=rows)}
    )
    times = random.exponential(300, rows) * np.exp((60 - table.age) / 25 - 0.8 * table.drug)
    ends = random.uniform(0, 900, rows)
    start = random.integers(8, size=rows) * unit
    stop = start + np.ceil(np.minimum(times, ends) / unit) * unit
    table = table.assign(start=start, stop=stop, died=(times < ends) * 1)
    return table.assign(ward=random.choice(list("abc"), rows), w=random.uniform(0.2, 3, rows))


def cox(model=None, label=None, **data):
    return job("cox", LABEL | (label or {}), model, features=FEATURES, **data)


@pytest.mark.slow
def test_efrons_ties_within_strata(clusters):
    table = patients()
    result, _ = clusters(2).train(cox({"ties": "efron", "strata": "ward"}), deal(table, 1, 1))
    fit = PHReg(table.stop, table[list(FEATURES)], table.died, strata=table.ward.to_numpy(), ties="efron").fit()
    assert_pooled(result.model, dict(zip(FEATURES, fit.params, strict=True)), dict(zip(FEATURES, fit.bse, strict=True)))
    assert result.model.log_likelihood == pytest.approx(fit.llf, abs=0.01)


@pytest.mark.slow
def test_a_covariate_whose_level_differs_far_between_strata(clusters):
    table = patients()
    shifted = table.assign(age=table.age + 600 * (table.ward == "a"))
    result, _ = clusters(2).train(cox({"strata": "ward"}), deal(shifted, 1, 1))
    fit = PHReg(table.stop, table[list(FEATURES)], table.died, strata=table.ward.to_numpy()).fit()
    assert_pooled(result.model, dict(zip(FEATURES, fit.params, strict=True)), dict(zip(FEATURES, fit.bse, strict=True)))


def hazards_far_apart(case):
    """Give a table in which some event's risk set has a tiny part of the hazard, and any further keys of the job."""
    random = np.random.default_rng(0)
    table = pd.DataFrame({"age": random.normal(size=300), "drug": random.integers(2, size=300), "shift": 0.0})
    times = random.exponential(np.exp(-table.age * (3 if case == "a strong effect" else 1)))
    table = table.assign(stop=pd.Series(times).rank(), died=1)
    if case == "a survivor far below the rest":
        table.loc[table.stop.idxmax(), "age"] = -12
    if case == "an offset that fits badly":
        return table.assign(shift=random.normal(0, 3, 300)), {"offset": "shift"}
    return table, {}


@pytest.mark.slow
@pytest.mark.parametrize("case", ["a strong effect", "a survivor far below the rest", "an offset that fits badly"])
def test_hazards_that_lie_far_apart(clusters, case):
    table, keys = hazards_far_apart(case)
    result, _ = clusters(2).train(cox(label={"range": [0, 300]}, **keys), deal(table, 1, 1))
    fit = PHReg(table.stop, table[list(FEATURES)], table.died, offset=table["shift"].to_numpy()).fit(method="bfgs")
    assert_pooled(result.model, dict(zip(FEATURES, fit.params, strict=True)), dict(zip(FEATURES, fit.bse, strict=True)))
    assert result.model.log_likelihood == pytest.approx(fit.llf, abs=0.01)


@pytest.mark.slow
def test_a_baseline_hazard_that_overflows_is_an_error(clusters):
    """The last 40 events are tied. Their risk can still be inverted, but the 40 inverses add up past the limit.

    Unless that is noticed, the fit converges half a standard error from the optimum.
    """
    table = patients().assign(shift=0.0)
    table.loc[:39, ["stop", "died", "shift", "age"]] = 2000, 1, -23, 60
    table.loc[:39, "drug"] = (np.arange(40) % 3 == 0) * 1
    with pytest.raises(ServiceError, match="under a millionth"):
        clusters(2).train(cox(offset="shift") | {"training": {"iterations": 8}}, deal(table, 1, 1))


def test_start_stop_rows_are_not_rounded_to_steps():
    with pytest.raises(JobError, match="with start, leave step out"):
        parse_job(json.dumps(cox(label={"start": "start", "step": 30})).encode(), True)


@pytest.mark.parametrize("split", slow_except(["rows", "columns"], "rows"))
def test_start_stop_rows_and_their_concordance(clusters, split):
    table = patients(300)
    spec = cox({"ties": "efron"}, {"start": "start"}, holdout={"column": "w", "at_least": 2.3})
    tables = deal(table, 1, 1)
    if split == "columns":
        spec["data"] |= {"split": "columns", "id": "id"}
        tables = [table[["id", "age", "start", "stop"]], table[["id", "drug", "died", "w"]][::-1]]
    result, _ = clusters(2).train(spec, tables)
    used = table[table.w < 2.3]
    fit = CoxTimeVaryingFitter().fit(used[[*FEATURES, "start", "stop", "died"]], event_col="died")
    assert_pooled(result.model, dict(fit.params_), dict(fit.standard_errors_))

    held = table[table.w >= 2.3]
    start, stop, died = (held[name].to_numpy() for name in ("start", "stop", "died"))
    outlasts = (stop > stop[:, None]) | ((stop == stop[:, None]) & (died == 0))
    is_pair = (died[:, None] == 1) & (start < stop[:, None]) & outlasts
    scores = (held[list(FEATURES)] @ fit.params_).to_numpy()
    assert result.metrics.concordance == pytest.approx((np.sign(scores[:, None] - scores)[is_pair].mean() + 1) / 2)


def weighted_fit(table, is_efron):
    """The estimates under weights, and the errors from each row's influence, by autograd on the partial likelihood."""
    inputs = torch.tensor((table[list(FEATURES)] - table[list(FEATURES)].mean()).to_numpy())
    stop = torch.tensor(table.stop.to_numpy())
    died = torch.tensor(table.died.to_numpy(bool))

    def likelihood(coefficients, weights):
        hazards = weights * torch.exp(inputs @ coefficients)
        value = (weights * (inputs @ coefficients))[died].sum()
        for time in stop[died].unique():
            tied = died & (stop == time)
            left = torch.arange(tied.sum()) / tied.sum() * is_efron
            value = (
                value - weights[tied].mean() * torch.log(hazards[stop >= time].sum() - left * hazards[tied].sum()).sum()
            )
        return value

    weights = torch.tensor(table.w.to_numpy())
    coefficients = torch.zeros(2, dtype=torch.float64)
    gradient = torch.func.grad(likelihood)
    for _ in range(6):
        hessian, by_weight = torch.func.jacrev(gradient, (0, 1))(coefficients, weights)
        coefficients = coefficients - torch.linalg.solve(hessian, gradient(coefficients, weights))
    errors = torch.linalg.solve(hessian, by_weight * weights).norm(dim=1)
    return dict(zip(FEATURES, coefficients.tolist(), strict=True)), dict(zip(FEATURES, errors.tolist(), strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("ties", ["breslow", "efron"])
def test_weights_and_robust_errors(clusters, ties):
    table = patients(unit=60)
    result, _ = clusters(2).train(cox({"ties": ties}, weights="w"), deal(table, 1, 1))
    assert_pooled(result.model, *weighted_fit(table, ties == "efron"))


def test_a_start_that_is_not_before_its_stop_is_an_error(clusters):
    table = patients(60)
    table.loc[0, "start"] = table.stop[0]
    with pytest.raises(InputError, match="column 'start' holds a start that is not before its 'stop'"):
        clusters(2).train(cox(label={"start": "start"}), deal(table, 1, 1))


def test_no_missing_code_tests_the_stop_of_such_a_row(clusters):
    table = patients(60)
    table.loc[0, ["start", "stop"]] = 77, 41
    with pytest.raises(InputError, match="holds a start that is not before"):
        clusters(2).train(cox(label={"start": "start"}, missing=[41]), deal(table, 1, 1))


CURVES = {"alive": {"kind": "survival", "by": "ward"}}


@pytest.mark.parametrize("split", slow_except(["rows", "columns"], "rows"))
def test_curves_have_each_events_own_time(clusters, split):
    table = patients(150, unit=0.25)
    table.loc[:5, "stop"] = 12.75
    spec = statistics(CURVES, label=LABEL)
    tables = deal(table, 1, 1)
    if split == "columns":
        spec["data"] |= {"split": "columns", "id": "id"}
        tables = [table[["id", "ward", "died"]], table[["id", "stop"]][::-1]]
    cluster = clusters(2)
    plan = cluster.plan(spec, tables)
    found = cluster.run(plan)[0].statistics["alive"]
    expected = multivariate_logrank_test(table.stop, table.ward, table.died)
    assert found.log_rank.chi_square == pytest.approx(expected.test_statistic, rel=1e-5)

    # A time shows only if it has an event in a curve that still has five rows at risk.
    at_risk = np.array([((table.ward == row.ward) & (table.stop >= row.stop)).sum() for row in table.itertuples()])
    shown_times = [0, *sorted(set(table.stop[(table.died == 1) & (at_risk >= 5)]))]
    assert len(shown_times) - 1 < table.stop[table.died == 1].nunique()
    for ward, curve in found.value.items():
        own = table[table.ward == ward]
        fit = KaplanMeierFitter().fit(own.stop, own.died)
        assert list(map(float, curve)) == shown_times
        for time, alive in curve.items():
            is_shown = (own.stop >= float(time)).sum() >= 5
            assert alive == (pytest.approx(fit.predict(float(time))) if is_shown else None)
    ticks = reconstruct(plan, cluster.shares)["statistic:0:ticks"]
    assert np.flatnonzero(ticks).tolist() == list(range(len(shown_times)))


def test_enforced_limits_open_no_events_time(enforcing):
    plan = enforcing.plan(statistics(CURVES, label=LABEL), deal(patients(90, unit=0.25), 1, 1))
    result, _ = enforcing.run(plan)
    assert reconstruct(plan, enforcing.shares)["statistic:0:ticks"].max() <= 1
    assert result.statistics["alive"].log_rank
    assert "Set data.label.step" in result.warnings[0]
