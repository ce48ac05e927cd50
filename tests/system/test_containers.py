"""docker-compose.yml on a real engine, from a fresh clone. The tests follow each other on one consortium."""

import contextlib
import functools
import json
import os
import re
import secrets
import shlex
import subprocess
import time
from pathlib import Path

import pandas as pd
import pytest
from support.deployment import eventually
from support.oracles import assert_pooled, pooled_fit
from support.stand_ins import run, stand_ins

from mpc_service.cli.demo import write_clinics
from mpc_service.client import Client, UnreachableError
from mpc_service.contract import receipts
from mpc_service.contract.validation.draft import Job
from mpc_service.contract.wire.channels import reserve_port

NODES = ["north", "south", "west", "dealer"]
SERVICES = [*NODES, "frontend", "database"]
FEATURES = ["mean_radius", "mean_texture", "mean_smoothness"]
LONG = Job.model_validate(
    {
        "data": {
            "holdout": 0,
            "features": {name: {"type": "number"} for name in FEATURES},
            "label": {"column": "diagnosis", "type": "binary", "negative": ["benign"], "positive": ["malignant"]},
        },
        "model": {"kind": "logistic"},
        "training": {"iterations": 85},
    }
)
# The database as release 0e0a2c4 ran it.
EARLIER_DATABASE = """
services:
  database:
    image: ${MPC_POSTGRES_IMAGE}
    user: "999:999"
    environment: {POSTGRES_PASSWORD: demo}
    volumes: ["database:/var/lib/postgresql/data"]
    tmpfs: ["/run/postgresql:uid=999,gid=999"]
    network_mode: none
volumes: {database: {}}
"""

pytestmark = [pytest.mark.containers, pytest.mark.timeout(3000)]


def works(*command):
    return subprocess.run(command, capture_output=True).returncode == 0


def docker(*arguments):
    return run("docker", *arguments).strip()


class Compose:
    def __init__(self, folder, port, variables):
        self.folder = folder / "clone"
        self.name = f"mpctest{secrets.token_hex(4)}"
        self.program = "docker compose" if works("docker", "compose", "version") else "docker-compose"
        self.port = port
        self.services = SERVICES
        self.environment = os.environ | variables | {"COMPOSE_PROJECT_NAME": self.name, "MPC_PORT": str(self.port)}
        run("git", "clone", "-q", Path(__file__).parents[2], self.folder)

    def shell(self, script):
        script = script.replace("docker compose", self.program)
        return run("bash", "-eo", "pipefail", "-c", script, cwd=self.folder, env=self.environment).strip()

    def __call__(self, arguments):
        return self.shell(f"docker compose {arguments}")

    def container(self, service):
        label = "label=com.docker.compose"
        return docker("ps", "-aq", "-f", f"{label}.project={self.name}", "-f", f"{label}.service={service}")

    def execute(self, service, command):
        """What a command prints in a container. Compose's own `exec` takes much longer to start."""
        return docker("exec", self.container(service), *shlex.split(command))

    def inspect(self, service):
        return json.loads(docker("inspect", self.container(service)))[0]

    def is_healthy(self):
        time.sleep(1)  # Asking the engine without a pause would take a core from the members as they start.
        project = f"label=com.docker.compose.project={self.name}"
        return len(docker("ps", "-q", "-f", project, "-f", "health=healthy").split()) == len(self.services)

    def up(self):
        """Start everything, and return the commands that the front end prints."""
        self("up -d")
        eventually(self.is_healthy, 300)
        since = f"--since={self.inspect('frontend')['State']['StartedAt']}"
        logs = ["docker", "logs", since, self.container("frontend")]
        return eventually(lambda: re.findall(r"^  (\S.*)", run(*logs, stderr=subprocess.DEVNULL), re.M))

    @functools.cached_property
    def client(self):
        certificate = self.folder / "ca.pem"
        certificate.write_text(self.execute("frontend", "cat /state/certificate.pem"))
        return Client(f"https://127.0.0.1:{self.port}", self.execute("frontend", "mpc-service token"), certificate)


@pytest.fixture(scope="module")
def base_images(tmp_path_factory):
    """The variables that choose the base images, and the image for each version of PostgreSQL."""
    if "MPC_PYTHON_IMAGE" in os.environ or works("docker", "pull", "python:3.11-slim-bookworm"):
        yield {}, {17: "postgres:17-bookworm", 18: "postgres:18-bookworm"}
    else:
        with stand_ins(tmp_path_factory.mktemp("images"), f"mpctest{secrets.token_hex(4)}") as made:
            yield made


@pytest.fixture(scope="module")
def compose(tmp_path_factory, base_images):
    folder = tmp_path_factory.mktemp("containers")
    with contextlib.ExitStack() as stack:
        _, port = stack.enter_context(reserve_port()).getsockname()  # Other tests take ports during the build.
        made = Compose(folder, port, variables=base_images[0])
        stack.callback(made, "down --volumes --rmi local --timeout 1")
        stack.callback(lambda: (folder / "compose.log").write_text(made("logs --no-color")))
        made.printed = made.up()
        yield made
    for kind in (["container", "ls", "--all"], ["volume", "ls"], ["network", "ls"], ["image", "ls"]):
        assert made.name not in docker(*kind)


@pytest.fixture(scope="module")
def finish(compose, tmp_path_factory):
    """Checks that a job ends with the pooled fit, and gives its interruptions."""
    table = pd.concat(map(pd.read_csv, write_clinics(tmp_path_factory.mktemp("clinics")).values()))
    values, errors, _ = pooled_fit("logistic", table[FEATURES], table.diagnosis == "malignant")
    fingerprint = compose.execute("west", "mpc-party roster show").split()[-1]

    def check(client, job_id):
        *_, status = client.follow(job_id)
        assert status.state == "succeeded", status
        assert_pooled(client.verified_result(job_id, LONG, fingerprint)[0].model, values, errors)
        return " ".join(status.interruptions)

    return check


