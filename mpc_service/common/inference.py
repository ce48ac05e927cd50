"""Applies an exported model to raw columns on this machine, with an interface like scikit-learn's."""

import json
import os
import warnings
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray

from mpc_service.common.reading.cells import Cells, Flags
from mpc_service.common.resources import usable_cores
from mpc_service.common.runtime import session_of
from mpc_service.contract.errors import InputError, required
from mpc_service.contract.job.data_section import Data
from mpc_service.contract.job.declarations import (
    NO_TERM,
    PARTY,
    BinaryLabel,
    CategoryFeature,
    CategoryLabel,
    EmbeddedFeature,
    Feature,
    NumberFeature,
    SurvivalLabel,
)
from mpc_service.contract.job.parsing import near
from mpc_service.contract.levels import Level, fold, is_number, level_key

if TYPE_CHECKING:
    from mpc_service.common.encoders.embedder import Embedder

Table = Any  # A pandas DataFrame, or a dictionary of columns.

_BATCH_ROWS = 32  # The texts or images that are held in memory at a time.
_LEVELS_NAMED = 10
_FAR = 0.1  # A value is far outside its range if it is beyond it by this part of the range's width.


class InputWarning(UserWarning):
    """A column has values unlike those that the model was trained on, so its codes or its units may be wrong."""


