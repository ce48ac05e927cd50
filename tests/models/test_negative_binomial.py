"""Negative binomial regression against statsmodels."""

import json
import warnings
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import optimize
from support.cluster import work
from support.oracles import NUMBER, assert_pooled, deal, job, run_onnx

from mpc_service.contract.errors import ServiceError
from mpc_service.contract.tasks.assembly import assemble
from mpc_service.contract.tasks.opening import reconstruct
from parties.node.auditing import audit_model
from parties.node.checkpoints import Checkpoints

FEATURES = {"age": {"type": "number"}, "ward": {"type": "category", "values": list("abc")}}
EXPOSURE = {"column": "days", "range": [0.01, 1000]}


def visits(level, dispersion, rows=400, frailty="gamma"):
    """Counts with a skewed exposure and a rare ward. A lognormal frailty has heavier tails than the model's."""
    random = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "id": range(rows),
            "family": np.arange(rows) // 5,
            "age": random.integers(20, 90, rows),
            "ward": random.choice(list("abc"), rows, p=[0.55, 0.4, 0.05]),
            "days": random.lognormal(0, 1, rows).round(2) + 0.01,
        }
    )
    means = level * np.exp((table.age - 55) / 30 + (table.ward == "b")) * table.days
    if frailty == "lognormal":
        means *= random.lognormal(0, np.sqrt(dispersion), rows)
    elif dispersion:
        means *= random.gamma(1 / dispersion, dispersion, rows)
    return table.assign(y=random.poisson(means))


def negative_binomial(model=None, training=None, **data):
    return job("negative_binomial", NUMBER, model, training, features=FEATURES, exposure=EXPOSURE, **data)


def inputs_of(table):
    columns = {"intercept": 1, "age": table.age, "ward=b": table.ward == "b", "ward=c": table.ward == "c"}
    return pd.DataFrame(columns, dtype=float)


def oracle(table, **how):
    """statsmodels' joint fit. Its own start often fails, so it gets one from a profile of the likelihood."""

    def glm(log_dispersion):
        family = sm.families.NegativeBinomial(alpha=np.exp(log_dispersion))
        return sm.GLM(table.y, inputs_of(table), family, exposure=table.days).fit()

    with warnings.catch_warnings(action="ignore"):
        best = optimize.minimize_scalar(lambda value: -glm(value).llf, bounds=(-14, 5), options={"xatol": 0.01}).x
        model = sm.NegativeBinomial(table.y, inputs_of(table), exposure=table.days)
        fit = model.fit([*glm(best).params, np.exp(best)], method="newton", disp=False, **how)
    assert fit.mle_retvals["converged"]
    return fit


def assert_fits(model, table, **how):
    fit = oracle(table, **how)
    assert_pooled(model, fit.params.drop("alpha").to_dict(), fit.bse.drop("alpha").to_dict())
    assert abs(model.dispersion - fit.params["alpha"]) < 0.05 * fit.bse["alpha"]
    assert model.log_likelihood == pytest.approx(fit.llf, abs=0.005 + 1e-8 * table.y.sum())
    assert model.converged
    return fit


def test_the_fit_and_its_predictions_are_those_of_statsmodels(clusters):
    table = visits(level=2, dispersion=0.8)
    spec = negative_binomial(training={"iterations": 9}, holdout={"column": "id", "at_least": 300})
    result, onnx = clusters(2).train(spec, deal(table, 1, 1))
    fit = assert_fits(result.model, table[:300])
    assert result.model.ratios["ward=b"] == pytest.approx(np.exp(fit.params["ward=b"]), rel=1e-3)
    held_out = table[300:]
    expected = fit.predict(inputs_of(held_out), exposure=held_out.days)
    np.testing.assert_allclose(run_onnx(onnx, held_out)["value"], expected, rtol=1e-3)
    assert result.metrics.rmse == pytest.approx(np.sqrt(np.mean((held_out.y - expected) ** 2)), rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("level", "dispersion", "frailty"),
    [(0.05, 2, "gamma"), (1000, 1e-4, "gamma"), (300, 12, "gamma"), (5, 4, "lognormal")],
    ids=["rare events", "nearly Poisson", "mostly zeros beside huge counts", "heavy tails"],
)
def test_awkward_counts(clusters, level, dispersion, frailty):
    table = visits(level, dispersion, frailty=frailty)
    result, _ = clusters(2).train(negative_binomial(), deal(table, 1, 1))
    assert_fits(result.model, table)


@pytest.mark.slow
def test_counts_that_are_not_whole_numbers(clusters):
    table = visits(level=2, dispersion=0.8)
    table["y"] *= 0.37
    result, _ = clusters(2).train(negative_binomial(), deal(table, 1, 1))
    assert_fits(result.model, table)


