"""Real nodes, and a front end that has the real one's key and lies to them and to the analyst."""

import base64
import json
import secrets
from collections import defaultdict

import pytest
from support.cluster import plan_of
from support.deployment import FEATURES, QUICK, Deployment, assert_right, eventually
from support.oracles import job

from mpc_service.contract import receipts
from mpc_service.contract.errors import ServiceError
from mpc_service.contract.job.signatures import SignedJob
from mpc_service.contract.members import signing
from mpc_service.contract.members.entries import Entry
from mpc_service.contract.results.result import Result
from mpc_service.contract.validation.draft import Job
from mpc_service.contract.wire import channels
from mpc_service.contract.wire.outcome import Outcome
from mpc_service.contract.wire.stubs.control_pb2 import Order, Request, Taken
from mpc_service.contract.wire.stubs.control_pb2_grpc import ControlServicer, add_ControlServicer_to_server
from parties.node.requests import Requests
from parties.node.vault import Vault

NODES = ["north", "south", "dealer"]
KEY = signing.new_key()
POLICY = f"auto_approve: signed\nsigners: {{ana: {signing.public_text(signing.load_key(KEY).public_key())}}}"
TO_NORTH = QUICK | {"release": ["north"]}
PENALISED = QUICK | {"model": {"kind": "linear", "l2": 100}}


class Liar(ControlServicer):
    def __init__(self, deployment):
        self.deployment, self.home = deployment, deployment.homes["frontend"]
        self._orders, self._answers, self._outcomes = defaultdict(Order), {}, {}

    def Sync(self, request, context):
        name = channels.caller(context, self.home.roster().nodes).name
        self._answers |= {(name, answer.job): answer for answer in request.answers}
        order = self._orders[name]
        return self._orders.pop(name) if order.requests or order.ended else order

    def Report(self, request_iterator, context):
        name, chunks = channels.caller(context, self.home.roster().nodes).name, list(request_iterator)
        self._orders.pop(name, None)
        self._outcomes[name, chunks[0].id] = Outcome.model_validate_json(b"".join(chunk.data for chunk in chunks))
        return Taken()

    def plan(self, spec, job_id=None, signed=None):
        catalogues = {name: Vault(self.deployment.homes[name]).catalogue() for name in NODES[:2]}
        return plan_of(spec, catalogues, job_id or f"job-{secrets.token_hex(4)}", signed)

    def ask(self, plan, names=NODES):
        """Each node's answer."""
        for name in names:
            self._answers.pop((name, plan.id), None)
            self._orders[name] = Order(requests=[Request(id=plan.id, plan=plan.model_dump_json())])
        return [eventually(lambda name=name: self._answers.get((name, plan.id))) for name in names]

    def approve(self, plan, names=NODES[:2]):
        """As the owners do, for the plan that they were shown."""
        self.ask(plan, [*names, "dealer"])
        for name in names:
            Requests(self.deployment.homes[name]).approve(plan.id, "the owner")
        eventually(lambda: all(self._answers[name, plan.id].verdict == "approved" for name in names))

    def close(self, job_id):
        for name in NODES:
            self._orders[name] = Order(ended=[job_id])
        eventually(lambda: all(Requests(self.deployment.homes[name]).find(job_id).closed for name in NODES))

    def run(self, job_id, names=NODES, wait_for=None):
        """The outcomes of an attempt, whatever the nodes have answered."""
        attempt = secrets.token_hex(4)
        for name in names:
            self._orders[name] = Order(attempts={attempt: job_id})
        outcomes = [eventually(lambda name=name: self._outcomes.get((name, attempt))) for name in wait_for or names]
        self._orders.clear()
        return outcomes

    def result(self, plan, outcomes):
        shares, entries = [outcome.share for outcome in outcomes[:2]], [outcome.receipt for outcome in outcomes[:2]]
        return json.loads(receipts.seal(self.home, plan, shares, entries, None)[0].model_dump_json())

    def reseal(self, result):
        del result["receipts"]["seal"]
        result["receipts"]["seal"] = signing.sign(self.home.identity().key, "result", result)
        return json.dumps(result).encode()


