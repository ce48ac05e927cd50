"""Puts the owners' rows onto shares, standardised and imputed. Every party fills all its slots, with padding."""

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
from parties.learning.local.rows import encoded_values, presence, weight_and_label
from parties.learning.owners import Asked, Owners
from parties.learning.table.arrays import CentredArray, leaves_scale_to_model
from parties.learning.table.pooled import Table, by_length
from parties.learning.table.range_guard import RangeGuard
from parties.learning.table.shared_rows import SharedRows
from parties.tensor import RowStore, SecretTensor

Blocks = Iterator[tuple[SecretTensor, SecretTensor]]  # Runs of rows, as `SharedRows.read` gives them.

_SCORING_PRECISION = 20
_ARRAY_BLOCKS = 4  # An array that is only input takes so little work that this many blocks go at once.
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
    rows = plan.layout.slots(part)

    def report_rows(done: int) -> None:
        report(f"sharing {part} rows", done, rows)

    if leaves_scale_to_model(plan, part):
        return _table_with_array(plan, owners, scaling, part, report_rows)
    return standardised_table(plan, pooled_blocks(plan, owners, shared, part), rows, scaling, report_rows)


def standardised_table(
    plan: Plan, blocks: Blocks, rows: int, scaling: tuple[SecretTensor, SecretTensor], report: Callable[[int], None]
) -> Table:
    """Standardise and impute blocks of encoded rows, and store them as a table."""
    standardiser = _Standardiser(plan, scaling, np.arange(plan.design.width))
    store = RowStore(rows, plan.design.width, standardiser.precision)
    done = 0
    for values, present in blocks:
        store.append(standardiser.standardised(values, present))
        done += len(values)
        report(done)
    return Table(store, plan.design, standardiser.far())


def _table_with_array(
    plan: Plan, owners: Owners, scaling: tuple[SecretTensor, SecretTensor], part: Part, report: Callable[[int], None]
) -> Table:
    """Keep an array as its owners input it, and standardise only the weight and the label."""
    design = plan.design
    slots = plan.layout.own_slots(part)
    columns = np.array([0, *range(1 + design.inputs, design.width)])
    standardiser = _Standardiser(plan, scaling, columns)
    store = RowStore(sum(slots), len(columns), standardiser.precision)
    array = CentredArray(plan, owners, part, mean=scaling[0][:1], inverse_scale=scaling[1][:1])
    values = owners.runs(Asked(weight_and_label, (len(columns),), VALUE_PRECISION, (part,)), slots)
    present = owners.runs(Asked(presence, (len(design.groups) + 1,), 0, (part,)), slots)
    for index in by_length(chunks(store.rows, design.width // _ARRAY_BLOCKS + 1)):
        flags = present(index)
        array.append(index, flags[:, :1])
        store.append(standardiser.standardised(values(index), flags))
        report(index.stop)
    return Table(store, design, standardiser.far(), array)


class _Standardiser:
    """Standardises and imputes some of the table's columns, a block of rows at a time.

    A missing value has no mean taken off its 0, which imputes the mean. A log code is kept as it is, but for its scale.
    """

    def __init__(self, plan: Plan, scaling: tuple[SecretTensor, SecretTensor], columns: np.ndarray) -> None:
        design = plan.design
        self.precision = table_precision(plan.model.card, plan.layout.size) if plan.job.trains else _SCORING_PRECISION
        # The weight and a label that is not a number form a last group, which keeps its 0 and 1.
        self._group_of = group_of = table_groups(design)[columns]
        self._is_log_coded = np.array([*(group.is_log_coded for group in design.groups), False])[group_of]
        self._centred_groups = np.unique(group_of[~self._is_log_coded])
        means = SecretTensor.cat([scaling[0], SecretTensor([0], precision=VALUE_PRECISION)])
        self._means = means[self._centred_groups].masked()
        unscaled = SecretTensor([1 / SPAN], precision=INVERSE_SCALE_PRECISION)
        self._inverse_scales = SecretTensor.cat([scaling[1], unscaled]).masked()[group_of[~self._is_log_coded]]
        self._bound = max(STANDARDISED_BOUND, 2 * np.sqrt(plan.layout.size))  # A lone outlier comes to that root.
        self._guard = RangeGuard(plan, *scaling, group_of) if plan.stored else None
        marked_groups = design.nullable if plan.model.kind.keeps_missing_values else []
        self._missing_marks = MISSING_INPUT * np.isin(group_of, marked_groups)

    def standardised(self, values: SecretTensor, present: SecretTensor) -> SecretTensor:
        """Give the block's columns. `present` has a flag for each of all the table's groups."""
        is_coded = self._is_log_coded
        offsets = (present[:, self._centred_groups] * self._means).masked()
        # A log code takes the offset of the last group, which is 0.
        places = np.where(is_coded, -1, np.searchsorted(self._centred_groups, self._group_of))
        centred = values - offsets[:, places]
        if self._guard:
            centred = self._guard.checked(centred)
        if is_coded.any():
            scaled = centred[:, ~is_coded].mul(self._inverse_scales, bound=self._bound)
            parts = [scaled.at(self.precision), (values[:, is_coded] * LOG_CODE_SCALE).at(self.precision)]
            standard = SecretTensor.cat(parts, 1)[:, np.argsort(np.argsort(is_coded, kind="stable"))]
        else:
            standard = centred.mul(self._inverse_scales, bound=self._bound)
        if self._missing_marks.any():
            is_missing = (present[:, -1:] - present)[:, self._group_of]
            standard = standard.at(self.precision) + is_missing * self._missing_marks
        return standard

    def far(self) -> SecretTensor | None:
        """Under a stored scaling, flag the groups that had values which it cannot hold."""
        return self._guard.far() if self._guard else None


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
