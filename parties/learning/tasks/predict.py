"""Predicting for the owners' rows with a stored model."""

from mpc_service.contract.errors import required
from parties.learning.evaluation import scoring
from parties.learning.table.pooled import Outputs
from parties.learning.tasks.steps import Work, check_identifiers, score_stored_model


def run(work: Work) -> Outputs:
    """Score every row."""
    verdicts = check_identifiers(work)
    values, table, scored = score_stored_model(work)
    predictions = scoring.predictions(work.plan, values, scored, work.join)
    return verdicts | {"fault:far": required(table.far)} | predictions
