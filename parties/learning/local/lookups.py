"""The first party's layout of its IDs in the index of a scoring endpoint. `contract.plan.endpoint` gives its shape."""

import numpy as np

from mpc_service.contract.errors import ServiceError
from mpc_service.contract.plan.endpoint import Endpoint
from parties.engine.orders import completed
from parties.engine.ring import Ring
from parties.learning.local.holding import Holding


def order_of_entries(own: Holding, run: slice) -> Ring:
    """Give the slot whose row goes to each entry. The other slots, which have no linked row, fill the gaps."""
    return own.latest("index", (), lambda: _placed(own))[0][run]


def entry_keys(own: Holding, run: slice) -> Ring:
    """Give the key of each entry's ID, or 0 for a gap."""
    return own.latest("index", (), lambda: _placed(own))[1][run, None]


def _placed(own: Holding) -> tuple[Ring, Ring]:
    """Place each ID that could have been linked. One that is on several rows cannot, and might fill a bucket."""
    index = Endpoint(own.plan).index
    slot_of_entry = np.full(index.entries, -1)
    keys = np.zeros(index.entries, np.int64)
    if own.inputs.columns:
        ids = own.inputs.columns.ids
        all_buckets, all_keys = index.places(ids.digests)
        candidates = np.flatnonzero(ids.is_given.sum(0) >= own.plan.job.data.matching.agree)
        _, firsts, copies = np.unique(all_keys[candidates], return_index=True, return_counts=True)
        slots = candidates[firsts[copies == 1]]
        slots = slots[np.argsort(all_buckets[slots])]
        buckets = all_buckets[slots]
        depths = np.arange(len(slots)) - np.searchsorted(buckets, buckets)
        if depths.max(initial=0) >= index.depth:
            raise ServiceError("too many of its IDs fall in one bucket of the index, by chance; submit the job again")
        slot_of_entry[buckets * index.depth + depths] = slots
        keys[buckets * index.depth + depths] = all_keys[slots]
    return completed(slot_of_entry, index.entries), keys
