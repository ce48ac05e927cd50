"""Writes an owner's predictions as a CSV file, with a line for each row of its table."""

import csv
import io
import math

import numpy as np

from mpc_service.common.reading.cells import Cells, Index
from mpc_service.contract.levels import spreadsheet_text
from mpc_service.contract.models.query_inputs import decoded_predictions
from mpc_service.contract.plan.outputs import PREDICTION_PRECISION
from mpc_service.contract.plan.plan import Plan
from parties.data.snapshot import Snapshot
from parties.learning.inputs import Floats

_RELATIVE_FORMAT = "%.10g"  # For the exponential of a score, which has as many digits as the score has decimals.


def predictions_csv(plan: Plan, snapshot: Snapshot, places: Index, opened: Floats) -> bytes:
    """Return the CSV of each row's line, IDs and prediction. A row that was dropped or not linked gets empty cells.

    `opened` has a line for each slot: whether it was used, and then its scores. `places` has each slot's row, or -1.
    """
    is_row = places >= 0
    by_row = np.zeros((len(snapshot), opened.shape[1]))
    by_row[places[is_row]] = opened[: len(places)][is_row]
    is_used = by_row[:, 0] > 0
    columns = _prediction_columns(plan, by_row[:, 1:])
    predictions = [np.where(is_used, column.astype(str), "") for column in columns.values()]

    keys = [key for key in plan.job.data.keys if key in snapshot]
    ids = []
    for key in keys:
        cells = snapshot[key]
        if isinstance(cells, Cells):
            ids.append(map(spreadsheet_text, cells.spellings.take(cells.codes).to_pylist()))

    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(["line", *map(spreadsheet_text, keys), *columns])
    writer.writerows(zip(snapshot.lines, *ids, *predictions, strict=True))
    return text.getvalue().encode()


def _prediction_columns(plan: Plan, scores: Floats) -> dict[str, np.ndarray]:
    """Turn a model's scores into columns by their headings: a label and probabilities, or else one value."""
    design = plan.model.card.design
    is_logarithm = plan.model.kind.predicts_logarithm
    predictions = decoded_predictions(plan.model.card, scores, is_logarithm)
    if design.classes:
        names = plan.model.card.class_labels
        labels = np.array([spreadsheet_text(name) for name in names])
        columns = {"label": labels[predictions.argmax(1)]}
        for name, probabilities in zip(names, predictions.T, strict=True):
            columns[f"probability_{name}"] = np.char.mod(_RELATIVE_FORMAT, probabilities)
        return columns
    label = design.label
    if not label or is_logarithm:
        return {"value": np.char.mod(_RELATIVE_FORMAT, predictions)}
    # A number's resolution follows from its range, however far that is from zero.
    decimals = math.ceil(-math.log10(label.unit * 2.0**-PREDICTION_PRECISION))
    return {"value": predictions.round(decimals)}
