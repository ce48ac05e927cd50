"""The members of a consortium on this machine: real processes with their own keys, talking gRPC over mutual TLS."""

import contextlib
import importlib
import os
import re
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Self

from pydantic import TypeAdapter

from mpc_service.client.connection import Connection, UnreachableError
from mpc_service.client.local_enrolment import enrol, identity_at
from mpc_service.client.local_reading import LocalReading, review_lines
from mpc_service.common.forks import Child, ForkServer, run_program
from mpc_service.common.home import Home
from mpc_service.common.process import BAD_INPUT_STATUS, printable
from mpc_service.common.reading.doubts import SharedReview
from mpc_service.common.resources import usable_cores
from mpc_service.contract import limits
from mpc_service.contract.errors import InputError, ServiceError, required
from mpc_service.contract.members.roster import NAME_PATTERN, NOBODY, RESERVED, Role, Roster
from mpc_service.contract.plan.roles import likely_core
from mpc_service.contract.wire import channels
from mpc_service.contract.wire.heartbeats import idle_pause_seconds
from mpc_service.contract.wire.proxies import PROXY_VARIABLE
from mpc_service.contract.wire.views import Node

ONE_TRY = ("--attempts=1", "--patience=60")  # For a consortium in which nobody starts a dead member again.
OUTSIDE_DEALER = "dealer"
_START_SECONDS = 120
_BATCH = 8  # How many members run a command at once.
_EXPORT_MODULE = "mpc_service.contract.models.onnx.export"  # Verifying a result needs it.

# For each program, what its fork server imports once so that its members need not each do so.
PRELOADED_MODULES = {
    "parties": ["parties.cli", "parties.node.preload"],
    "mpc_service": ["mpc_service.cli", "mpc_service.frontend.server", _EXPORT_MODULE],
}
_INPUT_ONLY_MODULES = ["parties.cli", "parties.node.worker"]  # The same for parties that never load torch.


