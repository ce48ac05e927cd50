"""ONNX from other exporters than torch's: scikit-learn's models through skl2onnx, casts, and automatic padding."""

import itertools
import warnings

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from sklearn import linear_model
from sklearn.base import clone
from sklearn.ensemble import RandomForestClassifier
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler
from sklearn.svm import LinearSVC, LinearSVR
from support.networks import brought
from support.oracles import run_onnx

from mpc_service.common.runtime import session_of
from mpc_service.contract.errors import JobError

RANDOM = np.random.default_rng(0)
ROWS = RANDOM.normal([50, 0, 3], [10, 1, 0.5], size=(120, 3))
SCORE = (ROWS[:, 0] - 50) / 10 + ROWS[:, 1] + RANDOM.normal(size=120)
OUTCOME = np.where(SCORE > 0, "died", "survived")
GRADE = np.array(["low", "middle", "high"])[np.digitize(SCORE, [-1, 1])]
FEATURES = {
    name: {"type": "number", "range": reach} for name, reach in {"a": [0, 100], "b": [-5, 5], "c": [0, 6]}.items()
}
SMALL = {"hidden_layer_sizes": (5, 4), "max_iter": 30, "learning_rate_init": 0.02, "random_state": 0}
LOGISTIC = make_pipeline(StandardScaler(), linear_model.LogisticRegression())
CLASSIFIERS = {
    "logistic": LOGISTIC,
    "mlp": make_pipeline(MinMaxScaler(), MLPClassifier(**SMALL)),
    "tanh mlp": make_pipeline(StandardScaler(), MLPClassifier(activation="tanh", **SMALL)),
}
REGRESSORS = {
    "least squares": linear_model.LinearRegression(),
    "ridge": make_pipeline(StandardScaler(), linear_model.Ridge()),
    "lasso": linear_model.Lasso(0.1),
    "elastic net": linear_model.ElasticNet(0.1),
    "svr": make_pipeline(StandardScaler(), LinearSVR(random_state=0)),
    "mlp": make_pipeline(StandardScaler(), MLPRegressor(activation="logistic", **SMALL)),
}


def fitted(model, labels, dtype=np.float32, **options):
    """The fitted model, and its ONNX file."""
    from skl2onnx import to_onnx  # Importing it would slow the start of the quick tests.

    with warnings.catch_warnings(action="ignore"):
        model = clone(model).fit(ROWS, labels)
        return model, to_onnx(model, ROWS[:1].astype(dtype), options=options or None).SerializeToString()


def predictions(content, **label):
    stored = brought(content, {"features": FEATURES, "label": {"column": "y", **label}})
    return run_onnx(stored.onnx, dict(zip(FEATURES, ROWS.T, strict=True)))


