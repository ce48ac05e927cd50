"""Finds what is unusual about a request, from this party's own rows and records. None of it leaves the node."""

from collections.abc import Iterator, Sequence

from mpc_service.common.clock import Clock
from mpc_service.common.home import Home
from mpc_service.common.spool import spooling_in
from mpc_service.contract.errors import DataError, InputError
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.plan.trust import attestation_warnings
from mpc_service.contract.privacy.disclosure_limits import explained
from mpc_service.contract.privacy.reports import Breach
from parties.data.checking import CheckedTable
from parties.data.passages import repeated_passages
from parties.data.smallest_cell import smallest_cell
from parties.data.text_units import own_texts
from parties.node.database import transaction
from parties.node.history import History, compare_ahead, is_remembered
from parties.node.ledger import Ledger
from parties.node.lineage import reasons_to_ask
from parties.node.policy import Policy
from parties.node.requests import Request, Requests
from parties.node.trial import failure, finding_in
from parties.node.vault import Vault


def highlights(home: Home, request: Request, policy: Policy, clock: Clock, siblings: Sequence[str] = ()) -> list[str]:
    """Return the warnings and counts that the owner should read before the rest of a request's description.

    Its rows are not compared with those of `siblings`, the jobs that are described together with it.
    """
    plan = request.parsed
    party = home.card().name
    if party not in plan.topology.signers:
        return []
    if request.state == "pending":  # The data may have been replaced since the request came.
        Requests(home, clock).try_again(plan)
    lines = [*attestation_warnings(plan), *_from_records(home, plan, policy)]
    if plan.rows_of(party):
        lines += _from_identifiers(home, plan, policy)
        lines += _from_rows(home, request, policy)
    else:
        lines.append("The job reads no table of yours.")
    if is_remembered(plan) and plan.draws_on(party):
        lines += _from_history(home, plan, policy, siblings)
    if not plan.job.privacy and plan.draws_on(party):
        if policy.enforces:
            lines.append(f"You enforce the disclosure limits, with least_count {policy.least_count}.")
        else:
            lines.append(
                "YOU DO NOT ENFORCE THE DISCLOSURE LIMITS: unless another owner does, a result that breaches one "
                "is released with a warning. `disclosure: enforce` in your policy changes that."
            )
    return lines


def _from_records(home: Home, plan: Plan, policy: Policy) -> Iterator[str]:
    with transaction(home, writes=False) as database:
        breaches = database.execute("SELECT name, term FROM breaches WHERE job = ? ORDER BY rowid", [plan.id])
        for limit, term in breaches.fetchall():
            yield f"When it ran, the job breached the disclosure limit {explained(Breach(limit=limit, term=term))}"
        try:
            yield from reasons_to_ask(database, Ledger(database, home), policy, plan, home.card().name)
        except InputError as refusal:
            yield f"Your policy refuses it: {refusal}."


def _from_identifiers(home: Home, plan: Plan, policy: Policy) -> Iterator[str]:
    party = home.card().name
    schema = Vault(home).catalogue().get(plan.job.data.dataset)
    not_allowed = policy.identifiers_in(plan, party, schema)
    for name in Policy().identifiers_in(plan, party, schema):  # The default policy allows none, and so lists them all.
        line = f"THE JOB SELECTS BY OR DESCRIBES {name!r}, WHICH IS AN ID OR FREE TEXT."
        if name not in not_allowed:
            line += " Your policy allows that."
        yield line


def _from_rows(home: Home, request: Request, policy: Policy) -> Iterator[str]:
    plan = request.parsed
    vault = Vault(home)
    dataset = plan.job.data.dataset
    try:
        snapshot = vault.read(dataset, request.snapshot or vault.fingerprint(dataset))
    except DataError as error:
        yield f"Your rows cannot be counted for this job: {error}. {error.private}"
        return
    try:
        with spooling_in(home.path):
            table = CheckedTable(plan, home.card().name, snapshot, request.split, None, policy.enforced_count)
    except DataError as error:
        yield failure(error).details
        return
    if finding := finding_in(plan, table, policy):
        yield finding.details
    used = int(table.usable.sum())
    held = int((table.usable & table.held).sum())
    line = f"The job uses {used:,} of your {len(snapshot):,} rows"
    if held:
        line += f", and holds out {held:,} of those"
    if plan.job.data.distinct:
        line += ", less those of people that an earlier party has"
    yield line + (". Only those that link are used in the end." if plan.by_columns else ".")
    yield from table.notes
    if plan.job.data.text_label and plan.job.trains:
        yield from repeated_passages(plan.job, own_texts(plan, table).training)
    if not plan.job.privacy and not plan.job.predicts and (cell := smallest_cell(plan, table)):
        size = f"{cell.rows:,} of your rows, in {cell.term!r}"
        if cell.rows < policy.least_count:
            yield f"YOUR SMALLEST CELL HAS ONLY {size}. The limits count the pooled rows, which may be more."
        elif plan.matches_ids:
            yield f"Your smallest cell has {size}. Linking can make it smaller."
        else:
            yield f"Your smallest cell has {size}."


def _from_history(home: Home, plan: Plan, policy: Policy, siblings: Sequence[str]) -> Iterator[str]:
    compare_ahead(home, plan.id)
    with transaction(home, writes=False) as database:
        found = History(database).compare(plan.id, policy.least_count, ignoring=siblings)
    if found.is_near(policy.least_count) and found.nearest:
        yield (
            f"ITS ROWS DIFFER FROM THOSE OF {found.nearest} BY ONLY {found.difference}. Whoever has both results can "
            "subtract them, and get those rows' values."
        )
    elif found.is_near(policy.least_count):
        yield (
            f"A PART OF THE JOB HAS ONLY {found.difference} OF YOUR ROWS. Whoever also runs it without you can "
            "subtract the results, and get those rows' values."
        )
    elif found.nearest:
        yield f"Its rows differ by {found.difference:,} from those of {found.nearest}, the nearest job with other rows."
    if found.same_by_other_rules:
        yield (
            f"Its rules differ from those of {found.same_by_other_rules}, and yet leave the same rows of yours. They "
            "may be a test for one person."
        )
    elif found.same_by_other_rules is not None:
        yield "The job, or one side of its holdout, has none of your rows. Its rules may be a test for one person."
    elif found.same:
        yield f"It uses the same rows of yours as {found.same}."
    if not (found.nearest or found.same):
        subject = "Outside the study, this" if siblings else "This"
        yield f"{subject} node remembers no other job without privacy whose rows are near these."
    if plan.contributed:
        yield "No party can see which contributed rows the rules select, so all of them are taken to be used."
