"""The trained model as an ONNX graph that takes the raw columns. docs/jobs.md lists its inputs and outputs."""

import math
import re

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper

from mpc_service.contract.job.declarations import CategoryLabel
from mpc_service.contract.job.design import bin_edges
from mpc_service.contract.job.resolved import EncodedFeature, ResolvedArray, ResolvedCategory, ResolvedNumber
from mpc_service.contract.levels import is_number
from mpc_service.contract.models.cards import Card, Opened
from mpc_service.contract.models.onnx.export_expressions import ExpressionGraph
from mpc_service.contract.models.onnx.export_layers import Graph
from mpc_service.contract.models.onnx.matching import Form, is_any, is_missing
from mpc_service.contract.models.scaling import raw_scaling, unused_levels


class InputGraph(Graph):
    """A graph that takes the raw columns to a model's inputs in raw units. It needs none of the model's values."""

    def __init__(self, card: Card, is_unused: NDArray[np.bool_]) -> None:
        """`is_unused` flags the groups that are levels which no training row had. Their columns are then imputed."""
        super().__init__()
        self.card = card
        design = card.design
        with_missing_level = {
            group.column
            for group, is_spare in zip(design.features, is_unused, strict=True)
            if group.kind == "missing" and not is_spare
        }
        features = card.job.encoded_features
        expressions = ExpressionGraph(self, card.job)
        self._columns = [
            _column(self, expressions, name, features[name], name in with_missing_level, card)
            for name in dict.fromkeys(group.column for group in design.main_effects)
        ]
        self.raw = self("Concat", *self._columns, axis=1)
        if design.factor_columns.size:
            left, right = (self("Gather", self.raw, side, axis=1) for side in design.factor_columns)
            self.raw = self("Concat", self.raw, self("Mul", left, right), axis=1)

    def serialised(self, describes_columns: bool) -> bytes:
        """The ONNX file. With `describes_columns`, its metadata has the columns as the job declared them."""
        model = self.model(self.card.id.replace("model-", "job-"))
        if describes_columns:
            keys = {"features", "label", "missing", "verbatim", "derive", "operands"}
            if self.card.format >= 3:
                keys |= {"exposure", "offset"}
            columns = self.card.job.data.model_dump_json(include=keys, exclude_none=True)
            helper.set_model_props(model, {"data": columns})
        return bytes(model.SerializeToString())


def input_model(card: Card) -> bytes:
    """Write the ONNX file by which a caller of an endpoint prepares its rows just as the exported model would."""
    graph = InputGraph(card, np.zeros(len(card.design.features), bool))
    graph.output("inputs", graph.raw, TensorProto.DOUBLE, [card.design.inputs])
    return graph.serialised(describes_columns=True)


class ModelGraph(InputGraph):
    """A graph that goes on to standardise the inputs. A model kind adds its scores and outputs."""

    def __init__(self, card: Card, opened: Opened) -> None:
        super().__init__(card, unused_levels(card, opened))
        self.opened = opened
        self.centres, self.inverse_scales = raw_scaling(card, opened)
        design = card.design
        centred = self("Sub", self.raw, self.centres[design.input_groups])
        self._scaled = self("Mul", centred, self.inverse_scales[design.input_groups])

    def standardised_inputs(self, if_missing: np.ndarray) -> str:
        """The model's inputs, with `if_missing` in place of each missing value."""
        return self("Where", self("IsNaN", self.raw), if_missing, self._scaled)

    def with_offset(self, scores: str) -> str:
        """Add the centred logarithm of the exposure to the scores, if the model has an exposure."""
        if not self.card.job.data.exposure:
            return scores
        return self("Add", scores, self("Sub", self._columns[0], self.centres[:1]))

    def output_value(self, value: str) -> None:
        """Give one number for each row."""
        self.output("value", self("Reshape", value, np.array([-1])), TensorProto.DOUBLE, [])

    def output_classes(self, logits: str, width: int) -> None:
        """Give each row's most likely class and all probabilities. If the logits lack the first class, it scores 0."""
        classes = self.card.design.classes
        if width < classes:
            logits = self("Pad", logits, np.array([0, 1, 0, 0]))
        names = self.card.class_labels
        data = self.card.job.data
        are_codes = isinstance(data.label, CategoryLabel) and data.is_verbatim(data.label.column)
        are_integers = not are_codes and all(re.fullmatch("-?[0-9]{1,18}", name) for name in names)
        labels = np.array([int(name) for name in names]) if are_integers else np.array(names, object)
        chosen = self("Gather", labels, self("ArgMax", logits, axis=1, keepdims=0))
        self.output("label", chosen, TensorProto.INT64 if are_integers else TensorProto.STRING, [])
        self.output("probabilities", self("Softmax", logits, axis=1), TensorProto.DOUBLE, [classes])


