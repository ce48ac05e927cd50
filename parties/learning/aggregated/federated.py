"""Federated DP-SGD, for a horizontal split.

At each step every owner Poisson-samples its own privacy units and sums their clipped gradients in the clear. Those sums
are aggregated securely, and only the noisy total is opened. The model is any that provides such sums.
"""

import math
from decimal import Decimal
from typing import NamedTuple, Protocol

import numpy as np

from mpc_service.contract.plan.plan import Plan
from parties.engine.aggregation import SecureSum
from parties.engine.ring import Ring
from parties.learning.inputs import Floats
from parties.learning.local import descent
from parties.learning.local.networks import ADAM_DECAYS
from parties.learning.local.progress import Progress, Shares
from parties.privacy import clipping
from parties.privacy.aggregated_mechanism import AggregatedMechanism

_BLOCKS = 50  # Steps are recorded as spent a block ahead, so an interruption skips a fiftieth or two of them.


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


class Trained(NamedTuple):
    """The outcome of federated training, which every party knows."""

    parameters: Floats
    peak: float  # The largest weight of any step. Weights that swing wildly can have a small mean.


def train(plan: Plan, model: ClippedSums, start: Floats, rows: float, progress: Progress, sums: SecureSum) -> Trained:
    """Run the plan's steps from `start`, or from a checkpoint. `rows` is the noisy count of all training rows."""
    mechanism = AggregatedMechanism(plan, "steps", sums)
    rate = plan.model.descent.learning_rate
    parameters = progress.saved.get("now", start)
    state = {name: progress.saved.get(name, np.zeros(())) for name in ("velocity", "square", "kept", "count", "peak")}
    expected_batch = rows * mechanism.release.rate
    decay = descent.weight_decay(plan)
    block = math.ceil(plan.model.steps / _BLOCKS)
    first = max(0, progress.spent - 1)
    for step in sums.session.alike(range(first, plan.model.steps), lambda _: 0):
        if (step - first) % block == 0:
            progress.save(step, progress.opened | state | {"now": parameters})
            progress.spend(1 + min(plan.model.steps, step + block))
        own_sum = model.clipped_sum(parameters, np.flatnonzero(mechanism.sample(model.units)))
        noisy_sum = mechanism.opened(own_sum, clipping.GRADIENT_SCALE)
        gradient = noisy_sum / expected_batch + decay * parameters
        parameters = parameters - rate * _direction(plan, state, gradient, step)
        parameters = parameters.clip(-descent.LARGEST_WEIGHT, descent.LARGEST_WEIGHT)
        state["peak"] = np.maximum(state["peak"], np.abs(parameters).max())
        if step in descent.averaged_steps(plan):
            state["kept"] = state["kept"] + parameters
            state["count"] = state["count"] + 1
        progress.report("training", step + 1, plan.model.steps)
    if plan.job.data.holdout:  # Scoring it takes a while.
        progress.save(plan.model.steps, progress.opened | state | {"now": parameters})
    if state["count"]:
        parameters = state["kept"] / state["count"]
    return Trained(parameters, float(state["peak"]))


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
