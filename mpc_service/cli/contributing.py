"""The commands that invite contributors, and that contribute rows as secret shares."""

import contextlib
import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer

from mpc_service.cli.options import Authority, Fingerprint, Token, Url, make_folder
from mpc_service.client import DEFAULT_URL, Client, UnreachableError
from mpc_service.common.clock import SYSTEM_CLOCK
from mpc_service.common.home import read_document
from mpc_service.common.process import one_line, printable
from mpc_service.common.reading.doubts import review
from mpc_service.common.reading.options import FORMATS, reads_a_table
from mpc_service.common.reading.settings import Settings
from mpc_service.contract import limits
from mpc_service.contract.errors import DataError, InputError
from mpc_service.contract.job.contributions import Invitation, Terms, Upload
from mpc_service.contract.job.parsing import read_section_file
from mpc_service.contract.levels import fold
from mpc_service.contract.wire.views import Node

app = typer.Typer()

_RETRIES = 2


@app.command()
def invite(
    terms: Annotated[Path, typer.Argument(help="The data set, the parties and the columns, in YAML or JSON.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Write the invitations here.")],
    token: Token,
    url: Url = DEFAULT_URL,
    ca: Authority = None,
    count: Annotated[int, typer.Option(min=1, max=limits.INVITATIONS, help="One for each contributor.")] = 1,
    rows: Annotated[
        int, typer.Option(min=1, max=limits.UPLOAD_CELLS, help="The maximum number of rows from each.")
    ] = 1000,
    days: Annotated[float, typer.Option(min=0, max=365, help="How long they are valid.")] = 30,
) -> None:
    """Make invitations, each good for one upload, and print their paths. This takes an admin's token."""
    asked = read_section_file(terms, Terms)
    make_folder(out)
    client = Client(url, token, ca)
    worded = _with_possible_roles(asked, client.nodes())
    try:
        made = client.invite(worded, count, rows, days)
    except InputError:
        if worded == asked:
            raise
        worded = asked  # The data set may have these terms already, from before they could allow two holders.
        made = client.invite(worded, count, rows, days)
    for code in made.codes:
        invitation = Invitation(url=url, code=code, terms=worded, **made.model_dump(exclude={"codes"}))
        with tempfile.NamedTemporaryFile(
            "w", prefix="invitation-", suffix=".json", dir=out, delete=False, encoding="utf-8"
        ) as file:
            file.write(invitation.model_dump_json(indent=2))
        print(file.name)


@app.command()
@reads_a_table
def contribute(
    reading: dict[str, Any],
    invitation: Annotated[Path, typer.Option(metavar="FILE", help="From `invite`.")],
    file: Annotated[Path | None, typer.Argument(help=FORMATS)] = None,
    fingerprint: Fingerprint = None,
    ca: Authority = None,
) -> None:
    """Split a table into shares on this machine, encrypt one for each party, and send them."""
    from mpc_service.client.contributor import words_of
    from mpc_service.common.reading.reader import read_source

    invited = read_document(invitation, Invitation)
    terms = invited.terms
    roster = invited.roster
    if fingerprint is not None and not roster.matches(fingerprint):
        raise InputError(f"The invitation's roster has the fingerprint {roster.fingerprint}. Do not use it.")
    try:
        source = read_source(Settings().changed(file=file, **reading))
    except ModuleNotFoundError as error:
        if error.name == "pyreadstat":
            raise InputError("To read this file, install mpc-service-client with its extra [formats].") from None
        if error.name not in ("sqlalchemy", "psycopg"):
            raise
        raise InputError("To read from a database, install mpc-service-client with its extra [database].") from None
    for line, why in source.failed:
        print(f"Left out: line {line} {why}.")
    asked = {None, *(name for name in source.columns if fold(name) in map(fold, terms.columns))}
    for advice in review(doubt for doubt in source.doubts if doubt.column in asked):
        print(printable(advice))
    if len(source.lines) > invited.most_rows:
        raise DataError(f"The invitation's limit is {invited.most_rows:,} rows. Ask for a larger one.")
    upload = Upload.create(terms, roster, words_of(source, terms))
    client = Client(invited.url, invited.code, ca, also=roster.only("frontend").certificate)
    _send(client, upload)
    print(one_line(f"Sent {upload.rows:,} rows of {', '.join(terms.columns)} to {terms.dataset!r}."))
    print(f"It takes all of {', '.join(terms.parties)} together to read them.")
    print(_readers_in_a_job(terms))
    if fingerprint is None:
        print(f"That holds if their roster has the fingerprint {roster.fingerprint}. --fingerprint checks it first.")


def _with_possible_roles(terms: Terms, nodes: list[Node]) -> Terms:
    """Have terms that are silent on it allow two holders, unless the roster leaves no roles but the strongest."""
    computing = {node.name for node in nodes if node.role == "party" and not node.input_only}
    has_outside_dealer = any(node.role == "dealer" for node in nodes)
    has_no_choice = has_outside_dealer and len(computing) == 2 and computing == set(terms.parties)
    if has_no_choice or "two_holders" in terms.model_fields_set:
        return terms
    return terms.model_copy(update={"two_holders": True})


def _readers_in_a_job(terms: Terms) -> str:
    if terms.two_holders:
        return (
            "A job that uses them may give their shares to any two parties of the roster, and have a third member "
            "deal. Any two of those three together could read them too."
        )
    return "In a job that uses them, the roster's outside dealer together with any party that holds shares could too."


def _send(client: Client, upload: Upload) -> None:
    for _ in range(_RETRIES):
        with contextlib.suppress(UnreachableError):
            client.contribute(upload)
            return
        SYSTEM_CLOCK.sleep(2)
    client.contribute(upload)
