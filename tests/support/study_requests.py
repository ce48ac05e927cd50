"""Studies as they reach one party, without a front end."""

import contextlib
import json
import secrets
from datetime import UTC, datetime, timedelta

import numpy as np
import pandas as pd

from mpc_service.common.clock import SYSTEM_CLOCK
from mpc_service.contract.job.signatures import SignedJob
from mpc_service.contract.members import signing
from mpc_service.contract.plan.study_part import analysis_id
from mpc_service.contract.validation.study import Study
from mpc_service.frontend.planning import Origin, make_plan
from parties.node import log
from parties.node.describe_study import describe_study
from parties.node.requests import Requests
from parties.node.studies import Studies
from parties.node.vault import Vault
from support.cluster import enrol, offer

_RANDOM = np.random.default_rng(0)
TABLE = pd.DataFrame({name: _RANDOM.random(60).round(4) for name in ("age", "pay", "debt")})
TABLE["gappy"] = TABLE.pay.where(TABLE.index >= 2)  # Dropping its gaps leaves two rows fewer.
KEY = signing.new_key()


def enrolled(folder):
    """The folders of three parties, the dealer and the front end, by name. North offers the table."""
    roles = dict.fromkeys(["north", "south", "east"], "party") | {"dealer": "dealer", "frontend": "frontend"}
    with contextlib.ExitStack() as stack:
        homes = dict(zip(roles, enrol(folder, stack, roles), strict=True))
    TABLE.to_csv(path := folder / "given.csv", index=False)
    offer(homes["north"], "data", path, separator=",")
    return homes


def signers(**keys):
    listed = {name: signing.public_text(signing.load_key(key).public_key()) for name, key in keys.items()}
    return f"signers: {json.dumps(listed)}\n"


def mean_of(column, **more):
    return {"task": "statistics", "statistics": {"mean": {"kind": "mean", "column": column}}} | more


def plans_of(home, analyses, key=None, parties=("north", "south"), roster=None, **written):
    """The plans of a study, by analysis. All its parties have the table of `home`."""
    written = {"data": {"dataset": "data", "incomplete": "drop"}, "analyses": analyses} | written
    study = Study.model_validate(written)
    signed = SignedJob.create(json.dumps(written), key, is_study=True) if key else None
    study_id = signed.study_id if signed else f"study-{secrets.token_hex(8)}"
    expires = datetime.now(UTC) + timedelta(days=5)
    catalogues = dict.fromkeys(parties, Vault(home).catalogue())
    plans = {
        name: make_plan(
            Origin(analysis_id(study_id, name), "ana", expires, signed), study.job(name), catalogues, roster=roster
        )
        for name in analyses
    }
    taking_part = {name: list(plan.topology.signers) for name, plan in plans.items()}
    return {
        name: plan.model_copy(update={"study": study.part(study_id, name, taking_part)}) for name, plan in plans.items()
    }


def send(home, *plans, clock=SYSTEM_CLOCK, stands_in=False):
    """The study of these plans, once the node has had them."""
    for plan in plans:
        Requests(home, clock, stands_in).receive(plan.id, plan.model_dump_json())
    return Studies(home, clock).find(plans[0].study.id)


def asked(home, analyses, key=None, clock=SYSTEM_CLOCK, **written):
    return send(home, *plans_of(home, analyses, key, **written).values(), clock=clock)


def states(home, study):
    return {analysis.name: analysis.state for analysis in Studies(home).find(study.id).analyses}


def text_of(sections):
    return "\n".join(line for heading, lines in sections for line in [heading, *lines])


def shown(home, study):
    description = describe_study(home, Studies(home).find(study.id))
    return "\n".join([text_of(description.sections), *(text_of(sections) for _, sections in description.analyses)])


def logged(home, event):
    return [entry.details for entry in log.verified(log.lines(home), home.card()) if entry.event == event]
