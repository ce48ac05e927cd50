"""Jobs that between them make nearly every request of an owner, on one small table."""

import numpy as np
import pandas as pd

_RANDOM = np.random.default_rng(0)
_ROWS = 150
TABLE = pd.DataFrame(
    {
        "id": [f"p{row}" for row in range(_ROWS)],
        "x": _RANDOM.normal(size=_ROWS).round(3),
        "z": np.where(np.arange(_ROWS) % 9, _RANDOM.normal(size=_ROWS).round(3), np.nan),
        "w": _RANDOM.uniform(1, 2, _ROWS).round(2),
        "weeks": _RANDOM.integers(1, 60, _ROWS),
        "family": np.arange(_ROWS) // 3,
        "treated": _RANDOM.integers(2, size=_ROWS),
        "y": _RANDOM.integers(2, size=_ROWS),
    }
)
_STATISTICS = {
    "together": {"kind": "correlation", "column": ["x", "z"]},
    "mean": {"kind": "mean", "column": "x", "by": "treated"},
    "middle": {"kind": "quantiles", "column": "x"},
}


def _job(kind, formula, model=None, **data):
    return {"formula": formula, "model": {"kind": kind, **(model or {})}, "data": data}


JOBS = {
    "logistic": _job("logistic", "y ~ x"),
    "groups": _job("logistic", "y ~ x + z", group="family", weights="w", holdout=0.2),
    "folds": _job("linear", "w ~ x + z", folds="party"),
    "imputation": _job("linear", "w ~ x + z", incomplete="multiple", imputations=3),
    "propensity": _job("linear", "w ~ treated", weights={"propensity": "treated ~ x"}),
    "sites": _job("cox", "Surv(weeks, y) ~ x", {"heterogeneity": "x"}),
    "counts": _job("poisson", "weeks ~ x + offset(w)"),
    "network": _job("mlp", "y ~ x * z") | {"training": {"epochs": 1}},
    "statistics": {"task": "statistics", "statistics": _STATISTICS, "data": {}},
    "linked": _job("linear", "weeks ~ x + z", split="columns", id="id", weights="w", group="family"),
}


def tables_for(name):
    """The tables of three owners."""
    if name == "linked":
        return [TABLE[["id", *columns]] for columns in (["x", "w", "family"], ["z"], ["weeks"])]
    return [TABLE[start : start + _ROWS // 3] for start in range(0, _ROWS, _ROWS // 3)]