@pytest.mark.slow
def test_a_checkpoint_holds_the_dispersion(clusters):
    """The first attempt stops before its last pass, so the second has too few left in which to find the dispersion."""
    cluster, table = clusters(2), visits(level=2, dispersion=0.8)
    plan = cluster.plan(negative_binomial(training={"iterations": 9}), deal(table, 1, 1))

    def crashing(home):
        save = Checkpoints.save

        def save_no_outputs(checkpoints, step, shares):
            if home.path.name == "site1" and step > plan.model.steps:
                raise OSError
            save(checkpoints, step, shares)

        with (
            mock.patch("parties.node.worker.CHECKPOINT_ROUNDS", 1),
            mock.patch.object(Checkpoints, "save", save_no_outputs),
        ):
            return work(home, plan).failure

    assert cluster.on_nodes(crashing)[1]
    *outcomes, _ = cluster.attempt(plan)
    assert outcomes[0].usage.first_step == plan.model.steps - 1
    shares = [outcome.share for outcome in outcomes]
    assert not reconstruct(plan, shares)["fault:newton"]
    result, _ = assemble(plan, shares)
    assert_fits(result.model, table)


@pytest.mark.slow
def test_a_fit_passes_the_gate_and_an_owner_audits_it(clusters):
    cluster, table = clusters(2), visits(level=2, dispersion=0.8, rows=600)
    spec = negative_binomial(training={"iterations": 9}, holdout=0.5) | {"gate": 0.7, "release": ["site0"]}
    cluster.train(spec, deal(table, 1, 1))
    result = json.loads((cluster.homes[0].path / "results/job-test/result.json").read_text())
    assert result["gate"]["passed"]
    assert audit_model(cluster.homes[0], "model-test", lambda *_: None).verdict == "nothing found"


@pytest.mark.slow
def test_linked_columns_with_clustered_errors(clusters):
    table = visits(level=1, dispersion=2, frailty="lognormal")
    tables = [table[["id", "age", "days", "family"]], table[["id", "ward", "y"]][50:][::-1]]
    result, _ = clusters(2).train(negative_binomial(split="columns", id="id", group="family"), tables)
    linked = table[50:]
    assert_fits(result.model, linked, cov_type="cluster", cov_kwds={"groups": linked.family})


@pytest.mark.slow
def test_robust_errors_allow_for_the_dispersion_where_the_model_is_wrong(clusters):
    """The dispersion rises with age and the effect of age is curved, so the two kinds of score are correlated."""
    random = np.random.default_rng(2)
    table = visits(level=1, dispersion=0, rows=200).assign(age=random.normal(55, 10, 200), days=1.0)
    age = (table.age - 55) / 10
    shape = np.where(age > 1, 0.3, 5)
    table["y"] = random.poisson(random.gamma(shape, np.exp(1 + 0.3 * age + 0.4 * age**2) / shape))
    result, _ = clusters(2).train(negative_binomial({"errors": "robust"}), deal(table, 1, 1))
    assert_fits(result.model, table, cov_type="HC0")


@pytest.mark.slow
def test_counts_without_overdispersion_get_poissons_fit_and_a_warning(clusters):
    table = visits(level=3, dispersion=0)
    table["y"] = (3 * np.exp((table.age - 55) / 30) * table.days).round().astype(int)
    result, _ = clusters(2).train(negative_binomial(), deal(table, 1, 1))
    fit = sm.GLM(table.y, inputs_of(table), sm.families.Poisson(), exposure=table.days).fit()
    assert_pooled(result.model, fit.params.to_dict(), fit.bse.to_dict())
    assert any("use kind: poisson" in warning for warning in result.warnings)


@pytest.mark.slow
def test_a_penalty_is_on_the_standardised_coefficients(clusters):
    table = visits(level=2, dispersion=0.8)
    result, _ = clusters(2).train(negative_binomial(model={"l2": 100}), deal(table, 1, 1))
    likelihood = sm.NegativeBinomial(table.y, inputs_of(table), exposure=table.days)
    variances = inputs_of(table).var(ddof=0).to_numpy()

    def objective(parameters):
        """Before it is fitted, statsmodels' model takes the logarithm of the dispersion."""
        return 50 * (variances * parameters[:-1] ** 2).sum() - likelihood.loglike(parameters)

    unpenalised = oracle(table)
    best = optimize.minimize(objective, unpenalised.params, method="Nelder-Mead", tol=1e-7, options={"maxiter": 5000}).x
    best[-1] = np.exp(best[-1])
    ours = [result.model.intercept, *result.model.coefficients.values(), result.model.dispersion]
    assert np.abs((ours - best) / unpenalised.bse).max() < 0.05


@pytest.mark.slow
def test_a_dispersion_that_has_not_converged_is_an_error(clusters):
    """The coefficients need only a few steps on these counts, and the dispersion needs many more."""
    table = visits(level=1000, dispersion=1e-5, rows=100)
    with pytest.raises(ServiceError, match="did not converge in 6 iterations"):
        clusters(2).train(negative_binomial(training={"iterations": 6}), deal(table, 1, 1))


@pytest.mark.slow
def test_an_outlier_past_the_range_of_the_exponential(clusters):
    """The optimum of the clamped likelihood is 1.2 standard errors off."""
    table = visits(level=2, dispersion=0.8)
    random = np.random.default_rng(2)
    table["y"] = random.poisson(np.exp((table.age - 55) / 10) * table.days * random.gamma(2, 0.5, len(table)))
    table.loc[7, "age"] = 350
    result, _ = clusters(2).train(negative_binomial(), deal(table, 1, 1))
    assert_fits(result.model, table)
