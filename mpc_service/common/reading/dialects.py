"""Works out how a text file separates its values, and whether its rows start with names as R writes them."""

import csv
import re
import statistics
from collections.abc import Sequence

import clevercsv

from mpc_service.common.reading.footnotes import Row
from mpc_service.common.reading.names import may_name_an_id, names_an_id

_SEPARATORS = [",", ";", "\t", "|"]
_QUOTED = re.compile(r'"[^"]*"')
# A whole value in quotes, or one that the end of the sample has cut short.
_QUOTED_VALUE = re.compile(r"""(?<![^,;\t|\r\n])"(?:[^"]|"")*+(?:"(?![^,;\t|\r\n])|\Z)""")
_NUMBER = re.compile(r"[-+]?[0-9]*[.,]?[0-9]+([eE][-+]?[0-9]+)?")


def detect_separator(sample: str) -> str:
    """Return the separator of a file that starts with `sample`."""
    sample = _QUOTED_VALUE.sub(_without_lines, sample)
    whole_lines = sample.rpartition("\n")[0] or sample
    whole_lines = whole_lines.replace("\0", "")  # The detector raises on a NUL.
    if _is_spaced([line.strip(" ") for line in whole_lines.splitlines() if line.strip()]):
        return " "
    dialect = clevercsv.Detector().detect(whole_lines, delimiters=_SEPARATORS) if whole_lines else None
    if dialect and dialect.delimiter in _SEPARATORS:
        return str(dialect.delimiter)
    return ","


def lacks_one_name(first: Sequence[Row]) -> bool:
    """Return whether each of a file's `first` rows has one value more than its header, and starts with its own."""
    if len(first) < 3:
        return False
    (_, header), *rows = first
    if any(len(values) != len(header) + 1 for _, values in rows) or not any(values[-1] for _, values in rows):
        return False
    return len({values[0] for _, values in rows}) == len(rows)


def is_written_by_r(first: Sequence[Row], sample: str) -> bool:
    """Return whether the value that a header does not name is the first, which R's `write.table` gives each row.

    R quotes the names of columns and rows. If it was told not to, the rows' names are known by counting from 1.
    """
    (_, header), *rows = first
    if all(f'"{name}"' in sample for name in [*header, rows[0][1][0]]):
        return True
    counts_rows = all(values[0] == str(number) for number, (_, values) in enumerate(rows, start=1))
    return counts_rows and not (names_an_id(header[0]) or may_name_an_id(header[0]))


def _without_lines(value: re.Match[str]) -> str:
    """Replace a text of several lines by a word. Any table or code in it would be taken for the file's own rows."""
    return '"text"' if "\n" in value[0] else value[0]


def _is_spaced(lines: list[str]) -> bool:
    """Return whether spaces cut the lines into a table.

    Names and sentences have spaces too, so the table must also have a column of numbers, or a quoted header.
    """
    rows = [_spaced_values(line) for line in lines]
    width = max(statistics.multimode(map(len, rows)), default=0)
    fitting = [row for row in rows if len(row) == width]
    if width < 2 or len(fitting) < 0.9 * (len(rows) - 3):
        return False
    start = next(place for place, row in enumerate(rows) if len(row) == width)
    if any(re.search(r"[,;\t|]", _QUOTED.sub("", line)) for line in lines[:start]):
        return False
    for line in lines[start:]:
        if re.search(r"[;\t|]|,(?![0-9])|(?<![0-9]),", _QUOTED.sub("", line)):  # Any but a decimal comma.
            return False
    has_numbers = any(
        2 * sum(bool(_NUMBER.fullmatch(value)) for value in column) > len(column)
        for column in zip(*fitting, strict=True)
    )
    return has_numbers or '" "' in lines[0]


def _spaced_values(line: str) -> list[str]:
    return next(csv.reader([line], delimiter=" ", skipinitialspace=True))
