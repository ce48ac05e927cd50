"""Faults in the guarantees of formulas and expressions."""

from planted import Fault

_PLANS = "unit/test_formula_plans.py::"

FAULTS = [
    Fault(
        "formulas: a node takes the plan's columns for those of its formula",
        "mpc_service/contract/validation/plans.py",
        "if key := departure_from_formula(plan.job):",
        "if key := None:",
        _PLANS + "test_a_node_refuses_an_unsigned_plan_that_departs_from_its_formula",
    ),
    Fault(
        "formulas: the front end may give an operand a code of its own",
        "mpc_service/contract/validation/signed_jobs.py",
        "[code for code in given.missing if code in MARKS]",
        "given.missing",
        _PLANS + "test_a_node_finds_what_was_changed_or_narrowed_after_a_formula_was_signed",
    ),
    Fault(
        "formulas: the differencing memory knows a derived column only by its name",
        "parties/node/selections.py",
        "return repr([expression.steps, expression.levels]) if expression else fold(name)",
        "return fold(name)",
        _PLANS + "test_the_policy_and_the_differencing_memory_see_through_a_derived_column",
    ),
    Fault(
        "formulas: a set that rests on several columns may be empty",
        "parties/learning/disclosure/thresholds.py",
        " + training + must_be_filled,",
        " + training,",
        "models/test_formulas.py::test_statistics_take_derived_columns_and_one_that_carries_a_secret_is_withheld",
    ),
    Fault(
        "formulas: dropped_rows is 0 where a rule on several columns fits nobody",
        "parties/learning/disclosure/counts.py",
        "if is_aimed else dropped",
        "if False else dropped",
        "models/test_flow.py::test_a_drop_that_is_aimed_by_several_columns_looks_the_same_for_one_row_and_for_none",
    ),
    Fault(
        "formulas: an undefined value is not counted",
        "parties/data/derivation.py",
        "return values, is_undefined & np.isnan(values)",
        "return values, is_undefined & False",
        _PLANS + "test_undefined_and_unfit_values_are_counted_and_no_row_fails_a_job",
    ),
]
