"""Tables on which a regression can go quietly wrong: skewed times and columns, outliers, weights and many classes."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.special import expit
from sklearn.datasets import load_iris
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from statsmodels.duration.hazard_regression import PHReg
from support.oracles import NUMBER, assert_pooled, deal, job, pooled_fit, run_onnx, statistics

from mpc_service.contract.errors import InputError

TIMES = {"column": "t", "type": "survival", "event": "y"}
CLASSES = {"column": "y", "type": "category"}


def normal(rows, seed=0):
    random = np.random.default_rng(seed)
    return random, pd.DataFrame({"x": random.normal(size=rows), "z": random.normal(size=rows)})


def log_normal_times():
    random, table = normal(1000)
    return table.assign(t=np.exp(3 * random.normal(size=1000) - 3 * table.x), y=(random.random(1000) < 0.8) * 1), {}


def censored_at_99999():
    random, table = normal(1000)
    days = np.ceil(random.exponential(200 * np.exp(-0.85 * table.x)))
    table = table.assign(t=np.minimum(days, 1000), y=(days <= 1000) * 1)
    table.loc[7, ["t", "y"]] = 99999, 0
    return table, {}


def ten_years_in_days():
    random, table = normal(1000)
    days = np.ceil(random.exponential(2000 * np.exp(-0.5 * table.x)))
    return table.assign(t=np.minimum(days, 3650), y=(days <= 3650) * 1), {"step": 1}


@pytest.mark.parametrize("make", [log_normal_times, censored_at_99999, ten_years_in_days])
def test_cox_takes_times_as_they_are(clusters, make):
    table, keys = make()
    result, _ = clusters(2).train(job("cox", TIMES | keys), deal(table, 1, 1))
    fit = PHReg(table.t, table[["x", "z"]], table.y).fit()
    assert_pooled(result.model, dict(zip("xz", fit.params, strict=True)), dict(zip("xz", fit.bse, strict=True)))
    assert ["stand apart" in warning for warning in result.warnings] == [True] * (make is censored_at_99999)


@pytest.mark.parametrize("spec", [job("cox", TIMES), statistics({"alive": {"kind": "survival"}}, label=TIMES)])
def test_a_negative_survival_time_is_an_error(clusters, spec):
    table, _ = ten_years_in_days()
    table.loc[3, "t"] = -10
    with pytest.raises(InputError, match="column 't' holds a negative survival time"):
        clusters(2).train(spec, deal(table[:100], 1, 1))


def test_a_heavy_tail_is_not_taken_for_separation(clusters):
    random, table = normal(1000)
    inputs = pd.DataFrame({"v": np.exp(3 * table.x)})
    label = (random.random(1000) < 1 / (1 + inputs.v**-0.7)) * 1
    result, _ = clusters(2).train(job("logistic"), deal(inputs.assign(y=label), 1, 1))
    assert_pooled(result.model, *pooled_fit("logistic", inputs, label)[:2])
    assert (result.model.converged, result.model.separated) == (True, [])


@pytest.mark.slow
def test_a_start_from_which_full_steps_diverge(clusters):
    """Each site has one class, so the owners' own fits are far from the pooled one."""
    random, table = normal(1000)
    inputs = table.assign(z=(table.z > 1) * 1)
    label = (random.random(1000) < expit(0.2 * inputs.x + 4 * inputs.z - 3)) * 1
    sites = [rows for _, rows in inputs.assign(y=label).groupby("y")]
    result, _ = clusters(2).train(job("logistic"), sites)
    assert result.model.converged
    assert_pooled(result.model, *pooled_fit("logistic", inputs, label)[:2])


def with_outlier(value):
    random, table = normal(1000)
    table = table[["x"]].assign(y=(random.random(1000) < expit(table.x)) * 1)
    table.loc[0] = value, 1
    return table


def test_an_outlier_of_99999_on_its_own_side_changes_nothing(clusters):
    table = with_outlier(99999)
    result, _ = clusters(2).train(job("logistic"), deal(table, 1, 1))
    assert_pooled(result.model, *pooled_fit("logistic", table[["x"]][1:], table.y[1:])[:2])


@pytest.mark.slow
@pytest.mark.parametrize("split", ["rows", "columns"])
def test_an_outlier_that_takes_all_the_digits_is_named_and_the_advice_works(clusters, split):
    table = with_outlier(1e9).assign(id=range(1000))
    tables = deal(table, 1, 1) if split == "rows" else [table[["id", "x"]], table[["id", "y"]]]
    keys = {"split": "columns", "id": "id"} if split == "columns" else {}
    with pytest.raises(InputError, match=r"far outliers in 'x'.* declare a narrower range"):
        clusters(2).train(job("logistic", **keys), tables)
    features = {"x": {"type": "number", "range": [-100, 100]}}
    result, _ = clusters(2).train(job("logistic", features=features, **keys), tables)
    assert_pooled(result.model, *pooled_fit("logistic", table[["x"]].clip(upper=100), table.y)[:2])


