"""What a secret model has learnt, in the job that made it and in those that made the secret models it started from.

A job that trains on from a model can give it back unchanged, and enough predictions copy it. So whatever guards a
model's release also guards its descendants and its use. Every holder and guardian of a model takes part in each job
that starts from it, so a node's own requests have the whole line.
"""

import sqlite3
from collections.abc import Iterator
from typing import NamedTuple

from mpc_service.contract.errors import InputError
from mpc_service.contract.models.cards import Card
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.privacy.disclosure_limits import PARTIAL, limits_apply
from parties.node.ledger import Ledger
from parties.node.policy import Policy


class Ancestor(NamedTuple):
    """One model in a secret model's lineage, with the plan of the job that trained it."""

    card: Card
    training: Plan | None  # None for a model that this party brought, or if the node has lost the request.


def ancestors(database: sqlite3.Connection, card: Card | None, party: str) -> Iterator[Ancestor]:
    """Yield the model itself and then its ancestors, for as long as this party holds or guards them."""
    while card and party in card.keepers:
        jobs = ["job" + card.id.removeprefix("model"), card.id.removeprefix("model_")]
        row = database.execute("SELECT plan FROM requests WHERE job IN (?, ?) AND receipt IS NOT NULL", jobs).fetchone()
        training = Plan.model_validate_json(row["plan"]) if row else None
        yield Ancestor(card, training)
        card = training.stored if training else None


def reasons_to_ask(database: sqlite3.Connection, ledger: Ledger, policy: Policy, plan: Plan, party: str) -> list[str]:
    """Return why only the owner may approve this use of a secret model. Raises if the disclosure limits forbid it."""
    reasons = []
    for depth, (card, training) in enumerate(ancestors(database, plan.stored, party)):
        model = f"{card.id}, from which the job's model descends," if depth else card.id
        if (depth or plan.releases_model) and policy.query_cap(card.id) is not None:
            reasons.append(f"You cap the queries to {model} and this job would get round the cap.")
        if card.settings.id == card.id and not training:  # This party brought it.
            continue
        if card.settings.id and not training:
            reasons.append(f"This node no longer knows what {model} learnt from.")
        if card.job.privacy or (training and not training.draws_on(party)):
            continue
        dataset = card.job.data.dataset
        budget = ledger.budget(dataset)
        if budget and budget.epsilon:
            reasons.append(f"{model} learnt without privacy from {dataset!r}, which has a budget.")
        if not policy.enforces:
            continue
        breached = [limit for limit in breached_limits(database, training) if limit not in PARTIAL]
        if breached and plan.releases_model:
            raise InputError(f"{model} was trained past the disclosure limit {breached[0]!r}; train a new model")
        if breached:
            reasons.append(f"{model} was trained past the disclosure limit {breached[0]!r}.")
        elif plan.releases_model and not (training and limits_apply(training)):
            reasons.append(f"{model} was never checked against the disclosure limits.")
    return reasons


def breached_limits(database: sqlite3.Connection, training: Plan | None) -> list[str]:
    """Return the names of the disclosure limits that a training job breached when it ran."""
    if not training:
        return []
    rows = database.execute("SELECT name FROM breaches WHERE job = ? ORDER BY rowid", [training.id])
    return [name for (name,) in rows]
