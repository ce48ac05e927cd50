"""What crosses the wire during whole jobs. Each check is also shown to fail once a mask is left out."""

import contextlib
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from support.cluster import recording, work
from support.oracles import job
from support.sweeps import slow_except
from support.traffic import FEATURES, JOBS, ROWS, constant, record, repeated_words, sabotage, uneven_kinds

from mpc_service.contract.plan.outputs import FAULT, SALT_BYTES
from mpc_service.contract.tasks.opening import reconstruct
from parties.engine.shared import Shared
from parties.engine.widening import widened

# The functions of the engine that draw a mask, each with a job that calls it and the number of its parties.
MASKERS = {
    **dict.fromkeys(["share_rows", "open_masked", "truncate", "from_xor_shares", "_join", "_mask"], ("network", 2)),
    "_widened_among_many": ("network", 3),
    "_is_all_ones": ("network", 2),
    "read": ("trees", 2),
    "fill": ("array", 2),
}


@pytest.mark.parametrize(
    ("kind", "parties"),
    slow_except([*((kind, 2) for kind in JOBS), ("logistic", 3), ("network", 3)], ("network", 2), ("grouped", 2)),
)
def test_views_are_uniform_and_alike_whatever_the_data(clusters, parties, kind):
    random = np.random.default_rng(0)
    gappy = pd.DataFrame({"a": random.random(ROWS), "b": [np.nan, 2e6] * (ROWS // 2), "y": [0, 1, None] * (ROWS // 3)})
    gappy["g"] = random.integers(9, size=ROWS)
    shapes = []
    for table in (constant(0), constant(1e6, label=1), gappy[:-7]):
        _, (*nodes, dealer) = record(clusters(parties), kind, [table] * parties)
        for node in nodes:
            assert uneven_kinds(node["view"]) == []
            assert repeated_words(node["view"]) == 0
        assert dealer["received"] == []
        assert dealer["outcome"].share == b""
        shapes.append(([[(name, len(data)) for name, data in node["view"]] for node in nodes], dealer["requests"]))
    assert shapes[0] == shapes[1] == shapes[2]


def test_the_order_that_an_owner_announces_says_nothing_of_its_groups(clusters):
    """An order that sorted the rows by group would rise within each group, and a uniform one rises half the time."""
    table, rises = constant(0).assign(g=np.arange(ROWS) % 3), []
    for _ in range(3):
        _, nodes = record(clusters(2), "grouped", [table] * 2)
        orders = [np.frombuffer(data, np.int64) for _, tag, data in nodes[1]["received"] if tag == "order" and data]
        assert [sorted(order) for order in orders] == [list(range(ROWS))] * 2
        rises += [np.diff(order) > 0 for order in orders]
    assert np.mean(rises) == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize("fault", slow_except(MASKERS, "share_rows", "truncate"))
def test_a_missing_mask_shows(clusters, fault):
    kind, parties = MASKERS[fault]
    _, nodes = record(clusters(parties), kind, [constant(0)] * parties, fault)
    assert uneven_kinds(nodes[0]["view"])


def test_a_missing_mask_shows_in_the_rough_tanh(clusters):
    _, nodes = record(clusters(2), "average", [constant(0)] * 2, "16 bits")
    assert "opened mask" in uneven_kinds(nodes[0]["view"])


@pytest.mark.parametrize(("fault", "agreement"), [(None, 0.5), ("_lifted_between_two", 1)])
def test_widening_does_not_show_the_top_bits_of_a_partys_shares(clusters, fault, agreement):
    """Those bits look uniform by themselves, but beside the other party's shares they would tell of the secret."""
    shares = np.random.default_rng(0).integers(-(2**31), 2**31, 8000).astype(np.int32)

    def program(session):
        with recording() as received, sabotage(fault):
            widened(Shared(session, -shares if session.is_leader else shares))
        return [data for _, tag, data in received if tag == "wrap"]

    (heard,), _, _ = clusters(2).in_session(program)
    assert np.mean(np.unpackbits(np.frombuffer(heard, np.uint8)) == (shares < 0)) == pytest.approx(agreement, abs=0.03)


def test_a_mask_that_is_used_twice_shows(clusters):
    _, nodes = record(clusters(2), "network", [constant(0)] * 2, "reuse")
    assert repeated_words(nodes[0]["view"])


def test_no_mask_survives_into_another_attempt(clusters):
    views = [record(clusters(2), "network", [constant(0)] * 2)[1][0]["view"] for _ in range(2)]
    assert repeated_words(views[0] + views[1]) == 0


@pytest.mark.parametrize(("fault", "shows"), [(None, False), ("share_rows", True)])
def test_a_marked_cell_is_in_no_message(clusters, fault, shows):
    marker, table = 777_123.25, constant(5)
    table = table.assign(a=[marker, *table.a[1:]])
    _, nodes = record(clusters(2), "network", [table, constant(5)], fault)
    encoded = np.int64(round(marker / (1e6 / 1024) * 2**32))
    spellings = [b"777123", np.float64(marker).tobytes(), encoded.tobytes()]
    seen = b"".join(data for node in nodes[1:] for _, data in node["view"]) + nodes[0]["outcome"].share
    assert any(spelling in seen for spelling in spellings) == shows


@pytest.mark.parametrize(("fault", "predictable"), [(None, False), ("zero", True)])
def test_released_shares_do_not_follow_from_what_the_dealer_knows(clusters, fault, predictable):
    """Two attempts with the dealer's keys and all inputs the same must still release different shares."""
    cluster = clusters(2)

    def released():
        plan = cluster.plan(job("linear", features=FEATURES), [constant(1)] * 2)

        def task(home):
            same_keys = mock.patch("os.urandom", bytes) if home.path.name == "dealer" else contextlib.nullcontext()
            with same_keys, sabotage(fault):
                return work(home, plan).share[:-SALT_BYTES]

        return cluster.on_nodes(task)[0]

    first, second = released(), released()
    assert first
    assert (first == second) == predictable


def test_after_a_fault_only_that_fault_is_opened(clusters):
    table = constant(0).assign(a=np.arange(ROWS), b=np.arange(ROWS) ** 2)
    plan, nodes = record(clusters(2), "logistic", [table] * 2)
    opened = reconstruct(plan, [node["outcome"].share for node in nodes[:-1]])
    assert [name for name, value in opened.items() if value.any()] == [f"{FAULT}label"]
