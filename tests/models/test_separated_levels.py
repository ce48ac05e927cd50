"""Levels with no events or few, in tables so large that the rounding of the other rows can balance their gradient."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from support.oracles import NUMBER, assert_pooled, deal, job

from mpc_service.contract.errors import InputError

pytestmark = pytest.mark.slow

DISPERSION = 0.5
ORACLES = {"logistic": sm.Logit, "poisson": sm.Poisson, "negative_binomial": sm.NegativeBinomial}


def table_with_levels(kind, rows, intercept, seed):
    """Six levels have no event. A level of a tenth of the rows has one, and so has a level of five rows."""
    random = np.random.default_rng(seed)
    table = pd.DataFrame({"a": random.normal(size=rows), "b": random.lognormal(size=rows)})
    predictor = intercept + 0.5 * table.a + 0.02 * table.b
    if kind == "logistic":
        table["y"] = (random.random(rows) < expit(predictor)).astype(int)
    else:
        table["y"] = random.poisson(np.exp(predictor) * random.gamma(1 / DISPERSION, DISPERSION, rows))

    sizes = {f"empty{place}": size for place, size in enumerate([1, 2, 7, 7, 30, rows // 50])}
    sizes |= {"large": rows // 10, "small": 5}
    start = 0
    for name, size in sizes.items():
        table[name] = table.index.isin(range(start, start + size)).astype(int)
        table.loc[table[name] == 1, "y"] = 0
        table.loc[start, "y"] = int(not name.startswith("empty"))
        start += size
    return table.sample(frac=1, random_state=1)


def patients(rows, columns, intercept=-1):
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.normal(size=(rows, columns)), columns=list("abcdefgh"[:columns]))
    return table.assign(y=(random.random(rows) < expit(table.a + intercept)).astype(int))


def with_level(table, rows, events):
    """The first rows make up a level that has so many events."""
    level = table.index < rows
    return table.assign(level=level.astype(int), y=table.y.mask(level, (table.index < events).astype(int)))


def assert_the_rest_is_pooled(model, kind, table):
    """In the limit, the other coefficients are those of the rows that no separated level has."""
    rest = table[~table[model.separated].any(axis=1)].drop(columns=model.separated)
    design = rest.drop(columns="y").assign(intercept=1.0)
    start = sm.GLM(rest.y, design, sm.families.Poisson()).fit().params.to_numpy()
    if kind == "negative_binomial":
        start = np.append(start, DISPERSION)
    fit = ORACLES[kind](rest.y, design).fit(start, method="newton", disp=0)
    assert fit.mle_retvals["converged"]
    unknown = dict.fromkeys(model.separated)
    assert_pooled(model, fit.params[design.columns].to_dict() | unknown, fit.bse, besides=unknown)


@pytest.mark.parametrize(
    ("kind", "rows", "intercept"),
    [("logistic", 150_000, -3), ("poisson", 20_000, -4), ("poisson", 5000, 5), ("negative_binomial", 1500, -1)],
)
def test_levels_without_events_are_named_and_levels_with_one_are_fitted(clusters, kind, rows, intercept):
    table = table_with_levels(kind, rows, intercept, seed=0)
    model = clusters(2).train(job(kind, None if kind == "logistic" else NUMBER), deal(table, 1, 1))[0].model
    assert model.separated == [name for name in table if name.startswith("empty")]
    assert max(model.coefficients[name] for name in model.separated) < -5
    assert_the_rest_is_pooled(model, kind, table)


def test_a_separated_reference_level_takes_the_intercept_and_the_other_levels_with_it(clusters):
    table = patients(30_000, 8)
    table["ward"] = np.where(table.index % 2, "north", "south")
    table.loc[:6, ["ward", "y"]] = ["annex", 0]
    features = {name: {"type": "number"} for name in "abcdefgh"}
    features["ward"] = {"type": "category", "values": ["annex", "north", "south"]}
    model = clusters(2).train(job("logistic", features=features), deal(table, 1, 1))[0].model
    assert model.separated == ["intercept", "ward=north", "ward=south"]


def test_the_intercept_of_a_reference_level_with_two_events_is_not_named_with_an_empty_level(clusters):
    table = with_level(patients(150_000, 1), rows=15_000, events=2)
    table["exposed"] = 1 - table.pop("level")
    table["empty"] = (table.index >= len(table) - 30).astype(int)
    table.loc[table["empty"] == 1, "y"] = 0
    model = clusters(2).train(job("logistic"), deal(table, 1, 1))[0].model
    assert model.separated == ["empty"]
    assert_the_rest_is_pooled(model, "logistic", table)


def test_a_level_with_a_few_events_among_huge_counts_is_fitted(clusters):
    table = patients(2000, 1)
    table["y"] = np.random.default_rng(1).poisson(20_000 * np.exp(0.2 * table.a))
    table = with_level(table, rows=100, events=5)
    model = clusters(2).train(job("poisson", NUMBER), deal(table, 1, 1))[0].model
    assert model.separated == []
    assert_the_rest_is_pooled(model, "poisson", table)


def test_the_advice_on_a_penalty_works_in_a_large_table(clusters):
    table = with_level(patients(70_000, 3), rows=7, events=0)
    weak = clusters(2).train(job("logistic", model={"l2": 0.01}), deal(table, 1, 1))[0]
    assert "Raise model.l2 tenfold" in weak.warnings[0]

    model = clusters(2).train(job("logistic", model={"l2": 1}), deal(table, 1, 1))[0].model
    assert model.separated == []
    inputs = table.drop(columns="y")
    scales = inputs.std(ddof=0)
    fit = LogisticRegression(C=1, tol=1e-12, solver="newton-cholesky").fit(inputs / scales, table.y)
    assert model.coefficients["level"] == pytest.approx(fit.coef_[0, -1] / scales.level, abs=0.04)


def test_a_level_of_tiny_weights_is_fitted_or_refused(clusters):
    table = with_level(patients(30_000, 8, intercept=-3), rows=600, events=3)
    design = table.drop(columns="y").assign(intercept=1.0)
    weights = np.where(table.level, 0.001, 1)
    model = clusters(2).train(job("logistic", weights="w"), deal(table.assign(w=weights), 1, 1))[0].model
    fit = sm.GLM(table.y, design, sm.families.Binomial(), var_weights=weights).fit(cov_type="HC0", tol=1e-12)
    assert_pooled(model, fit.params.to_dict(), fit.bse)
    assert model.separated == []

    one_event = with_level(table, rows=600, events=1).assign(w=weights)  # Rounding could move its error by 2%.
    result, _ = clusters(2).train(job("logistic", weights="w"), deal(one_event, 1, 1))
    assert result.model.separated == ["level"]
    assert any("with tiny weights looks separated" in warning for warning in result.warnings)

    smaller = np.where(table.level, 0.0003, 1)  # A table of under 8,192 rows could have these.
    with pytest.raises(InputError, match="a tiny part of the mean weight"):
        clusters(2).train(job("logistic", weights="w"), deal(table.assign(w=smaller), 1, 1))
