"""Lets a test hold a real node's worker at a chosen point of a job. Python loads this from PYTHONPATH.

A file named after the point, in the folder MPC_TEST_HOLD, is renamed to `held` when the worker gets there. The worker
computes for as many seconds as the file says, and goes on once `held` is gone.
"""

import functools
import os
import time
from pathlib import Path


def hold(point):
    folder = Path(os.environ["MPC_TEST_HOLD"])
    if (folder / point).exists():
        end = time.monotonic() + float((folder / point).read_text())
        (folder / point).rename(folder / "held")
        while time.monotonic() < end:
            sum(range(10**8))  # No other thread of Python runs meanwhile.
        while (folder / "held").exists():
            time.sleep(0.005)


def after(owner, name, point):
    original = getattr(owner, name)

    def wrapped(*arguments, **options):
        answer = original(*arguments, **options)
        hold(point)
        return answer

    setattr(owner, name, wrapped)


@functools.cache
def install():
    from parties.node import worker
    from parties.privacy.aggregated_mechanism import AggregatedMechanism
    from parties.privacy.mechanism import Mechanism
    from parties.privacy.noise import NoiseSource

    after(worker.Requests, "authorised", "starting")
    after(worker._Attempt, "_read", "sharing")
    after(worker.Checkpoints, "save", "training")
    after(worker._Attempt, "_shares", "committing")
    after(worker._Attempt, "_record", "releasing")
    after(worker.Requests, "spend", "charging")
    after(Mechanism, "opened", "opening")
    after(AggregatedMechanism, "opened", "opening")
    after(NoiseSource, "sample", "stepping")


os.register_at_fork(after_in_child=install)  # First in the fork server.
