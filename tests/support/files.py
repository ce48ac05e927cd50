"""Writing small tables in the formats that owners have, and reading them back."""

import io
import zipfile
from xml.sax.saxutils import escape

import numpy as np
import openpyxl

from mpc_service.common.reading.reader import read_source
from mpc_service.common.reading.settings import Settings


def save(folder, name, content):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


def read(folder, content, name="t.csv", **settings):
    return read_source(Settings(file=save(folder, name, content), **settings))


def cells_of(source):
    return {name.lower(): np.array(cells.keys)[cells.codes].tolist() for name, cells in source.columns.items()}


def workbook(merged=(), **sheets):
    """An .xlsx file with these rows in each sheet, and the `merged` ranges in the last."""
    book, content = openpyxl.Workbook(), io.BytesIO()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(list(row))
    for cells in merged:
        sheet.merge_cells(cells)
    book.save(content)
    return content.getvalue()


def open_document(rows):
    """An .ods file of one sheet. A value that starts with `<table:` is a cell's own XML."""

    def cell(value):
        if isinstance(value, int | float):
            return f'<table:table-cell office:value-type="float" office:value="{value}"/>'
        if hasattr(value, "isoformat"):
            return f'<table:table-cell office:value-type="date" office:date-value="{value.isoformat()}"/>'
        if value.startswith("<table:"):
            return value
        return f'<table:table-cell office:value-type="string"><text:p>{escape(value)}</text:p></table:table-cell>'

    parts = ("office", "table", "text")
    spaces = " ".join(f'xmlns:{part}="urn:oasis:names:tc:opendocument:xmlns:{part}:1.0"' for part in parts)
    table = "".join(f"<table:table-row>{''.join(map(cell, row))}</table:table-row>" for row in rows)
    body = f'<office:spreadsheet><table:table table:name="one">{table}</table:table></office:spreadsheet>'
    document = f"<office:document-content {spaces}><office:body>{body}</office:body></office:document-content>"
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr("content.xml", document)
    return content.getvalue()
