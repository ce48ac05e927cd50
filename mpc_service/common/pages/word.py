"""Writes a report's tables, warnings and methods as a Word file. It needs python-docx, the extra `word`."""

import importlib.util
import io
import zipfile
from typing import Any

from mpc_service.common.process import one_line
from mpc_service.contract.results.summary.document import MADE_UP, Chapter, Document
from mpc_service.contract.results.summary.table import Table

WITHOUT_WORD = "There is no tables.docx, since python-docx is not installed. Install mpc-service-client[word] for it."

_TEXT_CENTIMETRES = 17  # A4, less the margins.


def can_write_word() -> bool:
    """Tell whether python-docx is installed."""
    return importlib.util.find_spec("docx") is not None


def word_file(document: Document) -> bytes:
    """Return the bytes of a .docx file. They are the same whenever the document is."""
    word = _blank_file()
    if document.made_up:
        _paragraph(word.sections[0].header, MADE_UP, is_bold=True)
    _heading(word, document.title, 1)
    for sentence in document.preface:
        _paragraph(word, sentence)
    for name, reason in document.failures.items():
        _paragraph(word, f"The analysis {name} failed: {reason}", is_bold=True)
    _warnings(word, document.warnings)
    for table in document.tables.values():
        _table(word, table)
    for chapter in document.chapters:
        _chapter(word, chapter)
    _heading(word, "Methods", 2)
    for chapter in document.chapters:
        _paragraph(word, f"{chapter.name}: {chapter.methods}" if chapter.name else chapter.methods)
    _paragraph(word, document.methods)
    content = io.BytesIO()
    word.save(content)
    return _without_times(content)


def _blank_file() -> Any:
    import docx
    from docx.shared import Cm, Pt

    word = docx.Document()
    word.core_properties.author = "mpc-service"
    word.core_properties.comments = ""
    page = word.sections[0]
    page.page_width, page.page_height = Cm(21), Cm(29.7)
    page.left_margin = page.right_margin = Cm(2)
    word.styles["Normal"].font.size = Pt(10)
    word.styles["Normal"].paragraph_format.space_after = Pt(3)
    return word


def _chapter(word: Any, chapter: Chapter) -> None:
    if chapter.name:
        _heading(word, f"{chapter.name}: {chapter.title}", 2)
    for sentence in chapter.introduction:
        _paragraph(word, sentence)
    _warnings(word, chapter.warnings)
    for table in chapter.printed_tables.values():
        _table(word, table)


def _warnings(word: Any, warnings: list[str]) -> None:
    for warning in warnings:
        _paragraph(word, f"Warning: {warning}", is_bold=True)


def _table(word: Any, table: Table) -> None:
    """Add a table as journals set it: a caption, rules above and below its headings and at its foot, and notes."""
    from docx.enum.text import WD_ALIGN_PARAGRAPH
    from docx.oxml import OxmlElement
    from docx.shared import Cm, Pt

    layout = table.printed()
    _heading(word, table.title, 3)
    texts = [["", *layout.headings], *([line.label, *line.texts] for line in layout.lines)]
    letters = [min(40, 3 + max(map(len, column))) for column in zip(*texts, strict=True)]
    grid = word.add_table(rows=0, cols=len(letters))
    for column, own in zip(grid.columns, letters, strict=True):
        column.width = Cm(_TEXT_CENTIMETRES * own / sum(letters))
    for place, row_texts in enumerate(texts):
        row = grid.add_row()
        for column, (cell, text) in enumerate(zip(row.cells, row_texts, strict=True)):
            paragraph = cell.paragraphs[0]
            paragraph.add_run(one_line(text)).bold = place == 0
            if column:
                paragraph.alignment = WD_ALIGN_PARAGRAPH.RIGHT
            elif place and layout.lines[place - 1].is_indented:
                paragraph.paragraph_format.left_indent = Cm(0.4)
            if place == 0:
                _rule(cell, "top", "bottom")
            elif place == len(layout.lines):
                _rule(cell, "bottom")
        if place == 0:
            row._tr.get_or_add_trPr().append(OxmlElement("w:tblHeader"))  # Repeat it on each page.
    for note in layout.notes:
        _paragraph(word, note).font.size = Pt(8.5)


def _rule(cell: Any, *sides: str) -> None:
    """Draw lines along a cell, which python-docx has no function for."""
    from docx.oxml import OxmlElement
    from docx.oxml.ns import qn

    borders = OxmlElement("w:tcBorders")
    for side in sides:
        borders.append(OxmlElement(f"w:{side}", {qn("w:val"): "single", qn("w:sz"): "6"}))
    cell._tc.get_or_add_tcPr().append(borders)


def _heading(word: Any, text: str, level: int) -> None:
    word.add_heading(one_line(text), level)


def _paragraph(parent: Any, text: str, is_bold: bool = False) -> Any:
    """Add a paragraph, and return its run. XML cannot hold most control characters, so they are escaped."""
    run = parent.add_paragraph().add_run(one_line(text))
    run.bold = is_bold
    return run


def _without_times(content: io.BytesIO) -> bytes:
    """Pack a ZIP file again with a fixed time for each member."""
    packed = io.BytesIO()
    with zipfile.ZipFile(content) as source, zipfile.ZipFile(packed, "w") as target:
        for name in source.namelist():
            target.writestr(zipfile.ZipInfo(name), source.read(name), zipfile.ZIP_DEFLATED)
    return packed.getvalue()
