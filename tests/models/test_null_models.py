"""Models without inputs, which likelihood-ratio tests compare others with."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.special import logit
from support.oracles import assert_pooled, deal
from support.sweeps import slow_except

_RANDOM = np.random.default_rng(0)
TABLE = pd.DataFrame({"visits": _RANDOM.negative_binomial(2, 0.1, 120), "died": np.arange(120) % 2})
TABLE["grade"] = np.repeat(list("abc"), [70, 10, 40])
ORACLES = {"linear": sm.OLS, "poisson": sm.Poisson, "negative_binomial": sm.NegativeBinomial}


def spec_of(formula, kind):
    return {"formula": formula, "data": {"holdout": 0}, "model": {"kind": kind}}


@pytest.mark.parametrize("kind", slow_except(ORACLES, "linear"))
def test_the_intercept_of_a_number(clusters, kind):
    fitted = clusters(2).train(spec_of("visits ~ 1", kind), deal(TABLE, 1, 2))[0].model
    fit = ORACLES[kind](TABLE.visits, np.ones(len(TABLE))).fit(**({} if kind == "linear" else {"disp": 0}))
    assert_pooled(fitted, {"intercept": fit.params.iloc[0]}, {"intercept": fit.bse.iloc[0]})
    assert fitted.log_likelihood == pytest.approx(fit.llf, abs=0.01)
    assert (fitted.terms, fitted.redundant, fitted.references) == ({}, [], None)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["logistic", "ordinal"])
def test_several_classes_get_their_shares(clusters, kind):
    fitted = clusters(2).train(spec_of("grade ~ 1", kind), deal(TABLE, 1, 2))[0].model
    counts = np.array([70, 10, 40])
    assert fitted.log_likelihood == pytest.approx(counts @ np.log(counts / 120), abs=0.01)
    if kind == "logistic":
        assert [own.intercept for own in fitted.classes.values()] == pytest.approx(np.log(counts[1:] / 70), abs=0.01)
        return
    below = counts.cumsum()[:-1] / 120
    thresholds = fitted.thresholds.values()
    assert [own.estimate for own in thresholds] == pytest.approx(logit(below), abs=0.005)
    assert [own.standard_error for own in thresholds] == pytest.approx((120 * below * (1 - below)) ** -0.5, rel=0.02)


@pytest.mark.slow
def test_cox_regression_has_only_its_partial_likelihood(clusters):
    spec = spec_of("Surv(visits, died) ~ 1", "cox")
    fitted = clusters(2).train(spec, deal(TABLE, 1, 2))[0].model
    at_risk = [(TABLE.visits >= time).sum() for time in TABLE.visits[TABLE.died == 1]]
    assert fitted.log_likelihood == pytest.approx(-np.log(at_risk).sum(), abs=0.01)
    assert (fitted.coefficients, fitted.proportional_hazards) == ({}, None)
