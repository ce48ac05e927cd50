"""The release gate: the loss attack, scored on shares. Only its verdict is opened.

The attack's AUC is the probability that a training row has a lower loss than a held-out one. A model passes if that,
plus 1.645 times its standard error under no leak, is below the limit. Too few rows therefore fail.

Shrinking a model hides what it has memorised from the loss, and whoever gets the model can undo that. So the attack
runs twice: on the scores as they are, and on the scores at the scale that best fits the training labels.
"""

import math

import numpy as np

from mpc_service.common.reading.cells import Index
from mpc_service.contract.errors import required
from mpc_service.contract.models.scaling import padded_size
from mpc_service.contract.plan.layout import Part
from mpc_service.contract.plan.outputs import WITHHELD
from mpc_service.contract.plan.plan import Plan
from parties.learning.evaluation.ranks import Ranking
from parties.learning.evaluation.scoring import Scored
from parties.learning.linear_algebra import PRECISION
from parties.learning.table.pooled import Outputs, with_reference
from parties.tensor import SecretTensor, kept_where

_SLOTS = 8192
_MINIMUM_ROWS = 20
_Z = 1.645
_HANDICAP = 512
_LARGEST_FIT = 1024
_FURTHEST = 256


def sampled(plan: Plan, part: Part) -> Index:
    """Choose the slots of a part that the attack is scored on.

    They are the first slots of each owner, which it has filled in a random order. All owners give the two parts in one
    proportion.
    """
    slots = [*plan.layout.own_slots(part), len(plan.layout.shared_slots(part))]
    if plan.layout.flags_holdout:
        portion = 1.0
    elif part == "holdout":
        portion = plan.job.data.holdout_fraction
    else:
        portion = 1 - plan.job.data.holdout_fraction
    maximum = math.ceil(_SLOTS * portion / np.count_nonzero(slots))
    starts = np.cumsum([0, *slots[:-1]])
    return np.concatenate([start + np.arange(min(maximum, count)) for start, count in zip(starts, slots, strict=True)])


def gated(plan: Plan, outputs: Outputs, members: Scored, holdout: Scored) -> Outputs:
    """Run the attack, and give the verdict with the findings, which are zeroed unless the model passes."""
    others = holdout.rows(sampled(plan, "holdout"))
    weight, scores, label = (SecretTensor.cat(list(parts)) for parts in zip(members, others, strict=True))
    is_member = SecretTensor.cat([members.weight, others.weight * 0])[:, 0]
    fits = _fit(plan, scores.at(20), label), _rescaled_fit(plan, Scored(weight, scores, label), is_member)
    by_part = [(weight[:, 0] - is_member).at(0), is_member.at(0)]
    ranks = SecretTensor.cat([Ranking(fit, by_part, _LARGEST_FIT, np.zeros(0)).rank_sum().reshape(1) for fit in fits])
    # The Mann-Whitney statistic and its margin, with both counts of rows divided by _SLOTS.
    member_count = (members.weight.sum() * (1 / _SLOTS)).at(PRECISION)
    holdout_count = (others.weight.sum() * (1 / _SLOTS)).at(PRECISION)
    wins = (ranks * (0.5 / _SLOTS**2)).at(PRECISION) - member_count * (member_count - 1 / _SLOTS) * 0.5
    pairs = member_count * holdout_count
    margin = (pairs * (member_count + holdout_count + 1 / _SLOTS)).sqrt() * (_Z / math.sqrt(12 * _SLOTS))
    failed_attacks = (wins + margin).lt(pairs * required(plan.job.gate)).sum()
    minimum = _MINIMUM_ROWS / _SLOTS
    passed = (failed_attacks + member_count.ge(minimum) + holdout_count.ge(minimum)).ge(4).at(0).masked()
    names = [name for name in plan.model.shape.findings if name != "tallies"]
    findings = kept_where(passed.reshape(1).expand([len(names)]), [outputs[name] for name in names])
    return dict(zip(names, findings, strict=True)) | {WITHHELD: passed.neg() + 1}


def _fit(plan: Plan, scores: SecretTensor, label: SecretTensor) -> SecretTensor:
    """Score each row for the attack, by a number that falls as its loss rises.

    With a handicap on the true class, losses near 0 do not round to ties.
    """
    if not plan.design.classes:
        return (scores - label.at(20)).abs().neg()[:, 0]
    label = label.at(0)
    return ((with_reference(scores, plan.design.classes) - label * _HANDICAP).log_softmax(1) * label).sum(1).at(20)


def _rescaled_fit(plan: Plan, scored: Scored, is_member: SecretTensor) -> SecretTensor:
    """Score each row by the least-squares line from scores to training labels, which no scaling of a model moves.

    With classes, the label is 1 for the true class and 0 for the others. The fit is the line's value for that class.
    """
    classes = plan.design.classes
    weight = scored.weight.at(0)
    scores = scored.scores.at(PRECISION)
    label = scored.label.at(PRECISION)
    if classes:
        scores = with_reference(scores, classes)
        scores = scores - scores.mean(1, keepdim=True)
    is_member = is_member.at(0).unsqueeze(1).masked()
    per_slot = 1 / padded_size(len(weight))
    inverse_fraction = (is_member.sum() * per_slot).at(PRECISION).reciprocal()

    def member_mean(values: SecretTensor) -> SecretTensor:
        return ((values * per_slot).at(PRECISION) * is_member).sum(0) * inverse_fraction

    centred = (scores - member_mean(scores)) * weight
    _, inverse_scale = (centred.abs() * per_slot).at(PRECISION).sum().magnitude(-20)
    # These are near 1 on average, where their squares keep their digits.
    unit = (centred * inverse_scale).clamp(-_FURTHEST, _FURTHEST)
    mean_label = member_mean(label)
    slope = member_mean(unit * (label - mean_label)).sum() / (member_mean(unit.square()).sum() + 2.0**-16)
    fitted = (unit * slope + mean_label).at(20)
    if classes:
        return (fitted * label.at(0)).sum(1)
    return (fitted - label.at(20)).abs().neg()[:, 0]
