"""Real node processes, linked by gRPC over mutual TLS, that run whatever a test hands them."""

import contextlib
import importlib
import itertools
import logging
import os
import random
import secrets
import shutil
import tempfile
import traceback
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from typing import NamedTuple
from unittest import mock

import cloudpickle
import numpy as np

from mpc_service.common.clock import SYSTEM_CLOCK
from mpc_service.common.forks import ForkServer
from mpc_service.common.home import POLICY_DEFAULTS, Home
from mpc_service.common.reading.reader import read_source
from mpc_service.common.reading.settings import Settings
from mpc_service.contract import limits
from mpc_service.contract.errors import InputError, ServiceError
from mpc_service.contract.job.schema import Budget
from mpc_service.contract.kinds import words_of
from mpc_service.contract.members.identity import Identity
from mpc_service.contract.members.roster import Roster
from mpc_service.contract.models.cards import Card
from mpc_service.contract.plan.topology import Roles, Topology
from mpc_service.contract.tasks.assembly import assemble
from mpc_service.contract.tasks.opening import reconstruct
from mpc_service.contract.validation.draft import Job
from mpc_service.contract.wire import channels
from mpc_service.contract.wire.stubs.peer_pb2 import PullRequest
from parties.data.draft import draft_schema
from parties.data.images import pin_images
from parties.data.snapshot import TableOptions
from parties.engine.cost_model import CountingSession
from parties.engine.giving import give
from parties.engine.private import Private
from parties.engine.ring import encode
from parties.engine.session import Session
from parties.node import preload
from parties.node.dry_run import dry_run
from parties.node.notices import take_notice
from parties.node.requests import Requests
from parties.node.vault import Vault
from parties.node.worker import attempt_job
from parties.privacy.noise import NoiseSource
from parties.tensor import SecretTensor, computing, shared_rows
from parties.transport.mesh import Mesh
from parties.transport.splicing import Splices
from parties.transport.switchboard import PROBES, Switchboard, line_address
from parties.transport.tunnels import Routes
from parties.workers.pool import Pool
from parties.workers.processes import Processes

_SEED = os.environ.get("MPC_TEST_SEED", "0")
_WORKERS = ()  # At a node that has workers: how many, and what starts them.


class NodeError(Exception):
    pass


@dataclass
class Share:
    ring: np.ndarray
    scale: int


class Stored(NamedTuple):
    card: Card
    words: bytes = b""
    result: object = None
    onnx: bytes = b""


def reserve_port(stack):
    return channels.address_of(stack.enter_context(channels.reserve_port()))


def enrol(folder, stack, roles):
    """A folder for each name in `roles`. All have accepted one roster, and the parties approve every job."""
    identities = [Identity.create(name, role, reserve_port(stack)) for name, role in roles.items()]
    homes = [Home(folder / name) for name in roles]
    for home, identity in zip(homes, identities, strict=True):
        home.save_identity(identity)
        home.save_roster(Roster(members=[identity.member for identity in identities]))
        home.write("policy.yaml", b"auto_approve: all")
    return homes


def offer(home, dataset, path, duplicates="keep", **settings):
    """The schema, once the file is offered as `data add` would."""
    source = read_source(reading := Settings(file=path, **settings))
    pin_images(source, reading, None)
    handling = TableOptions(duplicates=duplicates)
    return Vault(home).add(dataset, source, reading, draft_schema(source), handling=handling).published


def saved(home, table):
    """The file of a DataFrame, a dict of arrays or a path, and the settings that spare its reader a slow guess."""
    if isinstance(table, dict):
        path = home.path / "given.npz"
        np.savez(path, **table)
        return path, {}
    if hasattr(table, "to_csv"):
        path = home.path / "given.csv"
        table.to_csv(path, index=False)
        return path, {"separator": ","}
    return table, {}


def enrol_with_data(folder, north, south):
    """The folders of north, south, the dealer and the front end, none of which runs."""
    with contextlib.ExitStack() as stack:
        homes = enrol(folder, stack, {"north": "party", "south": "party", "dealer": "dealer", "frontend": "frontend"})
    for home, table in zip(homes, (north, south), strict=False):
        table.to_csv(folder / "given.csv", index=False)
        offer(home, "data", folder / "given.csv")
    return homes


def routes_of(home):
    return Routes(home.card().address, is_shared=bool(_WORKERS))


def own_pool():
    """A new pool of the workers of the node that calls this."""
    return Pool(*_WORKERS)


