"""Fetches a party's copies of released results from the front end, beside the daemon's main loop."""

import logging
import math
from concurrent.futures import Future, ThreadPoolExecutor

import grpc

from mpc_service.common.clock import Clock
from mpc_service.common.home import Home
from mpc_service.contract.wire import channels
from mpc_service.contract.wire.copies import RESULT_BYTES
from mpc_service.contract.wire.stubs.control_pb2 import Request
from mpc_service.contract.wire.stubs.control_pb2_grpc import ControlStub
from parties.node.copies import keep_copy, next_due
from parties.node.requests import Requests

_CALL_SECONDS = 600
_RETRY_SECONDS = 30

_log = logging.getLogger(__name__)


class Copier:
    """Asks for one result at a time, on a thread of its own, since a large one takes long to come and to verify."""

    def __init__(self, home: Home, clock: Clock) -> None:
        self._home = home
        self._clock = clock
        self._thread = ThreadPoolExecutor(1)
        self._fetching: Future[None] | None = None
        self._not_before = -math.inf

    def turn(self) -> None:
        """Start on the next result that is due, unless one is under way or the last has just failed."""
        if (self._fetching and not self._fetching.done()) or self._clock.monotonic() < self._not_before:
            return
        if job := next_due(self._home):
            self._fetching = self._thread.submit(self._copy, job)

    def close(self) -> None:
        """Wait for the result that is under way."""
        self._thread.shutdown()

    def _copy(self, job: str) -> None:
        try:
            keep_copy(self._home, Requests(self._home, self._clock).find(job), self._fetch(job))
        except Exception as error:  # The result stays due.
            cause = error.details() if isinstance(error, grpc.RpcError) else error
            _log.warning(f"The copy of a result could not be fetched just now: {cause}.", extra={"job": job})
            self._not_before = self._clock.monotonic() + _RETRY_SECONDS

    def _fetch(self, job: str) -> bytes:
        """Return what the front end sends. What is too long is cut off, and so fails verification."""
        content = bytearray()
        with channels.dial(self._home.identity(), self._home.roster().only("frontend")) as channel:
            for chunk in ControlStub(channel).FetchResult(Request(id=job), timeout=_CALL_SECONDS):
                content += chunk.data
                if len(content) > RESULT_BYTES:
                    break
        return bytes(content)
