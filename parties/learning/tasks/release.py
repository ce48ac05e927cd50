"""Releasing a model that the parties hold as shares."""

from parties.learning.evaluation import scoring
from parties.learning.table.pooled import Outputs
from parties.learning.tasks.steps import Work


def run(work: Work) -> Outputs:
    """Give the findings that training kept."""
    return scoring.stored_values(work.plan, work.owners, work.public_model)
