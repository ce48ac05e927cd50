"""The bodies of the responses about studies, other than results. The client parses them with the same models."""

import math
from collections.abc import Collection
from datetime import datetime
from typing import Literal

from pydantic import BaseModel, Field

from mpc_service.contract.plan.study_part import Heading
from mpc_service.contract.privacy.reports import Guarantee
from mpc_service.contract.wire.views import UNFINISHED, Checked, JobStatus, Quote, State

StudyState = Literal[State, "partial"]


def study_state(states: Collection[State]) -> StudyState:
    """Sum up the states of a study's analyses."""
    distinct = set(states)
    if len(distinct) == 1:
        return distinct.pop()
    if "running" in distinct or ("queued" in distinct and distinct & {"succeeded", "failed"}):
        return "running"
    if distinct & set(UNFINISHED):
        return "queued" if "queued" in distinct else "awaiting_approval"
    if "succeeded" in distinct:
        return "partial"
    return "cancelled" if "cancelled" in distinct else "failed"


class StudyStatus(Heading):
    """The state of a submitted study, and of each of its analyses."""

    id: str = Field(examples=["study-5c1f0e9a7d3b4c62"])
    state: StudyState = Field(description="`partial` if it has ended, and only some of its analyses succeeded.")
    requester: str = Field(examples=["analyst"])
    created: datetime
    analyses: dict[str, JobStatus] = Field(description="The job of each analysis, in the study's order.")
    warnings: list[str] = Field(description="What the study left to a default.")

    @property
    def current(self) -> JobStatus | None:
        """The analysis that runs or else is next, or None once all have ended."""
        unfinished = [job for job in self.analyses.values() if job.state in UNFINISHED]
        return max(unfinished, key=lambda job: UNFINISHED.index(job.state), default=None)

    @property
    def stage(self) -> str:
        """A few words that say what the study is doing or waiting for, or how it ended."""
        job = self.current
        if not job:
            succeeded = sum(job.state == "succeeded" for job in self.analyses.values())
            return f"{succeeded} of {len(self.analyses)} analyses succeeded"
        if job.state == "awaiting_approval":
            return job.stage
        return f"{job.analysis} ({list(self.analyses.values()).index(job) + 1} of {len(self.analyses)}): {job.stage}"


class StudyPage(BaseModel):
    """One page of the list of studies."""

    items: list[StudyStatus] = Field(description="The newest first.")
    next: int | None = Field(description="The `cursor` of the next page.")


class CheckedStudy(BaseModel):
    """A study whose analyses have all passed validation."""

    analyses: dict[str, Checked]
    warnings: list[str] = Field(description="Those about the study as a whole.")

    @property
    def all_warnings(self) -> list[str]:
        """The study's warnings and then its analyses', each once."""
        return self.warnings + _by_analysis({name: own.warnings for name, own in self.analyses.items()})


class StudyQuote(BaseModel):
    """The cost of a study, whose analyses run one after another."""

    analyses: dict[str, Quote]
    rounds: int
    bytes: int = Field(description="On all links together.")
    memory_bytes: int = Field(description="An estimate for each party, in the analysis that needs the most.")
    seconds: float | None
    privacy: Guarantee | None = None
    charges: dict[str, float] | None = Field(None, description="The epsilon that each party's budget would be charged.")
    warnings: list[str] = Field(description="Those about the study as a whole.")

    @property
    def lines(self) -> list[str]:
        """The quote as sentences to print: each analysis's cost, the total, any privacy charge, and each warning."""
        quotes = self.analyses
        lines = [f"{name}: {own.rounds:,} rounds and {own.bytes / 1e6:,.1f} MB." for name, own in quotes.items()]
        time = f", and about {math.ceil(self.seconds):,} s" if self.seconds is not None else ""
        lines.append(
            f"In all, {self.rounds:,} rounds and {self.bytes / 1e6:,.1f} MB. "
            f"About {self.memory_bytes / 1e9:.1f} GB of memory at each party{time}."
        )
        if any(own.least for own in quotes.values()):
            least = [own.least or own for own in quotes.values()]
            lines.append(
                "That is the most. A fit stops when it has converged, usually after 1 to 6 passes. With one pass each, "
                f"the study takes {sum(own.rounds for own in least):,} rounds and "
                f"{sum(own.bytes for own in least) / 1e6:,.1f} MB."
            )
        if self.privacy and self.charges:
            charges = ", ".join(f"{epsilon:.3g} at {party}" for party, epsilon in self.charges.items())
            lines.append(f"The charge is epsilon {charges}. {self.privacy.statement}")
        warnings = self.warnings + _by_analysis({name: own.warnings for name, own in quotes.items()})
        return lines + [f"Note: {warning}" for warning in warnings]


def _by_analysis(warnings: dict[str, list[str]]) -> list[str]:
    """List each warning once, after the names of the analyses that have it unless all do."""
    lines = []
    for warning in dict.fromkeys(warning for own in warnings.values() for warning in own):
        names = [name for name, own in warnings.items() if warning in own]
        lines.append(warning if len(names) == len(warnings) else f"{', '.join(names)}: {warning}")
    return lines
