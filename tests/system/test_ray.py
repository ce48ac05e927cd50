"""Two owners, each with a Ray cluster of two hosts. South has no address, so its workers go through the relay."""

import contextlib
import importlib.util

import numpy as np
import pandas as pd
import pytest
from support.deployment import Deployment, eventually
from support.hosts import Hosts
from support.oracles import assert_pooled, job, pooled_fit
from support.prerequisites import lacking
from support.programs import call
from support.ray_clusters import RayCluster

pytestmark = pytest.mark.hosts

OWNERS = ("north", "south")
_RANDOM = np.random.default_rng(0)
TABLE = pd.DataFrame({"a": _RANDOM.normal(size=1000), "y": _RANDOM.integers(2, size=1000)})
SPEC = job("logistic", dataset="large", features={"a": {"type": "number"}}, training={"iterations": 3})


@pytest.fixture(scope="module")
def consortium(tmp_path_factory):
    if not importlib.util.find_spec("ray"):
        lacking("no Ray; install the extra `ray`")
    with contextlib.ExitStack() as stack:
        hosts = stack.enter_context(Hosts(["frontend", "relay", "dealer", *OWNERS, "north-2", "south-2"]))
        clusters = {name: stack.enter_context(RayCluster(hosts, name, {name: 1, f"{name}-2": 1})) for name in OWNERS}
        for suffix in ("", "-2"):
            for name, cluster in clusters.items():
                cluster.launch(name + suffix)
            for name, cluster in clusters.items():
                cluster.wait_for(name + suffix)
        deployment = stack.enter_context(Deployment(tmp_path_factory.mktemp("ray"), relay=True, hosts=hosts))
        deployment.environment["MPC_TEST_SMALL_CHUNKS"] = "1"
        deployment.options["dealer"].append("--workers=3")
        for name, table in zip(OWNERS, (TABLE[:600], TABLE[600:]), strict=True):
            deployment.offer(name, table, "large")
            deployment.options[name] += ["--workers=3", f"--ray={clusters[name].address}"]
        yield deployment, clusters


def start(deployment, clusters):
    """Each owner has the certificate of its own cluster, and of no other."""
    common = deployment.environment
    for name in OWNERS:
        deployment.environment = common | clusters[name].environment
        deployment.launch(name)
    deployment.environment = common
    deployment.start("frontend", "relay", "dealer")


def test_a_cluster_of_another_member_is_refused(consortium):
    deployment, clusters = consortium
    arguments = ["serve", f"--home={deployment.folder / 'south'}", "--workers=2", f"--ray={clusters['north'].address}"]
    where = {"prefix": deployment.hosts.prefix("north"), "env": deployment.environment | clusters["north"].environment}
    assert "has a host of another member" in call("mpc-party", *arguments, status=2, **where)


def test_a_job_outlives_a_host_that_dies_in_the_middle_of_it(consortium):
    deployment, clusters = consortium
    start(deployment, clusters)
    north = clusters["north"]
    with deployment.held("gathering", SPEC) as job_id:
        for name, cluster in clusters.items():
            assert [len(cluster.workers(host)) for host in (name, f"{name}-2")] == [1, 1]
        north.kill("north-2")
    north.launch("north-2")  # The owner replaces it.
    assert_pooled(deployment.result(job_id, SPEC).model, *pooled_fit("logistic", TABLE[["a"]], TABLE.y)[:2])
    assert "north" in deployment.client.status(job_id).interruptions[0]
    eventually(lambda: not any(cluster.workers(name) for name, cluster in clusters.items()))
