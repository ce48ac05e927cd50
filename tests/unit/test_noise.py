"""The accountant and the samplers against independent ones."""

import os
from fractions import Fraction
from random import Random
from unittest import mock

import numpy as np
import opendp.prelude as dp
import pytest
from scipy import stats
from support.sweeps import slow_except

from mpc_service.contract.privacy.accounting import Release, epsilon_of
from parties.engine.randomness import Stream
from parties.privacy import sampling
from parties.privacy.noise import WHOLE, NoiseSource

dp.enable_features("contrib")
WHOLE_NUMBERS = dp.vector_domain(dp.atom_domain(T="i64"))
UNLIKELY = 1e-6


@pytest.mark.parametrize(
    ("sigma", "rate", "steps", "delta", "epsilon"),
    [
        (1, 1, 1, 1e-5, 4.3772),
        (20, 1, 100, 1e-5, 1.9931),
        (1, 0.01, 1000, 1e-5, 1.8282),
        (2, 0.05, 500, 1e-5, 2.5320),
        (4, 0.1, 200, 1e-6, 1.6243),
    ],
)
@pytest.mark.filterwarnings("ignore:divide by zero", "ignore:Optimal order")
def test_the_accountant_gives_the_known_values_and_those_of_opacus(sigma, rate, steps, delta, epsilon):
    from opacus.accountants import PRVAccountant

    ours = epsilon_of((Release("gaussian", sigma, times=steps, rate=rate),), delta)
    assert ours == pytest.approx(epsilon, abs=5e-4)
    theirs = PRVAccountant()
    theirs.history = [(sigma, rate, steps)]
    # Opacus gives its upper bound, which lies one error above its estimate.
    assert -1e-3 < theirs.get_epsilon(delta, eps_error=0.01) - ours < 0.021


@pytest.mark.slow
def test_a_person_at_two_parties_costs_more():
    steps = Release("gaussian", 1, times=1000, rate=0.01, sites=2)
    assert epsilon_of((steps,), 1e-5) == pytest.approx(3.98, abs=0.01)
    assert epsilon_of((Release("laplace", 4, sites=2), Release("laplace", 2)), 0) == 1


@pytest.mark.parametrize("scale", slow_except([1, 3, 1000, 2**45 + 12345], 1000))
def test_the_samplers_match_those_of_opendp(scale):
    count, random = 10_000, Random(0)
    gaussian = dp.m.make_gaussian(WHOLE_NUMBERS, dp.l2_distance(T="i64"), float(scale))([0] * count)
    laplace = dp.m.make_laplace(WHOLE_NUMBERS, dp.l1_distance(T="i64"), float(scale))([0] * count)
    parts = [Fraction(1, 5), Fraction(4, 5)]
    for ours, theirs in [
        (sampling.discrete_gaussian(Stream(bytes(16)), scale, 10 * count), gaussian),
        (sum(sampling.laplace_part(random, scale, part, count) for part in parts), laplace),
    ]:
        assert ours.dtype == np.int64
        assert stats.ks_2samp(ours, theirs).pvalue > UNLIKELY
        assert stats.ks_2samp(ours * 1.25, theirs).pvalue < UNLIKELY
        assert scale < 1000 or stats.chisquare(np.bincount(ours & 63)).pvalue > UNLIKELY


@pytest.mark.parametrize("sigma", [2, 100])
def test_each_integer_has_its_chance(sigma):
    draws = sampling.discrete_gaussian(Stream(bytes(16)), sigma, 4_000_000)
    values = np.arange(-13 * sigma, 13 * sigma + 1)
    density = np.exp(-0.5 * (values / sigma) ** 2)
    expected = np.bincount(values.clip(-4 * sigma, 4 * sigma) + 4 * sigma, density / density.sum() * len(draws))
    assert stats.chisquare(np.bincount(draws.clip(-4 * sigma, 4 * sigma) + 4 * sigma), expected).pvalue > 1e-3


def test_the_exact_coin_decides_as_the_quick_one_does():
    quick = sampling.discrete_gaussian(Stream(bytes(16)), 2**40, 2000)
    with mock.patch.object(sampling, "_DOUBT", 2.0):
        assert (sampling.discrete_gaussian(Stream(bytes(16)), 2**40, 2000)[:1500] == quick[:1500]).all()


def test_the_sampler_draws_what_its_event_says():
    with mock.patch.object(os, "urandom", bytes):
        source = NoiseSource(Release("gaussian", 1, times=2000, rate=0.04), WHOLE)
    batches = np.array([source.sample(500) for _ in range(2000)])
    for counts, tries in ((batches.sum(1), 500), (batches.sum(0), 2000)):  # Shuffling would fix both.
        assert counts.mean() == pytest.approx(tries * 0.04, rel=0.02)
        assert counts.var() == pytest.approx(tries * 0.04 * 0.96, rel=0.2)


def test_one_charge_does_not_cover_two_releases():
    source = NoiseSource(Release("gaussian", 1), WHOLE)
    source.use_up()
    with pytest.raises(RuntimeError, match="more would be released"):
        source.use_up()
