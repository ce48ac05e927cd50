"""DP-SGD, federated and on shares: against torch's gradients and scikit-learn's fits."""

import itertools
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import roc_auc_score
from support.cluster import plan_of, recording, work
from support.oracles import BINARY, NUMBER, deal, job, private, run_onnx, statistics
from support.sweeps import slow_except
from support.traffic import uneven_kinds

from mpc_service.contract.errors import ServiceError
from mpc_service.contract.job.schema import Column, Schema
from parties.learning.aggregated.network_gradients import NetworkGradients
from parties.learning.dp.on_shares import PrivateNetwork
from parties.learning.inputs import Inputs
from parties.learning.local import descent
from parties.learning.table.pooled import Rows
from parties.tensor import known_to_parties

CLASSES = {"column": "y", "type": "category", "values": [0, 1, 2]}
COLUMNS = {name: Column(type="number", range=(-5, 5)) for name in "abcy"} | {"who": Column(type="id")}
OFFERS = {party: {"data": Schema(rows=5000, columns=COLUMNS)} for party in ("north", "south")}


def patients(rows, seed=0):
    random = np.random.default_rng(seed)
    table = pd.DataFrame(
        {"a": random.normal(5e4, 1e4, rows), "b": random.normal(size=rows), "c": random.choice(list("pq"), rows)}
    )
    score = (table.a - 5e4) / 1e4 - table.b + (table.c == "q") - 1
    return table.assign(score=score, y=(score + random.logistic(size=rows) > 0) * 1, id=np.arange(rows))


@pytest.mark.parametrize(
    ("kind", "label", "model"),
    [
        pytest.param("linear", NUMBER, {}, marks=pytest.mark.slow),
        ("logistic", BINARY, {}),
        ("mlp", CLASSES, {"hidden": [6, 5]}),
        pytest.param("mlp", BINARY, {"hidden": [6], "activation": "tanh"}, marks=pytest.mark.slow),
    ],
)
def test_clipped_sums_are_those_of_torch(clusters, kind, label, model):
    plan = plan_of(private(job(kind, label, model, {"clip": 1.5})), OFFERS)
    random, classes = np.random.default_rng(0), plan.design.classes
    inputs, flat = np.round(random.normal(size=(24, 3)) * 256) / 128, random.normal(0, 0.4, plan.model.parameters)
    labels = np.eye(classes)[random.integers(classes, size=24)] if classes else inputs[:, :1]

    def gradient(row, target):
        parameters, values = torch.tensor(flat, requires_grad=True), torch.tensor(row)
        for place, (weight, bias) in enumerate(descent.layers_of(plan, parameters)):
            values = weight @ (getattr(values, plan.model.settings.activation)() if place else values) + bias
        scores = torch.cat([values * 0, values]) if classes == 2 else values
        loss = -scores.log_softmax(0) @ torch.tensor(target) if classes else (values[0] - target[0]) ** 2 / 2
        return torch.autograd.grad(loss, parameters)[0].numpy()

    gradients = np.array([gradient(*pair) for pair in zip(inputs, labels, strict=True)])
    norms = np.linalg.norm(gradients, axis=1, keepdims=True)
    assert (norms > 1.5).any()
    assert (norms < 1.5).any()

    federated = NetworkGradients(plan, Inputs(), None)
    federated._rows, federated._order = np.hstack([inputs, labels]), np.arange(24)
    federated._starts, federated._sizes = np.arange(24), np.ones(24, int)
    federated._is_used = np.ones(24, bool)
    ours = federated.clipped_sum(flat, np.arange(24)) / 2**32
    assert ours == pytest.approx((gradients * np.minimum(1, 1.5 / norms)).sum(0), abs=5e-3)

    def program():
        network = PrivateNetwork(plan, flat)
        rows = [
            Rows(*(known_to_parties(part[[row]], 12) for part in (np.ones((24, 1)), inputs, labels)))
            for row in range(24)
        ]
        return [network.clipped_sum(row) for row in rows]

    shared = np.array(clusters(2).compute(program))
    lengths = np.linalg.norm(shared, axis=1, keepdims=True)
    assert shared == pytest.approx(gradients * lengths / norms, abs=5e-3)
    assert (lengths <= 1.5).all()
    assert (lengths > np.minimum(norms, 1.5) * np.where(norms < 10, 0.79, 0.49) - 2e-3).all()


