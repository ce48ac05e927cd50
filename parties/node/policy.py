"""The owner's standing rules, from policy.yaml in the node's folder. docs/approval.md describes each key."""

from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from mpc_service.common.home import POLICY_DEFAULTS, Home
from mpc_service.contract import limits
from mpc_service.contract.attestation.requirement import Requirement
from mpc_service.contract.errors import DataError, InputError, required
from mpc_service.contract.job.fields import ONE_OR_MORE
from mpc_service.contract.job.parsing import near
from mpc_service.contract.job.schema import Schema
from mpc_service.contract.job.sections import Gate, ModelSettings, TaskName
from mpc_service.contract.levels import fold
from mpc_service.contract.members.roster import ANYBODY, NOBODY, Name, Roster
from mpc_service.contract.members.signing import PublicKey
from mpc_service.contract.plan.endpoint import Endpoint
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.plan.topology import Topology
from mpc_service.contract.privacy.disclosure_limits import Mode, described_columns
from mpc_service.contract.wire.copies import is_copied

POLICY = "policy.yaml"
_IDENTIFYING = ("id", "text", "image")  # A column of images holds their file names.

Members = Annotated[list[Name] | None, ONE_OR_MORE]


class Policy(BaseModel):
    """Which jobs an owner refuses, and which it approves without being asked.

    An allow-list that is left out allows anything, but for `dealers` and `holders`. Without those, the roster's outside
    dealer must deal and every party must hold shares, as before there were other roles to consent to. Nor does a
    language model run unless `language_models` lists it.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    format: Literal[1] = 1
    datasets: list[str] | None = None
    columns: list[str] | None = None
    tasks: list[TaskName] | None = None
    recipients: list[str] | None = None
    encoders: list[str] | None = None
    language_models: Annotated[list[str], ONE_OR_MORE] = []
    canaries: Annotated[int, Field(ge=0, le=limits.CANARIES)] = 0
    dealers: Members = None
    holders: Members = None
    test_roots: Annotated[list[str], ONE_OR_MORE] = []
    allow_milan: bool = False
    gate: Gate | None = None
    least_rows: Annotated[int, Field(ge=0)] = 0
    least_count: Annotated[int, Field(ge=0)] = 5
    disclosure: Mode = "warn"
    allow_identifiers: list[str] = []
    by_party: bool = True
    site_estimates: bool = False
    queries: dict[str, Annotated[int, Field(ge=0)]] = {}
    expiry_days: Annotated[float, Field(gt=0, le=365)] = limits.REQUEST_SECONDS / 86_400
    signers: dict[str, PublicKey] = {}
    auto_approve: Literal["none", "signed", "all"] = "none"

    @property
    def enforces(self) -> bool:
        """Whether a result that breaches a disclosure limit is withheld, and not merely given a warning."""
        return self.disclosure == "enforce"

    @property
    def enforced_count(self) -> int:
        """The minimum cell size that this owner enforces, which is 0 if it only warns."""
        return self.least_count if self.enforces else 0

    def identifiers_in(self, plan: Plan, party: str, schema: Schema | None) -> list[str]:
        """Return the party's ID and free-text columns that the job selects by or describes, but for allowed ones."""
        own_columns = set(map(fold, plan.columns_of(party))) - set(map(fold, self.allow_identifiers))
        types = {fold(name): column.type for name, column in schema.columns.items()} if schema else {}
        return [
            name
            for name in described_columns(plan)
            if fold(name) in own_columns and types.get(fold(name)) in _IDENTIFYING
        ]

    def check(self, plan: Plan, party: str, used: list[str]) -> None:
        """Raise `InputError` unless the policy allows the job. `used` are the columns that the party brings to it."""
        job = plan.job
        if job.by_party and not self.by_party:
            raise InputError("its policy does not allow metrics by party; remove by_party")
        if job.trains and job.model and job.model.site_estimates and not self.site_estimates:
            raise InputError("its policy does not allow the release of a site's own estimate; remove site_estimates")
        if self.gate and job.can_be_gated and plan.draws_on(party) and (job.gate or 1) > self.gate:
            raise InputError(f"its policy has a release gate; add gate: {self.gate:g} to the job, or privacy")
        if job.data.text_label and plan.rows_of(party):
            self._check_base_model(plan.model.settings)
        own_columns = [fold(name) for name in used]
        embedded = job.data.embedded.items()
        encoders = [
            feature.encoder for name, feature in embedded if fold(name) in own_columns or plan.model.is_baseline
        ]
        allowed_columns = None if self.columns is None else [fold(name) for name in self.columns]
        datasets = [job.data.dataset] if plan.draws_on(party) else []
        federated_members = plan.topology.signers if plan.model.is_federated else ()
        rules: list[tuple[str, Sequence[str], Sequence[str] | None]] = [
            ("the data set", datasets, self.datasets),
            ("the task", [job.task], self.tasks),
            ("the column", own_columns, allowed_columns),
            ("the encoder", encoders, self.encoders),
            ("a release to", _recipients(plan, party), self.recipients),
            ("federated training, which shows the model to", federated_members, self.recipients),
        ]
        for what, wanted, allowed in rules:
            if allowed is None:
                continue
            if barred := [name for name in wanted if name not in allowed]:
                raise InputError(
                    f"its policy does not allow {what} {', '.join(map(repr, barred[:10]))}; change the job"
                )

    def _check_base_model(self, settings: ModelSettings) -> None:
        """An entry is a model's name, which trusts whoever publishes it, or NAME@DIGEST for just those files."""
        pinned = f"{settings.base}@{required(settings.pin).digest}"
        if not {settings.base, pinned, ANYBODY} & set(self.language_models):
            raise InputError(
                f"its policy does not list the model {settings.base!r} with these files; name another, or ask its "
                f"owner to add {pinned} to `language_models` in {POLICY}"
            )

    def check_roles(self, topology: Topology, roster: Roster) -> None:
        """Raise `InputError` unless the owner has consented to the job's dealer and to the holders of its shares."""
        refusals = {}  # What is not accepted, by what the policy would need.
        dealers = [member.name for member in roster.having("dealer")] if self.dealers is None else self.dealers
        dealer = topology.named_dealer or NOBODY
        # An owner that is named to deal for sums deals nothing, so consent to having no dealer covers it too.
        if not {ANYBODY, dealer, topology.dealer or NOBODY} & set(dealers):
            what = f"{dealer} as the dealer" if topology.named_dealer else "a job without a dealer"
            refusals[f"`dealers: [{', '.join([*dealers, dealer])}]`"] = what

        holders = self.holders or []
        if self.holders is None and topology.all_hold_shares:
            holders = [ANYBODY]
        if ANYBODY not in holders and (barred := [name for name in topology.holders if name not in holders]):
            refusals[f"`holders: [{', '.join([*holders, *barred])}]`"] = f"shares that {', '.join(barred)} would hold"
        if refusals:
            raise InputError(
                f"its policy does not accept {' or '.join(refusals.values())}; change the job's compute, or ask its "
                f"owner to write {' and '.join(refusals)} in {POLICY}"
            )

    def check_attestation(self, requirement: Requirement) -> None:
        """Raise `InputError` if the dealer's evidence could be forged, unless the owner has consented to that."""
        if requirement.chip == "milan" and not self.allow_milan:
            raise InputError(
                "its policy does not accept a dealer on AMD's Milan, whose reports may be forgeable; rent a later "
                f"chip, or ask its owner to write `allow_milan: true` in {POLICY}"
            )
        root = requirement.test_root_hash
        if root and root not in map(str.lower, self.test_roots):
            raise InputError(
                "its policy does not accept the test root under which the dealer is attested, and which proves "
                f"nothing; for a trial with made-up data, its owner can write `test_roots: [{root}]` in {POLICY}"
            )

    def copy_recipients(self, plan: Plan) -> list[str]:
        """Return the job's parties that this policy lets have a copy of the analyst's result."""
        if not is_copied(plan):
            return []
        return [party for party in plan.parties if self.recipients is None or party in self.recipients]

    def check_rows(self, rows: float) -> None:
        """Raise `InputError` if this party's own training rows are fewer than its minimum.

        Only its own rows count, since only those are sure to be there: the other parties could bring padding alone.
        """
        if rows < self.least_rows:
            raise InputError(
                f"its policy asks for at least {self.least_rows:,} training rows of its own, and the job has fewer; "
                "hold out or drop fewer, or leave this party out"
            )

    def escapes_gate(self, plan: Plan) -> bool:
        """Return whether the job opens what a secret model learnt without privacy, which no gate has passed."""
        card = plan.stored
        if not (self.gate and plan.releases_model and card and card.holders):
            return False
        return not card.job.privacy and (bool(card.settings.id) or (card.job.gate or 1) > self.gate)

    def query_cap(self, model: str) -> int | None:
        """Return how many rows a model may score in all, or None if there is no cap."""
        return self.queries.get(model, self.queries.get("default"))

    def signer(self, plan: Plan) -> str | None:
        """Return the name of the pinned key that signed the job, or None if none did."""
        for name, key in self.signers.items():
            if plan.signed and plan.signed.is_signed_by(key):
                return name
        return None


