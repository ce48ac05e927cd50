"""The protocols that trees are made of, against the same work in the clear."""

import threading
from fractions import Fraction

import numpy as np
import pytest
from scipy import special
from support.cluster import secret
from support.sweeps import slow_except

from parties.engine import bits, logistic, search, tournament
from parties.engine.arithmetic import multiply, truncate
from parties.engine.bilinear import ELEMENTWISE
from parties.engine.concurrency import together
from parties.engine.inputs import share_known
from parties.engine.shared import Shared
from parties.learning.trees.steps import STEP_PRECISION, newton_steps
from parties.tensor import SecretTensor, from_words

pytestmark = pytest.mark.parametrize("parties", slow_except([2, 3], 2))


def reconstructed(cluster, program):
    """The sums of the parties' shares of what program(share) gives, where share(values) inputs whole numbers."""

    def at_node(session):
        return [own.share for own in program(lambda values: share_known(session, 0, np.asarray(values, np.int64)))]

    return [np.sum(shares, 0, shares[0].dtype) for shares in zip(*cluster.in_session(at_node)[:-1], strict=True)]


@pytest.mark.parametrize("count", [2, 11, 41, 1703])
def test_the_first_largest_ratio_wins(clusters, parties, count):
    """Small whole numbers give many ties, some in other terms, and the last line is at the edge of the range."""
    random = np.random.default_rng(count)
    numerators = random.integers(-3, 9, (4, count))
    denominators = random.integers(1, 5, (4, count))
    numerators[0] = np.arange(count)
    numerators[3] = random.integers(-(2**40), 2**40, count)
    denominators[3] = random.integers(1, 2**22, count)
    fields = [numerators, denominators, random.integers(2**63, size=(4, count))]

    flags, winners = reconstructed(clusters(parties), lambda share: tournament.largest_ratio(list(map(share, fields))))
    ratios = np.vectorize(Fraction)(numerators.astype(object), denominators.astype(object))
    best = ratios.argmax(1)
    np.testing.assert_array_equal(flags, np.eye(count)[best])
    np.testing.assert_array_equal(winners, np.array(fields)[:, range(4), best])


@pytest.mark.parametrize("count", [2, 32])
def test_a_search_flags_every_edge_that_a_value_reaches(clusters, parties, count):
    random = np.random.default_rng(count)
    edges = np.sort(random.integers(-5, 5, (3, count)) << 36, axis=1)
    values = (random.integers(-6, 6, (3, 200)) << 36) + random.integers(-1, 2, (3, 200))

    def program(share):
        shared = share(values)
        masked, mask, _ = search.passed_edges(shared, share(edges), 42)
        return [Shared.from_opening(shared.session, masked, mask)]

    (passed,) = reconstructed(clusters(parties), program)
    np.testing.assert_array_equal(passed, values >= edges.T[1:, :, None])


def test_each_row_is_read_at_its_groups_columns(clusters, parties):
    random = np.random.default_rng(0)
    matrix = random.integers(2, size=(101, 13))
    selectors = np.array([np.eye(13)[4], np.zeros(13), np.eye(13)[0] + np.eye(13)[12]], np.int64)
    members = np.eye(4, dtype=np.int64)[:3, random.integers(4, size=101)]

    def program(share):
        return [bits.BitColumns(share(matrix)).read(share(selectors), share(members), np.int32).value()]

    (read,) = reconstructed(clusters(parties), program)
    np.testing.assert_array_equal(read, (members * (selectors @ matrix.T)).sum(0) % 2)


def test_protocols_that_run_together_give_what_they_would_alone(clusters, parties):
    first, second = np.random.default_rng(0).integers(-1000, 1000, (2, 50))

    def program(share):
        left, right = share(first << 20), share(second)

        def cube():
            return multiply(multiply(right, right, ELEMENTWISE), right, ELEMENTWISE)

        def shortened():
            return truncate((truncate((left, 12))[0], 8))[0]

        cubed, short = together(left.session, cube, shortened)
        return cubed, multiply(cubed, short, ELEMENTWISE)

    np.testing.assert_array_equal(reconstructed(clusters(parties), program), [second**3, second**3 * first])


def test_an_error_in_one_protocol_ends_the_others(clusters, parties):
    def program(session):
        value = share_known(session, 0, np.zeros(8, np.int64))

        def failing():
            truncate((value, 1))
            raise OverflowError

        def endless():
            for _ in range(3):
                truncate((value, 1))

        if session.is_dealer:
            return together(session, lambda: truncate((value, 1)), endless) and []
        with pytest.raises(OverflowError):
            together(session, failing, endless)
        session.end_round()
        return [thread.name for thread in threading.enumerate() if thread.name.startswith("branch")]

    assert clusters(parties).in_session(program) == [[]] * (parties + 1)


def test_the_sigmoid_and_its_derivative(clusters, parties):
    values = np.concatenate([np.linspace(-20, 20, 4001), np.repeat([-2e6, 2e6, -4096, 4096, -15.5, 15.5], 50)])
    values = np.round(values * 2**20) / 2**20
    found = clusters(parties).compute(
        lambda: list(map(SecretTensor, logistic.sigmoid_and_derivative(secret(values).number)))
    )
    expected = special.expit(values)
    np.testing.assert_allclose(found, [expected, expected * (1 - expected)], atol=3e-6, rtol=0)


@pytest.mark.parametrize("is_classifier", [False, True])
def test_newtons_steps_keep_their_digits_in_nodes_of_any_size(clusters, parties, is_classifier):
    hessians = np.repeat(np.round(2.0 ** np.linspace(-14, 21.9, 60) * 2**20) / 2**20, 5)
    gradients = np.round(hessians * np.tile([0, 1e-3, -0.9, 0.7, -1000], 60).clip(-2e6 / hessians) * 2**20) / 2**20
    sums = np.pad([gradients, hessians], [(0, 0), (0, 1)])  # The last node is empty.

    found = clusters(parties).compute(
        lambda: from_words(newton_steps(secret(sums).number.ring, is_classifier), STEP_PRECISION)
    )
    expected = np.append(-gradients / hessians, 0)
    np.testing.assert_allclose(found, expected.clip(-64, 64) if is_classifier else expected, atol=2e-6, rtol=3e-7)
