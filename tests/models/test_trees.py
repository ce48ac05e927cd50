"""Boosted trees against scikit-learn's histogram boosting."""

import contextlib
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from scipy import special
from sklearn import metrics
from sklearn._loss import HalfBinomialLoss
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from support.cluster import Stored
from support.disclosure import QUESTIONS, TABLE, X
from support.oracles import BINARY, NUMBER, deal, job, private, run_onnx
from support.owners import contributed_plan
from support.sweeps import slow_except

from mpc_service.contract.errors import InputError, JobError, ServiceError
from mpc_service.contract.job.contributions import Terms
from mpc_service.contract.job.design import SPAN, Group
from mpc_service.contract.kinds import model_shape
from mpc_service.contract.kinds.trees import exported_thresholds
from mpc_service.contract.models.cards import LEAST_GAP, LOG_CODE_SCALE, Card, encoded
from mpc_service.contract.models.scaling import raw_scaling
from mpc_service.contract.tasks.opening import reconstruct
from mpc_service.contract.validation.draft import parse_job
from parties.engine.arithmetic import truncate
from parties.engine.shared import Shared
from parties.learning.trees.gains import count_overflows
from parties.learning.trees.rows import TrainingRows
from parties.node.checkpoints import Checkpoints

CLASSES = {"column": "y", "type": "category"}
FEATURES = {name: {"type": "number"} for name in "abc"} | {"ward": {"type": "category", "values": ["x", "y"]}}
HELD = {"column": "id", "at_least": 700}


def loans(label, rows=1000):
    """Each feature has fewer values than bins, so that both libraries have the same candidates."""
    random = np.random.default_rng(0)
    table = pd.DataFrame({"a": random.integers(12, size=rows) * 1e5, "b": random.integers(9, size=rows) * 1e-3})
    table = table.assign(c=1 * (random.random(rows) < 0.04), ward=random.choice(["x", "y"], rows), id=range(rows))
    table.loc[random.random(rows) < 0.2, "b"] = None
    signal = np.sin(table.a / 2e5) * 2 + (table.b.fillna(1) > 5e-3) * (1 + (table.ward == "y")) - 3 * table.c
    signal += random.normal(0, 0.7, rows)
    labels = {"binary": 1 * (signal > 1.5), "category": np.digitize(signal, [0, 2]), "number": 1e4 + 100 * signal}
    return table.assign(y=labels[label["type"]])


def boosted(label, settings):
    names = {"trees": "max_iter", "depth": "max_depth", "bins": "max_bins", "l2": "l2_regularization"}
    learner = HistGradientBoostingRegressor if label is NUMBER else HistGradientBoostingClassifier
    return learner(
        early_stopping=False, max_leaf_nodes=None, **{names.get(key, key): own for key, own in settings.items()}
    )