def _recipients(plan: Plan, party: str) -> list[str]:
    """Name those whom a policy must allow. A caller who can look people up is allowed only by its own name."""
    job = plan.job
    if job.task == "predict":
        return [name for name in plan.prediction_recipients if name != party]
    if job.serves:
        callers = Endpoint(plan).callers
        if job.reads_rows:  # A token can be named `analyst`, but in a policy that word allows no lookups.
            return ["a token named analyst, for lookups" if name == "analyst" else name for name in callers]
        return ["analyst" if name == plan.requester else name for name in callers]
    return job.to_parties or ["analyst"]


def read_policy(home: Home) -> Policy:
    """Read the node's policy, over its defaults. Raises `DataError` while the file is invalid, so no job is taken."""
    path = home.path / POLICY
    try:
        document = YAML(typ="base", pure=True).load(path.read_bytes()) if path.exists() else None
        if isinstance(document, dict) and document.get("format") == "1":  # Every value is read as text.
            document["format"] = 1
        policy = Policy.model_validate(document or {})
        defaults = home.path / POLICY_DEFAULTS
        if defaults.exists():
            written = {key: getattr(policy, key) for key in policy.model_fields_set}
            return Policy.model_validate_json(defaults.read_bytes()).model_copy(update=written)
        return policy
    except YAMLError as error:
        fault = " ".join(str(error).split())
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"]))
        why = f"no such key{near(key, Policy.model_fields)}" if first["type"] == "extra_forbidden" else first["msg"]
        fault = f"{key or 'the top'}: {why}"
    raise DataError("its policy file is not valid; its operator must correct it", f"{path}: {fault}")
