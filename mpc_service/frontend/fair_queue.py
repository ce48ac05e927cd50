"""The rule by which queued jobs start: in what order, and how many at once.

1. Each requester has a lane of short jobs and a lane of long ones, the oldest first. The lanes take turns, round robin.
2. A node runs at most its `jobs` at once, and their estimates together must fit in its memory. If it has several
   places, long jobs leave one free.
3. A job that waits for room keeps later ones from taking that room, so that it cannot starve. As in backfilling, short
   jobs may still pass one that has to wait for a long job anyway.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.tasks.additions import further_fits_of

_SHORT_STEPS = 200
_SHORT_VALUES = 100_000_000


class Lane(NamedTuple):
    """One requester's short jobs, or its long ones."""

    requester: str
    is_short: bool


class Claim(NamedTuple):
    """A queued or running job, with the bytes of `memory` that it needs at each of its nodes. None is all there are."""

    id: str
    lane: Lane
    study: str | None
    created: float
    ready: float
    memory: dict[str, int | None]


class Capacity(NamedTuple):
    """How many jobs a node runs at once, and the bytes that they have together."""

    jobs: int
    memory: int


def is_short(plan: Plan) -> bool:
    """Tell from the published sizes whether a job takes few steps, and goes over few values in all its passes."""
    data = plan.job.data
    model = plan.model
    if data.embedded or data.text_label or further_fits_of(plan):
        return False
    row_values = max(1, plan.design.width) + model.indicators
    if model.net:
        row_values += model.parameters if plan.job.privacy else sum(model.net.row_values)
    passes = plan.job.training.epochs or max(1, model.steps)
    values = passes * plan.largest_table * row_values + model.steps * model.parameters
    return model.steps <= _SHORT_STEPS and values <= _SHORT_VALUES


def in_turn(queued: Sequence[Claim], last_starts: Mapping[Lane, float]) -> list[Claim]:
    """Put jobs, which are given the oldest first, in the order of their turns.

    Each round has one job of each lane. It begins with the lane that has waited longest, which is counted from its
    latest start or, if that came later, from the submission of its first job.
    """
    waiting_since: dict[Lane, tuple[float, float]] = {}
    lengths: Counter[Lane] = Counter()
    turns = {}
    for job in queued:
        last_start = last_starts.get(job.lane, -math.inf)
        since = waiting_since.setdefault(job.lane, (max(job.created, last_start), last_start))
        turns[job.id] = (lengths[job.lane], since)
        lengths[job.lane] += 1
    return sorted(queued, key=lambda job: turns[job.id])


def to_start(in_order: Sequence[Claim], running: Sequence[Claim], nodes: Mapping[str, Capacity]) -> list[Claim]:
    """Choose which of the jobs that are ready start now. The analyses of one study run one after the other."""
    started: list[Claim] = []
    held_lanes: set[Lane] = set()
    closed_to_long: set[str] = set()
    closed_to_short: set[str] = set()
    for job in in_order:
        busy = [*running, *started]
        if job.lane in held_lanes or (job.study and any(other.study == job.study for other in busy)):
            continue
        is_open = (closed_to_short if job.lane.is_short else closed_to_long).isdisjoint(job.memory)
        if is_open and _fits(job, busy, nodes):
            started.append(job)
            continue
        held_lanes.add(job.lane)
        closed_to_long.update(job.memory)
        long_jobs = [other for other in busy if not other.lane.is_short]
        if is_open and _fits(job, long_jobs, nodes):  # Only short jobs are in its way, and they will soon end.
            closed_to_short.update(job.memory)
    return started


def _fits(job: Claim, others: Sequence[Claim], nodes: Mapping[str, Capacity]) -> bool:
    return all(_fits_at(name, nodes[name], job, others) for name in job.memory)


def _fits_at(node: str, capacity: Capacity, job: Claim, others: Sequence[Claim]) -> bool:
    """A job that is alone always fits. Its memory was checked when it was submitted."""
    together = [job, *(other for other in others if node in other.memory)]
    if len(together) == 1:
        return True
    long_jobs = sum(not own.lane.is_short for own in together)
    memory = sum(own.memory[node] or capacity.memory for own in together)
    return len(together) <= capacity.jobs and long_jobs < capacity.jobs and memory <= capacity.memory
