"""The front end as one process: REST for analysts, gRPC for nodes, and the scheduler."""

import socket
import sys
import threading

import uvicorn

from mpc_service.contract import channels
from mpc_service.contract.errors import InputError
from mpc_service.contract.identity import Home, Identity
from mpc_service.contract.roster import Roster
from mpc_service.contract.stubs.control_pb2_grpc import add_ControlServicer_to_server
from mpc_service.frontend.app import make_app
from mpc_service.frontend.control import Control
from mpc_service.frontend.database import open_database
from mpc_service.frontend.dependencies import Service
from mpc_service.frontend.scheduler import Scheduler

LOOPBACK = "127.0.0.1"


def serve(home: Home, port: int) -> None:
    try:
        listener = socket.create_server((LOOPBACK, port))
    except OSError as error:
        raise InputError(f"Cannot listen on port {port}: {error.strerror}. Choose another with --port.") from None
    if not home.exists():
        identity = Identity.create("frontend", "frontend", f"{LOOPBACK}:{port + 1}")
        home.save_identity(identity)
        home.save_roster(Roster(members=[identity.member]))
    service = Service(open_database(home), home.roster(), threading.Event())
    nodes = service.roster.nodes
    scheduler = Scheduler(service.database, service.roster, service.changed)
    control = channels.listen(home.identity(), nodes, threads=len(nodes) + 4)
    add_ControlServicer_to_server(Control(service.database, nodes, service.changed), control)
    control.start()
    threading.Thread(target=scheduler.run, daemon=True).start()
    print(f"Serving http://{LOOPBACK}:{port} from {home.path}. `mpc-service token` makes a token.", file=sys.stderr)
    try:
        config = uvicorn.Config(make_app(service), log_config=None, access_log=False, timeout_graceful_shutdown=1)
        uvicorn.Server(config).run([listener])
    finally:
        control.stop(grace=None)
