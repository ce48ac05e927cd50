"""Canaries, their exposure, and the lower bound on epsilon that guesses about them give."""

import numpy as np
import pytest
from scipy.special import expit

from mpc_service.common.home import Home
from parties.node.planting import canaries_of, plant
from parties.privacy.canaries import bound_from_guesses, draw_canaries, epsilon_lower_bound, exposures


def test_the_coins_are_fair_and_follow_from_the_secret_alone():
    drawn = draw_canaries(b"one", 1000)
    assert 450 < sum(canary.is_planted for canary in drawn) < 550
    assert len({canary.name for canary in drawn}) == 1000
    assert drawn[:5] == draw_canaries(b"one", 5) != draw_canaries(b"other", 5)
    assert drawn[0][:2] == ("Bede Danipu", "580165")  # An audit of an earlier job needs the very same.


def test_a_job_keeps_the_number_of_canaries_that_it_started_with(tmp_path):
    home = Home(tmp_path)
    assert canaries_of(home, "job-1", b"secret") == []
    assert plant(home, "job-1", b"secret", 7) == plant(home, "job-1", b"secret", 99) == draw_canaries(b"secret", 7)


def test_exposure_runs_from_zero_to_the_bits_of_the_candidates():
    assert exposures(np.array([[1, 2, 3, 4], [3, 2, 4, 5], [9, 2, 3, 4]])).tolist() == [2, 1, 0]


def test_perfect_guesses_give_the_bound_of_randomised_response():
    assert expit(bound_from_guesses(62, 62, 62, 0, 0.05)) ** 62 == pytest.approx(0.05)
    assert bound_from_guesses(61, 61, 61, 0, 0.05) < 3 < bound_from_guesses(62, 62, 62, 0, 0.05)
    assert bound_from_guesses(62, 62, 62, 1e-4, 0.05) < 3
    assert bound_from_guesses(100, 100, 50, 0, 0.05) == bound_from_guesses(100, 100, 0, 0, 0.05) == 0


def test_the_bound_is_near_the_true_epsilon_and_rarely_above_it():
    """Randomised response is the most that a mechanism of this epsilon can tell."""
    random = np.random.default_rng(0)
    bounds = []
    for _ in range(100):
        is_planted = random.random(400) < 0.5
        answers = is_planted ^ (random.random(400) > expit(1))
        bounds.append(epsilon_lower_bound(answers + random.random(400) / 10, is_planted, 0, 0.05))
    assert np.mean(np.array(bounds) > 1) <= 0.05 and np.median(bounds) > 0.6
