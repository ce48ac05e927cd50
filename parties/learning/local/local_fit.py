"""An owner's fit to its own rows, in the clear, about which it expands its log-likelihood.

The pooled maximum of those quadratics is where Newton's method starts. With many like rows at each site it is so near
the optimum that one pass confirms it. Nothing relies on that: a poor start only takes more passes.
"""

import functools
import itertools
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, special

from mpc_service.common.spool import Spooled
from parties.learning.inputs import Floats
from parties.learning.local.blocks import chunks

Basis = Spooled  # An owner's orthonormal factor.
# From a column of coefficients for each linear predictor to the log-likelihood, its gradient and its Gram matrices.
LocalModel = Callable[[Floats], tuple[float, Floats, Floats]]
Correction = Callable[[Floats, Floats], Floats]  # From the fit and its Hessian to a term of the gradient.

_MOST_ITERATIONS = 25
_TOLERANCE = 0.1  # On the gradient's length, over the root of the rows. The expansion makes up for what is left.


def local_expansion(
    model: LocalModel, pattern: Floats, shape: tuple[int, ...], correction: Correction | None = None
) -> tuple[Floats, Floats]:
    """Fit a model on an orthonormal basis of that shape, and give the gradient at zero and the Grams of its expansion.

    The fit has a ridge of 1 on columns of unit variance, so that it exists for three rows or a single class too.
    Any `correction` is added to the gradient.
    """
    rows, width = shape
    predictors = pattern.shape[1]
    if not rows:
        return np.zeros((width, predictors)), np.zeros((len(pattern), width, width))
    root = np.sqrt(rows)

    @functools.lru_cache(maxsize=2)
    def expanded(point: tuple[float, ...]) -> tuple[float, Floats, Floats, Floats]:
        value, gradient, grams = model(np.reshape(point, (predictors, width)).T * root)
        hessian = np.einsum("cab,cij->aibj", pattern, grams).reshape(len(point), -1)
        return value, gradient.T.reshape(-1), hessian, grams

    def loss(point: Floats) -> tuple[float, Floats]:
        value, gradient, _, _ = expanded(tuple(point))
        return float(point @ point) / 2 - value, point - gradient * root

    def curvature(point: Floats) -> Floats:
        return expanded(tuple(point))[2] * rows + np.eye(len(point))

    fit = optimize.minimize(
        loss,
        np.zeros(predictors * width),
        method="trust-exact",
        jac=True,
        hess=curvature,
        options={"maxiter": _MOST_ITERATIONS, "gtol": _TOLERANCE * root, "initial_trust_radius": 4.0},
    )
    _, gradient, hessian, grams = expanded(tuple(fit.x))
    at_zero = gradient + hessian @ fit.x * root
    if correction:
        at_zero = at_zero + correction(fit.x * root, hessian + np.eye(len(hessian)) / rows)
    return at_zero.reshape(predictors, width).T, grams


def logistic_correction(basis: Basis, part: float) -> Correction:
    """Make the mean of the cubic term that the expansion of a two-class model leaves out, for this `part` of all rows.

    At the pooled fit, the gradient differs from the expansion's by half the third derivative times the square of the
    distance from the owner's fit. That square has the mean (1 - part) / Hessian. The term does not shrink with the
    owner's rows, so over fifty owners it adds up to a few standard errors, and would cost a pass.
    """

    def correction(coefficients: Floats, hessian: Floats) -> Floats:
        inverse = np.linalg.inv(hessian)
        total = np.zeros(len(coefficients))
        for _, block in _blocks(basis):
            probabilities = special.expit(block @ coefficients)
            leverages = probabilities * (1 - probabilities) * np.einsum("ij,ij->i", block @ inverse, block)
            total += block.T @ (leverages * (probabilities - 0.5))
        return total * (1 - part)

    return correction


def class_pairs(classes: int) -> tuple[np.ndarray, Floats]:
    """List the pairs of classes, with the multiple of each one's Gram matrix in each block of a logistic Hessian."""
    pairs = np.array(list(itertools.combinations(range(classes), 2)))
    differences = (np.eye(classes)[pairs[:, 0]] - np.eye(classes)[pairs[:, 1]])[:, 1:]
    return pairs, np.einsum("pa,pb->pab", differences, differences)


def multinomial_model(basis: Basis, label: Floats, pairs: np.ndarray) -> LocalModel:
    """Make the logistic model of a one-hot label, with a Gram matrix for each pair of classes."""

    def expanded(coefficients: Floats) -> tuple[float, Floats, Floats]:
        value = 0.0
        gradient = np.zeros_like(coefficients)
        grams = np.zeros((len(pairs), len(coefficients), len(coefficients)))
        for index, block in _blocks(basis):
            logits = np.vstack([np.zeros(len(block)), (block @ coefficients).T])
            logs = special.log_softmax(logits, axis=0)
            probabilities = np.exp(logs)
            value += float((logs * label[index].T).sum())
            gradient += block.T @ (label[index] - probabilities.T)[:, 1:]
            for gram, (first, second) in zip(grams, pairs, strict=True):
                weighted = block * np.sqrt(probabilities[first] * probabilities[second])[:, None]
                gram += weighted.T @ weighted
        return value, gradient, grams

    return expanded


def cox_model(
    basis: NDArray[np.floating],
    exits: np.ndarray,
    entries: np.ndarray,
    events: Floats,
    offset: Floats | int = 0,
    efron: bool = False,
) -> LocalModel:
    """Make Cox's model. A row is at risk for the keys above its entry's, up to its exit's.

    Under Efron's ties, the j-th of d tied events has j / d of their hazards taken out of its risk set.
    """
    is_event = events > 0
    keys, key_of_event, counts = np.unique(exits[is_event], return_inverse=True, return_counts=True)
    firsts = np.searchsorted(keys, entries, "right")
    ends = np.searchsorted(keys, exits, "right")
    in_order = np.sort(key_of_event)
    places_among_ties = np.arange(len(in_order)) - (np.cumsum(counts) - counts)[in_order]
    removed = places_among_ties / counts[in_order] if efron else np.zeros(len(in_order))

    def over_risk_sets(values: Floats) -> Floats:
        changes = np.bincount(ends, values, len(keys) + 1) - np.bincount(firsts, values, len(keys) + 1)
        tied = np.bincount(key_of_event, values[is_event], len(keys))
        return np.asarray(changes[:0:-1].cumsum()[::-1][in_order] - removed * tied[in_order], np.float64)

    def expanded(coefficients: Floats) -> tuple[float, Floats, Floats]:
        predictors = basis @ coefficients[:, 0] + offset
        predictors -= predictors.max()
        hazards = np.exp(predictors)
        risks = np.maximum(over_risk_sets(hazards), 1e-12)  # A smaller difference of running sums is only rounding.
        baseline = np.append(0, np.cumsum(np.bincount(in_order, 1 / risks, len(keys))))
        exposure = baseline[ends] - baseline[firsts]
        exposure[is_event] -= np.bincount(in_order, removed / risks, len(keys))[key_of_event]
        expected = hazards * exposure
        means = np.column_stack([over_risk_sets(hazards * column) for column in basis.T]) / risks[:, None]
        gram = (basis.T * expected) @ basis - means.T @ means
        value = float(events @ predictors - np.log(risks).sum())
        return value, (basis.T @ (events - expected))[:, None], gram[None]

    return expanded


def _blocks(basis: Basis) -> Iterator[tuple[slice, Floats]]:
    for index in chunks(*basis.shape):
        yield index, basis[index].astype(np.float64)
