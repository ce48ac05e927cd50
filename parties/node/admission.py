"""A node's own check of a job. It takes nothing on the front end's word."""

from pydantic import ValidationError

from mpc_service.contract.design import declared
from mpc_service.contract.errors import InputError
from mpc_service.contract.identity import Home
from mpc_service.contract.plan import Plan
from parties.node.vault import Vault


def admit(home: Home, text: str) -> Plan:
    """The plan, if it is valid, within the limits, among members of this node's roster and true to its schema."""
    try:
        plan = Plan.model_validate_json(text)
    except ValidationError as error:
        keys = ", ".join(".".join(map(str, fault["loc"])) for fault in error.errors()[:5])
        raise InputError(f"the plan is not valid at {keys or 'its top'}; run one version on every node") from None
    me, data = home.identity().member, plan.job.data
    if me not in home.roster().workers(plan.parties):
        raise InputError("this node has no part in the job")
    if me.role == "dealer":
        return plan
    schema = Vault(home).catalogue().get(data.dataset)
    if schema is None:
        raise InputError(f"it offers no data set {data.dataset!r}; name another, or leave this party out")
    if schema.rows != plan.rows[me.name]:
        raise InputError(f"its data set {data.dataset!r} has changed since the job was planned; submit it again")
    for name in [*declared(data.features), data.label.column]:
        if schema.find(name) is None:
            raise InputError(f"it publishes no column {name!r}; correct the name in the job")
    return plan
