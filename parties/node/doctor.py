"""Diagnoses a node's set-up and its links to the other members, and says how to fix what is wrong."""

import contextlib
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Literal, NamedTuple

from mpc_service.common.clock import SYSTEM_CLOCK, Clock
from mpc_service.common.home import Home
from mpc_service.contract.errors import DataError, ServiceError, required
from mpc_service.contract.members.identity import Identity
from mpc_service.contract.members.roster import Member, Roster
from mpc_service.contract.version import VERSION
from mpc_service.contract.wire.proxies import proxy_for
from parties.node.attestation.checking import card_to_dial
from parties.node.policy import read_policy
from parties.node.vault import Vault
from parties.transport.probing import certificate_fault, measure, ping
from parties.transport.tunnels import Tunnels

_RENEW_WITHIN = timedelta(days=30)
_MAX_CLOCK_SKEW_SECONDS = 60
_SLOW_ROUND_TRIP_SECONDS = 0.1
_SLOW_BYTES_PER_SECOND = 50e6 / 8
_MINIMUM_FREE_BYTES = 1e9


class Finding(NamedTuple):
    """The outcome of one check, which `mpc-party doctor` prints as a line."""

    level: Literal["ok", "warning", "problem"]
    subject: str
    text: str


def examine(home: Home, clock: Clock = SYSTEM_CLOCK) -> Iterator[Finding]:
    """Check the node's folder, the roster's certificates and the link to each other member, and yield the findings."""
    identity = home.identity()
    roster = home.roster()
    yield Finding("ok", "roster", f"{len(roster.members)} members, fingerprint {roster.fingerprint}")
    yield from _folder(home)
    yield from _certificates(home, roster, clock)
    others = [member for member in roster.members if member != identity.member and not member.input_only]
    if identity.member.role == "relay":
        others = [member for member in others if member.address]
    if (dealer := roster.attested_dealer) and dealer in others:
        others.remove(dealer)
        try:
            others.append(card_to_dial(home, dealer, clock))
            proved = f"{dealer.name} has proved what the roster requires"
            if required(dealer.attestation).test_root:
                yield Finding("warning", "attestation", f"{proved}, but under a TEST ROOT. Use only made-up data")
            else:
                yield Finding("ok", "attestation", proved)
        except ServiceError as error:
            yield Finding("problem", "attestation", str(error))
    with contextlib.closing(Tunnels(identity, roster)) as tunnels:
        with ThreadPoolExecutor(len(others)) as pool:
            contacts = [
                pool.submit(_contact, identity, roster, member, tunnels.through.get(member.name), clock)
                for member in others
            ]
        # Speeds are measured one at a time, so that they do not compete for the link.
        for member, contact in zip(others, contacts, strict=True):
            if problems := contact.result():
                yield from problems
            else:
                yield _speed(identity, member, tunnels.through.get(member.name))


def _folder(home: Home) -> Iterator[Finding]:
    if home.path.stat().st_mode & 0o077:
        yield Finding("problem", "folder", f"other users can look into it. Run: chmod -R go= {home.path}")
    if (free := shutil.disk_usage(home.path).free) < _MINIMUM_FREE_BYTES:
        yield Finding(
            "warning", "disk", f"{free / 1e6:,.0f} MB is free, and checkpoints and the log need room. Free some"
        )
    if home.card().role == "party":
        try:
            yield Finding("ok", "policy", f"approves automatically: {read_policy(home).auto_approve}")
        except DataError as error:
            yield Finding("problem", "policy", f"{error.private}. Correct it; until then every job is rejected")
        if not Vault(home).catalogue():
            yield Finding("warning", "data", "none is offered. Run: mpc-party data add FILE")


def _certificates(home: Home, roster: Roster, clock: Clock) -> Iterator[Finding]:
    if home.card() != home.identity().member:
        yield Finding("warning", "certificates", "this node's new card is not in the roster yet. Have it added")
    for member in roster.pinned:
        if fault := certificate_fault(member):
            yield Finding("problem", "certificates", fault)
    first = min(roster.pinned, key=lambda member: member.parsed.not_valid_after_utc)
    until = first.parsed.not_valid_after_utc
    if until > clock.utc_now() + _RENEW_WITHIN:
        yield Finding("ok", "certificates", f"all valid until {until:%Y-%m-%d}")
    elif until > clock.utc_now():
        yield Finding("warning", "certificates", f"that of {first.name} ends on {until:%Y-%m-%d}. Have it run `renew`")


def _contact(identity: Identity, roster: Roster, member: Member, through: str | None, clock: Clock) -> list[Finding]:
    """Ping a member, and return what is wrong between it and this node."""
    before = clock.now()
    try:
        pong = ping(identity, member, through)
    except ServiceError as error:
        return [Finding("problem", member.name, str(error))]
    # The member read its clock during the call, so only a time outside the call shows that the clocks differ.
    ahead = pong.time - min(max(pong.time, before), clock.now())
    checks = [
        (pong.version != VERSION, f"it runs {pong.version} and this node {VERSION}. Install one version on all"),
        (pong.roster != roster.fingerprint, f"it has the roster {pong.roster}. Have all accept the same one"),
        (abs(ahead) > _MAX_CLOCK_SKEW_SECONDS, f"its clock is {ahead:+,.0f} s from this one. Set both by NTP"),
    ]
    return [Finding("problem", member.name, text) for is_wrong, text in checks if is_wrong]


def _speed(identity: Identity, member: Member, through: str | None) -> Finding:
    try:
        link = measure(identity, member, through)
    except ServiceError as error:
        return Finding("problem", member.name, str(error))
    route = ""
    if through:
        route = " through the relay"
    elif proxy := proxy_for(required(member.address)):
        route = f" through the proxy {proxy.address}"
    text = (
        f"same version, roster and time; round trip {link.round_trip_seconds * 1e3:.1f} ms, "
        f"{link.bytes_per_second * 8e-6:,.0f} Mbit/s{route}"
    )
    if link.round_trip_seconds > _SLOW_ROUND_TRIP_SECONDS:
        return Finding("warning", member.name, f"{text}. Every round waits for that: host the nodes nearer together")
    if link.bytes_per_second < _SLOW_BYTES_PER_SECOND:
        return Finding("warning", member.name, f"{text}. Neural networks will be slow: use a faster link")
    return Finding("ok", member.name, text)
