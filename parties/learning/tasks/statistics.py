"""The tables of `contract.stats.tabulation`: with noise, or exact and with their small cells hidden."""

import numpy as np

from mpc_service.contract.plan.outputs import EXACT_PRECISION, SHOWN, TEST, TICKS
from mpc_service.contract.privacy.mechanisms import SUM_PRECISION, releases_of
from parties.learning.disclosure.guard import Flags, Guard, is_any
from parties.learning.disclosure.products import isolates_a_row
from parties.learning.disclosure.tables import VoidLevels, row_counts, shown_cells, void_levels
from parties.learning.local.progress import Report
from parties.learning.table import measures, ranked
from parties.learning.table.moments import centred_moments
from parties.learning.table.pooled import Outputs, total
from parties.learning.table.sums import Sums
from parties.learning.tasks.steps import Work, check_rows, verdicts
from parties.privacy.mechanism import Mechanism
from parties.tensor import Order, SecretTensor


def run(work: Work) -> Outputs:
    """Work out the statistics, under privacy or within the disclosure limits."""
    if work.plan.job.privacy:
        return private_statistics(work.sums, work.progress.report)
    checked = check_rows(work)
    outputs, flags = exact_statistics(
        work.sums, checked.guard, void_levels(work.plan, work.owners), work.progress.report
    )
    return checked.counts | outputs | verdicts(work, checked, flags)


def private_statistics(sums: Sums, report: Report) -> Outputs:
    """Sum each statistic's table, and add its noise."""
    outputs = Outputs()
    releases = releases_of(sums.plan)
    for done, (name, table) in enumerate(sums.tables.items()):
        report("summing", done, len(releases))
        outputs[name] = Mechanism.of(sums.plan, name).noised(measures.tabulate(sums, table, SUM_PRECISION))
    return outputs


def exact_statistics(sums: Sums, guard: Guard, voids: VoidLevels, report: Report) -> tuple[Outputs, Flags]:
    """Give the exact tables with small cells hidden, and flag each one of which enforcing the limits hides more."""
    outputs = Outputs()
    tables = sums.tables
    last_sorted = None
    flags: dict[str, list[SecretTensor]] = {name: [] for name in sums.plan.job.statistics}
    for done, (name, table) in enumerate(tables.items()):
        report("summing", done, len(tables))
        is_isolating = None
        endings = ranked.exact_endings(sums, table) if table.has_exact_times else None
        counts = endings.counts if endings else row_counts(sums, table)
        if table.times:
            by_cause, at_risk = measures.events_and_at_risk(table, counts[:-1])
            events = total(iter(by_cause))
            cells = SecretTensor.cat([*by_cause, at_risk], 1)
            # Of a few rows, even the absence of events would tell too much.
            outputs["fault:events"] = events.sum().lt(1) * (guard.is_below(at_risk[:, 0].sum()).neg() + 1)
            if table.has_log_rank:
                is_tested = (guard.is_below(at_risk[:, :1]).neg() + 1).masked()
                outputs[name + TEST] = _log_rank(events * is_tested, at_risk * is_tested)
        elif table.kind.has_ranks:
            last_sorted = ranked.sorted_column(sums, table, last_sorted)
            cells = ranked.order_statistics(last_sorted, counts[:-1, :1])
        elif table.is_centred:
            moments = centred_moments(sums, table)
            cells = moments.cells
            if table.kind.multiplies_columns:
                is_isolating = isolates_a_row(sums, table, moments)
        elif table.kind.sums_values:
            cells = measures.tabulate(sums, table, EXACT_PRECISION)
        else:
            cells = counts[:-1, : table.cells]
        shown, is_exposing = shown_cells(guard, table, counts, is_isolating, voids)
        cells = shown.mul(cells, bound=1)
        if endings:
            cells, shown, outputs[name + TICKS] = _without_hidden_times(cells, shown, endings.ticks)
            outputs["fault:times"] = (endings.has_more + outputs.get("fault:times", 0)).gt(0)
        outputs |= {name: cells, name + SHOWN: shown}
        flags[table.name].append(is_exposing)
    by_statistic = [own[0] if len(own) == 1 else is_any(SecretTensor.cat(own)).reshape(1) for own in flags.values()]
    return outputs, {"statistic": SecretTensor.cat(by_statistic)}


def _log_rank(events: SecretTensor, at_risk: SecretTensor) -> SecretTensor:
    """Give the log-rank test's terms: each line's observed less expected events, beside their covariance."""
    all_events = events.sum(0).at(EXACT_PRECISION)
    all_at_risk = at_risk.sum(0).at(EXACT_PRECISION)
    fractions = at_risk * all_at_risk.reciprocal()
    fractions = fractions + fractions * (fractions.sum(0).neg() + 1)  # Makes up for the reciprocal's error.
    variances = fractions * (all_events * ((all_at_risk - all_events) * (all_at_risk - 1).reciprocal()))
    covariance = variances.sum(1) * np.eye(len(fractions)) - variances @ fractions.t()
    return SecretTensor.cat([(events - fractions * all_events).sum(1, keepdim=True), covariance], 1)


def _without_hidden_times(
    cells: SecretTensor, shown: SecretTensor, ticks: SecretTensor
) -> tuple[SecretTensor, SecretTensor, SecretTensor]:
    """Drop each time whose events are all hidden, and close the gaps, which would show how many such events there are.

    The cells that are not shown are zero already. The first time is the start of the range, and needs no event.
    """
    times = len(ticks)
    is_first = np.arange(times) == 0
    is_kept = (cells[:, :-times].reshape(-1, times).sum(0) + shown[:, :times].sum(0) * is_first).gt(0).at(0)
    by_time = SecretTensor.cat([cells.at(0).reshape(-1, times), shown.at(0).reshape(-1, times), ticks.unsqueeze(0)])
    kept = Order((is_kept.neg() + 1, 1)).sorted((by_time * is_kept).t()).t()
    half = len(kept) // 2
    return kept[:half].reshape(len(cells), -1), kept[half:-1].reshape(len(cells), -1), kept[-1]
