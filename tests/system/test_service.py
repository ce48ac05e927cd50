"""The front end of a running consortium, on SQLite and on PostgreSQL."""

import contextlib
import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families
from sqlalchemy import select
from support.deployment import ENDLESS, FEATURES, MARKER, QUICK, TABLE, Deployment, assert_right, eventually
from support.oracles import job, pooled_fit, run_onnx
from support.problems import assert_problem
from support.programs import BIN

from mpc_service.client import Client, UnreachableError
from mpc_service.contract.validation.draft import Job
from mpc_service.frontend.tables import Base
from parties.node.requests import Requests

# For checks in which the database plays little part. They run on PostgreSQL with the slow tests.
postgresql_is_slow = pytest.mark.parametrize(
    "databases", ["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)], indirect=True, scope="module"
)


@pytest.fixture(scope="module")
def deployment(tmp_path_factory, databases):
    with Deployment(tmp_path_factory.mktemp("service"), databases()) as made:
        made.options["south"].append("--memory=0.85")
        yield made.start()


@pytest.fixture
def http(deployment):
    return deployment.http()


@contextlib.contextmanager
def second_front_end(deployment, *options):
    """Its URL. It shares the first one's folder and database."""
    host, port = deployment.hosts.address("frontend").split(":")
    listen = deployment.hosts.address("frontend")
    deployment.launch("frontend", f"--port={port}", f"--listen={listen}", *options, label="second")
    http = deployment.http(url=f"http://{host}:{port}")
    try:

        def is_up():
            with contextlib.suppress(httpx.TransportError):
                return http.get("/healthz").is_success

        eventually(is_up)
        yield f"http://{host}:{port}"
    finally:
        deployment.kill("second")
        del deployment.processes["second"]


def test_a_job_from_submission_to_model(deployment, http):
    accepted = http.post("/v1/jobs", json=QUICK)
    assert (accepted.status_code, accepted.json()["state"]) == (202, "awaiting_approval")
    events = http.get(accepted.headers["location"] + "/events")
    assert events.headers["content-type"].startswith("text/event-stream")
    assert [line for line in events.text.splitlines() if line.startswith("event:")][-1] == "event: succeeded"

    assert_right(result := deployment.result(accepted.json()["id"]))
    assert 0 < result.cost.training_rounds < result.cost.rounds
    assert http.get("/v1/models").json()["items"][0]["id"] == result.model.id
    onnx = http.get(f"/v1/models/{result.model.id}/onnx").content
    *_, fit = pooled_fit("linear", TABLE[["a"]], TABLE.y)
    np.testing.assert_allclose(run_onnx(onnx, TABLE)["value"], fit.fittedvalues, atol=1e-6)
    assert http.post(accepted.headers["location"] + "/cancel").status_code == 409


def test_a_token_sees_its_own_jobs_and_an_admin_sees_all(deployment):
    model = deployment.result(job_id := deployment.submit()).model.id
    other, admin = deployment.http(deployment.issue("ben")), deployment.http(deployment.issue("chief", admin=True))
    for path in (f"jobs/{job_id}", f"jobs/{job_id}/events", f"jobs/{job_id}/result", f"models/{model}/onnx"):
        assert (other.get(f"/v1/{path}").status_code, admin.get(f"/v1/{path}").status_code) == (404, 200)
    assert other.post(f"/v1/jobs/{job_id}/cancel").status_code == 404
    for path, newest in (("/v1/jobs", job_id), ("/v1/models", model)):
        assert (other.get(path).json()["items"], admin.get(path).json()["items"][0]["id"]) == ([], newest)


def test_tokens_are_hashed_expire_and_are_revoked(deployment):
    token, stale = (deployment.call("frontend", "token", "cara", f"--days={days}").strip() for days in (1, 0))
    with deployment.store() as session:
        assert token[4:] not in str(session.execute(select(Base.metadata.tables["tokens"])).all())
    assert deployment.http(token).get("/v1/jobs").status_code == 200
    assert_problem(deployment.http(stale).get("/v1/jobs"), 401, "This token is expired")
    (line,) = (
        line for line in deployment.call("frontend", "tokens").splitlines() if "cara" in line and "valid" in line
    )
    deployment.call("frontend", "revoke", line.split()[0])
    assert_problem(deployment.http(token).get("/v1/jobs"), 401, "This token is revoked")


@pytest.mark.parametrize("path", ["/v1/jobs", "/v1/quotes"])
def test_a_body_that_comes_in_chunks_is_limited_too(http, path):
    assert_problem(http.post(path, content=iter([bytes(2**19)] * 3)), 413, "1,048,576 bytes")


@pytest.mark.slow
@pytest.mark.timeout(1500)
def test_schemathesis_finds_no_server_error(deployment, tmp_path, request):
    token = deployment.issue("fuzzer", admin=True)
    client = Client(deployment.url, token)
    *_, finished = client.follow(client.submit(Job.model_validate(QUICK)).id)
    assert finished.state == "succeeded"
    command = [BIN / "schemathesis", "run", f"{deployment.url}/openapi.json", "-H", f"Authorization: Bearer {token}"]
    options = ["--checks=not_a_server_error", "--max-examples=15", "--seed=1", "--suppress-health-check=all"]
    on_postgresql = request.node.callspec.params["databases"] == "postgresql"
    if on_postgresql:  # The two checks get a third of the cases but store nothing, so one database is enough.
        options.append("--exclude-path-regex=/checks$")
    done = subprocess.run([*command, *options], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert f"Tested: {29 if on_postgresql else 31}" in done.stdout


def test_jobs_queue_are_cancelled_and_are_submitted_once(deployment, http):
    with deployment.held("sharing", ENDLESS) as running:
        headers = {"Idempotency-Key": "once", "Content-Type": "application/yaml"}
        with ThreadPoolExecutor(4) as pool:
            answers = pool.map(lambda _: http.post("/v1/jobs", content=json.dumps(QUICK), headers=headers), range(4))
            (first,) = {answer.json()["id"] for answer in answers}
        assert http.post("/v1/jobs", content=json.dumps(ENDLESS), headers=headers).status_code == 409
        eventually(lambda: deployment.client.status(first).state == "queued")
        assert http.get(f"/v1/jobs/{first}/result").status_code == 409
        never = deployment.submit(ENDLESS)
        page = http.get("/v1/jobs", params={"limit": 2}).json()
        later = http.get("/v1/jobs", params={"limit": 1, "cursor": page["next"]}).json()
        assert [item["id"] for item in page["items"] + later["items"]] == [never, first, running]
    assert deployment.client.cancel(never).started is None
    assert deployment.client.cancel(running).state == "cancelled"
    assert_right(deployment.result(first))
    eventually(lambda: not deployment.workers("north"))


def test_an_error_that_quotes_an_odd_character_is_stored(deployment):
    label = {"column": "y", "type": "category", "values": [0, 1, "x\0"]}
    status = deployment.ended(deployment.submit(job("logistic", label, training={"iterations": 1}, features=FEATURES)))
    assert r"equal to x\x00" in status.error.message


@postgresql_is_slow
def test_a_quote_has_the_rounds_and_bytes_of_the_run(deployment):
    spec = job("mlp", features=FEATURES, holdout=0.2, training={"epochs": 2, "batch_size": 50})
    quote = deployment.client.quote(Job.model_validate(spec))
    cost = deployment.result(deployment.submit(spec), spec).cost
    assert (quote.steps, quote.rounds, quote.bytes) == (cost.steps, cost.rounds, cost.bytes)
    assert quote.memory_bytes > 0
    assert eventually(lambda: deployment.client.quote(Job.model_validate(spec)).seconds) > 0


@postgresql_is_slow
def test_a_marked_cell_stays_with_its_owner(deployment, http):
    job_id = deployment.submit(job("linear"))
    error = deployment.ended(job_id).error
    assert error.kind == "input"
    assert "At party south: column 'dirty' holds text" in error.message
    label = {"column": "y", "type": "binary", "positive": [2]}
    faulty = deployment.submit(job("logistic", label))
    both = deployment.ended(faulty).error.message.splitlines()
    assert [re.findall(r"party (\w+)|column '(\w+)'", line) for line in both] == [
        [("north", ""), ("", "y")],
        [("south", ""), ("", "dirty"), ("", "y")],
    ]
    for path in ("/v1/jobs", f"/v1/jobs/{job_id}/result", f"/v1/jobs/{job_id}/events", "/v1/datasets", "/metrics"):
        assert MARKER not in http.get(path).text
    assert MARKER not in deployment.call("south", "log", "export")
    for name in ("north", "south", "dealer"):  # Until then, their files come and go.
        eventually(lambda name=name: Requests(deployment.homes[name]).find(faulty).closed)
    files = [path for path in deployment.folder.rglob("*") if path.is_file()]
    holding = {path.relative_to(deployment.folder).parts[:2] for path in files if MARKER.encode() in path.read_bytes()}
    assert holding == {("south.csv",), ("south", "data"), ("south.log",)}


@postgresql_is_slow
def test_metrics_and_logs_are_for_machines(deployment, http):
    def scrape():
        families = text_string_to_metric_families(http.get("/metrics").text)
        return {(item.name, *item.labels.values()): item.value for family in families for item in family.samples}

    before = scrape()
    deployment.result(job_id := deployment.submit())
    after = scrape()
    for key in (("mpc_jobs", "succeeded"), ("mpc_request_seconds_count", "submit_job", "202")):
        assert after[key] == before.get(key, 0) + 1
    assert after["mpc_node_online", "south"] == 1
    for name in deployment.homes:
        records = [json.loads(line) for line in deployment.logged(name).splitlines()]
        assert all({"time", "level", "message"} <= record.keys() for record in records)
        assert job_id in [record.get("job") for record in records]
        assert deployment.token not in deployment.logged(name)


@pytest.mark.slow
def test_the_operator_s_limits_reach_the_routes(deployment):
    with second_front_end(deployment, "--rate=2") as url:
        http = deployment.http(url=url)
        too_large = job("mlp", model={"hidden": [1400, 1400]}, features=FEATURES)
        for path in ("/v1/jobs", "/v1/quotes"):
            assert_problem(http.post(path, json=too_large), 422, "at south is 0.85 GB")
        assert_problem(http.get("/v1/parties"), 429, "The limit is 2 requests a minute")


@pytest.mark.slow
def test_two_front_ends_run_each_job_once(deployment):
    with second_front_end(deployment) as url, ThreadPoolExecutor(6) as pool:

        def send(number):
            http = deployment.http(url=[url, deployment.url][number % 2])
            return http.post("/v1/jobs", json=QUICK, headers={"Idempotency-Key": f"twice-{number // 2}"}).json()["id"]

        jobs = set(pool.map(send, range(12)))
        assert len(jobs) == 6
        for job_id in jobs:
            assert_right(deployment.result(job_id))
    records = [json.loads(line) for name in ("frontend", "second") for line in deployment.logged(name).splitlines()]
    for job_id in jobs:
        states = sorted(record["state"] for record in records if record.get("job") == job_id)
        assert states == ["queued", "running", "succeeded"]
        assert [entry.event for entry in deployment.entries("north", job_id)] == ["approved", "opened"]


@pytest.mark.slow
def test_jobs_outlive_a_restart_of_the_front_end(deployment):
    result = deployment.result(earlier := deployment.submit())
    with deployment.held("sharing", QUICK) as running:
        queued = deployment.submit()
        deployment.kill("frontend")
    with pytest.raises(UnreachableError, match="No front end answers"):
        deployment.submit()
    deployment.start("frontend")
    for job_id in (running, queued):
        assert_right(deployment.result(job_id))
        assert deployment.client.status(job_id).interruptions == []
    assert deployment.client.result(earlier) == result


@pytest.mark.slow
def test_the_front_end_is_restored_from_a_backup(deployment, databases, tmp_path):
    result = deployment.result(job_id := deployment.submit())
    deployment.call("frontend", "backup", tmp_path / "frontend.tar.gz")
    if old := deployment.database:
        subprocess.run(["pg_dump", "--format=custom", "--file", tmp_path / "dump", old], check=True)
    deployment.kill("frontend")
    deployment.homes["frontend"].path.rename(tmp_path / "lost")

    deployment.call("frontend", "restore", tmp_path / "frontend.tar.gz")
    if new := databases():
        subprocess.run(["pg_restore", "--dbname", new, tmp_path / "dump"], check=True)
    deployment.use_database(new)
    deployment.start("frontend")
    assert deployment.result(job_id) == result
    assert_right(deployment.result(deployment.submit()))
