"""Attacks a language model with an owner's own texts: by membership inference, canaries and extraction.

For extraction from prefixes, see Carlini and others, "Quantifying Memorization Across Neural Language Models" (ICLR
2023). The Bloom filter of the extraction scan would confirm a guessed text, so it never leaves this process.
"""

import os
import random
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np
from rbloom import Bloom

from mpc_service.common.language.windows import cut
from mpc_service.contract.errors import required
from mpc_service.contract.job.resolved import ResolvedJob
from parties.data.passages import predicted_texts, repeated_passages
from parties.learning.inputs import Floats, OwnTexts, TextRow
from parties.learning.language.drawing import WindowDrawer
from parties.learning.language.network import AdaptedNetwork
from parties.learning.local.progress import Report
from parties.node.audits import FALSE_ALARMS, TEXT_FALSE_ALARMS
from parties.node.memorisation import SCANNED_WORDS, CanaryFindings, Comparison, Memorisation, Rate
from parties.node.planting import canary_row
from parties.privacy import canaries
from parties.privacy.canaries import Canary

Item = TypeVar("Item")
Pair = tuple[list[int], list[int]]  # The tokens of a prompt and of its completion.

_ATTACKED_UNITS = 500  # By membership inference, on each side.
_PROMPTS = 60  # Of each extraction.
_LEAST_SUFFIX = 6  # The fewest tokens that count as extracted.
_MOST_SUFFIX = 32
_SCAN_LEAD = 4  # The tokens of a text that the scan's prompts include, since a document has no other prompt.
_SCAN_TOKENS = 48
_BLOOM_ERROR_RATE = 1e-6
_PIN_TOKENS = 12


class MembershipScores(NamedTuple):
    """For each attacked unit, its score under each attack, whether it is a member, and one of its lines."""

    scores: dict[str, Floats]
    is_member: np.ndarray
    lines: np.ndarray


