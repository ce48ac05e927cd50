"""A random-effects meta-analysis of the sites' estimates on shares, by DerSimonian and Laird's method of moments.

A site gives its estimate over its standard error, and the logarithm of that error. Variances stay logarithms
throughout, so neither a coefficient's unit nor a large gap between the sites' precisions can leave the engine's range.
"""

import math
from typing import NamedTuple

import numpy as np

from mpc_service.contract.tasks.additions.heterogeneity import Q_UNIT
from parties.learning.linear_algebra import PRECISION
from parties.learning.local.heterogeneity import ABSENT
from parties.tensor import SecretTensor

_LEAST_EXCESS = 2.0**-30


class Pooled(NamedTuple):
    """The outcome of the meta-analysis."""

    z: SecretTensor  # The pooled estimate over its standard error.
    log_error: SecretTensor  # The logarithm of that error.
    log_tau2: SecretTensor  # The logarithm of the variance between sites. It is far below 0 if that is 0.
    q: SecretTensor  # Cochran's Q, over Q_UNIT.


def pool(z: SecretTensor, log_errors: SecretTensor, count: SecretTensor) -> Pooled:
    """Pool the sites' estimates. `count` says how many sites have one; the others have a z of 0 and an ABSENT error."""
    log_weights = log_errors * -2
    log_total = _log_sum_exp(log_weights)
    root_shares = ((log_weights - log_total) * 0.5).at(PRECISION).exp()
    fixed_z = (z * root_shares).sum()
    q = ((z - root_shares * fixed_z) * (1 / math.sqrt(Q_UNIT))).at(PRECISION).square().sum().at(PRECISION)

    # The excess of Q is divided by sum(w) - sum(w^2) / sum(w), which is twice the sum over pairs of w w' over sum(w).
    first, second = np.triu_indices(len(z), 1)
    log_divisor = _log_sum_exp(log_weights[first] + log_weights[second]) + math.log(2) - log_total
    excess = (q - (count - 1).at(PRECISION) * (1 / Q_UNIT)).at(PRECISION)
    floor = -4 * ABSENT
    log_tau2 = (excess.log() + math.log(Q_UNIT) - log_divisor - floor) * excess.gt(_LEAST_EXCESS).at(0) + floor

    parts = SecretTensor.cat([(log_errors * 2).unsqueeze(1), log_tau2.reshape(1, 1).expand((len(z), 1))], 1)
    log_variances = _log_sum_exp(parts)
    log_error = (_log_sum_exp(log_variances.neg()) * -0.5).at(PRECISION)
    pooled_z = (z * (log_error + log_errors - log_variances).exp()).sum()
    return Pooled(pooled_z, log_error, log_tau2, q)


def _log_sum_exp(logs: SecretTensor) -> SecretTensor:
    """Give the logarithm of the sum of the exponentials, along the last dimension."""
    last = logs.dim() - 1
    largest = logs.amax(last)
    return ((logs - largest).exp().sum(last, keepdim=True).log() + largest).squeeze(last)
