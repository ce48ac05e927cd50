"""A process that imports the slow libraries once, and then forks a child for each task.

multiprocessing's own server always starts a new interpreter. One that is forked instead keeps what its parent has
imported, so a whole consortium on one machine loads torch just once. Requests come only from the server's parent.
"""

import contextlib
import gc
import importlib
import os
import runpy
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, NoReturn, Self

import psutil

from mpc_service.contract.errors import ServiceError

_PID_BYTES = 4
_ENDED = "The process that starts the others has ended. If no error above says why, memory may have run out."


class ForkServer:
    """The parent's handle on a fork server, which ends when it is closed or, once prepared, when its parent does."""

    def __init__(self, requests: Connection, process: psutil.Process) -> None:
        """Wrap a running server. `forked` and `spawned` start one."""
        self._requests = requests
        self._process = process
        self._lock = threading.Lock()

    @classmethod
    def forked(cls, prepare: Callable[[], object]) -> Self:
        """Fork a server that calls `prepare` first. This process must have no threads, locks or connections yet."""
        ours, theirs = Pipe()
        pid = os.fork()
        if pid == 0:
            ours.close()
            _exit_after(lambda: _serve(theirs, prepare))
        theirs.close()
        return cls(ours, psutil.Process(pid))

    @classmethod
    def spawned(cls, modules: Sequence[str], environment: dict[str, str]) -> Self:
        """Start a server that imports `modules`, in a new interpreter that Ctrl-C does not reach."""
        ours, theirs = Pipe()
        with theirs:
            command = [sys.executable, "-P", "-m", __name__, str(theirs.fileno()), *modules]
            process = psutil.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], env=environment, start_new_session=True
            )
        return cls(ours, process)

    def start(self, target: Callable[..., object], *arguments: object) -> "Child":
        """Run `target(pipe, *arguments)` in a child, as soon as the server is prepared."""
        ours, theirs = Pipe()
        with theirs:
            pid = self._request(0, [theirs.fileno()])
        ours.send((target, arguments))
        return Child(self, pid, ours)

    def reap(self, pid: int) -> int | None:
        """Return the exit status of the child `pid` and free its ID, or return None if it still runs."""
        status: int | None = self._request(pid, [])
        return status

    def check(self) -> None:
        """Raise a `ServiceError` if the server has ended."""
        with self._lock:
            if self._requests.poll():  # It sends nothing unasked, so this is the end of the stream.
                raise ServiceError(_ENDED)

    def close(self) -> None:
        """End the server. Its children go on."""
        self._requests.close()
        with contextlib.suppress(psutil.NoSuchProcess):
            self._process.kill()
        self._process.wait()

    def _request(self, pid: int, descriptors: list[int]) -> Any:
        """With a pipe's descriptor, the answer is the ID of a new child. Without, it is the status of `pid`."""
        with self._lock:
            try:
                with socket.socket(fileno=os.dup(self._requests.fileno())) as channel:
                    socket.send_fds(channel, [pid.to_bytes(_PID_BYTES)], descriptors)
                return self._requests.recv()
            except (EOFError, OSError):
                raise ServiceError(_ENDED) from None
            except BaseException:
                self._requests.close()  # Its answer would be taken for the next one's.
                raise


class Child:
    """A process that a fork server started. Its ID is not reused until `poll` has seen it end."""

    def __init__(self, server: ForkServer, pid: int, pipe: Connection) -> None:
        """Wrap the process `pid`, which holds the other end of `pipe`."""
        self._server = server
        self.pid = pid
        self.pipe = pipe
        self.returncode: int | None = None

    def poll(self) -> int | None:
        """Return the exit status, or None if the process still runs."""
        if self.returncode is None:
            self.returncode = self._server.reap(self.pid)
        return self.returncode

    def wait(self) -> int:
        """Wait for the process to end, and return its exit status."""
        while (status := self.poll()) is None:
            time.sleep(0.005)
        return status

    def kill(self) -> None:
        """Send SIGKILL, unless the process is known to have ended."""
        if self.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)


def run_program(pipe: Connection, command: list[str], log: Path, captures_output: bool) -> None:
    """Run a command in a child as `python -m` would, as the leader of a new process group.

    The pipe is its standard input and, if `captures_output`, its standard output. All other output goes to `log`.
    """
    os.setsid()
    with log.open("ab") as log_file, pipe:
        output = pipe if captures_output else log_file
        os.dup2(pipe.fileno(), 0)
        os.dup2(output.fileno(), 1)
        os.dup2(log_file.fileno(), 2)
    # Whoever started the command reads its output as UTF-8, whatever the terminal's encoding is.
    sys.stdout, sys.stderr = (
        open(descriptor, "w", buffering=1, encoding="utf-8", errors="backslashreplace", closefd=False)  # noqa: SIM115
        for descriptor in (1, 2)
    )
    sys.argv = command
    runpy.run_module(command[0], run_name="__main__")


def _serve(requests: Connection, prepare: Callable[[], object]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    gc.disable()  # Collections take a quarter of the time of importing torch, and free nothing.
    prepare()
    gc.freeze()  # Collections in a child then neither walk nor copy what was imported.
    gc.enable()
    channel = socket.socket(fileno=os.dup(requests.fileno()))
    with contextlib.suppress(ConnectionError):
        while True:
            message, descriptors, _, _ = socket.recv_fds(channel, _PID_BYTES, 1)
            if not message:
                return
            if descriptors:
                requests.send(_fork_child(descriptors[0], inherited=[channel, requests]))
            else:
                requests.send(_exit_status(int.from_bytes(message)))


def _fork_child(descriptor: int, inherited: list[socket.socket | Connection]) -> int:
    """Fork a child that closes `inherited`, and runs the task that arrives on the pipe `descriptor`."""
    with Connection(descriptor) as pipe:
        pid = os.fork()
        if pid == 0:
            for connection in inherited:
                connection.close()
            _exit_after(lambda: _run(pipe))
    return pid


def _exit_status(pid: int) -> int | None:
    ended, status = os.waitpid(pid, os.WNOHANG)
    return os.waitstatus_to_exitcode(status) if ended else None


def _run(pipe: Connection) -> None:
    target, arguments = pipe.recv()
    target(pipe, *arguments)


def _exit_after(work: Callable[[], None]) -> NoReturn:
    """A forked process must never return into its parent's code."""
    status = 1
    try:
        work()
        status = 0
    except SystemExit as end:
        if isinstance(end.code, str):
            print(end.code, file=sys.stderr)
        else:
            status = end.code or 0
    except BaseException:
        traceback.print_exc()
    finally:
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
        os._exit(status)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])), lambda: [importlib.import_module(name) for name in sys.argv[2:]])
