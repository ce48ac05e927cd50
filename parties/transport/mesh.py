"""The links of one attempt: a long-lived stream from every node to every party. Nothing is sent to the dealer."""

import time
from collections.abc import Iterator, Sequence
from types import TracebackType
from typing import Self

import grpc

from mpc_service.contract import channels
from mpc_service.contract.errors import ServiceError
from mpc_service.contract.identity import Identity
from mpc_service.contract.roster import Member
from mpc_service.contract.stubs import peer_pb2_grpc
from mpc_service.contract.stubs.peer_pb2 import Frame, PullRequest
from parties.transport.errors import PeerLostError
from parties.transport.streams import Inbox, Outbox

CONNECT_SECONDS = 120  # A peer may still be loading torch.
DEALER_WINDOW = 16  # Frames that the dealer may queue ahead of need. Parties move in lockstep and need no limit.


class Mesh(peer_pb2_grpc.PeerServicer):
    """Links among `members`, the parties in rank order and then the dealer, who must all hold the same `digest`."""

    def __init__(self, identity: Identity, members: Sequence[Member], attempt: str, digest: bytes) -> None:
        self.rank = members.index(identity.member)
        self.parties = len(members) - 1
        self._identity = identity
        self._members = members
        self._request = PullRequest(attempt=attempt, digest=digest)
        window = DEALER_WINDOW if self.rank == self.parties else None
        self._outboxes = {rank: Outbox(members[rank].name, window) for rank in range(self.parties) if rank != self.rank}
        self._inboxes: dict[int, Inbox] = {}
        self._channels: list[grpc.Channel] = []
        self._callers = [members[rank] for rank in self._outboxes]
        self._server = channels.listen(identity, self._callers, threads=len(members))
        peer_pb2_grpc.add_PeerServicer_to_server(self, self._server)

    def __enter__(self) -> Self:
        """Link up in both directions. After that, a node that goes is missed at once."""
        self._server.start()
        try:
            if self.rank < self.parties:
                for rank, member in enumerate(self._members):
                    if rank != self.rank:
                        self._inboxes[rank] = self._connect(member)
            for outbox in self._outboxes.values():
                if not outbox.is_read.wait(CONNECT_SECONDS):
                    raise PeerLostError(outbox.peer, f"did not connect to {self._identity.member.name}")
        except BaseException:
            self._close(patiently=False)
            raise
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        self._close(patiently=kind is None)

    @property
    def sent(self) -> int:
        """Bytes of payload sent so far, over all of this node's links."""
        return sum(outbox.sent for outbox in self._outboxes.values())

    def send(self, rank: int, tag: str, data: memoryview) -> None:
        """Queue a message, which leaves when its frame is full or at the next `flush`."""
        self._outboxes[rank].put(tag, data)

    def flush(self) -> None:
        for outbox in self._outboxes.values():
            outbox.flush()

    def receive(self, rank: int, tag: str, size: int) -> bytes:
        return self._inboxes[rank].take(tag, size)

    def Pull(self, request: PullRequest, context: grpc.ServicerContext) -> Iterator[Frame]:
        outbox = self._outboxes[self._members.index(channels.caller(context, self._callers))]
        if request.attempt != self._request.attempt:
            context.abort(grpc.StatusCode.UNAVAILABLE, "busy with another attempt")
        if request.digest != self._request.digest:
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, "the digests differ")
        if not outbox.claimed.acquire(blocking=False):
            context.abort(grpc.StatusCode.ALREADY_EXISTS, "this stream was taken")
        if not context.add_callback(outbox.end):
            outbox.end()
        return outbox.frames()

    def _connect(self, member: Member) -> Inbox:
        self._channels.append(channels.dial(self._identity, member))
        stub = peer_pb2_grpc.PeerStub(self._channels[-1])
        deadline = time.monotonic() + CONNECT_SECONDS
        while True:
            frames = stub.Pull(self._request)
            try:
                next(frames)
                return Inbox(member.name, frames)
            except grpc.RpcError as error:
                if error.code() == grpc.StatusCode.FAILED_PRECONDITION:
                    raise ServiceError(
                        f"{member.name} and {self._identity.member.name} hold different jobs, rosters or versions, "
                        "so nothing was shared. Compare them, then submit the job again."
                    ) from error
                if error.code() != grpc.StatusCode.UNAVAILABLE or time.monotonic() > deadline:
                    raise PeerLostError(member.name, f"cannot be reached at {member.address}") from error
            time.sleep(0.02)

    def _close(self, patiently: bool) -> None:
        """The reader ends each stream, so a writer that waits for that knows that nothing is still in flight."""
        try:
            if patiently:
                self.flush()
        finally:
            for channel in self._channels:
                channel.close()
            for outbox in self._outboxes.values():
                if patiently:
                    outbox.ended.wait()
                outbox.end()
            self._server.stop(grace=None).wait()
