"""Joint Wald tests, contrasts and the intervals of ratios, against statsmodels."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.special import expit
from support.oracles import BINARY, NUMBER, deal, job
from support.sweeps import slow_except

from mpc_service.contract.results.summary.coefficients import Coefficients
from mpc_service.contract.tasks.opening import disclosure_of

LABELS = {
    "linear": NUMBER,
    "logistic": BINARY,
    "poisson": NUMBER,
    "negative_binomial": NUMBER,
    "cox": {"column": "y", "type": "survival", "event": "died", "step": 1},
    "multinomial": {"column": "y", "type": "category", "values": [0, 1, 2]},
}
FEATURES = {
    "year": {"type": "number", "range": [1900, 2100]},
    "cost": {"type": "number", "range": [0, 1e6]},
    "ward": {"type": "category", "values": ["a", "b", "c", "d"]},
}
CONTRASTS = {
    "wards": ("(ward=b + ward=c) / 2 - ward=d", {"ward=b": 0.5, "ward=c": 0.5, "ward=d": -1}),
    "mixed": ("10*year - 1e3 * cost", {"year": 10, "cost": -1000}),
    "level": ("intercept + 2010 * year + ward=b", {"intercept": 1, "year": 2010, "ward=b": 1}),
}


def table_for(kind, rows=240):
    """A column far from zero, one with a heavy tail, and a rare level."""
    random = np.random.default_rng(1)
    table = pd.DataFrame({"year": random.normal(2010, 3, rows), "cost": random.lognormal(6, 1.2, rows)})
    table["ward"] = random.choice(list("abcd"), rows, p=[0.4, 0.3, 0.22, 0.08])
    table["family"] = np.arange(rows) // 4
    predictor = 0.1 * (table.year - 2010) + 0.7 * (table.ward == "b") - 0.4 * (table.ward == "c")
    labels = {
        "linear": 300 * (predictor + random.standard_t(3, rows)),
        "logistic": (random.random(rows) < expit(predictor)) * 1,
        "poisson": random.poisson(40 * np.exp(predictor)),
        "negative_binomial": random.poisson(9 * np.exp(predictor) * random.gamma(2, 0.5, rows)),
        "cox": np.ceil(random.exponential(20 * np.exp(-predictor))),
        "multinomial": np.digitize(predictor + random.logistic(size=rows), [-0.5, 0.8]),
    }
    return table.assign(y=labels[kind], died=(random.random(rows) < 0.8) * 1)


def inputs_of(table):
    levels = pd.get_dummies(table.ward, prefix="ward", prefix_sep="=").iloc[:, 1:]
    return pd.concat([table[["year", "cost"]], levels], axis=1).astype(float)


def oracle(kind, table, errors):
    """The names, and statsmodels' raw coefficients and their covariance, with each class's in turn."""
    inputs = inputs_of(table)
    design = sm.add_constant((inputs - inputs.mean()) / inputs.std()).to_numpy()
    back = np.diag([1, *(1 / inputs.std())])
    back[0, 1:] = -inputs.mean() / inputs.std()
    names = ["intercept", *inputs]
    clusters = {"cov_type": "cluster", "cov_kwds": {"groups": table.family}}
    how = {"model": {}, "robust": {"cov_type": "HC0"}, "clustered": clusters}[errors]
    label = table.y.to_numpy()
    if kind == "cox":
        fit = sm.PHReg(label, design[:, 1:], table.died).fit()
        return names[1:], back[1:, 1:] @ fit.params, back[1:, 1:] @ fit.cov_params() @ back[1:, 1:].T
    if kind == "linear":
        fit = sm.OLS(label, design).fit(**how)
    else:
        models = {"logistic": sm.Logit, "poisson": sm.Poisson, "multinomial": sm.MNLogit}
        fit = models.get(kind, sm.NegativeBinomial)(label, design).fit(disp=0, maxiter=200, **how)
    back = np.kron(np.eye(2 if kind == "multinomial" else 1), back)
    count = len(back)
    return names, back @ fit.params.T.reshape(-1)[:count], back @ fit.cov_params()[:count, :count] @ back.T


def wald(values, covariance, places):
    return values[places] @ np.linalg.solve(covariance[np.ix_(places, places)], values[places])


CASES = [
    *((kind, "model") for kind in LABELS),
    ("linear", "clustered"),
    ("logistic", "clustered"),
    ("poisson", "robust"),
]


@pytest.mark.parametrize(("kind", "errors"), slow_except(CASES, ("linear", "model"), ("logistic", "clustered")))
def test_terms_and_contrasts_are_those_of_the_pooled_fit(clusters, kind, errors):
    table = table_for(kind)
    names, values, covariance = oracle(kind, table, errors)
    contrasts = {name: pair for name, pair in CONTRASTS.items() if pair[1].keys() <= set(names)}
    model = {"contrasts": {name: text for name, (text, _) in contrasts.items()}}
    model |= {"errors": "robust"} if errors == "robust" else {}
    data = {"group": "family"} if errors == "clustered" else {}
    spec = job(
        kind.replace("multinomial", "logistic"), LABELS[kind], model, features=FEATURES, incomplete="drop", **data
    )
    plan = clusters(2).plan(spec, deal(table, 1, 2))
    fitted = clusters(2).run(plan)[0].model

    classes = len(values) // len(names)
    assert list(fitted.terms) == list(FEATURES)
    assert fitted.references == {"ward": "a"}
    for term, test in fitted.terms.items():
        places = np.flatnonzero([name.startswith(term) for name in names * classes])
        assert test.df == len(places)
        assert test.chi2 == pytest.approx(wald(values, covariance, places), rel=0.02, abs=1e-3)
    for name, (_, multipliers) in contrasts.items():
        for place in range(classes):
            weights = np.kron(np.eye(classes)[place], [multipliers.get(own, 0) for own in names])
            contrast = fitted.contrasts[f"{name} ({place + 1})" if classes > 1 else name]
            error = np.sqrt(weights @ covariance @ weights)
            assert abs(contrast.estimate - weights @ values) < 0.05 * error
            assert contrast.standard_error == pytest.approx(error, rel=0.02)
    if classes == 1:
        assert fitted.terms["year"].p == pytest.approx(fitted.p_values["year"])
    if kind in ("logistic", "poisson", "cox"):
        assert fitted.ratio_intervals["ward=b"] == pytest.approx(np.exp(fitted.intervals["ward=b"]))
    approved = " ".join(disclosure_of(plan))
    assert "Wald statistic for each of these terms" in approved
    assert "10*year - 1e3 * cost" in approved


def test_a_linear_model_tests_its_kept_columns_by_f(clusters):
    table = table_for("linear")
    table["copy"] = (table.ward == "b") * 1
    table["again"] = table["copy"]
    features = {"copy": {"type": "number"}, "again": {"type": "number"}, "ward": FEATURES["ward"]}
    contrasts = {"lost": "ward=b - ward=c", "kept": "copy - ward=c"}
    result, _ = clusters(2).train(job("linear", model={"contrasts": contrasts}, features=features), deal(table, 1, 1))
    fit = sm.OLS(table.y, sm.add_constant(inputs_of(table).iloc[:, 2:])).fit()
    fitted = result.model
    assert fitted.terms["ward"].df == 2  # One level is redundant, and no row has the level for missing values.
    assert fitted.terms["ward"].p == pytest.approx(float(fit.f_test(np.eye(4)[2:]).pvalue), rel=0.01)
    assert fitted.terms["again"].model_dump() == {"chi2": None, "df": 0, "p": None}
    expected = fit.t_test([0, 1, -1, 0])
    assert fitted.contrasts["kept"].interval == pytest.approx(expected.conf_int()[0], rel=1e-3)
    assert fitted.contrasts["kept"].p == pytest.approx(float(expected.pvalue), rel=0.01)
    assert fitted.contrasts["lost"].estimate is None
    assert any("no test of the term again, the contrast lost, because" in warning for warning in result.warnings)


@pytest.mark.slow
def test_a_separated_term_has_no_test_and_spoils_no_other(clusters):
    table = table_for("logistic")
    table["site"] = np.where(np.arange(len(table)) < 20, "x", np.resize(["y", "z"], len(table)))
    table.loc[table.site == "x", "y"] = 0
    features = {"site": {"type": "category"}, "ward": FEATURES["ward"]}
    contrasts = {"sites": "site=y", "wards": "ward=b - ward=c"}
    spec = job("logistic", model={"contrasts": contrasts}, features=features, incomplete="drop")
    result, _ = clusters(2).train(spec, deal(table, 1, 1))
    rest = table[table.site != "x"]
    fit = sm.Logit(rest.y, sm.add_constant(inputs_of(rest).iloc[:, 2:].assign(z=(rest.site == "z") * 1))).fit(disp=0)
    fitted = result.model
    assert fitted.terms["site"].chi2 is fitted.contrasts["sites"].estimate is fitted.ratio_intervals["site=y"] is None
    assert any("no test of the term site, the contrast sites, because" in warning for warning in result.warnings)
    expected = wald(fit.params.to_numpy(), fit.cov_params().to_numpy(), [1, 2, 3])
    assert fitted.terms["ward"].chi2 == pytest.approx(expected, rel=0.02)
    assert fitted.contrasts["wards"].standard_error == pytest.approx(fit.t_test([0, 1, -1, 0, 0]).sd.item(), rel=0.02)


def test_a_term_with_as_many_coefficients_as_there_are_groups_has_no_test(clusters):
    table = table_for("linear").assign(family=np.repeat([0, 1, 2], 80))
    spec = job("linear", features=FEATURES, group="family", incomplete="drop")
    result, _ = clusters(2).train(spec, deal(table, 1, 2))
    assert result.model.terms["ward"].chi2 is None
    assert any("need more groups" in warning for warning in result.warnings)


@pytest.mark.parametrize(
    ("rule", "reference"),
    slow_except([("ward != 'a'", "d"), ("ward in ['b', 'c']", "c"), ("ward != 'd'", "a")], ("ward != 'a'", "d")),
)
def test_the_table_names_the_level_that_the_others_are_compared_with(clusters, rule, reference):
    table = table_for("logistic")
    spec = job("logistic", BINARY, features={"ward": FEATURES["ward"]}, where=[rule])
    plan = clusters(2).plan(spec, deal(table, 1, 2))
    result, _ = clusters(2).run(plan)

    odds = table.query(rule).groupby("ward").y.agg(lambda y: y.mean() / (1 - y.mean()))
    rows = Coefficients(result.model, plan.model.card, {}).ratios().rows
    ratios = {name.removeprefix("ward="): ratio for name, (ratio, *_) in rows if ratio is not None}
    assert ratios == pytest.approx(dict(odds / odds[reference]), rel=0.01)
    assert result.model.references == {"ward": reference}
    assert any("takes its place" in warning for warning in result.warnings) == (reference != "a")


@pytest.mark.slow
def test_a_penalised_fit_warns_of_a_reference_level_without_rows(clusters):
    spec = job("linear", NUMBER, {"l2": 0.001}, features={"ward": FEATURES["ward"]}, where=["ward != 'a'"])
    result, _ = clusters(2).train(spec, deal(table_for("linear"), 1, 2))
    assert any("no coefficient is a comparison with it" in warning for warning in result.warnings)
