"""The analyst's commands. Each imports what only it needs when it runs, which keeps the others quick to start."""

import signal
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mpc_service.cli.demo import INTRODUCTION, JOB, write_clinics
from mpc_service.cli.options import AsJson, Authority, Fingerprint, JobFile, Out, Token, Url, make_folder, show
from mpc_service.client import DEFAULT_URL, Client
from mpc_service.client.local_reading import LocalReading
from mpc_service.common.clock import SYSTEM_CLOCK
from mpc_service.common.installation import require_full_install
from mpc_service.common.process import printable
from mpc_service.common.reading.options import reads_files
from mpc_service.contract.errors import InputError, JobError, ServiceError
from mpc_service.contract.members import signing
from mpc_service.contract.validation.draft import Job
from mpc_service.contract.validation.study import Study, jobs_of, read_job_or_study

if TYPE_CHECKING:
    from mpc_service.local import LocalConsortium

app = typer.Typer(
    help="Train a model across organisations, without pooling their data.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Parties = Annotated[
    list[str] | None,
    typer.Option("--party", metavar="NAME=FILE", help="A party and its table, or a network that it keeps secret."),
]
PartyOptions = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME:OPTION=VALUE", help="A reading option for one party alone. Repeatable.", rich_help_panel="Reading"
    ),
]
Kept = Annotated[Path | None, typer.Option("--home", metavar="DIR", help="Keep the members' state and logs here.")]
Dealer = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="The party that deals, or none.", show_default="an outside dealer is started"),
]

_SHORT_EXPIRY = "--expiry=300"  # Not for a study, whose last analysis starts only when the others have ended.


@app.command()
def demo(as_json: AsJson = False, out: Out = None, dealer: Dealer = None) -> None:
    """Three clinics train a model on data that ships with scikit-learn."""
    require_full_install("`demo`")
    print(INTRODUCTION, file=sys.stderr)
    with tempfile.TemporaryDirectory(prefix="mpc-demo-") as folder:
        _run_locally(JOB, Path(), write_clinics(Path(folder)), None, as_json, out, LocalReading(), dealer)


@app.command()
@reads_files
def run(
    reading: dict[str, Any],
    job: JobFile,
    party: Parties = None,
    as_json: AsJson = False,
    out: Out = None,
    home: Kept = None,
    party_option: PartyOptions = None,
    dealer: Dealer = None,
) -> None:
    """Start a consortium on this machine, run one job or study, and stop."""
    require_full_install("`run`")
    parsed = read_job_or_study(job)
    stays_at_nodes = any(own.release != "analyst" or own.predicts for own in jobs_of(parsed))
    if stays_at_nodes and not home:
        raise JobError(("release", "the result would go to nodes that are then removed; keep them with --home DIR"))
    local_reading = LocalReading.from_command_line(reading, party_option or [])
    _run_locally(parsed, job.parent, _files(party or []), home, as_json, out, local_reading, dealer)


@app.command()
@reads_files
def up(
    reading: dict[str, Any],
    party: Parties = None,
    dataset: Annotated[str, typer.Option(help="The name that the files are offered under.")] = "data",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port for REST; 0 takes a free one.")] = 8000,
    unit: Annotated[str | None, typer.Option(metavar="COLUMN", help="The unit of private jobs, if not a row.")] = None,
    home: Kept = None,
    ask: Annotated[bool, typer.Option("--ask", help="Have each owner approve jobs, on a page of its own.")] = False,
    party_option: PartyOptions = None,
    dealer: Dealer = None,
) -> None:
    """Start a consortium on this machine, with its console, until Ctrl-C. Without --party, it is the demo's clinics."""
    require_full_install("`up`")
    from mpc_service.local import LocalConsortium

    _stop_on_signals()
    with tempfile.TemporaryDirectory(prefix="mpc-demo-") as folder:
        files = _files(party) if party else write_clinics(Path(folder))
        local_reading = LocalReading.from_command_line(reading, party_option or [])
        consortium = LocalConsortium(
            files, dataset, home, port, unit=unit, asks=ask, reading=local_reading, dealer=dealer
        )
        with consortium:
            consortium.print_review()
            _print_instructions(consortium, list(files), dataset)
            while True:
                SYSTEM_CLOCK.sleep(1)
                for name in consortium.revive():
                    print(f"{name} died, and was started again.", file=sys.stderr)


