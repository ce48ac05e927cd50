"""The routes under /v1/studies, called in process. tests/system/test_study_commands.py runs whole studies."""

import json

import pytest
from support.clock import ManualClock
from support.cluster import enrol_with_data
from support.deployment import QUICK, TABLE
from support.in_process import InProcess
from support.problems import assert_problem

from mpc_service.contract.job.signatures import HEADER, SignedJob
from mpc_service.contract.members.signing import new_key
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.validation.study import Study, signed_job_of
from mpc_service.contract.wire.study_views import study_state
from mpc_service.frontend import jobs
from mpc_service.frontend.settings import Settings
from mpc_service.frontend.tables import JobRow

MEAN = {"task": "statistics", "statistics": {"a": {"kind": "mean", "column": "a"}}}
STUDY = {"title": "A <b>study</b>", "data": QUICK["data"], "analyses": {"fit": {"model": QUICK["model"]}, "mean": MEAN}}


@pytest.fixture(scope="module")
def consortium(tmp_path_factory, databases):
    homes = enrol_with_data(tmp_path_factory.mktemp("studies"), TABLE[:120], TABLE[120:])
    with InProcess(homes, Settings(), ManualClock(), databases()) as made:
        made.turn()
        yield made


@pytest.fixture
def http(consortium, request):
    """Each test is another analyst, and so sees only its own studies."""
    return consortium.http_with(consortium.issue(request.node.originalname[:60]))


def test_all_faults_come_in_one_answer_and_nothing_is_stored(http):
    wrong = {"key": {"modle": {}}, "column": MEAN | {"statistics": {"b": {"kind": "mean", "column": "b"}}}}
    for path in ("/v1/studies", "/v1/studies/checks", "/v1/studies/quotes"):
        answer = http.post(path, json=STUDY | {"analyses": STUDY["analyses"] | wrong})
        assert_problem(answer, 422, "analyses.key.modle: this version has no such key")
        assert {fault["key"].split(".")[1] for fault in answer.json()["errors"]} == set(wrong)
    assert_problem(http.post("/v1/studies", json=STUDY | {"adds_to": "study-0"}), 422, "you have no study 'study-0'")
    assert_problem(http.post("/v1/jobs", json=STUDY), 422, "this is a study")
    assert http.get("/v1/studies").json()["items"] == http.get("/v1/jobs").json()["items"] == []


def test_a_study_is_stored_once_and_its_jobs_name_it(consortium, http):
    once = {"Idempotency-Key": "once"}
    first, again = (http.post("/v1/studies", json=STUDY, headers=once) for _ in range(2))
    study = first.json()
    assert (first.status_code, again.json()) == (202, study)
    assert_problem(http.post("/v1/studies", json=STUDY | {"title": "Other"}, headers=once), 409, "a different study")
    assert http.get(first.headers["location"]).json()["title"] == STUDY["title"]
    listed = http.get("/v1/jobs").json()["items"]
    assert [(job["study"], job["analysis"]) for job in listed] == [(study["id"], "mean"), (study["id"], "fit")]

    added = http.post("/v1/studies", json=STUDY | {"adds_to": study["id"]}).json()
    page = http.get("/v1/studies?limit=1").json()
    older = http.get(f"/v1/studies?cursor={page['next']}").json()
    assert [item["id"] for item in page["items"] + older["items"]] == [added["id"], study["id"]]

    assert consortium.http.get("/v1/studies").json()["items"] == []
    for method, path in [("GET", ""), ("GET", "/result"), ("GET", "/events"), ("POST", "/cancel")]:
        assert_problem(consortium.http.request(method, f"/v1/studies/{study['id']}{path}"), 404, "no study")


def test_each_plan_of_a_signed_study_is_as_it_was_signed(consortium, http):
    signed = SignedJob.create(json.dumps(STUDY), new_key(), is_study=True)
    headers = {HEADER: signed.header, "Content-Type": "application/json"}
    assert http.post("/v1/studies", content=signed.text, headers=headers).json()["id"] == signed.study_id
    assert_problem(consortium.http.post("/v1/studies", content=signed.text, headers=headers), 409, "has been used")
    with consortium.service.database() as session:
        plans = [Plan.model_validate_json(row.plan) for row in session.query(JobRow).filter_by(study=signed.study_id)]
    assert {plan.study.analysis: signed_job_of(plan) for plan in plans} == Study.model_validate(STUDY).jobs()


def test_a_failure_leaves_the_rest_and_cancelling_ends_them(consortium, http):
    study = http.post("/v1/studies", json=STUDY).json()
    path = f"/v1/studies/{study['id']}"
    with consortium.service.database.begin() as session:
        row = session.query(JobRow).filter_by(id=study["analyses"]["fit"]["id"]).one()
        jobs.end(session, row, "failed", consortium.service.clock, error="It broke.")
    assert_problem(http.get(f"{path}/result"), 409, "still waits for mean")
    assert http.post(f"{path}/cancel").json()["state"] == "cancelled"
    assert http.get(f"{path}/result").json()["failures"] == {"fit": "It broke.", "mean": "It was cancelled."}
    assert http.get(f"{path}/events").text.startswith("event: cancelled")


def test_a_study_counts_against_the_limit_on_unfinished_jobs(http, monkeypatch):
    monkeypatch.setattr("mpc_service.frontend.submission.MAX_UNFINISHED", 3)
    assert http.post("/v1/studies", json=STUDY).status_code == 202
    assert_problem(http.post("/v1/studies", json=STUDY), 429, "limit of 3 unfinished jobs")


@pytest.mark.parametrize(
    ("states", "whole"),
    [
        (["succeeded", "succeeded"], "succeeded"),
        (["succeeded", "failed"], "partial"),
        (["succeeded", "queued"], "running"),
        (["succeeded", "awaiting_approval"], "awaiting_approval"),
        (["rejected", "queued"], "queued"),
        (["rejected", "failed"], "failed"),
    ],
)
def test_the_state_of_a_study_sums_up_those_of_its_analyses(states, whole):
    assert study_state(states) == whole


def test_the_openapi_document_has_every_schema_that_it_refers_to(http):
    answer = http.get("/openapi.json")
    document = answer.json()
    referred = {part.partition('"')[0] for part in answer.text.split("#/components/schemas/")[1:]}
    assert {"Study", "StudyStatus", "StudyResult"} <= referred <= set(document["components"]["schemas"])
    example = document["paths"]["/v1/studies"]["post"]["requestBody"]["content"]["application/json"]["example"]
    assert Study.model_validate(example).jobs()
