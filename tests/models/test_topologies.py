"""Whole jobs in which site0 and site1 hold the shares, site2 deals, and site3 only gives input."""

import json
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from support.cluster import work
from support.oracles import assert_pooled, deal, job, pooled_fit, private, run_onnx
from support.sweeps import slow_except

from mpc_service.contract.errors import InputError
from mpc_service.contract.receipts import verify
from parties.learning.local import site
from parties.node import worker
from parties.node.checkpoints import Checkpoints
from parties.node.dry_run import simulate
from parties.node.notices import open_notice
from parties.privacy.mechanism import Mechanism

FEATURES = {name: {"type": "number", "range": [-10, 10]} for name in "abc"}
_RANDOM = np.random.default_rng(0)
TABLE = pd.DataFrame(_RANDOM.standard_t(4, (400, 3)).clip(-10, 10), columns=list(FEATURES))
TABLE["y"] = (TABLE.a - TABLE.b + _RANDOM.logistic(size=400) > 0).astype(int)
TABLE["id"] = np.arange(400)
TABLE["family"] = TABLE.id // 4
SITES = deal(TABLE, 1, 2, 3, 4)


@pytest.fixture
def cluster(clusters):
    return clusters(4, dealer="site2")


def test_clustered_errors_are_the_pooled_ones_and_the_cost_is_the_quoted_one(cluster):
    plan = cluster.plan(job("logistic", features=FEATURES, group="family", training={"iterations": 5}), SITES)
    result, _ = cluster.run(plan)
    assert_pooled(result.model, *pooled_fit("logistic", TABLE[list(FEATURES)], TABLE.y, TABLE.family)[:2])
    assert (result.trust.dealer, result.trust.holders) == ("site2", ["site0", "site1"])
    cluster.assert_cost_is_quoted(plan)


def by_columns(smallest):
    """Each owner has one column of most people, in its own order. The `smallest` table becomes the anchor."""
    columns = [["a"], ["b"], ["c", "family"], ["y"]]
    parts = [
        TABLE[["id", *own]].sample(frac=0.6 if rank == smallest else 0.95, random_state=rank)
        for rank, own in enumerate(columns)
    ]
    return parts, TABLE.loc[sorted(set.intersection(*(set(part.index) for part in parts)))]


@pytest.mark.parametrize("smallest", slow_except([0, 2, 3], 3))
def test_linked_rows_give_the_fit_of_the_joined_table(cluster, smallest):
    parts, joined = by_columns(smallest)
    result, _ = cluster.train(job("linear", features=FEATURES, split="columns", id="id", group="family"), parts)
    assert result.data.matched_rows == len(joined)
    assert_pooled(result.model, *pooled_fit("linear", joined[list(FEATURES)], joined.y, joined.family)[:2])


@pytest.mark.slow
def test_linked_predictions_reach_the_dealing_and_the_input_only_owner(cluster):
    parts, _ = by_columns(0)
    stored = cluster.store(job("linear", features=FEATURES, split="columns", id="id"), parts)
    parts[3] = parts[3].assign(c=TABLE.c)
    parts[2] = parts[2][["id"]].assign(b=TABLE.b)
    data = {"split": "columns", "id": "id", "parties": ["site0", "site2", "site3"]}
    cluster.use(stored, "predict", [parts[0], None, *parts[2:]], data=data, release=["site2", "site3"])
    linked = TABLE.loc[sorted(set(parts[0].id) & set(parts[2].id) & set(parts[3].id))]
    for rank in (2, 3):
        predicted = cluster.predictions(rank).dropna().sort_values("id")
        assert predicted.id.tolist() == linked.id.tolist()
        np.testing.assert_allclose(predicted.iloc[:, -1], np.ravel(*run_onnx(stored.onnx, linked).values()), atol=1e-3)


@pytest.mark.slow
def test_a_secret_model_is_held_by_two_and_released_to_an_input_only_owner(cluster):
    plan = cluster.plan(job("linear", features=FEATURES) | {"release": "none"}, SITES, "job-stored")
    cluster.run(plan)
    card = plan.model.card
    assert (card.holders, card.guardians) == (["site0", "site1"], ["site2", "site3"])

    spec = {"task": "release", "model": {"id": card.id}, "release": ["site3"]}
    cluster.run(cluster.plan(spec, [None] * 4, source=card))
    content = (cluster.homes[3].path / "results/job-test/result.json").read_bytes()
    assert [entry.event for entry in verify(content).receipts.entries] == ["opened"] * 3 + ["gave"]
    values, _, _ = pooled_fit("linear", TABLE[list(FEATURES)], TABLE.y)
    assert json.loads(content)["model"]["intercept"] == pytest.approx(values["intercept"], abs=1e-4)


