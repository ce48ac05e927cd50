"""A job with nothing left to default, and the sizes that it runs at. Nodes validate it afresh and agree on its hash."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, Final, Literal, Self

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field

from mpc_service.contract import limits
from mpc_service.contract.attestation.requirement import Requirement
from mpc_service.contract.job.contributions import Contributed
from mpc_service.contract.job.design import Design, Group
from mpc_service.contract.job.fields import added_key
from mpc_service.contract.job.resolved import ResolvedJob
from mpc_service.contract.job.signatures import SignedJob
from mpc_service.contract.kinds import kind_named
from mpc_service.contract.levels import fold
from mpc_service.contract.members.roster import Member, Name
from mpc_service.contract.members.signing import sha256
from mpc_service.contract.models.cards import Card
from mpc_service.contract.models.layers import Net
from mpc_service.contract.plan.layout import RowLayout
from mpc_service.contract.plan.model import PlannedModel
from mpc_service.contract.plan.study_part import StudyPart
from mpc_service.contract.plan.topology import Roles, Topology

FORMAT: Final = 7  # That of the plans which run. `earlier_formats` has what the others opened.
# By the format of the plan that trains the model.
_CARD_FORMATS: Final[dict[int, Literal[1, 2, 3, 4]]] = {4: 2, 5: 3, 6: 4, 7: 4}


class Noise(BaseModel):
    """The noise multiplier of each release, which is its noise's scale over its sensitivity.

    Every party works out for itself what that costs.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    kind: Literal["laplace", "gaussian"]
    multipliers: dict[str, Annotated[float, Field(ge=0.01, le=1e9)]]


