"""Counts and caps the rows that a party's secret models score, since enough queries allow model extraction."""

import sqlite3

from mpc_service.contract.errors import InputError
from mpc_service.contract.plan.plan import Plan
from parties.node.policy import Policy


def used(database: sqlite3.Connection, model: str) -> int:
    """Return how many rows a model has scored.

    A job counts from its approval on, unless it ends before anything is opened.
    """
    query = """
    SELECT total(rows) FROM queries JOIN requests USING (job)
    WHERE model = ? AND (receipt IS NOT NULL OR (verdict = 'approved' AND NOT closed))
    """
    return int(database.execute(query, [model]).fetchone()[0])


def check(database: sqlite3.Connection, policy: Policy, plan: Plan, party: str) -> None:
    """Raise `InputError` if the job would pass the policy's cap on queries to a model that this party keeps."""
    if not plan.stored or party not in plan.stored.keepers:
        return
    cap = policy.query_cap(plan.stored.id)
    if cap is None:
        return
    if plan.job.trains:
        raise InputError(f"it caps the queries to {plan.stored.id}, and training from that would get round the cap")
    left = max(0, cap - used(database, plan.stored.id))
    if plan.queries > left:
        asked = "serve.queries is" if plan.job.serves else "the job's published sizes are"
        raise InputError(
            f"it allows {plan.stored.id} to score {left:,} more rows, and {asked} "
            f"{plan.queries:,}; use fewer, or ask the owner to raise `queries` in its policy"
        )


def count(database: sqlite3.Connection, plan: Plan, party: str) -> None:
    """Count the job's published size, or its endpoint's cap, as queries to its model, if this party keeps that."""
    if plan.stored and party in plan.stored.keepers and not plan.job.trains:
        database.execute("INSERT INTO queries VALUES (?, ?, ?)", [plan.id, plan.stored.id, plan.queries])
