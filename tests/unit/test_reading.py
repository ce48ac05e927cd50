"""Tables as people save them. Each way gives the same cells, or a message that names the cause."""

import csv
import datetime
import gzip
import io
import resource
import sqlite3
import zipfile

import numpy as np
import pandas as pd
import psycopg
import pytest
from support.cluster import enrol_with_data
from support.files import cells_of, open_document, read, save, workbook
from support.oracles import assert_pooled, job, pooled_fit
from support.programs import call
from support.sweeps import slow_except

from mpc_service.common.reading.reader import read_source
from mpc_service.common.reading.settings import Settings
from mpc_service.contract import limits
from mpc_service.contract.errors import DataError, InputError

MARKER = "Zq7-marker"
_RANDOM = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "größe": _RANDOM.normal(1700, 900, 60).round(2),
        "ward": ["Zürich, east", 'the "new" one', "None"] * 20,
        "seen": [datetime.date(2024, 1, 1) + datetime.timedelta(days=5 * row) for row in range(60)],
        "y": _RANDOM.integers(2, size=60),
    }
)
CSV = TABLE.to_csv(index=False)


def text(table=TABLE, **options):
    return table.to_csv(index=False, **options)


def dated(form):
    return text(TABLE.assign(seen=[f"{day:{form}}" for day in TABLE.seen]))


def numbered(change, **options):
    return text(TABLE.assign(größe=[change(f"{number:,}") for number in TABLE["größe"]]), **options)


ROWS = [list(TABLE), *TABLE.astype(object).to_numpy().tolist()]
WAYS = {
    "blank lines.csv": CSV.replace("\n", "\n\n  \n,,,\n"),
    "quoted.csv": text(quoting=csv.QUOTE_ALL),
    "windows.CSV": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "old mac.csv": CSV.replace("\n", "\r"),
    "german.csv": text(sep=";", decimal=",").encode("cp1252"),
    "thousands.csv": numbered(str),
    "points.csv": numbered(lambda number: number.translate(str.maketrans(",.", ".,")), sep=";"),
    "spaces.csv": numbered(lambda number: number.translate(str.maketrans(",.-", "\u202f,\u2212")), sep=";"),
    "tabs.tsv": text(sep="\t"),
    "bars.txt": text(sep="|"),
    "unicode.txt": text(sep="\t").encode("utf-16"),
    "spaced.csv": text(sep="|", quoting=csv.QUOTE_NONNUMERIC).replace("|", ", "),
    "accents apart.csv": CSV.replace("ü", "u\u0308").replace("ö", "o\u0308"),
    "titled.csv": f"Admissions, 2024\nExported on Monday\n\n{CSV}",
    "titled and padded.csv": f"sep=;\nAdmissions;;;\n{text(sep=';')}",
    "trailing.csv": CSV.replace("\n", ",\n"),
    "indexed.csv": TABLE.to_csv(),
    "reordered.csv": text(TABLE[list(TABLE)[::-1]].rename(columns={"ward": " WARD "})),
    "respelt.csv": text(TABLE.assign(y=TABLE.y * 1.0, ward=" " + TABLE.ward.str.upper())),
    "day first.csv": dated("%d.%m.%Y"),
    "month first.csv": dated("%m/%d/%y"),
    "month names.csv": dated("%b %d, %Y"),
    "midnight.csv": dated("%Y-%m-%dT00:00:00"),
    "stamped.parquet": TABLE.assign(seen=pd.to_datetime(TABLE.seen)).to_parquet(),
    "packed.csv.gz": gzip.compress(CSV.encode()),
    "book.xlsx": workbook(table=[["Admissions"], [], *ROWS]),
    "columns.parquet": TABLE.to_parquet(),
    "book.ods": open_document([["Admissions"], *ROWS]),
    "spaces.txt": text(sep=" "),
    "aligned.txt": text(sep="|", quoting=csv.QUOTE_NONNUMERIC).replace("|", "   ").replace("\n", " \n  "),
    "from r.txt": TABLE.rename(str).to_csv(sep=" ", quoting=csv.QUOTE_NONNUMERIC, index_label=False),
    "from r unquoted.tsv": TABLE.rename(lambda row: row + 1).to_csv(sep="\t", index_label=False),
    "as sas prints.csv": dated("%d%^b%Y"),
    "as sas prints times.csv": dated("%d%b%Y:00:00:00"),
    "pasted.csv": CSV.replace(" east", "\u00a0east"),
    "digits.csv": dated("%Y%m%d"),
    "dollars.csv": numbered(lambda number: f"(${number[1:]})" if number[0] == "-" else f"${number}"),
    "euros.csv": numbered(lambda number: number.translate(str.maketrans(",.", ".,")) + "\u00a0€", sep=";"),
    "percent.csv": numbered(lambda number: f"{number}%"),
    "with notes.csv": f"{CSV}\nCollected by the wards, 2024\n* provisional,,,\n",
}


