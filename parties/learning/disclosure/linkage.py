"""The figures of approximate matching, as far as they may be shown. Small counts are hidden, as small cells are."""

import numpy as np

from mpc_service.contract.privacy.disclosure_limits import HIDDEN
from mpc_service.contract.results.linkage import LOOKALIKES, STRENGTHS
from parties.learning.disclosure.guard import Guard
from parties.learning.disclosure.suppression import kept_thresholds
from parties.learning.local.counts import lookalikes
from parties.learning.owners import Asked, Owners
from parties.learning.table.pooled import Outputs
from parties.tensor import Join, SecretTensor


def linkage_figures(guard: Guard, owners: Owners, join: Join | None) -> Outputs:
    """Give the pooled look-alike pairs and, of linked rows, how many reach each strength."""
    pairs = owners.summed(Asked(lookalikes, (1,), 0))
    outputs = {
        LOOKALIKES: _shown_if(guard.is_small(pairs).neg() + 1, pairs)[0],
        STRENGTHS: SecretTensor(np.zeros(0), precision=0),
    }
    if join and len(join.strengths) > 1:
        stronger = join.strengths[1:]
        is_kept = kept_thresholds(guard, join.strengths.unsqueeze(0), guard.is_small(stronger).neg() + 1)
        outputs[STRENGTHS] = _shown_if(is_kept, stronger)
    return outputs


def _shown_if(flags: SecretTensor, counts: SecretTensor) -> SecretTensor:
    return flags.at(0) * (counts - HIDDEN) + HIDDEN
