"""docs/pilot.md, command for command. Each host has its own folder and shell, and under `hosts` its own network."""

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
from support.cluster import reserve_port
from support.deployment import Loopback
from support.forked_commands import forked_commands
from support.hosts import Hosts
from support.oracles import assert_pooled, deal, pooled_fit
from support.programs import BIN
from support.proxy import PASSWORD, Tinyproxy

from mpc_service.contract.results.result import Result

GUIDE = (Path(__file__).parents[2] / "docs/pilot.md").read_text()
SECTIONS = {section.partition("\n")[0]: section for section in GUIDE.split("\n## ")}
STEPS = "\n".join(section for title, section in SECTIONS.items() if title[0].isdigit())
PARTIES = ["north", "south", "west"]
HOSTS = [*PARTIES, "hub", "analyst"]
_DONE = "-- status"

pytestmark = pytest.mark.timeout(900)


class Shell(contextlib.ExitStack):
    """An operator's terminal. A command that fails is counted, and the rest go on."""

    def __init__(self, prefix, folder, programs):
        super().__init__()
        self.folder = folder
        self._process = subprocess.Popen(
            [*prefix, "bash"],
            cwd=folder,
            env=os.environ | {"PATH": f"{programs}:{os.environ['PATH']}"},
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


def blocks_of(text):
    """The hosts and the commands of each block."""
    blocks = re.findall(r"```sh\n# on (.*?)\n(.*?)```", text, re.S)
    assert len(blocks) == text.count("```") / 2
    return [(names.split(", "), commands) for names, commands in blocks]


def changed_as_told(steps, section):
    """The steps with the changes of a section's table. Each row must apply, unless that depends on the relay."""
    rows = re.findall(r"^\| (\d.*?) \| `(.*?)` \| (?:`(.*?)`|nothing) \|$", SECTIONS[section], re.M)
    assert len(rows) == SECTIONS[section].count("\n| ") - 1
    for step, old, new in rows:
        assert old in steps or "a relay" in step
        steps = steps.replace(old, new)
    return steps


@contextlib.contextmanager
def terminals(hosts, folder, programs=BIN):
    """A shell on each host, in a folder of its own with a link to `exchange`."""
    (folder / "exchange").mkdir()
    for name in HOSTS:
        (folder / name).mkdir()
        (folder / name / "exchange").symlink_to(folder / "exchange")
    with contextlib.ExitStack() as stack:
        yield {name: stack.enter_context(Shell(hosts.prefix(name), folder / name, programs)) for name in HOSTS}


def follow(steps, shells, folder):
    """Do as the steps say, check that they lead to the right result, and return what each host printed."""
    random = np.random.default_rng(0)
    table = pd.DataFrame({"age": random.integers(20, 90, 300), "smoker": random.choice(["no", "yes"], 300)})
    table["ill"] = (table.age / 20 + (table.smoker == "yes") + random.logistic(size=300) > 3).astype(int)
    for name, rows in zip(PARTIES, deal(table, 3, 2, 2), strict=True):
        rows.to_csv(folder / name / "patients.csv", index=False)

    said = dict.fromkeys(HOSTS, "")
    for names, commands in blocks_of(steps):
        if "cat ana.token" in commands:
            shutil.move(folder / "hub/ana.token", folder / "analyst")
        for name in names:
            shells[name].type(commands)
        answers = {name: shells[name].read() for name in names}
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

    result = Result.model_validate(json.loads((folder / "exchange/result.json").read_text()))
    inputs = pd.DataFrame({"age": table.age, "smoker=yes": table.smoker == "yes"})
    assert (result.parties, result.rows) == (PARTIES, 300)
    assert (result.trust.dealer, result.trust.holders) == ("west", ["north", "south"])
    assert_pooled(result.model, *pooled_fit("logistic", inputs, table.ill)[:2])
    most, least = (int(rounds.replace(",", "")) for rounds in re.findall(r"([\d,]+) rounds and", said["analyst"])[:2])
    assert least <= result.cost.rounds <= most
    assert f"{result.id} is as north, south, west signed it, and so is its model" in said["analyst"]
    assert "The log of west" in said["analyst"]
    assert not [path for path in (folder / "exchange").iterdir() if b"PRIVATE KEY" in path.read_bytes()]
    return said


@pytest.mark.hosts
def test_the_guide_leads_to_a_verified_result_with_west_behind_a_proxy(tmp_path):
    with Hosts([*HOSTS, "proxy"]) as hosts, hosts.dial_out_only("west"), contextlib.ExitStack() as stack:
        names = "".join(f"{ip} {name}.example\n" for name, ip in hosts.ips.items())
        (tmp_path / "hosts").write_text(f"127.0.0.1 localhost\n{names}")
        hosts.mount("--bind", tmp_path / "hosts", "/etc/hosts")
        hosts.route_only_to("west", "proxy")
        proxy = Tinyproxy(tmp_path, f"{hosts.ips['proxy']}:3128", [7000, 7001], hosts.prefix("proxy"))
        stack.enter_context(proxy)
        shells = stack.enter_context(terminals(hosts, tmp_path))
        ((on, setting),) = blocks_of(SECTIONS["Behind a proxy"])
        assert on == ["west"]
        shells["west"].run(setting.replace("USER:PASSWORD", f"node:{PASSWORD}"))
        said = follow(STEPS, shells, tmp_path)
        went_well, without_proxy = shells["west"].run("MPC_PARTY_PROXY= mpc-party doctor")

    assert re.search(r"west: same version.* through the relay", said["north"])
    assert re.search(r"north: same version.* through the proxy proxy.example:3128", said["west"])
    reached = ["north.example:7000", "south.example:7000", "hub.example:7000"]
    assert proxy.asked_for() == {*reached, "hub.example:7001"}
    assert not went_well
    assert without_proxy.count("If west must use an HTTP proxy, give it --proxy URL") == 4
    kept = [path for name in [*HOSTS, "exchange"] for path in (tmp_path / name).rglob("*") if path.is_file()]
    assert tmp_path / "west/node.log" in kept
    assert not [path for path in kept if PASSWORD.encode() in path.read_bytes()]
    assert PASSWORD not in "".join(said.values())


@pytest.mark.slow
@pytest.mark.parametrize("has_relay", [True, False])
def test_the_guide_works_on_one_machine(tmp_path, has_relay):
    steps = STEPS if has_relay else changed_as_told(STEPS, "Without a relay")
    steps = changed_as_told(steps, "On one machine")
    assert ".example" not in steps
    with contextlib.ExitStack() as stack:
        for port in set(re.findall(r"\b(?:700\d|8443)\b", steps)):  # The guide's own may be taken here.
            steps = re.sub(rf"\b{port}\b", reserve_port(stack).rpartition(":")[2], steps)
        programs = stack.enter_context(forked_commands())
        shells = stack.enter_context(terminals(Loopback(stack), tmp_path, programs))
        said = follow(steps, shells, tmp_path)
    assert ("through the relay" in said["north"]) == has_relay
