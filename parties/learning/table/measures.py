"""The tables of `contract.stats.tabulation` on shares, as sums of the terms in `local.measures`."""

from mpc_service.contract.stats.tables import Tabulation
from parties.learning.local.measured import of_cells
from parties.learning.table.sums import Sums
from parties.tensor import SecretTensor, linear


def tabulate(sums: Sums, table: Tabulation, precision: int) -> SecretTensor:
    """Sum a statistic's terms over the training rows, by line and cell."""
    return sums.of("training", of_cells, table, (table.lines, table.cells), precision)


def events_and_at_risk(table: Tabulation, summed_endings: SecretTensor) -> tuple[list[SecretTensor], SecretTensor]:
    """Turn the summed endings into each cause's numbers of events, and those of rows at risk, by line and time."""
    by_ending = summed_endings.reshape(len(summed_endings), table.causes + 1, table.times)
    at_risk = linear(by_ending.sum(1), lambda ring: ring[:, ::-1].cumsum(1)[:, ::-1])
    return [by_ending[:, cause] for cause in range(table.causes)], at_risk
