"""Opening the front end's database, which brings it up to this version's tables."""

from pathlib import Path

from alembic import command
from alembic.config import Config
from sqlalchemy import URL, create_engine
from sqlalchemy.orm import Session, sessionmaker

from mpc_service.contract.identity import Home

Database = sessionmaker[Session]


def open_database(home: Home) -> Database:
    home.path.mkdir(mode=0o700, parents=True, exist_ok=True)
    url = URL.create("sqlite", database=str(home.path / "service.db"))
    engine = create_engine(url, connect_args={"timeout": 30}, hide_parameters=True, max_overflow=-1)
    with engine.begin() as connection:
        connection.exec_driver_sql("PRAGMA journal_mode=WAL")
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
        command.upgrade(config, "head")
    return sessionmaker(engine, expire_on_commit=False)
