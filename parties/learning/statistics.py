"""The tables of `contract.tabulation`: with noise, or exact and with their small cells hidden."""

import functools

import numpy as np

from mpc_service.contract.cards import TALLIES
from mpc_service.contract.design import SPAN, Design, declared
from mpc_service.contract.mechanisms import SUM_PRECISION, releases_of
from mpc_service.contract.outputs import EXACT_PRECISION, SHOWN, TEST
from mpc_service.contract.tabulation import POWERS, Tabulation, Variable, tabulations
from parties.learning import survival
from parties.learning.course import Report
from parties.learning.inputs import Inputs
from parties.learning.least import few_rows, least_count
from parties.learning.pooling import pooled_blocks
from parties.learning.scaling import pool_tallies
from parties.learning.sums import Block, Either, Sums, Terms, at, binned, cat
from parties.learning.table import Outputs, by_length, chunks, total
from parties.privacy.mechanism import Mechanism
from parties.tensor import RowStore, SecretTensor, alike, linear

_EDGE_SLACK = 2.0**-26  # A value that is on an edge may be encoded a little below it.


def private_statistics(sums: Sums, report: Report) -> Outputs:
    outputs, releases = Outputs(), releases_of(sums.plan)
    for done, (name, table) in enumerate(tabulations(sums.plan).items()):
        report("summing", done, len(releases))
        outputs[name] = Mechanism(releases[name]).noised(tabulate(sums, table, SUM_PRECISION))
    return outputs


def exact_statistics(sums: Sums, own: Inputs, report: Report) -> Outputs:
    least = least_count(own)
    tallies = pool_tallies(own.rows, sums.shared)
    outputs = {"tallies": tallies * (tallies.ge(least) * np.isin(TALLIES, ["training", "clamped"]))}
    outputs |= few_rows(sums, own, tallies)
    for done, (name, table) in enumerate(tabulations(sums.plan).items()):
        report("summing", done, len(sums.plan.job.statistics))
        if table.times:
            events, censored = (
                (tabulated := tabulate(sums, table, 0))[:, : len(table.times)],
                tabulated[:, len(table.times) :],
            )
            at_risk = linear(events + censored, lambda ring: ring[:, ::-1].cumsum(1)[:, ::-1])
            cells, counts = SecretTensor.cat([events, at_risk], 1), SecretTensor.cat([at_risk, at_risk], 1)
            outputs["fault:events"] = events.sum().lt(1)
            if table.lines > 1:
                is_tested = at_risk[:, :1].ge(least).at(0).masked()
                outputs[name + TEST] = _log_rank(events * is_tested, at_risk * is_tested)
        elif table.is_histogram:
            cells = counts = tabulate(sums, table, 0)
        else:
            counts = sums.of("training", functools.partial(_counted, table), (table.lines, 1), 0)
            is_sum = table.statistic.kind in POWERS
            cells = tabulate(sums, table, EXACT_PRECISION) if is_sum else _order_statistics(sums, table, counts)
        shown = counts.ge(least).masked().expand(cells.shape)
        outputs |= {name: shown.mul(cells, bound=1), name + SHOWN: shown}
    return outputs


def _log_rank(events: SecretTensor, at_risk: SecretTensor) -> SecretTensor:
    """Each line's observed less expected events, beside their covariance."""
    deaths, everyone = events.sum(0).at(EXACT_PRECISION), at_risk.sum(0).at(EXACT_PRECISION)
    shares = at_risk * everyone.reciprocal()
    shares = shares + shares * (shares.sum(0).neg() + 1)  # Makes up for the reciprocal's error.
    spread = shares * (deaths * ((everyone - deaths) * (everyone - 1).reciprocal()))
    covariance = spread.sum(1) * np.eye(len(shares)) - spread @ shares.t()
    return SecretTensor.cat([(events - shares * deaths).sum(1, keepdim=True), covariance], 1)


def tabulate(sums: Sums, table: Tabulation, precision: int) -> SecretTensor:
    return sums.of(
        "training",
        functools.partial(_measure, sums.plan.design, table, precision),
        (table.lines, table.cells),
        precision,
    )


