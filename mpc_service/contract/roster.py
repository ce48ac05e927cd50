"""Who belongs to a consortium. Each member is known by its own certificate, so no authority can speak for one."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, StringConstraints, model_validator

from mpc_service.contract.errors import InputError

NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,62}$"
Name = Annotated[str, StringConstraints(pattern=NAME_PATTERN)]
Role = Literal["party", "dealer", "frontend"]


class Member(BaseModel):
    """A member's public card."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    name: Name
    role: Role
    address: str
    certificate: str


class Roster(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    format: Literal[1] = 1
    members: list[Member]

    @model_validator(mode="after")
    def _distinct(self) -> Self:
        if len({member.name.casefold() for member in self.members}) < len(self.members):
            raise ValueError("two members have the same name")
        if len({member.certificate for member in self.members}) < len(self.members):
            raise ValueError("two members have the same certificate")
        return self

    @property
    def nodes(self) -> list[Member]:
        return [*self.having("party"), *self.having("dealer")]

    def having(self, role: Role) -> list[Member]:
        return [member for member in self.members if member.role == role]

    def only(self, role: Role) -> Member:
        members = self.having(role)
        if len(members) != 1:
            raise InputError(f"The roster lists {len(members)} members as {role}; it needs exactly one.")
        return members[0]

    def workers(self, parties: list[str]) -> list[Member]:
        """The nodes that run a job among `parties`, in rank order. The dealer comes last."""
        known = {member.name: member for member in self.having("party")}
        if strangers := [name for name in parties if name not in known]:
            raise InputError(f"The roster has no party called {', '.join(strangers)}.")
        return [*(known[name] for name in parties), self.only("dealer")]
