"""An owner's table under a job: what others are told when a file is wrong."""

import numpy as np
import pandas as pd
import pytest
from support.oracles import job

from mpc_service.contract.errors import DataError, InputError
from mpc_service.contract.results.result import Result
from parties.data.encoding import encode_table
from parties.node.admission import admit, read_plan

MARKER = "Zq7-marker"
TABLE = pd.DataFrame({"a": np.arange(40) % 7 / 2, "ward": ["east", "west"] * 20, "y": np.arange(40) % 3 % 2})


def with_cell(column, value):
    return TABLE.assign(**{column: [value, *TABLE[column][1:]]})


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (with_cell("a", MARKER), "column 'a' holds text"),
        (with_cell("a", np.inf), "column 'a' holds text or infinity"),
        (with_cell("y", MARKER), "column 'y' holds a value that the job does not list"),
        (TABLE.assign(y=np.nan), "no row has a label"),
        (with_cell("a", MARKER).assign(y=">50K."), "column 'a' holds text.* Also, column 'y' holds a value"),
    ],
    ids=range(5),
)
def test_a_wrong_cell_is_named_by_party_and_column(clusters, table, message):
    with pytest.raises(InputError, match=f"At party site1: {message}") as caught:
        clusters(2).train(job("logistic"), [TABLE, table])
    assert MARKER not in str(caught.value)


@pytest.mark.parametrize("gap", [np.nan, -99.9])
def test_a_gap_in_an_array_is_named(clusters, gap):
    arrays = [{"x": np.full((20, 3), value, np.float32), "y": np.arange(20) % 2} for value in (gap, 1.0)]
    with pytest.raises(InputError, match="At party site0: array 'x' holds NaN"):
        clusters(2).train(job("mlp", missing=[-99.9]), arrays)


def test_a_file_that_outgrew_its_schema_is_refused(clusters):
    plan = clusters(2).plan(job("logistic"), [TABLE[:30]] * 2)
    with pytest.raises(DataError, match="more rows than its published schema"):
        encode_table(plan, "site0", range(31), "secret")


def test_a_node_checks_the_plan_itself(clusters):
    cluster = clusters(2)
    text = cluster.plan(job("logistic"), [TABLE] * 2).model_dump_json()
    admit(cluster.homes[0], read_plan(text))
    for old, new, message in [
        ('"site0":40', '"site0":50', "has changed since"),
        ("site1", "outsider", "no party called outsider"),
        ('"dataset":"data"', '"dataset":"payroll"', "offers no data set 'payroll'"),
        ('"ward":', '"salary":', "publishes no column 'salary'"),
        ('"release":"analyst"', '"release":["dealer"]', "only the job's parties"),
        ('"holdout":0.0', '"holdout":0.0,"code":"x"', "not valid at job.data.code"),
    ]:
        assert old in text
        with pytest.raises(InputError, match=message):
            admit(cluster.homes[0], read_plan(text.replace(old, new)))


def test_a_node_does_not_take_the_plans_word_that_a_column_is_complete(clusters):
    cluster = clusters(2)
    assert cluster.plan(job("logistic"), [TABLE] * 2).complete == ["a"]
    assert cluster.plan(job("logistic", missing=[3]), [TABLE] * 2).complete == []
    plan = cluster.plan(job("logistic"), [with_cell("a", np.nan), TABLE])
    with pytest.raises(InputError, match="does not publish 'a' as complete"):
        admit(cluster.homes[0], plan.model_copy(update={"complete": ["a"]}))


def test_a_result_for_one_party_reaches_no_one_else(clusters):
    cluster = clusters(3)
    plan = cluster.plan(job("logistic", training={"iterations": 4}) | {"release": ["site2"]}, [TABLE] * 3)
    assert [(outcome.failure, outcome.share) for outcome in cluster.attempt(plan)] == [(None, b"")] * 4
    folders = [home.path / "results" / plan.id for home in cluster.homes]
    assert [folder.exists() for folder in folders] == [False, False, True, False]
    assert Result.model_validate_json((folders[2] / "result.json").read_bytes()).rows == 120
