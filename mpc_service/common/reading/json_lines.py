"""Reads JSON Lines, plain or in gzip. Each line is an object, whose keys are the columns."""

import array
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa

from mpc_service.common.reading.cells import Cells, Index
from mpc_service.common.reading.rows import MAX_FAILED, text_of, tidy_name
from mpc_service.common.reading.settings import Settings
from mpc_service.common.reading.source import Source, check_names, check_size, too_long_error
from mpc_service.common.reading.spooled_columns import Columns
from mpc_service.common.reading.text import open_text
from mpc_service.contract import limits
from mpc_service.contract.errors import DataError
from mpc_service.contract.levels import composed

_SUFFIXES = (".jsonl", ".ndjson")
_MAX_DEPTH = 100  # The levels of lists and objects that a line may have, with its own.
_TOO_DEEP = f"has over {_MAX_DEPTH} levels of lists and objects"
_CHUNK_VALUES = 256  # A column holds at most this many values as Python strings at a time.
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_BYTE_ORDER_MARK = "\N{ZERO WIDTH NO-BREAK SPACE}"


class _LineError(Exception):
    """A line cannot be read as a row. The message says why, and quotes nothing from the line."""


class _Column:
    """The values of one key, with the rows that have them."""

    def __init__(self) -> None:
        self.is_nested = False
        self._rows = array.array("i")
        self._texts: list[str] = []
        self._chunks: list[Any] = []

    def append(self, row: int, text: str) -> None:
        """Add the value of a row."""
        self._rows.append(row)
        self._texts.append(text)
        if len(self._texts) == _CHUNK_VALUES:
            self._chunks.append(pa.array(self._texts, pa.large_string()))
            self._texts.clear()

    def cells(self, lines: Index) -> Cells:
        """Return the column with a blank in each row that lacks the key."""
        values = pa.concat_arrays([*self._chunks, pa.array(self._texts, pa.large_string())])
        places = np.full(len(lines), -1)
        places[self._rows] = np.arange(len(values))
        return Cells.of(values.take(pa.array(places, mask=places < 0)), lines)


def is_json_lines(path: Path) -> bool:
    """Return whether a file is named as JSON Lines."""
    return path.name.lower().removesuffix(".gz").endswith(_SUFFIXES)


def read_json_lines(path: Path, settings: Settings) -> Source:
    """Read a JSON Lines file. A list or an object in a cell is kept as its JSON text."""
    columns: dict[str, _Column] = {}
    lines = array.array("q")
    failed: list[tuple[int, str]] = []
    with open_text(path, settings) as (file, encoding):
        _refuse_array(file)
        for line, text in _filled_lines(file):
            try:
                record = _parse(text)
                row = _texts_of(record)
            except _LineError as error:
                _add_failure(failed, line, str(error))
                continue
            if new_keys := [key for key in row if key not in columns]:
                check_names(new_keys, earlier=len(columns))
                columns |= {key: _Column() for key in new_keys}
            check_size(len(lines) + 1, len(columns))
            for key, cell in row.items():
                if len(cell) > limits.CELL_CHARACTERS:
                    raise too_long_error(line)
                columns[key].append(len(lines), cell)
                columns[key].is_nested |= isinstance(record[key], list | dict)
            lines.append(line)
    source = Source(Columns(), np.array(lines, np.int64), {"encoding": encoding}, failed)
    for key in list(columns):
        _add_column(source, tidy_name(key), columns.pop(key))  # Frees its memory before the next column is encoded.
    return source


def _add_column(source: Source, name: str, column: _Column) -> None:
    if not name:
        source.omitted[name] = "it has no name"
        return
    key = source.add(name, column.cells(source.lines))
    if column.is_nested:
        source.nested.add(key)


def _refuse_array(file: IO[str]) -> None:
    """Refuse a file that is one JSON array, on one line or on many. Any other file is rewound."""
    pieces = iter(lambda: file.readline(limits.ROW_CHARACTERS), "")
    first = list(itertools.islice(filter(None, map(str.strip, pieces)), 2))
    if first and first[0].startswith("[") and (len(first) == 1 or not first[0].endswith("]")):
        raise DataError(
            "the file is one JSON array, and not JSON Lines; write each object on a line of its own, as "
            "`jq -c '.[]'` does"
        )
    file.seek(0)


def _filled_lines(file: IO[str]) -> Iterator[tuple[int, str]]:
    """Yield each line that is not blank, with its number."""
    line = 0
    while text := file.readline(limits.ROW_CHARACTERS + 1):
        line += 1
        if len(text) > limits.ROW_CHARACTERS:
            raise too_long_error(line)
        text = text.removeprefix(_BYTE_ORDER_MARK)  # Files that were joined end to end have one each.
        if text.strip():
            yield line, text


def _parse(text: str) -> dict[str, Any]:
    try:
        record = _DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise _LineError(f"is not valid JSON at character {error.pos + 1:,}") from None
    except ValueError:
        raise _LineError("has a number with too many digits") from None
    except RecursionError:
        raise _LineError(_TOO_DEEP) from None
    if not isinstance(record, dict):
        raise _LineError("is not a JSON object")
    _check_depth(record)
    return record


def _object_of(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        raise _LineError("repeats a key")
    return members


_DECODER = json.JSONDecoder(object_pairs_hook=_object_of)


def _check_depth(record: dict[str, Any]) -> None:
    """Apply a fixed limit, since Python's own depends on how deep the stack is where a cell is parsed again."""
    level: list[Any] = [record]
    for _ in range(_MAX_DEPTH):
        members = itertools.chain.from_iterable(own.values() if isinstance(own, dict) else own for own in level)
        level = [member for member in members if isinstance(member, list | dict)]
        if not level:
            return
    raise _LineError(_TOO_DEEP)


def _texts_of(record: dict[str, Any]) -> dict[str, str]:
    row = {}
    for key, value in record.items():
        _check_unicode(key)
        row[key] = _json_text(value) if isinstance(value, list | dict | bool) else text_of(value)
        _check_unicode(row[key])
    return row


def _check_unicode(text: str) -> None:
    if not text.isascii() and _SURROGATE.search(text):
        raise _LineError("has half of a surrogate pair, which is no character")


def _json_text(value: object) -> str:
    """Write a value as compact JSON.

    Every cell is later put in Unicode normal form and loses its no-break spaces. Escapes protect a value from both.
    """
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    if composed(text) != text:
        _check_unicode(text)
        return json.dumps(value, separators=(",", ":"))
    return text.replace("\N{NO-BREAK SPACE}", r"\u00a0")


def _add_failure(failed: list[tuple[int, str]], line: int, reason: str) -> None:
    failed.append((line, reason))
    if len(failed) > MAX_FAILED:
        first_line, first_reason = failed[0]
        raise DataError(
            f"over {MAX_FAILED:,} lines cannot be read as rows; write one JSON object on each line",
            f"line {first_line} {first_reason}",
        )
