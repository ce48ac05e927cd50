"""The commands that show, export and verify the node's log."""

import contextlib
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from mpc_service.common.home import Home, read_document
from mpc_service.contract import receipts
from mpc_service.contract.errors import InputError
from mpc_service.contract.members.roster import Member
from parties.cli.options import HOME
from parties.node import log

app = typer.Typer(help="What this node agreed to, and what left it.", no_args_is_help=True)


@app.command()
def show(home: Path = HOME) -> None:
    """Print each entry, once it is checked. `export` also has whole plans, rosters, schemas and evidence."""
    for entry in log.verified(log.lines(Home(home)), Home(home).card()):
        print(f"{entry.number}  {entry.time}  {entry.event}", *log.brief(entry), sep="\n    ")


@app.command()
def export(home: Path = HOME) -> None:
    """Print the whole log as lines of JSON, for an auditor."""
    Home(home).card()  # Raises unless this is a member's folder.
    for line in log.lines(Home(home)):
        print(line)


@app.command()
def verify(
    file: Annotated[Path | None, typer.Argument(help="An exported log, in place of the node's own.")] = None,
    card: Annotated[Path | None, typer.Option(help="The card.json of the log's node, away from that node.")] = None,
    result: Annotated[list[Path] | None, typer.Option(help="A result.json whose receipt the log must hold.")] = None,
    home: Path = HOME,
) -> None:
    """Check offline that no entry was changed, moved, added or taken out."""
    owner = read_document(card, Member) if card else Home(home).card()
    if owner.attestation:
        raise InputError(f"{owner.name} is an attested dealer, which keeps no log. Check a party's.")
    wanted = {}  # The number of each receipt that the log must hold, by its line.
    for path in result or []:
        own = [entry for entry in receipts.verify(path.read_bytes()).receipts.entries if entry.node == owner.name]
        if not own:
            raise InputError(f"{owner.name} had no part in {path}. Check it against another party's log.")
        wanted[own[0].line] = own[0].number
    with contextlib.ExitStack() as stack:
        lines: Iterable[str]
        if file:
            text = stack.enter_context(file.open(encoding="utf-8-sig", errors="replace"))
            lines = (line.rstrip("\n") for line in text)
        else:
            lines = log.lines(Home(home))
        count = 0
        for entry in log.verified(lines, owner):
            count = entry.number
            last = entry.time
            wanted.pop(entry.line, None)
    if wanted:
        raise log.BrokenLogError(min(wanted.values()), "is not the receipt that the result has")
    print(f"The log of {owner.name} (key {owner.public_key[2:18]}) is whole: {count:,} entries, the last at {last}.")
