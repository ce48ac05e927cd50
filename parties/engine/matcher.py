"""The matcher's work in the clear: pairing the slots of two tables, one to one, from their tags alone.

It learns on which match keys any two slots agree. It has no ID, and the slots are in their owners' secret orders.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mpc_service.contract.job.matching import Matching, MatchKey
from parties.engine.ring import Ring
from parties.engine.tags import TAG_WORDS


class Pairs(NamedTuple):
    """For each slot of the first table: its partner's slot or -1, and on how many columns the two agree, or 0."""

    places: Ring
    strengths: Ring


class Matcher:
    """Collects the agreements of two tables, a match key at a time, and then pairs their slots."""

    def __init__(self, matching: Matching, slots: int, other_slots: int) -> None:
        self._matching = matching
        self._slots = slots
        self._other_slots = other_slots
        self._agreements: list[Ring] = []  # Each word has a pair of slots, and then a bit for each agreeing column.

    def compare(self, match_key: MatchKey, tags: Ring, other_tags: Ring) -> None:
        """Note the slots whose tags for this match key are equal."""
        places = places_of(tags, other_tags)
        slots = np.flatnonzero(places >= 0)
        pairs = slots * self._other_slots + places[slots]
        self._agreements.append(pairs << self._matching.columns | sum(1 << column for column in match_key))

    def pairs(self) -> Pairs:
        """Pair the slots that agree on the most columns first.

        A slot whose best free candidates are tied stays unmatched, since either could be wrong. So the result does not
        depend on the order of the slots, or on which table is the first.
        """
        slots, other_slots, strengths = self._candidates()
        found = Pairs(np.full(self._slots, -1), np.zeros(self._slots, np.int64))
        is_free = np.ones(self._slots, bool)
        is_other_free = np.ones(self._other_slots, bool)
        for strength in reversed(self._matching.strengths):
            is_open = (strengths == strength) & is_free[slots] & is_other_free[other_slots]
            first = slots[is_open]
            second = other_slots[is_open]
            is_clear = (np.bincount(first)[first] == 1) & (np.bincount(second)[second] == 1)
            found.places[first[is_clear]] = second[is_clear]
            found.strengths[first[is_clear]] = strength
            is_free[first] = False
            is_other_free[second] = False
        return found

    def _candidates(self) -> tuple[Ring, Ring, Ring]:
        """List each pair of slots that agree on any match key, with the number of columns that those keys cover."""
        columns = self._matching.columns
        agreements = np.concatenate(self._agreements)
        agreements.sort()
        starts = np.flatnonzero(np.diff(agreements >> columns, prepend=-1))
        merged = np.bitwise_or.reduceat(agreements, starts)
        slots, other_slots = np.divmod(merged >> columns, self._other_slots)
        return slots, other_slots, np.bitwise_count(merged % (1 << columns)).astype(np.int64)


def places_of(wanted: Ring, among: Ring) -> Ring:
    """Find the place of each wanted tag among the others, or -1."""
    first, second = (
        pa.Array.from_buffers(pa.binary(8 * TAG_WORDS), len(tags), [None, pa.py_buffer(np.ascontiguousarray(tags))])
        for tags in (wanted, among)
    )
    return np.asarray(pc.index_in(first, second).fill_null(-1).to_numpy(), np.int64)


def reaches_strengths(strengths: Ring, matching: Matching) -> Ring:
    """Flag, for each slot, whether its match is at least as strong as each that the rule allows."""
    return (strengths[:, None] >= np.array(matching.strengths)).astype(np.int64)
