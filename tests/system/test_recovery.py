"""Members die, hang and come back. The chaos tests try every fault in every phase."""

import os
import signal
from unittest import mock

import numpy as np
import pytest
from support.cluster import recording, work
from support.deployment import FEATURES, QUICK, RESUMABLE, TABLE, Deployment, assert_right, eventually
from support.oracles import job, run_onnx

from mpc_service.contract.tasks.assembly import assemble
from mpc_service.contract.version import VERSION
from mpc_service.contract.wire import channels
from mpc_service.contract.wire.stubs.control_pb2 import Status
from mpc_service.contract.wire.stubs.control_pb2_grpc import ControlStub
from parties.node import worker
from parties.node.checkpoints import Checkpoints
from parties.node.requests import Requests

pytestmark = pytest.mark.slow

NOTICED_WITHIN = 30


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    with Deployment(tmp_path_factory.mktemp("recovery")) as made:
        made.options["frontend"].append("--attempts=2")
        yield made.start()


def test_a_job_resumes_after_everything_is_killed_and_nothing_is_left_open_to_others(deployment):
    with deployment.held("training") as job_id:
        eventually(lambda: list(deployment.folder.glob("south/checkpoints/*/*.npz")))
        stored = [path for home in deployment.homes.values() for path in (home.path, *home.path.rglob("*"))]
        assert [path for path in stored if path.exists() and path.stat().st_mode & 0o077] == []
        for name in deployment.homes:
            deployment.kill(name)
    deployment.start()
    assert_right(result := deployment.result(job_id, RESUMABLE))
    assert 0 < result.cost.resumed_steps < result.cost.steps
    assert len(deployment.client.status(job_id).interruptions) == 1
    eventually(lambda: not list(deployment.folder.glob("*/checkpoints/*")))


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["dies", "hangs"])
def test_a_peer_that_dies_or_hangs_is_noticed_and_named(deployment, number):
    with deployment.held("sharing", QUICK) as job_id:
        os.killpg(deployment.processes["south"].pid, number)
    (cause,) = eventually(lambda: deployment.client.status(job_id).interruptions, NOTICED_WITHIN)
    assert ("south" in cause, "north" in cause) == (True, False)
    if number == signal.SIGSTOP:
        os.killpg(deployment.processes["south"].pid, signal.SIGCONT)
    else:
        deployment.start("south")
    assert_right(deployment.result(job_id))


def test_a_job_that_is_interrupted_too_often_fails_with_the_cause(deployment):
    job_id = deployment.submit(RESUMABLE)
    for done in range(2):
        eventually(lambda done=done: len(deployment.client.status(job_id).interruptions) == done)
        eventually(lambda: (found := deployment.client.status(job_id).progress) and found.stage == "training")
        deployment.workers("south")[0].kill()
    assert "The worker at south died" in deployment.ended(job_id).error.message


def test_a_party_on_another_version_is_refused_before_the_job_starts_and_is_then_restored(deployment, tmp_path):
    south, before = deployment.homes["south"], deployment.submit()
    deployment.result(before)
    deployment.set_policy("north", "")
    approved = deployment.submit()
    eventually(lambda: deployment.entries("south", approved))
    deployment.call("south", "backup", archive := tmp_path / "south.tar.gz")
    deployment.set_policy("north", "auto_approve: all")
    deployment.kill("south")

    with channels.dial(south.identity(), south.roster().only("frontend")) as channel:
        ControlStub(channel).Sync(Status(version="9.9", boot="other", memory=10**10))
    status = deployment.ended(deployment.submit())
    assert (status.state, status.started) == ("failed", None)
    assert f"south runs 9.9 and the front end {VERSION}" in status.error.message

    assert archive.stat().st_mode & 0o077 == 0
    assert "is not empty" in deployment.call("south", "restore", archive, status=2)
    south.path.rename(tmp_path / "lost")
    (tmp_path / "cut.tar.gz").write_bytes(archive.read_bytes()[:-2000])
    assert "is not a whole backup" in deployment.call("south", "restore", tmp_path / "cut.tar.gz", status=2)
    deployment.call("south", "restore", archive)
    assert [path for path in (south.path, *south.path.rglob("*")) if path.stat().st_mode & 0o077] == []
    assert [entry.event for entry in deployment.entries("south", before)] == ["approved", "opened"]
    assert "restored from a backup" in Requests(south).find(approved).reason
    deployment.start("south")
    assert_right(deployment.result(deployment.submit()))


def test_a_request_that_a_node_has_lost_is_sent_again(deployment):
    north = deployment.homes["north"]
    deployment.set_policy("north", "")
    deployment.kill("north")
    earlier = (north.path / "node.db").read_bytes()
    deployment.start("north")
    job_id = deployment.submit()
    eventually(lambda: Requests(north).newest(1, pending=True) and not Requests(north).answers())
    deployment.kill("north")
    north.write("node.db", earlier)
    deployment.set_policy("north", "auto_approve: all")
    deployment.start("north")
    assert_right(deployment.result(job_id))


class CrashError(Exception):
    pass


@pytest.mark.parametrize(
    "spec",
    [
        job("logistic", features=FEATURES, training={"iterations": 6}),
        job("mlp", model={"hidden": [8]}, features=FEATURES, training={"epochs": 4, "batch_size": 32}),
        job("logistic", features=FEATURES, training={"iterations": 6}, holdout=0.4) | {"gate": 0.9},
        job("logistic", features=FEATURES, training={"iterations": 6}, folds=2, seed=1),
    ],
    ids=["newton", "network", "gated", "folds"],
)
def test_a_resumed_job_has_fresh_masks_and_gives_the_same_model(clusters, spec):
    """One party fails before it has written the third checkpoint, which the other has."""
    cluster, tables = clusters(2), [TABLE[:120], TABLE[120:]]
    _, straight = cluster.train(spec, tables)
    plan = cluster.plan(spec, tables)

    def attempt(name):
        def task(home):
            save, steps = Checkpoints.save, []

            def failing(checkpoints, step, shares):
                steps.append(step)
                if (name, home.path.name, len(steps)) == ("first", "site1", 3):
                    raise CrashError
                save(checkpoints, step, shares)

            with (
                recording() as received,
                mock.patch.object(worker, "CHECKPOINT_ROUNDS", 1),
                mock.patch.object(Checkpoints, "save", failing),
            ):
                return work(home, plan, name), received, steps

        return cluster.on_nodes(task)

    first = attempt("first")
    assert "gave two attempts one name" in work(cluster.homes[0], plan, "first").failure.message
    second = attempt("second")
    assert all(outcome.failure for outcome, *_ in first[:2])
    assert [outcome.usage.first_step for outcome, *_ in second] == [first[1][2][1]] * 3
    _, resumed = assemble(plan, [outcome.share for outcome, *_ in second[:2]])
    np.testing.assert_allclose(*(run_onnx(onnx, TABLE)["probabilities"] for onnx in (resumed, straight)), atol=1e-3)

    def words(received):
        return set(np.frombuffer(b"".join(data for *_, data in received if len(data) % 8 == 0), np.int64))

    for (_, earlier, _), (_, later, _) in zip(first[:2], second[:2], strict=True):
        assert min(len(words(earlier)), len(words(later))) > 1000
        assert not words(earlier) & words(later)
