"""Owners with different columns of partly the same people."""

import hashlib
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support.cluster import work
from support.oracles import assert_pooled, job, pooled_fit, run_onnx
from support.people import ONE_COLUMN, identifiers
from support.studies import DESIGN, people, study_inputs
from support.sweeps import slow_except
from support.traffic import record, repeated_words, uneven_kinds

from mpc_service.contract.errors import InputError
from mpc_service.contract.tasks.assembly import assemble
from parties.engine.linkage import Linkage
from parties.engine.permutation import Factor
from parties.node import worker

MARKER = "Zq7-marker"
NUMBER = {"type": "number"}


def linked(kind, **data):
    return job(kind, **{"split": "columns", "id": "id"} | data)


def split(table, *columns, keys=("id",)):
    """Each owner's columns for nine in ten of the people, in its own order; and the rows that all have."""
    parts = [table[[*keys, *own]].sample(frac=0.9, random_state=rank) for rank, own in enumerate(columns)]
    return parts, table.loc[sorted(set.intersection(*(set(part.index) for part in parts)))]


@pytest.mark.parametrize(
    ("incomplete", "columns"),
    [
        ("impute", [["age", "weight", "y"], ["dose", "ward", "site"]]),
        pytest.param("drop", [["age"], ["y"], ["dose", "ward"], ["site", "weight"]], marks=pytest.mark.slow),
    ],
)
def test_rules_and_interactions_span_the_owners(clusters, incomplete, columns):
    parts, joined = split(people(1200), *columns)
    result, onnx = clusters(len(parts)).train(linked("logistic", incomplete=incomplete, **DESIGN), parts)
    used, inputs, counts = study_inputs(joined, incomplete)
    values, errors, fit = pooled_fit("logistic", inputs, used.y)
    assert_pooled(result.model, values, errors)
    assert (result.rows, result.data.model_dump(exclude_none=True, exclude={"flow"})) == (
        len(used),
        counts | {"matched_rows": len(joined)},
    )
    np.testing.assert_allclose(
        run_onnx(onnx, used.fillna({"ward": ""}))["probabilities"][:, 1], fit.predict(), atol=1e-4
    )


