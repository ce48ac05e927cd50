"""What typed files hold besides plain values: labels, missing codes, durations, merged cells and odd columns."""

import datetime
import struct
import uuid
from pathlib import Path

import numpy as np
import pandas as pd
import psycopg
import pyarrow as pa
import pyreadstat
import pytest
from pyarrow import parquet
from support.files import cells_of, open_document, read, save, workbook

from mpc_service.common.reading.reader import read_source
from mpc_service.common.reading.settings import Settings
from mpc_service.contract import limits
from mpc_service.contract.errors import DataError
from parties.data.draft import draft_table

STORED = Path(__file__).parents[1] / "stored" / "formats"
STAYS = pd.DataFrame(
    {
        "ward": ["Łódź", "east", ""],
        "weight": [61.5, np.nan, 1.234],
        "seen": [datetime.date(2020, 1, 25), datetime.date(1950, 1, 26), None],
        "left": pd.to_datetime(["2020-01-25 10:30", None, "2020-01-27 00:00"]),
        "woke": [datetime.time(6, 30), None, None],
    }
)
WRITERS = {"t.xpt": pyreadstat.write_xport, "t.dta": pyreadstat.write_dta, "t.sav": pyreadstat.write_sav}
DURATIONS = [datetime.timedelta(days=3), datetime.timedelta(hours=12), datetime.timedelta(hours=30)]
IN_DAYS = ["3", "0.5", "1.25"]


def written(folder, name, table, **options):
    WRITERS[name](table, folder / name, **options)
    return folder / name


def read_file(path, **settings):
    return read_source(Settings(file=path, **settings))


@pytest.mark.parametrize("name", WRITERS)
def test_the_files_of_sas_stata_and_spss_are_read(tmp_path, name):
    cells = cells_of(read_file(written(tmp_path, name, STAYS)))
    assert cells.pop("woke")[0].removeprefix("1960-01-01 ").startswith("06:30:00")  # Stata has no time without a day.
    assert cells == {
        "ward": ["łódź", "east", ""],
        "weight": ["61.5", "", "1.234"],
        "seen": ["2020-01-25", "1950-01-26", ""],
        "left": ["2020-01-25 10:30:00", "", "2020-01-27"],
    }


def test_a_sas_table_takes_its_labels_from_a_catalog():
    assert cells_of(read_file(STORED / "stays.sas7bdat"))["sex"] == ["1", "2", "1"]
    assert cells_of(read_file(STORED / "stays.sas7bdat", catalog=STORED / "stays.sas7bcat")) == {
        "ward": ["łódź", "east", "east"],
        "sex": ["male", "female", "male"],
        "weight": ["61.5", "", "1.234"],  # The file has the special missing value .A.
        "seen": ["2020-01-25", "2020-01-26", ""],
    }
    with pytest.raises(DataError, match="--catalog"):
        read_file(STORED / "stays.sas7bdat", catalog=STORED / "stays.xls")


def test_an_old_excel_file_is_read():
    assert cells_of(read_file(STORED / "stays.xls", merged_cells="fill")) == {
        "ward": ["łódź", "east", "east"],
        "weight": ["61.5", "70", "1.234"],
        "seen": ["2020-01-25", "2020-01-26", "2020-01-27"],
        "stay": IN_DAYS,
    }


def test_stata_keeps_short_numbers_and_dates_of_any_format(tmp_path):
    pd.DataFrame({"a": np.float32([99.9, 1.5])}).to_stata(tmp_path / "single.dta", write_index=False)
    assert cells_of(read_file(tmp_path / "single.dta", missing=["99.9"])) == {"a": ["", "1.5"]}
    path = written(tmp_path, "t.dta", pd.DataFrame({"a": [21939]}), variable_format={"a": "%tdDD/NN/CCYY"})
    assert cells_of(read_file(path)) == {"a": ["2020-01-25"]}


