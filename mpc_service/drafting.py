"""A job's first text, from a data set's published schemas and a few choices."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from mpc_service.contract.errors import InputError
from mpc_service.contract.levels import fold, is_number, level_key, level_order
from mpc_service.contract.parsing import near
from mpc_service.contract.schema import Column
from mpc_service.views import Dataset

_ROWS_FOR_EACH_INPUT = 30  # With fewer, a logistic regression often has no finite fit.
_ENCODERS = {"text": "minilm", "image": "dinov2"}


class Choices(NamedTuple):
    label: str
    kind: str | None = None
    features: list[str] | None = None
    epsilon: float | None = None


class Drafter:
    def __init__(self, dataset: Dataset) -> None:
        self._dataset, self._schemas = dataset, list(dataset.parties.values())
        found: dict[str, tuple[str, list[Column]]] = {}
        for name, column in (item for schema in self._schemas for item in schema.columns.items()):
            found.setdefault(fold(name), (name, []))[1].append(column)
        common = {name: own for name, own in found.values() if len(own) == len(self._schemas)}
        ids = [name for name, own in common.items() if _type(own) == "id"]
        # Owners who have little but an ID in common hold different columns of the same people.
        self.key = (
            ids[0]
            if ids and len(self._schemas) > 1 and 2 * (len(common) - len(ids)) < len(found) - len(common)
            else None
        )
        self._columns = {name: own for name, own in found.values() if len(own) == 1} if self.key else common

    @property
    def labels(self) -> list[str]:
        """The columns that can be learnt, with those of two values first."""
        fitting = [name for name, own in self._columns.items() if _type(own) in ("number", "category")]
        return sorted(fitting, key=lambda name: len(_values(self._columns[name])) != 2)

    @property
    def features(self) -> list[str]:
        return [
            name for name, own in self._columns.items() if _type(own) in ("number", "category", "array", *_ENCODERS)
        ]

    def usual_features(self, label: str) -> list[str]:
        """Texts and images only if there is nothing else, since a text is often a name."""
        others = [name for name in self.features if fold(name) != fold(label)]
        return [name for name in others if _type(self._columns[name]) not in _ENCODERS] or others

    def text(self, choices: Choices) -> str:
        return "".join(f"{line}\n" for line in self._lines(choices))

    def _lines(self, choices: Choices) -> Iterator[str]:
        label = self._label(self._find(choices.label, self.labels, "learnt"), choices.kind)
        names = self.usual_features(choices.label) if choices.features is None else choices.features
        features = {
            self._find(name, self.features, "learnt from"): None for name in names if fold(name) != fold(choices.label)
        }
        budgets = [schema.budget for schema in self._schemas if schema.budget]
        unit = next((budget.unit for budget in budgets if budget.unit), None)
        limits = [budget.epsilon for budget in budgets if budget.epsilon]
        epsilon = choices.epsilon or (limits and min(1, min(limits) / 2))
        features = {name: None for name in features if fold(name) != fold(unit or "")}
        kind = choices.kind or ("linear" if label["type"] == "number" else "logistic")

        yield from ("task: train", "data:", f"  dataset: {_yaml(self._dataset.name)}")
        if self.key:
            yield from ("  split: columns", f"  id: {_yaml(self.key)}")
        yield from (f"  label: {_yaml(label)}", "  holdout: 0.2  # Kept for the metrics.")
        yield "  features:" if features else "  features: {}"
        for name in features:
            own = _type(self._columns[name])
            spec = {"type": own} | ({"encoder": _ENCODERS[own]} if own in _ENCODERS else {})
            yield f"    {_yaml(name)}: {_yaml(spec)}"
        yield from ("model:", f"  kind: {_yaml(kind)}")
        if kind == "logistic" and not epsilon and self._rows < _ROWS_FOR_EACH_INPUT * sum(map(self._inputs, features)):
            yield "  l2: 1  # Rows are few; 0 has no penalty."
        if epsilon:
            yield f"privacy: {_yaml({'epsilon': epsilon} | ({'unit': unit} if unit else {}))}"

    def _find(self, name: str, among: list[str], use: str) -> str:
        if found := next((own for own in among if fold(own) == fold(name)), None):
            return found
        hint = near(name, among) or f"; choose from {', '.join(among[:30]) or 'none'}"
        raise InputError(f"{self._dataset.name!r} has no column {name!r} that can be {use}{hint}.")

    def _label(self, name: str, kind: str | None) -> dict[str, Any]:
        values = _values(columns := self._columns[name])
        if _type(columns) == "number" and (kind in ("linear", "poisson") or (len(values) != 2 and kind != "logistic")):
            return {"column": name, "type": "number"}
        if len(values) != 2:
            return {"column": name, "type": "category"}
        negative, positive = (json.loads(level_key(value)) if is_number(value) else value for value in values)
        return {"column": name, "type": "binary", "negative": [negative], "positive": [positive]}

    @property
    def _rows(self) -> int:
        sizes = [schema.rows for schema in self._schemas]
        return min(sizes) if self.key else sum(sizes)

    def _inputs(self, name: str) -> int:
        return max(1, len(_values(own)) - 1) if _type(own := self._columns[name]) == "category" else 1


def _type(columns: list[Column]) -> str | None:
    """That on which the parties agree."""
    types = {column.type for column in columns} - {"empty"}
    return types.pop() if len(types) == 1 else None


def _values(columns: list[Column]) -> list[str]:
    if any(column.type == "number" and (column.other or not column.values) for column in columns):
        return []
    return sorted({level_key(value): value for own in columns for value in own.values or []}.values(), key=level_order)


def _yaml(value: Any) -> str:
    """On one line. JSON's quoting is YAML's too."""
    if isinstance(value, dict):
        return f"{{{', '.join(f'{key}: {_yaml(item)}' for key, item in value.items())}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_yaml, value))}]"
    if isinstance(value, str) and re.fullmatch(r"(?!(?i:true|false|null|yes|no|on|off)$)[A-Za-z][\w.-]*", value):
        return value
    return json.dumps(value, ensure_ascii=not str(value).isprintable())
