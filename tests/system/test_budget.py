"""The owners' ledgers, at running nodes."""

import os
import re
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.cluster import enrol_with_data, offer, plan_of
from support.deployment import FEATURES, TABLE, Deployment, call, eventually
from support.oracles import job, private, statistics

from mpc_service.contract.errors import InputError
from mpc_service.contract.job.schema import Budget
from mpc_service.contract.plan.plan import Noise
from mpc_service.contract.privacy.accounting import epsilon_of
from mpc_service.contract.privacy.mechanisms import releases_of
from mpc_service.contract.validation.draft import Job
from parties.node.checkpoints import latest
from parties.node.database import transaction
from parties.node.ledger import Ledger
from parties.node.requests import Requests
from parties.node.vault import Vault

pytestmark = pytest.mark.slow

PARTIES = ["north", "south"]


def counting(dataset="data", epsilon=0.25, **privacy):
    return private(statistics({"rows": {"kind": "count"}}, dataset=dataset), epsilon, **privacy)


def training(dataset="data", epsilon=1, mode="federated", **privacy):
    settings = {"mode": mode, "epochs": 2}
    return private(job("logistic", dataset=dataset, features=FEATURES, training=settings), epsilon, **privacy)


def checkpoints(home, job_id):
    return {path.stem for path in home.path.glob(f"checkpoints/{job_id}/*.npz")}


def account(home, dataset="data"):
    with transaction(home) as database:
        return Ledger(database, home).account(dataset)


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    with Deployment(tmp_path_factory.mktemp("budget")) as made:
        yield made.start()


def offered(deployment, dataset, **terms):
    """A data set of its own at both parties, with this budget."""
    for name in PARTIES:
        deployment.offer(name, TABLE.assign(which=dataset), dataset)
        Vault(deployment.homes[name]).set_budget(dataset, Budget(**terms), "its owner")

    def is_published():
        found = {entry["name"]: entry["parties"] for entry in deployment.http().get("/v1/datasets").json()}
        return [bool(schema["budget"]) for schema in found.get(dataset, {}).values()] == [True, True]

    eventually(is_published)
    return dataset


@pytest.fixture
def north(tmp_path):
    """A party that does not run, and a function that puts a job to it and gives the request."""
    homes = enrol_with_data(tmp_path, TABLE.assign(person=range(200)), TABLE.assign(person=range(200)))

    def ask(spec, change=lambda plan: plan):
        ask.count += 1
        catalogues = {home.path.name: Vault(home).catalogue() for home in homes[:2]}
        plan = change(plan_of(spec, catalogues, f"job-{ask.count}"))
        Requests(homes[0]).receive(plan.id, plan.model_dump_json())
        return Requests(homes[0]).find(plan.id)

    ask.count, ask.home, ask.homes = 0, homes[0], homes
    ask.command = lambda *words, **how: call("mpc-party", *words, f"--home={homes[0].path}", **how)
    return ask


def test_twenty_jobs_racing_for_one_budget_never_overspend_it(deployment):
    spec = counting(offered(deployment, "race", epsilon=1.1))
    with ThreadPoolExecutor(20) as pool:
        ends = [deployment.ended(job_id) for job_id in pool.map(deployment.submit, [spec] * 20)]
    done = [end.id for end in ends if end.state == "succeeded"]
    assert 1 <= len(done) <= 4
    assert all(
        "the budget of 'race' has 0.1 left; privacy.epsilon 0.1 would fit" in end.error.message
        for end in ends
        if end.error
    )
    for name in PARTIES:
        eventually(lambda name=name: len(account(deployment.homes[name], "race").spendings) == len(done))
        assert {spending.job for spending in account(deployment.homes[name], "race").spendings} == set(done)
    told = deployment.call("north", "budget")
    assert f"race: epsilon {len(done) / 4:g} spent and {1.1 - len(done) / 4:.4g} left of 1.1" in told
    assert f"{done[0]} statistics, for the unit row: epsilon 0.25" in told


def test_twenty_approvals_at_once_never_overspend_it_either(north):
    north.home.write("policy.yaml", b"")
    Vault(north.home).set_budget("data", Budget(epsilon=1), "its owner")
    pending = [north(counting(epsilon=0.1)).job for _ in range(20)]
    with ThreadPoolExecutor(20) as pool:
        tries = [pool.submit(Requests(north.home).approve, job_id, "its owner") for job_id in pending]
    assert sum(isinstance(attempt.exception(), InputError) for attempt in tries) == 10
    assert account(north.home).spent == pytest.approx(1)


