"""Models that are trained by gradient descent, and the metrics of every model."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import special
from sklearn import datasets, metrics
from sklearn.linear_model import LogisticRegression, Ridge
from support.cluster import secret
from support.oracles import BINARY, NUMBER, deal, job, run_onnx
from support.sites import owners_with
from support.sweeps import slow_except

from mpc_service.contract.errors import ServiceError
from mpc_service.contract.models.scaling import raw_scaling
from mpc_service.contract.results.metrics import exact_metrics
from mpc_service.contract.tasks.opening import reconstruct
from parties.learning.disclosure.guard import Guard
from parties.learning.disclosure.metrics import protected_metrics
from parties.learning.evaluation.metrics import evaluate
from parties.learning.evaluation.scoring import Scored
from parties.learning.local.networks import starting_weights
from parties.learning.nn.optimisers import Adam
from parties.learning.progress import JobProgress
from parties.learning.table.arrays import leaves_scale_to_model

CLASSES = {"column": "y", "type": "category"}


def moons(rows=600):
    inputs, label = datasets.make_moons(rows, noise=0.15, random_state=0)
    return pd.DataFrame({"a": inputs[:, 0] * 1e4, "b": inputs[:, 1] + 1e3, "y": label})


@pytest.mark.parametrize("activation", slow_except(["relu", "tanh"], "relu"))
def test_a_network_learns_what_a_line_cannot(clusters, activation):
    random = np.random.default_rng(0)
    corners = random.integers(2, size=(600, 2))
    inputs = (corners + random.normal(0, 0.12, corners.shape)) * [1e4, 1] + [0, 1e3]
    table = pd.DataFrame(inputs, columns=["a", "b"]).assign(y=corners[:, 0] ^ corners[:, 1])
    training = {"epochs": 15, "batch_size": 120, "learning_rate": 1}
    spec = job("mlp", model={"hidden": [16], "activation": activation}, training=training, holdout=0.2)
    result, onnx = clusters(2).train(spec, deal(table, 1, 1))
    assert result.model.layers == [2, 16, 1]
    assert (run_onnx(onnx, table)["label"] == table.y).mean() > 0.95
    assert result.metrics.accuracy > 0.92


ARRAYS = {  # The declared range, and the model's other settings.
    "a close range": ([0, 16], {}),
    "a range 200 times too wide": ([-1000, 1000], {}),
    "a penalty": ([0, 16], {"l2": 40}),
}


@pytest.mark.parametrize("case", slow_except(ARRAYS, "a range 200 times too wide"))
def test_an_array_whose_scale_is_left_to_the_model_trains_and_predicts_as_in_torch(clusters, case):
    """Each step takes all the rows, so their secret order does not matter. No ReLU is within rounding of its kink."""
    bounds, settings = ARRAYS[case]
    images, digits = datasets.load_digits(n_class=3, return_X_y=True)
    sites = [{"x": images[start:400:2], "y": digits[start:400:2]} for start in range(2)]
    features = {"x": {"type": "array", "shape": [64], "range": bounds}}
    training = {"epochs": 4, "batch_size": 400, "learning_rate": 0.5, "momentum": 0}
    spec = job("mlp", CLASSES, {"hidden": [6]} | settings, training, features=features)
    plan = clusters(2).plan(spec, sites)
    assert leaves_scale_to_model(plan, "training")
    assert plan.layout.slots("training") == 400
    _, onnx = clusters(2).run(plan)
    clusters(2).assert_cost_is_quoted(plan)

    (mean,), (inverse_scale,) = raw_scaling(plan.model.card, reconstruct(plan, clusters(2).shares))
    assert (mean, inverse_scale) == pytest.approx((images[:400].mean(), 1 / images[:400].std()), rel=2e-3)
    standardised = torch.tensor((images - mean) * inverse_scale)
    values = {name: torch.tensor(own, requires_grad=True) for name, own in starting_weights(plan).items()}

    def logits(rows):
        return (rows @ values["weight:0"].T + values["bias:0"]).relu() @ values["weight:1"].T + values["bias:1"]

    for rate in (0.5, 0.5, 0.5, 0.5 * 13.5 / 16):
        squares = sum(values[name].square().sum() for name in ("weight:0", "weight:1"))
        loss = torch.nn.functional.cross_entropy(logits(standardised[:400]), torch.tensor(digits[:400]))
        gradients = torch.autograd.grad(loss + settings.get("l2", 0) / 800 * squares, list(values.values()))
        for value, gradient in zip(values.values(), gradients, strict=True):
            value.data -= rate * gradient
    expected = logits(standardised).softmax(1).detach()
    np.testing.assert_allclose(run_onnx(onnx, {"x": images})["probabilities"], expected, atol=2e-4)


@pytest.mark.parametrize("kind", slow_except(["mlp", "cnn"], "mlp"))
def test_a_model_predicts_for_an_array_that_is_only_input(clusters, kind):
    images, digits = datasets.load_digits(n_class=3, return_X_y=True)
    images = images.reshape(-1, 8, 8)
    features = {"x": {"type": "array", "shape": [8, 8], "range": [0, 4000]}}
    model = {"hidden": [6]} if kind == "mlp" else {"convolutions": [{"channels": 2, "kernel": 3, "padding": 1}]}
    spec = job(kind, CLASSES, model, {"epochs": 2, "batch_size": 100}, features=features)
    stored = clusters(2).store(spec, [{"x": images[start:200:2], "y": digits[start:200:2]} for start in range(2)])
    new = images[200:260].copy()
    new[7, 3, 3] = 4000
    clusters(2).use(stored, "predict", [{"x": new}, {"x": new[:20]}])
    expected = run_onnx(stored.onnx, {"x": new})["probabilities"]
    np.testing.assert_allclose(clusters(2).predictions(0).iloc[:, -3:], expected, atol=1e-3)


@pytest.mark.slow
def test_batches_mix_sites_that_each_have_other_classes(clusters):
    digits = datasets.load_digits()
    sites = [
        {"x": digits.images[digits.target % 3 == rest], "y": digits.target[digits.target % 3 == rest]}
        for rest in range(3)
    ]
    result, onnx = clusters(3).train(
        job("mlp", CLASSES, training={"epochs": 3, "batch_size": 128, "learning_rate": 0.5}), sites
    )
    assert (run_onnx(onnx, {"x": digits.images})["label"] == digits.target).mean() > 0.9
    assert result.warnings == []


@pytest.mark.slow
def test_a_network_for_numbers(clusters):
    inputs = np.random.default_rng(0).uniform(-2, 2, (1500, 2))
    table = pd.DataFrame({"a": inputs[:, 0], "b": inputs[:, 1], "y": 5e4 + 1e3 * inputs[:, 0] * inputs[:, 1]})
    result, onnx = clusters(2).train(
        job("mlp", NUMBER, training={"epochs": 10, "batch_size": 128}, holdout=0.2),
        deal(table, 1, 1),
    )
    assert result.metrics.r2 > 0.9
    assert result.metrics.rmse == pytest.approx(
        metrics.root_mean_squared_error(table.y, run_onnx(onnx, table)["value"]), rel=0.35
    )


@pytest.mark.parametrize(
    ("kind", "learner", "rate"), [("logistic", LogisticRegression(C=1 / 200), 1), ("linear", Ridge(200), 0.1)]
)
def test_regression_by_gradient_descent_with_l2(clusters, kind, learner, rate):
    table = moons(640)
    spec = job(kind, model={"l2": 200}, training={"epochs": 40, "batch_size": 640, "learning_rate": rate})
    result, _ = clusters(2).train(spec, deal(table, 1, 1))
    inputs = table[["a", "b"]]
    fitted = learner.fit((inputs - inputs.mean()) / inputs.std(), table.y)
    assert list(result.model.coefficients.values()) == pytest.approx(
        list(np.ravel(fitted.coef_) / inputs.std()), rel=0.04
    )
    assert result.model.standard_errors is None
    assert "without standard errors" in result.warnings[0]


@pytest.mark.parametrize(
    ("kind", "label"),
    slow_except(
        [("mlp", BINARY), ("mlp", CLASSES), ("mlp", NUMBER), ("linear", NUMBER)], ("mlp", BINARY), ("linear", NUMBER)
    ),
)
def test_a_learning_rate_of_1000_is_an_error(clusters, kind, label):
    table = moons(300).assign(y=np.arange(300) % 3) if label is CLASSES else moons(300)
    with pytest.raises(ServiceError, match="Training diverged at the learning rate 1000"):
        clusters(2).train(
            job(kind, label, training={"epochs": 2, "batch_size": 64, "learning_rate": 1000}), deal(table, 1, 1)
        )


def test_adam_follows_torch_after_an_outliers_gradient(clusters):
    """Each weight gets one large gradient among ordinary ones. The largest have squares that the ring cannot hold."""
    spikes = np.geomspace(1, 500_000, 40)
    gradients = np.random.default_rng(0).normal(1, 0.5, (6, 2 * len(spikes)))
    gradients[1] = [*spikes, *-spikes]

    def program():
        weights = secret(np.zeros(gradients.shape[1]))
        adam = Adam({"weight:0": weights}, JobProgress(), decay=0, momentum=0.9)
        for count, gradient in enumerate(gradients):
            weights.grad = secret(gradient * adam.loss_scale(0.1))
            adam.step(count, 0.1)
        return weights

    expected = torch.zeros(gradients.shape[1], dtype=torch.float64, requires_grad=True)
    optimiser = torch.optim.Adam([expected], 0.1, eps=4e-6)
    for gradient in gradients:
        expected.grad = torch.tensor(gradient)
        torch.nn.utils.clip_grad_value_([expected], 30)
        optimiser.step()
    # Adam's divisor is rounded to 16 bits, which is up to 3% of a step of 0.1 at the largest gradient.
    np.testing.assert_allclose(clusters(2).compute(program), expected.detach(), atol=6e-3)


@pytest.mark.parametrize("kind", ["mlp", "logistic"])
def test_a_plan_announces_that_adam_clips(clusters, kind):
    plan = clusters(2).plan(job(kind, training={"optimizer": "adam"}), deal(moons(300), 1, 1))
    assert any("clips each weight's gradient at 30" in note for note in plan.notes)


def test_a_model_that_learnt_nothing_says_so(clusters):
    table = moons(300).assign(y=np.arange(300) % 2)
    result, _ = clusters(2).train(job("mlp", training={"epochs": 1, "learning_rate": 1e-5}), deal(table, 1, 1))
    assert "no better than one that ignores the features" in result.warnings[0]


@pytest.mark.parametrize("classes", [0, 2, 4])
def test_metrics_equal_scikit_learns_with_ties_and_padding(clusters, classes):
    random, rows, slots = np.random.default_rng(classes), 187, 200
    outputs = classes if classes > 2 else 1
    label = random.integers(classes, size=rows) if classes else np.round(random.normal(size=rows) * 64) / 64
    columns = np.eye(classes)[label] if classes else label[:, None]
    scores = np.round(2 * (columns[:, -outputs:] + random.normal(size=(rows, outputs)))) / 2
    frame = pd.DataFrame(np.zeros((125, outputs))).add_prefix("x").assign(y=np.arange(125) % (classes or 100))
    cluster = clusters(3)
    plan = cluster.plan(job("mlp", {0: NUMBER, 2: BINARY, 4: CLASSES}[classes], holdout=0.5), [frame] * 3)
    padded = np.zeros((slots, plan.design.width))
    padded[random.permutation(slots)[:rows]] = np.column_stack([np.ones(rows), scores, columns])

    def program():
        parts = np.split(padded, [1, 1 + outputs], axis=1)
        sums = evaluate(plan, Scored(secret(parts[0], 0), *map(secret, parts[1:])))
        return protected_metrics(Guard(plan, owners_with(plan, least_count=12), print), sums)[0]

    found = exact_metrics(plan, cluster.compute(program) | {"label_gain": np.array(plan.design.groups[-1].unit)}, "")
    if classes:
        predicted = scores.argmax(1) if classes > 2 else scores[:, 0] > 0
        assert found.accuracy == pytest.approx(metrics.accuracy_score(label, predicted), abs=1e-12)
        chances = special.softmax(scores if classes > 2 else np.hstack([0 * scores, scores]), axis=1)
        assert found.log_loss == pytest.approx(metrics.log_loss(label, chances), abs=1e-5)
        confusion = [list(line.values()) for line in found.confusion.values()]
        assert confusion == metrics.confusion_matrix(label, predicted).tolist()
    else:
        assert found.rmse == pytest.approx(metrics.root_mean_squared_error(label, scores), rel=1e-6)
        assert found.r2 == pytest.approx(metrics.r2_score(label, scores), rel=1e-6)
    if classes == 2:
        assert found.auc == pytest.approx(metrics.roc_auc_score(label, scores), abs=1e-12)
        samples = random.integers(rows, size=(400, rows))
        resampled = np.percentile([metrics.roc_auc_score(label[s], scores[s]) for s in samples], [2.5, 97.5])
        assert found.auc_interval == pytest.approx(resampled, abs=0.02)
        for point in found.roc:
            rates = [(chances[label == side, 1] >= point.threshold).mean() for side in (0, 1)]
            assert [point.false_positive_rate, point.true_positive_rate] == pytest.approx(rates)
        for place, own in enumerate(found.calibration):
            inside = np.floor(chances[:, 1] * 10) == place
            assert (own.rows, own.observed) == (inside.sum(), label[inside].mean() if inside.any() else None)
            assert own.predicted == (pytest.approx(chances[inside, 1].mean(), abs=1e-5) if own.rows >= 12 else None)
        assert any(0 < own.rows < 12 for own in found.calibration)


@pytest.mark.slow
def test_the_exported_model_predicts_what_the_shares_do(clusters):
    """With a holdout that the test chooses, the count that is right on shares must be onnxruntime's."""
    digits = datasets.load_digits()
    sites = [{"x": digits.images[start:1600:2], "y": digits.target[start:1600:2]} for start in range(2)]
    held = np.arange(800) % 2 == 0
    spec = job(
        "mlp",
        CLASSES,
        {"hidden": [16, 16]},
        {"epochs": 4, "batch_size": 256},
        holdout={"column": "held", "in": [1]},
        exclude=["held"],
    )
    result, onnx = clusters(2).train(spec, [site | {"held": held} for site in sites])
    right = [run_onnx(onnx, {"x": site["x"][held]})["label"] == site["y"][held] for site in sites]
    assert 0.2 < result.metrics.accuracy < 0.95
    assert result.metrics.accuracy == pytest.approx(np.mean(right), abs=1.1 / 800)  # One row may be a near tie.


def test_holdout_rows_are_not_trained_on(clusters):
    """Noise with many columns is fitted well on the training rows, and on no others."""
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(120, 41))).add_prefix("x").rename(columns={"x40": "y"})
    result, _ = clusters(2).train(job("linear", holdout=0.5), deal(table, 1, 1))
    assert (result.rows, result.metrics.rows) == (120, 60)
    assert result.metrics.r2 < 0
