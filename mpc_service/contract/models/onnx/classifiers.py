"""Takes the head off a classifier's graph, as skl2onnx writes it, so that a chain of layers is left.

Such a graph has two outputs. The first is the name of the most likely class, and the second has the probabilities of
all classes. The head is the nodes that only pick that name or rearrange those probabilities. A stored model does both
by itself, so all that is kept of the head is the classes' names.
"""

from typing import Any, NoReturn

import numpy as np
import onnx

from mpc_service.contract.levels import Level
from mpc_service.contract.models.onnx.nodes import options_of, refuse, values_of

HEAD_OPERATORS = {"Abs", "ArgMax", "ArrayFeatureExtractor", "Normalizer", "ReduceSum", "ZipMap"}


def remove_head(graph: onnx.GraphProto) -> list[Level]:
    """Leave the graph with the one output of its last softmax or sigmoid, and return the classes in their order."""
    label, probabilities = (value.name for value in graph.output)
    head = _Head(graph)
    output = head.follow_probabilities(probabilities)
    classes = head.follow_label(label)
    for position in sorted(head.positions, reverse=True):
        del graph.node[position]
    del graph.output[1]
    graph.output[0].name = output
    return classes


class _Head:
    """Walks back from the outputs, and notes the position of each node that it passes."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.positions: set[int] = set()
        self._nodes = graph.node
        self._position_of = {name: position for position, node in enumerate(graph.node) for name in node.output}
        self._constants = {tensor.name: tensor for tensor in graph.initializer}
        self._rankings: set[str] = set()  # The values whose largest entry in a row is at the most likely class.

    def follow_probabilities(self, name: str) -> str:
        """Return the name of the values that the layers end in."""
        for _ in self._nodes:  # A damaged graph may have a cycle.
            self._rankings.add(name)
            node = self._maker(name)
            if not self._keeps_probabilities(node):
                break
            self.positions.add(self._position_of[name])
            name = node.input[-1] if node.op_type == "Concat" else node.input[0]
        if node.op_type in ("Sigmoid", "Softmax"):
            self._rankings.add(node.input[0])
        elif node.op_type != "LinearClassifier":
            _refuse_head()
        return name

    def follow_label(self, name: str) -> list[Level]:
        """Return the classes, having checked that the label is simply the most likely of them."""
        while node := self._take(name, "Cast", "Identity", "Reshape"):
            name = node.input[0]
        classes: list[Any]
        if (node := self._maker(name)).op_type == "LinearClassifier" and node.output[1] in self._rankings:
            options = options_of(node)
            classes = options.get("classlabels_ints") or [text.decode() for text in options["classlabels_strings"]]
        else:
            lookup = self._take(name, "ArrayFeatureExtractor") or _refuse_head()
            choice = self._take(lookup.input[1], "ArgMax") or _refuse_head()
            if choice.input[0] not in self._rankings or options_of(choice).get("axis") not in (1, -1):
                _refuse_head()
            classes = values_of(self._constants[lookup.input[0]]).reshape(-1).tolist()
        return classes

    def _keeps_probabilities(self, node: onnx.NodeProto) -> bool:
        """Tell whether a node gives the distribution that it takes. The nodes that only serve it are noted here."""
        match node.op_type:
            case "ZipMap" | "Identity":
                return True
            case "Normalizer":
                return options_of(node).get("norm") == b"L1"
            case "Div":  # The same normalisation, written as p / sum(|p|).
                total = self._take(node.input[1], "ReduceSum") or _refuse_head()
                sizes = self._take(total.input[0], "Abs") or _refuse_head()
                axes = self._constant(total.input[1]) if total.input[1:] else options_of(total).get("axes")
                return sizes.input[0] == node.input[0] and axes in ([1], [-1])
            case "Concat":  # Two classes, as [1 - p, p].
                complement, positive = node.input
                difference = self._take(complement, "Sub") or _refuse_head()
                is_complement = self._constant(difference.input[0]) == [1] and difference.input[1] == positive
                return is_complement and options_of(node)["axis"] in (1, -1)
        return False

    def _maker(self, name: str) -> onnx.NodeProto:
        if name not in self._position_of:
            _refuse_head()
        return self._nodes[self._position_of[name]]

    def _take(self, name: str, *operators: str) -> onnx.NodeProto | None:
        """Note and return the node that makes a value, if it is one of these operators and is not yet noted."""
        node = self._maker(name)
        if node.op_type not in operators or self._position_of[name] in self.positions:
            return None
        self.positions.add(self._position_of[name])
        return node

    def _constant(self, name: str) -> list[Any]:
        return np.ravel(values_of(self._constants[name])).tolist() if name in self._constants else []


def _refuse_head() -> NoReturn:
    refuse(
        "its two outputs are not a class and the probabilities from one softmax or sigmoid; export a network with one "
        "output, or a classifier that has predict_proba, without the option raw_scores"
    )
