"""What the core tells the owners that hold no shares about how a job went. Such an owner may be offline by then.

The leader signs a notice and encrypts it to each of them. The front end keeps it until the owner next calls, and can
neither read nor forge it. One that it withholds leaves the owner without the card of any new secret model, and so
unable to approve that model's use.
"""

import logging

import numpy as np
from cryptography.exceptions import InvalidTag
from pydantic import BaseModel

from mpc_service.common.clock import Clock
from mpc_service.common.home import Home
from mpc_service.contract.errors import InputError
from mpc_service.contract.members import sealing
from mpc_service.contract.members.identity import Membership
from mpc_service.contract.members.signing import is_signed, sign
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.privacy.disclosure_limits import checks_of
from mpc_service.contract.privacy.reports import Breach, Limit
from parties.node.models import Models
from parties.node.requests import Requests

_SIGNATURE_CHARACTERS = 160  # A signature's length varies, so it is padded to this.

_log = logging.getLogger(__name__)


class Notice(BaseModel):
    """The disclosure limits that a job breached, whether they withheld its result, and whether its model is secret."""

    breaches: list[Breach] = []
    is_withheld_by_limits: bool = False
    keeps_model: bool = False


def seal_notices(leader: Membership, plan: Plan, notice: Notice) -> dict[str, bytes]:
    """Sign a notice as the job's leader, and encrypt it to each owner that holds no shares, by name.

    It has one bit for each check of the plan, so its length says nothing.
    """
    breached = {(breach.limit, breach.term) for breach in notice.breaches}
    flags = [notice.is_withheld_by_limits, notice.keeps_model, *(check in breached for check in _checks(plan))]
    body = np.packbits(flags).tobytes()
    signature = sign(leader.identity().key, "notice", [plan.hash, body.hex()])
    content = signature.ljust(_SIGNATURE_CHARACTERS).encode() + body

    owners = leader.roster().members_of([name for name in plan.parties if name not in plan.topology.holders])
    context = _context(plan)
    return {owner.name: sealing.seal(owner.sealing_key, content, context) for owner in owners}


def open_notice(owner: Membership, plan: Plan, sealed: bytes) -> Notice:
    """Decrypt a notice. Raises `InputError` unless the job's leader made it, for this very plan."""
    (leader,) = owner.roster().members_of([plan.topology.leader])
    try:
        content = sealing.unseal(owner.identity().key, sealed, _context(plan))
    except (InvalidTag, ValueError):
        raise InputError("it was not encrypted to this node for this job") from None
    signature = content[:_SIGNATURE_CHARACTERS].decode(errors="replace").rstrip()
    body = content[_SIGNATURE_CHARACTERS:]
    if not is_signed(leader.public_key, "notice", [plan.hash, body.hex()], signature):
        raise InputError(f"{leader.name} did not sign it")

    checks = _checks(plan)
    is_withheld, keeps_model, *flags = np.unpackbits(np.frombuffer(body, np.uint8), count=2 + len(checks)).tolist()
    breaches = [Breach(limit=limit, term=term) for (limit, term), flag in zip(checks, flags, strict=True) if flag]
    return Notice(breaches=breaches, is_withheld_by_limits=is_withheld, keeps_model=keeps_model)


def take_notice(home: Home, job: str, sealed: bytes, clock: Clock) -> None:
    """Record a notice's breaches and store its model's card, unless that has been done. A false one is only logged."""
    requests = Requests(home, clock)
    if requests.has_notice(job):
        return
    try:
        plan = requests.find(job).parsed
        notice = open_notice(home, plan, sealed)
    except InputError as error:
        _log.error(f"A notice from the front end was refused: {error}.", extra={"job": job})
        return
    requests.record_breaches(job, notice.breaches, notice.is_withheld_by_limits)
    if notice.keeps_model and plan.job.trains:
        Models(home, clock).keep_card(plan.withheld().model.card if plan.job.gate else plan.model.card)
    requests.note_notice(job)


def _checks(plan: Plan) -> list[tuple[Limit, str]]:
    return [(limit, term) for limit, terms in checks_of(plan).items() for term in terms]


def _context(plan: Plan) -> bytes:
    return f"mpc-service notice {plan.hash}".encode()
