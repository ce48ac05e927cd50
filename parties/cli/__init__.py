"""`mpc-party`: what an organisation runs on its own node."""

from mpc_service.common.clock import SYSTEM_CLOCK, Clock
from mpc_service.common.installation import can_give_input
from mpc_service.common.process import run_command

if can_give_input():
    from parties.cli.node import app
else:
    from parties.cli.auditor import app

__all__ = ["app", "main"]


def main(clock: Clock = SYSTEM_CLOCK) -> None:
    """Run the command that the process's arguments name. `serve` runs its daemon and its page on `clock`."""
    run_command(lambda: app(obj=clock))
