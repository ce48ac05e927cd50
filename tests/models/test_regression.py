"""Regressions on awkward tables, against statsmodels and scikit-learn on the pooled rows."""

from unittest import mock

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.special import expit
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from support.cluster import work
from support.oracles import assert_pooled, deal, job, pooled_fit, run_onnx
from support.sweeps import slow_except

from mpc_service.contract.errors import InputError, ServiceError
from parties.learning.glm.newton import Newton


def normal(rows, columns=3, seed=0):
    values = np.random.default_rng(seed).normal(size=(rows, columns))
    return pd.DataFrame(values, columns=list("abcdefgh"[:columns]))


def labelled(kind, inputs, signal, noise=1.0):
    random = np.random.default_rng(1)
    if kind == "linear":
        return inputs.assign(y=signal + noise * random.normal(size=len(inputs)))
    return inputs.assign(y=(random.random(len(inputs)) < expit(signal)).astype(int))


def scales_and_offsets():
    x = normal(600, 4)
    return x * [1e-5, 1e7, 1, 30] + [2e-5, -1e7, 1e6, 1.7e9], x.a - x.b + 0.5 * x.c + 0.3 * x.d


def correlated():
    x = normal(1000, 4)
    x = x.assign(b=x.a + 1e-3 * x.b, d=x.a + x.c + 1e-2 * x.d)
    return x, x.a + 0.5 * x.c


def powers_of_a_year():
    year = np.random.default_rng(0).integers(1950, 2025, 800).astype(float)
    return pd.DataFrame({"year": year, "square": year**2}), (year - 1990) / 20


def heavy_tails():
    x = normal(3000, 2)
    x = x.assign(a=np.exp(2.5 * x.a))
    return x, 0.5 * x.a + x.b - 1


def strong_signal():
    x = normal(1000)
    return x, 12 * x.a - 8 * x.b


def rare_label():
    x = normal(12_000, 2)
    return x, 1.5 * x.a - 7.5


def few_rows():
    x = normal(24, 2)
    return x, 0.5 * x.a


TABLES = [scales_and_offsets, correlated, powers_of_a_year, heavy_tails, strong_signal, rare_label, few_rows]


@pytest.mark.parametrize(
    ("make", "kind"),
    [
        *((make, "linear") for make in TABLES),
        *slow_except(
            [(make, "logistic") for make in TABLES],
            (scales_and_offsets, "logistic"),
            (correlated, "logistic"),
        ),
    ],
)
def test_gives_the_pooled_fit(clusters, kind, make):
    inputs, signal = make()
    table = labelled(kind, inputs, signal)
    result, _ = clusters(2).train(job(kind), deal(table, 2, 1))
    values, errors, fit = pooled_fit(kind, inputs, table.y)
    assert_pooled(result.model, values, errors)
    assert result.model.log_likelihood == pytest.approx(fit.llf, abs=0.02)
    assert (result.rows, result.model.converged, result.warnings) == (len(table), True, [])


@pytest.mark.parametrize("kind", slow_except(["linear", "logistic"], "linear"))
def test_sites_of_unequal_size_and_kind(clusters, kind):
    inputs = normal(3000).sort_values("a")
    table = labelled(kind, inputs, inputs.a - inputs.b)
    result, _ = clusters(3).train(job(kind), deal(table, 2990, 1, 9))
    values, errors, fit = pooled_fit(kind, inputs, table.y)
    model = result.model
    assert_pooled(model, values, errors)
    assert model.p_values["c"] == pytest.approx(fit.pvalues[3], rel=1e-3)
    assert model.intervals["c"] == pytest.approx(fit.conf_int()[3] / inputs.c.std(), rel=1e-3)
    assert model.ratios is None if kind == "linear" else model.ratios["b"] == pytest.approx(np.exp(values["b"]), 1e-3)


