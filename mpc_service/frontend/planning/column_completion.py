"""Completes the declaration of one column from what each party publishes about it, and checks that they agree."""

import itertools
import math
from dataclasses import dataclass, field
from typing import Any

from mpc_service.contract.job.declarations import CONTRIBUTORS, PARTY
from mpc_service.contract.job.encoders import is_image_shape
from mpc_service.contract.job.schema import Column
from mpc_service.contract.levels import Level, fold, level_key, level_order
from mpc_service.contract.validation.draft import Job

Spec = dict[str, Any]  # A declaration as plain data, which is validated once it is complete.

# By declared type: the keys that the schemas can fill in, and the published types that a pretrained model can read.
_FILLED_KEYS = {"number": ["range"], "array": ["range", "shape"], "category": ["values"]}
_EMBEDDABLE = {"text": ("text", "category"), "chat": ("text", "category"), "image": ("image", "array")}


@dataclass
class Remarks:
    """What planning has to tell the analyst. Faults are collected, so that one error can report them all."""

    faults: list[tuple[str, str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def fault(self, key: str, message: str) -> None:
        """Record something that stops the job, with the key that it concerns."""
        self.faults.append((key, message))

    def note(self, message: str) -> None:
        """Record something that the analyst should know, but that lets the job run."""
        self.notes.append(message)


@dataclass(frozen=True)
class ColumnCompletion:
    """One column of a job, with what the parties publish about it."""

    job: Job
    key: str  # Where the job declares it.
    name: str
    published: dict[str, Column]  # By party, for each that brings the column.
    remarks: Remarks

    def complete(self, spec: Spec) -> Spec | None:
        """Fill in what a declaration leaves open. Return None if its type does not suit the column."""
        if spec["type"] in _EMBEDDABLE:
            return self._complete_embedded(spec)
        for party, column in self._with_values.items():
            if (column.type == "array") != (spec["type"] == "array"):
                message = f"column {self.name!r} is {column.type} at {party}; use that type"
                self.remarks.fault(f"{self.key}.type", message)
                return None

        for key in _FILLED_KEYS.get(spec["type"], []):
            if spec.get(key) is None:
                spec = spec | self._pooled(key, spec)
        self._check_shape(spec)
        self._note_disjoint_sites()
        self._check_unlisted_values(spec)
        if self.job.predicts:
            self._note_values_unlike_the_models(spec)
        return spec

    @property
    def _with_values(self) -> dict[str, Column]:
        """The published columns, without those of parties at which every cell is empty."""
        return {party: column for party, column in self.published.items() if column.type != "empty"}

    def _key(self, value: Level) -> str:
        return self.job.data.key_of(self.name)(value)

    def _pooled(self, key: str, spec: Spec) -> Spec:
        """Work out a range, a shape or a list of values that covers all parties, or record why that cannot be done."""
        columns = list(self._with_values.values())
        silent = [party for party, column in self._with_values.items() if getattr(column, key) is None]
        if len(silent) == len(columns) or (silent and not spec.get("other")):
            where = ", ".join(silent or self.published)
            message = f"column {self.name!r} has no published {key} at {where}; check its type, or declare this"
            self.remarks.fault(f"{self.key}.{key}", message)
            return {}
        if key == "range":
            ends = [end for column in columns for end in column.range or ()]
            return {"range": (min(ends), max(ends))}
        if key == "shape":
            return {"shape": columns[0].shape}

        missing = {self._key(code) for code in [*self.job.data.missing_codes(self.name), *spec.get("missing", [])]}
        # Where parties spell one value differently, the first party's spelling wins.
        spellings = {self._key(value): value for column in reversed(columns) for value in column.values or []}
        values = [value for level, value in spellings.items() if level not in missing]
        has_other = spec.get("other") or any(column.other for column in columns)
        if not self.job.data.expression_of(self.name):  # The texts of an expression keep the order that it gives them.
            values.sort(key=level_order)
        return {"values": values, "other": has_other}

    def _complete_embedded(self, spec: Spec) -> Spec | None:
        """Check that an encoder can read the column, and infer the range of pixels that come as arrays."""
        for party, column in self._with_values.items():
            if column.type not in _EMBEDDABLE[spec["type"]] or (column.shape and not is_image_shape(column.shape)):
                what = f"an array of shape {column.shape}" if column.shape else column.type
                wanted = "file names, or arrays with a height and a width" if spec["type"] == "image" else "texts"
                self.remarks.fault(f"{self.key}.type", f"column {self.name!r} is {what} at {party}; give it {wanted}")
                return None

        arrays = [column for column in self._with_values.values() if column.type == "array"]
        if not arrays or spec["range"]:
            return spec
        white_levels = {_white_level(column) for column in arrays}
        if white_levels not in ({1}, {255}):
            message = "the pixels run neither to 1 nor to 255 everywhere; give [black, white]"
            self.remarks.fault(f"{self.key}.range", message)
        return spec | {"range": (0, max(white_levels))}

    def _check_shape(self, spec: Spec) -> None:
        for party, column in self._with_values.items():
            if math.prod(column.shape or []) != math.prod(spec.get("shape") or []):
                message = f"column {self.name!r} has the shape {column.shape} at {party}; make them agree"
                self.remarks.fault(f"{self.key}.shape", message)

    def _note_disjoint_sites(self) -> None:
        """Sites whose values have nothing in common may be using different codes or units."""
        for (first, ours), (second, theirs) in itertools.combinations(self._with_values.items(), 2):
            if ours.type == theirs.type == "category" and fold(self.name) != PARTY:
                are_disjoint = _have_disjoint_levels(ours, theirs)
            else:
                are_disjoint = _have_disjoint_ranges(ours, theirs)
            if are_disjoint:
                self.remarks.note(
                    f"{first} and {second} have no value of {self.name!r} in common. Compare their codes and units."
                )
                return

    def _note_values_unlike_the_models(self, spec: Spec) -> None:
        """Compare the schemas with a stored model's declaration, since a job of predictions opens no counts."""
        known = set(map(level_key, [*(spec.get("values") or []), *self.job.data.missing_codes(self.name)]))
        for party, column in self._with_values.items():
            unknown = ", ".join(repr(value) for value in column.values or [] if self._key(value) not in known)
            if unknown and spec.get("other"):
                self.remarks.note(
                    f"The model does not know {unknown}, which {party} has in {self.name!r}. Those count as (other). "
                    "Compare the codes."
                )
            if column.range and spec.get("range") and _is_far_outside(column.range, spec["range"]):
                self.remarks.note(
                    f"{party} has values of {self.name!r} far outside the model's range, which are clamped to it. "
                    "Compare the units."
                )

    def _check_unlisted_values(self, spec: Spec) -> None:
        """Report published values that the declaration has no level or class for."""
        listed = [value for key in ("values", "negative", "positive") for value in spec.get(key) or []]
        if not listed or spec.get("other"):
            return
        known = set(map(self._key, [*listed, *self.job.data.missing_codes(self.name)]))
        for party, column in self._with_values.items():
            unlisted = ", ".join(repr(value) for value in column.values or [] if self._key(value) not in known)
            if unlisted and party == CONTRIBUTORS:  # No owner can check these.
                self.remarks.fault(self.key, f"contributors can give {unlisted}; list that too")
            elif unlisted and self.job.privacy:
                self.remarks.note(
                    f"{self.key}: the rows of {party} with {unlisted} are left out. To use them, list that."
                )


def _white_level(column: Column) -> int:
    """Infer from its published range whether an array's pixels run to 1 or to 255. Return 0 if to neither."""
    low, high = column.range or (0, math.inf)
    if low < 0 or high > 300:  # A published range is rounded outward, and 255 becomes 300.
        return 0
    if high <= 1:
        return 1
    return 255 if high > 100 else 0


def _is_far_outside(published: tuple[float, float], declared: tuple[float, float]) -> bool:
    """Whether a published range passes a declared one by more than its width, which rounding outward cannot cause."""
    low, high = declared
    return published[0] < low - (high - low) or published[1] > high + (high - low)


def _have_disjoint_levels(first: Column, second: Column) -> bool:
    first_levels = set(map(level_key, first.values or []))
    second_levels = set(map(level_key, second.values or []))
    return len(first_levels) > 1 and len(second_levels) > 1 and first_levels.isdisjoint(second_levels)


def _have_disjoint_ranges(first: Column, second: Column) -> bool:
    if not first.range or not second.range:
        return False
    return max(first.range[0], second.range[0]) > min(first.range[1], second.range[1])
