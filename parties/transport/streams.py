"""The two ends of a one-way stream of tagged messages, cut into numbered frames."""

import queue
import threading
from collections.abc import Iterator

import grpc

from mpc_service.contract.wire.stubs.peer_pb2 import Frame
from parties.transport.errors import OutOfStepError, PeerLostError

FRAME_BYTES = 1 << 20
_ENVELOPE_BYTES = 64  # More than a piece's tag and length, and the frame's number, can take.
_PREFIX_BYTES = 4
_GOODBYE = ""  # The tag under which an inbox reads an empty frame.


def pack(frame: Frame, *parts: bytes | memoryview) -> bytes:
    """Serialise a frame: the header's length, the protobuf header, and then the raw payload."""
    header = frame.SerializeToString()
    return b"".join([len(header).to_bytes(_PREFIX_BYTES), header, *parts])


def unpack(message: bytes) -> tuple[Frame, memoryview]:
    """Split a serialised frame into its header and a view of its payload, without copying that."""
    end = _PREFIX_BYTES + int.from_bytes(message[:_PREFIX_BYTES])
    return Frame.FromString(message[_PREFIX_BYTES:end]), memoryview(message)[end:]


class Outbox:
    """The sending end: it collects messages into frames for the thread that serves the peer's call.

    With a `window`, the sender blocks once that many frames wait.
    """

    def __init__(self, peer: str, window: int | None) -> None:
        self.peer = peer
        self.sent = 0
        self.claimed = threading.Lock()
        self.is_read = threading.Event()
        self.ended = threading.Event()
        self._frames: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._window = threading.Semaphore(window) if window else None
        self._frame = Frame(sequence=1)
        self._parts: list[memoryview] = []
        self._room = FRAME_BYTES

    def put(self, tag: str, data: memoryview) -> None:
        """Add a message to the current frame. What does not fit goes into further frames."""
        self.sent += len(data)
        rest = data
        while rest:
            if self._room <= _ENVELOPE_BYTES:
                self.flush()
            length = min(len(rest), self._room - _ENVELOPE_BYTES)
            self._frame.pieces.add(tag=tag, size=len(data), length=length)
            self._parts.append(rest[:length])
            self._room -= length + _ENVELOPE_BYTES
            rest = rest[length:]

    def flush(self) -> None:
        """Queue the current frame for sending, unless it is empty. Raise if the peer has gone."""
        if self._room == FRAME_BYTES:
            return
        if self._window and not self.ended.is_set():
            self._window.acquire()
        if self.ended.is_set():
            raise PeerLostError(self.peer)
        self._queue_frame()

    def say_goodbye(self) -> None:
        """Send what is queued, and then an empty frame, which says that no more will come."""
        self.flush()
        self._queue_frame()

    def frames(self) -> Iterator[bytes]:
        """Yield the frames for the peer's call until the stream ends. Frame 0 is empty, and accepts the call."""
        yield pack(Frame(sequence=0))
        self.is_read.set()
        while (frame := self._frames.get()) is not None:
            yield frame
            if self._window:
                self._window.release()

    def end(self) -> None:
        """End the stream, and wake every thread that waits on it."""
        self.is_read.set()
        self.ended.set()
        self._frames.put(None)
        if self._window:
            self._window.release()

    def _queue_frame(self) -> None:
        self._frames.put(pack(self._frame, *self._parts))
        self._frame = Frame(sequence=self._frame.sequence + 1)
        self._parts = []
        self._room = FRAME_BYTES


class Inbox:
    """The receiving end: it reassembles messages from the frames that follow frame 0."""

    def __init__(self, peer: str, frames: Iterator[bytes]) -> None:
        self._peer = peer
        self._pieces = self._read(frames)

    def take(self, tag: str, size: int | None) -> bytes | memoryview:
        """Wait for the next message. Raise if its tag or size is not the one expected, or if the peer has gone.

        Without a `size`, the message may have any but 0.
        """
        parts = []
        received = 0
        while size is None or received < size:
            sent_tag, sent_size, part = next(self._pieces)
            if sent_tag == _GOODBYE:
                raise PeerLostError(self._peer)
            size = sent_size if size is None else size
            if (sent_tag, sent_size) != (tag, size):
                raise self._out_of_step(f"{sent_size} bytes of {sent_tag!r}", f"{size} bytes of {tag!r}")
            parts.append(part)
            received += len(part)
        return parts[0] if len(parts) == 1 else b"".join(parts)

    def wait_for_goodbye(self) -> None:
        """Wait until the peer says that no more will come. Raise if more does come, or if the peer has gone."""
        sent_tag, sent_size, _ = next(self._pieces)
        if sent_tag != _GOODBYE:
            raise self._out_of_step(f"{sent_size} bytes of {sent_tag!r}", "the end")

    def _read(self, frames: Iterator[bytes]) -> Iterator[tuple[str, int, memoryview]]:
        try:
            for sequence, (frame, rest) in enumerate(map(unpack, frames), start=1):
                if frame.sequence != sequence:
                    raise self._out_of_step(f"frame {frame.sequence}", f"frame {sequence}")
                if not frame.pieces:
                    yield _GOODBYE, 0, rest
                for piece in frame.pieces:
                    yield piece.tag, piece.size, rest[: piece.length]
                    rest = rest[piece.length :]
        except grpc.RpcError as error:
            raise PeerLostError(self._peer) from error
        raise PeerLostError(self._peer)

    def _out_of_step(self, received: str, expected: str) -> OutOfStepError:
        return OutOfStepError(
            f"{self._peer} is out of step: it sent {received} where {expected} was due. Run one version on every node."
        )
