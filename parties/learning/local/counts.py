"""What an owner gives to the disclosure limits: its settings, its counts of rows, and the terms that it objects to."""

import numpy as np

from mpc_service.common.reading.cells import Index
from mpc_service.contract import limits
from mpc_service.contract.plan.changes import imputed_columns
from mpc_service.contract.privacy.disclosure_limits import checks_of
from mpc_service.contract.privacy.reports import Limit
from parties.learning.local.holding import Holding


def thresholds(own: Holding) -> Index:
    """Give the owner's `least_count`, whether it enforces the limits, and its `least_rows`."""
    inputs = own.inputs
    most_rows = limits.LARGE_ROWS if own.plan.is_large else limits.ROWS
    return np.minimum([inputs.least_count, inputs.enforces, inputs.least_rows], most_rows + 1)


def identifiers(own: Holding) -> Index:
    """Flag the terms of the limit `identifier` that the owner holds to be IDs or free text."""
    return _flagged(own, "identifier", own.inputs.identifiers)


def overlapping(own: Holding) -> Index:
    """Flag the owner's own term of the limit `differencing`, if its rows nearly repeat an earlier job's."""
    return _flagged(own, "differencing", own.inputs.overlapping)


def tallies(own: Holding) -> Index | None:
    """Count the owner's training rows, its held-out ones and its dropped ones."""
    return own.inputs.tallies


def changes(own: Holding) -> Index | None:
    """Count the values that each change touches. `Inputs` gives the layout."""
    return own.inputs.changes


def flow(own: Holding) -> Index | None:
    """Count the rows that each step of the cohort's flow drops."""
    return own.inputs.flow


def unlisted(own: Holding) -> Index | None:
    """Count the offered rows at each level "(other)" of the baseline tables."""
    return own.inputs.unlisted


def row_census(own: Holding) -> Index | None:
    """Count the offered rows, and then the training rows, in each set of the threshold rule."""
    return own.inputs.census


def training_census(own: Holding) -> Index | None:
    """Count the training rows in each set of the threshold rule."""
    return None if own.inputs.census is None else own.inputs.census[1]


def lookalikes(own: Holding) -> Index | None:
    """Count the pairs of the owner's rows that approximate matching would take for one person."""
    if not own.inputs.columns:
        return None
    return np.minimum([own.inputs.columns.ids.lookalikes(own.plan.job.data.matching.keys)], limits.ROWS)


def donor_counts(own: Holding) -> Index:
    """Count the values that the gaps of each imputed column can be filled from. An owner without rows has one each."""
    imputer = own.inputs.imputer
    return imputer.donor_counts() if imputer else np.ones(len(imputed_columns(own.plan)), np.int64)


def _flagged(own: Holding, limit: Limit, breached: frozenset[str]) -> Index:
    return np.array([term in breached for term in checks_of(own.plan).get(limit, [])], np.int64)
