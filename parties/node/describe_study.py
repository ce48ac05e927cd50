"""Describes a study as one request: what its analyses share is said once, and then what each has of its own."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from mpc_service.common.clock import SYSTEM_CLOCK, Clock
from mpc_service.common.home import Home
from mpc_service.contract.errors import required
from mpc_service.contract.wire.outcome import DryRun
from parties.node.database import transaction
from parties.node.describe import (
    ABOUT,
    ASKER,
    COALITIONS,
    FIRST,
    RECIPIENTS,
    REQUEST,
    WHAT_FOR,
    Sections,
    about,
    describe_request,
    printable_sections,
    requester,
    what_for,
)
from parties.node.history import History, is_remembered
from parties.node.ledger import Ledger
from parties.node.log import time_text
from parties.node.policy import Policy, read_policy
from parties.node.studies import Analysis, Study

_GATHERED = (FIRST, ASKER, RECIPIENTS, COALITIONS)  # Said for the study, with the analyses that each line is true of.
_NEVER_SHARED = (ABOUT, WHAT_FOR, REQUEST)


class StudyDescription(NamedTuple):
    """The sections about a whole study, and then those of each analysis that are not among them."""

    sections: Sections
    analyses: list[tuple[Analysis, Sections]]


def describe_study(home: Home, study: Study, clock: Clock = SYSTEM_CLOCK) -> StudyDescription:
    """Describe a study for its owner. Until it is whole no analysis is shown, so that none can come unread later."""
    if not study.is_whole:
        line = (
            f"{study.id} is {study.state}: {len(study.requests)} of its {len(study.analyses)} plans have come. It can "
            "be read and answered when the front end has sent them all."
        )
        return StudyDescription([(REQUEST, [line])], [])
    policy = read_policy(home)
    jobs = [analysis.job for analysis in study.analyses]
    described = {
        required(request.parsed.study).analysis: dict(describe_request(home, request, clock, siblings=jobs))
        for request in study.costed
    }

    def gathered(heading: str) -> list[str]:
        return said_once({name: sections.get(heading, []) for name, sections in described.items()})

    shared = _shared(list(described.values()))
    sections = [
        (FIRST, [*_notices(study), *gathered(FIRST)]),
        ("Between the analyses", list(_between_analyses(home, study, policy))),
        (ABOUT, about(study.title, study.purpose, study.reference)),
        (ASKER, [requester(study.plan, policy)]),
        *((f"In every analysis: {heading.lower()}", lines) for heading, lines in shared.items()),
        ("Charge for the study", list(_charges(home, study, clock))),
        (RECIPIENTS, gathered(RECIPIENTS)),
        (COALITIONS, gathered(COALITIONS)),
        ("Allowance", [study.allowance.description] if study.allowance else []),
        (REQUEST, _standing(study)),
    ]
    analyses = [(analysis, _own_sections(analysis, described, shared)) for analysis in study.analyses]
    return StudyDescription(printable_sections(sections), analyses)


def said_once(lines_by_analysis: Mapping[str, Sequence[str]]) -> list[str]:
    """Give each distinct line once, after the names of the analyses that have it, unless they all do."""
    holders: dict[str, list[str]] = {}
    for name, lines in lines_by_analysis.items():
        for line in dict.fromkeys(lines):
            holders.setdefault(line, []).append(name)
    said = []
    for line, names in holders.items():
        others = [name for name in lines_by_analysis if name not in names]
        if not others:
            said.append(line)
        elif 2 * len(others) < len(names):
            said.append(f"All but {', '.join(others)}: {line}")
        else:
            said.append(f"{', '.join(names)}: {line}")
    return said


def total_cost(runs: Sequence[DryRun]) -> DryRun:
    """Add up the costs of jobs that run one after another."""
    return DryRun(
        rounds=sum(run.rounds for run in runs),
        bytes=sum(run.bytes for run in runs),
        dealer_bytes=sum(run.dealer_bytes for run in runs),
        seconds=sum(run.seconds for run in runs),
        memory_bytes=max((run.memory_bytes for run in runs), default=0),
        least=total_cost([run.least or run for run in runs]) if any(run.least for run in runs) else None,
    )


def _shared(described: list[dict[str, list[str]]]) -> dict[str, list[str]]:
    """Return by heading the lines that all of several analyses have."""
    if len(described) < 2:
        return {}
    return {
        heading: [line for line in lines if all(line in other.get(heading, []) for other in described)]
        for heading, lines in described[0].items()
        if heading not in (*_GATHERED, *_NEVER_SHARED)
    }


def _own_sections(
    analysis: Analysis, described: dict[str, dict[str, list[str]]], shared: dict[str, list[str]]
) -> Sections:
    if analysis.name not in described:
        purpose = what_for(analysis.request.parsed) if analysis.request else []
        standing = f"{analysis.job} is {analysis.state}: {analysis.reason}."
        return printable_sections([(WHAT_FOR, purpose), (REQUEST, [standing])])
    sections = [
        (heading, [line for line in lines if line not in shared.get(heading, [])])
        for heading, lines in described[analysis.name].items()
        if heading not in _GATHERED
    ]
    return printable_sections(sections)


def _notices(study: Study) -> Iterator[str]:
    if study.adds_to:
        yield f"These analyses are said to add to {study.adds_to}."
    if study.held and study.state == "pending":
        yield f"It was not approved automatically. {study.held}"
    for analysis in study.analyses:
        if analysis.reason:
            yield f"{analysis.name} is {analysis.state}, and will not run: {analysis.reason}."


def _between_analyses(home: Home, study: Study, policy: Policy) -> Iterator[str]:
    """Yield the checks against differencing among the study's own analyses."""
    names = {analysis.job: analysis.name for analysis in study.analyses}
    jobs = [request.job for request in study.costed if is_remembered(request.parsed)]
    with transaction(home, writes=False) as database:
        history = History(database)
        compared = [job for job in jobs if history.rows_used(job) is not None]
        pairs = history.compare_among(jobs, policy.least_count)
    near: dict[tuple[str, int], list[str]] = {}  # Analyses that are equally near the same others share a line.
    for pair in pairs:
        first = ", ".join(names[job] for job in pair.first)
        near.setdefault((first, pair.difference), []).extend(names[job] for job in pair.second)
    for (first, difference), others in near.items():
        second = ", ".join(dict.fromkeys(others))
        if difference:
            yield (
                f"THE ROWS OF {first} DIFFER FROM THOSE OF {second} BY ONLY {difference}. Whoever has both results "
                "can subtract them, and get those rows' values."
            )
        else:
            yield f"The rules of {first} differ from those of {second}, and yet leave the same rows of yours."
    if len(compared) > 1 and not any(pair.difference for pair in pairs):
        yield f"No two analyses use rows of yours that differ, but by fewer than {policy.least_count}."


