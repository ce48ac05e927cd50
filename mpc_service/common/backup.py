"""A member's folder as one archive, which holds its key and its data."""

import contextlib
import sqlite3
import tarfile
import tempfile
from pathlib import Path

from mpc_service.common.home import Home
from mpc_service.contract.errors import InputError

RESTORED = "restored"  # Every archive has this file, so a folder that came from one shows it, however it was unpacked.
# Checkpoints are of no use once the peers have moved on, and a database's copy has taken in its journal. An endpoint
# must not come back with a lower count of its queries.
_LEFT_OUT = ("checkpoints", "endpoints", "embeddings", "lock", ".*", "*.db-*", RESTORED)


def back_up(home: Home, archive: Path) -> None:
    """Write a member's folder to a new archive.

    This is safe while the member runs: files are only ever replaced whole, and SQLite copies its own.
    """
    if home.identity().member.attestation:
        raise InputError("An attested dealer has no backup, since its key must not leave. It makes a new one at boot.")
    if archive.resolve().is_relative_to(home.path.resolve()) or archive.exists():
        raise InputError(f"{archive} exists or lies in the member's folder. Name a new file elsewhere.")
    archive.touch(0o600)
    try:
        with tarfile.open(archive, "w:gz") as tar:
            tar.addfile(tarfile.TarInfo(RESTORED))
            for path in sorted(home.path.iterdir()):
                if path.suffix == ".db":
                    _add_database(tar, path, scratch=archive.parent)
                elif not any(path.match(pattern) for pattern in _LEFT_OUT):
                    tar.add(path, path.name)
    except BaseException:
        archive.unlink()
        raise


def restore(home: Home, archive: Path) -> None:
    """Fill an empty folder from an archive that `back_up` wrote."""
    if home.path.exists() and any(home.path.iterdir()):
        raise InputError(f"{home.path} is not empty. Move it away, or give --home a new folder.")
    try:
        with tarfile.open(archive, "r:gz") as tar:
            card = tar.getmember("card.json")
            files = [member for member in tar if member.isfile()]
            if not all(_stays_inside(member.name) for member in files):
                raise InputError(f"{archive} names a file outside the folder. Give a file that `backup` wrote.")
            # The card goes last, so that a folder which is only half restored is no member's.
            for member in sorted(files, key=lambda member: member is card):
                content = tar.extractfile(member)
                if content:
                    home.write(member.name, content.read())
    except (tarfile.TarError, KeyError, EOFError):
        raise InputError(f"{archive} is not a whole backup. Give a file that `backup` wrote.") from None


def _stays_inside(name: str) -> bool:
    """Return whether a name leads to a file inside a folder that has no links. Only regular files are restored."""
    path = Path(name)
    return bool(path.parts) and not path.anchor and ".." not in path.parts


def _add_database(tar: tarfile.TarFile, path: Path, scratch: Path) -> None:
    """Add a consistent copy of an SQLite database, which is made in the folder `scratch`."""
    with tempfile.NamedTemporaryFile(dir=scratch) as copy:
        with contextlib.closing(sqlite3.connect(path, timeout=30)) as database:
            database.execute("VACUUM INTO ?", [copy.name])
        tar.add(copy.name, path.name)
