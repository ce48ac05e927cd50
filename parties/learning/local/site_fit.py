"""One coefficient and its standard error, from the model that an owner fits to its own rows in the clear.

The other inputs are replaced by an orthonormal basis, and the chosen one by what they leave of it. That changes neither
the coefficient nor its standard error, and drops the inputs that are constant or redundant at this site.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import linalg, special

from mpc_service.contract.errors import required
from mpc_service.contract.job.design import SPAN
from mpc_service.contract.kinds.cox import CoxRegression
from mpc_service.contract.kinds.linear import LinearRegression
from mpc_service.contract.kinds.logistic import LogisticRegression
from mpc_service.contract.kinds.poisson import PoissonRegression
from mpc_service.contract.plan.plan import Plan
from parties.learning.inputs import Floats
from parties.learning.local.local_fit import LocalModel, cox_model
from parties.learning.local.survival import keys_in_the_clear

_REDUNDANT = 1e-7  # An input is redundant if the others leave less than this part of its length.
_MOST_ITERATIONS = 200
_MOST_HALVINGS = 40
_DECREMENT = 1e-10
_RIDGE = 1e-13  # Of the information's trace. It lets other coefficients be separated, or absorbed by the strata.


class SiteRows(NamedTuple):
    """An owner's training rows, as the site's own model takes them."""

    basis: Floats  # Orthonormal, with the chosen input's residual last.
    length: float  # That of the residual before it was normalised, in the input's raw units.
    label: Floats
    offset: Floats


class SiteEstimate(NamedTuple):
    """A coefficient in raw units."""

    estimate: float
    standard_error: float


def site_rows(plan: Plan, encoded: Floats, chosen: int) -> SiteRows | None:
    """Prepare an owner's encoded rows, or return None if the other inputs leave nothing of the `chosen` one.

    A missing number is replaced by the site's own mean, since the pooled mean is secret.
    """
    design = plan.design
    groups = [design.features[group] for group in design.input_groups]
    inputs = encoded[:, : design.inputs]
    is_given = ~np.isnan(inputs)
    means = np.nansum(inputs, 0) / np.maximum(is_given.sum(0), 1)
    centred = np.where(is_given, inputs - means, 0)
    lengths = np.linalg.norm(centred, axis=0)
    varies = lengths > 1e-11 * np.sqrt(len(inputs)) * np.abs(means)  # Less than that is only rounding.
    if not varies[chosen]:
        return None

    offset = np.zeros(len(inputs))
    is_other = varies & (np.arange(design.inputs) != chosen)
    if plan.job.data.has_fixed_term:
        offset = centred[:, 0] * groups[0].unit
        is_other[0] = False
    constant = np.full(len(inputs), len(inputs) ** -0.5)
    others = linalg.orth(np.column_stack([constant, centred[:, is_other] / lengths[is_other]]), _REDUNDANT)
    residual = centred[:, chosen] - others @ (others.T @ centred[:, chosen])
    length = float(np.linalg.norm(residual))
    if length < _REDUNDANT * lengths[chosen]:
        return None

    label = encoded[:, design.inputs :]
    label = label * design.label.unit + design.label.origin if design.label else label / SPAN
    return SiteRows(np.column_stack([others, residual / length]), length * groups[chosen].unit, label, offset)


def fit_site(plan: Plan, rows: SiteRows) -> SiteEstimate | None:
    """Estimate the chosen input's coefficient, or return None if it has no finite estimate at this site."""
    found = _FITS[plan.model.kind.name](plan, rows)
    if found is None:
        return None
    return SiteEstimate(found.estimate / rows.length, found.standard_error / rows.length)


def _linear(plan: Plan, rows: SiteRows) -> SiteEstimate | None:
    label = rows.label[:, 0] - rows.offset
    label = label - label.mean()
    coefficients = rows.basis.T @ label
    squares = float(np.square(label - rows.basis @ coefficients).sum())
    degrees_of_freedom = len(label) - len(coefficients)
    if degrees_of_freedom < 1 or not squares:
        return None
    return SiteEstimate(float(coefficients[-1]), float(np.sqrt(squares / degrees_of_freedom)))


def _logistic(plan: Plan, rows: SiteRows) -> SiteEstimate | None:
    basis = rows.basis
    positive = rows.label[:, 1]

    def model(coefficients: Floats) -> tuple[float, Floats, Floats]:
        logits = basis @ coefficients[:, 0] + rows.offset
        probabilities = special.expit(logits)
        weights = probabilities * special.expit(-logits)
        information = (basis.T * weights) @ basis
        value = float(positive @ logits - np.logaddexp(0, logits).sum())
        residuals = positive - probabilities
        if plan.model.settings.firth:
            leverages = weights * np.einsum("ij,ij->i", basis @ np.linalg.pinv(information), basis)
            value += float(np.linalg.slogdet(information).logabsdet) / 2
            residuals += leverages * (0.5 - probabilities)
        return value, (basis.T @ residuals)[:, None], information[None]

    return _maximise(model, np.zeros(basis.shape[1]))


def _poisson(plan: Plan, rows: SiteRows) -> SiteEstimate | None:
    basis = rows.basis
    counts = rows.label[:, 0]

    def model(coefficients: Floats) -> tuple[float, Floats, Floats]:
        logs = basis @ coefficients[:, 0] + rows.offset
        means = np.exp(logs)
        information = (basis.T * means) @ basis
        return float(counts @ logs - means.sum()), (basis.T @ (counts - means))[:, None], information[None]

    return _maximise(model, basis.T @ (np.log(counts + 0.5) - rows.offset))


def _cox(plan: Plan, rows: SiteRows) -> SiteEstimate | None:
    exits, entries, events = keys_in_the_clear(required(plan.design.survival), rows.label)
    if not events.any():
        return None
    model = cox_model(rows.basis, exits, entries, events, rows.offset, efron=plan.model.settings.ties == "efron")
    return _maximise(model, np.zeros(rows.basis.shape[1]))


_FITS: dict[str, Callable[[Plan, SiteRows], SiteEstimate | None]] = {
    LinearRegression.name: _linear,
    LogisticRegression.name: _logistic,
    PoissonRegression.name: _poisson,
    CoxRegression.name: _cox,
}


def _maximise(model: LocalModel, point: Floats) -> SiteEstimate | None:
    """Find the last coefficient by Newton's method with step halving.

    Under separation the decrement vanishes too, but the coefficient's variance grows until only the ridge holds it.
    """
    value, gradient, information = model(point[:, None])
    ridge = _RIDGE * max(float(np.trace(information[0])), 1e-6)
    last_variance = np.inf
    for _ in range(_MOST_ITERATIONS):
        covariance = np.linalg.inv(information[0] + ridge * np.eye(len(point)))
        step = covariance @ gradient[:, 0]
        variance = float(covariance[-1, -1])
        if not 0 < variance * ridge < 1e-3:
            return None
        if abs(step @ gradient[:, 0]) < _DECREMENT and abs(variance / last_variance - 1) < 1e-4:
            return SiteEstimate(float(point[-1]), variance**0.5)
        last_variance = variance

        for _ in range(_MOST_HALVINGS):
            with np.errstate(all="ignore"):
                tried = model((point + step)[:, None])
            if tried[0] >= value - 1e-12 * (1 + abs(value)):
                break
            step = step / 2
        else:
            return None
        point = point + step
        value, gradient, information = tried
    return None