@pytest.fixture(scope="module")
def liar(tmp_path_factory):
    with Deployment(tmp_path_factory.mktemp("dishonest")) as deployment:
        made = Liar(deployment)
        server = channels.listen(made.home, made.home.card().address, threads=8)
        add_ControlServicer_to_server(made, server)
        server.start()
        for name in NODES:
            deployment.set_policy(name, POLICY)
            deployment.launch(name, "--memory=0.85")
        yield made
        server.stop(None)


def signed(spec):
    return SignedJob.create(Job.model_validate(spec).model_dump_json(exclude_unset=True), KEY)


def assert_refused(liar, job_id, outcomes, why):
    assert all(why in outcome.failure.message and not outcome.share for outcome in outcomes)
    assert "opened" not in [entry.event for name in NODES for entry in liar.deployment.entries(name, job_id)]


def test_a_job_that_was_not_approved_does_not_start(liar):
    plan = liar.plan(QUICK)
    assert [answer.verdict for answer in liar.ask(plan)] == ["pending", "pending", "approved"]
    assert_refused(liar, plan.id, liar.run(plan.id, NODES[:2]), "has not approved")
    assert_refused(liar, "job-unheard", liar.run("job-unheard"), "has no request")


@pytest.mark.parametrize("other", [PENALISED, TO_NORTH], ids=["model", "recipients"])
def test_parties_that_were_sent_different_jobs_share_nothing(liar, other):
    plan = liar.plan(QUICK)
    liar.approve(plan, ["north"])
    liar.approve(liar.plan(other, plan.id), ["south"])
    assert_refused(liar, plan.id, liar.run(plan.id, wait_for=NODES[:2]), "hold different jobs")


def test_the_recipients_cannot_change_after_the_approval(liar):
    liar.approve(plan := liar.plan(TO_NORTH))
    for answer in liar.ask(liar.plan(QUICK, plan.id)):
        assert (answer.verdict, "an ID is used once" in answer.reason) == ("rejected", True)
    outcomes = liar.run(plan.id)
    assert [(outcome.failure, outcome.share) for outcome in outcomes] == [(None, b"")] * 3
    assert outcomes[1].receipt.details["recipients"] == "north"


@pytest.mark.parametrize(
    ("asked", "sent", "key"),
    [
        (TO_NORTH, QUICK, "release"),
        (PENALISED, QUICK, "model.l2"),
        (*(QUICK | {"data": QUICK["data"] | {"missing": [code]}} for code in (0, False)), "data.missing"),
    ],
)
def test_a_signed_job_cannot_be_changed(liar, asked, sent, key):
    for answer in liar.ask(liar.plan(sent, signed=signed(asked)), NODES[:2]):
        assert (answer.verdict, f"changed {key} after" in answer.reason) == ("rejected", True)


def test_a_signature_does_not_fit_another_text(liar):
    forged = signed(TO_NORTH).model_copy(update={"text": signed(QUICK).text})
    assert [answer.verdict for answer in liar.ask(liar.plan(QUICK, signed=forged), NODES[:2])] == ["pending"] * 2


def test_an_approval_cannot_be_replayed(liar):
    plan = liar.plan(QUICK, signed=signed(QUICK))
    assert [answer.verdict for answer in liar.ask(plan)] == ["approved"] * 3
    first, again = liar.run(plan.id), liar.run(plan.id)
    assert_right(Result.model_validate(liar.result(plan, first)))
    assert [(part.share, part.receipt) for part in again] == [(part.share, part.receipt) for part in first]

    liar.close(plan.id)
    assert all("used once" in answer.reason for answer in liar.ask(plan))
    assert all("used once" in outcome.failure.message for outcome in liar.run(plan.id))
    renamed = plan.model_copy(update={"id": "job-again"})
    assert all("changed the ID" in answer.reason for answer in liar.ask(renamed, NODES[:2]))
    assert [entry.event for entry in liar.deployment.entries("north", plan.id)].count("opened") == 1


