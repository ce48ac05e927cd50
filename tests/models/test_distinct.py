"""People who are at several hospitals, and count once."""

import numpy as np
import pandas as pd
import pytest
from support.oracles import assert_pooled, job, pooled_fit
from support.people import ID, plaintext_matches, population, recorded
from support.sweeps import slow_except
from support.traffic import record_plan, repeated_words, uneven_kinds

from mpc_service.contract.errors import InputError
from parties.node.describe import describe_request
from parties.node.requests import Requests

FEATURES = {"a": {"type": "number"}, "ward": {"type": "category", "values": ["x", "y", "z"]}}
COUNT = {"task": "statistics", "data": {"distinct": "person"}, "statistics": {"people": {"kind": "count"}}}


def visits(sizes, people=500):
    """Each hospital's visits. A person can have several, at one hospital or at more, with other values each time."""
    random = np.random.default_rng(0)
    tables = []
    for size in sizes:
        table = pd.DataFrame({"person": random.integers(people, size=size), "a": random.standard_t(3, size)})
        table["ward"] = random.choice([*"xyz"], size)
        tables.append(table.assign(y=(random.logistic(size=size) < table.a).astype(int)))
    return tables


@pytest.mark.parametrize(
    ("sizes", "roles"),
    slow_except(
        [((213, 305, 151), {}), ((213, 305, 151), {"dealer": "site2"}), ((101, 305, 151, 213), {"dealer": "site2"})],
        ((213, 305, 151), {}),
        ((101, 305, 151, 213), {"dealer": "site2"}),
    ),
)
def test_the_fit_is_that_of_the_plaintext_table_without_the_duplicates(clusters, sizes, roles):
    tables = visits(sizes)
    spec = job("logistic", features=FEATURES, distinct=["person"], where=["a > -1"])
    result, _ = clusters(len(sizes), **roles).train(spec, tables)

    eligible = pd.concat(tables).query("a > -1")
    kept = eligible.drop_duplicates("person")
    inputs = kept[["a"]].assign(**{f"ward={level}": (kept.ward == level) * 1.0 for level in "yz"})
    assert_pooled(result.model, *pooled_fit("logistic", inputs, kept.y)[:2])
    assert (result.data.duplicate_rows, result.data.dropped_rows) == (len(eligible) - len(kept), sum(sizes) - len(kept))
    assert [step.rows for step in result.data.flow] == [sum(sizes), len(eligible), len(eligible), len(kept)]


def test_statistics_count_each_person_at_the_first_party_that_the_job_names(clusters):
    tables = visits((213, 305))
    statistics = {"a": {"kind": "mean", "column": "a"}, "sites": {"kind": "histogram", "column": "party"}}
    data = {"distinct": "person", "parties": ["site1", "site0"]}
    result, _ = clusters(2).train(COUNT | {"data": data, "statistics": statistics}, tables)
    kept = pd.concat([tables[1].assign(party="site1"), tables[0].assign(party="site0")]).drop_duplicates("person")
    assert result.statistics["a"].value == pytest.approx(kept.a.mean(), abs=1e-6)
    assert result.statistics["sites"].value == kept.party.value_counts().to_dict()
    assert any("in the order site1, site0" in warning for warning in result.warnings)


@pytest.mark.slow
def test_trees_hold_out_rows_of_every_party_and_no_person_twice(clusters):
    tables = visits((400, 400))
    spec = job("trees", model={"trees": 5, "depth": 2}, features=FEATURES, distinct="person", holdout=0.25)
    result, _ = clusters(2).train(spec, tables)
    assert result.rows == pd.concat(tables).person.nunique()
    assert 0.2 < result.metrics.rows / result.rows < 0.3 and result.metrics.auc > 0.65


def test_approximate_matching_applies(clusters):
    people = population(600)
    left, right = recorded(people[:400], 1), recorded(people[200:], 2)
    spec = COUNT | {"data": {"distinct": ID, "match": "approximate"}}
    result, _ = clusters(2).train(spec, [left[ID], right[ID]])
    duplicates = len(plaintext_matches(left, right))
    assert (result.statistics["people"].value, result.data.duplicate_rows) == (800 - duplicates, duplicates)
    assert duplicates > 180 and result.linkage.agree == 3


def test_an_empty_id_fails_the_job_unless_it_leaves_such_rows_out(clusters):
    tables = [pd.DataFrame({"person": [*range(start, start + 20), *[None] * 7], "a": 1}) for start in (0, 10)]
    with pytest.raises(InputError, match=r"'person' is empty in some rows.*data\.unlinkable: drop"):
        clusters(2).train(COUNT, tables)
    result, _ = clusters(2).train(COUNT | {"data": {"distinct": "person", "unlinkable": "drop"}}, tables)
    assert (result.rows, result.data.duplicate_rows) == (30, 10)


