"""The REST routes of a running consortium, and what happens when its members die."""

import json
import os
import signal
import time

import httpx
import numpy as np
import pandas as pd
import psutil
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from oracles import assert_pooled, job, pooled_fit, run_onnx

from mpc_service.contract.identity import Home
from mpc_service.contract.job import Job
from mpc_service.frontend.database import open_database
from mpc_service.frontend.tables import Base
from mpc_service.local import LocalConsortium

MARKER = "Zq7-marker"
RANDOM = np.random.default_rng(0)
TABLE = pd.DataFrame({"a": RANDOM.normal(size=200), "dirty": 1.5, "y": RANDOM.integers(2, size=200)})
QUICK = job("linear", features={"a": {"type": "number"}})
SLOW = job("mlp", features={"a": {"type": "number"}}, training={"epochs": 1000, "batch_size": 1})


@pytest.fixture(scope="module")
def consortium(tmp_path_factory):
    folder = tmp_path_factory.mktemp("service")
    TABLE[:120].to_csv(folder / "north.csv", index=False)
    TABLE[120:].assign(dirty=[MARKER] + [2.5] * 79).to_csv(folder / "south.csv", index=False)
    with LocalConsortium(
        {name: folder / f"{name}.csv" for name in ("north", "south")}, "data", folder / "home"
    ) as made:
        yield made


@pytest.fixture
def http(consortium):
    with httpx.Client(base_url=consortium.url, headers={"Authorization": f"Bearer {consortium.token}"}) as client:
        yield client


def submit(consortium, spec):
    return consortium.client.submit(Job.model_validate(spec)).id


def ended(consortium, job_id):
    *_, status = consortium.client.follow(job_id)
    return status


def training(consortium, spec=SLOW):
    job_id = submit(consortium, spec)
    assert any(status.progress and status.progress.stage == "training" for status in consortium.client.follow(job_id))
    return job_id


def workers(consortium, name):
    servers = psutil.Process(consortium.processes[name].pid).children()
    return [worker for server in servers for worker in server.children()]


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def restart(consortium, name):
    consortium.processes[name].kill()
    consortium.processes[name].wait()
    assert consortium.revive() == [name]


def test_a_job_from_submission_to_model(consortium, http):
    accepted = http.post("/v1/jobs", json=QUICK)
    assert (accepted.status_code, accepted.json()["state"]) == (202, "queued")
    events = http.get(accepted.headers["location"] + "/events", timeout=120)
    assert events.headers["content-type"].startswith("text/event-stream")
    assert [line for line in events.text.splitlines() if line.startswith("event:")][-1] == "event: succeeded"

    result = consortium.client.result(accepted.json()["id"])
    values, errors, fit = pooled_fit("linear", TABLE[["a"]], TABLE.y)
    assert_pooled(result.model, values, errors)
    assert 0 < result.cost.training_rounds < result.cost.rounds
    assert http.get("/v1/models").json()["items"][0]["id"] == result.model.id
    onnx = http.get(f"/v1/models/{result.model.id}/onnx").content
    np.testing.assert_allclose(run_onnx(onnx, TABLE)["value"], fit.fittedvalues, atol=1e-6)
    assert http.post(accepted.headers["location"] + "/cancel").status_code == 409


def test_parties_and_data_sets(http):
    assert {node["name"]: node["online"] for node in http.get("/v1/parties").json()} == dict.fromkeys(
        ["north", "south", "dealer"], True
    )
    (dataset,) = http.get("/v1/datasets").json()
    assert {party: schema["rows"] for party, schema in dataset["parties"].items()} == {"north": 120, "south": 80}


def test_every_route_but_health_needs_a_token(consortium):
    document = httpx.get(f"{consortium.url}/openapi.json").json()
    routes = [(method, path) for path, methods in document["paths"].items() for method in methods]
    assert len(routes) == 11
    for method, path in routes:
        for headers in ({}, {"Authorization": "Bearer mpc_wrong"}):
            answer = httpx.request(method, consortium.url + path, headers=headers)
            assert answer.status_code == (200 if path == "/healthz" else 401), path
    body = document["paths"]["/v1/jobs"]["post"]["requestBody"]["content"]["application/json"]
    assert Job.model_validate(body["example"])
    assert {"Job", "Problem", "Result"} <= set(document["components"]["schemas"])


