"""What the pool needs of the place where its workers run."""

from typing import Protocol

from mpc_service.contract.errors import ServiceError
from parties.transport.mesh import WorkerLinks
from parties.transport.tunnels import Routes


class WorkerLostError(ServiceError):
    """One of this node's workers has died, frozen or not started. Another attempt may succeed."""


class Worker(Protocol):
    """A running `Server`. Any method but `stop` may raise `WorkerLostError`."""

    def send(self, message: bytes) -> None:
        """Queue a call, without waiting for the earlier ones."""

    def receive(self, seconds: float) -> bytes | None:
        """Return the next answer, or None if it has not come within about that time."""

    def routes(self, own: Routes, links: WorkerLinks) -> Routes:
        """Give the routes by which the worker takes the calls for its line and dials out. `own` are the node's."""

    def stop(self) -> None:
        """End the worker at once."""


class Hosts(Protocol):
    """Starts workers. They must end when the process that has started them does, in whatever way."""

    def start(self) -> Worker:
        """Start a worker, without waiting until it is ready."""
