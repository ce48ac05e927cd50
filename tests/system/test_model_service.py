"""A model's life in a running consortium, through the commands of analysts and owners."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import log_loss, r2_score
from support.deployment import QUICK, TABLE, Deployment, assert_right, eventually
from support.oracles import run_onnx

pytestmark = pytest.mark.slow

COLUMNS = {"features": {"a": {"type": "number", "range": [-9, 9]}}, "label": {"column": "y", "type": "binary"}}


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with Deployment(tmp_path_factory.mktemp("models")) as deployment:
        yield deployment.start()


def finished(running, spec):
    return running.result(running.submit(spec), spec)


def analyst(running, *arguments, status=0):
    return running.call("analyst", *arguments, f"--url={running.url}", f"--token={running.token}", status=status)


def test_a_secret_model_is_used_listed_released_and_deleted(running):
    http, model = running.http(), finished(running, QUICK | {"release": "none"}).model.id
    assert http.get(f"/v1/models/{model}/onnx").status_code == 409
    evaluation = {"task": "evaluate", "model": {"id": model}}
    secret = finished(running, evaluation).metrics.r2
    assert f"{model}  linear  secret at north, south\n" in analyst(running, "models", "list")
    stranger = running.http(running.issue("bo"))
    assert "you have no model" in stranger.post("/v1/jobs", json=evaluation).text
    assert stranger.delete(f"/v1/models/{model}").status_code == 404

    running.set_policy("south", "auto_approve: none")
    job_id = running.submit(release := {"task": "release", "model": {"id": model}})
    eventually(lambda: f"jobs show {job_id}" in running.logged("south"))
    assert "coefficients, with their standard errors" in running.call("south", "jobs", "show", job_id)
    running.call("south", "approve", job_id)
    running.set_policy("south", "auto_approve: all")
    assert_right(running.result(job_id, release).model_copy(update={"rows": len(TABLE)}))
    assert secret == pytest.approx(r2_score(TABLE.y, run_onnx(running.client.onnx(model), TABLE)["value"]), abs=1e-5)
    assert finished(running, evaluation).metrics.r2 == pytest.approx(secret, abs=1e-5)
    assert "Deleted" in analyst(running, "models", "delete", model)
    assert "you have no model" in http.post("/v1/jobs", json=evaluation).text


def test_a_model_that_went_to_one_party_is_held_there_until_it_is_removed(running):
    job_id = finished(running, QUICK | {"release": ["south"]}).id
    model, folder = job_id.replace("job", "model"), running.homes["south"].path / "results"
    prediction = {"task": "predict", "model": {"id": model}, "data": {"parties": ["north"]}}
    found = pd.read_csv(running.homes["north"].path / f"results/{finished(running, prediction).id}/predictions.csv")
    np.testing.assert_allclose(
        found.value, run_onnx((folder / job_id / "model.onnx").read_bytes(), TABLE[:120])["value"], atol=1e-5
    )
    assert f"{model}  linear, held by south  120 queries" in running.call("south", "models", "list")
    running.call("south", "models", "remove", model)
    assert (
        "south rejected the job: it has lost or deleted its copy"
        in running.ended(running.submit(prediction)).error.message
    )
    assert eventually(lambda: [own.lost for own in running.client.models() if own.id == model and own.lost]) == [
        ["south"]
    ]


@pytest.mark.filterwarnings("ignore")
def test_a_network_comes_from_a_party_or_from_the_analyst(running):
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(1, 4), torch.nn.ReLU(), torch.nn.Linear(4, 1), torch.nn.Sigmoid())
    rows = torch.tensor(TABLE[["a"]][120:].to_numpy()).float()
    torch.onnx.export(net, (rows,), running.folder / "net.onnx", dynamo=False)
    (running.folder / "net.yaml").write_text(json.dumps(COLUMNS))
    assert "Offered as north.net, with 13 secret weights" in running.call("north", "models", "add", "net.onnx")
    eventually(lambda: "north.net" in [model.id for model in running.client.models()])
    expected = pytest.approx(log_loss(TABLE.y[120:], net(rows).detach()), abs=1e-4)
    spec = {"task": "evaluate", "model": {"id": "north.net"}, "data": {"parties": ["south"]}}
    assert finished(running, spec).metrics.log_loss == expected
    endpoint = running.client.run({"task": "serve", "model": {"id": "north.net"}}, progress=False).result.id
    assert f"Closed the endpoint {endpoint}" in running.call("north", "models", "add", "net.onnx", "--replace")
    eventually(lambda: running.client.scorer(endpoint).status().closed)
    spec = {"task": "evaluate", "model": {"kind": "onnx", "file": "net.onnx"}, "data": COLUMNS | {"parties": ["south"]}}
    assert "no path is opened here" in running.http().post("/v1/jobs", json=spec).text
    (running.folder / "job.json").write_text(json.dumps(spec))
    analyst(running, "submit", "job.json", "--out=out")
    assert json.loads((running.folder / "out/result.json").read_text())["metrics"]["log_loss"] == expected