def _measure(design: Design, table: Tabulation, precision: int, block: Block) -> Terms:
    lines, ones = _counted(table, block)
    if table.times:
        label = at(block.values[:, 1 + design.inputs :] * (1 / SPAN), 20)
        lasting = survival.at_risk(declared(design.survival), label, ones)
        events = survival.events(label, lasting)
        return Terms(lines, cat([events, lasting[:, :-1] - cat([lasting[:, 1:-1], ones * 0]) - events]))
    if table.is_histogram:
        return Terms(lines, _levels(table.variables[0], block))
    if table.statistic.kind == "count":
        return Terms(lines, ones)
    places = [_place(variable, block, precision, table.statistic.kind == "sum") for variable in table.variables]
    factors = (
        [place for place, power in zip(places, powers, strict=False) for _ in range(power)] or [ones]
        for powers in POWERS[table.statistic.kind]
    )
    return Terms(lines, cat([functools.reduce(lambda left, right: left * right, term) for term in factors]))


def _counted(table: Tabulation, block: Block) -> Terms:
    lines = _levels(table.by, block) if table.by else block.weight
    for variable in table.variables:
        lines = lines * _given(variable, block)
    return Terms(lines, block.weight)


def _given(variable: Variable, block: Block) -> Either:
    return block.present[:, variable.places] if variable.number else _levels(variable, block).sum(1, keepdim=True)


def _levels(variable: Variable, block: Block) -> Either:
    values = block.values[:, [1 + place for place in variable.places]]
    if group := variable.number:
        edges = [group.encoded(edge) - _EDGE_SLACK for edge in declared(variable.edges)[1:-1]]
        return binned(values, np.clip(edges, -2 * SPAN, 2 * SPAN).tolist(), _given(variable, block))
    if not variable.places:
        return block.weight
    later = at(values * (1 / SPAN), 0)  # All levels but the first, and perhaps one for missing values.
    return cat([block.weight - later.sum(1, keepdim=True), later[:, : len(variable.levels) - 1]])


def _place(variable: Variable, block: Block, precision: int, from_zero: bool) -> Either:
    group, values = declared(variable.number), at(block.values[:, [1 + variable.places[0]]], precision)
    if from_zero:
        furthest = max(map(abs, group.bounds))
        return at(values * (group.unit / furthest), precision) + group.origin / furthest
    return at(values * (1 / group.half), precision) - group.middle / group.half


def _order_statistics(sums: Sums, table: Tabulation, counts: SecretTensor) -> SecretTensor:
    """The count, the values at or just below each quantile's rank, and those one rank higher. Found bit by bit."""
    plan, thousandths = sums.plan, table.statistic.thousandths
    store = RowStore(plan.slots("training"), 1, EXACT_PRECISION)
    members = RowStore(store.rows, table.lines, 0)
    for block in map(Block._make, pooled_blocks(plan, sums.own, sums.shared, "training")):
        store.append(_place(table.variables[0], block, EXACT_PRECISION, from_zero=False))
        members.append(_counted(table, block).lines)
    ranks = (counts - 1) * np.tile(thousandths, 2) + np.repeat([0, 1000], len(thousandths))
    found = SecretTensor(np.full(ranks.shape, -2.0), precision=EXACT_PRECISION).at(EXACT_PRECISION)

    def count_below(index: slice, tried: SecretTensor) -> SecretTensor:
        lines = members.read(index)
        is_below = store.read(index).lt(lines.matmul(tried, bound=4)).at(0)
        return lines.t() @ is_below

    for bit in alike(range(1, -1 - EXACT_PRECISION, -1), lambda _: 0):
        tried, runs = (found + 2.0**bit).masked(), chunks(store.rows, table.lines + 8 * table.cells)
        below = total(count_below(index, tried) for index in by_length(runs))
        is_low = ((below * 1000 - ranks) * 2.0**-10).at(10).le(0).at(0)
        found = found + (is_low * 2.0**bit).at(EXACT_PRECISION)
    return SecretTensor.cat([counts, found], 1)
