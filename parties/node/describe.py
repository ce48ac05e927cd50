"""Describes a request in plain words for the owner who decides on it. All of it is worked out on the owner's node."""

import math
from collections.abc import Sequence

from mpc_service.common.clock import SYSTEM_CLOCK, Clock
from mpc_service.common.home import Home
from mpc_service.common.process import one_line
from mpc_service.contract.errors import required
from mpc_service.contract.job.design import level_name
from mpc_service.contract.job.rule_texts import rule_text
from mpc_service.contract.kinds.language import example_pairs
from mpc_service.contract.plan import disclosure
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.plan.topology import Topology
from mpc_service.contract.plan.trust import topology_under, who_could_read
from mpc_service.contract.privacy.charges import budget_conflict, charge_for
from mpc_service.contract.privacy.guarantee import guarantee_of
from mpc_service.contract.tasks import task_of
from mpc_service.contract.tasks.opening import disclosure_of
from mpc_service.contract.wire.copies import is_copied
from mpc_service.contract.wire.outcome import DryRun
from parties.node.database import transaction
from parties.node.describe_data import column_lines, derivation_lines, rule_lines
from parties.node.highlights import highlights
from parties.node.ledger import Account, Ledger
from parties.node.log import time_text
from parties.node.policy import Policy, read_policy
from parties.node.requests import Request

Sections = list[tuple[str, list[str]]]

# The headings that a study's description treats apart from the rest.
FIRST = "Read this first"
ABOUT = "What the analyst says of it"
ASKER = "Who asks"
WHAT_FOR = "What for"
RECIPIENTS = "To whom"
REQUEST = "Request"
COALITIONS = "Who together could read the rows"

NO_DRY_RUN = "This node only gives input, and cannot make a dry run. The analyst's quote has the job's cost."
_ESCAPES_GATE = "THIS OPENS WHAT A SECRET MODEL LEARNT, AND THAT MODEL HAS NOT PASSED YOUR GATE."


def describe_request(
    home: Home, request: Request, clock: Clock = SYSTEM_CLOCK, siblings: Sequence[str] = ()
) -> Sections:
    """Return the request's description as headings, each with its lines. What is unusual about it comes first.

    Its rows are not compared with those of `siblings`, the jobs that are described together with it.
    """
    policy = read_policy(home)
    plan = request.parsed
    roster = home.roster()
    with transaction(home) as database:
        account = Ledger(database, home).account(plan.job.data.dataset)
    sections = [
        (FIRST, [one_line(line) for line in highlights(home, request, policy, clock, siblings)]),
        *describe(request, policy, account, home.card().name),
        (COALITIONS, who_could_read(plan, roster) + _own_role(topology_under(plan, roster), home.card().name)),
    ]
    return [(heading, lines) for heading, lines in sections if lines]


def describe(request: Request, policy: Policy, account: Account, party: str) -> Sections:
    """Return the sections of the description that follow from the plan and the owner's terms alone."""
    plan = request.parsed
    job = plan.job
    state = f"{request.state}: {request.reason}" if request.reason else request.state
    part = f", the analysis {plan.study.analysis} of {plan.study.id}," if plan.study else ""
    stands = f"{plan.id}{part} is {state}. It stands until {time_text(request.expires)}."
    opened = disclosure_of(plan)
    if policy.escapes_gate(plan):
        opened = [_ESCAPES_GATE, *opened]
    propensity = column_lines(plan.propensity) + derivation_lines(plan.propensity) if plan.propensity else []
    sections = [
        (ABOUT, about(job.own_title, job.purpose, job.reference)),
        (ASKER, [requester(plan, policy)]),
        (WHAT_FOR, what_for(plan)),
        ("Rules that pick rows", rule_lines(plan)),
        ("Expressions", derivation_lines(plan)),
        ("Columns used", column_lines(plan) or ["None."]),
        ("Columns of the propensity model", propensity),
        ("What is opened", opened),
        ("Privacy", _privacy(request, account, party)),
        (RECIPIENTS, recipients(plan, policy, party)),
        (REQUEST, [stands, f"SHA-256 {plan.hash}"]),
    ]
    return printable_sections(sections)


