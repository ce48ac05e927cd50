"""`mpc-party data`, and the schema that it drafts."""

import json
import os
import pty

import numpy as np
import pandas as pd
import pytest
from support.cluster import enrol_with_data
from support.programs import call

from mpc_service.common.reading.reader import read_source
from mpc_service.common.reading.settings import Settings
from mpc_service.contract.errors import DataError
from parties.data.draft import draft_schema
from parties.node import log
from parties.node.vault import Vault

MARKER = "Zq7-marker"
TABLE = pd.DataFrame({"a": np.arange(40) % 7 / 2, "ward": ["east", "west"] * 20, "y": np.arange(40) % 3 % 2})


@pytest.fixture
def north(tmp_path):
    home = enrol_with_data(tmp_path, TABLE, TABLE)[0]
    return home, lambda *arguments, **options: call(
        "mpc-party", "data", *arguments, f"--home={home.path}", cwd=tmp_path, **options
    )


def test_the_schema_shows_no_single_row_and_no_person(tmp_path):
    rows = np.arange(237)
    table = pd.DataFrame(
        {
            "ward": [MARKER, *["east", "west"] * 118],
            "y": rows % 2,
            "income": [123_456.78, *range(1001, 1237)],
            "remark": [f"{MARKER}{row}" for row in rows],
            "LastName": [f"{MARKER}{'abcd'[row % 4]}" for row in rows],
            "subject#": rows // 20,
            "study_id": rows // 10,
            "USUBJID": [f"{MARKER}{row // 10}" for row in rows],
            "stay_no": rows * 7919,
            "row": rows[::-1],
            "ward_no": rows % 3,
            "born": np.datetime64("1960-01-01") + rows // 10,
            "gaps": "?",
        }
    )
    table.to_csv(tmp_path / "t.csv", index=False)
    schema = draft_schema(read_source(Settings(file=tmp_path / "t.csv")))
    assert json.loads(schema.model_dump_json(exclude_defaults=True)) == {
        "rows": 240,
        "columns": {
            "ward": {"type": "category", "values": ["east", "west"], "other": True},
            "y": {"type": "number", "range": [0, 1], "values": ["0", "1"], "complete": True},
            "income": {"type": "number", "range": [0, 200_000], "complete": True},
            "ward_no": {
                "type": "number",
                "range": [0, 2],
                "values": ["0", "1", "2"],
                "complete": True,
                "doubts": ["codes"],
            },
            "born": {"type": "date"},
            "gaps": {"type": "empty", "missing": ["?"]},
            **{name: {"type": "text"} for name in ("remark", "LastName")},
            **{name: {"type": "id"} for name in ("subject#", "study_id", "USUBJID", "stay_no", "row")},
        },
    }


def test_a_data_set_is_reviewed_offered_updated_and_removed(north, tmp_path):
    home, data = north
    (tmp_path / "t.csv").write_text(
        "Stays\nalter;ward;y\n61,5;east;0\n;west;1\nold;east;1\n70;west\n61,5;east;0\n88;west;1\n"
    )
    (tmp_path / "map.yaml").write_text("alter: {name: age}")
    assert "line 6 has 2 values under 3 names" in data("add", "t.csv", status=2)
    options = ["t.csv", "--name=stays", "--skip-failed", "--map=map.yaml"]
    told = data("add", *options, "--draft=schema.json")
    for words in (
        "Read 5 rows and 3 columns",
        "separator ;",
        "Left out: line 6",
        "1 rows repeat",
        "61.5 to 88, 1 missing",
        "line 5 has 'old'",
    ):
        assert words in told
    assert "stays" not in Vault(home).catalogue()

    schema = json.loads((tmp_path / "schema.json").read_text())
    schema["columns"] = {"age": {"type": "number", "range": [0, 120]}, "y": schema["columns"]["y"]}
    (tmp_path / "schema.json").write_text(json.dumps(schema))
    first = data("add", *options, "--schema=schema.json").split()[-1].rstrip(".")
    assert f"stays  {first[:16]}  up to 10 rows, 2 columns" in data("list")
    assert all(words in data("show", "stays") for words in (first, "t.csv", "0 to 120"))

    with (tmp_path / "t.csv").open("a") as file:
        file.write("50;east;1\n")
    assert len(Vault(home).read("stays", first)) == 5
    second = data("update", "stays").split()[-1].rstrip(".")
    assert (len(Vault(home).read("stays", second)), list(Vault(home).catalogue()["stays"].columns)) == (6, ["age", "y"])
    assert "ward" not in Vault(home).read("stays", second)
    with pytest.raises(DataError, match="has changed since"):
        Vault(home).read("stays", first)
    with (tmp_path / "t.csv").open("a") as file:
        file.write("50;east;1\n" * 5)
    assert "rows must be at least 11" in data("update", "stays", status=2)

    data("remove", "stays")
    assert [path.stem for path in home.path.glob("data/*")] == [Vault(home).fingerprint("data")]
    assert [entry.event for entry in log.verified(log.lines(home), home.card())][-3:] == ["published"] * 2 + [
        "withdrawn"
    ]
    assert "offers no data set 'stays'" in data("show", "stays", status=2)


def test_at_a_terminal_nothing_is_published_unless_the_owner_says_so(north):
    home, data = north
    ours, theirs = pty.openpty()
    os.write(ours, b"n\n")
    assert "Publish that?" in data("add", "given.csv", "--name=asked", stdin=theirs, status=1)
    assert "asked" not in Vault(home).catalogue()
    os.close(ours)
    os.close(theirs)


def test_a_damaged_snapshot_is_not_used(north):
    vault = Vault(north[0])
    path = north[0].path / vault.find("data").file
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    with pytest.raises(DataError, match="is damaged"):
        vault.read("data", vault.fingerprint("data"))
