"""Shares a node's one port among the workers of all its attempts, with TLS still from end to end.

Each worker listens on a line: a Unix socket that is named after the node's port, the attempt and the worker. A caller
names the line in the server name of its TLS hello. The switchboard peeks at that hello, and joins the connection to
the line. It holds no key, and whatever a caller writes, it connects to nothing but a line of this node.

That hop costs a few percent of a job's processor time. So a worker may also listen on the port itself while its peers
connect. The kernel then gives it every new connection, and it must stop listening as soon as one is for another line.
"""

import contextlib
import ctypes
import hashlib
import re
import socket
import struct
import threading
import time
from collections.abc import Callable

from mpc_service.contract.members.identity import TLS_NAME
from mpc_service.contract.members.roster import split_address
from mpc_service.contract.wire import channels

PROBES = "probes"  # The line of every caller that names none.
HELLO_SECONDS = 10
WAITING_CALLERS = 256  # How many may be sending their hellos at once.

_UNREAD_MILLISECONDS = 60_000
_RECORD_HEADER_BYTES = 5
_RECORD_BYTES = 1 << 14  # The most that TLS allows.
_HANDSHAKE = 0x16
_SO_ATTACH_REUSEPORT_CBPF = 51
_BPF_RETURN = 0x06
_LINE_DIGITS = 32
_NAMED_LINE = re.compile(rf"{re.escape(TLS_NAME)}:([0-9a-f]{{{_LINE_DIGITS}}})".encode())

Join = Callable[[socket.socket, socket.socket], None]
"""Starts to forward between two connections. The caller then closes its own descriptors of them."""


def line_of(attempt: str, worker: int = 0) -> str:
    """Name the line of an attempt's worker. It is the same at every node."""
    return hashlib.sha256(f"{attempt} {worker}".encode()).hexdigest()[:_LINE_DIGITS]


def line_address(listen: str, line: str) -> str:
    """Return where a gRPC server must listen, to get a line's calls from the switchboard on `listen`."""
    return f"unix-abstract:{_socket_name(listen, line)}"


class Switchboard:
    """Listens on `listen` until it is closed. Connections that it has joined go on after that."""

    def __init__(self, listen: str, join_probe: Join, join_worker: Join) -> None:
        self._listen = listen
        self._join_probe = join_probe
        self._join_worker = join_worker
        self._places = threading.Semaphore(WAITING_CALLERS)
        self._closed = threading.Event()
        self._listeners = _bind(listen)
        self._threads = [threading.Thread(target=self._accept, args=(one,), daemon=True) for one in self._listeners]
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        """Give up the port."""
        self._closed.set()
        for listener, thread in zip(self._listeners, self._threads, strict=True):
            with listener, contextlib.suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)  # Closing alone would not wake the thread.
                thread.join()

    def _accept(self, listener: socket.socket) -> None:
        while not self._closed.is_set():
            try:
                caller = listener.accept()[0]
            except OSError:  # The port is closed, or the process has no descriptor to spare just now.
                self._closed.wait(0.1)
                continue
            if self._places.acquire(blocking=False):
                threading.Thread(target=self._put_through, args=(caller,), daemon=True).start()
            else:
                caller.close()

    def _put_through(self, caller: socket.socket) -> None:
        """Join a caller to its line. If no worker listens there yet, the caller is hung up on, and tries again."""
        try:
            with caller, socket.socket(socket.AF_UNIX) as callee, contextlib.suppress(OSError):
                named = _NAMED_LINE.search(_peek_at_hello(caller))
                callee.settimeout(HELLO_SECONDS)
                callee.connect("\0" + _socket_name(self._listen, named[1].decode() if named else PROBES))
                callee.settimeout(None)
                _prepare_for_splicing(caller)
                join = self._join_worker if named else self._join_probe
                join(caller, callee)
        finally:
            self._places.release()


