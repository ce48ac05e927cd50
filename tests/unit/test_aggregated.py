"""The program of jobs that are only sums, at one node: what it records before anything leaves, and how it resumes."""

import contextlib
import copy
from types import SimpleNamespace

import numpy as np
import pytest
from support.cluster import plan_of
from support.language import language_job
from support.oracles import job, private, statistics

from mpc_service.contract.job.base_models import USUAL_BASE
from mpc_service.contract.job.schema import Column, Schema
from mpc_service.contract.plan.outputs import SALT_BYTES
from mpc_service.contract.privacy.mechanisms import releases_of
from mpc_service.contract.tasks.assembly import assemble
from mpc_service.contract.tasks.opening import disclosure_of, outputs_of
from parties.learning.aggregated.program import compute_sums
from parties.learning.inputs import Inputs
from parties.learning.local.progress import Progress

SCHEMA = Schema(rows=500, columns={name: Column(type="number", range=(0, 1)) for name in "xy"})
OFFERS = {party: {"data": SCHEMA} for party in ("north", "south")}


def federated(learning_rate=0.01, holdout=0.2):
    training = {"mode": "federated", "epochs": 1, "batch_size": 400, "learning_rate": learning_rate}
    return plan_of(private(job("logistic", training=training, holdout=holdout)), OFFERS)


class KilledError(Exception):
    pass


class Node:
    """The leader, without rows, as its own secure sum. It keeps its ledger and its checkpoint between attempts."""

    member = "north"
    is_leader = True
    session = SimpleNamespace(alike=lambda items, _: items)

    def __init__(self, plan):
        self.plan = plan
        self.spent = 0
        self.saved = {}
        self.sent = []  # For each sum: how far the ledger had got when its words left.
        self.waited_at = None
        self._killed_at = None

    def wait_for_all(self):
        self.waited_at = self.spent

    def opened(self, own):
        self.sent.append(self.spent)
        if len(self.sent) == self._killed_at:
            raise KilledError
        return own

    shared = opened

    def attempt(self, killed_at=None):
        self._killed_at = killed_at

        def spend(reach):
            self.spent = max(self.spent, reach)

        def save(_, state):
            self.saved = copy.deepcopy(state)

        progress = Progress(save=save, spend=spend, spent=self.spent, saved=self.saved)
        return compute_sums(self.plan, Inputs(), self, progress, contextlib.nullcontext())


def test_each_sum_is_recorded_as_spent_before_it_leaves():
    node = Node(federated())
    node.attempt()
    assert node.sent == [1, 1, 2, 3, 4, 4]  # The scaling, two steps, the histogram and the metrics.
    assert node.waited_at == 3
    assert len(node.sent) == sum(release.times for release in releases_of(node.plan).values())

    node = Node(plan_of(private(statistics({"rows": {"kind": "count"}, "x": {"kind": "mean", "column": "x"}})), OFFERS))
    shares = node.attempt()
    assert node.sent == [1]
    assert {name: share.shape for name, share in shares.items()} == {
        name: output.shape for name, output in outputs_of(node.plan).items()
    }


def test_a_language_model_spends_nothing_until_all_have_loaded_it_and_sends_no_sum_twice():
    texts = Schema(rows=500, columns={"text": Column(type="text")})
    spec = language_job({"kind": "language", "base": USUAL_BASE, "rank": 1}, "documents")
    plan = plan_of(spec, {party: {"data": texts} for party in OFFERS})
    for killed_at, has_metrics in [(2, True), (5, False)]:
        node = Node(plan)
        with pytest.raises(KilledError):
            node.attempt(killed_at)
        assert node.waited_at == (0 if has_metrics else 5)
        assert node.attempt()["metrics"].any() == has_metrics
        assert node.sent == [2, 3, 4, 5, 6]  # Four steps, and the perplexity.


def test_the_progress_of_scoring_does_not_tell_how_many_units_an_owner_has():
    texts = Schema(rows=40, columns={"text": Column(type="text")})
    spec = language_job({"kind": "language", "base": USUAL_BASE, "rank": 1}, "documents", task="evaluate")
    plan = plan_of(spec, {party: {"data": texts} for party in OFFERS})
    reports = {}
    for count in (3, 37, 38):
        scored = []
        own = SimpleNamespace(
            scorable_units=count, scored_sum=lambda _, units, scored=scored: scored.extend(units) or 0
        )
        progress = Progress(report=lambda *report, count=count: reports.setdefault(count, []).append(report))
        compute_sums(plan, Inputs(texts=own), Node(plan), progress, contextlib.nullcontext())
        assert sorted(scored) == list(range(count))
    assert reports[3] == reports[37] == reports[38] != []


@pytest.mark.parametrize("killed_at", [3, 4, 5, 6])
def test_a_resumed_job_sends_no_sum_twice(killed_at):
    node = Node(plan := federated())
    with pytest.raises(KilledError):
        node.attempt(killed_at)
    shares = node.attempt()
    has_metrics = killed_at < 5
    assert node.sent == [1, 1, 2, 3, 4, 4][: 6 if has_metrics else killed_at]
    assert shares["metrics"].any() == has_metrics

    words = np.concatenate([shares[name].reshape(-1) for name in outputs_of(plan)]).tobytes() + bytes(SALT_BYTES)
    result, _ = assemble(plan, [words, bytes(len(words))])
    assert any("interrupted while it summed them" in warning for warning in result.warnings) != has_metrics
    assert has_metrics or any(result.model.coefficients.values())


def test_training_that_diverges_gives_nothing_but_its_flag():
    shares = Node(federated(learning_rate=10_000)).attempt()
    assert [name for name, share in shares.items() if share.any()] == ["fault:diverged"]


def test_the_owners_are_told_that_they_all_see_the_histogram():
    def is_told(plan):
        return any("noisy histogram" in line for line in disclosure_of(plan))

    assert is_told(federated())
    assert not is_told(federated(holdout=0))
    assert not is_told(federated().model_copy(update={"format": 6}))
