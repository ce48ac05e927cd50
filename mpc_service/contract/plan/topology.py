"""Who does what in a job: the one place that knows the roles. docs/topologies.md says whom each one must trust."""

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from mpc_service.contract import limits
from mpc_service.contract.attestation.requirement import Requirement
from mpc_service.contract.job.fields import added_key, check_distinct
from mpc_service.contract.members.roster import Name


class Roles(BaseModel):
    """The members that a plan names as its dealer and as the holders of its shares. Neither need be an owner."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    dealer: Name | None
    holders: Annotated[list[Name], Field(min_length=2, max_length=limits.HOLDERS), AfterValidator(check_distinct)]
    attestation: Requirement | None = added_key()  # What the dealer must prove, as the roster has it.


@dataclass(frozen=True)
class Topology:
    """The members of a job by role, and the rank that each has in its session.

    The holders and the dealer form the core, which computes. Every other owner only gives input, and dials out to the
    core. The holders have the first ranks, the dealer has the next, and those other owners follow.

    Attributes:
        owners: The job's parties, in the order of their rows in the pooled table.
        holders: The members that hold shares. The first is the leader.
        named_dealer: The dealer that the plan names, if it names one.
        only_sums: Whether the job consists of noisy sums, which secure aggregation computes without a dealer.
    """

    owners: tuple[str, ...]
    holders: tuple[str, ...]
    named_dealer: str | None
    only_sums: bool = False

    @classmethod
    def of(cls, owners: list[str], roles: Roles | None, only_sums: bool = False) -> Self:
        """Give the owners their roles. Without any, as in a plan of an earlier format, every owner holds shares."""
        if not roles:  # Such a plan does not name its dealer, which was never an owner.
            return cls(tuple(owners), tuple(owners), "the dealer" if "dealer" in owners else "dealer", only_sums)
        return cls(tuple(owners), tuple(roles.holders), roles.dealer, only_sums)

    @property
    def dealer(self) -> str | None:
        """The member that deals. An owner has nothing to deal for sums, and takes part in them as any other does."""
        if self.only_sums and self.named_dealer in self.owners:
            return None
        return self.named_dealer

    @property
    def dealer_is_owner(self) -> bool:
        """Whether the member that deals also brings input, and so answers for the job as an owner."""
        return self.dealer in self.owners

    @property
    def all_hold_shares(self) -> bool:
        """Whether the holders are exactly the owners, so that no coalition without the dealer could read any rows."""
        return self.holders == self.owners

    @property
    def leader(self) -> str:
        """The first holder, which adds public terms and speaks for the core to the other owners."""
        return self.holders[0]

    @cached_property
    def core(self) -> tuple[str, ...]:
        """The members that compute, and that the others must be able to reach."""
        return (*self.holders, self.dealer) if self.dealer else self.holders

    @cached_property
    def input_only(self) -> tuple[str, ...]:
        """The owners outside the core."""
        return tuple(owner for owner in self.owners if owner not in self.core)

    @cached_property
    def nodes(self) -> tuple[str, ...]:
        """Every member that takes part, in rank order."""
        return self.core + self.input_only

    @cached_property
    def signers(self) -> tuple[str, ...]:
        """The members whose receipts a result carries, in their order there: the owners, and any other holders."""
        return self.owners + tuple(holder for holder in self.holders if holder not in self.owners)

    @property
    def checkpoint_keepers(self) -> tuple[str, ...]:
        """The members that a job can resume only with the checkpoints of. In sums, every owner carries the state."""
        return self.signers if self.only_sums else self.holders

    @cached_property
    def owner_ranks(self) -> tuple[int, ...]:
        """The rank of each owner."""
        return tuple(map(self.rank_of, self.owners))

    @cached_property
    def input_only_ranks(self) -> range:
        """The ranks of the owners outside the core."""
        return range(len(self.core), len(self.nodes))

    def matcher_of(self, first: str, second: str) -> str:
        """Name the member of the core that matches two owners' IDs. It is neither, and no owner at all if possible."""
        others = [member for member in reversed(self.core) if member not in (first, second)]
        outsiders = [member for member in others if member not in self.owners]
        return outsiders[0] if outsiders else others[-1]

    def rank_of(self, member: str) -> int:
        """Return a member's rank."""
        return self.nodes.index(member)
