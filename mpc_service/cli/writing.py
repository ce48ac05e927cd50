"""Writing a job: a draft, a check, made-up tables, and the schema for editors."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from mpc_service.cli.options import Authority, JobFile, Token, Url
from mpc_service.client import DEFAULT_URL, Client
from mpc_service.common.process import one_line
from mpc_service.contract.validation.draft import Job
from mpc_service.contract.validation.study import Study, read_job_or_study
from mpc_service.contract.wire.study_views import CheckedStudy

app = typer.Typer()


@app.command()
def new(
    token: Token,
    label: Annotated[str, typer.Option(metavar="COLUMN", help="The column to predict.")],
    dataset: Annotated[str | None, typer.Option(help="Needed if the parties offer more than one.")] = None,
    kind: Annotated[str | None, typer.Option(help="Such as trees or mlp.", show_default="a regression")] = None,
    epsilon: Annotated[float | None, typer.Option(help="Train with differential privacy.")] = None,
    url: Url = DEFAULT_URL,
    ca: Authority = None,
) -> None:
    """Print a job that is drafted from the published schemas."""
    text = Client(url, token, ca).draft(label, kind, dataset=dataset, epsilon=epsilon)
    print(f"# yaml-language-server: $schema={url.rstrip('/')}/job.schema.json\n{text}", end="")


@app.command()
def check(
    job: JobFile,
    token: Annotated[str | None, typer.Option(envvar="MPC_SERVICE_TOKEN", help="To check against the schemas.")] = None,
    url: Url = DEFAULT_URL,
    ca: Authority = None,
) -> None:
    """Check a job or a study without running it: its keys and, given a token, its columns."""
    if not token:
        asked = read_job_or_study(job)
        title = _listed(asked.jobs()) if isinstance(asked, Study) else asked.title
        print(f"The keys are valid: {one_line(title)}. Give --token to check the columns too.")
        return
    checked = Client(url, token, ca).check(job)
    if isinstance(checked, CheckedStudy):
        print(f"The study is valid: {one_line(_listed(checked.analyses))}.")
        warnings = checked.all_warnings
    else:
        print(f"The job is valid: {one_line(checked.job.title)}.")
        warnings = checked.warnings
    for warning in warnings:
        print(f"Note: {one_line(warning)}")


def _listed(analyses: Iterable[str]) -> str:
    return f"the analyses {', '.join(analyses)}"


@app.command()
def mock(
    token: Token,
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder for the tables.")],
    dataset: Annotated[str | None, typer.Option(show_default="all")] = None,
    url: Url = DEFAULT_URL,
    ca: Authority = None,
) -> None:
    """Write a made-up table for each party, from the published schemas alone."""
    for file in Client(url, token, ca).write_mock(out, dataset):
        print(f"Wrote {file}, which is made up.")


@app.command()
def schema() -> None:
    """Print the JSON Schema of a job, for editors."""
    print(json.dumps(Job.model_json_schema(), indent=2))
