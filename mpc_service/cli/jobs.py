"""`mpc-service jobs`: listing, showing, cancelling and downloading the analyst's jobs."""

import itertools
from pathlib import Path
from typing import Annotated

import typer

from mpc_service.cli import options
from mpc_service.cli.options import AsJson, Authority, Fingerprint, Token, Url
from mpc_service.client import DEFAULT_URL, Client
from mpc_service.client.display import progress_text
from mpc_service.common.process import one_line
from mpc_service.contract.wire.views import JobStatus

app = typer.Typer(help="The jobs that you have submitted.", no_args_is_help=True)

JobId = Annotated[str, typer.Argument(metavar="JOB", help="Its ID.")]


@app.command("list")
def list_jobs(
    token: Token, limit: Annotated[int, typer.Option(min=1)] = 50, url: Url = DEFAULT_URL, ca: Authority = None
) -> None:
    """List your jobs, the newest first."""
    jobs = list(itertools.islice(Client(url, token, ca).jobs(), limit))
    for job in jobs:
        print(f"{_line(job)} ({one_line(job.stage)})" if job.jobs_ahead else _line(job))
    if not jobs:
        typer.echo("You have no jobs yet. `mpc-service new` drafts one.", err=True)


@app.command()
def show(
    job: JobId,
    token: Token,
    url: Url = DEFAULT_URL,
    ca: Authority = None,
    fingerprint: Fingerprint = None,
    as_json: AsJson = False,
) -> None:
    """Show a job's result, or how far it has got."""
    client = Client(url, token, ca)
    status = client.status(job)
    if status.state == "succeeded":
        options.show(client.finished(job, fingerprint), as_json)
    elif as_json:
        print(status.model_dump_json(indent=2))
    else:
        lines = [*status.interruptions, status.error.message if status.error else progress_text(status)]
        print(_line(status), *map(one_line, lines), sep="\n")


@app.command()
def cancel(job: JobId, token: Token, url: Url = DEFAULT_URL, ca: Authority = None) -> None:
    """Stop a job that has not ended."""
    print(_line(Client(url, token, ca).cancel(job)))


@app.command()
def download(
    job: JobId,
    token: Token,
    out: Annotated[Path | None, typer.Option(metavar="DIR", show_default="the job's ID")] = None,
    url: Url = DEFAULT_URL,
    ca: Authority = None,
    fingerprint: Fingerprint = None,
) -> None:
    """Verify a job's result, and write result.json, report.html and any model.onnx or adapter."""
    finished = Client(url, token, ca).finished(job, fingerprint)
    folder = out or Path(finished.result.id)
    options.save(finished, folder)
    print(f"Wrote {folder}.")


def _line(job: JobStatus) -> str:
    title = f"{job.analysis} of {job.study}: {job.title}" if job.study else job.title
    return f"{one_line(job.id)}  {job.state:17}  {job.created:%Y-%m-%d %H:%M}  {one_line(title)}"