@pytest.mark.parametrize(
    ("point", "spec", "charges"),
    [
        ("sharing", training, 1),
        ("charging", training, 2),
        ("opening", training, 2),
        ("training", training, 1),
        ("stepping", training, 1),
        ("committing", training, 1),
        ("releasing", counting, 1),
    ],
)
def test_a_kill_never_leaves_a_release_uncharged(deployment, point, spec, charges):
    spec, home = spec(dataset := offered(deployment, point, epsilon=10)), deployment.homes["north"]
    with deployment.held(point, spec) as job_id:
        (spending,) = account(home, dataset).spendings
        assert bool(spending.opened) == (point != "sharing")
        if point in ("training", "stepping", "committing"):  # A job resumes only from what both parties have saved.
            eventually(lambda: latest(checkpoints(home, job_id)) in checkpoints(deployment.homes["south"], job_id))
        if point == "opening":
            deployment.kill("north")
        else:
            os.kill(deployment.workers("north")[0].pid, signal.SIGKILL)
    if point == "opening":
        deployment.start("north")
    result = deployment.result(job_id, spec)
    assert [bool(spending.opened) for spending in account(home, dataset).spendings] == [True] * charges
    if point == "stepping":  # The step that was under way is not opened again.
        assert result.cost.resumed_steps == spending.opened - 1 > 0


def test_a_retry_that_the_budget_cannot_bear_fails(deployment):
    with deployment.held("opening", training(offered(deployment, "tight", epsilon=1))) as job_id:
        os.kill(deployment.workers("north")[0].pid, signal.SIGKILL)
    assert "the budget of 'tight' has 0.00" in deployment.ended(job_id).error.message
    assert account(deployment.homes["north"], "tight").spent == pytest.approx(1, abs=0.01)


def test_the_quote_and_the_approval_show_the_charge_and_a_cancelled_job_gets_it_back(deployment):
    spec = training(offered(deployment, "shown", epsilon=4), mode="shared")
    charge = deployment.client.quote(Job.model_validate(spec)).charges["north"]
    assert 1 < charge < 1.15  # At a quarter of the budget's delta.
    deployment.set_policy("south", "")
    try:
        job_id = deployment.submit(spec)
        eventually(lambda: account(deployment.homes["north"], "shown").spent == charge)
        eventually(lambda: Requests(deployment.homes["south"]).newest(1, pending=True))
        shown = deployment.call("south", "jobs", "show", job_id)
    finally:
        deployment.set_policy("south", "auto_approve: all")
    assert f"The charge is epsilon {charge:.3g}. 4 of 4 is left" in shown
    assert "Adding or removing any one row" in shown
    deployment.client.cancel(job_id)
    eventually(lambda: account(deployment.homes["north"], "shown").spent == 0)


def test_what_is_said_to_fit_does(north):
    Vault(north.home).set_budget("data", Budget(epsilon=2), "its owner")
    assert north(training(epsilon=1.2)).state == "approved"
    epsilon = float(north(training(epsilon=1.2)).reason.removesuffix(" would fit").rpartition(" ")[2])
    assert north(training(epsilon=epsilon)).state == "approved"
    assert 1.97 < account(north.home).spent <= 2


def test_a_node_works_out_the_cost_for_itself(north):
    def halved(plan):
        multipliers = {name: value / 2 for name, value in plan.noise.multipliers.items()}
        return plan.model_copy(update={"noise": Noise(kind=plan.noise.kind, multipliers=multipliers)})

    for spec in (training(), counting()):
        assert "less noise than its epsilon needs" in north(spec, halved).reason
    assert "leaves out" in north(counting(), lambda plan: plan.model_copy(update={"noise": None})).reason
    plan = north(training()).parsed
    assert account(north.home).spent == epsilon_of(tuple(releases_of(plan).values()), 1e-5)


def test_offering_the_data_again_does_not_reset_the_budget(north, tmp_path):
    assert "epsilon 0 spent and 1 left of 1" in north.command("budget", "set", "data", "--epsilon=1")
    assert north(counting(epsilon=0.75)).state == "approved"
    for home in north.homes[:2]:
        offer(home, "copy", tmp_path / "given.csv")
    Vault(north.home).remove("data")
    TABLE[1:].to_csv(tmp_path / "later.csv", index=False)
    offer(north.home, "data", tmp_path / "later.csv")
    for dataset in ("data", "copy"):
        assert "has 0.25 left" in north(counting(dataset, 0.5)).reason


