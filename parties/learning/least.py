"""The owners' least numbers of rows, on shares."""

import numpy as np

from mpc_service.contract import limits
from parties.learning.inputs import Inputs
from parties.learning.sums import Sums
from parties.learning.table import Outputs
from parties.tensor import SecretTensor, one_each


def least_count(own: Inputs) -> SecretTensor:
    """The highest of the parties'."""
    return _of_each(own.least_count).amax(0)[0]


def few_rows(sums: Sums, own: Inputs, tallies: SecretTensor) -> Outputs:
    """No owner can count shared rows for its own policy."""
    return {"fault:few": _of_each(own.least_rows).gt(tallies[0])} if sums.shared else {}


def _of_each(least: int) -> SecretTensor:
    return one_each(np.array(min(least, limits.ROWS + 1)), 0)
