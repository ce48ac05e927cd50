"""The links of one attempt: long-lived streams among the core, and between the core and each input-only owner."""

import contextlib
import hashlib
import itertools
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from types import TracebackType
from typing import Self

import grpc

from mpc_service.contract.errors import ServiceError, required
from mpc_service.contract.members.identity import Credentials, Membership
from mpc_service.contract.plan.topology import Topology
from mpc_service.contract.wire import channels
from mpc_service.contract.wire.stubs.peer_pb2 import PullRequest, Resumption
from parties.transport.errors import PeerLostError
from parties.transport.probing import ping
from parties.transport.streams import Inbox, Outbox
from parties.transport.switchboard import line_address, line_of
from parties.transport.tunnels import Routes

CONNECT_SECONDS = 20
_SECONDS_FOR_EACH_OWNER = 1  # More time for each input-only owner, since a local consortium starts all on one machine.
WINDOW = 16  # Frames that a node may queue ahead of need. Holders move in lockstep and need no limit.
_RETRIED_CODES = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.UNIMPLEMENTED, grpc.StatusCode.CANCELLED)
# After a failure, how long what was already sent has to leave. A peer may need it to find the cause, or its own error.
# It is shorter than the time that the front end waits for this node's report.
_CLOSING_SECONDS = 1
# How long past the deadline a node waits to be called, so that a caller can first say why it could not connect.
_DIAGNOSIS_SECONDS = 6
_LONGEST_ATTEMPT_SECONDS = 10 * 365 * 86_400
_SERVICE = "mpc.v1.Peer"


def pull(channel: grpc.Channel, request: PullRequest) -> Iterator[bytes]:
    """Start the call `Pull` that `protos/peer.proto` describes, and return the peer's frames as bytes."""
    return channel.unary_stream(f"/{_SERVICE}/Pull", PullRequest.SerializeToString)(request)


