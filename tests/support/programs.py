"""Running `mpc-service` and `mpc-party` as real processes, without paying for their imports each time.

A new interpreter takes one to five seconds to import a program. So one fork server imports both for the whole test
session, and each command or member is a child of it with its own arguments, environment, folder and standard streams.
What depends on a new interpreter, such as a variable that a library reads as it is imported, needs `installed=True`.
"""

import atexit
import contextlib
import ctypes
import functools
import importlib.util
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from mpc_service.common.forks import ForkServer

BIN = Path(sys.executable).parent
_PACKAGES = {"mpc-service": "mpc_service", "mpc-party": "parties"}
_TESTS = Path(__file__).parents[1]


@functools.cache
def fork_server():
    """The session's server, which starts when it is first needed."""
    search_path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(_TESTS)]))
    server = ForkServer.spawned(["support.preloaded"], os.environ | {"PYTHONPATH": search_path})
    atexit.register(server.close)
    return server


def start(program, *arguments, stdout=None, stderr=None, stdin=None, cwd=None, env=None, network=None, hooks=None):
    """A running program that leads a process group. A stream that is given no file is the child's `pipe`.

    `network` is the file of a network namespace to run in. `hooks` is a folder whose sitecustomize.py is loaded first.
    """
    environment = dict(os.environ if env is None else env)
    command = [program, *map(str, arguments)]
    streams = [stdin, stdout, stderr]
    return fork_server().start(_become, command, streams, cwd or Path.cwd(), environment, network, hooks)


def stop(child):
    """Kill a program that `start` gave, and all of its process group."""
    if child.poll() is None:
        child.kill()  # It may not lead its group yet.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
    child.wait()
    child.pipe.close()


def run(program, *arguments, installed=False, prefix=(), **options):
    """A finished command, as `subprocess.run` gives it. Options but cwd, env and input need the installed program."""
    if installed or prefix or options.keys() - {"cwd", "env", "input"}:
        command = [*prefix, BIN / program, *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, **options)
    with tempfile.TemporaryDirectory(prefix="mpc-streams-") as folder:
        streams = {name: Path(folder, name) for name in ("stdin", "stdout", "stderr")}
        streams["stdin"].write_text(options.pop("input", ""))
        child = start(program, *arguments, **streams, **options)
        try:
            child.pipe.poll(None)  # It closes when the child ends.
            status = child.wait()
        finally:
            stop(child)
        printed = [streams[name].read_text() for name in ("stdout", "stderr")]
    return subprocess.CompletedProcess([program, *arguments], status, *printed)


def call(program, *arguments, status=0, **options):
    """What a command prints. It must end with this status, and without a traceback."""
    done = run(program, *arguments, **options)
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done.stdout + done.stderr


def shared_fork_server():
    """Within this context, a `LocalConsortium` forks its members from the session's server, and starts no other."""
    borrowed = SimpleNamespace(start=fork_server().start, close=lambda: None)
    return mock.patch.object(ForkServer, "spawned", return_value=borrowed)


def _become(pipe, command, streams, folder, environment, network, hooks):
    os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # The server ignores it.
    for number, (path, mode) in enumerate(zip(streams, ("rb", "ab", "ab"), strict=True)):
        if path:
            with Path(path).open(mode) as file:
                os.dup2(file.fileno(), number)
        else:
            os.dup2(pipe.fileno(), number)
    os.chdir(folder)
    if network:
        with network.open() as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0

    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None  # It follows from the environment.
    if hooks:
        specification = importlib.util.spec_from_file_location("hooks", hooks / "sitecustomize.py")
        specification.loader.exec_module(importlib.util.module_from_spec(specification))
    sys.argv = command
    with mock.patch.object(ForkServer, "spawned", _forked_instead):
        runpy.run_module(_PACKAGES[command[0]], run_name="__main__")


def _forked_instead(modules, environment):
    """For `run`, `up` and `demo`, whose process has here already imported all that their servers would."""

    def prepare():
        os.setsid()
        os.environ.clear()
        os.environ.update(environment)

    return ForkServer.forked(prepare)
