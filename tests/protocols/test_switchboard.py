"""Many meshes share a node's one port, and a caller that is no member costs the node little."""

import contextlib
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import grpc
import psutil
import pytest
from support.clock import ManualClock
from support.cluster import enrol
from support.deployment import eventually

from mpc_service.common.forks import ForkServer
from mpc_service.contract.errors import ServiceError
from mpc_service.contract.members.identity import Identity
from mpc_service.contract.members.roster import split_address
from mpc_service.contract.plan.topology import Topology
from mpc_service.contract.wire import channels
from mpc_service.contract.wire.stubs.peer_pb2 import PullRequest
from parties.node.presence import Presence
from parties.transport import switchboard
from parties.transport.mesh import Mesh, pull
from parties.transport.probing import ping
from parties.transport.splicing import Splicer, Splices
from parties.transport.tunnels import Routes

TOPOLOGY = Topology.of(["north", "south"], None)


@pytest.fixture
def stack():
    with contextlib.ExitStack() as made:
        yield made


@pytest.fixture
def homes(tmp_path, stack):
    return enrol(tmp_path, stack, {"north": "party", "south": "party", "dealer": "dealer", "frontend": "frontend"})[:3]


def present(stack, home):
    return stack.enter_context(contextlib.closing(Presence(home, None, ManualClock(), Splices(99).join, lambda: True)))


def call(stack, home):
    return stack.enter_context(socket.create_connection(split_address(home.card().address), timeout=30))


def is_hung_up_on(connection):
    try:
        return connection.recv(1) == b""
    except ConnectionResetError:
        return True


def test_attempts_share_the_port_and_probes_are_answered_meanwhile(homes, stack):
    routes = [present(stack, home).routes for home in homes]
    payloads = {attempt: os.urandom(3 << 20) for attempt in "abc"}
    all_connected = threading.Barrier(3 * len(payloads))

    def take_part(attempt, rank):
        with Mesh(homes[rank], TOPOLOGY, PullRequest(attempt=attempt), routes[rank]) as mesh:
            all_connected.wait(60)
            ping(homes[rank].identity(), homes[rank - 1].card())
            if rank < 2:
                mesh.send(1 - rank, "rows", memoryview(payloads[attempt]))
                mesh.flush()
                return bytes(mesh.receive(1 - rank, "rows", None))
            return None

    with ThreadPoolExecutor(all_connected.parties) as pool:
        parts = {(attempt, rank): pool.submit(take_part, attempt, rank) for attempt in payloads for rank in range(3)}
        for (attempt, rank), part in parts.items():
            assert part.result() == (payloads[attempt] if rank < 2 else None)


def test_a_probe_that_is_hung_up_on_calls_again(homes, stack):
    present(stack, homes[1])
    outcomes = [ConnectionResetError, mock.DEFAULT]
    with mock.patch.object(
        switchboard, "_peek_at_hello", wraps=switchboard._peek_at_hello, side_effect=outcomes
    ) as peek:
        ping(homes[0].identity(), homes[1].card())
    assert peek.call_count == 2


def test_an_attempt_that_starts_alone_is_reached_without_the_switchboard_and_then_leaves_the_port(homes, stack):
    join = mock.Mock()
    for home in homes:
        stack.callback(switchboard.Switchboard(home.card().address, join, join).close)
    meshes = [Mesh(home, TOPOLOGY, PullRequest(), Routes(home.card().address, is_shared=True)) for home in homes]

    def take_part(rank):
        with meshes[rank] as mesh:
            eventually(lambda: listeners_on(mesh.routes.listen) == 1)
            if rank < 2:
                mesh.send(1 - rank, "rows", memoryview(b"still here"))
                mesh.flush()
                assert mesh.receive(1 - rank, "rows", None) == b"still here"

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(take_part, range(3)))
    join.assert_not_called()


def listeners_on(address):
    _, port = split_address(address)
    return sum(own.status == "LISTEN" and own.laddr.port == port for own in psutil.Process().net_connections("tcp"))