EXPECTED = {
    "größe": [repr(number).removesuffix(".0") for number in TABLE["größe"].tolist()],
    "ward": TABLE.ward.str.lower().tolist(),
    "seen": list(map(str, TABLE.seen)),
    "y": list(map(str, TABLE.y)),
}


@pytest.mark.parametrize("name", WAYS)
def test_every_way_of_saving_gives_the_same_cells(tmp_path, name):
    assert cells_of(read(tmp_path, WAYS[name], name)) == EXPECTED


@pytest.mark.parametrize("start", slow_except(range(0, len(WAYS), 3), 24))
def test_every_way_of_saving_gives_the_same_fit(clusters, tmp_path, start):
    """Each of three parties has the table in another way. The quick case has gzip, Excel and Parquet."""
    names = (list(WAYS) * 2)[start : start + 3]
    inputs = pd.DataFrame({"größe": TABLE["größe"], "ward=None": TABLE.ward == "None"})[12:]
    features = {
        "größe": {"type": "number"},
        "ward": {"type": "category", "values": ["none of them", "None"], "other": True},
    }
    spec = job("linear", features=features, incomplete="drop", where=[{"column": "seen", "at_least": "2024-03-01"}])
    values, errors, _ = pooled_fit("linear", pd.concat([inputs] * 3), np.tile(TABLE.y[12:], 3))
    result, _ = clusters(3).train(spec, [save(tmp_path, name, WAYS[name]) for name in names])
    assert_pooled(result.model, values, errors)


def test_a_query_gives_the_same_cells_and_cannot_write(databases, tmp_path):
    url = databases()
    with psycopg.connect(url) if url else sqlite3.connect(tmp_path / "t.db") as database:
        database.execute('CREATE TABLE stays ("größe" NUMERIC, ward TEXT, seen DATE, y INTEGER)')
        insert = "INSERT INTO stays VALUES (?, ?, ?, ?)".replace("?", "%s" if url else "?")
        database.cursor().executemany(insert, [[*row[:2], str(row[2]), row[3]] for row in ROWS[1:]])
    url = url or f"sqlite:///{tmp_path}/t.db"
    for query in ("DELETE FROM stays RETURNING y", "SELECT nothing FROM stays"):
        with pytest.raises(DataError, match="the query failed"):
            read_source(Settings(database=url, query=query))
    assert cells_of(read_source(Settings(database=url, query="SELECT * FROM stays WHERE ward LIKE '%e%'"))) == EXPECTED


