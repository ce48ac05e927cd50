"""The commands that set, show and confirm the privacy budgets."""

import math
import re
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Literal

import typer
from pydantic import ValidationError

from mpc_service.common.backup import RESTORED
from mpc_service.common.home import Home
from mpc_service.common.process import one_line
from mpc_service.contract.errors import InputError
from mpc_service.contract.job.parsing import near
from mpc_service.contract.job.schema import Budget
from mpc_service.contract.members.roster import NAME_PATTERN
from mpc_service.contract.privacy.mechanisms import default_delta
from parties.cli.options import HOME, operator, party
from parties.node.database import transaction
from parties.node.ledger import Account, Ledger
from parties.node.vault import Vault

app = typer.Typer()

_ROW = "row"


@app.callback(invoke_without_command=True)
def show(context: typer.Context, home: Path = HOME) -> None:
    """Show each data set's privacy budget: what was spent, on what, and what is left."""
    if not context.invoked_subcommand:
        _print_accounts(party(home))
        return
    source = context.get_parameter_source("home")
    if source and source.name == "COMMANDLINE":
        raise InputError(f"Put --home after `{context.invoked_subcommand}`.")


@app.command("set")
def set_budget(
    name: Annotated[str, typer.Argument(help="The data set.")],
    epsilon: Annotated[
        float | None, typer.Option(help="For all jobs together, past ones too; inf for no limit.")
    ] = None,
    delta: Annotated[
        float | None, typer.Option(help="For all jobs together. At first 1e-5, or below 1 / rows.")
    ] = None,
    unit: Annotated[str | None, typer.Option(metavar="COLUMN", help="What names a person. At first `row`.")] = None,
    hides: Annotated[
        Literal["presence", "values"] | None, typer.Option(help="At first presence. Linking needs values.")
    ] = None,
    sites: Annotated[int | None, typer.Option(help="At how many parties one person can be. At first 1.")] = None,
    colluders: Annotated[
        int | None,
        typer.Option(help="How many parties may pool what they know. At first, the most that a job's roles allow."),
    ] = None,
    exceptions: Annotated[
        bool | None, typer.Option(help="Ask about jobs that do not fit, and do not refuse them.")
    ] = None,
    contributed: Annotated[
        bool, typer.Option("--contributed", help="The data set has only contributors' rows.")
    ] = False,
    if_unset: Annotated[bool, typer.Option("--if-unset", help="Leave a budget that exists as it is.")] = False,
    home: Path = HOME,
) -> None:
    """Set a data set's budget, or change the terms that are given. Jobs on it must then have `privacy`."""
    party_home = party(home)
    vault = Vault(party_home)
    schema = None if contributed and re.fullmatch(NAME_PATTERN, name) else vault.find(name).published
    with transaction(party_home, writes=False) as database:
        old = Ledger(database, party_home).budget(name)
    if old and if_unset:
        return
    if not old and epsilon is None:
        raise InputError("Give --epsilon, the budget for all jobs together. docs/privacy.md helps to choose it.")
    given = {
        "epsilon": epsilon,
        "delta": delta,
        "unit": unit,
        "hides": hides,
        "sites": sites,
        "colluders": colluders,
        "exceptions": exceptions,
    }
    budget = _changed(old or Budget(delta=default_delta(schema.rows if schema else 1)), given)
    if budget.hides == "values" and not budget.unit:
        raise InputError("Give --unit the column that links the rows. No job can then link on any other.")
    if schema and budget.unit and not schema.find(budget.unit):
        hint = near(budget.unit, schema.columns)
        raise InputError(
            f"At party {party_home.card().name}: there is no column {budget.unit!r}{hint}. Correct the unit."
        )
    if schema and budget.delta * schema.rows >= 1:
        raise InputError(f"That delta would allow a row to be published. Set --delta below {1 / schema.rows:.1e}.")
    vault.set_budget(name, budget, operator())
    _print_accounts(party_home, name)


@app.command()
def confirm(
    spent: Annotated[
        list[str] | None, typer.Option(metavar="NAME=EPSILON", help="What a data set spent after the backup.")
    ] = None,
    home: Path = HOME,
) -> None:
    """After a restore, vouch for the ledger, so that private jobs can run again."""
    party_home = party(home)
    with transaction(party_home) as database:
        ledger = Ledger(database, party_home)
        if not ledger.is_unconfirmed:
            raise InputError("This node was not restored from a backup, so there is nothing to confirm.")
        lost: dict[str, float] = {}
        for entry in spent or []:
            name, _, amount = entry.partition("=")
            if name not in ledger.datasets() or not re.fullmatch(r"[0-9]{0,6}\.?[0-9]{1,9}", amount):
                raise InputError(f"Write --spent NAME=EPSILON, with one of: {', '.join(ledger.datasets())}.")
            lost[name] = lost.get(name, 0) + float(amount)
        ledger.confirm({name: epsilon for name, epsilon in lost.items() if epsilon}, operator())
    (party_home.path / RESTORED).unlink()
    _print_accounts(party_home)


def _changed(budget: Budget, options: Mapping[str, object]) -> Budget:
    """Return the budget with the options that were given in place of its own terms."""
    terms = budget.model_dump()
    terms |= {key: value for key, value in options.items() if value is not None}
    if options["epsilon"] == math.inf:
        terms["epsilon"] = None
    if options["unit"] == _ROW:
        terms["unit"] = None
    if terms["epsilon"] and not terms["hides"]:
        terms["hides"] = "presence"
    try:
        return Budget.model_validate(terms)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"--{first['loc'][0]}: {first['msg']}.") from None


def _print_accounts(home: Home, *names: str) -> None:
    with transaction(home) as database:
        ledger = Ledger(database, home)
        accounts = {name: ledger.account(name) for name in names or ledger.datasets()}
        weaker = {name: ledger.weaker_jobs(account) for name, account in accounts.items()}
    if ledger.is_unconfirmed:
        print("This node was restored from a backup, and spends nothing until `mpc-party budget confirm`.")
    for name, account in accounts.items():
        print(*map(one_line, _lines(name, account, weaker[name])), sep="\n  ")
    if not accounts:
        typer.echo("This party has no data set yet.", err=True)


def _lines(name: str, account: Account, weaker: set[str]) -> Iterator[str]:
    budget = account.budget
    if budget.epsilon:
        yield f"{name}: epsilon {account.spent:.4g} spent and {account.left:.4g} left of {budget.epsilon:g}."
        yield (
            f"delta {budget.delta:g}; unit {budget.unit or _ROW}; hides {budget.hides}; sites {budget.sites}; "
            f"{'asks about' if budget.exceptions else 'refuses'} jobs that do not fit"
        )
    else:
        yield f"{name}: epsilon {account.spent:.4g} spent, with no limit. The unit is {budget.unit or _ROW}."
    if budget.colluders:
        yield f"privacy.colluders must be at least {budget.colluders}, or all but one of a job's parties"
    for spent in account.spendings:
        when = datetime.fromtimestamp(spent.time, UTC)
        yield f"{when:%Y-%m-%d %H:%M} {spent.job} {spent.what}: {spent.facts(spent.job in weaker)}"
