"""A job as an analyst writes it. It may leave ranges, levels and settings for planning to fill in."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from mpc_service.contract import limits
from mpc_service.contract.errors import JobError
from mpc_service.contract.job.fields import ColumnName
from mpc_service.contract.job.parsing import parse, validated
from mpc_service.contract.job.resolved import ResolvedJob
from mpc_service.contract.job.sections import BaseJob, ModelSettings
from mpc_service.contract.job.statistic_settings import StatisticSettings
from mpc_service.contract.kinds import KINDS
from mpc_service.contract.stats.kinds import STATISTICS
from mpc_service.contract.validation.coherence import faults_of

if TYPE_CHECKING:
    KindName = str
    StatisticName = str
else:  # The registries decide what a job may name, and so what its JSON Schema lists.
    KindName = Literal[*KINDS]
    StatisticName = Literal[*STATISTICS]

EXAMPLE: dict[str, Any] = {
    "task": "train",
    "data": {
        "dataset": "data",
        "features": {"age": {"type": "number", "range": [0, 120]}, "pain": {"type": "category", "values": [1, 2, 3]}},
        "label": {"column": "ill", "type": "binary", "negative": [0], "positive": [1]},
    },
    "model": {"kind": "logistic"},
}


class Model(ModelSettings):
    """The model to train or use. Each kind takes only some of these keys."""

    kind: KindName | None = None


class Statistic(StatisticSettings):
    """One statistic to work out."""

    kind: StatisticName

    @model_validator(mode="after")
    def _has_its_columns(self) -> Self:
        kind = STATISTICS[self.kind]
        if len(self.measured) not in kind.column_counts:
            raise ValueError(f"give column as {'two names, like [a, b]' if 2 in kind.column_counts else 'one name'}")
        if self.at and (not kind.has_ranks or self.at != sorted({part / 1000 for part in self.thousandths})):
            raise ValueError("at is for quantiles, and lists rising shares with up to three decimals")
        return self


class Job(BaseJob):
    """What to learn, from which columns, and who gets the result."""

    model_config = ConfigDict(json_schema_extra={"examples": [EXAMPLE]})

    model: Model | None = None
    statistics: Annotated[Mapping[ColumnName, Statistic], Field(max_length=limits.STATISTICS)] = {}

    @classmethod
    def of(cls, job: BaseJob) -> Self:
        """Validate any job as a whole, as if an analyst had written it out in full."""
        return validated(cls, job.model_dump())

    def resolved(self) -> ResolvedJob:
        """Convert a job in which planning has left nothing open."""
        return validated(ResolvedJob, self.model_dump())

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if faults := list(faults_of(self)):
            raise JobError(*faults)
        return self


def parse_job(content: bytes, is_json: bool) -> Job:
    """Read a job from JSON or YAML."""
    return parse(Job, content, is_json)
