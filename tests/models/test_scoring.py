"""Endpoints give the scores of the exported model, for callers' rows and for linked people."""

import itertools
from datetime import date
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from pydantic import ValidationError
from scipy import special
from support.endpoints import Served, held_whole
from support.oracles import BINARY, deal, job, run_onnx
from support.stored_models import CLASSES, COUNT, DESCENT, FEATURES, KINDS, by_columns, people
from support.sweeps import slow_except

from mpc_service.common.inference import InputWarning, Predictor
from mpc_service.contract.errors import InputError, JobError
from parties.node.database import transaction

SPECS = KINDS | {
    "ordinal": job("ordinal", CLASSES, training={"iterations": 7}),
    "negative_binomial": job("negative_binomial", COUNT, exposure={"column": "days", "range": [1, 5]}),
    "relu": job("mlp", COUNT, {"hidden": [6, 4]}, DESCENT | {"learning_rate": 0.1}),
    "descent": job("logistic", CLASSES, training=DESCENT),
    "binary trees": job("trees", BINARY, {"trees": 3, "depth": 2, "bins": 8}),
    "trees of a number": job("trees", COUNT, {"trees": 3, "depth": 2, "bins": 8}),
}
AFFINE = ["linear", "logistic", "multinomial", "poisson", "cox", "negative_binomial", "descent"]
LINKED = {"split": "columns", "id": "id"}


def spec_of(kind, release="none", **data):
    return SPECS[kind] | {"data": SPECS[kind]["data"] | {"features": FEATURES} | data, "release": release}


def exported(cluster, stored, table):
    """The outputs of the secret model, once it is released."""
    onnx = cluster.use(stored, "release", [None] * len(cluster.parties))[1]
    outputs = run_onnx(onnx, table.fillna(dict.fromkeys(table.select_dtypes(exclude="number"), "")))
    return outputs.get("probabilities", outputs.get("value"))


@pytest.mark.parametrize(
    ("kind", "has_gaps"),
    slow_except([*zip(SPECS, itertools.cycle([False, True])), ("linear", True)], ("linear", False), ("mlp", True)),
)
def test_a_secret_model_scores_a_callers_rows_as_the_exported_one_does(clusters, kind, has_gaps):
    """A model whose training rows had no gaps imputes a missing category. Otherwise that is a level."""
    cluster, new = clusters(2), people(1, 40, gaps=True)
    new.loc[1:3, "a"] = [60, -20, 3e-9]
    stored = cluster.store(spec_of(kind), deal(people(0, gaps=has_gaps), 1, 1))
    with Served(cluster, stored) as served:
        found = served.scorer.outputs(new)
        assert (served.result.endpoint.method, served.counts()) == ("shares", [40, 40])
    np.testing.assert_allclose(found, exported(cluster, stored, new), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "has_gaps"),
    slow_except([*zip(AFFINE, itertools.cycle([True, False])), ("linear", False)], ("linear", True)),
)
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


def awkward(seed, rows):
    """Heavy tails, a rare level, bins, a logarithm, a date, a code for missing values, and an array."""
    random = np.random.default_rng(seed)
    table = pd.DataFrame({"income": random.lognormal(10, 1.5, rows).round(2), "debt": random.standard_t(2, rows) * 1e4})
    table["age"] = random.integers(18, 90, rows)
    table["job"] = random.choice(["clerk", "smith", "pilot", "-9"], rows, p=[0.6, 0.3, 0.04, 0.06])
    table["seen"] = (np.datetime64("2020-01-01") + random.integers(900, size=rows)).astype(str)
    table["y"] = 1 * (np.log(table.income) - 10 - table.debt / 2e4 + random.logistic(size=rows) > 0)
    return table.assign(debt=table.debt.round(2).mask(random.random(rows) < 0.1, -9))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["shares", "homomorphic"])
