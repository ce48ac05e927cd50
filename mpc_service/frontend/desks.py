"""Hands each query of an endpoint to all its nodes in one order, and gathers their replies. All of it is in memory."""

import queue
import secrets
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from mpc_service.common.clock import Clock
from mpc_service.contract import limits
from mpc_service.contract.wire.queries import RefusedQueryError
from mpc_service.contract.wire.stubs.scoring_pb2 import Instruction, Query, Reply

_READY_SECONDS = 15  # How long a query waits for the nodes to have a session, as after a restart.
_ANSWER_SECONDS = 40


class _Sitting:
    """One session of an endpoint's nodes. It is over for all of them as soon as it is for one."""

    def __init__(self) -> None:
        self.instructions: dict[str, queue.SimpleQueue[Instruction | None]] = {}
        self.hang_ups: list[Callable[[], object]] = []
        self.ready: set[str] = set()
        self.replies: dict[str, Reply] = {}
        self.is_over = False


class Desk:
    """The meeting point of one endpoint's callers and the workers of its `nodes`."""

    def __init__(self, nodes: list[str], clock: Clock) -> None:
        self._nodes = nodes
        self._clock = clock
        self._changed = threading.Condition()
        self._sitting = _Sitting()
        self._turns = ThreadPoolExecutor(1)
        self._places = threading.Semaphore(limits.WAITING_QUERIES)

    @property
    def absent(self) -> list[str]:
        """The nodes that are not there or, once all are, those that are not ready yet."""
        sitting = self._sitting
        present = sitting.ready if len(sitting.instructions) == len(self._nodes) else sitting.instructions
        return [node for node in self._nodes if node not in present]

    def attend(
        self,
        node: str,
        replies: Iterator[Reply],
        hang_up: Callable[[], object],
        when_over: Callable[[Callable[[], None]], bool],
    ) -> Iterator[Instruction]:
        """Serve one worker's call: yield its instructions, and take the reply to each. The last two are the call's."""
        instructions: queue.SimpleQueue[Instruction | None] = queue.SimpleQueue()
        with self._changed:
            if node in self._sitting.instructions:  # Its earlier worker has gone unnoticed.
                self._end(self._sitting)
            sitting = self._sitting
            sitting.instructions[node] = instructions
            sitting.hang_ups.append(hang_up)
            if len(sitting.instructions) == len(self._nodes):
                start = Instruction(session=secrets.token_hex(16))
                for own in sitting.instructions.values():
                    own.put(start)
        if not when_over(lambda: self._end(sitting)):
            self._end(sitting)

        while instruction := instructions.get():
            yield instruction
            reply = next(replies, None)
            if reply is None:
                return
            with self._changed:
                if instruction.session:
                    sitting.ready.add(node)
                else:
                    sitting.replies[node] = reply
                self._changed.notify_all()

    def ask(self, query: Query) -> Future[dict[str, Reply]]:
        """Queue a query. The future gives each node's reply, or raises `RefusedQueryError`."""
        if not self._places.acquire(blocking=False):
            raise RefusedQueryError("too fast", f"{limits.WAITING_QUERIES} queries are waiting. Ask again later.")
        future = self._turns.submit(self._answer, query, self._clock.monotonic() + _READY_SECONDS)
        future.add_done_callback(lambda _: self._places.release())
        return future

    def _answer(self, query: Query, deadline: float) -> dict[str, Reply]:
        with self._changed:
            if not self._changed.wait_for(lambda: not self.absent, max(0, deadline - self._clock.monotonic())):
                message = f"The endpoint is waiting for {', '.join(self.absent)}. Nothing was counted. Ask again later."
                raise RefusedQueryError("unavailable", message)
            sitting = self._sitting
            sitting.replies = {}
            for node, instructions in sitting.instructions.items():
                instructions.put(Instruction(heading=query.heading, part=query.parts.get(node)))

            self._changed.wait_for(lambda: sitting.is_over or len(sitting.replies) == len(self._nodes), _ANSWER_SECONDS)
            if len(sitting.replies) == len(self._nodes):
                return sitting.replies
            self._end(sitting)
            message = (
                "A node dropped out while it answered. The query may have been counted. Ask again once the endpoint's "
                "status is waiting for none."
            )
            raise RefusedQueryError("unavailable", message)

    def _end(self, sitting: _Sitting) -> None:
        """End every call of a session, so that each node starts a new worker."""
        with self._changed:
            if sitting.is_over:
                return
            sitting.is_over = True
            self._sitting = _Sitting()
            for instructions in sitting.instructions.values():
                instructions.put(None)
            for hang_up in sitting.hang_ups:
                hang_up()
            self._changed.notify_all()