def test_errors_are_problem_documents(http):
    before = http.get("/v1/jobs").json()
    for answer, status, detail in [
        (http.post("/v1/jobs", json=QUICK | {"modle": 1}), 422, "modle: this version has no such key"),
        (http.post("/v1/jobs", json=job("linear", features={"b": {"type": "number"}})), 422, "no column 'b' at north"),
        (http.post("/v1/jobs", content=b"{", headers={"Content-Type": "application/json"}), 422, "not valid JSON"),
        (http.post("/v1/jobs", content=bytes(2**20 + 1)), 413, "1,048,576 bytes"),
        (http.get("/v1/jobs", params={"limit": 0}), 422, "limit"),
        (http.get("/v1/jobs/nothing"), 404, "no job"),
        (http.get("/v1/jobs/nothing/events"), 404, "no job"),
        (http.get("/v1/models/nothing/onnx"), 404, "no model"),
    ]:
        assert (answer.status_code, answer.headers["content-type"]) == (status, "application/problem+json")
        assert detail in answer.json()["detail"]
    assert http.get("/v1/jobs").json() == before


def test_jobs_queue_are_cancelled_and_are_submitted_once(consortium, http):
    running = training(consortium)
    headers = {"Idempotency-Key": "once", "Content-Type": "application/yaml"}
    first, again = (http.post("/v1/jobs", content=json.dumps(QUICK), headers=headers).json() for _ in range(2))
    assert (again["id"], again["state"]) == (first["id"], "queued")
    assert http.post("/v1/jobs", content=json.dumps(SLOW), headers=headers).status_code == 409
    assert http.get(f"/v1/jobs/{first['id']}/result").status_code == 409
    never = submit(consortium, SLOW)
    page = http.get("/v1/jobs", params={"limit": 2}).json()
    later = http.get("/v1/jobs", params={"limit": 1, "cursor": page["next"]}).json()
    assert [item["id"] for item in page["items"] + later["items"]] == [never, first["id"], running]

    assert consortium.client.cancel(never).started is None
    assert consortium.client.cancel(running).state == "cancelled"
    assert ended(consortium, first["id"]).state == "succeeded"
    eventually(lambda: not workers(consortium, "north"))


def test_a_marked_cell_stays_with_its_owner(consortium, http):
    job_id = submit(consortium, job("linear"))
    error = ended(consortium, job_id).error
    assert error.kind == "input"
    assert "At party south: column 'dirty' holds text" in error.message
    for path in ("/v1/jobs", f"/v1/jobs/{job_id}/result", f"/v1/jobs/{job_id}/events", "/v1/datasets"):
        assert MARKER not in http.get(path).text
    holding = [path for path in consortium.home.rglob("*") if path.is_file() and MARKER.encode() in path.read_bytes()]
    assert {path.relative_to(consortium.home).parts[:2] for path in holding} == {
        ("south", "data"),
        ("south", "node.log"),
    }


@pytest.mark.parametrize("fault", ["worker killed", "worker frozen", "node killed"])
def test_a_party_that_dies_fails_the_job_by_name_and_the_next_runs(consortium, fault):
    job_id = training(consortium)
    (worker,) = workers(consortium, "south")
    victim = consortium.processes["south"].pid if fault == "node killed" else worker.pid
    os.kill(victim, signal.SIGSTOP if fault == "worker frozen" else signal.SIGKILL)
    status = ended(consortium, job_id)
    assert status.state == "failed"
    assert "south" in status.error.message
    assert "north" not in status.error.message
    eventually(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)
    following = submit(consortium, QUICK)
    consortium.revive()
    assert ended(consortium, following).state == "succeeded"


def test_a_party_that_was_down_when_a_job_came_joins_it(consortium):
    consortium.processes["south"].kill()
    consortium.processes["south"].wait()
    job_id = submit(consortium, QUICK)
    assert any(status.state == "running" for status in consortium.client.follow(job_id))
    consortium.revive()
    assert ended(consortium, job_id).state == "succeeded"


def test_jobs_outlive_a_restart_of_the_front_end(consortium):
    earlier = submit(consortium, QUICK)
    assert ended(consortium, earlier).state == "succeeded"
    result = consortium.client.result(earlier)
    running = training(consortium, SLOW | {"training": {"epochs": 1, "batch_size": 2, "learning_rate": 0.01}})
    queued = submit(consortium, QUICK)
    restart(consortium, "frontend")
    assert [ended(consortium, job_id).state for job_id in (running, queued)] == ["succeeded"] * 2
    assert consortium.client.result(earlier) == result


def test_a_job_runs_again_after_everything_restarts(consortium):
    running = training(consortium, SLOW | {"training": {"epochs": 1, "batch_size": 2, "learning_rate": 0.01}})
    for process in consortium.processes.values():
        process.kill()
        process.wait()
    consortium.revive()
    assert ended(consortium, running).state == "succeeded"


def test_the_migrations_make_the_tables_that_the_code_expects(tmp_path):
    with open_database(Home(tmp_path))() as session:
        assert compare_metadata(MigrationContext.configure(session.connection()), Base.metadata) == []
