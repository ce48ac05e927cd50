"""The commands with which an owner reviews requests and answers them."""

import threading
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import typer

from mpc_service.common.home import Home
from mpc_service.contract.errors import ServiceError
from parties.cli.options import HOME, JobId, operator
from parties.node.describe import describe_cost, describe_request
from parties.node.policy import read_policy
from parties.node.requests import Requests
from parties.node.supervisor import Quote, Work, start_fork_server

app = typer.Typer()
jobs = typer.Typer(help="The jobs that this node was asked to take part in.", no_args_is_help=True)
app.add_typer(jobs, name="jobs")


@jobs.command("list")
def list_jobs(
    pending: Annotated[bool, typer.Option("--pending", help="Only those that await an answer.")] = False,
    limit: Annotated[int, typer.Option(min=1, max=10_000)] = 50,
    home: Path = HOME,
) -> None:
    """List requests, the newest first."""
    requests = _requests(home).newest(limit, pending)
    findings = _requests(home).findings(requests)
    policy = read_policy(Home(home))
    for request in requests:
        plan = request.parsed
        received = datetime.fromtimestamp(request.received, UTC)
        signer = policy.signer(plan)
        who = f"signed by {signer}" if signer else f"said to be for {plan.requester}"
        finding = f"  {findings[request.job].upper()}" if request.job in findings else ""
        print(f"{request.job}  {request.state:8}  {received:%Y-%m-%d %H:%M}  {plan.job.title}, {who}{finding}")
    if not requests:
        typer.echo("There are no such requests.", err=True)


@jobs.command()
def show(job: JobId, home: Path = HOME) -> None:
    """Say what is unusual about a request, who asks, what is used, what is opened to whom, and at what cost."""
    request = _requests(home).find(job)
    with start_fork_server(threads=1) as forks:  # Before reading the table starts any thread.
        for heading, lines in describe_request(Home(home), request):
            print(heading, *lines, sep="\n  ")
        print("Cost", flush=True)
        finished = threading.Event()
        work = Work(forks, Home(home), Quote(job, request.plan), finished)
        finished.wait()
    if not work.outcome or not work.outcome.dry_run:
        raise ServiceError("The dry run failed. This node may have too little memory for the job.")
    print(f"  {describe_cost(work.outcome.dry_run)}")
    if request.state == "pending":
        print(f"\nAnswer with `mpc-party approve {job}` or `mpc-party reject {job} --reason TEXT`.")


@app.command()
def approve(
    job: JobId,
    exception: Annotated[
        str, typer.Option(metavar="REASON", help="Allow a job that does not fit the budget's terms.")
    ] = "",
    home: Path = HOME,
) -> None:
    """Let this job, exactly as `jobs show` gives it, run once on the data as it is now."""
    requests = _requests(home)
    requests.approve(job, operator(), exception)
    print(f"Approved {job}.")
    for finding in requests.findings([requests.find(job)]).values():
        typer.echo(f"Warning: the job {finding}. `mpc-party jobs show {job}` has the details.", err=True)


@app.command()
def reject(
    job: JobId, reason: Annotated[str, typer.Option(help="The analyst will read this.")], home: Path = HOME
) -> None:
    """Refuse a job, or take back its approval before its result is opened."""
    _requests(home).reject(job, reason, operator())
    print(f"Rejected {job}.")


def _requests(home: Path) -> Requests:
    Home(home).card()  # Raises unless this is a member's folder.
    return Requests(Home(home))
