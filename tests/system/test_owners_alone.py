"""A consortium without an outside dealer, in real processes: three owners compute, and a clinic only gives input."""

from types import SimpleNamespace

import psutil
import pytest
from sqlalchemy import select
from support.deployment import QUICK, Deployment, assert_right, eventually
from support.members import planned_in
from support.study_requests import KEY

from mpc_service.common.clock import SYSTEM_CLOCK
from mpc_service.contract.plan.topology import Roles
from mpc_service.frontend.submission import _job_row
from mpc_service.frontend.tables import PartRow

OWNERS = ["clinic", "north", "south", "west"]

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    with Deployment(tmp_path_factory.mktemp("owners"), owners_alone=True) as made:
        yield made.start()


def test_an_owner_may_die_once_it_has_given_its_input_and_hears_of_a_breach_when_it_is_back(deployment):
    def has_reported():
        with deployment.store() as session:
            return session.scalar(select(PartRow.reported).filter_by(node="clinic"))

    def events(job_id):
        return [entry.event for entry in deployment.entries("clinic", job_id)]

    clinic = psutil.Process(deployment.processes["clinic"].pid)
    assert not [connection for connection in clinic.net_connections() if connection.status == "LISTEN"]
    deployment.set_policy("clinic", "auto_approve: all\nleast_count: 500")  # It only warns.
    with deployment.held("committing", QUICK) as job_id:
        eventually(has_reported)
        deployment.kill("clinic")
    result = deployment.result(job_id)
    assert_right(result)
    assert not deployment.client.status(job_id).interruptions
    assert (result.trust.dealer, result.trust.holders) == ("west", ["north", "south"])
    assert events(job_id) == ["approved", "giving", "gave"]

    deployment.start("clinic")
    eventually(lambda: events(job_id) == ["approved", "giving", "gave", "breached"])
    assert "breached the disclosure limit 'rows'" in deployment.call("clinic", "jobs", "show", job_id)
    copy = deployment.homes["clinic"].path / "results" / job_id / "result.json"
    eventually(copy.exists)
    assert "is whole" in deployment.call("clinic", "log", "verify", f"--result={copy}")


def test_every_owner_refuses_a_front_end_that_changes_the_roles_of_a_signed_job(deployment):
    plan = planned_in(deployment.homes, QUICK, OWNERS, key=KEY)
    changed = plan.model_copy(update={"roles": Roles(dealer="north", holders=["south", "west"])})
    with deployment.store.begin() as session:
        session.add(_job_row(SimpleNamespace(clock=SYSTEM_CLOCK), changed, request=""))
    status = deployment.ended(plan.id)
    assert status.state == "rejected"
    assert "do not trust the front end" in status.error.message
    assert not [entry for name in OWNERS for entry in deployment.entries(name, plan.id) if entry.event != "rejected"]
