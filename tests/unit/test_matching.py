"""The rule of approximate matching in the clear, and the jobs that may ask for it."""

import os

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from support.oracles import job
from support.people import ID, identifiers, plaintext_matches, population, recorded

from mpc_service.common.identifiers import comparable
from mpc_service.contract.errors import JobError
from mpc_service.contract.job.matching import Matching, default_agreement
from mpc_service.contract.validation.draft import Job
from parties.engine.matcher import Matcher


def matched(left, right, matching):
    tables = [identifiers(*(table[column] for column in ID[: matching.columns])) for table in (left, right)]
    matcher = Matcher(matching, len(left), len(right))
    for match_key in matching.keys:
        key = os.urandom(16)
        matcher.compare(match_key, *(table.tags(key, match_key) for table in tables))
    places, strengths = matcher.pairs()
    return {(row, places[row]): strengths[row] for row in np.flatnonzero(places >= 0)}


@pytest.mark.parametrize(("columns", "agree", "variety"), [(6, 3, 1), (6, 3, 0.001), (6, 2, 0.01), (4, 3, 0.002)])
def test_tags_give_the_matches_of_the_rule_on_plaintext(columns, agree, variety):
    people = population(900, variety=variety)
    left, right = recorded(people[:700], 1), recorded(people[200:], 2)
    matches = matched(left, right, Matching(columns, agree))
    assert matches == plaintext_matches(left, right, agree, ID[:columns])
    assert len({second for _, second in matches}) == len(matches) > 100
    assert {pair[::-1] for pair in matched(right, left, Matching(columns, agree))} == set(matches)


def test_no_tag_is_twice_in_a_table_however_common_a_name_is():
    ids = identifiers(["ann"] * 50 + ["bo", "", ""], ["li"] * 53)
    first, second = (ids.tags(bytes(16), (0, 1)) for _ in range(2))
    assert len(np.unique(first, axis=0)) == 53
    assert np.flatnonzero((first == second).all(1)).tolist() == [50]


def test_a_tag_depends_on_the_key_and_on_which_column_has_a_value():
    ids = identifiers(["ann", "li"], ["li", "ann"])
    tags = np.concatenate([ids.tags(bytes([byte] * 16), (0, 1)) for byte in (0, 1)])
    assert len(np.unique(tags)) == tags.size


@pytest.mark.parametrize(
    ("one", "other", "is_same"),
    [
        ("Müller-Lüdenscheidt", "muller ludenscheidt", True),
        ("O\N{RIGHT SINGLE QUOTATION MARK}Brien", "OBRIEN", True),
        ("Łukasz Søren Straße", "lukaszsorenstrasse", True),
        ("İpek Yıldız", "ipek yildiz", True),  # noqa: RUF001
        ("Nguyễn Đức", "Nguyen Duc", True),
        ("ΟΔΥΣΣΕΥΣ", "Οδυσσεύς", True),
        ("1980-01-31", "19800131", True),
        ("012.0", "12", True),
        ("012-345", "012345", True),
        ("रीता", "रात", False),
        ("王伟", "王芳", False),
        ("Ann", "Anne", False),
    ],
)
def test_folding_ignores_accents_case_punctuation_and_spaces_and_nothing_else(one, other, is_same):
    first, second = comparable(pa.array([one, other], pa.large_string()), is_approximate=True).to_pylist()
    assert first and (first == second) == is_same


def test_fewer_than_three_columns_never_match_by_default():
    assert [default_agreement(columns) for columns in range(1, 9)] == [1, 2, 3, 3, 3, 3, 4, 4]


def test_look_alikes_are_the_pairs_that_share_a_key_with_nobody_else():
    table = pd.DataFrame([[*"abcd"], [*"abcx"], [*"abyd"], [*"efgh"], [*"efg1"], [*"efg2"], ["", "", *"ij"]])
    assert identifiers(*table.T.to_numpy()).lookalikes(Matching(4, 3).keys) == 2


LINKED = {"split": "columns", "id": ID, "match": "approximate"}
PRIVATE = {"privacy": {"epsilon": 1}}


@pytest.mark.parametrize(
    ("data", "keys", "message"),
    [
        (LINKED, PRIVATE, "one person's ID change who else is matched"),
        ({"distinct": ID}, PRIVATE, "take another out of the job.*privacy.sites"),
        ({"match": "approximate"}, {}, "goes with split: columns, or with data.distinct"),
        (LINKED | {"match": "exact", "agree": 3}, {}, "is for match: approximate"),
        (LINKED | {"agree": 7}, {}, "only 6 columns"),
        (LINKED | {"id": ["given", "GIVEN", "born"]}, {}, "listed twice"),
        (LINKED | {"unlinkable": "drop"}, {}, "allows empty and repeated IDs"),
        (LINKED | {"distinct": "given"}, {}, "one for each person already"),
        ({"distinct": ID, "group": "family"}, {}, "data.group.*which data.distinct hides"),
        ({"distinct": ID, "folds": 5}, {}, "data.folds.*which data.distinct hides"),
        ({"distinct": ID}, {"task": "predict", "model": {"id": "model-1"}}, "task: predict has no use"),
    ],
)
def test_keys_that_do_not_go_together_are_refused_with_the_reason(data, keys, message):
    with pytest.raises(JobError, match=message):
        Job.model_validate(job("logistic", **data) | keys)
