"""Likelihood-ratio tests between a study's analyses: their figures, and the pairs that must get none."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from support.cluster import plan_of

from mpc_service.contract.job.schema import Column, Schema
from mpc_service.contract.models.fitted import FittedModel
from mpc_service.contract.results.nesting import likelihood_ratio_tests
from mpc_service.contract.results.result import DataCounts, Result

NUMBER = Column(type="number", range=(1, 9))
COLUMNS = dict.fromkeys("abw", NUMBER) | {
    "ward": Column(type="category", values=["x", "y", "z"]),
    **dict.fromkeys("yz", Column(type="number", range=(0, 1), values=["0", "1"])),
}
CATALOGUES = {party: {"data": Schema(rows=100, columns=COLUMNS)} for party in ("north", "south", "west")}


def job(formula, kind="logistic", model=None, **data):
    return {
        "formula": formula,
        "model": {"kind": kind, **(model or {})},
        "data": {"holdout": 0, "incomplete": "drop"} | data,
    }


def compared(smaller, larger, imputed=0, **larger_model):
    """The tests and the warnings of two jobs, with results in which the larger's log-likelihood is higher by 3."""
    plans = {"smaller": plan_of(smaller, CATALOGUES), "larger": plan_of(larger, CATALOGUES)}
    results = {}
    for (name, plan), changes in zip(plans.items(), [{"log_likelihood": -103}, larger_model], strict=True):
        fitted = {"rows": 250, "log_likelihood": -100, "coefficients": dict.fromkeys(plan.design.input_names, 1)}
        model = FittedModel(id="model", kind=plan.job.model.kind, **fitted | changes)
        counts = DataCounts(dropped_rows=0, imputed_cells=imputed, clamped_cells=0)
        results[name] = Result(id=name, parties=plan.parties, model=model, data=counts)
    return likelihood_ratio_tests(plans, results)


@pytest.mark.parametrize(
    ("smaller", "larger", "df"),
    [
        (job("y ~ a"), job("y ~ ward + a"), 2),
        (job("Surv(w, y) ~ a", "cox"), job("Surv(w, y) ~ a + b", "cox", {"proportional_hazards": True}), 1),
        (job("y ~ a + ward"), job("y ~ C(ward, ref='z') * a"), 2),
        (job("y ~ a"), job("y ~ rcs(a, [2, 4, 6, 8])", model={"contrasts": {"slope": "a"}}), 2),
        (job("y ~ log(a)", where=["b > 2", "a < 8"]), job("y ~ log(a) + b", where=["a < 8", "b > 2"]), 1),
        (job("y ~ a", incomplete="impute"), job("y ~ a + b", incomplete="impute"), 1),
    ],
)
def test_nested_analyses_are_tested(smaller, larger, df):
    (test,), warnings = compared(smaller, larger)
    assert (test.smaller, test.larger, test.chi2, test.df, warnings) == ("smaller", "larger", 6, df, [])


@pytest.mark.parametrize(
    ("smaller", "larger"),
    [
        (job("y ~ a"), job("y ~ b + ward")),
        (job("y ~ a"), job("y ~ log(a) + b")),
        (job("y ~ a"), job("y ~ cut(a, [3, 6]) + b")),
        (job("y ~ a"), job("y ~ a + b", features={"a": {"type": "number", "range": [2, 5]}})),
        (job("y ~ d", derive={"d": "a > 3"}), job("y ~ d + b", derive={"d": "a > 4"})),
        (job("y ~ a"), job("z ~ a + b")),
        (job("y ~ a"), job("y ~ a + b", "linear")),
        (job("y ~ a"), job("y ~ a + b + offset(w)")),
        *((job("y ~ a", **keys), job("y ~ a + b", **keys)) for keys in [
            {"model": {"l2": 1}},
            {"model": {"firth": True}},
            {"model": {"errors": "robust"}},
            {"model": {"class_weight": "balanced"}},
            {"weights": "w"},
            {"group": "ward"},
            {"holdout": 0.2, "seed": 1},
            {"incomplete": "impute"},
        ]),
    ],
)  # fmt: skip
def test_other_pairs_get_no_test(smaller, larger):
    assert compared(smaller, larger, imputed=7) == ([], [])


@pytest.mark.parametrize(
    ("data", "model", "reason"),
    [
        ({}, {"rows": 249}, "their rows differ (250 and 249)"),
        ({"where": ["b > 2"]}, {}, "choose their rows differently"),
        ({"parties": ["north", "west"]}, {}, "choose their rows differently"),
        ({"missing": [9]}, {}, "choose their rows differently"),
        ({}, {"redundant": ["b"]}, "is redundant"),
        ({}, {"separated": ["b"]}, "no finite estimate"),
        ({}, {"log_likelihood": -104}, "fits better"),
    ],
)
def test_a_nested_pair_without_a_test_is_told_why(data, model, reason):
    tests, warnings = compared(job("y ~ a"), job("y ~ a + b", **data), **model)
    assert not tests
    assert [reason in warning for warning in warnings] == [True]


ORACLES = {
    "linear": ("size", lambda formula, table: smf.ols(formula, table).fit()),
    "poisson": ("visits", lambda formula, table: smf.glm(formula, table, family=sm.families.Poisson()).fit()),
    "logistic": ("grade", lambda formula, table: smf.mnlogit(formula, table).fit(disp=0)),
}


@pytest.mark.data
@pytest.mark.parametrize("rows", [400, 40_000])
@pytest.mark.parametrize("kind", ORACLES)
def test_the_statistic_is_that_of_the_pooled_rows(clusters, kind, rows):
    random = np.random.default_rng(rows)
    table = pd.DataFrame(
        {"a": random.standard_t(3, rows), "ward": random.choice(list("xyz"), rows, p=[0.6, 0.36, 0.04])}
    )
    score = np.tanh(table.a) + (table.ward == "z") * 10 / rows**0.5
    table["size"] = score + random.standard_t(3, rows)
    table["visits"] = random.poisson(np.exp(0.3 * score))
    table["grade"] = np.digitize(score + random.logistic(size=rows), [-0.5, 1])
    label, oracle = ORACLES[kind]
    formulas = {"smaller": f"{label} ~ a", "larger": f"{label} ~ a + ward"}
    cluster = clusters(2)
    plans, results = {}, {}
    for name, formula in formulas.items():
        plans[name] = cluster.plan(job(formula, kind), [table[: rows // 2], table[rows // 2 :]])
        results[name], _ = cluster.run(plans[name])
    (test,), _ = likelihood_ratio_tests(plans, results)
    smaller, larger = (oracle(formula, table) for formula in formulas.values())
    assert test.df == larger.df_model - smaller.df_model
    assert test.chi2 == pytest.approx(2 * (larger.llf - smaller.llf), abs=1e-3 + 2e-7 * rows)
