"""Endpoints give the scores of the exported model, for callers' rows and for linked people."""

import numpy as np
import pandas as pd
import pytest
from scipy import special
from support.cluster import Stored
from support.endpoints import Served
from support.oracles import BINARY, NUMBER, deal, job, run_onnx
from support.stored_models import CLASSES, COUNT, DESCENT, FEATURES, KINDS, by_columns, people
from support.sweeps import slow_except

from mpc_service.contract.errors import InputError, JobError

SPECS = KINDS | {
    "ordinal": job("ordinal", CLASSES, training={"iterations": 7}),
    "negative_binomial": job("negative_binomial", COUNT, exposure={"column": "days", "range": [1, 5]}),
    "relu": job("mlp", COUNT, {"hidden": [6, 4]}, DESCENT | {"learning_rate": 0.1}),
    "head": job("mlp", CLASSES, {"hidden": []}, DESCENT),
    "binary trees": job("trees", BINARY, {"trees": 3, "depth": 2, "bins": 8}),
    "trees of a number": job("trees", COUNT, {"trees": 3, "depth": 2, "bins": 8}),
}
AFFINE = ["linear", "logistic", "multinomial", "poisson", "cox", "negative_binomial", "head"]
LINKED = {"split": "columns", "id": "id"}


def spec_of(kind, release="none", **data):
    return SPECS[kind] | {"data": SPECS[kind]["data"] | {"features": FEATURES} | data, "release": release}


def exported(cluster, stored, table):
    """The outputs of the secret model, once it is released."""
    onnx = cluster.use(stored, "release", [None] * len(cluster.parties))[1]
    outputs = run_onnx(onnx, table.fillna({name: "" for name in table.select_dtypes(exclude="number")}))
    return outputs.get("probabilities", outputs.get("value"))


def held_whole(cluster, spec, tables):
    """A model that is released to site0 alone."""
    plan = cluster.plan(spec | {"release": ["site0"]}, tables, "job-stored")
    cluster.run(plan)
    return Stored(plan.model.card), (cluster.homes[0].path / "results/job-stored/model.onnx").read_bytes()


@pytest.mark.parametrize("has_gaps", [False, True])
@pytest.mark.parametrize("kind", SPECS)
def test_a_secret_model_scores_a_callers_rows_as_the_exported_one_does(clusters, kind, has_gaps):
    """A model whose training rows had no gaps imputes a missing category. Otherwise that is a level."""
    cluster, new = clusters(2), people(1, 40, gaps=True)
    new.loc[1:3, "a"] = [60, -20, 3e-9]
    stored = cluster.store(spec_of(kind), deal(people(0, gaps=has_gaps), 1, 1))
    with Served(cluster, stored) as served:
        found = served.scorer.outputs(new)
        assert (served.result.endpoint.method, served.counts()) == ("shares", [40, 40])
    np.testing.assert_allclose(found, exported(cluster, stored, new), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("has_gaps", [False, True])
@pytest.mark.parametrize("kind", AFFINE)
def test_a_model_that_one_party_holds_scores_under_encryption(clusters, kind, has_gaps):
    cluster, new = clusters(2), people(1, 10, gaps=True)
    new.loc[1:3, "a"] = [60, -20, 3e-9]
    features = FEATURES | {"a": {"type": "number", "range": [-100, 100]}}
    stored, onnx = held_whole(cluster, spec_of(kind, features=features), deal(people(0, gaps=has_gaps), 1, 1))
    with Served(cluster, stored) as served:
        found = served.scorer.outputs(new)
        assert (served.result.endpoint.method, served.result.endpoint.nodes) == ("homomorphic", ["site0"])
        assert served.counts() == [10]
    expected = run_onnx(onnx, new.fillna({"ward": ""}))
    np.testing.assert_allclose(found, expected.get("probabilities", expected.get("value")), rtol=1e-3, atol=1e-4)
