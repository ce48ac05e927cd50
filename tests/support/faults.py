"""The faults of the chaos tests, and a consortium that they can strike. A case's seed decides the rest of it."""

import contextlib
import errno
import os
import random
import signal
import time

import pytest

from mpc_service.client import UnreachableError
from support.deployment import Deployment, assert_right, eventually
from support.hosts import Hosts

_SEED = os.environ.get("MPC_TEST_SEED", "0")
_LONG_SECONDS = 27  # Past every timeout.


@contextlib.contextmanager
def consortium(folder, members, firewalled, **options):
    """A deployment that has yet to start. Each member has a host and a small disk, and one can only dial out."""
    with Hosts(members) as hosts, hosts.dial_out_only(firewalled):
        for name in members:
            (folder / name).mkdir()
            hosts.mount("-t", "tmpfs", "-o", "size=32m,mode=700", "tmpfs", folder / name)
        with Deployment(folder, hosts=hosts, **options) as made:
            made.environment["MPC_TEST_CHAOS"] = "1"
            yield made


def _signal(deployment, name, chance, number):
    """Signal a member's worker alone, or else the whole member. Gives the ID of that process, or of that group."""
    is_worker_alone = chance.random() < 0.4
    for worker in deployment.workers(name) if is_worker_alone else []:
        with contextlib.suppress(ProcessLookupError):  # That of an input-only owner may just have finished.
            os.kill(worker.pid, number)
            return worker.pid
    os.killpg(deployment.processes[name].pid, number)
    return -deployment.processes[name].pid


@contextlib.contextmanager
def _kill(deployment, name, chance):
    pid = _signal(deployment, name, chance, signal.SIGKILL)
    yield
    if pid < 0:
        deployment.kill(name)
        deployment.launch(name)


@contextlib.contextmanager
def _freeze(deployment, name, chance):
    pid = _signal(deployment, name, chance, signal.SIGSTOP)
    yield
    with contextlib.suppress(ProcessLookupError):  # A node kills its worker if that freezes.
        os.kill(pid, signal.SIGCONT)


def _cut(deployment, name, chance):
    others = [other for other in deployment.homes if other != name]
    return deployment.hosts.cut(name, chance.sample(others, chance.choice([2, 4, 4])))


@contextlib.contextmanager
def _fill(deployment, name, chance):
    filler = deployment.folder / name / ".filler"
    with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):
        filler.write_bytes(bytes(33 << 20))
    yield
    filler.unlink()


FAULTS = {"kill": _kill, "freeze": _freeze, "cut": _cut, "fill": _fill}


class Case(contextlib.ExitStack):
    """One fault at one member. It begins with `strike`, and is mended when this context ends, after its time."""

    def __init__(self, deployment, fault, name, phase):
        super().__init__()
        self.chance = random.Random(f"{_SEED} {fault} {name} {phase}")
        self._deployment, self._fault, self._name = deployment, fault, name
        is_long = self.chance.random() < (0.2 if fault in ("kill", "fill") else 0.6)
        self._seconds = _LONG_SECONDS if is_long else self.chance.uniform(0.5, 5)

    def strike(self):
        self.enter_context(FAULTS[self._fault](self._deployment, self._name, self.chance))
        self.callback(time.sleep, self._seconds)

    def strike_at(self, points, spec, at="north"):
        """Submit a job, and strike while the worker `at` a member is held at one of these points. Gives its ID."""
        with self._deployment.held(self.chance.choice(points), spec, at=at) as job_id:
            self.strike()
        return job_id

    def result(self, job_id, spec, record_property):
        """The job's verified result, or None if it failed and named the member. Either way, the next job must run."""
        deployment = self._deployment
        following = eventually(self._submitted)
        result = None
        if job_id:
            status = deployment.ended(job_id)
            record_property("outcome", f"{status.state} after {status.interruptions} {status.error or ''}")
            if status.state == "succeeded":
                result = deployment.result(job_id, spec)
            else:
                assert self._name in status.error.message
            self._check_logs(job_id, result)
        assert_right(deployment.result(following))
        eventually(lambda: not list(deployment.folder.glob("*/checkpoints/*")))
        return result

    def _submitted(self):
        with contextlib.suppress(UnreachableError):
            return self._deployment.submit()

    def _check_logs(self, job_id, result):
        """No node has opened twice, and each receipt of a result is the last that its signer logged."""
        receipts = []
        for name in self._deployment.homes.keys() - {"frontend", "relay"}:
            signed = [entry for entry in self._deployment.entries(name, job_id) if entry.event in ("opened", "gave")]
            assert [entry.event for entry in signed].count("opened") <= 1
            receipts += signed[-1:]
        if result:
            assert {entry.line for entry in receipts} == {entry.line for entry in result.receipts.entries}
