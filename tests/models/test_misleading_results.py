"""Results that could be read wrongly: each says what it is, or why it is missing."""

import re

import numpy as np
import pandas as pd
import pytest
from support.cluster import plan_of
from support.disclosure import ONE_EPOCH, TABLE, X
from support.oracles import NUMBER, deal, job, private, statistics

from mpc_service import InputWarning
from mpc_service.common.inference import Predictor
from mpc_service.contract.errors import InputError, JobError
from mpc_service.contract.job.schema import Schema
from mpc_service.contract.results import summary
from mpc_service.contract.results.result import Receipts

WEEKS = {"weeks": {"type": "number", "range": [0, 14], "bins": [7]}}
SCHEMA = Schema(rows=100, columns={"thal": {"type": "category", "values": ["3", "7", "?"]}, "y": {"type": "number"}})


def with_plan(result, plan):
    return result.model_copy(update={"receipts": Receipts.model_construct(plan=plan.model_dump_json())})


def test_a_heading_has_the_fitted_rows_and_a_last_bin_its_true_name(clusters):
    table = TABLE.assign(weeks=TABLE.weeks % 15)
    spec = job("logistic", features=WEEKS, holdout=0.2, where=[{"column": "party", "in": ["site1"]}])
    plan = clusters(2).plan(spec, deal(table, 1, 1))
    result = with_plan(clusters(2).run(plan)[0], plan)
    assert summary.heading(result) == "Logistic regression on 96 rows from site1"
    assert f"Fitted on 96 rows, of which {result.model.events} are positive. Another 24 were held out." in list(
        summary.facts(result)
    )
    assert "weeks=[7,14)" in result.model.coefficients
    assert "weeks=[7,14]" in dict(summary.tables_of(result)["coefficients"].texts())
    assert any("weeks=[7,14] keeps the key weeks=[7,14)" in warning for warning in result.warnings)


def test_a_histograms_last_bin_is_shown_closed_and_keeps_its_key(clusters):
    table = TABLE.assign(weeks=TABLE.weeks % 15)
    asked = {
        "weeks": {"kind": "histogram", "column": "weeks"},
        "x": {"kind": "quantiles", "column": "x", "by": "weeks"},
    }
    plan = clusters(2).plan(statistics(asked, features=WEEKS), deal(table, 1, 1))
    result = with_plan(clusters(2).run(plan)[0], plan)
    assert result.statistics["weeks"].value["[7,14)"] == (table.weeks >= 7).sum()
    names = dict(summary.tables_of(result)["statistics"].texts())
    assert {"weeks  [0,7)", "weeks  [7,14]", "x  [7,14]  0.5"} <= names.keys()


@pytest.mark.parametrize(("value", "fix"), [("?", r"take '\?' out of data.missing"), ("NA", "a code of their own")])
def test_a_rule_on_a_missing_code_is_refused_with_the_way_to_say_it(value, fix):
    spec = statistics({"rows": {"kind": "count"}}, missing=["?"], where=[{"column": "thal", "in": [value]}])
    spec["data"]["features"] = {"thal": {"type": "category"}}
    with pytest.raises(JobError, match=f"counts as missing in 'thal'.*{fix}"):
        plan_of(spec, {"north": {"data": SCHEMA}, "south": {"data": SCHEMA}})


def test_a_value_that_a_statistics_category_does_not_list_fails_the_job(clusters):
    spec = statistics({"wards": {"kind": "histogram", "column": "ward"}})
    spec["data"]["features"] = {"ward": {"type": "category", "values": ["a", "b"]}}
    with pytest.raises(InputError, match="'ward' holds a value that the job does not list"):
        clusters(2).train(spec, deal(TABLE, 1, 1))