@pytest.mark.parametrize(
    ("name", "code", "declaration"),
    [("t.sav", 9, {"missing_ranges": {"sex": [9]}}), ("t.dta", "a", {"missing_user_values": {"sex": ["a"]}})],
)
def test_labels_replace_codes_and_declared_codes_are_missing(tmp_path, name, code, declaration):
    table = pd.DataFrame({"sex": [1, 2, code, 1], "age": [30, 41, 52, 99], "why": [1, 2, 3, 3]})
    labels = {"sex": {1: "Male", 2: "Female", code: "Refused"}, "age": {99: "Refused"}}
    labels["why"] = {1: "Pain", 2: "Other", 3: "Other"}
    path = written(tmp_path, name, table, variable_value_labels=labels, **declaration)
    source = read_file(path)
    assert cells_of(source) == {
        "sex": ["male", "female", "", "male"],
        "age": ["30", "41", "52", "99"],
        "why": ["pain", "other (2)", "other (3)", "other (3)"],
    }
    assert "labels" in draft_table(source).schema.columns["age"].doubts

    settled = read_file(path, missing=["age=refused"], type=["sex=number"], map={"why": {"codes": {"Other": "x"}}})
    assert cells_of(settled) == {"sex": ["1", "2", "", "1"], "age": ["30", "41", "52", ""], "why": ["pain", *"xxx"]}
    assert not draft_table(settled).doubts


def durations_in(folder, way):
    table = pd.DataFrame({"stay": DURATIONS, "y": [0, 1, 0]})
    seconds = table.assign(stay=table.stay.dt.total_seconds())
    match way:
        case "ns" | "us" | "s":
            return save(folder, "t.parquet", table.astype({"stay": f"timedelta64[{way}]"}).to_parquet())
        case "npz":
            np.savez(folder / "t.npz", stay=np.array([72, 12, 30], "timedelta64[h]"))
            return folder / "t.npz"
        case "pandas":
            return save(folder, "t.csv", table.to_csv(index=False))
        case "psql":
            return save(folder, "t.csv", "stay,y\n3 days,0\n12:00:00,1\n1 day 06:00:00,0\n")
        case "xlsx":
            return save(folder, "t.xlsx", workbook(one=[["stay", "y"], *([stay, 1] for stay in DURATIONS)]))
        case "ods":
            cell = '<table:table-cell office:value-type="time" office:time-value="PT{}H00M00S"/>'
            return save(folder, "t.ods", open_document([["stay"], *([cell.format(hours)] for hours in (72, 12, 30))]))
        case "spss":
            return written(folder, "t.sav", seconds, variable_format={"stay": "DTIME11"})
        case _:
            return written(folder, "t.xpt", seconds, variable_format={"stay": "TIME8."})


@pytest.mark.parametrize("way", ["ns", "us", "s", "npz", "pandas", "psql", "xlsx", "ods", "spss", "sas"])
def test_a_duration_is_a_number_of_days(tmp_path, way):
    source = read_file(durations_in(tmp_path, way))
    assert cells_of(source)["stay"] == IN_DAYS
    assert draft_table(source).schema.columns["stay"].unit == "days"


def test_negative_durations_are_read_and_times_of_day_and_bands_are_not_durations(tmp_path):
    content = "a;b;c\n-1 days +18:00:00;06:00:00;1 day\n-1 day, 18:00:00;07:00:00;2-3 days\n-06:00:00;23:59:59;4 days\n"
    assert cells_of(read(tmp_path, content)) == {
        "a": ["-0.25"] * 3,
        "b": ["06:00:00", "07:00:00", "23:59:59"],
        "c": ["1 day", "2-3 days", "4 days"],
    }


