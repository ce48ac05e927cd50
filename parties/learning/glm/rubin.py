"""Rubin's rules on shares. No single fit's coefficients or covariance leave them.

With m fits, the estimate is their mean. Its covariance is T = W + (1 + 1/m) B, where W is the mean of their covariances
and B is the covariance of their coefficients. A joint test is the Wald statistic under W, over 1 + r. There r is the
mean relative increase in variance over the term's k coefficients, tr((T - W) W^-1) / k.
"""

import math

import numpy as np

from mpc_service.contract.kinds import hypotheses_of
from mpc_service.contract.models.cards import Card
from mpc_service.contract.results.imputation import RELATIVE_INCREASE, WITHIN, WITHIN_FINDINGS
from parties.learning.glm.covariance import Covariance
from parties.learning.glm.wald import findings_from
from parties.learning.linear_algebra import PRECISION, diagonal, whitening
from parties.learning.table.pooled import Outputs, total
from parties.learning.table.scaling import Scaling
from parties.tensor import SecretBuffer, SecretTensor, alike

_LARGEST_DEVIATION = 512  # Of a fit from the mean, in standard errors. The squares of larger ones could overflow.
_LEAST_VARIANCE_BITS = -20


class RubinPool:
    """Gathers `count` fits of one model under one scaling, and pools them. `size` is the padded size."""

    def __init__(self, card: Card, count: int, size: int) -> None:
        self._card = card
        self._count = count
        self._size = size
        self._predictors = hypotheses_of(card).predictors
        self._lines: list[SecretBuffer] = []  # The coefficients, the units and the matrix, with a line for each fit.

    def add(self, number: int, coefficients: SecretTensor, covariance: Covariance) -> None:
        """Keep one fit, whose coefficients have a column for each linear predictor."""
        lines = [part.reshape(-1) for part in (coefficients.t(), covariance.units, covariance.matrix)]
        self._lines = self._lines or [SecretBuffer(self._count, len(line), PRECISION) for line in lines]
        for buffer, line in zip(self._lines, lines, strict=True):
            buffer[number] = line

    def findings(self, scaling: Scaling, kept: SecretTensor) -> tuple[Outputs, SecretTensor]:
        """Give the pooled model's findings and what its degrees of freedom need, and flag fits that are too far apart.

        `kept` says which columns have an estimate, which must be the same in all the fits.
        """
        by_fit, units_by_fit, matrices = self._lines
        mean = self._mean(by_fit[:])
        units = self._mean(units_by_fit[:])
        shape = len(mean), len(mean)
        covariances = (
            Covariance(matrices[number].reshape(shape), units_by_fit[number])
            for number in alike(range(self._count), lambda _: 0)
        )
        within = total((own.in_units(units) * (1 / self._count)).at(PRECISION) for own in covariances)

        all_kept = SecretTensor.cat([kept.at(0)] * self._predictors)
        distances = (by_fit[:] - mean) * all_kept
        shrunk = (distances * (math.sqrt(self._size) / _LARGEST_DEVIATION)).at(PRECISION)
        is_far = (SecretTensor.cat([shrunk, shrunk.neg()]) - units).gt(0).at(0).sum().gt(0)
        weight = math.sqrt((1 + 1 / self._count) / (self._count - 1) * self._size)
        deviations = ((distances * units.reciprocal(is_signed=False)).at(PRECISION) * weight).at(PRECISION)
        between = (deviations.t() @ deviations).at(PRECISION)

        coefficients = mean.reshape(self._predictors, -1).t()
        pooled = findings_from(self._card, scaling, coefficients, _normalised(within + between, units), kept)
        under_within = findings_from(self._card, scaling, coefficients, _normalised(within, units), kept)
        pooled |= {WITHIN + name: under_within[name] for name in WITHIN_FINDINGS if name in under_within}
        if "wald" in pooled:
            increases = self._relative_increases(within, deviations, all_kept)
            pooled["wald"] = under_within["wald"] * (increases + 1).inv_sqrt()
            pooled["wald_resolved"] = under_within["wald_resolved"]
            pooled[RELATIVE_INCREASE] = increases * under_within["wald_resolved"].at(0)
        return pooled, is_far

    def _mean(self, lines: SecretTensor) -> SecretTensor:
        return (lines * (1 / self._count)).at(PRECISION).sum(0)

    def _relative_increases(self, within: SecretTensor, deviations: SecretTensor, kept: SecretTensor) -> SecretTensor:
        """Give r for each joint term. T - W is the Gram matrix of `deviations`, so the trace is a sum of squares."""
        width = len(within) // self._predictors
        traces = []
        counts = []
        for columns in hypotheses_of(self._card).joint_terms.values():
            places = np.add.outer(np.arange(self._predictors) * width, columns).reshape(-1)
            white = deviations[:, places] @ whitening(within[np.ix_(places, places)])
            traces.append(white.square().sum().reshape(1))
            counts.append(kept[places].sum().reshape(1))
        inverse_counts = SecretTensor.cat(counts).at(PRECISION).reciprocal(is_signed=False)
        return (SecretTensor.cat(traces) * inverse_counts).at(PRECISION)


def _normalised(matrix: SecretTensor, units: SecretTensor) -> Covariance:
    """Move a covariance's diagonal into its units, which leaves the matrix of correlations."""
    variances = diagonal(matrix)
    inverse_roots = variances.inv_sqrt(_LEAST_VARIANCE_BITS).at(PRECISION)
    correlations = (matrix * inverse_roots.unsqueeze(1)) * inverse_roots
    return Covariance(correlations.at(PRECISION), (variances * inverse_roots * units).at(PRECISION))
