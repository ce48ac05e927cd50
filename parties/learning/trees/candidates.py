"""The splits that a node chooses among. All of this is public, and each function is linear along the last axis."""

import numpy as np

from mpc_service.contract.job.design import Design
from parties.engine.ring import Ring
from parties.learning.trees.bins import Bins


class Candidates:
    """Each column of the bins is a candidate. So is each edge of a number again, with the missing values sent right.

    Attributes:
        missing_columns: For each number, the column of its missing values.
        sends_missing_right: For each candidate, whether it does.
    """

    def __init__(self, design: Design, bins: Bins) -> None:
        self._inputs = design.inputs
        self._features = bins.features
        columns = np.arange(len(bins.features))
        self.missing_columns = np.arange(len(bins.numbers)) * bins.count
        is_missing_column = np.isin(columns, self.missing_columns)
        is_nullable = np.isin(design.input_groups[bins.features], design.nullable)
        self._repeated = columns[is_nullable & ~is_missing_column & np.isin(bins.features, bins.numbers)]
        self._their_missing_columns = self._repeated - self._repeated % bins.count
        self.sends_missing_right = np.concatenate([is_missing_column, np.ones(len(self._repeated))]).astype(np.int64)

    def right_sums(self, by_column: Ring) -> Ring:
        """Turn sums over the rows that each column sends right into those of each candidate."""
        with_missing = by_column[..., self._repeated] + by_column[..., self._their_missing_columns]
        return np.concatenate([by_column, with_missing], -1)

    def own_columns(self, flags: Ring) -> Ring:
        """Turn each node's flags for the candidates into flags for the columns that have their thresholds."""
        by_column = flags[:, : len(self._features)].copy()
        by_column[:, self._repeated] += flags[:, len(self._features) :]
        return by_column

    def selectors(self, flags: Ring) -> Ring:
        """Turn them into flags for all the columns that send rows right. No row has two of those."""
        by_column = self.own_columns(flags)
        np.add.at(by_column.T, self._their_missing_columns, flags[:, len(self._features) :].T)
        return by_column

    def inputs(self, flags: Ring) -> Ring:
        """Turn them into flags for the inputs."""
        by_input = np.zeros((len(flags), self._inputs), np.int64)
        np.add.at(by_input.T, self._features, self.own_columns(flags).T)
        return by_input
