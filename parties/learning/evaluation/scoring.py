"""A model's values on shares, and its scores for the rows of a table."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from mpc_service.common.reading.cells import Index
from mpc_service.contract.errors import required
from mpc_service.contract.job.design import SPAN
from mpc_service.contract.kinds import kind_of, model_shape
from mpc_service.contract.models.cards import Card, count_of, split_words
from mpc_service.contract.models.scaling import CONSTANT_OFFSET_SCALE
from mpc_service.contract.plan.outputs import PREDICTION_PRECISION
from mpc_service.contract.plan.plan import Plan
from parties.engine.ring import Ring
from parties.learning.kinds import learner_of
from parties.learning.linear_algebra import PRECISION
from parties.learning.local.blocks import chunks
from parties.learning.local.progress import Report
from parties.learning.local.rows import model_words, stored_layout
from parties.learning.owners import Asked, Owners
from parties.learning.table.factored_rows import SCORING_PRECISION, FactoredRows
from parties.learning.table.pooled import Outputs, Table, by_length, by_rows, without_opening
from parties.tensor import Join, SecretBuffer, SecretTensor, padded, words_known_to_parties
from parties.workers import map_on_shares

_SCORE_PRECISION = 30


class Scored(NamedTuple):
    """Some rows' weights and labels, with a model's scores for them."""

    weight: SecretTensor
    scores: SecretTensor  # Logits, a log hazard, or the standardised label.
    label: SecretTensor

    def rows(self, index: slice | Index) -> "Scored":
        """Select some of the rows."""
        return Scored(*(part[index] for part in self))


def scoring_values(plan: Plan, owners: Owners, public_model: Ring | None) -> Outputs:
    """Bring a stored model onto shares, to score other rows than it was trained on."""
    values = stored_values(plan, owners, public_model)
    if plan.model.card.job.data.exposure:
        inverse_scales = values["gains"]
        was_constant = inverse_scales[:1].lt(1 / (2 * SPAN)).at(0)
        added = padded(was_constant * CONSTANT_OFFSET_SCALE, [(0, len(inverse_scales) - 1)])
        values["gains"] = inverse_scales + added
    return values


def stored_values(plan: Plan, owners: Owners, public_model: Ring | None) -> Outputs:
    """Bring a stored model onto shares: as the sum of its holders' shares, or from the words of one that has none."""
    layout = stored_layout(plan)
    if required(plan.stored).holders:
        return {
            name: owners.summed(Asked(model_words, output.shape, output.precision, (name,)))
            for name, output in layout.items()
        }
    parts = split_words(layout, np.zeros(count_of(layout), np.int64) if public_model is None else public_model)
    return {name: words_known_to_parties(part, layout[name].precision) for name, part in parts.items()}


def score(card: Card, values: Outputs, table: Table, report: Report, slots: Index | None = None) -> Scored:
    """Apply a model to all the table's rows, or to those in `slots`."""
    model = learner_of(card).scorer(card, table.array.folded(values) if table.array else values)
    link = learner_of(card).link(card, values, has_label=bool(table.design.label))
    rows = table.store.rows if slots is None else len(slots)
    weights = SecretBuffer(rows, 1, 0)
    scores = SecretBuffer(rows, model_shape(card).scores, _SCORE_PRECISION)
    labels = SecretBuffer(rows, table.design.label_width, table.store.precision)

    def blocks() -> Iterator[tuple[slice, SecretTensor]]:
        for index in by_length(chunks(rows, _cells_of_work(card, table))):
            block = table.read(index if slots is None else slots[index])
            weights[index] = block.weight
            labels[index] = block.label
            yield index, block.inputs

    def of_block(item: tuple[slice, SecretTensor]) -> tuple[slice, SecretTensor]:
        index, inputs = item
        return index, without_opening(link(model(inputs), inputs[:, :1]).at(_SCORE_PRECISION))

    report("scoring", 0, rows)
    for index, block_scores in map_on_shares(of_block, blocks()):
        scores[index] = block_scores
        report("scoring", index.stop, rows)
    return Scored(weights[:], scores[:], labels[:])


def _cells_of_work(card: Card, table: Table) -> int:
    """Say how wide scoring a row is. An array that a dense layer reads as it was input costs next to nothing."""
    if table.array and card.net and card.net.is_dense:
        return max(*card.net.widths[1:], card.net.inputs // 8)
    return model_shape(card).widest


def score_regression(card: Card, values: Outputs, rows: FactoredRows, report: Report) -> Scored:
    """Apply a regression to factored rows. An owner's cost one input of its basis, and are never standardised."""
    parts = []
    if rows.maps is not None:
        predictors = SecretTensor.cat([values["bias:0"].unsqueeze(0), values["weight:0"].t()])
        owners, width, _ = rows.maps.shape
        by_owner = (rows.maps[..., : len(predictors)].reshape(owners * width, -1) @ predictors).reshape(
            owners, width, -1
        )
        # A number's metrics need the label and any exposure too, both standardised.
        wanted = [rows.maps[..., [1, -1]]] if card.design.label else []
        products = rows.share_bases(SCORING_PRECISION).times(SecretTensor.cat([by_owner, *wanted], 2), in_full=True)
        own = slice(len(products))
        if card.design.label:
            link = learner_of(card).link(card, values, has_label=True)
            (scores,) = by_rows(lambda block: [link(block[:, :1], block[:, 1:2])], [products], cost=8)
            parts.append(Scored(rows.is_row[own], scores, products[:, -1:]))
        else:
            if products.size(1) < model_shape(card).scores:  # One linear predictor gives every class its score.
                to_classes = learner_of(card).link(card, values, has_label=True)
                (products,) = by_rows(lambda block: [to_classes(block, block)], [products], 4 * card.design.classes)
            parts.append(Scored(rows.is_row[own], products, rows.label[own]))
    if rows.table:
        parts.append(score(card, values, rows.table, report))
    return Scored(*(SecretTensor.cat(columns) for columns in zip(*parts, strict=True)))


def prediction_scale(card: Card, values: Outputs) -> Callable[[SecretTensor], SecretTensor]:
    """Make the function that takes scores to the form in which a prediction is opened.

    A number comes encoded, a count as its logarithm, and classes as logits against the first.
    """
    if card.design.label and not kind_of(card).predicts_logarithm:
        deviation = values["gains"][-1].at(PRECISION).reciprocal()
        return lambda scores: scores * deviation + values["means"][-1]
    if model_shape(card).scores == card.design.classes:
        return lambda scores: scores[:, 1:] - scores[:, :1]
    return lambda scores: scores


def predictions(plan: Plan, values: Outputs, scored: Scored, join: Join | None) -> Outputs:
    """Lay out the predictions for each party that receives them, beside the rows' weights."""
    scores = prediction_scale(plan.model.card, values)(scored.scores)
    rows = SecretTensor.cat([scored.weight, scores.at(PREDICTION_PRECISION) * scored.weight], 1)
    starts = np.cumsum([0, *plan.layout.own_slots("training")])
    outputs = Outputs()
    for party in plan.prediction_recipients:
        place = plan.parties.index(party)
        outputs[f"predictions:{party}"] = (
            join.scattered(place, rows) if join else rows[starts[place] : starts[place + 1]]
        )
    return outputs
