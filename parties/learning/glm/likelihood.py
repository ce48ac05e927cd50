"""What Newton's method needs to know of a model. Log-likelihoods and their derivatives are divided by the size."""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

import numpy as np

from parties.learning.glm.robust_covariance import Scores
from parties.learning.inputs import Floats
from parties.learning.linear_algebra import PRECISION
from parties.learning.local import factors
from parties.learning.owners import Asked
from parties.learning.table.factored_rows import FactoredRows
from parties.learning.table.pooled import Outputs
from parties.learning.table.white_rows import WhiteRows, row_precision
from parties.tensor import SecretTensor, linear

EXPONENTIAL_SLACK = 2.0**-15  # The `value_slack` of a likelihood that sums exponentials, which are less exact.
_SUMMED_BITS = 40
_FINE_CELLS = 1 << 18  # Up to this many, a further limb of the weights costs too little to matter.


class Problem(NamedTuple):
    """A regression's rows, with the factor that whitens their columns."""

    rows: FactoredRows
    factor: SecretTensor
    kept: SecretTensor  # Which columns the factor keeps.
    curvature: SecretTensor  # The matrix that the factor whitens.
    penalty: SecretTensor | None  # The Hessian of any L2 penalty, over the size.
    offset: SecretTensor | None  # A column that is added to the linear predictor.
    weights: SecretTensor | None  # A column of row weights whose mean is 1. That of padding is 0.
    origin: SecretTensor | None = None  # The standardised coefficients that whitened ones of 0 stand for, if not 0.

    @property
    def row_weights(self) -> SecretTensor:
        """The weights or, if the job has none, 1 for each row."""
        return self.rows.is_row if self.weights is None else self.weights


class Expansion(NamedTuple):
    """A log-likelihood to the second order, at some coefficients."""

    gradient: SecretTensor  # A column for each linear predictor.
    grams: SecretTensor  # The stack of matrices that `Likelihood.pattern` makes into minus the Hessian.
    mean_weight: SecretTensor  # That of a row in them.
    value: SecretTensor | None = None  # Up to a constant. Without it, every step is taken in full.
    is_settled: SecretTensor | int = 1  # Whether any parameter besides the coefficients has converged.


class Likelihood(ABC):
    """A concave log-likelihood in the whitened coefficients.

    Attributes:
        white: The whitened rows.
        pattern: For each Gram matrix, the multiple of it in each block of the Hessian, by pair of linear predictors.
        coupling: The same for an L2 penalty.
        curvature_bound: The most that the Hessian's eigenvalues can be, if a public number bounds them.
        value_floor: A value below which coefficients are worse than all zeros.
        value_slack: The largest fall of the value that may be only rounding.
        inverse_information: What the log-likelihood has been multiplied by, to bring its curvature near 1.
        needs_fine_rows: Whether standard errors can be so small that coarse rows would move the estimates.
        least_ridge: What keeps the Hessian positive definite against rounding.
        has_own_information: Whether `information` differs from what steps use.
        understates_steps: Whether a step may be far shorter than Newton's, so that the estimates need a last check.
        is_fitted_by_owners: Whether `local.factors.expansion` has the same model for an owner's rows in the clear.
    """

    needs_fine_rows: ClassVar[bool] = False
    value_slack: ClassVar[float] = 2.0**-20
    least_ridge: ClassVar[float] = 2.0**-34
    has_own_information: ClassVar[bool] = False
    understates_steps: ClassVar[bool] = False
    is_fitted_by_owners: ClassVar[bool] = False

    def __init__(self, problem: Problem, pattern: Floats | None = None) -> None:
        self.problem = problem
        self.size = problem.rows.size
        self.pattern = np.ones((1, 1, 1)) if pattern is None else pattern
        self.coupling = np.ones((1, 1))
        self.curvature_bound: float | None = None
        self.value_floor = -1024.0
        self.inverse_information: SecretTensor | None = None
        is_small = self.size * len(problem.factor) * len(self.pattern) <= _FINE_CELLS
        # Under weights or a penalty, a finite estimate can rest on far less information than one event gives.
        is_fine = is_small or self.needs_fine_rows or problem.weights is not None or problem.penalty is not None
        self.white = WhiteRows(problem.rows, problem.factor, row_precision(self.size, is_fine))

    @property
    def state(self) -> Outputs:
        """The further tensors that passes change in place, and that a checkpoint must hold."""
        return {}

    @property
    def faults(self) -> Outputs:
        """The flags for rows that this likelihood can make nothing of."""
        return {}

    @abstractmethod
    def expand(self, coefficients: SecretTensor) -> Expansion:
        """Make one pass over the rows, at coefficients that have a column for each linear predictor."""

    @abstractmethod
    def findings(self, coefficients: SecretTensor, value: SecretTensor | None) -> Outputs:
        """Give `fit` and any further findings at the estimates, where the log-likelihood has that value.

        A `fault:newton` among them counts the further reasons why the fit has failed.
        """

    @abstractmethod
    def scores(self) -> Scores:
        """Give the rows' scores in the last pass, for the sandwich covariance."""

    def information(self, coefficients: SecretTensor) -> Expansion:
        """Make the pass at the estimates whose Hessian gives the standard errors."""
        return self.expand(coefficients)

    def mean_squared_residual(self, expansion: Expansion) -> SecretTensor:
        """Give that of the rows in the last pass, which made this expansion. Under the model, it is the mean weight."""
        return expansion.mean_weight

    def start(self) -> Expansion:
        """Give a quadratic about zero whose maximum is the first point to try.

        If the owners have all the rows and need no secret, it is the sum of the expansions about their own fits.
        """
        rows = self.problem.rows
        width = rows.columns.width
        predictors = self.pattern.shape[1]
        needs_secrets = self.problem.weights is not None or self.problem.offset is not None
        if rows.table or needs_secrets or not self.is_fitted_by_owners:
            return self.expand(SecretTensor(np.zeros((len(self.problem.factor), predictors)), precision=PRECISION))

        shared = rows.owners.each(Asked(factors.expansion, (predictors + len(self.pattern) * width, width), PRECISION))
        by_owner = shared[:, predictors:].reshape(len(shared), -1, width, width)
        pooled_gradient, pooled_grams = self.white.from_bases(shared[:, :predictors].transpose(1, 2), by_owner)
        return Expansion(pooled_gradient, pooled_grams, SecretTensor(0.25))

    def predictors(self, coefficients: SecretTensor) -> SecretTensor:
        """Give each row's linear predictors, with any offset."""
        return self.with_offset(self.white.times(coefficients))

    def with_offset(self, product: SecretTensor) -> SecretTensor:
        """Add the offset, if there is one, to the rows' product with the coefficients."""
        return product if self.problem.offset is None else product + self.problem.offset

    def over_size(self, values: SecretTensor) -> SecretTensor:
        """Divide by the size, and so make room for a sum over all the rows."""
        return (values * (1 / self.size)).at(PRECISION)

    def mean(self, terms: SecretTensor) -> SecretTensor:
        """Sum the rows' terms and divide by the size."""
        return sum_over_size(terms, self.size)


def sum_over_size(terms: SecretTensor, size: int) -> SecretTensor:
    """Sum terms and divide by the size. They are summed exactly in the largest groups that cannot overflow."""
    group = 1 << max(0, _SUMMED_BITS - terms.number.scale)
    sums = linear(terms, lambda ring: np.add.reduceat(ring.reshape(-1), np.arange(0, ring.size, group)))
    return (sums * (1 / size)).at(PRECISION).sum()
