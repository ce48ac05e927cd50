"""Cross-validated metrics, the Brier score and the calibration slope, against scikit-learn and statsmodels."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from sklearn import metrics as reference
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.pipeline import make_pipeline
from support.cluster import secret
from support.oracles import NUMBER, assert_pooled, deal, job, pooled_fit
from support.owners import policy, result_of

from mpc_service.contract.errors import JobError
from mpc_service.contract.tasks.opening import disclosure_of, outputs_of, reconstruct
from mpc_service.contract.validation.draft import Job
from parties.data.encoding import encode_table
from parties.learning.evaluation.calibration import Predictions, logistic_slopes
from parties.learning.local.derived import assign_folds
from parties.node.vault import Vault

FEATURES = {"x": {"type": "number"}, "z": {"type": "number"}}


def table_of(rows, seed=0):
    """A heavy tail in x, and a drift along the rows, so that sites differ."""
    random = np.random.default_rng(seed)
    drift = np.linspace(-1, 1, rows)
    table = pd.DataFrame({"x": random.standard_t(3, rows).round(3), "z": (random.normal(size=rows) + drift).round(3)})
    signal = table.x - 0.5 * table.z + drift
    return table.assign(y=1 * (signal + random.logistic(size=rows) > 0), amount=50 + 4 * signal + 9 * drift**2)


def assert_binary(metrics, label, logits):
    probabilities = 1 / (1 + np.exp(-logits))
    slope = sm.Logit(np.asarray(label), sm.add_constant(logits)).fit(disp=0).params[1]
    assert metrics.rows == len(label)
    assert metrics.brier == pytest.approx(reference.brier_score_loss(label, probabilities), rel=2e-3)
    assert metrics.log_loss == pytest.approx(reference.log_loss(label, probabilities), rel=2e-3)
    assert metrics.auc == pytest.approx(reference.roc_auc_score(label, logits), abs=1e-3)
    assert metrics.calibration_slope == pytest.approx(slope, rel=5e-3)


@pytest.mark.slow
def test_leaving_one_site_out(clusters):
    table = table_of(300)
    table.loc[::7, "z"] = np.nan
    sites = deal(table, 3, 2, 2)
    cluster = clusters(3)
    plan = cluster.plan(job("logistic", features=FEATURES, folds="party") | {"by_party": True}, sites)
    result, _ = cluster.run(plan)
    cluster.assert_cost_is_quoted(plan)

    site = np.repeat(range(3), [len(own) for own in sites])
    model = make_pipeline(SimpleImputer(), LogisticRegression(C=np.inf, tol=1e-10))
    logits = cross_val_predict(model, table[["x", "z"]], table.y, cv=PredefinedSplit(site), method="decision_function")
    assert_binary(result.metrics, table.y, logits)
    for rank, party in enumerate(cluster.parties):
        assert_binary(result.metrics_by_party[party], table.y[site == rank], logits[site == rank])
    assert result.metrics.folds == 3
    assert_pooled(result.model, *pooled_fit("logistic", table[["x", "z"]].fillna(table.z.mean()), table.y)[:2])
    assert not [warning for warning in result.warnings if "the fit without" in warning]

    told = " ".join(disclosure_of(plan))
    assert "passes the fit without each of the 3 sites takes" in told
    assert "passes the fit of the calibration slope takes" in told
    assert [name for name in outputs_of(plan) if name.startswith(("weight", "bias"))] == ["weight:0", "bias:0"]


@pytest.mark.slow
def test_seeded_folds_of_whole_groups_for_a_number(clusters):
    table = table_of(240).assign(family=np.arange(240) // 3)
    table["amount"] += np.random.default_rng(1).normal(size=80).repeat(3) * 5
    sites = deal(table, 1, 1)
    cluster = clusters(2)
    spec = job("linear", NUMBER | {"column": "amount"}, features=FEATURES, folds=4, group="family", seed=7)
    plan = cluster.plan(spec, sites)
    result, _ = cluster.run(plan)
    cluster.assert_cost_is_quoted(plan)

    folds = []
    for rank, party in enumerate(cluster.parties):
        own = encode_table(
            plan,
            party,
            Vault(cluster.homes[rank]).read("data", Vault(cluster.homes[rank]).fingerprint("data")),
            "not the job's secret",
        )
        folds.append(assign_folds(plan, rank, len(own.places), own.groups)[np.argsort(own.places)])
    fold = pd.Series(np.concatenate(folds))
    assert fold.groupby(table.family).nunique().max() == 1
    assert fold.value_counts().tolist() == [60] * 4
    predicted = cross_val_predict(LinearRegression(), table[["x", "z"]], table.amount, cv=PredefinedSplit(fold))
    assert result.metrics.rmse == pytest.approx(reference.root_mean_squared_error(table.amount, predicted), rel=1e-4)
    assert result.metrics.r2 == pytest.approx(reference.r2_score(table.amount, predicted), abs=1e-4)
    assert result.metrics.calibration_slope == pytest.approx(np.polyfit(predicted, table.amount, 1)[0], abs=1e-4)


@pytest.mark.slow
def test_a_fold_that_fails_leaves_the_model_and_no_metrics(clusters):
    north, south = deal(table_of(120), 1, 1)
    spec = job("logistic", features=FEATURES, folds="party")
    result = result_of(clusters(2), spec, [north, south.assign(y=1)])
    assert result.metrics is None
    assert result.model.coefficients
    assert "There are no metrics, because the fit without some site failed" in " ".join(result.warnings)


@pytest.mark.slow
def test_a_fold_that_is_separated_or_lacks_a_level_is_reported(clusters):
    table = table_of(160).assign(ward="a")
    table.loc[:9, ["ward", "y"]] = "b", 1  # The other site has this ward with both labels, and alone has the third.
    table.loc[100:119, "ward"] = "b"
    table.loc[120:139, "ward"] = "c"
    spec = job("logistic", features={"ward": {"type": "category", "values": list("abc")}}, folds="party")
    result = result_of(clusters(2), spec, deal(table, 1, 1))
    assert not result.model.separated
    assert "In the fit without some site a coefficient has no finite estimate" in " ".join(result.warnings)
    assert "In the fit without some site a level or column was constant" in " ".join(result.warnings)


@pytest.mark.slow
@pytest.mark.parametrize(("exposed", "enforce", "has_metrics"), [(3, True, False), (5, True, True), (1, False, True)])
def test_a_site_is_not_scored_by_the_coefficient_of_a_few_rows_elsewhere(clusters, exposed, enforce, has_metrics):
    """The first site's slope would be its own difference of means over that of the second site's exposed rows."""
    table = table_of(120).assign(x=[0, 1] * 30 + [1] * exposed + [0] * (60 - exposed))
    spec = job("linear", NUMBER | {"column": "amount"}, features={"x": {"type": "number"}}, folds="party")
    with policy(clusters(2), "by_party: true", enforce):
        result = result_of(clusters(2), spec | {"by_party": True}, deal(table, 1, 1))
    assert result.model.coefficients
    assert [bool(own) for own in (result.metrics, *result.metrics_by_party.values())] == [has_metrics] * 3
    assert any("without some site has a level" in warning for warning in result.warnings) == (exposed < 5)


@pytest.mark.slow
def test_a_site_is_not_scored_by_the_coefficient_of_one_far_row_elsewhere(clusters):
    """Among the pooled rows, the first site's wide spread hides the leverage of the second site's far row."""
    narrow = np.linspace(49, 51, 29)
    table = table_of(60).assign(x=[*np.linspace(1, 99, 30), *narrow, 90])
    spec = job("linear", NUMBER | {"column": "amount"}, features={"x": {"type": "number"}}, folds="party")
    with policy(clusters(2), "by_party: true", True):
        result = result_of(clusters(2), spec | {"by_party": True}, deal(table, 1, 1))
    assert result.model.coefficients
    assert not any([result.metrics, *result.metrics_by_party.values()])
    assert "too much leverage" in " ".join(result.warnings)


@pytest.mark.slow
def test_calibration_slopes_of_awkward_predictions(clusters):
    random = np.random.default_rng(2)
    truth = random.normal(size=400) * 2
    label = 1.0 * (truth + random.logistic(size=400) > 0)
    rare = 1.0 * (truth - 5 + random.logistic(size=400) > 0)
    fitted = {
        "far too extreme": (truth * 40, label),
        "far too timid": (truth / 100 + 3, label),
        "reversed": (-truth, label),
        "rare": (truth, rare),
        "an outlier": (np.append(truth[1:], 900), np.append(label[1:], 1)),
    }
    without = [(truth, 1.0 * (truth > 0)), (truth, label * 0), (truth * 0 + 1, label), (truth * 1000, label)]

    def program():
        weight = np.append(np.ones(400), np.zeros(50))  # Padding may have any prediction.
        scopes = [
            Predictions(
                *(secret(column[:, None]) for column in (weight, np.pad(x, (0, 50), "wrap"), np.pad(y, (0, 50))))
            )
            for x, y in [*fitted.values(), *without]
        ]
        return dict(enumerate(logistic_slopes(scopes, stops_early=False)))

    found = list(clusters(2).compute(program).values())
    for own, (name, (x, y)) in zip(found, fitted.items(), strict=False):
        expected = LogisticRegression(C=np.inf, solver="newton-cholesky", tol=1e-12).fit(x[:, None], y).coef_[0, 0]
        assert (own["has_slope"], own["slope"]) == (1, pytest.approx(expected, rel=2e-3)), name
    assert [(own["has_slope"], own["slope"]) for own in found[len(fitted) :]] == [(0, 0)] * len(without)


@pytest.mark.slow
def test_an_evaluation_has_both_figures_unless_a_class_is_small(enforcing):
    stored = enforcing.store(job("logistic", features=FEATURES), deal(table_of(200), 1, 1))
    table = table_of(150, seed=3)
    model = stored.result.model
    logits = (model.intercept + table[["x", "z"]] @ pd.Series(model.coefficients)).to_numpy()
    table = table[(table.x.abs() < 3) & (table.z.abs() < 2)]
    assert_binary(enforcing.use(stored, "evaluate", deal(table, 1, 1))[0].metrics, table.y, logits[table.index])

    few = table.assign(y=1 * (np.arange(len(table)) % 70 == 0))
    plan = enforcing.plan({"task": "evaluate", "model": {"id": stored.card.id}}, deal(few, 1, 1), source=stored.card)
    enforcing.run(plan, stored.words)
    opened = reconstruct(plan, enforcing.shares)
    assert [opened[f"/{name}"] for name in ("positives", "brier", "slope", "has_slope")] == [-1, 0, 0, 0]


@pytest.mark.parametrize(
    ("spec", "reason"),
    [
        (job("logistic", folds=5, holdout=0.2), "data.folds scores every row"),
        (job("poisson", NUMBER, folds=5), "this is for kind: logistic or linear"),
        (job("trees", folds=5), "this is for a regression"),
        (job("logistic", folds=5, split="columns", id="id"), "needs a split by rows"),
        (job("logistic", folds=2, group="Party"), "write folds: party"),
        (job("logistic", folds=5, weights="w"), "does not go with data.weights"),
        (job("logistic", folds=5, incomplete="multiple"), "draws on the labels"),
        (job("logistic", folds=5, training={"epochs": 2}), "needs Newton's method"),
        (job("logistic", folds=5) | {"privacy": {"epsilon": 1}}, "private training lacks this"),
        ({"task": "evaluate", "model": {"id": "old"}, "data": {"folds": 5}}, "task: evaluate has no use"),
    ],
)
def test_folds_are_refused_where_they_do_not_apply(spec, reason):
    with pytest.raises(JobError, match=reason):
        Job.model_validate(spec)


def test_a_site_cannot_be_left_out_of_a_model_that_has_party(clusters):
    spec = job("logistic", features={"party": {"type": "category"}}, folds="party")
    del spec["data"]["holdout"]  # With folds, the default is none.
    with pytest.raises(JobError, match="no coefficient to predict that site"):
        clusters(2).plan(spec, deal(table_of(60), 1, 1))
