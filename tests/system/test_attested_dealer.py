"""Whole jobs with an attested dealer: real processes, and a simulated chip behind configfs-tsm under a test root."""

import base64
import contextlib
import json
import os
import signal
import sqlite3
from unittest import mock

import numpy as np
import pytest
from support.chips import SnpChip, TdxChip
from support.deployment import FEATURES, QUICK, RESUMABLE, TABLE, Deployment, assert_right, eventually
from support.gateway import Gateway
from support.oracles import job

from mpc_service.common.home import Home
from mpc_service.contract import receipts
from mpc_service.contract.attestation.evidence import Attestation
from mpc_service.contract.errors import ServiceError
from mpc_service.contract.members.entries import Entry
from mpc_service.contract.members.identity import Credentials, Identity
from mpc_service.contract.members.roster import split_address
from mpc_service.contract.members.signing import sign
from mpc_service.contract.wire import channels
from mpc_service.contract.wire.stubs.probe_pb2_grpc import (
    AttesterServicer,
    AttesterStub,
    add_AttesterServicer_to_server,
)
from mpc_service.contract.wire.views import UNFINISHED

pytestmark = pytest.mark.slow

OWNERS = ("north", "south")


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with Deployment(tmp_path_factory.mktemp("attested"), chip=SnpChip()) as made:
        inside = made.hosts.address("dealer")
        made.gateway = made.enter_context(Gateway(made.homes["dealer"].card().address, inside))
        made.options["dealer"].append(f"--listen={inside}")
        yield made.start()


@pytest.fixture(scope="module")
def saved(running):
    """The folder of a job's result and report."""
    running.client.run(QUICK, progress=False).save(running.folder / "saved")
    return running.folder / "saved"


def booted(deployment):
    """The folder that the dealer's latest boot has made."""
    return Home(max(deployment.folder.glob("mpc-dealer-*"), key=lambda path: (path / "key.pem").stat().st_mtime))


def reboot(deployment):
    deployment.kill("dealer")
    deployment.start("dealer")


def test_the_result_the_request_and_the_report_say_whom_the_owners_trust(running, saved):
    content = (saved / "result.json").read_bytes()
    result = running.result(json.loads(content)["id"])
    assert_right(result)
    assert result.trust.attestation == running.chip.requirement
    assert "TEST ROOT" in result.warnings[0]
    request = running.call("north", "jobs", "show", result.id)
    for text in (result.trust.statement, request, (saved / "report.html").read_text().replace("&#39;", "'")):
        text = " ".join(text.split())
        assert "the chip's maker (AMD), the host's physical security" in text and "TEST ROOT" in text

    checked = running.call("analyst", "verify", saved / "result.json")
    assert running.chip.measurements[0] in checked and "TEST ROOT" in checked
    nonces = set()
    for name in OWNERS:
        (entry,) = [entry for entry in running.entries(name, result.id) if entry.event == "attested"]
        binding = Attestation.model_validate_json(entry.details["attestation"]).evidence.binding
        assert binding.certificate == booted(running).card().certificate
        nonces.add(binding.nonce)
    assert len(nonces) == 2
    assert "has proved what the roster requires" in running.call("north", "doctor")


def test_a_result_for_the_parties_alone_carries_evidence_and_the_warning_too(running):
    """The recipient accepts another roster meanwhile, and the evidence names the one that the job began under."""
    spec = QUICK | {"release": ["south"]}
    with contextlib.ExitStack() as stack:
        with running.held("committing", spec, at="south") as job_id:
            stack.enter_context(another_roster(running, job_id, at="south"))
        assert "TEST ROOT" in running.result(job_id, spec).warnings[0]
    own = (running.folder / "south/results" / job_id / "result.json").read_bytes()
    assert receipts.verify(own).receipts.attestation.verifier == "south"
    assert "TEST ROOT" in json.loads(own)["warnings"][0]


