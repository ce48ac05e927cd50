"""Drafting a job in YAML, from a data set's published schemas and a few choices."""

import json
import re
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

from mpc_service.contract.errors import InputError, required
from mpc_service.contract.job.base_models import USUAL_BASE, USUAL_CHAT_BASE
from mpc_service.contract.job.parsing import near
from mpc_service.contract.job.schema import Column, Schema, marks_among_numbers, pooled_type
from mpc_service.contract.kinds import KINDS, kinds_for
from mpc_service.contract.levels import Level, fold, is_number, level_key, level_order, verbatim_key
from mpc_service.contract.wire.views import Dataset

_ROWS_FOR_EACH_INPUT = 30  # With fewer, a logistic regression often has no finite fit.
_ENCODERS = {"text": {"encoder": "minilm"}, "image": {"encoder": "dinov2"}}
_CHAT_LABEL = "messages"
_TEXT_LABELS = (_CHAT_LABEL, "completion", "text")
_PLAIN_SCALAR = re.compile(r"(?!(?i:true|false|null|yes|no|on|off)$)[A-Za-z][\w.-]*")  # Needs no quotes in YAML.

_Columns = dict[str, list[Column]]  # For each name, the column as each party that has it publishes it.


class Choices(NamedTuple):
    """What an analyst decides about a draft. The fields are the arguments of `Client.draft`."""

    label: str
    kind: str | None = None
    features: list[str] | None = None
    epsilon: float | None = None
    positive: Level | None = None


