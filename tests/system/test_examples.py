"""The scripts in examples/, and what the docs say of them."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.oracles import assert_pooled, pooled_fit
from support.programs import shared_fork_server

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(name):
    with shared_fork_server():
        return SimpleNamespace(**runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__"))


def test_a_plain_gradient_shows_its_image_and_a_noisy_sum_does_not():
    found = run("leaks/gradient")
    assert found.plain > 0.999
    assert abs(found.noisy) < 0.05


def test_scrambled_images_come_back():
    found = run("leaks/scrambling")
    assert found.ours > 0.7 > 0.4 > found.others


def test_filters_hide_no_membership():
    found = run("leaks/filters")
    assert found.labels_only > 0.6
    assert found.refusals == 1


@pytest.mark.data
@pytest.mark.timeout(1800)
def test_a_language_model_gives_up_its_secrets_unless_it_is_private():
    found = run("leaks/language")
    assert found.plain > 0.75 * found.SECRETS
    assert found.private == 0


@pytest.mark.slow
def test_hospitals_by_rows():
    assert run("hospitals_by_rows").accuracy > 0.85


@pytest.mark.slow
def test_a_bank_and_an_insurer_get_the_fit_of_the_joined_table():
    found = run("bank_and_insurer")
    joined = found.bank.join(found.insurer, how="inner")
    assert_pooled(found.model.result.model, *pooled_fit("logistic", joined.drop(columns="claimed"), joined.claimed)[:2])


@pytest.mark.slow
def test_a_bank_and_an_insurer_link_by_name_and_score_an_applicant():
    found = run("score_an_applicant")
    assert (found.trees.result.rows, found.trees.onnx, found.stranger) == (1000, b"", None)
    assert found.looked_up.probabilities == pytest.approx(found.from_a_form.probabilities, abs=1e-4)
    assert found.looked_up.reasons == found.from_a_form.reasons != []


@pytest.mark.slow
def test_a_private_survey():
    found = run("private_survey")
    truth = [len(found.answers), *found.answers.groupby("religious").any_affair.mean()]
    assert ((found.figures.value - truth).abs() < 3 * (found.figures.high - found.figures.low)).all()
    assert found.figures.high.iloc[-1] < found.figures.value.iloc[1]


@pytest.mark.slow
def test_a_secret_model_on_a_buyers_rows():
    found = run("secret_model")
    assert not found.secret.onnx
    assert found.tested.metrics.rows.item() == 599 and found.tested.metrics.accuracy.item() > 0.88
