"""The rule by which jobs start, in examples and in simulated consortia."""

import itertools
import random

import pytest
from support import oracles
from support.cluster import enrol_with_data, plan_of
from support.deployment import ENDLESS, FEATURES, QUICK, TABLE

from mpc_service.frontend.fair_queue import Capacity, Claim, Lane, in_turn, is_short, to_start
from parties.node.vault import Vault


def claim(name, memory=1, nodes="AB", created=0):
    """A name in capitals is a long job's. Its first letter is the requester."""
    return Claim(name, Lane(name[0].lower(), name.islower()), None, created, 0, dict.fromkeys(nodes, memory))


def started(queued, running, jobs, memory=10):
    nodes = dict.fromkeys("ABC", Capacity(jobs, memory))
    return [job.id for job in to_start(queued, running, nodes)]


def test_lanes_take_turns_beginning_with_that_which_has_waited_longest():
    queued = [claim(name, created=number) for number, name in enumerate(["A1", "A2", "A3", "B1", "B2", "a1"])]
    assert [job.id for job in in_turn(queued, {})] == ["A1", "B1", "a1", "A2", "B2", "A3"]
    assert [job.id for job in in_turn(queued, {queued[0].lane: 4})] == ["B1", "A1", "a1", "B2", "A2", "A3"]


def test_long_jobs_leave_a_place_for_short_ones_unless_there_is_only_one():
    queued = [claim(name) for name in ("A1", "B1", "C1", "d1", "d2")]
    assert started(queued, [], jobs=1) == ["A1"]
    assert started(queued, [], jobs=2) == ["A1", "d1"]
    assert started(queued, [], jobs=3) == ["A1", "B1", "d1"]
    assert started(queued[3:], [], jobs=2) == ["d1", "d2"]


def test_a_large_job_keeps_its_room_from_short_ones_only_if_it_waits_for_no_long_one():
    queued = [claim("A1", memory=8), claim("B1"), claim("c1")]
    assert started(queued, [claim("d1", memory=3)], jobs=4) == []
    assert started(queued, [claim("D1", memory=3)], jobs=4) == ["c1"]


def test_jobs_of_other_nodes_do_not_wait():
    assert started([claim("A1"), claim("B1", nodes="C")], [claim("D1")], jobs=1) == ["B1"]


def test_a_job_without_an_estimate_or_with_too_high_a_one_runs_alone():
    for memory in (None, 11):
        assert started([claim("a1", memory), claim("b1")], [], jobs=2) == ["a1"]


@pytest.mark.parametrize("seed", range(12))
def test_no_limit_is_passed_and_no_job_starves_under_endless_arrivals(seed):
    """Every lane always has jobs waiting, and three have only small ones. Those of the outset must all get to run."""
    draw = random.Random(seed)
    nodes = {name: Capacity(1 + seed % 6 + draw.randint(0, 1), 10) for name in "ABCD"}
    numbers = itertools.count()

    def arrival(letter, now):
        memory = 1 if letter in "xyz" else draw.choice([1, 1, 1, 2, 3, 10])
        return claim(f"{letter}{next(numbers)}", memory, draw.sample(list(nodes), draw.randint(2, 4)), now)

    queued = [arrival(letter, 0) for letter in "abcABCxyz" * 3]
    first = {job.id for job in queued}
    running = []
    ends = {}
    last_starts = {}
    for now in range(1, 400):
        running = [job for job in running if ends[job.id] > now]
        for job in to_start(in_turn(queued, last_starts), running, nodes):
            queued.remove(job)
            queued.append(arrival(job.id[0], now))
            running.append(job)
            last_starts[job.lane] = now
            ends[job.id] = now + (draw.randint(2, 6) if job.lane.is_short else draw.randint(8, 15))
        for name, capacity in nodes.items():
            here = [job for job in running if name in job.memory]
            assert len(here) <= capacity.jobs
            assert sum(job.memory[name] for job in here) <= capacity.memory
            assert sum(not job.lane.is_short for job in here) <= max(1, capacity.jobs - 1)
    assert first <= ends.keys()


def test_the_plan_shows_whether_a_job_is_short(tmp_path):
    catalogue = Vault(enrol_with_data(tmp_path, TABLE, TABLE)[0]).catalogue()

    def is_short_at(spec, rows):
        plan = plan_of(spec, dict.fromkeys(["north", "south"], catalogue))
        return is_short(plan.model_copy(update={"rows": dict.fromkeys(plan.rows, rows // 2)}))

    logistic = oracles.job("logistic", features=FEATURES)
    assert is_short_at(oracles.statistics({"rows": {"kind": "count"}}), 2_000_000)
    assert is_short_at(QUICK, 400)
    assert is_short_at(logistic, 30_000)
    assert not is_short_at(logistic, 2_000_000)
    assert not is_short_at(oracles.job("logistic", features=FEATURES, folds=5), 400)
    assert not is_short_at(ENDLESS, 400)
