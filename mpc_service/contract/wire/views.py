"""The bodies of the REST routes' responses, other than results. The client parses them with the same models."""

import math
from datetime import datetime
from typing import Literal

from pydantic import BaseModel, Field

from mpc_service.contract.job.schema import Schema
from mpc_service.contract.members.roster import Role, Roster
from mpc_service.contract.plan.topology import Roles
from mpc_service.contract.privacy.reports import Guarantee
from mpc_service.contract.validation.draft import Job

State = Literal["awaiting_approval", "queued", "running", "succeeded", "failed", "rejected", "cancelled"]
Verdict = Literal["pending", "approved", "rejected"]
UNFINISHED = ("awaiting_approval", "queued", "running")


class Progress(BaseModel):
    """How far a running job is in its current stage."""

    stage: str = Field(examples=["training"])
    done: int = Field(examples=[120])
    total: int = Field(examples=[422])
    seconds_left: int | None = Field(
        default=None,
        description="An estimate for this stage, as of the last change of `done`. It is null until there is a pace.",
        examples=[95],
    )


class JobFailure(BaseModel):
    """The reason why a job failed."""

    kind: Literal["input", "other"] = Field(description="`input` if the job or a party's file must change.")
    message: str = Field(examples=["south dropped out of the job."])


class EndpointStatus(BaseModel):
    """How a scoring endpoint stands."""

    id: str
    caller: str = Field(description="The name of the token that asks.")
    closed: str | None = Field(description="Why it is closed. Null while it is open.")
    queries: int = Field(description="The most rows that it scores in all.")
    used: int = Field(description="The highest count that a holder has reported.")
    until: datetime
    waiting_for: list[str] = Field(description="The nodes without which it cannot answer just now.")


class Approval(BaseModel):
    """One node's answer to the request to run a job."""

    verdict: Verdict
    reason: str | None = Field(description="Why the node rejected the job.")


class JobStatus(BaseModel):
    """The state of a submitted job, with its approvals, its progress and any error."""

    id: str = Field(examples=["job-5c1f0e9a7d3b4c62"])
    state: State
    requester: str = Field(examples=["analyst"])
    title: str = Field("", examples=["train logistic on heart"])
    study: str | None = Field(None, description="The ID of the study that this job is an analysis of.")
    analysis: str | None = Field(None, description="Its name in that study.")
    approvals: dict[str, Approval] = Field(description="The answer of each member that takes part.")
    jobs_ahead: int | None = Field(
        None, description="For a queued job, the running jobs and those with an earlier turn."
    )
    progress: Progress | None
    interruptions: list[str] = Field(description="Why earlier attempts were lost.")
    error: JobFailure | None
    created: datetime
    expires: datetime = Field(description="No attempt starts after this.")
    started: datetime | None
    finished: datetime | None

    @property
    def stage(self) -> str:
        """A few words that say what the job is doing or waiting for."""
        pending = [node for node, approval in self.approvals.items() if approval.verdict == "pending"]
        if self.state == "awaiting_approval" and pending:
            return f"awaiting the approval of {', '.join(pending)}"
        if self.progress:
            return self.progress.stage
        if self.jobs_ahead:
            return f"queued behind {self.jobs_ahead:,} {'job' if self.jobs_ahead == 1 else 'jobs'}"
        return self.state.replace("_", " ")


class JobPage(BaseModel):
    """One page of the list of jobs."""

    items: list[JobStatus] = Field(description="The newest first.")
    next: int | None = Field(description="The `cursor` of the next page.")


class LeastCost(BaseModel):
    """The cost of a regression that converges in its first pass."""

    rounds: int
    bytes: int
    seconds: float | None


class Quote(BaseModel):
    """The cost of a job, worked out without running it on any data.

    `rounds` and `bytes` are exactly those of a run that is not interrupted. A regression that stops early has those of
    the most passes that it may take, and in `least` those of one pass.
    """

    rows: dict[str, int] = Field(description="The published sizes that the quote is for.")
    steps: int
    rounds: int
    bytes: int = Field(description="On all links together.")
    memory_bytes: int = Field(description="An estimate, for each member that holds shares.")
    seconds: float | None = Field(description="An estimate, from the dry run's speed and the measured links.")
    owner_seconds: float | None = Field(None, description="The part of that in which owners run a language model.")
    least: LeastCost | None = None
    privacy: Guarantee | None = None
    charges: dict[str, float] | None = Field(None, description="The epsilon that each party's budget would be charged.")
    warnings: list[str]

    @property
    def lines(self) -> list[str]:
        """The quote as sentences to print: the cost, any privacy charge, and each warning."""
        time = f", and about {math.ceil(self.seconds):,} s" if self.seconds is not None else ""
        parties = ", ".join(self.rows)
        lines = [
            f"{self.steps:,} steps, {self.rounds:,} rounds and {self.bytes / 1e6:,.1f} MB among {parties}. "
            f"About {self.memory_bytes / 1e9:.1f} GB of memory at each party{time}."
        ]
        if least := self.least:
            lines.append(
                f"That is the most. The fit stops when it has converged, usually after 1 to 6 passes, and one pass "
                f"takes {least.rounds:,} rounds and {least.bytes / 1e6:,.1f} MB. Every member learns the number of "
                "passes, unless the job sets training.iterations."
            )
        if self.privacy and self.charges:
            charges = ", ".join(f"{epsilon:.3g} at {party}" for party, epsilon in self.charges.items())
            lines.append(f"The charge is epsilon {charges}. {self.privacy.statement}")
        return lines + [f"Note: {warning}" for warning in self.warnings]


class Checked(BaseModel):
    """A job that has passed validation, with any warnings about it."""

    job: Job = Field(description="With all that it left open filled in.")
    warnings: list[str]
    roles: Roles | None = Field(None, description="Who would deal, and who would hold the shares.")


class StoredModel(BaseModel):
    """A model that later jobs can name by its ID."""

    id: str = Field(examples=["model-5c1f0e9a7d3b4c62"])
    job: str | None = Field(None, examples=["job-5c1f0e9a7d3b4c62"])
    kind: str = Field(examples=["logistic"])
    created: datetime | None = None
    holders: list[str] = Field(description="The parties that keep it secret. It has none once it is released.")
    lost: list[str] = Field([], description="Those that no longer have their part.")


class UploadedGraph(BaseModel):
    """The name under which an uploaded ONNX graph is stored."""

    file: str = Field(description="What a job gives as `model.file`.")


class ModelPage(BaseModel):
    """One page of the list of stored models."""

    items: list[StoredModel] = Field(description="The newest first.")
    brought: list[StoredModel] = Field(description="All that parties offer, which every analyst can name.")
    next: int | None = Field(description="The `cursor` of the next page.")


class Node(BaseModel):
    """A node of the consortium, and whether the front end hears from it."""

    name: str = Field(examples=["north"])
    role: Role
    online: bool
    version: str | None
    seen: datetime | None
    input_only: bool = Field(False, description="Whether it is a party that never holds shares or deals.")


class Dataset(BaseModel):
    """A data set, with the schema that each party has published for its part."""

    name: str = Field(examples=["heart"])
    parties: dict[str, Schema] = Field(description="Contributed rows are listed as the party `contributors`.")


class Invitations(BaseModel):
    """New invitation codes for contributors, with their terms and the roster whose keys uploads are encrypted to."""

    codes: list[str]
    expires: datetime
    most_rows: int
    roster: Roster
