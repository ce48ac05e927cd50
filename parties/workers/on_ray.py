"""Workers that are actors on an owner's own Ray cluster. Ray places and watches them, and ends them with the driver.

The cluster is trusted as the node's own machine is: its hosts get the node's key, its rows and its shares. So it must
use TLS, and each of its hosts must be labelled as this member's.
"""

import collections
import contextlib
import logging
import os
from collections.abc import Callable, Iterator
from typing import Any

from mpc_service.common.forks import ForkServer
from mpc_service.contract.errors import InputError, ServiceError
from mpc_service.contract.members.identity import Membership
from mpc_service.contract.version import VERSION
from mpc_service.contract.wire import channels
from mpc_service.contract.wire.proxies import proxy_in_use, use_proxy
from parties.transport.mesh import WorkerLinks
from parties.transport.splicing import Splicer
from parties.transport.switchboard import ForwardedLine
from parties.transport.tunnels import Routes, Tunnels
from parties.workers.hosts import WorkerLostError
from parties.workers.server import Server

LABEL = "mpc-party"
START_SECONDS = 120

_SPLICES = 1024
_GUIDE = "docs/scale.md has the steps"

_log = logging.getLogger(__name__)


def connect(address: str, member: str) -> Any:
    """Join the cluster as a driver, and return the module `ray`. Raise unless the cluster is the member's alone."""
    if os.environ.get("RAY_USE_TLS", "").lower() not in ("1", "true"):
        raise InputError(f"--ray needs a cluster that uses TLS, so set RAY_USE_TLS=1 and its certificates; {_GUIDE}")
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ.setdefault("RAY_NUM_REDIS_GET_RETRIES", "1")  # Or Ray tries a silent head for a quarter of an hour.
    try:
        import ray
    except ImportError:
        raise InputError("--ray needs Ray; install it with `pip install 'mpc-service[ray]'`") from None
    try:
        ray.init(address, configure_logging=False, log_to_driver=False)
        labels = [host["Labels"].get(LABEL) for host in ray.nodes() if host["Alive"]]
    except Exception:  # Ray has no one class for the ways in which this fails.
        _log.exception("The Ray cluster could not be joined.")
        raise WorkerLostError(
            "the Ray cluster cannot be joined. Check --ray, Ray's token and certificates, and that `ray start` has run "
            "on the node's own machine"
        ) from None
    check_labels(labels, member)
    return ray


def check_labels(labels: list[str | None], member: str) -> None:
    """Raise unless each host of a cluster has this member's name as its label."""
    if any(label not in (None, member) for label in labels):
        raise InputError(
            "the Ray cluster has a host of another member, who could read this one's rows and key; "
            "each member needs a cluster of its own"
        )
    if None in labels:
        raise InputError(f"the Ray cluster has a host without an owner; start each with --labels={LABEL}={member}")


class RayHosts:
    """Starts workers on the cluster at `address`, which it joins only when the first is needed.

    Make it before this process has threads or connections: it forks a copy, which first calls `prepare`, to forward
    the peers' calls to the workers.
    """

    def __init__(self, address: str, member: str, prepare: Callable[[], object]) -> None:
        self._address = address
        self._member = member
        self._splicer = Splicer(ForkServer.forked(prepare), _SPLICES)
        self._ray: Any = None

    def start(self) -> "_Actor":
        """Ask Ray for an actor with one core. It is never restarted, since its keys and links would be gone."""
        self._ray = self._ray or connect(self._address, self._member)
        options = {"num_cpus": 1, "scheduling_strategy": "SPREAD", "label_selector": {LABEL: self._member}}
        return _Actor(self._ray, self._ray.remote(**options)(_RemoteServer), self._splicer)


class _RemoteServer:
    """What runs in an actor."""

    def __init__(self) -> None:
        self._server = Server()
        self._cleanup = contextlib.ExitStack()

    def version(self) -> str:
        return VERSION

    def answer(self, message: bytes) -> bytes:
        return self._server.answer(message)

    def routes(self, credentials: Membership, proxy: str | None) -> Routes:
        """Reserve a port at this host's address in the cluster, and open tunnels of its own to the relay."""
        import ray

        use_proxy(proxy)
        port = self._cleanup.enter_context(channels.reserve_port(host=ray.util.get_node_ip_address()))
        tunnels = self._cleanup.enter_context(contextlib.closing(Tunnels(credentials.identity(), credentials.roster())))
        return Routes(channels.address_of(port), tunnels.through)


class _Actor:
    """The main process's handle on a `_RemoteServer`."""

    def __init__(self, ray: Any, actor_class: Any, splicer: Splicer) -> None:
        self._ray = ray
        self._actor_class = actor_class
        self._handle = actor_class.remote()
        self._splicer = splicer
        self._has_started = False
        self._unsent: list[bytes] = []  # The calls that wait for it to start.
        self._answers: collections.deque[Any] = collections.deque()
        self._line: ForwardedLine | None = None

    def send(self, message: bytes) -> None:
        if not self._has_started:
            self._unsent.append(message)
            return
        with self._watching():
            self._answers.append(self._handle.answer.remote(message))

    def receive(self, seconds: float) -> bytes | None:
        self._wait_for_start()
        with self._watching(), contextlib.suppress(self._ray.exceptions.GetTimeoutError):
            answer: bytes = self._ray.get(self._answers[0], timeout=seconds)
            self._answers.popleft()
            return answer
        return None

    def routes(self, own: Routes, links: WorkerLinks) -> Routes:
        self._wait_for_start()
        proxy = proxy_in_use()
        with self._watching():
            routes: Routes = self._ray.get(self._handle.routes.remote(links.credentials, proxy and proxy.secret_url))
        self._line = ForwardedLine(own.listen, links.line, routes.listen, self._splicer.join)
        return routes

    def stop(self) -> None:
        if self._line:
            self._line.close()
        with contextlib.suppress(WorkerLostError), self._watching():
            self._ray.kill(self._handle)

    def _wait_for_start(self) -> None:
        if self._has_started:
            return
        with self._watching():
            try:
                version = self._version()
            except self._ray.exceptions.RayActorError:  # Ray may have chosen a host whose death it had yet to notice.
                self._ray.kill(self._handle)
                self._handle = self._actor_class.remote()
                version = self._version()
        if version != VERSION:
            raise ServiceError(f"a host of its Ray cluster runs {version}, and the node {VERSION}. Run one version")
        self._has_started = True
        while self._unsent:
            self.send(self._unsent.pop(0))

    def _version(self) -> str:
        try:
            return str(self._ray.get(self._handle.version.remote(), timeout=START_SECONDS))
        except self._ray.exceptions.GetTimeoutError:
            raise WorkerLostError("its Ray cluster has no free core. Add hosts, or lower --workers") from None

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        """Ray's own text names the cluster's hosts, so it goes only to the log."""
        try:
            yield
        except self._ray.exceptions.RayError:
            _log.exception("A worker on the Ray cluster was lost.")
            raise WorkerLostError("one of its workers on Ray was lost. See that node's log, and its hosts") from None
