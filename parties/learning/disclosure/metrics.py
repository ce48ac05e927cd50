"""Hides the metrics that describe a small set of rows, and those from which such a set would follow.

A confusion matrix with a small cell is hidden whole. The ROC curve loses points until the rows of a class between any
two are none or many, and the calibration bins on either side of a lost point are merged.
"""

import numpy as np

from mpc_service.contract.plan.outputs import CALIBRATION_GRID, ROC_GRID
from mpc_service.contract.privacy.disclosure_limits import HIDDEN
from parties.learning.disclosure.guard import Flags, Guard, is_any, is_negative
from parties.learning.disclosure.suppression import kept_thresholds, suppressed
from parties.learning.table.pooled import Outputs, total
from parties.tensor import SecretTensor, kept_where, linear, padded

_FIGURES = ("brier", "slope", "has_slope")  # These are no counts, and are 0 where they are hidden.
# The sums that are hidden along with each kind of set. The ROC curve is hidden point by point.
_SUMS_OF = {
    "confusion": ["confusion"],
    "correct": ["correct"],
    "positives": ["positives", "rank_sum", *_FIGURES],
    "events": ["events", "pairs", "concordant"],
}


def protected_metrics(guard: Guard, by_scope: dict[str, Outputs]) -> tuple[Outputs, Flags]:
    """Give the metrics' sums for all scopes, and a flag for whether enforcing the limits hides any of them."""
    (_, pooled), *parties = by_scope.items()
    is_safe = _safe_sums(guard, [pooled])
    unsafe = [flags.neg() + 1 for flags in is_safe.values()]
    outputs = {f"/{name}": value for name, value in _hidden(guard, pooled, is_safe).items()}
    if parties:
        # A party's table follows from the others' and the pooled one, so all lose the same cells.
        own = [sums for _, sums in parties]
        contributed = {name: value - total(sums[name] for sums in own) for name, value in pooled.items()}
        all_safe = _safe_sums(guard, [*own, contributed])
        is_safe = {name: flags * all_safe[name] for name, flags in is_safe.items()}
        rows = SecretTensor.cat([sums["rows"].reshape(1) for sums in own])
        is_few = guard.is_below(rows)
        is_small = SecretTensor.cat([is_few, guard.is_small(contributed["rows"].reshape(1))])
        is_complement = suppressed(is_small.unsqueeze(0), 1, len(own))[0] - is_few
        is_shown = ((is_few + is_complement * guard.enforces).neg() + 1).at(0).masked()
        unsafe = [is_complement, *(flags.neg() + 1 for flags in is_safe.values())]
        for place, (party, sums) in enumerate(parties):
            for name, value in _hidden(guard, sums, is_safe).items():
                outputs[f"{party}/{name}"] = is_shown[place].mul(value, bound=1)
    count = total(iter([SecretTensor(0, precision=0), *(flags.sum() for flags in unsafe)]))
    return outputs, {"metrics": is_negative(count.neg()).reshape(1)}


def _safe_sums(guard: Guard, scopes: list[Outputs]) -> Outputs:
    """Flag each kind of set that can be shown in all these scopes. The ROC curve has a flag for each point."""

    def stacked(name: str) -> SecretTensor:
        return SecretTensor.cat([sums[name].at(0).unsqueeze(0) for sums in scopes])

    def is_safe(counts: SecretTensor) -> SecretTensor:
        return is_any(guard.is_small(counts)).neg() + 1

    safe = Outputs()
    if "confusion" in scopes[0]:
        safe["confusion"] = is_safe(stacked("confusion"))
    if "roc" in scopes[0]:
        # The curve can give one of the two kinds of error, and the accuracy would then give the other.
        safe["correct"] = safe["confusion"]
    for name in ("correct", "positives", "events"):
        if name in scopes[0] and name not in safe:
            safe[name] = is_safe(SecretTensor.cat([stacked(name), stacked("rows") - stacked(name)]))
    if "roc" in scopes[0]:
        confusion = stacked("confusion").reshape(-1, 2)
        reached = stacked("roc").reshape(len(confusion), -1)
        # A point must also stand apart from the end of the curve, and from a confusion matrix that is shown.
        beside = reached - confusion[:, 1:]
        near_matrix = guard.is_small(SecretTensor.cat([beside, beside.neg()])) * safe["confusion"]
        is_allowed = is_any(SecretTensor.cat([guard.is_small(reached), near_matrix]), 0).neg() + 1
        safe["roc"] = kept_thresholds(guard, SecretTensor.cat([confusion.sum(1, keepdim=True), reached], 1), is_allowed)
    return safe


def _hidden(guard: Guard, sums: Outputs, is_safe: Outputs) -> Outputs:
    """Replace the unsafe sums of one scope by HIDDEN if the limits are enforced, and merge its calibration bins."""
    is_kept = {kind: ((flags - 1) * guard.enforces + 1).masked() for kind, flags in is_safe.items()}
    outputs = dict(sums)
    kind_of = {name: kind for kind in is_kept for name in _SUMS_OF.get(kind, []) if name in sums}
    if kind_of:
        gates = SecretTensor.cat([is_kept[kind].reshape(1) for kind in kind_of.values()])
        kept = kept_where(gates, [sums[name] if name in _FIGURES else sums[name].at(0) - HIDDEN for name in kind_of])
        for name, value in zip(kind_of, kept, strict=True):
            outputs[name] = value if name in _FIGURES else value + HIDDEN
    if "roc" in is_kept:
        outputs["roc"] = is_kept["roc"].mul(sums["roc"].at(0) - HIDDEN, bound=1) + HIDDEN
        # Each calibration bin gets the sum over the run of bins that it is merged with.
        is_edge = is_kept["roc"][np.flatnonzero(np.isin(ROC_GRID, CALIBRATION_GRID))]
        runs = linear(padded(is_edge, [(1, 0)]), np.cumsum)
        order = np.sign(np.subtract.outer(np.arange(len(runs)), np.arange(len(runs))))
        is_merged = is_negative((runs.unsqueeze(1) - runs) * order - 1).masked()
        rows, probabilities = ((is_merged @ outputs[name].unsqueeze(1))[:, 0] for name in ("binned", "chances"))
        outputs["chances"] = (guard.is_below(rows).neg() + 1) * (probabilities - HIDDEN) + HIDDEN
        del outputs["binned"]
    return outputs
