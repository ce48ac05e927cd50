"""The options and the output that the analyst's commands share."""

import shutil
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from mpc_service.client import display
from mpc_service.client.finished import Finished
from mpc_service.client.finished_study import FinishedStudy
from mpc_service.common.process import one_line
from mpc_service.contract.errors import InputError

JobFile = Annotated[Path, typer.Argument(metavar="JOB", help="A job or a study, in YAML or JSON.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result alone, as JSON.")]
Out = Annotated[Path | None, typer.Option(metavar="DIR", help="Write result.json, report.html and any model here.")]
Token = Annotated[str, typer.Option(envvar="MPC_SERVICE_TOKEN", help="From `up` or `token`.")]
Url = Annotated[str, typer.Option(envvar="MPC_SERVICE_URL")]
Authority = Annotated[Path | None, typer.Option(envvar="MPC_SERVICE_CA", help="The front end's certificate.pem.")]
Fingerprint = Annotated[
    str | None, typer.Option(envvar="MPC_SERVICE_FINGERPRINT", help="The roster's, as a party has told it to you.")
]

PARTIAL_STATUS = 3  # The exit status of a study of which some analyses have a result, and some have none.


def show(finished: Finished | FinishedStudy, as_json: bool, out: Path | None = None) -> None:
    """Print a result as text or as JSON, save its files in any folder `out`, and end if an analysis has failed."""
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else 200
    print(finished.json if as_json else display.result_text(finished.result, width, finished.made_up).rstrip())
    if out:
        save(finished, out)
    exit_if_partial(finished)


def save(finished: Finished | FinishedStudy, folder: Path) -> None:
    """Write a result's files, and tell of any that could not be written."""
    for sentence in finished.save(folder):
        print(sentence, file=sys.stderr)


def exit_if_partial(finished: Finished | FinishedStudy) -> None:
    """End the command with `PARTIAL_STATUS` if some of a study's analyses have no result."""
    if isinstance(finished, FinishedStudy) and finished.failures:
        for name, reason in finished.failures.items():
            print(one_line(f"Error: {name} has no result. {reason}"), file=sys.stderr)
        raise typer.Exit(PARTIAL_STATUS)


def make_folder(path: Path | None) -> None:
    """Create a folder, if one is given, and check that it is writable before a job is run for it."""
    if path is None:
        return
    try:
        path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        raise InputError(f"Cannot write in the folder {path}: {error.strerror}. Name another.") from None
