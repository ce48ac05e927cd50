"""Real node processes, linked by gRPC over mutual TLS, that run whatever a test hands them."""

import contextlib
import multiprocessing
import secrets
import socket
import traceback
from dataclasses import dataclass
from unittest import mock

import cloudpickle
import numpy as np
import torch

from mpc_service.contract.assembly import assemble
from mpc_service.contract.errors import InputError, ServiceError
from mpc_service.contract.identity import Home, Identity
from mpc_service.contract.roster import Roster
from parties.engine.session import Session
from parties.node.vault import Vault
from parties.node.worker import attempt_job
from parties.tensor import SecretTensor, computing
from parties.transport.mesh import Mesh

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["parties.node.preload"])


class NodeError(Exception):
    pass


@dataclass
class Share:
    ring: np.ndarray
    scale: int


def reserve_port(stack):
    holder = stack.enter_context(socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    holder.bind(("127.0.0.1", 0))
    return f"127.0.0.1:{holder.getsockname()[1]}"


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


def _serve(pipe, home):
    torch.set_num_threads(1)
    with contextlib.suppress(EOFError):
        while True:
            task = cloudpickle.loads(pipe.recv_bytes())
            try:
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
    def __init__(self, folder, parties):
        self.parties = [f"site{rank}" for rank in range(parties)]
        self.homes = [Home(folder / name) for name in [*self.parties, "dealer"]]
        self._stack = contextlib.ExitStack()
        roles = ["party"] * parties + ["dealer"]
        identities = [
            Identity.create(home.path.name, role, reserve_port(self._stack))
            for home, role in zip(self.homes, roles, strict=True)
        ]
        self._pipes = []
        for home, identity in zip(self.homes, identities, strict=True):
            home.save_identity(identity)
            home.save_roster(Roster(members=[identity.member for identity in identities]))
            ours, theirs = FORKS.Pipe()
            process = FORKS.Process(target=_serve, args=(theirs, home), daemon=True)
            process.start()
            theirs.close()
            self._stack.callback(process.kill)
            self._pipes.append(ours)

    def close(self):
        self._stack.close()

    def on_nodes(self, task):
        """What task(home) gives at each node, in rank order with the dealer last."""
        for pipe in self._pipes:
            pipe.send_bytes(cloudpickle.dumps(task))
        answers = [pipe.recv() for pipe in self._pipes]
        if errors := [error for _, error in answers if error]:
            raise NodeError("\n".join(errors))
        return [value for value, _ in answers]

    def in_session(self, program):
        """What program(session) gives at each node."""
        attempt, parties = secrets.token_hex(4), self.parties

        def task(home):
            with Mesh(home.identity(), home.roster().workers(parties), attempt, b"digest") as mesh:
                session = Session(mesh)
                with computing(session):
                    return _shares(program(session))

        return self.on_nodes(task)

    def compute(self, program):
        """What program() gives, with its tensors added up from the parties' shares."""
        return _added(self.in_session(lambda _: program())[:-1])

    def plan(self, job, tables):
        """Give each party its table, a DataFrame, a dict of arrays or a path, and plan the job."""
        from mpc_service.contract.job import Job
        from mpc_service.frontend.planning import make_plan

        job, catalogues = Job.model_validate(job), {}
        for home, table in zip(self.homes[:-1], tables, strict=True):
            path = table
            if isinstance(table, dict):
                np.savez(path := home.path / "given.npz", **table)
            elif hasattr(table, "to_csv"):
                table.to_csv(path := home.path / "given.csv", index=False)
            catalogues[home.path.name] = {job.data.dataset: Vault(home).add(job.data.dataset, path)}
        return make_plan("job-test", job, catalogues)

    def attempt(self, plan):
        attempt, text = secrets.token_hex(4), plan.model_dump_json()
        return self.on_nodes(lambda home: attempt_job(home, attempt, text, lambda *_: None))

    def train(self, job, tables):
        """The result and the ONNX model of a job that the nodes' own workers run."""
        plan = self.plan(job, tables)
        outcomes = self.attempt(plan)
        failures = sorted((outcome.failure for outcome in outcomes if outcome.failure), key=lambda f: bool(f.peer))
        if failures:
            raise (InputError if failures[0].is_input else ServiceError)(failures[0].message)
        return assemble(plan, [outcome.share for outcome in outcomes[:-1]])