@pytest.mark.parametrize(
    ("kind", "mode"),
    slow_except(itertools.product(["linear", "logistic"], ["federated", "shared", "linked"]), ("logistic", "linked")),
)
def test_a_regression_is_near_the_pooled_fit(clusters, kind, mode):
    table = patients(4000)
    table = table.assign(y=table.score + np.random.default_rng(1).normal(size=4000)) if kind == "linear" else table
    data = {"exclude": ["score"], "holdout": 0.3} | ({"split": "columns", "id": "id"} if mode == "linked" else {})
    tables = [table[["id", "a", "y"]], table[["id", "b", "c", "score"]]] if mode == "linked" else deal(table, 2, 1, 1)
    training = {"mode": "federated", "clip": 4} if mode == "federated" else {"mode": "shared", "epochs": 25, "clip": 4}
    plan = clusters(len(tables)).plan(private(job(kind, training=training, **data), 50), tables)
    result, onnx = clusters(len(tables)).run(plan)

    inputs = np.column_stack([table.a / 1e4, table.b, table.c == "q"])
    fit = (LinearRegression() if kind == "linear" else LogisticRegression(C=np.inf)).fit(inputs, table.y)
    ours = [result.model.coefficients[name] * unit for name, unit in (("a", 1e4), ("b", 1), ("c=q", 1))]
    assert ours == pytest.approx(fit.coef_.reshape(-1), abs=0.25)
    assert result.model.standard_errors is result.model.p_values is result.rows is result.data is None
    assert result.metrics.rows == pytest.approx(1200, abs=130)
    if kind == "linear":
        assert (result.metrics.rmse, result.metrics.r2) == pytest.approx((1, fit.score(inputs, table.y)), abs=0.1)
    else:
        auc = roc_auc_score(table.y, run_onnx(onnx, table)["probabilities"][:, 1])
        assert (result.metrics.auc, result.metrics.accuracy) == pytest.approx(
            (auc, fit.score(inputs, table.y)), abs=0.05
        )
    assert ("Changing all the values" in result.privacy.statement) == (mode == "linked")
    if mode != "linked":
        clusters(len(tables)).assert_cost_is_quoted(plan)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["federated", "shared"])
def test_a_network_learns_what_no_line_can(clusters, mode):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(2500, 2)), columns=["a", "b"])
    table["y"] = np.where(table.a * table.b > 0, 0, 1 + (table.a > 0))
    spec = job("mlp", CLASSES, {"hidden": [16]}, {"mode": mode}, holdout=0.3)
    result, onnx = clusters(2).train(private(spec, 20), deal(table, 1, 1))
    accuracy = (run_onnx(onnx, table)["label"] == table.y).mean()
    assert accuracy > 0.88
    assert result.metrics.accuracy == pytest.approx(accuracy, abs=0.05)


@pytest.mark.slow
def test_metrics_without_their_noise_are_those_of_the_exported_model(clusters):
    table, cluster = patients(3000).drop(columns="score"), clusters(2)
    for mode in ("federated", "shared"):
        spec = job("logistic", training={"mode": mode, "epochs": 3}, holdout={"column": "id", "at_least": 2000})
        with cluster.without_noise():
            result, onnx = cluster.train(private(spec, 50), deal(table, 5, 1))
        held = table[2000:]
        chances = run_onnx(onnx, held)["probabilities"][:, 1]
        assert (result.metrics.rows, result.metrics.positives) == (1000, held.y.sum())
        assert result.metrics.accuracy == pytest.approx(((chances > 0.5) == held.y).mean(), abs=2e-3)
        assert result.metrics.auc == pytest.approx(roc_auc_score(held.y, chances), abs=2e-3)


