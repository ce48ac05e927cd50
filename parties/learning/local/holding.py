"""What an owner's answers are worked out from."""

import hashlib
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from mpc_service.contract.plan.layout import Part
from mpc_service.contract.plan.plan import Plan
from parties.engine.randomness import KEY_BYTES, Stream
from parties.learning.inputs import Inputs

Kept = TypeVar("Kept")


@dataclass(frozen=True, repr=False)
class Holding:
    """An owner's inputs under one plan, which is the job's or that of a further fit.

    Attributes:
        owner: The owner's name.
        plan: The plan. It is never at the size that linking gave, which an owner outside the core does not hear.
        inputs: The owner's data and settings.
        secret: What the owner's random draws follow from.
        deferred_errors: The first thing that went wrong in an answer which was given as zeros, if any did.
    """

    owner: str
    plan: Plan
    inputs: Inputs
    secret: bytes
    deferred_errors: list[Exception] = field(default_factory=list)
    _kept: dict[str, tuple[Hashable, Any]] = field(default_factory=dict, init=False)

    @property
    def place(self) -> int:
        """The owner's place among the job's parties."""
        return self.plan.parties.index(self.owner)

    def slots(self, part: Part) -> int:
        """Count the slots that the owner fills in a part of the pooled table."""
        return self.plan.layout.own_slots(part)[self.place]

    def stream(self, purpose: str) -> Stream:
        """Make a stream that no other node can draw, and that is the same each time."""
        return Stream(hashlib.sha256(self.secret + purpose.encode()).digest()[:KEY_BYTES])

    def latest(self, kind: str, key: Hashable, make: Callable[[], Kept]) -> Kept:
        """Give what `make` gives for this key. Of each kind, only the latest is kept in memory."""
        if kind in self._kept and self._kept[kind][0] != key:
            del self._kept[kind]
        if kind not in self._kept:
            self._kept[kind] = key, make()
        kept: Kept = self._kept[kind][1]
        return kept
