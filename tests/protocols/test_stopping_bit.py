"""From recorded traffic: a regression opens one bit for each pass, and no Hessian, iterate or local fit."""

import contextlib
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from support.oracles import deal, job, private
from support.sweeps import slow_except
from support.traffic import record_plan, sabotage, uneven_kinds

from mpc_service.contract.tasks.opening import disclosure_of
from parties.learning.glm.newton import Newton
from parties.node.dry_run import dry_run
from parties.tensor.context import SESSION

TIMES = {"column": "t", "type": "survival", "event": "y"}
FEATURES = {name: {"type": "number"} for name in "abc"}


def sites():
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.normal(size=(200, 3)), columns=list("abc"))
    return deal(table.assign(y=(random.random(200) < expit(table.a)) * 1, t=random.integers(1, 99, 200)), 1, 1)


def plain_messages(view):
    """The kinds of message that mostly hold words as small as a fixed-point number's. A mask leaves one in 8,192 so."""
    kinds = set()
    for kind, data in view:
        words = np.frombuffer(data[: len(data) // 8 * 8], np.int64)
        if len(words) >= 4 and (np.abs(words >> 50) <= 1).mean() > 0.5:
            kinds.add(kind)
    return kinds


def published_bits(dealer):
    words = [np.frombuffer(data, np.int64)[0] for _, _, data in dealer["received"]]
    return np.reshape(words, (-1, 2)).sum(1).tolist()


@pytest.mark.parametrize("kind", slow_except(["logistic", "poisson", "cox"], "logistic"))
def test_only_the_stopping_bit_is_opened(clusters, kind):
    label = {"logistic": None, "poisson": {"column": "t", "type": "number"}, "cox": TIMES}[kind]
    plan = clusters(2).plan(job(kind, label, features=FEATURES), sites())
    *parties, dealer = record_plan(clusters(2), plan)
    passes = parties[0]["outcome"].usage.steps
    assert 1 < passes < 10
    assert {tag for _, tag, _ in dealer["received"]} == {"stop"}
    assert published_bits(dealer) == [0] * (passes - 1) + [1]
    for party in parties:
        assert uneven_kinds(party["view"]) == []
        # The sort's permutations are small numbers. Its own test shows that they are uniform.
        assert plain_messages(party["view"]) == ({"opened order"} if kind == "cox" else set())
    assert any("how many passes the fit takes" in line for line in disclosure_of(plan))


@contextlib.contextmanager
def opening(what):
    """Plant the opening of each pass's Hessian or iterate."""
    make_pass = Newton._pass

    def leaky(newton, is_deep):
        trial = make_pass(newton, is_deep)
        tensor = trial.curvature.matrix if what == "hessian" else trial.point
        if not SESSION.get().is_dealer:
            SESSION.get().open("mask", [tensor.number.ring.share])
        return trial

    with mock.patch.object(Newton, "_pass", leaky):
        yield


@pytest.mark.parametrize("fault", slow_except(["hessian", "iterate", "local fit"], "iterate"))
def test_a_planted_opening_shows(clusters, fault):
    plan = clusters(2).plan(job("logistic", features=FEATURES), sites())
    planted = (lambda: sabotage("share_rows")) if fault == "local fit" else (lambda: opening(fault))
    assert plain_messages(record_plan(clusters(2), plan, planted)[0]["view"])


@pytest.mark.slow
def test_a_job_that_sets_its_iterations_runs_them_all_and_opens_no_bit(clusters):
    plan = clusters(2).plan(job("logistic", training={"iterations": 7}, features=FEATURES), sites())
    *parties, dealer = record_plan(clusters(2), plan)
    assert parties[0]["outcome"].usage.steps == 7
    assert dealer["received"] == []
    assert "stop" not in {tag for _, tag, _ in parties[0]["received"]}
    assert not any("passes" in line for line in disclosure_of(plan))
    assert dry_run(plan).least is None


def test_a_private_job_has_no_stopping_bit(clusters):
    assert not clusters(2).plan(private(job("logistic", features=FEATURES)), sites()).model.stops_early