def test_the_callers_columns_are_prepared_as_the_exported_model_prepares_them(clusters, method):
    features = {
        "income": {"type": "number", "range": [1, 1e8], "transform": "log"},
        "debt": {"type": "number", "range": [-1e6, 1e6]},
        "age": {"type": "number", "range": [18, 90], "bins": [30, 60]},
        "job": {"type": "category", "values": ["clerk", "smith", "pilot"]},
        "year": {"type": "number", "range": [2020, 2023]},
    }
    spec = job(
        "logistic", features=features, missing=[-9], derive={"year": "year(seen)"}, interactions=[["debt", "job"]]
    )
    cluster, new = clusters(2), awkward(1, 30)
    new.loc[:1, "debt"] = [5e6, -1e6]  # The first is clipped.
    stored, onnx = held_whole(cluster, spec, deal(awkward(0, 900), 1, 1))
    with Served(cluster, stored, **({"method": method} if method == "shares" else {})) as served:
        with pytest.warns(InputWarning, match="debt"):
            found, expected = served.scorer.predict_proba(new), Predictor(onnx).predict_proba(new)
        assert served.endpoint.method == method
        assert served.scorer.predict(new.iloc[2]) == served.scorer.predict(dict(new.iloc[2])) == expected[2].argmax()
    np.testing.assert_allclose(special.logit(found[2:]), special.logit(expected[2:]), atol=1e-3)
    np.testing.assert_allclose(found, expected, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("terms", [{}, {"method": "shares"}])
def test_an_exposure_counts_though_it_was_constant_in_training(clusters, terms):
    cluster, new = clusters(2), people(1, 10)
    features = FEATURES | {"a": {"type": "number", "range": [-10, 10]}}
    stored, onnx = held_whole(cluster, spec_of("poisson", features=features), deal(people(0).assign(days=2), 1, 1))
    expected = run_onnx(onnx, new)["value"]
    with Served(cluster, stored, **terms) as served:
        np.testing.assert_allclose(served.scorer.predict(new), expected, rtol=1e-3)
    cluster.use(stored, "predict", [new, new])
    np.testing.assert_allclose(cluster.predictions(0).value, expected, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "family"),
    [("linear", sm.families.Gaussian), ("logistic", sm.families.Binomial), ("poisson", sm.families.Poisson)],
)
def test_an_offset_counts_though_it_was_constant_in_training(clusters, kind, family):
    cluster, table, new = clusters(2), people(0).assign(days=2), people(1, 10)
    label = BINARY if kind == "logistic" else COUNT
    features = {"a": {"type": "number", "range": [-10, 10]}}
    spec = job(kind, label, features=features, offset={"column": "days", "range": [1, 5]}, holdout=0)
    fit = sm.GLM(table[label["column"]], sm.add_constant(table[["a"]]), family(), offset=table.days).fit()
    expected = fit.predict(sm.add_constant(new[["a"]]), offset=new.days)

    stored, onnx = held_whole(cluster, spec, deal(table, 1, 1))
    outputs = run_onnx(onnx, new)
    found = [outputs.get("probabilities", outputs.get("value"))]
    for terms in ({}, {"method": "shares"}):
        with Served(cluster, stored, **terms) as served:
            found.append(served.scorer.outputs(new))
    cluster.use(stored, "predict", [new, new])
    found.append(cluster.predictions(0).to_numpy())
    for values in found:
        np.testing.assert_allclose(values.reshape(len(new), -1)[:, -1].astype(float), expected, rtol=2e-3)


def test_a_table_waits_for_the_rate_and_is_refused_whole_if_the_cap_would_cut_it_off(clusters):
    cluster, new = clusters(2), people(1, 7)
    stored = cluster.store(spec_of("linear"), deal(people(0), 1, 1))

    lags = [0, 0.5]  # The second holder's minute ends a little after the first one's.

    def let_time_pass(seconds):
        for home, lag in zip(cluster.homes, lags, strict=False):
            with transaction(home) as database:
                database.execute("UPDATE answers SET time = time - ?", [seconds - lag])

    with Served(cluster, stored, per_minute=3, queries=10) as served:
        served.scorer._clock = mock.Mock(sleep=let_time_pass)
        found = served.scorer.predict(new)
        with pytest.raises(InputError, match="has 7 rows, and the endpoint has 3 queries left"):
            served.scorer.predict(new)
        assert served.counts() == [7, 7]
    np.testing.assert_allclose(found, exported(cluster, stored, new), rtol=1e-4)


