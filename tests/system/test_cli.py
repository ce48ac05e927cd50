"""The command line, as a user runs it."""

import json
import os
import re
import signal
import subprocess

import numpy as np
import pandas as pd
import psutil
import pytest
from support import programs
from support.oracles import assert_pooled, job, pooled_fit, run_onnx

from mpc_service.client import Client
from mpc_service.contract.errors import InputError
from mpc_service.contract.results.result import Result

PROGRAM = programs.BIN / "mpc-service"
TABLE = pd.DataFrame({"[red]a\x1b[2J": np.arange(60) % 7, "y": np.arange(60) % 5})


def call(*arguments, **options):
    return programs.run("mpc-service", *arguments, **options)


def parties(**files):
    return [f"--party={name}={path}" for name, path in files.items()]


@pytest.fixture
def folder(tmp_path):
    TABLE.to_csv(tmp_path / "good.csv", index=False)
    TABLE.rename(columns={"y": "z"}).to_csv(tmp_path / "lacking.csv", index=False)
    (tmp_path / "empty.csv").touch()
    (tmp_path / "job.json").write_text(json.dumps(job("linear")))
    (tmp_path / "slow.json").write_text(
        json.dumps(job("mlp", {"column": "y", "type": "category"}, training={"epochs": 1000, "batch_size": 1}))
    )
    (tmp_path / "wrong.yaml").write_text("model: {kind: forest}")
    return tmp_path


@pytest.mark.slow
def test_the_demo_prints_a_readable_result(tmp_path):
    done = call("demo", cwd=tmp_path, installed=True)
    assert done.returncode == 0, done.stderr
    assert "Logistic regression on 455 rows from north, south, west" in done.stdout
    ratios = re.findall(r"^(?:radius|texture|\w+_per_\S+) +([\d.]+) ", done.stdout, re.M)
    assert len(ratios) == 5 and all(0.5 < float(ratio) < 50 for ratio in ratios), done.stdout
    assert re.search(r"AUC.*\n.*\nall parties +114 +[\d.]+% +(0\.9|1\.0)", done.stdout)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_four_hospitals_get_the_pooled_fit(reference, tmp_path):
    files = {path.stem: path for path in (reference / "data/heart").glob("*.csv")}
    done = call("run", reference / "jobs/heart.yaml", *parties(**files), "--json", "--out", tmp_path)
    assert done.returncode == 0, done.stderr
    result = Result.model_validate_json(done.stdout)
    assert Result.model_validate_json((tmp_path / "result.json").read_text()) == result
    names = ["age", "sex", "cp", "thalach", "exang", "oldpeak"]
    pooled = pd.concat(pd.read_csv(path, na_values="?") for path in files.values())[[*names, "num"]].dropna()
    values, errors, fit = pooled_fit("logistic", pooled[names], pooled.num > 0)
    assert result.rows == len(pooled) == 857
    assert_pooled(result.model, values, errors)
    chances = run_onnx((tmp_path / "model.onnx").read_bytes(), pooled)["probabilities"][:, 1]
    np.testing.assert_allclose(chances, fit.predict(), atol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "wrong.yaml"], "model.kind: it should be"),
        (["run", "absent.yaml"], "Cannot read the job absent.yaml"),
        (["run", "job.json", "--party", "good.csv"], "write NAME=FILE"),
        (["run", "job.json", *parties(a="good.csv")], "Give 2 to 64 parties"),
        (["run", "job.json", *parties(a="good.csv", b="empty.csv")], "At party b: the file is empty"),
        (["run", "job.json", *parties(a="absent.csv", b="good.csv")], "At party a: the file cannot be opened"),
        (["run", "job.json", *parties(a="good.csv", b="lacking.csv")], "there is no column 'y' at b"),
        (["submit", "job.json", "--token=t", "--url=nowhere"], "not a front end's URL"),
    ],
    ids=range(8),
)
def test_a_wrong_call_ends_with_status_2(folder, arguments, message):
    done = call(*arguments, cwd=folder)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
    assert "Traceback" not in done.stderr


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def assert_leaves_nothing(process, number):
    family = psutil.Process(process.pid).children(recursive=True)
    assert len(family) >= 7
    process.send_signal(number)
    process.communicate()
    alive = family
    for _ in range(200):
        alive = [member for member in alive if is_alive(member)]
        if not alive:
            break
        psutil.wait_procs(alive, timeout=0.1)
    assert alive == []


@pytest.mark.slow
def test_ctrl_c_leaves_no_process_and_no_file(folder, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("t")
    command = [PROGRAM, "run", "slow.json", *parties(a="good.csv", b="good.csv")]
    environment = os.environ | {"TMPDIR": str(scratch)}
    process = subprocess.Popen(command, cwd=folder, env=environment, stderr=subprocess.PIPE, text=True)
    assert any(line.endswith(": training\n") for line in process.stderr)
    assert_leaves_nothing(process, signal.SIGINT)
    assert process.returncode == 130
    assert list(scratch.rglob("*.pem")) + list(scratch.rglob("*.csv")) == []


def assert_home_is_refused(folder, home):
    """Neither command, nor `Client.local`, changes the members of a consortium that runs in `home`."""

    def state():
        return sorted(home.iterdir()), [path.read_bytes() for path in sorted(home.glob("*/*.json"))]

    before = state()
    for command in (["up", "--port=0"], ["run", "job.json"]):
        second = call(*command, f"--home={home}", *parties(a="lacking.csv", c="good.csv"), cwd=folder, timeout=60)
        assert (second.returncode, f"{home} is in use" in second.stderr) == (2, True)
    with pytest.raises(InputError, match="is in use"), Client.local({"c": TABLE, "d": TABLE}, home=home):
        pass
    assert state() == before


@pytest.mark.slow
def test_up_serves_submit_and_its_nodes_go_when_it_is_killed(folder):
    command = [PROGRAM, "up", "--port=0", "--home=home", *parties(a="good.csv", b="good.csv")]
    process = subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True)
    try:
        printed = dict(process.stdout.readline().split()[1].split("=") for _ in range(2))
        assert_home_is_refused(folder, folder / "home")
        done = call("submit", "job.json", cwd=folder, env=os.environ | printed | {"HTTP_PROXY": "http://127.0.0.1:9"})
        refused = call("submit", "job.json", "--token=wrong", cwd=folder, env=os.environ | printed)
    finally:
        assert_leaves_nothing(process, signal.SIGKILL)
    assert "Linear regression on 120 rows from a, b" in done.stdout
    assert r"[red]a\x1b[2J" in done.stdout
    assert (refused.returncode, "valid token" in refused.stderr) == (2, True)
    gone = call("submit", "job.json", cwd=folder, env=os.environ | printed)
    assert (gone.returncode, "No front end answers" in gone.stderr) == (1, True)