def test_a_line_still_takes_only_the_rosters_certificates_and_shows_its_own(homes, stack):
    north, south, dealer = homes
    request = PullRequest(attempt="a", worker=1)
    mesh = Mesh(dealer, TOPOLOGY, request, present(stack, dealer).routes)
    mesh._server.start()
    stack.callback(mesh._close, patiently=False)

    def is_accepted(identity, member, worker=1):
        line = switchboard.line_of("a", worker)
        with channels.dial(identity, member, line=line) as channel, contextlib.suppress(grpc.RpcError):
            return bool(next(pull(channel, request)))

    elsewhere = south.card().model_copy(update={"address": dealer.card().address})
    assert not is_accepted(Identity.create("north", "party", north.card().address), dealer.card())
    assert not is_accepted(north.identity(), elsewhere)
    assert not is_accepted(north.identity(), dealer.card(), worker=2)
    assert is_accepted(north.identity(), dealer.card())


def test_a_port_leads_to_no_line_of_another_node_on_the_same_machine(homes, stack):
    north, south, dealer = homes
    present(stack, south)
    request = PullRequest(attempt="a", worker=1)
    mesh = Mesh(dealer, TOPOLOGY, request, present(stack, dealer).routes)
    mesh._server.start()
    stack.callback(mesh._close, patiently=False)
    by_way_of_south = dealer.card().model_copy(update={"address": south.card().address})
    channel = channels.dial(north.identity(), by_way_of_south, line=switchboard.line_of("a", 1))
    with channel, pytest.raises(grpc.RpcError):
        next(pull(channel, request))


@pytest.mark.parametrize("sent", [b"GET / HTTP/1.1\r\n\r\n", b"\x16\x03\x01\xff\xff", b"\x16\x03\x01\x02\x00half", b""])
def test_a_caller_without_a_whole_hello_is_hung_up_on(homes, stack, sent):
    join = mock.Mock()
    with mock.patch.object(switchboard, "HELLO_SECONDS", 0.1):
        stack.callback(switchboard.Switchboard(homes[0].card().address, join, join).close)
        caller = call(stack, homes[0])
        caller.sendall(sent)
        assert is_hung_up_on(caller)
    join.assert_not_called()


def test_only_so_many_callers_may_keep_the_switchboard_waiting(homes, stack):
    with mock.patch.multiple(switchboard, WAITING_CALLERS=2, HELLO_SECONDS=600):
        present(stack, homes[0])
        silent = [call(stack, homes[0]) for _ in range(2)]
        assert is_hung_up_on(call(stack, homes[0]))
    for caller in silent:
        caller.close()

    def answers():
        with contextlib.suppress(ServiceError):
            return ping(homes[1].identity(), homes[0].card())

    eventually(answers)


def joined(stack, join):
    """The outer ends of two connections whose inner ends have been joined."""
    left, inner_left = socket.socketpair()
    right, inner_right = socket.socketpair()
    with inner_left, inner_right:
        join(inner_left, inner_right)
    for end in (left, right):
        stack.enter_context(end).settimeout(60)
    return left, right


def test_splices_are_limited_in_number_and_deliver_all_before_they_end(stack):
    splices = Splices(most=1)
    left, right = joined(stack, splices.join)
    left.sendall(b"1")
    assert right.recv(1) == b"1"
    assert is_hung_up_on(joined(stack, splices.join)[0])
    right.sendall(b"last")
    right.close()
    assert left.recv(4) == b"last"
    assert is_hung_up_on(left)


def test_a_splicer_that_dies_is_replaced(stack):
    forks = stack.enter_context(contextlib.closing(ForkServer.spawned([], dict(os.environ))))
    splicer = stack.enter_context(contextlib.closing(Splicer(forks, most=9)))
    for _ in range(2):
        left, right = joined(stack, splicer.join)
        left.sendall(b"1")
        assert right.recv(1) == b"1"
        splicer._child.kill()
        splicer._child.wait()
        assert is_hung_up_on(right)
