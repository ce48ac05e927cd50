"""What a job declares of a column: a feature, a label or a rule."""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Discriminator, Field, FiniteFloat, Tag, model_validator

from mpc_service.contract import limits
from mpc_service.contract.job.encoders import ENCODERS
from mpc_service.contract.job.fields import (
    ArrayShape,
    Bound,
    Codes,
    ColumnName,
    EmbeddingWidth,
    Formula,
    Range,
    Section,
    Value,
    Values,
    added_key,
    check_spellings,
)
from mpc_service.contract.levels import Level, fold, level_key, verbatim_key
from mpc_service.contract.members.roster import Name

PARTY = "party"  # The built-in column.
CONTRIBUTORS = "contributors"  # Its value in contributed rows.
NO_TERM = "(no term)"  # The constant column that stands in for the features of a formula like y ~ 1.


def _bound_as_number(bound: float | str | None, default: float) -> float:
    if bound is None:
        return default
    if isinstance(bound, str):
        return float(bound.replace("-", ""))
    return bound


class Rule(Section):
    """A filter on one column. It holds for a row whose value is present and meets every condition that is given."""

    column: ColumnName
    among: Values | None = Field(None, alias="in")
    not_in: Values | None = None
    at_least: Bound | None = None
    at_most: Bound | None = None

    @property
    def bounds(self) -> tuple[float, float] | None:
        """The interval that `at_least` and `at_most` allow, if either is given. A date is the number YYYYMMDD."""
        if self.at_least is None and self.at_most is None:
            return None
        return _bound_as_number(self.at_least, -math.inf), _bound_as_number(self.at_most, math.inf)

    @property
    def is_on_dates(self) -> bool:
        """Whether the bounds are dates rather than numbers."""
        return isinstance(self.at_least, str) or isinstance(self.at_most, str)

    @model_validator(mode="after")
    def _check_conditions(self) -> Self:
        if not (self.among or self.not_in or self.bounds):
            raise ValueError("give in, not_in, at_least or at_most")
        mixes_types = {type(self.at_least), type(self.at_most)} == {float, str}
        if mixes_types or (self.bounds and self.bounds[0] > self.bounds[1]):
            raise ValueError("give at_least and at_most as two numbers or two dates, the lower first")
        return self


class NumberFeature(Section):
    """A numeric feature, which is clamped to its range and can be log-transformed or binned.

    Features with the same `term`, such as the columns of a spline, are one term of the model.
    """

    type: Literal["number"]
    range: Range | None = None
    missing: Codes = []
    transform: Literal["log"] | None = None
    bins: Annotated[list[FiniteFloat], Field(min_length=1, max_length=limits.LEVELS)] | None = None
    term: Annotated[str, Field(min_length=1, max_length=1000)] | None = added_key()

    @model_validator(mode="after")
    def _check_bins_and_transform(self) -> Self:
        if self.bins and (self.transform or self.bins != sorted(set(self.bins))):
            raise ValueError("give bins as rising edges, and without a transform")
        if self.transform and self.range and self.range[0] <= 0:
            raise ValueError("log needs a range that starts above 0; declare one")
        return self


class CategoryFeature(Section):
    """A categorical feature. With `other`, the values that are not listed share one more level.

    The first value is the reference level. `reference` names one to be moved there.
    """

    type: Literal["category"]
    values: Values | None = None
    other: bool = False
    missing: Codes = []
    reference: Value | None = added_key()

    @model_validator(mode="before")
    @classmethod
    def _put_reference_first(cls, given: Any) -> Any:
        if not isinstance(given, dict) or given.get("reference") is None or not isinstance(given.get("values"), list):
            return given
        return given | {"values": reference_first(given["values"], given["reference"])}


def reference_first(values: Sequence[Level], reference: Level) -> list[Level]:
    """Move the reference level to the front. A code's own spelling wins over another of the same number."""
    for key in (verbatim_key, level_key):
        for place, value in enumerate(values):
            if key(value) == key(reference):
                return [value, *values[:place], *values[place + 1 :]]
    listed = ", ".join(map(repr, values[:12]))
    raise ValueError(f"the reference {reference!r} is not among the levels, {listed}; choose one, or list the values")


class Operand(Section):
    """A column that an expression reads, or that a formula uses but not as a feature.

    Attributes:
        type: Whether the exported model takes it as a number or as a text.
        range: What the ranges of derived numbers are inferred from. The column itself is not clamped.
        values: Its levels, if it is a category in an interaction that is multiplied out.
        missing: Its own codes for a missing value.
    """

    type: Literal["number", "text"] | None = None
    range: Range | None = None
    values: Values | None = None
    missing: Codes = []


class ArrayFeature(Section):
    """A feature with a fixed-shape array of numbers in each row, such as an image's pixels."""

    type: Literal["array"]
    shape: ArrayShape | None = None
    range: Range | None = None

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        if math.prod(self.shape or []) > limits.COLUMNS:
            raise ValueError(f"an array may have at most {limits.COLUMNS:,} cells; make it smaller")
        return self


