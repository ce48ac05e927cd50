"""Refuses a small .xlsx file whose sheet would take a great deal of memory, before calamine loads that sheet."""

import itertools
import posixpath
import re
import zipfile
from pathlib import Path
from xml.etree import ElementTree

from mpc_service.common.reading.source import check_bytes
from mpc_service.contract import limits
from mpc_service.contract.errors import DataError

_SMALL_SPAN = 10_000_000  # A sheet may span this many cells, however few have a value.
_SPAN_PER_VALUE = 100
_FILLED_CELL = re.compile(rb'<(?:\w+:)?c r="([A-Z]{1,3})([0-9]{1,9})"[^<>]*(?<!/)>\s*<(?!/)')
_SHARED_CELL = re.compile(rb' t="s"[^<>]*>\s*<(?:\w+:)?v>([0-9]{1,9})<')
_SHARED_TEXTS = "xl/sharedStrings.xml"


def check_sheet(path: Path, title: str) -> None:
    """Check a sheet's span and texts. Calamine fills the rectangle around its values, and copies each shared text."""
    with zipfile.ZipFile(path) as archive:
        content = archive.read(_member(archive, title))
        _check_span(content)
        sizes = _shared_sizes(archive)
    if max(sizes.values(), default=0) * content.count(b' t="s"') > limits.WORKBOOK_BYTES:
        check_bytes(sum(sizes.get(int(cell[1]), 0) for cell in _SHARED_CELL.finditer(content)), limits.WORKBOOK_BYTES)


def _member(archive: zipfile.ZipFile, title: str) -> str:
    """Return the name of the archive's member that holds a sheet."""
    members = {name.lower(): name for name in archive.namelist()}
    sheets = ElementTree.fromstring(archive.read(members["xl/workbook.xml"])).iterfind(".//{*}sheet")
    ids = {sheet.get("name"): value for sheet in sheets for key, value in sheet.items() if key.endswith("}id")}
    links = ElementTree.fromstring(archive.read(members["xl/_rels/workbook.xml.rels"]))
    target = {link.get("Id"): link.get("Target", "") for link in links}[ids[title]]
    member = posixpath.normpath(posixpath.join("/xl", target.removeprefix("xl/")))
    return members[member.removeprefix("/").lower()]


def _check_span(content: bytes) -> None:
    """Refuse a sheet whose few values lie far apart. Calamine itself refuses a span past its own limit."""
    found = itertools.islice(_FILLED_CELL.finditer(content), limits.SHEET_CELLS // _SPAN_PER_VALUE)
    letters, lines, values = set(), set(), 0
    for cell in found:
        letters.add(cell[1])
        lines.add(int(cell[2]))
        values += 1
    if not values:
        return
    columns = [_column_number(name) for name in letters]
    span = (max(lines) - min(lines) + 1) * (max(columns) - min(columns) + 1)
    if max(_SMALL_SPAN, _SPAN_PER_VALUE * values) < span <= limits.SHEET_CELLS:
        raise DataError(
            f"a sheet spans over {_SMALL_SPAN:,} cells, nearly all empty; delete the values that lie far from its table"
        )


def _column_number(letters: bytes) -> int:
    """Return 1 for A, and 27 for AA."""
    number = 0
    for letter in letters:
        number = 26 * number + letter - ord("A") + 1
    return number


def _shared_sizes(archive: zipfile.ZipFile) -> dict[int, int]:
    """Return the bytes of each shared text, by its number."""
    sizes: dict[int, int] = {}
    if _SHARED_TEXTS not in archive.namelist():
        return sizes
    with archive.open(_SHARED_TEXTS) as content:
        for _, element in ElementTree.iterparse(content):
            if element.tag.endswith("}si"):
                sizes[len(sizes)] = len("".join(element.itertext()).encode())
                element.clear()
    return sizes
