"""Writes the files that go with a result or a study: its report, and its tables."""

import hashlib
import shutil
from pathlib import Path

from mpc_service.common.pages.downloads import WORD_FILE, table_files
from mpc_service.common.pages.report import document_html
from mpc_service.common.pages.word import WITHOUT_WORD
from mpc_service.contract.results.result import Result
from mpc_service.contract.results.study import StudyResult
from mpc_service.contract.results.summary.document import document_of

_WRITTEN = "tables/.written"  # The names of the tables that the last result in this folder had, one on each line.


def write_files(folder: Path, outcome: Result | StudyResult, made_up: bool = False) -> list[str]:
    """Write report.html, tables.docx and tables/*.csv, and return what to tell the user of a file that is left out.

    The tables that only an earlier result had are set aside, so that they are not taken for this one's.
    """
    document = document_of(outcome, made_up)
    files = table_files(document)
    (folder / "tables").mkdir(parents=True, exist_ok=True)
    record = folder / _WRITTEN
    earlier = record.read_text("utf-8", "replace").split() if record.exists() else []
    for path in [folder / WORD_FILE, *(folder / "tables").glob("*.csv")]:
        if path.name in earlier and path.name not in files:
            set_aside(path)
    for name, content in files.items():
        (folder / name if name == WORD_FILE else folder / "tables" / name).write_bytes(content)
    record.write_text("".join(f"{name}\n" for name in files), "utf-8")
    (folder / "report.html").write_bytes(document_html(document, files).encode(errors="backslashreplace"))
    return [] if WORD_FILE in files else [WITHOUT_WORD]


def set_aside(path: Path) -> None:
    """Rename a file or a folder of an earlier result, if it is there, to `earlier-` and the start of its hash."""
    if not path.exists():
        return
    files = sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
    earlier = path.with_stem(f"earlier-{digest[:8]}")
    if earlier.is_dir():  # It has these very files.
        shutil.rmtree(earlier)
    path.replace(earlier)
