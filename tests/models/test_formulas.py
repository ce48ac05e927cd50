"""Jobs with formulas and derived columns on shares, against statsmodels and lifelines."""

import numpy as np
import pytest
import statsmodels.api as sm
from lifelines import CoxPHFitter
from support.disclosure import limit_in
from support.formulas import patients, regression
from support.oracles import assert_pooled, deal, pooled_fit, private, statistics
from support.owners import policy, refusal_of, result_of, run_approved

from mpc_service.client.finished import Finished
from mpc_service.common.inference import InputWarning, Predictor
from mpc_service.contract.errors import InputError

TABLE = patients()
BMI = "weight / `body height`^2"
STAY = (TABLE.left.astype("datetime64[ns]") - TABLE.admitted.astype("datetime64[ns]")).dt.days
LINKED = [TABLE[["id", "age", "hiv", "chol"]], TABLE[["id", "sex", "num", "cost"]][::-1]]


@pytest.mark.slow
def test_a_formula_fits_as_statsmodels_does_and_its_model_predicts_from_raw_columns(clusters):
    cluster = clusters(2)
    spec = regression(
        "ill ~ rcs(age, [40, 50, 65]) + sex*C(cp, ref=4) + log(chol) + size + stay + ward:cost",
        derive={
            "ill": "num > 0",
            "bmi": BMI,
            "size": "ifelse(bmi < 25, 'slim', 'large')",
            "stay": "days(admitted, left)",
        },
        where=["age >= 32", "admitted < '2021-03-01'"],
        features={"stay": {"type": "number", "range": [0, 100]}},
    )
    with policy(cluster):
        stored = cluster.store(spec, deal(TABLE, 1, 1))

    is_selected = (TABLE.age >= 32) & (TABLE.admitted < "2021-03-01")
    used = TABLE[is_selected & (TABLE.chol > 0)]
    cubes = [np.maximum(used.age - knot, 0) ** 3 for knot in (40, 50, 65)]
    inputs = used[["age", "sex"]].assign(
        **{"age'": (cubes[0] - cubes[1] * 25 / 15 + cubes[2] * 10 / 15) / 25**2, "log(chol)": np.log(used.chol)},
        **{f"cp={level}": used.cp == level for level in (1, 2, 3)},
        **{f"sex:cp={level}": used.sex * (used.cp == level) for level in (1, 2, 3)},
        **{f"ward={ward}:cost": used.cost * (used.ward == ward) for ward in ("east", "icu", "west")},
        **{"size=large": used.weight / used["body height"] ** 2 >= 25, "stay": STAY[used.index]},
    )
    values, errors, fit = pooled_fit("logistic", inputs, used.num > 0)
    assert_pooled(stored.result.model, values, errors)
    assert stored.result.model.rows == len(used)
    assert any("undefined" in line and "'log(chol)' (as many as 5 to 10%" in line for line in stored.result.warnings)

    predictor = Predictor(stored.onnx)
    assert "num" not in predictor.feature_names_in_
    np.testing.assert_allclose(predictor.predict_proba(used)[:, 1], fit.predict(), atol=1e-3)
    assert predictor.score(used, used.num > 0) == np.mean((fit.predict() > 0.5) == (used.num > 0))
    with pytest.raises(InputError, match="'left' holds text where dates"):
        predictor.predict(used.assign(left="31/1/2020"))


@pytest.mark.slow
def test_a_finished_job_predicts_from_columns_as_pandas_types_them(clusters):
    table = TABLE.assign(smoker=TABLE.sex == 1)
    formula = "cost ~ age + I(age/10) + I(smoker == true) + I(year(admitted) > 2020) + ward:weight + log(chol) + party"
    stored = clusters(2).store(regression(formula, "linear"), deal(table, 1, 1))
    finished = Finished(stored.result.model_dump_json().encode(), stored.onnx)
    assert stored.result.model.redundant == ["I(age/10)"]

    used = table.assign(party=np.repeat(clusters(2).parties, 200)).query("chol > 0")
    terms = "age + smoker + I(admitted > '2021') + ward:weight + np.log(chol) + party"
    wanted = sm.OLS.from_formula(f"cost ~ {terms}", used).fit().predict()
    typed = used.astype({"admitted": "datetime64[ns]", "ward": "category", "chol": "Int64"})
    for given in (used, typed, used.rename(columns=str.upper), used.assign(smoker=used.sex)):
        np.testing.assert_allclose(finished.predict(given), wanted, atol=0.05)
    with pytest.warns(InputWarning, match="'ward' has a level that the model does not know"):
        finished.predict(used.assign(ward="north"))


@pytest.mark.slow
def test_a_stored_model_derives_its_columns_again(clusters):
    cluster = clusters(2)
    tables = deal(TABLE, 1, 1)
    stored = cluster.store(regression("ill ~ I(age/10) + log(cost)", derive={"ill": "num > 0"}), tables)
    wanted = Predictor(stored.onnx).predict_proba(TABLE)[:, 1]

    cluster.use(stored, "predict", [table.drop(columns="num") for table in tables])
    np.testing.assert_allclose(cluster.predictions(0).iloc[:, -1], wanted[:200], atol=1e-3)
    result, _ = cluster.use(stored, "evaluate", tables, data={"derive": {"old": "age > 50"}, "where": ["old"]})
    assert result.metrics.accuracy == pytest.approx(((wanted > 0.5) == (TABLE.num > 0))[TABLE.age > 50].mean())
    with pytest.raises(InputError, match="comes from the stored model"):
        cluster.use(stored, "evaluate", tables, data={"derive": {"ill": "hiv == 1"}})


