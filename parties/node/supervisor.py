"""Runs a worker in a process that is forked from a server which has already imported torch."""

import multiprocessing
import multiprocessing.forkserver
import os
import threading
import time
from multiprocessing.connection import Connection
from pathlib import Path

from mpc_service.contract.errors import ServiceError
from mpc_service.contract.identity import Home
from mpc_service.contract.outcome import Failure, Outcome
from mpc_service.contract.process import exit_when_closed, start_logging
from mpc_service.contract.stubs.control_pb2 import Progress

_FORKS = multiprocessing.get_context("forkserver")
_PROGRESS, _OUTCOME = b"p", b"o"
_PROGRESS_SECONDS = 0.2


def start_fork_server(threads: int) -> None:
    os.environ.update(
        OMP_NUM_THREADS=str(threads),
        OPENBLAS_NUM_THREADS="1",
        # glibc would hand large arrays back to the kernel and fault them in again at every step.
        MALLOC_MMAP_THRESHOLD_=str(32 << 20),
        MALLOC_TRIM_THRESHOLD_=str(128 << 20),
    )
    _FORKS.set_forkserver_preload(["parties.node.preload"])
    try:
        multiprocessing.forkserver.ensure_running()
    except OSError as error:
        raise ServiceError(f"Cannot make a socket for workers: {error}. Set TMPDIR to a short path.") from None


class Work:
    """An attempt in progress. `finished` is set when `outcome` is."""

    def __init__(self, home: Home, attempt: str, plan: str, finished: threading.Event) -> None:
        self.attempt = attempt
        self.progress = Progress(stage="starting")
        self.outcome: Outcome | None = None
        self._name = home.identity().member.name
        self._finished = finished
        self._stopping = threading.Event()
        self._pipe, self._childs_end = _FORKS.Pipe()
        self._process = _FORKS.Process(target=_child, args=(self._childs_end, str(home.path), attempt, plan))
        # Starting waits for torch to load, and the node's heartbeat must not.
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """End the worker, and wait until it has let go of the node's port."""
        self._stopping.set()
        if self._process.pid:
            self._thread.join()

    def _watch(self) -> None:
        try:
            self._process.start()
            self._childs_end.close()
            while not self._stopping.is_set() and not self.outcome:
                if self._pipe.poll(0.1):
                    self._take(self._pipe.recv_bytes())
        except (EOFError, OSError):
            message = f"The worker at {self._name} died. See that node's log, and whether it ran out of memory."
            self.outcome = Outcome(failure=Failure(message=message))
        finally:
            if self._process.pid:
                self._process.kill()
                self._process.join()
            self._pipe.close()
            self._finished.set()

    def _take(self, message: bytes) -> None:
        if message.startswith(_PROGRESS):
            self.progress = Progress.FromString(message[1:])
        else:
            self.outcome = Outcome.model_validate_json(message[1:])


def _child(pipe: Connection, home: str, attempt: str, plan: str) -> None:
    from parties.node.worker import attempt_job

    start_logging()
    exit_when_closed(pipe.fileno())
    reported = ("", 0.0)

    def report(stage: str, done: int, total: int) -> None:
        nonlocal reported
        if stage != reported[0] or done == total or time.monotonic() > reported[1] + _PROGRESS_SECONDS:
            reported = stage, time.monotonic()
            pipe.send_bytes(_PROGRESS + Progress(stage=stage, done=done, total=total).SerializeToString())

    pipe.send_bytes(_OUTCOME + attempt_job(Home(Path(home)), attempt, plan, report).model_dump_json().encode())
