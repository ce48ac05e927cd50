"""Turns numbered rows of text into columns. It finds the header, and sets aside the rows that do not fit it."""

import array
import itertools
import json
import re
import statistics
from collections.abc import Iterable, Iterator, MutableSequence
from datetime import timedelta
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mpc_service.common.reading.cells import Cells
from mpc_service.common.reading.doubts import Doubt
from mpc_service.common.reading.durations import duration_text
from mpc_service.common.reading.footnotes import Row, without_notes
from mpc_service.common.reading.header import check_header
from mpc_service.common.reading.settings import Notes
from mpc_service.common.reading.source import Source, check_bytes, check_column_bytes, check_large_size, check_names
from mpc_service.common.reading.spooled_columns import Columns, SpooledTexts
from mpc_service.common.spool import Spool
from mpc_service.contract import limits
from mpc_service.contract.errors import DataError
from mpc_service.contract.levels import composed

MAX_FAILED = 10_000  # The lines of a file that may fail.
_LOOK_AHEAD = 50  # The first rows, among which the header is looked for.
_FOOTER_ROWS = 5  # The last rows, among which a total is looked for.
_BLOCK_CELLS = 1 << 16  # About this many values are held as Python strings at a time.
_PADDED = r"^(-?[0-9]{1,3}\.[0-9]{3})0e0$"
_TOTAL = re.compile(r"\s*(grand )?(totals?|sum|summe|gesamt):?\s*", re.I)


class _GatheredColumn:
    """The texts of one column, which come a batch of rows at a time and wait in a spool until the last has come."""

    def __init__(self, spool: Spool) -> None:
        self.size = 0  # In bytes.
        self._spool = spool
        self._batches: list[Any] = []

    def append(self, texts: Any) -> None:
        self.size += texts.nbytes - 8 * len(texts)  # Arrow's offset of each string does not count.
        check_column_bytes(self.size)
        self._batches.append(texts if self._spool.claim_memory(texts.nbytes) else SpooledTexts(self._spool, texts))

    def take(self) -> Any:
        """Give all the texts as one array, and free the batches."""
        batches = self._batches
        self._batches = []
        return pa.concat_arrays([batch.read() if isinstance(batch, SpooledTexts) else batch for batch in batches])


def collect(given: Iterable[Row], header_line: int | None, notes: Notes | None) -> Source:
    """Build a table from a stream of rows. Blank rows are skipped, and so are notes below it unless they are kept.

    With a `header_line`, the first row from that line on is the header. Without one, the header is found and checked.
    """
    filled = (row for row in given if "".join(row[1]).strip())
    rows = itertools.dropwhile(lambda row: row[0] < (header_line or 0), filled)
    first = list(itertools.islice(rows, _LOOK_AHEAD))
    if not first:
        raise DataError("the file is empty; give one with a header and rows")
    start = 0 if header_line else _find_header([values for _, values in first])
    line, header = first[start]
    below = first[start + 1 :]
    names = _column_names(header)
    if not header_line:
        check_header(names, [values for _, values in below if values != header])
    check_names([name for name in names if name])

    lines = array.array("q")
    failed: list[tuple[int, str]] = []
    spool = Spool()
    columns = [_GatheredColumn(spool) for _ in names]
    footnotes: list[Row] = []
    body: Iterator[Row] = itertools.chain(below, rows)
    if notes != "keep":
        body = without_notes(body, len(names), footnotes)
    for texts in _blocks_of_values(body, header, len(names), lines, failed):
        block = pa.array(texts, pa.large_string())
        check_large_size(len(lines), len(names))
        for place, column in enumerate(columns):
            column.append(block.take(np.arange(place, len(block), len(names))))
        check_bytes(sum(column.size for column in columns), limits.LARGE_FILE_BYTES)

    source = Source(Columns(), np.array(lines, np.int64), {"header-line": str(line)}, failed)
    if footnotes and not notes:
        source.doubts.append(_doubt_about(footnotes))
    if not lines:
        return source
    for place, (name, column) in enumerate(zip(names, columns, strict=True)):
        cells = Cells.of(column.take(), source.lines)
        if name:
            source.places[source.add(name, cells)] = place
        elif place == 0:  # As pandas and R write their rows' labels.
            source.guesses["left out"] = "the first column, which has no name"
        elif not cells.missing().all():
            raise DataError(f"column {place + 1} has values and no name; name it, or set --header-line", f"line {line}")
    return source


