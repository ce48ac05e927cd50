"""The options and helpers that the node's commands share."""

from pathlib import Path
from typing import Annotated

import psutil
import typer

from mpc_service.common.home import Home
from mpc_service.contract.errors import InputError

HOME = typer.Option(Path("mpc-party-home"), "--home", envvar="MPC_PARTY_HOME", help="The node's folder.")
RequestId = Annotated[str, typer.Argument(metavar="JOB", help="The ID of a job or a study, from `jobs list`.")]
Device = Annotated[
    str,
    typer.Option(metavar="cpu|cuda|cuda:N", help="Where work in the clear on your own rows runs, such as embedding."),
]


def operator() -> str:
    """Return how the log names whoever runs this command."""
    return f"the user {psutil.Process().username()}"


def party(home: Path) -> Home:
    """Return the node's folder. Raises `InputError` if the node is the dealer or the relay, which hold no data."""
    card = Home(home).card()
    if card.role != "party":
        raise InputError(f"{card.name} is the {card.role}, which holds no data. Do this at a party.")
    return Home(home)
