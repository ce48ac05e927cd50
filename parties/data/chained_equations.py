"""Chained equations with predictive mean matching, on one owner's rows in the clear.

A gap is filled with the value of a donor: a row that has it, and whose predicted value is near the recipient's. That
suits 0/1 and skewed columns as they are. Columns that lack the same rows form a block and take one donor together, so
the indicators of a category, or the basis of a spline, always get a combination that some row really has.

Each regression, and its pool of donors, is of a bootstrap sample of the rows that have the block. That makes the
imputations proper: they vary with the uncertainty of the parameters too.

scikit-learn's `IterativeImputer` runs the chain. It imputes single columns, so each block is one column to it, in which
a cell names the row that its values come from.
"""

from collections.abc import Callable
from typing import Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer
from sklearn.linear_model import Ridge
from sklearn.neighbors import KDTree

from mpc_service.common.reading.cells import Index
from parties.learning.inputs import Floats

_CYCLES = 10
_DONORS = 5  # One of this many nearest is taken at random.
_RIDGE = 1.0  # On standardised columns. It lets a site have more columns than observed values.
_DIMENSIONS = 4  # The predictions of a wider block are matched on this many principal components.
_JITTER = 1e-6  # It breaks ties at random, or all recipients with one prediction would share a few donors.


class ChainedEquations:
    """Imputes the NaNs of a matrix from all its columns. Each column must have some values."""

    def __init__(self, values: Floats) -> None:
        self._values = values
        is_missing = np.isnan(values)
        by_gaps: dict[bytes, list[int]] = {}
        for column in np.flatnonzero(is_missing.any(0)):
            by_gaps.setdefault(is_missing[:, column].tobytes(), []).append(int(column))
        self._blocks = list(by_gaps.values())
        self._is_missing = is_missing[:, [columns[0] for columns in self._blocks]]

        deviations = np.nanstd(values, axis=0)
        standardised = (values - np.nanmean(values, axis=0)) / np.where(deviations > 0, deviations, 1)
        self._standardised = [standardised[:, columns] for columns in [*self._blocks, ~is_missing.any(0)]]

    def completed(self, seed: int) -> Floats:
        """Run a chain of its own, and give the matrix with its gaps filled. The same seed gives the same values."""
        completed = self._values.copy()
        if not self._blocks:
            return completed
        rows = len(completed)
        random = np.random.default_rng(seed)
        # A cell is its block's number times the rows, plus a row. The complete columns are the last block.
        cells = np.add.outer(np.arange(rows, dtype=np.float64), np.arange(len(self._standardised)) * rows)
        cells[:, :-1][self._is_missing] = np.nan
        imputer = IterativeImputer(
            _Matcher(lambda *arguments: self._match(random, *arguments)),
            max_iter=_CYCLES if len(self._blocks) > 1 else 1,
            initial_strategy="most_frequent",
            sample_posterior=True,  # The chain then runs all its cycles.
            skip_complete=True,
            random_state=0,
        )
        donors = imputer.fit_transform(cells).astype(np.int64) % rows
        for block, columns in enumerate(self._blocks):
            completed[:, columns] = self._values[np.ix_(donors[:, block], columns)]
        return completed

    def _match(self, random: np.random.Generator, donors: Floats, targets: Floats, recipients: Floats) -> Floats:
        """Choose one of the `targets` for each recipient, by the cells of the other blocks that each row has."""
        sample = random.integers(len(targets), size=len(targets))
        predictors = self._looked_up(donors[sample])
        model = Ridge(_RIDGE).fit(predictors, self._looked_up(targets[sample, None]))
        of_donors = model.predict(predictors).reshape(len(predictors), -1)
        of_recipients = model.predict(self._looked_up(recipients)).reshape(len(recipients), -1)

        centred = of_donors - of_donors.mean(0)
        components = np.linalg.eigh(centred.T @ centred).eigenvectors[:, -_DIMENSIONS:]
        points = np.concatenate([of_donors, of_recipients]) @ components
        points += random.normal(0, _JITTER, points.shape)
        count = min(_DONORS, len(sample))
        nearest: Index = KDTree(points[: len(sample)]).query(points[len(sample) :], count, return_distance=False)
        chosen = nearest[np.arange(len(nearest)), random.integers(count, size=len(nearest))]
        return np.asarray(targets[sample[chosen]])

    def _looked_up(self, cells: Floats) -> Floats:
        """Replace each column of cells by the standardised values that they name."""
        blocks, rows = np.divmod(cells.astype(np.int64), len(self._values))
        return np.hstack([self._standardised[block][own] for block, own in zip(blocks[0], rows.T, strict=True)])


class _Matcher(BaseEstimator):  # type: ignore[misc]
    """Matching as an estimator. Its predictions are draws already, so they have a standard deviation of 0."""

    def __init__(self, match: Callable[[Floats, Floats, Floats], Floats]) -> None:
        self.match = match

    def fit(self, donors: Floats, targets: Floats) -> Self:
        self._observed = [donors, targets]
        return self

    def predict(self, recipients: Floats, return_std: bool) -> tuple[Floats, Floats]:
        donors, targets = self._observed
        self._observed.clear()  # The imputer keeps the estimator of every step.
        return self.match(donors, targets, recipients), np.zeros(len(recipients))