def mesh_of(home, attempt="1", dealer_listens=False, topology=None, **request):
    topology = topology or Topology.of([member.name for member in home.roster().having("party")], None)
    return Mesh(home, topology, PullRequest(attempt=attempt, **request), routes_of(home), dealer_listens)


def plan_of(job, catalogues, job_id="job-test", signed=None, contributed=None, source=None, roster=None):
    from mpc_service.frontend.planning import Origin, make_plan

    expires = datetime.now(UTC) + timedelta(hours=1)
    return make_plan(
        Origin(signed.job_id if signed else job_id, "ana", expires, signed),
        Job.model_validate(job),
        catalogues,
        contributed,
        source,
        roster,
    )


def work(home, plan, attempt="1", report=lambda *_: None):
    """The outcome of a node's own worker, once the node has had the request. The holdout follows from the job's ID."""
    with mock.patch("parties.node.requests.secrets", token_hex=lambda _: f"{plan.id} {home.path.name}"):
        Requests(home).receive(plan.id, plan.model_dump_json())
    return attempt_job(home, plan.id, attempt, routes_of(home), report, pool=own_pool())


def secret(values, precision=20, requires_grad=False):
    """A tensor that party 0 brings in."""
    return SecretTensor(np.asarray(values, float), requires_grad, src=0, precision=precision)


@contextlib.contextmanager
def recording():
    """Collects (sender, tag, bytes) for every message that this node receives."""
    received, receive = [], Mesh.receive

    def record(mesh, rank, tag, size):
        data = receive(mesh, rank, tag, size)
        received.append((rank, tag, bytes(data)))
        return data

    with mock.patch.object(Mesh, "receive", record):
        yield received


def fork_server():
    """A server that forks nodes with all that this process has imported. Call it before gRPC is first used.

    A task refers to its test's module, which each node would otherwise import again, with all of its oracles.
    """
    importlib.import_module("dp_accounting")  # The product imports it late, which each node would do for itself.

    def prepare():
        logging.getLogger().handlers.clear()  # Without pytest's handlers, a node's errors go to its standard error.
        preload.prepare(threads=1)

    return ForkServer.forked(prepare)


@contextlib.contextmanager
def _seeded(seed):
    """Keys, masks and noise follow from the seed, so that a test gives the same numbers in every run."""
    generator = random.Random(seed)
    with (
        mock.patch("os.urandom", generator.randbytes),
        mock.patch("parties.privacy.noise.SystemRandom", lambda: generator),
    ):
        yield


def small_chunks():
    """Chunks of 128 rows and blocks of 200, so that a small table has some for every worker."""
    patches = contextlib.ExitStack()
    patches.enter_context(mock.patch("parties.learning.local.blocks._CHUNK_CELLS", 1))
    patches.enter_context(mock.patch("parties.learning.table.factored_rows.BLOCK_ROWS", 200))
    return patches


def _take_on_workers(home, count):
    """Give this node further workers, and the switchboard through which they share its port."""
    global _WORKERS
    small_chunks()
    _WORKERS = count, Processes(prepare=lambda: None)
    Switchboard(home.card().address, *[Splices(999).join] * 2)
    probes = channels.listen(home, line_address(home.card().address, PROBES), threads=1)
    probes.start()
    return probes


def _serve(pipe, home, workers):
    _probes = _take_on_workers(home, workers) if workers else None  # A server stops once nothing refers to it.
    with contextlib.suppress(EOFError):
        while True:
            task, seed = cloudpickle.loads(pipe.recv_bytes())
            try:
                with _seeded(f"{seed} {home.path.name}"):
                    pipe.send((task(home), None))
            except Exception:
                pipe.send((None, traceback.format_exc()))


def _shares(value):
    if isinstance(value, SecretTensor):
        return Share(np.array(value.number.ring.share), value.number.scale - value.number.exponent)
    if isinstance(value, dict):
        return {key: _shares(item) for key, item in value.items()}
    return [_shares(item) for item in value] if isinstance(value, list | tuple) else value


def _added(parts):
    if isinstance(parts[0], Share):
        return np.ldexp(np.sum([part.ring for part in parts], axis=0).astype(float), -parts[0].scale)
    if isinstance(parts[0], dict):
        return {key: _added([part[key] for part in parts]) for key in parts[0]}
    return [_added(items) for items in zip(*parts, strict=True)] if isinstance(parts[0], list) else parts[0]


