"""Works out each column's conversion from `--map` and from the options that are short for its keys, and applies it."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray
from pydantic import ValidationError

from mpc_service.common.reading.cells import Cells
from mpc_service.common.reading.codes import holds_codes, keeps_codes
from mpc_service.common.reading.detection_limits import beyond_limits, substituted
from mpc_service.common.reading.labels import with_labels
from mpc_service.common.reading.settings import Conversion, Settings
from mpc_service.common.reading.source import Source
from mpc_service.contract.errors import DataError, InputError
from mpc_service.contract.job.parsing import near
from mpc_service.contract.levels import fold, is_number, level_key


def conversions_of(
    names: Sequence[str], settings: Settings, skips_absent: bool = False
) -> tuple[dict[str, Conversion], list[str]]:
    """Return the conversion of each of a table's columns, and the columns that the settings name in vain.

    An option overrides `--map`, and one that names a column overrides one that does not.
    """
    plan = _Conversions(names, skips_absent)
    for name, conversion in settings.map.items():
        for column in plan.find(name, "--map"):
            plan.by_column[column] = conversion
    for column, name in plan.pairs(settings.rename, "--rename"):
        plan.change(column, "--rename", name=name)
    for column in plan.find_all(settings.leave_out, "--leave-out"):
        plan.change(column, "--leave-out", leave_out=True)
    for column in plan.find_all(settings.as_is, "--as-is"):
        plan.change(column, "--as-is", as_is=True)
    for column, kind in plan.pairs(settings.type, "--type"):
        plan.change(column, "--type", type=kind)
    for column, code in plan.pairs(settings.missing, "--missing", may_be_for_all=True):
        plan.change(column, "--missing", missing=[*plan.by_column[column].missing, code])
    for column, way in plan.pairs(settings.detection_limits, "--detection-limits", may_be_for_all=True):
        plan.change(column, "--detection-limits", detection_limits=way)
    return plan.by_column, plan.absent


def retyped(names: Sequence[str], before: Settings, after: Settings) -> set[str]:
    """Return the columns to which `after` gives a type that `before` did not, by their folded new names."""
    old, _ = conversions_of(names, before, skips_absent=True)
    new, _ = conversions_of(names, after, skips_absent=True)
    kept = {name: conversion for name, conversion in new.items() if not conversion.leave_out}
    return {fold(own.name or name) for name, own in kept.items() if own.type and own.type != old[name].type}


def with_named_limits(names: Sequence[str], settings: Settings) -> set[str]:
    """Return the new names of the columns for which the owner has named a way for detection limits one by one."""
    named = [value for value in settings.detection_limits if "=" in value]
    conversions, _ = conversions_of(names, settings.model_copy(update={"detection_limits": named}), skips_absent=True)
    return {own.name or name for name, own in conversions.items() if own.detection_limits}


def without_missing(cells: Cells, conversion: Conversion, is_verbatim: bool) -> Cells:
    """Blank the owner's codes for a missing value, which could otherwise sway how the rest of a column is read."""
    return _recoded(cells, dict.fromkeys(conversion.missing, ""), is_verbatim)


def convert(source: Source, name: str) -> None:
    """Apply a column's conversion and its value labels in place."""
    column = source.columns[name]
    conversion = source.conversion(name)
    if not isinstance(column, Cells):
        source.columns[name] = _converted_array(name, column, conversion)
        return
    is_verbatim = name in source.coded
    # Normalising may have given a code the spelling that the owner typed.
    cells = without_missing(column, conversion, is_verbatim)
    if conversion.detection_limits and not is_verbatim and _has_limits(cells, conversion):
        cells = substituted(cells, conversion.detection_limits)
    else:  # The option may be for all columns. The schema reports it for those that it changed.
        source.conversions[name] = conversion.model_copy(update={"detection_limits": None})
    new = with_labels(source, name, cells)
    if conversion.is_scaled:
        numeric = ~np.isnan(cells.numbers) & np.equal(new, np.array(None))
        new[numeric] = [f"{number:.15g}" for number in cells.numbers[numeric] * conversion.times + conversion.plus]
        source.units.pop(name, None)
        is_replaced = ~numeric | cells.among(conversion.codes)
        source.unscaled[name] = cells.respelt(is_replaced, [""] * is_replaced.sum())
    source.columns[name] = converted = _recoded(cells, conversion.codes, is_verbatim, new)
    if holds_codes(converted, conversion):  # The owner may have converted its own terms to codes.
        source.coded.add(name)
    elif is_verbatim and not keeps_codes(converted):
        source.coded.remove(name)


