"""The commands that offer, list and erase the models that a party holds."""

import re
import secrets
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from mpc_service.contract import limits
from mpc_service.contract.errors import InputError
from mpc_service.contract.job.data_section import Data
from mpc_service.contract.job.parsing import parse
from mpc_service.contract.kinds import model_shape
from mpc_service.contract.kinds.onnx import ImportedNetwork
from mpc_service.contract.members.roster import NAME_PATTERN
from mpc_service.contract.models.cards import HOLDINGS
from mpc_service.contract.validation.draft import Model
from parties.cli.endpoints import print_closed
from parties.cli.options import HOME, operator, party
from parties.node import log, queries
from parties.node.database import transaction
from parties.node.models import HeldModel, Models
from parties.node.policy import read_policy

app = typer.Typer(help="The models that this party holds, whole or as shares, or guards.", no_args_is_help=True)


@app.command()
def add(
    file: Annotated[Path, typer.Argument(help="An ONNX file with its weights.")],
    name: Annotated[str | None, typer.Option(help="Jobs name it PARTY.NAME.", show_default="the file's")] = None,
    columns: Annotated[
        Path | None,
        typer.Option(help="Its features and label, as in a job's data.", show_default="NAME.yaml beside it"),
    ] = None,
    trainable: Annotated[
        bool, typer.Option("--trainable", help="Let jobs train on from it, which can show it.")
    ] = False,
    replace: Annotated[bool, typer.Option("--replace", help="Take the place of a model of that name.")] = False,
    home: Path = HOME,
) -> None:
    """Offer a network for others' rows. They see its layers and its columns, and never its weights."""
    from mpc_service.contract.models.onnx.graphs import read_graph  # Importing onnx would double every command's start.
    from mpc_service.contract.validation.imported_models import import_network

    party_home = party(home)
    columns = columns or file.with_suffix(".yaml")
    name = name or file.stem
    models = Models(party_home)
    model_id = f"{party_home.card().name}.{name}"
    if not re.fullmatch(NAME_PATTERN, model_id) or "." in name:
        raise InputError("A model's name takes a few letters, digits, dashes and underscores. Give one with --name.")
    if model_id in models.ids() and not replace:
        raise InputError(f"This party already has {model_id}. Give another --name, or add --replace.")
    chain = read_graph(_read(file, limits.GRAPH_BYTES))
    if not chain.has_weights:
        raise InputError(f"{file} has no weights. Export it with them.")
    is_json = columns.suffix.lower() == ".json"
    data = parse(Data, _read(columns, limits.JOB_BYTES), is_json, max_written=limits.JOB_VALUES)
    card, words = import_network(chain, data, Model(kind=ImportedNetwork.name, id=model_id), model_id)
    # The card is published, so its digest is random and not a hash of the secret weights.
    card = card.model_copy(update={"holders": [party_home.card().name], "digest": secrets.token_hex(16)})
    if len(HOLDINGS.dump_json(models.holdings() | {model_id: card})) > limits.HOLDINGS_BYTES:
        raise InputError(f"Its models' descriptions would pass {limits.HOLDINGS_BYTES:,} bytes. Remove some.")
    if model_id in models.ids():
        print_closed(party_home, models.remove(model_id, operator()))
    log.record(party_home, "published", model=model_id, card=card.model_dump_json(exclude_defaults=True))
    models.keep(HeldModel(card, np.frombuffer(words, "<i8"), trainable))
    if read_policy(party_home).query_cap(model_id) is None:
        print("Enough predictions or evaluations can copy a model. `queries` in policy.yaml caps them.")
    print(f"Offered as {model_id}, with {model_shape(card).parameters:,} secret weights.")


@app.command("list")
def list_models(home: Path = HOME) -> None:
    """List them, with the rows that each has scored."""
    party_home = party(home)
    models = Models(party_home)
    policy = read_policy(party_home)
    with transaction(party_home, writes=False) as database:
        for model in models.ids():
            held = models.read(model)
            what = f"{held.card.settings.kind}, held by {', '.join(held.card.holders)}" if held else "damaged"
            if held and held.card.guardians:
                what += f", guarded by {', '.join(held.card.guardians)}"
            line = f"{model}  {what}  {queries.used(database, model):,} queries"
            cap = policy.query_cap(model)
            if cap is not None:
                line += f" of {cap:,}"
            print(line)


@app.command()
def remove(model: Annotated[str, typer.Argument(help="Its ID.")], home: Path = HOME) -> None:
    """Erase this party's copy, shares or card. Without that, no job can use or release the model."""
    print_closed(party(home), Models(party(home)).remove(model, operator()))
    print(f"Removed {model}.")


def _read(path: Path, limit: int) -> bytes:
    """Read at most one byte more than the limit, which is enough for the parser to refuse a longer file."""
    try:
        with path.open("rb") as file:
            return file.read(limit + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the file, and --columns.") from None
