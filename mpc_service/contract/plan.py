"""A job with nothing left to default, and the sizes that it runs at. Nodes validate it afresh and agree on its hash."""

import hashlib
import itertools
import math
from functools import cached_property
from typing import Annotated, Literal, Self

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, model_validator

from mpc_service.contract import limits
from mpc_service.contract.design import Design
from mpc_service.contract.errors import JobError
from mpc_service.contract.job import Job
from mpc_service.contract.roster import Member, Name
from mpc_service.contract.signed_jobs import SignedJob
from mpc_service.contract.signing import sha256

WORKER_BYTES = 800_000_000  # What a node holds before it reads a row, nearly all of it torch.


class Plan(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    format: Literal[1] = 1
    id: Name
    job: Job
    rows: dict[Name, Annotated[int, Field(ge=1)]] = Field(description="Each party's published size, in rank order.")
    notes: list[str] = Field([], description="What the analyst should know about how the job was completed.")
    requester: Name = Field(description="Only the front end's word.")
    expires: AwareDatetime = Field(description="No attempt starts after this.")
    signed: SignedJob | None = None

    @property
    def parties(self) -> list[str]:
        return list(self.rows)

    @cached_property
    def design(self) -> Design:
        return Design.of(self.job)

    @property
    def holdout_slots(self) -> list[int]:
        """How many rows each party brings to the holdout, padding included."""
        return [math.ceil(rows * self.job.data.holdout) for rows in self.rows.values()]

    @property
    def training_slots(self) -> list[int]:
        return [rows - math.floor(rows * self.job.data.holdout) for rows in self.rows.values()]

    @property
    def by_newton(self) -> bool:
        return self.job.training.iterations is not None

    @property
    def layers(self) -> list[int]:
        """The widths of the model's layers, from its inputs to its outputs."""
        classes = self.design.classes
        outputs = classes if classes > 2 and not self.by_newton else max(1, classes - 1)
        return [self.design.inputs, *(self.job.model.hidden or []), outputs]

    @property
    def steps(self) -> int:
        training = self.job.training
        if training.epochs and training.batch_size:
            return training.epochs * math.ceil(sum(self.training_slots) / training.batch_size)
        return training.iterations or 0

    @property
    def parameters(self) -> int:
        return sum((inputs + 1) * outputs for inputs, outputs in itertools.pairwise(self.layers))

    def check_memory(self, node: str, memory: int) -> None:
        """The floor is a party's table, and at the dealer too a share and an opening of each value and its gradient."""
        batch = min(self.job.training.batch_size or 0, sum(self.training_slots))
        step = self.parameters + batch * sum(self.layers[1:])
        table = sum(self.training_slots) * self.design.width * (node in self.rows)
        if (least := WORKER_BYTES + 8 * (table + 4 * step)) > memory:
            message = (
                f"the job needs at least {least / 1e9:.2f} GB, and the limit at {node} is {memory / 1e9:.2f} GB; "
                "use a smaller model, smaller batches or fewer features"
            )
            raise JobError(("model", message))

    @property
    def hash(self) -> str:
        return sha256(self.model_dump_json())

    def digest(self, members: list[Member]) -> bytes:
        return hashlib.sha256("\0".join([self.hash, *(member.certificate for member in members)]).encode()).digest()

    @model_validator(mode="after")
    def _can_run(self) -> Self:
        job, rows = self.job, sum(self.rows.values())
        training = job.training
        if job.data.parties != self.parties:
            raise JobError(("data.parties", "the plan's sizes are not those of these parties"))
        if job.release != "analyst" and not set(job.release) <= set(self.parties):
            raise JobError(("release", f"only the job's parties can receive the result: {', '.join(self.parties)}"))
        if not (self.by_newton or all([training.epochs, training.batch_size, training.learning_rate])):
            raise JobError(("training", "the plan does not say how to train"))
        if self.by_newton and job.model.kind == "mlp":
            raise JobError(("training.iterations", "a network is trained by epochs; remove this key"))
        if self.by_newton and not suits_newton(self.design, rows):
            raise JobError(("training.iterations", "the job is too large for Newton's method; remove this key"))
        for key, what, size, limit, mend in [
            ("data", "rows", rows, limits.ROWS, "sums over more could overflow; use fewer"),
            ("data.features", "columns", self.design.inputs, limits.COLUMNS, "use fewer features or levels"),
            ("data.features", "cells", rows * self.design.width, limits.CELLS, "use fewer features or rows"),
            ("model", "parameters", self.parameters, limits.PARAMETERS, "use fewer or narrower layers"),
            ("training", "steps", self.steps, limits.STEPS, "use fewer epochs or larger batches"),
        ]:
            if size > limit:
                raise JobError((key, f"the job has {size:,} {what} and the limit is {limit:,}: {mend}"))
        return self


def suits_newton(design: Design, rows: int) -> bool:
    columns, pairs = 1 + design.inputs, math.comb(design.classes, 2)
    return (
        design.classes <= limits.NEWTON_CLASSES
        and columns * max(1, design.classes - 1) <= limits.NEWTON_PARAMETERS
        and (pairs <= 1 or rows * columns * pairs <= limits.NEWTON_MULTINOMIAL_CELLS)
    )
