"""Ways in which release 0e0a2c4 let something out that an owner did not mean to release, and their near kin."""

import os
import random
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from fastapi.testclient import TestClient
from support.cluster import enrol_with_data, offer, plan_of, work
from support.oracles import deal, job, private, statistics
from support.owners import ask, contributed_plan, policy, refusal_of, result_of, run_approved

from mpc_service.common.home import Home
from mpc_service.common.reading.reader import read_source
from mpc_service.common.reading.settings import Settings
from mpc_service.contract.errors import DataError, JobError
from mpc_service.contract.job.contributions import Terms
from mpc_service.contract.job.schema import Budget
from mpc_service.contract.job.signatures import SignedJob
from mpc_service.contract.members import signing
from mpc_service.contract.validation.draft import Job
from mpc_service.frontend.app import make_app
from mpc_service.frontend.service import Service
from mpc_service.frontend.settings import Settings as ServiceSettings
from parties.learning.nn.clear_layers import Pass
from parties.node.requests import Requests
from parties.node.vault import Vault
from parties.page.login import set_password
from parties.page.server import make_page_app

_RANDOM = np.random.default_rng(0)
PATIENTS = pd.DataFrame(
    {
        "patient_id": np.arange(800),
        "age": _RANDOM.integers(20, 70, 800),
        "income": _RANDOM.lognormal(10, 0.5, 800).round(),
        "hiv": _RANDOM.integers(2, size=800),
        "weeks": _RANDOM.integers(1, 50, 800),
        "y": _RANDOM.integers(2, size=800),
    }
)
PATIENTS.loc[17, "age"] = 77  # Nobody else is.
SITES = deal(PATIENTS, 1, 1)
NUMBER = {"type": "number"}
THE_OLDEST = [{"column": "age", "in": [77]}]


def with_hiv(status):
    table = PATIENTS.copy()
    table.loc[17, "hiv"] = status
    return table


@pytest.mark.parametrize(("allowed", "limit"), [("[]", "identifier"), ("[patient_id]", "cell")])
def test_an_id_in_interaction_with_a_secret_gives_nothing(clusters, allowed, limit):
    listed = {"type": "category", "values": list(range(12)), "other": True}
    features = {"patient_id": listed, "income": NUMBER, "hiv": NUMBER}
    pairs = [["patient_id", "income"], ["patient_id", "hiv"]]
    spec = job("linear", training={"epochs": 1}, features=features, interactions=pairs, holdout=0.2) | {"gate": 0.6}
    text = "least_rows: 300\nleast_count: 5\ngate: 0.6" + f"\nallow_identifiers: {allowed}" * (allowed != "[]")
    with policy(clusters(2), text) as cluster:
        assert f"limit '{limit}': 'patient_id'" in refusal_of(result_of, cluster, spec, SITES)


def test_the_only_77_year_old_of_each_hospital_stays_hidden(clusters, reference):
    features = {
        "age": {"type": "number", "range": [0, 120], "bins": [77]},
        "party": {"type": "category", "values": ["site0", "site1"]},
    }
    label = {"column": "thalach", "type": "number"}
    spec = job("linear", label, features=features, interactions=[["age", "party"]], missing=["?"])
    with policy(clusters(2)) as cluster:
        message = refusal_of(result_of, cluster, spec, [reference / f"data/heart/{n}.csv" for n in ("cleveland", "va")])
    assert "limit 'cell': 'age' has a level" in message
    assert not re.search(r"\d", message)


@pytest.mark.parametrize(("column", "value", "limit"), [("patient_id", 17, "identifier"), ("age", 77, "holdout")])
def test_one_person_cannot_be_the_holdout(clusters, column, value, limit):
    spec = job("logistic", features={"income": NUMBER}, holdout={"column": column, "in": [value]})
    with policy(clusters(2)) as cluster:
        assert f"limit '{limit}'" in refusal_of(result_of, cluster, spec, SITES)


@pytest.mark.parametrize("enforce", [True, False])
def test_a_survival_curve_of_one_person_has_one_answer(clusters, enforce):
    label = {"column": "weeks", "type": "survival", "event": "hiv", "step": 10}
    spec = statistics({"curve": {"kind": "survival"}}, label=label, where=THE_OLDEST)
    with policy(clusters(2), enforce=enforce) as cluster:
        if enforce:
            negative, positive = (refusal_of(result_of, cluster, spec, deal(with_hiv(n), 1, 1)) for n in (0, 1))
        else:
            negative, positive = (result_of(cluster, spec, deal(with_hiv(n), 1, 1)) for n in (0, 1))
    assert negative == positive


