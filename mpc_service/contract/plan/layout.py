"""Where each row of a job lies in the pooled table. All of it follows from the published sizes."""

import math
from dataclasses import dataclass
from typing import Literal

from mpc_service.contract.job.resolved import ResolvedJob

Part = Literal["training", "holdout"]
PARTS: tuple[Part, Part] = "training", "holdout"


@dataclass(frozen=True)
class RowLayout:
    """The slots of the pooled table. A slot holds a row or padding, and nobody but its owner knows which.

    Attributes:
        job: The job.
        own_rows: How many rows each party brings in the clear, in rank order. None does if IDs are matched.
        shared_rows: How many rows no party has in the clear, because they are matched or contributed.
    """

    job: ResolvedJob
    own_rows: list[int]
    shared_rows: int

    @property
    def size(self) -> int:
        """The rows of the pooled table, padding included."""
        return self.shared_rows + sum(self.own_rows)

    @property
    def expected_rows(self) -> int:
        """The training rows that there would be if the published sizes were exact."""
        return max(1, round(self.size * (1 - self.job.data.holdout_fraction)))

    @property
    def scored_part(self) -> Part:
        """The part that has metrics. A job that has folds, or does not train, has all its rows in the first part."""
        return "holdout" if self.job.trains and not self.job.data.folds else "training"

    @property
    def flags_holdout(self) -> bool:
        """Whether each shared row has a secret flag for its part, and so a slot in both parts.

        Otherwise the last shared rows are the holdout.
        """
        data = self.job.data
        is_owners_choice = data.distinct or (data.split == "columns" and (data.group or data.seed is not None))
        return bool(data.holdout and (data.holdout_rule or is_owners_choice))

    def own_slots(self, part: Part) -> list[int]:
        """How many rows each party brings to this part in the clear, padding included."""
        data = self.job.data
        could_be_all = data.holdout_rule or (data.group and part == "training") or (self.job.privacy and data.holdout)
        if could_be_all:
            return list(self.own_rows)
        if part == "holdout":
            return [math.ceil(rows * data.holdout_fraction) for rows in self.own_rows]
        return [rows - math.floor(rows * data.holdout_fraction) for rows in self.own_rows]

    def shared_slots(self, part: Part) -> range:
        """The shared rows that have a slot in this part."""
        if self.flags_holdout:
            return range(self.shared_rows)
        edge = self.shared_rows - math.ceil(self.shared_rows * self.job.data.holdout_fraction)
        return range(edge) if part == "training" else range(edge, self.shared_rows)

    def slots(self, part: Part) -> int:
        """How many slots this part has."""
        return sum(self.own_slots(part)) + len(self.shared_slots(part))
