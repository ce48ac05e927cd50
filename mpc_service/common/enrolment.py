"""Enrols a member's home folder in a consortium, and edits roster files.

The commands of both programs call these functions, and print the text that they return.
"""

import json
from collections import defaultdict
from pathlib import Path

from mpc_service.common.home import POLICY_DEFAULTS, Home, read_document
from mpc_service.contract.errors import InputError
from mpc_service.contract.members.enrolment import (
    NEW_PARTY_POLICY,
    CardChange,
    amend_roster,
    check_name,
    classify_card,
)
from mpc_service.contract.members.identity import Identity
from mpc_service.contract.members.roster import Member, Role, Roster

_CHANGE_MARKS: dict[CardChange, str] = {
    "unchanged": "",
    "new": " (NEW)",
    "renewed": " (renewed)",
    "replaced": " (NEW KEY OR ROLE)",
}


def initialise(home: Home, name: str, role: Role, address: str | None, input_only: bool = False) -> str:
    """Make a new member's key and card in a folder that has none."""
    if home.exists():
        raise InputError(f"{home.path} already belongs to {home.card().name}. Give --home a new folder, or `renew`.")
    check_name(name)
    identity = Identity.create(name, role, address, input_only=input_only)
    if role == "party":
        home.write(POLICY_DEFAULTS, json.dumps(NEW_PARTY_POLICY).encode())
    home.save_identity(identity)
    home.path.chmod(0o700)
    reached = f"is reached at {address}" if address else "has no address, and will be reached through a relay"
    if input_only:
        reached = "only gives input, and accepts no connections"
    return f"{name} ({role}) {reached}. Its key stays in {home.path}.\n{_send_card(home)}"


def renew(home: Home, address: str | None, days: int, input_only: bool | None = None) -> str:
    """Make a new card for the member's key. A value of None keeps the old one, and an empty `address` removes it."""
    card = home.card()
    if input_only is None:
        input_only = card.input_only
    if address is None and not input_only:
        address = card.address
    home.save_identity(Identity.create(card.name, card.role, address or None, home.identity().key, days, input_only))
    return f"{card.name} has a new card for the same key, and uses it once it is in the roster.\n{_send_card(home)}"


def edit_roster(path: Path, cards: list[Path], leaving: list[str]) -> str:
    """Add `cards` to a roster file and remove the names in `leaving`. The file is made if it does not exist."""
    before = read_document(path, Roster) if path.exists() else Roster(members=[])
    names = [member.name for member in before.members]
    if unknown := [name for name in leaving if name not in names]:
        raise InputError(f"{path} has no member {', '.join(unknown)}. It lists: {', '.join(names) or 'nobody'}.")
    roster = amend_roster(before.members, [read_document(card, Member) for card in cards], leaving)
    if before.default_dealer not in leaving:
        roster = roster.model_copy(update={"default_dealer": before.default_dealer})
    return _save(path, roster)


def set_default_dealer(path: Path, name: str | None) -> str:
    """Write in a roster file which party deals by default, or `none`. None takes that choice out again."""
    roster = read_document(path, Roster).model_copy(update={"default_dealer": name or None})
    roster.check_default_dealer()
    return _save(path, roster)


def accept(home: Home, path: Path, fingerprint: str) -> str:
    """Trust the roster in a file, if it has the agreed fingerprint, holds this member's own card and is complete."""
    roster = read_document(path, Roster)
    card = home.card()
    if not roster.matches(fingerprint):
        raise InputError(
            f"{path} does not have that fingerprint, so it is not the roster that you agreed on. "
            "Check the fingerprint with the other members, and get the file again."
        )
    if roster.find(card.name) not in (card, home.identity().member):
        raise InputError(f"{path} does not hold the card of {card.name} as it is here. {_send_card(home)}")
    roster.check_complete()
    description = describe(roster, home.roster() if home.has_roster() else None)
    home.save_roster(roster)
    return f"{description}\nAccepted."


def describe(roster: Roster, before: Roster | None = None) -> str:
    """List a roster's members and its fingerprint, and mark what has changed since the roster `before`."""
    width = max((len(member.name) for member in roster.members), default=0)
    lines = []
    for member in roster.members:
        mark = _CHANGE_MARKS[classify_card(member, before)] if before else ""
        reached = "input only" if member.input_only else member.address or "through the relay"
        lines.append(f"{member.name:{width}}  {member.role:8}  {_known_by(member)}  {reached}{mark}")
        if member.attestation:
            lines += [f"    {line}" for line in member.attestation.described()]
    if before:
        lines += [f"{old.name} (REMOVED)" for old in before.members if not roster.find(old.name)]
    lines += _default_dealer(roster, before)
    lines += _shared_addresses(roster)
    lines.append(f"Fingerprint: {roster.fingerprint}")
    return "\n".join(lines)


def _known_by(member: Member) -> str:
    if member.attestation:
        return "attested"
    return f"key {member.public_key[2:18]}  until {member.parsed.not_valid_after_utc:%Y-%m-%d}"


def _save(path: Path, roster: Roster) -> str:
    path.write_text(roster.model_dump_json(indent=2) + "\n")
    return describe(roster)


def _default_dealer(roster: Roster, before: Roster | None) -> list[str]:
    """Say who deals by default, if the roster says so or has ceased to."""
    has_changed = before is not None and before.default_dealer != roster.default_dealer
    if not roster.default_dealer and not has_changed:
        return []
    return [f"Default dealer: {roster.default_dealer or 'not set'}{' (CHANGED)' if has_changed else ''}"]


def _shared_addresses(roster: Roster) -> list[str]:
    """Warn of each address that is on several cards, since only one member can listen there."""
    names_at = defaultdict(list)
    for member in roster.members:
        if member.address:
            names_at[member.address.lower()].append(member.name)
    return [
        f"Warning: {' and '.join(names)} have the same address, {address}. All but one must run `renew --address`."
        for address, names in names_at.items()
        if len(names) > 1
    ]


def _send_card(home: Home) -> str:
    return f"Send {home.path / 'card.json'}, which is public, to whoever keeps the roster."
