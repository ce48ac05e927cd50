"""The node's own database, which its daemon, its workers and its owner's commands share."""

import contextlib
import sqlite3
from collections.abc import Iterator

from mpc_service.contract.errors import ServiceError
from mpc_service.contract.home import Home

_VERSION = 1
_TABLES = """
CREATE TABLE log (number INTEGER PRIMARY KEY, line TEXT NOT NULL);
CREATE TABLE requests (
    job TEXT PRIMARY KEY, received REAL NOT NULL, expires REAL NOT NULL, verdict TEXT NOT NULL, reason TEXT NOT NULL,
    told INTEGER NOT NULL, closed INTEGER NOT NULL, snapshot TEXT, split TEXT NOT NULL, receipt TEXT, plan TEXT NOT NULL
);
CREATE INDEX untold ON requests (told);
CREATE INDEX unclosed ON requests (closed, expires)
"""


class StorageError(ServiceError):
    def __init__(self, cause: object) -> None:
        super().__init__(f"its storage failed ({cause}); its operator must free space or mend the disk")


@contextlib.contextmanager
def transaction(home: Home, writes: bool = True) -> Iterator[sqlite3.Connection]:
    """All of it happens and is on the disk, or none of it. Writers take turns from the start."""
    try:
        if not (path := home.reserve("node.db")).exists():
            path.touch(0o600)
        with contextlib.closing(sqlite3.connect(path, timeout=10, isolation_level=None)) as database:
            database.row_factory = sqlite3.Row
            if _version(database) != _VERSION:
                _create(database)
            database.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
            yield database
            database.commit()
    except sqlite3.DatabaseError as error:
        raise StorageError(error) from error


def _version(database: sqlite3.Connection) -> int:
    return int(database.execute("PRAGMA user_version").fetchone()[0])


def _create(database: sqlite3.Connection) -> None:
    database.execute("BEGIN IMMEDIATE")
    if _version(database) > _VERSION:
        raise ServiceError("node.db was written by a later release. Run that release.")
    if not _version(database):
        for statement in _TABLES.split(";"):
            database.execute(statement)
        database.execute(f"PRAGMA user_version = {_VERSION}")
    database.commit()
