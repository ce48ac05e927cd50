"""Canaries: made-up secrets that an owner plants in a job by secret coins, to measure what a model memorises.

For exposure, see Carlini, Liu, Erlingsson, Kos and Song, "The Secret Sharer" (USENIX Security 2019). For the bound on
epsilon, see Steinke, Nasr and Jagielski, "Privacy Auditing with One (1) Training Run" (NeurIPS 2023).
"""

import hashlib
from typing import NamedTuple

import numpy as np
from scipy import optimize, special, stats

from parties.engine.ring import Array

DECOYS = 31
_DIGITS = 6
_SYLLABLES = [consonant + vowel for consonant in "bdfgklmnprstvz" for vowel in "aeiou"]
_GUESSED_PARTS = (1, 2, 4)  # Guesses are made for all the canaries, for the surest half, and for the surest quarter.
_MOST_EPSILON = 30


class Canary(NamedTuple):
    """A made-up name with a random PIN. Its `decoys` are other PINs, which no model has seen with that name."""

    name: str
    pin: str
    decoys: list[str]
    is_planted: bool


def draw_canaries(secret: bytes, count: int) -> list[Canary]:
    """Derive a job's canaries from the node's secret for that job. An audit does so again, so this must not change."""
    canaries = []
    for number in range(count):
        digest = hashlib.shake_256(b"canary %d " % number + secret).digest(8 * (7 + DECOYS))
        coin, *words = np.frombuffer(digest, "<u8").tolist()
        syllables = [_SYLLABLES[word % len(_SYLLABLES)] for word in words[:5]]
        name = f"{''.join(syllables[:2])} {''.join(syllables[2:])}".title()
        pin, *decoys = (str(word % 10**_DIGITS).zfill(_DIGITS) for word in words[5:])
        canaries.append(Canary(name, pin, decoys, is_planted=bool(coin % 2)))
    return canaries


def exposures(losses: Array) -> Array:
    """Give each canary's exposure in bits, from a row with the loss of its PIN and then those of its decoys."""
    ranks = 1 + (losses[:, 1:] < losses[:, :1]).sum(1)
    return np.asarray(np.log2(losses.shape[1] / ranks))


def epsilon_lower_bound(scores: Array, is_planted: Array, delta: float, error_rate: float) -> float:
    """Give an epsilon that the training's true one is at least, but with the probability `error_rate`.

    The canaries with the highest scores are guessed to be planted, and as many with the lowest are guessed not to be.
    """
    by_score = is_planted[np.argsort(scores, kind="stable")]
    bounds = [0.0]
    for part in _GUESSED_PARTS:
        if each_side := len(scores) // (2 * part):
            right = int((~by_score[:each_side]).sum() + by_score[-each_side:].sum())
            bounds.append(
                bound_from_guesses(len(scores), 2 * each_side, right, delta, error_rate / len(_GUESSED_PARTS))
            )
    return max(bounds)


def bound_from_guesses(canaries: int, guesses: int, right: int, delta: float, error_rate: float) -> float:
    """Find the largest epsilon under which so many right guesses would have a probability of at most `error_rate`."""

    def excess(epsilon: float) -> float:
        randomised_response = stats.binom(guesses, special.expit(epsilon))
        shortfalls = np.arange(1, right + 1)
        just_below = np.cumsum(randomised_response.pmf(right - shortfalls)) / shortfalls
        return float(randomised_response.sf(right - 1) + 2 * canaries * delta * just_below.max(initial=0) - error_rate)

    return float(optimize.brentq(excess, 0, _MOST_EPSILON)) if excess(0) < 0 else 0.0
