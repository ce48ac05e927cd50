"""`mpc-party`: what an organisation runs on its own node."""

import os
import re
from pathlib import Path
from typing import Annotated

import typer

from mpc_service.contract.errors import InputError
from mpc_service.contract.identity import Home
from mpc_service.contract.process import Lifeline, exit_when_closed, run_command, start_logging
from mpc_service.contract.roster import NAME_PATTERN
from parties.data.errors import DataError
from parties.node.daemon import Daemon
from parties.node.vault import Vault

app = typer.Typer(help="Run one organisation's node, or the dealer.", no_args_is_help=True, add_completion=False)
data = typer.Typer(help="The data sets that this party offers.", no_args_is_help=True)
app.add_typer(data, name="data")

HomeOption = Annotated[Path, typer.Option("--home", envvar="MPC_PARTY_HOME", help="The node's folder.")]


@app.command()
def serve(
    home: HomeOption,
    threads: Annotated[int, typer.Option(min=1, help="Threads for a job's arithmetic.")] = os.cpu_count() or 1,
    lifeline: Lifeline = False,
) -> None:
    """Take part in the consortium's jobs until stopped."""
    start_logging()
    if lifeline:
        exit_when_closed(0)
    Daemon(Home(home), threads).run()


@data.command()
def add(
    file: Annotated[Path, typer.Argument(help="A CSV or .npz file.")],
    home: HomeOption,
    name: Annotated[str, typer.Option(help="The name that jobs use for it.")] = "data",
) -> None:
    """Offer a file to the consortium, and print the schema that is published for it."""
    party = Home(home).identity().member.name
    if not re.match(NAME_PATTERN, name):
        raise InputError("A data set's name takes letters, digits, dots, dashes and underscores.")
    try:
        print(Vault(Home(home)).add(name, file).model_dump_json(indent=2, exclude_defaults=True))
    except DataError as error:
        raise InputError(f"At party {party}: {error}. ({file})\n{error.private}".strip()) from None


def main() -> None:
    run_command(app)
