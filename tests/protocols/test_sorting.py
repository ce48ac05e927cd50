"""The radix sort and the runs of equal keys, against numpy, and what the sort opens."""

from unittest import mock

import numpy as np
import pytest
from support.cluster import secret

from parties.engine.randomness import Stream
from parties.engine.session import Session
from parties.tensor import Order, Runs, gaps_reach


@pytest.mark.parametrize(
    ("parties", "rows", "bits"), [(2, 1, [3]), (2, 500, [1]), (2, 300, [3, 19]), (3, 200, [41]), (3, 64, [2, 32])]
)
def test_the_sort_is_stable_and_can_be_undone(clusters, parties, rows, bits):
    random = np.random.default_rng(0)
    keys = [random.choice([0, 2**width - 1, *random.integers(2**width, size=20)], rows) for width in bits]
    values = np.column_stack([np.arange(rows), random.integers(-9, 9, rows)])

    def program():
        order = Order(*((secret(key, 0), width) for key, width in zip(keys, bits, strict=True)))
        ordered = order.sorted(secret(values))
        return ordered, order.unsorted(ordered)

    ordered, restored = clusters(parties).compute(program)
    np.testing.assert_array_equal(ordered, values[np.lexsort(keys[::-1])])
    np.testing.assert_array_equal(restored, values)


def test_sums_over_runs(clusters):
    random = np.random.default_rng(0)
    keys = np.sort(random.integers(40, size=60))
    values = random.integers(-9, 9, (60, 2)) / 4

    def program():
        flags = gaps_reach(secret(keys, 0), 6, [1, 2])
        runs = Runs(flags[0])
        totals = runs.totals(secret(values))
        return flags, totals, runs.spread(totals), runs.last(secret(keys[:, None]))

    flags, totals, spread, last = clusters(2).compute(program)
    distinct, starts, places = np.unique(keys, return_index=True, return_inverse=True)
    expected = np.add.reduceat(values, starts)
    np.testing.assert_array_equal(flags, np.diff(keys, append=99) >= [[1], [2]])
    np.testing.assert_array_equal(totals, np.pad(expected, [(0, 60 - len(distinct)), (0, 0)]))
    np.testing.assert_array_equal(spread, expected[places])
    np.testing.assert_array_equal(last[:, 0], np.pad(distinct, (0, 60 - len(distinct))))


@pytest.mark.parametrize("is_shuffled", [True, False])
def test_the_opened_orders_say_nothing_of_the_keys(clusters, is_shuffled):
    """Equal keys keep their order, so unshuffled destinations always rise. Uniform ones rise half the time."""

    def program(session):
        orders = []
        open_ = Session.open

        def noting(session, tag, shares, xor=False):
            values = open_(session, tag, shares, xor)
            orders.extend(values if tag == "order" else [])
            return values

        permutation = Stream.permutation if is_shuffled else lambda _, count: np.arange(count)
        with mock.patch.object(Session, "open", noting), mock.patch.object(Stream, "permutation", permutation):
            Order((secret(np.zeros(400), 0), 6))
        return np.array(orders)

    orders, *_ = clusters(2).in_session(program)
    assert orders.shape == (4, 400)
    assert (abs((np.diff(orders) > 0).mean() - 0.5) < 0.05) == is_shuffled
