"""Predicting for the owners' rows with a stored model."""

from mpc_service.contract.errors import required
from parties.learning.disclosure.guard import Guard
from parties.learning.evaluation import scoring
from parties.learning.table.pooled import Outputs
from parties.learning.tasks.steps import Work, score_stored_model


def run(work: Work) -> Outputs:
    """Score every row. No figure describes a set of rows, so only the limit on identifiers applies."""
    guard = Guard(work.plan, work.owners, work.progress.tell_owner)
    guard.withhold_if({"identifier": guard.reports("identifier").gt(0)})
    work.owners.raise_faults("rows")
    values, table, scored = score_stored_model(work)
    predictions = scoring.predictions(work.plan, values, scored, work.join)
    return guard.outputs | {"fault:far": required(table.far)} | predictions
