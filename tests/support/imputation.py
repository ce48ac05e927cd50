"""Rubin's rules in the clear, and simulated tables with gaps."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special, stats

from parties.data.chained_equations import ChainedEquations

TRUTH = {"x": 0.7, "sex": 0.8, "z": -0.5, "ward=b": 0.5, "ward=c": -0.6}


class Pooled(NamedTuple):
    estimates: np.ndarray
    within: np.ndarray
    between: np.ndarray  # Times 1 + 1/m.
    errors: np.ndarray
    degrees_of_freedom: np.ndarray
    margins: np.ndarray  # Of 95% intervals.


def rubin(estimates, covariances, complete):
    """`complete` are the degrees of freedom without gaps."""
    count = len(estimates)
    within = np.mean(covariances, 0)
    between = np.atleast_2d(np.cov(np.transpose(estimates))) * (1 + 1 / count)
    variances = np.diag(within + between)
    share = np.diag(between) / variances
    old = (count - 1) / share**2
    observed = (complete + 1) / (complete + 3) * complete * (1 - share)
    degrees_of_freedom = old * observed / (old + observed)
    margins = stats.t.ppf(0.975, degrees_of_freedom) * np.sqrt(variances)
    return Pooled(np.mean(estimates, 0), within, between, np.sqrt(variances), degrees_of_freedom, margins)


def with_gaps(rows, seed, is_binary=True):
    """A table whose skewed number, 0/1 column and category are missing at random, given the label and z."""
    random = np.random.default_rng(seed)
    z = random.normal(size=rows)
    x = 0.5 * z + random.gamma(4, 0.5, rows) - 2
    sex = 1.0 * (0.5 * x + random.logistic(size=rows) > 0)
    ward = np.array(list("abc"))[np.digitize(0.5 * z + random.logistic(size=rows), [-0.7, 0.7])]
    table = pd.DataFrame({"x": x.round(3), "sex": sex, "z": z.round(3), "ward": ward})
    signal = inputs_of(table) @ pd.Series(TRUTH) - 0.4
    table["y"] = 1 * (signal + random.logistic(size=rows) > 0) if is_binary else signal + 2 * random.normal(size=rows)
    high = 1 * (table.y > table.y.mean())
    for column, logits in {"x": z * (2 * high - 1) - 1, "sex": 1.5 * high - 1.7, "ward": high - z - 2}.items():
        table[column] = table[column].mask(random.random(rows) < special.expit(logits))
    return table


def inputs_of(table):
    """The model's inputs, with NaN in both indicators where the ward is missing."""
    levels = {f"ward={level}": (1.0 * (table.ward == level)).mask(table.ward.isna()) for level in "bc"}
    return table[["x", "sex", "z"]].assign(**levels)


def completed_tables(sites, count, seed):
    """Yield the pooled inputs and label of each imputation, with each site imputing by itself."""
    equations = [ChainedEquations(inputs_of(site).assign(y=site.y).to_numpy(float)) for site in sites]
    random = np.random.default_rng(seed)
    for _ in range(count):
        values = np.concatenate([own.completed(int(random.integers(2**62))) for own in equations])
        yield values[:, :-1], values[:, -1]
