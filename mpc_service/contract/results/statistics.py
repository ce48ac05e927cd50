"""Works out statistics from their opened tables and, under privacy, their intervals.

An interval holds the middle 95% of the values that the sums give with fresh noise subtracted. That noise is simulated
from a fixed seed, so that anyone who verifies a result gets the same.
"""

import itertools
import math

import numpy as np
from numpy.typing import NDArray

from mpc_service.contract.models.cards import Opened
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.privacy.accounting import Release
from mpc_service.contract.privacy.coalitions import total_variance
from mpc_service.contract.privacy.guarantee import capping_note
from mpc_service.contract.privacy.mechanisms import releases_of
from mpc_service.contract.results.account import last_bin_note
from mpc_service.contract.results.curves import read_curves
from mpc_service.contract.results.exact_values import exact_values
from mpc_service.contract.results.table_one import read_table_one
from mpc_service.contract.stats.tables import Tabulation
from mpc_service.contract.stats.tabulation import tabulations
from mpc_service.contract.stats.values import StatisticResult

Floats = NDArray[np.float64]

_DRAWS = 10_000


def read_statistics(plan: Plan, opened: Opened) -> tuple[dict[str, StatisticResult], list[str]]:
    """Work out each statistic from its opened table, and give the warnings that go with them."""
    results = {}
    warnings = capping_note(plan, "statistics")
    releases = releases_of(plan)
    own_tables = []
    for name, named_tables in itertools.groupby(tabulations(plan).items(), lambda item: item[1].name):
        (output, table), *parts = named_tables
        own_tables.append(table)
        sums = opened[output]
        if not table.is_exact:
            noise = simulated_noise(releases[output], total_variance(plan), table)
            values = table.keyed(table.kind.values(table, sums))
            results[name] = StatisticResult(value=values, interval=table.keyed(intervals(table, sums, noise)))
            if table.times and table.by:
                warnings.append(f"Noise would make a log-rank test of {name!r} wrong.")
            continue
        if table.times:
            results[name], notes = read_curves(table, opened, output)
            warnings += notes
            continue
        figures, notes = exact_values(plan, table, opened, output)
        results[name] = StatisticResult(value=table.keyed(figures))
        if table.kind.has_parts:
            results[name].table, table_notes = read_table_one(plan, table, figures[:, 0], dict(parts), opened)
            notes = list(dict.fromkeys([*notes, *table_notes]))
        warnings += notes
    if plan.format >= 5:
        warnings += _add_labels(results, own_tables)
    return results, warnings


def _add_labels(results: dict[str, StatisticResult], tables: list[Tabulation]) -> list[str]:
    """Give the true name of each last bin, and a warning if there is one."""
    all_labels: dict[str, str] = {}
    for result, table in zip(results.values(), tables, strict=True):
        labels = [table.by.labels] if table.by else []
        if table.kind.counts_levels:
            labels.append(table.variables[0].labels)
        elif table.kind.has_ranks or table.kind.is_of_label:
            labels.append({})
        if any(labels):
            result.labels = labels
        for own in labels:
            all_labels |= own
    return last_bin_note(all_labels)


def simulated_noise(release: Release, variance: float, table: Tabulation) -> Floats:
    """Draw samples of the noise in one line of a table, whose parts add up to `variance` times what was accounted."""
    random = np.random.RandomState(0)  # numpy never changes this generator's stream.
    shape = (_DRAWS, 1 if table.kind.counts_levels else table.cells)
    if release.kind == "gaussian":
        return random.standard_normal(shape) * (release.scale * math.sqrt(variance))
    return (random.standard_gamma(variance, shape) - random.standard_gamma(variance, shape)) * release.scale


def intervals(table: Tabulation, sums: Floats, noise: Floats) -> Floats:
    """Give the 95% interval of each noisy value, by line, value and end."""
    kind = table.kind
    if kind.is_linear:
        margin = np.quantile(np.abs(noise), 0.95)
        return np.stack([kind.values(table, sums - margin), kind.values(table, sums + margin)], axis=-1)
    ends = [np.quantile(kind.values(table, line - noise), [0.025, 0.975], axis=0).T for line in sums]
    return kind.widened(table, np.array(ends))
