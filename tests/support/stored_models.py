"""A small job for each kind of model, and rows to train and to score them on."""

import numpy as np
import pandas as pd

from support.oracles import BINARY, job, private

FEATURES = {"a": {"type": "number", "range": [-1e5, 1e5]}, "ward": {"type": "category", "values": ["x", "y"]}}
CLASSES = {"column": "kind", "type": "category", "values": ["=low", "mid", "top"]}
COUNT = {"column": "count", "type": "number", "range": [0, 500]}
SURVIVAL = {"column": "count", "type": "survival", "event": "y", "range": [0, 40], "step": 1}
DESCENT = {"epochs": 3, "batch_size": 100, "learning_rate": 0.5}
KINDS = {
    "linear": job("linear", COUNT, interactions=[["a", "ward"]]),
    "logistic": job("logistic", BINARY, training={"iterations": 6}),
    "multinomial": job("logistic", CLASSES, training={"iterations": 7}),
    "poisson": job("poisson", COUNT, training={"iterations": 6}, exposure={"column": "days", "range": [1, 5]}),
    "cox": job("cox", SURVIVAL, training={"iterations": 7}),
    "mlp": job("mlp", CLASSES, {"hidden": [6], "activation": "tanh", "dropout": 0.2}, DESCENT),
    "trees": job("trees", CLASSES, {"trees": 2, "depth": 2, "bins": 8}),
    "private": private(job("mlp", BINARY, {"hidden": [4]}, {"mode": "shared", "epochs": 3}), 20),
}


def spec_of(kind, **keys):
    return KINDS[kind] | {"data": KINDS[kind]["data"] | {"features": FEATURES}} | keys


def people(seed, rows=200, gaps=False):
    random = np.random.default_rng(seed)
    table = pd.DataFrame({"id": [f"@{row}" for row in range(rows)], "a": random.normal(3, 1, rows).round(3)})
    table = table.assign(ward=random.choice(["x", "y"], rows), days=random.integers(1, 6, rows))
    score = table.a - 3.5 + (table.ward == "y") + random.logistic(size=rows)
    table = table.assign(y=1 * (score > 0), kind=np.array(CLASSES["values"])[np.digitize(score, [-1, 1])])
    table["count"] = random.poisson(table.days * np.exp(table.a / 3)).clip(0, 40)
    if gaps:
        table.loc[::9, "a"], table.loc[::7, "ward"] = None, None
    return table


def by_columns(table):
    return [table[["id", "a", "y"]][10:], table.drop(columns=["a", "y"])[:-10][::-1]]