def test_a_number_too_far_for_fixed_point_gives_an_error_and_no_score(clusters):
    stored = clusters(2).store(spec_of("linear"), deal(people(0), 1, 1))
    with Served(clusters(2), stored) as served:
        for far in (5000, -1e5):
            with pytest.raises(InputError, match="'a' in row 0 is over 2,048 standard deviations"):
                served.scorer.predict({"a": far, "ward": "x"})
        found = served.scorer.predict({"a": 1500, "ward": "y"})
    assert found == pytest.approx(exported(clusters(2), stored, pd.DataFrame({"a": [1500], "ward": "y"})), rel=1e-4)


@pytest.mark.parametrize(
    ("kind", "owners", "roles"),
    slow_except(
        [
            ("logistic", 2, {}),
            ("trees", 2, {}),
            ("relu", 3, {}),
            ("poisson", 3, {"dealer": "site0"}),
            ("linear", 4, {"dealer": "site1", "holders": ["site2", "site3"]}),
            ("multinomial", 2, {"holders": ["spare0", "spare1"]}),
        ],
        ("logistic", 2, {}),
    ),
)
def test_a_lookup_scores_a_linked_person_and_no_other_in_every_topology(clusters, kind, owners, roles):
    cluster, table = clusters(owners, **roles), people(0, gaps=True).assign(more=1.5, most=2.5)
    tables = [*by_columns(table.drop(columns=["more", "most"])), table[["id", "more"]], table[["id", "most"]]][:owners]
    features = FEATURES | {name: {"type": "number", "range": [0, 3]} for name in ["more", "most"][: owners - 2]}
    stored = cluster.store(spec_of(kind, features=features, **LINKED), tables)
    with Served(cluster, stored, tables, data={"where": ["days < 5"]}) as served:
        rows = range(8, 22)  # The first party lacks some, and some fail the rule.
        found = {row: served.scorer.lookup(ID=f" @{row}") for row in [*rows, 195, 1000]}
        with pytest.raises(InputError, match="'id' is empty"):
            served.scorer.lookup(id=" ")
        assert set(served.counts()) == {16}

    expected = exported(cluster, stored, table)
    linked = [row for row in rows if row >= 10 and table.days[row] < 5]
    assert [row for row, score in found.items() if score] == linked
    scores = [
        list(score.probabilities.values()) if score.probabilities else score.prediction
        for score in found.values()
        if score
    ]
    np.testing.assert_allclose(scores, expected[linked], rtol=1e-3, atol=1e-4)


def test_a_lookup_takes_names_and_dates_as_people_write_them(clusters):
    table = people(0).assign(name=[f"Zoë O'Neil {row}" for row in range(200)], born="1980-01-31", town="Ayr")
    table.loc[:20, "town"] = "unknown"
    columns = ["name", "born", "town"]
    matching = {"match": "approximate", "agree": 2, "missing": ["unknown"]}
    tables = [table[[*columns, "a", "y"]], table[[*columns, "ward"]]]
    stored = clusters(2).store(spec_of("logistic", "analyst", split="columns", id=columns, **matching), tables)
    with Served(clusters(2), stored, tables, predict=False) as served:
        expected = Predictor(stored.onnx).predict_proba(table[7:8])[0, 1]
        for born in [
            "1980-01-31",
            "31/01/1980",
            "31 Jan 1980",
            19800131,
            date(1980, 1, 31),
            pd.Timestamp("1980-01-31"),
        ]:
            score = served.scorer.lookup({"name": "ZOE ONEIL 7", "born": born}, town="Unknown")
            assert score.probabilities[1] == pytest.approx(expected, abs=1e-4)
        with pytest.raises(InputError, match="can be read in two ways"):
            served.scorer.lookup(name="Zoe", born="01/02/1980", town="Ayr")
        with pytest.raises(InputError, match="takes exactly these columns: name, born, town"):
            served.scorer.lookup(name="Zoe")
        with pytest.raises(InputError, match="Give a single value for 'name'"):
            served.scorer.lookup(table[columns][7:8])
        with pytest.raises(InputError, match=r"serve\.predict: true"):
            served.scorer.predict(table)
        assert served.counts() == [6, 6]


