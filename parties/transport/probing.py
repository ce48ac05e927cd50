"""Checks and measures the link to another member."""

import time
from datetime import UTC, datetime

import grpc

from mpc_service.contract.members.identity import Identity
from mpc_service.contract.members.roster import Member
from mpc_service.contract.wire import channels
from mpc_service.contract.wire.diagnosis import connection_fault
from mpc_service.contract.wire.links import Link
from mpc_service.contract.wire.stubs.probe_pb2 import PingRequest, Pong
from mpc_service.contract.wire.stubs.probe_pb2_grpc import ProbeStub
from parties.transport.errors import PeerLostError

_PINGS = 5


def ping(identity: Identity, member: Member, through: str | None = None, seconds: float = 5) -> Pong:
    """Check that a member answers. If it does not, raise an error that gives the cause and the fix."""

    def call() -> Pong:
        with channels.dial(identity, member, through) as channel:
            return ProbeStub(channel).Ping(PingRequest(), timeout=seconds)

    try:
        try:
            return call()
        except grpc.RpcError as error:
            if error.code() != grpc.StatusCode.UNAVAILABLE:
                raise
        # A worker that leaves its node's port resets the calls that it has not yet taken. The node takes the next.
        return call()
    except grpc.RpcError as error:
        why = (
            certificate_fault(identity.member)
            or certificate_fault(member)
            or connection_fault(identity.member, member, through, seconds)
        )
        raise PeerLostError(member.name, f"cannot be reached from {identity.member.name}: {why}") from error


def measure(identity: Identity, member: Member, through: str | None = None) -> Link:
    """Measure the round-trip time and the bandwidth to a member.

    Each is the best of a few tries, since other work only ever slows one down.
    """

    def timed(size: int) -> float:
        started = time.perf_counter()
        stub.Ping(PingRequest(size=size), timeout=30)
        return time.perf_counter() - started

    with channels.dial(identity, member, through) as channel:
        stub = ProbeStub(channel)
        try:
            round_trip = min(timed(0) for _ in range(_PINGS))
            transfer = min(timed(channels.FILLER_BYTES) for _ in range(3))
        except grpc.RpcError as error:
            raise PeerLostError(member.name, "did not finish a test of the link; try again") from error
    sending = max(transfer - round_trip, transfer / 10)
    return Link(round_trip_seconds=round_trip, bytes_per_second=channels.FILLER_BYTES / sending)


def certificate_fault(member: Member) -> str | None:
    """Explain why a member's certificate is not valid now, or return None if it is."""
    now = datetime.now(UTC)
    certificate = member.parsed
    if now > certificate.not_valid_after_utc:
        return (
            f"the certificate of {member.name} expired on {certificate.not_valid_after_utc:%Y-%m-%d}. "
            "Its operator must run `renew`, and all must accept a roster with the new card"
        )
    if now < certificate.not_valid_before_utc:
        return f"the certificate of {member.name} is not valid yet. Set the clock of this machine, or of that one"
    return None