class ForwardedLine:
    """A line of the switchboard on `listen` whose worker is on another host, and listens there at `address`."""

    def __init__(self, listen: str, line: str, address: str, join: Join) -> None:
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind("\0" + _socket_name(listen, line))
        self._listener.listen()
        threading.Thread(target=self._forward, args=(split_address(address), join), daemon=True).start()

    def close(self) -> None:
        """Take no more calls."""
        with self._listener, contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)

    def _forward(self, address: tuple[str, int], join: Join) -> None:
        """Until the worker listens, its callers are hung up on, and try again."""
        while True:
            try:
                caller = self._listener.accept()[0]
            except OSError:
                return
            with caller, contextlib.suppress(OSError), socket.create_connection(address, HELLO_SECONDS) as callee:
                _prepare_for_splicing(callee)
                join(caller, callee)


def _prepare_for_splicing(connection: socket.socket) -> None:
    """Have a TCP connection block, send at once, and end if its other side takes nothing for long."""
    connection.settimeout(None)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNREAD_MILLISECONDS)


def _socket_name(listen: str, line: str) -> str:
    """Name a socket in Linux's abstract namespace, where none outlives its process. A name has at most 107 bytes."""
    return f"mpc-party-{hashlib.sha256(listen.encode()).hexdigest()[:16]}-{line}"


def _bind(listen: str) -> list[socket.socket]:
    """Listen on each address of the host that this machine has. A wildcard covers IPv4 and IPv6.

    The sockets are of the kind that gRPC would make, since the kernel chooses only among listeners of one kind.
    """
    host, port = split_address(listen)
    addresses: dict[str, None] = {}
    with contextlib.suppress(OSError, UnicodeError):
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        addresses = dict.fromkeys(str(address[0]) for *_, address in found)
    has_ipv6 = _has_ipv6()
    listeners = []
    for address in addresses:
        if has_ipv6 and ":" not in address:
            address = "::" if address == "0.0.0.0" else f"::ffff:{address}"
        with contextlib.suppress(OSError):
            listeners.append(_listener(socket.AF_INET6 if ":" in address else socket.AF_INET, address, port))
    if not listeners:
        raise channels.cannot_listen(listen)
    return listeners


def _has_ipv6() -> bool:
    try:
        with socket.socket(socket.AF_INET6) as trial:
            trial.bind(("::1", 0))
    except OSError:
        return False
    return True


def _listener(family: socket.AddressFamily, address: str, port: int) -> socket.socket:
    """Listen on a port that nothing else listens on, and then let this user's other processes listen beside it."""
    with contextlib.ExitStack() as cleanup:
        listener = cleanup.enter_context(socket.socket(family))
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if family == socket.AF_INET6:
            listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        listener.bind((address, port))
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)  # Set before binding, it would hide a conflict.
        listener.listen(socket.SOMAXCONN)
        cleanup.pop_all()
    _prefer_second_listener(listener)
    return listener


def _prefer_second_listener(listener: socket.socket) -> None:
    """Have the kernel give each new connection to the port's second listener, whenever there is one.

    socket(7) describes the option. Its program here is "return 1". Where it is lacking, the listeners take turns.
    """
    instruction = ctypes.create_string_buffer(struct.pack("HBBI", _BPF_RETURN, 0, 0, 1))
    program = struct.pack("HP", 1, ctypes.addressof(instruction))
    with contextlib.suppress(OSError):
        listener.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_REUSEPORT_CBPF, program)


def _peek_at_hello(caller: socket.socket) -> bytes:
    """Return a caller's first TLS record, and leave it to be read. Raise `OSError` unless a hello comes in time."""
    deadline = time.monotonic() + HELLO_SECONDS
    header = _peek(caller, _RECORD_HEADER_BYTES, deadline)
    length = int.from_bytes(header[-2:])
    if header[0] != _HANDSHAKE or length > _RECORD_BYTES:
        raise ConnectionError("The caller does not speak TLS.")
    return _peek(caller, _RECORD_HEADER_BYTES + length, deadline)


def _peek(caller: socket.socket, size: int, deadline: float) -> bytes:
    caller.settimeout(max(deadline - time.monotonic(), 0.001))
    caller.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, size)  # The wait then lasts until that much has come.
    data = caller.recv(size, socket.MSG_PEEK)
    caller.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1)
    if len(data) < size:
        raise ConnectionError("The caller hung up.")
    return data