def test_class_weights_on_correlated_features(clusters):
    random, table = normal(2000)
    inputs = table.assign(z=0.995 * table.x + np.sqrt(1 - 0.995**2) * table.z)
    label = (random.random(2000) < expit(10 * (inputs.x - inputs.z) - 2)) * 1
    result, onnx = clusters(2).train(
        job("logistic", model={"class_weight": "balanced"}), deal(inputs.assign(y=label), 1, 1)
    )

    fitted = LogisticRegression(C=np.inf, class_weight="balanced", solver="newton-cholesky", tol=1e-12).fit(
        inputs, label
    )
    weights = len(label) / (2 * np.bincount(label))[label]
    design = sm.add_constant(inputs).rename(columns={"const": "intercept"})
    errors = sm.GLM(label, design, sm.families.Binomial(), var_weights=weights).fit(cov_type="HC0").bse
    assert_pooled(result.model, dict(zip(design, [*fitted.intercept_, *fitted.coef_[0]], strict=True)), errors)
    assert roc_auc_score(label, run_onnx(onnx, inputs)["probabilities"][:, 1]) > 0.72
    assert "standard errors are robust ones" in result.warnings[0]


@pytest.mark.parametrize("order", [[0, 1, 2], pytest.param([2, 0, 1], marks=pytest.mark.slow)])
def test_a_multinomial_penalty_is_scikit_learns_in_any_order_of_the_classes(clusters, order):
    iris = load_iris()
    inputs = pd.DataFrame(iris.data, columns=list("abcd"))
    spec = job("logistic", CLASSES | {"values": order}, {"l2": 1})
    _, onnx = clusters(2).train(spec, deal(inputs.assign(y=iris.target), 1, 1))
    expected = (
        make_pipeline(StandardScaler(), LogisticRegression(tol=1e-10)).fit(inputs, iris.target).predict_proba(inputs)
    )
    np.testing.assert_allclose(run_onnx(onnx, inputs)["probabilities"], expected[:, order], atol=1e-3)


@pytest.mark.slow
def test_ten_classes_of_20000_rows_and_30_columns_get_the_pooled_fit(clusters):
    random = np.random.default_rng(0)
    inputs = pd.DataFrame(random.normal(size=(20_000, 30)).round(3)).add_prefix("x")
    label = (inputs.to_numpy() @ random.normal(0, 0.2, (30, 10)) + random.gumbel(size=(20_000, 10))).argmax(1)
    result, _ = clusters(2).train(job("logistic", CLASSES), deal(inputs.assign(y=label), 1, 1))
    fit = sm.MNLogit(label, sm.add_constant(inputs).rename(columns={"const": "intercept"})).fit(disp=0)
    assert len(result.model.classes) == 9
    for place, estimates in enumerate(result.model.classes.values()):
        assert_pooled(estimates, dict(fit.params[place]), dict(fit.bse[place]))


def test_overdispersion_is_announced_and_one_key_gives_robust_errors(clusters):
    random, table = normal(600)
    counts = random.poisson(random.gamma(0.5, 2 * np.exp(2.4 + 0.1 * table.x)))
    sites = deal(table[["x"]].assign(y=counts), 1, 1)
    oracle = sm.GLM(counts, sm.add_constant(table.x).rename(columns={"const": "intercept"}), sm.families.Poisson())

    plain, _ = clusters(2).train(job("poisson", NUMBER), sites)
    dispersion = oracle.fit().pearson_chi2 / 598
    assert plain.model.pearson_dispersion == pytest.approx(dispersion, rel=1e-3)
    assert dispersion > 20
    assert "overdispersed" in plain.warnings[0]
    assert "model.errors: robust" in plain.warnings[0]

    robust, _ = clusters(2).train(job("poisson", NUMBER, {"errors": "robust"}), sites)
    fit = oracle.fit(cov_type="HC0")
    assert_pooled(robust.model, dict(fit.params), fit.bse)
    assert robust.model.p_values["x"] == pytest.approx(fit.pvalues["x"], rel=0.01)
    assert robust.warnings == []


def test_longleys_nearly_collinear_table_keeps_six_digits(clusters):
    longley = sm.datasets.longley.load_pandas()
    spec = job("linear", features={name: {"type": "number"} for name in longley.exog})
    result, _ = clusters(2).train(spec, deal(longley.exog.assign(y=longley.endog), 1, 1))
    values, errors, _ = pooled_fit("linear", longley.exog, longley.endog)
    assert result.model.coefficients | {"intercept": result.model.intercept} == pytest.approx(values, rel=1e-6)
    assert result.model.standard_errors == pytest.approx(errors, rel=1e-6)
