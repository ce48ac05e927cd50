"""Cox regression against statsmodels, and curves, the log-rank test and concordance against lifelines."""

import numpy as np
import pandas as pd
import pytest
from lifelines import KaplanMeierFitter
from lifelines.datasets import load_rossi
from lifelines.statistics import multivariate_logrank_test
from lifelines.utils.concordance import _concordance_summary_statistics as pair_counts
from statsmodels.duration.hazard_regression import PHReg
from support.oracles import assert_pooled, deal, job, private, run_onnx, statistics

from mpc_service.contract.errors import InputError, JobError
from mpc_service.contract.validation.draft import parse_job

LABEL = {"column": "days", "type": "survival", "event": "died", "range": [0, 600], "step": 30}
FEATURES = {"age": {"type": "number"}, "drug": {"type": "number"}}


def patients(rows=300, effect=0.8):
    random = np.random.default_rng(0)
    table = pd.DataFrame(
        {"id": range(rows), "age": random.integers(4, 9, rows) * 10, "ward": random.choice(list("abc"), rows)}
    )
    table["drug"] = (random.random(rows) < (0.4 if effect < 2 else 0.05)) * 1
    times = (
        random.exponential(500, rows) * np.exp((60 - table.age) / 25 - effect * table.drug) / (1 + (table.ward == "b"))
    )
    ends = random.uniform(0, 1200, rows)
    return table.assign(days=np.ceil(np.minimum(times, ends)), died=(times < ends) * 1, family=np.arange(rows) // 3)


def stepped(table):
    """Times rounded up to the step, and censored at the end of the range."""
    return np.ceil(table.days.clip(upper=600) / 30) * 30, table.died * (table.days <= 600)


def cox(model=None, **data):
    return job("cox", LABEL, model, **{"features": FEATURES} | data)


def assert_fits(model, inputs, times, events, strata=None):
    """statsmodels' own Newton steps overflow on a huge effect."""
    fit = PHReg(times, inputs.astype(float), events, strata=strata, ties="breslow").fit(
        method="bfgs", gtol=1e-9, maxiter=500
    )
    assert_pooled(model, dict(zip(inputs, fit.params, strict=True)), dict(zip(inputs, fit.bse, strict=True)))
    assert (model.intercept, model.converged) == (None, True)
    assert model.log_likelihood == pytest.approx(fit.llf, abs=0.01)
    return fit


@pytest.mark.slow
@pytest.mark.parametrize(("split", "parties"), [("rows", 3), ("columns", 2)])
def test_the_rossi_trial(clusters, reference, split, parties):
    table = load_rossi().assign(id=range(432))
    spec = parse_job((reference / "jobs/rossi-cox.yaml").read_bytes(), False).model_dump()
    tables = deal(table, 1, 1, 1)
    if split == "columns":
        spec["data"] |= {"split": "columns", "id": "id"}
        tables = [table[["id", "fin", "age", "week"]], table[["id", "wexp", "prio", "arrest"]][::-1]]
    result, _ = clusters(parties).train(spec, tables)
    assert_fits(result.model, table[["fin", "age", "wexp", "prio"]], table.week, table.arrest)


def test_strata_a_huge_effect_and_concordance(clusters):
    table = patients(400, effect=4)
    spec = cox({"strata": "ward"}, holdout={"column": "id", "at_least": 300})
    result, onnx = clusters(2).train(spec, deal(table, 1, 1))
    used, held = table[:300], table[300:]
    fit = assert_fits(result.model, used[["age", "drug"]], *stepped(used), used.ward.to_numpy())
    hazards = np.exp((held[["age", "drug"]] - used[["age", "drug"]].mean()) @ fit.params)
    np.testing.assert_allclose(run_onnx(onnx, held)["value"], hazards, rtol=1e-3)
    times, events = stepped(held)
    right, tied, pairs = np.sum(
        [pair_counts(*(own[held.ward == ward].to_numpy(float) for own in (times, -hazards, events))) for ward in "abc"],
        0,
    )
    assert tied > 10
    assert (result.metrics.events, result.metrics.concordance) == (
        events.sum(),
        pytest.approx((right + tied / 2) / pairs),
    )


@pytest.mark.slow
def test_clustered_errors(clusters):
    table = patients()
    result, _ = clusters(2).train(cox(group="family"), deal(table, 1, 1))
    inputs, (times, events) = table[["age", "drug"]].to_numpy(float), map(np.asarray, stepped(table))
    fit = PHReg(times, inputs, events).fit()
    # Lin and Wei's estimator, written out: statsmodels' own takes tied times one after another.
    hazards, scores = np.exp(inputs @ fit.params), np.zeros(inputs.shape)
    for time in np.unique(times[events == 1]):
        risks, died = hazards * (times >= time), events * (times == time)
        scores += (inputs - risks @ inputs / risks.sum()) * (died - risks * died.sum() / risks.sum())[:, None]
    influence = pd.DataFrame(scores).groupby(table.family).sum().to_numpy() @ fit.cov_params()
    assert list(result.model.standard_errors.values()) == pytest.approx(np.linalg.norm(influence, axis=0), rel=1e-3)


@pytest.mark.parametrize(
    ("change", "message"), [({"died": 0}, "There are no events"), ({"days": 45}, "All times in 'days' are tied")]
)
def test_data_without_an_order_is_an_error(clusters, change, message):
    with pytest.raises(InputError, match=message):
        clusters(2).train(cox() | {"training": {"iterations": 1}}, deal(patients(60).assign(**change), 1, 1))


@pytest.mark.parametrize("split", ["rows", "columns"])
def test_curves_and_the_log_rank_test(clusters, split):
    table = patients(120)
    spec, tables = statistics({"alive": {"kind": "survival", "by": "ward"}}, label=LABEL), deal(table, 1, 1, 1)
    if split == "columns":
        spec["data"] |= {"split": "columns", "id": "id"}
        tables = [table[["id", "ward", "died"]], table[["id", "days"]][::-1]]
    found = clusters(len(tables)).train(spec, tables)[0].statistics["alive"]
    times, events = stepped(table)
    expected = multivariate_logrank_test(times, table.ward, events)
    assert tuple(dict(found.log_rank).values()) == pytest.approx(
        (expected.test_statistic, 2, expected.p_value), rel=1e-5
    )
    for ward, curve in found.value.items():
        fit = KaplanMeierFitter().fit(times[table.ward == ward], events[table.ward == ward])
        for time, alive in curve.items():
            at_risk = (times[table.ward == ward] >= float(time)).sum()
            assert found.at_risk[ward][time] == (at_risk if at_risk >= 5 else None)
            assert alive == (pytest.approx(fit.predict(float(time))) if at_risk >= 5 else None)
        assert found.confidence[ward]["150"] == pytest.approx(tuple(fit.confidence_interval_.loc[:150].iloc[-1]))
    assert None in found.value["b"].values()


def test_a_group_of_too_few_rows_stays_out_of_the_test(clusters):
    table = patients(120).assign(ward=lambda rows: np.where(rows.index < 2, "c", np.where(rows.index % 2, "a", "b")))
    ward = {"ward": {"type": "category", "values": ["a", "b", "c"]}}
    spec = statistics({"alive": {"kind": "survival", "by": "ward"}}, label=LABEL, features=ward)
    found, (times, events) = clusters(2).train(spec, deal(table, 1, 1))[0].statistics["alive"], stepped(table[2:])
    expected = multivariate_logrank_test(times, table.ward[2:], events).test_statistic
    assert (found.log_rank.chi_square, found.log_rank.freedom) == (pytest.approx(expected, abs=1e-4), 1)


def test_private_curves_are_near_and_have_no_test(clusters):
    table = patients(6000)
    spec = private(statistics({"alive": {"kind": "survival", "by": "drug"}}, label=LABEL), 2)
    found = clusters(2).train(spec, deal(table, 1, 1))[0].statistics["alive"]
    truth = KaplanMeierFitter().fit(*stepped(table[table.drug == 1])).predict(300)
    low, high = found.interval["1"]["300"]
    assert (found.log_rank, found.at_risk) == (None, None)
    assert 0 < abs(found.value["1"]["300"] - truth) < 2 * (high - low) < 0.05


@pytest.mark.slow
def test_a_private_job_keeps_the_rows_with_negative_times(clusters):
    table = pd.DataFrame({"t": np.arange(-50, 50), "y": 1})
    label = {"column": "t", "type": "survival", "event": "y", "range": [-50, 50]}
    spec = private(statistics({"alive": {"kind": "survival"}, "all": {"kind": "count"}}, label=label))
    with clusters(2).without_noise() as cluster:
        assert cluster.train(spec, deal(table, 1, 1))[0].statistics["all"].value == 100


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (private(cox()), "privacy: kind: cox has no private training"),
        (statistics({"alive": {"kind": "survival"}}, label=LABEL | {"step": 0.1}), "the limit is 1,000 steps"),
        (job("logistic", LABEL), "cannot learn a survival label; use cox"),
        (cox({"strata": ["age"]}), "data.features.age: a stratum is a category"),
        (statistics({"alive": {"kind": "survival"}}), "data.label: survival curves need"),
    ],
)
def test_a_wrong_job_is_refused_with_the_mend(clusters, spec, message):
    with pytest.raises(JobError, match=message):
        clusters(2).plan(spec, deal(patients(), 1, 1))
