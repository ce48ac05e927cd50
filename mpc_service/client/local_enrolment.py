"""Writes the keys, cards, roster and policies of a consortium on this machine into its members' folders."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mpc_service.common.home import POLICY_DEFAULTS, Home
from mpc_service.contract.members.enrolment import LOCAL_PARTY_POLICY
from mpc_service.contract.members.identity import Identity
from mpc_service.contract.members.roster import Role, Roster
from mpc_service.contract.plan.roles import likely_core
from mpc_service.contract.wire import channels

_APPROVE_ALL = b"auto_approve: all\n"


def identity_at(folder: Path, name: str, role: Role, port: int) -> Identity:
    """Give a member's identity, with a new address. It keeps any key that it has in the consortium's `folder`."""
    home = Home(folder / name)
    address = f"{channels.LOOPBACK}:{port}"
    identity = home.identity() if home.exists() else Identity.create(name, role, address)
    return replace(identity, member=identity.member.model_copy(update={"address": address, "input_only": False}))


def enrol(folder: Path, identities: Sequence[Identity], dealer: str | None, asks: bool) -> Roster:
    """Give each member its key, a new card, and the roster of them all. `LocalMembers` explains `dealer` and `asks`."""
    roster = Roster(members=[identity.member for identity in identities], default_dealer=dealer)
    if dealer:
        roster = _with_input_only_cards(roster)
    for identity, member in zip(identities, roster.members, strict=True):
        home = Home(folder / member.name)
        is_new = not home.exists()
        home.save_identity(replace(identity, member=member))
        home.save_roster(roster)
        if member.role == "party":
            _set_policy(home, is_new, dealer, asks)
    return roster


def _with_input_only_cards(roster: Roster) -> Roster:
    """Make each party input-only that would not compute by default, which spares it torch and a port."""
    core = likely_core(roster)
    members = [
        member.model_copy(update={"address": None, "input_only": True})
        if member.role == "party" and member.name not in core
        else member
        for member in roster.members
    ]
    return roster.model_copy(update={"members": members})


def _set_policy(home: Home, is_new: bool, dealer: str | None, asks: bool) -> None:
    """Add or remove the policy that approves every job. One that an owner wrote is left alone.

    A folder of an earlier release comes to accept any roles only if the caller has chosen a dealer.
    """
    if (is_new or dealer) and not (home.path / POLICY_DEFAULTS).exists():
        home.write(POLICY_DEFAULTS, json.dumps(LOCAL_PARTY_POLICY).encode())
    policy = home.path / "policy.yaml"
    if not asks and not policy.exists():
        home.write(policy.name, _APPROVE_ALL)
    elif asks and policy.exists() and policy.read_bytes() == _APPROVE_ALL:
        policy.unlink()