class Predictor:
    """A released model that predicts in the clear, from the content of a job's model.onnx.

    Its methods take a pandas DataFrame or a dictionary of columns. The model's columns are found by name, and others
    are ignored. A text is a string, and an image is a path or an array. A level that the model does not know, or a
    number far outside its range, gives an `InputWarning` that names the column.
    """

    def __init__(self, onnx: bytes, device: str = "cpu") -> None:
        """Load the model. `device` is where the encoders of its texts and images run: `cpu`, `cuda` or `cuda:N`."""
        self.onnx = onnx
        self._device = device
        try:
            self._session = session_of(onnx)
            self._data = Data.model_validate_json(self._session.get_modelmeta().custom_metadata_map["data"])
        except Exception:  # onnxruntime's errors have no base class of their own.
            raise InputError(
                "That is no job's model.onnx, or is too old to describe its columns; then run it with onnxruntime."
            ) from None
        self._embedders: dict[EmbeddedFeature, Embedder] = {}

    @property
    def feature_names_in_(self) -> NDArray[Any]:
        """The names of the columns that the model needs."""
        return np.array([given.name for given in self._session.get_inputs()], object)

    @cached_property
    def classes_(self) -> NDArray[Any]:
        """The classes, in the order of the columns of `predict_proba`.

        If a class of a binary label has several values, the first names it. A model of a number has no such attribute.
        """
        values = [class_values[0] for class_values in self._class_values]
        if self._has_coded_label:
            return np.array(list(map(str, values)), object)
        if all(map(is_number, values)) or set(map(level_key, values)) == {"false", "true"}:
            return np.array([json.loads(level_key(value)) for value in values])
        return np.array(list(map(str, values)), object)

    @property
    def _has_coded_label(self) -> bool:
        return bool(self._data.label and self._data.is_verbatim(self._data.label.column))

    @property
    def _class_values(self) -> list[list[Level]]:
        """For each class, the values of the label that stand for it."""
        label = self._data.label
        if isinstance(label, BinaryLabel):
            return [label.negative, label.positive]
        if isinstance(label, CategoryLabel):
            return [[value] for value in required(label.values)]
        raise AttributeError("This model predicts a number, and has no classes. Use predict().")

    def predict(self, table: Table) -> NDArray[Any]:
        """Return each row's most probable class, or its predicted number, expected count or relative hazard."""
        outputs = self.outputs(table)
        return outputs if outputs.ndim == 1 else np.asarray(self.classes_[outputs.argmax(1)])

    def predict_proba(self, table: Table) -> NDArray[np.float64]:
        """Return the probability of each class, with a row for each of the table's and columns as in `classes_`."""
        return self.outputs(table).reshape(-1, len(self.classes_))

    def score(self, table: Table, labels: ArrayLike) -> float:
        """Return the accuracy for classes, or R squared for a number. `labels` are spelt as the owners' were."""
        outputs = self.outputs(table)
        column = required(self._data.label).column
        if self._data.expression_of(column) and np.asarray(labels).dtype == bool:  # A test gives 1 or 0.
            labels = np.asarray(labels, int)
        cells = cells_of(labels).verbatim() if self._has_coded_label else cells_of(labels)
        if (
            isinstance(self._data.label, SurvivalLabel)
            or len(cells) != len(outputs)
            or cells.missing(self._data.missing_codes(column))[cells.codes].any()
        ):
            raise InputError("Give a label for each row. For a survival model, run a job with task: evaluate.")
        if outputs.ndim == 1:
            truth = cells.numbers[cells.codes]
            return float(1 - np.mean((outputs - truth) ** 2) / truth.var())
        matches = np.array([cells.among(values)[cells.codes] for values in self._class_values])
        return float(matches[outputs.argmax(1), np.arange(len(cells))].mean())

    def outputs(self, table: Table) -> NDArray[np.float64]:
        """Return the model's output: a matrix of the classes' probabilities, or else one number for each row."""
        if not (isinstance(table, Mapping) or hasattr(table, "columns")):
            raise InputError("The model needs the columns' names. Give a DataFrame, or a dictionary of columns.")
        columns: Mapping[str, Any] = {fold(str(name)): table[name] for name in table}
        if NO_TERM in (self._data.features or {}):  # Such a model reads this only to count the rows.
            columns = {PARTY: [""] * max(map(len, columns.values()), default=0), **columns}
        feed = {}
        for given in self._session.get_inputs():
            if fold(given.name) not in columns:
                raise InputError(f"The table has no column {given.name!r}{near(given.name, columns)}. Add it.")
            feed[given.name] = self._column(given, columns[fold(given.name)])
        lengths = {len(column) for column in feed.values()}
        if len(lengths) > 1 or min(lengths) == 0:
            raise InputError("The columns are empty, or differ in length. Give each a value for every row.")
        return np.asarray(self._session.run(None, feed)[-1])

    def _column(self, given: Any, values: Any) -> NDArray[Any]:
        """Convert a column to the type and shape of the graph's input `given`."""
        name = given.name
        if isinstance(values, str) or not hasattr(values, "__len__") or hasattr(values, "columns"):
            raise InputError(f"{name!r} must be one column, with a value for each row. Give a list, or a Series.")
        features = self._data.features or {}
        feature = next((feature for key, feature in features.items() if fold(key) == fold(name)), None)
        if isinstance(feature, EmbeddedFeature):
            return self._embedded(name, feature, values)
        if given.type == "tensor(float)":
            try:
                arrays = np.array(list(values), np.float32).reshape(len(values), *given.shape[1:])
            except ValueError:
                raise InputError(f"{name!r} must have an array of shape {given.shape[1:]} in each row.") from None
            _warn_of_far_values(name, feature, arrays)
            return arrays
        if isinstance(feature, NumberFeature) and not self._data.missing_codes(name) and _are_plain_numbers(values):
            numbers = np.asarray(values, np.float64)  # Reading them as cells would be a third of a secret score's time.
            _warn_of_far_values(name, feature, numbers)
            return numbers
        cells = cells_of(values)
        if self._data.is_verbatim(name):
            cells = cells.verbatim()
            _warn_of_lost_zeros(name, values)
        is_missing = cells.missing(self._data.missing_codes(name))
        if isinstance(feature, CategoryFeature):
            _warn_of_unknown_levels(name, feature, cells, is_missing)
        elif levels := self._data.operand(name).values:  # A category that is only a factor of an interaction.
            _warn_of_unknown_levels(name, CategoryFeature(type="category", values=levels), cells, is_missing)
        else:
            _warn_of_far_values(
                name, feature or self._as_feature(name), np.where(is_missing, np.nan, cells.numbers)[cells.codes]
            )
        self._check_operand(name, cells, is_missing)
        if given.type == "tensor(string)":
            return np.array(cells.spellings.to_pylist(), object)[cells.codes]
        is_text = np.isnan(cells.numbers) & ~is_missing
        if is_text.any() and not isinstance(feature, CategoryFeature):
            row = is_text[cells.codes].argmax()
            raise InputError(f"{name!r} holds text where numbers are expected, first in row {row}. Correct that.")
        numbers = np.where(is_text, np.inf, cells.numbers)  # No category lists infinity, so a text counts as unlisted.
        return np.asarray(numbers[cells.codes])

    def _check_operand(self, name: str, cells: Cells, is_missing: Flags) -> None:
        """Refuse a text where one of the model's expressions needs a number or a date."""
        steps = [step for expression in self._data.expressions for step in expression.steps]
        for operation in {step.operation for step in steps if fold(step.column) == fold(name)} & {"number", "date"}:
            is_text = (np.isnan(cells.days if operation == "date" else cells.numbers) & ~is_missing)[cells.codes]
            if is_text.any():
                wanted = "dates like 2024-01-31" if operation == "date" else "numbers"
                raise InputError(
                    f"{name!r} holds text where {wanted} are expected, first in row {is_text.argmax()}. Correct that."
                )

    def _as_feature(self, name: str) -> NumberFeature:
        """Declare the column as a feature, if it is the model's exposure or offset, or an expression reads it."""
        for role, given in self._data.numbers_by_role.items():
            if fold(given.column) == fold(name):
                return NumberFeature(type="number", range=given.range, transform="log" if role == "exposure" else None)
        return NumberFeature(type="number", range=self._data.operand(name).range)

    def _embedded(self, name: str, feature: EmbeddedFeature, values: Any) -> NDArray[np.float32]:
        """Embed a column of texts or images. A missing one gives NaN, and a matrix of vectors is taken as it is."""
        if isinstance(values, np.ndarray) and values.shape[1:] == (feature.width,):
            return values.astype(np.float32)
        from mpc_service.common.encoders.embedder import Embedder
        from mpc_service.common.encoders.pictures import PictureError, read_picture

        def load(value: Any) -> Any:
            """Return a value as the encoder takes it, or None if it is missing."""
            if feature.type == "image" and isinstance(value, np.ndarray | list):
                return np.asarray(value)
            cells = cells_of([value])
            if cells.missing(self._data.missing)[0]:
                return None
            text = cells.spellings[0].as_py()
            return text if feature.type == "text" else read_picture(Path(text))

        if feature not in self._embedders:
            self._embedders[feature] = Embedder(feature, usable_cores(), self._device)
        values = list(values)
        vectors = np.full((len(values), required(feature.width)), np.nan, np.float32)
        for start in range(0, len(values), _BATCH_ROWS):
            rows = range(start, min(len(values), start + _BATCH_ROWS))
            try:
                loaded = {row: load(values[row]) for row in rows}
                items = {row: item for row, item in loaded.items() if item is not None}
                vectors[list(items)] = self._embedders[feature](list(items.values()))
            except PictureError as error:
                raise InputError(f"An image in {name!r}, rows {rows[0]} to {rows[-1]}, {error}. Fix that.") from None
        return vectors


