"""The commands that offer, update, show and withdraw a party's data sets."""

import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import TypeAdapter

from mpc_service.common.home import Home
from mpc_service.common.process import one_line, printable
from mpc_service.common.reading.conversions import retyped
from mpc_service.common.reading.doubts import review
from mpc_service.common.reading.options import FORMATS, reads_a_table
from mpc_service.common.reading.reader import read_source
from mpc_service.common.reading.settings import Settings, read_yaml
from mpc_service.common.reading.source import Source
from mpc_service.common.spool import spooling_in
from mpc_service.contract.errors import DataError, InputError
from mpc_service.contract.job.schema import Schema
from mpc_service.contract.members.roster import NAME_PATTERN
from parties.cli.endpoints import print_closed
from parties.cli.options import HOME, party
from parties.data.draft import Draft, check_schema, draft_table, refreshed
from parties.data.duplicates import Duplicates
from parties.data.images import pin_images
from parties.data.report import describe_schema, report, shared_review
from parties.data.snapshot import TableOptions
from parties.node.vault import Offer, Vault

app = typer.Typer(help="The data sets that this party offers.", no_args_is_help=True)

Name = Annotated[str, typer.Argument(help="The name that jobs use for it.")]
File = Annotated[Path | None, typer.Argument(help=FORMATS)]
DraftFile = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Write the draft schema here, and publish nothing.")
]
Edited = Annotated[Path | None, typer.Option("--schema", metavar="FILE", help="Publish this in place of the draft.")]
Images = Annotated[
    Path | None,
    typer.Option(metavar="FOLDER", help="Where the images that a column names are.", show_default="the file's"),
]
Repeats = Annotated[
    Duplicates | None,
    typer.Option(
        help="Which repeated rows jobs leave out. Private ones do so only within a unit.", show_default="keep"
    ),
]
Yes = Annotated[bool, typer.Option("--yes", help="Do not ask before publishing.")]


@app.command()
@reads_a_table
def add(
    reading: dict[str, Any],
    file: File = None,
    name: Annotated[str, typer.Option(help="The name that jobs use for it.")] = "data",
    draft: DraftFile = None,
    schema: Edited = None,
    yes: Yes = False,
    home: Path = HOME,
    images: Images = None,
    duplicates: Repeats = None,
) -> None:
    """Read a table, show what was read and what the others will see of it, and offer a snapshot."""
    _check_name(name)
    handling = TableOptions(images=images.absolute() if images else None, duplicates=duplicates or "keep")
    _offer(party(home), name, Settings().changed(file=file, **reading), handling, draft, _read_schema(schema), yes)


@app.command(hidden=True)
@reads_a_table
def add_local(
    reading: dict[str, Any], file: Path, name: Annotated[str, typer.Option()] = "data", home: Path = HOME
) -> None:
    """Offer a table as a party of `run`, `up` or `Client.local`, and print its review as JSON.

    The options may be meant for several parties, so those for a column that this table lacks are passed over.
    """
    _check_name(name)
    own = party(home)
    settings = Settings().changed(file=file, **reading)
    source, drafted = _read(own, settings, TableOptions(), skips_absent=True)
    Vault(own).add(name, source, settings.without_columns(source.absent), drafted.schema)
    print(shared_review(source, drafted.doubts).model_dump_json())


@app.command()
@reads_a_table
def update(
    reading: dict[str, Any],
    name: Name,
    file: File = None,
    draft: DraftFile = None,
    schema: Edited = None,
    yes: Yes = False,
    home: Path = HOME,
    images: Images = None,
    duplicates: Repeats = None,
) -> None:
    """Take a new snapshot, with the same settings but for those given. Approvals of the old one lapse."""
    old = Vault(party(home)).find(name)
    kept = old if old.is_edited else None
    handling = TableOptions(
        images=images.absolute() if images else old.handling.images, duplicates=duplicates or old.handling.duplicates
    )
    settings = old.settings.changed(file=file, **reading)
    _offer(party(home), name, settings, handling, draft, _read_schema(schema), yes, kept)


@app.command("list")
def list_offers(home: Path = HOME) -> None:
    """List the data sets, with their fingerprints."""
    for name, offer in Vault(party(home)).offers().items():
        schema = offer.published
        print(f"{name}  {offer.fingerprint[:16]}  up to {schema.rows:,} rows, {len(schema.columns):,} columns")


@app.command()
def show(name: Name, home: Path = HOME) -> None:
    """Show where a data set came from, and what the others see of it."""
    offer = Vault(party(home)).find(name)
    settings = offer.settings.model_dump(mode="json", exclude={"database"}, exclude_defaults=True)
    settings |= offer.handling.model_dump(mode="json", exclude_defaults=True)
    _print([f"fingerprint: {offer.fingerprint}", *(f"{key}: {value}" for key, value in settings.items())])
    _print(describe_schema(offer.published))


@app.command()
def remove(name: Name, home: Path = HOME) -> None:
    """Withdraw a data set, and delete the node's copy."""
    print_closed(party(home), Vault(party(home)).remove(name))
    print(f"Removed {name}.")


def _offer(
    home: Home,
    name: str,
    settings: Settings,
    handling: TableOptions,
    draft: Path | None,
    edited: Schema | None,
    yes: bool,
    kept: Offer | None = None,
) -> None:
    """Read the table and report on it. Then write its draft schema to `draft`, or else publish it.

    `edited` is a schema that the owner gives now, and `kept` an earlier offer for which it gave one.
    """
    vault = Vault(home)
    source, (drafted, doubts) = _read(home, settings, handling)
    _print(report(source, drafted))
    _print(review(doubts))
    if draft:
        draft.write_text(drafted.model_dump_json(indent=2, exclude_defaults=True) + "\n", encoding="utf-8")
        print(f"Wrote {draft}, and published nothing. Edit it, and run this again with --schema in place of --draft.")
        return
    if kept and not edited:
        edited = refreshed(kept.published, kept.draft, drafted, retyped(source.original_names, kept.settings, settings))
    if edited:
        check_schema(edited, drafted, source)
    _print(describe_schema(edited or drafted))
    if not yes and sys.stdin.isatty():
        typer.confirm("Publish that?", abort=True)
    offer = vault.add(name, source, settings, edited or drafted, bool(edited), handling, drafted)
    budget = vault.with_terms()[name].budget
    if not budget or not budget.epsilon:
        print("No privacy budget limits the jobs on it. `mpc-party budget set` sets one.")
    print(f"Offered as {name}, with the fingerprint {offer.fingerprint}.")


def _read(home: Home, settings: Settings, handling: TableOptions, skips_absent: bool = False) -> tuple[Source, Draft]:
    """Read a table and draft its schema. An error names the party and the file."""
    try:
        with spooling_in(home.path):
            source = read_source(settings, skips_absent)
        pin_images(source, settings, handling.images)
        return source, draft_table(source)
    except DataError as error:
        where = one_line(str(settings.file or "the query"))
        raise DataError(f"At party {home.card().name}: {error}. ({where})", error.private) from None


def _check_name(name: str) -> None:
    if not re.fullmatch(NAME_PATTERN, name):
        raise InputError("A data set's name takes letters, digits, dots, dashes and underscores.")


def _read_schema(path: Path | None) -> Schema | None:
    return read_yaml(path, TypeAdapter(Schema)) if path else None


def _print(lines: Iterable[str]) -> None:
    for line in lines:
        print(printable(line).replace("\n", r"\n"))
