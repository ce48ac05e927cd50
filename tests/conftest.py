import functools
import os
from pathlib import Path

import pytest

# Set before numpy and torch load. A test's many processes share a few cores.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", GRPC_VERBOSITY="ERROR")


@pytest.fixture(scope="session")
def clusters(tmp_path_factory):
    """clusters(n) is a running cluster of n parties and a dealer."""
    from cluster import Cluster

    made = []

    @functools.cache
    def of(parties):
        made.append(Cluster(tmp_path_factory.mktemp("cluster"), parties))
        return made[-1]

    yield of
    for cluster in made:
        cluster.close()


@pytest.fixture(scope="session")
def reference():
    """The folder of reference jobs and public data, which is not part of the repository."""
    folder = Path(os.environ.get("MPC_TEST_DATA", Path(__file__).parents[2] / "shared"))
    if not (folder / "data").is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"no reference data in {folder}; set MPC_TEST_DATA")
    return folder
