"""The front end as one process: REST for analysts, gRPC for nodes, and the scheduler."""

import ipaddress
import logging
import socket
import ssl
import threading
from dataclasses import dataclass
from pathlib import Path

import grpc
import uvicorn

from mpc_service.common.clock import SYSTEM_CLOCK, Clock
from mpc_service.common.home import Home
from mpc_service.common.pages.serving import listen
from mpc_service.contract.errors import InputError, required
from mpc_service.contract.members.identity import Identity
from mpc_service.contract.members.roster import Roster
from mpc_service.contract.wire import channels
from mpc_service.contract.wire.relay import Relay
from mpc_service.contract.wire.stubs.control_pb2_grpc import add_ControlServicer_to_server
from mpc_service.contract.wire.stubs.relay_pb2_grpc import add_RelayServicer_to_server
from mpc_service.contract.wire.stubs.scoring_pb2_grpc import add_ScoringServicer_to_server
from mpc_service.frontend.app import make_app
from mpc_service.frontend.control import Control, resend_pending_requests
from mpc_service.frontend.database import open_database
from mpc_service.frontend.scheduler import Scheduler
from mpc_service.frontend.scoring import Scoring
from mpc_service.frontend.service import Service
from mpc_service.frontend.settings import Settings

_CONTROL_THREADS = 4096  # They start as needed. Each link between two workers of an endpoint holds two.
_BACKLOG = 2048

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Endpoints:
    """Where the front end listens: `host` and `port` for REST, with a TLS certificate and key if they are given."""

    host: str
    port: int
    listen: str | None  # For the nodes, if not the card's address.
    certificate: Path | None
    key: Path | None


def serve(
    home: Home, database: str | None, endpoints: Endpoints, settings: Settings, clock: Clock = SYSTEM_CLOCK
) -> None:
    """Run the front end until the process is stopped. An empty folder is first given an identity and a roster."""
    listener = listen(endpoints.host, endpoints.port, "Change --host or --port.")
    if not home.exists():
        identity = Identity.create("frontend", "frontend", f"{channels.LOOPBACK}:{endpoints.port + 1}")
        home.save_identity(identity)
        home.save_roster(Roster(members=[identity.member]))
    if home.roster().only("frontend") != home.identity().member:
        raise InputError(f"{home.path} is not the front end's folder. A node is run by `mpc-party serve`.")
    service = open_service(home, database, settings, clock)
    certificate, key = _tls_files(home, endpoints, listener)
    config = uvicorn.Config(
        make_app(service),
        ssl_certfile=certificate,
        ssl_keyfile=key,
        backlog=_BACKLOG,
        log_config=None,
        access_log=False,
        proxy_headers=False,
        timeout_graceful_shutdown=1,
    )
    try:
        config.load()
    except (ssl.SSLError, OSError):
        raise InputError(f"Cannot use {certificate} with {key}. Give a certificate and its key, in PEM.") from None
    control = start_control(service, endpoints.listen)
    threading.Thread(target=Scheduler(service).run, daemon=True).start()
    threading.Thread(target=service.members.run, daemon=True).start()
    scheme = "https" if key else "http"
    url = f"{scheme}://{endpoints.host}:{endpoints.port}"
    _log.info(f"Serving {url}. `mpc-service token` makes a token.", extra={"home": str(home.path)})
    try:
        uvicorn.Server(config).run([listener])
    finally:
        control.stop(grace=None)


def open_service(home: Home, database: str | None, settings: Settings, clock: Clock = SYSTEM_CLOCK) -> Service:
    """Open a front end's state, with no port and no thread. `database` is a URL, or None for SQLite in `home`."""
    service = Service(home, open_database(home, database), settings, clock)
    with service.database.begin() as session:
        resend_pending_requests(session)
    return service


def start_control(service: Service, address: str | None = None) -> grpc.Server:
    """Start the gRPC server that nodes call, at `address` or else at that of the front end's card."""
    address = address or required(service.home.identity().member.address)
    server = channels.listen(service.members, address, _CONTROL_THREADS)
    add_ControlServicer_to_server(Control(service), server)
    add_ScoringServicer_to_server(Scoring(service), server)
    add_RelayServicer_to_server(Relay(service.members), server)
    server.start()
    return server


def _tls_files(home: Home, endpoints: Endpoints, listener: socket.socket) -> tuple[Path | None, Path | None]:
    """Return the certificate and key for REST, which goes without TLS only on loopback."""
    if bool(endpoints.certificate) != bool(endpoints.key):
        raise InputError("Give --tls-certificate and --tls-key together, or neither.")
    if endpoints.key or ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        return endpoints.certificate, endpoints.key
    return home.path / "certificate.pem", home.path / "key.pem"