@pytest.mark.parametrize("seed", range(60))
def test_a_random_table_in_a_random_dialect_reads_back(tmp_path, seed):
    random = np.random.default_rng(seed)

    def pick(*choices):
        return choices[random.integers(len(choices))]

    rows, separator, decimal = random.integers(8, 60), pick(",", ";", "\t", "|"), pick(".", ",")
    numbers = random.normal(size=(random.integers(1, 5), rows)) * 10.0 ** random.integers(-12, 12, rows)
    words = ["".join(random.choice(list("ab,;\"\n\té'|€ "), 5)).join("xx") for _ in range(rows)]
    table = {
        f"n{place}": [pick("", " ") + repr(n).replace(".", decimal) for n in column.tolist()]
        for place, column in enumerate(numbers)
    }
    table |= {"word": words} | pick({}, {"": [""] * rows})
    content = io.StringIO(newline="")
    options = {"lineterminator": pick("\n", "\r\n", "\n\n"), "quoting": pick(csv.QUOTE_MINIMAL, csv.QUOTE_ALL)}
    title = [["A title"]] if len(numbers) > 1 and pick(False, True) else []
    csv.writer(content, delimiter=separator, **options).writerows([*title, table, *zip(*table.values(), strict=True)])
    columns = read(tmp_path, content.getvalue().encode(pick("utf-8", "utf-8-sig", "utf-16", "cp1252"))).columns
    *read_numbers, read_words = columns.values()
    np.testing.assert_array_equal([cells.numbers[cells.codes] for cells in read_numbers], numbers)
    assert read_words.spellings.take(read_words.codes).to_pylist() == words


@pytest.mark.parametrize(
    ("content", "message", "setting", "value"),
    [
        ('a,y\n"1,234",0\n5,1\n', "column 'a' has numbers .* --decimal", {"decimal": "point"}, "1234"),
        ('a,y\n"1,234",0\n5,1\n', "column 'a' has numbers .* --decimal", {"decimal": "comma"}, "1.234"),
        ("a;y\n1.234;0\n5;1\n", "column 'a' has numbers .* --decimal", {"decimal": "comma"}, "1234"),
        ("a;y\n1,5;0\n2.5;1\n", "column 'a' has numbers .* --decimal", {"decimal": "comma"}, "1.5"),
        ("a,y\n01/02/2024,0\n03/04/2024,1\n", "column 'a' has dates .* --dates", {"dates": "day-first"}, "2024-02-01"),
        (
            "a,y\n01/02/2024,0\n03/04/2024,1\n",
            "column 'a' has dates .* --dates",
            {"dates": "month-first"},
            "2024-01-02",
        ),
        ('a\ty\n"so\t0\nit" goes\t1\n', "stray quote mark.* --quote", {"quote": "none"}, '"so'),
        ('y\ta\n0\t"so\n1\tit goes"\n', "stray quote mark.* --quote", {"quote": "none"}, '"so'),
        ("a,y\n1,0\n2,1,3\n4,1\n5,0\n", "cannot be read .* --skip-failed", {"skip_failed": True}, "1"),
        ("a,y\n1,0\na,y\n4,1\n", "cannot be read .* --skip-failed", {"skip_failed": True}, "1"),
        ("a,y\nx,0\nz,1\nTotal,1\n", "cannot be read .* --skip-failed", {"skip_failed": True}, "x"),
        ("a,y\nx,0\nTotal,1\nSource: z,\n", "cannot be read .* --skip-failed", {"skip_failed": True}, "x"),
        ('a,y\n3.250,"1,2"\n2.980,3\n', "column 'a' has numbers .* --decimal", {"decimal": "point"}, "3.25"),
        ("a,y\n23-04-15,0\n24-11-02,1\n", "column 'a' has dates .* --dates", {"dates": "year-first"}, "2023-04-15"),
        ('y\ta\nu\t"so\n\nv\tit goes"\n', "stray quote mark.* --quote", {"quote": "none"}, '"so'),
        ("a,b,y\n7,x,1,0\n9,z,2,1\n", "one value more.* --row-names", {"row_names": True}, "x"),
        ("id,a,y\n1,x,1,0\n2,z,2,1\n", "one value more.* --row-names", {"row_names": True}, "1"),
        ("a;71,5\n1;2\n", "not a header.* --header-line", {"header_line": 1}, "1"),
        ("from,2020,2024\na,b,y\n1,2,0\n", "not a header.* --header-line", {"header_line": 2}, "1"),
    ],
    ids=range(19),
)
def test_what_is_ambiguous_names_the_setting_that_decides_it(tmp_path, content, message, setting, value):
    with pytest.raises(DataError, match=message):
        read(tmp_path, content)
    assert cells_of(read(tmp_path, content, **setting))["a"][0] == value


