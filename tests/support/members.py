"""Consortia with any roles, as folders in which nothing runs, and plans as their front end would make them."""

import contextlib
import json
import secrets
from datetime import UTC, datetime, timedelta

from mpc_service.common.home import POLICY_DEFAULTS, Home
from mpc_service.contract.job.signatures import SignedJob
from mpc_service.contract.members.enrolment import LOCAL_PARTY_POLICY
from mpc_service.contract.members.identity import Identity
from mpc_service.contract.members.roster import Roster
from mpc_service.contract.validation.draft import Job
from mpc_service.frontend.planning import Origin, make_plan
from parties.node.requests import Requests
from parties.node.vault import Vault
from support.cluster import offer, reserve_port
from support.deployment import TABLE


def identities_of(computing, input_only="", outside=None, address=lambda: "10.0.0.1:7000"):
    """Parties that are each named by one letter, any outside dealer, and the front end."""
    identities = [Identity.create(name, "party", address()) for name in computing]
    identities += [Identity.create(name, "party", None, input_only=True) for name in input_only]
    identities += [Identity.create(outside, "dealer", address())] if outside else []
    return [*identities, Identity.create("frontend", "frontend", address())]


def roster_of(computing, input_only="", outside=None, default=None):
    members = [identity.member for identity in identities_of(computing, input_only, outside)]
    return Roster(members=members, default_dealer=default)


def enrolled(folder, computing, input_only="", outside=None, with_data=None):
    """The members' folders by name. The parties accept any roles, approve every job and, by default, offer a table."""
    with contextlib.ExitStack() as stack:
        identities = identities_of(computing, input_only, outside, lambda: reserve_port(stack))
    homes = {identity.member.name: Home(folder / identity.member.name) for identity in identities}
    for identity, home in zip(identities, homes.values(), strict=True):
        home.save_identity(identity)
        home.save_roster(Roster(members=[own.member for own in identities]))
        home.write("policy.yaml", b"auto_approve: all")
        home.write(POLICY_DEFAULTS, json.dumps(LOCAL_PARTY_POLICY).encode())
    TABLE.to_csv(path := folder / "given.csv", index=False)
    for name in with_data or computing + input_only:
        offer(homes[name], "data", path, separator=",")
    return homes


def planned(roster, schema, job, parties, key=None, source=None):
    """The plan of a job when `parties` offer a table of this schema."""
    signed = SignedJob.create(json.dumps(job), key) if key else None
    job_id = signed.job_id if signed else f"job-{secrets.token_hex(8)}"
    origin = Origin(job_id, "ana", datetime.now(UTC) + timedelta(hours=1), signed)
    catalogues = {member.name: {"data": schema} if member.name in parties else {} for member in roster.having("party")}
    return make_plan(origin, Job.model_validate(job), catalogues, source=source, roster=roster)


def planned_in(homes, job, parties, **options):
    home = homes[parties[0]]
    return planned(home.roster(), Vault(home).catalogue()["data"], job, parties, **options)


def answer_of(home, plan):
    """The request, once the node has had it."""
    Requests(home).receive(plan.id, plan.model_dump_json())
    return Requests(home).find(plan.id)
