"""Forwards between two connections inside the kernel, without copying or reading what they carry."""

import contextlib
import os
import resource
import socket
import threading
from multiprocessing.connection import Connection
from pathlib import Path

from mpc_service.common.forks import Child, ForkServer
from mpc_service.contract.errors import ServiceError

PROCESS_NAME = "mpc-splicer"

_CHUNK_BYTES = 1 << 20


class Splices:
    """Connections that threads of this process forward between. It hangs up on any pair beyond the `most`."""

    def __init__(self, most: int) -> None:
        self._places = threading.Semaphore(most)

    def join(self, one: socket.socket, other: socket.socket) -> None:
        """Forward in both directions until either connection ends. The caller's descriptors stay its own."""
        pair = one.dup(), other.dup()
        threading.Thread(target=self._forward_both_ways, args=pair, daemon=True).start()

    def _forward_both_ways(self, one: socket.socket, other: socket.socket) -> None:
        with one, other:
            if not self._places.acquire(blocking=False):
                return
            try:
                back = threading.Thread(target=_forward, args=(other, one), daemon=True)
                back.start()
                _forward(one, other)
                back.join()
            finally:
                self._places.release()


class Splicer:
    """Has a process of its own do the forwarding, so that no round of a job waits for this one's interpreter lock.

    That process starts when it is first needed, and again if it has died. It ends with this one.
    """

    def __init__(self, forks: ForkServer, most: int) -> None:
        self._forks = forks
        self._most = most
        self._child: Child | None = None
        self._lock = threading.Lock()

    def join(self, one: socket.socket, other: socket.socket) -> None:
        """Hand two connections over, as to `Splices.join`."""
        with self._lock, contextlib.suppress(ServiceError):  # Without its fork server, the node is about to stop.
            if not self._child or self._child.poll() is not None:
                self._stop()
                self._child = self._forks.start(_serve, self._most)
            with socket.socket(fileno=os.dup(self._child.pipe.fileno())) as channel:
                socket.send_fds(channel, [b"+"], [one.fileno(), other.fileno()])

    def close(self) -> None:
        """End the process, and with it all of its connections."""
        with self._lock:
            self._stop()

    def _stop(self) -> None:
        if self._child:
            self._child.pipe.close()
            self._child.kill()
            self._child.wait()
            self._child = None


def _serve(pipe: Connection, most: int) -> None:
    with contextlib.suppress(OSError):
        Path("/proc/self/comm").write_text(PROCESS_NAME)
    _, most_descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_descriptors, most_descriptors))  # A connection takes six.
    splices = Splices(most)
    channel = socket.socket(fileno=os.dup(pipe.fileno()))
    while True:
        message, descriptors, _, _ = socket.recv_fds(channel, 1, 2)
        if not message:
            return
        with contextlib.ExitStack() as stack, contextlib.suppress(OSError):
            pair = [stack.enter_context(socket.socket(fileno=descriptor)) for descriptor in descriptors]
            if len(pair) == 2:  # Fewer arrive if this process has no descriptors to spare.
                splices.join(*pair)


def _forward(source: socket.socket, sink: socket.socket) -> None:
    """Move what comes from `source` to `sink`. At its end, hang up on the sink, which ends the other direction too."""
    with contextlib.ExitStack() as stack, contextlib.suppress(OSError):
        stack.callback(_shut_down, sink)
        reader, writer = os.pipe()
        stack.callback(os.close, reader)
        stack.callback(os.close, writer)
        incoming = source.fileno()
        outgoing = sink.fileno()
        while waiting := os.splice(incoming, writer, _CHUNK_BYTES):
            while waiting:
                waiting -= os.splice(reader, outgoing, waiting)


def _shut_down(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
