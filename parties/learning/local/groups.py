"""The orders by which an owner has its rows' scores summed by group. `glm.robust_covariance` applies them."""

import numpy as np

from mpc_service.common.reading.cells import Flags, Index
from parties.learning.local.holding import Holding


def order_by_group(own: Holding, run: slice) -> Index:
    """Give the order that sorts the owner's slots by group. Those without a row form one group."""
    return _orders(own)[0][run]


def ends_first(own: Holding, run: slice) -> Index:
    """Give the order that then moves the last slot of each group to the front."""
    return _orders(own)[1][run]


def has_group(own: Holding, run: slice) -> Flags:
    """Flag, in a column, the places at the front that those last slots take."""
    return (np.arange(run.start, run.stop) < _orders(own)[2])[:, None]


def _orders(own: Holding) -> tuple[Index, Index, int]:
    def work_out() -> tuple[Index, Index, int]:
        groups = np.full(own.plan.rows[own.owner], -1)
        if own.inputs.groups is not None:
            groups[: len(own.inputs.groups)] = own.inputs.groups
        order = np.argsort(groups, kind="stable")
        is_end = np.diff(groups[order], append=-2) != 0
        return order, np.argsort(~is_end, kind="stable"), int(is_end.sum())

    return own.latest("orders", None, work_out)
