"""The fixtures that all tests share, and the order in which a test process gets ready."""

import contextlib
import functools
import gc
import os
import secrets
from pathlib import Path

import pytest
from support.prerequisites import lacking

# Set before numpy and torch load. A test's many processes share a few cores.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", ORT_DISABLE_TELEMETRY="1")
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Each of them would compile the package again.


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collecting is mostly importing. The garbage collector would take a quarter of that time, and free nothing."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="session", autouse=True)
def node_server(request):
    """The server that forks the clusters' nodes. It starts before any test, since gRPC does not survive a fork."""
    if not any("clusters" in item.fixturenames for item in request.session.items):
        yield None
        return
    from support.cluster import fork_server

    with contextlib.closing(fork_server()) as server:
        yield server


@pytest.fixture(scope="session")
def running_clusters():
    """The clusters that have been started so far, by their number of parties and their roles."""
    running = {}
    yield running
    for cluster in running.values():
        cluster.close()


@pytest.fixture(scope="session")
def clusters(node_server, running_clusters, tmp_path_factory):
    """clusters(n) is a running cluster of n parties and a dealer. `Cluster` explains `dealer` and `holders`.

    MPC_TEST_ROLES, such as "site0 spare0 spare1", gives the dealer and the holders of every cluster that names none.
    MPC_TEST_WORKERS, such as "3", likewise gives the workers.
    """
    from support.cluster import Cluster

    default_dealer, *default_holders = os.environ.get("MPC_TEST_ROLES", "dealer").split()

    default_workers = tuple(map(int, os.environ.get("MPC_TEST_WORKERS", "").split()))

    def of(parties, dealer=default_dealer, holders=default_holders, workers=default_workers):
        key = parties, dealer, tuple(holders or ()), workers
        if key not in running_clusters:
            folder = tmp_path_factory.mktemp("cluster")
            running_clusters[key] = Cluster(node_server, folder, parties, dealer, holders, workers)
        return running_clusters[key]

    return of


@pytest.fixture(autouse=True)
def reset_clusters(running_clusters):
    """Tests share the clusters' processes but not their state, since the order of the files varies between runs."""
    yield
    for cluster in running_clusters.values():
        cluster.reset()


@pytest.fixture(scope="session")
def reference():
    """The folder of reference jobs and public data, which is not part of the repository."""
    folder = Path(os.environ.get("MPC_TEST_DATA", Path(__file__).parents[2] / "shared"))
    if not (folder / "data").is_dir():
        lacking(f"no reference data in {folder}; set MPC_TEST_DATA")
    return folder


@pytest.fixture(scope="module", params=["sqlite", "postgresql"])
def databases(request):
    """databases() is the URL of a new database, or None for SQLite in the front end's folder."""
    import psycopg

    if request.param == "sqlite":
        yield lambda: None
        return
    if not (server := os.environ.get("MPC_TEST_POSTGRES")):
        lacking("no PostgreSQL; set MPC_TEST_POSTGRES to a URL like postgresql://USER:PASSWORD@127.0.0.1:5432")
    names = []

    def create():
        names.append(f"mpc_test_{secrets.token_hex(4)}")
        connection.execute(f"CREATE DATABASE {names[-1]}")
        return f"{server}/{names[-1]}"

    with psycopg.connect(f"{server}/postgres", autocommit=True) as connection:
        yield create
        for name in names:
            connection.execute(f"DROP DATABASE {name} WITH (FORCE)")


def pytest_collection_modifyitems(items):
    """Files that run whole consortia go first, so that none of them is left running alone at the end."""
    items.sort(key=lambda item: not {"Deployment", "Tab"} & vars(item.module).keys())


@pytest.fixture(scope="session")
def base_models(tmp_path_factory):
    """base_models(family) is the folder of a tiny random language model. Tests that change one copy it first."""
    from support.language import save_model

    return functools.cache(lambda family="llama": save_model(tmp_path_factory.mktemp(family), family))
