"""A model's derived columns as ONNX nodes, from the raw columns that their expressions read."""

import math

import numpy as np
from onnx import TensorProto

from mpc_service.contract.job.declarations import CategoryFeature
from mpc_service.contract.job.expressions.expression import Expression
from mpc_service.contract.job.expressions.operations import Step, interpret
from mpc_service.contract.job.resolved import ResolvedJob
from mpc_service.contract.levels import NUMBER_PATTERN, Level, fold, is_number
from mpc_service.contract.models.onnx.export_layers import Graph
from mpc_service.contract.models.onnx.matching import Form, escaped, is_any, is_missing

_NAN = np.array(math.nan)
_DATE = r"\s*[0-9]{4}-[0-9]{2}-[0-9]{2}(?:[ T][0-9].*)?\s*"


class ExpressionGraph:
    """Adds a model's derived columns to a graph, and the inputs that they read, each once. All have one column."""

    def __init__(self, graph: Graph, job: ResolvedJob) -> None:
        self._graph = graph
        self._data = job.data
        self._features = {fold(name): feature for name, feature in job.encoded_features.items()}
        expressions = filter(None, map(job.data.expression_of, self._features))
        self._reads = [step for expression in expressions for step in expression.steps if step.column]
        self._added: dict[str, tuple[str, Form]] = {}

    def provides(self, name: str) -> bool:
        """Tell whether a column is derived, or is one that a derived column reads."""
        return bool(self._data.expression_of(name)) or any(fold(step.column) == fold(name) for step in self._reads)

    def column(self, name: str) -> tuple[str, Form]:
        """Give a column that this `provides`, and the form that it has."""
        if fold(name) not in self._added:
            expression = self._data.expression_of(name)
            self._added[fold(name)] = self._derived(expression) if expression else self._input(name)
        return self._added[fold(name)]

    def numbers(self, name: str) -> str:
        """Give a column that this `provides` as numbers, with NaN for a text."""
        source, form = self.column(name)
        if form == "number":
            return source
        is_numeric = self._graph("RegexFullMatch", source, pattern=rf"\s*{NUMBER_PATTERN[1:-1]}\s*")
        numbers = self._graph("Cast", self._graph("Where", is_numeric, source, _text("0")), to=TensorProto.DOUBLE)
        return self._graph("Where", is_numeric, numbers, _NAN)

    def _input(self, name: str) -> tuple[str, Form]:
        """An input is text if any of its uses needs that."""
        steps = [step for step in self._reads if fold(step.column) == fold(name)]
        feature = self._features.get(fold(name))
        levels = [value for step in steps for value in step.values if value not in ("true", "false")]
        if isinstance(feature, CategoryFeature):
            levels += feature.values
        needs_text = any(step.operation in ("date", "startswith") for step in steps) or not all(map(is_number, levels))
        form: Form = "text" if needs_text or self._data.operand(name).type == "text" else "number"
        if self._data.is_verbatim(name):
            form = "code"
        source = self._graph.input(name, TensorProto.DOUBLE if form == "number" else TensorProto.STRING, [])
        return self._graph("Reshape", source, np.array([-1, 1])), form

    def _derived(self, expression: Expression) -> tuple[str, Form]:
        graph = self._graph
        *_, values = interpret(expression.steps, graph, self._read)
        if expression.type != "text":
            return values, "number"
        places = graph("Where", graph("IsNaN", values), np.array(float(len(expression.levels))), values)
        texts = np.array([*expression.levels, ""], object)
        return graph("Gather", texts, graph("Cast", places, to=TensorProto.INT64)), "text"

    def _read(self, step: Step) -> str:
        graph = self._graph
        source, form = self.column(step.column)
        missing = is_missing(graph, source, self._data.missing_codes(step.column), form)
        if step.operation == "blank":
            return self._as_number(missing)
        if step.operation == "among":
            levels: list[Level] = [value for value in step.values if form != "number" or is_number(value)]
            values = self._as_number(is_any(graph, source, levels or [math.nan], form))
        elif step.operation == "startswith":
            prefixes = "|".join(escaped(fold(prefix)) for prefix in step.values)
            values = self._as_number(graph("RegexFullMatch", source, pattern=rf"(?is)\s*(?:{prefixes}).*"))
        else:
            values = self._dates(source) if step.operation == "date" else self.numbers(step.column)
        return graph("Where", missing, _NAN, values)

    def _as_number(self, holds: str) -> str:
        return self._graph("Cast", holds, to=TensorProto.DOUBLE)

    def _dates(self, source: str) -> str:
        """Read ISO dates, with any time after them, as numbers of the form YYYYMMDD."""
        graph = self._graph
        is_date = graph("RegexFullMatch", source, pattern=_DATE)
        dates = graph("Where", is_date, source, _text("0-0-0"))
        for delimiter in ("T", ""):  # The empty one stands for white space.
            dates = graph("Gather", self._split(dates, delimiter), np.array(0), axis=2)
        parts = graph("Cast", self._split(dates, "-"), to=TensorProto.DOUBLE)
        numbers = graph("ReduceSum", graph("Mul", parts, np.array([1e4, 1e2, 1])), np.array([2]), keepdims=0)
        return graph("Where", is_date, numbers, _NAN)

    def _split(self, texts: str, delimiter: str) -> str:
        parts = self._graph("StringSplit", texts, delimiter=delimiter)
        self._graph.nodes[-1].output.append(f"{parts} counts")  # The operator must have its second output.
        return parts


def _text(value: str) -> np.ndarray:
    return np.array(value, object)
