"""The release gate: the loss attack, scored on shares. Only its verdict is opened.

The attack's AUC is the chance that a training row has a lower loss than a held-out one. A model passes if that, plus
1.645 times its standard error under no leak, is below the limit. Too few rows therefore fail.
"""

import math

import numpy as np

from mpc_service.contract.design import declared
from mpc_service.contract.outputs import WITHHELD
from mpc_service.contract.plan import Part, Plan
from mpc_service.contract.reading.cells import Index
from parties.learning.linear_algebra import PRECISION
from parties.learning.metrics import rank_sum
from parties.learning.scoring import Scored
from parties.learning.table import Outputs, with_reference
from parties.tensor import SecretTensor

_SLOTS = 8192
_LEAST_ROWS = 20
_Z = 1.645
_HANDICAP = 512


def sampled(plan: Plan, part: Part) -> Index:
    """The first slots of each owner, which it has filled in a random order. All give the parts in one proportion."""
    slots, share = [*plan.own_slots(part), len(plan.shared_slots(part))], plan.job.data.holdout_share
    portion = 1 if plan.flags_holdout else share if part == "holdout" else 1 - share
    most = math.ceil(_SLOTS * portion / np.count_nonzero(slots))
    return np.concatenate(
        [start + np.arange(min(most, own)) for start, own in zip(np.cumsum([0, *slots]), slots, strict=False)]
    )


def gated(plan: Plan, outputs: Outputs, members: Scored, holdout: Scored) -> Outputs:
    """The verdict, and the findings as they are to be released."""
    others = holdout.rows(sampled(plan, "holdout"))
    weight, scores, label = (SecretTensor.cat(list(parts)) for parts in zip(members, others, strict=True))
    is_member = SecretTensor.cat([members.weight, others.weight * 0])[:, 0]
    ranks = rank_sum(weight[:, 0], _fit(plan, scores.at(20), label), is_member)
    ours, theirs = ((part.weight.sum() * (1 / _SLOTS)).at(PRECISION) for part in (members, others))
    wins, pairs = (ranks * (0.5 / _SLOTS**2)).at(PRECISION) - ours * (ours - 1 / _SLOTS) * 0.5, ours * theirs
    margin = (pairs * (ours + theirs + 1 / _SLOTS)).sqrt() * (_Z / math.sqrt(12 * _SLOTS))
    is_clear = (wins + margin).lt(pairs * declared(plan.job.gate))
    passed = (is_clear + ours.ge(_LEAST_ROWS / _SLOTS) + theirs.ge(_LEAST_ROWS / _SLOTS)).ge(3).masked()
    findings = {name: passed.mul(outputs[name], bound=1) for name in plan.card.findings if name != "tallies"}
    return findings | {WITHHELD: passed.neg() + 1}


def _fit(plan: Plan, scores: SecretTensor, label: SecretTensor) -> SecretTensor:
    """It falls as the loss rises. With a handicap on the true class, losses near 0 do not round to ties."""
    if not plan.design.classes:
        return (scores - label.at(20)).abs().neg()[:, 0]
    label = label.at(0)
    return ((with_reference(scores, plan.design.classes) - label * _HANDICAP).log_softmax(1) * label).sum(1).at(20)