def test_a_range_far_wider_than_the_values(clusters):
    inputs = normal(500, 2) * [100, 0.01] + [1.7e9, 0]
    table = labelled("linear", inputs, inputs.a / 100 + 50 * inputs.b)
    features = {"a": {"type": "number", "range": [0, 4e9]}, "b": {"type": "number", "range": [-1e5, 1e5]}}
    result, _ = clusters(2).train(job("linear", features=features), deal(table, 1, 1))
    assert_pooled(result.model, *pooled_fit("linear", inputs, table.y)[:2])
    features["b"]["range"] = [-1e12, 1e12]
    with pytest.raises(InputError, match="'b' fill too little of the declared range"):
        clusters(2).train(job("linear", features=features), deal(table, 1, 1))


@pytest.mark.parametrize(("noise", "warns"), [(1e-4, False), (0, True)])
def test_a_nearly_exact_fit_is_right_or_says_so(clusters, noise, warns):
    inputs = normal(400)
    table = labelled("linear", inputs, inputs.a + 2 * inputs.b, noise)
    result, _ = clusters(2).train(job("linear"), deal(table, 1, 1))
    assert any("limit of the arithmetic" in warning for warning in result.warnings) == warns
    assert result.model.coefficients["b"] == pytest.approx(2, abs=1e-4)
    if not warns:
        assert_pooled(result.model, *pooled_fit("linear", inputs, table.y)[:2])


@pytest.mark.parametrize("kind", slow_except(["linear", "logistic"], "linear"))
def test_constant_and_equal_columns_are_named(clusters, kind):
    inputs = normal(400, 2)
    table = labelled(kind, inputs, inputs.a).assign(constant=7.3, twin=inputs.a, blend=inputs.a - 3 * inputs.b + 1)
    result, _ = clusters(2).train(job(kind), deal(table, 1, 1))
    assert result.model.redundant == ["constant", "twin", "blend"]
    assert "constant, twin, blend" in result.warnings[0]
    assert (result.model.coefficients["twin"], result.model.standard_errors["twin"]) == (0, None)
    assert_pooled(result.model, *pooled_fit(kind, inputs, table.y)[:2])


@pytest.mark.parametrize("rows", slow_except([40, 1000], 40))
def test_separable_classes_are_named(clusters, rows):
    table = normal(rows).pipe(lambda x: x.assign(y=(x.a + x.b > 0).astype(int)))
    try:
        result, _ = clusters(2).train(job("logistic"), deal(table, 1, 1))
    except ServiceError as error:
        assert "separate the classes" in str(error)
    else:
        assert not result.model.converged
        assert "separable" in result.warnings[0]


def test_a_level_with_one_class_is_named_and_the_rest_is_right(clusters):
    inputs = normal(600, 2).assign(flag=(np.arange(600) % 50 == 0).astype(int))
    table = labelled("logistic", inputs, inputs.a - 40 * inputs.flag)
    result, _ = clusters(2).train(job("logistic"), deal(table, 1, 1))
    assert (result.model.separated, result.model.converged) == (["flag"], False)
    assert_pooled(result.model, *pooled_fit("logistic", inputs, table.y)[:2], besides=["flag"])


@pytest.mark.parametrize(
    ("kind", "l2"),
    slow_except([("linear", 30), ("linear", 1e6), ("logistic", 1), ("logistic", 1e4)], ("linear", 30), ("logistic", 1)),
)
def test_l2_is_scikit_learns_on_standardised_columns(clusters, kind, l2):
    inputs = normal(300) * [1, 100, 0.01]
    table = labelled(kind, inputs, 1000 * inputs.a if l2 == 1 else inputs.a + inputs.b / 100)
    result, _ = clusters(2).train(job(kind, model={"l2": l2}), deal(table, 1, 1))
    learner = Ridge(alpha=l2) if kind == "linear" else LogisticRegression(C=1 / l2, solver="newton-cholesky", tol=1e-12)
    scaler, fitted = make_pipeline(StandardScaler(), learner).fit(inputs, table.y)
    assert list(result.model.coefficients.values()) == pytest.approx(np.ravel(fitted.coef_) / scaler.scale_, rel=2e-3)


