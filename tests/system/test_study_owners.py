"""Owners answer a study once, keep it through a restart, and see what left their nodes."""

import json
import shutil

import pytest
from support.deployment import FEATURES, QUICK, TABLE, Deployment, eventually
from support.study_requests import KEY, mean_of, signers

from mpc_service.contract.job.signatures import HEADER, SignedJob
from mpc_service.contract.members.identity import Identity
from mpc_service.contract.members.roster import Roster
from mpc_service.contract.wire import channels
from mpc_service.contract.wire.stubs.control_pb2 import Request
from mpc_service.contract.wire.stubs.control_pb2_grpc import ControlStub
from parties.node.copies import keep_copy, next_due, released_result
from parties.node.requests import Requests
from parties.node.studies import Studies

pytestmark = pytest.mark.slow

ENFORCING = f"disclosure: enforce\ncolumns: [a, y]\n{signers(ana=KEY)}"
FIT = {"data": {"features": FEATURES, "label": {"column": "y", "type": "number"}}, "model": {"kind": "linear"}}


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    with Deployment(tmp_path_factory.mktemp("owners")) as made:
        yield made.start()


def submit(deployment, analyses, **written):
    text = json.dumps({"data": {"dataset": "data", "holdout": 0}, "analyses": analyses} | written)
    headers = {"Content-Type": "application/json", HEADER: SignedJob.create(text, KEY, is_study=True).header}
    response = deployment.http().post("/v1/studies", content=text, headers=headers)
    assert response.is_success, response.text
    return response.json()["id"]


def released(deployment, party, job_id):
    """What left for a job, once the node has asked the front end for its copy."""
    home = deployment.homes[party]
    eventually(lambda: Requests(home).find(job_id).closed and not next_due(home))
    return released_result(home, Requests(home).find(job_id))


def fetched_by(deployment, party, job_id):
    home = deployment.homes[party]
    with channels.dial(home.identity(), home.roster().only("frontend")) as channel:
        return b"".join(chunk.data for chunk in ControlStub(channel).FetchResult(Request(id=job_id)))


def test_one_approval_runs_a_study_and_a_restart_repeats_nothing_that_was_released(deployment):
    north = deployment.homes["north"]
    deployment.set_policy("north", ENFORCING)
    analyses = {
        "refused": mean_of("y", data={"where": [{"column": "dirty", "at_least": 1}]}),
        "mean": mean_of("a"),
        "fit": FIT,
    }
    study = submit(deployment, analyses, title="Of a and y", purpose="To see")
    eventually(lambda: Studies(north).has(study) and Studies(north).find(study).is_whole)
    (listed,) = deployment.call("north", "jobs", "list").splitlines()
    assert listed.startswith(f"{study}  pending")
    assert listed.endswith("Of a and y, signed by ana")
    shown = deployment.call("north", "jobs", "show", study)
    for words in ("Purpose: To see", "refused is rejected", "Analysis fit", "Cost of all the analyses", "A copy goes"):
        assert words in shown

    _, mean, fit = (analysis.job for analysis in Studies(north).find(study).analyses)
    hold = deployment.folder / "hold" / "north"
    hold.mkdir(parents=True)
    (hold / "releasing").write_text("0")
    until = f"--until={Studies(north).find(study).plan.expires.date()}"
    assert "mean, fit" in deployment.call("north", "approve", study, "--allow=1", until)
    eventually((hold / "held").exists, 240)
    (hold / "releasing").write_text("0")
    (hold / "held").unlink()
    eventually(lambda: Requests(north).find(fit).receipt, 240)  # The second analysis is in the middle of its release.
    first_result = deployment.client.result(mean)
    for name in deployment.homes:
        deployment.kill(name)
    shutil.rmtree(hold)
    deployment.start()
    assert deployment.ended(fit).state == "succeeded"
    assert deployment.client.result(mean) == first_result
    for party in ("north", "south"):
        for job_id in (mean, fit):
            assert [entry.event for entry in deployment.entries(party, job_id)].count("opened") == 1
    assert deployment.client.status(mean).interruptions == []

    added = submit(deployment, {"more": mean_of("y")}, adds_to=study)
    eventually(lambda: Studies(north).has(added) and Studies(north).find(added).state == "done", 240)
    assert released(deployment, "north", fit).result == deployment.client.result(fit)
    left = deployment.call("north", "jobs", "result", study)
    assert f"{TABLE.a.mean():.3f}"[:-1] in left
    assert "std. error" in left
    record = deployment.call("north", "jobs", "record", study)
    assert "mean: 120 of your 120, and 200 in all." in record
    assert f"approved by the allowance for {study} from the user" in record
    assert "Withdrew" in deployment.call("north", "jobs", "withdraw-allowance", study)


def test_a_party_gets_a_copy_only_if_every_policy_names_it_and_keeps_only_the_true_one(deployment):
    deployment.set_policy("north", "auto_approve: all\nrecipients: [analyst, north]")
    first, second = (deployment.result(deployment.submit()).id for _ in range(2))
    assert released(deployment, "north", first).result.rows == len(TABLE)
    assert fetched_by(deployment, "south", first) == b""
    assert "has not been given a copy" in released(deployment, "south", first).why_none

    def keeps(party, job_id, content):
        home = deployment.homes[party]
        released(deployment, party, job_id)
        shutil.rmtree(home.path / "results" / job_id, ignore_errors=True)
        keep_copy(home, Requests(home).find(job_id), content)
        return (home.path / "results" / job_id).exists()

    sealed = fetched_by(deployment, "north", first)
    assert keeps("north", first, sealed)
    assert not keeps("south", first, sealed)
    assert not keeps("north", second, sealed)
    assert not keeps("north", first, sealed.replace(b'"rows":200', b'"rows":201'))
    north = deployment.homes["north"]
    roster = north.roster()
    other_south = Identity.create("south", "party", roster.find("south").address).member
    north.save_roster(Roster(members=[other_south if own.name == "south" else own for own in roster.members]))
    try:
        assert not keeps("north", first, sealed)
    finally:
        north.save_roster(roster)


def test_a_result_for_one_party_is_not_copied_to_the_other(deployment):
    deployment.set_policy("north", "auto_approve: all")
    job_id = deployment.submit(QUICK | {"release": ["south"]})
    assert deployment.ended(job_id).state == "succeeded"
    assert released(deployment, "south", job_id).result.rows == len(TABLE)
    assert "it went to south alone" in released(deployment, "north", job_id).why_none
    assert fetched_by(deployment, "north", job_id) == b""
