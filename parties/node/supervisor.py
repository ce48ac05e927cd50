"""Runs and supervises workers. Each is a process, forked from a server that has already imported what it needs."""

import functools
import importlib
import threading
from collections.abc import Callable
from contextlib import closing
from contextvars import ContextVar
from dataclasses import dataclass
from multiprocessing.connection import Connection

import psutil

from mpc_service.common.clock import SYSTEM_CLOCK, Clock
from mpc_service.common.devices import CPU, require_device
from mpc_service.common.forks import Child, ForkServer
from mpc_service.common.home import Home
from mpc_service.common.pace import Pace
from mpc_service.common.process import exit_when_closed, start_logging
from mpc_service.common.spool import spooling_in
from mpc_service.contract.errors import InputError, ServiceError
from mpc_service.contract.wire.outcome import Failure, Outcome
from mpc_service.contract.wire.stubs.control_pb2 import Progress
from parties.node.admission import read_plan
from parties.transport.tunnels import Routes
from parties.workers import on_ray
from parties.workers.pool import Pool
from parties.workers.processes import Processes

# The first byte of a worker's message says what it holds.
_PROGRESS = b"p"
_OUTCOME = b"o"

_PROGRESS_SECONDS = 0.2
_QUIET_SECONDS = 2  # After this long without a message, the worker's processor time is watched.
_FROZEN_SECONDS = 20

# The fork server sets these, and its workers inherit them.
_THREADS: ContextVar[int] = ContextVar("threads", default=1)
_DEVICE: ContextVar[str] = ContextVar("device", default=CPU)
_WORKERS: ContextVar[int] = ContextVar("workers", default=1)
_RAY: ContextVar[str | None] = ContextVar("ray", default=None)


@dataclass(frozen=True)
class Attempt:
    """The task of making one attempt at an approved job, with the other nodes."""

    id: str
    job: str
    routes: Routes


@dataclass(frozen=True)
class Quote:
    """The task of making a dry run of a plan, alone, to estimate its cost."""

    id: str
    plan: str


@dataclass(frozen=True)
class Auditing:
    """The task of running the leak audit of a model."""

    id: str  # The model's.
    result: bytes  # Its result.json, if the owner has given one.


@dataclass(frozen=True)
class Scoring:
    """The task of serving a scoring endpoint, for one session of its nodes."""

    id: str


Task = Attempt | Quote | Auditing | Scoring


def start_fork_server(
    threads: int, input_only: bool = False, device: str = CPU, workers: int = 1, ray: str | None = None
) -> closing[ForkServer]:
    """Start the server from which workers are forked. Call it before this process has threads, locks or connections.

    That of an `input_only` party loads neither torch nor the matrix kernel. The server only passes the name of
    the `device` on. It must never initialise CUDA, or no worker could. Each attempt may have so many `workers`,
    which run on this machine or on the cluster at the address `ray`.
    """

    def prepare() -> None:
        _THREADS.set(threads)
        _DEVICE.set(device)
        _WORKERS.set(workers)
        _RAY.set(ray)
        if input_only:
            importlib.import_module("parties.node.worker")
            return
        from parties.node import preload

        preload.prepare(threads)

    return closing(ForkServer.forked(prepare))


def wait_until_loaded(forks: ForkServer) -> None:
    """Block until the fork server has done its imports, so that workers start at once and peers need not wait."""
    forks.start(id).wait()


def check_device(forks: ForkServer, device: str) -> None:
    """Raise `InputError` unless a worker can use the device. A child tries it, so that CUDA is not initialised here."""
    died = f"The process that tried the device {device} died. Check `nvidia-smi`, or give --device cpu."
    _check_in_child(forks, functools.partial(require_device, device), died)


def check_ray(forks: ForkServer, address: str, member: str) -> None:
    """Raise `InputError` unless an attempt can join that Ray cluster, and it is this member's alone."""
    died = f"The process that tried the Ray cluster at {address} died. Check `ray status`."
    _check_in_child(forks, functools.partial(on_ray.connect, address, member), died)


def _check_in_child(forks: ForkServer, check: Callable[[], object], if_it_dies: str) -> None:
    child = forks.start(_try, check)
    with child.pipe:
        try:
            refusal = child.pipe.recv_bytes().decode()
        except (EOFError, OSError):
            refusal = if_it_dies
    child.wait()
    if refusal:
        raise InputError(refusal)


def _try(pipe: Connection, check: Callable[[], object]) -> None:
    """Send why a check fails, or an empty message if it passes."""
    try:
        check()
    except ServiceError as error:
        pipe.send_bytes(str(error).encode())
    else:
        pipe.send_bytes(b"")