def _column(
    graph: Graph, expressions: ExpressionGraph, name: str, feature: EncodedFeature, has_missing_level: bool, card: Card
) -> str:
    """Add a column's inputs to the model, in raw units, with NaN where the pooled mean is to be imputed."""
    data = card.job.data
    if isinstance(feature, ResolvedCategory):
        return _levels(graph, expressions, name, feature, has_missing_level, card)
    if isinstance(feature, ResolvedArray):
        shape = feature.shape
        values = graph.as_double(graph.input(name, TensorProto.FLOAT, shape), math.prod(shape))
        missing = graph("IsNaN", values)
    else:
        if expressions.provides(name):
            values = expressions.numbers(name)
        else:
            values = graph.as_double(graph.input(name, TensorProto.DOUBLE, []), 1)
        missing = is_missing(graph, values, data.missing_codes(name), "number")
    low, high = (np.array(end, np.float64) for end in feature.range)
    values = graph("Clip", values, low, high)
    if isinstance(feature, ResolvedNumber) and feature.bins:
        starts = np.array(bin_edges(feature)[1:-1])
        reaches_start = graph("GreaterOrEqual", values, starts)
        is_below_stop = graph("Less", values, np.append(starts, np.inf)[1:])
        inside = graph("And", reaches_start, is_below_stop)
        matches = [graph("And", inside, graph("Not", missing))] if len(starts) else []
        return _indicators(graph, matches, missing, has_missing_level, card)
    if isinstance(feature, ResolvedNumber) and feature.transform:
        values = graph("Log", values)
    return graph("Where", missing, np.full(1, np.nan), values)


def _levels(
    graph: Graph,
    expressions: ExpressionGraph,
    name: str,
    feature: ResolvedCategory,
    has_missing_level: bool,
    card: Card,
) -> str:
    """Add the indicators of a category. Its input is text unless all of its values are numbers and no codes."""
    values = feature.values
    form: Form = "number" if all(map(is_number, values)) else "text"
    if card.job.data.is_verbatim(name):
        form = "code"
    if expressions.provides(name):
        source, form = expressions.column(name)
    else:
        source = graph.input(name, TensorProto.DOUBLE if form == "number" else TensorProto.STRING, [])
        source = graph("Reshape", source, np.array([-1, 1]))
    matches = [is_any(graph, source, [value], form) for value in values]
    unknown = graph("Not", is_any(graph, source, values, form))
    if feature.other:
        missing = is_missing(graph, source, card.job.data.missing_codes(name), form)
        matches.append(graph("And", unknown, graph("Not", missing)))
        unknown = graph("And", unknown, missing)
    return _indicators(graph, matches[1:], unknown, has_missing_level, card)


def _indicators(graph: Graph, matches: list[str], unknown: str, has_missing_level: bool, card: Card) -> str:
    """Join a column's indicators. If no training row was missing, an unknown value is imputed with their means."""
    if card.job.data.incomplete == "impute":
        matches = [*matches, unknown]
    indicators = graph("Cast", graph("Concat", *matches, axis=1), to=TensorProto.DOUBLE)
    return indicators if has_missing_level else graph("Where", unknown, np.full(1, np.nan), indicators)
