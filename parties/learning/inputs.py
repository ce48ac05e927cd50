"""What an owner brings to a job, in the clear or as its own shares. Only `parties.learning.local` reads it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from mpc_service.common.reading.cells import Index
from mpc_service.contract.errors import DataError
from mpc_service.contract.plan.layout import Part
from parties.engine.tags import Identifiers

Floats = NDArray[np.float64]


class OwnRows(Protocol):
    """An owner's encoded rows in the clear, under a horizontal split."""

    def weights(self, part: Part, index: slice) -> Floats:
        """Give the weights of the leading slots of `index`: 0 if unused, and below 1 if the unit has too many rows.

        Under privacy every slot has a weight, so that the work is the same whichever rows the job selects.
        """

    def encoded(self, part: Part, index: slice) -> Floats:
        """Give the encoded inputs and label of the same slots. NaN is a missing value."""


@dataclass(frozen=True)
class RowsInMemory:
    """Encoded rows that are held whole, and are all for training."""

    rows: Floats

    def weights(self, part: Part, index: slice) -> Floats:
        """Give each row the weight 1."""
        return np.ones(len(self.encoded(part, index)))

    def encoded(self, part: Part, index: slice) -> Floats:
        """Give some of the rows."""
        return self.rows[index] if part == "training" else self.rows[:0]


class Imputer(Protocol):
    """What completes an owner's rows for a multiple imputation. `parties.data.imputation` has the one there is."""

    def donor_counts(self) -> Index:
        """Count the values that the gaps of each imputed column can be filled from."""

    def filled_with_medians(self) -> OwnRows:
        """Give the rows with each gap at the owner's median."""

    def completed(self, number: int) -> OwnRows:
        """Give the rows of one imputation."""


class TextRow(NamedTuple):
    """One row that a language model reads. A chat is its messages in JSON, and a missing text is empty."""

    prompt: str
    text: str
    is_used: bool = True  # Whether the job's rules keep it.
    line: int = 0  # In the owner's file. A canary has none.


class OwnTexts(NamedTuple):
    """An owner's rows by privacy unit: those to train on, and those that are held out or evaluated."""

    training: list[list[TextRow]]
    scorable: list[list[TextRow]]


class TextSums(Protocol):
    """An owner's side of a language model. `parties.learning.language.sums` has the one there is."""

    @property
    def units(self) -> int:
        """How many privacy units there are to train on."""

    @property
    def scorable_units(self) -> int:
        """How many privacy units there are to score."""

    def clipped_sum(self, parameters: Floats, units: Index) -> Index:
        """Sum the gradients of those training units, as `aggregated.federated.ClippedSums` asks."""

    def scored_sum(self, parameters: Floats, units: Index) -> Index:
        """Sum the terms of the perplexity over those scorable units."""


class OwnColumns(NamedTuple):
    """An owner's columns by slot, if IDs are matched. `learning.table.linked_rows` lays out the two matrices."""

    ids: Identifiers
    values: Floats
    flags: NDArray[np.float32]


class OwnShares(NamedTuple):
    """This party's shares of the contributed rows."""

    words: Index
    sizes: Index  # The rows of each upload.
    is_sound: NDArray[np.bool_]  # Whether this party could open each.


@dataclass(frozen=True)
class Inputs:
    """All that one owner brings to a job: its data, any stored model, and its disclosure settings."""

    rows: OwnRows | None = None
    columns: OwnColumns | None = None
    shares: OwnShares | None = None
    groups: Index | None = None  # A number for the group of each of its training slots.
    weights: Floats | None = None  # A column with the weight of each of its training slots, from 0 to 1.
    spreads: Floats | None = None  # How far apart the typical values of each of a regression's inputs are, encoded.
    places: Index | None = None  # The row in each of its training slots, or -1.
    model: Index | None = None  # Its words of a stored model. All parties have those of a released one.
    tallies: Index | None = None  # Under a horizontal split: its training rows, its held-out ones and its dropped ones.
    # Likewise, with a column for each of `contract.plan.changes.counted_changes`: the values that it changes in all the
    # table, in the training rows and in the holdout.
    changes: Index | None = None
    flow: Index | None = None  # Under a horizontal split. `data.census.count_flow` gives the layout.
    unlisted: Index | None = None  # Under a horizontal split. `data.census.count_unlisted` gives the layout.
    census: Index | None = None  # Under a horizontal split. `learning.table.census` gives the layout.
    fault: DataError | None = None  # What is wrong with its rows. It is raised once the disclosure limits have passed.
    notes: Sequence[str] = ()  # What its owner is told of its rows, which may hold private values.
    least_rows: int = 0
    least_count: int = 0
    enforces: bool = False  # Whether it enforces the disclosure limits.
    identifiers: frozenset[str] = frozenset()  # The job's columns that it holds to be IDs or free text.
    overlapping: frozenset[str] = frozenset()  # Its own name, if its rows nearly repeat a job's and it only warns.
    imputer: Imputer | None = None
    texts: TextSums | None = None
    further: "Inputs | None" = None  # The same rows in the same slots, as the design of a further fit encodes them.
