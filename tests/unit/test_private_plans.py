"""The noise that the planner calibrates for DP-SGD, and the jobs that it refuses."""

from unittest import mock

import numpy as np
import pytest
from support.cluster import plan_of
from support.oracles import job, private
from support.sweeps import slow_except

from mpc_service.contract.errors import JobError
from mpc_service.contract.job.schema import Column, Schema
from mpc_service.contract.privacy.accounting import epsilon_of
from mpc_service.contract.privacy.mechanisms import releases_of

COLUMNS = {name: Column(type="number", range=(-5, 5)) for name in "abcy"} | {"who": Column(type="id")}
OFFERS = {party: {"data": Schema(rows=5000, columns=COLUMNS)} for party in ("north", "south")}


@pytest.mark.parametrize("seed", slow_except(range(6), 1, 2, 3))
def test_calibration_comes_just_under_the_target(seed):
    random = np.random.default_rng(seed)
    epsilon, delta = 10 ** random.uniform(-1.5, 1.3), 10 ** random.uniform(-10, -5)
    training = {"mode": ["federated", "shared"][seed % 2], "epochs": int(random.integers(1, 30))}
    holdout = [0, 0.2, {"column": "a", "at_least": 1}][seed % 3]
    plan = plan_of(private(job("logistic", training=training, holdout=holdout), epsilon, delta=delta), OFFERS)
    releases = releases_of(plan)
    assert 0.98 * epsilon < epsilon_of(tuple(release for release in releases.values() if not release.is_apart), delta)
    assert epsilon_of(tuple(releases.values()), delta) <= epsilon
    assert releases["steps"].rate == (pytest.approx(0.04) if plan.model.is_federated else 1)
    assert any(release.is_apart for release in releases.values()) == (holdout == 0.2)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (job("logistic", training={"mode": "federated"}), "training.mode: gradients reveal rows.*add it"),
        (private(job("logistic"), delta=1e-4), "privacy.delta: with 10,000 rows.*below 1.0e-04"),
        (private(job("logistic", features={"who": {"type": "number"}})), "who.range: .*declare this"),
        (private(job("logistic", seed=1)), "data.seed: .*remove it"),
        (private(job("logistic", group="who")), "data.group: .*privacy.unit"),
        (private(job("logistic"), unit="whom"), "privacy.unit: there is no column 'whom'.*'who'"),
        (private(job("logistic", training={"mode": "shared"}), unit="who"), "privacy.unit: .*single rows only"),
        (private(job("logistic", training={"mode": "federated"})) | {"release": "none"}, "every party learns"),
        (private(job("logistic", training={"iterations": 5})), "training.iterations: .*set epochs"),
        (private(job("mlp", model={"dropout": 0.1})), "model.dropout: private training lacks this"),
        (private(job("mlp", training={"mode": "shared", "optimizer": "adam"})), "training.mode: .*no Adam"),
    ],
)
def test_what_would_not_be_private_is_refused_with_the_mend(spec, message):
    with pytest.raises(JobError, match=message):
        plan_of(spec, OFFERS)


def test_a_job_whose_rounding_takes_from_its_clipping_norm_says_so_or_is_refused():
    def notes(hidden, clip):
        spec = job("mlp", {"column": "y", "type": "number"}, {"hidden": hidden}, {"clip": clip, "mode": "shared"})
        return " ".join(plan_of(private(spec), OFFERS).notes)

    assert "room for rounding" not in notes([64], 0.25)
    assert "gradients are clipped to 0.16, while the noise is that for 0.25" in notes([4096, 1, 16], 0.25)
    as_if_far_wider = mock.patch("mpc_service.contract.models.layers.INPUT_SQUARES", 2.0**25)  # Only a brought one is.
    with as_if_far_wider, pytest.raises(JobError, match="rounding takes up all of it"):
        notes([4096, 1, 16], 0.25)
