"""The commands that set a node up, run it and check it, and the application that joins all the others."""

import contextlib
import json
import logging
import threading
from pathlib import Path
from typing import Annotated, Literal

import typer

from mpc_service.common import enrolment
from mpc_service.common.clock import SYSTEM_CLOCK, Clock
from mpc_service.common.dealer_watch import DealerWatch
from mpc_service.common.devices import CPU, gpu_index
from mpc_service.common.home import Home
from mpc_service.common.installation import require_full_install
from mpc_service.common.member_commands import Listen, add_member_commands
from mpc_service.common.process import Lifeline, exit_when_closed, one_line, start_logging
from mpc_service.common.resources import usable_cores
from mpc_service.contract import limits
from mpc_service.contract.errors import InputError, ServiceError, required
from mpc_service.contract.job.declarations import EmbeddedFeature
from mpc_service.contract.job.encoders import ENCODERS
from mpc_service.contract.kinds.language import LanguageModel
from mpc_service.contract.members.entries import Event
from mpc_service.contract.members.roster import split_address
from mpc_service.contract.wire.proxies import PROXY_VARIABLE, use_proxy
from mpc_service.contract.wire.relay import start_relay
from parties.cli import accounts, approval, attest, audit, budget, data, endpoints, models
from parties.cli import log as log_commands
from parties.cli.options import HOME, Device, Jobs, Memory, Threads, Workers, memory_bytes, operator, party
from parties.node import log
from parties.node.daemon import Daemon
from parties.node.doctor import examine
from parties.node.requests import Requests
from parties.node.supervisor import check_device, check_ray, start_fork_server
from parties.page.login import set_password

_log = logging.getLogger(__name__)

RayAddress = Annotated[
    str | None,
    typer.Option(metavar="ADDRESS", help="Run the further workers on this member's own Ray cluster, at HOST:PORT."),
]
ProxyUrl = Annotated[
    str | None,
    typer.Option(
        metavar="URL", envvar=PROXY_VARIABLE, help="An HTTP proxy to connect through: http://USER:PASSWORD@HOST:PORT."
    ),
]

app = typer.Typer(
    help="Run one organisation's node, the dealer or the relay.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"obj": SYSTEM_CLOCK},  # Unless `main` is given another clock.
)


@app.command()
def init(
    name: Annotated[str, typer.Argument(help="What the other members call this node.")],
    address: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Where the others reach it. Leave out if none can.")
    ] = None,
    role: Literal["party", "dealer", "relay"] = "party",
    home: Path = HOME,
    input_only: Annotated[
        bool, typer.Option("--input-only", help="Never hold shares or deal. That needs no address and little memory.")
    ] = False,
) -> None:
    """Make this node's key, which never leaves it, and its public card."""
    print(enrolment.initialise(Home(home), name, role, address, input_only))


@app.command()
def serve(
    context: typer.Context,
    listen: Listen = None,
    threads: Threads = None,
    workers: Workers = 1,
    ray: RayAddress = None,
    memory: Memory = None,
    jobs: Jobs = limits.DEFAULT_JOBS,
    proxy: ProxyUrl = None,
    home: Path = HOME,
    lifeline: Lifeline = False,
    page: Annotated[
        int | None, typer.Option(min=1, max=65535, metavar="PORT", help="Serve the owner's page here, on loopback.")
    ] = None,
    stand_in: Annotated[
        bool, typer.Option(hidden=True, help="Under `auto_approve: all`, approve a study whose rows differ by a few.")
    ] = False,
    device: Device = CPU,
) -> None:
    """Take part in the consortium until stopped."""
    start_logging()
    use_proxy(proxy)
    clock: Clock = context.obj
    node_home = Home(home)
    node_home.roster()  # Raises before anything starts, unless a roster has been accepted.
    uses_gpu = gpu_index(device) is not None
    if uses_gpu:
        party(home)  # Raises at the dealer and the relay, which have no rows to work on.
    if ray is not None:
        if workers == 1 or node_home.card().role == "relay":
            raise InputError(
                "--ray runs the workers of a party or a dealer beyond the first. Give --workers 2 or more."
            )
        split_address(ray)  # Ray would take some other words to mean a new cluster, or any that it finds.
    threads = threads or usable_cores()
    with contextlib.ExitStack() as stack:
        member = node_home.identity().member
        if member.role != "relay" and not member.input_only:
            require_full_install("A party that computes")
        forks = None
        if member.role != "relay":
            forks = stack.enter_context(start_fork_server(threads, member.input_only, device, workers, ray))
        if lifeline:
            exit_when_closed(0)
        stack.enter_context(node_home.lock())
        if uses_gpu:
            check_device(required(forks), device)
        if ray:
            check_ray(required(forks), ray, member.name)
        if page:
            party(home)  # Raises at the dealer and the relay, which have no owner's page.
        if page and forks:
            from parties.page.server import serve_page

            url = serve_page(node_home, forks, page, clock)
            _log.info(f"The owner's page is at {url}.")
        if forks:
            Daemon(forks, node_home, listen, memory_bytes(memory), clock, stand_in, jobs).run()
        else:
            address = listen or required(member.address)
            members = DealerWatch(node_home, clock)
            server = start_relay(members, address)
            threading.Thread(target=members.run, daemon=True).start()
            _log.info("Relaying.", extra={"address": address})
            server.wait_for_termination()