@pytest.mark.parametrize("databases", ["postgresql"], indirect=True)
def test_postgresql_gives_durations_documents_and_the_texts_of_sql_ascii(databases):
    server, _, name = (url := databases()).rpartition("/")
    with psycopg.connect(f"{server}/postgres", autocommit=True) as connection:
        connection.execute(f"DROP DATABASE {name}")
        connection.execute(f"CREATE DATABASE {name} ENCODING 'SQL_ASCII' LOCALE 'C' TEMPLATE template0")
    query = r"""SELECT interval '3 days' AS stay, '{"a": 1}'::jsonb AS more, E'Z\xc3\xbcrich' AS town"""
    assert cells_of(read_source(Settings(database=url, query=query))) == {
        "stay": ["3"],
        "more": ['{"a": 1}'],
        "town": ["zürich"],
    }
    latin = Settings(database=url, query=r"SELECT E'Z\xfcrich' AS town")
    with pytest.raises(DataError, match="set --encoding"):
        read_source(latin)
    for encoding in ("cp1252", "latin-1"):
        assert cells_of(read_source(latin.changed(encoding=encoding))) == {"town": ["zürich"]}


def test_an_odd_column_of_parquet_is_read_as_text_or_left_out_by_name(tmp_path):
    key = uuid.UUID(int=2**127 + 5)
    columns = {
        "key": pa.array([key.bytes, None], pa.uuid()),
        "more": pa.array(['{"a": 1}', None], pa.json_()),
        "scan": pa.array([b"\xff\xd8", b""]),
        "visits": pa.array([[1], [2, 3]]),
        "nothing": pa.nulls(2),
        "y": pa.array([0, 1]),
    }
    parquet.write_table(pa.table(columns), tmp_path / "t.parquet")
    source = read_file(tmp_path / "t.parquet")
    assert cells_of(source) == {"key": [str(key), ""], "more": ['{"a": 1}', ""], "nothing": ["", ""], "y": ["0", "1"]}
    assert list(source.omitted) == ["scan", "visits"]
    assert list(read_file(tmp_path / "t.parquet", leave_out=["scan"]).omitted) == ["visits"]
    months = pd.DataFrame({"month": pd.period_range("2020-01", periods=2, freq="M"), "y": [0, 1]})
    assert list(read(tmp_path, months.to_parquet(), "t.parquet").omitted) == ["month"]


@pytest.mark.parametrize("name", ["t.csv", "t.xlsx", "t.parquet"])
def test_columns_of_one_name_are_named_and_can_be_told_apart(tmp_path, name):
    names = ["b", "Complete?", "other", "B", "Complete?"]
    path = save(
        tmp_path, name, workbook(one=[names, range(5)]) if name == "t.xlsx" else f"{','.join(names)}\n0,1,2,3,4"
    )
    if name == "t.parquet":
        parquet.write_table(pa.table([[place] for place in range(5)], names), path)
    with pytest.raises(DataError, match=r"'b' and 'B' .*'Complete\?' and .* --leave-out 'Complete\? \(2\)'") as caught:
        read_file(path)
    assert "other" not in str(caught.value) + caught.value.private
    assert cells_of(read_file(path, rename=["B=capital"], leave_out=["Complete? (2)"])) == {
        "b": ["0"],
        "complete?": ["1"],
        "other": ["2"],
        "capital": ["3"],
    }
    assert cells_of(read_file(path, leave_out=["b", "Complete?"])) == {"other": ["2"], "b": ["3"], "complete?": ["4"]}


SPANNING = (
    '<table:table-cell office:value-type="string" table:number-rows-spanned="2" table:number-columns-spanned="1">'
    "<text:p>east</text:p></table:table-cell>"
)
MERGED = {
    "t.xlsx": workbook(
        ["B1:D1", "C3:C4"], one=[[None, "Stays"], [None, "a", "ward", "y"], *[[None, 1, "east", 0]] * 3]
    ),
    "t.ods": open_document(
        [["Stays"], ["a", "ward", "y"], [1, SPANNING, 0], [1, "<table:covered-table-cell/>", 0], [1, "east", 0]]
    ),
}


