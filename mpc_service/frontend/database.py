"""Opens the front end's database, and migrates it to this version's tables."""

from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy import URL, Connection, Engine, create_engine, event, func, inspect, make_url, select
from sqlalchemy.exc import ArgumentError, DBAPIError
from sqlalchemy.orm import Session, sessionmaker

from mpc_service.common.home import Home
from mpc_service.contract.errors import InputError, ServiceError

Database = sessionmaker[Session]

_ENGINE_OPTIONS = {"hide_parameters": True, "pool_size": 16, "max_overflow": 0}
_LOCK = 0x6D7063
# A server that has frozen or been cut off is given up on. The URL can set these parameters of libpq otherwise.
_TIMEOUTS = {"connect_timeout": "10", "tcp_user_timeout": "20000", "keepalives_idle": "5", "keepalives_interval": "5"}
# The server in turn gives up on a front end that holds a lock in that state, unless it has such a timeout already.
# This is set in each transaction, since a pooler such as PgBouncer passes on no start-up options and shares sessions.
_LIMIT_IDLE_TRANSACTION = """
    SELECT set_config('idle_in_transaction_session_timeout', '60s', true)
    WHERE current_setting('idle_in_transaction_session_timeout') = '0'
"""


def open_database(home: Home, url: str | None = None) -> Database:
    """Connect to the database at `url`, migrate it, and return its session factory.

    Without a URL, it is SQLite in the front end's folder.
    """
    address = _parse_url(url) if url else URL.create("sqlite", database=str(home.reserve("service.db")))
    engine = _sqlite_engine(address) if address.drivername == "sqlite" else _postgresql_engine(address)
    try:
        with engine.begin() as connection:
            if engine.name == "sqlite":
                connection.exec_driver_sql("PRAGMA journal_mode=WAL")
            lock(connection)
            if engine.name != "sqlite":
                _check_no_tables_are_left_behind(connection)
            config = Config(attributes={"connection": connection})
            config.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
            command.upgrade(config, "head")
    except DBAPIError as error:
        raise ServiceError(f"Cannot use the database: {cause_of(error)}. Start it, or check --database.") from None
    except CommandError:
        raise ServiceError("The database was written by a later release. Run that release.") from None
    return sessionmaker(engine, expire_on_commit=False)


def lock(connection: Connection) -> None:
    """Take the lock that one front end has at a time, until the end of a transaction that has yet to write."""
    if connection.engine.name == "sqlite":
        connection.exec_driver_sql("BEGIN IMMEDIATE")
    else:
        connection.execute(select(func.pg_advisory_xact_lock(_LOCK)))


def cause_of(error: Exception) -> str:
    """Return the first line of a database driver's error, which is safe to log. Later lines may quote a row."""
    return str(getattr(error, "orig", error)).partition("\n")[0]


def _parse_url(text: str) -> URL:
    invalid = InputError("Write --database as postgresql://USER:PASSWORD@HOST/NAME, or as sqlite:///PATH.")
    try:
        url = make_url(text)
    except (ArgumentError, ValueError):
        raise invalid from None
    if url.get_backend_name() in ("postgresql", "postgres"):
        return url.set(drivername="postgresql+psycopg")
    if url.drivername != "sqlite" or url.database in (None, "", ":memory:"):
        raise invalid
    return url


def _sqlite_engine(url: URL) -> Engine:
    path = Path(url.database or "")
    if not path.exists():
        path.touch(0o600)
    return create_engine(url, connect_args={"timeout": 30}, **_ENGINE_OPTIONS)


def _postgresql_engine(url: URL) -> Engine:
    """Make an engine that keeps no state in the server's sessions, so that it works under transaction pooling."""
    engine = create_engine(
        url.set(query={**_TIMEOUTS, **url.query}),
        connect_args={"prepare_threshold": None},  # A prepared statement is such state.
        pool_pre_ping=True,
        isolation_level="READ COMMITTED",  # What is read under `lock` must have all that its last holder wrote.
        **_ENGINE_OPTIONS,
    )
    event.listen(engine, "begin", lambda connection: connection.exec_driver_sql(_LIMIT_IDLE_TRANSACTION))
    return engine


def _check_no_tables_are_left_behind(connection: Connection) -> None:
    """Earlier releases ignored the URL's search path, so a front end with one may have its tables in `public`."""
    tables = inspect(connection)
    if tables.has_table("asks", schema="public") and not tables.has_table("asks"):
        raise InputError(
            "The schema public has a front end's tables, and the search path has none. To keep those jobs and tokens, "
            "take search_path out of --database. For a new front end, name another database."
        )
