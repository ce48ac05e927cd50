"""A resolved job: one in which planning has filled in every range, shape and list of values.

Each class narrows the optional keys of a draft's section, and keeps their order. Its JSON is therefore the draft's,
which matters because plans are hashed.
"""

from collections.abc import Mapping
from typing import Annotated, Self

from pydantic import Discriminator, Field, Tag, model_validator

from mpc_service.contract import limits
from mpc_service.contract.job.data_section import Data
from mpc_service.contract.job.declarations import (
    ArrayFeature,
    BinaryLabel,
    CategoryFeature,
    CategoryLabel,
    EmbeddedFeature,
    Exposure,
    NumberColumn,
    NumberFeature,
    NumberLabel,
    Prompt,
    PropensityWeights,
    SurvivalLabel,
    TextLabel,
    feature_tag,
)
from mpc_service.contract.job.fields import ArrayShape, ColumnName, EmbeddingWidth, Range, Values, added_key
from mpc_service.contract.job.sections import BaseJob, Privacy


class ResolvedNumber(NumberFeature):
    """A numeric feature with its range."""

    range: Range


class ResolvedCategory(CategoryFeature):
    """A categorical feature with its levels."""

    values: Values


class ResolvedArray(ArrayFeature):
    """An array feature with its shape and range."""

    shape: ArrayShape
    range: Range


class ResolvedEmbedding(EmbeddedFeature):
    """A text or an image, with the width of its encoder's vectors."""

    width: EmbeddingWidth


class ResolvedCategoryLabel(CategoryLabel):
    """A label with its classes."""

    values: Annotated[Values, Field(min_length=2)]


class ResolvedNumberLabel(NumberLabel):
    """A numeric label with its range."""

    range: Range


class ResolvedSurvivalLabel(SurvivalLabel):
    """A time to an event, with its range and the levels of its strata. Without a step, the times are exact."""

    range: Range
    strata: Annotated[Mapping[ColumnName, ResolvedCategory], Field(max_length=4)] = {}


class ResolvedExposure(Exposure):
    """An exposure with its range."""

    range: Range


class ResolvedNumberColumn(NumberColumn):
    """An offset or the rows' weights, with the range."""

    range: Range


EncodedFeature = ResolvedNumber | ResolvedCategory | ResolvedArray
ResolvedFeature = Annotated[
    Annotated[ResolvedNumber, Tag("number")]
    | Annotated[ResolvedCategory, Tag("category")]
    | Annotated[ResolvedArray, Tag("array")]
    | Annotated[ResolvedEmbedding, Tag("embedded")]
    | Annotated[Prompt, Tag("prompt")],
    Discriminator(feature_tag),
]
ResolvedLabel = Annotated[
    BinaryLabel | ResolvedCategoryLabel | ResolvedNumberLabel | ResolvedSurvivalLabel | TextLabel,
    Field(discriminator="type"),
]


class ResolvedData(Data):
    """The columns of a resolved job. Only a language model, or a job that reads no rows, can have no features."""

    features: Annotated[Mapping[ColumnName, ResolvedFeature], Field(min_length=1, max_length=limits.COLUMNS)] | None = (
        None
    )
    label: ResolvedLabel | None = None
    exposure: ResolvedExposure | None = None
    offset: ResolvedNumberColumn | None = added_key()
    weights: ResolvedNumberColumn | PropensityWeights | None = added_key()

    @property
    def weight_column(self) -> ResolvedNumberColumn | None:
        """The column that holds the rows' weights, if one does."""
        return self.weights if isinstance(self.weights, ResolvedNumberColumn) else None

    @property
    def embedded(self) -> Mapping[str, ResolvedEmbedding]:
        """The texts and images, by column."""
        features = self.features or {}
        return {name: feature for name, feature in features.items() if isinstance(feature, ResolvedEmbedding)}

    @model_validator(mode="after")
    def _check_levels(self) -> Self:
        """Only in a column of codes can two spellings of a number be different levels."""
        declarations: list[tuple[str, object]] = list((self.features or {}).items())
        if isinstance(self.label, ResolvedSurvivalLabel):
            declarations += [(self.label.event, self.label), *self.label.strata.items()]
        elif self.label:
            declarations.append((self.label.column, self.label))
        for name, declared in declarations:
            levels = [value for key in ("values", "negative", "positive") for value in getattr(declared, key, [])]
            if len(set(map(self.key_of(name), levels))) < len(levels):
                raise ValueError(
                    f"a value of {name!r} is listed twice, since 1, 1.0 and 01 are the same; keep one or, if they are "
                    "different codes, name the column under data.verbatim"
                )
        return self


class ResolvedPrivacy(Privacy):
    """A privacy target, with the bounds on what one privacy unit contributes."""

    sites: Annotated[int, Field(ge=1, le=limits.PARTIES)]
    rows_per_unit: Annotated[int, Field(ge=1, le=1000)]


class ResolvedJob(BaseJob):
    """The job of a plan or of a model card."""

    data: ResolvedData = ResolvedData()
    privacy: ResolvedPrivacy | None = None

    @property
    def encoded_features(self) -> dict[str, EncodedFeature]:
        """The features as an owner encodes them, by column.

        An offset or an exposure's logarithm comes first, as a feature whose coefficient is fixed at 1. A statistic bins
        a number only when it measures it, so that one column can have both a mean and a histogram.
        """
        features: dict[str, EncodedFeature] = {}
        if exposure := self.data.exposure:
            features[exposure.column] = ResolvedNumber(type="number", range=exposure.range, transform="log")
        if offset := self.data.offset:
            features[offset.column] = ResolvedNumber(type="number", range=offset.range)
        for name, feature in (self.data.features or {}).items():
            if isinstance(feature, ResolvedEmbedding):
                features[name] = ResolvedArray(type="array", shape=[feature.width], range=(-1, 1))
            elif self.statistics and isinstance(feature, ResolvedNumber):
                features[name] = feature.model_copy(update={"bins": None})
            elif not isinstance(feature, Prompt):
                features[name] = feature
        return features
