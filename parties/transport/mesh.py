"""The links of one attempt: a long-lived stream from every node to every party, and for some jobs to the dealer."""

import time
from collections.abc import Iterator, Sequence
from types import TracebackType
from typing import Self

import grpc

from mpc_service.common.home import Home
from mpc_service.contract.errors import ServiceError
from mpc_service.contract.members.roster import Member
from mpc_service.contract.wire import channels
from mpc_service.contract.wire.stubs.peer_pb2 import PullRequest
from parties.transport.errors import PeerLostError
from parties.transport.probing import ping
from parties.transport.streams import Inbox, Outbox
from parties.transport.tunnels import Routes

CONNECT_SECONDS = 20
DEALER_WINDOW = 16  # Frames that the dealer may queue ahead of need. Parties move in lockstep and need no limit.
_RETRIED_CODES = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.UNIMPLEMENTED, grpc.StatusCode.CANCELLED)
# After a failure, how long what was already sent has to leave. A peer may need it to find the cause, or its own error.
# It is shorter than the time that the front end waits for this node's report.
_CLOSING_SECONDS = 1
_SERVICE = "mpc.v1.Peer"


def pull(channel: grpc.Channel, request: PullRequest) -> Iterator[bytes]:
    """Start the call that `protos/peer.proto` describes, and return the peer's frames as bytes."""
    return channel.unary_stream(f"/{_SERVICE}/Pull", PullRequest.SerializeToString)(request)


class Mesh:
    """This node's links to the other `members` of a job, for use as a context manager.

    The members are the parties in rank order and then the dealer, and their requests must all agree. There are streams
    to the dealer only if `dealer_listens`.
    """

    def __init__(
        self, home: Home, members: Sequence[Member], request: PullRequest, routes: Routes, dealer_listens: bool = False
    ) -> None:
        self._identity = home.identity()
        self.rank = members.index(self._identity.member)
        self.parties = len(members) - 1
        self._members = members
        self._request = request
        self._routes = routes
        self._party_requests = {self.rank: request} if self.rank < self.parties else {}
        self._refusal: ServiceError | None = None
        window = DEALER_WINDOW if self.rank == self.parties else None
        self._readers = range(len(members) if dealer_listens else self.parties)
        self._outboxes = {rank: Outbox(members[rank].name, window) for rank in self._readers if rank != self.rank}
        self._inboxes: dict[int, Inbox] = {}
        self._channels: list[grpc.Channel] = []
        self._callers = [members[rank] for rank in self._outboxes]
        self._server = channels.listen(home, routes.listen, threads=len(members) + 2)
        handler: grpc.RpcMethodHandler[PullRequest, bytes]
        handler = grpc.unary_stream_rpc_method_handler(self.Pull, PullRequest.FromString)
        self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(_SERVICE, {"Pull": handler})])

    def __enter__(self) -> Self:
        """Connect in both directions. After that, the loss of a node is noticed at once."""
        self._server.start()
        deadline = time.monotonic() + CONNECT_SECONDS
        try:
            if self.rank in self._readers:
                for rank, member in enumerate(self._members):
                    if rank != self.rank:
                        self._inboxes[rank] = self._connect(member, deadline)
            for outbox in self._outboxes.values():
                # A caller can tell why it could not connect, so it is given the time to say that first.
                if not outbox.is_read.wait(deadline + 6 - time.monotonic()):
                    raise self._refusal or PeerLostError(outbox.peer, f"did not connect to {self._name}")
        except BaseException:
            self._close(patiently=False)
            raise
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        self._close(patiently=kind is None)

    def finish(self) -> None:
        """Close the links once the other parties have read all that was sent, though the block is about to raise."""
        if to_dealer := self._outboxes.get(self.parties):
            to_dealer.end()  # The dealer runs ahead, and may be waiting for a bit that will never come.
        self._close(patiently=True)

    @property
    def sent(self) -> int:
        """The bytes of payload sent so far, over all of this node's links."""
        return sum(outbox.sent for outbox in self._outboxes.values())

    @property
    def common_checkpoints(self) -> set[str]:
        """The checkpoints that every party holds, from which a job can resume. All nodes get the same answer."""
        return set.intersection(*(set(request.checkpoints) for request in self._party_requests.values()))

    @property
    def furthest_opened(self) -> int:
        """The furthest that any party may have opened the job's noisy sums. All resume after that."""
        return max(request.opened for request in self._party_requests.values())

    def send(self, rank: int, tag: str, data: memoryview) -> None:
        """Queue a message. It must not change until it leaves, when its frame is full or at the next `flush`."""
        self._outboxes[rank].put(tag, data)

    def flush(self) -> None:
        """Send all queued messages, on every link."""
        for outbox in self._outboxes.values():
            outbox.flush()

    def receive(self, rank: int, tag: str, size: int) -> bytes | memoryview:
        """Wait for the next message from that node, which must have this tag and size."""
        return self._inboxes[rank].take(tag, size)

    def Pull(self, request: PullRequest, context: grpc.ServicerContext) -> Iterator[bytes]:
        """Serve this node's stream to an authenticated peer, once, if it runs the same attempt, version and job."""
        member = channels.caller(context, self._callers)
        rank = self._members.index(member)
        outbox = self._outboxes[rank]
        if request.attempt != self._request.attempt:
            context.abort(grpc.StatusCode.UNAVAILABLE, "busy with another attempt")
        if (request.version, request.digest) != (self._request.version, self._request.digest):
            self._refusal = self._disagreement(member, request.version)
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, self._request.version)
        if not outbox.claimed.acquire(blocking=False):
            context.abort(grpc.StatusCode.ALREADY_EXISTS, "this stream was taken")
        if rank < self.parties:
            self._party_requests[rank] = request
        if not context.add_callback(outbox.end):
            outbox.end()
        return outbox.frames()

    @property
    def _name(self) -> str:
        return self._identity.member.name

    def _connect(self, member: Member, deadline: float) -> Inbox:
        """Dial a peer until it answers. Until its worker has started, its port is closed, or answers only probes."""
        self._channels.append(channels.dial(self._identity, member, self._routes.through.get(member.name)))
        while not self._refusal:
            frames = pull(self._channels[-1], self._request)
            try:
                next(frames)
                return Inbox(member.name, frames)
            except StopIteration:
                raise PeerLostError(member.name) from None
            except grpc.RpcError as error:
                if error.code() == grpc.StatusCode.FAILED_PRECONDITION:
                    raise self._disagreement(member, error.details() or "") from error
                if error.code() not in _RETRIED_CODES or time.monotonic() > deadline:
                    ping(self._identity, member, self._routes.through.get(member.name), seconds=2)
                    raise PeerLostError(member.name, "did not join the job") from error
            time.sleep(0.02)
        raise self._refusal

    def _disagreement(self, member: Member, version: str) -> ServiceError:
        if version != self._request.version:
            return ServiceError(
                f"{member.name} runs {version[:40]} and {self._name} runs {self._request.version}. Run one version."
            )
        return ServiceError(
            f"{member.name} and {self._name} hold different jobs or rosters, so nothing was shared. "
            "Compare `jobs show` and `roster show` at both."
        )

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
            self._server.stop(grace=None if patiently else _CLOSING_SECONDS).wait()
