"""What the commands share."""

from pathlib import Path
from typing import Annotated

import typer

HOME = typer.Option(Path("mpc-party-home"), "--home", envvar="MPC_PARTY_HOME", help="The node's folder.")
JobId = Annotated[str, typer.Argument(metavar="JOB", help="The job's ID, from `jobs list`.")]
