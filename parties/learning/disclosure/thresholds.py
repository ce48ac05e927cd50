"""The threshold rule: every set of rows that a model describes is empty or has at least `least_count` rows.

A set counts as empty only if no offered row belongs to it, whatever the job's rules select. Otherwise an analyst could
put a rule on one person's secret, and read the answer off whether the job is refused.
"""

import numpy as np

from mpc_service.contract.privacy.row_sets import terms_of
from parties.learning.disclosure.counts import Counts
from parties.learning.disclosure.guard import Guard, is_negative
from parties.learning.local.counts import row_census
from parties.learning.owners import Asked, Owners
from parties.learning.table.census import Census
from parties.learning.table.shared_rows import SharedRows
from parties.tensor import SecretTensor, linear


def check_row_sets(guard: Guard, owners: Owners, shared: SharedRows | None, counts: Counts) -> SecretTensor:
    """Apply the threshold rule and the owners' other limits on rows, and end the job if an enforced one fails.

    The result flags which of `counts.tested` are small. They end no job.
    """
    plan = guard.plan
    checks = guard.checks
    census = owners.summed(Asked(row_census, (2, Census(plan).width), 0))
    if shared:
        census = census + shared.census
    offered = census[0]
    training = census[1]

    # Each count is tested beside one that is above 0 if the set may not be empty.
    terms = terms_of(plan)
    one = SecretTensor([1], precision=0)
    may_be_filled = ~np.concatenate([np.zeros(0, bool), *(term.ruled_out for term in terms)])
    must_be_filled = np.concatenate([np.zeros(0, np.int64), *(term.must_be_filled for term in terms)])
    minimum_leaf = plan.model.settings.leaf_rows if plan.job.trains else None
    leaf_rows = SecretTensor([minimum_leaf or 0], precision=0)
    sizes = [counts.rows[:2], leaf_rows, training, counts.tested]
    possible = [one, one, one, offered * may_be_filled + training + must_be_filled, counts.possible]
    is_small = guard.is_small(SecretTensor.cat(sizes), SecretTensor.cat(possible))
    end_of_sets = 3 + len(training)

    # By limit, and for each term: a number that is above 0 if it is breached.
    excess = {
        "least_rows": guard.least_rows - counts.rows[0],
        "identifier": guard.reports("identifier"),
        "rows": is_small[:1],
        "holdout": is_small[1:2],
        "leaves": is_small[2:3],
    }
    if shared and shared.deduplicated:
        before, after = shared.deduplicated
        # A party with rows of its own counts only those that are left. One without any counts all, as for linked rows.
        is_source = np.array([[party == source for source in plan.sources] for party in plan.parties], np.int64)
        excess["least_rows"] = excess["least_rows"] + linear(
            counts.rows[0] - after[:, 0], lambda ring: is_source @ ring
        )
        excess["remaining"] = guard.is_small(after, before).sum(1)
    if terms:
        names = {name: place for place, name in enumerate(checks["cell"])}
        term_of_set = np.repeat([names[term.name] for term in terms], [len(term.ruled_out) for term in terms])
        excess["cell"] = linear(is_small[3:end_of_sets], lambda ring: _summed_by(term_of_set, ring))
    applied = [limit for limit in checks if limit in excess]
    flags = is_negative(SecretTensor.cat([excess[limit] for limit in applied]).neg())
    guard.withhold_if(guard.by_limit(applied, flags))
    return is_small[end_of_sets:]


def _summed_by(places: np.ndarray, ring: np.ndarray) -> np.ndarray:
    sums = np.zeros(places.max() + 1, np.int64)
    np.add.at(sums, places, ring)
    return sums
