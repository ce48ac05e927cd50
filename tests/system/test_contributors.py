"""People who run no node: invitations, uploads, and jobs on their rows."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from support.deployment import Deployment, eventually
from support.oracles import assert_pooled, job, pooled_fit, private, statistics
from support.studies import DESIGN, people, study_inputs

from mpc_service.client import Client
from mpc_service.contract.errors import InputError
from mpc_service.contract.job.contributions import MISSING, TOP, Terms, Upload
from mpc_service.contract.validation.draft import Job
from parties.engine.bounding import bounded
from parties.engine.shared import Shared

pytestmark = pytest.mark.slow

PARTIES = ["north", "south"]
UNIT = {"type": "number", "range": [0, 1]}
COLUMNS = {
    "age": {"type": "number", "range": [0, 120]},
    "dose": {"type": "number", "range": [-1, 1000]},
    "weight": {"type": "number", "range": [0, 300]},
    "ward": {"type": "category", "values": list("abcdx")},
    "site": {"type": "category", "values": [1, 2, 3, 4, 5]},
    "y": UNIT,
}


@pytest.fixture(scope="module")
def deployment(tmp_path_factory, databases):
    with Deployment(tmp_path_factory.mktemp("contributors"), databases()) as made:
        made.admin = made.issue("chief", admin=True)
        yield made.start()


def invited(deployment, dataset, count=1, rows=1000, days=1, inputs=("a",)):
    """Terms of numbers, a client for each invitation, and a function from words to an upload."""
    terms = Terms(dataset=dataset, parties=PARTIES, columns=dict.fromkeys([*inputs, "y"], UNIT))
    made = Client(deployment.url, deployment.admin).invite(terms, count, rows, days)
    return [Client(deployment.url, code) for code in made.codes], lambda words: Upload.create(terms, made.roster, words)


@pytest.mark.parametrize("databases", ["sqlite"], indirect=True)
def test_small_clinics_take_part_beside_a_party(deployment):
    table, folder = people(900), deployment.folder
    deployment.offer("north", table[:300], "study")
    (folder / "terms.json").write_text(json.dumps({"dataset": "study", "parties": PARTIES, "columns": COLUMNS}))
    options = ["--count=2", "--out=invitations", f"--url={deployment.url}", f"--token={deployment.admin}"]
    first, second = deployment.call("analyst", "invite", "terms.json", *options).split()
    table[300:700].to_csv(folder / "one.csv", sep=";", decimal=",", index=False)
    table[700:].to_excel(folder / "two.xlsx", index=False)
    table[700:].assign(age=777, ward="z").drop(columns="y").to_csv(folder / "wrong.csv", index=False)

    told = deployment.call("analyst", "contribute", "wrong.csv", "--invitation", second, status=2)
    assert all(words in told for words in ("'age' takes a number from 0 to 120", "line 2 has 'z'", "no column 'y'"))
    assert "Do not use it" in deployment.call(
        "analyst", "contribute", "two.xlsx", "--invitation", second, "--fingerprint=1", status=2
    )
    for file, invitation in (("one.csv", first), ("two.xlsx", second)):
        assert "Sent " in deployment.call("analyst", "contribute", file, "--invitation", invitation)
    assert "counts once" in deployment.call("analyst", "contribute", "one.csv", "--invitation", first, status=2)

    def sizes():
        found = {dataset["name"]: dataset["parties"] for dataset in deployment.http().get("/v1/datasets").json()}
        return {party: schema["rows"] for party, schema in found["study"].items()}

    eventually(lambda: sizes() == {"north": 300, "contributors": 600})
    spec = job("logistic", dataset="study", **DESIGN)
    result = deployment.result(deployment.submit(spec), spec)
    used, inputs, counts = study_inputs(table, "impute")
    assert_pooled(result.model, *pooled_fit("logistic", inputs, used.y)[:2])
    assert result.data.model_dump(exclude_none=True, exclude={"flow"}) == counts | {"contributed_rows": 600}
    quote = deployment.client.quote(Job.model_validate(spec))
    assert quote.least.rounds <= result.cost.rounds <= quote.rounds
    assert quote.least.bytes <= result.cost.bytes <= quote.bytes

    held = {"column": "party", "in": ["contributors"]}
    spec = job("linear", dataset="study", features={"age": {"type": "number"}}, holdout=held, incomplete="drop")
    result = deployment.result(deployment.submit(spec), spec)
    values, errors, _ = pooled_fit("linear", table[["age"]][:300], table.y[:300])
    assert_pooled(result.model, values, errors)
    misses = table.y[300:] - values["intercept"] - values["age"] * table.age[300:]
    assert result.metrics.rmse == pytest.approx(np.sqrt((misses**2).mean()), rel=1e-4)

    asked = {"rows": {"kind": "count", "by": "party"}, "age": {"kind": "quantiles", "column": "age"}}
    spec = statistics(asked | {"mean": {"kind": "mean", "column": "age"}}, dataset="study")
    exact = deployment.result(deployment.submit(spec), spec).statistics
    assert exact["rows"].value == {"north": 300, "contributors": 600}
    assert [exact["mean"].value, *exact["age"].value.values()] == pytest.approx(
        [table.age.mean(), *table.age.quantile([0.25, 0.5, 0.75])]
    )
    result = deployment.result(deployment.submit(spec := private(spec, 30)), spec)
    assert result.statistics["mean"].value == pytest.approx(table.age.mean(), abs=1)
    assert "Who contributed, and how many rows." in result.privacy.outside
    spec = private(job("logistic", dataset="study", training={"epochs": 5}, **DESIGN), 50)
    assert deployment.result(deployment.submit(spec), spec).model.coefficients["age"] > 0


def test_wild_values_are_clamped_and_an_upload_counts_at_all_parties_or_at_none(deployment):
    (honest, wild, broken), upload = invited(deployment, "survey", count=3)
    words = np.random.default_rng(0).integers(TOP, size=(40, 2))
    honest.contribute(upload(words))
    wild.contribute(upload(np.array([[2**63 - 1, -5], [-(2**60), TOP + 1], [TOP, -(2**63)]])))
    whole, other = upload(words), upload(words)
    broken.contribute(whole.model_copy(update={"shares": whole.shares | {"south": other.shares["south"]}}))
    result = deployment.result(deployment.submit(spec := job("linear", dataset="survey")), spec)
    table = pd.DataFrame([*words / TOP, [1, 0], [0, 1]], columns=["a", "y"])
    assert (result.rows, result.data.dropped_rows, result.data.clamped_cells) == (42, 41, 4)
    assert_pooled(result.model, *pooled_fit("linear", table[["a"]], table.y)[:2])


@pytest.mark.parametrize("databases", ["sqlite"], indirect=True)
def test_the_gate_tells_a_model_that_knows_contributed_rows_by_heart(deployment):
    """On 60 rows of noise, the loss attack's AUC is near 0.5 with one input and near 0.9 with 50."""
    (client,), upload = invited(deployment, "wide", inputs=[f"x{index}" for index in range(50)])
    client.contribute(upload(np.random.default_rng(0).integers(TOP, size=(120, 51))))
    for features, passes in (({"features": {"x0": {"type": "number"}}}, True), ({}, False)):
        spec = job("linear", dataset="wide", holdout=0.5, **features) | {"gate": 0.8}
        result = deployment.result(deployment.submit(spec), spec)
        assert (result.gate.passed, bool(result.model.coefficients)) == (passes, passes)


