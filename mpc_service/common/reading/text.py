"""Reads delimited text, such as CSV and TSV, plain or in gzip."""

import contextlib
import csv
import gzip
import io
import itertools
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import chardet

from mpc_service.common.reading.dialects import detect_separator, is_written_by_r, lacks_one_name
from mpc_service.common.reading.footnotes import Row
from mpc_service.common.reading.rows import collect
from mpc_service.common.reading.settings import Settings
from mpc_service.common.reading.source import Source, check_bytes, too_long_error
from mpc_service.contract import limits
from mpc_service.contract.errors import DataError

# The encodings that are detected. Other single-byte code pages cannot be told apart from cp1252.
_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]
_ENCODING_SAMPLE = 1 << 24
_DIALECT_SAMPLE = 1 << 14
_ROW_NAMES_SAMPLE = 50
_NAMED_SEPARATORS = {"tab": "\t", "space": " "}
_QUOTES = {"double": '"', "single": "'", "none": None}


def read_text(path: Path, settings: Settings) -> Source:
    """Read a delimited text file, and detect its encoding and its separator unless the settings give them."""
    with open_text(path, settings) as (file, encoding):
        sample = file.read(_DIALECT_SAMPLE)
        given = settings.separator
        separator = _NAMED_SEPARATORS.get(given, given) if given else detect_separator(sample)
        file.seek(0)
        rows = _rows(file, separator, settings.quote)
        source = collect(_with_row_names(rows, sample, settings), settings.header_line, settings.notes)
    shown = next((name for name, character in _NAMED_SEPARATORS.items() if character == separator), separator)
    source.guesses = {"encoding": encoding, "separator": shown} | source.guesses
    return source


@contextlib.contextmanager
def open_text(path: Path, settings: Settings) -> Iterator[tuple[IO[str], str]]:
    """Open a text file, plain or in gzip, and give it with its encoding. A fault in either raises a `DataError`."""
    is_gzip = path.suffix.lower() == ".gz"
    try:
        with gzip.open(path) if is_gzip else path.open("rb") as binary:
            if is_gzip:
                size = binary.seek(limits.FILE_BYTES + 1)  # Seeking stops at the end of the uncompressed data.
                check_bytes(size)
                binary.seek(0)
            encoding = settings.encoding or _detect_encoding(binary.read(_ENCODING_SAMPLE))
            binary.seek(0)
            codec = "utf-8-sig" if encoding in ("ascii", "utf-8") else encoding  # It drops any byte order mark.
            yield io.TextIOWrapper(binary, codec, newline=""), encoding
    except UnicodeError as error:
        raise DataError("the file is not all in one known encoding; set --encoding", type(error).__name__) from None
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise DataError("the file is not a whole gzip file; pack it again") from None


def _detect_encoding(sample: bytes) -> str:
    found = chardet.detect(sample, max_bytes=_ENCODING_SAMPLE, include_encodings=_ENCODINGS, compat_names=False)
    return found["encoding"] or "utf-8"


def _with_row_names(rows: Iterator[Row], sample: str, settings: Settings) -> Iterator[Row]:
    """Give the header a blank for the rows' names, if the rows start with those and the header does not."""
    filled = (row for row in rows if row[0] >= (settings.header_line or 0) and "".join(row[1]).strip())
    first = list(itertools.islice(filled, _ROW_NAMES_SAMPLE))
    if first and (settings.row_names or (lacks_one_name(first) and is_written_by_r(first, sample))):
        first[0][1].insert(0, "")
    elif lacks_one_name(first) and len(first[0][1]) > 2 and all(first[0][1]):
        raise DataError(
            "the rows have one value more than the first line has names; add the name, set --header-line or, if each "
            "row starts with a name of its own as R writes it, add --row-names"
        )
    return itertools.chain(first, filled)


def _rows(file: IO[str], separator: str, quote: str | None) -> Iterator[Row]:
    """Yield each row with its first line. Parsing is strict, so that a stray quote mark cannot swallow later rows."""
    mark = _QUOTES[quote or "double"]
    line = 1
    remaining = limits.ROW_CHARACTERS  # The characters that the current row may still have.

    def lines() -> Iterator[str]:
        nonlocal remaining
        while text := file.readline(remaining + 1):
            remaining -= len(text)
            if remaining < 0:
                raise too_long_error(line)
            yield text

    reader = csv.reader(
        lines(),
        delimiter=separator,
        quotechar=mark,
        quoting=csv.QUOTE_MINIMAL if mark else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    try:
        for values in reader:
            if reader.line_num > line and not quote and _looks_like_several_rows(values, separator):
                raise csv.Error("a quoted value holds what look like further rows")
            yield line, values
            line = reader.line_num + 1
            remaining = limits.ROW_CHARACTERS
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_long_error(line) from None
        raise DataError(
            "the file has a stray quote mark; correct it, or set --quote to none if such marks are ordinary "
            "characters, or to double if values span lines",
            f"line {line}: {error}",
        ) from None


def _looks_like_several_rows(values: list[str], separator: str) -> bool:
    """Return whether a row that spans lines looks like several rows, which two stray quote marks have joined.

    It does if each line has as many values as the row and, should the row have numbers, if several lines have digits
    in the place of one of them.
    """
    lines = [line.split(separator) for line in separator.join(values).splitlines() if line.strip()]
    if len(values) == 1 or len(lines) == 1 or any(len(line) != len(values) for line in lines):
        return False
    numeric = [place for place, value in enumerate(values) if re.fullmatch(r" *[-+]?[0-9][-+0-9.,e]*", value)]
    if not numeric:
        return True
    for place in numeric:
        lines_with_digits = sum(bool(re.search("[0-9]", line[place])) for line in lines)
        if lines_with_digits > 1:
            return True
    return False
