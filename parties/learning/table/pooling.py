"""Bringing the owners' rows onto shares, standardised and imputed. Every party fills all its slots, with padding."""

from collections.abc import Callable, Iterator

import numpy as np

from mpc_service.contract.errors import required
from mpc_service.contract.job.design import SPAN, Design
from mpc_service.contract.models.cards import LOG_CODE_SCALE, MISSING_INPUT
from mpc_service.contract.models.scaling import table_precision
from mpc_service.contract.plan.layout import Part
from mpc_service.contract.plan.plan import Plan
from parties.learning.local.blocks import INVERSE_SCALE_PRECISION, VALUE_PRECISION, chunks, table_groups
from parties.learning.local.progress import Report
from parties.learning.local.rows import encoded_values, presence
from parties.learning.owners import Asked, Owners
from parties.learning.table.pooled import Table, by_length
from parties.learning.table.range_guard import RangeGuard
from parties.learning.table.shared_rows import SharedRows
from parties.tensor import RowStore, SecretTensor

Blocks = Iterator[tuple[SecretTensor, SecretTensor]]  # Runs of rows, as `SharedRows.read` gives them.

_SCORING_PRECISION = 20
STANDARDISED_BOUND = 2.0 ** (62 - VALUE_PRECISION - INVERSE_SCALE_PRECISION)


def pool_table(
    plan: Plan,
    owners: Owners,
    shared: SharedRows | None,
    scaling: tuple[SecretTensor, SecretTensor],
    part: Part,
    report: Report,
) -> Table:
    """Secret-share one part of all owners' rows, standardised by the means and inverse scales in `scaling`."""
    blocks = pooled_blocks(plan, owners, shared, part)
    rows = plan.layout.slots(part)
    return standardised_table(plan, blocks, rows, scaling, lambda done: report(f"sharing {part} rows", done, rows))


def standardised_table(
    plan: Plan, blocks: Blocks, rows: int, scaling: tuple[SecretTensor, SecretTensor], report: Callable[[int], None]
) -> Table:
    """Standardise and impute blocks of encoded rows, and store them as a table.

    A missing value has no mean taken off its 0, which imputes the mean. A log code is kept as it is, but for its
    scale.
    """
    design = plan.design
    precision = table_precision(plan.model.card, plan.layout.size) if plan.job.trains else _SCORING_PRECISION
    store = RowStore(rows, design.width, precision)
    done = 0

    # The weight and a label that is not a number form a last group, which keeps its 0 and 1.
    group_of = table_groups(design)
    means = SecretTensor.cat([scaling[0], SecretTensor([0], precision=VALUE_PRECISION)]).masked()
    inverse_scales = SecretTensor.cat([scaling[1], SecretTensor([1 / SPAN], precision=INVERSE_SCALE_PRECISION)])
    inverse_scales = inverse_scales.masked()[group_of]
    guard = RangeGuard(plan, *scaling, group_of) if plan.stored else None
    marked_groups = design.nullable if plan.model.kind.keeps_missing_values else []
    missing_marks = MISSING_INPUT * np.isin(group_of, marked_groups)
    log_coded_groups = [place for place, group in enumerate(design.groups) if group.is_log_coded]
    log_code_scales = LOG_CODE_SCALE * np.isin(group_of, log_coded_groups)
    bound = max(STANDARDISED_BOUND, 2 * np.sqrt(plan.layout.size))  # A lone outlier comes to the root of the rows.
    for values, present in blocks:
        centred = values - (present * means).masked()[:, group_of]
        if guard:
            centred = guard.checked(centred)
        standard = centred.mul(inverse_scales, bound=bound)
        if log_coded_groups:
            standard = standard.at(store.precision) + (values * log_code_scales).at(store.precision)
        if missing_marks.any():
            standard = standard.at(store.precision) + (present[:, -1:] - present)[:, group_of] * missing_marks
        store.append(standard)
        done += len(values)
        report(done)
    return Table(store, design, guard.far() if guard else None)


def pooled_blocks(plan: Plan, owners: Owners, shared: SharedRows | None, part: Part) -> Blocks:
    """Yield the encoded rows on shares: the owners' slots in their order, and then the shared rows."""
    yield from own_blocks(plan.design, owners, part, plan.layout.own_slots(part))
    yield from shared_blocks(plan, shared, part)


def shared_blocks(plan: Plan, shared: SharedRows | None, part: Part) -> Blocks:
    """Yield the encoded rows that are linked or contributed."""
    for index in by_length(chunks(len(plan.layout.shared_slots(part)), plan.design.width)):
        yield required(shared).read(part, index)


def own_blocks(design: Design, owners: Owners, part: Part, slots: list[int]) -> Blocks:
    """Secret-share that many slots from each owner, in their order and a block at a time."""
    values = owners.runs(Asked(encoded_values, (design.width,), VALUE_PRECISION, (part,)), slots)
    present = owners.runs(Asked(presence, (len(design.groups) + 1,), 0, (part,)), slots)
    for index in by_length(chunks(sum(slots), design.width)):
        yield values(index), present(index)
