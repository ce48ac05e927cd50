"""Faults in the report, each of which would mislead its reader."""

from planted import Fault

_SUMMARY = "mpc_service/contract/results/summary"
_RATIOS = "unit/test_report.py::test_a_table_has_reference_rows_and_no_ratio_that_is_none"
_FORMS = "unit/test_report.py::test_a_study_writes_its_failures_warnings_and_tables_in_every_form"

FAULTS = [
    Fault(
        "report: a separated coefficient is printed as a ratio",
        f"{_SUMMARY}/coefficients.py",
        "return {*bases, *self.model.separated}",
        "return {*bases}",
        _RATIOS,
    ),
    Fault(
        "report: a spline's basis is printed as an effect",
        f"{_SUMMARY}/coefficients.py",
        "return {*bases, *self.model.separated}",
        "return {*self.model.separated}",
        _RATIOS,
    ),
    Fault(
        "report: a spreadsheet runs a row's name",
        f"{_SUMMARY}/table.py",
        "[spreadsheet_text(name), *cells",
        "[name, *cells",
        _FORMS,
    ),
]
