"""Lets a test hold a real node's worker at a chosen point of a job. `support.programs` loads this before the node.

A file named after the point, in the folder MPC_TEST_HOLD, is renamed to `held` when the worker gets there. The worker
computes for as many seconds as the file says, and goes on once `held` is gone.

MPC_TEST_SUMS names a file in which every node notes the secure sums that it takes part in. With MPC_TEST_CHAOS, jobs
are cheap to interrupt and can be compared: see `prepare_for_chaos`. MPC_TEST_SMALL_CHUNKS gives a small table
chunks enough for several workers.
"""

import functools
import inspect
import json
import os
import time
from pathlib import Path
from types import SimpleNamespace


def hold(point):
    folder = Path(os.environ["MPC_TEST_HOLD"])
    if (folder / point).exists():
        end = time.monotonic() + float((folder / point).read_text())
        (folder / point).rename(folder / "held")
        while time.monotonic() < end:
            sum(range(10**8))  # No other thread of Python runs meanwhile.
        while (folder / "held").exists():
            time.sleep(0.005)


def watch(owner, name, on_call=None, on_return=None):
    """Have a function's arguments shown to `on_call`, and then its answer and its arguments to `on_return`."""
    original = getattr(owner, name)

    def wrapped(*arguments, **options):
        if on_call:
            on_call(*arguments)
        answer = original(*arguments, **options)
        if on_return:
            on_return(answer, *arguments)
        return answer

    setattr(owner, name, wrapped)


def before(owner, name, point):
    watch(owner, name, on_call=lambda *_: hold(point))


def after(owner, name, point, when=lambda *_: True):
    watch(owner, name, on_return=lambda _, *arguments: when(*arguments) and hold(point))


def local_of(function, name):
    """A local variable of a function that is running, or None if it is not."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_qualname != function:
        frame = frame.f_back
    return frame and frame.f_locals[name]


def note_sums(path):
    """Note the first word of all that a node puts into a secure sum, and of every total that it learns.

    The note of a node's words names the releases in them, and the charge that its ledger has for them as they leave.
    """
    from parties.engine.aggregation import SecureSum
    from parties.node.database import transaction
    from parties.privacy.aggregated_mechanism import AggregatedMechanism

    releases = []
    number = 0

    def note(attempt, **facts):
        facts |= {"job": attempt._plan.id, "member": attempt._name, "sum": f"{attempt._attempt} {number}"}
        with path.open("a") as file:
            file.write(json.dumps(facts) + "\n")

    def note_words(sums, own):
        nonlocal number
        number += 1
        attempt = local_of("_Attempt.run", "self")
        if attempt:  # A dry run has none.
            with transaction(attempt._home, writes=False) as database:
                query = "SELECT count(*) FROM charges WHERE job = ? AND opened > 0"
                (charges,) = database.execute(query, [attempt._plan.id]).fetchone()
            note(attempt, word=int(own.flat[0]), releases=releases, charges=charges)
        releases.clear()

    def note_total(total, sums, own):
        if attempt := local_of("_Attempt.run", "self"):
            note(attempt, total=int(total.flat[0]))

    def note_release(mechanism, *_):
        releases.append(f"{mechanism.name} {local_of('train', 'step')}")

    watch(AggregatedMechanism, "__init__", on_call=lambda mechanism, plan, name, sums: setattr(mechanism, "name", name))
    watch(AggregatedMechanism, "noised", on_call=note_release)
    watch(SecureSum, "shared", on_call=note_words)
    watch(SecureSum, "opened", on_return=note_total)


def prepare_for_chaos():
    """Save at every step, let idle nodes call less often, and have each node store the same secret for every job.

    The holdout follows from those secrets, so an interrupted job can be compared with one that was left alone.
    """
    from mpc_service.contract.wire import heartbeats
    from parties.node import requests, worker

    worker.CHECKPOINT_ROUNDS = 1
    heartbeats._LEAST_PAUSE_SECONDS = 0.8
    secret = Path(os.environ["MPC_TEST_HOLD"]).name.encode().hex()
    requests.secrets = SimpleNamespace(token_hex=lambda size: secret.ljust(2 * size, "0"))


@functools.cache
def install():
    from parties.engine.aggregation import SecureSum
    from parties.learning.aggregated import federated, holdout, program
    from parties.node import worker
    from parties.privacy.aggregated_mechanism import AggregatedMechanism
    from parties.privacy.mechanism import Mechanism
    from parties.privacy.noise import NoiseSource

    after(worker.Requests, "authorised", "starting")
    before(worker.Mesh, "__init__", "linking")
    after(worker.Endpoints, "count", "answering")
    after(worker._Attempt, "_read", "sharing")
    after(worker.Checkpoints, "save", "training")
    after(worker._Attempt, "_shares", "committing")
    after(worker._Attempt, "_record", "releasing")
    after(worker.Requests, "spend", "charging")
    after(Mechanism, "opened", "opening")
    after(AggregatedMechanism, "opened", "opening")
    after(NoiseSource, "sample", "stepping")
    after(worker.Site, "answer", "giving")
    after(worker.Mesh, "receive", "taking", when=lambda mesh, rank, tag, size: tag == "rows")
    before(SecureSum, "shared", "summing")
    before(worker.Pool, "_gather", "gathering")
    after(federated, "_direction", "midway", when=lambda plan, state, gradient, step: 2 * step >= plan.model.steps)
    before(program, "noisy_metrics", "scoring")
    after(holdout, "_ranks", "ranking")  # Between the holdout's two sums.
    for receipt in ("record_gift", "record_release"):
        before(worker.Requests, receipt, "signing")
        after(worker.Requests, receipt, "signed")


if "MPC_TEST_CHAOS" in os.environ:
    prepare_for_chaos()
if "MPC_TEST_SMALL_CHUNKS" in os.environ:
    from parties.learning.local import blocks

    blocks._CHUNK_CELLS = 1
if "MPC_TEST_SUMS" in os.environ:
    note_sums(Path(os.environ["MPC_TEST_SUMS"]))
os.register_at_fork(after_in_child=install)  # First in the fork server.
