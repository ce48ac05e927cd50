"""Real nodes with `--workers`, one of which is behind the relay."""

import contextlib

import numpy as np
import pandas as pd
import psutil
import pytest
from support.deployment import Deployment, eventually
from support.oracles import assert_pooled, job, pooled_fit

pytestmark = pytest.mark.slow

_RANDOM = np.random.default_rng(0)
TABLE = pd.DataFrame({"a": _RANDOM.normal(size=1000), "y": _RANDOM.integers(2, size=1000)})
SPEC = job("logistic", dataset="large", features={"a": {"type": "number"}}, training={"iterations": 3})


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    with Deployment(tmp_path_factory.mktemp("workers"), relay=True) as made:
        made.environment["MPC_TEST_SMALL_CHUNKS"] = "1"
        for name, workers in {"north": 3, "south": 2, "dealer": 2}.items():
            made.options[name].append(f"--workers={workers}")
        made.offer("north", TABLE[:600], "large")
        made.offer("south", TABLE[600:], "large")
        yield made.start()


def further_workers(deployment, name):
    """The children of the fork server that an attempt's main process has."""
    return [worker for main in deployment.workers(name) for server in main.children() for worker in server.children()]


def have_ended(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.status() != psutil.STATUS_ZOMBIE:
                return False
    return True


def test_a_job_is_tried_again_after_a_worker_dies(deployment):
    with deployment.held("gathering", SPEC, at="south") as job_id:
        (worker,) = further_workers(deployment, "south")
        worker.kill()
    assert_pooled(deployment.result(job_id, SPEC).model, *pooled_fit("logistic", TABLE[["a"]], TABLE.y)[:2])
    (cause,) = deployment.client.status(job_id).interruptions
    assert "At party south: one of its workers died" in cause


def test_cancelling_a_job_ends_all_of_its_workers(deployment):
    with deployment.held("gathering", SPEC) as job_id:
        workers = [worker for name in ("north", "south", "dealer") for worker in further_workers(deployment, name)]
        assert len(workers) >= 3
        deployment.client.cancel(job_id)
        eventually(lambda: have_ended(workers))
