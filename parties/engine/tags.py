"""The keyed hashes by which IDs are matched. Whoever lacks the key learns from them only which are equal.

A tag is the CBC-MAC under AES of the digests of a match key's columns. That is a pseudorandom function for messages of
one length (Bellare, Kilian and Rogaway, "The Security of the Cipher Block Chaining Message Authentication Code", 2000),
so each match key must have an AES key of its own. Among 2^24 tags, two are equal by chance less than once in 2^78.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray

from mpc_service.common.identifiers import DIGEST_WORDS
from mpc_service.contract.job.matching import MatchKey
from parties.engine.links import bytes_of
from parties.engine.randomness import KEY_BYTES, Stream
from parties.engine.ring import Ring, blank

TAG_WORDS = DIGEST_WORDS


@dataclass(frozen=True, repr=False)
class Identifiers:
    """An owner's IDs, by column and then by slot.

    Attributes:
        digests: The digest of each value.
        is_given: Whether there is a value. Padding has none, and nor has a row that must not match.
    """

    digests: Ring
    is_given: NDArray[np.bool_]

    @classmethod
    def padding(cls, columns: int, slots: int) -> Self:
        """Make slots that match nothing."""
        return cls(blank((columns, slots, DIGEST_WORDS)), np.zeros((columns, slots), bool))

    def tags(self, key: bytes, match_key: MatchKey) -> Ring:
        """Tag each slot. One whose match key is incomplete, or is also another slot's, gets a random tag.

        So no tag occurs twice in a table, and the matcher never sees how common a name is.
        """
        tags = self._macs(key, match_key)
        slots, run_lengths = self._runs(tags, match_key)
        is_unique = np.zeros(len(tags), bool)
        is_unique[slots[run_lengths == 1]] = True
        tags[~is_unique] = Stream.fresh().draw(tags[~is_unique].shape)
        return tags

    def lookalikes(self, match_keys: list[MatchKey]) -> int:
        """Count the pairs of slots that could be matched with each other, were they in different tables."""
        size = self.is_given.shape[1]
        pairs = []
        for match_key in match_keys:
            slots, run_lengths = self._runs(self._macs(bytes(KEY_BYTES), match_key), match_key)
            first, second = np.sort(slots[run_lengths == 2].reshape(-1, 2), axis=1).T
            pairs.append(first * size + second)
        return len(np.unique(np.concatenate(pairs)))

    def _macs(self, key: bytes, match_key: MatchKey) -> Ring:
        """Run CBC-MAC for all slots at once, a block at a time."""
        cipher = Cipher(algorithms.AES(key), modes.ECB()).encryptor()
        state = blank(self.digests.shape[1:])
        for column in match_key:
            encrypted = cipher.update(bytes_of(state ^ self.digests[column]))
            state = np.frombuffer(encrypted, np.int64).reshape(state.shape)
        return state.copy()

    def _runs(self, macs: Ring, match_key: MatchKey) -> tuple[Ring, Ring]:
        """List the slots that have the whole match key, with equal ones side by side, and how many equal each."""
        complete = np.flatnonzero(self.is_given[list(match_key)].all(0))
        words = macs[complete, 0]
        order = np.argsort(words)
        starts = np.flatnonzero(np.diff(words[order])) + 1
        lengths = np.diff(starts, prepend=0, append=len(words))
        return complete[order], np.repeat(lengths, lengths)