def _has_limits(cells: Cells, conversion: Conversion) -> bool:
    """Bands such as `<30` and `>30` have no plain numbers beside them, and are no limits."""
    has_numbers = not np.isnan(cells.numbers).all()
    is_quantity = conversion.type == "number" or (conversion.type is None and has_numbers)
    return is_quantity and bool(beyond_limits(cells).any())


def _recoded(cells: Cells, codes: dict[str, str], is_verbatim: bool, new: NDArray[Any] | None = None) -> Cells:
    """Replace the values that are in `codes`, and any other spelling that has an entry in `new`.

    A code that is spelt exactly like a value comes first, so that `Aa` and `aa` can be given different meanings.
    """
    if new is None and not codes:
        return cells
    if new is None:
        new = np.full(len(cells.spellings), None, object)
    compared = cells.verbatim() if is_verbatim else cells
    for code, meaning in codes.items():
        new[compared.among([code])] = meaning
    for code, meaning in codes.items():
        new[np.asarray(pc.equal(cells.spellings, code))] = meaning
    is_changing = np.not_equal(new, np.array(None))
    return cells.respelt(is_changing, new[is_changing].tolist()) if is_changing.any() else cells


def _converted_array(name: str, array: NDArray[Any], conversion: Conversion) -> NDArray[Any]:
    if conversion.codes or conversion.type:
        raise DataError(f"column {name!r} holds arrays, which have no codes and no other type; correct the options")
    if codes := [float(level_key(code)) for code in conversion.missing if is_number(code)]:
        array = np.where(np.isin(array, codes), np.nan, array)
    return array * conversion.times + conversion.plus if conversion.is_scaled else array


class _Conversions:
    """The conversions of a table's columns, while they are being put together."""

    def __init__(self, names: Sequence[str], skips_absent: bool) -> None:
        self.by_column = dict.fromkeys(names, Conversion())
        self.absent: list[str] = []
        self._skips_absent = skips_absent

    def find(self, name: str, option: str) -> list[str]:
        """Return the column that an option names, by its name in the file or else by its new one, if there is one."""
        if name in self.by_column:
            return [name]
        own = [column for column in self.by_column if fold(column) == fold(name)]
        renamed = [column for column, given in self.by_column.items() if given.name and fold(given.name) == fold(name)]
        if found := own or renamed:
            return found[:1]
        if not self._skips_absent:
            hint = f"{name!r}{near(name, self.by_column)}"
            raise DataError(f"{option} names a column that the table lacks; correct it", hint)
        self.absent.append(name)
        return []

    def find_all(self, names: list[str], option: str) -> list[str]:
        """Return the columns that a repeatable option names."""
        return [column for name in names for column in self.find(name, option)]

    def pairs(self, values: list[str], option: str, may_be_for_all: bool = False) -> Iterator[tuple[str, str]]:
        """Yield the column and the value of each COLUMN=VALUE, after those of each bare value with every column."""
        for value in values:
            if "=" not in value and not may_be_for_all:
                raise InputError(f"{option} takes COLUMN=VALUE, and {value!r} names no column.")
            if "=" not in value:
                yield from ((column, value) for column in self.by_column)
        for value in values:
            if "=" in value:
                name, rest = self._split(value)
                yield from ((column, rest) for column in self.find(name, option))

    def change(self, column: str, option: str, **keys: Any) -> None:
        """Set some keys of a column's conversion."""
        try:
            self.by_column[column] = Conversion.model_validate(dict(self.by_column[column]) | keys)
        except ValidationError as error:
            raise InputError(f"{option}: {error.errors()[0]['msg']}.") from None

    def _split(self, pair: str) -> tuple[str, str]:
        """Split at the last equals sign that ends a column's name, or else the first. Either side may hold one."""
        known = set(map(fold, self.by_column))
        places = [place for place, letter in enumerate(pair) if letter == "=" and fold(pair[:place]) in known]
        place = max(places, default=pair.index("="))
        return pair[:place], pair[place + 1 :]
