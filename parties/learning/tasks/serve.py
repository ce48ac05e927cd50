"""Preparing what the holders of a scoring endpoint keep: the model and, for lookups, an index of the linked people."""

import numpy as np

from mpc_service.contract.errors import required
from mpc_service.contract.plan.endpoint import INPUT_PRECISION, PEOPLE, SERVED, TYPICAL, Endpoint
from parties.learning.evaluation import scoring
from parties.learning.kinds import learner_of
from parties.learning.local.blocks import column_blocks
from parties.learning.local.lookups import entry_keys, order_of_entries
from parties.learning.owners import Asked
from parties.learning.table.pooled import Outputs, Table
from parties.learning.tasks.steps import Work, check_identifiers, standardised
from parties.tensor import SecretBuffer, SecretTensor, padded


def run(work: Work) -> Outputs:
    """Bring the model onto the endpoint's holders' shares, unless one party is to serve it by itself."""
    plan = work.plan
    endpoint = Endpoint(plan)
    outputs = {"fault:far": SecretTensor(np.zeros(len(plan.design.groups)), precision=0)}
    if endpoint.method == "homomorphic":
        return outputs
    if endpoint.terms.lookup:
        outputs |= check_identifiers(work)

    values = scoring.scoring_values(plan, work.owners, work.public_model)
    outputs |= {SERVED + name: value for name, value in values.items()}
    if endpoint.terms.reasons:
        outputs[TYPICAL] = learner_of(endpoint.card).typical_inputs(endpoint.card, values)
    if endpoint.terms.lookup:
        table = standardised(work, values, "training")
        outputs |= {PEOPLE: _index(work, endpoint, table), "fault:far": required(table.far)}
    return outputs


def _index(work: Work, endpoint: Endpoint, table: Table) -> SecretTensor:
    """Move the linked rows to the first party's slots, and from there to the entries that it has chosen for its IDs.

    That party knows where each of its IDs is, but not which were linked. Nobody else knows either.
    """
    owner = work.plan.parties[0]
    entries = endpoint.index.entries
    rows = table.read(slice(0, table.store.rows))
    words = SecretTensor.cat([rows.weight.at(0), rows.inputs.words(INPUT_PRECISION)], 1)
    to_entries = work.owners.permutation(owner, order_of_entries, entries)
    index = SecretBuffer(entries, 1 + words.size(1), 0)
    index[:, :1] = work.owners.rows_of(owner, Asked(entry_keys, (1,), 0), entries)
    for block in column_blocks(entries, words.size(1)):
        work.progress.report("indexing", block.start, words.size(1))
        by_slot = required(work.join).scattered(0, words[:, block])
        index[:, 1 + block.start : 1 + block.stop] = to_entries(padded(by_slot, [(0, entries - len(by_slot)), (0, 0)]))
    return index[:]
