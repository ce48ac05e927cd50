"""Whole jobs that link people who have no common ID."""

from unittest import mock

import numpy as np
import pandas as pd
import pytest
from support.oracles import assert_pooled, job, pooled_fit
from support.people import ID, plaintext_matches, population, recorded
from support.sweeps import slow_except
from support.traffic import record_plan, uneven_kinds

from mpc_service.contract.errors import InputError
from mpc_service.contract.validation.draft import parse_job
from parties.engine.tags import Identifiers
from parties.node.describe import describe_request
from parties.node.requests import Requests

APPROXIMATE = {"split": "columns", "id": ID, "match": "approximate"}
COUNT = {"task": "statistics", "data": APPROXIMATE, "statistics": {"people": {"kind": "count"}}}


def strengths_of(result):
    return {own.columns: own.matches for own in result.linkage.by_strength}


@pytest.mark.parametrize(
    ("owners", "roles"),
    slow_except(
        [
            (2, {}),
            (3, {}),
            (3, {"dealer": "site2"}),
            (3, {"holders": ["site0", "site1"]}),
            (4, {"dealer": "site2"}),
        ],
        (2, {}),
        (4, {"dealer": "site2"}),
    ),
)
def test_every_topology_links_the_rows_that_the_rule_links_on_plaintext(clusters, owners, roles):
    random = np.random.default_rng(0)
    people = population(700, variety=0.01)
    names = ["y", "a", "b", "c"][:owners]
    people[names] = random.normal(size=(700, owners)) + random.normal(size=(700, 1))
    # The last table is the smallest, and so the anchor.
    tables = [recorded(people[[*ID, name]][40 * rank :], rank + 1) for rank, name in enumerate(names)]
    spec = job("linear", features={name: {"type": "number"} for name in names[1:]}, **APPROXIMATE)
    result, _ = clusters(owners, **roles).train(spec, tables)

    joined = tables[-1].assign(strength=6)
    for table, name in zip(tables[:-1], names, strict=False):
        matches = plaintext_matches(tables[-1], table)
        joined[name] = pd.Series({row: table[name][other] for row, other in matches})
        joined["strength"] = np.minimum(joined.strength, pd.Series({row: on for (row, _), on in matches.items()}))
    joined = joined.dropna()
    assert_pooled(result.model, *pooled_fit("linear", joined[names[1:]], joined.y)[:2])
    assert strengths_of(result) == {least: (joined.strength >= least).sum() for least in range(3, 7)}
    assert any("at least 3 of given, surname" in warning for warning in result.warnings)


@pytest.mark.parametrize(("variety", "most"), [(0.02, 1.6), (0.005, 2.2)])
def test_the_estimate_of_false_matches_is_near_their_number_and_errs_high_if_they_are_many(clusters, variety, most):
    people = population(9000, variety=variety)
    left, right = recorded(people[:6000], 1), recorded(people[3000:], 2)
    false = sum(left.person[first] != right.person[second] for first, second in plaintext_matches(left, right))
    result, _ = clusters(2).train(COUNT, [left[ID], right[ID]])
    assert false > 30
    assert false - 2 * np.sqrt(false) < result.linkage.false_matches < most * false


def test_no_count_by_strength_gives_a_small_one_away(clusters):
    people = population(100)[ID]
    other = people.copy()
    other.loc[:1, "given"] = "wrong"  # Two agree on five columns,
    other.loc[2:21, ["given", "town", "street"]] = "wrong"  # and twenty on three.
    people.loc[99, ["given", "surname", "born"]] = people.loc[98, ["given", "surname", "born"]]  # One pair looks alike.
    result, _ = clusters(2).train(COUNT, [people, other])
    assert strengths_of(result) == {3: 100, 4: 79, 5: 79, 6: None}
    assert result.linkage.false_matches is None