def resealed(running, document, signers=()):
    """The result as a dishonest front end would seal it, once these parties have signed for its evidence too."""
    own = document["receipts"]
    for place, entry in enumerate(map(Entry.model_validate, own["entries"])):
        if entry.node in signers:
            named = Attestation.model_validate_json(json.dumps(own["attestation"])).receipt_details
            changed = entry.model_copy(update={"details": entry.details | named})
            own["entries"][place] = changed.signed(running.homes[entry.node].identity().key).model_dump()
    del own["seal"]
    own["seal"] = sign(running.homes["frontend"].identity().key, "result", document)
    return json.dumps(document).encode()


def test_verify_checks_the_evidence_itself(running, saved):
    def refusal(change, signers=()):
        document = json.loads((saved / "result.json").read_bytes())
        change(document["receipts"])
        with pytest.raises(receipts.VerificationError) as caught:
            receipts.verify(resealed(running, document, signers))
        return str(caught.value)

    def from_chip(chip, **bound):
        def change(own):
            binding = Attestation.model_validate_json(json.dumps(own["attestation"])).evidence.binding
            binding = binding.model_copy(update=bound)
            blobs = {"report": chip.report(binding.report_data), "certificates": chip.certificates()}
            own["attestation"]["evidence"] = {name: base64.b64encode(blob).decode() for name, blob in blobs.items()}
            own["attestation"]["evidence"]["binding"] = binding.model_dump()

        return change

    receipts.verify(resealed(running, json.loads((saved / "result.json").read_bytes()), OWNERS))
    assert "lacks the dealer's evidence" in refusal(lambda own: own.pop("attestation"))
    assert "not that which a party signed for" in refusal(from_chip(running.chip))
    assert "not signed by the test root" in refusal(from_chip(SnpChip(root=1)), OWNERS)
    assert "another plan" in refusal(from_chip(running.chip, plan="0" * 64), OWNERS)
    assert "different dealers" in refusal(from_chip(running.chip, certificate="another"), ["north"])
    assert "different attestations" in refusal(lambda own: own["roster"]["members"][1]["attestation"].update(vmpl=1))


@contextlib.contextmanager
def another_key(running, _):
    """Someone at the dealer's address shows a key of its own, and passes the challenges on to the real dealer."""
    roster = running.homes["frontend"].roster()
    inside = ":".join(map(str, running.gateway.inside))
    dealer = booted(running).identity().member

    class Interceptor(AttesterServicer):
        def Attest(self, request, context):
            with channels.dial(running.homes["frontend"].identity(), dealer, inside) as channel:
                return AttesterStub(channel).Attest(request)

    address = running.hosts.address("interceptor")
    server = channels.listen(Credentials(Identity.create("dealer", "dealer", address), roster), address, threads=2)
    add_AttesterServicer_to_server(Interceptor(), server)
    server.start()
    with mock.patch.object(running.gateway, "inside", split_address(address)):
        yield
    server.stop(None)


@contextlib.contextmanager
def another_roster(running, _, at="north"):
    home = running.homes[at]
    agreed = home.roster()
    extra = Identity.create("relay", "relay", running.hosts.address("relay")).member
    home.save_roster(agreed.model_copy(update={"members": [*agreed.members, extra]}))
    yield
    home.save_roster(agreed)


@contextlib.contextmanager
def another_plan(running, job_id):
    with contextlib.closing(sqlite3.connect(booted(running).path / "node.db")) as database, database:
        database.execute("UPDATE requests SET plan = replace(plan, '\"ana\"', '\"eve\"') WHERE job = ?", [job_id])
    yield


def chip_with(**attributes):
    return lambda running, _: mock.patch.multiple(running.chip, **attributes)


