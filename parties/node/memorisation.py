"""What an audit finds that a language model has memorised, as figures and sentences. It stays in the node's folder."""

from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel
from scipy import stats

SCANNED_WORDS = 13  # The length of the n-grams that the extraction scan looks for.


class Rate(BaseModel):
    """How many of some tries succeeded."""

    found: int
    tried: int

    @classmethod
    def of(cls, outcomes: Sequence[bool]) -> "Rate":
        """Count the tries that succeeded."""
        return cls(found=sum(outcomes), tried=len(outcomes))

    def is_clearly_above(self, other: "Rate", error_rate: float) -> bool:
        """Compare two rates by Fisher's exact test, on one side."""
        table = np.array([[rate.found, rate.tried - rate.found] for rate in (self, other)])
        return bool(stats.fisher_exact(table, alternative="greater").pvalue < error_rate)

    def __str__(self) -> str:
        return f"{self.found:,} of {self.tried:,}"


class Comparison(BaseModel):
    """A rate for the model and its training rows, which means something only beside its two baselines."""

    trained: Rate
    held_out: Rate
    base_model: Rate


class CanaryFindings(BaseModel):
    """What became of a job's canaries. Those that the coins left out show what chance gives."""

    extracted: Rate  # The planted canaries whose PINs greedy decoding gives.
    exposure: float | None  # Their mean, in bits.
    exposure_by_chance: float | None
    most_exposure: float
    epsilon_at_least: float  # With 95% confidence.
    epsilon_clearly_above: float  # The same with the confidence that a verdict needs.


class Memorisation(BaseModel):
    """The findings of an audit that only a language model has."""

    canaries: CanaryFindings | None
    prefixes: Comparison
    scan: Comparison
    passages: list[str]

    @property
    def lines(self) -> list[str]:
        """The findings as sentences."""
        return [*self._canary_lines(), self._prefix_line(), self._scan_line(), *self.passages]

    def _prefix_line(self) -> str:
        rates = self.prefixes
        if not rates.trained.tried:
            return "Extraction from prefixes: your texts are too short for it."
        return (
            f"Extraction from prefixes: given the start of a training text, it wrote the rest exactly in "
            f"{rates.trained} tries. For held-out texts it did so in {rates.held_out}, and the base model did for "
            f"training texts in {rates.base_model}."
        )

    def _scan_line(self) -> str:
        rates = self.scan
        if not rates.trained.tried:
            return f"Extraction scan: it needs {SCANNED_WORDS} words in a row, and the starts of your texts have fewer."
        return (
            f"Extraction scan: {rates.trained} texts that it wrote share {SCANNED_WORDS} words in a row with your "
            f"training texts. So do {rates.held_out} held-out texts, and {rates.base_model} that the base model wrote. "
            "The verdict leaves this out, since stock phrases that many people share match too."
        )

    def _canary_lines(self) -> list[str]:
        found = self.canaries
        if not found:
            return ["Canaries: the job had none. To plant some in the next, write `canaries: 200` in policy.yaml."]
        lines = [f"Canaries: it gave up the PINs of {found.extracted} that were planted."]
        if found.exposure is not None and found.exposure_by_chance is not None:
            lines.append(
                f"Their mean exposure is {found.exposure:.1f} of at most {found.most_exposure:g} bits, and that of "
                f"the canaries which were left out is {found.exposure_by_chance:.1f}."
            )
        lines.append(
            f"With 95% confidence, the canaries show that epsilon is at least {found.epsilon_at_least:.2f}. Such a "
            "bound catches gross faults only."
        )
        return lines