@pytest.mark.parametrize("name", MERGED)
def test_the_owner_is_told_of_merged_cells_and_can_fill_them(tmp_path, name):
    source = read(tmp_path, MERGED[name], name)
    assert cells_of(source)["ward"] == ["east", "", "east"]
    assert [(doubt.kind, doubt.column, doubt.evidence) for doubt in source.doubts] == [
        ("merged_cells", "ward", "1 in all, from line 4")
    ]
    for way, value in (("fill", "east"), ("blank", "")):
        settled = read(tmp_path, MERGED[name], name, merged_cells=way)
        assert (cells_of(settled)["ward"], settled.doubts) == (["east", value, "east"], [])


@pytest.mark.parametrize("notes", [["Source: the registry"], ["", "Weighed on admission"], ["All weights are in kg"]])
def test_notes_below_a_table_are_left_out_and_the_owner_is_told(tmp_path, notes):
    book = workbook(one=[["ward", "weight", "y"], ["east", 61, 0], ["west", None, None], *([note] for note in notes)])
    source = read(tmp_path, book, "t.xlsx")
    assert (cells_of(source)["ward"], draft_table(source).schema.doubts) == (["east", "west"], ["notes"])
    assert not read(tmp_path, book, "t.xlsx", notes="leave-out").doubts
    assert len(read(tmp_path, book, "t.xlsx", notes="keep").lines) == 3


def test_a_last_row_with_few_values_is_no_note(tmp_path):
    assert len(read(tmp_path, "text,y\nsee you soon,0\nwin a prize,1\ncall me back later,\n").lines) == 3
    with pytest.raises(DataError, match="cannot be read"):
        read(tmp_path, "ward,a,y\neast,1,0\nwest,2,1\neas")


def test_an_error_in_a_sheet_is_not_silently_a_blank(tmp_path):
    source = read(tmp_path, workbook(one=[["a", "y"], [1.5, 0], [2.5, 0], ["#DIV/0!", 1]]), "t.xlsx")
    assert draft_table(source).schema.columns["a"].missing == ["#div/0!"]


@pytest.mark.parametrize("name", ["stays.xls", "stays.sas7bdat", "t.ods", *WRITERS])
def test_a_file_that_is_cut_short_or_of_another_format_is_refused(tmp_path, name):
    if name in WRITERS:
        content = written(tmp_path, name, pd.concat([STAYS] * 40)).read_bytes()
    else:
        content = MERGED.get(name) or (STORED / name).read_bytes()
    for damaged in (content[: len(content) * 3 // 5 | 1], b"a,y\n1,2\n"):
        with pytest.raises(DataError, match=f"not a whole {Path(name).suffix}"):
            read(tmp_path, damaged, name)


def test_a_transport_file_of_two_tables_is_refused(tmp_path):
    content = written(tmp_path, "t.xpt", STAYS).read_bytes()
    with pytest.raises(DataError, match="several tables"):
        read(tmp_path, content + content[240:], "t.xpt")


def test_a_size_past_a_limit_is_refused_before_any_row_is_read(tmp_path):
    content = bytearray(written(tmp_path, "t.sav", STAYS).read_bytes())
    struct.pack_into("<i", content, 80, limits.ROWS + 1)  # The header's number of rows.
    with pytest.raises(DataError, match=f"{limits.ROWS:,} rows"):
        read(tmp_path, bytes(content), "t.sav")
    with written(tmp_path, "t.xpt", STAYS).open("ab") as file:
        file.truncate(80 * limits.ROWS)
    with pytest.raises(DataError, match=f"{limits.ROWS:,} rows"):
        read_file(tmp_path / "t.xpt")
    with pytest.raises(DataError, match=f"{limits.SHEET_CELLS:,} cells"):
        read(tmp_path, workbook(one=[["a"] * 16_000, *[[]] * 7000, [1]]), "t.xlsx")


@pytest.mark.parametrize(
    ("values", "labels", "settings", "expected"),
    [
        (["0389", "389"], {"0389": "Sepsis", "389": "Deafness"}, {}, ["sepsis", "deafness"]),
        (["0389", "389"], {"0389": "Sepsis", "389": "Deafness"}, {"missing": ["389"]}, ["sepsis", ""]),
        (["0389", "389"], {"389": "Deafness"}, {"type": ["a=category"]}, ["389", "deafness"]),
        (["A", "a"], {"A": "Major", "a": "Minor"}, {}, ["major", "minor"]),
        ([1, 10], {1: "10"}, {"type": ["a=category"]}, ["10 (1)", "10"]),
    ],
)
def test_labels_merge_no_values(tmp_path, values, labels, settings, expected):
    path = written(tmp_path, "t.sav", pd.DataFrame({"a": values}), variable_value_labels={"a": labels})
    assert cells_of(read_file(path, **settings))["a"] == expected


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        (
            "t.xpt",
            {
                "DTHF.": "61",
                "DTHCAUS.": "61",
                "DATEFL.": "61",
                "YEAR4.": "1960-03-02",
                "DTDATE9.": "1960-01-01 00:01:01",
            },
        ),
        ("t.dta", {"%tm": "1965-02-01", "%tq": "1975-04-01", "%th": "1990-07-01", "%tw": "1961-03-05", "%ty": "61"}),
    ],
)
def test_a_program_s_own_formats_make_dates_and_a_user_s_do_not(tmp_path, name, shown):
    formats = {f"c{place}": form for place, form in enumerate(shown)}
    table = pd.DataFrame({column: [np.nan, 61] for column in formats})
    cells = cells_of(read_file(written(tmp_path, name, table, variable_format=formats)))
    assert list(cells.values()) == [["", value] for value in shown.values()]