def test_the_owner_can_override_the_other_guesses(tmp_path):
    source = read(tmp_path, "a:y\n'Łódź:1':0\n".encode("cp1250"), encoding="cp1250", separator=":", quote="single")
    assert cells_of(source) == {"a": ["łódź:1"], "y": ["0"]}
    book = workbook(old=[["a", "y"], [1, 2]], new=[["a", "b", "y"], [1.234, "1,5", 2]])
    with pytest.raises(DataError, match="name one with --sheet"):
        read(tmp_path, book, "t.xlsx")
    assert cells_of(read(tmp_path, book, "t.xlsx", sheet="New")) == {"a": ["1.234"], "b": ["1.5"], "y": ["2"]}


def test_values_keep_what_rules_and_ids_need(tmp_path):
    ids = read(tmp_path, pd.DataFrame({"id": [12345678901.0, 0.5, np.inf]}).to_parquet(), "t.parquet").columns["id"]
    assert ids.spellings.to_pylist() == ["12345678901", "0.5", "inf"]
    towns = read(tmp_path, "\n".join(["town", "İzmir", "ΒΟΛΟΣ", "Zürich"])).columns["town"]
    assert list(towns.among(["İzmir", "ΒΟΛΟΣ"])) == [True, True, False]
    assert len(read(tmp_path, CSV.replace("east", "ea\0st", 1)).lines) == len(TABLE)
    assert len(read(tmp_path, "kind,y\ntotal,1\npartial,0\ntotal,0\n").lines) == 3
    with pytest.raises(DataError, match="--decimal"):
        read(tmp_path, workbook(table=[["a", "b"], [1.5, "1,234"]]), "t.xlsx")


def test_each_line_that_fails_is_named(tmp_path):
    content = 'a,b,y\n1,"two\nlines",0\n\n2,x\n3,x,1\n4,x,1,9\n5,x,0\n'
    with pytest.raises(DataError) as caught:
        read(tmp_path, content)
    assert caught.value.private == "line 5 has 2 values under 3 names\nline 7 has 4 values under 3 names"
    assert read(tmp_path, content, skip_failed=True).lines.tolist() == [2, 6, 8]


def test_messages_with_stray_quote_marks_are_all_read_or_the_line_is_named(reference):
    path = reference / "data/sms-spam/sms.tsv"
    with pytest.raises(DataError, match="--quote") as caught:
        read_source(Settings(file=path))
    assert '"' in path.read_text().split("\n")[int(caught.value.private.split()[1].rstrip(":")) - 1]
    assert len(read_source(Settings(file=path, quote="none")).lines) == 5574


def test_names_codes_and_units_are_mapped(tmp_path):
    mapping = (
        "LB: {name: kg, times: 0.5, codes: {-99: ''}}\ng: {name: sex, codes: {1: NO, 2: f}}\nwho: {leave_out: true}"
    )
    settings = Settings().changed(
        file=save(tmp_path, "t.csv", "lb,g,who\n100,1.0,x\n-99,2,y\n"), map=save(tmp_path, "m", mapping)
    )
    assert cells_of(read_source(settings)) == {"kg": ["50", ""], "sex": ["no", "f"]}
    with pytest.raises(DataError, match="lacks") as caught:
        read_source(settings.changed(map=save(tmp_path, "m", "whoo: {name: x}")))
    assert "did you mean 'who'" in caught.value.private
    with pytest.raises(InputError, match=r"lb\.tims"):
        settings.changed(map=save(tmp_path, "m", "lb: {tims: 2}"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", b"", "is empty"),
        ("t.csv", b"\n \n", "is empty"),
        ("t.csv", b"a,y\n", "has no rows"),
        ("t.csv", b"a,y", "has no rows"),
        ("t.csv", f"63,{MARKER}\n1,2\n", "not a header"),
        ("t.csv", f"{MARKER},ill,0,1\n1,2,3,4\n", "not a header"),
        ("t.csv", f'a,y\n1,"{MARKER}\n2,b\n3,c\n', "stray quote"),
        ("t.csv", f"a,b,,y\n1,2,{MARKER},3\n", "column 3 has values and no name"),
        ("t.csv", b"a,A\n1,2\n", "same name"),
        ("t.csv.gz", gzip.compress(CSV.encode())[:-20], "not a whole gzip"),
        ("t.npz", b"a,y\n1,2\n", "not an .npz"),
        ("t.xlsx", b"a,y\n1,2\n", "not a whole .xlsx"),
        ("t.parquet", b"a,y\n1,2\n", "not Parquet"),
        ("t.json", b"a,y\n1,2\n", "save it as CSV"),
    ],
    ids=range(14),
)
def test_an_unreadable_file_is_explained_without_its_cells(tmp_path, name, content, message):
    with pytest.raises(DataError, match=message) as caught:
        read(tmp_path, content, name)
    assert MARKER not in str(caught.value)


