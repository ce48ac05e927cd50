"""Reads the IDs that match rows across parties, and the groups that tie one party's rows together."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mpc_service.common.identifiers import comparable, digests
from mpc_service.common.reading.cells import Cells, Flags, Index
from mpc_service.contract.job.data_section import Data
from mpc_service.contract.levels import Level
from parties.data.faults import FaultHandler
from parties.engine.tags import Identifiers

_ACCENT_OR_PUNCTUATION = r"[\p{P}\x{00c0}-\x{024f}\x{0300}-\x{036f}\x{1e00}-\x{1eff}]"
_ROUNDED_NUMBER = r"^[0-9]([.,][0-9]{1,5})?[eE]\+[1-9][0-9]$"  # As a spreadsheet saves a long one.
_OR_LEAVE_OUT = "or set data.unlinkable: drop"


def group_numbers(name: str, cells: Cells, codes: Sequence[Level], checked: Flags, on_fault: FaultHandler) -> Index:
    """Number the groups of a column from 0, and return each row's number.

    `codes` stand for a missing group, which is a fault in the rows that are `checked`.
    """
    is_empty = cells.missing(codes)[cells.codes] & checked
    if is_empty.any():
        on_fault(is_empty, f"{_empty(name)}; fill it in, or remove them", cells.evidence(is_empty))
    return _numbered(comparable(cells.spellings).take(cells.codes))


class IdColumns:
    """The columns by which a party's rows are matched with those of other parties.

    An ID that a spreadsheet has rounded is a fault. Under exact matching, so is one with an empty part, and one that
    several rows have, if they are to be linked. Approximate matching makes do with whatever match keys such a row has.

    Attributes:
        is_left_out: The rows whose IDs are at fault, and that therefore match nothing.
        notes: Lines for the owner, which may hold private values.
    """

    def __init__(self, data: Data, columns: dict[str, Cells], codes: Sequence[Level], on_fault: FaultHandler) -> None:
        """`codes` stand for a missing part. `on_fault` is not called if the job leaves such rows out."""
        self._data = data
        self._columns = columns
        self._texts = []  # For each column and each of its spellings. A missing one is empty.
        self._as_written = []  # The same with any codes, as a caller who looks the person up has them.
        for cells in columns.values():
            texts = comparable(cells.spellings, data.is_approximate)
            self._texts.append(pc.if_else(cells.missing(codes), "", texts))
            self._as_written.append(pc.if_else(cells.missing(), "", texts))
        by_column = zip(self._texts, columns.values(), strict=True)
        self._is_given = np.array([np.asarray(pc.not_equal(texts, ""))[cells.codes] for texts, cells in by_column])

        self.is_left_out: Flags = np.zeros(self._is_given.shape[1], bool)
        self.notes = list(self._approximate_notes() if data.is_approximate else self._spelling_notes())
        self.notes += self._repeat_notes()
        for rows, message, evidence in self._faults():
            self.is_left_out |= rows
            if data.unlinkable == "drop":
                self.notes.append(f"Some rows are left out: {message.partition(';')[0]}. {evidence}")
            else:
                on_fault(rows, message, evidence)

    @cached_property
    def people(self) -> Index:
        """A number for each row's whole ID. A row with too few parts to match has a number of its own."""
        rows = len(self.is_left_out)
        people = np.zeros(rows, np.int64)
        for texts, cells in zip(self._texts, self._columns.values(), strict=True):
            people = _numbered(pa.array(people * len(texts) + _numbered(texts)[cells.codes]))
        return np.where(self._can_match, people, rows + np.arange(rows))

    def first_rows(self, preferred: Flags) -> Flags:
        """Pick one row for each person: the first that is `preferred`, or else the first."""
        order = np.argsort(~preferred, kind="stable")
        _, firsts = np.unique(self.people[order], return_index=True)
        is_first = np.zeros(len(order), bool)
        is_first[order[firsts]] = True
        return is_first

    def by_slot(self, rows: Index, may_match: Flags) -> Identifiers:
        """Give the IDs of the row in each slot. A slot gets none unless it `may_match`."""
        by_column = zip(self._as_written, self._columns.values(), strict=True)
        hashed = np.array([digests(texts)[cells.codes[rows]] for texts, cells in by_column])
        return Identifiers(hashed, self._is_given[:, rows] & may_match & ~self.is_left_out[rows])

    @property
    def _can_match(self) -> Flags:
        return np.asarray(self._is_given.sum(0) >= self._data.matching.agree)

    @property
    def _copies(self) -> Index:
        """For each row, how many have its whole ID."""
        return np.bincount(self.people)[self.people]

    def _faults(self) -> Iterator[tuple[Flags, str, str]]:
        for name, cells in self._columns.items():
            if (is_rounded := cells.matching(_ROUNDED_NUMBER)[cells.codes]).any():
                message = f"column {name!r} has IDs like 1.23E+11, which have lost digits; save them as text"
                yield is_rounded, message, cells.evidence(is_rounded)
        if self._data.is_approximate:
            return
        for (name, cells), is_given in zip(self._columns.items(), self._is_given, strict=True):
            if not is_given.all():
                yield ~is_given, f"{_empty(name)}; fill it in, remove them, {_OR_LEAVE_OUT}", cells.evidence(~is_given)
        if self._data.distinct:
            return
        is_repeated = self._copies > 1
        if is_repeated.any():
            names = ", ".join(map(repr, self._columns))
            evidence = next(iter(self._columns.values())).evidence(is_repeated)
            message = f"an ID in {names} is on more than one row; keep one row for each, {_OR_LEAVE_OUT}"
            yield is_repeated, message, evidence

    def _spelling_notes(self) -> Iterator[str]:
        for name, cells in self._columns.items():
            is_marked = cells.matching(_ACCENT_OR_PUNCTUATION) & np.isnan(cells.numbers) & np.isnan(cells.days)
            if rows := cells.counts[is_marked & ~cells.missing()].sum():
                yield (
                    f"{rows:,} of your IDs have accents or punctuation in {name!r}, and match only where another party "
                    "spells them alike. `match: approximate` ignores both."
                )

    def _repeat_notes(self) -> Iterator[str]:
        """Tell of repeated IDs, where those are no fault."""
        if not self._data.distinct and not self._data.is_approximate:
            return
        copies = self._copies
        if rows := np.count_nonzero(copies > 1):
            outcome = "count once for each ID" if self._data.distinct else "are therefore not linked"
            commonest = next(iter(self._columns.values())).evidence(self.people == self.people[copies.argmax()], 1)
            yield (
                f"{rows:,} of your rows have the whole ID of another, and {outcome}. Remove any whose ID stands for "
                f"nobody, as UNKNOWN does. The rows with the commonest are {commonest}"
            )

    def _approximate_notes(self) -> Iterator[str]:
        if rows := np.count_nonzero(~self._can_match):
            yield f"{rows:,} of your rows have fewer than {self._data.matching.agree} ID columns, and match no other."


def _empty(name: str) -> str:
    return f"column {name!r} is empty in some rows, or has a code of data.missing"


def _numbered(values: pa.Array) -> Index:
    return np.asarray(pc.dictionary_encode(values).indices.to_numpy().astype(np.int64))
