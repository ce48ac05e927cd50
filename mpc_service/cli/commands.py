"""The analyst's commands. Each imports what only it needs when it runs, which keeps the others quick to start."""

import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated

import typer

from mpc_service.cli import display
from mpc_service.client import Client
from mpc_service.contract import limits, receipts, signing
from mpc_service.contract.errors import InputError, JobError, ServiceError
from mpc_service.contract.job import Job
from mpc_service.contract.parsing import Written, parse
from mpc_service.local import LocalConsortium

app = typer.Typer(
    help="Train a model across organisations, without pooling their data.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

JobFile = Annotated[Path, typer.Argument(metavar="JOB", help="A job, in YAML or JSON.")]
Parties = Annotated[
    list[str] | None,
    typer.Option("--party", metavar="NAME=FILE", help="A party and its table, or a network that it keeps secret."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result alone, as JSON.")]
Out = Annotated[Path | None, typer.Option(metavar="DIR", help="Write result.json and model.onnx here.")]
Kept = Annotated[Path | None, typer.Option("--home", metavar="DIR", help="Keep the members' state and logs here.")]
Token = Annotated[str, typer.Option(envvar="MPC_SERVICE_TOKEN", help="From `up` or `token`.")]
Url = Annotated[str, typer.Option(envvar="MPC_SERVICE_URL")]
Authority = Annotated[Path | None, typer.Option(envvar="MPC_SERVICE_CA", help="The front end's certificate.pem.")]
Fingerprint = Annotated[
    str | None, typer.Option(envvar="MPC_SERVICE_FINGERPRINT", help="The roster's, as a party has told it to you.")
]

DEFAULT_URL = "http://127.0.0.1:8000"
_ONE_TRY = ("--attempts=1", "--patience=60", "--expiry=300")  # Under `run`, nobody starts a dead member again.


@app.command()
def demo(as_json: AsJson = False, out: Out = None) -> None:
    """Three clinics train a model on data that ships with scikit-learn."""
    from mpc_service.cli.demo import INTRODUCTION, JOB, write_clinics

    print(INTRODUCTION, file=sys.stderr)
    with tempfile.TemporaryDirectory(prefix="mpc-demo-") as folder:
        _run_locally(JOB, Path(), write_clinics(Path(folder)), None, as_json, out)


@app.command()
def run(job: JobFile, party: Parties = None, as_json: AsJson = False, out: Out = None, home: Kept = None) -> None:
    """Start a consortium on this machine, run one job, and stop."""
    parsed = read_given(job, Job)
    if (parsed.release != "analyst" or parsed.task == "predict") and not home:
        raise JobError(("release", "the result would go to nodes that are then removed; keep them with --home DIR"))
    _run_locally(parsed, job.parent, _files(party or []), home, as_json, out)


@app.command()
def up(
    party: Parties = None,
    dataset: Annotated[str, typer.Option(help="The name that the files are offered under.")] = "data",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port for REST; 0 takes a free one.")] = 8000,
    unit: Annotated[str | None, typer.Option(metavar="COLUMN", help="The unit of private jobs, if not a row.")] = None,
    home: Kept = None,
) -> None:
    """Start a consortium on this machine and serve REST until Ctrl-C. Without --party, it is the demo's clinics."""
    from mpc_service.cli.demo import write_clinics

    _stop_on_signals()
    with tempfile.TemporaryDirectory(prefix="mpc-demo-") as folder:
        files = _files(party) if party else write_clinics(Path(folder))
        with LocalConsortium(files, dataset, home, port, unit=unit) as consortium:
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
def submit(
    job: JobFile,
    token: Token,
    url: Url = DEFAULT_URL,
    ca: Authority = None,
    key: Annotated[Path | None, typer.Option(envvar="MPC_SERVICE_KEY", help="Sign with this, from `keygen`.")] = None,
    fingerprint: Fingerprint = None,
    as_json: AsJson = False,
    out: Out = None,
) -> None:
    """Send a job to a running front end, follow it, and verify its result. Ctrl-C cancels the job."""
    parsed = read_given(job, Job)
    make_folder(out)
    client = Client(url, token, ca)
    _complete(client, client.with_graph(parsed, job.parent), as_json, out, _read_key(key) if key else None, fingerprint)


@app.command()
def quote(job: JobFile, token: Token, url: Url = DEFAULT_URL, ca: Authority = None, as_json: AsJson = False) -> None:
    """Say what a job would cost, without running it."""
    client = Client(url, token, ca)
    answer = client.quote(client.with_graph(read_given(job, Job), job.parent))
    print(answer.model_dump_json(indent=2) if as_json else display.describe_quote(answer))


@app.command()
def verify(result: Annotated[Path, typer.Argument(help="A result.json.")], fingerprint: Fingerprint = None) -> None:
    """Check offline that a result, and the model.onnx beside it, are what the parties computed."""
    plan, signed, onnx = receipts.verify(result.read_bytes(), fingerprint)
    model = result.with_name("model.onnx")
    if onnx and model.exists() and model.read_bytes() != onnx:
        raise receipts.VerificationError(f"{model} is not the model that the parties' shares give")
    print(
        f"{plan.id} is as {', '.join(plan.parties)} signed it{', and so is its model' * bool(onnx and model.exists())}."
    )
    if fingerprint is None:
        print(f"That holds if your roster has the fingerprint {signed.roster.fingerprint}. --fingerprint checks it.")


@app.command()
def keygen(file: Annotated[Path, typer.Argument(help="Where to keep the secret key.")]) -> None:
    """Make a key for signing jobs, and print its public part for the owners' policies."""
    key = signing.new_key()
    file.touch(0o600, exist_ok=False)
    file.write_bytes(key)
    print(signing.public_text(signing.load_key(key).public_key()))


def _run_locally(
    job: Job, folder: Path, files: dict[str, Path], home: Path | None, as_json: bool, out: Path | None
) -> None:
    make_folder(out)
    make_folder(home)
    _stop_on_signals()
    print(f"Starting {', '.join(files)}, the dealer and the front end.", file=sys.stderr)
    with LocalConsortium(
        files, job.data.dataset, home, options=_ONE_TRY, unit=job.privacy.unit if job.privacy else None
    ) as consortium:
        try:
            _complete(consortium.client, consortium.client.with_graph(job, folder), as_json, out)
        except ServiceError as error:
            if not home and "log" in str(error).split():
                raise type(error)(f"{error} To keep the logs, run again with --home DIR.") from None
            raise


def _complete(
    client: Client, job: Job, as_json: bool, out: Path | None, key: bytes | None = None, fingerprint: str | None = None
) -> None:
    job_id = client.submit(job, key).id
    try:
        status = display.show_progress(client.follow(job_id))
    except KeyboardInterrupt:
        client.cancel(job_id)
        raise
    if status.error:
        raise (InputError if status.error.kind == "input" else ServiceError)(status.error.message)
    if status.state != "succeeded":
        raise ServiceError(f"The job was {status.state}.")
    result, onnx = client.verified_result(job_id, job, fingerprint)
    if as_json:
        print(result.model_dump_json(indent=2))
    else:
        display.show_result(result)
    if out:
        (out / "result.json").write_text(result.model_dump_json(indent=2) + "\n", encoding="utf-8")
        if onnx:
            (out / "model.onnx").write_bytes(onnx)


def read_given(path: Path, kind: type[Written]) -> Written:
    try:
        with path.open("rb") as file:
            return parse(kind, file.read(limits.JOB_BYTES + 1), is_json=path.suffix.lower() == ".json")
    except OSError as error:
        raise InputError(f"Cannot read the {kind.__name__.lower()} {path}: {error.strerror}. Check its path.") from None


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


def make_folder(path: Path | None) -> None:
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
