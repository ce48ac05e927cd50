"""Plants faults in a copy of the tree, one at a time, and shows that a named test fails for each.

`make mutations` runs them all. Words on the command line pick the faults whose names contain one of them.
"""

import importlib
import os
import pkgutil
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import planted

ROOT = Path(__file__).parents[1]
FAULTS = [
    fault
    for module in pkgutil.iter_modules(planted.__path__)
    for fault in importlib.import_module(f"planted.{module.name}").FAULTS
]


def pytest_status(fault, tests):
    """Pytest's exit status for these tests, in a copy of the tree that has the fault, if one is given."""
    with tempfile.TemporaryDirectory(prefix="mpc-mutation-") as folder:
        for name in ("mpc_service", "parties", "tests"):
            shutil.copytree(ROOT / name, Path(folder, name))
        shutil.copy(ROOT / "pyproject.toml", folder)
        if fault:
            path = Path(folder, fault.file)
            path.write_text(path.read_text().replace(fault.right, fault.wrong))
        command = [sys.executable, "-m", "pytest", "-xq", "--tb=short", *(f"tests/{test}" for test in tests)]
        done = subprocess.run(
            command, cwd=folder, env=os.environ | {"PYTHONPATH": folder}, capture_output=True, text=True
        )
    return done.returncode, done.stdout


def is_caught(fault):
    """The test must fail on one of its checks, or by a false refusal that is named.

    A fault that only makes the program crash shows nothing.
    """
    status, printed = pytest_status(fault, [fault.test])
    caught = status == 1 and bool(re.search(fault.symptom, printed, re.M))
    caught &= "Failure(message=" not in printed
    print(f"{'caught  ' if caught else 'SURVIVED'}  {fault.name}\n          {fault.test}", flush=True)
    if not caught:
        print(printed[-2000:], flush=True)
    return caught


def main(words):
    faults = [fault for fault in FAULTS if not words or any(word in fault.name for word in words)]
    status, printed = pytest_status(None, dict.fromkeys(fault.test for fault in faults))
    if status:
        sys.exit(f"{printed}\nThe named tests must first pass without any fault.")
    with ThreadPoolExecutor(2) as pool:
        caught = sum(pool.map(is_caught, faults))
    print(f"{caught} of {len(faults)} faults were caught.")
    sys.exit(caught < len(faults))


if __name__ == "__main__":
    main(sys.argv[1:])