class EmbeddedFeature(Section):
    """A text or an image, which its owner turns into an embedding with a public encoder."""

    type: Literal["text", "image"]
    encoder: Name
    digest: Annotated[str, Field(pattern="^[0-9a-f]{64}$")] | None = None
    width: EmbeddingWidth | None = None
    range: Range | None = Field(None, description="Black and white, in images that come as arrays.")

    @model_validator(mode="before")
    @classmethod
    def _pin_known_encoder(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        known = ENCODERS.get(str(given.get("encoder")))
        if not known:
            return given
        return {"digest": known.digest, "width": known.width} | given

    @model_validator(mode="after")
    def _check_encoder(self) -> Self:
        fitting = ", ".join(name for name, known in ENCODERS.items() if known.medium == self.type)
        if known := ENCODERS.get(self.encoder):
            if (self.type, self.digest, self.width) != (known.medium, known.digest, known.width):
                raise ValueError(f"for type: {self.type}, name one of {fitting}, and give it no digest or width")
        elif not (self.digest and self.width):
            raise ValueError(f"name one of {fitting}, or add the digest and width that `mpc-party encoder` prints")
        if self.range and self.type == "text":
            raise ValueError("a text has no range; remove it")
        return self


class Prompt(Section):
    """A text that a language model reads before the one that it predicts."""

    type: Literal["text"]


def feature_tag(given: Any) -> Any:
    """Tell which class a feature has. A prompt is a text with no other key, where an embedded one names its encoder."""
    if isinstance(given, Prompt) or given == {"type": "text"}:
        return "prompt"
    if not isinstance(given, dict | Section):
        return "number"  # Any class refuses it for its form.
    declared = dict(given).get("type")
    return "embedded" if declared in ("text", "image") else str(declared)


class TextLabel(Section):
    """What a language model predicts: a text, or the assistant's messages in a chat."""

    column: ColumnName
    type: Literal["text", "chat"]


class BinaryLabel(Section):
    """A label with two classes, each given as the values that stand for it."""

    column: ColumnName
    type: Literal["binary"]
    negative: Values = [0]
    positive: Values = [1]

    @model_validator(mode="after")
    def _check_label(self) -> Self:
        check_spellings([*self.negative, *self.positive])
        return self


class CategoryLabel(Section):
    """A label with one class for each of its values."""

    column: ColumnName
    type: Literal["category"]
    values: Annotated[Values, Field(min_length=2)] | None = None


class NumberLabel(Section):
    """A numeric label, such as a measurement or a count."""

    column: ColumnName
    type: Literal["number"]
    range: Range | None = None


class SurvivalLabel(Section):
    """A right-censored time to an event. `column` has the time, and `event` says whether the event was observed.

    With `start`, a row is at risk only after the time in that column.
    """

    column: ColumnName
    type: Literal["survival"]
    event: ColumnName
    negative: Values = [0]
    positive: Values = [1]
    range: Range | None = None
    step: Annotated[FiniteFloat, Field(gt=0)] | None = None
    strata: Annotated[Mapping[ColumnName, CategoryFeature], Field(max_length=4)] = {}
    start: ColumnName | None = added_key()

    @property
    def columns(self) -> list[str]:
        """The columns of the time, the event, any start and the strata."""
        starts = [self.start] if self.start else []
        return [self.column, self.event, *starts, *self.strata]

    @model_validator(mode="after")
    def _check_label(self) -> Self:
        check_spellings([*self.negative, *self.positive])
        if len(set(map(fold, self.columns))) < len(self.columns):
            raise ValueError("the time, the event, the start and the strata must be different columns")
        if self.start and self.step:
            raise ValueError("a step would round one person's intervals into each other; with start, leave step out")
        return self


class Exposure(Section):
    """The time or size over which a count was observed. Its logarithm is the regression's offset."""

    column: ColumnName
    range: Range | None = None

    @model_validator(mode="after")
    def _check_positive(self) -> Self:
        if self.range and self.range[0] <= 0:
            raise ValueError("an exposure needs a range that starts above 0; declare one")
        return self


class NumberColumn(Section):
    """A column of numbers with a role of its own, such as the rows' weights. A job may give just its name."""

    column: ColumnName
    range: Range | None = None


class PropensityWeights(Section):
    """Stabilised inverse-probability weights, from a logistic regression of the treatment that stays secret."""

    propensity: Formula


def weights_tag(given: object) -> str:
    """Tell which of its two forms `data.weights` has."""
    names_a_model = isinstance(given, PropensityWeights) or (isinstance(given, dict) and "propensity" in given)
    return "modelled" if names_a_model else "given"


NamedNumber = Annotated[
    NumberColumn,
    BeforeValidator(
        lambda given: {"column": given} if isinstance(given, str) else given,
        json_schema_input_type=ColumnName | NumberColumn,
    ),
]
Feature = Annotated[
    Annotated[NumberFeature, Tag("number")]
    | Annotated[CategoryFeature, Tag("category")]
    | Annotated[ArrayFeature, Tag("array")]
    | Annotated[EmbeddedFeature, Tag("embedded")]
    | Annotated[Prompt, Tag("prompt")],
    Discriminator(feature_tag),
]
Label = Annotated[BinaryLabel | CategoryLabel | NumberLabel | SurvivalLabel | TextLabel, Field(discriminator="type")]