def _charges(home: Home, study: Study, clock: Clock) -> Iterator[str]:
    with transaction(home) as database:
        ledger = Ledger(database, home, clock)
        charges = ledger.total_charges([request.parsed for request in study.costed])
        accounts = {dataset: ledger.account(dataset) for dataset in charges}
    if budget := required(study.plan.study).budget:
        yield f"The analyst has divided epsilon {budget.epsilon:g} and delta {budget.delta:g} among all the analyses."
    for dataset, charge in charges.items():
        account = accounts[dataset]
        when = "before" if study.state == "pending" else "as of now, after"
        balance = "No budget limits it."
        if account.budget.epsilon:
            balance = f"{account.left:.3g} of {account.budget.epsilon:g} is left, {when} any charge for the study."
        yield f"Together the analyses are charged epsilon {charge:.3g} to {dataset!r}. {balance}"


def _standing(study: Study) -> list[str]:
    lines = [f"{study.id} is {study.state}. It stands until {time_text(study.expires)}."]
    if pending := [analysis.name for analysis in study.analyses if analysis.state == "pending"]:
        lines.append(f"An approval is for these analyses, and no other: {', '.join(pending)}.")
    if elsewhere := len(required(study.plan.study).analyses) - len(study.analyses):
        lines.append(f"You have no part in {elsewhere} more of its analyses, which are not shown.")
    return lines
