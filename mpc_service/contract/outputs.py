"""Everything that a job opens. A party sends shares of exactly these, and the recipient adds them up."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mpc_service.contract.errors import ServiceError
from mpc_service.contract.plan import Plan

Opened = dict[str, NDArray[np.float64]]

TALLIES = ("training", "holdout", "dropped", "imputed", "clamped")
FAULT = "fault:"  # If any output with this prefix is set, all without it are zero.
SALT_BYTES = 32  # A share ends in this many random bytes.
INVERSE_UNIT = 2.0**16  # Inverse Hessians are held in multiples of this, since they can pass the engine's range.


class Output(NamedTuple):
    shape: tuple[int, ...]
    precision: int = 0


def outputs_of(plan: Plan) -> dict[str, Output]:
    """The outputs by name, in the order in which they travel. Models are in the units of the standardised table."""
    design = plan.design
    groups = len(design.groups)
    outputs = {
        **({"fault:few": Output((len(plan.parties),))} if plan.shared_rows else {}),
        "fault:range": Output((groups,)),
        "fault:rows": Output(()),
        "fault:label": Output(()),
        "tallies": Output((len(TALLIES),)),
        "means": Output((groups,), 32),
        "gains": Output((groups,), 18),
    }
    if plan.by_columns:
        outputs["matches"] = Output(())
    for layer, (inputs, units) in enumerate(zip(plan.layers, plan.layers[1:], strict=False)):
        outputs[f"weight:{layer}"] = Output((units, inputs), 40 if plan.by_newton else 20)
        outputs[f"bias:{layer}"] = Output((units,), 40 if plan.by_newton else 20)
    if plan.by_newton:
        per_coefficient = (plan.layers[-1], 1 + design.inputs)
        outputs |= {
            "fault:collinear": Output(()),
            "kept": Output((1 + design.inputs,)),
            "spread": Output(per_coefficient, 40),
            "intercept_scale": Output((), 40),
            "fit": Output((), 40),
        }
        if plan.job.data.group:
            outputs |= {"fault:groups": Output(()), "groups": Output(())}
        if design.classes:
            outputs |= {
                "fault:class": Output((design.classes,)),
                "fault:newton": Output(()),
                "separated": Output(per_coefficient),
            }
    else:
        outputs |= {"fault:diverged": Output(()), "learnt": Output(())}
    if plan.job.data.holdout:
        if design.classes:
            outputs["correct"] = Output(())
        else:
            outputs |= {"squared_error": Output((), 40), "squared_deviation": Output((), 40), "wild": Output(())}
        if design.classes == 2:
            outputs |= {"positives": Output(()), "rank_sum": Output(())}
    return outputs


def size_of(plan: Plan) -> int:
    return sum(math.prod(output.shape) for output in outputs_of(plan).values())


def reconstruct(plan: Plan, shares: Sequence[bytes]) -> Opened:
    if len(shares) != len(plan.parties) or any(len(share) != 8 * size_of(plan) + SALT_BYTES for share in shares):
        raise ServiceError("The parties' shares do not fit the job. Run one version on every node.")
    ring = np.sum([np.frombuffer(share, "<i8") for share in shares], axis=0)
    opened, start = {}, 0
    for name, (shape, precision) in outputs_of(plan).items():
        stop = start + math.prod(shape)
        opened[name] = np.ldexp(ring[start:stop].astype(np.float64), -precision).reshape(shape)
        start = stop
    return opened


def raw_scaling(plan: Plan, opened: Opened) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """For each group, the centre and gain that standardise its raw values."""
    units, origins = np.array([(group.unit, group.origin) for group in plan.design.groups]).T
    return origins + opened["means"] * units, opened["gains"] / units


def unused_levels(plan: Plan, opened: Opened) -> NDArray[np.bool_]:
    """For each group of features, whether it stands ready for missing or unlisted values that no training row has."""
    spare = np.array([group.kind in ("missing", "other") for group in plan.design.features])
    return np.asarray(spare & (np.abs(opened["means"][: len(spare)]) < 1e-6))


def padded_size(rows: int) -> int:
    """The power of two that sums over `rows` rows are divided by, which costs no digits."""
    return 1 << (rows - 1).bit_length()


def table_precision(plan: Plan) -> int:
    """The table's fractional bits. For Newton's method, the most that lets sums of squares over all rows be exact."""
    return min(24, (61 - padded_size(plan.size).bit_length()) // 2) if plan.by_newton else 20


def intercept_divisor(plan: Plan) -> float:
    """What keeps the raw intercept's weights on the standardised coefficients within range."""
    return max(1024.0, *(abs(group.origin) / group.unit for group in plan.design.features))
