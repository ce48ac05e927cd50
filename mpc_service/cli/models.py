"""`mpc-service models`: listing, showing, downloading and deleting stored models."""

from pathlib import Path
from typing import Annotated

import typer

from mpc_service.cli import options
from mpc_service.cli.options import Authority, Fingerprint, Token, Url
from mpc_service.client import DEFAULT_URL, Client
from mpc_service.common.process import printable
from mpc_service.contract.errors import InputError
from mpc_service.contract.kinds import kind_named
from mpc_service.contract.wire.views import StoredModel

app = typer.Typer(help="The models that jobs can name.", no_args_is_help=True)

ModelId = Annotated[str, typer.Argument(help="Its ID.")]


@app.command("list")
def list_models(token: Token, url: Url = DEFAULT_URL, ca: Authority = None) -> None:
    """List the models, and who holds each."""
    for model in Client(url, token, ca).models():
        print(_line(model))


@app.command()
def show(
    model: ModelId, token: Token, url: Url = DEFAULT_URL, ca: Authority = None, fingerprint: Fingerprint = None
) -> None:
    """Show who holds a model, and the result of the job that trained it."""
    client = Client(url, token, ca)
    found = next((stored for stored in client.models() if stored.id == model), None)
    if found is None:
        raise InputError(f"You have no model {model!r}. `mpc-service models list` shows yours.")
    print(_line(found))
    if found.job:
        options.show(client.finished(found.job, fingerprint), as_json=False)


@app.command()
def download(
    model: ModelId,
    token: Token,
    out: Annotated[Path | None, typer.Option(metavar="FILE", show_default="MODEL.onnx or MODEL.zip")] = None,
    url: Url = DEFAULT_URL,
    ca: Authority = None,
) -> None:
    """Write a released model as ONNX or as a zipped adapter, trusting the front end. `jobs download` verifies it."""
    client = Client(url, token, ca)
    is_adapter = any(stored.id == model and kind_named(stored.kind).is_pretrained for stored in client.models())
    content = client.adapter(model) if is_adapter else client.onnx(model)
    path = out or Path(f"{model}.zip" if is_adapter else f"{model}.onnx")
    path.write_bytes(content)
    print(f"Wrote {path}.")


@app.command()
def delete(model: ModelId, token: Token, url: Url = DEFAULT_URL, ca: Authority = None) -> None:
    """Remove a model from the front end, so that no new job can use it."""
    deleted = Client(url, token, ca).delete_model(model)
    print(f"Deleted {deleted.id}.")
    if deleted.holders:
        holders = ", ".join(deleted.holders)
        print(printable(f"To erase their parts, {holders} run `mpc-party models remove {deleted.id}`."))


def _line(model: StoredModel) -> str:
    state = f"secret at {', '.join(model.holders)}" if model.holders else "released"
    if model.lost:
        state += f", but lost at {', '.join(model.lost)}"
    return printable(f"{model.id}  {model.kind}  {state}")
