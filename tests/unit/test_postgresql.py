"""The front end's database and a data source on a PostgreSQL server with its own options, or behind a pooler."""

import psycopg
import pytest
from sqlalchemy import func, select, text
from support.deployment import Deployment, assert_right
from support.pgbouncer import pgbouncer

from mpc_service.common.reading.reader import read_source
from mpc_service.common.reading.settings import Settings
from mpc_service.contract.errors import DataError, InputError, ServiceError
from mpc_service.frontend.database import open_database
from mpc_service.frontend.tables import Base, JobRow

IDLE_TIMEOUT = "SHOW idle_in_transaction_session_timeout"

pytestmark = pytest.mark.parametrize("databases", ["postgresql"], indirect=True)


@pytest.fixture
def opened():
    """opened(url) is a front end's database, whose connections are closed after the test."""
    made = []

    def open_at(url):
        made.append(open_database(None, url))
        return made[-1]

    yield open_at
    for database in made:
        database.kw["bind"].dispose()


def ask(url, query):
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(query)
        return [row[0] for row in cursor] if cursor.description else None


def source(url, query):
    return read_source(Settings(database=url, query=query))


def tables_in(url, schema):
    return set(ask(url, f"SELECT tablename FROM pg_tables WHERE schemaname = '{schema}'")) - {"alembic_version"}


def test_the_urls_own_options_and_timeouts_are_kept(databases, opened):
    url = databases()
    ask(url, "CREATE SCHEMA mpc")
    options = "-csearch_path=mpc%20-cidle_in_transaction_session_timeout=5min"
    database = opened(f"{url}?options={options}&connect_timeout=33")
    assert (tables_in(url, "mpc"), tables_in(url, "public")) == (set(Base.metadata.tables), set())
    with database() as session:
        assert session.scalar(text(IDLE_TIMEOUT)) == "5min"
        parameters = session.connection().connection.driver_connection.info.get_parameters()
    assert (parameters["connect_timeout"], parameters["keepalives_idle"]) == ("33", "5")


@pytest.mark.slow
def test_tables_that_an_ignored_search_path_left_in_public_are_not_abandoned(databases, opened):
    url = databases()
    ask(url, "CREATE SCHEMA mpc")
    opened(url)
    with pytest.raises(InputError, match="To keep those jobs and tokens, take search_path out"):
        opened(f"{url}?options=-csearch_path%3Dmpc")
    assert (tables_in(url, "mpc"), tables_in(url, "public")) == (set(), set(Base.metadata.tables))


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["session", "transaction"])
def test_behind_pgbouncer_an_idle_transaction_is_still_limited(databases, opened, mode):
    with pgbouncer(databases(), mode) as url, opened(url)() as session:
        assert session.scalar(text(IDLE_TIMEOUT)) == "1min"


@pytest.mark.slow
def test_front_ends_that_share_a_server_connection_leave_nothing_in_it(databases, opened):
    with pgbouncer(databases(), "transaction", connections=1) as url:
        for database in [opened(url), opened(url)] * 10:  # The driver would prepare a query that is repeated so often.
            with database.begin() as session:
                assert session.scalar(select(func.count()).select_from(JobRow)) == 0
        assert ask(url, "SELECT name FROM pg_prepared_statements") == []
        assert ask(url, IDLE_TIMEOUT) == ["0"]


@pytest.mark.slow
def test_statement_pooling_is_refused_with_its_cause(databases, opened):
    with pgbouncer(databases(), "statement") as url, pytest.raises(ServiceError, match="in statement pooling mode"):
        opened(url)


@pytest.mark.slow
def test_a_job_runs_under_transaction_pooling(databases, tmp_path):
    with pgbouncer(databases(), "transaction", connections=3) as url, Deployment(tmp_path, url) as deployment:
        deployment.start()
        assert_right(deployment.result(deployment.submit()))


def test_a_source_is_read_from_the_schema_that_its_url_names(databases):
    url = databases()
    ask(url, "CREATE SCHEMA ward")
    ask(url, "CREATE TABLE ward.stays AS SELECT 1 AS in_ward")
    ask(url, "CREATE TABLE public.stays AS SELECT 1 AS in_public")
    assert list(source(f"{url}?options=-csearch_path=ward", "SELECT * FROM stays").columns) == ["in_ward"]


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["session", "transaction"])
def test_a_source_behind_pgbouncer_is_read_whole_and_cannot_be_changed(databases, mode):
    with pgbouncer(databases(), mode, connections=1) as url:
        ask(url, "CREATE TABLE stays AS SELECT generate_series(1, 9000) AS days")
        ask(url, "CREATE SEQUENCE numbers")
        for _ in range(2):
            assert len(source(url, "SELECT * FROM stays").lines) == 9000
        with pytest.raises(DataError, match="the query failed"):
            source(url, "SELECT nextval('numbers')")
        assert ask(url, "SELECT name FROM pg_prepared_statements") == []
        assert ask(url, "SELECT nextval('numbers')") == [1]  # The pool's next user may write.
