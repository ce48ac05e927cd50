"""The jobs of a language model: what is refused, what planning fills in, and what the noise is accounted as."""

import json
import math

import numpy as np
import pytest
from support.cluster import plan_of
from support.language import language_job

from mpc_service.contract.errors import JobError
from mpc_service.contract.job.base_models import KNOWN_BASES, USUAL_BASE, USUAL_CHAT_BASE
from mpc_service.contract.job.parsing import validated
from mpc_service.contract.job.schema import Column, Schema
from mpc_service.contract.privacy.mechanisms import MINOR_WEIGHT, noise_standard_deviation, releases_of
from mpc_service.contract.results.perplexity import noisy_perplexity, perplexity_notes
from mpc_service.contract.validation.draft import Job
from mpc_service.contract.validation.plans import check_memory
from mpc_service.contract.validation.signed_jobs import departure
from parties.node.admission import read_plan
from parties.node.dry_run import dry_run

MODEL = {"kind": "language", "base": USUAL_BASE}
TEXT = Column(type="text", characters=128)
COLUMNS = {"prompt": TEXT, "text": TEXT, "messages": TEXT, "person": Column(type="id")}
SCHEMA = Schema(rows=21_000, columns=COLUMNS | {"age": Column(type="number", range=(0, 100))})


def planned(job, schema=SCHEMA, **options):
    validated(Job, job)
    return plan_of(job, {party: {"data": schema} for party in "ab"}, **options)


@pytest.fixture(scope="module")
def plan():
    job = language_job(MODEL, data={"holdout": 0.1}, privacy={"epsilon": 3}, training={"steps": 72, "batch_size": 96})
    return planned(job)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"privacy": None}, "privacy: gradients reveal"),
        ({"privacy": None, "task": "evaluate", "training": {}}, "privacy: an exact perplexity"),
        ({"task": "predict", "training": {}}, "task: a language model is trained or evaluated"),
        ({"model": {"kind": "language"}}, "model.base: this is required"),
        ({"model": MODEL | {"base": "someone/else"}}, "model.pin: this is required"),
        ({"model": MODEL | {"base": "../../etc"}}, "model.base: give a name on the hub"),
        ({"model": MODEL | {"examples": {"a": "b"}}}, "model.examples: these make a few-shot baseline"),
        ({"model": MODEL | {"rank": 200}}, "parameters and the limit"),
        ({"model": {"kind": "logistic"}}, "cannot learn a text label; use language"),
        ({"training": {"epochs": 3}}, "planned in steps"),
        ({"training": {"mode": "shared"}}, "too large for shares"),
        ({"release": "none"}, "every party learns a federated model"),
        ({"data": {"label": {"column": "age", "type": "text"}}}, "is number at a; give it texts"),
        ({"data": {"label": {"column": "messages", "type": "chat"}}}, "it has no chat template"),
    ],
)
def test_a_job_that_cannot_run_is_refused_with_its_cause(change, message):
    with pytest.raises(JobError, match=message):
        planned(language_job(MODEL) | change)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"features": {"age": {"type": "number"}}}, "at most one: the prompt"),
        ({"split": "columns", "id": "person"}, "must have its texts whole"),
        ({"derive": {"prompt": "age + 1"}}, "cannot be derived"),
        ({"holdout": 0, "scored_rows": 10}, "data.scored_rows: this is for the perplexity"),
    ],
)
def test_data_that_does_not_suit_a_language_model_is_refused(data, message):
    with pytest.raises(JobError, match=message):
        planned(language_job(MODEL, data=data))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"training": {"steps": 5}}, "training.steps: this is for kind: language"),
        ({"training": {"clip": 0.1}}, "training.clip: it should be greater than or equal to 0.25"),
        ({"model": {"kind": "linear", "base": USUAL_BASE}}, "model.base: this belongs to kind: language"),
    ],
)
def test_other_kinds_refuse_its_keys(change, message):
    job = {"data": {"label": {"column": "age", "type": "number"}}, "model": {"kind": "linear"}}
    with pytest.raises(JobError, match=message):
        validated(Job, job | {"privacy": {"epsilon": 1}} | change)


