"""Faults in the guarantees of baseline tables, cumulative incidence and the cohort's flow."""

from planted import Fault

_PATTERNS = "models/test_flow.py::test_no_two_counts_that_are_shown_differ_by_a_few_rows"

FAULTS = [
    Fault(
        "table one: its quartiles may be next to the job's other quantiles",
        "parties/learning/disclosure/tables.py",
        "(other.statistic for other in tabulations(plan).values())",
        "[table.statistic, *plan.job.statistics.values()]",
        "models/test_table_one.py::test_a_tables_quartiles_count_among_the_jobs_quantiles",
    ),
    Fault(
        "table one: a hidden count of values is read as 0",
        "mpc_service/contract/results/table_one.py",
        "np.where(shown > 0, cells.round(), np.nan)",
        "cells.round()",
        "models/test_table_one.py::test_what_follows_from_a_hidden_figure_is_hidden[rows]",
    ),
    Fault(
        "table one: a small cell is hidden together with an empty level",
        "parties/learning/disclosure/suppression.py",
        "is_small.neg() + 1 - is_void",
        "is_small.neg() + 1",
        "models/test_table_one.py::test_a_small_cell_is_hidden_with_real_ones_and_not_with_an_empty_level",
    ),
    Fault(
        "incidence: a few events of one cause are shown",
        "parties/learning/disclosure/tables.py",
        "[*by_cause, at_risk, survivors",
        "[at_risk - survivors, at_risk, survivors",
        "models/test_incidence.py::test_curves_end_before_a_small_set_of_one_cause",
    ),
    Fault(
        "cohort flow: a count may be next to the rows offered",
        "parties/learning/disclosure/flow.py",
        "is_small[place[0, earlier]].neg() + 1 + is_total_small",
        "is_small[place[0, earlier]] * 0 + 1",
        _PATTERNS,
    ),
    Fault(
        "cohort flow: a rule that drops no row is told from one that drops one",
        "parties/learning/disclosure/flow.py",
        "between[1] + by_rules",
        "between[1]",
        "models/test_flow.py::test_a_rule_that_fits_one_person_looks_like_one_that_fits_nobody",
    ),
]