@pytest.mark.parametrize(
    ("label", "parties", "split", "more"),
    [
        (BINARY, 2, "rows", {}),
        pytest.param(BINARY, 2, "columns", {"class_weight": "balanced", "l2": 30}, marks=pytest.mark.slow),
        pytest.param(CLASSES, 2, "rows", {"trees": 2, "depth": 2}, marks=pytest.mark.slow),
        pytest.param(NUMBER, 3, "columns", {}, marks=pytest.mark.slow),
    ],
)
def test_the_trees_are_those_of_scikit_learn(clusters, label, parties, split, more):
    table, settings = loans(label), {"trees": 3, "depth": 3, "bins": 13, "learning_rate": 0.5} | more
    spec, tables = job("trees", label, settings, features=FEATURES, holdout=HELD), deal(table, *[1] * parties)
    if split == "columns":
        spec["data"] |= {"split": "columns", "id": "id"}
        tables = [table[["id", *own]] for own in np.array_split(["a", "b", "c", "ward", "y"], parties)]
    result, onnx = clusters(parties).train(spec, tables)
    inputs = table[["a", "b", "c"]].assign(ward=table.ward == "y")
    fitted = boosted(label, settings).fit(inputs[:700], table.y[:700])
    gappy = {"a": np.where(table.id % 7, table.a, np.nan)}  # Training saw no gap there.
    if label is NUMBER:
        np.testing.assert_allclose(
            run_onnx(onnx, table.assign(**gappy))["value"], fitted.predict(inputs.assign(**gappy)), atol=0.02
        )
        assert result.metrics.r2 == pytest.approx(fitted.score(inputs[700:], table.y[700:]), abs=1e-4)
    else:
        chances = fitted.predict_proba(inputs)
        np.testing.assert_allclose(run_onnx(onnx, table)["probabilities"], chances, atol=1e-3)
        assert result.metrics.log_loss == pytest.approx(metrics.log_loss(table.y[700:], chances[700:]), abs=1e-3)
    gains = np.zeros(4)
    for tree in np.ravel(fitted._predictors):
        inner = tree.nodes[tree.nodes["is_leaf"] == 0]
        np.add.at(gains, inner["feature_idx"], inner["gain"])
    assert list(result.model.importances.values()) == pytest.approx(gains / gains.sum(), abs=2e-3)


@contextlib.contextmanager
def in_short_runs(cluster):
    """Runs of 300 rows, in blocks of at most 128, so that a small table has several of each."""

    def shorten(_=None):
        mock.patch("parties.learning.trees.boosting._LEAF_CELLS", 300 * 8).start()
        mock.patch("parties.learning.trees.rows.BLOCK_ROWS", 128).start()

    shorten()
    cluster.on_nodes(shorten)
    try:
        yield cluster
    finally:
        cluster.on_nodes(lambda _: mock.patch.stopall())
        mock.patch.stopall()


