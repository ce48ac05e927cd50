"""The cores and the memory that this process may use, which may be less than the machine has.

A container or a service manager limits them through control groups (cgroups), of version 1 or 2. A group is also bound
by the limits of each group above it.
"""

import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

_OWN_GROUPS = Path("/proc/self/cgroup")
_HIERARCHIES = Path("/sys/fs/cgroup")
_UNLIMITED = ("max", "-1")


def usable_cores() -> int:
    """Return the number of cores in this process's CPU affinity, or its CPU quota rounded up if that is less."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [*_limits("", "cpu.max"), *_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return min([cores, *(math.ceil(quota / period) for quota, period in quotas)])


def usable_memory() -> int:
    """Return the bytes of memory that the machine has, or this process's limit if that is less."""
    limits = [*_limits("", "memory.max"), *_limits("memory", "memory.limit_in_bytes")]
    return min([psutil.virtual_memory().total, *(limit for (limit,) in limits)])


def _limits(controller: str, *files: str) -> Iterator[list[int]]:
    """Yield the numbers in these files, for each of this process's groups that sets such a limit."""
    for group in _groups(controller):
        try:
            words = [word for file in files for word in (group / file).read_text().split()]
        except OSError:  # The group lacks this controller, or lies outside what a container is shown.
            continue
        if words[0] not in _UNLIMITED:
            yield [int(word) for word in words]


def _groups(controller: str) -> Iterator[Path]:
    """Yield the folders of this process's group and of those above it. In version 2, the controller is ""."""
    if not _OWN_GROUPS.exists():
        return
    for line in _OWN_GROUPS.read_text().splitlines():
        _, controllers, path = line.split(":", maxsplit=2)
        if controller in controllers.split(","):
            group = PurePosixPath(path).relative_to("/")
            yield from (_HIERARCHIES / controller / folder for folder in (group, *group.parents))