class Drafter:
    """Drafts training jobs for one data set.

    Attributes:
        key: The ID column that links the parties' rows if the data set is split vertically, and otherwise None.
    """

    def __init__(self, dataset: Dataset, label: str = "") -> None:
        """Infer from the schemas, and from who holds the `label`, how the data set is split."""
        self._dataset = dataset
        self._schemas = list(dataset.parties.values())
        columns = _columns_by_name(self._schemas)
        shared = {name: copies for name, copies in columns.items() if len(copies) == len(self._schemas)}
        self._names = list(columns)

        self.key = _linking_key(columns, shared, label) if len(self._schemas) > 1 else None
        if self.key:
            self._columns = {name: copies for name, copies in columns.items() if len(copies) == 1}
        else:
            self._columns = shared

    @property
    def labels(self) -> list[str]:
        """The columns that can be a label, with the binary ones first."""
        usable = [name for name, copies in self._columns.items() if _type(copies) in ("number", "category")]
        return sorted(usable, key=lambda name: len(_values(self._columns[name])) != 2)

    @property
    def features(self) -> list[str]:
        """The columns that can be features."""
        types = ("number", "category", "array", *_ENCODERS)
        return [name for name, copies in self._columns.items() if _type(copies) in types]

    @property
    def texts(self) -> list[str]:
        """The columns that a language model can read. Its likeliest labels, by their usual names, come first."""
        usable = [name for name, copies in self._columns.items() if _type(copies) in ("text", "category")]
        return sorted(usable, key=lambda name: (fold(name) not in _TEXT_LABELS, _type(self._columns[name]) != "text"))

    def usual_prompt(self, label: str) -> list[str]:
        """Choose a language model's default features: the column that is called prompt, if there is one."""
        return [name for name in self.texts if fold(name) == "prompt" and fold(label) not in ("prompt", _CHAT_LABEL)]

    def usual_features(self, label: str) -> list[str]:
        """Choose the default features: texts and images only if there is nothing else, since a text is often a name.

        A column of numbers that a node would refuse is not among them.
        """
        others = [name for name in self.features if fold(name) != fold(label) and name not in self._unreadable]
        tabular = [name for name in others if _type(self._columns[name]) not in _ENCODERS]
        return tabular or others

    @cached_property
    def _unreadable(self) -> set[str]:
        """The columns of numbers with text or detection limits in them, which an owner has yet to settle."""
        numbers = {name: copies for name, copies in self._columns.items() if _type(copies) == "number"}
        doubts = {name: {kind for column in copies for kind in column.doubts} for name, copies in numbers.items()}
        return {name for name, kinds in doubts.items() if kinds & {"text", "detection_limits"}}

    def text(self, choices: Choices) -> str:
        """Write the job in YAML, with comments."""
        is_language = choices.kind in KINDS and KINDS[choices.kind].is_pretrained
        lines = self._language_lines(choices) if is_language else self._lines(choices)
        return "".join(f"{line}\n" for line in lines)

    def _language_lines(self, choices: Choices) -> Iterator[str]:
        label = self._find(choices.label, self.texts, "learnt as text")
        is_chat = fold(label) == _CHAT_LABEL
        prompts = self.usual_prompt(label) if choices.features is None else choices.features
        features = [self._find(name, self.texts, "a prompt") for name in prompts if fold(name) != fold(label)]

        yield "task: train"
        yield "data:"
        yield f"  dataset: {_yaml(self._dataset.name)}"
        yield f"  label: {_yaml({'column': label, 'type': 'chat' if is_chat else 'text'})}"
        yield "  holdout: 0.05  # Kept for the perplexity."
        if features:
            yield "  features:"
            yield from (f"    {_yaml(name)}: {{type: text}}" for name in features)
        yield "model:"
        yield f"  kind: {choices.kind}"
        yield f"  base: {USUAL_CHAT_BASE if is_chat else USUAL_BASE}"
        if privacy := self.privacy(choices.epsilon):
            yield f"privacy: {_yaml(privacy)}"

    def _lines(self, choices: Choices) -> Iterator[str]:
        label = self._label(self._find(choices.label, self.labels, "learnt"), choices)
        features = self._chosen_features(choices)
        privacy = self.privacy(choices.epsilon)
        kind = choices.kind or kinds_for(label["type"])[0].name

        yield "task: train"
        yield "data:"
        yield f"  dataset: {_yaml(self._dataset.name)}"
        if self.key:
            yield "  split: columns"
            yield f"  id: {_yaml(self.key)}"
        yield f"  label: {_yaml(label)}"
        if marks := _marks(self._columns[label["column"]]):
            yield f"  missing: {_yaml(marks)}  # The label has these."
        yield "  holdout: 0.2  # Kept for the metrics."
        yield "  features:" if features else "  features: {}"
        for name in features:
            yield f"    {_yaml(name)}: {self._declaration(name)}"
        left_out = [name for name in self._names if name not in (*features, label["column"], self.key)]
        if left_out:
            yield f"    # Left out: {_yaml(left_out)}"
        if unreadable := [name for name in left_out if name in self._unreadable]:
            yield f"    # An owner has yet to settle the text among the numbers of {_yaml(unreadable)}."

        yield "model:"
        yield f"  kind: {_yaml(kind)}"
        if kind == kinds_for("binary")[0].name and privacy is None and self._has_few_rows(features):
            yield "  l2: 1  # Rows are few; 0 has no penalty."
        if privacy is not None:
            yield f"privacy: {_yaml(privacy)}"

    def _declaration(self, name: str) -> str:
        """Declare a feature with its type, and with the marks that the parties have for a missing value."""
        copies = self._columns[name]
        spec = required(pooled_type(copies))
        spec |= _ENCODERS.get(spec["type"], {})
        if spec["type"] in ("number", "category") and (marks := marks_among_numbers(copies)):
            spec["missing"] = marks
        if spec["type"] == "number" and any("codes" in column.doubts for column in copies):
            return f"{_yaml(spec)}  # If these are codes, write type: category."
        return _yaml(spec)

    def _chosen_features(self, choices: Choices) -> list[str]:
        """Give each feature once, spelt as in the schemas. Neither the label nor the privacy unit is one."""
        asked = self.usual_features(choices.label) if choices.features is None else choices.features
        found = [self._find(name, self.features, "learnt from") for name in asked if fold(name) != fold(choices.label)]
        return [name for name in dict.fromkeys(found) if fold(name) != fold(self._privacy_unit or "")]

    @property
    def _privacy_unit(self) -> str | None:
        return next((schema.budget.unit for schema in self._schemas if schema.budget and schema.budget.unit), None)

    def privacy(self, epsilon: float | None) -> dict[str, Any] | None:
        """Draft the `privacy` section, if the analyst or an owner asks for one.

        If an owner has a budget, the default epsilon is 1 or half the smallest budget, whichever is less.
        """
        budgets = [schema.budget.epsilon for schema in self._schemas if schema.budget and schema.budget.epsilon]
        if epsilon is None and budgets:
            epsilon = min(1, min(budgets) / 2)
        if epsilon is None:
            return None
        if self._privacy_unit:
            return {"epsilon": epsilon, "unit": self._privacy_unit}
        return {"epsilon": epsilon}

    def _find(self, name: str, candidates: list[str], use: str) -> str:
        found = next((candidate for candidate in candidates if fold(candidate) == fold(name)), None)
        if found:
            return found
        hint = near(name, candidates) or f"; choose from {', '.join(candidates[:30]) or 'none'}"
        raise InputError(f"{self._dataset.name!r} has no column {name!r} that can be {use}{hint}.")

    def _label(self, name: str, choices: Choices) -> dict[str, Any]:
        copies = self._columns[name]
        key = _key(copies)
        values = _values(copies)
        if choices.positive is not None and len(values) < 2:
            values = _with_rare_value(copies, choices.positive) or values
        is_binary = len(values) == 2
        if choices.positive is not None:
            positive_key = key(choices.positive)
            if not is_binary or positive_key not in map(key, values):
                rare = ", besides any that are too rare to publish" if any(own.other for own in copies) else ""
                raise InputError(f"positive is one of a label's two values, and {name!r} has {values[:10]}{rare}.")
            values.sort(key=lambda value: key(value) == positive_key)

        label_types = KINDS[choices.kind].label_types if choices.kind in KINDS else ("binary", "number")
        if "survival" in label_types:
            return {"column": name, "type": "survival", "event": "NAME_THE_COLUMN_OF_EVENTS"}
        predicts_number = "number" in label_types and not (is_binary and "binary" in label_types)
        if _type(copies) == "number" and predicts_number:
            return {"column": name, "type": "number"}
        if not is_binary:
            return {"column": name, "type": "category"}
        are_numbers = all(map(is_number, values)) and key is level_key
        negative, positive = (json.loads(key(value)) if are_numbers else value for value in values)
        return {"column": name, "type": "binary", "negative": [negative], "positive": [positive]}

    def _has_few_rows(self, features: list[str]) -> bool:
        sizes = [schema.rows for schema in self._schemas]
        rows = min(sizes) if self.key else sum(sizes)
        inputs = sum(_input_count(self._columns[name]) for name in features)
        return rows < _ROWS_FOR_EACH_INPUT * inputs


