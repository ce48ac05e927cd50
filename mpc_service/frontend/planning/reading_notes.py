"""Tells the analyst how the owners' files were read, wherever that can move the job's answer.

It draws on the published schemas alone, which give the kind of each doubt and no value.
"""

from collections import defaultdict
from collections.abc import Iterator

from mpc_service.contract.job.data_section import Data
from mpc_service.contract.job.declarations import (
    BinaryLabel,
    CategoryFeature,
    NumberFeature,
    NumberLabel,
    SurvivalLabel,
)
from mpc_service.contract.job.schema import Column, DoubtKind, Schema
from mpc_service.contract.levels import fold, is_number, level_key

_LISTED = 12  # The columns that one note names.
_OWNER = "An owner settles that with `data update"
_UNUSABLE = "A node refuses such rows or, under privacy, leaves them out."

# Each note has a place for its columns and their parties.
_NOTES: dict[str, str] = {
    "codes": "Whole numbers that may be codes of categories are used as quantities, in {}. If they are codes, declare "
    f"type: category. {_OWNER} --type`.",
    "id": f"Numbers that may be IDs are used as quantities, in {{}}. If so, leave them out. {_OWNER} --type`.",
    "missing_code": "Numbers that stand apart from the rest, as codes for a missing value do, are used as they are, "
    f"in {{}}. {_OWNER} --missing`.",
    "labels": 'Values that have a label in the file, which may mean "refused" or "unknown", are used as quantities, '
    f"in {{}}. {_OWNER} --missing`.",
    "text": f"There is text among the numbers of {{}}. {_UNUSABLE} {_OWNER} --missing`.",
    "detection_limits": f"There are values beyond a detection limit in {{}}. {_UNUSABLE} {_OWNER} --detection-limits`.",
    "mixed": "Numbers with different units, or with much text among them, are not read as numbers on one scale, in "
    f"{{}}. {_OWNER} --type` or `--map`.",
    "spellings": "Spellings that differ in their leading zeros or letter case count as one value, though they may be "
    f"different codes, in {{}}. {_OWNER} --type`.",
    "merged_cells": f"Rows that a merged cell covers count as missing, in {{}}. {_OWNER} --merged-cells`.",
    "marks": f"There are marks for a missing value that the job does not list, in {{}}. {_UNUSABLE} List them under "
    "data.missing.",
    "limit": "Values beyond a detection limit were set to that limit, in {}.",
    "half": "Values below a detection limit were set to half of it, and those above one to that limit, in {}.",
    "missing": "Values beyond a detection limit count as missing, in {}.",
}


def reading_notes(data: Data, schemas: dict[str, Schema]) -> list[str]:
    """Give one note for each kind of doubt that bears on how the job uses a column, and for units that differ."""
    found: dict[str, list[str]] = defaultdict(list)
    notes = []
    roles = _Roles(data)
    for name in data.columns:
        columns = {party: column for party, schema in schemas.items() if (column := schema.find(name))}
        parties_by_topic = defaultdict(list)
        for party, column in columns.items():
            for topic in roles.topics(name, column):
                parties_by_topic[topic].append(party)
        for topic, parties in parties_by_topic.items():
            marks = [mark for column in columns.values() for mark in roles.unlisted_marks(name, column)]
            listed = f"{' and '.join(dict.fromkeys(marks))} at " if topic == "marks" else "at "
            found[topic].append(f"{name!r} ({listed}{', '.join(parties)})")
        notes += _note_on_units(name, columns)
        notes += _notes_on_codes(data, name, columns)

    for topic, places in found.items():
        more = f" and {len(places) - _LISTED:,} more" if len(places) > _LISTED else ""
        notes.append(_NOTES[topic].format(", ".join(places[:_LISTED]) + more))
    if with_notes := [party for party, schema in schemas.items() if "notes" in schema.doubts]:
        where = ", ".join(with_notes)
        notes.append(f"The last lines of the table at {where} look like notes, and were left out. {_OWNER} --notes`.")
    return notes


