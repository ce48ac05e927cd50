"""JSON Lines files, long texts, and the length that a schema publishes for them."""

import csv
import gzip
import io
import json

import pandas as pd
import pytest
from support.cluster import enrol_with_data
from support.files import cells_of, read, save
from support.programs import call

from mpc_service.client import mock_columns
from mpc_service.client.mock_tables import write_tables
from mpc_service.common.reading import json_lines
from mpc_service.common.reading.reader import read_source
from mpc_service.common.reading.settings import Settings
from mpc_service.contract import limits
from mpc_service.contract.errors import DataError
from mpc_service.contract.job.schema import Column, Schema
from mpc_service.contract.wire.views import Dataset
from parties.data.draft import check_schema, draft_schema, refreshed

MARKER = "Zq7-marker"
CHAT = [{"role": "user", "content": f'{MARKER} says "größer"\nand more'}, {"role": "assistant", "content": "はい"}]


def as_lines(records):
    return "".join(f"{json.dumps(record, ensure_ascii=False)}\n" for record in records)


def read_lines(folder, content, **settings):
    return read(folder, content, "t.jsonl", **settings)


def texts_of(source, name):
    cells = source.columns[name]
    return cells.spellings.take(cells.codes).to_pylist()


@pytest.mark.parametrize("name", ["t.jsonl", "t.NDJSON", "t.JsonL.GZ"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_keys_of_all_lines_are_the_columns(tmp_path, name, encoding):
    lines = ['{"a": 1.234, "b": "Łódź"}', "", '{"c": true, "a": null}', " ", '{"a": 12345678901234567891, "c": false}']
    content = "\r\n".join(lines).encode(encoding)
    source = read(tmp_path, gzip.compress(content) if name.endswith("GZ") else content, name)
    assert source.lines.tolist() == [1, 3, 5]
    assert texts_of(source, "a") == ["1.234", "", "12345678901234567891"]
    assert texts_of(source, "b") == ["Łódź", "", ""]
    assert texts_of(source, "c") == ["", "true", "false"]


def test_values_stay_in_their_rows_when_a_key_is_often_absent(tmp_path):
    records = [{"n": row} | ({"m": row} if row % 3 == 2 else {}) for row in range(1000)]
    cells = cells_of(read_lines(tmp_path, as_lines(records)))
    assert cells["m"] == [str(record.get("m", "")) for record in records]


@pytest.mark.parametrize("value", [CHAT, [], {}, [1.234, None], ["a\u00a0b"], ["e\u0301", "\n\u0303"], ["a\u2028b"]])
def test_a_list_or_an_object_can_be_parsed_again(tmp_path, value):
    [cell] = texts_of(read_lines(tmp_path, as_lines([{"x": value}])), "x")
    assert json.loads(cell) == value


def test_a_list_is_compact_and_keeps_its_letters(tmp_path):
    assert texts_of(read_lines(tmp_path, '{"x": [{"a": "\\u00fc"}, 2]}'), "x") == ['[{"a":"ü"},2]']


@pytest.mark.parametrize("other", [["a"], 3, "east", "2020-01-25"])
def test_a_column_with_a_list_is_text_unless_its_owner_types_it(tmp_path, other):
    content = as_lines([{"x": ["a"]}] * 5 + [{"x": other}] * 20)
    assert draft_schema(read_lines(tmp_path, content, rename=["x=y"])).columns == {"y": Column(type="text")}
    assert '["a"]' in draft_schema(read_lines(tmp_path, content, type=["x=category"])).columns["x"].values


FAILING = {
    "cut short": (f'{{"a": "{MARKER}', "is not valid JSON"),
    "two objects": ('{"a": 1} {"a": 2}', "is not valid JSON"),
    "a list": (f'["{MARKER}"]', "is not a JSON object"),
    "null": ("null", "is not a JSON object"),
    "a repeated key": (f'{{"{MARKER}": 1, "{MARKER}": 2}}', "repeats a key"),
    "a repeated inner key": ('{"a": {"b": 1, "b": 2}}', "repeats a key"),
    "deep": ('{"a": ' + "[" * 100 + "]" * 100 + "}", "levels"),
    "very deep": ('{"a": ' + "[" * 100_000 + "]" * 100_000 + "}", "levels"),
    "a long number": ('{"a": ' + "1" * 5000 + "}", "too many digits"),
    "a surrogate": ('{"new": 1, "a": "\\ud83d"}', "surrogate"),
    "a surrogate in a key": ('{"\\ud83d": 1}', "surrogate"),
    "a surrogate in a list": ('{"a": ["\\ud83d", "e\\u0301"]}', "surrogate"),
}


@pytest.mark.parametrize("fault", FAILING)
def test_a_line_that_is_no_row_fails(tmp_path, fault):
    line, reason = FAILING[fault]
    content = f'{line}\n{{"a": 1}}\n{{"a": 2}}\n'
    with pytest.raises(DataError, match="one JSON object on each, or add --skip-failed") as caught:
        read_lines(tmp_path, content)
    assert MARKER not in repr(vars(caught.value)) + str(caught.value)
    source = read_lines(tmp_path, content, skip_failed=True)
    assert cells_of(source) == {"a": ["1", "2"]}
    [(number, why)] = source.failed
    assert number == 1
    assert reason in why


@pytest.mark.parametrize("content", ['[{"a": 1}, {"a": 2}]\n', '\n[\n{"a": 1},\n{"a": 2}\n]', '[{"a": 1},\n{"a": 2}]'])
def test_one_json_array_is_refused(tmp_path, content):
    with pytest.raises(DataError, match="one JSON array"):
        read_lines(tmp_path, content, skip_failed=True)


@pytest.mark.parametrize(("content", "message"), [("\n\n", "no rows"), ("{}\n", "no column"), ('{"": 1}', "no column")])
def test_a_file_without_values_is_refused(tmp_path, content, message):
    with pytest.raises(DataError, match=message):
        read_lines(tmp_path, content)


def test_keys_that_differ_in_letter_case_must_be_told_apart(tmp_path):
    content = '{"age": 1}\n{"Age": 2}\n'
    with pytest.raises(DataError, match="the same name, letter case aside"):
        read_lines(tmp_path, content)
    assert list(read_lines(tmp_path, content, rename=["Age=years"]).columns) == ["age", "years"]


@pytest.mark.parametrize("limit", ["ROWS", "COLUMNS", "CELLS", "CELL_CHARACTERS", "ROW_CHARACTERS"])
def test_a_limit_stops_the_reading_at_once(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(limits, limit, 20)
    monkeypatch.setattr(json_lines, "MAX_FAILED", 0)  # The last line would end in another error.
    content = as_lines({f"k{row}": "x" * row} for row in range(30)) + "broken"
    with pytest.raises(DataError, match="limit"):
        read_lines(tmp_path, content)


def test_too_many_failed_lines_are_refused(tmp_path):
    with pytest.raises(DataError, match="over 10,000 lines"):
        read_lines(tmp_path, "1\n" * 10_001, skip_failed=True)


@pytest.mark.parametrize("names", [["text"], ["prompt", "response"]])
@pytest.mark.parametrize("repeats", [1, 400])
def test_long_texts_keep_their_line_breaks(tmp_path, names, repeats):
    paragraph = 'Dear Ann,\n\n  it is "late"; so, so late.\r\n\tif x | y:\n' + "| a | b | c |\n" * 9
    records = [{name: f"{paragraph * repeats}Yours, {name} {row}" for name in names} for row in range(8)]
    table = io.StringIO()
    writer = csv.DictWriter(table, names)
    writer.writeheader()
    writer.writerows(records)
    for source in (read(tmp_path, table.getvalue()), read_lines(tmp_path, as_lines(records))):
        for name in names:
            assert texts_of(source, name) == [record[name] for record in records]


@pytest.mark.parametrize(
    ("lengths", "characters"),
    [
        ([31] * 5, None),
        ([32] * 5, 32),
        ([32, 32, 32, 33, 33, 33], 64),
        ([1, 40, 200, 300, 9000, *[0] * 20], 256),
        ([100] * 4 + [0] * 20, None),
    ],
)
def test_a_text_publishes_its_rounded_median_length(tmp_path, lengths, characters):
    content = as_lines({"note": "é" * length} for length in lengths)
    column = draft_schema(read_lines(tmp_path, content, type=["note=text"])).columns["note"]
    assert column.characters == characters
    assert ("characters" in column.model_dump_json()) == ("characters" in column.facts) == bool(characters)


def test_an_edited_schema_may_leave_the_length_out(tmp_path):
    source = read_lines(tmp_path, as_lines([{"messages": CHAT}] * 10))
    drafted = draft_schema(source)
    assert drafted.columns["messages"] == Column(type="text", characters=128)
    edited = Schema(rows=10, columns={"messages": Column(type="text")})
    check_schema(edited, drafted, source)
    assert refreshed(edited, drafted, drafted, set()) == edited
    assert refreshed(edited, None, drafted, set()) == edited


@pytest.mark.parametrize(("published", "made_up"), [(32, 32), (512, 512), (131_072, 1024)])
def test_made_up_texts_have_the_published_length_within_a_bound(tmp_path, monkeypatch, published, made_up):
    monkeypatch.setattr(mock_columns, "_TEXT_CHARACTERS", 20 * 1024)
    schema = Schema(rows=20, columns={"note": Column(type="text", characters=published)})
    file = write_tables([Dataset(name="data", parties={"north": schema})], tmp_path)["data"]["north"]
    source = read_source(Settings(file=file, separator=",", header_line=1))
    assert draft_schema(source).columns["note"].characters == made_up


def test_an_owner_offers_conversations(tmp_path):
    table = pd.DataFrame({"a": range(10), "y": [0, 1] * 5})
    home = enrol_with_data(tmp_path, table, table)[0]
    file = save(tmp_path, "chats.jsonl", as_lines([{"messages": CHAT}] * 10) + "broken\n")
    told = call("mpc-party", "data", "add", str(file), "--name=chats", "--skip-failed", f"--home={home.path}")
    assert "line 11 is not valid JSON" in told
    assert "median length at most 128 characters" in told
    assert MARKER not in told
