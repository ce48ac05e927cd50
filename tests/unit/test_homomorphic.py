"""Inner products under encryption are exact, and a decrypted answer holds nothing else."""

import numpy as np
import pytest
from scipy import stats

from mpc_service.common import homomorphic
from mpc_service.common.homomorphic import PLAIN_BITS, Caller, Holder
from mpc_service.contract.plan.endpoint import ENCRYPTED_SCORE_BITS

_RANDOM = np.random.default_rng(0)
_LAST_MODULUS = homomorphic._context().last_context_data().parms().coeff_modulus()[0].value()


def answer_of(caller, weights, vectors):
    holder = Holder(weights)
    return holder.multiply(holder.read(caller.encrypt(vectors), len(vectors)))


@pytest.mark.parametrize(("width", "outputs"), [(1, 1), (386, 10), (3000, 5), (8192, 2)])
def test_the_products_are_exact(width, outputs):
    weights = _RANDOM.integers(-(2**16), 2**16, (outputs, width))
    vectors = _RANDOM.integers(-(2**18), 2**18, (2, width)) * [[1], [0]]
    weights[-1, 1:] = 0
    caller = Caller(width, outputs)
    assert (caller.decrypt(answer_of(caller, weights, vectors)) == vectors @ weights.T).all()


def test_the_largest_scores_and_a_model_of_zeros_are_exact():
    caller, vector = Caller(2, 2), np.full((1, 2), 2**24)
    for weight in (2 ** (ENCRYPTED_SCORE_BITS - 25), 0):
        weights = np.array([[weight, weight], [-weight, -weight]])
        assert (caller.decrypt(answer_of(caller, weights, vector)) == vector @ weights.T).all()


def test_a_head_of_384_by_10_takes_at_most_500_kb():
    caller, holder = Caller(386, 10), Holder(np.ones((10, 386), np.int64))
    query = caller.encrypt(np.ones((1, 386), np.int64))
    assert len(query) + len(holder.multiply(holder.read(query, 1))) < 499_000  # The rest is for its envelope.


def test_the_other_slots_say_nothing_of_the_weights():
    """For this vector, the product's polynomial has each weight in a slot of its own."""
    caller, weights = Caller(400, 3), _RANDOM.integers(1, 1000, (3, 400))
    holder = Holder(weights)
    query = holder.read(caller.encrypt(np.eye(1, 400, dtype=np.int64)), 1)
    answer = holder.multiply(query)
    assert len(answer) == 8 * (8192 + 3)  # The second polynomial, and only three coefficients of the first.
    slots = caller.coefficients(caller.ciphertexts(answer)[0][0])
    assert (slots[[399, 799, 1199]] == weights[:, 0]).all()
    assert stats.kstest(np.delete(slots, [399, 799, 1199]) / 2**PLAIN_BITS + 0.5, "uniform").pvalue > 1e-6


def test_the_second_polynomial_is_new_each_time():
    """Were it the caller's own times the weights, the caller could divide."""
    caller, holder = Caller(4, 1), Holder(np.array([[1, 2, 3, 4]]))
    query = caller.encrypt(np.ones((1, 4), np.int64))
    first, second = (np.frombuffer(holder.multiply(holder.read(query, 1)), "<i8")[:8192] for _ in range(2))
    assert stats.kstest((first - second) % _LAST_MODULUS / _LAST_MODULUS, "uniform").pvalue > 1e-6


def noise_of(weight):
    """The noise in 2,048 scores of zero. The caller gets it whole, by decrypting with 2^20 times each ciphertext."""
    caller, weights = Caller(4, 2048), np.zeros((2048, 4), np.int64)
    weights[:, 1:] = _RANDOM.integers(-weight, weight + 1, (2048, 3))
    weights[0, 1] = 1
    answer = np.frombuffer(answer_of(caller, weights, np.eye(1, 4, dtype=np.int64)), "<i8").astype(object)
    assert not caller.decrypt(answer.astype("<i8").tobytes()).any()
    magnified = (answer * 2**20 % _LAST_MODULUS).astype("<i8")
    return caller.decrypt(magnified.tobytes())[0] / 2**20 * _LAST_MODULUS / 2**PLAIN_BITS


def test_the_noise_is_that_of_rounding_whatever_the_weights():
    small, large = noise_of(0), noise_of(2**46)
    rounding = np.sqrt((1 + 8192 * 2 / 3) / 12)  # Of each coefficient, times a ternary key.
    for noise in (small, large):
        assert noise.std() == pytest.approx(rounding, rel=0.1)
    assert stats.ks_2samp(small.round(), large.round()).pvalue > 1e-6
