"""Scoring endpoints in a consortium of real processes: approval, races, crashes, restarts and closing."""

import json
import math
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from support.deployment import FEATURES, QUICK, TABLE, Deployment, assert_right, eventually
from support.oracles import job, pooled_fit

from mpc_service import Client
from mpc_service.contract.errors import InputError, ServiceError
from mpc_service.contract.receipts import VerificationError
from mpc_service.contract.wire.queries import MEDIA_TYPE
from mpc_service.contract.wire.stubs.scoring_pb2 import Query
from parties.node.endpoints import Endpoints

pytestmark = pytest.mark.slow

ROW = {"a": 0.731942}
_FIT = pooled_fit("logistic", TABLE[["a"]], TABLE.y)[0]
_ODDS = math.exp(_FIT["intercept"] + _FIT["a"] * ROW["a"])
EXPECTED = pytest.approx(_ODDS / (1 + _ODDS), abs=1e-4)


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with Deployment(tmp_path_factory.mktemp("endpoints")) as deployment:
        yield deployment.start()


@pytest.fixture(scope="module")
def secret_model(running):
    return running.client.run(job("logistic", features=FEATURES) | {"release": "none"}, progress=False).model_id


def serve_job(model, **terms):
    return {"task": "serve", "model": {"id": model}, "serve": terms}


def opened(running, model, **terms):
    endpoint_id = running.client.run(serve_job(model, **terms), progress=False).result.id
    return endpoint_id, running.client.scorer(endpoint_id, fingerprint=running.homes["north"].roster().fingerprint)


def probability(scorer):
    return scorer.predict_proba(ROW)[0, 1]


def counts(running, endpoint_id, names=("north", "south")):
    """Each holder's count, which its verified log must bear out."""
    found = []
    for name in names:
        (record,) = [record for record in Endpoints(running.homes[name]).all() if record.id == endpoint_id]
        assert record.used == sum(entry.event == "queried" for entry in running.entries(name, endpoint_id))
        found.append(record.used)
    return found


def test_one_approval_serves_its_callers_while_jobs_run_until_an_owner_closes_it(running, secret_model):
    running.set_policy("north", "auto_approve: none")
    try:
        endpoint_id = running.submit(serve_job(secret_model, callers=["bo"], queries=50))
        eventually(lambda: endpoint_id in running.call("north", "jobs", "list"))
        shown = " ".join(running.call("north", "jobs", "show", endpoint_id).split())
        assert "WITHOUT FURTHER APPROVAL: up to 50 scores" in shown and "To the caller bo" in shown
        assert "2 OF THOSE COPY THE MODEL EXACTLY" in shown
        running.call("north", "approve", endpoint_id)
        assert running.ended(endpoint_id).state == "succeeded"
    finally:
        running.set_policy("north", "auto_approve: all")

    scorer = Client(running.url, running.issue("bo")).scorer(endpoint_id)
    with running.held("training") as job_id:
        assert probability(scorer) == EXPECTED
    assert running.ended(job_id).state == "succeeded"
    with pytest.raises(InputError, match="have not approved you as a caller"):
        probability(running.client.scorer(endpoint_id))
    with pytest.raises(InputError, match="You have no endpoint with this ID"):
        Client(running.url, running.issue("cy")).scorer(endpoint_id)
    with pytest.raises(InputError, match="That is no secret key"):
        running.client.scorer(endpoint_id, key=b"ana.key")
    with pytest.raises(VerificationError):
        running.client.scorer(endpoint_id, fingerprint="0" * 64)
    with pytest.raises(InputError, match="Only whoever asked for an endpoint"):
        scorer.close()

    assert "1 of 50 queries  open until" in running.call("south", "endpoints", "list")
    running.call("south", "endpoints", "close", endpoint_id, "--reason", "under review")
    with pytest.raises((InputError, ServiceError), match="under review"):
        probability(scorer)
    eventually(lambda: not list((running.homes["north"].path / "endpoints").iterdir()))
    assert "south closed it: under review" in scorer.status().closed
    for name in running.homes:
        assert str(ROW["a"]) not in running.logged(name)


