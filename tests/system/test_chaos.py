"""Every fault, on every member of a consortium with an outside dealer and a relay, in every phase of a job."""

import contextlib
import itertools

import pytest
from support.deployment import FEATURES, assert_right
from support.faults import FAULTS, Case, consortium
from support.oracles import job

from mpc_service.client import UnreachableError

REGRESSION = job("logistic", features=FEATURES, training={"iterations": 6})
MEMBERS = ["north", "south", "dealer", "relay", "frontend"]
PHASES = ["approval", "starting", "sharing", "training", "release"]
IN_CI = [("kill", "frontend", "release"), ("cut", "south", "training"), ("fill", "north", "training")]
CASES = [
    pytest.param(*case, id="-".join(case), marks=[pytest.mark.hosts] * (case in IN_CI))
    for case in itertools.product(FAULTS, MEMBERS, PHASES)
]

pytestmark = pytest.mark.chaos


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    with consortium(tmp_path_factory.mktemp("chaos"), MEMBERS, firewalled="south", relay=True) as made:
        yield made.start()


def submit_around(deployment, fault, before):
    """A job that is submitted just before the fault or during it, unless the front end cannot accept it then."""
    if before:
        job_id = deployment.submit(REGRESSION)
        fault()
        return job_id
    fault()
    with contextlib.suppress(UnreachableError):
        return deployment.submit(REGRESSION)


@pytest.mark.parametrize(("fault", "name", "phase"), CASES)
def test_a_job_survives_or_names_the_cause(deployment, fault, name, phase, record_property):
    with Case(deployment, fault, name, phase) as case:
        if phase == "approval":
            before = case.chance.random() < 0.5 or (fault, name) == ("freeze", "frontend")
            job_id = submit_around(deployment, case.strike, before)
        else:
            job_id = case.strike_at(["committing", "releasing"] if phase == "release" else [phase], REGRESSION)
    if result := case.result(job_id, REGRESSION, record_property):
        assert_right(result)
