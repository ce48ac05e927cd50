"""What an audit finds that a language model has memorised, as figures and sentences. It stays in the node's folder."""

from collections.abc import Sequence

from pydantic import BaseModel

SCANNED_WORDS = 13  # The length of the n-grams that the extraction scan looks for.


class Rate(BaseModel):
    """How many of some tries succeeded."""

    found: int
    tried: int

    @classmethod
    def of(cls, outcomes: Sequence[bool]) -> "Rate":
        """Count the tries that succeeded."""
        return cls(found=sum(outcomes), tried=len(outcomes))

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


class Memorisation(BaseModel):
    """The findings of an audit that only a language model has."""

    canaries: CanaryFindings | None
    prefixes: Comparison
    scan: Comparison
    passages: list[str]

    @property
    def lines(self) -> list[str]:
        """The findings as sentences."""
        prefixes = self.prefixes
        scan = self.scan
        return [
            *self._canary_lines(),
            f"Extraction from prefixes: given the start of a training text, it wrote the rest exactly in "
            f"{prefixes.trained} tries. For held-out texts it did so in {prefixes.held_out}, and the base model did "
            f"for training texts in {prefixes.base_model}.",
            f"Extraction scan: {scan.trained} texts that it wrote share {SCANNED_WORDS} words in a row with your "
            f"training texts. So do {scan.held_out} held-out texts, and {scan.base_model} that the base model wrote.",
            *self.passages,
        ]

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
