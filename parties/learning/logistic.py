"""Newton's method for binary and multinomial logistic regression, on a whitened copy of the table.

The first class is the reference. Gradients and Hessians are divided by `size`, a power of two at or above the rows.
"""

import itertools

import numpy as np

from mpc_service.contract.outputs import INVERSE_UNIT
from parties.learning.clusters import Clusters
from parties.learning.linear_algebra import PRECISION, invert, whitened
from parties.learning.table import Table, by_length, chunks, total
from parties.tensor import SecretTensor

_COEFFICIENT_PRECISION = 20
_PROBABILITY_PRECISION = 30
# Where a column separates the classes, the curvature vanishes and only rounding is left in the gradient. Adding this
# to the Hessian keeps such a step short, and does not move the optimum.
_DAMPING = 2.0**-22
_RIDGE = 2.0**-30  # The same for the Hessian that gives the standard errors, which must not feel it.
_UNKNOWABLE = 2.0**20  # A variance this many times that of least squares comes from rows that are all but certain.
_DECREMENT = 2e-3  # The optimum must be nearer than the root of this, 0.045 standard errors.


def curvature_bound(classes: int) -> float:
    """No row adds more to the Hessian than this times its outer product."""
    return 0.25 if classes == 2 else 0.5


class Newton:
    def __init__(
        self, table: Table, factor: SecretTensor, kept: SecretTensor, penalty: SecretTensor | None, size: int
    ) -> None:
        self._classes = table.design.classes
        self._columns = len(factor)
        self._size = size
        self._pairs = np.array(list(itertools.combinations(range(self._classes), 2)))
        self._chunks = chunks(table.store.rows, max(32, self._columns * len(self._pairs)))
        self._white = whitened(table, factor, size)
        self._penalty = None if penalty is None else factor.t() @ (penalty @ factor)
        self.coefficients = SecretTensor(np.zeros((self._columns, self._classes - 1)), precision=PRECISION)
        idle = (kept.neg() + 1) * (0.125 * np.eye(self._columns))  # Dropped columns would leave the Hessian singular.
        self._constant = idle + (0 if self._penalty is None else self._penalty)

    def step(self, count: int) -> None:
        """Make step number `count`. Curvature falls slowly from step to step, so early inverses take less work."""
        self._aim(_DAMPING, least=max(_DAMPING, 0.125 / 4**count), error=1e-2)
        self.coefficients.copy_(self.coefficients + self._step.reshape(-1, self._columns).t())

    def finish(self) -> None:
        """Work out one more step, precisely, for `unfinished` and `deviations` to judge by. It is not taken."""
        self._aim(_RIDGE, least=_RIDGE, error=1e-5)

    def unfinished(self) -> SecretTensor:
        """Whether the optimum is still far, or the coefficients are so large that predictions could overflow."""
        decrement = (self._gradient * self._step).sum()
        huge = self.coefficients.abs().gt(2.0**21 / np.sqrt(self._size * self._columns)).sum()
        return (decrement.abs().gt(_DECREMENT / self._size + 2.0**-36) + huge).gt(0)

    def deviations(self, directions: SecretTensor) -> tuple[SecretTensor, SecretTensor]:
        """By class and direction: the standard error times sqrt(size / INVERSE_UNIT), and whether it is separated.

        A separated coefficient has no finite estimate. Either it still moves by about 1 a step, or its rows have
        saturated and add no curvature.
        """
        norms = directions.square().sum(1)
        variances, moves = [], []
        for start in range(0, len(self._inverse), self._columns):
            block = slice(start, start + self._columns)
            variances.append(((directions @ self._inverse[block, block]) * directions).sum(1).unsqueeze(0))
            moves.append((directions @ self._step[block]).t())
        variance, move = SecretTensor.cat(variances), SecretTensor.cat(moves).clamp(-64, 64)
        flat = variance.gt(norms * (_UNKNOWABLE / INVERSE_UNIT))
        moving = move.square().gt(norms * (0.1 / self._size))
        return variance.sqrt(), (flat + moving).gt(0)

    def clustered(
        self, directions: SecretTensor, clusters: Clusters, table: Table
    ) -> tuple[SecretTensor, SecretTensor]:
        """By class and direction: the standard error over 2 INVERSE_UNIT / sqrt(size). And the number of groups."""
        coefficients = self.coefficients.at(_COEFFICIENT_PRECISION)

        def residuals(index: slice) -> SecretTensor:
            white, label = self._read(index)
            return (label - self._chances(white, coefficients))[:, 1:]

        meat, blocks = clusters.meat(table, self._white, residuals), range(0, len(self._inverse), self._columns)
        bread = SecretTensor.cat([directions @ self._inverse[start : start + self._columns] for start in blocks])
        return meat.deviations(bread).reshape(len(blocks), -1), meat.groups

    def log_likelihood(self) -> SecretTensor:
        coefficients = self.coefficients.at(_COEFFICIENT_PRECISION)

        def of_chunk(index: slice) -> SecretTensor:
            white, label = self._read(index)
            return (_with_reference(self._logits(white, coefficients)).log_softmax(1) * label).sum()

        return total(map(of_chunk, by_length(self._chunks)))

    def _aim(self, ridge: float, least: float, error: float) -> None:
        gradient, hessian = self._derivatives()
        most = 1.05 * curvature_bound(self._classes)
        self._inverse = invert(hessian + ridge * np.eye(len(hessian)), least, most, error)
        self._gradient = gradient.t().reshape(-1, 1)
        self._step = self._inverse @ self._gradient * INVERSE_UNIT

    def _derivatives(self) -> tuple[SecretTensor, SecretTensor]:
        free, columns = self._classes - 1, self._columns
        coefficients = self.coefficients.at(_COEFFICIENT_PRECISION)
        sums = total(self._sums(index, coefficients) for index in by_length(self._chunks))
        sums = (sums * (1 / self._size)).at(PRECISION)
        gradient, by_pair = sums[:, :free], sums[:, free:].reshape(columns, -1, columns)
        if self._penalty is not None:
            gradient = gradient - self._penalty @ self.coefficients

        # The Hessian is the sum over pairs of classes of (e_a - e_b)(e_a - e_b)' times that pair's block. Written so,
        # rounding in the probabilities cannot give it a negative eigenvalue.
        differences = (np.eye(self._classes)[self._pairs[:, 0]] - np.eye(self._classes)[self._pairs[:, 1]])[:, 1:]
        signs = np.einsum("pa,pb->pab", differences, differences).reshape(len(self._pairs), -1)
        blocks = by_pair.transpose(1, 2).reshape(columns * columns, -1) @ signs
        blocks = blocks + self._constant.reshape(-1, 1) * np.eye(free).reshape(1, -1)
        hessian = blocks.reshape(columns, columns, free, free).transpose(0, 2).transpose(1, 2).transpose(2, 3)
        hessian = hessian.reshape(free * columns, free * columns)
        return gradient, (hessian + hessian.t()) * 0.5

    def _sums(self, index: slice, coefficients: SecretTensor) -> SecretTensor:
        """The rows' part of the gradient, beside their part of each pair's block. Padding is all zero and adds none."""
        white, label = self._read(index)
        chances = self._chances(white, coefficients).masked()
        weights = chances[:, self._pairs[:, 0]].mul(chances[:, self._pairs[:, 1]], bound=2)
        weighted = weights.unsqueeze(2).mul(white.unsqueeze(1), bound=2.0**12).reshape(len(white), -1)
        # No sum exceeds `size`, by Cauchy-Schwarz, so this many bits keep the product exact.
        precision = min(_PROBABILITY_PRECISION, 62 - self._white.precision - self._size.bit_length())
        right = SecretTensor.cat([(label - chances)[:, 1:], weighted], 1).at(precision)
        return white.t().matmul(right, bound=2 * self._size)

    def _chances(self, white: SecretTensor, coefficients: SecretTensor) -> SecretTensor:
        logits = self._logits(white, coefficients)
        if self._classes > 2:
            return _with_reference(logits).softmax(1)
        positive = logits.sigmoid()
        return SecretTensor.cat([positive.neg() + 1, positive], 1)

    def _read(self, index: slice) -> tuple[SecretTensor, SecretTensor]:
        block = self._white.read(index)
        return block[:, : self._columns], block[:, self._columns :]

    @staticmethod
    def _logits(white: SecretTensor, coefficients: SecretTensor) -> SecretTensor:
        return (white @ coefficients).at(_PROBABILITY_PRECISION)


def _with_reference(logits: SecretTensor) -> SecretTensor:
    return SecretTensor.cat([logits[:, :1] * 0, logits], 1)
