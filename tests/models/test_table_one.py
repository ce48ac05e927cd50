"""Baseline tables against pandas, scipy and the tableone package, and under the disclosure limits."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support.disclosure import LAYOUTS, QUESTIONS, ROWS, TABLE, changed, run
from support.oracles import deal, private, statistics
from support.owners import policy, run_approved

from mpc_service.contract import receipts
from mpc_service.contract.errors import JobError
from mpc_service.contract.job.parsing import validated
from mpc_service.contract.job.statistic_settings import TABLE_COLUMNS
from mpc_service.contract.stats import comparisons
from mpc_service.contract.tasks.opening import disclosure_of
from mpc_service.contract.validation.draft import Job

WARDS = {"type": "category", "values": list("abc"), "missing": ["d"]}
BINARY = {"type": "category", "values": [0, 1]}


def table_one(columns, by=None, **data):
    return statistics({"table": {"kind": "table_one", "columns": columns, "by": by}}, **data)


def cohort(rows=ROWS):
    """A heavy tail with an outlier, gaps in a number and in a category, and groups of unequal size and spread."""
    chance = np.random.default_rng(1)
    arm = chance.choice(3, rows, p=[0.5, 0.3, 0.2])
    frame = pd.DataFrame({"arm": arm, "treated": 1 * (arm > 0), "ward": chance.choice(list("abc"), rows)})
    frame["cost"] = chance.lognormal(arm / 2, 1 + arm / 2).round(3)
    frame["smoker"] = 1 * (chance.random(rows) < 0.3 + arm / 8)
    frame.loc[0, "cost"] = 9000
    for column in ("cost", "ward"):
        frame.loc[1:, column] = frame[column][1:].mask(chance.random(rows - 1) < 0.15)
    return frame


def assert_number(summary, values):
    expected = [values.count(), values.isna().sum(), values.mean(), values.std(), *values.quantile([0.5, 0.25, 0.75])]
    assert list(summary.model_dump().values()) == pytest.approx(expected, abs=1e-6)


def assert_category(summary, values):
    assert (summary.n, summary.missing) == (values.count(), values.isna().sum())
    assert summary.counts == values.value_counts().to_dict()
    assert summary.percents == pytest.approx((100 * values.value_counts(normalize=True)).to_dict())


def test_a_table_has_the_pooled_figures_and_says_how_it_compares(enforcing):
    frame = cohort()
    plan = enforcing.plan(table_one(["cost", "ward", "party"], "treated"), deal(frame, 1, 1))
    result = run_approved(enforcing, plan)
    frame["party"] = np.repeat(enforcing.parties, ROWS // 2)
    table = result.statistics["table"].table
    groups = {str(level): rows for level, rows in frame.groupby("treated")}
    assert (table.n, table.groups) == (ROWS, {level: len(rows) for level, rows in groups.items()})
    for column, check in {"cost": assert_number, "ward": assert_category, "party": assert_category}.items():
        check(table.columns[column].overall, frame[column])
        for level, rows in groups.items():
            check(table.columns[column].groups[level], rows[column])
    welch = stats.ttest_ind(*(rows.cost.dropna() for rows in groups.values()), equal_var=False)
    assert table.columns["cost"].test.p == pytest.approx(welch.pvalue)
    assert table.columns["ward"].test.p == pytest.approx(
        stats.chi2_contingency(pd.crosstab(frame.ward, frame.treated))[1]
    )
    assert any("by Welch's t-test and Pearson's chi-square test" in warning for warning in result.warnings)
    assert any("A baseline table opens" in line for line in disclosure_of(plan))
    assert type(result).model_validate_json(result.model_dump_json()) == result


@pytest.mark.parametrize("by", ["treated", "arm"])
def test_tests_agree_with_scipy(by):
    frame = cohort()
    moments = frame.groupby(by).cost.agg(["count", "mean", "std"]).to_numpy().T
    samples = [rows.cost.dropna() for _, rows in frame.groupby(by)]
    expected = stats.f_oneway(*samples) if by == "arm" else stats.ttest_ind(*samples, equal_var=False)
    found = comparisons.compare_means(*moments)
    assert (found.statistic, found.p) == pytest.approx((expected.statistic, expected.pvalue))
    for column in ("ward", "smoker"):
        counts = pd.crosstab(frame[by], frame[column]).to_numpy()
        found = comparisons.compare_counts(counts)
        assert (found.statistic, found.p, found.df) == pytest.approx(stats.chi2_contingency(counts)[:3])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("by", ["treated", "arm"])
def test_standardised_differences_agree_with_tableone(by):
    from tableone import TableOne

    frame = cohort().dropna()
    oracle = TableOne(frame, ["cost", "ward", "smoker"], ["ward", "smoker"], groupby=by, smd=True).tableone
    pairs = oracle.loc[:, [name[1].startswith("SMD") for name in oracle.columns]]
    expected = pairs.replace("", np.nan).dropna().astype(float).abs().mean(axis=1)
    found = [comparisons.difference_of_means(*frame.groupby(by).cost.agg(["mean", "std"]).to_numpy().T)]
    found += [
        comparisons.difference_of_shares(pd.crosstab(frame[by], frame[own]).to_numpy()) for own in ("ward", "smoker")
    ]
    assert found == pytest.approx(expected.tolist(), abs=6e-4)  # It prints three decimals.


def test_undefined_comparisons_are_null():
    assert comparisons.compare_means(np.array([5, 6]), np.array([1, 2]), np.zeros(2)) is None
    assert comparisons.difference_of_means(np.array([1, 2]), np.zeros(2)) is None
    assert comparisons.compare_counts(np.array([[5], [6]])) is None
    assert comparisons.difference_of_shares(np.array([[5, 0], [0, 6]])) is None


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_what_follows_from_a_hidden_figure_is_hidden(enforcing, layout):
    """Ward a has one row of sex 1, and one without x. Ward c is hidden with it, or the totals would give both back."""
    in_a = TABLE.index[TABLE.ward == "a"]
    frame = changed(in_a[1:], sex=0)
    frame.loc[in_a[0], ["sex", "x"]] = 1, 999
    frame.loc[TABLE.index[TABLE.ward == "b"][:10], "x"] = 999
    features = {"ward": WARDS, "sex": BINARY, "x": QUESTIONS["x"] | {"missing": [999]}}
    result = run(enforcing, table_one(["sex", "x"], "ward", features=features), frame, layout)
    sex, x = result.statistics["table"].table.columns.values()
    for ward in "ac":
        assert {*sex.groups[ward].counts.values(), *sex.groups[ward].percents.values()} == {None}
        assert set(x.groups[ward].model_dump().values()) == {None}
    assert_number(x.groups["b"], frame.x[frame.ward == "b"].replace(999, np.nan))
    assert_category(sex.overall, frame.sex.astype(str))
    assert (sex.test, sex.smd, x.test, x.smd) == (None,) * 4
    assert any("not compared on 'sex', 'x'" in warning for warning in result.warnings)
    assert any("hidden by the disclosure limit 'statistic': the figures of 'table'" in own for own in result.warnings)


@pytest.mark.slow
def test_a_tables_quartiles_count_among_the_jobs_quantiles(enforcing):
    spec = table_one(["x"])
    spec["statistics"]["near"] = {"kind": "quantiles", "column": "x", "at": [0.51]}
    found = run(enforcing, spec).statistics
    summary = found["table"].table.columns["x"].overall
    assert (summary.median, found["near"].value) == (None, {"0.51": None})
    assert summary.upper_quartile == pytest.approx(TABLE.x.quantile(0.75))


@pytest.mark.slow
@pytest.mark.parametrize("by", [None, "ward"])
def test_a_level_for_unlisted_values_costs_nothing_if_no_offered_row_has_one(enforcing, by):
    """Otherwise it is a small cell, even where a rule has emptied it, and a real level is hidden with it."""
    features = {"ward": WARDS | {"other": True}, "sex": BINARY}
    spec = table_one(
        ["sex", "x"] if by else ["ward"], by, features=features, where=[{"column": "weeks", "at_most": 50}]
    )
    found = []
    for frame in (changed([0], weeks=99), changed([0], weeks=99, ward="z")):
        table = run(enforcing, spec, frame).statistics["table"].table
        found.append(table.groups if by else table.columns["ward"].overall.counts)
        assert all(bool(column.test) == (by and len(found) == 1) for column in table.columns.values() if by)
    assert found == [{"a": 79, "b": 80, "c": 80}, {"a": 79, "b": 80, "c": None, "(other)": None}]


@pytest.mark.slow
def test_nor_does_it_where_people_count_once(enforcing):
    spec = table_one(["ward"], features={"ward": WARDS | {"other": True}}, distinct="person")
    table = run(enforcing, spec, TABLE.assign(person=TABLE.index)).statistics["table"].table
    assert table.columns["ward"].overall.counts == {"a": 80, "b": 80, "c": 80}


@pytest.mark.slow
def test_a_small_cell_is_hidden_with_real_ones_and_not_with_an_empty_level(enforcing):
    frame = TABLE.assign(weeks=np.where(TABLE.ward == "a", TABLE.index == 0, TABLE.index % 2) + 1)
    features = {"ward": WARDS | {"other": True}, "weeks": {"type": "category", "values": [1, 2], "other": True}}
    table = run(enforcing, table_one(["weeks"], "ward", features=features), frame).statistics["table"].table
    hidden = {"1": None, "2": None}
    counts = {ward: own.counts for ward, own in table.columns["weeks"].groups.items()}
    assert counts == {"a": hidden, "b": {"1": 40, "2": 40}, "c": hidden}


def test_bins_small_expected_counts_and_dropped_rows_are_announced(clusters):
    frame = TABLE.assign(age=np.where(TABLE.index < 6, 90, TABLE.age), sex=TABLE.index % 2)
    features = {"age": QUESTIONS["age"] | {"bins": [80]}}
    with policy(clusters(2), "least_count: 2") as cluster:
        result = run(cluster, table_one(["age"], "sex", features=features, incomplete="drop"), frame)
    age = result.statistics["table"].table.columns["age"]
    assert (age.groups["1"].counts, age.groups["1"].missing) == ({"[0,80)": 117, "[80,120]": 3}, 0)
    assert any("an expected count of 'age' is below 5" in warning for warning in result.warnings)
    assert any("missing counts are 0" in warning for warning in result.warnings)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (private(table_one(["age"])), "table_one is exact; remove privacy"),
        (table_one(None), "takes columns"),
        (table_one(["age", "AGE"]), "each column once"),
        (table_one(["age"], "age"), "each column once"),
        (statistics({"t": {"kind": "table_one", "columns": ["age"], "column": "x"}}), "and no column"),
        (statistics({"t": {"kind": "table_one", "columns": ["age"], "at": [0.1]}}), "at is for quantiles"),
        (statistics({"t": {"kind": "mean", "columns": ["age"]}}), "columns is for kind: table_one"),
    ],
)
def test_wrong_tables_are_refused(spec, message):
    with pytest.raises(JobError, match=message):
        validated(Job, spec)


def test_a_table_of_the_most_columns_fits_its_receipt_and_reaches_a_party(clusters):
    """Each column has several outputs, and a receipt that named them all would not fit its message."""
    random = np.random.default_rng(0)
    columns = [f"größe{place}" for place in range(TABLE_COLUMNS)]
    table = pd.DataFrame({name: random.choice(["u", "v"], 200) for name in [*columns, "arm"]})
    clusters(2).train(table_one(columns, "arm") | {"release": ["site1"]}, deal(table, 1, 1))
    verified = receipts.verify((clusters(2).homes[1].path / "results/job-test/result.json").read_bytes())
    assert verified.receipts.entries[0].details["outputs"].endswith(" more")
