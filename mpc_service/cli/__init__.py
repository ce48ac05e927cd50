"""`mpc-service`: the command line of the analyst, and of the front end's operator."""

from mpc_service.cli import commands, contributing, front_end
from mpc_service.contract.process import run_command


def main() -> None:
    commands.app.add_typer(contributing.app)
    commands.app.add_typer(front_end.app)
    run_command(commands.app)
