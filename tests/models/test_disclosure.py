"""When the disclosure limits apply: under the owners' policies, to stored models, and to the reference jobs."""

import re

import pytest
from lifelines.datasets import load_rossi
from support.cluster import plan_of
from support.disclosure import (
    FEW_STEPS,
    MODELS,
    ONE_EPOCH,
    TABLE,
    WARD,
    X,
    changed,
    limit_in,
    run,
    spread,
)
from support.oracles import deal, job
from support.owners import ask, policy, refusal_of, run_approved
from support.public_data import credit_owners

from mpc_service.contract.validation.draft import parse_job
from parties.node import log
from parties.node.vault import Vault


@pytest.mark.slow
def test_one_owner_who_enforces_is_enough_and_the_strictest_count_applies(clusters):
    table = changed(spread(7), ward="d")
    with policy(clusters(2), ranks=[1]) as cluster:
        assert run(cluster, MODELS["linear"], table).disclosure.enforced
        with policy(cluster, "least_count: 8", enforce=False, ranks=[0]):
            assert limit_in(refusal_of(run, cluster, MODELS["linear"], table)) == ("cell", "ward")


def test_owners_who_warn_release_the_result_and_it_names_every_breach(clusters):
    cluster, features = clusters(2), WARD | {"id": {"type": "number", "range": [0, 300]}}
    result = run(cluster, job("linear", features=features), changed([0], ward="d"))
    named = [("identifier", "id"), ("cell", "ward"), ("leverage", "ward")]
    assert [(breach.limit, breach.term) for breach in result.disclosure.breaches] == named
    assert [limit_in(warning) for warning in result.warnings] == named
    assert result.model.coefficients["ward=d"] and not result.disclosure.enforced
    for home in cluster.homes[:2]:
        told = [
            entry.details["limits"] for entry in log.verified(log.lines(home), home.card()) if entry.event == "breached"
        ]
        assert told == ["identifier id, cell ward", "leverage ward"]


@pytest.mark.parametrize("task", ["evaluate", "predict"])
def test_the_limits_hold_for_a_stored_model(clusters, task):
    stored = (cluster := clusters(2)).store(job("logistic", training=FEW_STEPS, features=X), deal(TABLE, 1, 1))

    def use(rule):
        spec = {"task": task, "model": {"id": stored.card.id}, "data": {"where": [rule]}}
        return run_approved(
            cluster, cluster.plan(spec, deal(changed([0], age=80), 1, 1), source=stored.card), stored.words
        )

    with policy(cluster):
        assert limit_in(refusal_of(use, {"column": "id", "in": [0]})) == ("identifier", "id")
        if task == "evaluate":
            assert limit_in(refusal_of(use, {"column": "age", "in": [80]})) == ("rows", None)


def test_a_secret_model_that_was_trained_past_a_limit_is_not_released(clusters):
    cluster, tables = clusters(2), deal(changed([0], ward="d"), 1, 1)
    card = cluster.store(MODELS["secret"], tables).card
    catalogues = {home.path.name: Vault(home).catalogue() for home in cluster.homes[:2]}
    with policy(cluster):
        release, use = (
            ask(cluster.homes[0], plan_of({"task": task, "model": {"id": card.id}}, catalogues, task, source=card))
            for task in ("release", "predict")
        )
    assert (release.state, use.state) == ("rejected", "pending")
    assert "trained past the disclosure limit 'cell'" in release.reason


def test_nor_is_one_that_the_front_end_named_after_its_parent_as_a_brought_model_is(clusters):
    cluster, tables = clusters(2), deal(changed([0], ward="d"), 1, 1)
    parent = cluster.store(MODELS["secret"] | {"release": "analyst"}, tables)
    spec = {"model": {"id": "model-test"}, "training": ONE_EPOCH, "release": "none"}
    plan = cluster.plan(spec, tables, source=parent.card.model_copy(update={"id": "model-test"}))
    cluster.run(plan, parent.words)
    assert plan.model.card.id == plan.model.card.settings.id
    release = plan_of(
        {"task": "release", "model": {"id": plan.model.card.id}}, {}, "job-release", source=plan.model.card
    )
    with policy(cluster):
        assert ask(cluster.homes[0], release).state == "rejected"


# The most that each reference job may send, in MB on all links.
MOST_TRAFFIC = {"heart": 14, "heart-sites": 20, "rossi-cox": 14, "credit-columns": 700}


@pytest.mark.slow
@pytest.mark.parametrize("name", MOST_TRAFFIC)
def test_the_reference_jobs_run_under_the_limits_and_within_their_traffic(clusters, reference, name):
    text = (reference / f"jobs/{name}.yaml").read_text()
    tables = sorted((reference / "data/heart").glob("*.csv"))
    for rank, path in enumerate(tables):
        text = re.sub(rf"\b{path.stem}\b", f"site{rank}", text)
    if not name.startswith("heart"):
        tables = deal(load_rossi(), 1, 1, 1) if name == "rossi-cox" else credit_owners(reference)
    spec = parse_job(text.encode(), False)
    with policy(clusters(len(tables))) as cluster:
        result, _ = cluster.train(spec, tables)
    assert (result.disclosure.enforced, result.disclosure.breaches) == (True, [])
    assert sum(outcome.usage.bytes for outcome in cluster.outcomes) <= 1e6 * MOST_TRAFFIC[name]
    if name == "credit-columns":
        assert result.metrics.auc == pytest.approx(0.725, abs=0.03)
        return
    term, value, error = {
        "heart": ("sex", 1.41544, 0.22746),
        "heart-sites": ("cp=4", 1.53860, 0.38815),
        "rossi-cox": ("fin", -0.34915, 0.19029),
    }[name]
    assert (result.model.coefficients[term], result.model.standard_errors[term]) == pytest.approx(
        (value, error), abs=1e-4
    )
    notes = {
        "heart": ["Whole numbers that may be codes of categories are used as quantities, in 'cp'"],
        "heart-sites": ["A main effect beside an interaction is the effect where the other factor is 0"],
        "rossi-cox": [],
    }[name]
    assert len(result.warnings) == len(notes)
    assert all(map(str.startswith, result.warnings, notes))
