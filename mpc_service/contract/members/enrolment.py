"""The rules for joining a consortium and changing its roster, which are the same for every kind of member.

`mpc_service.common.enrolment` applies them to a member's home folder.
"""

import re
from collections.abc import Sequence
from typing import Literal

from pydantic import ValidationError

from mpc_service.contract.errors import InputError
from mpc_service.contract.members.roster import ANYBODY, NAME_PATTERN, RESERVED, Member, Roster

# The policies that a party on one machine and a new party start with. One that was enrolled by an earlier release has
# neither: it only warns, and accepts only the roles that it knew.
_ANY_ROLES = {"format": 1, "dealers": ANYBODY, "holders": ANYBODY}
LOCAL_PARTY_POLICY = _ANY_ROLES | {"language_models": ANYBODY}
NEW_PARTY_POLICY = _ANY_ROLES | {"disclosure": "enforce"}

CardChange = Literal["unchanged", "new", "renewed", "replaced"]


def check_name(name: str) -> None:
    """Refuse a name that a new member may not take."""
    if not re.fullmatch(NAME_PATTERN, name) or name.lower() in RESERVED:
        reserved = ", ".join(RESERVED)
        raise InputError(f"{name!r} cannot name a member. Use up to 63 letters, digits and dashes, not {reserved}.")


def amend_roster(members: Sequence[Member], cards: Sequence[Member], leaving: Sequence[str]) -> Roster:
    """Return the roster of `members` with `cards` added and the names in `leaving` removed.

    A card takes the place of any member of the same name.
    """
    by_name = {member.name: member for member in [*members, *cards]}
    try:
        return Roster(members=[member for name, member in by_name.items() if name not in leaving])
    except ValidationError as error:
        conflict = error.errors()[0]["ctx"]["error"]
        raise InputError(f"{conflict}. Have one of them run `init` afresh.".capitalize()) from None


def classify_card(card: Member, accepted: Roster) -> CardChange:
    """Say how a card differs from the `accepted` roster, so that a member can judge whether to trust the change.

    A `renewed` card has the same keys and role as before. A `replaced` one does not, and could be an impostor's.
    """
    old = accepted.find(card.name)
    if old is None:
        return "new"
    if old == card:
        return "unchanged"
    if old.attestation or card.attestation:
        return "renewed" if old.attestation == card.attestation else "replaced"
    if (old.public_key, old.sealing_key, old.role) == (card.public_key, card.sealing_key, card.role):
        return "renewed"
    return "replaced"