class Mesh:
    """This node's links to the other members of a job, for use as a context manager. All their requests must agree.

    In the core, the reader of each stream dials its writer. There are streams to the dealer only if `dealer_listens`.
    An input-only owner listens on no port: it dials each member of the core, and that call runs in both directions.

    Each further worker of an attempt has a mesh of its own, with the peers' workers of its number. Connecting may
    take `seconds`.

    Attributes:
        resumption: Where the job goes on from. All nodes get the same answer.
        workers: How many workers every member of the core has. Without a dealer there is no work on shares, so it is 1.
        sent_by_workers: What this node's other workers have sent, which counts as `sent` too.
    """

    def __init__(
        self,
        home: Membership,
        topology: Topology,
        request: PullRequest,
        routes: Routes,
        dealer_listens: bool = False,
        seconds: float | None = None,
    ) -> None:
        roster = home.roster()
        self.topology = topology
        self._identity = home.identity()
        self._credentials = Credentials(self._identity, roster)
        self._members = [required(roster.find(name)) for name in topology.nodes]
        self.rank = self._members.index(self._identity.member)
        self.resumption = Resumption()
        self._request = request
        self.routes = routes
        self.workers = 1
        self.sent_by_workers = 0
        self._line = line_of(request.attempt, request.worker)
        self._seconds = seconds or CONNECT_SECONDS
        self._requests = {self.rank: request}
        self._refusal: ServiceError | None = None
        self._inboxes: dict[int, Inbox] = {}
        self._channels: list[grpc.Channel] = []

        holders = range(len(topology.holders))
        self._core = range(len(topology.core))
        self._input_only = range(len(topology.core), len(topology.nodes))
        self._readers = self._core if dealer_listens or not topology.all_hold_shares else holders
        peers = [*self._readers, *self._input_only] if self.rank in self._core else self._core
        window = None if self.rank in holders else WINDOW
        self._outboxes = {rank: Outbox(topology.nodes[rank], window) for rank in peers if rank != self.rank}
        self._undismissed = set(self._input_only) if self.rank in self._core else set()
        self._input_hashes = {rank: hashlib.sha256() for rank in self._input_only}
        address = line_address(routes.listen, self._line) if routes.is_shared else routes.listen
        self._direct_server: grpc.Server | None = None  # On the node's port, beside the switchboard.
        is_attested = bool(self._identity.member.attestation)  # Its peers' challenges must reach the switchboard.
        if self.rank in self._core and routes.is_shared and not request.worker and not is_attested:
            with contextlib.suppress(ServiceError):  # The line is then the only way in.
                self._direct_server = self._listening(home, routes.listen, beside_switchboard=True)
        self._server = self._listening(home, address) if self.rank in self._core else None

    def __enter__(self) -> Self:
        """Connect in both directions. After that, the loss of a node is noticed at once."""
        for server in filter(None, [self._direct_server, self._server]):
            server.start()
        seconds = self._seconds + _SECONDS_FOR_EACH_OWNER * len(self._input_only)
        deadline = time.monotonic() + seconds
        try:
            if self.rank in self._readers or self.rank in self._input_only:
                for rank in self._core:
                    if rank != self.rank:
                        self._inboxes[rank] = self._connect(rank, deadline)
            for outbox in self._outboxes.values():
                if not outbox.is_read.wait(deadline + _DIAGNOSIS_SECONDS - time.monotonic()):
                    raise self._refusal or PeerLostError(outbox.peer, f"did not connect to {self._name}")
            self._leave_port()
            self._agree_on_resumption()
            self._agree_on_workers()
        except BaseException:
            self._close(patiently=False)
            raise
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        self._close(patiently=kind is None)

    def finish(self) -> None:
        """Close the links once the other parties have read all that was sent, though the block is about to raise."""
        dealer = self.topology.dealer
        if dealer and not self.topology.dealer_is_owner:
            to_dealer = self._outboxes.get(self.topology.rank_of(dealer))
            if to_dealer:
                to_dealer.end()  # The dealer runs ahead, and may be waiting for a bit that will never come.
        self._close(patiently=True)

    def dismiss(self, ranks: Iterable[int]) -> None:
        """Tell these input-only owners that this node has read all that it needs of them, and has sent them all."""
        for rank in self._undismissed.intersection(ranks):
            self._undismissed.remove(rank)
            self._outboxes[rank].say_goodbye()

    def for_worker(self, number: int) -> "WorkerLinks":
        """Describe the links of another worker of this node, which are to the rest of the core alone."""
        topology = self.topology
        core = replace(topology, owners=tuple(owner for owner in topology.owners if owner in topology.core))
        request = PullRequest(attempt=self._request.attempt, digest=self._request.digest, version=self._request.version)
        request.worker = number
        return WorkerLinks(self._credentials, core, request.SerializeToString(), self._readers == self._core)

    def wait_for_holders(self) -> None:
        """At a holder, wait until the others have got as far. That is no part of the job's traffic."""
        holders = range(len(self.topology.holders))
        others = [rank for rank in holders if rank != self.rank and self.rank in holders]
        for rank in others:
            self._send_uncounted(rank, "here", b"1")
        self.flush()
        for rank in others:
            self._inboxes[rank].take("here", 1)

    def check_core(self) -> None:
        """Raise if a member of the core has hung up. This is for a node that is waiting for something else."""
        for rank, outbox in self._outboxes.items():
            if rank in self._core and outbox.ended.is_set():
                raise PeerLostError(outbox.peer)

    @property
    def sent(self) -> int:
        """The bytes of payload sent so far, over all of this node's links."""
        return self.sent_by_workers + sum(outbox.sent for outbox in self._outboxes.values())

    def input_hash(self, rank: int) -> str:
        """Return the SHA-256 of all that an input-only owner has sent to the leader so far. Those two know it."""
        return self._input_hashes[rank].hexdigest()

    def send(self, rank: int, tag: str, data: memoryview) -> None:
        """Queue a message. It must not change until it leaves, when its frame is full or at the next `flush`."""
        if rank == 0 and self.rank in self._input_hashes:
            self._input_hashes[self.rank].update(data)
        self._outboxes[rank].put(tag, data)

    def flush(self) -> None:
        """Send all queued messages, on every link."""
        for outbox in self._outboxes.values():
            outbox.flush()

    def receive(self, rank: int, tag: str, size: int | None) -> bytes | memoryview:
        """Wait for the next message from that node, which must have this tag and, if one is given, this size."""
        data = self._inboxes[rank].take(tag, size)
        if self.rank == 0 and rank in self._input_hashes:
            self._input_hashes[rank].update(data)
        return data

    def Pull(self, request: PullRequest, context: grpc.ServicerContext) -> Iterator[bytes]:
        """Serve this node's stream to a member of the core."""
        return self._outboxes[self._admit(request, context, self._core)].frames()

    def Exchange(self, messages: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        """Take an input-only owner's stream, and serve this node's stream to it."""
        rank = self._admit(PullRequest.FromString(next(messages)), context, self._input_only)
        frames = itertools.islice(messages, 1, None)  # Frame 0 is empty, as in every stream.
        self._inboxes[rank] = Inbox(self.topology.nodes[rank], frames)
        return self._outboxes[rank].frames()

    @property
    def _name(self) -> str:
        return self._identity.member.name

    def _listening(self, home: Membership, address: str, beside_switchboard: bool = False) -> grpc.Server:
        server = channels.listen(home, address, len(self._members) + 2, beside_switchboard)
        handlers: dict[str, grpc.RpcMethodHandler] = {  # type: ignore[type-arg]
            "Pull": grpc.unary_stream_rpc_method_handler(self.Pull, PullRequest.FromString),
            "Exchange": grpc.stream_stream_rpc_method_handler(self.Exchange),
        }
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(_SERVICE, handlers)])
        return server

    def _leave_port(self) -> None:
        """Take no more connections on the node's port. The calls that have come that way go on."""
        if self._direct_server:
            self._direct_server.stop(grace=_LONGEST_ATTEMPT_SECONDS)

    def _admit(self, request: PullRequest, context: grpc.ServicerContext, ranks: range) -> int:
        """Accept an authenticated peer among `ranks`, once, if it runs the same attempt, version and job."""
        if (request.attempt, request.worker) != (self._request.attempt, self._request.worker):
            self._leave_port()
            context.abort(grpc.StatusCode.UNAVAILABLE, "busy with another attempt")
        member = channels.caller(context, [self._members[rank] for rank in ranks if rank in self._outboxes])
        rank = self._members.index(member)
        outbox = self._outboxes[rank]
        if (request.version, request.digest) != (self._request.version, self._request.digest):
            self._refusal = self._disagreement(member.name, request.version)
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, self._request.version)
        if not outbox.claimed.acquire(blocking=False):
            context.abort(grpc.StatusCode.ALREADY_EXISTS, "this stream was taken")
        self._requests[rank] = request
        _when_over(context.add_callback, outbox.end)
        return rank

    def _connect(self, rank: int, deadline: float) -> Inbox:
        """Dial a peer until it answers. Until its worker has started, its node hangs up."""
        member = self._members[rank]
        through = self.routes.through.get(member.name)
        channel = channels.dial(self._identity, member, through, self._line)
        self._channels.append(channel)
        while not self._refusal:
            try:
                return Inbox(member.name, self._call(channel, rank))
            except StopIteration:
                raise PeerLostError(member.name) from None
            except grpc.RpcError as error:
                if error.code() == grpc.StatusCode.FAILED_PRECONDITION:
                    raise self._disagreement(member.name, error.details() or "") from error
                if error.code() not in _RETRIED_CODES or time.monotonic() > deadline:
                    if not self._identity.member.attestation:  # Outside a job, no party knows its certificate.
                        ping(self._identity, member, through, seconds=2)
                    raise PeerLostError(member.name, "did not join the job") from error
            time.sleep(0.02 if self.rank in self._core else 0.2)
        raise self._refusal

    def _call(self, channel: grpc.Channel, rank: int) -> Iterator[bytes]:
        """Make one call, and return the frames that follow its acceptance. One that fails takes no queued frame."""
        if self.rank in self._core:
            frames = pull(channel, self._request)
            next(frames)
            return frames

        outbox = self._outboxes[rank]
        is_answered = threading.Event()
        is_accepted = False

        def messages() -> Iterator[bytes]:
            yield self._request.SerializeToString()
            is_answered.wait()
            if is_accepted:
                yield from outbox.frames()

        exchange: grpc.StreamStreamMultiCallable[bytes, bytes] = channel.stream_stream(f"/{_SERVICE}/Exchange")
        call = exchange(messages())
        try:
            next(call)
            is_accepted = True
        finally:
            is_answered.set()
        _when_over(call.add_callback, outbox.end)
        return call

    def _agree_on_resumption(self) -> None:
        """Find the checkpoints that all who need one hold, and the furthest that any has opened noisy sums.

        The core has had every such node's request. The leader tells the input-only owners.
        """
        if self.rank in self._input_only:
            self.resumption = Resumption.FromString(bytes(self._inboxes[0].take("resumption", None)))
            return
        requests = [self._requests[self.topology.rank_of(name)] for name in self.topology.checkpoint_keepers]
        common = set.intersection(*(set(request.checkpoints) for request in requests))
        self.resumption = Resumption(checkpoints=sorted(common), opened=max(request.opened for request in requests))
        if self.rank == 0:
            for rank in self._input_only:
                self._send_uncounted(rank, "resumption", self.resumption.SerializeToString())
        self.flush()

    def _agree_on_workers(self) -> None:
        """Find the least number of workers in the core. Only the dealer has had the requests of all the core."""
        holders = range(len(self.topology.holders))
        dealer = len(holders)
        if not self.topology.dealer:
            return
        if self.rank == dealer:
            self.workers = max(1, min(self._requests[rank].workers for rank in self._core))
            for rank in holders:
                if self._requests[rank].workers > 1:
                    self._send_uncounted(rank, "workers", self.workers.to_bytes(4))
            self.flush()
        elif self.rank in holders and self._request.workers > 1:
            least = int.from_bytes(self._inboxes[dealer].take("workers", 4))
            self.workers = max(1, min(least, self._request.workers))

    def _send_uncounted(self, rank: int, tag: str, data: bytes) -> None:
        """Queue a message that, like the requests, is no part of the job's traffic."""
        self._outboxes[rank].put(tag, memoryview(data))
        self._outboxes[rank].sent -= len(data)

    def _disagreement(self, peer: str, version: str) -> ServiceError:
        if version != self._request.version:
            return ServiceError(
                f"{peer} runs {version[:40]} and {self._name} runs {self._request.version}. Run one version."
            )
        return ServiceError(
            f"{peer} and {self._name} hold different jobs or rosters, so nothing was shared. "
            "Compare `jobs show` and `roster show` at both."
        )

    def _close(self, patiently: bool) -> None:
        """Close all links. With `patiently`, all that was sent arrives first.

        The caller ends each call, so a writer that waits for that knows that nothing is still in flight.
        An input-only owner writes on its own calls too, so it first waits until each member of the core dismisses it.
        """
        try:
            if patiently:
                self.flush()
                self.dismiss(self._input_only)
                if self.rank in self._input_only:
                    for inbox in self._inboxes.values():
                        inbox.wait_for_goodbye()
        finally:
            for channel in self._channels:
                channel.close()
            for outbox in self._outboxes.values():
                if patiently and self._server:
                    outbox.ended.wait()
                outbox.end()
            servers = filter(None, [self._server, self._direct_server])
            grace = None if patiently else _CLOSING_SECONDS
            stopping = [server.stop(grace=grace) for server in servers]
            for stopped in stopping:
                stopped.wait()


@dataclass(frozen=True)
class WorkerLinks:
    """What a worker needs to make its mesh. It holds the node's key."""

    credentials: Membership
    topology: Topology
    request: bytes
    dealer_listens: bool

    @property
    def line(self) -> str:
        """The line that the peers call this worker on."""
        request = PullRequest.FromString(self.request)
        return line_of(request.attempt, request.worker)

    def mesh(self, routes: Routes, seconds: float) -> Mesh:
        """Make the mesh, which may take that long to connect."""
        request = PullRequest.FromString(self.request)
        return Mesh(self.credentials, self.topology, request, routes, self.dealer_listens, seconds)


def _when_over(add_callback: Callable[[Callable[[], None]], bool], callback: Callable[[], None]) -> None:
    """Run `callback` when a call ends, or at once if it has ended."""
    if not add_callback(callback):
        callback()