@app.command()
def password(generate: accounts.Generate = False, home: Path = HOME) -> None:
    """Set the password of the account `owner` on the page that `serve --page` serves, and end its sessions.

    That account signs in without a name. `accounts` gives each person one of their own.
    """
    node_home = party(home)
    chosen = accounts.choose_password(generate)
    set_password(node_home, chosen, operator())
    print(chosen if generate else "The password is set.")


@app.command()
def doctor(home: Path = HOME, proxy: ProxyUrl = None) -> None:
    """Check certificates, clocks, versions and links, and say how to fix what is wrong."""
    use_proxy(proxy)
    problems = 0
    for finding in examine(Home(home)):
        print(f"{finding.level:8} {finding.subject}: {one_line(finding.text)}", flush=True)
        if finding.level == "problem":
            problems += 1
    if problems:
        noun = "problem" if problems == 1 else "problems"
        raise ServiceError(f"Found {problems} {noun}. Each line above says how to fix it.")


@app.command()
def encoder(
    name: Annotated[str, typer.Argument(help=f"One of {', '.join(ENCODERS)}, or a folder under MPC_ENCODERS.")],
    image: Annotated[bool, typer.Option("--image", help="The folder's model is for images.")] = False,
    proxy: ProxyUrl = None,
) -> None:
    """Fetch and check an encoder ahead of a job, and print it as a job's feature."""
    from mpc_service.common.encoders.embedder import Embedder

    use_proxy(proxy)
    medium: Literal["text", "image"] = "image" if image else "text"
    known = ENCODERS.get(name)
    if known:
        medium = known.medium
    feature = EmbeddedFeature.model_construct(type=medium, encoder=name, digest=known.digest if known else None)
    embedder = Embedder(feature)
    print(f"{{type: {medium}, encoder: {name}, digest: '{embedder.digest}', width: {embedder.width}}}")


@app.command()
def base_model(
    name: Annotated[str, typer.Argument(help="Its name on the hub, a folder under MPC_MODELS, or a full path.")],
    proxy: ProxyUrl = None,
) -> None:
    """Fetch and check a public language model ahead of a job, and print it as a job's model."""
    from mpc_service.common.language.files import locate, pin_of

    use_proxy(proxy)
    print(json.dumps({"kind": LanguageModel.name, "base": name, "pin": pin_of(name, locate(name)).model_dump()}))


def _log_member_event(home: Home, event: Event) -> None:
    """Log that the node has accepted a roster, or has been restored from a backup."""
    if event == "restored":  # Approvals in the backup may have been used since.
        Requests(home).close_all("its node was restored from a backup; submit the job again")
        log.record(home, event)
        if home.card().role == "party":
            print("No private job runs until you have checked `mpc-party budget` and run `mpc-party budget confirm`.")
    else:
        log.record(home, event, fingerprint=home.roster().fingerprint, roster=home.roster().model_dump_json())


app.add_typer(data.app, name="data")
app.add_typer(models.app, name="models")
app.add_typer(endpoints.app, name="endpoints")
app.add_typer(budget.app, name="budget")
app.add_typer(accounts.app, name="accounts")
app.add_typer(approval.app)
app.add_typer(audit.app)
app.add_typer(attest.app, name="attest")
app.add_typer(log_commands.app, name="log")
add_member_commands(app, HOME, _log_member_event)
