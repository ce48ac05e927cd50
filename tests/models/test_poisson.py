"""Poisson regression against statsmodels."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import stats
from sklearn.linear_model import PoissonRegressor
from sklearn.metrics import r2_score
from support.awkward_tables import draw
from support.cluster import plan_of, secret
from support.oracles import NUMBER, assert_pooled, deal, job, private, run_onnx
from support.sweeps import slow_except

from mpc_service.contract.errors import InputError, JobError
from mpc_service.contract.job.schema import Column, Schema
from mpc_service.contract.validation.draft import parse_job
from parties.learning.glm.poisson import log_likelihoods

FEATURES = {"age": {"type": "number"}, "ward": {"type": "category", "values": list("abc")}}
EXPOSURE = {"column": "days", "range": [0.01, 1000]}


def visits(level, rows=900, days=None):
    random = np.random.default_rng(0)
    table = pd.DataFrame({"age": random.integers(20, 90, rows), "ward": random.choice(list("abc"), rows)})
    table = table.assign(
        days=days or random.lognormal(1, 1.2, rows).round(2) + 0.01, id=range(rows), family=np.arange(rows) // 5
    )
    rates = level * np.exp((table.age - 55) / 20 + (table.ward == "b"))
    return table.assign(y=random.poisson(rates * table.days))


def poisson(**data):
    return job("poisson", NUMBER, data.pop("model", None), **{"features": FEATURES, "exposure": EXPOSURE} | data)


def inputs_of(table):
    return pd.DataFrame({"age": table.age, "ward=b": table.ward == "b", "ward=c": table.ward == "c"}, dtype=float)


def assert_fits(model, inputs, counts, exposure, besides=(), **how):
    design = sm.add_constant(inputs).rename(columns={"const": "intercept"})
    fit = sm.GLM(counts, design, sm.families.Poisson(), exposure=exposure).fit(tol=1e-12, **how)
    assert_pooled(model, fit.params.to_dict(), fit.bse.to_dict(), besides)
    assert model.log_likelihood == pytest.approx(fit.llf, abs=0.002 + 1e-8 * counts.sum())
    return fit


@pytest.mark.parametrize(("level", "parties"), slow_except([(0.002, 2), (1, 3), (500, 2)], (500, 2)))
def test_counts_from_rare_to_thousands(clusters, level, parties):
    table = visits(level)
    table.loc[:9, "days"] = None
    spec = poisson(holdout={"column": "id", "at_least": 700})
    result, onnx = clusters(parties).train(spec, deal(table.sample(frac=1, random_state=0), *[1] * parties))
    used, held = table[10:700], table[700:]
    fit = assert_fits(result.model, inputs_of(used), used.y, used.days)
    assert (result.data.dropped_rows, result.model.converged) == (10, True)
    assert result.model.ratios["ward=b"] == pytest.approx(np.exp(fit.params["ward=b"]), rel=1e-3)
    expected = fit.predict(sm.add_constant(inputs_of(held)), exposure=held.days)
    np.testing.assert_allclose(run_onnx(onnx, held)["value"], expected, rtol=1e-3)
    assert result.metrics.r2 == pytest.approx(r2_score(held.y, expected), abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("level", "is_warned"), [(1000, False), (40_000, True)])
def test_large_counts_warn_of_the_rounding_in_the_log_likelihood(clusters, level, is_warned):
    table = visits(level, rows=300, days=1)
    result, _ = clusters(2).train(poisson(), deal(table, 1, 1))
    assert_fits(result.model, inputs_of(table), table.y, table.days)
    warning = f"moved the log-likelihood by up to {1e-8 * table.y.sum():.1f}."
    assert any(warning in text for text in result.warnings) == is_warned


@pytest.mark.slow
@pytest.mark.parametrize("split", ["rows", "columns"])
def test_large_residuals_in_many_rows_leave_the_log_likelihood_its_digits(clusters, split):
    table = visits(20, rows=17_000, days=1)
    table["y"] = (table.y * np.random.default_rng(1).lognormal(0, 1.25, len(table))).round()
    spec, tables = poisson(), deal(table, 1, 1)
    if split == "columns":
        spec = poisson(split="columns", id="id")
        tables = [table[["id", "age", "days"]], table[["id", "ward", "y"]]]
    result, _ = clusters(2).train(spec, tables)
    assert_fits(result.model, inputs_of(table), table.y, table.days)


@pytest.mark.slow
def test_one_huge_count_takes_no_digits_from_its_rows_inputs(clusters):
    """The row's residual multiplies its rounding. That leaves an error of up to 0.3, and of 20 in single precision."""
    table = visits(0.2, rows=17_000, days=1)
    table.loc[5, "y"] = 900_000
    result, _ = clusters(2).train(poisson(), deal(table, 1, 1))
    fit = sm.GLM(table.y, sm.add_constant(inputs_of(table)), sm.families.Poisson()).fit(tol=1e-12)
    assert result.model.log_likelihood == pytest.approx(fit.llf, abs=0.5)


