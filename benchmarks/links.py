"""A local consortium whose nodes hear each other through a proxy that delays and paces every connection."""

import contextlib
import multiprocessing
import queue
import socket
import statistics
import threading
import time

from mpc_service.common.home import Home
from mpc_service.contract.wire import channels
from mpc_service.local import LocalConsortium

_CHUNK = 1 << 16
_IN_FLIGHT = 256  # Chunks. A sender that is further ahead must wait, as it would for a router.


def _carry(source, target, delay, bytes_a_second):
    """One direction. A chunk arrives `delay` after the link has had the time to send it."""
    chunks = queue.Queue(_IN_FLIGHT)

    def deliver():
        while chunk := chunks.get():
            time.sleep(max(0, chunk[0] - time.monotonic()))
            with contextlib.suppress(OSError):
                target.sendall(chunk[1])
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)

    threading.Thread(target=deliver, daemon=True).start()
    free = 0
    with contextlib.suppress(OSError):
        while data := source.recv(_CHUNK):
            free = max(free, time.monotonic()) + len(data) / bytes_a_second
            chunks.put((free + delay, data))
    chunks.put(None)


def _proxy(listener, port, round_trip, megabits):
    while True:
        near, _ = listener.accept()
        try:
            far = socket.create_connection((channels.LOOPBACK, port))
        except ConnectionRefusedError:
            near.close()
            continue
        for ends in ((near, far), (far, near)):
            ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=_carry, args=(*ends, round_trip / 2, megabits * 125_000), daemon=True).start()


@contextlib.contextmanager
def proxy(near_port, far_port, *shape):
    """Yields the port that it listens on. `shape` is the round trip in seconds, and Mbit/s in each direction."""
    with socket.create_server((channels.LOOPBACK, near_port)) as listener:
        process = multiprocessing.get_context("fork").Process(target=_proxy, args=(listener, far_port, *shape))
        process.start()
        try:
            yield listener.getsockname()[1]
        finally:
            process.kill()
            process.join()


def measure(*shape):
    """The round trip and the Mbit/s that a plain connection gets through the proxy."""
    with (
        socket.create_server((channels.LOOPBACK, 0)) as server,
        proxy(0, server.getsockname()[1], *shape) as port,
        socket.create_connection((channels.LOOPBACK, port)) as near,
        server.accept()[0] as far,
    ):
        trips, size = [], 32 << 20
        for _ in range(20):
            started = time.perf_counter()
            near.sendall(b"?")
            far.sendall(far.recv(1))
            near.recv(1)
            trips.append(time.perf_counter() - started)
        threading.Thread(target=near.sendall, args=(bytes(size + 1),)).start()
        far.recv(1)
        started = time.perf_counter()
        far.recv(size, socket.MSG_WAITALL)
        return statistics.median(trips), size / 125_000 / (time.perf_counter() - started)


class DistantConsortium(LocalConsortium):
    """Each node's address belongs to a proxy, and the node listens behind it."""

    def __init__(self, files, *shape):
        super().__init__(files, "data")
        self._shape = shape

    def _launch(self, name):
        if name == "frontend":
            return super()._launch(name)
        near, far = int(Home(self.home / name).card().address.rpartition(":")[2]), self._reserve_port()
        self._cleanup.enter_context(proxy(near, far, *self._shape))
        return super()._launch(name, f"--listen={channels.LOOPBACK}:{far}")
