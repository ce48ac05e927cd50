"""The one way in which a node samples units and draws noise. It does no more than its release was charged for.

The noise is distributed: each node draws the part of the variance that `contract.privacy.coalitions` gives it.

This is our own variant of Kairouz, Liu and Steinke, "The Distributed Discrete Gaussian Mechanism for Federated Learning
with Secure Aggregation" (ICML 2021). It does not rest on their analysis.
"""

import math
import os
from fractions import Fraction
from random import SystemRandom

import numpy as np

from mpc_service.contract.privacy.accounting import Release
from parties.engine.randomness import KEY_BYTES, Stream
from parties.engine.ring import Array, Ring, Shape
from parties.privacy.sampling import discrete_gaussian, laplace_part

WHOLE = Fraction(1)
_WIDENING = 8  # Units. A discrete Gaussian this much wider is a continuous one, randomly rounded.


class NoiseSource:
    """This node's part of the discrete Gaussian or discrete Laplace noise of one charged release."""

    def __init__(self, release: Release, part: Fraction) -> None:
        """Draw a key for sampling and noise, which no other node learns.

        Cost: rounds=0
        """
        self.release = release
        self._part = part
        self._left = Fraction(release.times)
        self._stream = Stream(os.urandom(KEY_BYTES))

    def sample(self, units: int) -> Array:
        """Poisson-sample the privacy units: return whether each is in the next sum, at the release's rate."""
        uniform = self._stream.draw((units,)) & (2**53 - 1)
        return np.asarray(uniform < math.floor(self.release.rate * 2**53))

    def use_up(self, covers: Fraction = WHOLE) -> None:
        """Count one of the charged releases as made. Sums over distinct rows may each cover a fraction of one."""
        self._left -= covers
        if self._left < 0:
            raise RuntimeError("more would be released than was charged for")

    def draw(self, shape: Shape, precision: int) -> Ring:
        """Draw this node's part of the noise for sums with that many fractional bits, with its scale rounded up."""
        if not self._part:
            return np.zeros(shape, np.int64)
        scale = math.ldexp(self.release.scale, precision)
        count = math.prod(shape)
        if self.release.kind == "laplace":
            return laplace_part(SystemRandom(), math.ceil(scale), self._part, count).reshape(shape)
        sigma = math.ceil(scale * math.sqrt(self._part) * (1 + 1e-12)) + _WIDENING
        return discrete_gaussian(self._stream, sigma, count).reshape(shape)
