"""Evaluating, predicting with, releasing and going on from stored models."""

import json

import numpy as np
import pandas as pd
import pytest
from lifelines.utils import concordance_index
from scipy import stats
from sklearn import metrics
from support.cluster import recording, work
from support.oracles import NUMBER, assert_pooled, deal, job, pooled_fit, private, run_onnx
from support.stored_models import DESCENT, FEATURES, KINDS, SURVIVAL, by_columns, people, spec_of
from support.sweeps import slow_except

from mpc_service.contract.errors import InputError, JobError, ServiceError
from mpc_service.contract.job.schema import Budget
from mpc_service.contract.job.signatures import SignedJob
from mpc_service.contract.members import signing
from mpc_service.contract.models.layers import Dense, Net
from mpc_service.contract.tasks.opening import outputs_of
from parties.node.dry_run import dry_run
from parties.node.models import Models
from parties.node.requests import Requests
from parties.node.vault import Vault


@pytest.mark.parametrize(("place", "kind"), slow_except(enumerate(KINDS), (1, "logistic"), (5, "mlp")))
def test_a_secret_model_scores_new_rows_as_it_does_once_released(clusters, place, kind):
    cluster, new = clusters(2 + (kind in ("linear", "trees"))), people(1, gaps=True)
    count = len(cluster.parties)
    stored = cluster.store(spec_of(kind, release="none"), deal(people(0), *[1] * count))
    assert (stored.onnx, stored.result.model.coefficients, stored.result.model.importances) == (b"", None, None)
    onnx = cluster.use(stored, "release", [None] * count)[1]
    expected = run_onnx(onnx, new.fillna({"ward": ""}))
    # Each kind takes one task on each split.
    on_rows, on_columns = [*deal(new, 1, 1), None][:count], [*by_columns(new), None][:count]
    linking = {"data": {"split": "columns", "id": "id"}}
    if place % 2:
        found, used = cluster.use(stored, "evaluate", on_rows)[0].metrics, slice(None)
        cluster.use(stored, "predict", on_columns, release=["site1"], **linking)
        predicted = cluster.predictions(1)[::-1].reset_index()
        assert predicted.iloc[:10, -1].isna().all()
        assert list(predicted.id) == list("'" + new.id[:-10])
        predicted, rows = predicted[10:], slice(10, -10)
    else:
        found, used = cluster.use(stored, "evaluate", on_columns, **linking)[0].metrics, slice(10, -10)
        cluster.use(stored, "predict", [own if own is None else own[["a", "ward", "days"]] for own in on_rows])
        predicted, rows = pd.concat(map(cluster.predictions, range(2))), slice(None)
        assert list(predicted.line) == [*range(2, 102)] * 2
    label = new[stored.card.job.data.label.column][used]
    assert found.rows == len(label)
    if "value" in expected:
        np.testing.assert_allclose(predicted.value, expected["value"][rows], rtol=1e-4)
        if kind == "cox":
            hazards = expected["value"][used]
            gaps = np.subtract.outer(np.log(hazards), np.log(hazards))
            near_ties = ((gaps > 0) & (gaps < 1.2e-4)).sum()  # Each may count as half of one of 7,000 pairs.
            concordance = concordance_index(label, -hazards, new.y[used])
            assert found.concordance == pytest.approx(concordance, abs=1e-6 + near_ties / 14_000)
        else:
            assert found.rmse == pytest.approx(
                metrics.root_mean_squared_error(label, expected["value"][used]), rel=1e-4
            )
    else:
        np.testing.assert_allclose(predicted.filter(like="probability_"), expected["probabilities"][rows], atol=1e-4)
        assert found.accuracy == pytest.approx((expected["label"][used] == label).mean())
        assert found.log_loss == pytest.approx(metrics.log_loss(label, expected["probabilities"][used]), abs=1e-4)
        assert set(predicted.label) <= {0, 1, "'=low", "mid", "top"}


@pytest.fixture(scope="module")
def secret_model(clusters):
    """It is trained once, and `held` puts its shares back for each test."""
    cluster = clusters(2)
    stored = cluster.store(spec_of("logistic", release="none"), deal(people(0), 1, 1))
    return stored, [Models(home).read(stored.card.id) for home in cluster.homes[:-1]]


@pytest.fixture
def held(clusters, secret_model):
    for home, own in zip(clusters(2).homes, secret_model[1], strict=False):
        Models(home).keep(own)
    return secret_model[0]


def test_a_late_release_gives_the_whole_fit(clusters, held):
    table, result = people(0), clusters(2).use(held, "release", [None, None])[0]
    assert_pooled(
        result.model, *pooled_fit("logistic", table[["a"]].assign(**{"ward=y": table.ward == "y"}), table.y)[:2]
    )
    assert not outputs_of(clusters(2).plan(spec_of("logistic", release="none"), deal(table, 1, 1))).keys() & {
        "means",
        "fit",
    }


