"""Jobs on nodes with several workers give the results, and take the rounds and bytes, of those with one."""

import contextlib
import sqlite3
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from support.oracles import BINARY, assert_pooled, deal, job, pooled_fit, private, run_onnx, statistics
from support.stored_models import FEATURES, people, spec_of
from support.sweeps import slow_except

from parties.workers import pool

TABLE = people(0, rows=700)


@pytest.fixture
def cluster(clusters):
    return clusters(2, "dealer", None, workers=(4, 5, 3))


def run_counting_items(cluster, run):
    """What `run` gives, and how many items each node's main process has handed to other workers meanwhile."""

    def count(_):
        pool.Pool._gather = mock.create_autospec(pool.Pool._gather, side_effect=pool.Pool._gather)

    def counted(_):
        gather = pool.Pool._gather
        pool.Pool._gather = gather.side_effect
        return gather.call_count

    cluster.on_nodes(count)
    try:
        result = run()
    finally:
        counts = cluster.on_nodes(counted)
    return result, counts


@pytest.mark.parametrize("roles", slow_except(["outside dealer", "owners alone"], "outside dealer"))
def test_a_regression_is_the_pooled_one_at_the_quoted_cost(clusters, cluster, roles):
    if roles == "owners alone":  # One deals, and one only gives input.
        cluster = clusters(4, "site2", None, workers=(2,))
    spec = job("logistic", features={"a": FEATURES["a"]}, training={"iterations": 4})
    plan = cluster.plan(spec, deal(TABLE, *range(1, 1 + len(cluster.parties))))
    (result, _), counts = run_counting_items(cluster, lambda: cluster.run(plan))
    assert_pooled(result.model, *pooled_fit("logistic", TABLE[["a"]], TABLE.y)[:2])
    cluster.assert_cost_is_quoted(plan)
    assert min(cluster.at(plan.topology.core, counts)) > 0


@pytest.mark.parametrize("kind", slow_except(["mlp", "trees", "poisson"], "mlp"))
def test_predictions_are_those_of_the_exported_model_at_the_quoted_cost(clusters, cluster, kind):
    stored = clusters(2, "dealer", None, workers=()).store(spec_of(kind), deal(people(1), 1, 1))
    plan = cluster.plan({"task": "predict", "model": {"id": stored.card.id}}, deal(TABLE, 1, 2), source=stored.card)
    _, counts = run_counting_items(cluster, lambda: cluster.run(plan, stored.words))
    predicted = pd.concat(map(cluster.predictions, range(2)))
    expected = run_onnx(stored.onnx, TABLE)
    if kind == "poisson":
        np.testing.assert_allclose(predicted.value, expected["value"], rtol=1e-4)
    else:
        np.testing.assert_allclose(predicted.iloc[:, -3:], expected["probabilities"], atol=1e-3)
    cluster.assert_cost_is_quoted(plan)
    assert min(counts) > 0


@pytest.mark.parametrize("split", slow_except(["rows", "columns"], "rows"))
def test_sums_are_exact(cluster, split):
    asked = {"n": {"kind": "count", "by": "ward"}, "days": {"kind": "sum", "column": "days"}}
    data = {"features": {"ward": FEATURES["ward"], "days": {"type": "number", "range": [0, 8]}}}
    tables = deal(TABLE, 1, 1)
    if split == "columns":
        data |= {"split": "columns", "id": "id"}
        tables = [TABLE[["id", "ward"]], TABLE[["id", "days"]][::-1]]
    (result, _), counts = run_counting_items(cluster, lambda: cluster.train(statistics(asked, **data), tables))
    assert result.statistics["n"].value == TABLE.ward.value_counts().to_dict()
    assert result.statistics["days"].value == TABLE.days.sum()
    assert min(counts[:2]) > 0


def test_federated_training_gives_one_workers_model_to_the_last_bit(clusters, cluster):
    """Both clusters have the same seeds, so their samples and noise are the same only if no worker draws any."""
    training = {"mode": "federated", "epochs": 2, "batch_size": 350}
    spec = private(job("mlp", BINARY, {"hidden": [128, 128]}, training, features=FEATURES, holdout=0.2), 8)
    single = clusters(2, "dealer", None, workers=())
    for each in (single, cluster):
        each.on_nodes(
            lambda _: mock.patch("parties.learning.aggregated.network_gradients._BATCH_CELLS", 1).start() and 0
        )
    try:
        one, model = single.train(spec, deal(TABLE, 1, 1))
        cluster._tasks_run -= 1  # Counting takes a task, and so a seed.
        (many, same), counts = run_counting_items(cluster, lambda: cluster.train(spec, deal(TABLE, 1, 1)))
    finally:
        for each in (single, cluster):
            each.on_nodes(lambda _: mock.patch.stopall())
    assert (same, many.metrics) == (model, one.metrics)
    assert min(counts[:2]) > 0


@pytest.mark.slow
def test_each_text_gets_the_vector_that_one_worker_gives_it(clusters, cluster):
    table = TABLE[:240].assign(note="seen on ward " + TABLE.ward + " after " + TABLE.a.astype(str) + " days")
    spec = job("logistic", features={"note": {"type": "text", "encoder": "minilm"}}, training={"epochs": 1})

    def vectors(each):
        each.train(private(spec, 8), deal(table, 1, 1))
        (cache,) = (each.homes[0].path / "embeddings").iterdir()
        with contextlib.closing(sqlite3.connect(cache)) as database:
            return dict(database.execute("SELECT code, vector FROM vectors"))

    many, counts = run_counting_items(cluster, lambda: vectors(cluster))
    assert many == vectors(clusters(2, "dealer", None, workers=()))
    assert len(many) == table.note[:120].nunique()
    assert min(counts[:2]) > 0
