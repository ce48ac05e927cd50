"""The node's main loop. It dials the front end, says what it is doing, and starts or stops a worker to match."""

import logging
import secrets
import threading
from typing import NoReturn

import grpc

from mpc_service.contract import channels
from mpc_service.contract.identity import Home
from mpc_service.contract.outcome import Outcome
from mpc_service.contract.plan import VERSION
from mpc_service.contract.schema import CATALOGUE
from mpc_service.contract.stubs.control_pb2 import Chunk, Status
from mpc_service.contract.stubs.control_pb2_grpc import ControlStub
from parties.node.supervisor import Work, start_fork_server
from parties.node.vault import Vault

_IDLE_SECONDS = 0.2
_WORKING_SECONDS = 0.5
_CALL_SECONDS = 30
_CHUNK_BYTES = 1 << 20

_log = logging.getLogger(__name__)


class Daemon:
    def __init__(self, home: Home, threads: int) -> None:
        self._home = home
        self._frontend = home.roster().only("frontend")
        start_fork_server(threads)
        self._control = ControlStub(channels.dial(home.identity(), self._frontend))
        self._boot = secrets.token_hex(8)
        self._published: int | None = None
        self._work: Work | None = None
        self._wake = threading.Event()

    def run(self) -> NoReturn:
        """A worker goes on while the front end is away, and its outcome waits."""
        was_connected = None
        while True:
            self._wake.clear()
            try:
                self._sync()
                if not was_connected:
                    _log.info("Connected to the front end at %s.", self._frontend.address)
                was_connected = True
            except grpc.RpcError as error:
                if was_connected is not False:
                    _log.warning("Cannot reach the front end at %s: %s", self._frontend.address, error.details())
                was_connected, self._published = False, None
            self._wake.wait(_WORKING_SECONDS if self._work else _IDLE_SECONDS)

    def _sync(self) -> None:
        work = self._work
        if work and work.outcome:
            self._report(work.attempt, work.outcome)
        status = Status(version=VERSION, boot=self._boot)
        if work:
            status.MergeFrom(Status(attempt=work.attempt, progress=work.progress))
        vault = Vault(self._home)
        revision = vault.revision()
        if revision != self._published:
            status.catalogue = CATALOGUE.dump_json(vault.catalogue()).decode()
        order = self._control.Sync(status, timeout=_CALL_SECONDS)
        self._published = revision
        if order.attempt != status.attempt:
            if work:
                work.stop()
            self._work = Work(self._home, order.attempt, order.plan, self._wake) if order.attempt else None

    def _report(self, attempt: str, outcome: Outcome) -> None:
        _log.info("Attempt %s %s.", attempt, "failed" if outcome.failure else "is done")
        body = outcome.model_dump_json().encode()
        starts = range(0, len(body), _CHUNK_BYTES)
        chunks = (Chunk(attempt=attempt, data=body[start : start + _CHUNK_BYTES]) for start in starts)
        self._control.Report(chunks, timeout=_CALL_SECONDS + len(starts) * 10)