FAULTS = {
    "replay": (lambda running, _: mock.patch.object(running.configfs, "replays", True), "is a replay"),
    "measurement": (chip_with(measurements=["cd" * 48]), "another measurement"),
    "debugging": (chip_with(allows_debugging=True), "allows debugging"),
    "old TCB": (chip_with(launch_tcb={"snp": 1}), "snp=1,microcode=213) is older than the roster allows"),
    "plan": (another_plan, "another plan"),
    "roster": (another_roster, "another roster"),
    "key": (another_key, "another key"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_party_stops_the_job_before_it_links_to_anyone_and_says_why(running, fault):
    """The fault begins once the front end has accepted the dealer, so that only north's own check can find it."""
    begin, why = FAULTS[fault]
    hold = running.folder / "hold/north"
    with running.held("starting", QUICK) as job_id:
        eventually(lambda: "attested" in [entry.event for entry in running.entries("south", job_id)])
        with begin(running, job_id):
            (hold / "linking").write_text("0")
            (hold / "held").unlink()
            eventually(lambda: running.client.status(job_id).state not in UNFINISHED or (hold / "held").exists())
        assert (hold / "linking").exists()
    status = running.ended(job_id)
    assert status.state == "failed" and "At party north" in status.error.message and why in status.error.message
    assert [entry.event for entry in running.entries("north", job_id)] == ["approved", "failed"]


def test_a_job_waits_for_a_chip_that_gives_no_report_for_a_while(running):
    with mock.patch.object(running.configfs, "other_writes", 1):
        job_id = running.submit()
        assert "another process" in eventually(lambda: running.client.status(job_id).interruptions)[0]
    assert_right(running.result(job_id))


def test_a_node_refuses_the_test_root_unless_its_owner_has_pinned_it(running):
    running.set_policy("north", f"auto_approve: all\n{SnpChip(root=1).pin}")
    try:
        status = running.ended(running.submit())
        assert status.state == "rejected" and running.chip.pin in status.error.message
        assert "does not accept the test root" in running.call("north", "doctor", status=1)
    finally:
        running.set_policy("north", f"auto_approve: all\n{running.chip.pin}")


def test_a_boot_fails_the_job_that_had_begun_and_closes_an_endpoint_but_keeps_a_waiting_job(running):
    model = running.client.run(job("linear", features=FEATURES) | {"release": "none"}, progress=False).model_id
    endpoint = running.client.run({"task": "serve", "model": {"id": model}}, progress=False).result.id
    scorer = running.client.scorer(endpoint)
    assert scorer.predict({"a": 1.0})[0] == pytest.approx(np.polyval(np.polyfit(TABLE.a, TABLE.y, 1), 1), abs=1e-3)

    with running.held("training", RESUMABLE) as begun:
        running.set_policy("north", running.chip.pin)
        waiting = running.submit()
        eventually(lambda: "approved" in [entry.event for entry in running.entries("south", waiting)])
        old_key = booted(running).card().public_key
        reboot(running)
    assert booted(running).card().public_key != old_key
    assert "has started again since this job began" in running.ended(begun).error.message
    running.call("north", "approve", waiting)
    running.set_policy("north", f"auto_approve: all\n{running.chip.pin}")
    assert_right(running.result(waiting))
    with pytest.raises(ServiceError, match="dealer has started again"):
        scorer.predict({"a": 1.0})


def test_the_front_end_lets_no_dealer_in_that_boots_another_image(running):
    folder = booted(running).path
    os.kill(running.processes["dealer"].pid, signal.SIGTERM)
    running.processes["dealer"].wait()
    assert not folder.exists()
    with mock.patch.object(running.chip, "measurements", ["cd" * 48]):
        running.launch("dealer")
        status = running.ended(running.submit())
    assert status.state == "failed" and "another measurement" in status.error.message
    with contextlib.closing(sqlite3.connect(booted(running).path / "node.db")) as database:
        assert not database.execute("SELECT * FROM requests").fetchall()


def test_a_tdx_dealer_serves_a_party_behind_the_relay_and_further_workers(tmp_path):
    spec = job("logistic", features=FEATURES)  # The dealer calls the parties for its stopping bit.
    with Deployment(tmp_path, relay=True, chip=TdxChip()) as made:
        made.environment["MPC_TEST_SMALL_CHUNKS"] = "1"
        for name in (*OWNERS, "dealer"):
            made.options[name].append("--workers=2")
        result = made.start().result(made.submit(spec), spec)
    assert_right(result)
    assert "the chip's maker (Intel)" in result.trust.statement
