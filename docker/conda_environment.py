"""Install Python and torch's CPU build from conda-forge, or lock their versions.

PyPI's torch for Linux requires CUDA, which the image omits. The installer here is rattler, the conda project's library
for solving and installing environments. It comes from PyPI, so a build needs neither conda nor micromamba.
"""

import argparse
import asyncio
import os
from pathlib import Path

from rattler import Client, Gateway, RepoDataRecord, VirtualPackage, install, solve
from rattler.exceptions import InstallerError

# The "generic" build links OpenBLAS. It is smaller than the one that links MKL, and is not tied to x86-64.
REQUIREMENTS = ["python 3.11.*", "pytorch >=2.13,<2.17 cpu_generic*"]
LOCK = Path(__file__).with_name("conda.lock")
# Without this client, rattler gives up at the first busy answer or dropped connection among some sixty downloads.
CLIENT = Client.default_client(max_retries=8)
# The client does not repeat a download that breaks off midway. Another attempt does, and finds the rest in the cache.
ATTEMPTS = 4


async def resolve(channel: str, pins: list[str]) -> list[RepoDataRecord]:
    """Choose the packages for this machine. A pin applies only if its package is needed here."""
    return await solve(
        [channel],
        REQUIREMENTS,
        gateway=Gateway(client=CLIENT),
        constraints=pins,
        virtual_packages=VirtualPackage.detect(),
    )


async def install_locked(channel: str, prefix: Path) -> None:
    """Create the environment in `prefix`, with the locked versions."""
    packages = await resolve(channel, LOCK.read_text().splitlines())
    for attempt in range(1, ATTEMPTS + 1):
        try:
            await install(packages, prefix, client=CLIENT, execute_link_scripts=False, show_progress=False)
            return
        except InstallerError:
            if attempt == ATTEMPTS:
                raise


async def write_lock(channel: str) -> None:
    """Lock the newest versions that meet the requirements."""
    packages = await resolve(channel, [])
    LOCK.write_text("".join(sorted(f"{package.name.normalized}=={package.version}\n" for package in packages)))


def main() -> None:
    """Run the action that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--channel", default="conda-forge", help="A channel's name, or the URL of a mirror.")
    action = parser.add_mutually_exclusive_group(required=True)
    action.add_argument("--install", type=Path, metavar="DIR", help="Create the environment in this folder.")
    action.add_argument("--lock", action="store_true", help="Write conda.lock.")
    arguments = parser.parse_args()
    if arguments.lock:
        asyncio.run(write_lock(arguments.channel))
    else:
        asyncio.run(install_locked(arguments.channel, arguments.install))


if __name__ == "__main__":
    main()
    # Rattler's threads may still use the interpreter after their result is in, and they crash if it shuts down then
    # (https://github.com/PyO3/pyo3-async-runtimes/issues/40). Every file is written by now, so skip the shutdown.
    os._exit(0)
