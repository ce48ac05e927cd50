"""An idle node waits in a long poll, which here never runs out, and still hears of each change."""

from concurrent.futures import ThreadPoolExecutor, wait
from unittest import mock

import pytest
from support.clock import ManualClock
from support.cluster import enrol_with_data, offer
from support.deployment import QUICK, TABLE
from support.in_process import InProcess

from mpc_service.contract.job.schema import Budget
from mpc_service.contract.members.identity import Identity
from mpc_service.contract.members.roster import Roster
from mpc_service.contract.validation.draft import Job
from mpc_service.frontend import quotes
from mpc_service.frontend.server import open_service
from mpc_service.frontend.settings import Settings
from mpc_service.frontend.submission import submit
from mpc_service.frontend.tables import TokenRow
from parties.node.requests import Requests
from parties.node.vault import Vault

ANA = TokenRow(name="ana", admin=False)


@pytest.fixture
def homes(tmp_path):
    return enrol_with_data(tmp_path, TABLE, TABLE)


@pytest.fixture
def consortium(homes):
    with (
        mock.patch("mpc_service.frontend.waiting_room.LONG_POLL_SECONDS", 60),
        mock.patch("parties.node.daemon.LONG_POLL_SECONDS", 60),
        mock.patch("parties.node.presence.Presence._survey"),  # A measured link would end a wait too.
        InProcess(homes, Settings(), ManualClock()) as made,
    ):
        yield made
        made.http.post("/v1/jobs", json=QUICK)  # This ends the calls that the front end still holds.
        made.tick()


def assert_woken_by(consortium, daemon, change):
    """The node waits while the front end ticks and time passes, and stops waiting after the change."""
    revision = daemon._revision()

    def has_woken(turns):
        for _ in range(turns):
            consortium.tick()
            consortium.service.clock.advance(0.25)
            if wait([waiting], 0.02).done:
                return True
        return False

    consortium.tick()
    waiting = ThreadPoolExecutor(1).submit(daemon._wait_for_news, revision)
    assert not has_woken(5)
    change()
    assert has_woken(200)
    waiting.result()


def test_an_idle_node_hears_of_what_another_front_end_has_stored(consortium, homes):
    north, _, dealer = consortium.daemons
    other = open_service(homes[-1], None, Settings(), consortium.service.clock)
    consortium.callback(other.database.kw["bind"].dispose)
    job = Job.model_validate(QUICK)
    assert_woken_by(consortium, dealer, lambda: quotes.request_dry_run(other, quotes.plan_to_quote(other, job, ANA)))
    assert_woken_by(consortium, north, lambda: submit(other, job, ANA, None, None))


def test_an_idle_node_hears_of_an_approval_here_and_of_one_elsewhere(consortium, homes):
    north, south, _ = consortium.daemons
    homes[0].write("policy.yaml", b"")
    job = consortium.http.post("/v1/jobs", json=QUICK).json()["id"]
    consortium.turn()
    consortium.turn()
    assert_woken_by(consortium, north, lambda: Requests(homes[0]).approve(job, "the owner"))
    assert_woken_by(consortium, south, north.turn)
    consortium.http.post(f"/v1/jobs/{job}/cancel")


def test_an_idle_node_hears_of_its_owners_other_commands(consortium, homes, tmp_path):
    north = homes[0]
    TABLE[:50].to_csv(tmp_path / "more.csv", index=False)
    relay = Identity.create("relay", "relay", "127.0.0.1:1").member
    for command in [
        lambda: offer(north, "more", tmp_path / "more.csv"),
        lambda: Vault(north).set_budget("data", Budget(epsilon=1), "the owner"),
        lambda: (north.path / "policy.yaml").write_text("auto_approve: all\n"),
        lambda: north.write("models/north.risk.npz", b""),
        lambda: north.save_roster(Roster(members=[*north.roster().members, relay])),
    ]:
        assert_woken_by(consortium, consortium.daemons[0], command)
