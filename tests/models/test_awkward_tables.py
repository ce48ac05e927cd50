"""A seeded property: on any table, a regression is within the bound of statsmodels' or says why it is not.

MPC_TEST_TABLES=500 runs that many tables, and with `-s` prints each outcome and how many were refused.
"""

import os
from collections import Counter

import numpy as np
import pytest
from support.awkward_tables import draw, pooled_estimates

from mpc_service.contract.errors import ServiceError

TABLES = int(os.environ.get("MPC_TEST_TABLES", "16"))
REASONS = ("outliers in", "did not converge", "too nearly singular", "too little of the declared range", "No training")


def outcome_of(cluster, seed):
    """One word for how the fit to a table ended. A fit that is silently off fails."""
    drawn = draw(seed)
    expected = pooled_estimates(drawn)
    try:
        result, _ = cluster.train(drawn.job, drawn.sites)
    except ServiceError as error:
        assert expected is None or any(reason in str(error) for reason in REASONS), (seed, str(error))
        print(seed, drawn.kind, drawn.features, error)
        return "no estimate" if expected is None else "refused"
    model = result.model
    if expected is None:
        return "no estimate"

    tables = list(model.classes.values()) if model.classes else [model]
    is_explained = np.isin(drawn.inputs, model.separated + model.redundant)
    values = np.array([[table.coefficients[name] for name in drawn.inputs] for table in tables])
    errors = np.array([[table.standard_errors[name] for name in drawn.inputs] for table in tables], float)
    gaps = np.abs(values - expected[0]) / expected[1]
    ratios = np.abs(errors / expected[1] - 1)
    steps = cluster.outcomes[0].usage.steps
    print(seed, drawn.kind, drawn.features, steps, f"{gaps.max():.1e} {ratios.max():.1e}", model.separated)
    if is_explained.any() or any("lowest that can be estimated" in warning for warning in result.warnings):
        return "refused"
    assert gaps.max() < 0.05, (seed, drawn.features)
    assert ratios.max() < 0.02, (seed, drawn.features)
    return "within the bound"


@pytest.mark.parametrize("seed", [0, 3])
def test_an_awkward_table_is_fitted(clusters, seed):
    assert outcome_of(clusters(3), seed) == "within the bound"


@pytest.mark.slow
def test_a_negative_binomial_fit_whose_steps_fall_short_is_not_released(clusters):
    """One far row slows the passes down, so that the last step is small though the estimates are 0.056 errors off."""
    assert outcome_of(clusters(3), 311) == "refused"


@pytest.mark.slow
def test_an_outlier_below_a_flags_two_values_is_not_taken_for_separation(clusters):
    assert outcome_of(clusters(3), 382) == "within the bound"


@pytest.mark.slow
@pytest.mark.timeout(25 * TABLES)
def test_few_awkward_tables_are_refused_and_none_is_silently_off(clusters):
    outcomes = Counter(outcome_of(clusters(3), seed) for seed in range(TABLES))
    print(dict(outcomes))
    assert outcomes["refused"] <= 0.02 * (outcomes["refused"] + outcomes["within the bound"])