@pytest.mark.slow
def test_a_released_model_is_evaluated_by_party_at_other_parties(clusters):
    stored, new = clusters(2).store(spec_of("logistic"), deal(people(0), 1, 1)), people(1)
    tables = [new[:120], new[120:196], new[196:]]
    result = clusters(3).use(stored, "evaluate", tables, by_party=True)[0]
    for found, table in zip([result.metrics, *result.metrics_by_party.values()], [new, *tables[:2]], strict=False):
        assert found.auc == pytest.approx(
            metrics.roc_auc_score(table.y, run_onnx(stored.onnx, table)["probabilities"][:, 1])
        )
    assert result.metrics_by_party["site2"] is None
    with pytest.raises(ServiceError, match=r"the front end .* sent another"):
        clusters(2).use(stored._replace(words=stored.words[::-1]), "evaluate", [new, None])


def test_a_private_evaluation_is_near_and_is_charged(clusters, held):
    new, cluster = people(1, 4000), clusters(2)
    new.loc[0, "a"] = 1e5
    plan = cluster.plan(
        private({"task": "evaluate", "model": {"id": held.card.id}}, 3), deal(new, 1, 1), source=held.card
    )
    result = cluster.run(plan)[0]
    assert outputs_of(plan).keys() == {"metrics"}
    assert Requests(cluster.homes[0]).opened(plan.id) == 1
    assert (result.rows, result.metrics.confusion, result.privacy.epsilon) == (None, None, 3)
    assert result.metrics.auc == pytest.approx(metrics.roc_auc_score(new.y, new.a + (new.ward == "y")), abs=0.03)


def test_predictions_reach_their_owner_alone_at_the_quoted_cost(clusters, held):
    cluster = clusters(2)
    plan = cluster.plan({"task": "predict", "model": {"id": held.card.id}}, [None, people(1, 2000)], source=held.card)

    def task(home):
        with recording() as received:
            return work(home, plan), [data for _, tag, data in received if tag == "predictions"]

    (first, second, dealer), heard = zip(*cluster.on_nodes(task), strict=True)
    assert [len(own) for own in heard] == [0, 1, 0]
    assert stats.chisquare(np.bincount(np.frombuffer(heard[1][0], np.uint8))).pvalue > 1e-9
    assert max(len(first.share), len(second.share)) < 200
    run = dry_run(plan)
    assert (run.rounds, run.bytes) == (first.usage.rounds, first.usage.bytes + second.usage.bytes + dealer.usage.bytes)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda table: table.drop(columns="a"), JobError, "does not fit the model(.|\n)*no column 'a'"),
        (lambda table: table.assign(a=table.a * 1e4), InputError, "does not fit the model: values of 'a'.*units"),
        (lambda table: table.assign(ward="z"), InputError, "'ward' holds a value that the job does not list"),
        (lambda table: table.assign(y=1), InputError, "a single class"),
    ],
)
def test_data_that_does_not_fit_is_an_error(clusters, held, change, error, message):
    with pytest.raises(error, match=message):
        clusters(2).use(held, "evaluate", deal(change(people(1)), 1, 1))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"data": {"features": {"a": {"type": "number"}}}}, "data.features: this comes from the stored model"),
        ({"task": "predict", "release": ["site0"]}, "release: .*each owner gets its own"),
        ({"task": "predict", "privacy": {"epsilon": 1}}, "privacy: task: predict has no use"),
        ({"task": "train"}, "model.id: only a model that is trained by epochs"),
        ({"release": "none"}, "release: only a model that is being trained"),
    ],
)
def test_a_wrong_job_is_refused_with_the_mend(clusters, held, keys, message):
    with pytest.raises(JobError, match=message):
        spec = {"task": "evaluate", "model": {"id": held.card.id}} | keys
        clusters(2).plan(spec, deal(people(1), 1, 1), source=held.card)


def test_owners_cap_queries_forbid_metrics_by_party_and_say_what_they_lost(clusters, held):
    cluster, home = clusters(2), clusters(2).homes[0]
    home.write("policy.yaml", b"auto_approve: all\nby_party: false\nqueries: {default: 1, model-stored: 500}")
    plan = cluster.plan({"task": "evaluate", "model": {"id": held.card.id}}, deal(people(1), 1, 1), source=held.card)

    def answer(job_id, **keys):
        asked = plan.model_copy(update={"id": job_id, "job": plan.job.model_copy(update=keys)})
        Requests(home).receive(job_id, asked.model_dump_json())
        return Requests(home).find(job_id).reason

    cluster.run(plan)
    Requests(home).close([plan.id])
    assert answer("second") == ""
    assert "to score 100 more rows" in answer("third")
    Requests(home).close(["second"])
    assert "does not allow metrics by party" in answer("fourth", by_party=True)
    assert answer("fifth") == ""
    path = home.path / "models/model-stored.npz"
    path.write_bytes(path.read_bytes()[:-200])
    assert "has lost or deleted its shares of model-stored" in answer("sixth")


