"""Study designs under a row split, against statsmodels on the pooled table."""

import re

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from sklearn.metrics import roc_auc_score
from support.oracles import assert_pooled, deal, job, pooled_fit, run_onnx
from support.studies import DESIGN, FEATURES, people, study_inputs
from support.sweeps import slow_except

from mpc_service.contract.errors import InputError
from mpc_service.contract.validation.draft import parse_job

NUMBERS = {"age": {"type": "number"}, "dose": {"type": "number"}}


@pytest.mark.slow
def test_the_four_hospitals_by_site(clusters, reference):
    paths = sorted((reference / "data/heart").glob("*.csv"))
    text = (reference / "jobs/heart-sites.yaml").read_text()
    for rank, path in enumerate(paths):
        text = re.sub(rf"\b{path.stem}\b", f"site{rank}", text)
    result, _ = clusters(4).train(parse_job(text.encode(), False), paths)
    assert (result.rows, result.data.dropped_rows) == (839, 81)
    assert result.model.log_likelihood == pytest.approx(-371.763, abs=1e-3)
    known = {
        "log(trestbps)": (1.96228, 0.71480),
        "cp=4": (1.53860, 0.38815),
        "party=site2": (2.35435, 0.41571),
        "age:sex": (0.00104, 0.02645),
    }
    for name, (value, error) in known.items():
        assert result.model.coefficients[name] == pytest.approx(value, abs=0.05 * error)
        assert result.model.standard_errors[name] == pytest.approx(error, rel=0.02)


@pytest.mark.slow
def test_repeated_measures_of_parkinsons(clusters, reference):
    table = pd.read_csv(reference / "data/parkinsons/parkinsons_updrs.csv")
    spec = parse_job((reference / "jobs/parkinsons-repeated.yaml").read_bytes(), False)
    model = clusters(3).train(spec, [table[table["subject#"] % 3 == rank] for rank in range(3)])[0].model
    assert (model.groups, model.standard_errors["age"]) == (42, pytest.approx(0.15482, rel=0.02))
    assert_pooled(
        model, *pooled_fit("linear", table[list(spec.data.features)], table.total_UPDRS, table["subject#"])[:2]
    )


@pytest.mark.parametrize("incomplete", slow_except(["impute", "drop"], "impute"))
def test_rules_transforms_and_interactions_and_the_exported_model(clusters, incomplete):
    table = people(900)
    spec = job("logistic", incomplete=incomplete, **DESIGN)
    result, onnx = clusters(2).train(spec, deal(table, 2, 1))
    used, inputs, counts = study_inputs(table, incomplete)
    values, errors, fit = pooled_fit("logistic", inputs, used.y)
    assert_pooled(result.model, values, errors)
    assert (result.rows, result.data.model_dump(exclude_none=True, exclude={"flow"})) == (len(used), counts)
    chances = run_onnx(onnx, used.fillna({"ward": ""}))["probabilities"][:, 1]
    np.testing.assert_allclose(chances, fit.predict(), atol=1e-4)


@pytest.mark.parametrize("kind", slow_except(["logistic", "multinomial"], "logistic"))
def test_clustered_errors_of_classes(clusters, kind):
    table = people(600).dropna()
    table["y"] += (kind == "multinomial") * (table.family % 2) * table.y
    label = {"column": "y", "type": "category", "values": sorted(set(table.y.tolist()))}
    sites = [table[table.family % 3 == 0], table[table.family % 3 > 0]]
    model = clusters(2).train(job("logistic", label, features=NUMBERS, group="family"), sites)[0].model
    assert model.groups == table.family.nunique()
    if kind == "logistic":
        assert_pooled(model, *pooled_fit(kind, table[["age", "dose"]], table.y, table.family)[:2])
    else:
        design = sm.add_constant(table[["age", "dose"]].to_numpy())
        fit = sm.MNLogit(table.y.to_numpy(), design).fit(
            disp=0, cov_type="cluster", cov_kwds={"groups": table.family.to_numpy()}
        )
        np.testing.assert_allclose(
            [list(own.standard_errors.values()) for own in model.classes.values()], fit.bse.T, rtol=0.02
        )


@pytest.mark.parametrize(
    ("holdout", "is_held"),
    [
        pytest.param({"column": "party", "in": ["site1"]}, lambda table: table.index >= 400, marks=pytest.mark.slow),
        ({"column": "seen", "at_least": "2024-09-01"}, lambda table: table.seen >= "2024-09-01"),
    ],
    ids=["site", "period"],
)
def test_a_site_or_a_period_is_held_out(clusters, holdout, is_held):
    table = people(600)
    spec = job("logistic", features={"age": {"type": "number"}}, holdout=holdout, incomplete="drop")
    result, _ = clusters(2).train(spec, deal(table, 2, 1))
    training, held = table[~is_held(table)], table[is_held(table)]
    assert_pooled(result.model, *pooled_fit("logistic", training[["age"]], training.y)[:2])
    assert (result.metrics.rows, result.metrics.auc) == (len(held), pytest.approx(roc_auc_score(held.y, held.age)))


def test_a_group_is_held_out_whole(clusters):
    """Sizes are powers of two, so the holdout's size tells which groups are in it, and the mean label checks that."""
    table = pd.DataFrame({"who": np.repeat(np.arange(8), 2 ** np.arange(8))}).assign(a=lambda own: own.index % 2)
    table["y"] = table.who + 0.5
    spec = job("linear", features={"a": {"type": "number"}}, group="who", holdout=0.6, seed=3)
    spec["data"]["where"] = [{"column": "party", "in": ["site0"]}]
    result, onnx = clusters(2).train(spec, [table, table])
    training = table[result.metrics.rows >> table.who.to_numpy() & 1 == 0]
    assert result.model.groups == training.who.nunique() < 8
    assert run_onnx(onnx, training)["value"].mean() == pytest.approx(training.y.mean(), abs=1e-4)


@pytest.mark.slow
def test_a_seed_repeats_the_split_and_the_start(clusters):
    table, cluster = people(200), clusters(2)

    def chances(seed, job_id):
        spec = job("mlp", model={"hidden": [4]}, training={"epochs": 1}, features=NUMBERS, holdout=0.3, seed=seed)
        return run_onnx(cluster.train(spec, deal(table, 1, 1), job_id)[1], table)["probabilities"]

    first = chances(1, "job-first")
    np.testing.assert_allclose(chances(1, "job-second"), first, atol=1e-3)
    assert np.abs(chances(2, "job-first") - first).max() > 0.02


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"where": [{"column": "agee", "at_least": 1}]}, "data.where.0: there is no column 'agee'.*did you mean 'age'"),
        ({"where": [{"column": "seen", "at_least": 1}]}, "data.where.0: column 'seen' is date"),
        (
            {"where": [{"column": "ward", "at_least": 1}]},
            "site0: column 'ward' holds text where a rule expects numbers",
        ),
        ({"where": [{"column": "age", "at_least": 500}]}, "too few training rows"),
        ({"where": [{"column": "family", "in": [3]}], "group": "family", "model": {"l2": 1}}, "in one group"),
        ({"group": "ward"}, "column 'ward' is empty in some rows"),
        ({"interactions": [["age", "ward"]]}, "data.interactions: 'ward' is not .* among the features"),
        ({"features": {"dose": FEATURES["dose"] | {"range": None}}}, "data.features.dose: log needs a range"),
    ],
    ids=range(8),
)
def test_a_design_that_cannot_work_says_why(clusters, data, message):
    with pytest.raises(InputError, match=message):
        clusters(2).train(job("linear", **{"features": NUMBERS} | data), [people(300), people(300).assign(family=-1)])
