"""Private training on shares. All that it gives or opens follows from the sums of `contract.privacy.mechanisms`."""

from contextlib import AbstractContextManager

import numpy as np

from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.privacy.mechanisms import SUM_PRECISION
from parties.engine.ring import Ring
from parties.learning.dp.metrics import noisy_sums
from parties.learning.dp.on_shares import PrivateNetwork
from parties.learning.inputs import Floats
from parties.learning.local import descent
from parties.learning.local.blocks import INVERSE_SCALE_PRECISION, VALUE_PRECISION, chunks
from parties.learning.local.measured import Maker
from parties.learning.local.noisy_scaling import noisy_scaling
from parties.learning.local.private_metrics import metric_terms, shape_of
from parties.learning.progress import JobProgress
from parties.learning.table.pooled import Outputs, Table, by_length
from parties.learning.table.pooling import pool_table
from parties.learning.table.sums import Sums, added
from parties.privacy.mechanism import Mechanism
from parties.tensor import SecretTensor, known_to_parties


def train_privately(
    sums: Sums, public_model: Ring | None, progress: JobProgress, timed: AbstractContextManager[object]
) -> Outputs:
    """Scale the columns by noisy sums, train by DP-SGD, and score any holdout."""
    plan = sums.plan

    def open_sums(name: str, maker: Maker, cells: int, known: tuple[float, ...] | None) -> Floats:
        total = sums.of("training", maker, None, (1, cells), SUM_PRECISION, known)
        progress.spend(1)
        return Mechanism.of(plan, name).opened(total).reshape(-1)

    stored = descent.stored_values(plan, public_model)
    scaling = noisy_scaling(plan, open_sums, progress, stored)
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

    table = pool_table(plan, sums.owners, sums.shared, (means, inverse_scales), "training", progress.report)
    network = PrivateNetwork(plan, descent.start(plan, stored))
    with timed:
        network.train(table, scaling.rows, progress, Mechanism.of(plan, "steps"))
    diverged = network.parameters.wrapped_into_range(0).abs().gt(descent.LARGEST_WEIGHT / 2).sum().gt(0)
    for number, (weight, bias) in enumerate(descent.layers_of(plan, network.parameters)):
        outputs |= {f"weight:{number}": weight, f"bias:{number}": bias}

    if plan.job.data.holdout:
        table = pool_table(plan, sums.owners, sums.shared, (means, inverse_scales), "holdout", progress.report)
        progress.report("evaluating", 0, 1)
        outputs["metrics"] = noisy_sums(plan, _metric_sums(plan, network, table))
    return outputs | {"fault:diverged": diverged}


def _metric_sums(plan: Plan, network: PrivateNetwork, holdout: Table) -> SecretTensor:
    shape = shape_of(plan.design)
    blocks = map(holdout.read, by_length(chunks(holdout.store.rows, max(plan.model.shape.widest, shape[1]))))
    measured = (metric_terms(plan.design, rows.weight, network.predict(rows.inputs), rows.label) for rows in blocks)
    return added(measured, known_to_parties(np.zeros(shape), SUM_PRECISION), SUM_PRECISION)
