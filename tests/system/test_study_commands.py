"""Whole studies, as an analyst runs them from the command line and from Python, on real and on made-up tables."""

import copy
import json
import os
import re

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from support import programs

from mpc_service.client.finished_study import verify_study
from mpc_service.contract.errors import ServiceError
from mpc_service.contract.members import signing
from mpc_service.contract.receipts import VerificationError
from mpc_service.contract.results.summary import MADE_UP
from mpc_service.contract.validation.study import Study
from mpc_service.local import LocalConsortium

pytestmark = pytest.mark.slow

_RANDOM = np.random.default_rng(0)
TABLE = pd.DataFrame({"a": _RANDOM.standard_t(3, 300), "ward": _RANDOM.choice(["x", "y", "z"], 300), "flat": 1})
TABLE["y"] = (TABLE.a + (TABLE.ward == "z") + _RANDOM.logistic(size=300) > 0).astype(int)
LOGISTIC = {"model": {"kind": "logistic"}}
STUDY = {
    "title": "Wards",
    "data": {
        "holdout": 0,
        "label": {"column": "y", "type": "binary", "negative": [0], "positive": [1]},
        "features": {"a": {"type": "number"}},
    },
    "analyses": {
        "crude": LOGISTIC,
        "broken": LOGISTIC
        | {"data": {"label": {"column": "flat", "type": "binary", "negative": [0], "positive": [1]}}},
        "adjusted": LOGISTIC | {"data": {"features": {"ward": {"type": "category"}}}},
    },
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made = tmp_path_factory.mktemp("study")
    (made / "study.json").write_text(json.dumps(STUDY))
    (made / "key").write_bytes(signing.new_key())
    return made


@pytest.fixture(scope="module")
def consortium(folder):
    files = {"north": folder / "north.csv", "south": folder / "south.csv"}
    TABLE[:170].to_csv(files["north"], index=False)
    TABLE[170:].to_csv(files["south"], index=False)
    with programs.shared_fork_server(), LocalConsortium(files, "data") as running:
        yield running


@pytest.fixture(scope="module")
def analyst(consortium, folder):
    environment = os.environ | {"MPC_SERVICE_URL": consortium.url, "MPC_SERVICE_TOKEN": consortium.token}
    return lambda *arguments: programs.run("mpc-service", *arguments, env=environment, cwd=folder)


@pytest.fixture(scope="module")
def submitted(analyst, folder):
    stale = folder / "out/analyses/broken"
    stale.mkdir(parents=True)
    (stale / "result.json").write_text("an earlier run's")
    return analyst("submit", "study.json", "--key=key", "--json", "--out=out")


def test_an_analysis_that_fails_does_not_stop_the_rest(submitted, folder):
    assert submitted.returncode == 3, submitted.stderr
    assert "broken has no result. The label 'flat' is the same in all training rows" in submitted.stderr
    result = json.loads(submitted.stdout)
    assert (list(result["analyses"]), list(result["failures"])) == (["crude", "adjusted"], ["broken"])
    out = folder / "out"
    assert json.loads((out / "result.json").read_text()) == result
    saved = {str(path.relative_to(out / "analyses")) for path in out.glob("analyses/*/*")}
    assert saved == {f"{name}/{file}" for name in result["analyses"] for file in ("result.json", "model.onnx")}
    assert [path.parent for path in out.rglob("report.html")] == [out]
    assert MADE_UP not in submitted.stdout


def test_nested_analyses_get_the_likelihood_ratio_test_of_the_pooled_rows(submitted):
    smaller, larger = (smf.logit(formula, TABLE).fit(disp=0) for formula in ("y ~ a", "y ~ a + ward"))
    (test,) = json.loads(submitted.stdout)["likelihood_ratio_tests"]
    assert (test["smaller"], test["larger"], test["df"]) == ("crude", "adjusted", 2)
    assert test["chi2"] == pytest.approx(2 * (larger.llf - smaller.llf), abs=0.01)


def test_a_saved_study_is_verified_with_its_models(submitted, analyst, folder):
    verified = analyst("verify", "out/result.json")
    assert verified.stdout.count("as north, south signed it, and so is its model") == 2, verified.stderr
    model = folder / "out/analyses/crude/model.onnx"
    model.write_bytes(model.read_bytes() + b" ")
    assert "is not the model" in analyst("verify", "out/result.json").stderr


def _swap(result):
    result["analyses"] = dict(zip(result["analyses"], reversed(result["analyses"].values()), strict=True))


@pytest.mark.parametrize(
    ("forge", "message"),
    [
        (_swap, "is not that analysis"),
        (lambda result: result.update(id="study-other"), "is not that analysis"),
        (lambda result: result.update(title="Other"), "its title"),
        (lambda result: result.update(failures={}), "does not account for"),
        (lambda result: result["likelihood_ratio_tests"][0].update(p=0.5), "its tests"),
        (lambda result: result["analyses"]["crude"].update(rows=1), "changed after"),
    ],
)
def test_a_changed_study_result_is_not_genuine(submitted, forge, message):
    result = json.loads(submitted.stdout)
    forge(result)
    with pytest.raises(VerificationError, match=message):
        verify_study(json.dumps(result).encode())


def test_the_client_holds_the_results_to_the_study_that_it_sent(submitted, consortium):
    study_id = json.loads(submitted.stdout)["id"]
    finished = consortium.client.finished_study(study_id, study=Study.model_validate(STUDY))
    assert list(finished["adjusted"].coef_.index) == ["a", "ward=y", "ward=z"]
    with pytest.raises(KeyError, match="same in all training rows"):
        finished["broken"]
    other = copy.deepcopy(STUDY)
    other["analyses"]["adjusted"]["model"] = {"kind": "logistic", "l2": 1}
    with pytest.raises(ServiceError, match=r"adjusted unlike your study, in model\.l2"):
        consortium.client.finished_study(study_id, study=Study.model_validate(other))


def test_a_formula_is_fitted_in_one_call(consortium, capsys):
    fitted = consortium.client.train("a ~ ward", progress=False)
    assert "'a' gets a linear regression" in capsys.readouterr().err
    np.testing.assert_allclose(fitted.coef_, smf.ols("a ~ ward", TABLE).fit().params[1:], atol=1e-3)


def test_a_study_is_checked_quoted_and_listed(submitted, analyst, folder):
    assert "The study is valid: the analyses crude, broken, adjusted." in analyst("check", "study.json").stdout
    means = {"task": "statistics", "statistics": {"a": {"kind": "mean", "column": "a"}}}
    cheap = {"analyses": {"all": means, "some": means | {"data": {"where": ["a > 0"]}}}, "privacy": {"epsilon": 1}}
    (folder / "cheap.json").write_text(json.dumps(cheap))
    quote = json.loads(analyst("quote", "cheap.json", "--json").stdout)
    assert [own["privacy"]["epsilon"] for own in (*quote["analyses"].values(), quote)] == [0.5, 0.5, 1]
    assert quote["charges"] == pytest.approx({"north": 1, "south": 1})
    assert quote["bytes"] == sum(own["bytes"] for own in quote["analyses"].values())
    assert "partial" in analyst("studies", "list").stdout


def test_a_mock_run_has_the_real_plan_asks_nobody_and_is_marked(submitted, analyst, consortium, folder):
    (folder / "one.json").write_text(json.dumps(STUDY | {"analyses": {"adjusted": STUDY["analyses"]["adjusted"]}}))
    jobs_before = len(list(consortium.client.jobs()))
    done = analyst("submit", "one.json", "--mock", "--out=mock")
    assert done.returncode == 0, done.stderr
    assert len(list(consortium.client.jobs())) == jobs_before

    real, mock = (
        json.loads(json.loads(text)["analyses"]["adjusted"]["receipts"]["plan"])
        for text in (submitted.stdout, (folder / "mock/result.json").read_text())
    )
    assert mock["notes"] == [MADE_UP, *real["notes"]]
    assert [mock[key] for key in ("job", "rows", "complete")] == [real[key] for key in ("job", "rows", "complete")]
    assert MADE_UP in done.stdout
    assert MADE_UP in analyst("verify", "mock/result.json").stdout
    for path in (folder / "mock").rglob("[!.]*.*"):
        assert path.suffix == ".docx" or re.search(b"(?i)made.up", path.name.encode() + path.read_bytes()), path
