"""Model cards, which describe a model without its values, and the layout of those values as ring words.

All members may know a card.
"""

import hashlib
import math
from functools import cached_property
from typing import Annotated, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

from mpc_service.contract import limits
from mpc_service.contract.errors import required
from mpc_service.contract.job.design import Design
from mpc_service.contract.job.resolved import ResolvedJob
from mpc_service.contract.job.sections import ModelSettings
from mpc_service.contract.members.roster import Name
from mpc_service.contract.models.layers import Net

Opened = dict[str, NDArray[np.float64]]  # Outputs by name, reconstructed from their shares and decoded.

BASELINE = "baseline"  # The ID of a model that follows from its job alone.
TALLIES = ("training", "holdout", "dropped", "imputed", "clamped")
MISSING_INPUT = -(2**19)  # What trees get for a missing number. No other input is half as far from zero.
LOG_CODE_SCALE = 128  # Trees get a log code times this, which keeps more of its digits at their 20 fractional bits.
LEAST_GAP = 2.0**-14  # Trees take inputs that are closer than this as equal.

# The keys of `data` that a stored model fixes for every job that uses it.
FIXED_KEYS = ("features", "label", "exposure", "offset", "interactions", "incomplete")


class Output(NamedTuple):
    """The shape of one named array of fixed-point ring words, and its number of fractional bits."""

    shape: tuple[int, ...]
    precision: int = 0


class Card(BaseModel):
    """The public description of a model: its job, its layers, and who holds its values.

    In format 2 a regression has further findings: those that diagnose its fit. In format 3 trees split numbers by
    their log codes, and the exported model declares any exposure or offset. In format 4 a regression has the
    findings of its tests and contrasts.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    format: Literal[1, 2, 3, 4] = 1
    id: Name
    job: ResolvedJob = Field(description="The one that trained it or, for a model from ONNX, could have.")
    net: Net | None = Field(description="Trees and language models have none.")
    holders: Annotated[list[Name], Field(max_length=limits.PARTIES)] = Field(
        [], description="The parties whose words add up to its values. If there are none, the front end has them."
    )
    digest: str = Field("", description="The SHA-256 of the front end's words, or a random mark of a brought model.")
    guardians: Annotated[list[Name], Field(max_length=limits.PARTIES)] = Field(
        [],
        description="The other parties to a secret model's training. They have no shares, but must approve each use.",
        exclude_if=lambda names: not names,
    )

    @property
    def keepers(self) -> list[str]:
        """The parties that store a secret model or its card, and that take part in every job which uses it."""
        return self.holders + self.guardians

    @cached_property
    def design(self) -> Design:
        """The design matrix that the model takes its inputs from."""
        return Design.of(self.job, log_codes=self.format >= 3 and not self.net)

    @property
    def settings(self) -> ModelSettings:
        """The `model` section of its job."""
        return required(self.job.model)

    @property
    def by_newton(self) -> bool:
        """Whether the model is fitted by Newton's method."""
        return self.job.training.iterations is not None

    @property
    def has_sandwich_errors(self) -> bool:
        """Whether a regression's standard errors are robust ones. Clusters and weights imply them."""
        data = self.job.data
        return self.by_newton and bool(self.settings.errors or self.settings.class_weight or data.group or data.weights)

    @property
    def class_labels(self) -> list[str]:
        """The classes as results, predictions and the exported model name them."""
        label = self.job.data.label
        if label and label.type == "binary":
            return ["0", "1"]
        return self.design.class_names

    def published(self, words: bytes) -> "Card":
        """Return the card of the same model once its values are opened, with their hash and without holders."""
        return self.model_copy(update={"holders": [], "guardians": [], "digest": hashlib.sha256(words).hexdigest()})


# A party's models by ID. Those that it brought have their cards.
HOLDINGS = TypeAdapter(dict[Name, Card | None])


def count_of(layout: dict[str, Output]) -> int:
    """Count the ring words in a layout."""
    return sum(math.prod(output.shape) for output in layout.values())


def split_words(layout: dict[str, Output], words: NDArray[np.int64]) -> dict[str, NDArray[np.int64]]:
    """Split a flat array of ring words into the layout's named arrays. Words past the layout are left out."""
    ends = np.cumsum([math.prod(output.shape) for output in layout.values()])
    parts = zip(layout.items(), np.split(words, ends), strict=False)
    return {name: part.reshape(output.shape) for (name, output), part in parts}


def decoded(layout: dict[str, Output], words: NDArray[np.int64]) -> Opened:
    """Decode a flat array of fixed-point ring words into the layout's named arrays of floats."""
    parts = split_words(layout, words)
    return {name: np.ldexp(part.astype(np.float64), -layout[name].precision) for name, part in parts.items()}


def encoded(layout: dict[str, Output], values: Opened) -> bytes:
    """Encode the values as fixed-point ring words, in the order of the layout."""
    scaled = [np.ldexp(values[name], output.precision).reshape(-1) for name, output in layout.items()]
    return bytes(np.rint(np.concatenate(scaled)).astype("<i8"))


def scaling_layout(design: Design) -> dict[str, Output]:
    """The layout of each group's mean and inverse scale, which every model's values start with."""
    groups = len(design.groups)
    # "gains" is the stored name of the inverse scales.
    return {"means": Output((groups,), 32), "gains": Output((groups,), 18)}


def network_layout(card: Card) -> dict[str, Output]:
    """The layout of a model that is made of layers: its scaling, and then each layer's weights and biases."""
    layout = scaling_layout(card.design)
    precision = 40 if card.by_newton else 20
    for number, shape in enumerate(required(card.net).weights):
        layout[f"weight:{number}"] = Output(shape, precision)
        layout[f"bias:{number}"] = Output(shape[:1], precision)
    return layout
