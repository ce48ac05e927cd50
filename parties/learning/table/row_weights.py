"""The weights of a regression's rows on shares, scaled to a mean of 1, and the Gram matrix under them."""

import math

from mpc_service.contract.errors import required
from parties.learning.linear_algebra import PRECISION, Whitening, checked_whitening, diagonal, identity
from parties.learning.local.rows import row_weights
from parties.learning.owners import Asked
from parties.learning.table.factored_rows import FactoredRows
from parties.learning.table.pooled import by_rows
from parties.learning.table.white_rows import WhiteRows, row_precision
from parties.tensor import Join, SecretTensor

_LEAST_MEAN = 2.0**-20  # Of the top of the range. The reciprocal of a smaller mean could overflow.
# The rows on which a coefficient rests must have this much of the mean weight, or the sums for its standard error have
# too few digits. They must also have this many rounding units of the rows, or the other rows' rounding moves it.
_LEAST_WEIGHT = 2.0**-12
_LEAST_ROUNDING_UNITS = 128


def column_weights(rows: FactoredRows, join: Join | None) -> SecretTensor:
    """Share the column that `data.weights` names, as parts of the top of its range."""
    plan = rows.plan
    asked = Asked(row_weights, (1,), PRECISION)
    if join:
        owner = plan.owner(required(plan.job.data.weight_column).column)
        return rows.owners.matched(join, owner, asked)[: len(rows.is_row)] * rows.is_row
    return rows.owners.rows(asked, rows.slots)


class RowWeights:
    """The weights of the training rows.

    Attributes:
        values: A column of weights, with 0 for padding.
        given: The same before they were scaled, from 0 to 1.
        is_too_narrow: Whether they fill too little of that range to keep their digits.
        standardised: The rows of the standardised table: the weight, the inputs and a numeric label.
        gram: The Gram matrix of those, as in `table.gram`, but weighted.
        whitening: The factor that whitens that matrix, without the label.
    """

    def __init__(self, rows: FactoredRows, given: SecretTensor) -> None:
        plan = rows.plan
        self.given = given
        self.is_too_narrow = (given.sum() - rows.is_row.sum().at(PRECISION) * _LEAST_MEAN).lt(0).at(0)
        inverse_mean = given.sum().reciprocal(is_signed=False) * rows.is_row.sum()
        self.values = (given * inverse_mean).at(PRECISION)

        columns = identity(1 + len(rows.columns.places))
        self.standardised = WhiteRows(rows, columns, row_precision(rows.size, is_fine=True))
        _, grams = self.standardised.moments(self.values, self.values, (rows.size.bit_length(), 24))
        self.gram: SecretTensor = grams[0]
        inputs = slice(1 + plan.design.inputs)
        self.whitening = checked_whitening(self.gram[inputs, inputs])

    def effective_part(self) -> SecretTensor:
        """Give Kish's effective number of rows over their number, which is 1 over the weights' mean square."""
        size = self.standardised.size
        (squares,) = by_rows(lambda block: [(block * (1 / size)).at(PRECISION) * block], [self.values], cost=2)
        return (self.values.sum() * (1 / size)).at(PRECISION) * squares.sum().reciprocal(is_signed=False)

    def faults(self, unweighted: Whitening) -> SecretTensor:
        """Flag weights that fill too little of their range, and weights that leave next to nothing of some column."""
        least_weight = max(_LEAST_WEIGHT, _LEAST_ROUNDING_UNITS * 2.0**-self.standardised.precision)
        is_shrunk = (diagonal(self.whitening.factor) * math.sqrt(least_weight) - diagonal(unweighted.factor)).gt(0)
        is_lost = (is_shrunk.at(0) + 1 - self.whitening.kept.at(0)) * unweighted.kept.at(0)
        return SecretTensor.cat([self.is_too_narrow.reshape(1), is_lost.sum().gt(0).at(0).reshape(1)])