@pytest.mark.slow
def test_linked_columns_with_clustered_errors(clusters):
    table = visits(0.5)
    tables = [table[["id", "age", "family"]], table[["id", "days"]][::-1], table[["id", "ward", "y"]][50:]]
    result, _ = clusters(3).train(poisson(split="columns", id="id", group="family"), tables)
    used = table[50:]
    assert_fits(result.model, inputs_of(used), used.y, used.days, cov_type="cluster", cov_kwds={"groups": used.family})


@pytest.mark.slow
def test_a_level_without_events_is_named_and_a_constant_exposure_counts(clusters):
    table = visits(0.2, days=7)
    table.loc[table.ward == "c", "y"] = 0
    model = clusters(2).train(poisson(), deal(table, 1, 1))[0].model
    assert (model.separated, model.converged) == (["ward=c"], False)
    assert_fits(model, inputs_of(table), table.y, table.days, besides=["ward=c"])


@pytest.mark.slow
def test_a_penalty_without_an_exposure_is_that_of_scikit_learn(clusters):
    table = visits(0.5)
    plan = clusters(2).plan(poisson(exposure=None, model={"l2": 2000}), deal(table, 1, 1))
    model = clusters(2).run(plan)[0].model
    clusters(2).assert_cost_is_quoted(plan)
    inputs = inputs_of(table)
    fit = PoissonRegressor(alpha=2000 / len(table), tol=1e-10).fit(inputs / inputs.std(ddof=0), table.y)
    assert model.coefficients == pytest.approx((fit.coef_ / inputs.std(ddof=0)).to_dict(), rel=1e-3)


def test_no_events_is_an_error(clusters):
    table = visits(0).assign(y=lambda table: (table.id >= 800) * 1)
    spec = poisson(holdout={"column": "id", "at_least": 700}) | {"training": {"iterations": 1}}
    with pytest.raises(InputError, match="'y' is the same in all training rows"):
        clusters(2).train(spec, deal(table, 1, 1))


def test_the_log_likelihood_of_a_row_with_nearly_all_the_events_of_a_million(clusters):
    counts, mean, size = np.array([1e6, 1e6, 3e5, 2, 0]), 1.25, 2**20
    predictor = np.array([0, -20, 1, -3, 2])

    def program():
        return log_likelihoods(secret(counts / mean, 40), secret(predictor, 40), secret(mean, 40), size)

    expected = stats.poisson.logpmf(counts, mean * np.exp(predictor))
    np.testing.assert_allclose(clusters(2).compute(program) * size, expected, rtol=1e-8, atol=1e-4)


def test_exp_over_its_whole_range(clusters):
    values = np.append(np.linspace(-21, 15, 2000), [-500, 500])
    found = clusters(3).compute(lambda: secret(values, 40).exp())
    np.testing.assert_allclose(found, np.exp(values.clip(-21, 15)), rtol=2e-7, atol=1e-11)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (private(poisson()), "privacy: kind: poisson has no private training"),
        (poisson(exposure={"column": "days"}), "data.exposure: .*starts above 0"),
        (poisson(exposure={"column": "age", "range": [1, 99]}), "also a feature"),
        (poisson() | {"model": {"kind": "linear"}}, "data.exposure: this is for kind: poisson"),
        (poisson() | {"training": {"epochs": 3}}, "Newton's method"),
        (job("poisson", NUMBER | {"range": [-1, 5]}), "data.label.range: a count lies from 0"),
    ],
)
def test_a_wrong_job_is_refused_with_the_mend(spec, message):
    columns = {name: Column(type="number", range=(0, 100)) for name in ("age", "ward", "days", "y")}
    with pytest.raises((JobError, ValueError), match=message):
        plan_of(spec, {party: {"data": Schema(rows=100, columns=columns)} for party in ("north", "south")})


@pytest.mark.data
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("split", ["rows", "columns"])
def test_procedures_per_day_in_hospital(clusters, reference, split):
    table = pd.read_csv(reference / "data/diabetes-130/diabetic_data.csv.gz")
    spec = parse_job((reference / "jobs/diabetes-poisson.yaml").read_bytes(), False).model_dump()
    features, tables = list(spec["data"]["features"]), deal(table, 1, 1, 1)
    if split == "columns":
        spec["data"] |= {"split": "columns", "id": "encounter_id"}
        tables = [table[["encounter_id", *features]], table.drop(columns=features)[::-1]]
    result, _ = clusters(len(tables)).train(spec, tables)
    assert_fits(result.model, table[features], table.num_procedures, table.time_in_hospital)


@pytest.mark.slow
def test_a_dispersion_past_the_cap_is_called_a_lower_bound(clusters):
    """One row of this table has four events, where the model expects about 1e-12."""
    drawn = draw(99)
    result, _ = clusters(3).train(drawn.job, drawn.sites)
    assert result.model.pearson_dispersion > 1e5
    assert any("lower bound" in warning for warning in result.warnings)
