"""No two members share a port or a folder."""

import contextlib
import socket

import pytest
from support.cluster import enrol

from mpc_service.common import enrolment
from mpc_service.common.pages.serving import listen
from mpc_service.contract.errors import ServiceError
from mpc_service.contract.members.roster import Roster, split_address
from mpc_service.contract.wire import channels
from parties.transport.switchboard import Switchboard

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


def switchboard(stack, home, address):
    stack.callback(Switchboard(address, print, print).close)


def other_program(stack, home, address):
    stack.enter_context(socket.create_server(split_address(address), reuse_port=True))


@pytest.mark.parametrize("first", [grpc_server, switchboard, http_server, other_program])
@pytest.mark.parametrize("second", [grpc_server, switchboard, http_server])
def test_a_port_that_is_in_use_is_refused(homes, stack, first, second):
    address = homes[0].card().address
    first(stack, homes[0], address)
    with pytest.raises(ServiceError, match=f"Cannot listen on .*{split_address(address)[1]}"):
        second(stack, homes[1], address)


def test_a_roster_points_out_members_with_one_address(homes):
    north, south, frontend = (home.card() for home in homes)
    assert "Warning" not in enrolment.describe(homes[0].roster())
    roster = Roster(members=[north, south.model_copy(update={"address": north.address}), frontend])
    *_, warning, fingerprint = enrolment.describe(roster).splitlines()
    assert warning.startswith(f"Warning: north and south have the same address, {north.address}")
    assert fingerprint.endswith(roster.fingerprint)