def text_of(value: object) -> str:
    """Write a value from a sheet or a database as text.

    A number like 1.234 becomes 1.2340e0, so that its point cannot be taken for a thousands separator. `unpadded` undoes
    that, and can tell it from a text such as 1.2340.
    """
    if isinstance(value, str):
        return value
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e22:  # A sheet has no other kind of integer.
        return str(int(value))
    if isinstance(value, timedelta):
        return duration_text(value)
    if isinstance(value, bytes):
        return value.hex()
    if isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False, default=str)
    if isinstance(value, float | Decimal) and re.fullmatch(r"-?\d{1,3}\.\d{3}", str(value)):
        return f"{value}0e0"
    return "" if value is None else str(value)


def unpadded(cells: Cells) -> Cells:
    """Give the numbers that `text_of` has padded their own spelling again."""
    is_padded = cells.matching(_PADDED)
    if not is_padded.any():
        return cells
    return cells.respelt(is_padded, pc.replace_substring_regex(cells.spellings.filter(is_padded), _PADDED, r"\1"))


def tidy_name(name: str) -> str:
    """Return a column's name in Unicode normal form, with single spaces between its words and none around them."""
    return composed(" ".join(name.split()))


def _doubt_about(notes: list[Row]) -> Doubt:
    line, values = notes[0]
    start = " ".join(filter(None, values))[:80]
    what = "The last lines look like notes below the table, and were left out"
    evidence = f"{len(notes):,} in all: line {line} has {start!r}"
    return Doubt("notes", None, what, ("--notes leave-out", "--notes keep"), evidence)


def _find_header(rows: list[list[str]]) -> int:
    """Return the place of the first row that is not a title or a note.

    Those have one or two values, and fewer than the table's rows usually have.
    """
    filled = [sum(bool(value.strip()) for value in row) for row in rows]
    usual = max(statistics.multimode(filled[len(filled) // 2 :]))
    minimum = min(3, usual)
    return next(place for place, row in enumerate(rows) if filled[place] + _has_index(row) >= minimum)


def _has_index(row: list[str]) -> bool:
    """Return whether only the first value is blank, as in a header above a column of row labels."""
    return not row[0].strip() and all(map(str.strip, row[1:])) and len(row) > 2


def _column_names(header: list[str]) -> list[str]:
    """Return the header's names with their spaces tidied, and without the blanks at its end."""
    names = [tidy_name(name) for name in header]
    names = [re.sub(_PADDED, r"\g<1>0", name) for name in names]  # Stored settings know such a name as 1.2340.
    while not names[-1]:
        names.pop()
    return names


def _blocks_of_values(
    rows: Iterator[Row], header: list[str], width: int, lines: MutableSequence[int], failed: list[tuple[int, str]]
) -> Iterator[list[str]]:
    """Yield the values of the rows that fit the header, row after row in flat blocks.

    Each row's line is appended to `lines` if it fits, and to `failed` with the reason if it does not.
    """
    texts: list[str] = []
    block_size = max(_BLOCK_CELLS, 256 * width)
    footer_size = _FOOTER_ROWS * width
    for line, values in rows:
        if len(values) != width and (len(values) < width or any(map(str.strip, values[width:]))):
            _add_failure(failed, line, f"has {len(values)} values under {width} names")
        elif values == header:
            _add_failure(failed, line, "repeats the header")
        else:
            if len(texts) >= block_size:  # The last rows are held back, since they may turn out to be the footer.
                yield texts[:-footer_size]
                del texts[:-footer_size]
            texts += values[:width]
            lines.append(line)
    if footer_rows := _count_footer_rows(texts, width):
        failed += [(line, "looks like a total, or follows one") for line in lines[-footer_rows:]]
        del texts[-footer_rows * width :]
        del lines[-footer_rows:]
    yield texts


def _add_failure(failed: list[tuple[int, str]], line: int, reason: str) -> None:
    failed.append((line, reason))
    if len(failed) > MAX_FAILED:
        first_line, first_reason = failed[0]
        raise DataError(
            f"over {MAX_FAILED:,} lines do not fit the header; set --separator, --quote or --header-line",
            f"line {first_line} {first_reason}",
        )


def _count_footer_rows(texts: list[str], width: int) -> int:
    """Return how many of the last rows are a row of totals or come after it. `texts` is the last block."""
    for start in range(0, len(texts), width)[-_FOOTER_ROWS:]:
        first = next(filter(str.strip, texts[start : start + width]))
        if _TOTAL.fullmatch(first) and texts.count(first) == 1:
            return (len(texts) - start) // width
    return 0
