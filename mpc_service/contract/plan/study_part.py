"""What a plan says of the study that its job belongs to."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from mpc_service.contract import limits
from mpc_service.contract.job.fields import added_key
from mpc_service.contract.job.sections import Purpose, Title
from mpc_service.contract.members.roster import Name
from mpc_service.contract.members.signing import sha256


class Heading(BaseModel):
    """What a study says of itself, for people to read."""

    title: str | None = None
    purpose: str | None = None
    reference: str | None = None
    adds_to: str | None = Field(None, description="The approved study that these analyses are added to.")


class StudyBudget(BaseModel):
    """What all the analyses of a private study may spend together."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    epsilon: Annotated[float, Field(gt=0, le=50)]
    delta: Annotated[float, Field(ge=0, le=0.01)]


class StudyPart(BaseModel):
    """The place of one analysis in its study. All but `analysis` is the same in every plan of the study."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    id: Name
    analysis: Name
    analyses: Annotated[
        dict[Name, Annotated[list[Name], Field(max_length=limits.PARTIES + 2)]],
        Field(min_length=1, max_length=limits.ANALYSES),
    ] = Field(
        description="Who is asked to approve each analysis: its parties, and any other holders of its shares. "
        "A node knows from this when it has the whole request."
    )
    title: Title | None = None
    purpose: Purpose | None = None
    reference: Title | None = None
    adds_to: Name | None = Field(None, description="The approved study that these analyses are added to.")
    budget: StudyBudget | None = added_key()

    @property
    def job_id(self) -> str:
        """The ID of this analysis's job."""
        return analysis_id(self.id, self.analysis)


def analysis_id(study_id: str, analysis: str) -> str:
    """Give the ID of an analysis's job. A node runs each ID once, so no analysis of a study can be replayed."""
    return f"job-{sha256(f'{study_id} {analysis}')[:16]}"
