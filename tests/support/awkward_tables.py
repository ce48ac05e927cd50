"""Seeded tables with all that makes a regression hard, and statsmodels' fit to each."""

import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd
import statsmodels.api as sm
from scipy.special import expit
from statsmodels.duration.hazard_regression import PHReg

from support.oracles import BINARY, NUMBER, job

KINDS = ["logistic", "logistic", "linear", "poisson", "cox", "multinomial", "logistic", "negative_binomial"]
TAILS = {
    "normal": lambda random, rows: random.normal(size=rows),
    "student": lambda random, rows: random.standard_t(2, rows),
    "log-normal": lambda random, rows: np.exp(random.uniform(1, 3) * random.normal(size=rows)),
    "rare level": lambda random, rows: (random.random(rows) < max(0.03, 20 / rows)) * 1.0,
}


class Drawn(NamedTuple):
    kind: str
    job: dict
    sites: list[pd.DataFrame]
    inputs: list[str]
    features: str  # What is awkward about it, in words.


def draw(seed):
    """Three sites, which may differ in size, location, scale and outcome. The last may have three rows."""
    random = np.random.default_rng(seed)
    kind = KINDS[seed % len(KINDS)]
    rows = int(random.choice([150, 400] if kind == "negative_binomial" else [150, 400, 1200]))
    tails = random.choice(list(TAILS), random.integers(2, 5)).tolist()
    columns = np.column_stack([TAILS[tail](random, rows) for tail in tails])
    features = list(tails)
    ends = [rows // 2, rows - 3]
    if random.random() >= 0.5:
        ends = sorted(random.integers(10, rows - 10, 2) + np.array([0, 5]))
    if random.random() < 0.5:
        features.append("shifted sites")
        columns[: ends[0], 0] = columns[: ends[0], 0] * 3 + 2

    # Effects are of the ranks' scale for logits. Rates and hazards follow a bounded function, as real ones do.
    signal = (columns if kind in ("logistic", "linear", "multinomial") else np.arcsinh(columns) * 0.6).T
    predictor = random.normal(0, 0.6, len(tails)) @ signal
    table = pd.DataFrame(columns).add_prefix("x")
    is_rare = random.random() < 0.3
    features += ["rare label"] * is_rare
    label, outcome = _outcome(kind, random, predictor - np.median(predictor) - 3 * is_rare, signal[0])

    if random.random() < 0.3:
        features.append("near-collinear")
        table["twin"] = table.x1 + table.x1.std() * 10.0 ** random.uniform(-3, -1) * random.normal(size=rows)
    if random.random() < 0.3:
        features.append("outlier")
        table.loc[random.integers(rows), "x0"] = random.choice([-1, 1]) * 10.0 ** random.uniform(1.5, 5)
    inputs = list(table)
    table = (table * 10.0 ** random.integers(-3, 4, len(inputs)) + random.choice([0, 100], len(inputs))).assign(
        **outcome
    )
    if random.random() < 0.3:
        features.append("sites split by label")
        table = table.sort_values("y", kind="stable")
    sites = [table[: ends[0]], table[ends[0] : ends[1]], table[ends[1] :]]
    declared = {name: {"type": "number"} for name in inputs}
    spec = job("logistic" if kind == "multinomial" else kind, label, features=declared)
    return Drawn(kind, spec, sites, inputs, ", ".join(features))


def _outcome(kind, random, predictor, first):
    rows = len(predictor)
    if kind == "linear":
        return NUMBER, {"y": predictor + random.standard_t(3, rows)}
    if kind == "logistic":
        return BINARY, {"y": (random.random(rows) < expit(predictor)) * 1}
    if kind == "multinomial":
        logits = np.column_stack([np.zeros(rows), predictor, 0.5 * first]) + random.gumbel(size=(rows, 3))
        return {"column": "y", "type": "category", "values": [0, 1, 2]}, {"y": logits.argmax(1)}
    if kind == "cox":
        times = random.exponential(np.exp(-predictor))
        ends = random.exponential(2, rows)
        outcome = {"t": np.ceil(np.minimum(times, ends) * 365), "y": (times < ends) * 1}
        return {"column": "t", "type": "survival", "event": "y"}, outcome
    rates = np.exp(predictor + 1.5)
    if kind == "negative_binomial":
        rates *= random.gamma(2, 0.5, rows)
    return NUMBER, {"y": random.poisson(rates)}


def pooled_estimates(drawn):
    """statsmodels' slopes and their standard errors, by class and input, or None if it does not converge.

    It gets the columns in orthonormal coordinates, and is then taken to a point where Newton's step is nothing.
    """
    table = pd.concat(drawn.sites)
    centred = (table[drawn.inputs] - table[drawn.inputs].mean()).to_numpy()
    if np.linalg.matrix_rank(centred / np.maximum(centred.std(0), 1e-300)) < len(drawn.inputs):
        return None
    back = np.linalg.inv(np.linalg.qr(centred)[1]) * np.sqrt(len(table))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            fit, places = _fit(drawn.kind, centred @ back, table)
            parameters = np.asarray(fit.params).T.reshape(-1)
            covariance = np.asarray(fit.cov_params())
            step = covariance @ np.ravel(fit.model.score(parameters)) if drawn.kind != "linear" else 0 * parameters
        except (np.linalg.LinAlgError, ValueError):
            return None
    if not (np.isfinite(covariance).all() and np.abs(step).max() < 1e-6 * max(1, np.abs(parameters).max())):
        return None
    values = np.array([back @ parameters[own] for own in places])
    variances = np.array([np.diag(back @ covariance[np.ix_(own, own)] @ back.T) for own in places])
    return (values, np.sqrt(variances)) if (variances > 0).all() else None


def _fit(kind, white, table):
    """The fit, and the places of each class's slopes among its parameters."""
    label = table.y.to_numpy()
    columns = white.shape[1]
    slopes = np.arange(1, 1 + columns)
    design = sm.add_constant(white)
    if kind == "linear":
        return sm.OLS(label, design).fit(), [slopes]
    if kind == "cox":
        return PHReg(table.t.to_numpy(), white, label, ties="breslow").fit(maxiter=50), [slopes - 1]
    if kind == "multinomial":
        return sm.MNLogit(label, design).fit(disp=0, maxiter=50), [slopes, slopes + 1 + columns]
    if kind == "logistic":
        return sm.Logit(label, design).fit(disp=0, maxiter=50), [slopes]
    # `GLM` clips tiny expected counts, and then gives those rows huge weights. This class has the exact Hessian.
    model = sm.Poisson(label, design)
    rough = model.fit(np.zeros(1 + columns), method="bfgs", disp=0, maxiter=500)
    poisson = model.fit(rough.params, disp=0, maxiter=50)
    if kind == "poisson":
        return poisson, [slopes]
    model = sm.NegativeBinomial(label, design)
    rough = model.fit(np.append(poisson.params, 0.5), disp=0, maxiter=500)
    return model.fit(rough.params, method="newton", disp=0, maxiter=50), [slopes]
