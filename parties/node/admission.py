"""Admission control: a node's own check of a job, which takes nothing on the front end's word."""

import importlib.util

from pydantic import ValidationError

from mpc_service.common.home import Home
from mpc_service.contract.errors import InputError, JobError, ServiceError, required
from mpc_service.contract.job.declarations import PARTY
from mpc_service.contract.job.schema import Schema, is_complete
from mpc_service.contract.job.sections import ModelSettings
from mpc_service.contract.levels import fold
from mpc_service.contract.members.roster import Roster
from mpc_service.contract.plan.plan import FORMAT, Plan
from mpc_service.contract.plan.roles import attestation_of
from mpc_service.contract.plan.topology import Topology
from mpc_service.contract.privacy.disclosure_limits import explained
from mpc_service.contract.privacy.reports import Breach
from mpc_service.contract.tasks.opening import check_outputs
from mpc_service.contract.validation.draft import Job
from mpc_service.contract.validation.plans import parse_plan
from mpc_service.contract.validation.propensity_jobs import propensity_job
from mpc_service.contract.validation.roles import checked_roles
from mpc_service.contract.validation.signed_jobs import narrowing
from mpc_service.contract.validation.study import signed_job_of
from parties.data.embedding import load_embedder
from parties.node.models import Models
from parties.node.policy import read_policy
from parties.node.vault import Vault


def read_plan(text: str) -> Plan:
    """Parse a plan's JSON. Raises `InputError` unless it is valid and within the limits."""
    try:
        return parse_plan(text)
    except ValidationError as error:
        keys = ", ".join(".".join(map(str, fault["loc"])) for fault in error.errors()[:5])
        raise InputError(f"the plan is not valid at {keys or 'its top'}; run one version on every node") from None


def admit(home: Home, plan: Plan, is_new: bool = False) -> None:
    """Raise `InputError` unless the plan fits this node's roster, schema and policy, and the signed job if it has one.

    What planning filled in is checked only while the plan `is_new`, since the owner may update its data later.
    """
    member = home.identity().member
    roster = home.roster()
    if plan.format < FORMAT:
        raise InputError("the job was planned by an earlier release; submit it again")
    if member not in roster.members_of(plan.topology.nodes):
        raise InputError("this node has no part in the job")
    signed_job = signed_job_of(plan)
    _check_roles(plan, roster, signed_job)
    check_outputs(plan)
    if member.role == "dealer":
        return
    policy = read_policy(home)
    policy.check_roles(plan.topology, roster)
    if plan.attestation:
        policy.check_attestation(plan.attestation)
    if member.name in plan.topology.signers:
        _admit_at_party(home, plan, signed_job, is_new)


def pretrained_refusal(home: Home, plan: Plan) -> str:
    """Say why this party could not run the job's base model or, if it only gives input, its encoders. Or say nothing.

    A party that only gives input often has a small installation, and nobody at hand when the job runs. This may
    download a model, so it must not be called inside a transaction.
    """
    member = home.identity().member
    own_columns = set(map(fold, plan.columns_of(member.name))) if member.input_only else set()
    features = [feature for name, feature in plan.job.data.embedded.items() if fold(name) in own_columns]
    needs_base = plan.job.data.text_label and plan.rows_of(member.name)
    if not (features or needs_base):
        return ""
    try:
        admit(home, plan)  # Nothing is downloaded for a job that the policy refuses.
        for feature in features:
            load_embedder(feature, threads=1)
        if needs_base:
            _check_base_model(plan.model.settings)
    except ServiceError as error:
        return str(error)
    return ""


def _check_base_model(settings: ModelSettings) -> None:
    from mpc_service.common.language.files import NEEDS_EXTRA, pinned_files  # Most jobs need none of its libraries.

    if not importlib.util.find_spec("peft"):  # It brings transformers and torch, which the daemon never loads.
        raise ServiceError(NEEDS_EXTRA)
    pinned_files(required(settings.base), required(settings.pin))


