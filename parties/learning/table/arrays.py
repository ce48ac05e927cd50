"""A table's one array of inputs, such as an image, kept as its owners input it.

Standardising costs seven times the traffic of the input itself. But an array has one mean and one scale. Taking off the
mean is free, and a network's first layer is linear, so its weights can take the scale: W (g x) = (g W) x. Neither is
opened. An input keeps 22 bits of its declared range.
"""

import numpy as np
from numpy.typing import NDArray

from mpc_service.contract.models.layers import Conv, Dense, Reshape
from mpc_service.contract.plan.layout import Part
from mpc_service.contract.plan.plan import Plan
from parties.engine.ring import blank
from parties.engine.shared import Shared
from parties.learning.linear_algebra import PRECISION
from parties.learning.local.rows import encoded_inputs
from parties.learning.owners import Asked, Owners
from parties.tensor import RowStore, SecretTensor, from_words

FIRST_WEIGHT = "weight:0"
_PRECISION = 20
_UNIT_BITS = 8  # An encoded value is read as 2 to this times smaller, so that a typical array's `gain` is near 1.
_ENCODED_PRECISION = _PRECISION - _UNIT_BITS
_INVERSE_PRECISION = 30


def leaves_scale_to_model(plan: Plan, part: Part) -> bool:
    """Tell whether that part of the table is a `CentredArray`, because it can be and that sends less.

    Training then has to scale the first layer's gradient in each step, which pays for a wide array and few epochs.
    """
    net = plan.model.net
    features = plan.design.features
    if not net or plan.job.privacy or plan.model.card.by_newton or [group.kind for group in features] != ["array"]:
        return False
    if plan.layout.shared_rows or not plan.topology.all_hold_shares:
        return False
    first = next(layer for layer in net.layers if not isinstance(layer, Reshape))
    if not plan.job.trains or part == "holdout":
        return isinstance(first, Dense | Conv)
    training = plan.job.training
    if not isinstance(first, Dense) or len(net.weights) == 1 or training.optimizer == "adam" or plan.stored:
        return False
    return (training.epochs or 1) * first.units < net.inputs


class CentredArray:
    """The inputs less their mean, in a public unit.

    Attributes:
        gain: The secret factor that would standardise them.
    """

    def __init__(self, plan: Plan, owners: Owners, part: Part, mean: SecretTensor, inverse_scale: SecretTensor) -> None:
        slots = plan.layout.own_slots(part)
        self._rows = owners.kept(Asked(encoded_inputs, (plan.design.inputs,), _ENCODED_PRECISION, (part,)), slots)
        self._mean = mean.at(_ENCODED_PRECISION).masked()
        self._offsets = RowStore(sum(slots), 1, _ENCODED_PRECISION)
        self.gain = (inverse_scale * (1 << _UNIT_BITS)).masked()

    def append(self, run: slice, is_present: SecretTensor) -> None:
        """Input the next rows. One that lacks the array is all zeros, and has no mean taken off."""
        self._rows.fill(run)
        self._offsets.append(is_present * self._mean)

    def read(self, index: slice | NDArray[np.int64]) -> SecretTensor:
        """Give some rows with their opening, without a message."""
        offsets = self._offsets.read(index).number.ring
        assert offsets.opening
        masked, mask, _ = self._rows.read(index)
        centred = blank(mask.shape) if offsets.session.is_dealer else masked - offsets.opening.masked
        return from_words(Shared.from_opening(offsets.session, centred, mask - offsets.opening.mask), _PRECISION)

    def folded(self, values: dict[str, SecretTensor]) -> dict[str, SecretTensor]:
        """Turn a network's values into those that give the same scores for these inputs."""
        return values | {FIRST_WEIGHT: (values[FIRST_WEIGHT] * self.gain).at(_PRECISION)}

    def unfolded(self, values: dict[str, SecretTensor]) -> dict[str, SecretTensor]:
        """Turn them back. A constant array has no gain, and gets weights of 0."""
        inverse = self.gain.at(PRECISION).reciprocal(is_signed=False).at(_INVERSE_PRECISION)
        return values | {FIRST_WEIGHT: values[FIRST_WEIGHT].mul(inverse, bound=2**12).at(_PRECISION)}
