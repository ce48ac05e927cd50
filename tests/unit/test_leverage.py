"""Which of its rows an owner submits to the check of leverage."""

import numpy as np
import pandas as pd
import pytest
from support.disclosure import (
    leverages,
)

from parties.learning.local.derived import most_leveraged
from parties.learning.local.local_factor import FactoredColumns, LocalFactor


@pytest.mark.parametrize("seed", range(20))
def test_an_owner_submits_every_row_whose_pooled_leverage_is_high(seed):
    """Whatever the other sites hold, and whatever mean fills the gaps."""
    chance = np.random.default_rng(seed)
    own = chance.standard_cauchy((300, 4)) ** 3 * 10.0 ** chance.integers(-3, 3, 4)
    own[chance.random(own.shape) < 0.01 * (seed % 3)] = np.nan
    pooled = pd.DataFrame(np.vstack([own, chance.normal(size=(50, 4))])).assign(y=0)
    high = np.flatnonzero(leverages(pooled, [0, 1, 2, 3])[:300] > 0.9)
    rows = np.column_stack([own, np.arange(300)])
    owner = type("Rows", (), {"encoded": lambda _, part, index: rows[index]})()
    columns = FactoredColumns([0, 1, 2, 3], [0, 1, 2, 3])
    local = LocalFactor(owner, "training", 300, columns, 6)
    assert len(high)
    assert set(high) <= set(most_leveraged(owner, local, 10, 6)[:, -1])