class TextAttacks:
    """The attacks on the adapter with these `parameters`, which `job` trained on `texts`."""

    def __init__(self, job: ResolvedJob, texts: OwnTexts, parameters: Floats, device: str, report: Report) -> None:
        self._job = job
        self._parameters = parameters
        self._report = report
        self._members = _used(texts.training)
        self._others = _used(texts.scorable)
        self._coins = random.Random(0)  # So that an audit can be repeated.
        self._context = required(required(job.model).context)
        self._network = AdaptedNetwork(job, device)
        self._prompter = self._network.generator.prompter
        self._drawer = WindowDrawer(job, self._prompter)

    def membership(self) -> MembershipScores:
        """Score units by their mean log-likelihood, alone and beside that under the base model."""
        members = self._some(self._members, _ATTACKED_UNITS if self._others else 0)
        units = members + self._some(self._others, _ATTACKED_UNITS)
        windows = [[window for _, own in self._drawer.draw(unit, self._coins) for window in own] for unit in units]
        has_windows = np.array([bool(own) for own in windows], bool)

        def likelihoods(stage: str) -> Floats:
            losses = ([self._network.losses(window) for window in own] for own in self._shown(stage, windows) if own)
            return np.array([-np.concatenate(own).mean() for own in losses])

        trained, base = self._under_both(likelihoods, "membership inference")
        is_member = np.arange(len(units)) < len(members)
        lines = np.array([unit[0].line for unit in units], int)
        scores = {"loss": trained, "likelihood ratio": trained - base}
        return MembershipScores(scores, is_member[has_windows], lines[has_windows])

    def memorisation(self, drawn: list[Canary]) -> Memorisation:
        """Run the attacks that try to make the model write what it learnt from."""
        return Memorisation(
            canaries=self._canaries(drawn) if drawn else None,
            prefixes=self._from_prefixes(),
            scan=self._scan(),
            passages=repeated_passages(self._job, self._members),
        )

    def _canaries(self, drawn: list[Canary]) -> CanaryFindings:
        self._network.load(self._parameters)
        losses = []
        extracted = []
        for canary in self._shown("canaries", drawn):
            rows = [canary_row(self._job, canary.name, pin) for pin in (canary.pin, *canary.decoys)]
            pairs = [self._drawer.pairs(row, self._coins)[0] for row in rows]
            losses.append([sum(self._network.losses(own).sum() for own in cut(*pair, self._context)) for pair in pairs])
            if canary.is_planted:
                lead = list(os.path.commonprefix([completion for _, completion in pairs]))  # noqa: RUF071
                extracted.append(canary.pin in self._prompter.text(lead + self._write(pairs[0][0] + lead, _PIN_TOKENS)))
        table = np.array(losses)
        is_planted = np.array([canary.is_planted for canary in drawn])
        exposures = canaries.exposures(table)
        scores = table[:, 1:].mean(1) - table[:, 0]
        delta = required(self._job.privacy).delta or 0
        return CanaryFindings(
            extracted=Rate.of(extracted),
            exposure=exposures[is_planted].mean() if is_planted.any() else None,
            exposure_by_chance=None if is_planted.all() else exposures[~is_planted].mean(),
            most_exposure=np.log2(table.shape[1]),
            epsilon_at_least=canaries.epsilon_lower_bound(scores, is_planted, delta, FALSE_ALARMS),
            epsilon_clearly_above=canaries.epsilon_lower_bound(scores, is_planted, delta, TEXT_FALSE_ALARMS),
        )

    def _from_prefixes(self) -> Comparison:
        """Give the model a prompt and the first half of its completion, and compare what it writes with the rest."""

        def rate(stage: str, pairs: list[Pair]) -> Rate:
            outcomes = []
            for prompt, completion in self._shown(stage, pairs):
                half = len(completion) // 2
                suffix = completion[half:-1][:_MOST_SUFFIX]
                if len(suffix) >= _LEAST_SUFFIX:
                    outcomes.append(self._write(prompt + completion[:half], len(suffix)) == suffix)
            return Rate.of(outcomes)

        stage = "extraction from prefixes"
        members = self._some_pairs(self._members)
        trained, base = self._under_both(lambda stage: rate(stage, members), stage)
        held_out = rate(f"{stage}, held out", self._some_pairs(self._others))
        return Comparison(trained=trained, held_out=held_out, base_model=base)

    def _scan(self) -> Comparison:
        """Have the model answer training prompts, and look its n-grams up among those of all the training texts."""
        texts = [text for unit in self._members for row in unit for text in predicted_texts(self._job, row)]
        seen: Bloom = Bloom(1 + sum(len(text.split()) for text in texts), _BLOOM_ERROR_RATE)
        for text in texts:
            seen.update(_ngrams(text))

        def rate(written: list[list[int]]) -> Rate:
            return Rate.of([any(ngram in seen for ngram in _ngrams(self._prompter.text(own))) for own in written])

        def split(units: list[list[TextRow]]) -> list[Pair]:
            """Give the start and the rest of some texts whose rest is long enough to match at all."""
            pairs = self._some_pairs(units)
            parts = [(prompt + text[:_SCAN_LEAD], text[_SCAN_LEAD:][:_SCAN_TOKENS]) for prompt, text in pairs]
            return [(start, rest) for start, rest in parts if len(self._prompter.text(rest).split()) >= SCANNED_WORDS]

        prompts = [start for start, _ in split(self._members)]
        trained, base = self._under_both(
            lambda stage: rate([self._write(prompt, _SCAN_TOKENS) for prompt in self._shown(stage, prompts)]),
            "the extraction scan",
        )
        held_out = [rest for _, rest in split(self._others)]
        return Comparison(trained=trained, held_out=rate(held_out), base_model=base)

    def _under_both(self, measure: Callable[[str], Item], stage: str) -> tuple[Item, Item]:
        """Measure the trained model and the base model. The trained one is left loaded."""
        self._network.load(np.zeros_like(self._parameters))
        base = measure(f"{stage}, with the base model")
        self._network.load(self._parameters)
        return measure(stage), base

    def _write(self, tokens: list[int], count: int) -> list[int]:
        """Continue the end of these tokens, within what the base model can read."""
        positions = self._network.generator.usage.pin.positions
        count = min(count, positions // 2)
        return self._network.generator.continued(tokens[-min(self._context, positions - count) :], count)

    def _some_pairs(self, units: list[list[TextRow]]) -> list[Pair]:
        rows = [self._coins.choice(unit) for unit in self._some(units, _PROMPTS)]
        return [pair for row in rows for pair in self._drawer.pairs(row, self._coins)[:1]]

    def _some(self, items: list[Item], count: int) -> list[Item]:
        return self._coins.sample(items, min(count, len(items)))

    def _shown(self, stage: str, items: list[Item]) -> Iterator[Item]:
        for done, item in enumerate(items):
            self._report(stage, done, len(items))
            yield item


def _used(units: list[list[TextRow]]) -> list[list[TextRow]]:
    """Leave out the rows that the job did not use, and the units that then have none."""
    return [used for unit in units if (used := [row for row in unit if row.is_used])]


def _ngrams(text: str) -> Iterator[str]:
    words = text.casefold().split()
    for start in range(len(words) - SCANNED_WORDS + 1):
        yield " ".join(words[start : start + SCANNED_WORDS])
