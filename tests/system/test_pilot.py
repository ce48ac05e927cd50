"""docs/pilot.md, command for command. Each host has its own network, folder and shell, and west can only dial out."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support.hosts import Hosts
from support.oracles import assert_pooled, deal, pooled_fit
from support.programs import BIN

from mpc_service.contract.results.result import Result

GUIDE = (Path(__file__).parents[2] / "docs/pilot.md").read_text()
BLOCKS = re.findall(r"```sh\n# on (.*?)\n(.*?)```", GUIDE, re.S)
PARTIES = ["north", "south", "west"]
HOSTS = [*PARTIES, "dealer", "hub", "analyst"]
_DONE = "-- status"

pytestmark = [pytest.mark.hosts, pytest.mark.timeout(900)]


class Shell(contextlib.ExitStack):
    """An operator's terminal. A command that fails is counted, and the rest go on."""

    def __init__(self, prefix, folder):
        super().__init__()
        self.folder = folder
        self._process = subprocess.Popen(
            [*prefix, "bash"],
            cwd=folder,
            env=os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        self.enter_context(self._process)
        self.callback(os.killpg, self._process.pid, signal.SIGKILL)

    def type(self, commands):
        self._process.stdin.write(
            f"trap 'failed=1' ERR; failed=0\n{commands}\ncd {self.folder}; echo {_DONE} $failed\n"
        )
        self._process.stdin.flush()

    def read(self):
        """Whether all went well, and what was printed."""
        printed = ""
        while not (line := self._process.stdout.readline()).startswith(_DONE):
            assert line, printed
            printed += line
        return line.split()[-1] == "0", printed

    def run(self, commands):
        self.type(commands)
        return self.read()


@pytest.fixture
def shells(tmp_path):
    with Hosts(HOSTS) as hosts, hosts.dial_out_only("west"), contextlib.ExitStack() as stack:
        names = "".join(f"{ip} {name}.example\n" for name, ip in hosts.ips.items())
        (tmp_path / "hosts").write_text(f"127.0.0.1 localhost\n{names}")
        hosts.mount("--bind", tmp_path / "hosts", "/etc/hosts")
        for name in [*HOSTS, "exchange"]:
            (tmp_path / name).mkdir()
        for name in HOSTS:
            (tmp_path / name / "exchange").symlink_to(tmp_path / "exchange")
        yield {name: stack.enter_context(Shell(hosts.prefix(name), tmp_path / name)) for name in HOSTS}


def test_the_guide_leads_to_a_verified_result(shells, tmp_path):
    assert len(BLOCKS) == GUIDE.count("```") / 2
    random = np.random.default_rng(0)
    table = pd.DataFrame({"age": random.integers(20, 90, 300), "smoker": random.choice(["no", "yes"], 300)})
    table["ill"] = (table.age / 20 + (table.smoker == "yes") + random.logistic(size=300) > 3).astype(int)
    for name, rows in zip(PARTIES, deal(table, 3, 2, 2), strict=True):
        rows.to_csv(tmp_path / name / "patients.csv", index=False)

    said = dict.fromkeys(HOSTS, "")
    for names, commands in BLOCKS:
        if "cat ana.token" in commands:
            shutil.move(tmp_path / "hub/ana.token", tmp_path / "analyst")
        for name in names.split(", "):
            shells[name].type(commands)
        answers = {name: shells[name].read() for name in names.split(", ")}
        for name, (went_well, printed) in answers.items():
            deadline = time.monotonic() + 90
            # People repeat these two while they wait for each other.
            while ("doctor" in commands and not went_well) or ("--pending" in commands and "job-" not in printed):
                assert time.monotonic() < deadline, printed
                went_well, printed = shells[name].run(commands)
            assert went_well, f"{name}: {commands}{printed}"
            said[name] += printed
            if job := re.match(r"job-\w+(?=  pending)", printed):
                shells[name].run(f"JOB={job[0]}")
        if "roster add" in commands:
            for shell in shells.values():
                shell.run(f"FINGERPRINT={printed.split()[-1]}")

    result = Result.model_validate(json.loads((tmp_path / "exchange/result.json").read_text()))
    inputs = pd.DataFrame({"age": table.age, "smoker=yes": table.smoker == "yes"})
    assert (result.parties, result.rows) == (PARTIES, 300)
    assert_pooled(result.model, *pooled_fit("logistic", inputs, table.ill)[:2])
    assert re.search(r"west: same version.* through the relay", said["north"])
    most, least = (int(rounds.replace(",", "")) for rounds in re.findall(r"([\d,]+) rounds and", said["analyst"])[:2])
    assert least <= result.cost.rounds <= most
    assert f"{result.id} is as north, south, west signed it, and so is its model" in said["analyst"]
    assert "The log of west" in said["analyst"]
    assert not [path for path in (tmp_path / "exchange").iterdir() if b"PRIVATE KEY" in path.read_bytes()]
