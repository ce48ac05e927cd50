"""gRPC over mutual TLS between members. No other kind of channel exists."""

import ssl
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, cast

import grpc

from mpc_service.contract.errors import ServiceError
from mpc_service.contract.identity import TLS_NAME, Identity
from mpc_service.contract.roster import Member

# gRPC's own threads send and answer the pings, so a node that is busy computing does not look dead.
_KEEPALIVE: list[tuple[str, Any]] = [
    ("grpc.keepalive_time_ms", 5_000),
    ("grpc.keepalive_timeout_ms", 15_000),
    ("grpc.http2.ping_timeout_ms", 15_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.max_ping_strikes", 0),
]


def dial(identity: Identity, member: Member) -> grpc.Channel:
    """A channel that accepts no certificate but `member`'s."""
    credentials = grpc.ssl_channel_credentials(
        member.certificate.encode(), identity.key, identity.member.certificate.encode()
    )
    options = [
        *_KEEPALIVE,
        ("grpc.ssl_target_name_override", TLS_NAME),
        ("grpc.enable_http_proxy", 0),
        ("grpc.enable_retries", 0),
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 500),
        ("SingleThreadedUnaryStream", 1),  # Read streams in the calling thread, which saves a hand-over a round.
    ]
    return grpc.secure_channel(member.address, credentials, options)


def listen(identity: Identity, callers: Sequence[Member], threads: int) -> grpc.Server:
    """A server, not yet started, on the member's address. Only `callers` complete a handshake with it."""
    credentials = grpc.ssl_server_credentials(
        [(identity.key, identity.member.certificate.encode())],
        root_certificates="".join(member.certificate for member in [identity.member, *callers]).encode(),
        require_client_auth=True,
    )
    server = grpc.server(ThreadPoolExecutor(threads), options=_KEEPALIVE)
    try:
        server.add_secure_port(identity.member.address, credentials)
    except RuntimeError:
        raise ServiceError(f"Cannot listen on {identity.member.address}. Stop the program that uses it.") from None
    return server


def caller(context: grpc.ServicerContext, members: Sequence[Member]) -> Member:
    """The member whose very certificate the caller showed. Ends the call if there is none."""
    pems = cast(list[bytes], context.auth_context()["x509_pem_cert"])
    shown = [ssl.PEM_cert_to_DER_cert(pem.decode()) for pem in pems]
    known = [member for member in members if ssl.PEM_cert_to_DER_cert(member.certificate) in shown]
    if not known:
        context.abort(grpc.StatusCode.PERMISSION_DENIED, "this certificate has no part here")
    return known[0]
