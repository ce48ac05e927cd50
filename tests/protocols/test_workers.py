"""Fork and join over a node's workers: who works on what, under which masks, and what happens when one fails."""

import os
import signal
from unittest import mock

import numpy as np
import psutil
import pytest
from support.cluster import NodeError, own_pool, secret

from mpc_service.contract.errors import DataError
from parties.engine.randomness import Stream
from parties.engine.stays_behind import StaysBehind
from parties.tensor import SecretTensor
from parties.workers import Kept, map_in_clear, map_on_shares, processes
from parties.workers.hosts import WorkerLostError
from parties.workers.packing import Packer
from parties.workers.pool import worker_for
from parties.workers.server import WorkerError

VALUES = np.random.default_rng(0).integers(-999, 999, (7, 50))


@pytest.fixture
def cluster(clusters):
    """The parties have four workers and five, and the dealer has three."""
    return clusters(2, "dealer", None, workers=(4, 5, 3))


def alone(cluster, task):
    """What a task gives at the first node, with its four workers."""

    def at_node(home):
        with own_pool().in_use():
            return task() if home.path.name == "site0" else None

    return cluster.on_nodes(at_node)[0]


@pytest.mark.parametrize("size", [1, 2, 5, 6, 8])
def test_as_many_items_as_workers_give_one_to_each_and_more_are_spread_evenly(size):
    assert [worker_for(place, size) for place in range(size)] == list(range(size))
    counts = np.bincount([worker_for(place, size) for place in range(1000)])
    assert np.ptp(counts[size >= 6 :]) <= 1


def test_the_core_uses_its_least_number_and_costs_what_one_worker_does(cluster):
    def program(session, spread):
        factor = secret(VALUES[0], precision=0) + 1  # It has no opening yet, and all items need one.
        rounds, sent = session.rounds, session.mesh.sent
        items = (secret(row, precision=0) for row in VALUES)
        products, pids = zip(*spread(lambda row: (row * factor, os.getpid()), items), strict=True)
        return [SecretTensor.cat(products), len(set(pids)), session.rounds - rounds, session.mesh.sent - sent]

    many = cluster.in_session(lambda session: program(session, map_on_shares))
    one = cluster.in_session(lambda session: program(session, map))
    assert [answer[1] for answer in many] == [3, 3, 3]
    assert [answer[2:] for answer in many] == [answer[2:] for answer in one]
    assert (many[0][0].ring + many[1][0].ring == (VALUES * (VALUES[0] + 1)).reshape(-1)).all()


def test_no_two_workers_open_a_value_under_the_same_mask(cluster):
    def program(_):
        same = secret(VALUES[0], precision=0) + 1
        items = (same + 0 for _ in range(9))
        return list(map_on_shares(lambda item: item.masked().number.ring.opening.masked, items))

    opened = np.array(cluster.in_session(program)[0])
    assert len(np.unique(opened)) == opened.size == 9 * 50


def test_a_stream_of_masks_cannot_be_copied_to_a_worker():
    with pytest.raises(TypeError, match="pickle"):
        Packer().pack(Stream.fresh())


def test_a_kept_value_is_sent_once_and_is_let_go_of_with_its_original():
    main, worker, kept = Packer(), Packer(), Kept(np.arange(10_000))
    first, second = main.pack(kept), main.pack(kept)
    assert len(first) > 80_000 > 500 > len(second)
    assert worker.unpack(first).value is worker.unpack(second).value
    del kept
    worker.unpack(main.pack(None))
    assert not worker._kept


def test_what_stays_behind_is_not_sent_and_cannot_be_used():
    class Rows(StaysBehind):
        def __init__(self):
            self.cell = "a cell's value"

    message = Packer().pack([Rows()])
    assert b"a cell's value" not in message
    with pytest.raises(RuntimeError, match="'cell' of a Rows, which stays in the main process"):
        _ = Packer().unpack(message)[0].cell


def test_work_in_the_clear_uses_all_of_a_nodes_workers_who_keep_their_state_and_then_end(cluster):
    def task():
        seen = Kept([])

        def note(item):
            seen.value.append(item)
            return list(seen.value), os.getpid()

        return [list(map_in_clear(note, items)) for items in ("abcd", "efgh")][1]

    notes, pids = zip(*alone(cluster, task), strict=True)
    assert notes == (["a", "e"], ["b", "f"], ["c", "g"], ["d", "h"])
    assert [psutil.pid_exists(pid) for pid in pids] == [True, False, False, False]


def test_a_workers_error_keeps_its_private_part_private_and_spoils_no_later_map(cluster):
    def fail(error):
        if error:
            raise error

    def task():
        caught = []
        for error in (DataError("a column is wrong", "in line 7"), ValueError("a cell's value")):
            try:
                list(map_in_clear(fail, [None, error, None, None, None, None]))
            except Exception as raised:
                caught.append((type(raised), str(raised), getattr(raised, "private", None)))
        return caught, list(map_in_clear(abs, range(-6, 0)))

    (expected, unexpected), later = alone(cluster, task)
    assert expected == (DataError, "a column is wrong", "in line 7")
    assert unexpected[0] is WorkerError  # It is no `ServiceError`, so only its name leaves the node.
    assert later == [6, 5, 4, 3, 2, 1]


@pytest.mark.parametrize(("number", "what"), [(signal.SIGKILL, "died"), (signal.SIGSTOP, "froze")])
def test_a_worker_that_dies_or_freezes_is_noticed(cluster, number, what):
    def task():
        with mock.patch.object(processes, "FROZEN_SECONDS", 1 if what == "froze" else 60):
            try:
                list(map_in_clear(lambda item: item and os.kill(os.getpid(), number), [0, 1]))
            except WorkerLostError as error:
                return str(error)

    assert alone(cluster, task).startswith(f"one of its workers {what}")


def test_a_dealer_that_runs_ahead_stops_waiting_for_holders_that_have_left(cluster):
    def program(session):
        if session.is_dealer:
            list(map_on_shares(lambda item: item, [0, 1]))

    with pytest.raises(NodeError, match=r"PeerLostError: site. dropped out"):
        cluster.in_session(program)
