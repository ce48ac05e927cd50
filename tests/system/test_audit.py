"""The leak audit, and the release gate."""

import math

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import roc_auc_score, roc_curve
from support.cluster import Stored, enrol_with_data, plan_of
from support.deployment import call
from support.oracles import deal, job, private

from mpc_service.common.inference import Predictor
from mpc_service.contract.errors import InputError, JobError
from mpc_service.contract.job.schema import Budget, Column, Schema
from mpc_service.contract.kinds import model_shape
from mpc_service.contract.models.cards import count_of
from mpc_service.contract.tasks.opening import reconstruct
from parties.data.checking import CheckedTable
from parties.data.embedding import EmbeddingOptions
from parties.data.selection import seeded_stream
from parties.learning.kinds import learner_of
from parties.node.auditing import audit_model, judge
from parties.node.audits import Audit, stored_audits
from parties.node.describe import describe
from parties.node.ledger import Account
from parties.node.models import HeldModel, Models
from parties.node.policy import read_policy
from parties.node.requests import Requests
from parties.node.vault import Vault
from parties.privacy import attacks, membership

pytestmark = pytest.mark.slow

_RANDOM = np.random.default_rng(0)
TABLE = pd.DataFrame(_RANDOM.normal(size=(600, 40)).round(2)).add_prefix("x")
TABLE["y"] = (TABLE.x0 > 0) * 1 + 2 * _RANDOM.integers(2, size=600)
CLASSES = {"column": "y", "type": "category"}
NETWORK = job("mlp", CLASSES, {"hidden": [64]}, holdout=0.5) | {"release": ["site0", "site1"]}
OVERFITTED = NETWORK | {"training": {"epochs": 25, "batch_size": 100, "learning_rate": 0.5}}
MODEST = job("linear", features={"x0": {"type": "number"}}, holdout=0.5)


def audited(cluster, model="model-test"):
    return audit_model(cluster.homes[0], model, lambda *_: None)


def test_an_overfitted_network_leaks(clusters):
    (cluster := clusters(2)).train(OVERFITTED, deal(TABLE, 1, 1))
    home = cluster.homes[0]
    told = call("mpc-party", "audit", home.path / "results/job-test/model.onnx", f"--home={home.path}")
    assert "The model leaks" in told and "proves nothing" in told and "too few held-out rows" in told
    audit = stored_audits(home)["model-test"]
    assert all(attack.figures[0].interval[0] > 0.6 for attack in audit.attacks)
    assert "<svg" in (home.path / "audits/model-test.svg").read_text()

    is_member, losses = own_losses(cluster, 0, Predictor((home.path / "results/job-test/model.onnx").read_bytes()))
    assert audit.attacks[0].figures[0].value == pytest.approx(roc_auc_score(is_member, -losses))
    assert is_member[np.array(audit.exposed_lines) - 2].all()