class Cluster:
    """Some parties and a dealer, each a process of a `fork_server`, with its folder under `folder`.

    The parties are site0, site1 and so on. `dealer` may be one of them, or None. `holders` are by default all of them
    or, if one deals or they are too many, the first two others. A holder of another name is a party without data.
    `workers` gives each node in turn that many, and `small_chunks`.
    """

    def __init__(self, server, folder, parties, dealer="dealer", holders=None, workers=()):
        self._chunking = small_chunks if workers else contextlib.nullcontext
        self.parties = [f"site{rank}" for rank in range(parties)]
        if not holders and (dealer in self.parties or parties > limits.HOLDERS):
            holders = [party for party in self.parties if party != dealer][:2]
        self.roles = Roles(dealer=dealer, holders=holders or self.parties)
        self.topology = Topology.of(self.parties, self.roles)
        self._stack = contextlib.ExitStack()
        members = dict.fromkeys(self.topology.signers, "party")
        if dealer and dealer not in members:
            members[dealer] = "dealer"
        self.names = list(members)
        self.homes = enrol(folder, self._stack, members)
        self._compute = None  # What the cluster adds to its jobs.
        if dealer != "dealer" or not self.topology.all_hold_shares:
            self._compute = {"dealer": dealer or "none", "holders": holders or None}
            for home in self.homes:
                home.write(POLICY_DEFAULTS, b'{"dealers": ["any"], "holders": ["any"]}')
        self._enrolled = {path: path.read_bytes() for home in self.homes for path in home.path.iterdir()}
        self._tasks_run = 0  # Since the last reset. Each task has a seed of its own.
        self._pipes = []
        for home, count in zip(self.homes, itertools.cycle(workers or [0])):
            node = server.start(_serve, home, count)
            self._stack.callback(node.wait)
            self._stack.callback(node.kill)
            self._pipes.append(node.pipe)

    def close(self):
        self._stack.close()

    def reset(self):
        """Put each node's folder back as it was on enrolment: no data, budgets, models or jobs, and the same policy."""
        self._tasks_run = 0
        for path in [path for home in self.homes for path in home.path.iterdir()]:
            if path.is_dir():
                shutil.rmtree(path)
            elif path not in self._enrolled:
                path.unlink()
        for path, content in self._enrolled.items():
            if not path.exists() or path.read_bytes() != content:
                path.write_bytes(content)

    def on_nodes(self, task):
        """What task(home) gives at each node, in the order of `names`: the parties first, an outside dealer last."""
        self._tasks_run += 1
        pickled = cloudpickle.dumps((task, f"{_SEED} {self._tasks_run}"))
        for pipe in self._pipes:
            pipe.send_bytes(pickled)
        answers = [pipe.recv() for pipe in self._pipes]
        if errors := [error for _, error in answers if error]:
            raise NodeError("\n".join(errors))
        return [value for value, _ in answers]

    def in_session(self, program, dealer_listens=False, only_sums=False):
        """What program(session) gives at each node. With `only_sums`, the session is that of such a job."""
        topology = replace(self.topology, only_sums=only_sums)
        attempt = secrets.token_hex(4)

        def task(home):
            pool = own_pool()
            with pool.in_use(), mesh_of(home, attempt, dealer_listens, topology, workers=pool.size) as mesh:
                session = Session(mesh, all_pairs=True)
                with computing(session), pool.sharing(session, mesh, threads=1):
                    return _shares(program(session))

        return self.on_nodes(task)

    @contextlib.contextmanager
    def without_noise(self):
        """Private jobs in this context add no noise, so that a test can compare their sums exactly."""

        def switch_off(_):
            mock.patch.object(NoiseSource, "draw", lambda _, shape, precision: np.zeros(shape, np.int64)).start()

        self.on_nodes(switch_off)
        try:
            yield self
        finally:
            self.on_nodes(lambda _: mock.patch.stopall())

    def compute(self, program):
        """What program() gives, with its tensors added up from the parties' shares."""
        answers = self.in_session(lambda session: program() if session.rank <= session.parties else None)
        return _added(self.at(self.topology.holders, answers))

    def compute_with_inputs(self, program):
        """What program(bring) gives, where bring(owner, values, precision) shares a tensor that the owner inputs.

        An input-only owner is asked for its arrays as in a job, after a dry run. It finds them by one of its own.
        """

        def run(session, arrays):
            def bring(owner, values, precision):
                words = encode(np.asarray(values, float)[None], precision)
                name = str(len(arrays))
                arrays[name] = words
                counts = tuple(int(other == owner) for other in range(len(session.topology.owners)))
                return shared_rows(Private(name, counts, words.shape[1:], words.__getitem__), precision)[0].detach()

            with computing(session):
                return program(bring)

        def at_node(session):
            arrays, counting = {}, CountingSession(session.topology)
            if session.topology.input_only:
                run(counting, arrays)
            if session.rank in session.topology.input_only_ranks:
                return give(session, lambda name, _: arrays[name].__getitem__, None, [])
            with tempfile.TemporaryFile() as spool:
                if session.topology.input_only:
                    session.deliveries.collect(lambda: counting.wanted, spool, lambda: None)
                return run(session, {})

        return _added(self.at(self.topology.holders, self.in_session(at_node)))

    def at(self, names, by_node):
        """Pick from a list with an entry for each node those of these members."""
        return [by_node[self.names.index(name)] for name in names]

    def forget(self):
        """The nodes forget their jobs, so that an ID, from which a network's start follows, can be used again."""
        for home in self.homes:
            (home.path / "node.db").unlink(missing_ok=True)
            for folder in ("checkpoints", "results"):
                shutil.rmtree(home.path / folder, ignore_errors=True)

    def with_roles(self, job):
        """The job, asking for the cluster's roles unless it names its own."""
        job = Job.model_validate(job)
        if self._compute and not job.compute:
            return Job.model_validate(job.model_dump(exclude_unset=True) | {"compute": self._compute})
        return job

    def plan(self, job, tables, job_id="job-test", source=None, **offering):
        """Give each party its table, a DataFrame, a dict of arrays, a path or None, and plan the job."""
        job, catalogues = self.with_roles(job), {}
        self.forget()
        for home, table in zip(self.homes[: len(self.parties)], tables, strict=True):
            catalogues[home.path.name] = {}
            if table is None:
                continue
            path, settings = saved(home, table)
            catalogues[home.path.name][job.data.dataset] = offer(home, job.data.dataset, path, **settings | offering)
            if job.privacy and job.privacy.unit:
                Vault(home).set_budget(job.data.dataset, Budget(unit=job.privacy.unit), "its owner")
        return plan_of(job, catalogues, job_id, source=source, roster=self.homes[0].roster())

    def attempt(self, plan, words=b""):
        """Each node's outcome, also kept as `self.outcomes`. `words` are the released model from the front end."""
        attempt = secrets.token_hex(4)

        def task(home):
            with mock.patch("parties.node.uploads._fetch", lambda *_: [words]):
                return work(home, plan, attempt)

        self.outcomes = self.on_nodes(task)
        for outcome in self.outcomes:  # As the front end and the daemons would.
            for name, sealed in outcome.notices.items():
                take_notice(self.homes[self.names.index(name)], plan.id, sealed, SYSTEM_CLOCK)
        return self.outcomes

    def assert_cost_is_quoted(self, plan):
        """The last attempt, which was at this plan, took exactly the rounds and bytes that a dry run counts.

        If the plan stops early, they lie within the dry run's range.
        """
        usages = [outcome.usage for outcome in self.outcomes]
        with self._chunking():
            quote = dry_run(plan)
        (leader,) = self.at([plan.topology.leader], usages)
        measured = leader.rounds, sum(usage.bytes for usage in usages)
        least = quote.least or quote
        assert least.rounds <= measured[0] <= quote.rounds
        assert least.bytes <= measured[1] <= quote.bytes

    def run(self, plan, words=b""):
        """The result and the ONNX model of a job that the nodes' own workers run. `self.shares` then has its shares."""
        outcomes = self.attempt(plan, words)
        failures = sorted((outcome.failure for outcome in outcomes if outcome.failure), key=lambda f: bool(f.peer))
        if failures:
            raise (InputError if failures[0].is_input else ServiceError)(failures[0].message)
        self.shares = [outcome.share for outcome in self.at(plan.topology.holders, outcomes)]
        return assemble(plan, self.shares) if not plan.job.to_parties else (None, b"")

    def train(self, job, tables, job_id="job-test"):
        return self.run(self.plan(job, tables, job_id))

    def store(self, job, tables):
        """Train, and give the model as the front end would keep it."""
        result, onnx = self.run(plan := self.plan(job, tables, "job-stored"))
        words = words_of(plan.model.card, reconstruct(plan, self.shares)) if onnx else b""
        return Stored(plan.model.card.published(words) if onnx else plan.model.card, words, result, onnx)

    def use(self, stored, task, tables, **keys):
        plan = self.plan({"task": task, "model": {"id": stored.card.id}, **keys}, tables, source=stored.card)
        return self.run(plan, stored.words)

    def predictions(self, rank):
        import pandas as pd

        return pd.read_csv(self.homes[rank].path / "results/job-test/predictions.csv")
