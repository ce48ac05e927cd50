"""How a study becomes jobs, shares a privacy budget, and binds its plans to one signature."""

import json
from fractions import Fraction

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support.cluster import plan_of

from mpc_service.client.formula_drafts import formula_job, is_formula
from mpc_service.contract.errors import InputError, JobError
from mpc_service.contract.job.schema import Column, Schema
from mpc_service.contract.job.sections import Privacy
from mpc_service.contract.job.signatures import SignedJob
from mpc_service.contract.members import signing
from mpc_service.contract.plan.study_part import analysis_id
from mpc_service.contract.privacy.guarantee import study_guarantee
from mpc_service.contract.privacy.study_budget import divide
from mpc_service.contract.validation.study import job_or_study, jobs_of, parse_job_or_study, signed_job_of
from mpc_service.contract.wire.views import Dataset

NUMBER = {"type": "number"}
OLD, TALL = {"column": "a", "at_least": 1}, {"column": "b", "at_least": 2}
SHARED = {"label": {"column": "y", "type": "number"}, "features": {"a": NUMBER}, "holdout": 0.1, "where": [OLD]}
FIT = {"model": {"kind": "linear"}}
MEAN = {"task": "statistics", "statistics": {"b": {"kind": "mean", "column": "b"}}}
STUDY = {"title": "Heights", "data": SHARED, "analyses": {"fit": FIT, "mean": MEAN}}
SCHEMA = Schema(rows=100, columns=dict.fromkeys("aby", Column(type="number", range=(0, 9))))
CATALOGUES = {party: {"data": SCHEMA} for party in ("north", "south", "west")}
KEY = signing.new_key()


def with_analyses(**analyses):
    return STUDY | {"analyses": analyses}


def plans_of(written, signed=None):
    study = job_or_study(written)
    study_id = signed.study_id if signed else "study-1"
    jobs = {name: job.model_dump(exclude_unset=True) for name, job in study.jobs().items()}
    plans = {name: plan_of(job, CATALOGUES, analysis_id(study_id, name)) for name, job in jobs.items()}
    parties = {name: plan.parties for name, plan in plans.items()}
    return {
        name: plan.model_copy(update={"study": study.part(study_id, name, parties), "signed": signed})
        for name, plan in plans.items()
    }


def test_an_analysis_adds_to_the_shared_data():
    own = {"holdout": 0, "where": [TALL], "features": {"b": NUMBER, "A": NUMBER | {"range": [0, 5]}}}
    data = job_or_study(with_analyses(fit=FIT | {"data": own})).job("fit").data
    assert (data.holdout, [rule.column for rule in data.where], data.label.column) == (0, ["a", "b"], "y")
    assert [(name, feature.range) for name, feature in data.features.items()] == [("A", (0, 5)), ("b", None)]


def test_a_task_takes_only_the_shared_keys_that_it_can_use():
    study = job_or_study(STUDY | {"data": SHARED | {"weights": "b", "incomplete": "drop"}})
    data = study.job("mean").data
    assert (data.label, data.holdout, data.weights, data.features, len(data.where)) == (None, 0, None, None, 1)
    assert study.notes() == ["The shared data.weights does not apply to mean, whose task cannot use it."]


@pytest.mark.parametrize("is_own", [False, True])
def test_statistics_keep_a_shared_feature_s_codes_if_it_is_an_operand_too(is_own):
    operands = {"operands": {"A": {"missing": [8]}}}
    shared = {"features": {"a": NUMBER | {"missing": [9]}}, "where": ["a > 1"]} | ({} if is_own else operands)
    study = job_or_study({"data": shared, "analyses": {"mean": MEAN | {"data": operands if is_own else {}}}})
    assert study.job("mean").data.missing_codes("a") == [8, 9]


