"""An owner outside the core: what it signs, what it is told afterwards, and its veto over a secret model."""

import json
import subprocess
import sys
from unittest import mock

import pytest
from support.clock import ManualClock
from support.deployment import QUICK
from support.in_process import InProcess
from support.members import answer_of, enrolled, planned_in
from support.study_requests import logged, mean_of, text_of

from mpc_service.contract import receipts
from mpc_service.contract.errors import InputError, JobError, ServiceError
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.privacy.reports import Breach
from mpc_service.contract.tasks import assembly
from mpc_service.contract.validation.plans import check_plan
from mpc_service.contract.wire import channels
from mpc_service.contract.wire.outcome import DryRun, Outcome
from mpc_service.contract.wire.stubs.control_pb2 import Chunk
from mpc_service.contract.wire.stubs.control_pb2_grpc import ControlStub
from mpc_service.frontend import quotes
from mpc_service.frontend.settings import Settings
from mpc_service.frontend.tables import JobRow
from parties.cli.results import result_lines
from parties.node.copies import released_result
from parties.node.models import Models
from parties.node.notices import Notice, open_notice, seal_notices, take_notice
from parties.node.record import record_of
from parties.node.requests import Requests

SECRET = QUICK | {"release": "none", "training": {"epochs": 1}}
TO_A = QUICK | {"release": ["a"]}  # Its result has no shares, so no worker need run.
BREACH = Breach(limit="rows", term="")


@pytest.fixture(scope="module")
def members(tmp_path_factory):
    return enrolled(tmp_path_factory.mktemp("input-only"), "abc", "z")


@pytest.fixture
def homes(members):
    yield members
    members["z"].write("policy.yaml", b"auto_approve: all")


def receipt_of(home, plan):
    if home.card().name in plan.topology.core:
        return Requests(home).record_release(plan.id, "opened", result_hash="1")
    return Requests(home).record_gift(plan.id, input_hash="2", version="3")


def guarded_card(homes, breaches=()):
    """The card of a secret model to which z has given its rows, once z has had the notice."""
    plan = planned_in(homes, SECRET, "abcz")
    answer_of(homes["z"], plan)
    receipt_of(homes["z"], plan)
    sealed = seal_notices(homes["a"], plan, Notice(breaches=breaches, keeps_model=True))["z"]
    take_notice(homes["z"], plan.id, sealed, ManualClock())
    return plan.model.card, lambda: take_notice(homes["z"], plan.id, sealed, ManualClock())


def evaluation(homes, card):
    return planned_in(homes, {"task": "evaluate", "model": {"id": card.id}}, "ab", source=card)


def test_a_gift_needs_approval_makes_the_charge_final_and_may_be_repeated(homes):
    home = homes["z"]
    requests = Requests(home)
    home.write("policy.yaml", b"auto_approve: none")
    plan = planned_in(homes, QUICK | {"privacy": {"epsilon": 1}}, "abcz")
    answer_of(home, plan)
    with pytest.raises(ServiceError, match="has not approved"):
        requests.record_gift(plan.id, input_hash="first", version="1")
    requests.approve(plan.id, "its owner")
    first, second = (requests.record_gift(plan.id, input_hash=digest, version="1") for digest in ("first", "second"))
    assert first.details | {"input_hash": "second"} == second.details
    assert first.details["copies"] == "a, b, c, z"
    assert logged(home, "gave")[-2:] == [first.details, second.details]
    assert requests.find(plan.id).receipt == second.line
    assert "This node only gave its input" in text_of(record_of(home, plan.id))
    request = requests.find(plan.id)
    assert "whose hash is second" in "".join(result_lines(request, released_result(home, request)))
    requests.close([plan.id])
    assert requests.opened(plan.id) == 1


def test_a_result_needs_the_right_kind_of_receipt_from_each_owner(homes):
    plan = planned_in(homes, TO_A, "abcz")
    for name in "abcz":
        answer_of(homes[name], plan)
    entries = [receipt_of(homes[name], plan) for name in "abcz"]
    result, _ = receipts.seal(homes["frontend"], plan, [], entries, None)
    assert receipts.verify(result.model_dump_json().encode()).plan == plan
    assert (result.trust.dealer, result.trust.holders) == ("c", ["a", "b"])

    from_the_core = Requests(homes["c"]).record_gift(plan.id, input_hash="2", version="3")
    other = planned_in(homes, TO_A, "abcz")
    answer_of(homes["z"], other)
    for wrong in (
        entries[:3],
        [*entries[:2], from_the_core, entries[3]],
        [*entries[:3], receipt_of(homes["z"], other)],
    ):
        with pytest.raises(ServiceError, match="receipts do not fit"):
            receipts.seal(homes["frontend"], plan, [], wrong, None)

    def verified_with(**change):
        with mock.patch.object(assembly, "trust_of", return_value=result.trust.model_copy(update=change)):
            sealed, _ = receipts.seal(homes["frontend"], plan, [], entries, None)
        return receipts.verify(sealed.model_dump_json().encode())

    verified_with(statement="In other words.")
    with pytest.raises(receipts.VerificationError, match="'trust'"):
        verified_with(dealer="z")


def test_a_notice_is_from_the_leader_for_one_owner_and_job_and_its_length_says_nothing(homes):
    plan = planned_in(homes, QUICK, "abcz")
    full = Notice(breaches=[BREACH, Breach(limit="differencing", term="z")], is_withheld_by_limits=True)
    sealed = seal_notices(homes["a"], plan, full)
    assert list(sealed) == ["c", "z"]
    assert open_notice(homes["z"], plan, sealed["z"]) == full
    assert len(seal_notices(homes["a"], plan, Notice())["z"]) == len(sealed["z"])
    for false in (
        seal_notices(homes["frontend"], plan, Notice())["z"],
        seal_notices(homes["a"], planned_in(homes, QUICK, "abcz"), Notice())["z"],
        sealed["c"],
        b"",
    ):
        with pytest.raises(InputError):
            open_notice(homes["z"], plan, false)


