"""Every fault in a consortium of owners alone, in jobs on shares and in secure sums.

North and south hold the shares, and west deals. The clinic only gives input, from behind a firewall and with no relay.
In secure sums north and south aggregate, and west gives input as the clinic does.
"""

import itertools
import json
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from support.deployment import FEATURES, assert_right, eventually
from support.faults import FAULTS, Case, consortium
from support.oracles import deal, job, private, statistics

from parties.node.database import transaction
from parties.node.ledger import Ledger
from parties.node.requests import Requests

OWNERS = ["north", "south", "west", "clinic"]
MEMBERS = [*OWNERS, "frontend"]

_RANDOM = np.random.default_rng(0)
PEOPLE = pd.DataFrame({"id": range(2000), "a": _RANDOM.normal(size=2000), "b": _RANDOM.normal(size=2000)})
PEOPLE["y"] = (2 * PEOPLE.a + _RANDOM.logistic(size=2000) > 0).astype(int)
LINKED = {"north": PEOPLE[["id", "a"]][:120], "west": PEOPLE[["id", "b"]][5:125], "clinic": PEOPLE[["id", "y"]][10:130]}

BY_ROWS = job("logistic", features=FEATURES)
BY_COLUMNS = job(
    "logistic",
    dataset="linked",
    parties=list(LINKED),
    split="columns",
    id="id",
    holdout=0.3,
    features={"a": {"type": "number"}, "b": {"type": "number"}},
) | {"compute": {"dealer": "west", "holders": ["north", "south"]}}
FEDERATED = private(
    job("logistic", dataset="people", features=FEATURES, holdout=0.3, training={"mode": "federated", "epochs": 3}), 4
)
STATISTICS = private(statistics({"rows": {"kind": "count"}, "a": {"kind": "mean", "column": "a"}}, dataset="people"), 4)

# For each phase, the points at which a worker may be held. The hooks' file has the points.
ON_SHARES = {"giving": ["giving"], "taking": ["taking"], "training": ["training"], "release": ["signing", "signed"]}
IN_SUMS = {
    "unsent": ["sharing", "summing"],
    "training": ["midway"],
    "holdout": ["scoring", "ranking", "ranking"],
    "unsigned": ["signing"],
    "signed": ["signed"],
}
DROPOUTS = ["north", "south", "clinic"]  # The leader, the other aggregator and an input-only owner.

pytestmark = pytest.mark.chaos


def cases(members, phases, in_ci=None):
    parameters = [
        pytest.param(*case, id="-".join(case), marks=[pytest.mark.hosts] * (case == in_ci))
        for case in itertools.product(FAULTS, members, phases)
    ]
    return pytest.mark.parametrize(("fault", "name", "phase"), parameters)


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    with consortium(tmp_path_factory.mktemp("chaos"), MEMBERS, firewalled="clinic", owners_alone=True) as made:
        made.environment["MPC_TEST_SUMS"] = str(made.folder / "sums.jsonl")
        for name, table in zip(OWNERS, deal(PEOPLE, 1, 1, 1, 1), strict=True):
            made.offer(name, table, "people")
        for name, table in LINKED.items():
            made.offer(name, table, "linked")
        yield made.start()


@pytest.fixture(scope="module")
def undisturbed(deployment):
    """The result of the job by columns when nothing goes wrong."""
    return deployment.result(deployment.submit(BY_COLUMNS), BY_COLUMNS)


def result_on_shares(deployment, spec, fault, name, phase, record_property):
    with Case(deployment, fault, name, phase) as case:
        job_id = case.strike_at(ON_SHARES[phase], spec, at="clinic" if phase == "giving" else "north")
    return case.result(job_id, spec, record_property)


