"""Reads the rows of an SQL query on PostgreSQL or SQLite."""

import contextlib
import itertools
from pathlib import Path
from typing import TYPE_CHECKING

from mpc_service.common.reading.rows import collect, text_of
from mpc_service.common.reading.settings import Settings
from mpc_service.common.reading.source import Source
from mpc_service.contract.errors import DataError

if TYPE_CHECKING:
    from sqlalchemy import URL

_INVALID_BYTES = "22021"  # PostgreSQL's error code for a text that is not in the encoding that was asked for.


def read_query(settings: Settings) -> Source:
    """Run the query in a transaction that cannot write, and read its rows."""
    import sqlalchemy

    url = _url(settings)
    engine = sqlalchemy.create_engine(url)
    try:
        with contextlib.ExitStack() as stack:
            stack.callback(engine.dispose)
            connection = stack.enter_context(engine.connect())
            is_file = url.drivername == "sqlite"
            connection.exec_driver_sql("PRAGMA query_only = ON" if is_file else "SET TRANSACTION READ ONLY")
            options = {"no_parameters": True, "yield_per": 1000}
            result = connection.exec_driver_sql(settings.query or "", execution_options=options)
            header = list(result.keys())
            rows = ([*map(text_of, row)] for row in result)
            # The header is line 0. A line before that is given, since 0 would mean that it must be looked for.
            source = collect(enumerate(itertools.chain([header], rows)), header_line=-1, notes="keep")
    except sqlalchemy.exc.SQLAlchemyError as error:
        cause = getattr(error, "orig", error)
        if getattr(cause, "sqlstate", None) == _INVALID_BYTES:
            raise DataError("the database's texts are not all in one known encoding; set --encoding") from None
        raise DataError("the query failed; check --database and --query", str(cause)) from None
    source.guesses.clear()
    return source


def _url(settings: Settings) -> "URL":
    """Check the database's URL, and complete one of PostgreSQL with its driver and the encoding of its texts.

    A database whose encoding is SQL_ASCII does not know how its texts are encoded, so its client has to say.
    """
    import sqlalchemy

    wrong = DataError("the database's URL is wrong; write postgresql://USER:PASSWORD@HOST/NAME, or sqlite:///PATH")
    try:
        url = sqlalchemy.make_url(settings.database or "")
    except (sqlalchemy.exc.ArgumentError, ValueError):
        raise wrong from None
    if url.drivername == "sqlite" and Path(url.database or "").is_file():
        return url
    if url.get_backend_name() not in ("postgresql", "postgres"):
        raise wrong
    encoding = (settings.encoding or "utf-8").replace("cp", "win")  # PostgreSQL calls cp1252 WIN1252.
    return url.set(drivername="postgresql+psycopg", query={"client_encoding": encoding, **url.query})
