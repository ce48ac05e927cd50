"""Bringing the owners' rows onto shares, standardised and imputed. Every party fills all its slots, with padding."""

import numpy as np

from mpc_service.contract.design import SPAN, Design, declared
from mpc_service.contract.outputs import table_precision
from mpc_service.contract.plan import Part, Plan
from parties.learning.course import Report
from parties.learning.inputs import Floats, OwnRows
from parties.learning.scaling import GAIN_PRECISION, Scaling
from parties.learning.shared_rows import SharedRows
from parties.learning.table import VALUE_PRECISION, Table, by_length, chunks
from parties.tensor import RowStore, SecretTensor, own_rank, pool_rows

_STANDARDISED_BOUND = 2.0 ** (62 - VALUE_PRECISION - GAIN_PRECISION)


def pool_table(
    plan: Plan, own: OwnRows | None, shared: SharedRows | None, scaling: Scaling, part: Part, report: Report
) -> Table:
    """The parties' slots in rank order, and then the shared rows."""
    design, rank, slots = plan.design, own_rank(), plan.own_slots(part)
    ends = np.cumsum(slots)
    starts = ends - slots
    store = RowStore(plan.slots(part), design.width, table_precision(plan))

    # The weight and the classes form a last group, which keeps its 0 and 1.
    group_of = _column_groups(design)
    firsts = np.unique(group_of, return_index=True)[1]
    means = SecretTensor.cat([scaling.means, SecretTensor([0], precision=VALUE_PRECISION)]).masked()
    gains = SecretTensor.cat([scaling.gains, SecretTensor([1 / SPAN], precision=GAIN_PRECISION)]).masked()[group_of]

    def append(values: SecretTensor, present: SecretTensor, done: int) -> None:
        """A missing value enters as 0 and has no mean taken off, which imputes the mean."""
        centred = values - (present * means).masked()[:, group_of]
        store.append(centred.mul(gains, bound=_STANDARDISED_BOUND))
        report(f"sharing {part} rows", done, store.rows)

    for index in by_length(chunks(sum(slots), store.width)):
        first, last = (np.clip(edge, starts, ends) - starts for edge in (index.start, index.stop))
        counts = (last - first).tolist()
        rows = own.encoded(part, slice(first[rank], last[rank])) if own else np.zeros((0, design.width - 1))
        values, present = _padded(rows, sum(counts[rank : rank + 1]), firsts)
        append(pool_rows(values, counts, VALUE_PRECISION), pool_rows(present, counts, 0), index.stop)
    for index in by_length(chunks(store.rows - sum(slots), store.width)):
        append(*declared(shared).read(part, index), sum(slots) + index.stop)
    return Table(store, design)


def _column_groups(design: Design) -> np.ndarray:
    plain = len(design.groups)
    return np.array([plain, *design.input_groups, *([plain - 1] if design.label else [plain] * design.classes)])


def _padded(rows: Floats, slots: int, firsts: np.ndarray) -> tuple[Floats, Floats]:
    """The table's columns for `slots` rows, and whether each group has a value in each."""
    values = np.zeros((slots, 1 + rows.shape[1]))
    values[: len(rows), 0], values[: len(rows), 1:] = SPAN, rows
    missing = np.isnan(values)
    values[missing] = 0
    missing[len(rows) :] = True
    return values, (~missing[:, firsts]).astype(np.float64)