def printable_sections(sections: Sections) -> Sections:
    """Make each line one printable line, whatever an analyst wrote, and leave out the headings that have none."""
    return [(heading, [one_line(line) for line in lines]) for heading, lines in sections if lines]


def about(title: str | None, purpose: str | None, reference: str | None) -> list[str]:
    """Give what the analyst has written about a job or a study."""
    written = {"Title": title, "Purpose": purpose, "Reference": reference}
    return [f"{key}: {text}" for key, text in written.items() if text]


def what_for(plan: Plan) -> list[str]:
    """Say what a job computes, on whose rows, and with which formula and settings."""
    job = plan.job
    source = f" on the data set {job.data.dataset!r} of {_sizes(plan)}" if job.reads_rows else ""
    formula = [f"Formula: {rule_text(job.formula)}"] if job.formula else []
    if job.data.propensity:
        formula.append(f"The rows are weighted by the inverse of this propensity score: {job.data.propensity}")
    return [f"To {task_of(job).purpose(plan)}{source}.", *formula, *_model(plan), *_method(plan)]


def recipients(plan: Plan, policy: Policy, party: str) -> list[str]:
    """Say who gets the result, and which parties this owner lets have a copy of it."""
    lines = [disclosure.recipients(plan)]
    if not is_copied(plan) or party not in plan.rows:
        return lines
    allowed = policy.copy_recipients(plan)
    if not allowed:
        return [*lines, "No party gets a copy of the result, since `recipients` in your policy names none of them."]
    line = f"A copy goes to each of {', '.join(allowed)} that every other party's policy allows too."
    if allowed != [party] and len(plan.sources) == 2:
        line += " WITH TWO PARTIES, THE OTHER CAN TAKE ITS OWN PART FROM THE POOLED FIGURES, WHICH LEAVES YOURS."
    elif allowed != [party]:
        line += " With it, a party can work out figures of the other parties' rows together."
    return [*lines, f"{line} `recipients` in your policy sets who may have one."]


def describe_cost(run: DryRun) -> str:
    """Describe a dry run's rounds, traffic, memory and time in words."""
    text = (
        f"{run.rounds:,} rounds and {run.bytes / 1e6:,.1f} MB over all links. This node needs about "
        f"{run.memory_bytes / 1e9:.1f} GB of memory and {math.ceil(run.seconds):,} s of computing."
    )
    if run.owner_seconds is not None:
        text += f" Running the language model takes an owner about {math.ceil(run.owner_seconds):,} s more, on a CPU."
    if least := run.least:
        text += (
            f" That is the most. The fit stops when it has converged, and one pass takes {least.rounds:,} rounds and "
            f"{least.bytes / 1e6:,.1f} MB."
        )
    return text


def requester(plan: Plan, policy: Policy) -> str:
    """Say who asks, and whether a key in the policy vouches for that."""
    what = "study" if plan.study else "job"
    if signer := policy.signer(plan):
        return f"{signer}, who signed the {what} with the key in your policy."
    unknown = f" The {what} is signed, but with no key in your policy." if plan.signed else ""
    return f"{plan.requester}, says the front end. You have only its word for that.{unknown}"


def _own_role(topology: Topology, member: str) -> list[str]:
    """Say what this node would do, unless it is simply one of the parties that all hold shares, or their dealer."""
    if topology.all_hold_shares:
        return []
    if member == topology.dealer:
        return ["Your node deals. It holds no shares."]
    if member in topology.holders:
        return ["Your node holds shares, for the other owners too."]
    return [
        f"Your node only gives its input, masked, to {' and '.join(topology.holders)}. Once it has, you can no longer "
        "take your approval back."
    ]


