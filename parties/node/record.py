"""The record of a study or a job, as an ethics board asks for it. It comes from this node's own database and log."""

from collections.abc import Iterator
from typing import NamedTuple

from mpc_service.common.clock import SYSTEM_CLOCK, Clock
from mpc_service.common.home import Home
from mpc_service.contract.errors import InputError, required
from mpc_service.contract.members.entries import Entry
from mpc_service.contract.plan import disclosure
from mpc_service.contract.plan.trust import who_could_read
from parties.node import log
from parties.node.copies import Released, released_result
from parties.node.database import transaction
from parties.node.describe import Sections, about, printable_sections, requester
from parties.node.describe_study import said_once
from parties.node.history import History
from parties.node.policy import read_policy
from parties.node.requests import Request, Requests
from parties.node.studies import Studies, Study


class _Item(NamedTuple):
    """One analysis in a record, with what left the node for it, if anything did."""

    name: str
    request: Request
    released: Released | None


def record_of(home: Home, name: str, clock: Clock = SYSTEM_CLOCK) -> Sections:
    """Return the record of the study or the job with this ID. A study's includes the analyses that were added to it."""
    party = home.card().name
    studies = Studies(home, clock)
    if studies.has(name):
        study = studies.find(name)
        if not study.is_whole:
            raise InputError(f"{name} is {study.state}, and has no record before all its plans have come.")
        family = [study, *studies.additions_to(name)]
        asking = {own.id: own.plan for own in family}
        written = about(study.title, study.purpose, study.reference)
        for added in family[1:]:
            lines = about(added.title, added.purpose, added.reference)
            written += [f"{added.id}: {line}" for line in lines if line not in written]
        if study.adds_to:
            written.append(f"It adds to {study.adds_to}.")
        requests = dict(_named_requests(family))
    else:
        family = []
        request = Requests(home, clock).find(name)
        plan = request.parsed
        asking = {name: plan}
        written = about(plan.job.own_title, plan.job.purpose, plan.job.reference)
        requests = {name: request}
    items = [_Item(key, own, released_result(home, own) if own.receipt else None) for key, own in requests.items()]
    # An analysis that fails may have read the rows, though nothing left. One that was never approved has not.
    answers = log.entries_about(home, [item.request.job for item in items], ["approved", "rejected"])
    approved_jobs = {entry.details["job"] for entry in answers if entry.event == "approved"}
    approved = [item for item in items if item.request.job in approved_jobs]
    roster = home.roster()
    policy = read_policy(home)

    coalitions = said_once({item.name: who_could_read(item.request.parsed, roster) for item in approved})
    allowances = [f"{own.id}: {own.allowance.description}" for own in family if own.allowance]
    return printable_sections(
        [
            ("Record", [f"Of {name} at {party}, as of {log.time_text(clock.now())}."]),
            ("Purpose", written or ["The analyst gave none."]),
            ("Who asked", said_once({key: [requester(own, policy)] for key, own in asking.items()})),
            ("Analyses", [_analysis_line(item) for item in items]),
            ("Columns", said_once({item.name: [_columns(item, party)] for item in approved}) or ["None was used."]),
            ("Rows", [_rows(home, item) for item in approved] or ["None was used."]),
            ("Recipients", _recipients(items) or ["No result has left this node."]),
            ("Approvers", _answer_lines(answers, items) or ["Nobody has answered."]),
            ("Allowances", allowances or ["None was given."]),
            ("Who together could have read the data", coalitions or ["Nobody, since nothing was approved."]),
        ]
    )


def _named_requests(family: list[Study]) -> Iterator[tuple[str, Request]]:
    for study in family:
        for analysis in study.analyses:
            if analysis.request:
                yield (analysis.name if study is family[0] else f"{analysis.name} of {study.id}"), analysis.request


def _analysis_line(item: _Item) -> str:
    request = item.request
    job = request.parsed.job
    what = f"{job.summary}, {job.formula}" if job.formula else job.summary
    state = f"{request.state}: {request.reason}" if request.reason else request.state
    if item.released:
        state = f"{'input given' if item.released.is_input else 'released'} at {log.time_text(item.released.time)}"
    name = item.name if item.name == request.job else f"{item.name} ({request.job})"
    return f"{name}: {what}; {state}."


def _columns(item: _Item, party: str) -> str:
    plan = item.request.parsed
    if not (columns := plan.columns_of(party)):
        return "No table of yours."
    snapshot = required(item.request.snapshot)[:16]
    return f"{', '.join(columns)} of {plan.job.data.dataset!r} (snapshot {snapshot})."


def _rows(home: Home, item: _Item) -> str:
    plan = item.request.parsed
    offered = plan.rows_of(home.card().name)
    with transaction(home, writes=False) as database:
        used = History(database).rows_used(plan.id)
    if not offered:
        line = "none of yours"
    elif used is None or plan.matches_ids:
        line = f"up to {offered if used is None else used:,} of your {offered:,}"
    else:
        line = f"{used:,} of your {offered:,}"
    if item.released and item.released.result and item.released.result.rows:
        line += f", and {item.released.result.rows:,} in all"
    return f"{item.name}: {line}. The parties are {', '.join(plan.parties)}."


def _recipients(items: list[_Item]) -> list[str]:
    lines = {}
    for item in items:
        if item.released:
            logged = f"The receipt names: {item.released.recipients}."
            if item.released.is_input:
                logged = f"This node only gave its input, masked. The result was for: {item.released.recipients}."
            lines[item.name] = [disclosure.recipients(item.request.parsed), logged]
    return said_once(lines)


def _answer_lines(answers: list[Entry], items: list[_Item]) -> list[str]:
    """Say who approved or rejected which analyses, and when. Those of one answer are on one line."""
    names = {item.request.job: item.name for item in items}
    answered: dict[str, list[str]] = {}
    for entry in answers:
        answer = f"At {log.time_text(entry.time)}, {entry.event} by {entry.details['by']}"
        if exception := entry.details.get("exception"):
            answer += f", as an exception to the budget's terms ({exception})"
        answered.setdefault(answer, []).append(names[entry.details["job"]])
    return [f"{answer}: {', '.join(analyses)}." for answer, analyses in answered.items()]