@pytest.mark.slow
def test_private_errors_say_that_they_were_capped_and_for_how_many_rows(clusters):
    random = np.random.default_rng(0)
    table = pd.DataFrame({"x": random.standard_normal(4000)})
    table["y"] = np.exp(7 + 0.3 * table.x + 1.6 * random.standard_normal(4000)).clip(0, 1e6)
    label = NUMBER | {"range": [0, 1e6]}
    spec = job("linear", label, features={"x": {"type": "number", "range": [-5, 5]}}, training=ONE_EPOCH)
    spec["data"]["holdout"] = {"column": "x", "at_least": 0}
    result, onnx = clusters(2).train(private(spec, 50), deal(table, 1, 1))
    (warning,) = [warning for warning in result.warnings if "cap each error" in warning]
    found = re.search(r"at (\S+)\. That affected about (\d+) .* give or take (\d+)", warning)
    cap, capped, margin = map(float, found.groups())
    held = table[table.x >= 0]
    missed = ((held.y - Predictor(onnx).predict(held)).abs() > cap).sum()
    assert missed > 2 * margin
    assert capped == pytest.approx(missed, abs=2 * margin + 0.1 * missed)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "metric"), [("logistic", "AUC"), ("linear", "R2")])
def test_a_private_result_says_why_it_lacks_a_metric(clusters, kind, metric):
    table = pd.concat([TABLE] * 10).assign(y=lambda rows: rows.y * (rows.weeks < 20))
    spec = job(kind, features=X, training=ONE_EPOCH, holdout={"column": "weeks", "at_least": 20})
    spec["data"]["label"] = spec["data"]["label"] | ({"range": [0, 1]} if kind == "linear" else {})
    result, _ = clusters(2).train(private(spec, 5), deal(table, 1, 1))
    assert getattr(result.metrics, metric.lower()) is None
    assert any(f"There is no {metric}, because" in warning for warning in result.warnings)


def test_predictions_keep_their_digits_and_wrong_input_is_reported(clusters):
    cluster = clusters(2)
    table = TABLE.assign(smokes=TABLE.sex == 1, y=1.7e9 + 1000 * TABLE.x + 500 * TABLE.sex)
    features = {"x": {"type": "number"}, "smokes": {"type": "category", "other": True}}
    label = NUMBER | {"range": [1.7e9 - 1e4, 1.7e9 + 1e4]}
    stored = cluster.store(job("linear", label, features=features), deal(table, 1, 1))
    model = Predictor(stored.onnx)

    recoded = table.assign(smokes=table.sex, x=table.x * 100)
    plan = cluster.plan({"task": "predict", "model": {"id": stored.card.id}}, [table, recoded], source=stored.card)
    result, _ = cluster.run(plan, stored.words)
    np.testing.assert_allclose(cluster.predictions(0).value, model.predict(table), rtol=0, atol=0.01)
    told = [home.path / "results/job-test/warnings.txt" for home in cluster.homes]
    assert not told[0].exists()
    assert "merged into the level (other), in 'smokes' (240)" in told[1].read_text()
    assert "clamped to it, in 'x'" in told[1].read_text()
    assert any("does not know '0', '1', which site1 has in 'smokes'" in warning for warning in result.warnings)
    assert any("site1 has values of 'x' far outside" in warning for warning in result.warnings)

    for spelt in (table.sex, table.sex.map({0: "no", 1: "yes"})):
        with pytest.warns(InputWarning, match="'smokes' has a level that the model does not know in 240 of 240 rows"):
            model.predict(table.assign(smokes=spelt))
    with pytest.warns(InputWarning, match="'x' has 2.. of 240 values far outside"):
        model.predict(table.assign(x=table.x * 100))


@pytest.mark.slow
def test_an_exposure_and_a_logarithm_in_other_units_are_reported(clusters):
    features = {"age": {"type": "number", "range": [1, 1000], "transform": "log"}}
    spec = job("poisson", NUMBER, features=features, exposure={"column": "weeks", "range": [1, 40]})
    model = Predictor(clusters(2).train(spec, deal(TABLE, 1, 1))[1])
    with pytest.warns(InputWarning, match="'weeks' has 1 of 1 values far outside"):
        model.predict({"age": [50], "weeks": [3650]})
    with pytest.warns(InputWarning, match="'age' has 1 of 1 values far outside"):
        model.predict({"age": [0.01], "weeks": [3]})
