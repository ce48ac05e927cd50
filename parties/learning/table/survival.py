"""A survival label's columns, as `contract.job.design.Survival` lays them out, as secret keys to sort by."""

import itertools
import math

import numpy as np

from mpc_service.contract.job.design import TICK_BITS, Survival
from parties.learning.local.survival import stratum_numbers, word_units
from parties.tensor import SecretTensor

Keys = list[tuple[SecretTensor, int]]  # Vectors of whole numbers with their bits, the one that counts most first.


class SurvivalTimes:
    """A secret survival label as keys to sort by: the stratum, and then the high and the low part of a tick.

    Attributes:
        events: A column with 1 for each event within the range.
        exit_keys: The keys of the times at which the rows leave.
        causes: A column for each cause that the label tells apart, with 1 for its events, within the range or not.
        levels: For each stratifying column, the indicators of its levels.
        has_entries: Whether a row is at risk at only some of the earlier keys, because of strata or starts.
    """

    def __init__(self, survival: Survival, label: SecretTensor) -> None:
        words = (label * word_units(survival)).at(0)
        self.events = (words[:, [Survival.WITHIN]] * words[:, [Survival.EVENT]]).at(0)
        self.causes = words[:, Survival.CAUSE : Survival.CAUSE + len(survival.causes)]
        self.has_entries = survival.has_starts or bool(survival.strata)
        edges = np.cumsum([survival.first_level, *survival.strata]).tolist()
        self.levels = [words[:, start:stop] for start, stop in itertools.pairwise(edges)]
        stratum = (words[:, survival.first_level :] @ stratum_numbers(survival)[:, None])[:, 0]
        tick_bits = survival.ticks.bit_length()
        self._bits = [(math.prod(survival.strata) - 1).bit_length(), max(0, tick_bits - TICK_BITS)]
        self._bits.append(min(tick_bits, TICK_BITS))
        self._exits = [stratum, words[:, Survival.HIGH], words[:, Survival.LOW]]
        self._entries = [stratum, stratum * 0, stratum * 0]
        if survival.has_starts:
            self._entries = [stratum, words[:, Survival.START], words[:, Survival.START + 1]]
        self.exit_keys: Keys = list(zip(self._exits, self._bits, strict=True))

    @property
    def entry_keys(self) -> Keys:
        """The keys of the times after which the rows are at risk."""
        return list(zip(self._entries, self._bits, strict=True))

    def keys_of_exits_and_entries(self) -> Keys:
        """Give the keys of all the rows' exits, followed by those of their entries."""
        return stacked_keys([self.exit_keys, self.entry_keys])


def stacked_keys(lists: list[Keys]) -> Keys:
    """Join the keys of several lists of items."""
    return [(SecretTensor.cat([key for key, _ in keys]), keys[0][1]) for keys in zip(*lists, strict=True)]


def combined_key(keys: Keys) -> tuple[SecretTensor, int]:
    """Pack keys into one whole number. It can pass the limit on magnitudes, and is only for sorting and comparing."""
    combined, combined_bits = keys[0]
    for key, bits in keys[1:]:
        combined = combined * (1 << bits) + key
        combined_bits += bits
    return combined, combined_bits
