"""No two members share a port or a folder, and a node's port still passes between its daemon and its worker."""

import contextlib
import socket
from unittest import mock

import pytest
from support.clock import ManualClock
from support.cluster import enrol

from mpc_service.common import enrolment
from mpc_service.common.pages.serving import listen
from mpc_service.contract.errors import ServiceError
from mpc_service.contract.members.roster import Roster, split_address
from mpc_service.contract.wire import channels
from parties.node.presence import Presence
from parties.transport.probing import ping

ROLES = {"north": "party", "south": "party", "frontend": "frontend"}


@pytest.fixture
def stack():
    with contextlib.ExitStack() as made:
        yield made


@pytest.fixture
def homes(tmp_path, stack):
    return enrol(tmp_path, stack, ROLES)


def grpc_server(stack, home, address):
    server = channels.listen(home, address, threads=1)
    server.start()
    stack.callback(server.stop, None)


def http_server(stack, home, address):
    """That of REST, or of an owner's page."""
    stack.enter_context(listen(*split_address(address), "Choose another."))


def other_program(stack, home, address):
    stack.enter_context(socket.create_server(split_address(address), reuse_port=True))


@pytest.mark.parametrize("first", [grpc_server, http_server, other_program])
@pytest.mark.parametrize("second", [grpc_server, http_server])
def test_a_port_that_is_in_use_is_refused(homes, stack, first, second):
    address = homes[0].card().address
    first(stack, homes[0], address)
    with pytest.raises(ServiceError, match=f"Cannot listen on .*{split_address(address)[1]}"):
        second(stack, homes[1], address)


def test_the_port_passes_to_a_worker_and_back_while_peers_call(homes, stack):
    north, south, _ = homes
    with mock.patch.object(Presence, "_survey"):
        presence = stack.enter_context(contextlib.closing(Presence(north, None, ManualClock())))
    for _ in range(10):
        ping(south.identity(), north.card())
        presence.lend_port()
        with contextlib.ExitStack() as worker:
            server = channels.listen(north, presence.routes.listen, threads=1)
            server.start()
            worker.callback(lambda server=server: server.stop(None).wait())
            ping(south.identity(), north.card())
        presence.take_port()


def test_a_roster_points_out_members_with_one_address(homes):
    north, south, frontend = (home.card() for home in homes)
    assert "Warning" not in enrolment.describe(homes[0].roster())
    roster = Roster(members=[north, south.model_copy(update={"address": north.address}), frontend])
    *_, warning, fingerprint = enrolment.describe(roster).splitlines()
    assert warning.startswith(f"Warning: north and south have the same address, {north.address}")
    assert fingerprint.endswith(roster.fingerprint)
