"""Levels without events, in tables so large that the rounding of the other rows can balance their gradient."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.special import expit
from support.oracles import NUMBER, assert_pooled, deal, job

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
    [("logistic", 150_000, -3), ("poisson", 20_000, -4), ("negative_binomial", 1500, -1)],
)
def test_levels_without_events_are_named_and_levels_with_one_are_fitted(clusters, kind, rows, intercept):
    table = table_with_levels(kind, rows, intercept, seed=0)
    model = clusters(2).train(job(kind, None if kind == "logistic" else NUMBER), deal(table, 1, 1))[0].model
    assert model.separated == [name for name in table if name.startswith("empty")]
    assert max(model.coefficients[name] for name in model.separated) < -5
    assert_the_rest_is_pooled(model, kind, table)


def test_a_separated_reference_level_takes_the_intercept_and_the_other_levels_with_it(clusters):
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.normal(size=(30_000, 8)), columns=list("abcdefgh"))
    table["ward"] = random.choice(["north", "south"], len(table))
    table["y"] = (random.random(len(table)) < expit(table.a - 1)).astype(int)
    table.loc[:6, ["ward", "y"]] = ["annex", 0]
    features = {name: {"type": "number"} for name in "abcdefgh"}
    features["ward"] = {"type": "category", "values": ["annex", "north", "south"]}
    model = clusters(2).train(job("logistic", features=features), deal(table, 1, 1))[0].model
    assert model.separated == ["intercept", "ward=north", "ward=south"]
