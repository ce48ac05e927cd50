"""What the client's wheel requires and can do, and the import paths of earlier releases. Nothing is installed here."""

import contextlib
import importlib
import os
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from support.cluster import enrol

from mpc_service.aliases import MOVED_MODULES

ROOT = Path(__file__).parents[2]
STORED = ROOT / "tests/stored"
WITHOUT_POSIX = ROOT / "tests/support/without_posix.py"
FULL = tomllib.loads((ROOT / "pyproject.toml").read_text())
CLIENT = tomllib.loads((ROOT / "client-wheel/pyproject.toml").read_text())

# Every import of this project in the docs, the examples and the containers' demo of release 0e0a2c4.
RELEASED_IMPORTS = """
from mpc_service import Client, Finished, InputError, JobError, ServiceError, load_model
from mpc_service.cli.demo import write_clinics
from mpc_service.contract.accounting import Release, epsilon_of, least_multiplier
from mpc_service.contract.home import Home
from mpc_service.contract.layers import Activation, Dense, Net
from mpc_service.frontend.database import open_database
from mpc_service.frontend.nodes import is_online, known_nodes
from parties.engine.randomness import KEY_BYTES, Stream
from parties.learning.clear_layers import Pass
from parties.privacy.clipping import GRADIENT_SCALE, clear_sum
from parties.privacy.sampling import discrete_gaussian
"""

ANALYST = f"""
import mpc_service.client.contributor
import mpc_service.finished
from mpc_service import Client, InputError, load_model

print(load_model("{STORED}/0e0a2c4/analyst/warned/model.onnx").predict({{"age": [30, 70], "ward": ["a", "b"]}}).shape)
try:
    with Client.local({{"north": "north.csv", "south": "south.csv"}}):
        pass
except InputError as error:
    print(error)
"""


@pytest.fixture(scope="module")
def client_python(tmp_path_factory):
    return python_with(tmp_path_factory.mktemp("site"), CLIENT["project"]["dependencies"])


def python_with(site, requirements):
    """Runs a Python that sees only this project, these requirements, and theirs."""
    entries = {ROOT / "mpc_service", ROOT / "parties"}
    seen = set()
    waiting = list(requirements)
    while waiting:
        requirement = Requirement(waiting.pop())
        if requirement.name in seen or (requirement.marker and not requirement.marker.evaluate({"extra": ""})):
            continue
        seen.add(requirement.name)
        distribution = metadata.distribution(requirement.name)
        waiting.extend(distribution.requires or [])
        top_names = {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}
        entries.update(Path(distribution.locate_file(name)) for name in top_names)
    for entry in entries:
        (site / entry.name).symlink_to(entry)

    def run(*arguments):
        environment = os.environ | {"PYTHONPATH": str(site)}
        command = [sys.executable, "-S", "-P", *arguments]
        return subprocess.run(command, env=environment, cwd=site, capture_output=True, text=True)

    return run


def test_the_client_requires_nothing_that_the_full_wheel_does_not():
    full, client = FULL["project"], CLIENT["project"]
    for key in ("version", "license", "requires-python", "scripts"):
        assert client[key] == full[key]
    assert CLIENT["build-system"] == FULL["build-system"]
    extras = client["optional-dependencies"]
    included = [needed for name in ("database", "formats", "homomorphic", "owner") for needed in extras[name]]
    assert {*client["dependencies"], *included} < set(full["dependencies"])
    assert client["optional-dependencies"]["encoders"] == full["optional-dependencies"]["encoders"]


def test_the_client_predicts_without_posix_and_says_that_no_node_runs_there(client_python, tmp_path):
    script = tmp_path / "analyst.py"
    script.write_text(ANALYST)
    done = client_python(WITHOUT_POSIX, script)
    assert done.stdout.startswith("(2,)\nClient.local needs a node or the front end, which do not run on Windows"), done


def test_the_client_verifies_a_result_and_a_log_without_posix(client_python):
    result, log, card = (STORED / "1" / name for name in ("result.json", "log.jsonl", "card.json"))
    done = client_python(WITHOUT_POSIX, "-m", "mpc_service", "verify", result)
    assert "signed it, and so is its model" in done.stdout, done
    done = client_python(WITHOUT_POSIX, "-m", "parties", "log", "verify", log, f"--card={card}", f"--result={result}")
    assert "is whole" in done.stdout, done


@pytest.mark.parametrize("command", ["mpc_service demo", "parties serve"])
def test_the_client_says_what_to_install_for_a_node(client_python, command):
    done = client_python("-m", *command.split())
    assert done.returncode == 2, done
    assert "only the client is installed. Install the wheel mpc-service" in done.stderr


@pytest.mark.slow
def test_the_extra_for_owners_runs_an_input_only_node_and_no_other(tmp_path):
    project = CLIENT["project"]
    requirements = project["dependencies"] + project["optional-dependencies"]["owner"]
    (tmp_path / "site").mkdir()
    installed = metadata.distribution("mpc-service")._path  # A node reads its version from this.
    (tmp_path / "site" / installed.name).symlink_to(installed)
    python = python_with(tmp_path / "site", requirements)
    modules = "parties.cli.node, parties.node.worker, parties.page.server, parties.data.chained_equations"
    modules += ", parties.node.serving.worker, parties.node.serving.encrypted"
    assert python("-c", f"import {modules}").returncode == 0
    assert "No module named 'torch'" in python("-c", "import torch").stderr

    with contextlib.ExitStack() as stack:
        (home,) = enrol(tmp_path, stack, {"north": "party"})
    done = python("-m", "parties", "serve", f"--home={home.path}")
    assert "A party that computes needs a node or the front end, and only the client" in done.stderr


@pytest.mark.parametrize("arguments", ["demo", "run job.yaml", "up", "serve", "token", "tokens", "revoke ana"])
def test_each_command_that_runs_a_member_checks_the_installation_first(arguments, monkeypatch, capsys, tmp_path):
    from mpc_service.cli import main

    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "crypten", None)  # It then cannot be found.
    monkeypatch.setattr(sys, "argv", ["mpc-service", *arguments.split()])
    with pytest.raises(SystemExit, match="2"):
        main()
    assert f"`{arguments.split()[0]}` needs a node or the front end" in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("line", RELEASED_IMPORTS.strip().splitlines())
def test_a_released_import_still_works(line):
    _, module, _, *names = line.replace(",", "").split()
    imported = importlib.import_module(module)
    assert [name for name in names if not hasattr(imported, name)] == []


@pytest.mark.parametrize(("earlier", "current"), MOVED_MODULES.items())
def test_an_earlier_path_gives_the_very_same_module(earlier, current):
    module = importlib.import_module(earlier)
    assert module is importlib.import_module(current)
    assert module.__spec__.name == current