def load_model(path: str | os.PathLike[str]) -> Any:
    """Load a model that a job has released, to use on this machine.

    Args:
        path: A `model.onnx`, or a language model's folder `adapter`.

    Returns:
        A `Predictor` or, for a language model, a `TextGenerator`. That needs the extra `language`.
    """
    if Path(path).is_dir():
        from mpc_service.common.language.model import load_adapter

        return load_adapter(Path(path))
    return Predictor(Path(path).read_bytes())


def _are_plain_numbers(values: Any) -> bool:
    return all(type(value) in (int, float, np.int64, np.float64) and abs(value) < 2**53 for value in values)


def _warn_of_unknown_levels(name: str, feature: CategoryFeature, cells: Cells, is_missing: Flags) -> None:
    levels = required(feature.values)
    is_unknown = (~cells.among(levels) & ~is_missing)[cells.codes]
    if is_unknown.any():
        listed = ", ".join(map(repr, levels[:_LEVELS_NAMED])) + (" and more" if len(levels) > _LEVELS_NAMED else "")
        _warn(
            f"{name!r} has a level that the model does not know in {is_unknown.sum():,} of {len(cells):,} rows, first "
            f"in row {is_unknown.argmax()}. Those count as {'(other)' if feature.other else 'missing'}. The model's "
            f"levels are {listed}."
        )


def _warn_of_lost_zeros(name: str, values: Any) -> None:
    if np.asarray(values).dtype.kind in "iuf":
        _warn(f"{name!r} holds codes, and as numbers they have lost any zeros, as in 0389. Read the column as text.")


def _warn_of_far_values(name: str, feature: Feature | None, values: NDArray[Any]) -> None:
    bounds = getattr(feature, "range", None)
    if not bounds:
        return
    low, high = bounds
    margin = _FAR * (high - low)
    is_far = (values < low - margin) | (values > high + margin)
    if getattr(feature, "transform", None):  # Near the bottom of the range, a small step is a large one in logarithms.
        is_far |= values < low * (low / high) ** _FAR
    if is_far.any():
        _warn(
            f"{name!r} has {is_far.sum():,} of {is_far.size:,} values far outside the model's range, {low:g} to "
            f"{high:g}, first in row {np.argwhere(is_far)[0, 0]}. They are clamped to it. Check the column's units."
        )


def _warn(message: str) -> None:
    warnings.warn(message, InputWarning, stacklevel=1)


def cells_of(values: Any) -> Cells:
    """Encode a list, an array or a Series in the way that an owner's column is, so that its values match alike."""
    try:
        array = pa.chunked_array(values if isinstance(values, pa.Array) else pa.array(values, from_pandas=True))
    except pa.ArrowException:  # Numbers and texts together, or paths.
        import pandas as pd

        array = pa.chunked_array(pa.array(pd.Series(values, dtype=object).astype("string")))
    if pa.types.is_nested(array.type):
        raise InputError("A column holds lists where the model takes single values. Give one value for each row.")
    if pa.types.is_dictionary(array.type) or pa.types.is_null(array.type):
        array = array.cast(pa.large_string())
    return Cells.of(array.combine_chunks(), np.arange(len(array)))
