"""Secure aggregation, and what a coalition can work out from all that its members hold."""

from unittest import mock

import numpy as np
import pytest
from support.cluster import recording

from parties.engine.aggregation import SecureSum

HOLDERS = ["site0", "site1"]


def words_of(rank):
    return np.arange(-3, 5) * 10**rank


@pytest.mark.parametrize(("parties", "dealer"), [(2, None), (2, "dealer"), (4, None), (4, "site2")])
def test_every_owner_gets_the_exact_sum(clusters, parties, dealer):
    def program(session):
        sums = SecureSum(session)
        return sums.shared(words_of(session.rank)), sums.opened(words_of(session.rank))

    cluster = clusters(parties, dealer, HOLDERS if dealer is None else None)
    nodes = cluster.in_session(program, only_sums=True)
    total = sum(map(words_of, range(len(nodes))))
    assert (nodes[0][0] + nodes[1][0]).tolist() == total.tolist()
    assert [opened.tolist() for _, opened in nodes[:parties]] == [total.tolist()] * parties
    assert not any(opened.any() for _, opened in nodes[parties:])


@pytest.mark.parametrize("has_own_key", [True, False])
def test_both_holders_together_learn_only_the_total_of_the_other_owners(clusters, has_own_key):
    """They take out every mask that they share with site2. The one that it shares with site3 is left."""

    def program(session):
        sums = SecureSum(session)
        if not has_own_key and session.rank > 1:
            del sums._streams[5 - session.rank]
        masks = {}
        for rank, stream in sums._streams.items():
            masks[rank] = stream.draw((8,))
            stream.draw = mock.Mock(return_value=masks[rank])
        with recording() as received:
            sums.shared(words_of(session.rank))
        return masks, {rank: np.frombuffer(data, np.int64) for rank, _, data in received}

    (first_masks, summands), (second_masks, _), *_ = clusters(4, None, HOLDERS).in_session(program, only_sums=True)
    unmasked = {rank: summands[rank] + first_masks[rank] + second_masks[rank] for rank in (2, 3)}
    assert (unmasked[2] + unmasked[3]).tolist() == (words_of(2) + words_of(3)).tolist()
    assert (unmasked[2] == words_of(2)).all() != has_own_key
