"""Loaded into a consortium's workers, this writes where the processor time of a job's steps goes to `meters.json`."""

import collections
import contextlib
import json
import time

import psutil

from parties.engine import matmul
from parties.learning.progress import JobProgress
from parties.node.worker import _Attempt
from parties.transport.mesh import Mesh

seconds, resident = collections.Counter(), []
training, reached = _Attempt._training, JobProgress.reached


def metered(function, part):
    def call(*arguments):
        started = time.thread_time()
        answer = function(*arguments)
        seconds[part] += time.thread_time() - started
        return answer

    return call


@contextlib.contextmanager
def metered_training(attempt, session):
    seconds.clear()
    own, whole = time.thread_time(), time.process_time()
    with training(attempt, session):
        yield
    own, whole = time.thread_time() - own, time.process_time() - whole
    seconds["rest"] = own - seconds.total()
    seconds["transport"] += whole - own  # The other threads are gRPC's.
    attempt._home.write("meters.json", json.dumps({"seconds": seconds, "resident": resident}).encode())


def noting_memory(progress, step, steps):
    reached(progress, step, steps)
    if step in (steps // 10, steps):
        resident.append(psutil.Process().memory_info().rss)


matmul.Kernel.__call__ = metered(matmul.Kernel.__call__, "products")
for name in ("send", "flush", "receive"):
    setattr(Mesh, name, metered(getattr(Mesh, name), "transport"))
_Attempt._training, JobProgress.reached = metered_training, noting_memory
