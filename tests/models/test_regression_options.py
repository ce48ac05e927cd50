"""Row weights, offsets, robust errors and Firth's penalty, on both splits, against statsmodels and torch."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import torch
from scipy import optimize
from scipy.special import expit
from support.oracles import BINARY, NUMBER, assert_pooled, deal, job, private, run_onnx
from support.owners import contributed_plan, run_approved
from support.sweeps import slow_except

from mpc_service.contract.errors import InputError, JobError
from mpc_service.contract.job.contributions import Terms

FAMILIES = {"linear": sm.families.Gaussian(), "logistic": sm.families.Binomial(), "poisson": sm.families.Poisson()}
FEATURES = {"a": {"type": "number"}, "b": {"type": "number"}}


def table_for(kind, rows=400):
    random = np.random.default_rng(0)
    table = pd.DataFrame({"id": range(rows), "a": random.normal(size=rows), "b": random.exponential(30, rows)})
    table = table.assign(w=random.lognormal(3, 0.8, rows), shift=random.normal(0.5, 0.7, rows))
    predictor = 0.6 * table.a - table.b / 60 + table["shift"]
    labels = {
        "linear": predictor + table.a * random.normal(size=rows),
        "logistic": (random.random(rows) < expit(predictor)) * 1,
        "poisson": random.poisson(np.exp(predictor)),
    }
    return table.assign(y=labels[kind])


def design_of(table):
    return sm.add_constant(table[["a", "b"]]).rename(columns={"const": "intercept"})


def trained(clusters, kind, table, split, model=None, **data):
    label = BINARY if kind == "logistic" else NUMBER
    tables = deal(table, 1, 2)
    if split == "columns":
        data |= {"split": "columns", "id": "id"}
        tables = [table[["id", "a", "y"]], table.drop(columns=["a", "y"])[::-1]]
    return clusters(2).train(job(kind, label, model, features=FEATURES, **data), tables)


CASES = [(kind, split) for kind in FAMILIES for split in ("rows", "columns")]


@pytest.mark.parametrize(("kind", "split"), slow_except(CASES, ("linear", "rows"), ("logistic", "columns")))
def test_weights_and_an_offset(clusters, kind, split):
    table = table_for(kind)
    table.loc[5, "w"] = np.nan
    result, onnx = trained(clusters, kind, table, split, weights="w", offset="shift")
    used = table.dropna()
    fit = sm.GLM(used.y, design_of(used), FAMILIES[kind], offset=used["shift"], var_weights=used.w).fit(cov_type="HC0")
    assert_pooled(result.model, dict(fit.params), fit.bse)
    assert any("sampling weights" in warning for warning in result.warnings)
    outputs = run_onnx(onnx, used)
    predicted = outputs["probabilities"][:, 1] if kind == "logistic" else outputs["value"]
    np.testing.assert_allclose(predicted, fit.fittedvalues, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(("kind", "split"), slow_except(CASES, ("linear", "columns")))
def test_robust_errors(clusters, kind, split):
    table = table_for(kind)
    result, _ = trained(clusters, kind, table, split, {"errors": "robust"})
    fit = sm.GLM(table.y, design_of(table), FAMILIES[kind]).fit(cov_type="HC0")
    assert_pooled(result.model, dict(fit.params), fit.bse)
    assert result.model.groups is None


def test_a_weight_that_isolates_a_row_is_withheld_and_trimming_it_works(enforcing):
    table = table_for("linear")
    table.loc[0, "w"] = 1e6
    with pytest.raises(InputError, match="'weights': the weights in 'w' let a few rows outweigh"):
        enforcing.train(job("linear", features=FEATURES, weights="w"), deal(table, 1, 1))
    spec = job("linear", features=FEATURES, weights={"column": "w", "range": [0, 100]})
    result, _ = enforcing.train(spec, deal(table, 1, 1))
    fit = sm.WLS(table.y, design_of(table), table.w.clip(upper=100)).fit(cov_type="HC0")
    assert_pooled(result.model, dict(fit.params), fit.bse)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("largest", "bounds"),
    [([77], [76, 77]), ([1e6] * 8, [0, 1e6]), ([1], [1, 2])],
    ids=["one above the bottom", "eight outweigh the rest", "one below the top"],
)
def test_weights_that_single_a_few_rows_out_are_withheld(enforcing, largest, bounds):
    table = table_for("linear").assign(w=40.0)
    table.loc[: len(largest) - 1, "w"] = largest
    spec = job("linear", features=FEATURES, weights={"column": "w", "range": bounds})
    with pytest.raises(InputError, match="disclosure limit 'weights'"):
        enforcing.train(spec, deal(table, 1, 1))


@pytest.mark.slow
def test_weights_that_fill_too_little_of_their_range_are_an_error(enforcing):
    table = table_for("logistic")
    spec = job("logistic", features=FEATURES, weights={"column": "w", "range": [0, 1e11]})
    with pytest.raises(InputError, match="weights fill too little of their declared range"):
        enforcing.train(spec, deal(table, 1, 1))


@pytest.mark.slow
def test_a_level_with_next_to_no_weight_is_an_error_and_trimming_works(clusters):
    table = table_for("logistic")
    table["b"] = (table.id % 3 == 0) * 1
    table.loc[table.b == 1, "w"] *= 1e-5
    with pytest.raises(InputError, match="Raise the bottom of the range"):
        trained(clusters, "logistic", table, "rows", weights="w")
    result, _ = trained(clusters, "logistic", table, "rows", weights={"column": "w", "range": [0.01, 500]})
    fit = sm.GLM(table.y, design_of(table), FAMILIES["logistic"], var_weights=table.w.clip(0.01, 500))
    fit = fit.fit(cov_type="HC0")
    assert_pooled(result.model, dict(fit.params), fit.bse)


@pytest.mark.slow
def test_an_offset_that_fits_worse_than_chance(clusters):
    table = table_for("logistic")
    table["shift"] *= 14
    result, _ = trained(clusters, "logistic", table, "rows", offset="shift")
    fit = sm.Logit(table.y, design_of(table), offset=table["shift"]).fit(method="bfgs", maxiter=500, disp=False)
    assert fit.llf < -1.5 * np.log(2) * 512
    assert_pooled(result.model, dict(fit.params), fit.bse)


def test_a_weight_of_zero_is_an_error(clusters):
    table = table_for("linear", 40)
    table.loc[0, "w"] = 0
    with pytest.raises(InputError, match="column 'w' holds a weight that is not above 0"):
        trained(clusters, "linear", table, "rows", weights="w")


def firth_fit(design, label):
    """The maximum of the penalised likelihood, found by autograd and BFGS, and the errors from the information."""
    scales = np.abs(design).max().to_numpy()
    inputs = torch.tensor(design.to_numpy() / scales)
    signs = torch.tensor(2.0 * label.to_numpy() - 1)

    def information(coefficients):
        probabilities = torch.sigmoid(inputs @ coefficients)
        return (inputs.T * probabilities * (1 - probabilities)) @ inputs

    def loss(point):
        coefficients = torch.tensor(point, requires_grad=True)
        fit = torch.nn.functional.logsigmoid(signs * (inputs @ coefficients)).sum()
        value = -fit - torch.logdet(information(coefficients)) / 2
        return value.item(), torch.autograd.grad(value, coefficients)[0].numpy()

    best = optimize.minimize(loss, np.zeros(len(scales)), jac=True, method="BFGS", tol=1e-10).x
    errors = torch.linalg.inv(information(torch.tensor(best))).diag().sqrt().numpy()
    return dict(zip(design, best / scales, strict=True)), dict(zip(design, errors / scales, strict=True))


@pytest.mark.parametrize(
    ("separation", "split"),
    slow_except([("a level", "rows"), ("complete", "rows"), ("a level", "columns")], ("a level", "rows")),
)
def test_firths_penalty_gives_finite_estimates_under_separation(clusters, separation, split):
    table = table_for("logistic", 120)
    if separation == "complete":
        table["y"] = (table.a > 0) * 1
    else:
        table["b"] = (table.id < 10) * 1
        table.loc[table.b == 1, "y"] = 0
    result, _ = trained(clusters, "logistic", table, split, {"firth": True})
    assert_pooled(result.model, *firth_fit(design_of(table), table.y))
    assert (result.model.converged, result.model.separated) == (True, [])


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (job("trees", NUMBER, weights="w"), "data.weights: this is for a regression"),
        (job("mlp", NUMBER, {"errors": "robust"}), "model.errors: this belongs to kind: linear or"),
        (job("linear", model={"errors": "robust"}, training={"epochs": 1}), "model.errors: this needs Newton's method"),
        (private(job("linear", offset="shift")), "data.offset: private training lacks this"),
        (job("linear", features=FEATURES, weights="a"), "the weights 'a' is also a feature"),
        (job("logistic", model={"firth": True, "l2": 1}), "model.firth: this does not go with l2"),
        (job("linear", training={"iterations": 3, "early_stopping": True}), "least squares needs no passes"),
        (job("logistic", training={"early_stopping": True}), "early_stopping goes with iterations"),
    ],
)
def test_a_key_that_cannot_be_served_is_refused(clusters, spec, message):
    with pytest.raises((JobError, ValueError), match=message):
        clusters(2).plan(spec, deal(table_for("logistic", 40), 1, 1))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["linear", "logistic", "multinomial", "poisson", "negative_binomial"])
def test_contributed_rows_get_the_pooled_fit(clusters, kind):
    table = table_for("poisson").round(2)
    table["y"] = np.random.default_rng(1).negative_binomial(2, 2 / (2.5 + table.y))
    label = {"type": "number", "range": [0, 100]}
    model = {"linear": sm.OLS, "poisson": sm.Poisson, "negative_binomial": sm.NegativeBinomial}.get(kind, sm.MNLogit)
    if model is sm.MNLogit:
        label = {"type": "category", "values": [0, 1] if kind == "logistic" else [0, 1, 2]}
        table["y"] = table.y.clip(upper=label["values"][-1])
    features = {"a": {"type": "number", "range": [-10, 10]}, "b": {"type": "number", "range": [0, 1000]}}
    spec = job("logistic" if model is sm.MNLogit else kind, label | {"column": "y"}, features=features)
    cluster = clusters(2)
    terms = Terms(parties=cluster.parties, columns=features | {"y": label})
    found = run_approved(cluster, *contributed_plan(cluster, spec, table, terms)).model

    fit = model(table.y, design_of(table)).fit()
    values, errors = (pd.DataFrame(figures)[:3] for figures in (fit.params, fit.bse))
    for place, estimates in enumerate(found.classes.values() if found.classes else [found]):
        assert_pooled(estimates, dict(values[place]), dict(errors[place]))