@app.command()
def submit(
    job: JobFile,
    token: Token,
    url: Url = DEFAULT_URL,
    ca: Authority = None,
    key: Annotated[Path | None, typer.Option(envvar="MPC_SERVICE_KEY", help="Sign with this, from `keygen`.")] = None,
    fingerprint: Fingerprint = None,
    as_json: AsJson = False,
    out: Out = None,
    mock: Annotated[bool, typer.Option("--mock", help="Run it on made-up tables here, and ask nobody.")] = False,
) -> None:
    """Send a job or a study to a running front end, follow it, and verify its result. Ctrl-C cancels it."""
    make_folder(out)
    client = Client(url, token, ca)
    signing_key = _read_key(key) if key else None
    if mock:
        _stop_on_signals()
        print("Running on MADE-UP tables on this machine. No party is asked.", file=sys.stderr)
        show(client.run_mock(job), as_json, out)
    else:
        show(client.run(job, key=signing_key, fingerprint=fingerprint), as_json, out)


@app.command()
def quote(job: JobFile, token: Token, url: Url = DEFAULT_URL, ca: Authority = None, as_json: AsJson = False) -> None:
    """Say what a job or a study would cost, without running it."""
    answer = Client(url, token, ca).quote(job)
    print(answer.model_dump_json(indent=2) if as_json else printable("\n".join(answer.lines)))


@app.command()
def keygen(file: Annotated[Path, typer.Argument(help="Where to keep the secret key.")]) -> None:
    """Make a key for signing jobs, and print its public part for the owners' policies."""
    key = signing.new_key()
    file.touch(0o600, exist_ok=False)
    file.write_bytes(key)
    print(signing.public_text(signing.load_key(key).public_key()))


def _run_locally(
    job: Job | Study,
    folder: Path,
    files: dict[str, Path],
    home: Path | None,
    as_json: bool,
    out: Path | None,
    reading: LocalReading,
    dealer: str | None,
) -> None:
    from mpc_service.client.local_members import ONE_TRY
    from mpc_service.local import LocalConsortium

    dataset, *others = dict.fromkeys(own.data.dataset for own in jobs_of(job))
    if others:
        raise JobError(
            ("data.dataset", "`run` offers each party's file as one data set; name the same in all analyses")
        )
    make_folder(out)
    make_folder(home)
    _stop_on_signals()
    started = list(files) if dealer else [*files, "the dealer"]
    print(f"Starting {', '.join(started)} and the front end.", file=sys.stderr)
    unit = job.privacy.unit if job.privacy else None
    options = ONE_TRY if isinstance(job, Study) else (*ONE_TRY, _SHORT_EXPIRY)
    consortium = LocalConsortium(
        files, dataset, home, options=options, unit=unit, reading=reading, stands_in=True, dealer=dealer
    )
    with consortium:
        consortium.print_review()
        client = consortium.client
        try:
            show(client.run(client.with_graph(job, folder)), as_json, out)
        except ServiceError as error:
            if not home and "log" in str(error).split():
                raise type(error)(f"{error} To keep the logs, run again with --home DIR.") from None
            raise


def _print_instructions(consortium: "LocalConsortium", parties: list[str], dataset: str) -> None:
    """Standard output gets only the lines that a shell can evaluate."""
    print(f"export MPC_SERVICE_URL={consortium.url}\nexport MPC_SERVICE_TOKEN={consortium.token}", flush=True)
    lines = [f"\n{', '.join(parties)} offer {dataset!r}. Open {consortium.url} and sign in with the token above."]
    for name, (url, password) in consortium.pages.items():
        lines.append(f"The page of {name} is at {url}, with the password {password}")
    lines.append("For `mpc-service submit JOB` or Python, paste the two lines into another shell. Ctrl-C stops.")
    print(*lines, sep="\n", file=sys.stderr)


def _read_key(path: Path) -> bytes:
    key = path.read_bytes()
    try:
        signing.load_key(key)
    except (ValueError, TypeError):
        raise InputError(f"{path} is not a signing key. Give the file that `mpc-service keygen` wrote.") from None
    return key


def _files(parties: list[str]) -> dict[str, Path]:
    files = {}
    for party in parties:
        name, _, file = party.partition("=")
        if not file or name in files:
            raise InputError(f"--party {party}: write NAME=FILE, with a different name for each party.")
        files[name] = Path(file).expanduser()
    return files


def _stop_on_signals() -> None:
    """Treat a request to end as Ctrl-C, so that the members are stopped and their folders removed."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number == signal.SIGINT or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