class Plan(BaseModel):
    """What every node of a job runs. Its JSON is hashed and stored, so its fields and their order are fixed.

    `layout` gives its rows and `model` its model. `contract.validation.plans` checks one that comes from elsewhere.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    format: Literal[1, 2, 3, 4, 5, 6, 7] = FORMAT
    id: Name
    job: ResolvedJob
    rows: dict[Name, Annotated[int, Field(ge=0)]] = Field(description="Each party's published size, in their order.")
    owners: dict[str, Name] = Field({}, description="Under a column split, who brings each column but the ID's.")
    contributed: Contributed | None = None
    stored: Card | None = Field(None, description="The model that the job uses, or starts from.")
    graph: Net | None = Field(None, description="The layers of an ONNX file without weights.")
    noise: Noise | None = None
    matches: int | None = Field(None, exclude=True)  # See `linked`.
    notes: list[str] = Field([], description="What the analyst should know about how the job was completed.")
    requester: Name = Field(description="Only the front end's word.")
    expires: AwareDatetime = Field(description="No attempt starts after this.")
    signed: SignedJob | None = None
    complete: list[str] = Field(
        [], description="The features that all their owners publish as complete.", exclude_if=lambda names: not names
    )
    study: StudyPart | None = added_key()
    propensity_job: ResolvedJob | None = added_key()  # The regression behind any propensity weights.
    roles: Roles | None = added_key()
    row_tokens: dict[Name, Annotated[int, Field(ge=1, le=1 << 20)]] | None = added_key()  # By party. Only for quotes.
    date_keys: list[str] | None = added_key()  # For lookups: the ID columns that the first party has as dates.

    @property
    def parties(self) -> list[str]:
        """The names of the job's parties, in the order of their rows in the pooled table."""
        return list(self.rows)

    @cached_property
    def topology(self) -> Topology:
        """The job's members by role."""
        return Topology.of(self.parties, self.roles, self.only_sums)

    @property
    def attestation(self) -> Requirement | None:
        """What the job's dealer must prove to every other node, if it is attested."""
        return self.roles.attestation if self.roles else None

    @property
    def only_sums(self) -> bool:
        """Whether all that the job computes across owners are noisy sums of what each works out in the clear."""
        is_summed = self.model.is_federated or bool(self.job.statistics or self.job.data.text_label)
        return bool(self.job.privacy) and is_summed and not self.layout.shared_rows

    @property
    def needs_all_pairs(self) -> bool:
        """Whether any two owners may need a key that only they have: for the masks of a sum, or to tag their IDs."""
        return self.only_sums or self.matches_ids

    @property
    def sources(self) -> list[str]:
        """The parties that bring rows. The others hold shares, or only help to compute."""
        return [party for party, rows in self.rows.items() if rows]

    def rows_of(self, member: str) -> int:
        """Give a member's published size. One that only deals or holds shares is no party, and has no rows."""
        return self.rows.get(member, 0)

    def draws_on(self, party: str) -> bool:
        """Whether the party answers for any of the job's rows."""
        return party in self.rows and bool(self.rows[party] or self.contributed)

    @property
    def by_columns(self) -> bool:
        """Whether the data are split vertically, so that the parties hold different columns of linked rows."""
        return self.job.data.split == "columns"

    @property
    def matches_ids(self) -> bool:
        """Whether people are matched across parties: to link their rows, or to count each once."""
        return bool(self.job.data.matched_columns)

    @cached_property
    def design(self) -> Design:
        """The columns of the pooled table. Rows to predict for have no label."""
        log_codes = bool(self.format >= 5 and self.job.model and kind_named(self.job.model.kind).bins_features)
        design = self.stored.design if self.stored else Design.of(self.job, log_codes)
        if self.job.predicts:
            return replace(design, label=None, class_values=[], survival=None)
        return design

    @cached_property
    def layout(self) -> RowLayout:
        """The rows of the pooled table."""
        if self.job.data.distinct:  # No owner may know which of its rows are used, so all of them go on shares.
            return RowLayout(self.job, [0] * len(self.rows), sum(self.rows.values()))
        if not self.by_columns:
            return RowLayout(self.job, list(self.rows.values()), self.contributed.rows if self.contributed else 0)
        linked_rows = min(self.rows[party] for party in self.sources) if self.matches is None else self.matches
        return RowLayout(self.job, [0] * len(self.rows), linked_rows)

    @cached_property
    def model(self) -> PlannedModel:
        """The model that the job trains or uses."""
        share_holders = self.roles.holders if self.roles else self.parties
        is_secret = self.job.release == "none"
        holders = share_holders if is_secret else self.job.to_parties[:1]
        guardians = [party for party in self.parties if is_secret and party not in holders]
        new_id = f"model{self.id[3:]}" if self.id.startswith("job-") else f"model_{self.id}"
        card_format = _CARD_FORMATS.get(self.format, 1)
        return PlannedModel(
            self.job, self.design, self.layout, self.stored, self.graph, new_id, holders, guardians, card_format
        )

    @cached_property
    def propensity(self) -> "Plan | None":
        """The plan of the propensity model, on the same rows, if the job's weights come from one."""
        if not self.propensity_job:
            return None
        fields = {name: getattr(self, name) for name in Plan.model_fields}
        return Plan(**fields | {"job": self.propensity_job, "propensity_job": None, "complete": []})

    @property
    def columns(self) -> list[str]:
        """Every column of the owners' tables that the job or its propensity model reads, once."""
        jobs = filter(None, [self.propensity_job, self.job])
        return list({fold(name): name for job in jobs for name in job.data.columns}.values())

    def may_be_missing(self, group: Group) -> bool:
        """Whether a value of this group of the design may have to be imputed with the mean."""
        if group.factors:
            return any(self.may_be_missing(self.design.features[factor]) for factor in group.factors)
        is_always_given = group.column in self.complete or group.column in self.job.data.required
        return self.design.imputes and not group.is_indicator and not is_always_given

    @property
    def largest_table(self) -> int:
        """The rows of the pooled table or, if that is more, of one party's own."""
        return max(self.layout.size, *self.rows.values())

    @property
    def is_large(self) -> bool:
        """Whether the job has more rows or cells than most jobs may. `validation.large_jobs` says which may."""
        return self.largest_table > limits.ROWS or self.largest_table * self.design.width > limits.CELLS

    @property
    def queries(self) -> int:
        """The most rows that the job can have its stored model score."""
        return self.job.serve.queries if self.job.serve else self.layout.size

    @property
    def releases_model(self) -> bool:
        """Whether the job opens a model."""
        return self.job.task in ("train", "release") and self.job.release != "none"

    @property
    def prediction_recipients(self) -> list[str]:
        """The parties that get predictions. Under a row split, each gets those of its own rows."""
        if self.job.task != "predict":
            return []
        return self.job.to_parties if self.by_columns else self.sources

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """Copy the plan without the parts that it has cached, which an update can outdate."""
        copy = super().model_copy(update=update, deep=deep)
        for cached in ("layout", "model", "propensity", "topology"):
            vars(copy).pop(cached, None)
        return copy

    def linked(self, matches: int) -> Self:
        """The plan at the size that linking gave. Until then, it is that of the largest overlap."""
        return self.model_copy(update={"matches": matches})

    def withheld(self) -> Self:
        """The plan as it turns out if the model fails the gate."""
        return self.model_copy(update={"job": self.job.model_copy(update={"release": "none", "gate": None})})

    def owner(self, column: str) -> str:
        """Name the party that brings or derives a column. All have the ID's, and the first party speaks for those."""
        return self.owners.get(fold(self.job.data.raw_columns([column])[0]), self.parties[0])

    def columns_of(self, party: str) -> list[str]:
        """List the columns of a party's table that the job reads, also through its expressions."""
        if not self.rows_of(party):
            return []
        columns = self.columns
        if not self.by_columns:
            return columns
        return [name for name in columns if self.owners.get(fold(name), party) == party]

    @property
    def hash(self) -> str:
        """The SHA-256 of the plan's JSON, by which approvals and receipts refer to it."""
        return sha256(self.model_dump_json())

    def digest(self, members: list[Member]) -> bytes:
        """Hash the plan together with its members' certificates, so that nodes can confirm that they agree on both."""
        return hashlib.sha256("\0".join([self.hash, *(member.certificate for member in members)]).encode()).digest()