def own_losses(cluster, rank, model):
    home, rows = cluster.homes[rank], deal(TABLE, 1, 1)[rank]
    request = Requests(home).find("job-test")
    table = CheckedTable(
        request.parsed, home.path.name, Vault(home).read("data", request.snapshot), request.split, EmbeddingOptions()
    )
    outputs = model.outputs(rows)
    return ~table.held, -np.log(outputs[np.arange(300), rows.y // (4 // outputs.shape[1])]) if outputs.ndim == 2 else (
        outputs - rows.y
    ).abs()


def test_the_same_network_at_epsilon_1_stays_within_its_bound(clusters):
    (cluster := clusters(2)).train(
        private(NETWORK | {"training": {"epochs": 25, "batch_size": 100}}), deal(TABLE, 1, 1)
    )
    audit = audited(cluster)
    assert audit.verdict != "past its bound" and "what epsilon 1 allows" in audit.findings[0]
    for auc in (attack.figures[0] for attack in audit.attacks):
        assert auc.value < auc.bound == pytest.approx(math.e / (1 + math.e), abs=1e-4)


def test_a_secret_model_is_audited_from_its_predictions(clusters):
    cluster, tables = clusters(2), deal(TABLE, 1, 1)
    stored = cluster.store(MODEST | {"release": "none"}, tables)
    with pytest.raises(InputError, match="task: predict"):
        audited(cluster, stored.card.id)
    catalogues = {home.path.name: Vault(home).catalogue() for home in cluster.homes[:2]}
    cluster.run(plan_of({"task": "predict", "model": {"id": stored.card.id}}, catalogues, source=stored.card))
    assert audited(cluster, stored.card.id).verdict == "nothing found"


def test_too_few_rows_and_no_holdout_are_said(clusters):
    cluster, spec = clusters(2), MODEST | {"release": ["site0"]}
    cluster.train(spec, deal(TABLE[:120], 1, 1))
    assert "too few rows to tell" in audited(cluster).findings[0]
    cluster.train(spec | {"data": spec["data"] | {"holdout": 0}}, deal(TABLE, 1, 1))
    with pytest.raises(InputError, match="no rows were held out"):
        audited(cluster)


def test_unseen_rows_raise_an_alarm_no_more_often_than_stated():
    """The model has learnt from neither side, and the sides are drawn 400 times."""
    random, label = np.random.default_rng(1), (inputs := np.random.default_rng(2).normal(size=(1600, 3)))[:, 0] > 0
    label = 1 * (label ^ (random.random(1600) < 0.2))
    chances = RandomForestClassifier(20, random_state=0).fit(inputs[:400], label[:400]).predict_proba(inputs[400:])
    schema = Schema(rows=1200, columns=dict.fromkeys("abcy", Column(type="number", range=(-5, 5))))
    plan = plan_of(job("logistic"), {party: {"data": schema} for party in ("north", "south")})
    own = attacks.log_likelihoods(chances, label[400:])
    usual = attacks.reference_likelihoods(
        plan,
        learner_of(plan.model.card).reference_model,
        inputs[400:],
        label[400:],
        np.arange(1200),
        seeded_stream(""),
        2,
        print,
    )
    alarms, covered = 0, 0
    for _ in range(400):
        audit = Audit(model="m", unit="rows", members=500, others=700, epsilon=None, verdict="too few")
        judge(audit, {"loss": own, "ratio": own - usual}, random.permutation(1200) < 500, 0)
        alarms += audit.verdict != "nothing found"
        covered += audit.attacks[1].figures[0].interval[0] < 0.5 < audit.attacks[1].figures[0].interval[1]
    assert alarms <= 20 and 368 <= covered <= 392


def test_the_figures_are_scikit_learns_and_their_intervals_hold():
    random, hits = np.random.default_rng(0), 0
    for _ in range(100):
        members, others = random.normal(1, 1, 800), random.normal(0, 1, 1000)
        found = membership.true_positives(members, others, 0.01, 0.025)
        hits += found.low < 0.0924 < found.high  # The normal tail beyond 2.326 - 1.
    assert hits >= 95
    truth, scores = np.arange(1800) < 800, np.concatenate([members, others])
    false, true, _ = roc_curve(truth, scores, drop_intermediate=False)
    assert found.value == true[false <= 0.01].max()
    assert membership.auc(members.round(), others.round(), 0.025).value == pytest.approx(
        roc_auc_score(truth, scores.round())
    )
    assert membership.true_positives(members, others, 0.001, 0.025) is None
    rates = np.linspace(0, 1, 100_001)
    assert np.trapezoid(membership.true_positive_bound(rates, 2, 0.01), rates) == pytest.approx(
        membership.auc_bound(2, 0.01)
    )


def test_a_model_that_fails_the_gate_stays_as_shares(clusters):
    cluster, tables = clusters(2), deal(TABLE, 1, 1)
    result, onnx = cluster.run(plan := cluster.plan(OVERFITTED | {"release": "analyst", "gate": 0.6}, tables))
    opened = reconstruct(plan, cluster.shares)
    assert not (result.gate.passed or onnx or any(opened[name].any() for name in plan.model.shape.findings))
    card = Models(cluster.homes[0]).read("model-test").card
    assert card.model_dump() == plan.withheld().model.card.model_dump() and card.holders == cluster.parties
    assert cluster.use(Stored(card), "evaluate", tables)[0].metrics.accuracy > 0.6


@pytest.mark.parametrize(
    "spec",
    [
        job("linear", holdout=0.5),
        job("logistic", {"column": "y", "type": "binary", "negative": [0, 1], "positive": [2, 3]}, holdout=0.5),
        job("mlp", CLASSES, training={"epochs": 2, "batch_size": 100}, holdout=0.5),
    ],
    ids=["number", "binary", "classes"],
)
def test_the_gate_turns_where_the_attack_in_the_clear_says(clusters, spec):
    cluster, tables = clusters(2), deal(TABLE, 1, 1)
    result, onnx = cluster.train(spec | {"gate": 0.99}, tables)
    assert result.gate.passed and "model-test" not in Models(cluster.homes[0]).ids()
    sides = [own_losses(cluster, rank, Predictor(onnx)) for rank in range(2)]
    is_member, losses = map(np.concatenate, zip(*sides, strict=True))
    edge = roc_auc_score(is_member, -losses) + 1.645 * math.sqrt(601 / 12 / 300**2)
    assert [cluster.train(spec | {"gate": edge + by}, tables)[0].gate.passed for by in (0.002, -0.002)] == [True, False]


def test_a_model_that_passes_the_gate_is_opened_as_it_was_fitted(clusters):
    """The last of 12 columns matters, so that the numbers of the splits' columns are far above 1."""
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.normal(size=(400, 12)).round(2)).add_prefix("x")
    table["y"] = random.poisson(np.exp(3 + table.x11))
    spec = job("trees", {"column": "y", "type": "number"}, model={"trees": 2, "depth": 2}, holdout=0.5, seed=0)
    opened = []
    for gate in ({}, {"gate": 0.99}):
        cluster = clusters(2)
        cluster.reset()  # The masks, and so the rounding, are then the same.
        plan = cluster.plan(spec | gate, deal(table, 1, 1))
        opened.append(reconstruct(plan, [outcome.share for outcome in cluster.attempt(plan)[:2]]))
    plain, gated = opened
    assert plain["splits"].max() == 11
    for name in plan.model.shape.findings:
        assert gated[name] == pytest.approx(plain[name], rel=1e-3, abs=1e-3), name