def test_every_use_of_a_secret_model_needs_its_guardians(homes):
    card, notify_again = guarded_card(homes)
    assert (card.holders, card.guardians) == (["a", "b"], ["c", "z"])
    release = planned_in(homes, {"task": "release", "model": {"id": card.id}}, "ab", source=card)
    for plan in (evaluation(homes, card), release):
        assert (plan.parties, plan.rows["z"], plan.topology.holders) == (list("abcz"), 0, ("a", "b"))
        assert answer_of(homes["z"], plan).state == "approved"
        with pytest.raises(JobError, match="lacks a holder or a guardian"):
            check_plan(plan.model_copy(update={"rows": {name: plan.rows[name] for name in "abc"}}))
    again = planned_in(homes, {"model": {"id": card.id}, "release": "none"}, "ab", source=card)
    assert again.model.card.guardians == ["c", "z"]

    homes["z"].write("policy.yaml", b"auto_approve: all\nqueries: {default: 10}")
    assert "to score 0 more rows" in answer_of(homes["z"], evaluation(homes, card)).reason
    Models(homes["z"]).remove(card.id, "its owner")
    notify_again()
    assert "it has withdrawn" in answer_of(homes["z"], evaluation(homes, card)).reason


def test_a_guardian_that_enforces_the_limits_does_not_release_a_model_that_breached_them(homes):
    card, _ = guarded_card(homes, [BREACH])
    homes["z"].write("policy.yaml", b"auto_approve: all\ndisclosure: enforce")
    release = planned_in(homes, {"task": "release", "model": {"id": card.id}}, "ab", source=card)
    assert "was trained past the disclosure limit 'rows'" in answer_of(homes["z"], release).reason


def test_an_input_only_party_refuses_a_job_whose_encoder_it_lacks(homes):
    text = {"type": "text", "encoder": "private", "digest": "0" * 64, "width": 8}
    plan = planned_in(homes, QUICK, "abcz")
    document = json.loads(plan.model_dump_json())
    document["job"]["data"]["features"] = {"a": text}
    plan = Plan.model_validate(document | {"complete": []})
    assert "it has no encoder 'private'" in answer_of(homes["z"], plan).reason


def test_a_dry_run_goes_to_the_dealer_or_else_the_leader_and_counts_only_from_there(tmp_path):
    homes = enrolled(tmp_path, "abc", "z")
    clock = ManualClock()
    run = DryRun(rounds=7, bytes=0, dealer_bytes=0, seconds=0, memory_bytes=0)
    sums = mean_of("a", privacy={"epsilon": 1}, compute={"dealer": "none"})
    with InProcess(list(homes.values()), Settings(), clock) as consortium:
        for job, runner in [(QUICK, "c"), (sums, "a")]:
            plan = planned_in(homes, job, "abcz")
            quotes.request_dry_run(consortium.service, plan)
            with consortium.service.database.begin() as session:
                (asked,) = [name for name in "abcz" if quotes.next_to_run(session, name, clock)]
                quote_id = quotes.next_to_run(session, asked, clock).id
                quotes.record(session, "b", quote_id, Outcome(dry_run=run.model_copy(update={"rounds": 1})))
                quotes.record(session, asked, quote_id, Outcome(dry_run=run))
            assert (asked, quotes.finished_quote(consortium.service, plan).rounds) == (runner, 7)


def test_an_owner_that_has_reported_may_fall_silent_and_hears_of_a_breach_when_it_is_back(tmp_path):
    homes = enrolled(tmp_path, "abc", "z")
    clock = ManualClock()

    def report(name, attempt, **outcome):
        body = Outcome(receipt=receipt_of(homes[name], plan), **outcome).model_dump_json().encode()
        with channels.dial(homes[name].identity(), homes["frontend"].card()) as channel:
            ControlStub(channel).Report(iter([Chunk(id=attempt, data=body)]))

    with InProcess(list(homes.values()), Settings(), clock) as consortium:
        job_id = consortium.http.post("/v1/jobs", json=TO_A).json()["id"]
        consortium.turn()
        consortium.turn()
        consortium.tick()
        with consortium.service.database() as session:
            job = session.query(JobRow).one()
            plan = Plan.model_validate_json(job.plan)
            assert [ask.node for ask in job.asks] == list("abcz")
        report("z", job.attempt, notices={"c": b"Only the leader's are kept."})
        for name in "cb":
            clock.advance(9)
            report(name, job.attempt)
            consortium.tick()
        clock.advance(9)
        report("a", job.attempt, notices=seal_notices(homes["a"], plan, Notice(breaches=[BREACH])))
        consortium.tick()
        result = consortium.http.get(f"/v1/jobs/{job_id}/result").content
        assert [entry.event for entry in receipts.verify(result).receipts.entries] == ["opened"] * 3 + ["gave"]
        assert not logged(homes["z"], "breached")
        consortium.turn()
    assert [details["limits"] for name in "cz" for details in logged(homes[name], "breached")] == ["rows", "rows"]


@pytest.mark.slow
def test_the_workers_of_an_input_only_party_start_without_torch():
    script = """
import sys
import parties.cli
from parties.node.supervisor import start_fork_server

def loaded(pipe):
    pipe.send(sorted({"parties.node.worker", "torch", "crypten", "llvmlite"} & sys.modules.keys()))

with start_fork_server(1, input_only=True) as forks:
    print(*forks.start(loaded).pipe.recv())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["parties.node.worker"]
