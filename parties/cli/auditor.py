"""`mpc-party` where no node can run, as with the client's wheel. It has the checks that an auditor needs."""

from typing import Any

import typer
from typer.core import TyperGroup

from mpc_service.common.clock import SYSTEM_CLOCK
from mpc_service.common.installation import require_full_install
from parties.cli import attest, log


class _AuditorCommands(TyperGroup):
    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        """For any other command, say what to install and not that there is no such command."""
        command = super().get_command(ctx, cmd_name)
        if command is None:
            require_full_install("Every command of `mpc-party` but `log` and `attest`")
        return command


app = typer.Typer(
    cls=_AuditorCommands,
    help="Check a node's log or a dealer's evidence. This installation lacks the commands that run a node.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"obj": SYSTEM_CLOCK},
)
app.add_typer(attest.app, name="attest")
app.add_typer(log.app, name="log")
