"""Gradient boosting. Every tree is grown to its full depth, so the work tells nothing of its splits or its rows."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from mpc_service.contract.kinds.trees import TreeSettings
from mpc_service.contract.models.scaling import padded_size
from mpc_service.contract.plan.plan import Plan
from parties.engine import ring32
from parties.engine.arithmetic import multiply
from parties.engine.bilinear import ELEMENTWISE
from parties.engine.concurrency import together
from parties.engine.fixed import Fixed
from parties.engine.ring import encode
from parties.engine.shared import Shared, concatenate
from parties.engine.widening import widened
from parties.learning.linear_algebra import PRECISION as FULL_PRECISION
from parties.learning.local.blocks import chunks
from parties.learning.progress import JobProgress
from parties.learning.table.pooled import Outputs, Table, total
from parties.learning.trees.bins import Bins
from parties.learning.trees.rows import LEAF_PRECISION, TrainingRows
from parties.learning.trees.splitting import Splits, Splitter
from parties.learning.trees.steps import STEP_PRECISION, newton_steps
from parties.learning.trees.terms import PRECISION, Terms
from parties.tensor import SecretTensor, alike, from_words, padded
from parties.workers import Kept, map_on_shares

Result = TypeVar("Result")

# A run of rows has at most this many flags for the bins, and this many for its leaves or its scores.
_BIN_CELLS = 1 << 25
_LEAF_CELLS = 1 << 21
_COUNT_BITS = 20  # The failures are counted in units of 2 to this, since they can pass the engine's range.


class _Tree(NamedTuple):
    """A tree that has been grown."""

    values: SecretTensor  # Its nodes' inputs, thresholds and sides for missing values, and then its leaves.
    moves: SecretTensor  # What it adds to each row's score.
    gains: SecretTensor  # By input.
    failures: SecretTensor


class Boosting:
    """Fits gradient-boosted trees to a table on shares, by second-order steps on histograms of the bins."""

    def __init__(self, plan: Plan, table: Table, progress: JobProgress) -> None:
        self._plan = plan
        self._progress = progress
        self._settings = TreeSettings.of(plan.model.settings)
        self._size = table.store.rows
        scores = plan.model.shape.scores
        classes = plan.design.classes

        progress.report("binning", 0, self._size)
        bins = Bins(plan, table)
        self._splitter = Splitter(plan, bins)
        class_weights = table.class_weights() if plan.model.settings.class_weight else None
        self._terms = Terms(self._size, has_hessian=bool(classes), is_bounded=bool(classes) and class_weights is None)
        self._session = bins.thresholds.number.ring.session

        run_rows = min(_BIN_CELLS // len(bins.features), _LEAF_CELLS // max(scores, 2**self._settings.depth))
        self._slices = chunks(self._size, 1, max(1, run_rows))
        self._runs: list[Kept[TrainingRows]] = []
        label_sums = []

        def inputs() -> Iterator[tuple[Kept[TrainingRows], SecretTensor]]:
            for run in self._slices:
                rows = table.read(run)
                label_sums.append(rows.label.sum(0))
                self._runs.append(Kept(TrainingRows(rows, self._terms, bool(classes), class_weights)))
                yield self._runs[-1], rows.inputs

        binned = map_on_shares(lambda item: item[0].value.find_bins(bins, item[1]), inputs())
        for _, run in zip(binned, self._slices, strict=True):
            progress.report("binning", run.stop, self._size)

        self._base = SecretTensor(np.zeros(scores))
        if classes and class_weights is None:
            logarithms = (total(iter(label_sums)) + 2.0**-10).log()
            centre = logarithms[:1] if classes == 2 else logarithms.mean()
            self._base = (logarithms - centre)[-scores:].at(PRECISION)

    def train(self) -> Outputs:
        """Run the rounds of boosting, each with a tree for each score, and give the trees and the importances."""
        plan = self._plan
        progress = self._progress
        count = plan.model.shape.scores
        leaves = 2**self._settings.depth
        trees = SecretTensor(np.zeros((plan.model.steps * count, 4 * leaves - 3)), precision=PRECISION)
        gains = SecretTensor(np.zeros(plan.design.inputs), precision=FULL_PRECISION)
        scores = self._base + np.zeros((self._size, 1))
        failures = SecretTensor(0, precision=0)
        progress.hold(trees=trees, tree_gains=gains, scores=scores, base=self._base, failures=failures)
        scores.copy_(scores.masked())  # Each tree's moves come with their opening, so the scores then keep theirs.
        for step in alike(range(progress.first_step, plan.model.steps), lambda _: 0):
            by_run = zip(self._runs, (scores[run].t() for run in self._slices), strict=True)
            list(map_on_shares(lambda item: item[0].value.differentiate(item[1]), by_run))
            grown = [self._grow(score) for score in range(count)]
            values, moves, gained, failed = (
                SecretTensor.cat([part.unsqueeze(0) for part in parts]) for parts in zip(*grown, strict=True)
            )
            trees.copy_(trees + padded(values, [(step * count, (plan.model.steps - step - 1) * count), (0, 0)]))
            scores.copy_(scores + moves.t())
            gains.copy_(gains + gained.sum(0))
            failures.copy_(failures + failed.sum().at(0))
            progress.reached(step + 1, plan.model.steps)
        nodes = leaves - 1
        return {
            "splits": trees[:, :nodes],
            "thresholds": trees[:, nodes : 2 * nodes],
            "missing_right": trees[:, 2 * nodes : 3 * nodes],
            "leaves": trees[:, -leaves:],
            "base": self._base,
            "importances": gains,
            "fault:diverged": (failures * 2.0**-_COUNT_BITS).at(_COUNT_BITS).gt(0),
        }

    def _grow(self, score: int) -> _Tree:
        """Grow one tree, a level at a time. What a level needs of its nodes is worked out beside its histograms."""
        splitter = self._splitter
        totals, by_block = zip(*self._each(lambda rows: rows.plant(score)), strict=True)
        nodes, sums = together(
            self._session,
            lambda: splitter.prepared(self._sums(totals).rearrange(lambda ring: ring[..., 0])),
            lambda: self._sums(by_block),
        )
        levels = [splitter.best(nodes, sums)]
        for _ in range(1, self._settings.depth):
            nodes, right = self._beside_rows(
                functools.partial(splitter.prepared, _children(levels[-1])),
                over_rows=functools.partial(self._descend, levels[-1]),
            )
            sums = concatenate([sums - right, right], 1)  # A left child has what its sibling leaves of their parent.
            levels.append(splitter.best(nodes, sums))
        return self._finish(levels)

    def _finish(self, levels: list[Splits]) -> _Tree:
        """Work out a tree's leaves and gains, and move the rows' scores."""
        splitter = self._splitter
        splits = Splits._make(concatenate(parts, -1) for parts in zip(*levels, strict=True))
        selectors = splitter.selectors(levels[-1])
        # The root, and then each level's children in turn. So the leaves are the last.
        totals = concatenate([levels[0].totals, *map(_children, levels)], 1)
        penalty = Shared.public_opened(self._session, encode([0, self._plan.model.settings.l2], PRECISION)[:, None])
        sums = totals.rearrange(lambda ring: ring[:2]) + penalty
        steps, described, failures, _ = self._beside_rows(
            lambda: newton_steps(sums, is_classifier=bool(self._plan.design.classes)),
            lambda: splitter.described(splits),
            lambda: splitter.failures(splits),
            over_rows=lambda: self._each(lambda rows: rows.route(selectors)),
        )

        scaled = from_words(steps, STEP_PRECISION)[-(2**self._settings.depth) :] * self._settings.learning_rate
        (words,) = ring32.narrowed([scaled.number], LEAF_PRECISION)
        (leaves,), gains, moves = self._beside_rows(
            lambda: widened(words),
            lambda: self._gains(sums.rearrange(lambda ring: ring[0]), steps) @ splitter.inputs(splits),
            over_rows=lambda: self._each(lambda rows: rows.leaf_values(words)),
        )
        values = SecretTensor.cat([described, from_words(leaves, LEAF_PRECISION).at(PRECISION)])
        return _Tree(values, SecretTensor.cat(moves), gains[0], failures)

    def _descend(self, splits: Splits) -> Shared:
        """Send the rows down a level, and give the histograms of the right children."""
        selectors = self._splitter.selectors(splits)
        return self._sums(self._each(lambda rows: rows.descend(selectors)))

    def _sums(self, by_run: Sequence[Shared]) -> Shared:
        return self._terms.sums(concatenate(by_run, 0))

    def _each(self, function: Callable[[TrainingRows], Result]) -> list[Result]:
        """Apply a function to each run of rows, at the worker that keeps that run."""
        return list(map_on_shares(lambda run: function(run.value), self._runs))

    def _beside_rows(self, *protocols: Callable[[], Any], over_rows: Callable[[], Any]) -> list[Any]:
        """Run some protocols and a pass over the rows. A pass that may be split among workers needs its own rounds."""
        if len(self._runs) == 1:
            return together(self._session, *protocols, over_rows)
        return [*together(self._session, *protocols), over_rows()]

    def _gains(self, gradients: Shared, steps: Shared) -> SecretTensor:
        """Give in a line each split's gain over the padded size: its children's G^2 / (H + l2), less its own.

        Where a step is clamped, that term is the gradient times the step that is taken.
        """
        falls = multiply(gradients, steps, ELEMENTWISE).linear(np.negative)
        parents = np.arange(len(falls.share) // 2)
        level_widths = np.repeat(2 ** np.arange(self._settings.depth), 2 ** np.arange(self._settings.depth))
        lefts = parents + level_widths
        rights = lefts + level_widths
        gains = falls.linear(lambda share: share[None, lefts] + share[None, rights] - share[None, parents])
        size_bits = padded_size(self._plan.layout.size).bit_length() - 1
        return SecretTensor(Fixed(gains, PRECISION + STEP_PRECISION + size_bits, FULL_PRECISION))


def _children(splits: Splits) -> Shared:
    """Give the three sums of each left child, and then those of each right one."""
    return concatenate([splits.totals - splits.right, splits.right], 1)
