"""Reads one sheet of an Excel or OpenDocument workbook, through calamine."""

import bisect
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, CellError, PasswordError, SheetTypeEnum

from mpc_service.common.reading.cells import Cells
from mpc_service.common.reading.doubts import Doubt
from mpc_service.common.reading.footnotes import Row
from mpc_service.common.reading.open_document import Block, Extras, survey
from mpc_service.common.reading.open_xml import check_sheet
from mpc_service.common.reading.rows import collect, text_of
from mpc_service.common.reading.settings import Settings
from mpc_service.common.reading.source import Source, check_bytes, unpacked_size
from mpc_service.contract import limits
from mpc_service.contract.errors import DataError
from mpc_service.contract.levels import fold

_DAMAGED = (CalamineError, zipfile.BadZipFile, zlib.error, ElementTree.ParseError, EOFError, KeyError, ValueError)


def read_workbook(path: Path, settings: Settings) -> Source:
    """Read the one sheet that has values, or the one that the settings name. A formula gives its last saved value."""
    suffix = path.suffix.lower()
    is_open_document = suffix == ".ods"
    try:
        check_bytes(unpacked_size(path) if zipfile.is_zipfile(path) else path.stat().st_size, limits.WORKBOOK_BYTES)
        surveyed = survey(path) if is_open_document else {}
        with CalamineWorkbook.from_path(path) as workbook:
            sheet = _choose_sheet(path, workbook, settings.sheet)
        extras = surveyed[sheet.name] if is_open_document else Extras(list(_excel_merges(sheet)))
    except PasswordError:
        raise DataError("the workbook has a password; save a copy without one") from None
    except _DAMAGED as error:
        if "Cell limit exceeded" in str(error):
            message = f"a sheet spans over {limits.SHEET_CELLS:,} cells; delete the values that lie far from its table"
            raise DataError(message) from None
        raise DataError(f"the file is not a whole {suffix} workbook; save it again", type(error).__name__) from None
    rows = _with_errors(_rows(sheet), extras.errors, _first_column(sheet))
    source = collect(rows, settings.header_line, settings.notes)
    source.guesses["sheet"] = sheet.name
    _settle_merges(source, extras.merged, _first_column(sheet), settings)
    return source


def _choose_sheet(path: Path, workbook: CalamineWorkbook, title: str | None) -> CalamineSheet:
    """Return the sheet with this title or, without one, the only sheet that is not empty."""
    titles = [sheet.name for sheet in workbook.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
    wanted = [own for own in titles if not title or fold(own) == fold(title)]
    sheets = (_load_sheet(path, workbook, own) for own in wanted)
    candidates = (sheet for sheet in sheets if title or next(_rows(sheet), None))
    chosen = next(candidates, None)
    if chosen is None or next(candidates, None) is not None:
        listed = ", ".join(map(repr, titles))
        raise DataError("it is not clear which sheet has the table; name one with --sheet", f"there are {listed}")
    return chosen


def _load_sheet(path: Path, workbook: CalamineWorkbook, title: str) -> CalamineSheet:
    suffix = path.suffix.lower()
    if suffix in (".xlsx", ".xlsm"):
        check_sheet(path, title)
    return workbook.get_sheet_by_name(title, load_merged_cells=suffix != ".ods")


def _first_column(sheet: CalamineSheet) -> int:
    """Calamine's rows start at the first column that has a value."""
    return sheet.start[1] if sheet.start else 0


def _rows(sheet: CalamineSheet) -> Iterator[Row]:
    """Yield the rows that have a value, as text. An error such as #DIV/0! stays as the sheet shows it."""
    if not sheet.start:
        return
    rows: Iterator[list[Any]] = sheet.iter_rows(preserve_errors=True)
    for line, row in enumerate(rows, start=1):
        if row.count("") < len(row):
            yield line, [value.value if isinstance(value, CellError) else text_of(value) for value in row]


def _excel_merges(sheet: CalamineSheet) -> Iterator[Block]:
    for (top, left), (bottom, right) in sheet.merged_cell_ranges:
        yield Block(range(top + 1, bottom + 2), range(left, right + 1))


def _with_errors(rows: Iterator[Row], errors: list[tuple[Block, str]], first_column: int) -> Iterator[Row]:
    """Put the text of each error in place of the value that calamine gives for it."""
    for line, values in rows:
        start = bisect.bisect_right(errors, line, key=lambda error: error[0].lines.stop)
        stop = bisect.bisect_right(errors, line, key=lambda error: error[0].lines.start)
        for block, text in errors[start:stop]:
            for place in range(
                max(0, block.columns.start - first_column), min(len(values), block.columns.stop - first_column)
            ):
                values[place] = text
        yield line, values


def _settle_merges(source: Source, merged: list[Block], first_column: int, settings: Settings) -> None:
    """Copy each merged cell's value into the cells that it covers or, unless the owner has decided, record a doubt."""
    if settings.merged_cells == "blank":
        return
    names = {place + first_column: name for name, place in source.places.items()}
    copies: dict[str, dict[int, str]] = {}  # By column and row, the value that a covered cell would get.
    for block in merged:
        top, stop = np.searchsorted(source.lines, [block.lines.start, block.lines.stop])
        origin = source.columns.get(names.get(block.columns.start, ""))
        if top == stop or source.lines[top] != block.lines.start or not isinstance(origin, Cells):
            continue  # It is in a title, the header or a note.
        value = origin.spellings[origin.codes[top]].as_py()
        for column in filter(block.columns.__contains__, names):
            first = top + 1 if column == block.columns.start else top
            if value and first < stop:
                copies.setdefault(names[column], {}).update(dict.fromkeys(range(first, stop), value))

    for name, values in copies.items():
        cells = source.columns[name]
        assert isinstance(cells, Cells)
        if settings.merged_cells == "fill":
            source.columns[name] = cells.with_values(values)
        else:
            what = "merged cells cover some of its rows, which count as missing"
            evidence = f"{len(values):,} in all, from line {source.lines[min(values)]}"
            options = ("--merged-cells fill", "--merged-cells blank")
            source.doubts.append(Doubt("merged_cells", name, what, options, evidence))
