"""What an owner gives of a regression's rows, once it has factored them as `local.local_factor` does."""

import math

import numpy as np

from mpc_service.contract.models.scaling import padded_size
from mpc_service.contract.plan.layout import Part
from mpc_service.contract.plan.plan import Plan
from parties.engine.ring import Ring, ceil_div
from parties.learning.inputs import Floats
from parties.learning.local.holding import Holding
from parties.learning.local.local_factor import FactoredColumns, LocalFactor
from parties.learning.local.local_fit import (
    class_pairs,
    cox_model,
    local_expansion,
    logistic_correction,
    multinomial_model,
)
from parties.learning.local.rows import plain_label
from parties.learning.local.survival import keys_in_the_clear

# An owner's basis is Q times this and the root of the size. Being below 1, it leaves room for rounding in every sum.
BASIS_LENGTH = 31 / 32
LEVERAGE_PRECISION = 20
_DITHER_BITS = 16
_DITHERS_IN_A_WORD = 4

_FEW_OWNERS = 8  # Up to this many, the bias of their expansions is a fraction of a standard error.


def all_columns(plan: Plan) -> FactoredColumns:
    """Choose the columns that Newton's method factors: every input, and a numeric label."""
    return FactoredColumns.of(plan, range(len(plan.design.column_groups)))


def factor_of(own: Holding, part: Part) -> LocalFactor | None:
    """Factor one part of the owner's rows, if it has any."""
    plan = own.plan
    rows = own.inputs.rows
    if not rows:
        return None
    return own.latest(
        "factor", part, lambda: LocalFactor(rows, part, own.slots(part), all_columns(plan), plan.design.width)
    )


def square_factor(own: Holding, part: Part) -> Floats | None:
    """Give the matrix that takes the owner's basis to its centred rows, and the centres in a last line."""
    local = factor_of(own, part)
    if not local:
        return None
    centres = np.pad(local.centres, (0, len(local.r) - len(local.centres)))
    return np.vstack([local.r / _basis_scale(own.plan), centres])


def basis(own: Holding, run: slice, part: Part, precision: int) -> Ring | None:
    """Give the owner's basis. It is rounded at random, so that rounding follows no column's pattern."""
    local = factor_of(own, part)
    if not local:
        return None
    scaled = np.multiply(local.q[run], _basis_scale(own.plan) * 2.0**precision, dtype=np.float64)
    rows, width = scaled.shape
    dither = own.stream(f"dither {part} {precision}")
    draws = dither.rows(run, ceil_div(width, _DITHERS_IN_A_WORD)).view(np.uint16)
    scaled += (draws[:rows, :width] + 0.5) * 2.0**-_DITHER_BITS
    return np.asarray(np.floor(scaled), np.int64)


def highest_leverage(own: Holding) -> Ring | None:
    """Give the highest leverage of a training row among the owner's, rounded up to LEVERAGE_PRECISION."""
    local = factor_of(own, "training")
    return np.array(math.ceil(local.leverages.max(initial=0) * 2**LEVERAGE_PRECISION)) if local else None


def expansion(own: Holding) -> Floats | None:
    """Expand the owner's logistic or Cox log-likelihood about its own fit, on its basis and over the size.

    The gradient at zero has a line for each linear predictor, and the Gram matrices follow. Cox's model has Breslow's
    ties here, and a baseline hazard of the owner's own.
    """
    local = factor_of(own, "training")
    if not local:
        return None
    design = own.plan.design
    label = plain_label(own, "training")
    correction = None
    if design.survival:
        model = cox_model(local.q[:], *keys_in_the_clear(design.survival, label))
        pattern = np.ones((1, 1, 1))
    else:
        pairs, pattern = class_pairs(design.classes)
        model = multinomial_model(local.q, label, pairs)
        if design.classes == 2 and len(own.plan.sources) > _FEW_OWNERS:
            correction = logistic_correction(local.q, own.slots("training") / own.plan.layout.slots("training"))
    gradient, grams = local_expansion(model, pattern, local.q.shape, correction)
    scale = _basis_scale(own.plan)
    stacked = np.concatenate([gradient.T * scale, grams.reshape(-1, len(local.r)) * scale**2])
    return stacked / padded_size(own.plan.layout.size)


def _basis_scale(plan: Plan) -> float:
    """Give what takes an owner's Q to its basis."""
    return BASIS_LENGTH * math.sqrt(padded_size(plan.layout.size))
