"""gRPC over mutual TLS between members. No other kind of channel exists."""

import os
import socket
import ssl
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, cast

import grpc

from mpc_service.contract.errors import ServiceError, required
from mpc_service.contract.members.identity import TLS_NAME, Identity, Membership
from mpc_service.contract.members.roster import Member
from mpc_service.contract.version import VERSION
from mpc_service.contract.wire.proxies import proxy_for
from mpc_service.contract.wire.stubs.probe_pb2 import PingRequest, Pong
from mpc_service.contract.wire.stubs.probe_pb2_grpc import ProbeServicer, add_ProbeServicer_to_server

LOOPBACK = "127.0.0.1"
FILLER_BYTES = 2 << 20  # The most that a ping may ask for, to measure a link's bandwidth.

# gRPC's own resolver waits for a name server even if /etc/hosts has the name. The system's agrees with other programs.
os.environ.setdefault("GRPC_DNS_RESOLVER", "native")
# Or it logs a line, not in JSON, for each port check, each member who is away, and each server name with a line.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

# gRPC's own threads send and answer the pings, so a node that is busy computing does not look dead.
_KEEPALIVE: list[tuple[str, Any]] = [
    ("grpc.keepalive_time_ms", 5_000),
    ("grpc.keepalive_timeout_ms", 15_000),
    ("grpc.http2.ping_timeout_ms", 15_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.max_ping_strikes", 0),
]


def dial(identity: Identity, member: Member, through: str | None = None, line: str = "") -> grpc.Channel:
    """Open a channel to `member` that accepts no certificate but that member's.

    It connects to the member's own address, by way of this process's proxy if it has one. `through` gives a local
    address to dial instead, such as a tunnel to the relay.

    A `line` names one of the workers that share a node's port. It takes the place of a port in the server's name,
    which gRPC sends whole in its TLS hello, and of which it checks only the host.
    """
    address = through or required(member.address)
    proxy = None if through else proxy_for(address)
    credentials = grpc.ssl_channel_credentials(
        member.certificate.encode(), identity.key, identity.member.certificate.encode()
    )
    options = [
        *_KEEPALIVE,
        ("grpc.ssl_target_name_override", f"{TLS_NAME}:{line}" if line else TLS_NAME),
        ("grpc.http_proxy", proxy.secret_url) if proxy else ("grpc.enable_http_proxy", 0),
        ("grpc.enable_retries", 0),
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 500),
        ("grpc.min_reconnect_backoff_ms", 10_000),  # In fact, how long a connection may take to make.
        ("grpc.dns_min_time_between_resolutions_ms", 1_000),
        ("SingleThreadedUnaryStream", 1),  # Read streams in the calling thread, which saves a switch each round.
    ]
    return grpc.secure_channel(f"dns:///{address}", credentials, options)


def listen(membership: Membership, address: str, threads: int, beside_switchboard: bool = False) -> grpc.Server:
    """Return a server on `address` that is not yet started, and that already has the service which answers pings.

    Only members of the roster, as it is at the time, complete a handshake with it. The port must be free, unless the
    server is to listen `beside_switchboard`.
    """
    in_use = None

    def if_changed() -> grpc.ServerCertificateConfiguration | None:
        """Return a new TLS configuration if the identity or the roster has changed. gRPC asks before each handshake.

        It can crash if it is given a new one while another handshake is starting, so None keeps the one that it has.
        """
        nonlocal in_use
        identity = membership.identity()
        roster = membership.roster()
        previous = in_use
        in_use = (identity, roster)
        if in_use == previous:
            return None
        key_pair = identity.key, identity.member.certificate.encode()
        trusted = "".join(member.certificate for member in roster.members)
        return grpc.ssl_server_certificate_configuration([key_pair], trusted.encode())

    credentials = grpc.dynamic_ssl_server_credentials(if_changed(), if_changed, True)  # type: ignore[arg-type]
    # By default gRPC sets SO_REUSEPORT, with which two servers can bind one port and each get half of its calls.
    options = [
        *_KEEPALIVE,
        ("grpc.so_reuseport", int(beside_switchboard)),
        ("grpc.server_handshake_timeout_ms", 20_000),
    ]
    server = grpc.server(ThreadPoolExecutor(threads), options=options)
    add_ProbeServicer_to_server(_Probe(membership), server)
    try:
        server.add_secure_port(address, credentials)
    except RuntimeError:
        raise cannot_listen(address) from None
    return server


def cannot_listen(address: str) -> ServiceError:
    """Return the error for an address that could not be bound."""
    return ServiceError(
        f"Cannot listen on {address}. Stop the program that uses the port or, if that is not this machine's own "
        "address, give one that is with --listen."
    )


def caller(context: grpc.ServicerContext, members: Sequence[Member]) -> Member:
    """Return which of `members` made a call, by its exact certificate. The call is aborted if it is none of them."""
    pems = cast(list[bytes], context.auth_context()["x509_pem_cert"])
    shown = [ssl.PEM_cert_to_DER_cert(pem.decode()) for pem in pems]
    known = [
        member for member in members if member.certificate and ssl.PEM_cert_to_DER_cert(member.certificate) in shown
    ]
    if not known:
        context.abort(grpc.StatusCode.PERMISSION_DENIED, "this certificate has no part here")
    return known[0]


def reserve_port(port: int = 0, host: str = LOOPBACK) -> socket.socket:
    """Reserve a port at an IPv4 address, on which servers can then start and stop.

    While the returned socket stays bound, the system does not give the port out as an ephemeral one. It does not
    listen, so Linux lets one server at a time bind the port beside it, provided that both set SO_REUSEADDR.
    """
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((host, port))
    return holder


def address_of(bound: socket.socket) -> str:
    """Return the HOST:PORT of a socket from `reserve_port`."""
    host, port = bound.getsockname()
    return f"{host}:{port}"


class _Probe(ProbeServicer):
    """Answers other members' pings, by which they check versions, clocks and rosters and measure their links."""

    def __init__(self, membership: Membership) -> None:
        self._membership = membership

    def Ping(self, request: PingRequest, context: grpc.ServicerContext) -> Pong:
        """Report this member's version, time and roster to a member of that roster."""
        roster = self._membership.roster()
        caller(context, roster.members)
        filler = bytes(min(request.size, FILLER_BYTES))
        return Pong(version=VERSION, time=time.time(), roster=roster.fingerprint, filler=filler)