@pytest.mark.slow
def test_two_owners_alone_train_and_count(clusters):
    table, cluster = patients(2000).drop(columns="score"), clusters(2, dealer=None)
    plan = cluster.plan(private(job("logistic", training={"epochs": 4}, holdout=0.3), 20), deal(table, 1, 1))
    result, _ = cluster.run(plan)
    cluster.assert_cost_is_quoted(plan)
    assert result.metrics.auc > 0.75
    assert result.privacy.statement.endswith("together with all the other parties.")

    result, _ = cluster.train(private(statistics({"rows": {"kind": "count"}})), deal(table, 1, 1))
    assert result.statistics["rows"].value == pytest.approx(2000, abs=20)


def test_no_party_sees_another_s_gradient(clusters):
    plan = clusters(3).plan(private(job("logistic", training={"epochs": 4})), [patients(60)] * 3)

    def task(home):
        with recording() as received:
            work(home, plan)
        return [(f"{tag} from {rank}", data) for rank, tag, data in received if tag in ("noisy", "summand")]

    *views, dealer = clusters(3).on_nodes(task)
    assert dealer == []
    assert [uneven_kinds(view) for view in views] == [[]] * 3
    sent = [
        np.frombuffer(b"".join(data for kind, data in views[rank - 1] if kind == f"noisy from {rank}"), np.int64)
        for rank in range(3)
    ]
    assert not any(uneven_kinds([("sum", (one + other).tobytes())]) for one, other in itertools.combinations(sent, 2))
    assert uneven_kinds([("sum", sum(sent).tobytes())])


@pytest.mark.slow
def test_an_empty_batch_is_a_step_of_noise_and_a_fault_in_the_rows_is_only_logged(clusters):
    table, cluster = patients(40).assign(y=2), clusters(2)
    training = {"epochs": 1, "batch_size": 1, "learning_rate": 0.05}  # At the default, noise this large can diverge.
    result, _ = cluster.train(private(job("logistic", training=training)), [table, table])
    assert any(result.model.coefficients.values())
    assert "may be mostly noise" in result.warnings[-1]

    def logged(home):
        with mock.patch("parties.data.encoding._log") as log:
            return work(home, plan).failure, [call.args[0] for call in log.warning.call_args_list]

    plan = cluster.plan(private(job("logistic", training={"epochs": 1})), [patients(40), table])
    clean, faulty, _ = cluster.on_nodes(logged)
    assert clean == (None, [])
    assert faulty[0] is None
    assert "40 rows were left out: column 'y' holds a value that the job does not list" in faulty[1][0]


def test_a_secret_model_stays_as_shares(clusters):
    table, cluster = patients(2000).drop(columns="score"), clusters(2)
    spec = private(job("logistic", training={"epochs": 8}, holdout=0.3), 20) | {"release": "none"}
    result, onnx = cluster.train(spec, deal(table, 1, 1))
    assert (onnx, result.model.coefficients) == (b"", None)
    assert result.metrics.auc > 0.7
    shares = [np.load(home.path / "models/model-test.npz")["words"] for home in cluster.homes[:-1]]
    a, b, *_ = sum(shares)[-5:] / 2**20
    assert a > 0.5 > -0.5 > b
    assert all(np.abs(share).min() > 2**32 for share in shares)


@pytest.mark.parametrize("mode", ["federated", "shared"])
def test_training_that_diverges_says_so(clusters, mode):
    spec = private(job("logistic", training={"mode": mode, "epochs": 3, "learning_rate": 10_000}))
    with pytest.raises(ServiceError, match=r"Training diverged.*noise alone.*larger epsilon"):
        clusters(2).train(spec, [patients(200)] * 2)