def _check_roles(plan: Plan, roster: Roster, signed_job: Job | None) -> None:
    """Raise unless the plan has the roles that its job asks for or gets by default, under this node's own roster."""
    if unknown := set(plan.parties) - {member.name for member in roster.having("party")}:
        raise InputError(f"its roster has no party called {', '.join(sorted(unknown))}")
    try:
        expected = Topology.of(plan.parties, checked_roles(plan, roster, signed_job), plan.only_sums)
    except JobError:
        expected = None
    if plan.topology != expected:
        raise InputError(
            "the plan's dealer and holders are not those that the job gets under this node's roster; unless that has "
            "just changed, do not trust the front end"
        )
    if plan.attestation != attestation_of(plan.topology.dealer, roster):
        raise InputError(
            "the plan and this node's roster ask for different attestations of the dealer; unless the roster has just "
            "changed, do not trust the front end"
        )


def _admit_at_party(home: Home, plan: Plan, signed_job: Job | None, is_new: bool) -> None:
    party = home.card().name
    data = plan.job.data
    policy = read_policy(home)
    schema = Vault(home).catalogue().get(data.dataset)
    published_columns = [name for name in plan.columns if schema and schema.find(name)]
    # Under a horizontal split, and in a bare count, the party's name is a column too. The policy need not allow it,
    # unless the file has a column of that name.
    has_party_column = not plan.by_columns or plan.job.only_counts
    own_columns = [
        name
        for name in plan.columns_of(party)
        if name in published_columns or not has_party_column or fold(name) != PARTY
    ]
    contributed_columns = [
        name for name in data.columns if plan.contributed and plan.draws_on(party) and fold(name) != PARTY
    ]
    policy.check(plan, party, own_columns if plan.rows_of(party) else contributed_columns)
    if plan.stored and party in plan.stored.keepers:
        Models(home).check(plan, plan.stored)
    if is_new and signed_job and plan.contributed and not plan.stored:
        contributed_schema = plan.contributed.terms.schema_at(plan.contributed.rows)
        _check_filled_in(signed_job, plan, contributed_columns, contributed_schema)
    if not plan.rows_of(party):
        return

    if schema is None:
        raise InputError(f"it offers no data set {data.dataset!r}; name another, or leave this party out")
    if schema.rows != plan.rows[party]:
        raise InputError(f"its data set {data.dataset!r} has changed since the job was planned; submit it again")
    if unpublished := [name for name in own_columns if name not in published_columns]:
        raise InputError(f"it publishes no column {unpublished[0]!r}; correct the name in the job")
    said_complete = [name for name in plan.complete if name in plan.columns_of(party)]
    if incomplete := [name for name in said_complete if not is_complete(data, name, schema)]:
        raise InputError(f"it does not publish {incomplete[0]!r} as complete, as the plan has it; submit the job again")
    if is_new and signed_job and not plan.stored:
        _check_filled_in(signed_job, plan, own_columns, schema)
    if policy.enforces and not plan.job.privacy and (identifiers := policy.identifiers_in(plan, party, schema)):
        breach = Breach(limit="identifier", term=identifiers[0])
        raise InputError(f"it breaches the disclosure limit {explained(breach)}".removesuffix("."))
    if plan.job.predicts:
        return
    training_rows = (
        plan.layout.slots("training")
        if plan.matches_ids
        else plan.layout.own_slots("training")[plan.parties.index(party)]
    )
    policy.check_rows(training_rows)


def _check_filled_in(asked: Job, plan: Plan, columns: list[str], schema: Schema) -> None:
    """Raise if what the front end filled in for the signed job, `asked`, narrows this party's schema."""
    narrowed = narrowing(asked, plan.job, columns, schema)
    if plan.propensity_job and not narrowed:
        narrowed = narrowing(propensity_job(asked), plan.propensity_job, columns, schema)
    if narrowed:
        raise InputError(
            f"the front end filled in {narrowed} against this party's schema; unless that has just changed, do not "
            "trust it"
        )
