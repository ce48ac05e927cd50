"""Jobs past the usual limits on rows, against statsmodels.

Millions of rows take minutes, which `benchmarks/tables.py --cases tall` spends. Here small tables take the same paths,
under tiny blocks and limits. Others stand for 30 million rows by counting each row many times, so that every count and
sum on shares is as large as it would be.
"""

import contextlib
import dataclasses
import math
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import StandardScaler
from support.disclosure import limit_in
from support.oracles import assert_pooled, deal, job, pooled_fit
from support.owners import policy, refusal_of, result_of
from support.sweeps import slow_except

from mpc_service.contract.models.scaling import padded_size
from mpc_service.contract.plan.layout import RowLayout
from parties.data.encoding import encode_table
from parties.learning.glm.logistic import block_sums
from parties.learning.tasks.steps import _label_counts

ROWS = 3600
COPIES = 1 << 13  # 3,600 rows then stand for 29,491,200.
_RANDOM = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "heavy": _RANDOM.standard_t(2, ROWS).round(3),
        "age": _RANDOM.integers(20, 90, ROWS),
        "ward": _RANDOM.choice(list("abc"), ROWS, p=[0.6, 0.37, 0.03]),
    }
)
_SIGNAL = 0.3 * TABLE.heavy + 0.02 * (TABLE.age - 55) + (TABLE.ward == "c") + _RANDOM.logistic(size=ROWS)
LABELS = {"common": 1 * (_SIGNAL > 0), "rare": 1 * (_SIGNAL > 4), "number": _SIGNAL.round(3)}


@contextlib.contextmanager
def patched(cluster, patches):
    """Apply patches(name) at each node, and patches(None) here, where jobs are planned and results are assembled."""

    def start(home):
        for patch in patches(home and home.path.name):
            patch.start()

    cluster.on_nodes(start)
    start(None)
    try:
        yield cluster
    finally:
        mock.patch.stopall()
        cluster.on_nodes(lambda _: mock.patch.stopall())


def tiny_blocks(most_rows):
    return lambda _: [
        mock.patch("mpc_service.contract.limits.ROWS", most_rows),
        mock.patch("mpc_service.common.spool.MEMORY_BYTES", 0),
        mock.patch("parties.learning.table.factored_rows.BLOCK_ROWS", 200),  # As in a cluster with workers.
    ]


def copied(**copies):
    """The published sizes are COPIES times the real ones, and each row of a party counts as often as `copies` says."""

    def patches(name):
        times = copies.get(name, 1)

        def encode(*arguments):
            inputs = encode_table(*arguments)
            counts = {key: getattr(inputs, key) * times for key in ("tallies", "changes", "flow", "census")}
            return dataclasses.replace(inputs, **counts)

        def sums_of_copies(block, coefficients):
            sums = block_sums(block, coefficients)
            for _ in range(max(copies.values()).bit_length() - 1):
                sums = sums.plus(sums)
            return sums

        def size_of_a_copy(rows):
            return padded_size(rows) // times

        return [
            mock.patch.object(RowLayout, "size", property(lambda layout: COPIES * sum(layout.own_rows))),
            mock.patch("parties.node.own_inputs.encode_table", encode),
            mock.patch("parties.learning.local.summaries.padded_size", size_of_a_copy),
            mock.patch("parties.learning.local.factors.padded_size", size_of_a_copy),
            mock.patch("parties.learning.glm.logistic.block_sums", sums_of_copies),
            mock.patch(
                "parties.learning.tasks.steps._label_counts",
                lambda *arguments: _label_counts(*arguments) * max(copies.values()),
            ),
        ]

    return patches


ALL_COPIED = copied(site0=COPIES, site1=COPIES)


def inputs_of(table):
    dummies = {f"ward={ward}": table.ward == ward for ward in "bc"}
    return table[["heavy", "age"]].fillna(table.heavy.mean()).assign(**dummies)


