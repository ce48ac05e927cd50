"""Small matrices on shares, with 40 fractional bits. No step depends on a value."""

from typing import NamedTuple

import numpy as np

from mpc_service.contract.models.scaling import REDUNDANT_BITS
from parties.tensor import SecretTensor

PRECISION = 40


def identity(size: int) -> SecretTensor:
    """Make an identity matrix on shares."""
    return SecretTensor(np.eye(size), precision=PRECISION)


def diagonal(matrix: SecretTensor) -> SecretTensor:
    """Take the diagonal of a square matrix, as a vector."""
    places = np.arange(len(matrix))
    return matrix[places, places]


def balanced(rows: SecretTensor, floor_bits: int = -20) -> tuple[SecretTensor, SecretTensor, SecretTensor]:
    """Scale each row by a power of two, so that its squares can be summed in fixed point.

    The results are the scaled rows, the scale taken out of each, and the inverse of that scale. A row's magnitudes then
    add up to between 1 and 2. If they were below 2^floor_bits, all three results are 0.
    """
    scale, inverse_scale = rows.abs().sum(1, keepdim=True).magnitude(floor_bits)
    return rows * inverse_scale, scale, inverse_scale


def whitening(gram: SecretTensor) -> SecretTensor:
    """Find an upper triangular T such that T'GT is the identity, but with zeros for each redundant column.

    This is Gram-Schmidt by halves. What is left of the later columns is taken as a quadratic form in G, so an error in
    the earlier columns' factor reaches it only squared.
    """
    if len(gram) == 1:
        return gram.inv_sqrt(REDUNDANT_BITS)
    half = len(gram) // 2
    rest = len(gram) - half
    first = whitening(gram[:half, :half])
    with_first = gram[:, :half] @ first
    explained = SecretTensor.cat([first, with_first]) @ with_first[half:].t()
    residuals = SecretTensor.cat([explained[:half].neg(), identity(rest)])
    second = whitening(residuals.t() @ (gram[:, half:] - explained[half:]))
    below = SecretTensor(np.zeros((rest, half)), precision=PRECISION)
    return SecretTensor.cat([SecretTensor.cat([first, below]), residuals @ second], 1)


class Whitening(NamedTuple):
    """A factor that whitens the columns of a Gram matrix, with the outcome of its check."""

    factor: SecretTensor
    kept: SecretTensor  # Which columns the factor keeps.
    failed: SecretTensor  # Whether it failed to whiten them to within 1%.


def checked_whitening(gram: SecretTensor) -> Whitening:
    """Find the whitening factor, and check on shares that it takes the kept columns to the identity."""
    factor = whitening(gram)
    white = factor.t() @ (gram @ factor)
    kept = diagonal(white).gt(0.5)
    residuals = white - kept * np.eye(len(gram))
    errors = SecretTensor.cat([residuals, residuals.neg()], 1).clamp(0, 1).sum(1)
    return Whitening(factor, kept, errors.gt(0.01).sum().gt(0))
