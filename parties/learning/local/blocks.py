"""How the encoded table is laid out, ordered and cut into blocks, which is the same in the clear and on shares."""

import hashlib

import numpy as np

from mpc_service.contract.job.design import SPAN, Design
from mpc_service.contract.plan.layout import Part
from mpc_service.contract.plan.plan import Plan
from parties.engine.randomness import KEY_BYTES, Stream
from parties.learning.inputs import Floats, OwnRows

VALUE_PRECISION = 32  # Of an encoded value, before it is standardised.
INVERSE_SCALE_PRECISION = 18
_CHUNK_CELLS = 1 << 17
_BLOCK_CELLS = 1 << 22


def chunks(rows: int, width: int, step: int = 0) -> list[slice]:
    """Cut the rows into slices that keep the work on `width` columns small in memory."""
    step = step or max(128, _CHUNK_CELLS // width)
    return [slice(start, min(rows, start + step)) for start in range(0, rows, step)]


def column_blocks(rows: int, width: int) -> list[slice]:
    """Cut the columns into slices, for work that needs all the rows at once."""
    step = max(4, _BLOCK_CELLS // rows)
    return [slice(start, min(width, start + step)) for start in range(0, width, step)]


def public_stream(plan: Plan, purpose: str | int) -> Stream:
    """Make a stream of public randomness, which follows from the job's seed, or else from its ID."""
    source = plan.id if plan.job.data.seed is None else plan.job.data.seed
    return Stream(hashlib.sha256(f"{source} {purpose}".encode()).digest()[:KEY_BYTES])


def own_block(design: Design, own: OwnRows, part: Part, index: slice) -> tuple[Floats, Floats]:
    """Give an owner's encoded values in the clear, and whether each group has a value.

    Only the slots that have a weight are given. One whose weight is 0 is all zero.
    """
    values = np.pad(own.encoded(part, index), [(0, 0), (1, 0)], constant_values=SPAN)
    missing = np.isnan(values) | (own.weights(part, index) == 0)[:, None]
    values[missing] = 0
    _, first_columns = np.unique(table_groups(design), return_index=True)
    return values, (~missing[:, first_columns]).astype(np.float64)


def table_groups(design: Design) -> np.ndarray:
    """Give the group of each of the table's columns. The weight and a label that is no number form a last one."""
    unscaled = len(design.groups)
    label_groups = [unscaled - 1] if design.label else [unscaled] * design.unscaled_label_width
    return np.array([unscaled, *design.input_groups, *label_groups])