def test_multinomial(clusters):
    inputs = normal(900, 2)
    logits = np.column_stack([0 * inputs.a, inputs.a - 1, inputs.b - inputs.a, 2 * inputs.b - 2])
    classes = (logits + np.random.default_rng(2).gumbel(size=logits.shape)).argmax(1)
    table = inputs.assign(y=np.array(["ant", "bee", "cat", "dog"])[classes])
    result, onnx = clusters(3).train(job("logistic", {"column": "y", "type": "category"}), deal(table, 1, 1, 1))
    fit = sm.MNLogit(classes, sm.add_constant(inputs).rename(columns={"const": "intercept"})).fit(disp=0)
    assert list(result.model.classes) == ["bee", "cat", "dog"]
    for place, estimates in enumerate(result.model.classes.values()):
        assert_pooled(estimates, dict(fit.params[place]), dict(fit.bse[place]))
    assert result.model.log_likelihood == pytest.approx(fit.llf, abs=0.01)
    outputs = run_onnx(onnx, inputs)
    np.testing.assert_allclose(outputs["probabilities"], fit.predict(), atol=1e-4)
    assert list(outputs["label"]) == list(np.array(["ant", "bee", "cat", "dog"])[fit.predict().argmax(1)])


def test_imputing_clamping_and_levels_are_repeated_by_the_exported_model(clusters):
    random, inputs = np.random.default_rng(3), normal(800, 2)
    ward = random.choice(["A & E", "North", "west (2)"], 800).astype(object)
    table = labelled("linear", inputs, inputs.a + (ward == "North")).assign(ward=ward, code=random.integers(1, 4, 800))
    table.loc[::7, "a"], table.loc[::9, "ward"], table.loc[::100, "y"], table.loc[::11, "b"] = np.nan, "?", np.nan, -99
    table.loc[5, "ward"] = "Annex"
    features = {
        "a": {"type": "number", "range": [-2, 2]},
        "b": {"type": "number"},
        "ward": {"type": "category"},
        "code": {"type": "category", "values": [3, 1, 2]},
    }
    sites = deal(table, 1, 1)
    sites[1] = sites[1].assign(ward=" " + sites[1].ward.str.upper(), code=sites[1].code * 1.0).rename(columns=str.upper)
    result, onnx = clusters(2).train(job("linear", features=features, missing=["?", -99]), sites)

    used = table.dropna(subset="y")
    numbers = used[["a", "b"]].replace(-99, np.nan).assign(a=used.a.clip(-2, 2))
    levels = {"North": "North", "west (2)": "west (2)", "(other)": "Annex", "(missing)": "?"}
    design = numbers.fillna(numbers.mean()).assign(
        **{f"ward={name}": used.ward == value for name, value in levels.items()},
        **{f"code={code}": used.code == code for code in (1, 2)},
    )
    values, errors, fit = pooled_fit("linear", design, used.y)
    assert_pooled(result.model, values, errors)
    assert result.data.model_dump(exclude_none=True, exclude={"flow"}) == {
        "dropped_rows": 8,
        "imputed_cells": numbers.isna().sum().sum() + (used.ward == "?").sum(),
        "clamped_cells": (used.a.abs() > 2).sum(),
    }
    raw = used.assign(ward=" " + used.ward.str.lower())
    np.testing.assert_allclose(run_onnx(onnx, raw)["value"], fit.fittedvalues, atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("logistic", lambda table: table.assign(y=0), "'y' is the same in all training rows"),
        ("linear", lambda table: table.assign(y=3.7), "'y' is the same in all training rows"),
        ("linear", lambda table: table[:4], "too few training rows"),
    ],
)
def test_tables_that_cannot_be_fitted(clusters, kind, change, message):
    inputs = normal(100)
    spec = job(kind, training={"iterations": 2})
    with pytest.raises(InputError, match=message):
        clusters(2).train(spec, deal(change(labelled(kind, inputs, inputs.a)), 1, 1))


