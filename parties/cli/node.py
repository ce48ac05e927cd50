"""Setting a node up, running it and checking it."""

import logging
import os
import re
from pathlib import Path
from typing import Annotated, Literal

import psutil
import typer

from mpc_service.contract import enrolment
from mpc_service.contract.design import declared
from mpc_service.contract.entries import Event
from mpc_service.contract.errors import InputError, ServiceError
from mpc_service.contract.home import Home
from mpc_service.contract.member_commands import Listen, add_member_commands
from mpc_service.contract.process import Lifeline, exit_when_closed, one_line, start_logging
from mpc_service.contract.roster import NAME_PATTERN
from parties.cli import approval, audit
from parties.cli.options import HOME
from parties.data.errors import DataError
from parties.node import log
from parties.node.daemon import Daemon
from parties.node.doctor import examine
from parties.node.requests import Requests
from parties.node.vault import Vault
from parties.transport.relay import start_relay

app = typer.Typer(
    help="Run one organisation's node, the dealer or the relay.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
data = typer.Typer(help="The data sets that this party offers.", no_args_is_help=True)


@app.command()
def init(
    name: Annotated[str, typer.Argument(help="What the other members call this node.")],
    address: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Where the others reach it. Leave out if none can.")
    ] = None,
    role: Literal["party", "dealer", "relay"] = "party",
    home: Path = HOME,
) -> None:
    """Make this node's key, which never leaves it, and its public card."""
    print(enrolment.initialise(Home(home), name, role, address))


@app.command()
def serve(
    listen: Listen = None,
    threads: Annotated[int, typer.Option(min=1, help="Threads for a job's arithmetic.")] = os.cpu_count() or 1,
    memory: Annotated[
        float, typer.Option(min=0.1, max=1e6, metavar="GB", help="Jobs that need more are refused.")
    ] = round(psutil.virtual_memory().total / 1e9, 1),
    home: Path = HOME,
    lifeline: Lifeline = False,
) -> None:
    """Take part in the consortium until stopped."""
    start_logging()
    if lifeline:
        exit_when_closed(0)
    own = Home(home)
    own.roster()
    with own.lock():
        if own.card().role == "relay":
            address = listen or declared(own.identity().member.address)
            server = start_relay(own, address)
            logging.getLogger(__name__).info("Relaying.", extra={"address": address})
            server.wait_for_termination()
        Daemon(own, listen, threads, int(memory * 1e9)).run()


@app.command()
def doctor(home: Path = HOME) -> None:
    """Check certificates, clocks, versions and links, and say how to mend what is wrong."""
    problems = 0
    for finding in examine(Home(home)):
        print(f"{finding.level:8} {finding.subject}: {one_line(finding.text)}", flush=True)
        problems += finding.level == "problem"
    if problems:
        raise ServiceError(f"Found {problems} problem{'s' * (problems > 1)}. Each line above says how to mend it.")


@data.command()
def add(
    file: Annotated[Path, typer.Argument(help="A CSV or .npz file.")],
    name: Annotated[str, typer.Option(help="The name that jobs use for it.")] = "data",
    home: Path = HOME,
) -> None:
    """Offer a file to the consortium, and print the schema that is published for it."""
    card = Home(home).card()
    if card.role != "party":
        raise InputError(f"{card.name} is the {card.role}, which holds no data. Add the file at a party.")
    if not re.fullmatch(NAME_PATTERN, name):
        raise InputError("A data set's name takes letters, digits, dots, dashes and underscores.")
    try:
        print(Vault(Home(home)).add(name, file).model_dump_json(indent=2, exclude_defaults=True))
    except DataError as error:
        raise DataError(f"At party {card.name}: {error}. ({file})", error.private) from None


def _note(home: Home, event: Event) -> None:
    if event == "restored":  # Approvals in the backup may have been used since.
        Requests(home).expire(running="", everything="its node was restored from a backup; submit the job again")
        log.record(home, event)
    else:
        log.record(home, event, fingerprint=home.roster().fingerprint, roster=home.roster().model_dump_json())


app.add_typer(data, name="data")
app.add_typer(approval.app)
app.add_typer(audit.app, name="log")
add_member_commands(app, HOME, _note)
