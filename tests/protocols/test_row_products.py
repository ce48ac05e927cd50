"""Products over the rows of tall matrices, and the logistic waves, against numpy and scipy."""

import numpy as np
import pytest
from scipy import special
from support.cluster import secret

from mpc_service.contract.kinds.logistic import _PROBABILITY_ERROR
from parties.engine.private import Private
from parties.engine.ring import encode
from parties.tensor import OwnedRowStore, RowStore, SharedRowStore
from parties.tensor.context import SESSION

SIZE = 1024
PRECISION = 14


def rows_of(counts):
    """Columns whose squares add up to nearly SIZE, most of it in one row, as an outlier's do."""
    random = np.random.default_rng(0)
    rows = random.normal(size=(sum(counts), 5)) * 0.2
    rows[3] = 29
    return np.ldexp(encode(rows, PRECISION), -PRECISION)


def stored(kind, rows, counts):
    if kind == "shared":
        store = RowStore(*rows.shape, PRECISION)
        store.append(secret(rows, PRECISION))
        return SharedRowStore(store, SIZE)
    session = SESSION.get()
    own = dict(zip(session.topology.owner_ranks, np.split(rows, np.cumsum(counts)), strict=False)).get(session.rank)
    private = Private("rows", tuple(counts), rows.shape[1:], lambda run: encode(own[run], PRECISION))
    return OwnedRowStore(private, PRECISION, SIZE)


@pytest.mark.parametrize("kind", ["owned", "shared"])
@pytest.mark.parametrize(("whole_bits", "largest"), [(-2, 0.25), (22, 2e6)])
def test_moments_are_right_up_to_the_bound_on_the_weights(clusters, kind, whole_bits, largest):
    counts = [700, 0, 300]
    rows = rows_of(counts)
    random = np.random.default_rng(1)
    weights = np.round(random.random((1000, 2)) * 2**16) / 2**18
    weights[3] = largest
    values = random.uniform(-1, 1, (1000, 1))

    def program():
        return stored(kind, rows, counts).moments(secret(values, 40), secret(weights, 40), (whole_bits, 19))

    sums, grams = clusters(3).compute(program)
    blocks = np.split(np.arange(1000), np.cumsum(counts)[:-1]) if kind == "owned" else [np.arange(1000)]
    for block, own_sums, own_grams in zip(blocks, sums, grams, strict=True):
        np.testing.assert_allclose(own_sums, rows[block].T @ values[block] / SIZE, atol=1e-8)
        expected = np.einsum("ni,nk,nj->kij", rows[block], weights[block], rows[block]) / SIZE
        np.testing.assert_allclose(own_grams, expected, rtol=1e-12, atol=1e-11)


@pytest.mark.parametrize(("in_full", "tolerance"), [(False, 1e-5), (True, 1e-9)])
def test_each_owner_has_its_own_matrix(clusters, in_full, tolerance):
    counts = [600, 400]
    rows = rows_of(counts)
    matrices = np.random.default_rng(2).normal(size=(2, 5, 3)) * 1000
    found = clusters(2).compute(lambda: stored("owned", rows, counts).times(secret(matrices, 40), in_full))
    expected = np.concatenate([rows[:600] @ matrices[0], rows[600:] @ matrices[1]])
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance)


def test_the_sigmoid_its_derivative_and_the_softplus(clusters):
    points = np.concatenate([np.arange(-17, 17, 2.0**-7), [-4e6, -33, 48, 4e6]])
    sigmoid, derivative, softplus = clusters(2).compute(lambda: secret(points, 40).logistic())
    expected = special.expit(points)
    np.testing.assert_allclose(sigmoid, expected, rtol=0, atol=3e-7)
    np.testing.assert_allclose(derivative, expected * special.expit(-points), rtol=1e-5, atol=3e-7)
    np.testing.assert_allclose(softplus, np.logaddexp(0, points), rtol=0, atol=3e-7)
    assert derivative.min() == 0
    assert not derivative[np.abs(points) > 16].any()


def test_the_smallest_probabilities_are_off_by_no_more_than_large_jobs_warn_of(clusters):
    points = np.arange(-20, -8, 2.0**-10)
    sigmoid, _, _ = clusters(2).compute(lambda: secret(points, 40).logistic())
    mean_errors = (sigmoid - special.expit(points)).reshape(-1, 64).mean(1)
    assert _PROBABILITY_ERROR / 2 < np.abs(mean_errors).max() < _PROBABILITY_ERROR
