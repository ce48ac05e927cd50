"""A gateway in front of a member, as a firewall or a load balancer would be."""

import contextlib
import select
import socket
import threading

from mpc_service.contract.members.roster import split_address

IDLE_SECONDS = 8


class Gateway(contextlib.ExitStack):
    """Passes TCP on from one port to another, and ends a connection that has been idle."""

    def __init__(self, outside, inside):
        super().__init__()
        self.connections, self.inside = set(), split_address(inside)
        self._listener = self.enter_context(socket.create_server(split_address(outside)))
        self.callback(self._listener.shutdown, socket.SHUT_RDWR)
        threading.Thread(target=self._accept, daemon=True).start()

    def drop_all(self):
        for connection in list(self.connections):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._carry, args=[self._listener.accept()[0]], daemon=True).start()

    def _carry(self, near):
        self.connections.add(near)
        with contextlib.suppress(OSError), near, socket.create_connection(self.inside) as far:
            for end in (near, far):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while (ready := select.select([near, far], [], [], IDLE_SECONDS)[0]) and (data := ready[0].recv(1 << 20)):
                (far if ready[0] is near else near).sendall(data)
        self.connections.discard(near)
