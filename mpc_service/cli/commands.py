"""The commands. Each imports what only it needs when it runs, which keeps the others quick to start."""

import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated

import typer

from mpc_service.cli import display
from mpc_service.client import Client
from mpc_service.contract import limits
from mpc_service.contract.errors import InputError, JobError, ServiceError
from mpc_service.contract.identity import Home
from mpc_service.contract.job import Job
from mpc_service.contract.parsing import parse_job
from mpc_service.contract.process import Lifeline, exit_when_closed, start_logging
from mpc_service.local import LocalConsortium

app = typer.Typer(
    help="Train a model across organisations, without pooling their data.", no_args_is_help=True, add_completion=False
)

JobFile = Annotated[Path, typer.Argument(metavar="JOB", help="A job, in YAML or JSON.")]
Parties = Annotated[list[str] | None, typer.Option("--party", metavar="NAME=FILE", help="A party and its file.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result alone, as JSON.")]
Out = Annotated[Path | None, typer.Option(metavar="DIR", help="Write result.json and model.onnx here.")]
Kept = Annotated[Path | None, typer.Option("--home", metavar="DIR", help="Keep the members' state and logs here.")]
FrontEndHome = Annotated[Path, typer.Option("--home", envvar="MPC_SERVICE_HOME", help="The front end's folder.")]
Port = Annotated[int, typer.Option(min=1, max=65534, help="The port for REST, on loopback.")]

_DEFAULT_HOME = Path("mpc-service-home")


@app.command()
def demo(as_json: AsJson = False, out: Out = None) -> None:
    """Three clinics train a model on data that ships with scikit-learn."""
    from mpc_service.cli.demo import INTRODUCTION, JOB, write_clinics

    print(INTRODUCTION, file=sys.stderr)
    with tempfile.TemporaryDirectory(prefix="mpc-demo-") as folder:
        _run_locally(JOB, write_clinics(Path(folder)), None, as_json, out)


@app.command()
def run(job: JobFile, party: Parties = None, as_json: AsJson = False, out: Out = None, home: Kept = None) -> None:
    """Start a consortium on this machine, run one job, and stop."""
    parsed = _read_job(job)
    if parsed.release != "analyst" and not home:
        raise JobError(("release", "the result would go to nodes that are then removed; keep them with --home DIR"))
    _run_locally(parsed, _files(party or []), home, as_json, out)


@app.command()
def up(
    party: Parties = None,
    dataset: Annotated[str, typer.Option(help="The name that the files are offered under.")] = "data",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port for REST; 0 takes a free one.")] = 8000,
    home: Kept = None,
) -> None:
    """Start a consortium on this machine and serve REST until Ctrl-C. Without --party, it is the demo's clinics."""
    from mpc_service.cli.demo import write_clinics

    _stop_on_signals()
    with tempfile.TemporaryDirectory(prefix="mpc-demo-") as folder:
        files = _files(party) if party else write_clinics(Path(folder))
        with LocalConsortium(files, dataset, home, port) as consortium:
            print(f"export MPC_SERVICE_URL={consortium.url}\nexport MPC_SERVICE_TOKEN={consortium.token}", flush=True)
            print(
                f"{', '.join(files)} offer {dataset!r}. The API is described at {consortium.url}/docs.", file=sys.stderr
            )
            print(
                "Paste the two lines into another shell, and `mpc-service submit JOB`. Ctrl-C stops.", file=sys.stderr
            )
            while True:
                time.sleep(1)
                for name in consortium.revive():
                    print(f"{name} died, and was started again.", file=sys.stderr)


@app.command()
def serve(home: FrontEndHome = _DEFAULT_HOME, port: Port = 8000, lifeline: Lifeline = False) -> None:
    """Run the front end alone, for the nodes in its roster."""
    from mpc_service.frontend import server

    start_logging()
    if lifeline:
        exit_when_closed(0)
    server.serve(Home(home), port)


@app.command()
def token(
    name: Annotated[str, typer.Argument(help="Who it is for.")] = "analyst", home: FrontEndHome = _DEFAULT_HOME
) -> None:
    """Print a new bearer token for the front end. It cannot be shown again."""
    from mpc_service.frontend.database import open_database
    from mpc_service.frontend.tokens import issue_token

    with open_database(Home(home)).begin() as session:
        issued = issue_token(session, name)
    print(issued)


@app.command()
def submit(
    job: JobFile,
    token: Annotated[str, typer.Option(envvar="MPC_SERVICE_TOKEN", help="From `up` or `token`.")],
    url: Annotated[str, typer.Option(envvar="MPC_SERVICE_URL")] = "http://127.0.0.1:8000",
    as_json: AsJson = False,
    out: Out = None,
) -> None:
    """Send a job to a running front end and follow it. Ctrl-C cancels the job."""
    parsed = _read_job(job)
    _make_folder(out)
    _complete(Client(url, token), parsed, as_json, out)


def _run_locally(job: Job, files: dict[str, Path], home: Path | None, as_json: bool, out: Path | None) -> None:
    _make_folder(out)
    _make_folder(home)
    _stop_on_signals()
    print(f"Starting {', '.join(files)}, the dealer and the front end.", file=sys.stderr)
    with LocalConsortium(files, job.data.dataset, home) as consortium:
        try:
            _complete(consortium.client, job, as_json, out)
        except ServiceError as error:
            if not home and "log" in str(error).split():
                raise type(error)(f"{error} To keep the logs, run again with --home DIR.") from None
            raise


def _complete(client: Client, job: Job, as_json: bool, out: Path | None) -> None:
    job_id = client.submit(job).id
    try:
        status = display.show_progress(client.follow(job_id))
    except KeyboardInterrupt:
        client.cancel(job_id)
        raise
    if status.error:
        raise (InputError if status.error.kind == "input" else ServiceError)(status.error.message)
    if status.state != "succeeded":
        raise ServiceError(f"The job was {status.state}.")
    result = client.result(job_id)
    if as_json:
        print(result.model_dump_json(indent=2))
    else:
        display.show_result(result)
    if out:
        (out / "result.json").write_text(result.model_dump_json(indent=2) + "\n", encoding="utf-8")
        if result.model:
            (out / "model.onnx").write_bytes(client.onnx(result.model.id))


def _read_job(path: Path) -> Job:
    try:
        with path.open("rb") as file:
            return parse_job(file.read(limits.JOB_BYTES + 1), is_json=path.suffix.lower() == ".json")
    except OSError as error:
        raise InputError(f"Cannot read the job {path}: {error.strerror}. Check its path.") from None


def _files(parties: list[str]) -> dict[str, Path]:
    files = {}
    for party in parties:
        name, _, file = party.partition("=")
        if not file or name in files:
            raise InputError(f"--party {party}: write NAME=FILE, with a different name for each party.")
        files[name] = Path(file).expanduser()
    return files


def _make_folder(path: Path | None) -> None:
    try:
        if path:
            path.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        raise InputError(f"Cannot write in the folder {path}: {error.strerror}. Name another.") from None


def _stop_on_signals() -> None:
    """Being told to end is treated as Ctrl-C is, so the members are stopped and their folders removed."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number == signal.SIGINT or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
