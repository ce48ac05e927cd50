"""A consortium as its operators run it: each member is a process of its program, in a folder of its own."""

import contextlib
import json
import os
import ssl
import time
from pathlib import Path

import httpx
import numpy as np
import pandas as pd
import psutil

from mpc_service.client import Client, UnreachableError
from mpc_service.common.home import POLICY_DEFAULTS, Home
from mpc_service.common.reading.reader import read_source
from mpc_service.common.reading.settings import Settings
from mpc_service.contract.members.enrolment import LOCAL_PARTY_POLICY
from mpc_service.contract.members.identity import Identity
from mpc_service.contract.members.roster import Roster
from mpc_service.contract.validation.draft import Job
from mpc_service.contract.wire import channels
from mpc_service.frontend.database import open_database
from mpc_service.frontend.tokens import issue_token
from parties.data.draft import draft_schema
from parties.node import log
from parties.node.vault import Vault
from parties.transport import splicing
from support import programs
from support.chips import Configfs
from support.oracles import assert_pooled, job, pooled_fit
from support.programs import BIN as BIN
from support.programs import call

MARKER = "Zq7-marker"
_RANDOM = np.random.default_rng(0)
TABLE = pd.DataFrame({"a": _RANDOM.normal(size=200), "dirty": 1.5, "y": _RANDOM.integers(2, size=200)})
FEATURES = {"a": {"type": "number"}}
QUICK = job("linear", features=FEATURES)
RESUMABLE = job("logistic", features=FEATURES, training={"iterations": 70})  # Long enough for a checkpoint.
ENDLESS = job("mlp", features=FEATURES, training={"epochs": 1000, "batch_size": 1})
_PLAIN = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # It trusts nobody, and so spares each client loading certificates.
_HOOKS = Path(__file__).with_name("hooks")
_ROLES = {"frontend": "frontend", "relay": "relay", "dealer": "dealer", "north": "party", "south": "party"}
_TABLES = {"north": TABLE[:120], "south": TABLE[120:].assign(dirty=[MARKER] + [2.5] * 79)}
_TABLES_OF_OWNERS_ALONE = {"north": TABLE[:60], "south": TABLE[60:110], "west": TABLE[110:160], "clinic": TABLE[160:]}


