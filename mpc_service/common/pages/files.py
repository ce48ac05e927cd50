"""Writes the files that go with a result or a study: its report, and its tables."""

from pathlib import Path

from mpc_service.common.pages.report import report_html
from mpc_service.contract.results import summary
from mpc_service.contract.results.result import Result
from mpc_service.contract.results.study import StudyResult


def write_files(folder: Path, outcome: Result | StudyResult, made_up: bool = False) -> list[str]:
    """Write the report and the tables in a folder, and return what to tell the user about a file that is left out."""
    (folder / "tables").mkdir(parents=True, exist_ok=True)
    (folder / "report.html").write_text(report_html(outcome, made_up), encoding="utf-8")
    results = {"": outcome} if isinstance(outcome, Result) else outcome.analyses
    for analysis, result in results.items():
        for name, table in summary.tables_of(result).items():
            stem = "-".join(filter(None, ["made-up" if made_up else "", analysis, name]))
            (folder / "tables" / f"{stem}.csv").write_bytes(table.csv().encode("utf-8-sig"))
    return []