@pytest.mark.parametrize("kind", slow_except(["logistic", "linear", "multinomial", "relu"], "logistic"))
def test_the_reasons_are_the_terms_that_move_the_exported_models_score_most(clusters, kind):
    """The oracle puts each column in turn at its mean."""
    cluster, table, new = clusters(2), people(0), people(1, 25)
    numbers = {"a": FEATURES["a"], "days": {"type": "number"}, "count": {"type": "number"}}
    del numbers["count" if kind in ("linear", "relu") else "days"]
    table["b"], new["b"] = table.a**2 % 1, new.a**2 % 1
    features = numbers | {"b": {"type": "number"}}
    stored = cluster.store(spec_of(kind, features=features, interactions=[]), deal(table, 1, 1))
    with Served(cluster, stored, reasons=2) as served:
        found = served.scorer.explain(new)

    variants = pd.concat([new, *(new.assign(**{name: table[name].mean()}) for name in features)])
    scores = exported(cluster, stored, variants).reshape(1 + len(features), len(new), -1)
    if kind == "multinomial":
        scores = np.log(np.take_along_axis(scores, scores[:1].argmax(2, keepdims=True), 2))
    scores = special.logit(scores[..., 1]) if kind == "logistic" else scores[..., 0]
    unit = table["count"].std() if kind in ("linear", "relu") else 1  # A smaller effect is no reason.
    for score, effects in zip(found, (scores[0] - scores[1:]).T, strict=True):
        strongest = [at for at in np.argsort(-np.abs(effects))[:2] if abs(effects[at]) > 2**-13 * unit]
        assert score.reasons == [(list(features)[at], "raises" if effects[at] > 0 else "lowers") for at in strongest]


@pytest.mark.slow
def test_the_reasons_of_trees_name_the_feature_that_decides(clusters):
    table = people(0, 600).assign(y=lambda table: 1 * (table.a > 3))
    stored = clusters(2).store(spec_of("binary trees"), deal(table, 1, 1))
    with Served(clusters(2), stored, reasons=1) as served:
        high, low = served.scorer.explain({"a": [5.0, 1.0], "ward": ["x", "x"]})
    assert (high.prediction, high.reasons) == (1, [("a", "raises")])
    assert low.prediction == 0 and ("a", "raises") not in low.reasons


def test_a_job_that_cannot_be_served_is_refused_with_its_cause(clusters):
    cluster, tables = clusters(2), deal(people(0), 1, 1)
    released = cluster.plan(spec_of("linear", "analyst"), tables).model.card
    secret = cluster.plan(spec_of("linear"), tables).model.card
    for card, keys, message in [
        (released, {}, "is released, so predict with its file"),
        (secret, {"serve": {"lookup": True}}, "only linked people can be looked up"),
        (secret, {"serve": {"predict": False, "lookup": False}}, "would answer nothing"),
        (secret, {"serve": {"queries": 0}}, "greater than or equal to 1"),
        (secret, {"release": ["site0"]}, "scores go to the callers alone"),
        (secret, {"privacy": {"epsilon": 1}}, "privacy"),
    ]:
        with pytest.raises((JobError, ValidationError), match=message):
            cluster.plan({"task": "serve", "model": {"id": card.id}, **keys}, tables, source=card)
