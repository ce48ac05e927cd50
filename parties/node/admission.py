"""A node's own check of a job. It takes nothing on the front end's word."""

from pydantic import ValidationError

from mpc_service.contract.design import declared
from mpc_service.contract.errors import InputError
from mpc_service.contract.home import Home
from mpc_service.contract.parsing import parse_job
from mpc_service.contract.plan import Plan
from mpc_service.contract.signed_jobs import departure
from parties.node.policy import read_policy
from parties.node.vault import Vault


def read_plan(text: str) -> Plan:
    """The plan, if it is valid and within the limits."""
    try:
        return Plan.model_validate_json(text)
    except ValidationError as error:
        keys = ", ".join(".".join(map(str, fault["loc"])) for fault in error.errors()[:5])
        raise InputError(f"the plan is not valid at {keys or 'its top'}; run one version on every node") from None


def admit(home: Home, plan: Plan) -> None:
    """Raises unless the plan fits this node's roster, schema and policy, and the signed job if it has one."""
    me, data = home.identity().member, plan.job.data
    if me not in home.roster().workers(plan.parties):
        raise InputError("this node has no part in the job")
    if me.role == "dealer":
        return
    if plan.signed:
        changed = departure(parse_job(plan.signed.text.encode(), is_json=True), plan.job)
        if changed or plan.id != plan.signed.job_id:
            raise InputError(f"the front end changed {changed or 'the ID'} after the job was signed; do not trust it")
    policy = read_policy(home)
    policy.check(plan)
    schema = Vault(home).catalogue().get(data.dataset)
    if schema is None:
        raise InputError(f"it offers no data set {data.dataset!r}; name another, or leave this party out")
    if schema.rows != plan.rows[me.name]:
        raise InputError(f"its data set {data.dataset!r} has changed since the job was planned; submit it again")
    for name in [*declared(data.features), data.label.column]:
        if schema.find(name) is None:
            raise InputError(f"it publishes no column {name!r}; correct the name in the job")
    policy.check_rows(plan.training_slots[plan.parties.index(me.name)])
