"""Chi-square statistics from a covariance on shares, where that is nearly singular, singular or wide."""

import numpy as np
import pytest
from support.cluster import secret

from mpc_service.contract.models.hypotheses import WALD_UNIT
from parties.learning.glm.covariance import covariance_along
from parties.learning.glm.wald import chi_square_roots


def test_nearly_collinear_and_wide_blocks_keep_their_digits_and_a_singular_one_is_flagged(clusters):
    random = np.random.default_rng(0)
    directions = random.normal(size=(68, 90))
    directions[1] = directions[0] + 1e-3 * directions[1]
    directions[3] = directions[2]
    directions[5] = 0
    directions *= np.exp(random.uniform(-3, 3, (68, 1)))
    values = directions @ random.normal(size=90)
    kept = directions.any(1)
    blocks = [[0, 1], [2, 3], [4, 5, 6], list(range(7, 68))]

    def program():
        middle = secret(np.eye(90) * 2.0**-14, 40)  # The size of an inverse Hessian as the nodes hold it.
        covariance = covariance_along(secret(directions, 40), middle, secret(128, 40))
        return chi_square_roots(secret(values, 40), covariance, secret(kept, 0), blocks)

    roots, is_resolved = clusters(2).compute(program)
    assert list(is_resolved) == [1, 0, 1, 1]
    assert roots[1] == 0
    for place in (0, 2, 3):
        own = [column for column in blocks[place] if kept[column]]
        expected = values[own] @ np.linalg.solve(directions[own] @ directions[own].T, values[own])
        assert roots[place] ** 2 * WALD_UNIT == pytest.approx(expected, rel=0.005)
