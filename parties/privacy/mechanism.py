"""Adds a release's noise to a secret sum. Each holder adds its part to its own share, and the dealer deals its part."""

from collections.abc import Mapping
from fractions import Fraction
from typing import Self

import numpy as np

from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.privacy.accounting import Release
from mpc_service.contract.privacy.coalitions import noise_parts
from mpc_service.contract.privacy.mechanisms import releases_of
from parties.engine.ring import Array, Ring, blank
from parties.engine.shared import Shared
from parties.privacy.noise import WHOLE, NoiseSource
from parties.tensor import SecretTensor, opened_to_core
from parties.tensor.context import SESSION


class Mechanism:
    """The discrete Gaussian or discrete Laplace mechanism of one charged release, on shares."""

    def __init__(self, release: Release, parts: Mapping[str, Fraction]) -> None:
        """Take this node's part of the variance from `parts`, which has one for each member of the job.

        Cost: rounds=0
        """
        self.release = release
        self._noise = NoiseSource(release, parts[SESSION.get().member])

    @classmethod
    def of(cls, plan: Plan, name: str) -> Self:
        """Make the mechanism of one of the plan's releases."""
        return cls(releases_of(plan)[name], noise_parts(plan))

    def noised(self, total: SecretTensor, covers: Fraction = WHOLE) -> SecretTensor:
        """Add noise to a secret sum at the sum's own scale, so before any truncation.

        A call uses up one of the charged releases. Sums over distinct rows may each cover a fraction of one.

        Cost: rounds=0, dealt=8*n
        """
        self._noise.use_up(covers)
        number = total.number
        session = number.ring.session

        def draw() -> Ring:
            return self._noise.draw(number.shape, number.scale - number.exponent)

        dealt = session.deal(draw, number.shape)
        noise = Shared(session, blank(number.shape) if session.is_dealer else dealt + draw())
        return SecretTensor(number.with_ring(number.ring + noise))

    def opened(self, total: SecretTensor) -> Array:
        """Add noise to a secret sum and reveal it to the holders, and to a dealer that is an owner. Another gets zeros.

        Cost: rounds=1, opened=8*n, dealt=8*n
        """
        noisy = self.noised(total)
        return np.asarray(opened_to_core("noisy", noisy) * 2.0 ** (noisy.number.exponent - noisy.number.scale))