def _columns_by_name(schemas: list[Schema]) -> _Columns:
    """Group the parties' columns by name. Names that fold alike go under the first party's spelling."""
    spellings: dict[str, str] = {}
    columns: _Columns = {}
    for schema in schemas:
        for name, column in schema.columns.items():
            first_spelling = spellings.setdefault(fold(name), name)
            columns.setdefault(first_spelling, []).append(column)
    return columns


def _linking_key(columns: _Columns, shared: _Columns, label: str) -> str | None:
    """Find the ID column of a vertical split, in which the owners hold different columns of the same people.

    A split is taken as vertical if one owner alone has the label or, with no label, if they share little but an ID.
    """
    ids = [name for name, copies in shared.items() if _type(copies) == "id"]
    label_copies = next((copies for name, copies in columns.items() if fold(name) == fold(label)), None)
    if label_copies is not None:
        is_vertical = len(label_copies) == 1
    else:
        is_vertical = 2 * (len(shared) - len(ids)) < len(columns) - len(shared)
    return ids[0] if ids and is_vertical else None


def _type(copies: list[Column]) -> str | None:
    return (pooled_type(copies) or {}).get("type")


def _input_count(copies: list[Column]) -> int:
    """Count the model's inputs that a column gives: a category has one for each level but the reference."""
    if _type(copies) == "category":
        return max(1, len(_values(copies)) - 1)
    return 1


def _values(copies: list[Column]) -> list[str]:
    """List a column's distinct values in order, or none for a number that can have more than those published."""
    numbers = [column for column in copies if column.type == "number"]
    if any(column.other or not column.values for column in numbers):
        # A rare 1 beside 0 is not published, and shows only in the range.
        is_indicator = all(column.values and column.range == (0, 1) for column in numbers)
        return ["0", "1"] if is_indicator else []
    return _published_values(copies)


def _published_values(copies: list[Column]) -> list[str]:
    """List the values that any party publishes, in order and without the marks for a missing value."""
    key_of = _key(copies)
    distinct = {key_of(value): value for column in copies for value in column.values or []}
    marks = set(map(level_key, _marks(copies)))
    return sorted((value for key, value in distinct.items() if key not in marks), key=level_order)


def _key(copies: list[Column]) -> Callable[[Level], str]:
    return verbatim_key if all(column.verbatim for column in copies) else level_key


def _with_rare_value(copies: list[Column], value: Level) -> list[str]:
    """List a label's two values, if one is published and the other may be this one, too rare at every party."""
    published = _published_values(copies)
    may_be_rare = any(column.other for column in copies) and level_key(value) not in map(level_key, published)
    return [*published, str(value)] if len(published) == 1 and may_be_rare else []


def _marks(copies: list[Column]) -> list[str]:
    """List the marks for a missing value, such as `?`, that any party has in a column."""
    return list(dict.fromkeys(mark for column in copies for mark in column.missing))


def _yaml(value: Any) -> str:
    """Write a value as YAML on one line. JSON's quoting is YAML's too."""
    if isinstance(value, dict):
        pairs = [f"{key}: {_yaml(item)}" for key, item in value.items()]
        return "{" + ", ".join(pairs) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_yaml, value)) + "]"
    if isinstance(value, str) and _PLAIN_SCALAR.fullmatch(value):
        return value
    return json.dumps(value, ensure_ascii=not str(value).isprintable())
