"""Jobs that really run side by side leave each other, the budget and the log intact."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from support.deployment import ENDLESS, QUICK, TABLE, Deployment, assert_right, eventually
from support.oracles import private, statistics

from mpc_service.contract.job.schema import Budget
from parties.node.database import transaction
from parties.node.ledger import Ledger
from parties.node.vault import Vault

pytestmark = pytest.mark.slow

PARTIES = ["north", "south"]


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    with Deployment(tmp_path_factory.mktemp("at-once")) as made:
        for name in [*PARTIES, "dealer"]:
            made.options[name] += ["--jobs=3", "--memory=4"]
        for name in PARTIES:
            made.offer(name, TABLE.assign(which="counted"), "counted")
            Vault(made.homes[name]).set_budget("counted", Budget(epsilon=1.3), "its owner")
        yield made.start()


def spendings(home):
    with transaction(home) as database:
        return Ledger(database, home).account("counted").spendings


def test_killing_and_cancelling_one_job_does_not_disturb_another(deployment):
    client = deployment.client
    training = deployment.submit(ENDLESS)
    eventually(lambda: client.status(training).stage == "training")
    assert_right(deployment.result(deployment.submit()))
    assert (client.status(training).state, client.status(training).interruptions) == ("running", [])

    (worker,) = deployment.workers("south")
    with deployment.held("sharing", QUICK) as beside:
        worker.kill()
        (cause,) = eventually(lambda: client.status(training).interruptions)
        assert "south" in cause
        eventually(lambda: client.status(training).stage == "training")
        client.cancel(training)
        eventually(lambda: len(deployment.workers("north")) == 1)
    assert_right(deployment.result(beside))
    assert client.status(beside).interruptions == []


def test_of_two_jobs_at_once_whose_rows_differ_by_one_the_later_is_warned_of(deployment):
    def mean_without(lowest):
        rule = {"column": "a", "at_least": sorted(TABLE.a)[lowest]}
        return statistics({"mean": {"kind": "mean", "column": "a"}}, where=[rule])

    owner = "north" if TABLE.a.argsort()[30] < 120 else "south"  # It has the row by which they differ.
    with deployment.held("sharing", mean_without(30), at=owner) as first:
        second = deployment.result(deployment.submit(mean_without(31)), mean_without(31))
        assert [entry.event for entry in deployment.entries(owner, first)] == ["approved"]
    assert ("differencing", owner) in [(breach.limit, breach.term) for breach in second.disclosure.breaches]
    assert deployment.ended(first).state == "succeeded"


def test_the_budget_and_the_log_are_exact_when_jobs_run_and_are_cancelled_at_once(deployment):
    spec = private(statistics({"rows": {"kind": "count"}}, dataset="counted"), 0.25)
    with deployment.held("sharing", spec) as cancelled:
        with ThreadPoolExecutor(4) as pool:
            done = list(pool.map(deployment.submit, [spec] * 4))
        assert [deployment.ended(job).state for job in done] == ["succeeded"] * 4
        assert "has 0.05 left" in deployment.ended(deployment.submit(spec)).error.message
        deployment.client.cancel(cancelled)
        eventually(lambda: not deployment.workers("north"))

    north = deployment.homes["north"]
    eventually(lambda: len(spendings(north)) == 4)
    assert {spending.job: spending.charge for spending in spendings(north)} == pytest.approx(dict.fromkeys(done, 0.25))
    for job in done:
        for name in PARTIES:  # Reading the entries verifies the whole chain.
            assert [entry.event for entry in deployment.entries(name, job)] == ["approved", "opened"]