@pytest.mark.slow
def test_no_terms_an_offset_and_a_survival_label(clusters):
    cluster = clusters(2)
    tables = deal(TABLE, 1, 1)
    result, onnx = cluster.train(regression("hiv ~ 1", incomplete="impute"), tables)
    fit = sm.Logit(TABLE.hiv, np.ones(len(TABLE))).fit(disp=0)
    assert_pooled(result.model, {"intercept": fit.params.iloc[0]}, {"intercept": fit.bse.iloc[0]})
    assert result.model.log_likelihood == pytest.approx(fit.llf, abs=0.01)
    assert (result.model.redundant, result.warnings) == ([], [])
    np.testing.assert_allclose(Predictor(onnx).predict_proba(TABLE)[:, 1], fit.predict(), atol=1e-4)

    result, onnx = cluster.train(regression("visits ~ sex + offset(log(cost) / 2)", "poisson"), tables)
    inputs = TABLE[["sex"]].assign(intercept=1)
    fit = sm.GLM(TABLE.visits, inputs, sm.families.Poisson(), offset=np.log(TABLE.cost) / 2).fit()
    assert_pooled(result.model, fit.params.to_dict(), fit.bse.to_dict())
    np.testing.assert_allclose(Predictor(onnx).predict(TABLE), fit.predict(), rtol=1e-3)

    formula = "Surv(cost / 10, cost + weight / 1000, num > 0) ~ I(age/10) + strata(ward)"
    result, _ = cluster.train(regression(formula, "cox"), tables)
    frame = TABLE[["ward"]].assign(start=TABLE.cost / 10, stop=TABLE.cost + TABLE.weight / 1000, event=TABLE.num > 0)
    fit = CoxPHFitter().fit(frame.assign(x=TABLE.age / 10), "stop", "event", entry_col="start", strata="ward")
    assert_pooled(result.model, {"I(age/10)": fit.params_["x"]}, {"I(age/10)": fit.standard_errors_["x"]})


@pytest.mark.slow
def test_under_a_column_split_an_interaction_spans_owners_and_a_trick_is_withheld(clusters):
    cluster = clusters(2)
    keys = {"split": "columns", "id": "id"}
    spec = regression("log(cost) ~ log(chol)*sex + I(hiv * (age > 50))", "linear", where=["num < 3"], **keys)
    with policy(cluster):
        result = result_of(cluster, spec, LINKED)
        for secret in ("hiv", "(1 - hiv)"):
            trick = regression("cost ~ z", "linear", derive={"z": f"chol + {secret} * (age == 77)"}, **keys)
            assert limit_in(refusal_of(result_of, cluster, trick, LINKED)) == ("cell", "z")
    used = TABLE[(TABLE.num < 3) & (TABLE.chol > 0)]
    inputs = {"log(chol)": np.log(used.chol), "I(hiv * (age > 50))": used.hiv * (used.age > 50)}
    inputs["log(chol):sex"] = np.log(used.chol) * used.sex
    assert_pooled(result.model, *pooled_fit("linear", used[["sex"]].assign(**inputs), np.log(used.cost))[:2])
    assert [change.column for change in result.changes if change.change == "undefined"] == ["log(chol)"]


def test_statistics_take_derived_columns_and_one_that_carries_a_secret_is_withheld(clusters):
    cluster = clusters(2)
    tables = deal(TABLE, 1, 1)
    asked = {"bmi": {"kind": "mean", "column": "bmi", "by": "old"}, "log": {"kind": "mean", "column": "log"}}
    derive = {"bmi": BMI, "old": "age >= 60", "log": "log(chol)"}
    result, _ = cluster.train(statistics(asked, derive=derive), tables)
    means = (TABLE.weight / TABLE["body height"] ** 2).groupby(TABLE.age >= 60).mean()
    assert result.statistics["bmi"].value == pytest.approx({"0": means[False], "1": means[True]})
    assert any("undefined" in line and "'log' (20 in all)" in line for line in result.warnings)

    # Nobody is in this set, and that must look the same as one person being in it.
    trick = statistics({"z": {"kind": "mean", "column": "z"}}, derive={"z": "sex + (age + 100 * (1 - hiv) > 176)"})
    with policy(cluster):
        assert limit_in(refusal_of(run_approved, cluster, cluster.plan(trick, tables))) == ("cell", "z")


@pytest.mark.slow
def test_under_privacy_undefined_values_fail_no_job(clusters):
    asked = {"log": {"kind": "mean", "column": "log"}}
    spec = statistics(asked, derive={"log": "log(chol)"}, where=["1 / (age - 77) < 0"])
    spec["data"]["features"] = {"log": {"type": "number", "range": [4, 7]}}
    result, _ = clusters(2).train(private(spec, epsilon=20), deal(TABLE, 1, 1))
    assert result.statistics["log"].value == pytest.approx(np.log(TABLE.chol[TABLE.chol > 0]).mean(), abs=0.03)
    assert any("undefined" in line and "not counted" in line for line in result.warnings)
