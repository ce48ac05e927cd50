"""Secure aggregation, which needs no dealer.

Each pair of nodes draws a mask from a key that only those two have. One adds it to its words and the other subtracts
it, so the masks cancel in the sum. To any coalition, what the other nodes send is uniform but for its total.

These are the pairwise masks of Bonawitz and others, "Practical Secure Aggregation for Privacy-Preserving Machine
Learning" (CCS 2017), without their recovery from dropouts. A sum that lacks an owner would also lack that owner's
noise, so it stays masked, and the job waits for the owner to come back.
"""

import numpy as np

from parties.engine.randomness import Stream
from parties.engine.ring import Ring, blank
from parties.engine.session import Session, combine


class SecureSum:
    """Adds up one array from every node of a session that has `all_pairs` of keys.

    Attributes:
        member: This node's name.
    """

    def __init__(self, session: Session) -> None:
        self.session = session
        self.member = session.topology.nodes[session.rank]
        self.is_leader = session.is_leader
        others = [rank for rank in range(len(session.topology.nodes)) if rank != session.rank]
        self._streams = {rank: Stream(session.key_with(rank)) for rank in others}

    def shared(self, own: Ring) -> Ring:
        """Give each holder an additive share of the sum. Any other node gets a blank.

        Cost: rounds=0, total=8*n
        """
        session = self.session
        topology = session.topology
        masked = self._masked(own)
        terms = [masked]
        if topology.dealer:
            terms.append(session.pass_on("summand", masked.view, own.shape, session.parties, [session.parties - 1]))
        for rank in topology.input_only_ranks:
            terms.append(session.pass_on("summand", masked.view, own.shape, rank, [0]))
        if topology.input_only:
            session.end_round()
        return combine(terms) if session.is_party else blank(own.shape)

    def opened(self, own: Ring) -> Ring:
        """Give the sum to every node but a dealer, who gets zeros.

        Cost: rounds=1, total=8*n*(pairs+1)
        """
        session = self.session
        share = self.shared(own)
        total = np.zeros(own.shape, np.int64)
        if session.is_party:
            total = combine(session.announce("noisy", share, [own.shape] * session.parties, range(session.parties)))
        if input_only := session.topology.input_only_ranks:
            told = session.pass_on("noisy", total.view, own.shape, 0, input_only)
            session.end_round()
            return told if session.rank in input_only else total
        return total

    def wait_for_all(self) -> None:
        """Return once every node has got this far. Only an outside dealer does not wait.

        Cost: rounds=1, total=8*(pairs+1)
        """
        self.opened(np.zeros(1, np.int64))

    def _masked(self, own: Ring) -> Ring:
        masked = np.array(own, np.int64)
        for rank, stream in self._streams.items():
            apply = np.add if self.session.rank < rank else np.subtract
            apply(masked, stream.draw(own.shape), out=masked)
        return masked