def test_of_twenty_callers_who_race_for_the_last_query_one_gets_it(running, secret_model):
    endpoint_id, scorer = opened(running, secret_model, queries=2)
    assert probability(scorer) == EXPECTED
    with ThreadPoolExecutor(20) as pool:
        attempts = [pool.submit(probability, running.client.scorer(endpoint_id)) for _ in range(20)]
    assert [attempt.result() for attempt in attempts if not attempt.exception()] == [EXPECTED]
    errors = [str(attempt.exception()) for attempt in attempts if attempt.exception()]
    assert all("0 of the 2 approved queries are left" in error for error in errors)
    assert counts(running, endpoint_id) == [2, 2]
    scorer.close()


def test_a_replay_a_malformed_body_and_too_many_in_a_minute_are_refused(running, secret_model):
    endpoint_id, scorer = opened(running, secret_model, per_minute=2)
    with mock.patch.object(scorer._connection, "call", wraps=scorer._connection.call) as call:
        probability(scorer)
    body = call.call_args.kwargs["content"]
    changed = Query.FromString(body)
    for part in changed.parts.values():  # A holder whose part is whole would see a replay instead.
        part.sealed = part.sealed[:-9] + bytes(9)
    for content, status, message in [
        (body, 409, "has had this query before"),
        (body[:-1], 422, "The body is no query"),
        (changed.SerializeToString(), 422, "its part was changed"),
        (b"", 422, "for another endpoint"),
        (bytes(11 << 20), 413, "at most 10,485,760 bytes"),
    ]:
        headers = {"Content-Type": MEDIA_TYPE}
        response = running.http().post(f"/v1/endpoints/{endpoint_id}/queries", content=content, headers=headers)
        assert (response.status_code, message in json.dumps(response.json())) == (status, True), response.text
    assert probability(scorer) == EXPECTED
    with pytest.raises((InputError, ServiceError), match="at most 2 rows a minute"):
        probability(scorer)
    assert counts(running, endpoint_id) == [2, 2]
    scorer.close()


def test_a_holder_that_is_killed_in_mid_answer_has_counted_and_all_outlive_a_restart(running, secret_model):
    endpoint_id, scorer = opened(running, secret_model)
    assert probability(scorer) == EXPECTED
    hold = running.folder / "hold/south"
    hold.mkdir(parents=True, exist_ok=True)
    (hold / "answering").write_text("0")
    with ThreadPoolExecutor(1) as pool:
        attempt = pool.submit(probability, scorer)
        eventually((hold / "held").exists)
        eventually(lambda: Endpoints(running.homes["north"]).all()[0].used == 2)  # It counts at its own pace.
        running.kill("south")
        with pytest.raises(ServiceError, match=r"dropped out while it answered\. The query may have been counted"):
            attempt.result()
    (hold / "held").unlink()
    assert counts(running, endpoint_id) == [2, 2]

    running.start()
    eventually(lambda: not scorer.status().waiting_for)
    assert probability(scorer) == EXPECTED
    for name in running.homes:
        running.kill(name)
    running.start()
    eventually(lambda: not scorer.status().waiting_for)
    assert probability(scorer) == EXPECTED
    assert counts(running, endpoint_id) == [4, 4]
    scorer.close()
    assert_right(running.result(running.submit(QUICK)))


def test_a_model_held_whole_answers_with_no_other_node_online_until_it_is_withdrawn(running):
    trained = running.submit(job("logistic", features=FEATURES) | {"release": ["north"]})
    assert running.ended(trained).state == "succeeded"
    model = trained.replace("job-", "model-")
    endpoint_id, scorer = opened(running, model)
    running.kill("south")
    running.kill("dealer")
    with mock.patch.object(scorer._connection, "call", wraps=scorer._connection.call) as call:
        assert probability(scorer) == EXPECTED
    assert call.call_count == 1
    assert counts(running, endpoint_id, ["north"]) == [1]

    running.call("north", "models", "remove", model)
    with pytest.raises((InputError, ServiceError), match="it withdrew the model"):
        probability(scorer)
    running.start()
