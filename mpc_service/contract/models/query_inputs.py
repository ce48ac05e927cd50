"""The vector in which a caller gives one row to an endpoint, and the way from its scores to a prediction.

Imputation needs the model's secret means, but only the caller knows what is missing. So beside the encoded values, the
vector has a flag for each case that a group of inputs can be in. The centred inputs are then linear in the vector, and
cost no comparison on shares and no depth under homomorphic encryption.
"""

import itertools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import special

from mpc_service.contract.errors import InputError
from mpc_service.contract.job.design import SPAN
from mpc_service.contract.models.cards import Card

Floats = NDArray[np.float64]


class Case(NamedTuple):
    """One way in which a group of inputs has a value. A missing number is in no case.

    If a category is missing, its inputs are constants. Where no training row lacked it, they are imputed instead.

    Attributes:
        group: The group's place in the design.
        missing: The groups that are the levels "(missing)" of those of its categories which are missing.
        value: The group's encoded value, if any is missing.
    """

    group: int
    missing: tuple[int, ...]
    value: float


class QueryInputs:
    """The layout of a row's vector for one model: a value for each input, and then a flag for each of `cases`."""

    def __init__(self, card: Card) -> None:
        self._design = design = card.design
        levels = {group.column: place for place, group in enumerate(design.features) if group.kind == "missing"}
        if card.job.privacy:  # Noisy means show no unused level, so nothing is imputed for a category.
            levels = {}
        self._levels: list[list[int]] = []  # For each group, the levels "(missing)" that bear on it.
        self.cases: list[Case] = []
        for place, group in enumerate(design.features):
            columns = dict.fromkeys(design.features[factor].column for factor in group.factors or [place])
            own = [levels[column] for column in columns if column in levels]
            self._levels.append(own)
            self.cases.append(Case(place, (), 0))
            for count in range(1, len(own) + 1):
                value = SPAN if group.kind == "missing" else 0
                self.cases += [Case(place, missing, value) for missing in itertools.combinations(own, count)]
        self.width = design.inputs + len(self.cases)

    @property
    def case_groups(self) -> NDArray[np.int64]:
        """The group of each case, in rising order."""
        return np.array([case.group for case in self.cases])

    def encode(self, raw: Floats) -> tuple[Floats, Floats]:
        """Give the values and the flags for rows of inputs in their raw units, in which NaN is a missing value."""
        features = self._design.features
        by_group = np.split(raw, np.cumsum([group.width for group in features])[:-1], axis=1)
        values = []
        is_given = []
        for group, levels, own in zip(features, self._levels, by_group, strict=True):
            gaps = np.isnan(own)
            if (gaps.any(1) != gaps.all(1)).any():
                raise InputError(f"An array in {group.column!r} lacks some of its values. Give all of them, or none.")
            is_given.append(~gaps[:, 0])
            encoded = (own - group.origin) / group.unit
            if group.is_log_coded:
                encoded = group.log_code(encoded)
            is_constant = np.any([by_group[level] == 1 for level in levels], axis=0)
            values.append(np.where(gaps | is_constant, 0, encoded))

        flags = []
        for case in self.cases:
            fits = [(by_group[level][:, 0] == 1) == (level in case.missing) for level in self._levels[case.group]]
            flags.append(np.all([is_given[case.group], *fits], axis=0))
        return np.concatenate(values, axis=1), np.column_stack(flags).astype(np.float64)


def prediction_width(card: Card) -> int:
    """Count the scores that a prediction is opened as. The first of any classes is the reference, and has none."""
    return max(1, card.design.classes - 1)


def decoded_predictions(card: Card, scores: Floats, is_logarithm: bool) -> Floats:
    """Turn opened scores into what the exported model gives: the classes' probabilities, or a number for each row."""
    design = card.design
    if design.classes:
        return np.asarray(special.softmax(np.pad(scores, [(0, 0), (1, 0)]), 1))
    if not design.label or is_logarithm:
        return np.asarray(np.exp(scores[:, 0]))
    return design.label.origin + design.label.unit * scores[:, 0]