def test_shared_declarations_reach_every_analysis_that_reads_their_columns():
    shared = SHARED | {"features": {"a": NUMBER | {"missing": [9]}}, "derive": {"tall": "b > 3"}}
    analyses = {"same": FIT | {"formula": "y ~ b"}, "other": FIT | {"formula": "b ~ tall"}, "mean": MEAN}
    plans = plans_of({"data": shared, "analyses": analyses})
    assert [plan.job.data.missing_codes("a") for plan in plans.values()] == [[9]] * 3
    assert [list(plan.job.data.features) for plan in plans.values()] == [["b"], ["tall"], ["b"]]


@pytest.mark.parametrize(
    ("formula", "data", "kind"),
    [
        ("y ~ a", {}, "linear"),
        ("ill ~ a", {}, "logistic"),
        ("y > 3 ~ a", {}, "logistic"),
        ("log(y) ~ a", {}, "linear"),
        ("tall ~ a", {"derive": {"tall": "b > 3"}}, "logistic"),
        ("Surv(y, ill) ~ a", {}, "cox"),
    ],
)
def test_a_formula_without_a_kind_gets_one_that_is_announced(formula, data, kind):
    more = {"ill": Column(type="number", range=(0, 1), values=["0", "1"]), "a ~ b": SCHEMA.columns["a"]}
    dataset = Dataset(name="data", parties=dict.fromkeys(CATALOGUES, Schema(rows=100, columns=SCHEMA.columns | more)))
    assert is_formula(formula, dataset)
    assert not is_formula("a ~ b", dataset)
    job, (note,) = formula_job(formula, None, dataset, None, data)
    assert (job["model"]["kind"], job["data"]["holdout"]) == (kind, 0)
    assert kind in note.lower()
    assert formula_job(formula, "trees", dataset, None, data)[1] == []


@pytest.mark.parametrize(
    ("changes", "keys"),
    [
        (with_analyses(a=FIT, b={"model": {"kind": "?"}}, c=FIT | {"x": 1}), ["analyses.b.model.kind", "analyses.c.x"]),
        (with_analyses(a=FIT, b=MEAN | {"data": {"holdout": 0.3}}), ["analyses.b.data.holdout"]),
        (with_analyses(a=FIT | {"data": 3}), ["analyses.a.data"]),
        (with_analyses(a=MEAN), ["data.label"]),
        (with_analyses(a=FIT, A=FIT), ["analyses"]),
        (with_analyses(a=FIT | {"privacy": {"epsilon": 1}}), ["analyses.a.privacy"]),
        ({"analyses": {"../up": FIT}}, ["analyses.../up.[key]"]),
        ({"analyses": {}}, ["analyses"]),
        ({"data": SHARED | {"datset": "x"}}, ["data.datset"]),
        ({"data": SHARED | {"dataset": "\ud800"}}, ["data"]),
        ({"data": {"missing": ["x" * 100_000]}, "analyses": {f"a{n}": FIT for n in range(50)}}, ["analyses"]),
        ({"privacy": {"epsilon": 0.015}}, ["privacy.epsilon"]),
        ({"privacy": {"epsilon": 1, "delta": 1e-10}}, ["privacy.delta"]),
        ({"privacy": {"epsilon": 1}, "adds_to": "study-1"}, ["adds_to"]),
        ({"privacy": {"epsilon": 1}} | with_analyses(a=FIT | {"privacy": {"epsilon": 2}}), ["privacy.epsilon"]),
        ({"privacy": {"epsilon": 1}} | with_analyses(a=FIT | {"privacy": {"unit": "a"}}), ["analyses.a.privacy.unit"]),
    ],
)
def test_a_wrong_study_is_refused_at_its_keys(changes, keys):
    with pytest.raises(JobError) as refusal:
        jobs_of(parse_job_or_study(json.dumps(STUDY | changes).encode(), is_json=True))
    assert [key for key, _ in refusal.value.faults] == keys


