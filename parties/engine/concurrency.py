"""Runs independent protocols in the same rounds, so that together they wait only as often as the longest does.

Each protocol is a branch, with masks from streams of its own. At a party the branches take turns: each runs until it
ends a round, and what they have all queued is then sent at once. The dealer never waits, so it runs one after another,
and sends all that it deals for a branch as one message. Nothing is sent that would not be sent otherwise.
"""

import contextlib
import contextvars
import queue
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import Any

from parties.engine.links import Links
from parties.engine.randomness import Stream
from parties.engine.session import Session

_TAG = "deal"


def together(session: Session, *protocols: Callable[[], Any]) -> list[Any]:
    """Run the protocols, and give their results. None may use what another makes, or open a value that another uses.

    Each must deal something. They may only mask, deal and open, and may call neither this nor `Session.alike`.
    For one truncation beside two in turn, each of n elements:

    Cost: rounds=2, opened=3*8*n, dealt=3*12*n
    """
    branches = [_Branch(session, protocol) for protocol in protocols]
    if session.is_dealer:
        return [branch.deal() for branch in branches]

    with ThreadPoolExecutor(len(branches), "branch") as pool:
        try:
            results = [branch.start(pool) for branch in branches]
            waiting = branches
            while waiting := [branch for branch in waiting if branch.take_turn()]:
                session.end_round()
        finally:
            for branch in branches:
                branch.cancel()
    return [result.result() for result in results]


class _Branch:
    """One protocol, and the links that it sees in place of the session's. At a party it has a thread of its own."""

    def __init__(self, session: Session, protocol: Callable[[], Any]) -> None:
        self._session = session
        self._protocol = protocol
        self._mesh: Links = session.mesh
        self.topology = session.topology
        self.rank = session.rank
        self._streams = [Stream(stream.key()) for stream in session.streams]
        self._to_deal: list[memoryview] = []
        self._dealt = memoryview(b"")
        self._result: Future[Any] = Future()
        self._may_go_on: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._is_unfinished: queue.SimpleQueue[bool] = queue.SimpleQueue()

    def deal(self) -> Any:
        """Run the protocol at the dealer."""
        with self._in_session():
            result = self._protocol()
        if not self._to_deal:
            raise RuntimeError("a protocol that runs beside others has dealt nothing")
        self._mesh.send(self._session.parties - 1, _TAG, memoryview(b"".join(self._to_deal)))
        return result

    def start(self, pool: ThreadPoolExecutor) -> Future[Any]:
        """Take what was dealt for the protocol, and have it wait for its first turn."""
        if self.rank == self._session.parties - 1:
            self._dealt = memoryview(self._mesh.receive(self._session.parties, _TAG, None))
        self._result = pool.submit(contextvars.copy_context().run, self._run)
        return self._result

    def take_turn(self) -> bool:
        """Let the protocol run until it ends a round, or else to its end. Return whether it has more to do."""
        with self._in_session():
            self._may_go_on.put(True)
            is_unfinished = self._is_unfinished.get()
        if not is_unfinished:
            self._result.result()  # This raises what the protocol raised.
        return is_unfinished

    def cancel(self) -> None:
        """End the protocol's thread, if it still waits for a turn."""
        self._may_go_on.put(False)

    @property
    def sent(self) -> int:
        """The bytes of payload that the node has sent so far."""
        return self._mesh.sent

    def send(self, rank: int, tag: str, data: memoryview) -> None:
        """Queue a party's message, or keep the dealer's until the protocol has ended."""
        if self._session.is_dealer:
            self._to_deal.append(data)
        else:
            self._mesh.send(rank, tag, data)

    def flush(self) -> None:
        """Wait until the other branches have ended this round too, and all has been sent."""
        self._is_unfinished.put(True)
        self._wait_for_turn()

    def receive(self, rank: int, tag: str, size: int | None) -> bytes | memoryview:
        """Give the next part of what was dealt, or wait for a party's message."""
        if rank != self._session.parties:
            return self._mesh.receive(rank, tag, size)
        part = self._dealt[:size]
        self._dealt = self._dealt[size:]
        return part

    def _run(self) -> Any:
        try:
            self._wait_for_turn()
            return self._protocol()
        finally:
            self._is_unfinished.put(False)

    def _wait_for_turn(self) -> None:
        if not self._may_go_on.get():
            raise CancelledError

    @contextlib.contextmanager
    def _in_session(self) -> Iterator[None]:
        """Give the session this branch's links and streams. The rounds that the branch counts are not the session's."""
        session = self._session
        streams = session.streams
        rounds = session.rounds
        session.mesh = self
        session.streams = self._streams
        try:
            yield
        finally:
            session.mesh = self._mesh
            session.streams = streams
            session.rounds = rounds
