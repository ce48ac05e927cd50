"""Whole private jobs on neighbouring tables.

The second run has the first one's masks, and is given its sums in place of noisy ones. So only the tables differ.
"""

import contextlib
import random
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from support.cluster import work
from support.oracles import NUMBER, job, private, statistics
from support.owners import contributed_plan
from support.sweeps import slow_except

from mpc_service.contract.job.contributions import Terms
from parties.engine.fixed import Fixed
from parties.engine.shared import Shared
from parties.privacy import clipping
from parties.privacy.aggregated_mechanism import AggregatedMechanism
from parties.privacy.mechanism import Mechanism
from parties.tensor import SecretTensor

ROWS = 55  # Five more rows leave the published size as it is.
FEATURES = {
    "a": {"type": "number", "range": [-5, 1000]},
    "b": {"type": "number", "range": [1, 50], "transform": "log"},
    "c": {"type": "category", "values": ["x", "y", "z"]},
}
DATA = {"features": FEATURES, "interactions": [["a", "b"]], "holdout": {"column": "late", "in": [1]}}
QUESTIONS = {name: {"type": "number", "range": [-1e4, 1e4]} for name in ("a", "b", "y", "late")} | {"c": FEATURES["c"]}
CLASSES = {"column": "y", "type": "category", "values": [0, 1, 2]}
STATISTICS = {
    "count": {"kind": "count", "by": "c"},
    "sum": {"kind": "sum", "column": "a"},
    "variance": {"kind": "variance", "column": "a", "by": "c"},
    "histogram": {"kind": "histogram", "column": "a"},
    "quantiles": {"kind": "quantiles", "column": "b"},
    "correlation": {"kind": "correlation", "column": ["a", "b"]},
}
EXTREMES = [
    {"a": 1e12, "b": 1e9, "c": "z", "y": 0, "late": 0},
    {"a": -1e12, "b": None, "c": None, "y": 1, "late": 0},
    {"a": 1e12, "b": 0, "c": "y", "y": 0, "late": 1},
    {"a": "text", "b": 1, "c": "unlisted", "y": 7, "late": 0},
]


def trained(kind, mode, label=None, model=None, rate=1, batch=1000):
    training = {"mode": mode, "epochs": 2, "batch_size": batch, "learning_rate": rate, "clip": 0.5}
    return private(job(kind, label, model, training, **DATA), 50)


JOBS = {
    "statistics": private(statistics(STATISTICS, features=FEATURES)),
    "gaussian statistics": private(statistics(STATISTICS, features=FEATURES), 0.1, delta=1e-3),
    "federated logistic": trained("logistic", "federated"),
    "federated network": trained("mlp", "federated", CLASSES, {"hidden": [8, 8]}, rate=1000),
    "shared linear": trained("linear", "shared", NUMBER | {"range": [0, 1]}, batch=70),
    "shared logistic": trained("logistic", "shared"),
    "shared network": trained("mlp", "shared", CLASSES, {"hidden": [8, 8]}),
    "shared tanh": trained("mlp", "shared", None, {"hidden": [4], "activation": "tanh"}),
}