def result_of_sums(deployment, spec, fault, name, phase, record_property):
    with Case(deployment, fault, name, phase) as case:
        job_id = case.strike_at(IN_SUMS[phase], spec, at=name)
    result = case.result(job_id, spec, record_property)

    notes = map(json.loads, (deployment.folder / "sums.jsonl").read_text().splitlines())
    notes = [note for note in notes if note["job"] == job_id]
    assert_every_total_is_of_all_owners(notes)
    for owner in OWNERS:
        sent = [note for note in notes if note["member"] == owner and note.get("releases")]
        assert sent or not result
        assert_each_release_has_its_own_charge(sent)
        assert_ledger_agrees(deployment, owner, job_id, sent, has_result=bool(result))
    return result


def assert_every_total_is_of_all_owners(notes):
    for opened in (note for note in notes if "total" in note):
        words = {note["member"]: note["word"] for note in notes if "word" in note and note["sum"] == opened["sum"]}
        assert set(words) == set(OWNERS)
        assert opened["total"] == sum(words.values())


def assert_each_release_has_its_own_charge(sent):
    """An owner's words left only under a charge that was final, and never twice for one release under the same one."""
    assert all(note["charges"] for note in sent)
    copies = Counter((release, note["charges"]) for note in sent for release in note["releases"])
    assert not [release for release, count in copies.items() if count > 1]


def assert_ledger_agrees(deployment, owner, job_id, sent, has_result):
    """The ledger keeps each charge under which words left, and all that the log has but for a refund of the last."""
    home = deployment.homes[owner]
    eventually(lambda: Requests(home).find(job_id).closed)
    with transaction(home) as database:
        kept = [spending for spending in Ledger(database, home).account("people").spendings if spending.job == job_id]
    assert all(spending.opened for spending in kept)
    assert len(kept) >= max((note["charges"] for note in sent), default=0)

    charges = [f"{spending.charge:.6g}" for spending in kept]
    logged = [entry.details["epsilon"] for entry in deployment.entries(owner, job_id) if "epsilon" in entry.details]
    assert charges == logged or (charges == logged[:-1] and not has_result)


@cases(MEMBERS, ON_SHARES, in_ci=("kill", "west", "giving"))
def test_a_regression_by_rows(deployment, fault, name, phase, record_property):
    if result := result_on_shares(deployment, BY_ROWS, fault, name, phase, record_property):
        assert_right(result)
        assert (result.trust.dealer, result.trust.holders) == ("west", ["north", "south"])


@cases(["south", "west", "clinic"], ["taking", "training"])
def test_a_regression_by_columns(deployment, undisturbed, fault, name, phase, record_property):
    """Another holdout, or rows that were linked otherwise, would move the coefficients by far more than rounding."""
    if result := result_on_shares(deployment, BY_COLUMNS, fault, name, phase, record_property):
        assert (result.rows, result.metrics.rows) == (110, undisturbed.metrics.rows)
        assert result.model.coefficients == pytest.approx(undisturbed.model.coefficients, abs=2e-3)
        assert result.metrics.log_loss == pytest.approx(undisturbed.metrics.log_loss, abs=2e-3)


@cases(DROPOUTS, IN_SUMS)
def test_federated_training(deployment, fault, name, phase, record_property):
    if result := result_of_sums(deployment, FEDERATED, fault, name, phase, record_property):
        assert result.model.coefficients["a"] == pytest.approx(2, abs=0.8)
        if result.metrics:
            assert result.metrics.rows == pytest.approx(0.3 * len(PEOPLE), abs=120)
            assert result.metrics.auc > 0.68
        else:
            assert phase in ("holdout", "unsigned", "signed")
            assert any("interrupted while it summed them" in warning for warning in result.warnings)


@cases(DROPOUTS, ["unsent", "unsigned", "signed"], in_ci=("kill", "north", "unsent"))
def test_private_statistics(deployment, fault, name, phase, record_property):
    if result := result_of_sums(deployment, STATISTICS, fault, name, phase, record_property):
        assert result.statistics["rows"].value == pytest.approx(len(PEOPLE), abs=50)
        assert result.statistics["a"].value == pytest.approx(PEOPLE.a.mean(), abs=0.1)
