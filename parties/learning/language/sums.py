"""An owner's sums over its texts: of clipped gradients for DP-SGD, and of capped losses for the perplexity.

Each privacy unit is run alone. Its terms are then bounded in double precision on the CPU, so the guarantee holds
whatever the network computes, on whichever device.
"""

import math
import random
from typing import Any

import numpy as np
import torch

from mpc_service.common.devices import CPU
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
from parties.workers import Kept, map_in_clear, worker_count

_OUT_OF_HOST_MEMORY = "can't allocate memory"  # torch has no class of error for this.

_Drawn = list[tuple[TextRow, list[Window]]]  # The rows that were drawn of one privacy unit, with their windows.


class LanguageSums:
    """Provides `inputs.TextSums` from this party's own texts. `coins` draws their rows and windows.

    On the CPU the units are split over the workers, each of which loads the model.
    """

    def __init__(self, plan: Plan, texts: OwnTexts, device: str, coins: random.Random, threads: int = 1) -> None:
        self._texts = texts
        self._coins = coins
        self._terms = terms = Kept(_UnitTerms(plan, device, threads))
        self._map = map_in_clear if device == CPU else map
        list(self._map(lambda _: terms.value.load(), range(worker_count() if device == CPU else 1)))
        self._drawer = WindowDrawer(plan.job, terms.value.network.generator.prompter)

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
        terms = self._terms
        drawn = (list(self._drawer.draw(self._texts.training[unit], self._coins)) for unit in units)
        gradients = self._map(lambda unit: terms.value.clipped_gradient(parameters, unit), drawn)
        return sum(gradients, np.zeros(len(parameters), np.int64))

    def scored_sum(self, parameters: Floats, units: Ring) -> Ring:
        """Sum the terms of the perplexity over these scorable units. `contract.results.perplexity` reads them."""
        terms = self._terms
        drawn = (list(self._drawer.draw(self._texts.scorable[unit], self._coins)) for unit in units)
        total = np.zeros(PERPLEXITY_SUMS, np.int64)
        for of_unit in self._map(lambda unit: terms.value.perplexity_terms(parameters, unit), drawn):
            total += np.trunc(of_unit * 2.0**SUM_PRECISION).astype(np.int64)
        return total


class _UnitTerms:
    """Works out what one privacy unit adds to the sums. A worker is sent no network, and must `load` its own."""

    network: AdaptedNetwork

    def __init__(self, plan: Plan, device: str, threads: int) -> None:
        self._plan = plan
        self._device = device
        self._threads = threads

    def __reduce__(self) -> tuple[Any, ...]:
        return _UnitTerms, (self._plan, self._device, self._threads)

    def load(self) -> None:
        """Load the network, and check that it fits in memory."""
        torch.set_num_threads(self._threads)
        try:
            self.network = AdaptedNetwork(self._plan.job, self._device)
            self._try_longest_window()
        except (MemoryError, RuntimeError) as error:
            if isinstance(error, MemoryError | torch.OutOfMemoryError) or _OUT_OF_HOST_MEMORY in str(error):
                message = "the model does not fit in its memory; use a smaller one, or lower model.context"
                raise InputError(message) from None
            raise

    def clipped_gradient(self, parameters: Floats, unit: _Drawn) -> Ring:
        """Give the clipped gradient of a unit's mean token loss."""
        self.network.load(parameters)
        gradient = np.zeros(len(parameters))
        tokens = 0
        for row, windows in unit:
            for window in windows:  # A row that the job leaves out is worked on too, with a weight of 0.
                gradient += row.is_used * self.network.gradient(window)
                tokens += row.is_used * window.targets
        return clipped_words(gradient / max(tokens, 1), self._plan.model.clipping_norm)

    def perplexity_terms(self, parameters: Floats, unit: _Drawn) -> Floats:
        """The token that ends a text is not counted, since a model that is only prompted cannot know of it."""
        self.network.load(parameters)
        special = self.network.generator.prompter.special
        privacy = required(self._plan.job.privacy)
        loss = 0.0
        tokens = 0
        rows = 0
        for row, windows in unit:
            rows += row.is_used and bool(windows)
            for window in windows:
                is_counted = [row.is_used and token not in special for token in window.tokens[-window.targets :]]
                loss += self.network.losses(window)[is_counted].sum()
                tokens += sum(is_counted)
        weight = min(1, tokens / required(privacy.tokens_per_unit))
        part_of_cap = loss / max(tokens, 1) / loss_cap(self._plan)
        part_of_cap = min(max(part_of_cap, 0), 1) if math.isfinite(part_of_cap) else 1
        counts = MINOR_WEIGHT * np.array([rows / privacy.rows_per_unit, part_of_cap == 1])
        return np.array([weight * (2 * part_of_cap - 1), weight, *counts])

    def _try_longest_window(self) -> None:
        """Run out of memory now, if at all. Later it would be after a charge, and would tell of a long text."""
        longest = WindowDrawer(self._plan.job, self.network.generator.prompter).longest
        window = Window([0] * longest, required(self._plan.model.settings.context) - 1)
        if self._plan.job.trains:
            self.network.gradient(window)
        else:
            self.network.losses(window)