@pytest.mark.parametrize("repeats_tags", [False, True])
def test_the_matcher_sees_no_id_and_no_tag_twice_within_a_table(clusters, repeats_tags):
    people = population(400, variety=0.001).assign(surname="zq7marker")
    plan = clusters(2).plan(COUNT, [recorded(people, 1)[ID], recorded(people, 2)[ID]])
    tags = Identifiers._macs if repeats_tags else Identifiers.tags
    *_, dealer = record_plan(clusters(2), plan, lambda: mock.patch.object(Identifiers, "tags", tags))
    assert {name for name, _ in dealer["view"]} == {"ids from 0", "ids from 1"}
    for owner in "01":
        seen = b"".join(data for name, data in dealer["view"] if name.endswith(owner))
        words = np.frombuffer(seen, np.int64)
        assert (len(np.unique(words)) < len(words)) == repeats_tags
        assert repeats_tags or (uneven_kinds([("ids", seen)]) == [] and b"marker" not in seen)


def test_exact_linking_warns_the_owner_of_accents_and_can_leave_out_bad_ids(clusters):
    names = [f"name{row}" for row in range(30)]
    ours = pd.DataFrame({"id": ["José", "twice", "TWICE", "", *names], "a": np.arange(34) % 7})
    theirs = pd.DataFrame({"id": ["Jose", "twice", "other", "", *names], "y": np.arange(34) % 3})
    cluster = clusters(2)
    with pytest.raises(InputError, match=r"is empty in some rows.*data\.unlinkable: drop"):
        cluster.train(job("linear", split="columns", id="id"), [ours, theirs])

    result, _ = cluster.train(job("linear", split="columns", id="id", unlinkable="drop"), [ours, theirs])
    assert_pooled(result.model, *pooled_fit("linear", ours[["a"]][4:], theirs.y[4:])[:2])
    assert any("were left out. Only their owners are told" in warning for warning in result.warnings)
    told = [str(describe_request(home, Requests(home).find("job-test"))) for home in cluster.homes[:2]]
    assert ["1 of your IDs have accents or punctuation" in text for text in told] == [True, False]
    assert "on more than one row. 2 in all" in told[0]


def test_the_owner_and_the_analyst_hear_that_repeated_people_are_not_linked(clusters):
    people = population(300)[ID]
    result, _ = clusters(2).train(COUNT, [pd.concat([people, people[:100]]), people])
    assert result.rows == 200 and any("several rows in one table" in warning for warning in result.warnings)
    home = clusters(2).homes[0]
    assert "200 of your rows have the whole ID of another" in str(
        describe_request(home, Requests(home).find("job-test"))
    )


def test_febrl_finds_97_percent_of_the_pairs_at_a_precision_of_99_5(clusters, reference):
    """The job runs as it stands. A second one has each side's number of the person, to count the true pairs."""
    tables = []
    for name, people, column in (("4a", range(4000), "ours"), ("4b", range(1000, 5000), "theirs")):
        table = pd.read_csv(reference / f"data/febrl/{name}.csv.gz", dtype=str, skipinitialspace=True)
        numbers = table.rec_id.str.split("-").str[1].astype(int)
        tables.append(
            table.drop(columns=["rec_id", "soc_sec_id"]).assign(**{column: numbers % 97})[numbers.isin(people)]
        )
    spec = parse_job((reference / "jobs/febrl-linked.yaml").read_bytes(), is_json=False)
    result, _ = clusters(2).train(spec, tables)
    linked = result.statistics["people"].value

    sides = {column: {"type": "category", "values": list(range(97))} for column in ("ours", "theirs")}
    crossed = {"pairs": {"kind": "histogram", "column": "ours", "by": "theirs"}}
    data = spec.data.model_dump(exclude_unset=True) | {"features": sides}
    for home in clusters(2).homes[:2]:
        home.write("policy.yaml", b"auto_approve: all\nleast_count: 0")
    pairs = (
        clusters(2).train({"task": "statistics", "data": data, "statistics": crossed}, tables)[0].statistics["pairs"]
    )
    true = sum(counts[number] for number, counts in pairs.value.items())
    assert true / 3000 >= 0.97 and true / linked >= 0.995
