"""The commands of the front end's operator. Those that need the server's libraries import them when they run."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import typer

from mpc_service.common import enrolment
from mpc_service.common.clock import SYSTEM_CLOCK, Clock
from mpc_service.common.home import Home
from mpc_service.common.installation import require_full_install
from mpc_service.common.member_commands import Listen, add_member_commands
from mpc_service.common.process import Lifeline, exit_when_closed, start_logging
from mpc_service.frontend.settings import Settings

app = typer.Typer()

HOME = typer.Option(Path("mpc-service-home"), "--home", envvar="MPC_SERVICE_HOME", help="The front end's folder.")
DatabaseUrl = Annotated[
    str | None,
    typer.Option(metavar="URL", envvar="MPC_SERVICE_DATABASE", help="PostgreSQL's. Without it, SQLite in the folder."),
]
_LOOPBACK = "127.0.0.1"
_YEAR = 365 * 86_400


@app.command()
def init(
    address: Annotated[str, typer.Option(metavar="HOST:PORT", help="Where the nodes reach it.")],
    name: Annotated[str, typer.Argument()] = "frontend",
    home: Path = HOME,
) -> None:
    """Make the front end's key and its public card."""
    print(enrolment.initialise(Home(home), name, "frontend", address))


@app.command()
def serve(
    context: typer.Context,
    home: Path = HOME,
    database: DatabaseUrl = None,
    host: Annotated[str, typer.Option(help="Where REST binds. Off loopback, it is served over TLS.")] = _LOOPBACK,
    port: Annotated[int, typer.Option(min=1, max=65534, help="The port for REST.")] = 8000,
    tls_certificate: Annotated[Path | None, typer.Option(help="For REST, in place of the front end's own.")] = None,
    tls_key: Annotated[Path | None, typer.Option(help="The key of --tls-certificate.")] = None,
    listen: Listen = None,
    attempts: Annotated[int, typer.Option(min=1, max=1000, help="Attempts at an interrupted job.")] = Settings.attempts,
    patience: Annotated[int, typer.Option(min=1, help="Seconds to wait for an offline node.")] = Settings.patience,
    expiry: Annotated[int, typer.Option(min=1, max=_YEAR, help="Seconds that a request stands.")] = Settings.expiry,
    rate: Annotated[int, typer.Option(min=1, help="Requests a minute for each token's name.")] = Settings.rate,
    lifeline: Lifeline = False,
    made_up: Annotated[bool, typer.Option("--made-up", hidden=True)] = False,
) -> None:
    """Run the front end alone, for the nodes in its roster."""
    require_full_install("`serve`")
    from mpc_service.frontend import server

    start_logging()
    if lifeline:
        exit_when_closed(0)
    endpoints = server.Endpoints(host, port, listen, tls_certificate, tls_key)
    clock: Clock = context.obj or SYSTEM_CLOCK
    server.serve(Home(home), database, endpoints, Settings(attempts, patience, expiry, rate, made_up), clock)


@app.command()
def token(
    name: Annotated[str, typer.Argument(help="Who it is for. The owners see this name.")] = "analyst",
    days: Annotated[float, typer.Option(min=0, max=3650, help="How long it is valid.")] = 90,
    admin: Annotated[bool, typer.Option("--admin", help="Let it see and cancel everyone's jobs.")] = False,
    home: Path = HOME,
    database: DatabaseUrl = None,
) -> None:
    """Print a new bearer token for the front end. It cannot be shown again."""
    require_full_install("`token`")
    from mpc_service.frontend.database import open_database
    from mpc_service.frontend.tokens import issue_token

    with open_database(Home(home), database).begin() as session:
        issued = issue_token(session, name, days, admin)
    print(issued)


@app.command()
def tokens(home: Path = HOME, database: DatabaseUrl = None) -> None:
    """List the tokens by their IDs."""
    require_full_install("`tokens`")
    from mpc_service.frontend.database import open_database
    from mpc_service.frontend.tokens import all_tokens, token_state

    with open_database(Home(home), database)() as session:
        for row in all_tokens(session):
            until = datetime.fromtimestamp(row.expires, UTC)
            holder = f"{row.name} (admin)" if row.admin else row.name
            print(f"{row.id}  {token_state(row):7}  until {until:%Y-%m-%d}  {holder}")


@app.command()
def revoke(
    which: Annotated[str, typer.Argument(metavar="ID|NAME")], home: Path = HOME, database: DatabaseUrl = None
) -> None:
    """End a token at once, or all the tokens of a name."""
    require_full_install("`revoke`")
    from mpc_service.frontend.database import open_database
    from mpc_service.frontend.tokens import revoke_tokens

    with open_database(Home(home), database).begin() as session:
        revoked = revoke_tokens(session, which)
    print(f"Revoked {', '.join(f'{row.id} of {row.name}' for row in revoked)}.")


add_member_commands(app, HOME, noted=lambda *_: None)
