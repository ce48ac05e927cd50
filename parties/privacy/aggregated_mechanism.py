"""Adds a release's noise to a sum across owners. Each node adds its part to its own words, before they leave it."""

import numpy as np

from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.privacy.coalitions import noise_parts
from mpc_service.contract.privacy.mechanisms import releases_of
from parties.engine.aggregation import SecureSum
from parties.engine.ring import Array, Ring
from parties.privacy.noise import NoiseSource


class AggregatedMechanism:
    """The discrete Gaussian or discrete Laplace mechanism of one of a plan's releases, on secure aggregation."""

    def __init__(self, plan: Plan, name: str, sums: SecureSum) -> None:
        self.release = releases_of(plan)[name]
        self._noise = NoiseSource(self.release, noise_parts(plan)[sums.member])
        self._sums = sums

    def sample(self, units: int) -> Array:
        """Poisson-sample this owner's privacy units for the next sum."""
        return self._noise.sample(units)

    def noised(self, own: Ring, precision: int) -> Ring:
        """Add this node's part of the noise to its own words, which uses up one of the charged releases.

        The words may leave only in a secure sum, since one part alone hides too little.
        """
        self._noise.use_up()
        return own + self._noise.draw(own.shape, precision)

    def opened(self, own: Ring, precision: int) -> Array:
        """Reveal the noisy sum of all nodes' words to the owners and the holders. An outside dealer gets zeros.

        Cost: rounds=1, total=8*n*(pairs+1)
        """
        return np.asarray(self._sums.opened(self.noised(own, precision)) * 2.0**-precision)
