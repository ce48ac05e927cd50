"""An owner's values as they go onto shares: its rows or columns, and its shares of uploads and of a stored model."""

import numpy as np

from mpc_service.contract.errors import required
from mpc_service.contract.job.design import SPAN
from mpc_service.contract.kinds import model_shape
from mpc_service.contract.models.cards import Output, split_words
from mpc_service.contract.plan.layout import Part
from mpc_service.contract.plan.plan import Plan
from parties.engine.ring import Array, Ring
from parties.learning.inputs import Floats, OwnRows
from parties.learning.local.blocks import chunks, own_block
from parties.learning.local.holding import Holding

UPLOAD_SIZE_UNIT = 256  # More than the owners of a job.


def encoded_values(own: Holding, run: slice, part: Part) -> Floats | None:
    """Give the table's columns, with 0 for a missing value."""
    return _block(own, own.inputs.rows, run, part)[0] if own.inputs.rows else None


def encoded_inputs(own: Holding, run: slice, part: Part) -> Floats | None:
    """Give those of the table's columns that are inputs."""
    values = encoded_values(own, run, part)
    return None if values is None else values[:, 1 : 1 + own.plan.design.inputs]


def weight_and_label(own: Holding, run: slice, part: Part) -> Floats | None:
    """Give the others."""
    values = encoded_values(own, run, part)
    return None if values is None else np.hstack([values[:, :1], values[:, 1 + own.plan.design.inputs :]])


def presence(own: Holding, run: slice, part: Part) -> Floats | None:
    """Flag whether each group has a value, and last whether the slot has a row."""
    return _block(own, own.inputs.rows, run, part)[1] if own.inputs.rows else None


def encoded_column(own: Holding, run: slice, part: Part, column: int) -> Floats:
    """Give one column of the table, other than the weight. It may have no missing value."""
    return _columns(own, run, part, [column])


def flags_and_label(own: Holding, run: slice, part: Part) -> Floats:
    """Give a 1 for each row, and its label unless that is a number."""
    label = plain_label(own, part)[run]
    return np.column_stack([np.ones(len(label)), label])


def plain_label(own: Holding, part: Part) -> Floats:
    """Give the label unless it is a number, with a line for each of the owner's rows."""
    design = own.plan.design
    columns = list(range(design.width - design.unscaled_label_width, design.width))
    return own.latest("label", part, lambda: _columns(own, slice(0, own.slots(part)), part, columns) / SPAN)


def row_weights(own: Holding, run: slice) -> Floats | None:
    """Give the column that `data.weights` names, as parts of the top of its range."""
    return None if own.inputs.weights is None else own.inputs.weights[run]


def linked_values(own: Holding, run: slice, first: int, end: int) -> Floats | None:
    """Give some of the owner's columns of values, in a job that matches IDs."""
    return own.inputs.columns.values[run, first:end] if own.inputs.columns else None


def linked_flags(own: Holding, run: slice, first: int, end: int) -> Array | None:
    """Give some of the owner's columns of flags, in a job that matches IDs."""
    return own.inputs.columns.flags[run, first:end] if own.inputs.columns else None


def contributed_shares(own: Holding) -> Ring | None:
    """Give the owner's shares of all contributed rows."""
    return own.inputs.shares.words if own.inputs.shares else None


def upload_states(own: Holding) -> Ring | None:
    """Give a 1 for each upload that the owner cannot open.

    The first owner adds each upload's rows in units of UPLOAD_SIZE_UNIT, since a holder that is no owner lacks those.
    """
    shares = own.inputs.shares
    if not shares:
        return None
    return (~shares.is_sound).astype(np.int64) + shares.sizes * UPLOAD_SIZE_UNIT * (own.place == 0)


def stored_layout(plan: Plan) -> dict[str, Output]:
    """Lay out what a job takes of its stored model."""
    shape = model_shape(required(plan.stored))
    return shape.findings if plan.job.task == "release" else shape.values


def model_words(own: Holding, name: str) -> Ring | None:
    """Give the owner's share of one value of a stored model, if it is among the model's holders."""
    if own.inputs.model is None or own.owner not in required(own.plan.stored).holders:
        return None
    return split_words(stored_layout(own.plan), own.inputs.model)[name]


def _block(own: Holding, rows: OwnRows, run: slice, part: Part) -> tuple[Floats, Floats]:
    return own.latest("block", (part, run.start, run.stop), lambda: own_block(own.plan.design, rows, part, run))


def _columns(own: Holding, run: slice, part: Part, columns: list[int]) -> Floats:
    """Take some of the table's columns from a run of rows, which are encoded a few at a time."""
    rows = own.inputs.rows
    if not (rows and columns):
        return np.zeros((len(rows.weights(part, run)) if rows else 0, len(columns)))
    pieces = [np.zeros((0, len(columns)))]
    for piece in chunks(run.stop - run.start, own.plan.design.width):
        encoded = rows.encoded(part, slice(run.start + piece.start, run.start + piece.stop))
        pieces.append(encoded[:, np.subtract(columns, 1)])
    return np.concatenate(pieces)
