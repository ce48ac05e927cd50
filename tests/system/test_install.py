"""The two wheels, and the git URL, installed outside the checkout."""

import functools
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support.deployment import eventually

from mpc_service.common.home import Home
from mpc_service.local import LocalConsortium

ROOT = Path(__file__).parents[2]
UV = Path(sys.executable).with_name("uv")
WITHOUT_POSIX = ROOT / "tests/support/without_posix.py"

TERMS = {
    "dataset": "data",
    "parties": ["north", "south"],
    "columns": {"x": {"type": "number", "range": [0, 1]}, "y": {"type": "number", "range": [0, 4]}},
}
JOB = {
    "data": {"features": {"x": {"type": "number"}}, "label": {"column": "y", "type": "number"}},
    "model": {"kind": "linear", "contrasts": {"one": "x", "two": "2 * x"}},  # A single effect gets no plot.
}
ANALYST = """
import sys

import pandas as pd

from mpc_service import Client, load_model

client = Client(*sys.argv[1:])
model = client.train("y", data={"contributions": False}, progress=False)
private = client.run({"task": "statistics", "statistics": {"rows": {"kind": "count"}}, "privacy": {"epsilon": 1}})
rows = pd.DataFrame({"x": [0.5]})
print(model.coef_["x"], *model.predict(rows), *load_model("results/model.onnx").predict(rows))
print(private.result.privacy.epsilon)
"""

CALLER = """
import sys

from mpc_service import Client, InputError

for endpoint in sys.argv[3:]:
    try:
        print(*Client(*sys.argv[1:3]).scorer(endpoint).predict({"x": 0.5}))
    except InputError as error:
        print(error)
"""

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def run(folder, *command):
    return subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout


def build_wheel(project, folder):
    run(folder, UV, "build", "-q", "--wheel", "--out-dir=dist", project)
    (wheel,) = folder.glob("dist/*.whl")
    return wheel


def install(environment, package):
    """Leave in a virtual environment just this package and what it requires."""
    folder = environment.parent
    run(folder, UV, "venv", "-q", "--allow-existing", "--python", sys.executable, environment)
    lock = ROOT / "requirements.lock"
    run(folder, UV, "pip", "install", "-q", "--exact", "--python", environment, "--constraint", lock, package)


@pytest.fixture(scope="module")
def full_environment(tmp_path_factory):
    """Both installs use it, so that torch's bytecode is compiled once."""
    return tmp_path_factory.mktemp("full") / "env"


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_once_installed(full_environment, tmp_path, source):
    package = build_wheel(ROOT, tmp_path) if source == "wheel" else f"mpc-service @ git+{ROOT.as_uri()}"
    install(full_environment, package)
    (origin,) = full_environment.glob("lib/*/site-packages/mpc_service-*.dist-info/direct_url.json")
    assert ("vcs_info" in json.loads(origin.read_text())) == (source == "git")

    printed = run(tmp_path, full_environment / "bin/mpc-service", "demo", "--out=results")
    assert "Logistic regression on 455 rows" in printed
    assert "ROC curve" in (tmp_path / "results/report.html").read_text()


def opened_endpoint(client, release):
    job = {"data": JOB["data"] | {"contributions": False}, "model": {"kind": "linear"}, "release": release}
    *_, trained = client.follow(client.submit(job).id)
    return client.run({"task": "serve", "model": {"id": trained.id.replace("job-", "model-")}}).result.id


def test_the_client_is_small_and_submits_verifies_contributes_predicts_and_scores(tmp_path):
    environment = tmp_path / "env"
    wheel = build_wheel(ROOT / "client-wheel", tmp_path)
    install(environment, wheel)
    size = sum(path.lstat().st_size for path in environment.rglob("*") if path.is_file())
    print(f"The client takes {size / 1e6:.0f} MB before any bytecode is compiled.")
    assert size <= 650e6
    assert not list(environment.glob("lib/*/site-packages/torch*"))
    assert "mpc-service" in run(tmp_path, environment / "bin/mpc-service", "--help")
    assert "Check a node's log" in run(tmp_path, environment / "bin/mpc-party", "--help")

    random = np.random.default_rng(0)
    files = {name: tmp_path / f"{name}.csv" for name in ("north", "south", "contributor")}
    for file in files.values():
        x = random.uniform(size=100)
        pd.DataFrame({"x": x, "y": 1 + 2 * x + random.normal(0, 0.01, 100)}).to_csv(file, index=False)
    contributed = files.pop("contributor")
    (tmp_path / "terms.json").write_text(json.dumps(TERMS))
    (tmp_path / "job.json").write_text(json.dumps(JOB))
    (tmp_path / "analyst.py").write_text(ANALYST)

    python = functools.partial(run, tmp_path, environment / "bin/python", "-P", WITHOUT_POSIX)
    service = functools.partial(python, "-m", "mpc_service")
    with LocalConsortium(files, "data") as consortium:
        north = Home(consortium.home / "north")
        access = [f"--url={consortium.url}", f"--token={consortium.token}"]
        fingerprint = f"--fingerprint={north.roster().fingerprint}"

        (invitation,) = service("invite", "terms.json", "--out=invitations", *access).split()
        query = ["contribute", "--database=sqlite:///rows.db", "--query=SELECT 1", "--invitation", invitation]
        refused = subprocess.run([environment / "bin/mpc-service", *query], cwd=tmp_path, capture_output=True)
        assert b"with its extra [database]" in refused.stderr
        pd.read_csv(contributed).to_stata(tmp_path / "rows.dta")
        query = ["contribute", "rows.dta", "--invitation", invitation]
        refused = subprocess.run([environment / "bin/mpc-service", *query], cwd=tmp_path, capture_output=True)
        assert b"with its extra [formats]" in refused.stderr
        assert "Sent 100 rows" in service("contribute", contributed, "--invitation", invitation, fingerprint)
        eventually(lambda: "contributors" in consortium.client.datasets()[0].parties)

        assert "on 240 rows" in service("submit", "job.json", "--out=results", *access, fingerprint)
        assert "and so is its model" in service("verify", "results/result.json", fingerprint)
        assert "image/svg+xml" in (tmp_path / "results/report.html").read_text()
        audit = ["log", "verify", f"--home={north.path}", "--result=results/result.json"]
        assert "is whole" in python("-m", "parties", *audit)

        printed = python("analyst.py", consortium.url, consortium.token)
        assert list(map(float, printed.split())) == pytest.approx([2, 2, 2, 1], abs=0.02)

        (tmp_path / "caller.py").write_text(CALLER)
        endpoints = [opened_endpoint(consortium.client, release) for release in ("none", ["north"])]
        call = functools.partial(python, "caller.py", consortium.url, consortium.token, *endpoints)
        on_shares, refusal = call().splitlines()
        assert "with its extra [homomorphic]" in refusal
        install(environment, f"{wheel}[homomorphic]")
        assert list(map(float, [on_shares, *call().split()])) == pytest.approx([2, 2, 2], abs=0.02)