class LocalMembers:
    """A context that runs the parties, any outside dealer and the front end as processes on this machine.

    Attributes:
        home: The folder in which each member has a folder of its name, with its log.
        url: The front end's URL.
        token: An admin's token for the front end.
        pages: With `asks`, the URL and the password of each owner's page.
        review: What the parties are unsure of in their tables, as lines without any cell's value.
        processes: Each member's process.
    """

    def __init__(
        self,
        files: dict[str, Path],
        dataset: str,
        home: Path | None = None,
        port: int = 0,
        options: Sequence[str] = (),
        unit: str | None = None,
        asks: bool = False,
        reading: LocalReading | None = None,
        stands_in: bool = False,
        dealer: str | None = None,
        jobs: int | None = None,
    ) -> None:
        """Check the parties' names. Nothing starts until the context is entered.

        Args:
            files: For each party, its table or an ONNX model that it keeps secret.
            dataset: The name that the tables are offered under.
            home: Where to keep the members' folders. Without it, nothing is kept.
            port: The port for REST, or 0 for a free one.
            options: Further options of the front end's `serve`.
            unit: The privacy unit of each party that has no budget yet. Such a party has no limit on epsilon.
            asks: Whether each owner approves jobs on its page. Otherwise a party without a policy approves every job.
            reading: The options with which the parties read their tables.
            stands_in: Whether the caller stands in for the owners, since nobody else is there to answer. A party that
                approves every job then also approves a study that the check against differencing leaves to its owner.
            dealer: The party that deals by default, or `"none"`. No outside dealer is then started, and of more than
                eight parties those outside the default core only give input.
            jobs: How many jobs each node runs at once, if not the default of `mpc-party serve --jobs`.
        """
        _check_party_names(list(files))
        if dealer is not None and dealer not in [*files, NOBODY]:
            raise InputError(f"{dealer!r} cannot deal, since it is no party. Choose from {', '.join(files)}, or none.")
        self._files = files
        self._dealer = dealer
        self._nodes: dict[str, Role] = dict.fromkeys(files, "party")
        if dealer is None:
            self._nodes[OUTSIDE_DEALER] = "dealer"
        self._reading_arguments = (reading or LocalReading()).arguments(files)
        self._dataset = dataset
        self._given_home = home
        self._port = port
        self._options = options
        self._unit = unit
        self._asks = asks
        self._stands_in = stands_in
        self._jobs = jobs
        self._cleanup = contextlib.ExitStack()
        self.pages: dict[str, tuple[str, str]] = {}
        self.processes: dict[str, Child] = {}

    def __enter__(self) -> Self:
        """Start every member, and wait until each node has called the front end."""
        with self._cleanup:  # Undoes the start if it fails.
            self.home = self._given_home or self._temporary_home()
            self._claim_home()
            self._fork_servers = {program: self._start_fork_server(own) for program, own in PRELOADED_MODULES.items()}
            self._port = self._reserve_port(self._port)
            self.url = f"http://{channels.LOOPBACK}:{self._port}"
            self._roster = self._enrol()
            if any(member.input_only for member in self._roster.members):
                self._light_fork_server = self._start_fork_server(_INPUT_ONLY_MODULES)
            self._cleanup.callback(self._stop)

            # The parties' fork server takes the longest to load, so all that can be done without it comes first.
            started = datetime.now(UTC)
            self.token = self._run_commands({"frontend": ["mpc_service", "token", "--admin"]})["frontend"]
            self._launch("frontend")
            importlib.import_module(_EXPORT_MODULE)

            self._set_up_parties()
            for name in self._nodes:
                self._launch(name)
            self._wait_for_nodes(started)
            self._cleanup = self._cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        """Stop every member, and remove their folders unless they are to be kept."""
        self._cleanup.close()

    def print_review(self) -> None:
        """Print the parties' doubts about their tables to standard error."""
        for line in self.review:
            print(printable(line).replace("\n", r"\n"), file=sys.stderr)

    def revive(self) -> list[str]:
        """Start again the members that have died, and return their names."""
        dead = [name for name, process in self.processes.items() if process.poll() is not None]
        for name in dead:
            _kill(self.processes[name])
            self._launch(name)
        return dead

    def _start_fork_server(self, modules: list[str]) -> ForkServer:
        environment = dict(os.environ)
        for variable in ("MPC_SERVICE_DATABASE", PROXY_VARIABLE):  # They are meant for a member of another consortium.
            environment.pop(variable, None)
        server = ForkServer.spawned(modules, environment)
        self._cleanup.callback(server.close)
        return server

    def _temporary_home(self) -> Path:
        return Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="mpc-")))

    def _claim_home(self) -> None:
        """Refuse a folder in which another consortium, or any of these nodes, is running.

        The lock of the front end's folder stands for the whole consortium. Each node takes its own when it starts.
        """
        nodes = [Home(self.home / name) for name in self._nodes]
        try:
            for node in nodes:
                if node.exists():
                    node.lock().close()
            self._cleanup.enter_context(Home(self.home / "frontend").lock())
        except InputError:
            raise InputError(
                f"{self.home} is in use by members that are running. Stop them first, or name another folder."
            ) from None

    def _reserve_port(self, port: int = 0) -> int:
        try:
            reservation = self._cleanup.enter_context(channels.reserve_port(port))
        except OSError as error:
            raise InputError(f"Cannot listen on port {port}: {error.strerror}. Choose another with --port.") from None
        return int(reservation.getsockname()[1])

    def _enrol(self) -> Roster:
        roles: dict[str, Role] = {**self._nodes, "frontend": "frontend"}
        identities = [identity_at(self.home, name, role, self._reserve_port()) for name, role in roles.items()]
        return enrol(self.home, identities, self._dealer, self._asks)

    def _set_up_parties(self) -> None:
        """Register each file in its owner's own process, and set any passwords and privacy unit."""
        printed = self._run_commands({name: self._registration(name) for name in self._files})
        with_tables = [name for name, file in self._files.items() if not _is_model(file)]
        self.review = review_lines({name: SharedReview.model_validate_json(printed[name]) for name in with_tables})
        if self._asks:
            passwords = self._run_commands({name: ["parties", "password", "--generate"] for name in self._files})
            for name, password in passwords.items():
                self.pages[name] = (f"http://{channels.LOOPBACK}:{self._reserve_port()}", password)
        if self._unit:
            budget = ["parties", "budget", "set", self._dataset, "--epsilon=inf", f"--unit={self._unit}", "--if-unset"]
            self._run_commands(dict.fromkeys(self._files, budget))

    def _registration(self, party: str) -> list[str]:
        file = self._files[party].absolute()
        if _is_model(file):
            return ["parties", "models", "add", str(file), "--replace"]
        return ["parties", "data", "add-local", str(file), f"--name={self._dataset}", *self._reading_arguments[party]]

    def _run_commands(self, commands: dict[str, list[str]]) -> dict[str, str]:
        """Run a command as each of these members, several at once, and return what each printed."""
        log_offsets = {name: self._log(name).stat().st_size for name in commands}
        names = list(commands)
        printed: dict[str, str] = {}
        for start in range(0, len(names), _BATCH):
            batch = names[start : start + _BATCH]
            for name in batch:
                self._spawn(name, commands[name], captures_output=True)
            printed |= {name: _read_output(self.processes[name]) for name in batch}

        failed = [name for name in commands if self.processes[name].wait() != 0]
        if not failed:
            return printed
        if any(self.processes[name].returncode != BAD_INPUT_STATUS for name in failed):
            raise ServiceError(f"{failed[0]} could not start. Run again with --home, and see its node.log there.")
        errors = []
        for name in failed:
            logged = self._log(name).read_bytes()[log_offsets[name] :].decode()
            # After its first line, a party's error may quote its cells. That part stays in its log.
            errors.append(logged.splitlines()[0].removeprefix("Error: "))
        raise InputError("\n".join(errors))

    def _wait_for_nodes(self, started: datetime) -> None:
        connection = Connection(self.url, self.token)
        deadline = time.monotonic() + _START_SECONDS
        while time.monotonic() < deadline:
            self._check_running()
            with contextlib.suppress(UnreachableError):
                nodes = TypeAdapter(list[Node]).validate_json(connection.call("GET", "/v1/parties"))
                if all(node.seen and node.seen > started for node in nodes):
                    return
            time.sleep(idle_pause_seconds(self._roster) / 4)
        raise ServiceError("The nodes did not come up in time. Run again with --home, and see the logs there.")

    def _check_running(self) -> None:
        """Raise with the last line of its log if a member has ended."""
        for name, process in self.processes.items():
            if process.poll() is None:
                continue
            last_line = self._log(name).read_text().strip().rpartition("\n")[2]
            error_type = InputError if process.returncode == BAD_INPUT_STATUS else ServiceError
            raise error_type(f"{name} could not start: {last_line.removeprefix('Error: ')}")

    def _launch(self, name: str, *options: str) -> None:
        """Start a member's server."""
        if name == "frontend":
            command = ["mpc_service", "serve", f"--port={self._port}", *self._options]
        else:
            threads = max(1, usable_cores() // len(likely_core(self._roster)))
            command = ["parties", "serve", f"--threads={threads}"]
            if self._jobs is not None:
                command.append(f"--jobs={self._jobs}")
            if self._stands_in:
                command.append("--stand-in")
            if name in self.pages:
                page_url, _ = self.pages[name]
                command.append(f"--page={page_url.rpartition(':')[2]}")
        self._spawn(name, [*command, *options, "--lifeline"], captures_output=False)

    def _spawn(self, name: str, command: list[str], captures_output: bool) -> None:
        """Each member leads a process group, which takes its workers with it."""
        command = [*command, f"--home={self.home / name}"]
        is_input_only = required(self._roster.find(name)).input_only
        server = self._light_fork_server if is_input_only else self._fork_servers[command[0]]
        self.processes[name] = server.start(run_program, command, self._log(name), captures_output)

    def _log(self, name: str) -> Path:
        path = self.home / name / "node.log"
        path.touch()
        return path

    def _stop(self) -> None:
        """The front end goes first, so that a running job is left to run again rather than failed."""
        previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
        for process in self.processes.values():
            _kill(process)
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def _check_party_names(names: list[str]) -> None:
    taken = [OUTSIDE_DEALER, "frontend", *RESERVED]
    for name in names:
        if not re.fullmatch(NAME_PATTERN, name) or name.lower() in taken:
            raise InputError(
                f"{name!r} cannot name a party. Use letters, digits and dashes, and none of {', '.join(taken)}."
            )
    are_distinct = len({name.lower() for name in names}) == len(names)
    if not are_distinct or not 2 <= len(names) <= limits.PARTIES:
        raise InputError(f"Give 2 to {limits.PARTIES} parties with different names, each as --party NAME=FILE.")


def _is_model(file: Path) -> bool:
    return file.suffix.lower() == ".onnx"


def _read_output(process: Child) -> str:
    with process.pipe, open(process.pipe.fileno(), closefd=False, encoding="utf-8") as output:
        return output.read().strip()


def _kill(process: Child) -> None:
    process.kill()  # It may not lead its group yet.
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.pipe.close()
    with contextlib.suppress(ServiceError):
        process.wait()
