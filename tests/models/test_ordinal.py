"""The proportional odds model, against MASS::polr and statsmodels' OrderedModel."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import confusion_matrix, log_loss
from statsmodels.miscmodels.ordinal_model import OrderedModel
from support.oracles import assert_pooled, deal, job, run_onnx
from support.r import run_r

from mpc_service.contract.errors import JobError

GRADES = ["none", "mild", "moderate", "severe", "fatal"]
LABEL = {"column": "y", "type": "category", "values": GRADES}
FEATURES = {"year": {"type": "number"}, "dose": {"type": "number"}, "ward": {"type": "category"}}


def table_of(rows=300):
    """A column far from zero, one with a heavy tail, a rare level, and a rare class between others."""
    random = np.random.default_rng(0)
    table = pd.DataFrame({"year": random.normal(2010, 3, rows), "dose": random.lognormal(0, 1, rows)})
    table["ward"] = random.choice(list("abc"), rows, p=[0.6, 0.34, 0.06])
    latent = 0.2 * (table.year - 2010) + 0.5 * table.dose - (table.ward == "b") + random.logistic(size=rows)
    table["grade"] = np.digitize(latent, [-1, 0.5, 0.6, 3])
    return table.assign(y=np.take(GRADES, table.grade), id=range(rows), family=np.arange(rows) // 4)


def inputs_of(table):
    levels = pd.get_dummies(table.ward, prefix="ward", prefix_sep="=").iloc[:, 1:]
    return pd.concat([table[["year", "dose"]], levels], axis=1).astype(float)


def ordered_fit(table, offset=None):
    inputs = inputs_of(table) - [2010, 0, 0, 0]
    model = OrderedModel(table.grade.to_numpy(), inputs, offset=offset, distr="logit")
    return model.fit(method="newton", disp=0, maxiter=50), inputs


def test_the_fit_is_that_of_polr_and_its_export_predicts_alike(clusters):
    table = table_of()
    table["year"] -= 2008  # Or else the slope's error would be nearly all of each threshold's.
    model = {"contrasts": {"wards": "ward=b - ward=c"}}
    result, onnx = clusters(2).train(job("ordinal", LABEL, model, features=FEATURES), deal(table, 1, 2))
    polr = run_r(
        """fit <- MASS::polr(factor(grade) ~ year + dose + ward, table, Hess = TRUE,
                             control = list(reltol = 1e-14))
        list(values = unname(c(coef(fit), fit$zeta)), covariance = unname(vcov(fit)),
             log_likelihood = as.numeric(logLik(fit)), probabilities = unname(fitted(fit)))""",
        table=table,
    )
    values = np.array(polr["values"])
    covariance = np.array(polr["covariance"])
    errors = np.sqrt(np.diag(covariance))
    fitted = result.model
    names = list(inputs_of(table))
    assert_pooled(fitted, dict(zip(names, values, strict=False)), dict(zip(names, errors, strict=False)))
    assert list(fitted.thresholds) == ["none|mild", "mild|moderate", "moderate|severe", "severe|fatal"]
    thresholds = np.array([threshold.estimate for threshold in fitted.thresholds.values()])
    assert thresholds == pytest.approx(values[4:], abs=0.002)
    assert [threshold.standard_error for threshold in fitted.thresholds.values()] == pytest.approx(errors[4:], rel=0.02)
    assert fitted.log_likelihood == pytest.approx(polr["log_likelihood"], abs=0.01)
    wards = covariance[2:4, 2:4]
    assert fitted.terms["ward"].chi2 == pytest.approx(values[2:4] @ np.linalg.solve(wards, values[2:4]), rel=0.02)
    assert fitted.contrasts["wards"].standard_error == pytest.approx(np.sqrt([1, -1] @ wards @ [1, -1]), rel=0.02)
    assert any("order none < mild < moderate < severe < fatal" in warning for warning in result.warnings)
    np.testing.assert_allclose(run_onnx(onnx, table)["probabilities"], polr["probabilities"], atol=1e-3)


@pytest.mark.slow
def test_weights_an_offset_and_clusters_on_linked_rows(clusters):
    table = table_of(200)
    table = table.assign(w=1 + np.arange(200) % 3, shift=np.linspace(-1, 1, 200))
    keys = {"split": "columns", "id": "id", "weights": "w", "offset": "shift", "group": "family", "incomplete": "drop"}
    tables = [table[["id", "year", "y"]], table.drop(columns=["year", "y"])[::-1]]
    fitted = clusters(2).train(job("ordinal", LABEL, features=FEATURES, **keys), tables)[0].model
    repeated = table.loc[table.index.repeat(table.w)].reset_index()
    fit, _ = ordered_fit(repeated, repeated["shift"].to_numpy())
    scores = pd.DataFrame(fit.model.score_obs(fit.params.to_numpy())).groupby(repeated.family).sum().to_numpy()
    bread = fit.cov_params().to_numpy()
    errors = np.sqrt(np.diag(bread @ scores.T @ scores @ bread) * 50 / 49 * 199 / 192)
    assert_pooled(fitted, dict(fit.params[:4]), dict(zip(fit.params.index, errors, strict=True)))


@pytest.mark.slow
def test_a_model_that_stays_as_shares_scores_and_predicts(clusters):
    cluster = clusters(2)
    table = table_of(200)
    tables = deal(table, 1, 1)
    stored = cluster.store(job("ordinal", LABEL, features=FEATURES) | {"release": "none"}, tables)
    fit, inputs = ordered_fit(table)
    expected = np.asarray(fit.predict(inputs))
    metrics = cluster.use(stored, "evaluate", tables)[0].metrics
    assert metrics.log_loss == pytest.approx(log_loss(table.grade, expected), abs=1e-3)
    assert metrics.accuracy == pytest.approx(np.trace(confusion_matrix(table.grade, expected.argmax(1))) / 200)
    cluster.use(stored, "predict", tables)
    predicted = cluster.predictions(0)[[f"probability_{grade}" for grade in GRADES]]
    np.testing.assert_allclose(predicted, expected[:100], atol=1e-3)


@pytest.mark.slow
def test_a_level_with_only_the_highest_class_is_named(clusters):
    table = table_of(200)
    table.loc[table.ward == "c", ["y", "grade"]] = GRADES[-1], 4
    fitted = clusters(2).train(job("ordinal", LABEL, features=FEATURES), deal(table, 1, 1))[0].model
    assert fitted.separated == ["ward=c"]
    assert fitted.terms["ward"].chi2 is None
    rest = table[table.ward != "c"]
    fit = OrderedModel(rest.grade.to_numpy(), inputs_of(rest) - [2010, 0, 0], distr="logit").fit(
        method="newton", disp=0
    )
    assert_pooled(fitted, dict(fit.params[:3]) | {"ward=c": 0}, fit.bse, besides=["ward=c"])


@pytest.mark.parametrize(
    ("label", "model", "message"),
    [
        ({"column": "flag", "type": "category"}, {}, "at least 3 classes"),
        ({"column": "grade", "type": "number"}, {}, "cannot learn a number label"),
        (LABEL, {"class_weight": "balanced"}, "model.class_weight"),
        (LABEL, {"firth": True}, "model.firth"),
    ],
)
def test_what_does_not_suit_the_model_is_refused(clusters, label, model, message):
    table = table_of(60).assign(flag=np.resize(["no", "yes"], 60))
    with pytest.raises(JobError, match=message):
        clusters(2).plan(job("ordinal", label, model, features=FEATURES), deal(table, 1, 1))
