"""The REST routes, called in process, on SQLite and on PostgreSQL. tests/system/test_service.py runs whole jobs."""

import itertools

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from support.clock import ManualClock
from support.cluster import enrol_with_data
from support.deployment import FEATURES, QUICK, TABLE
from support.in_process import InProcess
from support.oracles import job
from support.problems import assert_problem

from mpc_service.contract.validation.draft import Job
from mpc_service.frontend.settings import Settings
from mpc_service.frontend.tables import Base

RATE = 5
JSON = {"Content-Type": "application/json"}
BOMB = "a: &a [0,0,0,0,0,0,0,0,0]\n" + "".join(
    f"{name}: &{name} [{', '.join([f'*{before}'] * 9)}]\n" for before, name in itertools.pairwise("abcdefghi")
)
WRONG_BODIES = {
    "unknown key": ({"json": QUICK | {"modle": 1}}, 422, "modle: this version has no such key"),
    "unknown column": ({"json": job("linear", features={"b": {"type": "number"}})}, 422, "no column 'b' at north"),
    "broken JSON": ({"content": b"{", "headers": JSON}, 422, "not valid JSON"),
    "too long": ({"content": bytes(2**20 + 1)}, 413, "1,048,576 bytes"),
    "deep JSON": ({"content": "[" * 100_000, "headers": JSON}, 422, "more than 16 levels"),
    "deep YAML": ({"content": "[" * 100_000}, 422, "more than 16 levels"),
    "YAML aliases": ({"content": BOMB}, 422, "more than 200,000 values"),
    "too many weights": (
        {"json": job("mlp", model={"hidden": [2000, 2000]}, features=FEATURES)},
        422,
        "the limit is 2,000,000",
    ),
    "too much memory": (
        {"json": job("mlp", model={"hidden": [1400, 1400]}, features=FEATURES)},
        422,
        "at north is 0.85 GB",
    ),
}


@pytest.fixture(scope="module")
def running(tmp_path_factory, databases):
    homes = enrol_with_data(tmp_path_factory.mktemp("routes"), TABLE[:120], TABLE[120:])
    with InProcess(homes, Settings(rate=RATE), ManualClock(), databases()) as made:
        yield made


@pytest.fixture
def consortium(running):
    """Each test starts in a new minute, so that earlier tests' requests do not count against its rate."""
    running.service.clock.advance(60)
    running.turn()
    return running


@pytest.fixture
def http(consortium):
    return consortium.http


def test_parties_and_data_sets(http):
    online = {node["name"]: node["online"] for node in http.get("/v1/parties").json()}
    assert online == {"north": True, "south": True, "dealer": True}
    (dataset,) = http.get("/v1/datasets").json()
    assert {party: schema["rows"] for party, schema in dataset["parties"].items()} == {"north": 120, "south": 80}


def test_every_route_but_health_needs_a_token(consortium):
    stranger = consortium.http_with("mpc_wrong")
    del stranger.headers["Authorization"]
    paths = stranger.get("/openapi.json").json()["paths"]
    routes = [(method, path) for path, methods in paths.items() for method in methods]
    assert len(routes) == 31
    for method, path in routes:
        consortium.service.clock.advance(60)  # Refused requests count against a rate too.
        for headers in ({}, {"Authorization": "Bearer mpc_wrong"}):
            answer = stranger.request(method, path, headers=headers)
            assert answer.status_code == (200 if path == "/healthz" else 401), path


def test_the_openapi_document_has_the_schemas_and_a_valid_example(http):
    document = http.get("/openapi.json").json()
    body = document["paths"]["/v1/jobs"]["post"]["requestBody"]["content"]["application/json"]
    assert Job.model_validate(body["example"])
    assert {"Job", "Problem", "Result"} <= set(document["components"]["schemas"])


@pytest.mark.parametrize("path", ["/v1/jobs", "/v1/quotes"])
@pytest.mark.parametrize("case", WRONG_BODIES)
def test_a_wrong_or_oversized_job_is_refused_with_the_cause(http, path, case):
    body, status, detail = WRONG_BODIES[case]
    assert_problem(http.post(path, **body), status, detail)
    assert http.get("/v1/jobs").json()["items"] == []


@pytest.mark.parametrize(
    ("path", "status", "detail"),
    [
        ("/v1/jobs?limit=0", 422, "limit"),
        ("/v1/jobs/nothing", 404, "no job"),
        ("/v1/jobs/nothing/events", 404, "no job"),
        ("/v1/models/nothing/onnx", 404, "no model"),
    ],
)
def test_a_wrong_address_is_refused_with_the_cause(http, path, status, detail):
    assert_problem(http.get(path), status, detail)


def test_too_many_requests_are_refused_for_their_sender_alone(consortium):
    senders = [(consortium.http_with("mpc_wrong"), 401), (consortium.http_with(consortium.issue("dan")), 200)]
    for http, status in [*senders, (consortium.http, 200)]:
        *allowed, refused = (http.get("/v1/parties") for _ in range(RATE + 1))
        assert [answer.status_code for answer in allowed] == [status] * RATE
        assert_problem(refused, 429, f"The limit is {RATE} requests a minute")
        assert refused.headers["retry-after"] == "60"


def test_the_migrations_make_the_tables_that_the_code_expects(consortium):
    with consortium.service.database() as session:
        assert compare_metadata(MigrationContext.configure(session.connection()), Base.metadata) == []