def training(client):
    job_id = client.submit(LONG).id
    eventually(lambda: (progress := client.status(job_id).progress) and progress.stage == "training")
    return job_id


def test_the_printed_commands_run_the_demo(compose):
    assert "event: succeeded" in compose.shell("\n".join(compose.printed))
    content = (compose.folder / "result.json").read_bytes()
    assert receipts.verify(content).plan.parties == NODES[:3]
    assert (json.loads(content)["rows"], json.loads(content)["metrics"]["auc"] > 0.9) == (569, True)


def test_every_member_runs_one_image_of_under_2_gb_without_cuda(compose):
    (image,) = {compose.inspect(member)["Image"] for member in [*NODES, "frontend"]}
    size = json.loads(docker("image", "inspect", image))[0]["Size"]
    print(f"\nThe image has {size / 1e9:.2f} GB.")
    assert size < 2e9
    packages = compose.execute("north", "ls /opt/mpc/conda-meta /opt/mpc/lib/python3.11/site-packages")
    assert re.search("^pytorch-.*-cpu_", packages, re.M)
    assert not re.search("cuda|nvidia|triton", packages)


def test_each_container_is_confined_to_its_own(compose):
    volumes = set()
    for service in SERVICES:
        container = compose.inspect(service)
        assert compose.execute(service, "id -u") != "0"
        assert re.search(r"^\S+ / \S+ ro,", compose.execute(service, "cat /proc/mounts"), re.M)
        (volume,) = (mount["Name"] for mount in container["Mounts"] if mount["Type"] != "tmpfs")
        volumes.add(volume)
        published = [binding for ports in container["NetworkSettings"]["Ports"].values() for binding in ports or []]
        if service == "frontend":
            assert published == [{"HostIp": "127.0.0.1", "HostPort": str(compose.port)}]
        else:
            assert not published
    assert len(volumes) == len(SERVICES)
    assert len({compose.execute(name, "sha256sum /state/key.pem") for name in SERVICES[:-1]}) == 5
    assert "service.db" not in compose.execute("frontend", "ls /state")


def test_a_party_is_killed(compose, finish):
    client = compose.client
    job_id = training(client)
    docker("kill", compose.container("south"))
    eventually(lambda: client.status(job_id).interruptions)
    docker("start", compose.container("south"))
    assert "south" in finish(client, job_id)


def test_a_party_is_cut_off(compose, finish):
    client = compose.client
    job_id = training(client)
    network, west = f"{compose.name}_members", compose.container("west")
    docker("network", "disconnect", network, west)
    eventually(lambda: client.status(job_id).interruptions)
    docker("network", "connect", "--alias=west", network, west)
    assert "west" in finish(client, job_id)


def test_everything_is_restarted(compose, finish):
    client = compose.client
    earlier = client.result(json.loads((compose.folder / "result.json").read_text())["id"])
    job_id = training(client)
    compose("down --timeout 1")
    with pytest.raises(UnreachableError):
        client.nodes()
    compose.up()
    assert finish(client, job_id)
    assert client.result(earlier.id) == earlier
    assert "is whole" in compose.execute("south", "mpc-party log verify")


def test_the_same_images_run_the_demo_without_an_outside_dealer(compose, monkeypatch):
    """This comes last, since members accept another roster only in new volumes."""
    compose("down --volumes --timeout 1")
    monkeypatch.setitem(compose.environment, "COMPOSE_FILE", "docker-compose.yml:docker/no-dealer.yml")
    monkeypatch.setattr(compose, "services", [service for service in SERVICES if service != "dealer"])
    result = compose.folder / "result.json"
    result.unlink(missing_ok=True)
    assert "event: succeeded" in compose.shell("\n".join(compose.up()))
    assert not compose.container("dealer")
    topology = receipts.verify(result.read_bytes()).plan.topology
    assert (topology.dealer, topology.holders) == ("west", ("north", "south"))


@pytest.fixture
def database(tmp_path, base_images, request):
    """A project of its own, in which only the database is started, from the image of one version of PostgreSQL."""
    _, images = base_images
    made = Compose(tmp_path, port=0, variables={"MPC_POSTGRES_IMAGE": images[request.param]})
    yield made
    made("down --volumes --timeout 1")


def query(project, sql):
    """What a statement prints, once the project's database is ready."""
    eventually(lambda: works("docker", "exec", project.container("database"), "pg_isready", "--host=127.0.0.1"), 90)
    return project.execute("database", f"psql --username=postgres --no-align --tuples-only --command='{sql}'")


@pytest.mark.parametrize("database", [17, 18], indirect=True)
def test_the_database_starts_and_keeps_its_tables_in_its_one_volume(database):
    database("up -d database")
    query(database, "CREATE TABLE kept AS SELECT 42")
    volumes = [mount["Name"] for mount in database.inspect("database")["Mounts"] if mount["Type"] == "volume"]
    assert volumes == [f"{database.name}_database"]
    database("down --timeout 1")
    database("up -d database")
    assert query(database, "TABLE kept") == "42"


@pytest.mark.parametrize("database", [17], indirect=True)
def test_the_database_opens_the_volume_of_an_earlier_release(database):
    (database.folder / "earlier.yml").write_text(EARLIER_DATABASE)
    database("-f earlier.yml up -d")
    query(database, "CREATE TABLE kept AS SELECT 42")
    database("up -d --timeout 1 database")
    assert database.inspect("database")["HostConfig"]["ReadonlyRootfs"]  # It has replaced the earlier container.
    assert query(database, "TABLE kept") == "42"
