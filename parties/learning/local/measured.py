"""The measures that the program on shares can have the owners sum, and the tables that those are of.

A request names a maker in MEASURES. An owner and the holders each call it, for rows in the clear and for those on
shares. To sum another measure, write it in this package on the operations of `local.either`, and list its maker.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mpc_service.contract.errors import required
from mpc_service.contract.job.statistic_settings import StatisticSettings
from mpc_service.contract.plan.layout import Part
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.privacy.disclosure_limits import numeric_interactions
from mpc_service.contract.stats.kinds import Correlation
from mpc_service.contract.stats.tables import Tabulation
from mpc_service.contract.stats.tabulation import tabulations, variable_of
from parties.engine.ring import Ring
from parties.learning.inputs import Floats
from parties.learning.local import measures
from parties.learning.local.either import Block, Either, cat
from parties.learning.local.holding import Holding
from parties.learning.local.limbs import limb_terms
from parties.learning.local.scaling_terms import distance_terms, mean_terms
from parties.learning.local.sums import Measure, clear_blocks, own_sums

EXTREME_PRECISION = 30
FAR = 2.0**11  # Beyond every bound on a value, whose range is from -1 to 1.


class Given(NamedTuple):
    """What a measure is made from."""

    plan: Plan
    table: Tabulation | None
    precision: int
    known: tuple[float, ...] | None  # Any opened values that it depends on.


Maker = Callable[[Given], Measure]


def of_cells(given: Given) -> Measure:
    """Make the measure of a statistic's cells."""
    return functools.partial(measures.terms, given.plan.design, required(given.table), given.precision)


def of_counts(given: Given) -> Measure:
    """Make the measure of the rows behind a statistic's cells."""
    return functools.partial(measures.counted, given.plan, required(given.table))


def of_limbs(given: Given) -> Measure:
    """Make the measure of the exact sums behind a variance or a correlation."""
    return functools.partial(limb_terms, required(given.table))


def of_means(given: Given) -> Measure:
    """Make the measure of the noisy means that scale a private model's inputs."""
    return functools.partial(mean_terms, given.plan.design)


def of_distances(given: Given) -> Measure:
    """Make the measure of the distances from those means, which are known."""
    return functools.partial(distance_terms, given.plan.design, np.array(required(given.known)))


MEASURES: dict[str, Maker] = {
    maker.__name__: maker for maker in (of_cells, of_counts, of_limbs, of_means, of_distances)
}


def tables_of(plan: Plan) -> dict[str, Tabulation]:
    """Name the tables that a job sums: its statistics, or else a correlation for each interaction of two numbers."""
    if plan.job.statistics:
        return tabulations(plan)
    tables = {}
    for name, pair in numeric_interactions(plan).items():
        variables = [variable_of(plan, column) for column in pair]
        statistic = StatisticSettings(kind=Correlation.name, column=pair)
        tables[name] = Tabulation(statistic, Correlation(), variables, by=None, is_exact=True)
    return tables


def measure_sums(
    own: Holding,
    part: Part,
    maker: str,
    table: str | None,
    shape: tuple[int, int],
    precision: int,
    known: tuple[float, ...] | None = None,
) -> Ring:
    """Sum a listed measure over the owner's rows of a part."""
    given = Given(own.plan, None if table is None else _table(own, table), precision, known)
    return own_sums(own.plan, own.inputs.rows, part, MEASURES[maker](given), shape, precision)


def extremes(own: Holding, name: str) -> Floats:
    """Find the highest of each of `signed_places` among the owner's rows, by line of a correlation's table."""
    table = _table(own, name)
    highest = np.full((table.lines, 4), -FAR)
    for block, _ in clear_blocks(own.plan, own.inputs.rows, "training", table.lines):
        rows, lines = np.nonzero(measures.line_of(table, block))
        np.maximum.at(highest, lines, np.asarray(signed_places(table, block))[rows])
    return highest


def signed_places(table: Tabulation, block: Block) -> Either:
    """Give both numbers and then their negatives, so that the highest of each of the four is an extreme."""
    places = cat([measures.place(variable, block, EXTREME_PRECISION, from_zero=False) for variable in table.variables])
    return cat([places, places.neg()])


def _table(own: Holding, name: str) -> Tabulation:
    return own.latest("tables", None, lambda: tables_of(own.plan))[name]