def eventually(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


def assert_right(result):
    values, errors, _ = pooled_fit(result.model.kind, TABLE[["a"]], TABLE.y)
    assert result.rows == len(TABLE)
    assert_pooled(result.model, values, errors)


def program_of(name):
    return "mpc-service" if name in ("frontend", "analyst") else "mpc-party"


class Loopback:
    """Where members run: here, all on this host."""

    def __init__(self, stack):
        self._stack = stack

    def address(self, name):
        return channels.address_of(self._stack.enter_context(channels.reserve_port()))

    def prefix(self, name):
        return []

    def network(self, name):
        return None


class Deployment(contextlib.ExitStack):
    """With a `relay`, south has no address. The parties approve every job until a test changes their policies.

    With `owners_alone` there is no outside dealer. West then deals, and a clinic only gives input. With a
    simulated `chip`, the dealer is attested under that chip's test root, and the parties pin that root.
    """

    def __init__(self, folder, database=None, relay=False, hosts=None, owners_alone=False, chip=None):
        super().__init__()
        self.chip = chip
        self.folder, self.hosts = folder, hosts or Loopback(self)
        tables = _TABLES_OF_OWNERS_ALONE if owners_alone else _TABLES
        roles = _ROLES | dict.fromkeys(tables, "party")
        is_absent = {"relay": not relay, "dealer": owners_alone}
        self.homes = {name: Home(folder / name) for name in roles if not is_absent.get(name)}
        self.options = {name: ["--threads=1"] for name in self.homes}
        self.processes = {}
        for name, home in self.homes.items():
            input_only = name == "clinic"
            address = None if input_only or (relay and name == "south") else self.hosts.address(name)
            home.save_identity(Identity.create(name, roles[name], address, input_only=input_only))
        self.accept_cards()
        if chip:
            self.configfs = self.enter_context(Configfs(folder / "tsm", chip))
            self.options["dealer"] += self.configfs.options
        for name, table in tables.items():
            self.offer(name, table)
            self.set_policy(name, "auto_approve: all" + (f"\n{chip.pin}" if chip else ""))
            if owners_alone:
                self.homes[name].write(POLICY_DEFAULTS, json.dumps(LOCAL_PARTY_POLICY).encode())
        host, port = self.hosts.address("frontend").split(":")
        self.url = f"http://{host}:{port}" if host == channels.LOOPBACK else f"https://{host}:{port}"
        self.options["frontend"] = [f"--host={host}", f"--port={port}", "--rate=1000000"]
        nowhere = f"http://{Loopback(self).address('proxy')}"
        self.environment = os.environ | dict.fromkeys(["HTTPS_PROXY", "https_proxy", "http_proxy"], nowhere)
        self.environment |= {"NO_PROXY": "", "no_proxy": ""}
        self.use_database(database)
        self.callback(lambda: [self.kill(name) for name in self.processes])
        self.token = self.issue("ana")
        self.client = Client(self.url, self.token, self.homes["frontend"].path / "certificate.pem")

    def use_database(self, url):
        self.database, self.store = url, open_database(self.homes["frontend"], url)
        self.environment["MPC_SERVICE_DATABASE"] = url or ""
        self.callback(self.store.kw["bind"].dispose)

    def accept_cards(self):
        cards = {name: home.card() for name, home in self.homes.items()}
        if self.chip:
            cards["dealer"] = self.chip.card(cards["dealer"].address)
        for home in self.homes.values():
            home.save_roster(Roster(members=list(cards.values())))

    def offer(self, name, table, dataset="data"):
        table.to_csv(path := self.folder / f"{name}.csv", index=False)
        source = read_source(settings := Settings(file=path))
        Vault(self.homes[name]).add(dataset, source, settings, draft_schema(source))

    def set_policy(self, name, text):
        self.homes[name].write("policy.yaml", text.encode())

    def issue(self, name, admin=False):
        with self.store.begin() as session:
            return issue_token(session, name, 1, admin)

    def http(self, token=None, url=None):
        headers = {"Authorization": f"Bearer {token or self.token}"}
        client = httpx.Client(base_url=url or self.url, headers=headers, timeout=120, verify=_PLAIN, trust_env=False)
        return self.enter_context(client)

    def call(self, name, *arguments, status=0):
        """What a command prints at a member, or at the analyst."""
        home = [f"--home={self.folder / name}"] if name != "analyst" else []
        where = {"prefix": self.hosts.prefix(name), "env": self.environment, "cwd": self.folder}
        return call(program_of(name), *arguments, *home, status=status, **where)

    def launch(self, name, *options, label=None):
        """Start a member, and do not wait for it. `label` names a second process of it, and that one's log."""
        output = self.folder / f"{label or name}.log"
        output.touch()
        command = ["serve", f"--home={self.folder / name}"]
        if self.chip and name == "dealer":
            command = ["attest", "serve", self.folder / name / "roster.json", f"--folder={self.folder}"]
        arguments = [*command, "--lifeline", *self.options[name], *options]
        self.processes[label or name] = programs.start(
            program_of(name),
            *arguments,
            stdout=output,
            stderr=output,
            env=self.environment | {"MPC_TEST_HOLD": str(self.folder / "hold" / name)},
            network=self.hosts.network(name),
            hooks=_HOOKS if name not in ("frontend", "relay") else None,
        )

    def start(self, *names):
        """Start these members, or all that are not running, and wait for the nodes to call the front end."""
        names = names or [name for name in self.homes if name not in self.processes or self.processes[name].poll()]
        started = time.time()
        for name in names:
            self.launch(name)

        def are_up():
            assert not any(self.processes[name].poll() for name in names), [self.logged(name) for name in names]
            with contextlib.suppress(UnreachableError):
                nodes = [node for node in self.client.nodes() if node.name in names or "frontend" in names]
                return all(node.seen and node.seen.timestamp() > started for node in nodes)

        eventually(are_up, 240)
        return self

    def kill(self, name):
        programs.stop(self.processes[name])

    def workers(self, name):
        servers = psutil.Process(self.processes[name].pid).children()
        found = []
        for child in [child for server in servers for child in server.children()]:
            with contextlib.suppress(psutil.NoSuchProcess):
                if child.name() != splicing.PROCESS_NAME:
                    found.append(child)
        return found

    def logged(self, name):
        return (self.folder / f"{name}.log").read_text()

    def entries(self, name, job_id):
        """What a node's verified log holds about a job."""
        entries = log.verified(log.lines(self.homes[name]), self.homes[name].card())
        return [entry for entry in entries if entry.details.get("job") == job_id]

    def submit(self, spec=QUICK, key=None):
        return self.client.submit(Job.model_validate(spec), key).id

    def ended(self, job_id):
        *_, status = self.client.follow(job_id)
        return status

    def result(self, job_id, spec=QUICK):
        status = self.ended(job_id)
        assert status.state == "succeeded", status
        fingerprint = self.homes["north"].roster().fingerprint
        return self.client.verified_result(job_id, Job.model_validate(spec), fingerprint)[0]

    @contextlib.contextmanager
    def held(self, point, spec=RESUMABLE, computing=0, at="north"):
        """A new job, with one member's worker held at a point of it. The hooks' file has the points."""
        folder = self.folder / "hold" / at
        folder.mkdir(parents=True, exist_ok=True)
        (folder / point).write_text(str(computing))
        try:
            job_id = self.submit(spec)
            eventually((folder / "held").exists, 240)
            yield job_id
        finally:
            for path in folder.iterdir():
                path.unlink()
