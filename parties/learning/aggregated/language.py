"""Fine-tunes or evaluates a language model from the owners' sums. A node without texts only adds its noise."""

from contextlib import AbstractContextManager

import numpy as np

from mpc_service.contract.errors import required
from mpc_service.contract.models.cards import count_of
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.plan.texts import PERPLEXITY_SUMS, step_divisor
from mpc_service.contract.privacy.mechanisms import SUM_PRECISION
from parties.engine.aggregation import SecureSum
from parties.engine.ring import Ring
from parties.learning.aggregated import federated, holdout
from parties.learning.inputs import Floats, Inputs, TextSums
from parties.learning.local import descent
from parties.learning.local.progress import Progress
from parties.privacy.aggregated_mechanism import AggregatedMechanism

_SCORING_PARTS = 10


class _NoTexts:
    """The sums of a dealer, of a holder without rows, or of a dry run."""

    units = 0
    scorable_units = 0

    def clipped_sum(self, parameters: Floats, units: Ring) -> Ring:
        return np.zeros(len(parameters), np.int64)

    def scored_sum(self, parameters: Floats, units: Ring) -> Ring:
        return np.zeros(PERPLEXITY_SUMS, np.int64)


def language_outputs(
    plan: Plan, own: Inputs, sums: SecureSum, progress: Progress, timed: AbstractContextManager[object]
) -> dict[str, Ring]:
    """Give this node's share of each of the plan's outputs. `timed` is entered around the training steps."""
    texts = own.texts or _NoTexts()
    layout = plan.model.shape.values
    stored = descent.stored_values(plan, own.model)
    parameters = np.zeros(count_of(layout))
    if stored:
        parameters = np.concatenate([matrix.reshape(-1) for matrix in stored.values()])

    shares = {}
    has_diverged = False
    if plan.job.trains:
        sums.wait_for_all()  # Nothing is spent until every owner has loaded the model.
        progress.steps = plan.model.steps
        with timed:
            trained = federated.train(plan, texts, parameters, schedule_of(plan), progress, sums)
        parameters = trained.parameters
        has_diverged = trained.has_diverged
        ends = np.cumsum([np.prod(output.shape) for output in layout.values()])
        matrices = zip(layout.items(), np.split(parameters, ends[:-1]), strict=True)
        shares = federated.known_shares(
            plan, {name: flat.reshape(output.shape) for (name, output), flat in matrices}, sums
        )
    if plan.job.is_scored:
        shares["metrics"] = _noisy_perplexity_sums(plan, texts, parameters, sums, progress)
    return federated.divergence_shares(plan, sums) if has_diverged else shares


def schedule_of(plan: Plan) -> federated.Schedule:
    """Step on the noisy sum over the batch size and the clipping norm, at a rate that falls linearly to zero."""
    steps = plan.model.steps
    rates = required(plan.job.training.learning_rate) * (steps - np.arange(steps)) / steps
    return federated.Schedule(divisor=step_divisor(plan), rates=rates)


def _noisy_perplexity_sums(
    plan: Plan, texts: TextSums, parameters: Floats, sums: SecureSum, progress: Progress
) -> Ring:
    if holdout.may_be_released(plan, progress):
        return np.zeros(PERPLEXITY_SUMS, np.int64)
    mechanism = AggregatedMechanism(plan, "metrics", sums)
    sampled = np.flatnonzero(mechanism.sample(texts.scorable_units))
    words = np.zeros(PERPLEXITY_SUMS, np.int64)
    # Other members see the progress. It has the same parts however many units there are, and they are in no order.
    for done, units in enumerate(np.array_split(np.random.default_rng().permutation(sampled), _SCORING_PARTS)):
        progress.report("evaluating", done, _SCORING_PARTS)
        words += texts.scored_sum(parameters, units)
    holdout.spend(plan, sums, progress)
    return sums.shared(mechanism.noised(words, SUM_PRECISION))
