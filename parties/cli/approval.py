"""The commands with which an owner reviews requests and answers them."""

import threading
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import typer

from mpc_service.common.forks import ForkServer
from mpc_service.common.home import Home
from mpc_service.common.process import one_line
from mpc_service.contract.errors import InputError, ServiceError
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.wire.outcome import DryRun
from parties.cli.options import HOME, RequestId, operator, party
from parties.cli.results import result_lines
from parties.node.copies import released_result
from parties.node.describe import NO_DRY_RUN, Sections, describe_cost, describe_request
from parties.node.describe_study import describe_study, total_cost
from parties.node.policy import Policy, read_policy
from parties.node.record import record_of
from parties.node.requests import Request, Requests
from parties.node.studies import Studies
from parties.node.supervisor import Quote, Work, start_fork_server

app = typer.Typer()
jobs = typer.Typer(help="The jobs and studies that this node was asked to take part in.", no_args_is_help=True)
app.add_typer(jobs, name="jobs")


@jobs.command("list")
def list_jobs(
    pending: Annotated[bool, typer.Option("--pending", help="Only those that await an answer.")] = False,
    limit: Annotated[int, typer.Option(min=1, max=10_000)] = 50,
    home: Path = HOME,
) -> None:
    """List requests, the newest first. A study is one request."""
    node = _node(home)
    requests = Requests(node).newest(limit, pending)
    studies = Studies(node).newest(limit, pending)
    findings = Requests(node).findings(requests) | Studies(node).findings(studies)
    policy = read_policy(node)
    listed = [(own.received, own.job, own.state, own.parsed.job.title, own.parsed) for own in requests]
    listed += [(own.received, own.id, own.state, own.name, own.plan) for own in studies]
    for received, name, state, title, plan in sorted(listed, key=lambda item: -item[0])[:limit]:
        time = datetime.fromtimestamp(received, UTC)
        finding = f"  {findings[name].upper()}" if name in findings else ""
        print(f"{name}  {state:8}  {time:%Y-%m-%d %H:%M}  {one_line(title)}, {_who(plan, policy)}{finding}")
    if not listed:
        typer.echo("There are no such requests.", err=True)


@jobs.command()
def show(job: RequestId, home: Path = HOME) -> None:
    """Say what is unusual about a request, who asks, what is used, what is opened to whom, and at what cost."""
    node = _node(home)
    study = Studies(node).find(job) if Studies(node).has(job) else None
    if study:
        requests = study.costed if study.is_whole else []
        is_open_to_answer = study.state == "pending"
    else:
        requests = [Requests(node).find(job)]
        is_open_to_answer = requests[0].state == "pending" and not requests[0].parsed.study
    input_only = node.identity().member.input_only
    with start_fork_server(1, input_only) as forks:  # Before reading the table starts any thread.
        if study:
            description = describe_study(node, study)
            _print(description.sections)
            for analysis, sections in description.analyses:
                print(f"\nAnalysis {analysis.name}")
                _print(sections, indent="  ")
        else:
            _print(describe_request(node, requests[0]))
        if requests:
            print("\nCost of all the analyses" if study else "Cost", flush=True)
            runs = [] if input_only else [_dry_run(forks, node, request) for request in requests]
            print(f"  {describe_cost(total_cost(runs)) if runs else NO_DRY_RUN}")
    if is_open_to_answer:
        print(f"\nAnswer with `mpc-party approve {job}` or `mpc-party reject {job} --reason TEXT`.")


@jobs.command()
def result(job: RequestId, home: Path = HOME) -> None:
    """Show in plain tables what left this node for a job, or for each analysis of a study."""
    node = party(home)
    requests = Studies(node).find(job).requests if Studies(node).has(job) else [Requests(node).find(job)]
    released = [request for request in requests if request.receipt]
    if not released:
        raise InputError(f"No result of {job} has left this node. `mpc-party jobs list` shows its state.")
    print("\n\n".join("\n".join(result_lines(request, released_result(node, request))) for request in released))


@jobs.command()
def record(job: RequestId, home: Path = HOME) -> None:
    """Print the record of a study or a job: its purpose, columns, rows, recipients, approvers and allowance."""
    _print(record_of(party(home), job))


@jobs.command("withdraw-allowance")
def withdraw_allowance(
    study: Annotated[str, typer.Argument(help="The study's ID, from `jobs list`.")], home: Path = HOME
) -> None:
    """End a study's allowance. What it has approved and has not yet been released is rejected."""
    Studies(party(home)).withdraw_allowance(study, operator())
    print(f"Withdrew the allowance for {study}.")


@app.command()
def approve(
    job: RequestId,
    exception: Annotated[
        str, typer.Option(metavar="REASON", help="Allow a job that does not fit the budget's terms.")
    ] = "",
    allow: Annotated[
        int | None, typer.Option(metavar="N", help="Let a study's signer add this many analyses on its columns.")
    ] = None,
    until: Annotated[
        datetime | None, typer.Option(metavar="DATE", formats=["%Y-%m-%d"], help="The last day for that, in UTC.")
    ] = None,
    home: Path = HOME,
) -> None:
    """Let this job or study, exactly as `jobs show` gives it, run once on the data as it is now."""
    node = _node(home)
    studies = Studies(node)
    requests = Requests(node)
    if studies.has(job):
        studies.approve(job, operator(), exception, allow, until.date() if until else None)
        study = studies.find(job)
        approved = [own.name for own in study.analyses if own.request and own.request.verdict == "approved"]
        print(f"Approved {job}: {', '.join(approved)}.")
        if study.allowance:
            print(study.allowance.description)
        findings = list(studies.findings([study]).values())
    else:
        requests.find(job)
        if allow is not None or until:
            raise InputError(f"{job} is a single job, which has no allowance. Leave out --allow and --until.")
        requests.approve(job, operator(), exception)
        print(f"Approved {job}.")
        findings = [f"the job {finding}" for finding in requests.findings([requests.find(job)]).values()]
    for finding in findings:
        typer.echo(f"Warning: {finding}. `mpc-party jobs show {job}` has the details.", err=True)


@app.command()
def reject(
    job: RequestId, reason: Annotated[str, typer.Option(help="The analyst will read this.")], home: Path = HOME
) -> None:
    """Refuse a job, a study or one analysis, or take back its approval before its result is opened."""
    node = _node(home)
    if Studies(node).has(job):
        Studies(node).reject(job, reason, operator())
    else:
        Requests(node).reject(job, reason, operator())
    print(f"Rejected {job}.")


def _node(home: Path) -> Home:
    Home(home).card()  # Raises unless this is a member's folder.
    return Home(home)


def _who(plan: Plan, policy: Policy) -> str:
    signer = policy.signer(plan)
    return f"signed by {signer}" if signer else f"said to be for {plan.requester}"


def _print(sections: Sections, indent: str = "") -> None:
    for heading, lines in sections:
        print(indent + heading, *lines, sep=f"\n{indent}  ")


def _dry_run(forks: ForkServer, node: Home, request: Request) -> DryRun:
    finished = threading.Event()
    work = Work(forks, node, Quote(request.job, request.plan), finished)
    finished.wait()
    if not work.outcome or not work.outcome.dry_run:
        raise ServiceError(f"The dry run of {request.job} failed. This node may have too little memory for the job.")
    return work.outcome.dry_run
