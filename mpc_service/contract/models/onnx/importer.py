"""A network from ONNX as a stored model, with the scaling of its raw columns folded into its weights."""

import math

import numpy as np

from mpc_service.contract.errors import JobError
from mpc_service.contract.job.design import SPAN, Design
from mpc_service.contract.job.resolved import ResolvedJob
from mpc_service.contract.levels import Level, level_key
from mpc_service.contract.models.cards import Card, Opened, encoded, network_layout
from mpc_service.contract.models.layers import Conv, Dense, Net, Pool, check_fit
from mpc_service.contract.models.onnx.chains import Chain

_LARGEST_WEIGHT = 1024  # Rounding an input then moves a sum by less than 0.001.
_SMALLEST_WEIGHT = 2.0**-8
_LARGEST_VALUE = 2.0**21


def card_and_words(chain: Chain, job: ResolvedJob, model_id: str) -> tuple[Card, bytes]:
    """Convert a network for the job's columns to a card, which has no holders yet, and its values as ring words."""
    design = Design.of(job)
    net = chain.net()
    check_fit(net, design)
    if design.label and (chain.gives_probabilities or not isinstance(net.layers[-1], Dense)):
        raise JobError(("model.file", "a network for a number must end in a dense layer"))
    with np.errstate(all="ignore"):
        values = _values(chain, design)
        if design.label:
            net = _rescale_last_layer(net, values)
        _check_range(net, design, values)
    card = Card(id=model_id, job=job, net=net)
    return card, encoded(network_layout(card), values)


def _values(chain: Chain, design: Design) -> Opened:
    """Rescale the first and last layers, so that an input is its encoded value over SPAN, and so is a numeric label."""
    weights = list(chain.weights)
    if chain.classes:
        weights[-1] = _in_label_order(*weights[-1], _class_order(chain.classes, design))
    means = np.zeros(len(design.groups))
    origins = np.array([group.origin for group in design.features])[design.input_groups]
    spans = np.array([group.unit * SPAN for group in design.features])[design.input_groups]
    weight, bias = weights[0]
    if weight.ndim == 2:
        weights[0] = weight * spans, bias + weight @ origins
    else:
        means[0] = design.features[0].encoded(chain.centre)
        if len(design.features) > 1 or not abs(means[0]) <= 4 * SPAN:
            raise JobError(("data.features", "a first convolution takes one array, with a range near its padding"))
        weights[0] = weight * spans[0], bias
    if label := design.label:
        weight, bias = weights[-1]
        label_span = label.unit * SPAN
        weights[-1] = weight / label_span, (bias - label.origin) / label_span
    values = {"means": means, "gains": np.full(len(means), 1 / SPAN)}
    for number, (weight, bias) in enumerate(weights):
        values |= {f"weight:{number}": weight, f"bias:{number}": bias}
    return values


def _class_order(classes: list[Level], design: Design) -> list[int]:
    """Return, for each class of the job's label, its position among the classes that the file names."""
    keys = [level_key(name) for name in classes]
    matches = [
        [position for position, key in enumerate(keys) if key in set(map(level_key, values))]
        for values in design.class_values
    ]
    if len(classes) == design.classes:
        if all(len(positions) == 1 for positions in matches):
            return [position for (position,) in matches]
        if not any(matches) and classes == list(range(len(classes))):  # The label was numbered before training.
            return list(range(len(classes)))
    # The classes are not quoted, since they come from a file that may be a party's secret.
    raise JobError(("data.label", "its values are not the classes that the network was trained on; list those"))


def _in_label_order(weight: np.ndarray, bias: np.ndarray, order: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """Reorder the last layer's scores. A single score is the second class's logit, so a swap changes its sign."""
    if len(bias) > 1:
        return weight[order], bias[order]
    return (weight, bias) if order == [0, 1] else (-weight, -bias)


def _rescale_last_layer(net: Net, values: Opened) -> Net:
    """Keep the precision of last weights that a label's wide range has left tiny.

    They are enlarged in `values`, and the returned network has one more layer, which undoes that.
    """
    last = len(net.weights) - 1
    largest = np.abs(values[f"weight:{last}"]).max()
    if not 0 < largest < _SMALLEST_WEIGHT:
        return net
    if largest < _SMALLEST_WEIGHT * 2.0**-20:
        raise JobError(("data.label.range", "this is too wide for the network's last weights; narrow it"))
    bias = values[f"bias:{last}"]
    factor = max(2.0**-20, 2.0 ** math.ceil(math.log2(largest)))
    values |= {f"weight:{last}": values[f"weight:{last}"] / factor, f"bias:{last}": bias * 0}
    values |= {f"weight:{last + 1}": np.full((1, 1), factor), f"bias:{last + 1}": bias}
    return Net(inputs=net.inputs, layers=[*net.layers, Dense(units=1)])


def _check_range(net: Net, design: Design, values: Opened) -> None:
    """Propagate a bound on each value's magnitude through the layers, and refuse a network that could overflow."""
    reaches = np.array([group.reach(mean) for group, mean in zip(design.groups, values["means"], strict=True)])
    bounds = reaches[design.input_groups] / SPAN
    number = 0
    for layer, shape in zip(net.layers, net.shapes[1:], strict=True):
        largest_weight = 0
        summed = 1
        if isinstance(layer, Dense | Conv | Pool):
            bounds = bounds.reshape(len(bounds), -1).max(1)
        if isinstance(layer, Dense | Conv):
            weight = np.abs(values[f"weight:{number}"])
            bias = np.abs(values[f"bias:{number}"])
            bounds = weight.reshape(*weight.shape[:2], -1).sum(2) @ bounds + bias
            largest_weight = weight.max()
            number += 1
        elif layer.op in ("tanh", "sigmoid"):
            bounds = np.ones_like(bounds)
        elif layer.op == "average":
            summed = math.prod(layer.kernel)
        if not (bounds.max() * summed < _LARGEST_VALUE and largest_weight < _LARGEST_WEIGHT):
            message = "within the declared ranges its values could overflow; narrow those, or use fewer layers"
            raise JobError(("model.file", message))
        if bounds.size == math.prod(shape):
            bounds = bounds.reshape(shape)
        else:  # There is one bound for each channel.
            bounds = np.broadcast_to(bounds[:, None, None], shape)
