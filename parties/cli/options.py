"""The options and helpers that the node's commands share."""

from pathlib import Path
from typing import Annotated

import psutil
import typer

from mpc_service.common.home import Home
from mpc_service.common.resources import usable_memory
from mpc_service.contract import limits
from mpc_service.contract.errors import InputError

HOME = typer.Option(Path("mpc-party-home"), "--home", envvar="MPC_PARTY_HOME", help="The node's folder.")
RequestId = Annotated[str, typer.Argument(metavar="JOB", help="The ID of a job or a study, from `jobs list`.")]
Device = Annotated[
    str,
    typer.Option(metavar="cpu|cuda|cuda:N", help="Where work in the clear on your own rows runs, such as embedding."),
]
Threads = Annotated[
    int | None, typer.Option(min=1, help="Threads for a job's arithmetic.", show_default="the cores that it may use")
]
Workers = Annotated[
    int, typer.Option(min=1, max=64, metavar="N", help="Processes that share each job's passes over the rows.")
]
Memory = Annotated[
    float | None,
    typer.Option(
        min=0.1,
        max=1e6,
        metavar="GB",
        help="What the running jobs may need together. One that needs more is refused.",
        show_default="all that it may use",
    ),
]
Jobs = Annotated[
    int,
    typer.Option(min=1, max=limits.JOBS_AT_ONCE, help="Jobs at once. Of several places, one is kept for short jobs."),
]


def memory_bytes(gigabytes: float | None) -> int:
    """Return what `--memory` stands for."""
    return int(gigabytes * 1e9) if gigabytes else usable_memory()


def operator() -> str:
    """Return how the log names whoever runs this command."""
    return f"the user {psutil.Process().username()}"


def party(home: Path) -> Home:
    """Return the node's folder. Raises `InputError` if the node is the dealer or the relay, which hold no data."""
    card = Home(home).card()
    if card.role != "party":
        raise InputError(f"{card.name} is the {card.role}, which holds no data. Do this at a party.")
    return Home(home)
