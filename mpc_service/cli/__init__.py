"""`mpc-service`: the analyst's command line."""

from mpc_service.cli.commands import app
from mpc_service.contract.process import run_command


def main() -> None:
    run_command(app)
