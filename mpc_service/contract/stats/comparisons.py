"""Tests and standardised differences between groups, from each group's summary alone.

They are the defaults of the tableone packages for R and Python, but that two groups' variances are never pooled in a
test. Each function gives None where its figure is undefined.
"""

import itertools

import numpy as np
from scipy import special

from mpc_service.contract.stats.tables import Floats
from mpc_service.contract.stats.values import GroupTest


def compare_means(rows: Floats, means: Floats, deviations: Floats) -> GroupTest | None:
    """Compare two groups by Welch's t-test, or more by a one-way analysis of variance."""
    if not deviations.any():
        return None
    if len(rows) == 2:
        squared_errors = deviations**2 / rows
        t = (means[0] - means[1]) / np.sqrt(squared_errors.sum())
        df = 1 / ((squared_errors / squared_errors.sum()) ** 2 / (rows - 1)).sum()
        return GroupTest(method="Welch's t-test", statistic=t, df=df, p=2 * special.stdtr(df, -abs(t)))
    df, denominator_df = len(rows) - 1, rows.sum() - len(rows)
    between = rows @ (means - np.average(means, weights=rows)) ** 2 / df
    within = (rows - 1) @ deviations**2 / denominator_df
    p = special.fdtrc(df, denominator_df, between / within)
    return GroupTest(method="one-way ANOVA", statistic=between / within, df=df, denominator_df=denominator_df, p=p)


def expected_counts(counts: Floats) -> Floats:
    """Give the counts that independence predicts for a table by group and level."""
    return np.asarray(np.outer(counts.sum(1), counts.sum(0)) / counts.sum())


def compare_counts(counts: Floats) -> GroupTest | None:
    """Apply Pearson's chi-square test to a table without an empty margin, with Yates's correction if it is 2 by 2."""
    df = (counts.shape[0] - 1) * (counts.shape[1] - 1)
    if not df:
        return None
    expected = expected_counts(counts)
    distances = np.abs(counts - expected)
    if df == 1:
        distances = np.maximum(distances - 0.5, 0)
    chi2 = (distances**2 / expected).sum()
    return GroupTest(method="chi-square test", statistic=chi2, df=df, p=special.chdtrc(df, chi2))


def difference_of_means(means: Floats, deviations: Floats) -> float | None:
    """Give the absolute difference of two means over the root of the mean variance, averaged over pairs of groups."""
    first, second = np.triu_indices(len(means), 1)
    scales = np.hypot(deviations[first], deviations[second]) / np.sqrt(2)
    return float(np.mean(np.abs(means[first] - means[second]) / scales)) if scales.all() else None


def difference_of_shares(counts: Floats) -> float | None:
    """Give the Mahalanobis distance of two groups' shares under their mean covariance, averaged over pairs of groups.

    With two levels that is the usual standardised difference of two proportions.
    """
    distances = []
    for first, second in itertools.combinations(counts / counts.sum(1, keepdims=True), 2):
        if not first @ second:  # They have no level in common, and so are infinitely far apart.
            return None
        covariance = (np.diag(first + second) - np.outer(first, first) - np.outer(second, second)) / 2
        difference = (first - second)[1:]
        distances.append(np.sqrt(difference @ np.linalg.pinv(covariance[1:, 1:], 1e-12) @ difference))
    return float(np.mean(distances))