def test_a_rule_cannot_choose_the_holdout():
    with pytest.raises(JobError, match="would show whom a rule holds out"):
        validated(Job, language_job(MODEL, data={"holdout": {"column": "age", "at_least": 70}}))


def test_examples_can_only_be_written_in_the_job():
    for examples in (
        {"dataset": "data", "rows": [1, 2]},
        [{"prompt": "a"}],
        [{"prompt": "a", "text": "b", "line": "3"}],
    ):
        with pytest.raises(JobError, match=r"model\.examples"):
            planned(language_job(MODEL | {"examples": examples}, task="evaluate"))
    assert planned(language_job(MODEL | {"examples": [{"Prompt": "a", "text": "b"}]}, task="evaluate")).only_sums


def test_the_steps_cost_the_jobs_epsilon_by_another_accountant(plan):
    from opacus.accountants import PRVAccountant

    steps = releases_of(plan)["steps"]
    assert (steps.times, steps.rate, steps.sensitivity) == (72, 96 / 37_800, 0.1)
    accountant = PRVAccountant()
    accountant.history = [(steps.multiplier, steps.rate, steps.times)]
    assert 2.9 < accountant.get_epsilon(1e-5) < 3.02
    metrics = releases_of(plan)["metrics"]
    assert metrics.rate == pytest.approx(1000 / 4200) and metrics.is_apart


def test_the_defaults_are_announced_and_the_learning_rate_falls_with_more_noise(plan):
    assert "By default, training has learning_rate 2.6, clip 0.1." in plan.notes
    few_rows = planned(
        language_job(MODEL, privacy={"epsilon": 1}, training={}), SCHEMA.model_copy(update={"rows": 200})
    )
    assert few_rows.job.training.learning_rate < 0.5
    assert any("steps 72, batch_size 96" in note for note in few_rows.notes)


def test_a_node_holds_a_plan_to_the_signed_job_and_its_pin(plan):
    asked = validated(Job, language_job(MODEL, "documents", privacy={"unit": "person"}, training={}))
    honest = planned(asked.model_dump(exclude_unset=True))
    assert departure(asked, read_plan(honest.model_dump_json())) is None
    for section, change, key in [
        ("model", {"pin": KNOWN_BASES[USUAL_CHAT_BASE].pin.model_dump()}, "model.pin.digest"),
        ("data", {"features": {"prompt": {"type": "text"}}}, "data.features"),
    ]:
        document = json.loads(honest.model_dump_json())
        document["job"][section] |= change
        assert departure(asked, read_plan(json.dumps(document))) == key


def test_a_model_that_cannot_fit_in_an_owners_memory_is_refused(plan):
    check_memory(plan, "a", 3 * 10**9)
    check_memory(plan, "dealer", 10**9)
    with pytest.raises(JobError, match=r"the limit at a is 1.50 GB; use a smaller model or a shorter model.context"):
        check_memory(plan, "a", 15 * 10**8)


def test_the_quote_has_the_owners_time(plan, monkeypatch):
    monkeypatch.setattr("parties.node.dry_run.operations_per_second", lambda: 1e11)
    tokens = 48 * (1.5 * 72 * 96 + 1000) / 2
    assert dry_run(plan).owner_seconds == pytest.approx(2 * 134_515_008 * tokens / 1e11)


def test_the_interval_covers_the_exact_perplexity_as_often_as_it_says(plan):
    cap = 2 + math.log(49_152)
    exact = np.array([400 * (2 * math.log(6) / cap - 1), 400, 1000 * MINOR_WEIGHT, 0])
    noise = np.random.default_rng(0).normal(0, noise_standard_deviation(plan, "metrics"), (600, 4))
    intervals = np.array([noisy_perplexity(plan, sums).perplexity_interval for sums in exact + noise])
    assert 0.92 < ((intervals[:, 0] < 6) & (intervals[:, 1] > 6)).mean() < 0.98
    assert noisy_perplexity(plan, exact / 100) is None
    assert "at that cap" not in perplexity_notes(plan, exact)[-1]
    assert "About 200 privacy units were at that cap" in perplexity_notes(plan, np.array([0, 400, 400, 75]))[-1]
