"""The node's own SQLite database, which its daemon, its workers and its owner's commands share."""

import contextlib
import sqlite3
from collections.abc import Iterator

from mpc_service.common.home import Home
from mpc_service.contract.errors import ServiceError

_MIGRATIONS = [
    """
CREATE TABLE log (number INTEGER PRIMARY KEY, line TEXT NOT NULL);
CREATE TABLE requests (
    job TEXT PRIMARY KEY, received REAL NOT NULL, expires REAL NOT NULL, verdict TEXT NOT NULL, reason TEXT NOT NULL,
    told INTEGER NOT NULL, closed INTEGER NOT NULL, snapshot TEXT, split TEXT NOT NULL, receipt TEXT, plan TEXT NOT NULL
);
CREATE INDEX untold ON requests (told);
CREATE INDEX unclosed ON requests (closed, expires)
""",
    """
CREATE TABLE budgets (number INTEGER PRIMARY KEY, dataset TEXT NOT NULL, terms TEXT NOT NULL);
CREATE TABLE snapshots (dataset TEXT NOT NULL, fingerprint TEXT NOT NULL, PRIMARY KEY (dataset, fingerprint));
CREATE TABLE charges (
    number INTEGER PRIMARY KEY, job TEXT NOT NULL, dataset TEXT NOT NULL, time REAL NOT NULL, what TEXT NOT NULL,
    exception TEXT NOT NULL, opened INTEGER NOT NULL, events TEXT NOT NULL, job_delta REAL NOT NULL,
    terms TEXT NOT NULL, epsilon REAL NOT NULL
);
CREATE INDEX charges_by_job ON charges (job);
CREATE INDEX charges_by_dataset ON charges (dataset)
""",
    """
CREATE TABLE queries (job TEXT PRIMARY KEY, model TEXT NOT NULL, rows INTEGER NOT NULL);
CREATE INDEX queries_by_model ON queries (model)
""",
    """
CREATE TABLE fingerprints (snapshot TEXT PRIMARY KEY, rows BLOB NOT NULL);
CREATE TABLE selections (
    job TEXT NOT NULL, dataset TEXT NOT NULL, snapshot TEXT NOT NULL, rules TEXT NOT NULL, count INTEGER NOT NULL,
    size INTEGER NOT NULL, rows BLOB NOT NULL
);
CREATE INDEX selections_by_job ON selections (job);
CREATE TABLE breaches (job TEXT NOT NULL, name TEXT NOT NULL, term TEXT NOT NULL, PRIMARY KEY (job, name, term))
""",
    "CREATE TABLE trials (job TEXT PRIMARY KEY, snapshot TEXT NOT NULL, summary TEXT NOT NULL)",
    """
CREATE TABLE studies (id TEXT PRIMARY KEY, terms TEXT NOT NULL, adds_to TEXT, held TEXT NOT NULL);
CREATE TABLE analyses (
    job TEXT PRIMARY KEY, study TEXT NOT NULL, name TEXT NOT NULL, arrival TEXT NOT NULL, tried_on TEXT NOT NULL
);
CREATE INDEX analyses_by_study ON analyses (study);
CREATE TABLE unseen (job TEXT PRIMARY KEY);
CREATE TABLE allowances (
    study TEXT PRIMARY KEY, signer TEXT NOT NULL, key TEXT NOT NULL, most INTEGER NOT NULL, until TEXT NOT NULL,
    granted_by TEXT NOT NULL, granted REAL NOT NULL, withdrawn_by TEXT, withdrawn REAL
);
CREATE TABLE additions (job TEXT PRIMARY KEY, study TEXT NOT NULL);
CREATE INDEX additions_by_study ON additions (study);
CREATE TABLE copies (job TEXT PRIMARY KEY, state TEXT NOT NULL);
CREATE INDEX copies_by_state ON copies (state)
""",
    "CREATE TABLE notices (job TEXT PRIMARY KEY)",
    """
CREATE TABLE endpoints (
    id TEXT PRIMARY KEY, model TEXT NOT NULL, dataset TEXT NOT NULL, until REAL NOT NULL, queries INTEGER NOT NULL,
    used INTEGER NOT NULL, closed TEXT NOT NULL, told INTEGER NOT NULL
);
CREATE TABLE answers (
    endpoint TEXT NOT NULL, query TEXT NOT NULL, rows INTEGER NOT NULL, time REAL NOT NULL,
    PRIMARY KEY (endpoint, query)
);
CREATE INDEX answers_by_time ON answers (endpoint, time)
""",
    "CREATE TABLE running (job TEXT PRIMARY KEY)",
]
_VERSION = len(_MIGRATIONS)


class StorageError(ServiceError):
    """The node's disk or database failed. A job that meets this may succeed when it is retried."""

    def __init__(self, cause: object) -> None:
        super().__init__(f"its storage failed ({cause}); its operator must free space or fix the disk")


@contextlib.contextmanager
def transaction(home: Home, writes: bool = True) -> Iterator[sqlite3.Connection]:
    """Open an atomic, durable transaction, which commits unless its block raises.

    One that `writes` takes the write lock at its start, so nothing changes between its checks and its updates.
    """
    try:
        path = home.reserve("node.db")
        if not path.exists():
            path.touch(0o600)
        with contextlib.closing(sqlite3.connect(path, timeout=10, isolation_level=None)) as database:
            database.row_factory = sqlite3.Row
            database.execute("PRAGMA synchronous = EXTRA")  # A charge must outlast a power cut.
            if _version(database) != _VERSION:
                _upgrade(database)
            database.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
            yield database
            database.commit()
    except sqlite3.DatabaseError as error:
        raise StorageError(error) from error


@contextlib.contextmanager
def savepoint(database: sqlite3.Connection) -> Iterator[None]:
    """Undo what the block has written if it raises a `ServiceError`, and keep the rest of the transaction."""
    database.execute("SAVEPOINT block")
    try:
        yield
    except ServiceError:
        database.execute("ROLLBACK TO block")
        raise
    database.execute("RELEASE block")


def _version(database: sqlite3.Connection) -> int:
    return int(database.execute("PRAGMA user_version").fetchone()[0])


def _upgrade(database: sqlite3.Connection) -> None:
    database.execute("BEGIN IMMEDIATE")
    if _version(database) > _VERSION:
        raise ServiceError("node.db was written by a later release. Run that release.")
    for migration in _MIGRATIONS[_version(database) :]:
        for statement in migration.split(";"):
            database.execute(statement)
    database.execute(f"PRAGMA user_version = {_VERSION}")
    database.commit()
