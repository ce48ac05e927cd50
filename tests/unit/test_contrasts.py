"""Reading a contrast's text, and the jobs that may have contrasts."""

import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.cluster import plan_of
from support.oracles import NUMBER, job, private

from mpc_service.contract.errors import JobError
from mpc_service.contract.job.schema import Column, Schema
from mpc_service.contract.models.contrasts import read_contrast

NAMES = ["exang", "sex", "exang:sex", "cp=1", "cp=-1", "I(thalach/10)", "age=[40,50)", "2 way", "a", "a-sex"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("exang + exang:sex", {"exang": 1, "exang:sex": 1}),
        ("-cp=1-cp=-1", {"cp=1": -1, "cp=-1": -1}),
        ("2*I(thalach/10)/4 + 1e1 * age=[40,50)", {"I(thalach/10)": 0.5, "age=[40,50)": 10}),
        ("(2 way + sex) * (1 - 3) + sex", {"2 way": -2, "sex": -1}),
        ("a-sex", {"a-sex": 1}),
        ("a - sex", {"a": 1, "sex": -1}),
    ],
)
def test_a_contrast_is_read_by_the_models_own_names(text, expected):
    assert list(read_contrast("key", text, NAMES)) == [expected.get(name, 0) for name in NAMES]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sex + exagn", "no coefficient 'exagn', at character 7; did you mean 'exang'"),
        ("sex:exang", "did you mean 'exang:sex'"),
        ("cp", "did you mean 'cp=1' or 'cp=-1'"),
        ("cp=10", "no coefficient 'cp=10'.*reference level"),
        ("I(thalach/5)", r"did you mean 'I\(thalach/10\)'"),
        ("__import__('os')", "it has 'exang', 'sex'"),
        ("exang * sex", "a contrast is linear"),
        ("1 / sex", "a contrast is linear"),
        ("sex / 0", "divides by 0"),
        ("sex + 1", "remove the one that is added"),
        ("sex - sex", "no coefficient is left"),
        ("2 sex", "missing at character 3"),
        ("sex ** 9", "missing at character 6"),
        ("(sex", "closing parenthesis is missing at the end"),
        ("1e999 * sex", "a multiplier lies from"),
        ("(" * 2000 + "sex", "nested parentheses"),
    ],
    ids=lambda value: value[:20],
)
def test_a_wrong_contrast_is_told_its_fault(text, message):
    with pytest.raises(JobError, match=message):
        read_contrast("key", text, NAMES)


@settings(max_examples=100, deadline=None, database=None)
@given(st.lists(st.sampled_from([*NAMES, *"+-*/() .e", "0", "1e308"]) | st.text(max_size=2), max_size=12))
def test_any_text_gives_a_contrast_or_a_job_error(pieces):
    with contextlib.suppress(JobError):
        assert read_contrast("key", "".join(pieces), NAMES).any()


def _asking(text, kind="linear", **keys):
    return job(kind, NUMBER, {"contrasts": {"c": text}}, **keys)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (_asking("x + y"), "model.contrasts.c: the model has no coefficient 'y'"),
        (_asking("z", offset="z"), "no coefficient 'z'"),
        (_asking("x", "trees"), "model.contrasts: this belongs to kind"),
        (_asking("x", training={"epochs": 2}), "model.contrasts: this needs Newton's method"),
        (private(_asking("x")), "model.contrasts: private training lacks this"),
    ],
)
def test_a_contrast_is_refused_where_it_cannot_be_worked_out(spec, message):
    columns = {name: Column(type="number", range=(0, 100)) for name in "xyz"}
    with pytest.raises(JobError, match=message):
        plan_of(spec, {party: {"data": Schema(rows=100, columns=columns)} for party in ("a", "b")})