@pytest.mark.parametrize(
    ("split", "text", "enforce", "told"),
    [
        ("rows", "least_rows: 300", False, "at least 300 training rows"),
        ("columns", "least_rows: 300", False, "fewer training rows than the policy"),
        ("rows", "", True, "limit 'rows'"),
        ("columns", "", True, "limit 'rows'"),
    ],
)
def test_a_limit_comes_before_the_error_about_a_value(clusters, split, text, enforce, told):
    features = {"hiv": {"type": "category", "values": [0, 2]}, "income": NUMBER}
    linking = {"split": "columns", "id": "patient_id"} if split == "columns" else {}
    spec, messages = job("linear", features=features, where=THE_OLDEST, **linking), set()
    # If both parties' own checks failed, either could be the first to say so. The first has the oldest patient.
    ranks = [0] if split == "rows" and not enforce else None
    with policy(clusters(2), text, enforce, ranks) as cluster:
        for table in map(with_hiv, (0, 1)):
            by_columns = [table[["patient_id", "age", "hiv"]], table[["patient_id", "income", "y"]]]
            messages.add(refusal_of(result_of, cluster, spec, by_columns if linking else deal(table, 1, 1)))
    assert len(messages) == 1
    assert told in messages.pop()


def survey_terms(cluster):
    columns = {"age": {"type": "number", "range": [0, 120]}, "hiv": {"type": "category", "values": [0, 1]}}
    return Terms(parties=cluster.parties, columns=columns)


NEARLY_77 = [77 + step * 2.0**-46 for step in range(300)]


@pytest.mark.parametrize(
    "age",
    [
        {"type": "category", "values": NEARLY_77},
        {"type": "category", "values": NEARLY_77[:150], "other": True, "missing": NEARLY_77[150:]},
    ],
    ids=["levels", "codes"],
)
def test_a_contributed_row_counts_once(clusters, age):
    asked = {"all": {"kind": "count", "column": "age", "by": "hiv"}, "ages": {"kind": "histogram", "column": "age"}}
    spec, table = private(statistics(asked, features={"age": age}), 50), with_hiv(1)[:40]
    plan, upload = contributed_plan(cluster := clusters(2), spec, table, survey_terms(cluster))
    with cluster.without_noise():
        found = run_approved(cluster, plan, upload).statistics
    expected = table.hiv.sum() if age.get("other") else 1
    assert found["all"].value["1"] == expected
    assert sum(found["ages"].value.values()) == (40 if age.get("other") else 1)


def test_a_contributed_label_has_one_class(clusters):
    label = {"column": "age", "type": "binary", "negative": [*range(20, 70), NEARLY_77[0]], "positive": NEARLY_77[1:]}
    spec = job("logistic", label, training={"epochs": 1}, features={"hiv": {"type": "category"}})
    plan, upload = contributed_plan(cluster := clusters(2), spec, PATIENTS[:40], survey_terms(cluster))
    assert "a single class" in refusal_of(run_approved, cluster, plan, upload)


def test_a_contributed_number_cannot_be_stretched_past_its_bound(clusters):
    spec = statistics({"it": {"kind": "mean", "column": "age"}}, features={"age": NUMBER | {"range": [77, 77 + 1e-8]}})
    with pytest.raises(JobError, match="range of 'age' is under a millionth"):
        contributed_plan(cluster := clusters(2), private(spec), PATIENTS[:40], survey_terms(cluster))


KEY = signing.new_key()
SIGNERS = f"auto_approve: signed\nsigners: {{ana: {signing.public_text(signing.load_key(KEY).public_key())}}}"
MEAN = statistics({"mean": {"kind": "mean", "column": "income"}})
LINEAR = job("linear", features={"age": NUMBER}, holdout={"column": "weeks", "at_most": 10})

HIV = {"hiv": {"type": "category"}}
OLDEST_AND_OTHERS = {"type": "category", "values": [77], "other": True}
CLASSES = {"column": "y", "type": "category"}


def stratified(**features):
    label = {"column": "weeks", "type": "survival", "event": "y"}
    return job("cox", label, {"strata": ["hiv"]}, features={"age": NUMBER} | features)


def with_data(spec, **keys):
    return spec | {"data": spec["data"] | keys}


@pytest.fixture
def north(tmp_path):
    return enrol_with_data(tmp_path, *SITES)[0]


def plan_at(home, spec, job_id="job-test", **options):
    return plan_of(spec, dict.fromkeys(["north", "south"], Vault(home).with_terms()), job_id, **options)


