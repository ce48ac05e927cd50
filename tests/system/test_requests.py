"""What an owner reads first about a request, and which requests no policy approves."""

import contextlib
import sqlite3

import numpy as np
import pandas as pd
import pytest
from support.cluster import enrol_with_data, offer, plan_of
from support.deployment import call
from support.oracles import deal, job, private, statistics
from support.owners import ask, run_approved

from mpc_service.common.home import Home
from mpc_service.contract.job.contributions import Contributed, Terms
from parties.node.describe import describe_request
from parties.node.policy import read_policy
from parties.node.requests import Requests
from parties.node.vault import Vault

_RANDOM = np.random.default_rng(0)
TABLE = pd.DataFrame({"patient_id": range(195), "age": np.arange(195) % 60 + 20, "pay": _RANDOM.random(195).round(4)})
TABLE = TABLE.assign(ward=["c"] * 3 + ["a", "b"] * 96, y=_RANDOM.integers(2, size=195))
MEAN = {"mean": {"kind": "mean", "column": "pay"}}
ENFORCING = b"auto_approve: all\ndisclosure: enforce"


@pytest.fixture
def north(tmp_path):
    home = enrol_with_data(tmp_path, TABLE, TABLE)[0]
    home.write("policy.yaml", ENFORCING)
    return home


def asked(home, spec, job_id, is_released=False, **options):
    request = ask(home, plan_of(spec, dict.fromkeys(["north", "south"], Vault(home).catalogue()), job_id, **options))
    if is_released:
        Requests(home).record_release(job_id, "opened")
        Requests(home).close([job_id])
    return request


def first_section(home, job_id):
    heading, lines = describe_request(home, Requests(home).find(job_id))[0]
    assert heading == "Read this first"
    return "\n".join(lines)


def without_the_lowest(count):
    return statistics(MEAN, where=[{"column": "pay", "at_least": sorted(TABLE.pay)[count]}])


def offer_again(home, table, name="data"):
    table.to_csv(path := home.path / "given.csv", index=False)
    offer(home, name, path)


def test_a_new_node_enforces_whatever_else_its_policy_says_and_an_older_folder_warns(tmp_path):
    call("mpc-party", "init", "north", f"--home={tmp_path}")
    home = Home(tmp_path)
    assert read_policy(home).enforces
    home.write("policy.yaml", b"least_count: 9")
    assert (read_policy(home).enforces, read_policy(home).least_count) == (True, 9)
    home.write("policy.yaml", b"disclosure: warn")
    assert not read_policy(home).enforces
    home.write("policy.yaml", b"")
    (tmp_path / "defaults.json").unlink()
    assert not read_policy(home).enforces


def test_the_owner_sees_its_rows_its_smallest_cell_and_any_id_first(north):
    north.write("policy.yaml", b"")
    features = {"ward": {"type": "category", "values": list("abc")}}
    asked(north, job("linear", features=features, where=[{"column": "patient_id", "at_most": 99}], holdout=0), "job-1")
    told = first_section(north, "job-1")
    assert "uses 100 of your 195 rows" in told
    assert "ONLY 3 of your rows, in 'ward'" in told
    assert "'patient_id', WHICH IS AN ID" in told
    assert "YOU DO NOT ENFORCE" in told
    whole = str(describe_request(north, Requests(north).find("job-1")))
    assert "The dealer (dealer) together with any one party (north, south) could read all the rows" in whole
    assert "No row is opened" not in whole


def test_the_smallest_cell_of_a_statistic_is_that_of_its_cross_table(north):
    features = {"age": {"type": "number", "bins": [75]}, "ward": {"type": "category", "values": list("ab")}}
    table = {"table": {"kind": "histogram", "column": "age", "by": "ward"}}
    asked(north, statistics(table, features=features, where=[{"column": "ward", "not_in": ["c"]}]), "job-1")
    smallest = pd.crosstab(TABLE.age[3:] >= 75, TABLE.ward[3:]).min(axis=None)
    assert f"Your smallest cell has {smallest} of your rows, in 'table'" in first_section(north, "job-1")


def test_the_owner_of_a_private_job_sees_how_few_rows_its_rules_select(north):
    asked(north, private(statistics(MEAN, where=[{"column": "patient_id", "in": [17]}])), "job-1")
    assert "uses 1 of your 195 rows" in first_section(north, "job-1")