def assert_predicts_as(model, found, classes):
    columns = [model.classes_.tolist().index(name) for name in classes]
    np.testing.assert_allclose(found["probabilities"], model.predict_proba(ROWS)[:, columns], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"zipmap": False}], ids=["zipmap", "tensor"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", CLASSIFIERS)
def test_a_classifier_gives_scikit_learns_probabilities_in_the_labels_order(name, dtype, options):
    model, content = fitted(CLASSIFIERS[name], GRADE, dtype, **options)
    found = predictions(content, type="category", values=["low", "middle", "high"])
    assert_predicts_as(model, found, ["low", "middle", "high"])
    assert (found["label"] == model.predict(ROWS)).all()

    model, content = fitted(CLASSIFIERS[name], OUTCOME, dtype, **options)
    for negative, positive in itertools.permutations(["died", "survived"]):
        found = predictions(content, type="binary", negative=[negative], positive=[positive.upper()])
        assert_predicts_as(model, found, [negative, positive])


@pytest.mark.slow
def test_a_logistic_regression_that_was_fitted_by_sgd():
    sgd = make_pipeline(StandardScaler(), linear_model.SGDClassifier("log_loss", alpha=0.1, random_state=0))
    model, content = fitted(sgd, SCORE > 0)
    assert_predicts_as(model, predictions(content, type="binary"), [False, True])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", REGRESSORS)
def test_a_regressor_gives_scikit_learns_predictions(name, dtype):
    model, content = fitted(REGRESSORS[name], SCORE, dtype)
    found = predictions(content, type="number", range=[-10, 10])
    np.testing.assert_allclose(found["value"], model.predict(ROWS), atol=1e-3)


@pytest.mark.slow
def test_numbered_classes_are_matched_by_value_or_else_by_position():
    model, content = fitted(LOGISTIC, np.digitize(SCORE, [-1, 1]))
    assert_predicts_as(model, predictions(content, type="category", values=[2, 0, 1]), [2, 0, 1])
    assert_predicts_as(model, predictions(content, type="category", values=["low", "middle", "high"]), [0, 1, 2])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("labels", "label", "message"),
    [
        (np.digitize(SCORE, [-1, 1]), {"type": "category", "values": [1, 2, 3]}, "not the classes that the network"),
        (OUTCOME, {"type": "binary"}, "not the classes that the network"),
        (OUTCOME, {"type": "number", "range": [0, 1]}, "a network for a number must end in a dense layer"),
    ],
)
def test_a_label_with_other_classes_than_the_files_is_refused(labels, label, message):
    with pytest.raises(JobError, match=message):
        predictions(fitted(LOGISTIC, labels)[1], **label)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "labels", "options", "message"),
    [
        (LOGISTIC[-1], OUTCOME, {"raw_scores": True}, "scores that are not logits"),
        (LOGISTIC[-1], OUTCOME, {"raw_scores": True, "dtype": np.float64}, "without the option raw_scores"),
        (LinearSVC(), OUTCOME, {}, "a classifier that has predict_proba"),
        (LinearSVC(), GRADE, {}, "scores that are not logits"),
        (linear_model.SGDClassifier("log_loss"), GRADE, {}, "it uses .*Exp|one softmax"),
        (MLPClassifier(**SMALL), np.c_[SCORE > 0, SCORE > 1], {}, "it uses ai.onnx.ml.Binarizer"),
        (RandomForestClassifier(2), OUTCOME, {}, r"it uses ai.onnx.ml.TreeEnsembleClassifier\. "),
        (linear_model.PoissonRegressor(), np.abs(SCORE), {}, r"it uses Exp\. "),
    ],
    ids=range(8),
)
def test_a_model_whose_predictions_would_differ_is_refused(model, labels, options, message):
    with pytest.raises(JobError, match=message):
        predictions(fitted(model, labels, **options)[1], type="category", values=np.unique(labels).tolist())


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["logistic", "mlp"])
def test_a_rewired_classifier_is_refused_or_still_agrees_with_onnxruntime(name, dtype):
    """Each input of each node is connected in turn to each other value, which also makes cycles."""
    content = fitted(CLASSIFIERS[name], SCORE > 0, dtype, zipmap=False)[1]
    nodes = onnx.load_from_string(content).graph.node
    values = [output for node in nodes for output in node.output]
    inputs = [(position, slot) for position, node in enumerate(nodes) for slot in range(len(node.input))]
    accepted = 0
    for (position, slot), value in itertools.product(inputs, values):
        model = onnx.load_from_string(content)
        model.graph.node[position].input[slot] = value
        try:
            found = predictions(model.SerializeToString(), type="binary")
        except JobError:
            continue
        try:
            labels, probabilities = session_of(model.SerializeToString()).run(None, {"X": ROWS.astype(dtype)})
        except Exception:  # The file means nothing, so there is nothing to disagree with.
            continue
        accepted += 1
        np.testing.assert_allclose(found["probabilities"], probabilities, atol=1e-4)
        assert (found["label"] == labels.ravel()).all()
    assert accepted


def network(nodes, shape, outputs, **constants):
    """A file whose nodes lead from `x` to `h`, which has that many values, followed by a dense layer."""
    constants["dense"] = RANDOM.normal(size=(outputs, 3)).astype(np.float32)
    tail = [helper.make_node("Flatten", ["h"], ["flat"]), helper.make_node("MatMul", ["flat", "dense"], ["logits"])]
    graph = helper.make_graph(
        [*nodes, *tail, helper.make_node("Softmax", ["logits"], ["y"])],
        "network",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["rows", *shape])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, ["rows", 3])],
        [numpy_helper.from_array(values, name) for name, values in constants.items()],
    )
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)]).SerializeToString()


