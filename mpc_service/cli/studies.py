"""`mpc-service studies`: listing, showing, cancelling and downloading the analyst's studies."""

import itertools
from pathlib import Path
from typing import Annotated

import typer

from mpc_service.cli import options
from mpc_service.cli.options import AsJson, Authority, Fingerprint, Token, Url
from mpc_service.client import DEFAULT_URL, Client
from mpc_service.common.process import one_line
from mpc_service.contract.wire.study_views import StudyStatus

app = typer.Typer(help="The studies that you have submitted.", no_args_is_help=True)

StudyId = Annotated[str, typer.Argument(metavar="STUDY", help="Its ID.")]


@app.command("list")
def list_studies(
    token: Token, limit: Annotated[int, typer.Option(min=1)] = 50, url: Url = DEFAULT_URL, ca: Authority = None
) -> None:
    """List your studies, the newest first."""
    studies = list(itertools.islice(Client(url, token, ca).studies(), limit))
    for study in studies:
        print(_line(study))
    if not studies:
        typer.echo("You have no studies yet. `mpc-service submit` takes one as it takes a job.", err=True)


@app.command()
def show(
    study: StudyId,
    token: Token,
    url: Url = DEFAULT_URL,
    ca: Authority = None,
    fingerprint: Fingerprint = None,
    as_json: AsJson = False,
) -> None:
    """Show a study's result, or how far each of its analyses has got."""
    client = Client(url, token, ca)
    status = client.study_status(study)
    if status.state in ("succeeded", "partial"):
        options.show(client.finished_study(study, fingerprint), as_json)
    elif as_json:
        print(status.model_dump_json(indent=2))
    else:
        print(_line(status))
        for name, job in status.analyses.items():
            print(one_line(f"{name} ({job.id}): {job.error.message if job.error else job.stage}"))


@app.command()
def cancel(study: StudyId, token: Token, url: Url = DEFAULT_URL, ca: Authority = None) -> None:
    """Stop the analyses that have not ended. The others keep their results."""
    print(_line(Client(url, token, ca).cancel_study(study)))


@app.command()
def download(
    study: StudyId,
    token: Token,
    out: Annotated[Path | None, typer.Option(metavar="DIR", show_default="the study's ID")] = None,
    url: Url = DEFAULT_URL,
    ca: Authority = None,
    fingerprint: Fingerprint = None,
) -> None:
    """Verify a study's results, and write them with their models and one report."""
    finished = Client(url, token, ca).finished_study(study, fingerprint)
    folder = out or Path(finished.result.id)
    options.save(finished, folder)
    print(f"Wrote {folder}.")
    options.exit_if_partial(finished)


def _line(study: StudyStatus) -> str:
    title = study.title or ", ".join(study.analyses)
    return f"{one_line(study.id)}  {study.state:17}  {study.created:%Y-%m-%d %H:%M}  {one_line(title)}"
