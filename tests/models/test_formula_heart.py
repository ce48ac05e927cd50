"""The formulas of the public heart study, as single jobs under enforced disclosure limits."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from ruamel.yaml import YAML
from support.oracles import assert_pooled
from support.owners import policy, run_approved

from mpc_service.common.inference import Predictor

SITES = ["cleveland", "hungarian", "switzerland", "va"]
NAMES = {
    "Intercept": "intercept",
    "I(thalach / 10)": "I(thalach/10)",
    "spline(age, 40)": "age'",
    "spline(age, 50)": "age''",
    **{f"C(cp, Treatment(4))[T.{level}.0]": f"cp={level}" for level in (1, 2, 3)},
    **{f"party[T.site{rank}]": f"party=site{rank}" for rank in (1, 2, 3)},
}


def spline(x, knot):
    """Harrell's term for the knots 40, 50, 60 and 70."""
    own, third, last = (np.maximum(x - at, 0) ** 3 for at in (knot, 60, 70))
    return (own - third * (70 - knot) / 10 + last * (60 - knot) / 10) / 30**2


@pytest.mark.data
@pytest.mark.parametrize(
    ("name", "formula"),
    [
        ("crude", "exang"),
        ("by_sex", "exang * sex + age + party"),
        (
            "adjusted",
            "exang + age + spline(age, 40) + spline(age, 50) + sex + C(cp, Treatment(4)) + I(thalach/10) + party",
        ),
    ],
)
def test_a_formula_of_the_heart_study_matches_statsmodels(clusters, reference, name, formula):
    study = YAML(typ="safe").load(reference / "jobs/heart-study.yaml")
    spec = {"data": study["data"], "formula": study["analyses"][name]["formula"], "model": {"kind": "logistic"}}
    paths = [reference / f"data/heart/{site}.csv" for site in SITES]
    cluster = clusters(4)
    with policy(cluster):
        plan = cluster.plan(spec, paths)
        result = run_approved(cluster, plan)
        _, onnx = cluster.run(cluster.plan(spec, paths))

    tables = [pd.read_csv(path, na_values="?").assign(party=f"site{rank}") for rank, path in enumerate(paths)]
    table = pd.concat(tables, ignore_index=True).query("age >= 35").dropna(subset="exang")
    fit = smf.logit(f"ill ~ {formula}", table.assign(ill=1 * (table.num > 0))).fit(disp=0)
    print(result.warnings)
    assert_pooled(result.model, fit.params.rename(NAMES).to_dict(), fit.bse.rename(NAMES).to_dict())
    assert result.model.rows == fit.nobs
    used = table.loc[fit.fittedvalues.index]
    assert np.abs(Predictor(onnx).predict_proba(used)[:, 1] - fit.predict()).max() < 1e-3
