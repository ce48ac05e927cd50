"""Finds in an OpenDocument workbook what calamine does not report: merged cells, errors and the size of its texts."""

import re
import zipfile
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from mpc_service.common.reading.source import check_bytes
from mpc_service.contract import limits

_OFFICE, _TABLE, _TEXT = (
    f"{{urn:oasis:names:tc:opendocument:xmlns:{part}:1.0}}" for part in ("office", "table", "text")
)
_ERROR = re.compile(r"#[A-Z][A-Z/0]*[!?]|#N/A|Err:[0-9]+")


class Block(NamedTuple):
    """A rectangle of a sheet's cells."""

    lines: range  # Counted from 1, as a spreadsheet shows them.
    columns: range  # Counted from 0.


@dataclass
class Extras:
    """What a sheet has besides the values that calamine gives."""

    merged: list[Block] = field(default_factory=list)  # The value of each is in its first cell.
    errors: list[tuple[Block, str]] = field(default_factory=list)  # With the text that each shows, in order of lines.


def survey(path: Path) -> dict[str, Extras]:
    """Return each sheet's extras by its title, and refuse a workbook whose texts would pass the limit.

    A file may store a cell once and say how often it repeats. Calamine makes every copy as soon as it opens the file.
    """
    sheets: dict[str, Extras] = defaultdict(Extras)
    title, line, size = "", 1, 0
    with zipfile.ZipFile(path) as archive, archive.open("content.xml") as content:
        if b"encryption-data" in archive.read("META-INF/manifest.xml"):  # Calamine reports the password.
            return sheets
        for event, element in ElementTree.iterparse(content, ["start", "end"]):
            if event == "start" and element.tag == f"{_TABLE}table":
                title, line = element.get(f"{_TABLE}name", ""), 1
            if event == "end" and element.tag == f"{_TABLE}table-row":
                lines = range(line, line + _count(element, "rows-repeated"))
                size += (lines.stop - lines.start) * _survey_row(element, lines, sheets[title])
                check_bytes(size, limits.WORKBOOK_BYTES)
                line = lines.stop
                element.clear()
    return sheets


def _survey_row(row: ElementTree.Element, lines: range, extras: Extras) -> int:
    """Note a row's merged cells and errors, and return the bytes of its texts."""
    column, size = 0, 0
    for cell in row:
        repeats = _count(cell, "columns-repeated")
        height, width = _count(cell, "rows-spanned"), _count(cell, "columns-spanned")
        if height * width > 1:
            extras.merged.append(Block(range(lines.start, lines.start + height), range(column, column + width)))
        shown = "".join(text for paragraph in cell.findall(f"{_TEXT}p") for text in paragraph.itertext())
        if _ERROR.fullmatch(shown):  # It may be stored as the number 0, or as an empty text.
            extras.errors.append((Block(lines, range(column, column + repeats)), shown))
        stored = [cell.get(f"{_OFFICE}string-value", ""), cell.get(f"{_TABLE}formula", ""), *cell.itertext()]
        spaces = sum(max(0, int(run.get(f"{_TEXT}c", 1))) for run in cell.iter(f"{_TEXT}s"))
        size += repeats * (len("".join(stored).encode()) + spaces)
        column += repeats
    return size


def _count(element: ElementTree.Element, what: str) -> int:
    return max(1, int(element.get(f"{_TABLE}number-{what}", 1)))
