"""Oblivious reading of a secret hash table: no node learns the bucket, the key, or whether the key is there.

The reader shares a selector with a 1 for one bucket, and a key. One product with the whole table gives that bucket on
shares, and the key is compared with each of its entries. All that is opened is masked, and no size depends on the
reader's choice. The traffic grows with the buckets plus the size of one, and only local work with the whole table.
"""

import numpy as np

from parties.engine import comparison
from parties.engine.arithmetic import multiply
from parties.engine.bilinear import ELEMENTWISE, MATMUL
from parties.engine.session import Session
from parties.engine.shared import Shared
from parties.engine.storage import MaskedRows


class SecretTable:
    """A table of `buckets` runs of entries. An entry starts with its key, which is below 2^62."""

    def __init__(self, entries: Shared, buckets: int) -> None:
        """Mask the table, once for all reads.

        Cost: rounds=1, opened=8*n
        """
        self._width = entries.shape[1]
        by_bucket = entries.rearrange(lambda share: share.reshape(buckets, -1))
        self._rows = MaskedRows(entries.session, *by_bucket.shape)
        self._rows.append(by_bucket)

    def read(self, selector: Shared, key: Shared) -> Shared:
        """Give, as one row, the rest of the selected bucket's entry that has this key, or zeros if none has.

        With n entries in a bucket, each of a key and one more word:

        Cost: rounds=7, opened=8*buckets+(8+2*(4*8+8+1)/8+32)*n, dealt=(24+32+2*((4*30+22)/8+8))*n+8
        """
        column = selector.rearrange(lambda share: share[:, None])
        bucket = self._rows.weighted_sums(0, column).linear(lambda share: share.reshape(-1, self._width))
        difference = bucket.linear(lambda share: share[:, 0]) - key
        is_below = comparison.below(difference, np.array([1, 0]), 64).value()
        # The two flags' difference would do for an honest key. With a key out of range it could be -1.
        at_most = is_below.linear(lambda share: share[:1])
        less = is_below.linear(lambda share: share[1:])
        is_equal = at_most - multiply(at_most, less, ELEMENTWISE)
        return multiply(is_equal, bucket.linear(lambda share: share[:, 1:]), MATMUL)


def selects_one(session: Session, selector: Shared) -> bool:
    """Tell the parties whether an untrusted selector has one 1, and otherwise zeros. The dealer is told True.

    Any other would read a combination of buckets. Modulo 2^64, only 0 and 1 equal their squares. So the differences
    that are opened here are all zero for every sound selector, and say nothing of it.

    Cost: rounds=2, opened=8*(2*n+1), dealt=8*n
    """
    excess = multiply(selector, selector, ELEMENTWISE) - selector
    if session.is_dealer:
        return True
    total = selector.linear(lambda share: share.sum(keepdims=True)) - Shared.public(session, np.ones(1, np.int64))
    differences = np.concatenate([excess.share, total.share])
    (opened,) = session.open("selector", [differences + session.zero(differences.shape)])
    return not opened.any()