def test_an_error_that_open_document_stores_as_zero_is_an_error(tmp_path):
    error = '<table:table-cell office:value-type="float" office:value="0"><text:p>#DIV/0!</text:p></table:table-cell>'
    rows = [["<table:table-cell/>", *row] for row in (["a", "y"], [0, 1], [error, 0], [2.5, error])]
    cells = cells_of(read(tmp_path, open_document(rows), "t.ods"))
    assert cells == {"a": ["0", "#div/0!", "2.5"], "y": ["1", "0", "#div/0!"]}


def test_the_repeats_of_an_open_document_count_towards_its_size(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "WORKBOOK_BYTES", 10_000)
    start = '<table:table-cell office:value-type="string" table:number-columns-repeated="20">'
    content = open_document([["a"], [f"{start}<text:p>{'x' * 1000}</text:p></table:table-cell>"]])
    with pytest.raises(DataError, match="10,000 bytes"):
        read(tmp_path, content, "t.ods")


def test_a_stata_file_that_is_cut_within_its_labels_is_refused(tmp_path):
    pd.DataFrame({"a": pd.Categorical(["yes", "no"])}).to_stata(tmp_path / "whole.dta", version=118)
    content = (tmp_path / "whole.dta").read_bytes()
    with pytest.raises(DataError, match=r"not a whole \.dta"):
        read(tmp_path, content[: content.index(b"<value_labels>") + 30], "t.dta")


def test_a_sheet_s_number_keeps_its_spelling_among_codes(tmp_path):
    book = workbook(one=[["dx", "p"], *[[1.234, 0.125], ["1.2340", "15%"], ["V586", 0.375]] * 5])
    columns = draft_table(read(tmp_path, book, "t.xlsx")).schema.columns
    assert (columns["dx"].values, columns["p"].doubts) == (["1.234", "1.2340", "V586"], ["mixed", "text"])


def test_a_small_excel_file_that_would_fill_the_memory_is_refused(tmp_path, monkeypatch):
    table = [["a", "y"], [1, 0]]
    stray = workbook(one=table, two=[["a"], *[[]] * 1000, [*[None] * 11_000, 1]])
    with pytest.raises(DataError, match="nearly all empty"):
        read(tmp_path, stray, "t.xlsx", sheet="two")
    assert len(read(tmp_path, stray, "t.xlsx", sheet="one").lines) == 1

    monkeypatch.setattr(limits, "WORKBOOK_BYTES", 100_000)
    with pytest.raises(DataError, match="100,000 bytes"):
        read(tmp_path, workbook(one=table + [["x" * 10_000, 1]] * 20), "t.xlsx")