def test_an_upload_counts_once_and_the_front_end_cannot_read_it(deployment):
    (first, second, third), upload = invited(deployment, "once", count=3, rows=5)
    sent = upload(words := np.full((5, 2), 0x0123456789))
    assert not any(words[0, 0].tobytes() in share for share in sent.shares.values())
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(first.contribute, [sent] * 4))
    lacking = (own := upload(words)).model_copy(update={"shares": {"north": own.shares["north"]}})
    (expired,), _ = invited(deployment, "once", days=0)
    for client, refused, message in [
        (second, sent, "counts once"),
        (first, upload(words), "counts once"),
        (third, lacking, "lacks a whole share"),
        (third, upload(np.zeros((6, 2), np.int64)), "limit is 5 rows"),
        (expired, upload(words), "has expired"),
        (deployment.client, upload(words), "an invitation's code"),
    ]:
        with pytest.raises(InputError, match=message):
            client.contribute(refused)
    (found,) = (dataset for dataset in deployment.http().get("/v1/datasets").json() if dataset["name"] == "once")
    assert found["parties"]["contributors"]["rows"] == 5
    with pytest.raises(InputError, match="valid token"):
        third.nodes()


def test_only_an_admin_invites_and_terms_do_not_change(deployment):
    invited(deployment, "fixed")
    terms = Terms(dataset="fixed", parties=PARTIES, columns={"b": UNIT})
    for token, message in ((deployment.token, "Only an admin"), (deployment.admin, "already has other terms")):
        with pytest.raises(InputError, match=message):
            Client(deployment.url, token).invite(terms, 1, 1, 1)


def test_a_share_opens_only_for_its_party_and_its_terms(deployment):
    terms, roster = Terms(parties=PARTIES, columns={"a": UNIT}), deployment.homes["north"].roster()
    upload = Upload.create(terms, roster, words := np.arange(4).reshape(4, 1))
    north, south = (deployment.homes[name].identity().key for name in PARTIES)
    assert (upload.share(terms, "north", north) + upload.share(terms, "south", south) == words).all()
    assert upload.share(terms, "north", south) is None
    assert upload.share(terms.model_copy(update={"dataset": "other"}), "north", north) is None
    assert upload.model_copy(update={"id": "0" * 64}).share(terms, "north", north) is None


@pytest.mark.parametrize("parties", [2, 3])
def test_any_word_is_brought_into_range(clusters, parties):
    edges = [edge + step for edge in (-(2**63) + 2, MISSING, MISSING // 2, 0, TOP, 2**63 - 3) for step in range(-2, 3)]
    words = np.array([*edges, *np.random.default_rng(0).integers(-(2**63), 2**63 - 1, 500)])

    def program(session):
        return [np.array(part.share) for part in bounded(Shared.public(session, words), TOP)]

    value, present, clamped = np.sum(clusters(parties).in_session(program)[:-1], axis=0)
    assert (value == words.clip(0, TOP)).all()
    assert (present == (words >= MISSING // 2)).all()
    assert (clamped == (value != words) * present).all()