def test_a_small_number_of_duplicates_is_hidden_and_least_rows_counts_what_is_left(clusters):
    cluster = clusters(2)
    tables = [pd.DataFrame({"person": range(start, start + 30), "a": 1}) for start in (0, 28)]
    cluster.homes[1].write("policy.yaml", b"auto_approve: all\ndisclosure: enforce\nleast_rows: 28")
    result, _ = cluster.train(COUNT, tables)
    assert (result.rows, result.data.duplicate_rows, result.data.dropped_rows) == (58, None, None)
    cluster.homes[1].write("policy.yaml", b"auto_approve: all\nleast_rows: 29")
    with pytest.raises(InputError, match="fewer training rows than the policy of site1"):
        cluster.train(COUNT, tables)


def test_an_owner_receives_the_same_whichever_of_its_rows_are_duplicates_and_the_rules_move_no_tag(clusters):
    cluster = clusters(2)
    ours = pd.DataFrame({"person": range(600), "a": 1.0})
    runs = []
    for shared, a in ((range(300), 1.0), (range(300, 600), 1.0), (range(1000, 1300), 1.0), (range(300), -1.0)):
        theirs = pd.DataFrame({"person": [*shared, *range(2000, 2300)], "a": [a] * 300 + [2.0] * 300})
        spec = COUNT | {"data": {"distinct": "person", "where": [{"column": "a", "at_least": 0}]}}
        runs.append(record_plan(cluster, cluster.plan(spec, [ours, theirs])))
    for rank in range(3):
        assert len({tuple((name, len(data)) for name, data in run[rank]["view"]) for run in runs}) == 1
    for owner in (owner for run in runs for owner in run[:2]):
        assert set(uneven_kinds(owner["view"])) <= {"hand from 2"} and repeated_words(owner["view"]) == 0

    def equal_tags(dealer):
        first, second = (set(np.frombuffer(data, np.int64)[::2]) for _, data in dealer["view"])
        return len(first & second)

    assert [equal_tags(run[2]) for run in runs] == [300, 300, 0, 300]


def test_a_party_that_is_left_with_a_few_rows_is_not_given_away(clusters):
    """The first party could take its own rows out of a mean, and would have the second's one other person."""
    cluster = clusters(2)
    tables = [pd.DataFrame({"person": people, "a": 1}) for people in (range(200), [*range(99), 999])]
    cluster.homes[1].write("policy.yaml", b"auto_approve: all\ndisclosure: enforce")
    with pytest.raises(InputError, match=r"'remaining': data\.distinct leaves site1 fewer rows"):
        cluster.train(COUNT, tables)
    assert cluster.train(COUNT | {"data": {"distinct": "person", "parties": ["site1", "site0"]}}, tables)[0].rows == 201


def test_ids_that_a_spreadsheet_has_rounded_are_refused_and_the_owner_is_shown_its_commonest(clusters):
    cluster = clusters(2)
    other = pd.DataFrame({"person": range(50), "a": 1})
    rounded = other.assign(person=[f"{123456e6 + row * 1e6:.5E}" for row in range(50)])
    for data in (COUNT["data"], COUNT["data"] | {"match": "approximate"}, {"split": "columns", "id": "person"}):
        with pytest.raises(InputError, match=r"'person' has IDs like 1\.23E\+11"):
            cluster.train(COUNT | {"data": data}, [rounded, other.drop(columns="a").assign(b=1)])
    cluster.train(COUNT, [other.assign(person=["UNKNOWN"] * 30 + [f"A{row}" for row in range(20)]), other])
    told = str(describe_request(cluster.homes[0], Requests(cluster.homes[0]).find("job-test")))
    assert "with the commonest are 30 in all" in told and "UNKNOWN'" in told


@pytest.mark.slow
def test_a_stored_model_passes_distinct_on_unless_the_job_lists_no_columns(clusters):
    cluster, tables = clusters(3), visits((213, 305, 151))
    stored = cluster.store(job("logistic", features=FEATURES, distinct="person") | {"release": "none"}, tables)
    cluster.homes[2].write("policy.yaml", b"auto_approve: all\nleast_rows: 10")  # It only holds a share now.
    assert cluster.use(stored, "evaluate", [*tables[:2], None])[0].rows == pd.concat(tables[:2]).person.nunique()
    assert cluster.use(stored, "evaluate", [*tables[:2], None], data={"distinct": []})[0].rows == 213 + 305
