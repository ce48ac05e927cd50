"""What an analyst sees of jobs that wait their turn, and of one that a node cannot start."""

from unittest import mock

import pytest
from support.clock import ManualClock
from support.cluster import enrol_with_data, offer, routes_of
from support.deployment import QUICK, TABLE
from support.in_process import InProcess
from typer.testing import CliRunner

from mpc_service.cli import jobs as job_commands
from mpc_service.client import Client, display
from mpc_service.contract.members.identity import Identity
from mpc_service.contract.members.roster import Roster
from mpc_service.contract.wire.stubs.control_pb2 import Progress
from mpc_service.contract.wire.views import JobStatus
from mpc_service.frontend.settings import Settings
from parties.node.daemon import Daemon
from parties.node.worker import attempt_job
from parties.transport.probing import ping


@pytest.fixture
def homes(tmp_path):
    return enrol_with_data(tmp_path, TABLE, TABLE)


@pytest.fixture
def consortium(homes):
    with InProcess(homes, Settings(), ManualClock()) as made:
        yield made


def approved(consortium, *callers):
    """The IDs of a job from each caller, once every node has approved them and the first has started."""
    ids = [http.post("/v1/jobs", json=QUICK).json()["id"] for http in callers]
    consortium.turn()
    consortium.turn()
    consortium.tick()
    return ids


def status_of(http, job):
    return JobStatus.model_validate(http.get(f"/v1/jobs/{job}").json())


def test_a_queued_job_shows_how_many_are_ahead_of_it(consortium, capsys):
    ana, ben = consortium.http, consortium.http_with(consortium.issue("ben"))
    running, third, second = approved(consortium, ana, ana, ben)  # Ana has had her turn.
    statuses = [status_of(ana, running), status_of(ben, second), status_of(ana, third)]
    assert [(status.state, status.jobs_ahead) for status in statuses] == [
        ("running", None),
        ("queued", 1),
        ("queued", 2),
    ]
    assert "Queued behind 2 jobs" in ana.get(f"/pages/jobs/{third}").text
    assert "behind 2 jobs" in ana.get("/pages/jobs").text
    with mock.patch.object(Client, "jobs", return_value=statuses[2:]):
        assert "(queued behind 2 jobs)" in CliRunner().invoke(job_commands.app, ["list", "--token=t"]).output

    ben.post(f"/v1/jobs/{second}/cancel")
    display.show_progress(iter([statuses[2], status_of(ana, third)]))
    assert capsys.readouterr().err == f"{third}: queued behind 2 jobs\n{third}: queued behind 1 job\n"
    ana.post(f"/v1/jobs/{running}/cancel")
    assert (status_of(ana, third).jobs_ahead, status_of(ana, third).stage) == (0, "queued")


def test_a_job_whose_data_has_changed_fails_without_waiting_for_the_other_nodes(consortium, homes, tmp_path):
    """They are still dialling north, which will never answer. The clock stands still."""
    north = homes[0]
    (job,) = approved(consortium, consortium.http)
    TABLE[:50].to_csv(tmp_path / "fewer.csv", index=False)
    offer(north, "data", tmp_path / "fewer.csv")

    def start(daemon, task):
        outcome = attempt_job(north, job, task.id, routes_of(north), print) if daemon._home == north else None
        return mock.Mock(task=task, outcome=outcome, progress=Progress())

    with mock.patch.object(Daemon, "_start", start):
        consortium.turn()
        consortium.turn()
    consortium.tick()
    status = status_of(consortium.http, job)
    assert (status.state, status.error and status.error.kind) == ("failed", "input")
    assert "At party north: its data set 'data' has changed" in status.error.message


def test_a_node_takes_up_a_new_roster_during_an_attempt(consortium, homes):
    north = homes[0]
    approved(consortium, consortium.http)
    with mock.patch.object(Daemon, "_start", lambda _, task: mock.Mock(task=task, outcome=None, progress=Progress())):
        consortium.turn()
        relay = Identity.create("relay", "relay", "127.0.0.1:1")
        north.save_roster(Roster(members=[*north.roster().members, relay.member]))
        consortium.turn()  # It asserts that each node has called the front end.
    assert ping(relay, north.card()).roster == north.roster().fingerprint
