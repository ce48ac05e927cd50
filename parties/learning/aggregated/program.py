"""A job that is `Plan.only_sums`, from the owners' rows to the holders' shares of its outputs. Every node runs this.

All that it gives or opens follows from the noisy sums of `contract.privacy.mechanisms`. The two holders of a sum's
shares may collude, so a sum counts as released as soon as an owner's words for it leave.
"""

import functools
from contextlib import AbstractContextManager

import numpy as np

from mpc_service.contract.models.cards import split_words
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.privacy.mechanisms import SUM_PRECISION, releases_of
from mpc_service.contract.stats.tabulation import tabulations
from mpc_service.contract.tasks.opening import outputs_of
from parties.engine.aggregation import SecureSum
from parties.engine.ring import Ring
from parties.learning.aggregated import federated
from parties.learning.aggregated.holdout import noisy_metrics
from parties.learning.aggregated.language import language_outputs
from parties.learning.aggregated.network_gradients import NetworkGradients
from parties.learning.inputs import Floats, Inputs
from parties.learning.local import descent, measures
from parties.learning.local.measured import Given, Maker
from parties.learning.local.noisy_scaling import noisy_scaling
from parties.learning.local.progress import Progress
from parties.learning.local.sums import own_sums
from parties.privacy.aggregated_mechanism import AggregatedMechanism


def compute_sums(
    plan: Plan, own: Inputs, sums: SecureSum, progress: Progress, timed: AbstractContextManager[object]
) -> dict[str, Ring]:
    """Give this node's additive share of each of the plan's outputs. Only those of the holders are of use.

    `timed` is entered around the training steps.
    """
    if plan.job.statistics:
        return _statistics(plan, own, sums, progress)
    if plan.job.data.text_label:
        return language_outputs(plan, own, sums, progress, timed)
    return _training(plan, own, sums, progress, timed)


def _statistics(plan: Plan, own: Inputs, sums: SecureSum, progress: Progress) -> dict[str, Ring]:
    """Share the noisy sums of all the tables at once."""
    tables = tabulations(plan)
    noisy = []
    for done, (name, table) in enumerate(tables.items()):
        progress.report("summing", done, len(tables))
        measure = functools.partial(measures.terms, plan.design, table, SUM_PRECISION)
        words = own_sums(plan, own.rows, "training", measure, (table.lines, table.cells), SUM_PRECISION)
        noisy.append(AggregatedMechanism(plan, name, sums).noised(words.reshape(-1), SUM_PRECISION))
    progress.spend(1)
    return split_words(outputs_of(plan), sums.shared(np.concatenate(noisy)))


def _training(
    plan: Plan, own: Inputs, sums: SecureSum, progress: Progress, timed: AbstractContextManager[object]
) -> dict[str, Ring]:
    """Scale the columns by noisy sums, train by federated DP-SGD, and score any holdout."""

    def open_sums(name: str, maker: Maker, cells: int, known: tuple[float, ...] | None) -> Floats:
        measure = maker(Given(plan, None, SUM_PRECISION, known))
        words = own_sums(plan, own.rows, "training", measure, (1, cells), SUM_PRECISION)
        progress.spend(1)
        return AggregatedMechanism(plan, name, sums).opened(words[0], SUM_PRECISION)

    progress.steps = plan.model.steps
    stored = descent.stored_values(plan, own.model)
    scaling = noisy_scaling(plan, open_sums, progress, stored)
    if not progress.spent:
        progress.save(0, progress.opened)
    gradients = NetworkGradients(plan, own, scaling)
    schedule = federated.Schedule(
        divisor=scaling.rows * releases_of(plan)["steps"].rate,
        rates=np.full(plan.model.steps, plan.model.descent.learning_rate),
        weight_decay=descent.weight_decay(plan),
        averaged_steps=descent.averaged_steps(plan),
    )
    with timed:
        trained = federated.train(plan, gradients, descent.start(plan, stored), schedule, progress, sums)

    known = {
        "rows": np.array(scaling.rows),
        "means": scaling.means,
        "gains": scaling.inverse_scales,
        "label_gain": scaling.inverse_scales[-1],
    }
    for number, (weight, bias) in enumerate(descent.layers_of(plan, trained.parameters)):
        known |= {f"weight:{number}": weight, f"bias:{number}": bias}

    shares = federated.known_shares(plan, known, sums)
    if plan.job.data.holdout:  # An outside dealer cannot tell whether training has diverged, so this runs either way.
        measure = functools.partial(gradients.network.metric_terms, trained.parameters)
        shares["metrics"] = noisy_metrics(plan, own.rows, measure, sums, progress)
    return federated.divergence_shares(plan, sums) if trained.has_diverged else shares
