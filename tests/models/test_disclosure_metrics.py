"""A result's metrics and counts show no small set of rows."""

import numpy as np
import pandas as pd
import pytest
from support.disclosure import (
    FEW_STEPS,
    LAYOUTS,
    SURVIVAL,
    TABLE,
    X,
    changed,
    run,
)
from support.oracles import deal, job
from support.owners import policy, result_of
from support.sweeps import slow_except


def test_small_counts_of_the_data_are_hidden(enforcing):
    table = changed([0], age=119).assign(x=TABLE.x.mask(TABLE.id < 20))
    spec = job(
        "linear", features={"age": {"type": "number", "range": [0, 100]}} | X, where=[{"column": "sex", "in": [0, 1]}]
    )
    data = run(enforcing, spec, table.assign(sex=table.sex.mask(table.id == 50))).data
    assert (data.dropped_rows, data.imputed_cells, data.clamped_cells) == (None, 20, None)


def assert_no_small_set(metrics):
    """Among all differences between the counts that the metrics show for a class."""
    totals = [metrics.rows - metrics.positives, metrics.positives]
    rates = [[point.false_positive_rate for point in metrics.roc], [point.true_positive_rate for point in metrics.roc]]
    for place, (total, shares) in enumerate(zip(totals, rates, strict=True)):
        counts = {0, total, *(round(share * total) for share in shares)}
        counts |= {metrics.confusion[str(place)]["1"]} if metrics.confusion else set()
        assert np.diff(sorted(counts)).min() >= 5
    assert sum(part.rows for part in metrics.calibration) == metrics.rows
    assert all(part.rows == 0 or part.chances[0] <= part.predicted <= part.chances[1] for part in metrics.calibration)


@pytest.mark.parametrize("layout", slow_except(LAYOUTS, "rows"))
def test_the_roc_curve_keeps_only_points_that_are_far_enough_apart(clusters, layout):
    spec = job("logistic", training=FEW_STEPS, features=X, holdout={"column": "weeks", "at_most": 25})
    whole = run(clusters(2), spec, layout=layout)
    with policy(clusters(2)) as cluster:
        metrics = run(cluster, spec, layout=layout).metrics
    assert ("metrics", "") in [(breach.limit, breach.term) for breach in whole.disclosure.breaches]
    assert 4 <= len(metrics.roc) < len(whole.metrics.roc) == 23
    assert all(point in whole.metrics.roc for point in metrics.roc)
    assert (metrics.auc, metrics.confusion) == (whole.metrics.auc, whole.metrics.confusion)
    assert_no_small_set(metrics)


def test_a_small_cell_hides_the_confusion_matrix_and_a_small_class_the_auc(enforcing):
    is_held = TABLE.weeks <= 10
    spec = job("logistic", training=FEW_STEPS, features=X, holdout={"column": "weeks", "at_most": 10})
    metrics = run(enforcing, spec, TABLE.assign(y=TABLE.y.mask(is_held, 1 * (is_held.cumsum() <= 2)))).metrics
    assert (metrics.rows, metrics.confusion, metrics.positives, metrics.auc, metrics.roc) == (
        is_held.sum(),
        *[None] * 4,
    )
    assert metrics.log_loss


def test_the_accuracy_and_the_curve_do_not_give_a_hidden_cell_back(enforcing):
    """There are 10 false positives on both sides of 0.5, so the 12 errors would leave 2 false negatives."""
    training = {"a": (88, 12), "b": (67, 33), "c": (28, 72), "d": (13, 87)}
    held_out = {"a": (60, 0), "b": (0, 2), "c": (0, 28), "d": (10, 20)}
    rows = [
        {"ward": ward, "y": label, "is_held": is_held}
        for is_held, counts in enumerate([training, held_out])
        for ward, by_label in counts.items()
        for label, count in enumerate(by_label)
        for _ in range(count)
    ]
    features = {"ward": {"type": "category", "values": list(training)}}
    spec = job("logistic", features=features, holdout={"column": "is_held", "in": [1]})
    metrics = result_of(enforcing, spec, deal(pd.DataFrame(rows).sample(frac=1, random_state=1), 1, 1)).metrics
    assert metrics.roc
    assert (metrics.confusion, metrics.accuracy) == (None, None)


def test_few_events_in_the_holdout_hide_the_concordance(enforcing):
    spec = job("cox", SURVIVAL, training=FEW_STEPS, features=X, holdout={"column": "ward", "in": ["c"]})
    metrics = run(enforcing, spec, TABLE.assign(y=TABLE.y * ((TABLE.ward != "c") | (TABLE.id < 12)))).metrics
    assert (metrics.rows, metrics.events, metrics.concordance) == (80, None, None)


@pytest.mark.slow
def test_a_party_with_few_rows_does_not_follow_from_the_others(clusters):
    spec = job("logistic", training=FEW_STEPS, features=X, holdout=0.5) | {"by_party": True}
    with policy(clusters(3)) as cluster:
        by_party = result_of(cluster, spec, [TABLE[:4], TABLE[4:120], TABLE[120:]]).metrics_by_party
    assert [party for party, metrics in by_party.items() if metrics] == ["site1"]
    assert by_party["site1"].confusion is None
