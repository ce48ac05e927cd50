"""A node tries each request when it arrives, and tells its owner alone what it found."""

import numpy as np
import pandas as pd
import pytest
from support.cluster import enrol_with_data, offer, plan_of
from support.oracles import job, private
from support.owners import ask
from support.programs import call

from parties.node.describe import describe_request
from parties.node.requests import Requests
from parties.node.vault import Vault

CLEAN = pd.DataFrame({"chol": np.arange(100, 200).astype(str), "y": np.arange(100) % 2})
TABLE = CLEAN.assign(chol=["see note 7", *CLEAN.chol[1:]])
SPEC = job("logistic", features={"chol": {"type": "number", "range": [0, 600]}})


@pytest.fixture
def north(tmp_path):
    home = enrol_with_data(tmp_path, TABLE, TABLE)[0]
    home.write("policy.yaml", b"auto_approve: none")
    return home


def asked(home, spec):
    return ask(home, plan_of(spec, dict.fromkeys(["north", "south"], Vault(home).catalogue())))


def owner(home, *arguments):
    return call("mpc-party", *arguments, f"--home={home.path}")


def replace_with_clean_table(home):
    CLEAN.to_csv(path := home.path / "given.csv", index=False)
    offer(home, "data", path)


def test_the_owner_hears_at_once_and_the_analyst_hears_nothing(north, caplog):
    request = asked(north, SPEC)
    assert "THE JOB WILL FAIL ON YOUR DATA: column 'chol' holds text" in caplog.text
    assert "see note 7" in caplog.text
    assert [(answer.verdict, answer.reason) for answer in Requests(north).answers()] == [("pending", "")]
    assert "WILL FAIL ON YOUR DATA" in owner(north, "jobs", "list")
    assert describe_request(north, request)[0][1][0].startswith("THE JOB WILL FAIL")
    assert "Warning: the job will fail on your data" in owner(north, "approve", request.job)


def test_a_finding_goes_with_the_table_that_had_it(north):
    request = asked(north, SPEC)
    replace_with_clean_table(north)
    assert Requests(north).findings([request]) == {}
    assert "Warning" not in owner(north, "approve", request.job)


def test_too_few_rows_for_the_policy_are_found_too(north, caplog):
    replace_with_clean_table(north)
    north.write("policy.yaml", b"least_rows: 80")
    request = asked(north, job("logistic", where=[{"column": "chol", "at_least": 150}]))
    assert (request.state, Requests(north).findings([request])) == ("pending", {request.job: "will fail on your data"})
    assert "at least 80 training rows" in caplog.text


def test_under_privacy_the_answer_does_not_depend_on_the_rows(north, caplog):
    north.write("policy.yaml", b"auto_approve: all")
    request = asked(north, private(SPEC))
    assert (request.state, request.reason) == ("approved", "")
    assert "WILL LEAVE OUT 1 OF YOUR ROWS" in caplog.text