@pytest.mark.parametrize(
    ("release", "privacy"),
    slow_except([("none", None), ("analyst", None), ("analyst", {"epsilon": 20})], ("none", None)),
)
def test_training_goes_on_from_a_stored_model(clusters, release, privacy):
    cluster, table = clusters(2), people(0, 400)
    spec = job(
        "mlp", NUMBER | {"column": "count"}, {"hidden": [8]}, DESCENT | {"learning_rate": 0.05}, exclude=["y", "kind"]
    )
    stored = cluster.store(spec | {"release": release}, deal(table, 1, 1))
    before = run_onnx(stored.onnx or cluster.use(stored, "release", [None, None])[1], table)["value"]

    def after(rate, epochs):
        keys = {"training": {"epochs": epochs, "batch_size": 100, "learning_rate": rate}, "privacy": privacy}
        return run_onnx(cluster.use(stored, "train", deal(table, 1, 1), **keys)[1], table)["value"]

    np.testing.assert_allclose(after(1e-7, 1), before, atol=0.01)
    assert metrics.r2_score(table["count"], after(0.3 if privacy else 0.05, 8)) > metrics.r2_score(
        table["count"], before
    )


def test_a_prediction_opens_no_count(clusters, held):
    nobody = {"where": [{"column": "days", "in": [99]}]}
    result = clusters(2).use(held, "predict", deal(people(1), 1, 1), data=nobody)[0]
    assert (result.rows, result.data) == (None, None)
    assert clusters(2).predictions(0).label.isna().all()


@pytest.mark.slow
def test_a_count_far_beyond_those_of_training_is_predicted(clusters):
    spec = spec_of("poisson")
    spec["data"] = spec["data"] | {"exposure": {"column": "days", "range": [1, 1e5]}}
    stored, new = clusters(2).store(spec, deal(people(0), 1, 1)), people(1, 20).assign(days=50_000)
    clusters(2).use(stored, "predict", [new, None])
    np.testing.assert_allclose(clusters(2).predictions(0).value, run_onnx(stored.onnx, new)["value"], rtol=1e-3)


def test_a_policy_approves_no_release_that_lifts_a_limit(clusters, held):
    cluster = clusters(2)
    plan = cluster.plan({"task": "release", "model": {"id": held.card.id}}, [None, None], source=held.card)
    cluster.homes[0].write("policy.yaml", b"auto_approve: all\nqueries: {default: 100}")
    Vault(cluster.homes[1]).set_budget("data", Budget(epsilon=1), "its owner")
    for home in cluster.homes[:2]:
        Requests(home).receive(plan.id, plan.model_dump_json())
        assert Requests(home).find(plan.id).state == "pending"


@pytest.mark.parametrize(("holders", "state"), [(["site0", "site1"], "approved"), ([], "pending")])
def test_a_signature_is_enough_only_for_a_model_that_the_node_holds(clusters, held, holders, state):
    home, key, spec = clusters(2).homes[0], signing.new_key(), {"task": "evaluate", "model": {"id": held.card.id}}
    public = signing.public_text(signing.load_key(key).public_key())
    home.write("policy.yaml", f"auto_approve: signed\nsigners: {{ana: {public}}}".encode())
    plan = clusters(2).plan(spec, deal(people(1), 1, 1), source=held.card.model_copy(update={"holders": holders}))
    signed = SignedJob.create(json.dumps(spec), key)
    Requests(home).receive(
        signed.job_id, plan.model_copy(update={"id": signed.job_id, "signed": signed}).model_dump_json()
    )
    assert Requests(home).find(signed.job_id).state == state


def test_a_model_whose_layers_do_not_fit_its_columns_is_refused(clusters, held):
    card = held.card.model_copy(update={"net": Net(inputs=99, layers=[Dense(units=1)])})
    with pytest.raises(JobError, match="takes 99 inputs"):
        clusters(2).plan({"task": "evaluate", "model": {"id": card.id}}, deal(people(1), 1, 1), source=card)


@pytest.mark.slow
def test_close_scores_are_not_chained_into_one_tie(clusters):
    table = people(0, 1500).assign(count=lambda rows: (rows.a * 4 + rows.days).round().clip(0, 40))
    spec = job("cox", SURVIVAL, {"l2": 3e4}, {"iterations": 3}, features={"a": FEATURES["a"]})
    stored = clusters(2).store(spec, deal(table, 1, 1))
    expected = concordance_index(table["count"], table.a, table.y)
    assert (
        0.6
        < clusters(2).use(stored, "evaluate", deal(table, 1, 1))[0].metrics.concordance
        == pytest.approx(expected, abs=1e-3)
    )