def assert_agrees_with_onnxruntime(content, shape):
    columns = {
        "features": {"x": {"type": "array", "shape": list(shape), "range": [0, 1]}},
        "label": {"column": "y", "type": "category", "values": [0, 1, 2]},
    }
    rows = RANDOM.uniform(size=(4, *shape)).astype(np.float32)
    found = run_onnx(brought(content, columns).onnx, {"x": rows})["probabilities"]
    np.testing.assert_allclose(found, session_of(content).run(None, {"x": rows})[0], atol=2e-4)


def casting(to):
    nodes = [
        helper.make_node("Cast", ["x"], ["cast"], to=to),
        helper.make_node("Cast", ["cast"], ["back"], to=TensorProto.FLOAT),
        helper.make_node("Cast", ["double"], ["factor"], to=TensorProto.FLOAT),
        helper.make_node("Mul", ["back", "factor"], ["h"]),
    ]
    return network(nodes, [5], 5, double=np.array(0.3))


def test_a_cast_is_read_only_if_it_keeps_the_values():
    assert_agrees_with_onnxruntime(casting(TensorProto.DOUBLE), [5])
    for to in (TensorProto.INT64, TensorProto.FLOAT16, TensorProto.BOOL):
        with pytest.raises(JobError, match=r"Cast .*rounds"):
            assert_agrees_with_onnxruntime(casting(to), [5])


def padded(operator, auto_pad, sides, kernel, stride, **options):
    """A network with one such window, after a convolution that changes nothing if the window is a pooling."""
    window = {"auto_pad": auto_pad, "kernel_shape": [kernel] * len(sides), "strides": [stride] * len(sides), **options}
    if operator == "Conv":
        nodes = [helper.make_node("Conv", ["x", "w"], ["h"], **window)]
        weight = RANDOM.normal(size=(1, 1, *window["kernel_shape"]))
    else:
        nodes = [helper.make_node("Conv", ["x", "w"], ["c"]), helper.make_node(operator, ["c"], ["h"], **window)]
        weight = -np.ones((1, 1, *[1] * len(sides)))  # A maximum of negative values shows if padding counts as 0.
    places = [(side - (kernel if auto_pad == "VALID" else 1)) // stride + 1 for side in sides]
    return network(nodes, [1, *sides], int(np.prod(places)), w=weight.astype(np.float32))


@pytest.mark.parametrize(
    ("operator", "options"), [("Conv", {}), ("MaxPool", {}), ("AveragePool", {"count_include_pad": 1})]
)
@pytest.mark.parametrize(
    ("auto_pad", "sides", "kernel", "stride"),
    [
        ("VALID", [8, 7], 3, 2),
        ("SAME_UPPER", [8, 7], 3, 1),
        ("SAME_UPPER", [8, 6], 2, 2),
        ("SAME_UPPER", [9], 5, 2),
        ("SAME_LOWER", [8, 7], 3, 2),
    ],
)
def test_automatic_padding_gives_onnxruntimes_windows(operator, options, auto_pad, sides, kernel, stride):
    assert_agrees_with_onnxruntime(padded(operator, auto_pad, sides, kernel, stride, **options), [1, *sides])


@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER"])
def test_a_stride_that_is_longer_than_its_kernel_needs_no_padding(auto_pad):
    assert_agrees_with_onnxruntime(padded("Conv", auto_pad, [8], 1, 2), [1, 8])


@pytest.mark.parametrize(
    ("window", "message"),
    [
        (("Conv", "SAME_UPPER", [8, 8], 3, 2), "auto_pad=SAME_UPPER pads unevenly"),
        (("Conv", "SAME_LOWER", [8, 8], 2, 1), "auto_pad=SAME_LOWER pads unevenly"),
        (("MaxPool", "SAME_UPPER", [8, 8], 1, 4), "auto_pad=SAME_UPPER pads unevenly"),
        (("AveragePool", "SAME_UPPER", [8, 8], 3, 1), "padding that does not count"),
    ],
)
def test_automatic_padding_that_no_layer_has_is_refused(window, message):
    with pytest.raises(JobError, match=message):
        assert_agrees_with_onnxruntime(padded(*window), [1, 8, 8])
