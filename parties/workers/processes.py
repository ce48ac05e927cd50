"""Workers that are processes on the node's own machine, each at the end of a pipe that nobody else has."""

import os
import queue
import socket
import struct
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection

from mpc_service.common.forks import Child, ForkServer
from mpc_service.contract.errors import ServiceError
from parties.transport.mesh import WorkerLinks
from parties.transport.tunnels import Routes
from parties.workers.hosts import WorkerLostError
from parties.workers.server import Server

FROZEN_SECONDS = 60

_BEAT_SECONDS = 1
_BEAT = b""  # Says that a worker is still at work.
_DIED = "one of its workers died. See that node's log, and whether it ran out of memory"
_FROZE = "one of its workers froze, and was stopped. See that node's log and its machine"


class Processes:
    """Forks workers from a copy of this process as it is now, so make it before there are threads or connections.

    The copy first calls `prepare`.
    """

    def __init__(self, prepare: Callable[[], object]) -> None:
        self._forks = ForkServer.forked(prepare)

    def start(self) -> "_Process":
        """Fork a worker."""
        try:
            return _Process(self._forks.start(_serve))
        except ServiceError:
            raise WorkerLostError(_DIED) from None


class _Process:
    def __init__(self, child: Child) -> None:
        self._child = child
        self._silent_seconds = 0.0
        with socket.socket(fileno=os.dup(child.pipe.fileno())) as pipe:
            for timeout in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):  # It may freeze in the middle of a message.
                pipe.setsockopt(socket.SOL_SOCKET, timeout, struct.pack("ll", FROZEN_SECONDS, 0))

    def send(self, message: bytes) -> None:
        try:
            self._child.pipe.send_bytes(message)
        except OSError as error:
            raise _lost(error) from None

    def receive(self, seconds: float) -> bytes | None:
        try:
            if self._child.pipe.poll(seconds):
                self._silent_seconds = 0
                return self._child.pipe.recv_bytes() or None
        except (EOFError, OSError) as error:
            raise _lost(error) from None
        self._silent_seconds += seconds
        if self._silent_seconds > FROZEN_SECONDS:
            raise WorkerLostError(_FROZE)
        return None

    def routes(self, own: Routes, links: WorkerLinks) -> Routes:
        return own

    def stop(self) -> None:
        self._child.kill()
        self._child.pipe.close()
        self._child.wait()


def _lost(error: Exception) -> WorkerLostError:
    return WorkerLostError(_FROZE if isinstance(error, BlockingIOError) else _DIED)


def _serve(pipe: Connection) -> None:
    """Answer calls until the pipe closes. A thread takes them in, so that the sender never waits for an earlier one."""
    calls: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    sending = threading.Lock()
    is_at_work = threading.Event()

    def take_in() -> None:
        try:
            while True:
                calls.put(pipe.recv_bytes())
        finally:
            os._exit(0)

    def send(message: bytes) -> None:
        with sending:
            try:
                pipe.send_bytes(message)
            except OSError:
                os._exit(0)

    def beat() -> None:
        while is_at_work.wait():
            send(_BEAT)
            time.sleep(_BEAT_SECONDS)

    for task in (take_in, beat):
        threading.Thread(target=task, daemon=True).start()
    server = Server()
    while True:
        call = calls.get()
        is_at_work.set()
        answer = server.answer(call)
        is_at_work.clear()
        send(answer)
