"""`mpc-party`: what an organisation runs on its own node."""

from mpc_service.contract.errors import InputError
from mpc_service.contract.process import run_command
from parties.cli.node import app
from parties.data.errors import DataError


def main() -> None:
    run_command(_for_the_owner)


def _for_the_owner() -> None:
    """After its first line, an error may quote the owner's cells."""
    try:
        app()
    except DataError as error:
        raise InputError(f"{error}\n{error.private}".strip()) from None
