"""The rule by which two rows are taken for one person: which of their ID columns must agree."""

import itertools
import math
from typing import NamedTuple

MatchKey = tuple[int, ...]  # The places of some ID columns. Two rows agree on it if they agree on each of them.

_FEWEST_BY_DEFAULT = 3  # Two columns, such as a given name and a surname, are shared by too many people.


class Matching(NamedTuple):
    """How many ID columns there are, and on how many of them two rows must agree."""

    columns: int
    agree: int

    @property
    def keys(self) -> list[MatchKey]:
        """The match keys: all the columns together, and then every set of `agree` of them."""
        places = range(self.columns)
        subsets = itertools.combinations(places, self.agree)
        return list(dict.fromkeys([tuple(places), *subsets]))

    @property
    def strengths(self) -> range:
        """The numbers of columns on which a matched pair can agree, from the weakest match to the strongest."""
        return range(self.agree, self.columns + 1)


def default_agreement(columns: int) -> int:
    """Give how many columns must agree in approximate matching: half of them, but three at least if there are three."""
    return min(columns, max(_FEWEST_BY_DEFAULT, math.ceil(columns / 2)))