def test_a_policy_sets_the_gate_and_no_job_goes_round_it(tmp_path):
    north, south, *_ = enrol_with_data(tmp_path, TABLE, TABLE)
    north.write("policy.yaml", b"{auto_approve: all, gate: 0.6}")
    published = {home.path.name: Vault(home).with_terms() for home in (north, south)}

    def answer(spec, name, catalogues=published, **options):
        plan = plan_of(spec, catalogues, name, **options)
        Requests(north).receive(name, plan.model_dump_json())
        return Requests(north).find(name)

    request = answer(MODEST, "plain")
    assert request.verdict == "approved" and request.parsed.job.gate == 0.6
    assert "add gate: 0.6" in answer(MODEST | {"gate": 0.7}, "lax").reason
    assert (
        "add gate: 0.6" in answer(MODEST, "unpublished", {name: Vault(north).catalogue() for name in published}).reason
    )
    unlimited = answer(private(MODEST, 50), "private")
    assert (unlimited.parsed.job.gate, unlimited.verdict) == (None, "pending")
    with pytest.raises(JobError, match="held out at random"):
        answer(job("linear"), "whole")

    card = request.parsed.withheld().model.card
    Models(north).keep(HeldModel(card, np.zeros(count_of(model_shape(card).findings), np.int64)))
    release = answer({"task": "release", "model": {"id": card.id}}, "release", source=card)
    assert release.verdict == "pending"
    assert "HAS NOT PASSED YOUR GATE" in str(describe(release, read_policy(north), Account(Budget(), []), "north"))