class _Roles:
    """How a job uses its columns, which decides the doubts that matter to it."""

    def __init__(self, data: Data) -> None:
        self._data = data
        features = (data.features or {}).items()
        self._slopes = {fold(name) for name, own in features if isinstance(own, NumberFeature) and not own.bins}
        numbers = [name for name, feature in features if isinstance(feature, NumberFeature)]
        numbers += [given.column for given in data.numbers_by_role.values()]
        numbers += [rule.column for rule in data.rules if rule.bounds and not rule.is_on_dates]
        if isinstance(data.label, NumberLabel | SurvivalLabel):
            numbers.append(data.label.column)
        if isinstance(data.label, SurvivalLabel) and data.label.start:
            numbers.append(data.label.start)
        steps = [step for expression in data.expressions for step in expression.steps]
        numbers += [step.column for step in steps if step.operation == "number"]
        self._numbers = set(map(fold, numbers))
        # The values of each column that may have no others.
        self._levels = {
            fold(name): own.values or [] for name, own in features if isinstance(own, CategoryFeature) and not own.other
        }
        if isinstance(data.label, BinaryLabel):
            self._levels[fold(data.label.column)] = [*data.label.negative, *data.label.positive]

    def topics(self, name: str, column: Column) -> Iterator[str]:
        """Yield the keys of the notes that one party's column calls for."""
        yield from (kind for kind in column.doubts if self._matters(kind, name, column))
        if self.unlisted_marks(name, column):
            yield "marks"
        if column.detection_limits:
            yield column.detection_limits

    def unlisted_marks(self, name: str, column: Column) -> list[str]:
        """List the published marks that the job has no place for, among numbers or the levels of a category."""
        if not column.missing or not (fold(name) in self._numbers or fold(name) in self._levels):
            return []
        listed = set(map(level_key, [*self._data.missing_codes(name), *self._levels.get(fold(name), [])]))
        return [mark for mark in column.missing if level_key(mark) not in listed]

    def _matters(self, kind: DoubtKind, name: str, column: Column) -> bool:
        is_read_as_number = fold(name) in self._numbers
        if kind in ("codes", "id"):
            return fold(name) in self._slopes
        if kind == "text":  # A job that lists a text of its own has presumably been told which it is.
            texts = {level_key(code) for code in self._data.missing_codes(name) if not is_number(code)}
            return is_read_as_number and not texts - set(map(level_key, column.missing))
        if kind == "missing_code":
            return is_read_as_number and not any(map(is_number, self._data.missing_codes(name)))
        if kind in ("labels", "detection_limits"):
            return is_read_as_number
        if kind == "spellings":
            return not is_read_as_number
        return kind != "notes"


def _notes_on_codes(data: Data, name: str, columns: dict[str, Column]) -> Iterator[str]:
    """Warn if a job merges the spellings of a column of codes, or gives a code as a number."""
    coding = [party for party, column in columns.items() if column.verbatim]
    if not coding or fold(name) in map(fold, data.identifiers):
        return
    fix = "Write its codes in quotes."
    if not data.is_verbatim(name):
        if not data.lists_numbers(name):
            fix = "A new job tells them apart if every owner has given the column --type COLUMN=code."
        where = ", ".join(coding)
        yield f"{name!r} holds codes at {where}, but this job takes spellings such as 0389 and 389 as one value. {fix}"
    elif data.lists_numbers(name):
        yield f"The job gives a code of {name!r} as a number, which loses any zeros, as in 0389. {fix}"


def _note_on_units(name: str, columns: dict[str, Column]) -> list[str]:
    """A percentage may be 12% at one party and 0.12 at another."""
    units = {party: column.unit for party, column in columns.items() if column.type == "number"}
    if len(set(units.values())) < 2:
        return []
    written = ", ".join(f"{f'in {unit}' if unit else 'without a unit'} at {party}" for party, unit in units.items())
    return [f"The numbers of {name!r} were written {written}. Check that they have the same unit."]