@pytest.mark.parametrize(
    ("asked", "sent", "key"),
    [
        (MEAN, MEAN | {"statistics": MEAN["statistics"] | {"q": {"kind": "quantiles", "column": "income"}}}, "q"),
        (MEAN, with_data(MEAN, features={"income": NUMBER | {"bins": [1e4]}}), "income.bins"),
        (MEAN, with_data(MEAN, features={"income": NUMBER | {"missing": [54321]}}), "income.missing"),
        (MEAN, with_data(MEAN, features={"income": NUMBER | {"range": [54320, 54321]}}), "income.range"),
        (MEAN, private(MEAN, 50), "privacy"),
        (private(MEAN), private(MEAN, delta=1e-4), "privacy.delta"),
        (LINEAR, with_data(LINEAR, features={"age": NUMBER | {"transform": "log"}}), "age.transform"),
        (LINEAR, with_data(LINEAR, features={"age": NUMBER | {"bins": [77]}}), "age.bins"),
        (LINEAR, with_data(LINEAR, holdout={"column": "weeks", "at_most": 10, "in": [3]}), "holdout.in"),
        (LINEAR, with_data(LINEAR, group="patient_id"), "data.group"),
        (LINEAR, with_data(LINEAR, seed=1), "data.seed"),
        (job("linear"), job("linear", features={"age": NUMBER | {"bins": [77]}}), "age.bins"),
        (job("linear"), job("linear", features={"age": OLDEST_AND_OTHERS}), "age.type"),
        (job("linear", features=HIV), job("linear", features={"hiv": OLDEST_AND_OTHERS}), "hiv.values"),
        (stratified(), stratified(hiv=OLDEST_AND_OTHERS), "hiv.values"),
        (job("logistic", CLASSES), job("logistic", CLASSES | {"values": [0, 2]}), "label.values"),
        (job("linear"), job("linear", features={"patient_id": NUMBER | {"range": [16, 17]}}), "patient_id"),
    ],
)
def test_the_front_end_can_add_nothing_to_a_signed_job(north, asked, sent, key):
    north.write("policy.yaml", SIGNERS.encode())

    def signed():
        return SignedJob.create(Job.model_validate(asked).model_dump_json(exclude_unset=True), KEY)

    assert ask(north, plan_at(north, asked, signed=signed())).state == "approved"
    widened = ask(north, plan_at(north, sent, signed=signed()))
    assert widened.state == "rejected"
    assert re.search(rf"the front end .*\b{key} ", widened.reason)


def test_a_signed_job_outlives_an_update_that_widens_the_owner_s_schema(north):
    north.write("policy.yaml", SIGNERS.encode())
    signed = SignedJob.create(Job.model_validate(LINEAR).model_dump_json(exclude_unset=True), KEY)
    ask(north, plan_at(north, LINEAR, signed=signed))
    SITES[0].assign(age=SITES[0].age * 3).to_csv(path := north.path / "given.csv", index=False)
    offer(north, "data", path)
    assert Requests(north).authorised(signed.job_id).state == "approved"


def test_a_descendant_of_a_secret_model_is_as_guarded_as_its_release(clusters):
    """The model learnt from `data`, which then gets a budget. The later jobs read only the other party's `other`."""
    cluster, owner = clusters(2), clusters(2).homes[0]
    spec = job("linear", training={"epochs": 1}, features={"age": NUMBER}) | {"release": "none"}
    parent = cluster.store(spec, SITES).card
    SITES[1].to_csv(path := owner.path / "given.csv", index=False)
    catalogues = {"site0": {}, "site1": {"other": offer(cluster.homes[1], "other", path)}}

    def using(card, name, task="train", **keys):
        training = {"training": {"epochs": 1, "learning_rate": 1e-8}} if task == "train" else {}
        spec = {"task": task, "model": {"id": card.id}, "data": {"dataset": "other", "holdout": 0}} | training | keys
        return plan_of(spec, catalogues, name, source=card)

    cluster.run(child := using(parent, "job-child", release="none"))
    assert ask(owner, using(child.model.card, "job-unguarded")).state == "approved"
    Vault(owner).set_budget("data", Budget(epsilon=1), "its owner")
    uses = [(parent, "train"), (parent, "predict"), (child.model.card, "train"), (child.model.card, "release")]
    states = [ask(owner, using(card, f"job-{place}", task)).state for place, (card, task) in enumerate(uses)]
    assert states == ["pending"] * 4


def test_a_federated_job_works_alike_whoever_its_rules_select(clusters):
    cluster, images = clusters(2), np.random.default_rng(0).random((60, 4, 4))
    features = {"x": {"type": "array", "shape": [4, 4], "range": [0, 1]}}
    where = [{"column": "patient_id", "in": [17]}, {"column": "hiv", "in": [1]}]
    model, training = {"convolutions": [{"channels": 2, "kernel": 2}]}, {"epochs": 2, "learning_rate": 1e-6}
    spec = private(job("cnn", None, model, training, features=features, where=where, holdout=0.2), 0.1)

    def passes(home):
        sizes, start = [], Pass.__init__
        with (
            mock.patch.object(Pass, "__init__", lambda *given: sizes.append(len(given[-1])) or start(*given)),
            mock.patch("os.urandom", random.Random(home.path.name).randbytes),
        ):
            assert not work(home, plan).failure
        return sizes

    work_done = []
    for status in (0, 1):
        columns = {name: values.to_numpy() for name, values in with_hiv(status)[:60].items()}
        plan = cluster.plan(spec, [columns | {"x": images}] * 2)
        work_done.append(cluster.on_nodes(passes))
    assert work_done[0] == work_done[1]
    assert sum(work_done[0][0]) > 100


