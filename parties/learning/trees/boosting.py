"""Gradient boosting. Every tree is grown to its full depth, so the work tells nothing of its splits or its rows."""

import numpy as np

from mpc_service.contract.kinds.trees import TreeSettings
from mpc_service.contract.models.scaling import padded_size
from mpc_service.contract.plan.plan import Plan
from parties.learning.linear_algebra import PRECISION
from parties.learning.local.blocks import chunks
from parties.learning.progress import JobProgress
from parties.learning.table.pooled import Outputs, Table, total
from parties.learning.trees.bins import Bins
from parties.learning.trees.forest import descend, selectors
from parties.learning.trees.splitting import TINY, Splits, Splitter
from parties.tensor import SecretTensor, alike, padded

_PRECISION = 20
_MINIMUM_HESSIAN = 2.0**-14  # Of a row.
_LARGEST_LOGIT = 64  # Of a leaf, before the learning rate.


class Boosting:
    """Fits gradient-boosted trees to a table on shares, by second-order steps on histograms of the bins."""

    def __init__(self, plan: Plan, table: Table, progress: JobProgress) -> None:
        self._plan = plan
        self._progress = progress
        self._bins = Bins(plan, table, progress.report)
        self._splitter = Splitter(plan, self._bins)
        self._depth = TreeSettings.of(plan.model.settings).depth
        self._chunks = chunks(table.store.rows, max(plan.model.shape.scores, 2**self._depth // 4))
        class_weights = table.class_weights() if plan.model.settings.class_weight else None
        self._rows = []  # By chunk: the weight as a whole number, the label, and the weight with that of the class.
        for index in self._chunks:
            weight, _, label = table.read(index)
            weight = weight.at(0).masked()
            label_copy = label + 0  # A view would keep the whole block in memory.
            balanced = weight if class_weights is None else label @ class_weights.unsqueeze(1)
            self._rows.append((weight, label_copy, balanced))
        self._base = SecretTensor(np.zeros(plan.model.shape.scores))
        if plan.design.classes and class_weights is None:
            logarithms = (total(label.sum(0) for _, label, _ in self._rows) + 2.0**-10).log()
            centre = logarithms[:1] if plan.design.classes == 2 else logarithms.mean()
            self._base = (logarithms - centre)[-plan.model.shape.scores :].at(_PRECISION)

    def train(self) -> Outputs:
        """Run the rounds of boosting, each with a tree for each score, and give the trees and the importances."""
        plan = self._plan
        progress = self._progress
        count = plan.model.shape.scores
        leaves = 2**self._depth
        trees = SecretTensor(np.zeros((plan.model.steps * count, 4 * leaves - 3)), precision=_PRECISION)
        gains = SecretTensor(np.zeros(plan.design.inputs), precision=PRECISION)
        scores = self._base + np.zeros((self._chunks[-1].stop, 1))
        progress.hold(trees=trees, tree_gains=gains, scores=scores, base=self._base)
        for step in alike(range(progress.first_step, plan.model.steps), lambda _: 0):
            derivatives = [
                self._derivatives(scores[index], *rows) for index, rows in zip(self._chunks, self._rows, strict=True)
            ]
            grown = [self._grow([block[..., score] for block in derivatives]) for score in range(count)]
            rows, moves, gained = (
                SecretTensor.cat([part.unsqueeze(0) for part in parts]) for parts in zip(*grown, strict=True)
            )
            trees.copy_(trees + padded(rows, [(step * count, (plan.model.steps - step - 1) * count), (0, 0)]))
            scores.copy_(scores + moves.t())
            gains.copy_(gains + gained.sum(0))
            progress.reached(step + 1, plan.model.steps)
        nodes = leaves - 1
        return {
            "splits": trees[:, :nodes],
            "thresholds": trees[:, nodes : 2 * nodes],
            "missing_right": trees[:, 2 * nodes : 3 * nodes],
            "leaves": trees[:, -leaves:],
            "base": self._base,
            "importances": gains,
        }

    def _derivatives(
        self, scores: SecretTensor, weight: SecretTensor, label: SecretTensor, balanced: SecretTensor
    ) -> SecretTensor:
        """Give each row's gradient, Hessian and count of 1, for each score. Padding has zeros."""
        ones = weight.expand(scores.shape)
        if not self._plan.design.classes:
            parts = [(scores - label) * weight, ones, ones]
        else:
            probabilities = scores.sigmoid() if scores.size(1) == 1 else scores.softmax(1)
            hessian = probabilities - probabilities.square() + _MINIMUM_HESSIAN
            parts = [(probabilities - label[:, -scores.size(1) :]) * balanced, hessian * balanced, ones]
        return SecretTensor.cat([part.at(_PRECISION).unsqueeze(1) for part in parts], 1).masked()

    def _grow(self, derivatives: list[SecretTensor]) -> tuple[SecretTensor, SecretTensor, SecretTensor]:
        """Grow one tree. Give its nodes and leaves in a row, what it adds to each score, and each input's gain."""
        members = [SecretTensor(np.ones((len(block), 1)), precision=0) for block in derivatives]
        totals = total(block.sum(0) for block in derivatives).unsqueeze(1)
        sums = self._histograms([block.unsqueeze(2) for block in derivatives])
        levels: list[Splits] = []
        picks = []
        for level in range(self._depth):
            splits = self._splitter.best(totals, sums)
            levels.append(splits)
            picks.append(selectors(self._plan.design, splits.features, splits.missing_right))
            members = [
                descend(own, self._bins.inputs.read(index) @ picks[-1].t() - splits.thresholds).masked()
                for own, index in zip(members, self._chunks, strict=True)
            ]
            totals = SecretTensor.cat([totals - splits.right, splits.right], 1)
            if level + 1 < self._depth:  # The left children's sums are what their siblings leave of their parents'.
                pairs = zip(derivatives, members, strict=True)
                right = self._histograms([block.unsqueeze(2) * own[:, None, 2**level :] for block, own in pairs])
                sums = SecretTensor.cat([sums - right, right], 1)
        features, thresholds, missing_right, _, gain = (
            SecretTensor.cat(parts, -1) for parts in zip(*levels, strict=True)
        )
        # One division gives both the leaves' Newton steps, -G / (H + l2), and the splits' gains.
        shrunk = (gain[0].at(PRECISION) * (1 / padded_size(self._plan.layout.size))).at(PRECISION)
        divisors = SecretTensor.cat([totals[1].at(PRECISION) + (self._plan.model.settings.l2 + TINY), gain[1]])
        ratios = SecretTensor.cat([totals[0].neg(), shrunk]) / divisors
        steps = ratios[: totals.size(1)]
        if self._plan.design.classes:
            steps = steps.clamp(-_LARGEST_LOGIT, _LARGEST_LOGIT)
        leaves = (steps * TreeSettings.of(self._plan.model.settings).learning_rate).at(_PRECISION).masked()
        moves = SecretTensor.cat([own @ leaves.unsqueeze(1) for own in members])[:, 0]
        gained = ratios[None, totals.size(1) :] @ SecretTensor.cat(picks)[:, : self._plan.design.inputs]
        return SecretTensor.cat([features, thresholds, missing_right, leaves]), moves, gained[0]

    def _histograms(self, terms: list[SecretTensor]) -> SecretTensor:
        """Sum terms by row, kind and node into histograms by kind, node and column of the bins."""
        pairs = zip(self._chunks, terms, strict=True)
        sums = total(self._bins.reached.weighted_sums(index.start, own.reshape(len(own), -1)) for index, own in pairs)
        return sums.reshape(3, -1, sums.size(1))
