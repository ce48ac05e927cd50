"""The commands that manage the accounts of the owner's page."""

import secrets
from pathlib import Path
from typing import Annotated

import typer

from parties.cli.options import HOME, operator, party
from parties.page.accounts import Accounts, account_name

app = typer.Typer(help="Who may sign in to the owner's page.", no_args_is_help=True)

Account = Annotated[str, typer.Argument(callback=account_name, help="The account's name, such as ana.lopez.")]
Generate = Annotated[bool, typer.Option("--generate", help="Make a password up, and print it.")]


@app.command("list")
def list_accounts(home: Path = HOME) -> None:
    """List the accounts' names."""
    names = sorted(Accounts(party(home)).credentials())
    for name in names:
        print(name)
    if not names:
        typer.echo("There are no accounts. `mpc-party accounts add NAME` adds one.", err=True)


@app.command()
def add(name: Account, generate: Generate = False, home: Path = HOME) -> None:
    """Add an account. It can answer any request, and the log names it for whatever it does."""
    accounts = Accounts(party(home))
    accounts.require_free(name)  # Before a password is typed in vain.
    chosen = choose_password(generate)
    accounts.add(name, chosen, operator())
    print(chosen if generate else f"Added the account {name}.")


@app.command()
def password(name: Account, generate: Generate = False, home: Path = HOME) -> None:
    """Change an account's password, and end its sessions."""
    accounts = Accounts(party(home))
    accounts.require_existing(name)
    chosen = choose_password(generate)
    accounts.change_password(name, chosen, operator())
    print(chosen if generate else f"The password of {name} is set.")


@app.command()
def remove(name: Account, home: Path = HOME) -> None:
    """Remove an account, and end its sessions. What it has approved stays approved."""
    Accounts(party(home)).remove(name, operator())
    print(f"Removed the account {name}.")


def choose_password(generate: bool) -> str:
    """Make a password up, or else ask for one twice without showing it."""
    if generate:
        return secrets.token_urlsafe(12)
    return str(typer.prompt("Password", hide_input=True, confirmation_prompt=True))
