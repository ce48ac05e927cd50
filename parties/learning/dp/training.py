"""Training under privacy. All that it gives or opens follows from the noisy sums of `contract.privacy.mechanisms`."""

import functools
from contextlib import AbstractContextManager

import numpy as np

from mpc_service.contract.kinds import model_shape
from mpc_service.contract.models.cards import count_of, decoded
from mpc_service.contract.privacy.mechanisms import SUM_PRECISION
from parties.learning.dp import descent, federated
from parties.learning.dp.metrics import metric_terms, noisy_sums, shape_of
from parties.learning.dp.network_gradients import NetworkGradients
from parties.learning.dp.on_shares import PrivateNetwork
from parties.learning.dp.scaling import noisy_scaling
from parties.learning.inputs import Inputs
from parties.learning.local.blocks import INVERSE_SCALE_PRECISION, VALUE_PRECISION, chunks
from parties.learning.progress import JobProgress
from parties.learning.table.pooled import Outputs, by_length
from parties.learning.table.pooling import pool_table
from parties.learning.table.sums import Sums, added
from parties.privacy.mechanism import Mechanism
from parties.tensor import known_to_parties


def train_privately(sums: Sums, own: Inputs, progress: JobProgress, timed: AbstractContextManager[object]) -> Outputs:
    """Scale the columns by noisy sums, train by DP-SGD, federated or on shares, and score any holdout."""
    plan = sums.plan
    stored = None
    if plan.stored:
        layout = model_shape(plan.stored).values
        stored = decoded(layout, np.zeros(count_of(layout), np.int64) if own.model is None else own.model)
    scaling = noisy_scaling(sums, progress, stored)
    start = descent.start(plan, stored)
    if not progress.spent:
        progress.save(0, progress.opened)
    means = known_to_parties(scaling.means, VALUE_PRECISION)
    inverse_scales = known_to_parties(scaling.inverse_scales, INVERSE_SCALE_PRECISION)
    outputs = {
        "rows": known_to_parties(np.array(scaling.rows), 0),
        "means": means,
        "gains": inverse_scales,
        "label_gain": inverse_scales[-1],
    }
    shape = shape_of(plan.design) if plan.job.data.holdout else None

    if plan.model.is_federated:
        gradients = NetworkGradients(plan, own, scaling)
        with timed:
            trained = federated.train(plan, gradients, start, scaling.rows, progress, Mechanism.of(plan, "steps"))
        parameters = known_to_parties(trained.parameters, 20)
        diverged = known_to_parties(np.array(trained.peak > descent.LARGEST_WEIGHT / 2), 0)
        if shape:
            measure = functools.partial(gradients.metric_terms, trained.parameters)
            outputs["metrics"] = sums.of("holdout", measure, shape, SUM_PRECISION)
    else:
        table = pool_table(plan, sums.own, sums.shared, (means, inverse_scales), "training", progress.report)
        network = PrivateNetwork(plan, start)
        with timed:
            network.train(table, scaling.rows, progress, Mechanism.of(plan, "steps"))
        parameters = network.parameters
        diverged = parameters.wrapped_into_range(0).abs().gt(descent.LARGEST_WEIGHT / 2).sum().gt(0)
        if shape:
            table = pool_table(plan, sums.own, sums.shared, (means, inverse_scales), "holdout", progress.report)
            progress.report("evaluating", 0, 1)
            blocks = map(table.read, by_length(chunks(table.store.rows, max(plan.model.shape.widest, shape[1]))))
            measured = (metric_terms(plan.design, row.weight, network.predict(row.inputs), row.label) for row in blocks)
            outputs["metrics"] = added(measured, known_to_parties(np.zeros(shape), SUM_PRECISION), SUM_PRECISION)

    if shape:
        outputs["metrics"] = noisy_sums(plan, outputs["metrics"])
    for number, (weight, bias) in enumerate(descent.layers_of(plan, parameters)):
        outputs |= {f"weight:{number}": weight, f"bias:{number}": bias}
    return outputs | {"fault:diverged": diverged}
