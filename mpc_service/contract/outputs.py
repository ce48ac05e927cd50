"""Everything that a job opens. A party sends shares of exactly these, and the recipient adds them up."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mpc_service.contract.errors import ServiceError
from mpc_service.contract.mechanisms import SUM_PRECISION, releases_of
from mpc_service.contract.plan import Plan
from mpc_service.contract.tabulation import tabulations

Opened = dict[str, NDArray[np.float64]]

TALLIES = ("training", "holdout", "dropped", "imputed", "clamped")
FAULT = "fault:"  # If any output with this prefix is set, all without it are zero.
SHOWN = ":shown"  # After the name of an exact statistic: which of its cells have enough rows to be opened.
EXACT_PRECISION = 40
INPUT_PRECISION = 12  # Of a layer's inputs in private training.
SALT_BYTES = 32  # A share ends in this many random bytes.
INVERSE_UNIT = 2.0**16  # Inverse Hessians are held in multiples of this, since they can pass the engine's range.


class Output(NamedTuple):
    shape: tuple[int, ...]
    precision: int = 0


def outputs_of(plan: Plan) -> dict[str, Output]:
    """The outputs by name, in the order in which they travel. Models are in the units of the standardised table."""
    matches = {"matches": Output(())} if plan.by_columns else {}
    few = {"fault:few": Output((len(plan.parties),))} if plan.shared_rows and not plan.job.privacy else {}
    if plan.job.statistics:
        return few | matches | _of_statistics(plan)
    design = plan.design
    groups = len(design.groups)
    scaling = {"means": Output((groups,), 32), "gains": Output((groups,), 18)}
    if plan.job.privacy:
        outputs = {"fault:diverged": Output(()), "rows": Output(())} | scaling | matches
        if plan.job.data.holdout:
            outputs["metrics"] = Output(({0: 4, 2: 6}.get(design.classes, 2),), SUM_PRECISION)
        return outputs | (weights_of(plan) if plan.releases_model else {})
    faults = few | {"fault:range": Output((groups,)), "fault:rows": Output(()), "fault:label": Output(())}
    outputs = faults | {"tallies": Output((len(TALLIES),))} | scaling | matches | weights_of(plan)
    if plan.by_newton:
        per_coefficient = (plan.layers[-1], 1 + design.inputs)
        outputs |= {
            "fault:collinear": Output(()),
            "kept": Output((1 + design.inputs,)),
            "spread": Output(per_coefficient, 40),
            "intercept_scale": Output((), 40),
        }
        if not plan.is_poisson:
            outputs["fit"] = Output((), 40)
        if plan.job.data.group:
            outputs |= {"fault:groups": Output(()), "groups": Output(())}
        if design.classes:
            outputs["fault:class"] = Output((design.classes,))
        if plan.model.kind != "linear":
            outputs |= {"fault:newton": Output(()), "separated": Output(per_coefficient)}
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


def weights_of(plan: Plan) -> dict[str, Output]:
    return {
        f"{name}:{layer}": Output(shape, 40 if plan.by_newton else 20)
        for layer, (inputs, units) in enumerate(itertools.pairwise(plan.layers))
        for name, shape in (("weight", (units, inputs)), ("bias", (units,)))
    }


def _of_statistics(plan: Plan) -> dict[str, Output]:
    shapes = {name: (table.lines, table.cells) for name, table in tabulations(plan).items()}
    if plan.job.privacy:
        return {name: Output(shape, SUM_PRECISION) for name, shape in shapes.items()}
    outputs = {name: Output(shape, EXACT_PRECISION) for name, shape in shapes.items()}
    return (
        outputs | {name + SHOWN: Output(shape) for name, shape in shapes.items()} | {"tallies": Output((len(TALLIES),))}
    )


def check_outputs(plan: Plan) -> None:
    """Raises unless all that the job opens can be worked out, within the limits."""
    outputs_of(plan)
    releases_of(plan)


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
    return np.asarray(spare & (np.abs(opened["means"][: len(spare)]) < 1e-6) & (not plan.job.privacy))


def padded_size(rows: int) -> int:
    """The power of two that sums over `rows` rows are divided by, which costs no digits."""
    return 1 << (rows - 1).bit_length()


def table_precision(plan: Plan) -> int:
    """The table's fractional bits. For Newton's method, the most that lets sums of squares over all rows be exact."""
    if plan.job.privacy:
        return INPUT_PRECISION
    return min(24, (61 - padded_size(plan.size).bit_length()) // 2) if plan.by_newton else 20


def intercept_divisor(plan: Plan) -> float:
    """What keeps the raw intercept's weights on the standardised coefficients within range."""
    return max(1024.0, *(abs(group.origin) / group.unit for group in plan.design.features))