@settings(deadline=None, max_examples=60)
@given(st.floats(0.01, 50), st.floats(1e-8, 0.01), st.lists(st.none() | st.floats(0.01, 2), min_size=1, max_size=9))
def test_the_parts_of_a_budget_never_add_up_to_more_than_it(epsilon, delta, stated):
    try:
        parts = divide(Privacy(epsilon=epsilon, delta=delta), dict(enumerate(stated)), []).values()
    except JobError:
        assume(False)
    assert sum(Fraction(str(part.epsilon)) for part in parts) <= Fraction(str(epsilon))
    assert 0.999 * delta < sum(Fraction(str(part.delta)) for part in parts) <= Fraction(str(delta))
    assert None not in stated or sum(part.epsilon for part in parts) > 0.999 * epsilon


def test_a_private_study_divides_its_budget_and_states_the_whole():
    private = with_analyses(big=MEAN | {"privacy": {"epsilon": 0.6}}, a=MEAN, b=MEAN)
    private |= {"data": {}, "privacy": {"epsilon": 1}}
    study, plans = job_or_study(private), plans_of(private)
    assert [1 / each for plan in plans.values() for each in plan.noise.multipliers.values()] == pytest.approx(
        [0.6, 0.2, 0.2]
    )
    assert "big has epsilon 0.6; a has epsilon 0.2" in study.notes()[0]
    whole = study_guarantee(plans["a"].study.budget, {"a": plans["a"]})  # The others may have failed after spending.
    assert (whole.epsilon, whole.delta) == (1, 0)
    with_model = job_or_study(STUDY | {"privacy": {"epsilon": 1}})
    assert [job.privacy.delta for job in with_model.jobs().values()] == [with_model.budget.delta, None] == [1e-7, None]


def test_a_guarantee_is_stated_only_if_the_analyses_keep_to_it():
    written = with_analyses(a=FIT, b=FIT, c=MEAN)
    plans = plans_of(written | {"privacy": {"epsilon": 0.3, "delta": 3e-6}})
    budget = plans["a"].study.budget
    assert study_guarantee(budget, plans).epsilon == 0.3
    for changes, others in [({"epsilon": 0.29}, {}), ({"delta": 1e-6}, {}), ({}, {"c": plans_of(written)["c"]})]:
        with pytest.raises(JobError, match="do not keep to the study's budget"):
            study_guarantee(budget.model_copy(update=changes), plans | others)


@pytest.fixture(scope="module")
def signed_plans():
    written = with_analyses(fit=FIT, mean=MEAN | {"data": {"parties": ["north", "west"]}})
    return plans_of(written, SignedJob.create(json.dumps(written), KEY, is_study=True))


@pytest.mark.parametrize(
    "changes",
    [
        {"title": "Weights"},
        {"purpose": "Another"},
        {"adds_to": "study-1"},
        {"id": "study-1"},
        {"analysis": "mean"},
        {"analyses": {"fit": ["north", "south", "west"]}},
        {"analyses": {"fit": ["north", "south", "west"], "mean": ["south", "west"]}},
    ],
)
def test_a_plan_cannot_say_other_things_of_its_study_than_were_signed(signed_plans, changes):
    plan = signed_plans["fit"]
    assert signed_job_of(plan).model.kind == "linear"
    part = plan.study.model_copy(update=changes)
    with pytest.raises(InputError, match="do not trust"):
        signed_job_of(plan.model_copy(update={"study": part, "id": part.job_id}))


def test_an_analysis_runs_only_as_signed_and_under_its_own_id(signed_plans):
    plan = signed_plans["fit"]
    other_rows = plan.job.model_copy(update={"data": plan.job.data.model_copy(update={"where": []})})
    for changes in ({"id": "job-again"}, {"job": other_rows}, {"study": None, "id": plan.signed.job_id}):
        with pytest.raises(InputError, match="do not trust"):
            signed_job_of(plan.model_copy(update=changes))


@pytest.mark.parametrize("is_study", [False, True])
def test_neither_kind_of_signature_passes_for_the_other(is_study):
    public = signing.public_text(signing.load_key(KEY).public_key())
    signed = SignedJob.create("{}", KEY, is_study)
    assert SignedJob.from_header("{}", signed.header, is_study).is_signed_by(public)
    assert not SignedJob.from_header("{}", signed.header, not is_study).is_signed_by(public)
