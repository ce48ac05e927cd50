"""In a column of codes, `0389` and `389` stay different, from the file to the predictions."""

import numpy as np
import pandas as pd
import pytest
from support.cluster import plan_of
from support.files import read
from support.oracles import assert_pooled, job, pooled_fit, statistics

from mpc_service.common.inference import InputWarning, Predictor
from mpc_service.contract.errors import JobError
from mpc_service.contract.job.contributions import Contributed, Terms
from mpc_service.contract.privacy.row_sets import terms_of
from mpc_service.contract.validation.draft import Job
from mpc_service.contract.validation.signed_jobs import departure, narrowing
from parties.data.draft import draft_schema

EFFECTS = {"250.0": 0, "250.00": 1, "0389": 2, "389": 3, "V586": 4}
DIAGNOSES = np.repeat(list(EFFECTS), [6, 8, 10, 20, 16])
TABLE = pd.DataFrame({"diag": DIAGNOSES, "y": [EFFECTS[code] for code in DIAGNOSES] + np.linspace(0, 9, 60) % 0.4})
COUNTS = {"rows": {"kind": "count", "by": "diag"}}


def schema_of(folder, table=TABLE, **settings):
    return draft_schema(read(folder, table.to_csv(index=False), separator=",", **settings))


def planned(spec, north, south, **keys):
    return plan_of(spec, {"north": {"data": north}, "south": {"data": south}}, **keys)


def test_levels_and_rules_tell_codes_apart(clusters):
    spec = statistics(COUNTS, where=[{"column": "diag", "not_in": ["389", "250.0"]}])
    result, _ = clusters(2).train(spec, [TABLE, TABLE])
    counts = {code: count for code, count in result.statistics["rows"].value.items() if count}
    assert counts == {"250.00": 16, "0389": 20, "V586": 32}


@pytest.mark.slow
def test_the_exported_model_tells_codes_apart(clusters):
    result, onnx = clusters(2).train(job("linear", incomplete="drop"), [TABLE, TABLE])
    pooled = pd.concat([TABLE, TABLE])
    inputs = pd.DataFrame({f"diag={code}": pooled.diag == code for code in list(EFFECTS)[1:]})
    values, errors, fit = pooled_fit("linear", inputs, pooled.y)
    assert_pooled(result.model, values, errors)
    np.testing.assert_allclose(Predictor(onnx).predict(pooled), fit.predict(), atol=1e-3)
    with pytest.warns(InputWarning, match="does not know"):
        Predictor(onnx).predict({"diag": ["00389"]})
    with pytest.warns(InputWarning, match="lost any zeros"):
        Predictor(onnx).predict({"diag": [389]})


@pytest.mark.slow
def test_a_stored_model_and_a_label_keep_their_codes(clusters):
    cluster = clusters(2)
    stored = cluster.store(job("linear"), [TABLE, TABLE])
    digits_only = TABLE[TABLE.diag.isin(["0389", "389"])]
    cluster.use(stored, "predict", [digits_only, digits_only])
    np.testing.assert_allclose(cluster.predictions(0).value, digits_only.groupby("diag").y.transform("mean"), atol=1e-2)

    spec = job("logistic", {"column": "diag", "type": "category"}, {"l2": 0.1})
    plan = cluster.plan(spec, [digits_only, digits_only], type=["diag=code"])
    model = Predictor(cluster.run(plan)[1])
    assert list(model.classes_) == ["0389", "389"]
    assert model.score(digits_only, digits_only.diag) == 1


def test_codes_are_merged_with_a_note_unless_every_party_publishes_them(tmp_path):
    north, south = schema_of(tmp_path), schema_of(tmp_path, type=["diag=category"])
    plan = planned(statistics(COUNTS), north, south)
    assert (plan.job.data.verbatim, len(plan.job.data.features["diag"].values)) == (None, 3)
    assert any("'diag' holds codes at north, but" in note for note in plan.notes)
    both = {"diag": {"type": "category", "values": ["0389", "389"], "other": True}}
    with pytest.raises(JobError, match="listed twice"):
        planned(statistics(COUNTS, features=both), north, south)
    assert planned(statistics(COUNTS, features=both), north, north).notes == []
    unquoted = statistics(COUNTS, where=[{"column": "diag", "in": [389]}])
    assert "as one value. Write its codes in quotes" in planned(unquoted, north, north).notes[0]
    unquoted["data"]["verbatim"] = ["diag"]
    assert "loses any zeros" in planned(unquoted, north, north).notes[0]


def test_a_rule_empties_only_its_own_code_for_the_disclosure_limits(tmp_path):
    schema = schema_of(tmp_path)
    plan = planned(job("linear", incomplete="drop", where=[{"column": "diag", "not_in": ["389"]}]), schema, schema)
    (factor,) = [factor for term in terms_of(plan) for factor in term.factors if factor.column == "diag"]
    assert list(factor.ruled_out) == [code == "389" for code in EFFECTS]


def test_a_front_end_cannot_make_codes_of_a_signed_job_s_column(tmp_path):
    asked = Job.model_validate(statistics(COUNTS))
    schema = schema_of(tmp_path)
    plan = planned(asked, schema, schema)
    assert (departure(asked, plan), narrowing(asked, plan.job, ["diag"], schema)) == (None, None)
    assert narrowing(asked, plan.job, ["diag"], schema_of(tmp_path, type=["diag=category"])) == "data.verbatim"


def test_a_contributed_answer_cannot_match_several_spellings():
    terms = Terms(dataset="data", parties=["north", "south"], columns={"diag": {"type": "category", "values": [1, 2]}})
    spec = statistics(COUNTS, verbatim=["diag"], features={"diag": {"type": "category", "values": ["1", "01", "2"]}})
    with pytest.raises(JobError, match="keep no spellings"):
        plan_of(spec, {"north": {}, "south": {}}, contributed=Contributed.of(terms, [("upload", 10)]))