ROLES = {
    "two holders": lambda clusters: clusters(2),
    "an owner deals, and one only gives input": lambda clusters: clusters(4, dealer="site2"),
    "workers": lambda clusters: clusters(2, "dealer", None, workers=(4, 5, 3)),
    "workers, and owners alone": lambda clusters: clusters(4, "site2", None, workers=(2,)),
}


@pytest.mark.parametrize(
    ("roles", "is_large"),
    slow_except([(roles, is_large) for roles in ROLES for is_large in (True, False)], ("two holders", True)),
)
def test_a_fit_in_blocks_and_from_the_disk_is_the_pooled_one_at_its_quoted_cost(clusters, roles, is_large):
    table = TABLE.assign(y=LABELS["rare"], heavy=TABLE.heavy.mask(TABLE.index % 50 == 0))
    used = table[table.age >= 25]
    with patched(ROLES[roles](clusters), tiny_blocks(100 if is_large else 10_000)) as cluster:
        spec = job("logistic", training={"iterations": 5}, where=["age >= 25"])
        plan = cluster.plan(spec, deal(table, *range(1, 1 + len(cluster.parties))))
        assert plan.is_large == is_large
        result, _ = cluster.run(plan)
        cluster.assert_cost_is_quoted(plan)
    values, errors, fit = pooled_fit("logistic", inputs_of(used), used.y)
    assert_pooled(result.model, values, errors)
    assert result.model.log_likelihood == pytest.approx(fit.llf, abs=0.01)


@pytest.mark.parametrize("label", slow_except(LABELS, "common", "number"))
def test_thirty_million_rows_overflow_no_count_sum_or_log_likelihood(enforcing, label):
    kind = "linear" if label == "number" else "logistic"
    table = TABLE.assign(y=LABELS[label], heavy=TABLE.heavy.mask(TABLE.index % 3 == 0))
    used = table[table.age >= 35]
    with patched(enforcing, ALL_COPIED):
        result = result_of(enforcing, job(kind, where=["age >= 35"]), deal(table, 1, 1))
    values, errors, fit = pooled_fit(kind, inputs_of(used), used.y)
    assert_pooled(result.model, values, {name: error / math.sqrt(COPIES) for name, error in errors.items()})
    assert result.model.log_likelihood == pytest.approx(fit.llf * COPIES, rel=1e-4)
    wald = fit.wald_test(np.eye(5)[3:], use_f=False, scalar=True).statistic
    assert result.model.terms["ward"].chi2 == pytest.approx(wald * COPIES, rel=0.02)
    assert result.model.rows == len(used) * COPIES
    assert result.data.dropped_rows == (ROWS - len(used)) * COPIES
    assert result.data.imputed_cells == used.heavy.isna().sum() * COPIES
    assert result.disclosure.breaches == []
    if kind == "logistic":
        assert result.model.events == used.y.sum() * COPIES
    assert not any("so rare" in warning for warning in result.warnings)


@pytest.mark.parametrize("label", slow_except(["common", "number"], "number"))
def test_a_penalty_on_thirty_million_rows_is_scikit_learns(clusters, label):
    table = TABLE[["heavy", "age"]].assign(y=LABELS[label])
    spec = job("linear" if label == "number" else "logistic", model={"l2": 100 * COPIES})
    with patched(clusters(2), ALL_COPIED) as cluster:
        fitted = result_of(cluster, spec, deal(table, 1, 1)).model
    scaler = StandardScaler().fit(table[["heavy", "age"]])
    oracle = Ridge(100) if label == "number" else LogisticRegression(C=0.01, tol=1e-12, solver="newton-cholesky")
    slopes = oracle.fit(scaler.transform(table[["heavy", "age"]]), table.y).coef_.reshape(-1) / scaler.scale_
    for name, slope in zip(["heavy", "age"], slopes, strict=True):
        assert fitted.coefficients[name] == pytest.approx(slope, abs=0.05 * fitted.standard_errors[name])


