"""The covariance of a regression's coefficients, on shares. It is never opened.

It is that of the coefficients of the standardised table. Unlike the whitened coordinates, those are common to all fits
under one scaling, so that such fits can be pooled. Variances span too many magnitudes for fixed point, so each
coefficient has a unit of its own.
"""

from typing import NamedTuple

from parties.learning.linear_algebra import PRECISION, balanced
from parties.tensor import SecretTensor, padded

_LEAST_VARIANCE_BITS = -38


class Covariance(NamedTuple):
    """The covariance of coefficients i and j is `matrix[i, j] * units[i] * units[j]`, over the padded size.

    The coefficients are in one line: those of each linear predictor in turn, with its intercept first. One that is not
    estimated has zeros. Clustered errors lack their small-sample correction, which is applied in the clear.

    Attributes:
        matrix: Its diagonal should be near 1. After one fit, it is the matrix of correlations.
        units: After one fit, the standard errors times the root of the padded size.
    """

    matrix: SecretTensor
    units: SecretTensor

    def in_units(self, units: SecretTensor) -> SecretTensor:
        """Give the matrix that goes with other units, which must not be a thousand times smaller than these."""
        ratios = (self.units * units.reciprocal(is_signed=False)).at(PRECISION)
        return (self.matrix * (ratios.unsqueeze(1) * ratios)).at(PRECISION)

    def spreads(self, weights: SecretTensor) -> SecretTensor:
        """Give the standard error, times the root of the size, of each row's combination of the coefficients.

        The magnitudes in a row of weights may add up to at most 2.
        """
        rows, lengths, _ = balanced((weights * self.units).at(PRECISION))
        return ((rows @ self.matrix) * rows).sum(1).sqrt() * lengths[:, 0]


def covariance_along(directions: SecretTensor, middle: SecretTensor, scale: SecretTensor) -> Covariance:
    """Give the covariance D M D' s^2 / size, for `directions` D, a `middle` M and a `scale` s for all or for each row.

    Each direction is brought to a variance of 1 before the last products, so that their rounding costs nearly
    collinear directions no digits.
    """
    rows, lengths, _ = balanced(directions)
    variances = ((rows @ middle) * rows).sum(1).at(PRECISION)
    inverse_roots = variances.inv_sqrt(_LEAST_VARIANCE_BITS).at(PRECISION)
    standardised = (rows * inverse_roots.unsqueeze(1)).at(PRECISION)
    correlations = (standardised @ middle) @ standardised.t()
    return Covariance(correlations.at(PRECISION), (variances * inverse_roots * lengths[:, 0] * scale).at(PRECISION))


def for_each_predictor(matrix: SecretTensor, predictors: int) -> SecretTensor:
    """Repeat a matrix along the diagonal, so that it applies to each linear predictor's coefficients."""
    width = matrix.size(1)
    margins = [(place * width, (predictors - 1 - place) * width) for place in range(predictors)]
    return SecretTensor.cat([padded(matrix, [(0, 0), margin]) for margin in margins])
