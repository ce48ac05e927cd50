"""What an owner's node approves of an endpoint, how it counts the queries, and when it closes one."""

import secrets
import tarfile

import numpy as np
import pytest
from support.clock import ManualClock
from support.deployment import FEATURES
from support.members import answer_of, enrolled, planned_in
from support.oracles import job

from mpc_service.common import backup
from mpc_service.common.home import Home
from mpc_service.contract import limits
from mpc_service.contract.errors import InputError
from mpc_service.contract.kinds import model_shape
from mpc_service.contract.members import signing
from mpc_service.contract.models.cards import count_of
from mpc_service.contract.wire.queries import RefusedQueryError
from mpc_service.contract.wire.stubs.scoring_pb2 import Heading
from parties.node.endpoints import Endpoints
from parties.node.models import HeldModel, Models
from parties.node.requests import Requests

DAY = 86_400


@pytest.fixture
def homes(tmp_path):
    return enrolled(tmp_path / "members", "ab", outside="dealer")


@pytest.fixture
def card(homes):
    """That of a secret model, of which the parties hold shares."""
    trained = planned_in(homes, job("logistic", features=FEATURES) | {"release": "none"}, "ab").model.card
    for name in "ab":
        Models(homes[name]).keep(HeldModel(trained, np.zeros(count_of(model_shape(trained).findings), np.int64)))
    return trained


def serving(homes, card, key=None, **terms):
    return planned_in(homes, {"task": "serve", "model": {"id": card.id}, "serve": terms}, "ab", source=card, key=key)


def opened(homes, card, clock, **terms):
    """A function that has one holder count a query, and that holder's store."""
    plan = serving(homes, card, **terms)
    store = Endpoints(homes["a"], clock)
    store.open(plan, None)
    return lambda rows=1: store.count(
        Heading(endpoint=plan.id, id=secrets.token_hex(16), rows=rows), plan.job.serve
    ), store


def test_the_rate_holds_over_any_minute_and_the_cap_over_all(homes, card):
    clock = ManualClock()
    ask, store = opened(homes, card, clock, queries=7, per_minute=3)
    ask(2)
    clock.advance(59)
    with pytest.raises(RefusedQueryError, match="at most 3 rows a minute"):
        ask(2)
    ask()
    clock.advance(2)
    ask(2)
    clock.advance(61)
    with pytest.raises(RefusedQueryError, match="2 of the 7 approved queries are left"):
        ask(3)
    ask(2)
    clock.advance(DAY)
    store.close_if_over(store.all()[0])
    assert (store.all()[0].used, store.all()[0].closed) == (7, "all its 7 queries are used")


@pytest.mark.parametrize(("terms", "days"), [({}, 30), ({"until": "2099-01-02"}, 2)])
def test_an_endpoint_ends_with_its_last_day(homes, card, terms, days):
    clock = ManualClock(np.datetime64("2099-01-01", "s").astype(float))
    ask, store = opened(homes, card, clock, **terms)
    clock.advance(days * DAY - 2)
    ask()
    clock.advance(3)
    with pytest.raises(RefusedQueryError, match="its end date has passed"):
        ask()
    store.close_if_over(store.all()[0])
    assert not list((homes["a"].path / "endpoints").iterdir())


def test_no_endpoint_goes_on_from_a_backup_however_it_is_unpacked(homes, card, tmp_path):
    _, store = opened(homes, card, ManualClock())
    backup.back_up(homes["a"], tmp_path / "saved.tgz")
    with tarfile.open(tmp_path / "saved.tgz") as archive:
        assert not [name for name in archive.getnames() if name.startswith("endpoints")]
    backup.restore(restored := Home(tmp_path / "restored"), tmp_path / "saved.tgz")
    with pytest.raises(InputError, match="restored from a backup"):
        Endpoints(restored).shares(store.all()[0].id)


def test_a_policy_caps_the_queries_names_the_callers_and_trusts_no_signer_with_an_endpoint_unasked(homes, card):
    key = signing.new_key()
    signers = f"signers: {{ana: {signing.public_text(signing.load_key(key).public_key())}}}"
    for policy, terms, state, reason in [
        ("auto_approve: all\nqueries: {default: 50}", {"queries": 51}, "rejected", "serve.queries is 51"),
        ("auto_approve: all\nrecipients: [analyst]", {}, "approved", ""),
        ("auto_approve: all\nrecipients: [analyst]", {"callers": ["ana", "bo"]}, "rejected", "a release to 'bo'"),
        ("auto_approve: all\ntasks: [train]", {}, "rejected", "the task 'serve'"),
        (f"auto_approve: signed\n{signers}", {}, "pending", ""),
        (f"auto_approve: signed\n{signers}\ntasks: [serve]", {}, "approved", ""),
    ]:
        homes["a"].write("policy.yaml", policy.encode())
        request = answer_of(homes["a"], serving(homes, card, key, **terms))
        assert (request.state, reason in (request.reason or "")) == (state, True), (policy, request.reason)


def test_the_limit_on_endpoints_counts_those_that_are_approved_and_not_yet_open(homes, card, monkeypatch):
    monkeypatch.setattr(limits, "ENDPOINTS", 2)
    homes["a"].write("policy.yaml", b"auto_approve: all")
    plans = [serving(homes, card).model_copy(update={"id": f"job-{number}"}) for number in range(5)]
    assert [answer_of(homes["a"], plan).state for plan in plans[:2]] == ["approved", "approved"]
    Endpoints(homes["a"]).open(plans[0], None)
    assert "2 endpoints open or approved" in answer_of(homes["a"], plans[2]).reason
    Endpoints(homes["a"]).close(plans[0].id, "done", "the owner")
    Requests(homes["a"]).close([plans[1].id])
    assert [answer_of(homes["a"], plan).state for plan in plans[3:]] == ["approved", "approved"]
