"""A node takes the cores and the memory that it is given, and not the machine's."""

import os
from types import SimpleNamespace
from unittest import mock

import pytest
from typer.testing import CliRunner

from mpc_service.common import resources
from mpc_service.common.home import Home
from mpc_service.contract.members.identity import Identity
from mpc_service.contract.members.roster import Roster
from parties.cli import node

GB = 10**9
SERVICE = "system.slice/node.service"
CASES = {
    "no cgroups": (None, {}, 16, 64 * GB),
    "no limits": ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, 16, 64 * GB),
    "a container": ("0::/", {"cpu.max": "250000 100000", "memory.max": 4 * GB}, 3, 4 * GB),
    "more than the machine": ("0::/", {"cpu.max": "9900000 100000", "memory.max": 99 * GB}, 16, 64 * GB),
    "a service in a slice": (
        f"0::/{SERVICE}",
        {
            f"{SERVICE}/cpu.max": "50000 100000",
            f"{SERVICE}/memory.max": 8 * GB,
            "system.slice/cpu.max": "400000 100000",
            "system.slice/memory.max": 6 * GB,
            "user.slice/memory.max": GB,
        },
        1,
        6 * GB,
    ),
    "a container, version 1": (
        "4:memory:/docker/1f\n3:cpuset:/\n2:cpu,cpuacct:/docker/1f\n0::/",
        {"cpu/cpu.cfs_quota_us": 200000, "cpu/cpu.cfs_period_us": 100000, "memory/memory.limit_in_bytes": 2 * GB},
        2,
        2 * GB,
    ),
    "no limits, version 1": (
        "4:memory:/\n2:cpu,cpuacct:/",
        {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000, "memory/memory.limit_in_bytes": 2**63 - 4096},
        16,
        64 * GB,
    ),
}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """machine(groups, files) puts this process on 16 cores and 64 GB, in groups that have these files."""

    def describe(groups, files):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
        monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=64 * GB))
        monkeypatch.setattr(resources, "_OWN_GROUPS", tmp_path / "own")
        monkeypatch.setattr(resources, "_HIERARCHIES", tmp_path)
        for name, content in (files | ({"own": groups} if groups else {})).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    return describe


@pytest.mark.parametrize("case", CASES)
def test_the_tightest_limit_counts(machine, case):
    groups, files, cores, memory = CASES[case]
    machine(groups, files)
    assert (resources.usable_cores(), resources.usable_memory()) == (cores, memory)


def test_cpu_affinity_counts():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(allowed)])
    try:
        assert resources.usable_cores() == 1
    finally:
        os.sched_setaffinity(0, allowed)


@pytest.mark.parametrize(
    ("options", "threads", "memory"), [([], 3, 4 * GB), (["--threads=5", "--memory=9"], 5, 9 * GB)]
)
def test_a_node_keeps_to_its_limits_unless_it_is_told_otherwise(machine, tmp_path, options, threads, memory):
    machine(*CASES["a container"][:2])
    home = Home(tmp_path / "north")
    home.save_identity(Identity.create("north", "party", None))
    home.save_roster(Roster(members=[home.card()]))
    with mock.patch.multiple(node, **dict.fromkeys(["start_logging", "start_fork_server", "Daemon"], mock.DEFAULT)):
        done = CliRunner().invoke(node.app, ["serve", f"--home={home.path}", *options])
        assert done.exit_code == 0, done.output
        node.start_fork_server.assert_called_once_with(threads, False, "cpu", 1, None)
        assert node.Daemon.call_args.args[3] == memory
