"""The analyst's stored models."""

from typing import Annotated

import typer

from mpc_service.cli.commands import DEFAULT_URL, Authority, Token, Url
from mpc_service.client import Client
from mpc_service.contract.process import printable

app = typer.Typer(help="The models that jobs can name.", no_args_is_help=True)


@app.command("list")
def list_models(token: Token, url: Url = DEFAULT_URL, ca: Authority = None) -> None:
    """List them, and who holds each."""
    for model in Client(url, token, ca).models():
        state = f"secret at {', '.join(model.holders)}" if model.holders else "released"
        print(
            printable(f"{model.id}  {model.kind}  {state}{', but lost at ' * bool(model.lost)}{', '.join(model.lost)}")
        )


@app.command()
def delete(
    model: Annotated[str, typer.Argument(help="Its ID.")], token: Token, url: Url = DEFAULT_URL, ca: Authority = None
) -> None:
    """Remove a model from the front end, so that no new job can use it."""
    deleted = Client(url, token, ca).delete_model(model)
    print(f"Deleted {deleted.id}.")
    if deleted.holders:
        print(
            printable(f"To erase their parts, {', '.join(deleted.holders)} run `mpc-party models remove {deleted.id}`.")
        )