@pytest.mark.slow
def test_a_secret_model_of_thirty_million_rows_is_evaluated_and_released_later(clusters):
    table = TABLE.assign(y=LABELS["common"])
    with patched(clusters(2), ALL_COPIED) as cluster:
        stored = cluster.store(job("logistic") | {"release": "none"}, deal(table, 1, 1))
    values, errors, fit = pooled_fit("logistic", inputs_of(table), table.y)
    evaluated, _ = cluster.use(stored, "evaluate", deal(table, 1, 1))
    assert evaluated.metrics.auc == pytest.approx(roc_auc_score(table.y, fit.predict()), abs=1e-4)
    released = cluster.use(stored, "release", [None, None])[0].model
    assert_pooled(released, values, {name: error / math.sqrt(COPIES) for name, error in errors.items()})
    assert released.log_likelihood == pytest.approx(fit.llf * COPIES, rel=1e-4)


@pytest.mark.parametrize(("leverage", "is_refused"), [(0.6, False), (0.88, False), (0.92, True)])
def test_one_row_in_thirty_million_is_held_to_the_limit_on_leverage(enforcing, leverage, is_refused):
    many, few = deal(TABLE[["age"]].assign(y=LABELS["number"]), 17, 1)
    squares = COPIES * ((many.age - many.age.mean()) ** 2).sum()
    few = few.assign(age=[round(55 + math.sqrt(squares * leverage / (1 - leverage))), *few.age[1:]])
    with patched(enforcing, copied(site0=COPIES)):
        if is_refused:
            assert limit_in(refusal_of(result_of, enforcing, job("linear"), [many, few])) == ("leverage", "age")
            return
        fitted = result_of(enforcing, job("linear"), [many, few]).model
    table = pd.concat([many, few])
    fit = sm.GLM(table.y, sm.add_constant(table.age), freq_weights=[COPIES] * len(many) + [1] * len(few)).fit()
    assert_pooled(fitted, *(figures.rename({"const": "intercept"}).to_dict() for figures in (fit.params, fit.bse)))


@pytest.mark.parametrize(("least_count", "limit"), [(3_000_000, "cell"), (29_600_000, "rows")])
def test_a_threshold_of_millions_of_rows_is_kept(clusters, least_count, limit):
    table = TABLE[["ward"]].assign(ward=np.resize(list("aaaaaabbbbbc"), ROWS), y=LABELS["number"])  # c has 2,457,600.
    cluster = clusters(2)
    with policy(cluster, f"least_count: {least_count}", ranks=[1]), patched(cluster, ALL_COPIED):
        assert limit_in(refusal_of(result_of, cluster, job("linear"), deal(table, 1, 1)))[0] == limit


def test_a_few_rows_of_thirty_million_are_refused_and_a_thousand_keep_their_digits(clusters):
    table = TABLE.assign(y=LABELS["common"], part=np.arange(ROWS) % 36)
    features = {"heavy": {"type": "number"}, "age": {"type": "number"}, "ward": {"type": "category"}}
    with patched(clusters(2), copied(site0=1)) as cluster:
        too_few, enough = (job("logistic", features=features, where=[f"part < {parts}"]) for parts in (10, 11))
        assert "at least 1,024 training rows" in refusal_of(result_of, cluster, too_few, deal(table, 1, 1))
        fitted = result_of(cluster, enough, deal(table, 1, 1)).model
    used = table[table.part < 11]
    values, errors, fit = pooled_fit("logistic", inputs_of(used), used.y)
    assert_pooled(fitted, values, errors)
    assert fitted.log_likelihood == pytest.approx(fit.llf, abs=0.01)


@pytest.mark.slow
def test_a_real_term_that_a_thin_selection_loses_comes_with_that_reason(clusters):
    ages = np.random.default_rng(1).integers(60, 81, ROWS)
    table = pd.DataFrame({"age": ages, "square": ages**2, "cube": ages**3, "y": ((ages - 70) / 10) ** 3 + ages % 2})
    spec = job("linear", features={name: {"type": "number"} for name in ("age", "square", "cube")})
    with patched(clusters(2), copied(site0=1)) as cluster:
        result = result_of(cluster, spec, deal(table, 1, 1))
    assert result.model.redundant == ["cube"]
    assert any("all but 1e-04 of its variance" in warning for warning in result.warnings)