@pytest.mark.parametrize("workers", slow_except([1, 3], 3))
def test_runs_of_rows_give_the_same_trees_at_any_worker_and_cost_what_is_quoted(clusters, workers):
    table, settings = loans(BINARY), {"trees": 3, "depth": 3, "bins": 13, "learning_rate": 0.5}
    with in_short_runs(clusters(2, "dealer", None, workers=(workers,) if workers > 1 else ())) as cluster:
        plan = cluster.plan(job("trees", BINARY, settings, features=FEATURES), deal(table, 1, 1))
        _, onnx = cluster.run(plan)
        cluster.assert_cost_is_quoted(plan)
    inputs = table[["a", "b", "c"]].assign(ward=table.ward == "y")
    expected = boosted(BINARY, settings).fit(inputs, table.y).predict_proba(inputs)
    np.testing.assert_allclose(run_onnx(onnx, table)["probabilities"], expected, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("split", ["rows", "columns"])
def test_workers_resume_from_a_checkpoint_and_grow_the_same_trees(clusters, split):
    """The checkpoint has each row's score, so linked rows must come in the same order again."""
    table, settings = loans(BINARY), {"trees": 3, "depth": 3, "bins": 13, "learning_rate": 0.5}
    spec, tables = job("trees", BINARY, settings, features=FEATURES), deal(table, 1, 1)
    if split == "columns":
        spec["data"] |= {"split": "columns", "id": "id"}
        tables = [table[["id", "a", "b"]], table[["id", "c", "ward", "y"]]]
    save = Checkpoints.save

    def fail_after_first_tree(checkpoints, step, shares):
        save(checkpoints, step, shares)
        if step == 1:
            raise OSError

    def sabotage(_):
        mock.patch("parties.node.worker.CHECKPOINT_ROUNDS", 1).start()
        mock.patch.object(Checkpoints, "save", fail_after_first_tree).start()

    with in_short_runs(clusters(2, "dealer", None, workers=(3,))) as cluster:
        plan = cluster.plan(spec, tables)
        cluster.on_nodes(sabotage)
        assert cluster.attempt(plan)[0].failure.may_pass
        _, onnx = cluster.run(plan)
    assert [outcome.usage.first_step for outcome in cluster.outcomes] == [1, 1, 1]
    inputs = table[["a", "b", "c"]].assign(ward=table.ward == "y")
    expected = boosted(BINARY, settings).fit(inputs, table.y).predict_proba(inputs)
    np.testing.assert_allclose(run_onnx(onnx, table)["probabilities"], expected, atol=1e-3)


@pytest.mark.parametrize("precision", [19, 22, 25, 28])
def test_a_gain_that_has_wrapped_counts_as_an_overflow(clusters, precision):
    """Those precisions are of tables from a million rows down to eight."""
    limit = 2.0 ** min(62 - 2 * precision, 22)
    gains = np.array([0, 1e-3, 0.95 * limit, 1.05 * limit, *np.array([1.1, 1.5, 2, 2.5, 3, 3.9]) * 2**22])
    words = np.array([int(gain * 2**40) for gain in gains], np.uint64).view(np.int64)

    def program(session):
        squares = Shared.public(session, np.repeat(words[:, None], 200, 1))
        (numerators,) = truncate((squares, 40 - precision))
        return np.array(count_overflows(numerators, precision).share)

    assert sum(clusters(2).in_session(program)[:-1]).tolist() == [0] * 3 + [200] * 7


class WithLeastHessian(HalfBinomialLoss):
    """scikit-learn's loss, with the 2^-14 that each row's Hessian has added."""

    def gradient_hessian(self, y_true, raw_prediction, sample_weight=None, **options):
        gradients, hessians = super().gradient_hessian(y_true, raw_prediction, sample_weight, **options)
        hessians += 2.0**-14 * (1 if sample_weight is None else sample_weight)
        return gradients, hessians


@pytest.mark.slow
@pytest.mark.parametrize("case", ["rare events", "rare events, balanced", "nearly all events", "one huge label"])
def test_sums_in_32_bits_hold_in_a_table_of_several_blocks(clusters, case):
    """A block's words are then as coarse as they get, and with balanced classes or a huge label they need limbs."""
    random = np.random.default_rng(0)
    table = pd.DataFrame({"a": random.integers(6, size=40_000), "b": random.integers(4, size=40_000)})
    settings = {"trees": 3, "depth": 2, "bins": 8, "learning_rate": 0.3}
    label = NUMBER if case == "one huge label" else BINARY
    if label is NUMBER:
        table["y"] = np.where(table.index == 7, 99_999, 30 * table.a + 20 * table.b + random.normal(size=len(table)))
    else:
        is_event = random.random(len(table)) < 2e-4 * (1 + 2 * table.a + 3 * table.b)
        table["y"] = 1 * (is_event ^ (case == "nearly all events"))
    if "balanced" in case:
        settings["class_weight"] = "balanced"
    spec = job("trees", label, settings, features={name: {"type": "number"} for name in "ab"})
    _, onnx = clusters(2).train(spec, deal(table, 1, 1))

    fitted = boosted(label, settings | ({} if label is NUMBER else {"loss": WithLeastHessian()}))
    fitted.fit(table[["a", "b"]], table.y)
    if label is NUMBER:
        np.testing.assert_allclose(run_onnx(onnx, table)["value"], fitted.predict(table[["a", "b"]]), atol=0.02)
    else:
        logits = special.logit(run_onnx(onnx, table)["probabilities"][:, 1])
        np.testing.assert_allclose(logits, fitted.decision_function(table[["a", "b"]]), atol=2e-3)


def test_a_number_that_is_always_missing_leaves_the_other_splits_alone(clusters):
    table = pd.DataFrame({"a": np.arange(400) % 4, "b": np.nan, "y": 10.0 * (np.arange(400) % 4 > 1)})
    features = {name: {"type": "number", "range": [0, 10]} for name in "ab"}
    spec = job("trees", NUMBER, {"trees": 1, "depth": 1, "bins": 4, "learning_rate": 1}, features=features)
    _, onnx = clusters(2).train(spec, deal(table, 1, 1))
    np.testing.assert_allclose(run_onnx(onnx, table)["value"], table.y, atol=1e-3)


@pytest.mark.slow
def test_a_fit_whose_gains_overflow_is_an_error(clusters):
    """Every score starts 30 too high, as after a step that overshoots."""
    table = pd.DataFrame({"a": np.arange(200) % 2, "y": np.arange(200) % 2})
    settings = {"trees": 1, "depth": 1, "bins": 4, "learning_rate": 1}
    spec = job("trees", BINARY, settings, features={"a": {"type": "number"}})

    def confidently_wrong(_):
        differentiate = TrainingRows.differentiate
        mock.patch.object(TrainingRows, "differentiate", lambda rows, scores: differentiate(rows, scores + 30)).start()

    clusters(2).on_nodes(confidently_wrong)
    try:
        with pytest.raises(ServiceError, match=r"diverged at the learning rate 1\. Set model.learning_rate"):
            clusters(2).train(spec, deal(table, 1, 1))
    finally:
        clusters(2).on_nodes(lambda _: mock.patch.stopall())


@pytest.mark.slow
def test_no_leaf_has_too_few_rows_however_much_a_split_would_gain(clusters):
    table = pd.DataFrame({"a": np.arange(200) // 4, "y": np.where(np.arange(200) < 4, 1e6, 0)})
    settings = {"trees": 1, "depth": 2, "bins": 64, "learning_rate": 1, "leaf_rows": 9}
    spec = job("trees", NUMBER, settings, features={"a": {"type": "number"}})
    _, onnx = clusters(2).train(spec, deal(table, 1, 1))
    assert (run_onnx(onnx, table)["value"] > 1000).sum() == 12


@pytest.mark.slow
def test_quantile_bins_follow_a_skewed_column_and_cost_what_the_dry_run_says(clusters):
    random = np.random.default_rng(0)
    table = pd.DataFrame({"a": random.lognormal(0, 2.5, 5000)})
    table["y"] = np.sin(np.log(table.a))
    settings = {"trees": 3, "depth": 3, "bins": 32, "learning_rate": 0.8}
    plan = clusters(2).plan(job("trees", NUMBER, settings), deal(table.sort_values("a"), 1, 1))
    _, onnx = clusters(2).run(plan)
    expected = boosted(NUMBER, settings).fit(table[["a"]], table.y).score(table[["a"]], table.y)
    assert metrics.r2_score(table.y, run_onnx(onnx, table)["value"]) > expected - 0.02 > 0.85
    clusters(2).assert_cost_is_quoted(plan)


def test_a_single_class_is_an_error_and_privacy_is_refused(clusters):
    spec, tables = job("trees", model={"trees": 1, "depth": 1}), deal(loans(BINARY, 100).assign(y=1), 1, 1)
    with pytest.raises(InputError, match="a single class"):
        clusters(2).train(spec, tables)
    with pytest.raises(JobError, match="privacy: kind: trees has no private training"):
        clusters(2).plan(private(spec), tables)


TRANSFORMS = {
    "one absurd cell": lambda x: np.where(np.arange(len(x)) == 7, 99_999, x),
    "one cell of 1e15": lambda x: np.where(np.arange(len(x)) == 7, 1e15, x),
    "exp(4x)": lambda x: np.exp(4 * x),
    "exp(12x)": lambda x: np.exp(12 * x),
    "-exp(-9x)": lambda x: -np.exp(-9 * x),
    "x^9": lambda x: x**9,
    "1e-20 x": lambda x: 1e-20 * x,
    "seconds since 1970": lambda x: 1.7e9 + 86_400 * x,
    "a probability": lambda x: 1 / (1 + np.exp(-5 * x)),
}
SKEWED = [("one absurd cell", "rows"), ("exp(4x)", "rows"), ("-exp(-9x)", "columns")]


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_log_codes_keep_the_percentiles_apart_and_lead_back_to_them(transform):
    values = TRANSFORMS[transform](np.random.default_rng(1).standard_normal(1500))
    group = Group("x", "x", "number", (min(0, values.min()), max(0, values.max())), is_log_coded=True)
    percentiles = np.percentile(values, range(1, 100))
    codes = np.array([group.encoded(value) for value in percentiles])
    assert np.diff(codes).min() * LOG_CODE_SCALE > LEAST_GAP
    assert np.abs(codes).max() <= SPAN
    np.testing.assert_allclose(group.from_log_code(codes), percentiles, rtol=1e-10)


@pytest.mark.parametrize(("transform", "split"), slow_except(SKEWED, ("one absurd cell", "rows")))
def test_the_fit_depends_on_the_order_of_a_features_values_alone(clusters, transform, split):
    random = np.random.default_rng(1)
    x = random.standard_normal(400)
    table = pd.DataFrame({"x": TRANSFORMS[transform](x), "y": x + 0.1 * random.standard_normal(400), "id": range(400)})
    settings = {"trees": 2, "depth": 3, "bins": 32, "learning_rate": 1}
    spec = job("trees", NUMBER, settings, features={"x": {"type": "number"}}, holdout={"column": "id", "at_least": 300})
    tables = deal(table, 1, 1)
    if split == "columns":
        spec["data"] |= {"split": "columns", "id": "id"}
        tables = [table[["id", "x"]], table[["id", "y"]]]
    result, onnx = clusters(2).train(spec, tables)
    training, held = table[:300], table[300:]
    expected = boosted(NUMBER, settings).fit(training[["x"]], training.y).score(held[["x"]], held.y)
    assert result.metrics.r2 > expected - 0.02 > 0.85
    assert metrics.r2_score(held.y, run_onnx(onnx, held)["value"]) == pytest.approx(result.metrics.r2, abs=1e-4)


@pytest.mark.slow
def test_no_threshold_is_so_near_a_tied_value_that_single_precision_crosses_it(clusters):
    """A third of the rows are at the range's origin, and a third are tied further up."""
    values = np.resize([0.1, 0.3, 0], 300) + np.resize([0, 0, 1], 300) * np.linspace(0.5, 0.9, 300)
    table = pd.DataFrame({"a": values, "y": 10 * np.digitize(values, [0.2, 0.4])})
    features = {"a": {"type": "number", "range": [0.1, 0.9]}}
    spec = job("trees", NUMBER, {"trees": 1, "depth": 2, "bins": 8, "learning_rate": 1}, features=features)
    _, onnx = clusters(2).train(spec, deal(table, 1, 1))
    rounded = table.assign(a=values.astype(np.float32).astype(float))
    np.testing.assert_allclose(run_onnx(onnx, rounded)["value"], table.y, atol=0.01)


def test_values_that_trees_cannot_tell_apart_are_an_error(clusters):
    table = loans(BINARY, 200).assign(b=lambda rows: 1.7e9 + rows.id / 1000)
    with pytest.raises(InputError, match=r"values of 'b' agree in their first seven digits.* range that starts near"):
        clusters(2).train(job("trees", features={"b": {"type": "number", "range": [0, 2e9]}}), deal(table, 1, 1))


@pytest.mark.slow
def test_trees_that_an_earlier_release_stored_still_split_standardised_values(clusters):
    """The first tree splits at a = 10 + 0.5 * 4, and the second sends missing values alone to the right."""
    cluster = clusters(2)
    table = pd.DataFrame({"a": [0, 11.9, 12.1, 1024, np.nan], "y": 0})
    features = {"a": {"type": "number", "range": [0, 1024]}}
    spec = job("trees", NUMBER | {"range": [0, 1024]}, {"trees": 2, "depth": 1}, features=features)
    card = Card(format=1, id="model-old", job=cluster.plan(spec, [table, table]).job, net=None)
    values = {"means": [10, 100], "gains": [0.25, 1], "splits": [0, 0], "thresholds": [0.5, 8192]}
    values |= {"missing_right": [0, 1], "leaves": [1, 2, 0, 30], "base": [0]}
    words = encoded(model_shape(card).values, values)
    cluster.use(Stored(card.published(words), words, None, b""), "predict", [table, table])
    assert cluster.predictions(0).value.tolist() == pytest.approx([101, 101, 102, 102, 131], abs=1e-3)


@pytest.mark.slow
def test_contributed_rows_are_binned_by_their_order_too(clusters):
    table = TABLE.assign(
        x=np.where(TABLE.id == 7, 999, np.sinh(6 * TABLE.x).clip(-900, 900) * (TABLE.id % 4 > 0) / 1e3)
    )
    table["weeks"] = 100 + 50 * (table.x > 0) + 20 * (table.x >= 0) + 10 * (table.x > 0.003)
    settings = {"trees": 1, "depth": 2, "bins": 64, "learning_rate": 1, "leaf_rows": 5}
    spec = job("trees", {"column": "weeks", "type": "number"}, settings, features=X)
    plan, upload = contributed_plan(clusters(2), spec, table, Terms(parties=clusters(2).parties, columns=QUESTIONS))
    _, onnx = clusters(2).run(plan, upload)
    assert metrics.r2_score(table.weeks, run_onnx(onnx, table)["value"]) > 0.97


def binned_like(plan, opened, table):
    """The features as bin numbers, with an edge at each threshold that the opened trees use."""
    centres, inverse_scales = raw_scaling(plan.model.card, opened)
    columns = {}
    for place, group in enumerate(plan.design.features):
        standardised = (table[group.column] - centres[place]) * inverse_scales[place]
        edges = np.unique(exported_thresholds(plan.design, opened)[opened["splits"] == place])
        columns[group.column] = np.digitize(standardised, edges)
    return pd.DataFrame(columns, index=table.index)


@pytest.mark.data
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("split", ["rows", "columns"])
def test_credit_card_defaults(clusters, reference, split):
    """Each library chooses its own bins, and that alone moves the AUC by several thousandths in either direction.

    So the trees must match those of scikit-learn on the same bins, and be no worse than those on its own bins.
    """
    table = pd.read_csv(next((reference / "data/credit").glob("*.csv*")))
    spec = parse_job((reference / "jobs/credit-trees.yaml").read_bytes(), False).model_dump(exclude_none=True)
    label, tables = spec["data"]["label"]["column"], deal(table, 1, 1)
    spec["data"]["holdout"] = {"column": "ID", "at_least": 24_001}
    if split == "columns":
        payments = [name for name in table if name.startswith("PAY")]
        tables = [table[["ID", *payments]][500:], table.drop(columns=payments)[:-500][::-1]]
        table = table[500:-500]
    else:
        spec["data"] |= {"split": "rows", "id": None}
    plan = clusters(2).plan(spec, tables)
    result, _ = clusters(2).run(plan)
    is_held = table.ID > 24_000

    def pooled_auc(inputs):
        learner = boosted(BINARY, {key: spec["model"][key] for key in ("trees", "depth", "bins", "learning_rate")})
        learner.fit(inputs[~is_held], table[label][~is_held])
        return metrics.roc_auc_score(table[label][is_held], learner.predict_proba(inputs[is_held])[:, 1])

    on_same_bins = pooled_auc(binned_like(plan, reconstruct(plan, clusters(2).shares), table))
    on_own_bins = pooled_auc(table.drop(columns=["ID", label]))
    print(f"AUC {result.metrics.auc:.6f} beside {on_same_bins:.6f} on the same bins and {on_own_bins:.6f} on its own")
    assert result.metrics.auc == pytest.approx(on_same_bins, abs=0.005)
    assert result.metrics.auc > on_own_bins - 0.005
