"""The commands that every member has, whichever of the two programs it runs."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from mpc_service.common import backup, enrolment
from mpc_service.common.home import Home, read_document
from mpc_service.contract.members.entries import Event
from mpc_service.contract.members.identity import VALID_DAYS
from mpc_service.contract.members.roster import Roster

RosterFile = Annotated[Path, typer.Argument(metavar="ROSTER")]
Archive = Annotated[Path, typer.Argument(metavar="FILE")]
Listen = Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Where to bind, if not on the card's address.")]


def add_member_commands(app: typer.Typer, home_option: Path, noted: Callable[[Home, Event], None]) -> None:
    """Add the commands `roster`, `renew`, `backup` and `restore` to a program.

    `home_option` is the program's `typer.Option` for the home folder. `noted` is called with each event that
    belongs in a node's log.
    """
    roster = typer.Typer(help="Who belongs to the consortium.", no_args_is_help=True)
    app.add_typer(roster, name="roster")

    @roster.command()
    def add(file: RosterFile, cards: Annotated[list[Path], typer.Argument(metavar="CARD...")]) -> None:
        """Put cards in a roster file, in place of any of the same names. Each member must then accept it."""
        print(enrolment.edit_roster(file, cards, []))

    @roster.command()
    def remove(file: RosterFile, names: Annotated[list[str], typer.Argument(metavar="NAME...")]) -> None:
        """Take members out of a roster file. Each of the rest must then accept it."""
        print(enrolment.edit_roster(file, [], names))

    @roster.command()
    def dealer(
        file: RosterFile,
        name: Annotated[str | None, typer.Argument(help="A party, or none. Leave out to undo the choice.")] = None,
    ) -> None:
        """Say in a roster file who deals for jobs that name no dealer. Each member must then accept it."""
        print(enrolment.set_default_dealer(file, name))

    @roster.command()
    def show(file: Annotated[Path | None, typer.Argument(metavar="[ROSTER]")] = None, home: Path = home_option) -> None:
        """Show the accepted roster, or a roster file and how it differs."""
        own = Home(home)
        if not file:
            print(enrolment.describe(own.roster()))
            return
        accepted = own.roster() if own.has_roster() else None
        print(enrolment.describe(read_document(file, Roster), accepted))

    @roster.command()
    def accept(
        file: RosterFile,
        fingerprint: Annotated[str, typer.Option(help="As you have confirmed it with every other member.")],
        home: Path = home_option,
    ) -> None:
        """Trust the members of this roster, and no others. A running server takes it up at once."""
        print(enrolment.accept(Home(home), file, fingerprint))
        noted(Home(home), "enrolled")

    @app.command()
    def renew(
        address: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="A new address, or '' for none.")] = None,
        days: Annotated[int, typer.Option(min=1, max=3650, help="How long it is valid.")] = VALID_DAYS,
        input_only: Annotated[
            bool | None,
            typer.Option(
                "--input-only/--computing", help="Whether a party only gives input.", show_default="as before"
            ),
        ] = None,
        home: Path = home_option,
    ) -> None:
        """Make a new card for this member's key."""
        print(enrolment.renew(Home(home), address, days, input_only))

    @app.command("backup")
    def back_up(file: Archive, home: Path = home_option) -> None:
        """Copy this member's folder, key and data included, to a new archive."""
        backup.back_up(Home(home), file)
        print(f"Wrote {file}. It holds this member's key: guard it as you do the folder.")

    @app.command()
    def restore(file: Archive, home: Path = home_option) -> None:
        """Fill an empty folder from a backup."""
        backup.restore(Home(home), file)
        noted(Home(home), "restored")
        print(f"Restored {Home(home).card().name} to {home}.")
