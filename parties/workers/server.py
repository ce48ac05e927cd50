"""What a worker does, wherever it runs: it makes the main process's calls, one at a time and in their order."""

import contextlib
import sys
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

from mpc_service.contract.errors import ServiceError, required
from mpc_service.contract.plan.topology import Topology
from parties.engine.session import Session
from parties.transport.mesh import WorkerLinks
from parties.transport.tunnels import Routes
from parties.workers.packing import Kept, Packer


class WorkerError(Exception):
    """A worker has raised an unexpected exception. The text is its traceback, so it must not leave the node."""


class Done(NamedTuple):
    """A function's result for one item, with the rounds that it took and the bytes that this node sent."""

    result: Any
    rounds: int = 0
    sent: int = 0


class Server:
    """The state of one worker. A call names one of the public methods."""

    def __init__(self) -> None:
        sys.modules.setdefault("torchvision", None)  # type: ignore[arg-type]  # Or transformers would import it.
        self._packer = Packer()
        self._links = contextlib.ExitStack()

    def answer(self, message: bytes) -> bytes:
        """Make a call, and pack its result or its error.

        After an error the links stay open, so that this node reports the cause before a peer reports its loss.
        """
        try:
            method, *arguments = self._packer.unpack(message)
            return self._packer.pack(method(self, *arguments))
        except ServiceError as error:
            return self._packer.pack(error)
        except MemoryError:  # This and the next may pass, so the main process must know them for what they are.
            return self._packer.pack(MemoryError())
        except OSError as error:
            return self._packer.pack(OSError(error.errno, error.strerror))
        except Exception:
            return self._packer.pack(WorkerError(traceback.format_exc()))

    def link(self, links: WorkerLinks, topology: Topology, routes: Routes, seconds: float, threads: int) -> None:
        """Connect to the peers within that time, and agree on new keys."""
        import torch  # Work in the clear may not need it.

        from parties.tensor import computing

        torch.set_num_threads(threads)
        session = Session(self._links.enter_context(links.mesh(routes, seconds)))
        session.topology = topology  # The owners outside the core have no links here, but their rows keep their places.
        self._packer.session = session
        self._links.enter_context(computing(session))

    def unlink(self) -> None:
        """Close the links, once the peers have read all that was sent."""
        self._packer.session = None
        self._links.close()

    def apply_in_clear(self, function: Kept[Callable[[Any], Any]], item: object) -> Done:
        """Work on one item alone."""
        return Done(function.value(item))

    def apply_on_shares(self, function: Kept[Callable[[Any], Any]], item: object) -> Done:
        """Work on one item in step with the peers."""
        session = required(self._packer.session)
        rounds = session.rounds
        sent = session.mesh.sent
        result = function.value(item)
        session.mesh.flush()
        return Done(result, session.rounds - rounds, session.mesh.sent - sent)
