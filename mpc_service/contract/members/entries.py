"""An entry of a node's signed, hash-chained log.

A party's receipt for a job is a copy of the entry that records the release of the job's outputs or, at an owner
that only gives input, the one that records what it gave.
"""

from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from mpc_service.contract.members.signing import canonical, is_signed, sign

Event = Literal[
    "enrolled",
    "published",
    "withdrawn",
    "approved",
    "rejected",
    "allowed",
    "revoked",
    "attested",
    "failed",
    "breached",
    "opened",
    "giving",
    "gave",
    "dealt",
    "restored",
    "budgeted",
    "charged",
    "confirmed",
    "account",
    "audited",
    "serving",
    "queried",
    "closed",
    "end",
]


class Entry(BaseModel):
    """One event in a node's log, signed by that node and chained to the entry before it."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)

    format: Literal[1] = 1
    node: str
    number: int
    previous: str = Field(description="SHA-256 of the line before.")
    time: str
    event: Event
    details: dict[str, str]
    signature: str = ""

    @property
    def line(self) -> str:
        """The entry as one line of canonical JSON, which is what the next entry hashes."""
        return canonical(self.model_dump())

    def signed(self, key: bytes) -> Self:
        """Return a copy that is signed with the node's private key."""
        return self.model_copy(update={"signature": sign(key, "log", self.model_dump(exclude={"signature"}))})

    def is_signed_by(self, public_key: str) -> bool:
        """Return whether the holder of `public_key` signed the entry exactly as it is."""
        return is_signed(public_key, "log", self.model_dump(exclude={"signature"}), self.signature)