@pytest.mark.parametrize(("fewer", "state"), [(1, "pending"), (4, "pending"), (5, "approved")])
def test_a_request_within_a_few_rows_of_a_release_waits_for_its_owner(north, fewer, state):
    assert asked(north, statistics(MEAN), "job-1", is_released=True).state == "approved"
    assert asked(north, without_the_lowest(fewer), "job-2").state == state
    told = f"FROM THOSE OF job-1 BY ONLY {fewer}." if state == "pending" else "differ by 5 from those of job-1"
    assert told in first_section(north, "job-2")


def test_the_same_rows_are_approved_unless_other_rules_chose_them(north):
    asked(north, statistics(MEAN), "job-1", is_released=True)
    assert asked(north, job("linear", features={"age": {"type": "number"}}, holdout=0.2), "job-2").state == "approved"
    assert asked(north, statistics(MEAN, where=[{"column": "pay", "not_in": [7]}]), "job-3").state == "pending"
    assert "may be a test for one person" in first_section(north, "job-3")


def test_other_id_columns_are_other_rules(north):
    """They change which rows are left out as duplicates, and no owner can see those."""
    offer_again(north, TABLE.assign(card_id=TABLE.patient_id + 1000))
    asked(north, statistics(MEAN, distinct=["patient_id"]), "job-1", is_released=True)
    assert asked(north, statistics(MEAN, distinct=["patient_id"]), "job-2").state == "approved"
    assert asked(north, statistics(MEAN, distinct=["card_id"]), "job-3").state == "pending"


def test_two_requests_that_arrive_together_are_compared_and_one_that_ended_is_forgotten(north):
    asked(north, statistics(MEAN), "job-1")
    assert asked(north, without_the_lowest(1), "job-2").state == "pending"
    Requests(north).close(["job-1", "job-2"])
    assert asked(north, without_the_lowest(1), "job-3").state == "approved"


@pytest.mark.parametrize("name", ["data", "copy"])
def test_rows_are_recognised_after_an_update_in_any_order_and_under_any_name(north, name):
    asked(north, statistics(MEAN), "job-1", is_released=True)
    offer_again(north, pd.concat([TABLE, TABLE[:1]]).iloc[::-1, ::-1], name)
    assert asked(north, statistics(MEAN, dataset=name), "job-2").state == "pending"
    assert "job-1 BY ONLY 1." in first_section(north, "job-2")


def test_large_tables_are_compared_while_the_database_is_free(north, monkeypatch):
    def intersect_and_lock(*arguments, **options):
        with contextlib.closing(sqlite3.connect(north.path / "node.db", timeout=0)) as other:
            other.execute("BEGIN EXCLUSIVE")
        calls.append(arguments)
        return intersect(*arguments, **options)

    calls, intersect = [], np.intersect1d
    monkeypatch.setattr("parties.node.history._LARGE_ROWS", 100)
    monkeypatch.setattr("parties.node.history._LARGE_OVERLAPS", {})
    monkeypatch.setattr(np, "intersect1d", intersect_and_lock)
    asked(north, statistics(MEAN), "job-1", is_released=True)
    offer_again(north, pd.concat([TABLE, TABLE[:1]]))
    assert asked(north, statistics(MEAN), "job-2").state == "pending"
    assert "job-1 BY ONLY 1." in first_section(north, "job-2")
    assert len(calls) == 1


def test_a_holdout_that_moves_by_one_row_counts(north):
    def holding_out(rows):
        return job(
            "linear",
            features={"age": {"type": "number"}},
            holdout={"column": "pay", "at_most": sorted(TABLE.pay)[rows]},
        )

    asked(north, holding_out(50), "job-1", is_released=True)
    asked(north, holding_out(51), "job-2")
    assert "job-1 BY ONLY 1." in first_section(north, "job-2")


@pytest.mark.parametrize("rows", [0, 1])
def test_a_job_with_hardly_any_of_the_owner_s_rows_waits_too(north, rows):
    spec = statistics(MEAN, where=[{"column": "pay", "in": [TABLE.pay[0] if rows else 7]}])
    assert asked(north, spec, "job-1").state == "pending"


def with_the_oldest(y):
    """The first row is the only 99-year-old, and the analyst wants to know its `y`."""
    return TABLE.assign(age=[99, *TABLE.age[1:]], y=[y, *TABLE.y[1:]])