def test_a_restored_node_spends_nothing_until_its_owner_confirms(north, tmp_path):
    Vault(north.home).set_budget("data", Budget(epsilon=1), "its owner")
    north(counting())
    north.command("backup", tmp_path / "saved.tgz")
    north(counting(epsilon=0.5))
    shutil.rmtree(north.home.path)
    assert "budget confirm" in north.command("restore", tmp_path / "saved.tgz")
    assert "must run `mpc-party budget confirm`" in north(counting()).reason
    assert "epsilon 0.75 spent" in north.command("budget", "confirm", "--spent=data=0.5")
    assert [north(counting()).state for _ in range(2)] == ["approved", "rejected"]


@pytest.mark.parametrize(
    ("terms", "spec", "mend"),
    [
        ({}, counting(unit="person"), "has not fixed 'person' as the unit .* `mpc-party budget set --unit`"),
        ({"unit": "person"}, counting(), "fixed the unit of 'data' as 'person'; set privacy.unit"),
        ({"epsilon": 1}, job("linear"), "has a privacy budget; add privacy"),
        ({"epsilon": 1, "delta": 1e-7}, training(), "fixed delta as 1e-07; set privacy.delta"),
        ({"sites": 2}, counting(), "can be at 2 parties; set privacy.sites"),
        ({"hides": "values"}, counting(), "--hides presence"),
    ],
)
def test_a_job_that_does_not_fit_the_owner_s_terms_is_refused(north, terms, spec, mend):
    Vault(north.home).set_budget("data", Budget(**terms), "its owner")
    assert re.search(mend, north(spec).reason)
    assert account(north.home).spendings == []


def test_an_owner_sets_a_floor_on_the_colluders(north):
    assert "--colluders: " in north.command("budget", "set", "data", "--epsilon=1", "--colluders=0", status=2)
    assert "colluders must be at least 3" in north.command("budget", "set", "data", "--epsilon=1", "--colluders=3")
    assert "colluders must be at least 3" in north.command("budget", "set", "data", "--epsilon=2")
    assert Vault(north.home).with_terms()["data"].budget.colluders == 3
    assert north(counting()).state == "approved"  # Of two parties, all but one.


def test_an_owner_can_make_an_exception_on_the_record(north):
    assert "Set --delta below" in north.command("budget", "set", "data", "--epsilon=1", "--delta=0.01", status=2)
    north.command("budget", "set", "data", "--epsilon=1", "--exceptions")
    request = north(job("linear"))
    assert request.state == "pending"
    assert "add --exception REASON" in north.command("approve", request.job, status=2)
    north.command("approve", request.job, "--exception=the board agreed")
    assert "WITHOUT PRIVACY, and outside the budget" in north.command("budget")
    assert "exception: the board agreed" in north.command("log", "show")


def test_a_policy_on_recipients_counts_the_parties_of_a_federated_job(north):
    north.home.write("policy.yaml", b"auto_approve: all\nrecipients: [analyst]")
    assert "federated training, which shows the model to 'north', 'south'" in north(training()).reason
    assert north(training(mode="shared")).state == "approved"


def test_linking_cannot_test_a_guess_at_a_value(north, tmp_path):
    TABLE[["y"]].assign(person=range(200), b=1.5).to_csv(tmp_path / "other.csv", index=False)
    offer(north.homes[1], "data", tmp_path / "other.csv")
    assert "Give --unit" in north.command("budget", "set", "data", "--epsilon=1", "--hides=values", status=2)
    Vault(north.home).set_budget("data", Budget(epsilon=1, hides="values", unit="person"), "its owner")
    asked = {name: {"kind": "mean", "column": name} for name in "ab"}
    states = [
        north(private(statistics(asked, split="columns", id=keys), 0.1)).state
        for keys in ("person", "y", ["person", "y"])
    ]
    assert states == ["approved", "rejected", "rejected"]


def test_past_charges_for_another_unit_are_marked(north):
    north(counting())
    told = north.command("budget", "set", "data", "--epsilon=1", "--unit=person")
    assert "epsilon 0.25; NOT UNDER THESE TERMS" in told