def table(seed):
    chance = np.random.default_rng(seed)
    columns = {"a": chance.normal(size=ROWS), "b": 2, "c": "x", "y": 1, "late": np.arange(ROWS) % 3 // 2}
    return pd.DataFrame(columns).assign(id=np.arange(ROWS), person=np.arange(ROWS) // 2)


def with_rows(frame, *rows):
    """The table with these rows at its end. Its columns become objects, so that a row may hold anything or nothing."""
    return pd.concat([frame.astype(object), pd.DataFrame(rows, dtype=object)])


def run(cluster, spec, tables, earlier=None, sabotage=contextlib.nullcontext):
    """For each node: its shares of each sum that gets noise, and all else that others can see of it.

    A single table is contributed.
    """
    upload = b""
    if isinstance(tables, pd.DataFrame):
        with mock.patch("os.urandom", random.Random(0).randbytes):
            plan, upload = contributed_plan(cluster, spec, tables, Terms(parties=cluster.parties, columns=QUESTIONS))
    else:
        plan = cluster.plan(spec, tables)

    def task(home):
        sums, progress, rank = [], [], home.roster().nodes.index(home.card())

        def replayed_words(mechanism, own, precision):
            sums.append((mechanism.release, np.array(own), precision))
            return earlier[rank]["sums"][len(sums) - 1][1] if earlier else sums[-1][1]

        def replayed(mechanism, total, covers=1):
            number = total.number
            share = replayed_words(mechanism, number.ring.share, number.scale - number.exponent)
            ring = Shared(number.ring.session, share)
            return SecretTensor(Fixed(ring, number.scale, number.precision, number.exponent))

        with (
            mock.patch.object(Mechanism, "noised", replayed),
            mock.patch.object(AggregatedMechanism, "noised", replayed_words),
            mock.patch("os.urandom", random.Random(rank).randbytes),
            mock.patch("parties.node.uploads._fetch", lambda *_: [upload]),
            sabotage(),
        ):
            outcome = work(home, plan, report=lambda *told: progress.append(told))
        assert not outcome.failure, outcome.failure
        shapes = [(release, share.shape) for release, share, _ in sums]
        return {"sums": sums, "seen": (outcome.usage.rounds, outcome.usage.bytes, progress, shapes, plan.noise)}

    return cluster.on_nodes(task)


def moves(first, second):
    """How far each sum moved, over its stated sensitivity."""
    assert [node["seen"] for node in first] == [node["seen"] for node in second]
    for place, (release, _, scale) in enumerate(first[0]["sums"]):
        before, after = (sum(node["sums"][place][1] for node in nodes[:-1]) for nodes in (first, second))
        distance = np.linalg.norm((after - before).reshape(-1) / 2**scale, 1 if release.kind == "laplace" else 2)
        yield distance / release.sensitivity


@pytest.mark.parametrize("name", slow_except(JOBS, "statistics", "federated logistic", "shared logistic"))
def test_one_more_row_moves_no_sum_past_its_sensitivity(clusters, name):
    first, largest = run(clusters(2), JOBS[name], [table(0), table(1)]), []
    for row in EXTREMES:
        second = run(clusters(2), JOBS[name], [table(0), with_rows(table(1), row)], first)
        largest.append(max(moves(first, second)))
    assert 0.8 < max(largest) <= 1
    assert largest[-1] == 0


@pytest.mark.parametrize(
    "name", slow_except(["statistics", "federated logistic", "federated network"], "statistics", "federated logistic")
)
def test_nor_does_the_largest_person(clusters, name):
    spec = JOBS[name] | {"privacy": JOBS[name]["privacy"] | {"unit": "person", "rows_per_unit": 2}}
    first = run(clusters(2), spec, [table(0), table(1)])
    for row in EXTREMES[:3]:
        person = [row | {"person": 999}] * 5
        assert 0.4 < max(moves(first, run(clusters(2), spec, [table(0), with_rows(table(1), *person)], first))) <= 1


def with_data(spec, **keys):
    return spec | {"data": spec["data"] | keys}


SHARED_JOBS = pytest.mark.parametrize(
    ("name", "holdout"),
    [
        pytest.param("statistics", {}, id="statistics-rule"),
        pytest.param("shared logistic", {}, id="logistic-rule", marks=pytest.mark.slow),
        pytest.param("shared logistic", {"holdout": 0.3}, id="logistic-random", marks=pytest.mark.slow),
    ],
)


@SHARED_JOBS
def test_nor_do_the_values_of_one_linked_row(clusters, name, holdout):
    spec = with_data(JOBS[name], split="columns", id="id", **holdout)

    def tables(row):
        whole = with_rows(table(0), row | {"id": 999})
        return [whole[["id", "a", "late"]], whole[["id", "b", "c", "y"]]]

    first = run(clusters(2), spec, tables({"a": -1e12, "b": 1, "c": "x", "y": 1, "late": 0}))
    largest = [max(moves(first, run(clusters(2), spec, tables(row), first))) for row in EXTREMES[::3]]
    assert 0.4 < max(largest) <= 1


@SHARED_JOBS
def test_nor_do_the_values_of_one_contributed_row(clusters, name, holdout):
    spec = with_data(JOBS[name], **holdout)

    def with_last(row):
        return with_rows(table(0), row)

    first = run(clusters(2), spec, with_last({"a": -1e4, "b": 1, "c": "x", "y": 1, "late": 0}))
    rows = [{"a": 1e4, "b": 1e4, "c": "z", "y": 0, "late": 0}, {"a": None, "b": -1, "c": None, "y": 7, "late": 1}]
    largest = [max(moves(first, run(clusters(2), spec, with_last(row), first))) for row in rows]
    assert 0.4 < max(largest) <= 1


def test_nor_does_a_contributed_number_among_levels_that_round_alike(clusters):
    levels = {"type": "category", "values": [step * 1e-12 for step in range(100)], "other": True, "missing": [-1e-12]}
    spec = private(statistics({"it": {"kind": "histogram", "column": "a"}}, features={"a": levels}))
    first = run(clusters(2), spec, table(0).assign(a=5))
    assert 0.9 < max(moves(first, run(clusters(2), spec, table(0).assign(a=[0] + [5] * (ROWS - 1)), first))) <= 1


def test_under_a_random_holdout_one_more_row_moves_one_part_alone(clusters):
    """That lets the training and the metrics each spend the whole epsilon."""
    spec, parts = with_data(JOBS["federated logistic"], holdout=0.5), set()
    for rows in range(ROWS - 4, ROWS):
        first = run(clusters(2), spec, [table(0), table(1)[:rows]])
        second = run(clusters(2), spec, [table(0), with_rows(table(1)[:rows], EXTREMES[0])], first)
        moved = list(moves(first, second))
        assert max(moved) <= 1
        parts.add(
            part := frozenset(
                release.is_apart for (release, *_), move in zip(first[0]["sums"], moved, strict=True) if move
            )
        )
        assert len(part) == 1
    assert len(parts) == 2


def test_the_bound_holds_when_the_weights_overflow(clusters):
    def wild():
        return mock.patch(
            "parties.learning.local.descent.start",
            lambda plan, _: np.random.default_rng(0).normal(0, 1e11, plan.model.parameters),
        )

    spec = JOBS["shared network"]
    first = run(clusters(2), spec, [table(0), table(1)], sabotage=wild)
    second = run(clusters(2), spec, [table(0), with_rows(table(1), EXTREMES[0])], first, wild)
    steps = list(moves(first, second))[2:4]
    assert max(steps) <= 1


def test_a_gradient_that_is_not_clipped_shows(clusters):
    def unclipped():
        """The sums get a far larger clipping norm than the stated sensitivity allows for."""
        clear_sum = clipping.clear_sum
        return mock.patch.object(clipping, "clear_sum", lambda *arguments: clear_sum(*arguments[:-1], 1e3))

    spec = JOBS["federated logistic"]
    first = run(clusters(2), spec, [table(0), table(1)], sabotage=unclipped)
    second = run(clusters(2), spec, [table(0), with_rows(table(1), EXTREMES[0])], first, unclipped)
    assert max(moves(first, second)) > 10
