"""What the REST routes answer with, besides results. The client reads the same models."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, Field

from mpc_service.contract.roster import Role
from mpc_service.contract.schema import Schema

State = Literal["awaiting_approval", "queued", "running", "succeeded", "failed", "rejected", "cancelled"]
UNFINISHED = ("awaiting_approval", "queued", "running")


class Progress(BaseModel):
    stage: str = Field(examples=["training"])
    done: int = Field(examples=[120])
    total: int = Field(examples=[422])


class JobFailure(BaseModel):
    kind: Literal["input", "other"] = Field(description="`input` if the job or a party's file must change.")
    message: str = Field(examples=["south dropped out of the job."])


class JobStatus(BaseModel):
    id: str = Field(examples=["job-5c1f0e9a7d3b4c62"])
    state: State
    requester: str = Field(examples=["analyst"])
    progress: Progress | None
    error: JobFailure | None
    created: datetime
    started: datetime | None
    finished: datetime | None


class JobPage(BaseModel):
    items: list[JobStatus] = Field(description="The newest first.")
    next: int | None = Field(description="The `cursor` of the next page.")


class StoredModel(BaseModel):
    id: str = Field(examples=["model-5c1f0e9a7d3b4c62"])
    job: str = Field(examples=["job-5c1f0e9a7d3b4c62"])
    kind: str = Field(examples=["logistic"])
    created: datetime


class ModelPage(BaseModel):
    items: list[StoredModel] = Field(description="The newest first.")
    next: int | None = Field(description="The `cursor` of the next page.")


class Node(BaseModel):
    name: str = Field(examples=["north"])
    role: Role
    online: bool
    version: str | None
    seen: datetime | None


class Dataset(BaseModel):
    name: str = Field(examples=["heart"])
    parties: dict[str, Schema]