def enforce(cluster):
    cluster.homes[3].write("policy.yaml", b"auto_approve: all\ndisclosure: enforce")


def test_an_absent_owners_errors_come_after_the_disclosure_limits(cluster):
    """Its answers fail whatever its rows are. A level of two rows hides that, as it would at any other owner."""
    features = FEATURES | {"ward": {"type": "category", "values": [0, 1]}}

    def failure(rare_rows):
        tables = deal(TABLE.assign(ward=(TABLE.id < rare_rows).astype(int)), 1, 2, 3, 4)
        plan = cluster.plan(job("linear", features=features), tables)

        def task(home):
            broken = {"square_factor": mock.Mock(side_effect=OverflowError("a private value"))}
            with mock.patch.dict(site.ARRAYS, broken if home.path.name == "site3" else {}):
                return work(home, plan)

        *core, giver = cluster.on_nodes(task)
        return core[0].failure.message, giver.failure

    enforce(cluster)
    message, own_failure = failure(rare_rows=2)
    assert "'cell'" in message
    assert not own_failure

    message, own_failure = failure(rare_rows=100)
    assert message.startswith("At party site3: its input failed with OverflowError.")
    assert not own_failure


@pytest.mark.slow
def test_a_column_that_an_absent_owner_cannot_impute_is_named(cluster):
    tables = [*SITES[:3], SITES[3].assign(a=SITES[3].a.mask(SITES[3].b <= 0))]
    spec = job("linear", features=FEATURES, where=["b <= 0"], incomplete="multiple", imputations=3)
    with pytest.raises(InputError, match="At party site3: no selected row has a value of 'a'"):
        cluster.train(spec, tables)


def interrupted_once(cluster, plan, after_step):
    """The first attempt fails once the holders have written that checkpoint. Give both attempts' noisy openings."""

    def attempt(name):
        def task(home):
            save = Checkpoints.save

            def failing(checkpoints, step, shares):
                save(checkpoints, step, shares)
                if name == "first" and step == after_step:
                    raise OSError

            with (
                mock.patch.object(Checkpoints, "save", failing),
                mock.patch.object(Mechanism, "opened", autospec=True, side_effect=Mechanism.opened) as opened,
                mock.patch.object(worker, "_log"),
            ):
                return work(home, plan, name), opened.call_count

        return cluster.on_nodes(task)

    return attempt("first"), attempt("second")


def test_holders_without_data_do_not_open_the_noisy_scaling_again_when_they_resume(clusters):
    cluster = clusters(2, "site0", ["spare0", "spare1"])
    spec = private(job("logistic", features=FEATURES, training={"mode": "shared", "epochs": 1}))
    first, second = interrupted_once(cluster, cluster.plan(spec, SITES[2:]), after_step=0)
    assert [count for _, count in cluster.at(["site0", "spare1"], first)] == [2, 2]
    assert [(outcome.failure, count) for outcome, count in second] == [(None, 0)] * 4


@pytest.mark.slow
def test_an_absent_owner_hears_of_a_breach_that_an_earlier_attempt_found(cluster):
    features = FEATURES | {"ward": {"type": "category", "values": [0, 1]}}
    plan = cluster.plan(job("linear", features=features), [own.assign(ward=1 * (own.id < 2)) for own in SITES])
    _, ((leader, _), *_) = interrupted_once(cluster, plan, after_step=plan.model.steps + 1)
    assert leader.usage.rounds < 10
    notice = open_notice(cluster.homes[3], plan, leader.notices["site3"])
    assert ("cell", "ward") in [(breach.limit, breach.term) for breach in notice.breaches]


@pytest.mark.slow
def test_rounds_do_not_grow_with_the_owners(cluster):
    plan = cluster.plan(job("logistic", features=FEATURES), SITES)

    def rounds(owners):
        rows = {f"site{rank}": 5000 // owners for rank in range(owners)}
        return simulate(plan.model_copy(update={"rows": rows}), stops=False).rounds

    assert rounds(5) == rounds(50)
