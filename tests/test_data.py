"""An owner's files: what is read, what is published, and what others are told when a file is wrong."""

import csv
import json

import numpy as np
import pandas as pd
import pytest
from oracles import job

from mpc_service.contract.errors import InputError
from mpc_service.contract.result import Result
from parties.data.draft import draft_schema
from parties.data.encoding import EncodedRows
from parties.data.errors import DataError
from parties.data.files import read_file
from parties.node.admission import admit, read_plan

MARKER = "Zq7-marker"
TABLE = pd.DataFrame({"a": np.arange(40) % 7 / 2, "ward": ["east", "west"] * 20, "y": np.arange(40) % 3 % 2})


def with_cell(column, value):
    return TABLE.assign(**{column: [value, *TABLE[column][1:]]})


@pytest.mark.parametrize("seed", range(12))
def test_a_written_table_reads_back(tmp_path, seed):
    random = np.random.default_rng(seed)
    numbers = random.normal(size=30) * 10.0 ** random.integers(-12, 12, 30)
    words = ["".join(random.choice(list("ab,;\"\n\té'|"), 5)).join("xx") for _ in numbers]
    with (path := tmp_path / "t.csv").open("w", newline="", encoding=["utf-8", "utf-8-sig"][seed % 2]) as file:
        options = {"delimiter": ",;\t"[seed % 3], "lineterminator": ["\n", "\r\n", "\n\n"][seed // 4]}
        writer = csv.writer(file, quoting=[csv.QUOTE_MINIMAL, csv.QUOTE_ALL][seed // 2 % 2], **options)
        writer.writerows(
            [["n", "word", ""], *((f" {n!r}", w, "") for n, w in zip(numbers.tolist(), words, strict=True))]
        )
    source = read_file(path)
    assert list(source) == ["n", "word"]
    np.testing.assert_array_equal(source["n"].numbers[source["n"].codes], numbers)
    assert source["word"].spellings.take(source["word"].codes).to_pylist() == words


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", b"", "is empty"),
        ("t.csv", b"a,y\n", "has no rows"),
        ("t.csv", b"a,y", "has no rows"),
        ("t.csv", f"a,y\n1,{MARKER},3\n".encode(), "as many values in each row"),
        ("t.csv", f"63,{MARKER}\n1,2\n".encode(), "not a header"),
        ("t.csv", f"{MARKER},ill,0,1\n1,2,3,4\n".encode(), "not a header"),
        ("t.csv", f'a,y\n1,"{MARKER}\n2,b\n3,c\n'.encode(), "closed quotes"),
        ("t.csv", b"a;y\n1,5;0\n2;1\n", "column 'a' has numbers with commas"),
        ("t.csv", b"a,A\n1,2\n", "same name"),
        ("t.csv", "a,y\n1,2\n".encode("utf-16"), "UTF-8"),
        ("t.npz", b"a,y\n1,2\n", "not an .npz"),
    ],
)
def test_an_unreadable_file_is_explained_without_its_cells(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=message) as caught:
        read_file(tmp_path / name)
    assert MARKER not in str(caught.value)


def test_pickled_arrays_are_refused(tmp_path):
    np.savez(tmp_path / "t.npz", x=np.array([{}], object))
    with pytest.raises(DataError, match="plain arrays"):
        read_file(tmp_path / "t.npz")


def test_the_schema_shows_no_single_row(tmp_path):
    table = with_cell("ward", MARKER).assign(
        income=[123_456.78, *range(1001, 1040)], name=[f"{MARKER}{row}" for row in range(40)], gaps="?"
    )
    table[:37].to_csv(tmp_path / "t.csv", index=False)
    schema = draft_schema(read_file(tmp_path / "t.csv"))
    assert json.loads(schema.model_dump_json(exclude_defaults=True)) == {
        "rows": 40,
        "columns": {
            "a": {"type": "number", "range": [0, 3]},
            "ward": {"type": "category", "values": ["east", "west"], "other": True},
            "y": {"type": "number", "range": [0, 1], "values": ["0", "1"]},
            "income": {"type": "number", "range": [0, 200_000]},
            "name": {"type": "text"},
            "gaps": {"type": "empty"},
        },
    }


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (with_cell("a", MARKER), "column 'a' holds text"),
        (with_cell("a", np.inf), "column 'a' holds text or infinity"),
        (with_cell("y", MARKER), "column 'y' holds a value that the job does not list"),
        (TABLE.assign(y=np.nan), "no row has a label"),
    ],
    ids=range(4),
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


def test_npz_columns_keep_their_codes_and_their_names_apart(tmp_path):
    np.savez(tmp_path / "t.npz", x=np.float32([-99.9, 1]))
    assert list(read_file(tmp_path / "t.npz")["x"].missing([-99.9])) == [True, False]
    np.savez(tmp_path / "t.npz", x=[1], X=[2])
    with pytest.raises(DataError, match="same name"):
        read_file(tmp_path / "t.npz")


def test_a_file_that_outgrew_its_schema_is_refused(clusters):
    plan = clusters(2).plan(job("logistic"), [TABLE[:30]] * 2)
    with pytest.raises(DataError, match="more rows than its published schema"):
        EncodedRows(plan, "site0", {"a": np.zeros((31, 2))}, split=0)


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


def test_a_result_for_one_party_reaches_no_one_else(clusters):
    cluster = clusters(3)
    plan = cluster.plan(job("logistic") | {"release": ["site2"]}, [TABLE] * 3)
    assert [(outcome.failure, outcome.share) for outcome in cluster.attempt(plan)] == [(None, b"")] * 4
    folders = [home.path / "results" / plan.id for home in cluster.homes]
    assert [folder.exists() for folder in folders] == [False, False, True, False]
    assert Result.model_validate_json((folders[2] / "result.json").read_bytes()).rows == 120
