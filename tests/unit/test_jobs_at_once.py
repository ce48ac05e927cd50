"""How front ends and nodes keep to a node's places and memory. No worker runs."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from alembic import command
from sqlalchemy import text
from support.clock import ManualClock
from support.cluster import enrol_with_data, plan_of
from support.deployment import ENDLESS, QUICK, TABLE
from support.in_process import InProcess

from mpc_service.contract.wire.stubs.control_pb2 import Progress
from mpc_service.frontend import scheduler
from mpc_service.frontend.database import open_database
from mpc_service.frontend.server import open_service
from mpc_service.frontend.settings import Settings
from parties.node.attempt_workers import AttemptWorkers
from parties.node.daemon import Daemon
from parties.node.requests import Requests
from parties.node.vault import Vault

ROOM_FOR_TWO = 2_000_000_000
PLENTY = 10_000_000_000


def idle_worker(*_):
    return mock.Mock(outcome=None, progress=Progress())


@pytest.fixture
def homes(tmp_path):
    with mock.patch.object(Daemon, "_start", idle_worker):
        yield enrol_with_data(tmp_path, TABLE, TABLE)


def submitted(consortium, *specs, http=None):
    """The IDs of these jobs, once every node has approved them."""
    ids = [(http or consortium.http).post("/v1/jobs", json=spec).json()["id"] for spec in specs]
    consortium.turn()
    consortium.turn()
    return ids


def states(consortium, ids):
    http = consortium.http_with(consortium.issue("operator", admin=True))
    return [http.get(f"/v1/jobs/{job}").json()["state"] for job in ids]


@pytest.mark.parametrize(("memory", "last"), [(PLENTY, "running"), (ROOM_FOR_TWO, "queued")])
def test_jobs_start_within_the_places_and_the_memory_that_the_nodes_report(homes, memory, last):
    with InProcess(homes, Settings(), ManualClock(), memory=memory, jobs=3) as consortium:
        ids = submitted(consortium, ENDLESS, QUICK, ENDLESS, ENDLESS)
        consortium.tick()
        assert states(consortium, ids) == ["running", "running", last, "queued"]


def test_the_analyses_of_a_study_run_one_after_the_other(homes):
    study = {"data": QUICK["data"], "analyses": {name: {"model": QUICK["model"]} for name in ("first", "second")}}
    with InProcess(homes, Settings(), ManualClock(), memory=PLENTY, jobs=3) as consortium:
        ids = [job["id"] for job in consortium.http.post("/v1/studies", json=study).json()["analyses"].values()]
        ids += submitted(consortium, QUICK)
        consortium.tick()
        assert states(consortium, ids) == ["running", "queued", "running"]


def test_no_running_job_expires_at_a_node(homes):
    clock = ManualClock()
    with InProcess(homes, Settings(expiry=100), clock, memory=PLENTY) as consortium:
        ids = submitted(consortium, QUICK, QUICK, QUICK)
        consortium.tick()
        clock.advance(200)
        consortium.turn()
        assert [Requests(homes[0]).find(job).closed for job in ids] == [False, False, True]


def test_two_front_ends_cannot_each_take_the_last_place(homes, databases):
    """Their clocks differ, so that they choose different jobs. Each waits a while for the other to have chosen."""
    url = databases()
    clock = ManualClock()
    with InProcess(homes, Settings(), clock, url, memory=PLENTY, jobs=1) as consortium:
        ids = submitted(consortium, QUICK, QUICK)
        with mock.patch.object(scheduler.Scheduler, "_start_jobs"):
            consortium.tick()
        with consortium.service.database.begin() as session:
            session.execute(text("UPDATE jobs SET ready = ready + 1 WHERE id = :id"), {"id": ids[0]})
        other = open_service(homes[-1], url, Settings(), ManualClock(clock.now() + 1.5))
        consortium.callback(other.database.kw["bind"].dispose)
        both_have_chosen = threading.Barrier(2)
        start = scheduler.jobs.start

        def start_late(*arguments):
            with contextlib.suppress(threading.BrokenBarrierError):
                both_have_chosen.wait(1)
            start(*arguments)

        with mock.patch.object(scheduler.jobs, "start", start_late), ThreadPoolExecutor(2) as pool:
            list(pool.map(lambda tick: tick(), [consortium.tick, scheduler.Scheduler(other).tick]))
        assert sorted(states(consortium, ids)) == ["queued", "running"]


def test_a_queue_from_before_the_upgrade_goes_on_one_job_at_a_time(homes, databases):
    url = databases()
    clock = ManualClock()
    upgrade = command.upgrade
    with mock.patch.object(command, "upgrade", lambda config, _: upgrade(config, "0008")):
        earlier = open_database(homes[-1], url)
    job = """
        INSERT INTO jobs (id, requester, request, plan, state, interruptions, stage, done, total, error_is_input,
        created, expires, ready) VALUES (:id, 'ana', '', '', 'queued', '[]', '', 0, 0, false, :now, :now + 60, :now)
    """
    ask = "INSERT INTO asks (job, node, rank, verdict, reason, due) VALUES (:id, 'north', 0, 'approved', '', 'nothing')"
    ids = ["job-1", "job-2"]
    with earlier.begin() as session:
        for statement in (job, ask):
            session.execute(text(statement), [{"id": job_id, "now": clock.now()} for job_id in ids])
    earlier.kw["bind"].dispose()

    with InProcess(homes, Settings(), clock, url, memory=PLENTY, jobs=3) as consortium:
        consortium.tick()
        assert states(consortium, ids) == ["running", "queued"]
        for job_id in ids:
            consortium.http.post(f"/v1/jobs/{job_id}/cancel")
        later = submitted(consortium, QUICK, QUICK)
        consortium.tick()
        assert states(consortium, later) == ["running", "running"]


@pytest.mark.parametrize(
    ("jobs", "memory", "third", "why"),
    [
        (2, PLENTY, "job-3", "it runs at most 2 at once"),
        (3, ROOM_FOR_TWO, "job-3", "its other jobs leave too little memory"),
        (3, PLENTY, "job-1", "another attempt at it is running there"),
    ],
    ids=["places", "memory", "twice"],
)
def test_a_node_refuses_an_attempt_that_has_no_room_whatever_it_is_ordered(homes, jobs, memory, third, why):
    north = homes[0]
    for job in ("job-1", "job-2", "job-3"):
        plan = plan_of(QUICK, dict.fromkeys(["north", "south"], Vault(north).catalogue()), job)
        Requests(north).receive(job, plan.model_dump_json())
    start = mock.Mock(side_effect=idle_worker)
    workers = AttemptWorkers(north, ManualClock(), start, jobs, memory)

    workers.match({"a": "job-1", "b": "job-2", "c": third})
    assert list(workers.progress()) == ["a", "b"]
    ((attempt, outcome),) = workers.outcomes()
    assert (attempt, outcome.failure.may_pass) == ("c", True)
    assert outcome.failure.message == f"north did not start the job, since {why}."

    workers.match({"b": "job-2", "d": third})
    assert [call.args[0] for call in start.call_args_list] == ["a", "b", "d"]
    assert list(workers.outcomes()) == []