class Work:
    """A task that runs in a worker process, with its latest `progress`. `finished` is set when `outcome` is."""

    def __init__(
        self, forks: ForkServer, home: Home, task: Task, finished: threading.Event, clock: Clock = SYSTEM_CLOCK
    ) -> None:
        self.task = task
        self.progress = Progress(stage="starting")
        self.outcome: Outcome | None = None
        self._name = home.card().name
        self._finished = finished
        self._clock = clock
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._watch, args=(forks, home), daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """End the worker, and wait until it has gone."""
        self._stopping.set()
        self._thread.join(_FROZEN_SECONDS)

    def _watch(self, forks: ForkServer, home: Home) -> None:
        outcome = None
        try:
            child = forks.start(_run_in_worker, home, self.task)
            try:
                outcome = self._follow(child)
            finally:
                child.kill()
                child.pipe.close()
                child.wait()
        except (EOFError, OSError, psutil.Error, ServiceError):
            outcome = outcome or self._failure("died. See that node's log, and whether it ran out of memory.")
        finally:
            self.outcome = outcome
            self._finished.set()

    def _follow(self, child: Child) -> Outcome | None:
        """Read the worker's messages until its outcome comes, it freezes, or it is stopped.

        A worker keeps reporting. One in a long computation may not, but it then uses the processor.
        """
        last_alive = self._clock.monotonic()
        cpu_seconds = 0.0
        while not self._stopping.is_set():
            if child.pipe.poll(0.1):
                message = child.pipe.recv_bytes()
                last_alive = self._clock.monotonic()
                if message.startswith(_OUTCOME):
                    return Outcome.model_validate_json(message[1:])
                self.progress = Progress.FromString(message[1:])
            elif self._clock.monotonic() > last_alive + _QUIET_SECONDS:
                cpu_seconds_before = cpu_seconds
                times = psutil.Process(child.pid).cpu_times()
                cpu_seconds = times.user + times.system
                if cpu_seconds != cpu_seconds_before:
                    last_alive = self._clock.monotonic()
                elif self._clock.monotonic() > last_alive + _FROZEN_SECONDS:
                    return self._failure("froze, and was stopped. See that node's log and its machine.")
        return None

    def _failure(self, what: str) -> Outcome:
        return Outcome(failure=Failure(message=f"The worker at {self._name} {what}", may_pass=True))


def _run_in_worker(pipe: Connection, home: Home, task: Task) -> None:
    """Run the task in the worker process, and send its progress and then its outcome through the pipe."""
    from parties.node.serving.worker import serve_endpoint
    from parties.node.worker import attempt_job

    start_logging()
    pool = _pool(pipe, home) if isinstance(task, Attempt) else None
    exit_when_closed(pipe.fileno())
    progress = Progress(stage="starting")
    pace = Pace(SYSTEM_CLOCK)
    changed = threading.Event()
    sending = threading.Lock()

    def report(stage: str, done: int, total: int) -> None:
        nonlocal progress
        is_new_stage = stage != progress.stage
        seconds_left = pace.seconds_left(stage, done, total)
        progress = Progress(stage=stage, done=done, total=total, seconds_left=seconds_left)
        if is_new_stage:
            changed.set()

    def send_progress() -> None:
        while True:
            changed.wait(_PROGRESS_SECONDS)
            changed.clear()
            with sending:
                pipe.send_bytes(_PROGRESS + progress.SerializeToString())

    threading.Thread(target=send_progress, daemon=True).start()
    if isinstance(task, Quote):
        from parties.node.dry_run import dry_run  # It needs torch, which an input-only party never loads.

        with spooling_in(home.path):  # What a job would keep on the disk is then not counted as its memory.
            outcome = Outcome(dry_run=dry_run(read_plan(task.plan)))
    elif isinstance(task, Auditing):
        outcome = _run_audit(home, task, report)
    elif isinstance(task, Scoring):
        serve_endpoint(home, task.id)
        outcome = Outcome()
    else:
        outcome = attempt_job(
            home, task.job, task.id, task.routes, report, threads=_THREADS.get(), device=_DEVICE.get(), pool=pool
        )
    sending.acquire()  # It is never released, so that the outcome is the last message.
    pipe.send_bytes(_OUTCOME + outcome.model_dump_json().encode())


def _pool(pipe: Connection, home: Home) -> Pool:
    """Make an attempt's pool, while its process has no threads yet. The other workers end when that process does."""
    if _WORKERS.get() == 1:
        return Pool()
    if address := _RAY.get():
        return Pool(_WORKERS.get(), on_ray.RayHosts(address, home.card().name, prepare=pipe.close))
    return Pool(_WORKERS.get(), Processes(prepare=pipe.close))


def _run_audit(home: Home, task: Auditing, report: Callable[[str, int, int], None]) -> Outcome:
    from parties.node.auditing import audit_model

    try:
        model = audit_model(home, task.result or task.id, report, device=_DEVICE.get()).model
    except ServiceError as error:
        return Outcome(failure=Failure(message=str(error)))
    if model != task.id:
        return Outcome(failure=Failure(message=f"That file is the result of {model}, which was audited instead."))
    return Outcome()
