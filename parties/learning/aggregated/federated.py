"""Federated DP-SGD, for a horizontal split.

At each step every owner Poisson-samples its own privacy units and sums their clipped gradients in the clear. Those sums
are aggregated securely, and only the noisy total is opened. The model is any that provides such sums.
"""

import math
from decimal import Decimal
from typing import NamedTuple, Protocol

import numpy as np

from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.tasks.opening import outputs_of
from parties.engine.aggregation import SecureSum
from parties.engine.ring import Ring, encode
from parties.learning.inputs import Floats
from parties.learning.local import descent
from parties.learning.local.networks import ADAM_DECAYS
from parties.learning.local.progress import Progress, Shares
from parties.privacy import clipping
from parties.privacy.aggregated_mechanism import AggregatedMechanism

_BLOCKS = 50  # Steps are recorded as spent a block ahead, so an interruption skips a fiftieth or two of them.
_DIVERGED = "fault:diverged"


class ClippedSums(Protocol):
    """One owner's side of a model: the sum of its sampled privacy units' gradients."""

    @property
    def units(self) -> int:
        """How many privacy units there are to sample."""

    def clipped_sum(self, parameters: Floats, units: Ring) -> Ring:
        """Sum the gradients of those units, as integers at `clipping.GRADIENT_SCALE`.

        The privacy guarantee rests on this: each unit's gradient has a norm of at most the plan's clipping norm, and
        depends on no other unit.
        """


class Schedule(NamedTuple):
    """How the noisy sums move a model's parameters."""

    divisor: float  # Turns a step's sum into its gradient.
    rates: Floats  # The learning rate of each step.
    weight_decay: Floats | float = 0
    averaged_steps: range = range(0)  # The model is the mean of their parameters or, without any, the last step's.


class Trained(NamedTuple):
    """The outcome of federated training, which every party knows."""

    parameters: Floats
    has_diverged: bool  # Whether any step took a weight far out. Weights that swing wildly can have a small mean.


def train(
    plan: Plan, model: ClippedSums, start: Floats, schedule: Schedule, progress: Progress, sums: SecureSum
) -> Trained:
    """Run the plan's steps from `start`, or from a checkpoint."""
    mechanism = AggregatedMechanism(plan, "steps", sums)
    parameters = progress.saved.get("now", start)
    state = {name: progress.saved.get(name, np.zeros(())) for name in ("velocity", "square", "kept", "count", "peak")}
    block = math.ceil(plan.model.steps / _BLOCKS)
    first = max(0, progress.spent - 1)
    progress.report("training", min(first, plan.model.steps), plan.model.steps)
    for step in sums.session.alike(range(first, plan.model.steps), lambda _: 0):
        if (step - first) % block == 0:
            progress.save(step, progress.opened | state | {"now": parameters})
            progress.spend(1 + min(plan.model.steps, step + block))
        own_sum = model.clipped_sum(parameters, np.flatnonzero(mechanism.sample(model.units)))
        noisy_sum = mechanism.opened(own_sum, clipping.GRADIENT_SCALE)
        gradient = noisy_sum / schedule.divisor + schedule.weight_decay * parameters
        parameters = parameters - schedule.rates[step] * _direction(plan, state, gradient, step)
        parameters = parameters.clip(-descent.LARGEST_WEIGHT, descent.LARGEST_WEIGHT)
        state["peak"] = np.maximum(state["peak"], np.abs(parameters).max())
        if step in schedule.averaged_steps:
            state["kept"] = state["kept"] + parameters
            state["count"] = state["count"] + 1
        progress.report("training", step + 1, plan.model.steps)
    if plan.job.data.holdout:  # Scoring it takes a while.
        progress.save(plan.model.steps, progress.opened | state | {"now": parameters})
    if state["count"]:
        parameters = state["kept"] / state["count"]
    return Trained(parameters, bool(state["peak"] > descent.LARGEST_WEIGHT / 2))


def known_shares(plan: Plan, known: dict[str, Floats], sums: SecureSum) -> dict[str, Ring]:
    """Give this node's shares of the plan's outputs, from values that every party knows. Any other output is zero."""
    layout = outputs_of(plan)
    shares = {name: np.zeros(output.shape, np.int64) for name, output in layout.items()}
    if sums.is_leader:
        shares |= {name: encode(known[name], layout[name].precision) for name in layout if name in known}
    return shares


def divergence_shares(plan: Plan, sums: SecureSum) -> dict[str, Ring]:
    """Give the shares that say only that training has diverged. The other values would then mean nothing."""
    return known_shares(plan, {_DIVERGED: np.array(1.0)}, sums)


def _direction(plan: Plan, state: Shares, gradient: Floats, step: int) -> Floats:
    """Update the optimiser's state, and give the direction of its step.

    Every party must get the same to the last bit, so this has only operations that IEEE 754 fixes.
    """
    first_decay = descent.momentum(plan)
    second_decay = ADAM_DECAYS[1]
    state["velocity"] = state["velocity"] + (1 - first_decay) * (gradient - state["velocity"])
    if plan.job.training.optimizer != "adam":
        return state["velocity"]
    state["square"] = state["square"] + (1 - second_decay) * (gradient * gradient - state["square"])
    biases = [float(1 - Decimal(decay) ** (step + 1)) for decay in (first_decay, second_decay)]
    return np.asarray(state["velocity"] / biases[0] / (np.sqrt(state["square"] / biases[1]) + 1e-8))