POSITIVE = [{"column": "y", "in": [1]}]
AGE = {"age": {"type": "number"}}
ONE_PERSON_TESTS = {
    "a rule": statistics(MEAN, missing=[99], where=[*POSITIVE, {"column": "age", "at_most": 98}]),
    "a gap that drops": statistics(MEAN, missing=[99], where=POSITIVE, incomplete="drop", features=AGE),
    "a label": job("linear", {"column": "age", "type": "number"}, missing=[99], where=POSITIVE, exclude=["ward"]),
}


@pytest.mark.parametrize("y", [0, 1])
@pytest.mark.parametrize("name", ONE_PERSON_TESTS)
def test_the_wait_does_not_tell_whether_one_person_is_in_a_release_however_often_it_is_asked(north, name, y):
    offer_again(north, with_the_oldest(y))
    asked(north, statistics(MEAN, missing=[99], where=POSITIVE), "job-1", is_released=True)
    assert [asked(north, ONE_PERSON_TESTS[name], job_id).state for job_id in ("job-2", "job-3")] == ["pending"] * 2


@pytest.mark.parametrize("y", [0, 1])
def test_nor_does_the_wait_for_a_stratum_s_missing_code(north, y):
    offer_again(north, with_the_oldest(y).assign(ward=["z", None, *TABLE.ward[2:]], died=TABLE.patient_id % 2))

    def without(codes):
        wards = {"type": "category", "values": ["a", "b"], "other": True, "missing": codes}
        label = {"column": "pay", "type": "survival", "event": "died"}
        return job("cox", label, {"strata": ["ward"]}, features=AGE | {"ward": wards}, where=POSITIVE)

    asked(north, without([]), "job-1", is_released=True)
    assert asked(north, without(["z"]), "job-2").state == "pending"


@pytest.mark.parametrize("y", [0, 1])
def test_nor_does_the_wait_for_a_holdout_of_one_person(north, y):
    offer_again(north, with_the_oldest(y))
    spec = job("linear", features=AGE, where=POSITIVE, holdout={"column": "age", "in": [99]})
    assert asked(north, spec, "job-1").state == "pending"
    assert ("ONLY 1 OF YOUR ROWS" if y else "has none of your rows") in first_section(north, "job-1")


def test_a_contributed_row_cannot_be_dropped_unasked_by_leaving_its_value_out(north):
    columns = {"pay": {"type": "number", "range": [0, 1]}, "age": {"type": "number", "range": [0, 120]}}
    contributed = Contributed.of(Terms(dataset="survey", parties=["north", "south"], columns=columns), [("a", 50)])

    def among(ages):
        features = {"age": {"type": "category", "values": list(ages)}}
        return statistics(MEAN, dataset="survey", incomplete="drop", features=features)

    assert asked(north, among(range(100)), "job-1", is_released=True, contributed=contributed).state == "approved"
    assert asked(north, among(range(99)), "job-2", contributed=contributed).state == "pending"


def test_the_owner_is_told_of_a_missing_code_that_is_too_rare_to_apply_to_its_ids(north):
    asked(north, job("linear", features=AGE, missing=[117], group="patient_id"), "job-1")
    assert "The missing code 117 is too rare among your IDs" in first_section(north, "job-1")


def test_one_more_contributed_row_counts(north):
    terms = Terms(dataset="survey", parties=["north", "south"], columns={"pay": {"type": "number", "range": [0, 1]}})
    first, second = (Contributed.of(terms, uploads) for uploads in ([("a", 50)], [("a", 50), ("b", 1)]))
    spec = statistics(MEAN, dataset="survey")
    assert asked(north, spec, "job-1", is_released=True, contributed=first).state == "approved"
    assert asked(north, spec, "job-2", contributed=second).state == "pending"


def test_where_all_owners_warn_the_job_runs_and_its_result_says_so(clusters):
    cluster = clusters(2)
    first = run_approved(cluster, cluster.plan(statistics(MEAN), deal(TABLE, 1, 1)))
    catalogues = {home.path.name: Vault(home).catalogue() for home in cluster.homes[:2]}
    second = cluster.run(plan_of(without_the_lowest(1), catalogues, "job-second"))[0]
    owner = cluster.parties[int(TABLE.pay.argmin() >= len(deal(TABLE, 1, 1)[0]))]
    assert first.disclosure.breaches == []
    breaches = [(breach.limit, breach.term) for breach in second.disclosure.breaches]
    assert breaches == [("differencing", owner), ("counts", "flow")]  # The flow shows that the rule drops one row.