def test_groups_and_a_held_out_period_on_a_key_of_two_columns(clusters):
    table = people(600).assign(high=lambda own: own.id // 25, low=lambda own: own.id % 25)
    parts, joined = split(table, ["age", "y"], ["family"], ["seen", "site"], keys=("high", "low"))
    holdout, features = {"column": "seen", "at_most": "2024-03-31"}, {"age": NUMBER, "site": NUMBER}
    result, _ = clusters(3).train(
        linked("linear", id=["high", "low"], group="family", holdout=holdout, features=features), parts
    )
    training = joined[joined.seen > "2024-03-31"]
    assert (result.metrics.rows, result.model.groups) == (len(joined) - len(training), training.family.nunique())
    assert_pooled(result.model, *pooled_fit("linear", training[["age", "site"]], training.y, training.family)[:2])


def test_the_columns_of_the_key_can_name_the_groups_and_the_period(clusters):
    table = people(200).assign(person=lambda own: own.id // 4, year=lambda own: own.id % 4)
    parts, joined = split(table, ["age"], ["y"], keys=("person", "year"))
    spec = linked("linear", id=["person", "year"], group="person", holdout={"column": "year", "in": [3]})
    result, training = clusters(2).train(spec, parts)[0], joined[joined.year < 3]
    assert result.metrics.rows == len(joined) - len(training)
    assert_pooled(result.model, *pooled_fit("linear", training[["age"]], training.y, training.person)[:2])


def test_scales_come_from_the_matched_rows_alone(clusters):
    random = np.random.default_rng(0)
    table = pd.DataFrame(
        {"id": range(300), "tiny": random.normal(0, 1e-5, 300), "far": random.normal(1e7, 3, 300), "flat": 7.3}
    )
    table["y"] = table.tiny * 1e5 + table.far + random.normal(size=300) - 1e7
    strangers = pd.DataFrame({"id": range(300, 400), "tiny": 50.0, "far": 0.0, "flat": 1.0})
    model = (
        clusters(2)
        .train(linked("linear"), [pd.concat([table.drop(columns="y"), strangers]), table[["id", "y"]]])[0]
        .model
    )
    assert model.redundant == ["flat"]
    assert_pooled(model, *pooled_fit("linear", table[["tiny", "far"]], table.y)[:2])


@pytest.mark.slow
def test_a_network_learns_what_no_owner_has_alone(clusters):
    random = np.random.default_rng(0)
    table = pd.DataFrame({"id": range(1500), "a": random.normal(size=1500), "b": random.normal(size=1500)})
    parts, joined = split(table.assign(y=(table.a * table.b > 0).astype(int)), ["a"], ["b"], ["y"])
    training = {"epochs": 8, "batch_size": 64, "learning_rate": 0.5}
    result, onnx = clusters(3).train(linked("mlp", model={"hidden": [16]}, training=training, holdout=0.2), parts)
    assert (result.rows, result.metrics.rows) == (len(joined), np.ceil(0.2 * len(joined)))
    assert min(result.metrics.accuracy, (run_onnx(onnx, joined)["label"] == joined.y).mean()) > 0.9


def test_one_rule_for_spelling_an_id(clusters):
    pairs = [("007", "7"), ("12", "12.0"), ("AB1", " ab1"), ("+0", "000"), ("9007199254740993", "09007199254740993")]
    apart = [("12E3", "12000"), ("A07", "A7"), ("9007199254740995", "9007199254740996"), ("1.5", "15")]
    ours, theirs = zip(*pairs, *apart, strict=True)
    tables = [pd.DataFrame({"id": ours, "a": np.arange(9) ** 2}), pd.DataFrame({"ID": theirs, "y": np.arange(9) % 3})]
    result, _ = clusters(2).train(linked("linear"), [tables[0], tables[1][::-1]])
    assert (result.rows, result.data.dropped_rows) == (5, 0)  # A label of 0 is not missing.
    assert_pooled(result.model, *pooled_fit("linear", tables[0][["a"]][:5], tables[1].y[:5])[:2])


OURS = pd.DataFrame({"id": [f"{MARKER}{row}" for row in range(40)], "a": np.arange(40) % 7})
THEIRS = pd.DataFrame({"id": OURS.id, "y": np.arange(40) % 3})


@pytest.mark.parametrize(
    ("theirs", "message"),
    [
        (THEIRS.assign(id=THEIRS.id + "x"), "no ID in common"),
        (THEIRS.assign(a=1), "site0 and site1 each have a column 'a'"),
        (THEIRS.rename(columns={"id": "ids"}), "data.id: there is no column 'id' at site1.*did you mean 'ids'"),
    ],
    ids=range(3),
)
def test_tables_that_cannot_be_joined_say_why(clusters, theirs, message):
    with pytest.raises(InputError, match=message):
        clusters(2).train(linked("linear"), [OURS, theirs])


@pytest.mark.parametrize(
    ("odd", "message", "lines"), [(f" {MARKER.upper()}3", "more than one row", [5, 41]), ("", "is empty", [41])]
)
def test_only_the_owner_hears_which_lines_have_a_wrong_id(clusters, odd, message, lines):
    plan = clusters(2).plan(linked("linear"), [OURS, THEIRS.assign(id=[*THEIRS.id[:-1], odd])])

    def task(home):
        with mock.patch.object(worker, "_log") as log:
            return work(home, plan).failure.message, str(log.error.call_args)

    told, logged = clusters(2).on_nodes(task)[1]
    assert (message in told, "line" in told, MARKER.lower() in told.lower()) == (True, False, False)
    assert all(f"line {line} has" in logged for line in lines)


def test_a_policy_counts_the_rows_that_are_left_after_linking(clusters):
    cluster, spec = clusters(2), linked("linear", where=[{"column": "y", "in": [0, 1]}])
    cluster.homes[0].write("policy.yaml", b"auto_approve: all\nleast_rows: 28\ncolumns: [id, a]")
    with pytest.raises(InputError, match="fewer training rows than the policy of site0"):
        cluster.train(spec, [OURS, THEIRS])
    cluster.homes[0].write("policy.yaml", b"auto_approve: all\nleast_rows: 27\ncolumns: [id, a]")
    assert cluster.train(spec, [OURS, THEIRS])[0].rows == 27


@pytest.mark.slow
def test_a_quote_is_the_cost_of_the_largest_overlap(clusters):
    tables = [OURS.assign(who=OURS.index // 2), THEIRS, OURS[["id"]].assign(b=OURS.index % 4)]
    plan = clusters(3).plan(linked("linear", group="who", holdout=0.2), tables)
    clusters(3).attempt(plan)
    clusters(3).assert_cost_is_quoted(plan)


def test_another_attempt_holds_out_the_same_rows(clusters):
    parts, _ = split(people(200), ["age"], ["y"])
    plan, fits = clusters(2).plan(linked("linear", holdout=0.5), parts), []
    for _ in range(2):
        fits.append(assemble(plan, [outcome.share for outcome in clusters(2).attempt(plan)[:2]])[0].model.intercept)
        clusters(2).forget()
    assert fits[0] == pytest.approx(fits[1], abs=1e-5)


def test_what_a_party_receives_is_alike_whichever_rows_matched_and_the_dealer_gets_no_id(clusters):
    ours, runs = pd.DataFrame({"id": [f"{MARKER}{row}" for row in range(600)], "a": 1}), []
    for rows in (slice(0, 300), slice(300, 600), slice(0, 300)):
        theirs = pd.concat([ours[rows][["id"]], pd.DataFrame({"id": range(295)})]).assign(y=1)
        runs.append(record(clusters(2), "linked", [ours, theirs])[1])
    for rank in range(3):
        assert len({tuple((name, len(data)) for name, data in run[rank]["view"]) for run in runs}) == 1
    for party in (party for run in runs for party in run[:2]):
        assert (uneven_kinds(party["view"]), repeated_words(party["view"])) == (["hand from 2"], 0)
        count, order = (np.frombuffer(data, np.int64) for _, tag, data in party["received"] if tag == "hand")
        assert (count.tolist(), sorted(order)) == ([300], list(range(600)))

    assert [name for name, _ in runs[0][2]["view"]] == ["ids from 0", "ids from 1"]
    hashes = [b"".join(data for _, data in run[2]["view"]) for run in runs]
    assert uneven_kinds([("ids", hashes[0])]) == []
    assert not set(np.frombuffer(hashes[0], np.int64)) & set(np.frombuffer(hashes[2], np.int64))
    for text in (f"{MARKER}0", f"{MARKER.lower()}0", f"{len(MARKER) + 1}:{MARKER.lower()}0"):
        digests = [hashlib.new(name, text.encode()).digest() for name in ("md5", "sha1", "sha256", "blake2b")]
        digests += [text.encode(), hashlib.blake2b(text.encode(), digest_size=16).digest()]
        assert not any(digest[:8] in hashes[0] for digest in digests)


@pytest.mark.parametrize(
    ("parties", "is_sabotaged"), slow_except([(2, False), (3, False), (2, True)], (2, False), (2, True))
)
def test_the_orders_that_all_parties_but_one_know_do_not_tell_which_rows_matched(clusters, parties, is_sabotaged):
    """The same slots match in 300 linkages. What a coalition can compose must put each slot first equally often."""

    def program(session):
        def identity(cls, session, rank, count):
            return cls(session, rank, np.arange(count))

        ids, known = identifiers(["common", *(f"{session.rank} {row}" for row in range(3))]), []
        with mock.patch.object(Factor, "draw", classmethod(identity)) if is_sabotaged else mock.patch.dict({}):
            for _ in range(300):
                factors = Linkage(session, ids, ONE_COLUMN, [4] * parties)._factors
                known.append([[np.array(factor.order) for factor in table] for table in factors])
        return np.array(known)

    *views, dealer = clusters(parties).in_session(program, dealer_listens=True)
    chances = []
    for owner in range(parties):
        ranks = [owner, *(rank for rank in range(parties) if rank != owner)]
        for honest in range(parties):
            orders = [views[rank][:, owner, place] for place, rank in enumerate(ranks) if rank != honest]
            guess = np.zeros(300, int)
            for order in reversed(orders):
                guess = order[np.arange(300), guess]
            chances.append(stats.chisquare(np.bincount(guess, minlength=4)).pvalue)
        first = np.zeros(300, int)
        for place in reversed(range(parties)):
            first = dealer[np.arange(300), owner, place, first]
        assert not first.any()
    assert (min(chances) < 1e-9) == is_sabotaged