def _sizes(plan: Plan) -> str:
    sizes = []
    for party, rows in plan.rows.items():
        sizes.append(f"{party} (up to {rows:,} rows)" if rows else f"{party} (no rows)")
    text = ", ".join(sizes)
    if given := plan.contributed:
        text += f", and {given.rows:,} rows in {given.uploads:,} uploads from contributors whom the front end invited"
    return text


def _model(plan: Plan) -> list[str]:
    lines = []
    if plan.job.data.text_label:
        settings = plan.model.settings
        pin = required(settings.pin)
        lines.append(f"Each owner runs the public model {settings.base}, of {pin.parameters:,} weights ({pin.digest}).")
        lines += [f"Public example: {prompt} | {completion}" for prompt, completion in example_pairs(plan.job)]
    if plan.model.is_baseline and isinstance(plan.model.settings.examples, dict):
        for name, texts in plan.model.settings.examples.items():
            lines.append(f"Public examples of {name}: {' | '.join(texts)}")
    elif card := plan.stored:
        start = f"{'It starts from' if plan.job.trains else 'That is'} {card.id}"
        if card.holders:
            lines.append(f"{start}, which is secret and held by {', '.join(card.holders)}.")
            if card.guardians:
                lines.append(f"Each use of it also needs the approval of {', '.join(card.guardians)}.")
        else:
            lines.append(f"{start}, which the parties get from the front end. You have only its word for its origin.")
    if plan.model.net and plan.model.kind.is_imported:
        lines.append(
            f"Its layers: {', '.join(layer.op for layer in plan.model.net.layers)}, of widths {plan.model.net.widths}."
        )
    return lines


def _method(plan: Plan) -> list[str]:
    job = plan.job
    if not job.reads_rows:
        return []
    if job.drops_incomplete_rows or (job.data.text_label and not job.data.prompt):
        handling = "dropped"
    elif job.data.incomplete == "multiple":
        handling = "filled in by multiple imputation"
    elif job.model and not job.data.text_label:
        handling = "filled in"
    else:
        handling = "used where they can be"
    codes = f" These count as missing: {', '.join(map(level_name, job.data.missing))}." if job.data.missing else ""
    incomplete = f"Incomplete rows are {handling}.{codes}"
    if not job.model:
        return [incomplete, *(f"{name}: {statistic.description}" for name, statistic in job.statistics.items())]
    if not plan.job.trains:
        return [incomplete]
    settings = job.model.model_dump(exclude={"kind", "id", "base", "pin"}, exclude_none=True)
    settings |= job.training.model_dump(exclude_none=True)
    seeded = "" if job.data.seed is None else f", by the public seed {job.data.seed}"
    held = "" if job.data.holdout_rule else f"{job.data.holdout_fraction * 100:g}% of the rows are held out{seeded}. "
    return [f"{held}{incomplete} Settings: {', '.join(f'{key} {value}' for key, value in settings.items())}."]


def _privacy(request: Request, account: Account, party: str) -> list[str]:
    plan = request.parsed
    budget = account.budget
    if party in plan.topology.signers and not plan.draws_on(party):
        return [
            "The job reads none of your rows, and charges no budget. A model can still tell of those it learnt from."
        ]
    lines = []
    if why := budget_conflict(plan, budget):
        lines.append(f"THE JOB DOES NOT FIT THE BUDGET: {why}.")
    guarantee = guarantee_of(plan)
    if not guarantee:
        return [*lines, disclosure.WITHOUT_PRIVACY]
    if budget.epsilon:
        when = "before" if request.state == "pending" else "as of now, after"
        balance = f"{account.left:.3g} of {budget.epsilon:g} is left, {when} any charge for this job."
    else:
        balance = "No budget limits it."
    return [
        *lines,
        f"The charge is epsilon {charge_for(plan, budget):.3g}. {balance}",
        guarantee.statement,
        *(f"Not covered: {line}" for line in guarantee.outside),
    ]