def test_a_path_that_is_no_text_is_refused(tmp_path):
    with pytest.raises(InputError, match="Rename it"):
        Settings().changed(file=tmp_path / b"Z\xfcrich.csv".decode(errors="surrogateescape"))


def test_npz_holds_plain_arrays_with_distinct_names(tmp_path):
    np.savez(path := tmp_path / "t.npz", x=np.float32([-99.9, 1]))
    assert list(read_source(Settings(file=path)).columns["x"].missing([-99.9])) == [True, False]
    for arrays, message in (({"x": [1], "X": [2]}, "same name"), ({"x": np.array([{}], object)}, "plain arrays")):
        np.savez(path, **arrays)
        with pytest.raises(DataError, match=message):
            read_source(Settings(file=path))


def write_oversized(path):
    match path.name:
        case "bytes.csv" | "line.csv":
            with path.open("wb") as file:
                file.write(b"a,y\n1,2\n")
                file.truncate(limits.LARGE_FILE_BYTES + (path.stem == "bytes"))
        case "columns.csv":
            path.write_text(",".join(f"c{place}" for place in range(limits.COLUMNS + 1)) + "\n")
        case "cell.csv":
            path.write_text(f"a,y\n1,2\n{'x' * (limits.CELL_CHARACTERS + 1)},1\n")
        case "bomb.csv.gz":
            path.write_bytes(gzip.compress(b"a,y\n") + gzip.compress(b"1,2\n" * 2**22) * 129)
        case "rows.parquet":
            pd.DataFrame({"a": np.zeros(limits.LARGE_ROWS + 1, np.int8)}).to_parquet(path)
        case _:
            with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
                archive.writestr("x.npy", bytes(100))
                archive.filelist[0].file_size = 3 << 30


@pytest.mark.parametrize(
    ("name", "limit"),
    slow_except(
        [
            ("bytes.csv", limits.LARGE_FILE_BYTES),
            ("line.csv", limits.ROW_CHARACTERS),
            ("columns.csv", limits.COLUMNS),
            ("cell.csv", limits.CELL_CHARACTERS),
            ("bomb.csv.gz", limits.FILE_BYTES),
            ("rows.parquet", limits.LARGE_ROWS),
            ("bomb.npz", limits.FILE_BYTES),
            ("bomb.xlsx", limits.WORKBOOK_BYTES),
        ],
        ("bomb.npz", limits.FILE_BYTES),
    ),
)
def test_a_file_past_a_limit_is_refused_under_a_memory_cap(tmp_path, name, limit):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (700 << 20, 700 << 20))

    north, *_ = enrol_with_data(tmp_path, TABLE, TABLE)
    write_oversized(path := tmp_path / name)
    assert f"{limit:,}" in call("mpc-party", "data", "add", path, f"--home={north.path}", status=2, preexec_fn=cap)
    path.unlink()
