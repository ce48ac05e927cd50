"""`mpc-service`: the command line of the analyst, and of the front end's operator."""

from mpc_service.cli import commands, contributing, front_end, jobs, models, studies, verifying, writing
from mpc_service.common.clock import SYSTEM_CLOCK, Clock
from mpc_service.common.process import run_command

app = commands.app
app.add_typer(writing.app)
app.add_typer(verifying.app)
app.add_typer(jobs.app, name="jobs")
app.add_typer(studies.app, name="studies")
app.add_typer(contributing.app)
app.add_typer(front_end.app)
app.add_typer(models.app, name="models")


def main(clock: Clock = SYSTEM_CLOCK) -> None:
    """Run the command that the process's arguments name. `serve` runs the front end on `clock`."""
    run_command(lambda: app(obj=clock))