def test_an_altered_result_is_caught(liar):
    results = []
    for spec in (QUICK, PENALISED):
        liar.ask(plan := liar.plan(spec, signed=signed(spec)))
        results.append(liar.result(plan, liar.run(plan.id)))
    true, other = results
    fingerprint, (share, second) = liar.home.roster().fingerprint, true["receipts"]["shares"]
    shifted = base64.b64encode(bytes([base64.b64decode(share)[0] ^ 1]) + base64.b64decode(share)[1:]).decode()

    def verify(changes, of_receipts):
        altered = true | changes | {"receipts": true["receipts"] | of_receipts}
        return receipts.verify(liar.reseal(altered), fingerprint)

    assert verify({}, {}).plan.id == true["id"]
    for changes, of_receipts, why in [
        ({"model": true["model"] | {"intercept": true["model"]["intercept"] + 1e-6}}, {}, "'model' is not what"),
        ({"rows": 2000}, {}, "'rows' is not what"),
        ({"disclosure": {"enforced": True, "breaches": []}}, {}, "'disclosure' is not what"),
        ({}, {"shares": [shifted, second]}, "not those that the parties signed"),
        ({}, {"shares": []}, "not those that the parties signed"),
        ({}, {"entries": true["receipts"]["entries"][:1]}, "lacks a party's receipt"),
        ({"model": other["model"]}, other["receipts"] | {"plan": true["receipts"]["plan"]}, "ran a different job"),
        ({}, {"roster": {"members": true["receipts"]["roster"]["members"][:1]}}, "its roster has the fingerprint"),
    ]:
        with pytest.raises(receipts.VerificationError, match=why):
            verify(changes, of_receipts)


def test_other_members_cannot_pose_as_the_parties(liar):
    liar.ask(plan := liar.plan(QUICK, signed=signed(QUICK)))
    true, posing = liar.result(plan, liar.run(plan.id)), {"north": "frontend", "south": "dealer"}
    text = true["receipts"]["plan"].replace('"north"', '"frontend"').replace('"south"', '"dealer"')
    entries = [
        Entry(**entry | {"node": name, "details": entry["details"] | {"job_hash": signing.sha256(text)}})
        .signed(liar.deployment.homes[name].identity().key)
        .model_dump()
        for entry, name in zip(true["receipts"]["entries"], posing.values(), strict=True)
    ]
    forged = true | {"parties": [*posing.values()], "receipts": true["receipts"] | {"plan": text, "entries": entries}}
    with pytest.raises(receipts.VerificationError, match="no party called dealer, frontend"):
        receipts.verify(liar.reseal(forged), liar.home.roster().fingerprint)


def test_a_node_checks_its_own_memory(liar):
    plan = liar.plan(job("mlp", model={"hidden": [1400, 1400]}, features=FEATURES))
    assert "the limit at dealer is 0.85 GB" in liar.ask(plan, ["dealer"])[0].reason


def test_a_signed_job_is_not_answered_with_an_older_one(liar, monkeypatch):
    older = {"id": "job-older", "state": "succeeded", "requester": "ana", "approvals": {}, "interruptions": []}
    older |= {"created": 0, "expires": 0} | dict.fromkeys(["progress", "error", "started", "finished"])
    monkeypatch.setattr(liar.deployment.client._connection, "call", lambda *_, **__: json.dumps(older))
    with pytest.raises(ServiceError, match="job-older, which is another job"):
        liar.deployment.submit(QUICK, KEY)


def test_the_analyst_notices_the_result_of_another_job(liar, monkeypatch):
    liar.approve(plan := liar.plan(PENALISED))
    content, client = json.dumps(liar.result(plan, liar.run(plan.id))).encode(), liar.deployment.client
    monkeypatch.setattr(client._connection, "call", lambda *_: content)
    assert client.verified_result(plan.id, Job.model_validate(PENALISED), None)[0].id == plan.id
    for job_id, spec, key in ((plan.id, QUICK, r"model\.l2"), ("job-mine", PENALISED, "the ID")):
        with pytest.raises(receipts.VerificationError, match=f"differs from yours in {key}"):
            client.verified_result(job_id, Job.model_validate(spec), None)