@pytest.mark.parametrize("learning_rate", [1, 0.001])
@pytest.mark.slow
def test_shrinking_an_overfitted_tree_does_not_pass_the_gate(clusters, learning_rate):
    """At its full scale the tree passes from a limit of about 0.71, and as it stands when shrunk from about 0.63."""
    chance = np.random.default_rng(0)
    table = pd.DataFrame(chance.normal(size=(600, 6)).round(2)).add_prefix("x").assign(y=1 * (chance.random(600) < 0.3))
    model = {"trees": 1, "depth": 7, "bins": 16, "leaf_rows": 1, "learning_rate": learning_rate}
    spec = job("trees", model=model, holdout=0.5, seed=0) | {"gate": 0.67}
    result, _ = clusters(2).train(spec, deal(table, 1, 1))
    assert not result.gate.passed


def test_the_owner_s_page_folds_no_rule_away(tmp_path):
    table = PATIENTS.assign(**{f"x{place}": PATIENTS.age + place for place in range(15)})
    north = enrol_with_data(tmp_path, table, table)[0]
    ask(north, plan_at(north, job("linear", where=THE_OLDEST)))
    set_password(north, password := "a long enough password")
    http = TestClient(make_page_app(north, mock.Mock()), base_url="http://127.0.0.1")
    token = http.post("/pages/login", data={"secret": password}).json()["token"]
    page = http.get("/pages/requests/job-test", headers={"Authorization": f"Bearer {token}"}).text
    assert "age: only rows where it is one of 77 are used" in re.sub("<details>.*?</details>", "", page, flags=re.S)


def test_onnxruntime_stores_no_device_id(tmp_path):
    environment = {key: value for key, value in os.environ.items() if not key.startswith(("ORT_", "XDG_"))}
    code = "from mpc_service import load_model; load_model('tests/stored/0e0a2c4/analyst/warned/model.onnx')"
    root = Path(__file__).parents[2]
    subprocess.run([sys.executable, "-c", code], cwd=root, env=environment | {"HOME": str(tmp_path)}, check=True)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "text",
    [
        "Alice 34 52000 positive\nBob 41 38000 negative\nCarol Ann 29 61000 negative\n",
        "Alice Smith positive\nBob Jones negative\nCarol King negative\n",
        "Alice:34:positive\nBob:41:negative\nCarol:29:negative\n",
        "Alice 34,5 positive\nBob 41,0 negative\nCarol 29,5 negative\n",
        "Alice,female,positive\nBob,male,negative\nCarol,female,positive\n",
        "Alice . positive\nBob 41 positive\nCarol 29 negative\n",
        "Alice,15MAR2021\nBob,16MAR2021\n",
        "Alice,NA,positive\nBob,41,positive\nCarol,29,negative\n",
    ],
)
def test_a_person_s_record_is_not_published_as_a_header(tmp_path, text):
    (path := tmp_path / "table.csv").write_text(text)
    with pytest.raises(DataError, match="not a header") as refused:
        read_source(Settings(file=path))
    assert "Alice" not in str(refused.value)


@pytest.mark.parametrize(
    "text",
    [
        "blood pressure\n120\n135\n",
        "message,spam\nwin a prize,spam\nsee you,ham\n",
        "age,Visit 1,y\n41,Ward 3,1\n29,Ward 4,0\n",
        "smoker,age\nsmoker,41\nnever,29\n",
        "week 1,full name,ICD10\n3,Bob Jones,E11\n4,Carol King,I10\n",
    ],
)
def test_a_real_header_is_still_read(tmp_path, text):
    (path := tmp_path / "table.csv").write_text(text)
    assert list(read_source(Settings(file=path)).columns) == text.partition("\n")[0].split(",")


@pytest.mark.parametrize("route", ["/docs", "/redoc"])
def test_the_page_of_routes_loads_nothing_from_elsewhere(tmp_path, route):
    answer = TestClient(make_app(Service(Home(tmp_path), mock.MagicMock(), ServiceSettings()))).get(route)
    assert not re.search("//|<script", answer.text)
    assert "default-src 'none'" in answer.headers["Content-Security-Policy"]
    assert "POST /v1/jobs" in answer.text
