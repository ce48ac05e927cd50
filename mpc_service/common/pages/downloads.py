"""A report's tables as files: one for Word with them all, and a CSV file for each."""

import re

from mpc_service.common.pages.word import can_write_word, word_file
from mpc_service.contract.results.summary.document import Document

WORD_FILE = "tables.docx"

_LONGEST_STEM = 100


def table_files(document: Document) -> dict[str, bytes]:
    """Return the files by their names. That for Word is left out if python-docx is not installed."""
    files = {WORD_FILE: word_file(document)} if can_write_word() else {}
    tables = list(document.tables.items())
    for chapter in document.chapters:
        prefix = f"{chapter.name}-" if chapter.name else ""
        tables += [(prefix + name, table) for name, table in chapter.tables.items()]
    for name, table in tables:
        # Excel takes a file for UTF-8 only if it starts with a byte order mark.
        files[_free_name(name, files)] = table.csv(document.made_up).encode("utf-8-sig", "backslashreplace")
    return files


def _free_name(table_name: str, taken: dict[str, bytes]) -> str:
    """Make a name that any file system takes, even one that ignores case. A statistic's own name can be any text."""
    stem = re.sub(r"[^a-z0-9_]+", "-", table_name.lower())[:_LONGEST_STEM].strip("-")
    name = f"{stem}.csv"
    number = 1
    while name in taken:
        number += 1
        name = f"{stem}-{number}.csv"
    return name