def test_a_class_without_rows_is_named(clusters):
    table = normal(100).assign(y=np.arange(100) % 2)
    spec = job("logistic", {"column": "y", "type": "category", "values": [0, 1, 2]}, training={"iterations": 1})
    with pytest.raises(InputError, match="No training row has 'y' equal to 2"):
        clusters(2).train(spec, deal(table, 1, 1))


def test_the_exported_model_knows_codes_as_the_files_spell_them(clusters):
    codes = ["V27", "250.10", "401.90", "-1.0", "007", "0.50", "0"]
    table = labelled("linear", pd.DataFrame({"code": codes * 20}), np.tile(np.arange(7.0), 20), noise=0.01)
    _, onnx = clusters(2).train(
        job("linear", features={"code": {"type": "category", "values": ["v27", 250.1, 401.9, -1, 7, 0.5, 0]}}),
        deal(table, 1, 1),
    )
    np.testing.assert_allclose(run_onnx(onnx, {"code": codes})["value"], np.arange(7), atol=0.02)


@pytest.mark.slow
def test_many_levels_of_one_row_do_not_upset_the_rest(clusters):
    """Long after such rows are fitted perfectly, rounding is all that is left of their gradient."""
    inputs = normal(1000, 2).assign(**{f"level{row}": (np.arange(1000) == row).astype(int) for row in range(12)})
    table = labelled("logistic", inputs, inputs.a - 1)
    result, _ = clusters(2).train(job("logistic", training={"iterations": 24}), deal(table, 1, 1))
    assert result.model.separated == list(inputs)[2:]
    values, errors, _ = pooled_fit("logistic", inputs[["a", "b"]][12:], table.y[12:])
    signs = [np.sign(result.model.coefficients[name]) for name in result.model.separated]
    assert signs == list(2 * table.y[:12] - 1)
    unknown = dict.fromkeys(result.model.separated)
    assert_pooled(result.model, values | unknown, errors, besides=unknown)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "seed"), [("logistic", 0), ("poisson", 0)])
def test_every_separated_level_is_named_and_points_the_right_way(clusters, kind, seed):
    """Rounding pushes some such levels back from saturation, and holds others short of it."""
    level = np.arange(1000) // 5
    inputs = normal(1000, 2, seed).assign(**{f"level{place}": (level == place).astype(int) for place in range(6)})
    table = labelled("logistic", inputs, inputs.a - 1)
    outcomes = np.arange(6) % 2 if kind == "logistic" else np.zeros(6, int)
    table.loc[:29, "y"] = outcomes.repeat(5)
    label = {"column": "y", "type": "number"} if kind == "poisson" else None
    model = clusters(2).train(job(kind, label), deal(table, 1, 1))[0].model
    assert model.separated == list(inputs)[2:]
    assert min(np.array([model.coefficients[name] for name in model.separated]) * (2 * outcomes - 1)) > 10


@pytest.mark.slow
def test_rounding_of_the_likelihood_at_its_maximum_is_not_taken_for_a_fall(clusters):
    """A job that sets its iterations fails if its last pass is rejected, so none near the maximum may be."""
    inputs = normal(1000, 2, seed=4)
    spec = job("poisson", {"column": "y", "type": "number"}, training={"iterations": 30})
    plan = clusters(2).plan(spec, deal(labelled("logistic", inputs, inputs.a - 1), 1, 1))

    def shares_of_acceptance(home):
        with mock.patch.object(Newton, "_move_on", autospec=True, side_effect=Newton._move_on) as move_on:
            work(home, plan)
        return [call.args[1].verdicts.is_accepted.number.ring.share for call in move_on.call_args_list]

    *parties, _ = clusters(2).on_nodes(shares_of_acceptance)
    assert np.sum(parties, 0).tolist() == [1] * 29
