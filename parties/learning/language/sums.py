"""An owner's sums over its texts: of clipped gradients for DP-SGD, and of capped losses for the perplexity.

Each privacy unit is run alone. Its terms are then bounded in double precision on the CPU, so the guarantee holds
whatever the network computes, on whichever device.
"""

import math
import random

import numpy as np
import torch

from mpc_service.common.language.windows import Window
from mpc_service.contract.errors import InputError, required
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.plan.texts import PERPLEXITY_SUMS, loss_cap
from mpc_service.contract.privacy.mechanisms import MINOR_WEIGHT, SUM_PRECISION
from parties.engine.ring import Ring
from parties.learning.inputs import Floats, OwnTexts, TextRow
from parties.learning.language.drawing import WindowDrawer
from parties.learning.language.network import AdaptedNetwork
from parties.privacy.clipping import clipped_words

_OUT_OF_HOST_MEMORY = "can't allocate memory"  # torch has no class of error for this.


class LanguageSums:
    """Provides `inputs.TextSums` from this party's own texts. `coins` draws their rows and windows."""

    def __init__(self, plan: Plan, texts: OwnTexts, device: str, coins: random.Random, threads: int = 1) -> None:
        self._plan = plan
        self._texts = texts
        self._coins = coins
        torch.set_num_threads(threads)
        try:
            self._network = AdaptedNetwork(plan.job, device)
            self._prompter = self._network.generator.prompter
            self._drawer = WindowDrawer(plan.job, self._prompter)
            self._try_longest_window()
        except (MemoryError, RuntimeError) as error:
            if isinstance(error, MemoryError | torch.OutOfMemoryError) or _OUT_OF_HOST_MEMORY in str(error):
                message = "the model does not fit in its memory; use a smaller one, or lower model.context"
                raise InputError(message) from None
            raise

    @property
    def units(self) -> int:
        """How many privacy units there are to train on."""
        return len(self._texts.training)

    @property
    def scorable_units(self) -> int:
        """How many privacy units there are to score."""
        return len(self._texts.scorable)

    def clipped_sum(self, parameters: Floats, units: Ring) -> Ring:
        """Sum the clipped gradients of these units' mean token losses."""
        self._network.load(parameters)
        total = np.zeros(len(parameters), np.int64)
        for unit in units:
            gradient = np.zeros(len(parameters))
            tokens = 0
            for row, windows in self._drawer.draw(self._texts.training[unit], self._coins):
                for window in windows:  # A row that the job leaves out is worked on too, with a weight of 0.
                    gradient += row.is_used * self._network.gradient(window)
                    tokens += row.is_used * window.targets
            total += clipped_words(gradient / max(tokens, 1), self._plan.model.clipping_norm)
        return total

    def scored_sum(self, parameters: Floats, units: Ring) -> Ring:
        """Sum the terms of the perplexity over these scorable units. `contract.results.perplexity` reads them."""
        self._network.load(parameters)
        total = np.zeros(PERPLEXITY_SUMS, np.int64)
        for unit in units:
            total += np.trunc(self._perplexity_terms(self._texts.scorable[unit]) * 2.0**SUM_PRECISION).astype(np.int64)
        return total

    def _perplexity_terms(self, unit: list[TextRow]) -> Floats:
        """The token that ends a text is not counted, since a model that is only prompted cannot know of it."""
        privacy = required(self._plan.job.privacy)
        loss = 0.0
        tokens = 0
        rows = 0
        for row, windows in self._drawer.draw(unit, self._coins):
            rows += row.is_used and bool(windows)
            for window in windows:
                is_counted = [
                    row.is_used and token not in self._prompter.special for token in window.tokens[-window.targets :]
                ]
                loss += self._network.losses(window)[is_counted].sum()
                tokens += sum(is_counted)
        weight = min(1, tokens / required(privacy.tokens_per_unit))
        part_of_cap = loss / max(tokens, 1) / loss_cap(self._plan)
        part_of_cap = min(max(part_of_cap, 0), 1) if math.isfinite(part_of_cap) else 1
        counts = MINOR_WEIGHT * np.array([rows / privacy.rows_per_unit, part_of_cap == 1])
        return np.array([weight * (2 * part_of_cap - 1), weight, *counts])

    def _try_longest_window(self) -> None:
        """Run out of memory now, if at all. Later it would be after a charge, and would tell of a long text."""
        window = Window([0] * self._drawer.longest, required(self._plan.model.settings.context) - 1)
        if self._plan.job.trains:
            self._network.gradient(window)
        else:
            self._network.losses(window)
