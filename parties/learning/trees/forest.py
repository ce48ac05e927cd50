"""Sending rows down trees, so that nobody learns which way any goes."""

import numpy as np

from mpc_service.contract.job.design import Design
from mpc_service.contract.kinds import model_shape
from mpc_service.contract.models.cards import Card
from parties.engine import comparison, ordering
from parties.engine.arithmetic import multiply, open_masked
from parties.engine.bilinear import Bilinear
from parties.engine.comparison import Bit
from parties.engine.fixed import Fixed
from parties.engine.shared import Shared, concatenate
from parties.learning.local.blocks import chunks
from parties.learning.table.pooled import Outputs, by_length
from parties.learning.trees.bins import NEVER, numbers_of, with_missing_flags
from parties.tensor import SecretTensor, from_words, reaches

_TREES_AT_ONCE = 32
_MEDIAN_NODES = 2048
_CODE_BITS = 17  # No number's input is above 2 to this in magnitude.
_FINEST_BIT = -10
_PRECISION = 20
_BY_TREE = Bilinear(lambda flags, values: (flags * values).sum(2, keepdims=True), lambda flags, _: (*flags[:2], 1))


def selectors(design: Design, splits: SecretTensor, missing_right: SecretTensor) -> SecretTensor:
    """Make, for each of a row of nodes, the weights that pick its value out of `with_missing_flags`."""
    reached = reaches(splits, np.arange(design.inputs + 1))
    chosen = reached[:, :-1] - reached[:, 1:]
    numbers = numbers_of(design)
    if not len(numbers):
        return chosen.masked()
    return SecretTensor.cat([chosen, chosen[:, numbers] * missing_right.at(0).unsqueeze(1) * (4 * NEVER)], 1).masked()


def leaf_values(margins: SecretTensor, leaves: SecretTensor) -> SecretTensor:
    """Give the value of the leaf that each row reaches in each tree.

    `margins` is by row, tree and node, and `leaves` by tree and leaf. A row goes right where its margin is at least 0.
    Each level's flags say which node a row is in, and only those of the right children have to be opened.
    """
    session = margins.number.ring.session
    words = margins.at(_PRECISION).masked().number.ring
    half = leaves.size(1) // 2
    left_leaves = leaves[:, :half].number.ring
    right_leaves = leaves[:, half:].number.ring
    members = Shared.public_opened(session, np.ones((*words.shape[:2], 1), np.int64))
    while members.shape[2] < half:
        right = comparison.select(_goes_right(_own_margin(members, words)), members)
        open_masked(right)
        members = concatenate([members - right, right], 2)

    margin = _own_margin(members, words)
    rise = multiply(members, right_leaves - left_leaves, _BY_TREE)
    open_masked(margin, rise)
    values = multiply(members, left_leaves, _BY_TREE) + comparison.select(_goes_right(margin), rise)
    return from_words(values, leaves.number.scale)[..., 0]


def _own_margin(members: Shared, margins: Shared) -> Shared:
    width = members.shape[2]
    level = margins.rearrange(lambda ring: ring[..., width - 1 : 2 * width - 1])
    return level if width == 1 else multiply(members, level, _BY_TREE)


def _goes_right(margin: Shared) -> Bit:
    return ~ordering.negative(Fixed(margin, _PRECISION, _PRECISION))


def median_splits(design: Design, values: Outputs) -> SecretTensor:
    """Give for each number a value just below the lower median of the thresholds on it, and 0 for each indicator.

    The median is found by bisection, among the first nodes of the ensemble.
    """
    splits, thresholds = (values[name].reshape(-1)[:_MEDIAN_NODES] for name in ("splits", "thresholds"))
    reached = reaches(splits, np.arange(design.inputs + 1))
    is_on_input = ((reached[:, :-1] - reached[:, 1:]) * thresholds.lt(NEVER / 2).at(0).unsqueeze(1)).masked()
    counts = is_on_input.sum(0)
    medians = SecretTensor(np.full((design.inputs, 1), -(2.0**_CODE_BITS)))
    for bit in range(_CODE_BITS, _FINEST_BIT - 1, -1):
        is_reached = thresholds.unsqueeze(1).ge(is_on_input @ (medians + 2.0**bit)).at(0)
        is_most = ((is_on_input.t() @ is_reached) * 2).gt(counts.unsqueeze(1)).at(0)
        medians = medians + SecretTensor(2.0**bit) * is_most
    return (medians[:, 0] - 2.0**_FINEST_BIT) * np.isin(np.arange(design.inputs), numbers_of(design))


class Forest:
    """A trained ensemble of trees on shares, as a function from standardised inputs to scores."""

    def __init__(self, card: Card, values: Outputs) -> None:
        self._card = card
        self._values = values
        self._count, self._nodes = values["splits"].shape
        flat = [values[name].reshape(-1) for name in ("splits", "missing_right")]
        runs = chunks(len(flat[0]), card.design.inputs)
        parts = [selectors(card.design, flat[0][run], flat[1][run]) for run in runs]
        self._selectors = SecretTensor.cat(parts).masked().reshape(self._count, self._nodes, -1)
        self._leaves = values["leaves"].masked()

    def __call__(self, inputs: SecretTensor) -> SecretTensor:
        """Send a block of rows down every tree, and add up the leaves that they reach."""
        card = self._card
        scores = self._values["base"] + np.zeros((len(inputs), 1))
        inputs = with_missing_flags(card.design, inputs).masked()
        for run in by_length(chunks(self._count, 1, _TREES_AT_ONCE)):
            shape = len(inputs), run.stop - run.start
            picked = (inputs @ self._selectors[run].reshape(-1, inputs.size(1)).t()).reshape(*shape, -1)
            margins = picked - self._values["thresholds"][run]
            by_score = np.eye(model_shape(card).scores)[np.arange(run.start, run.stop) % model_shape(card).scores]
            scores = scores + leaf_values(margins, self._leaves[run]) @ by_score
        return scores
