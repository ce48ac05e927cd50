"""Faults in cross-validation and multiple imputation."""

from planted import Fault

_FOLDS = "parties/learning/tasks/additions/folds.py"
_IMPUTING = "parties/learning/tasks/additions/imputation.py"
_VALIDATION = "models/test_cross_validation.py"
_IMPUTATION = "models/test_imputation.py"
_OBSERVED = f"{_IMPUTATION}::test_the_limits_count_observed_values"

FAULTS = [
    Fault(
        "folds: a fit trains on the rows that it predicts",
        "parties/learning/local/derived.py",
        "np.flatnonzero(~is_left_out)",
        "np.arange(len(is_left_out))",
        f"{_VALIDATION}::test_seeded_folds_of_whole_groups_for_a_number",
    ),
    Fault(
        "folds: the predictions of a failed fit are scored",
        _FOLDS,
        "(flags[:1].neg() + 1)",
        "(flags[:1] * 0 + 1)",
        f"{_VALIDATION}::test_a_fold_that_fails_leaves_the_model_and_no_metrics",
    ),
    Fault(
        "folds: a site is scored by a fit with a small cell",
        _FOLDS,
        "(by_site.sum(0) - by_site)",
        "by_site.sum(0)",
        f"{_VALIDATION}::test_a_site_is_not_scored_by_the_coefficient_of_a_few_rows_elsewhere",
    ),
    Fault(
        "folds: a site is scored by a fit that one row steers",
        _FOLDS,
        "breaches + _count_breaches(checked.guard, owners, further)",
        "breaches",
        f"{_VALIDATION}::test_a_site_is_not_scored_by_the_coefficient_of_one_far_row_elsewhere",
    ),
    Fault(
        "folds: the Brier score of a small class is opened",
        "parties/learning/disclosure/metrics.py",
        '"rank_sum", *_FIGURES]',
        '"rank_sum"]',
        f"{_VALIDATION}::test_an_evaluation_has_both_figures_unless_a_class_is_small",
    ),
    Fault(
        "imputation: the variance between the tables is left out",
        "parties/learning/glm/rubin.py",
        "_normalised(within + between, units)",
        "_normalised(within, units)",
        f"{_IMPUTATION}::test_a_linear_model_is_pooled_and_quoted",
    ),
    Fault(
        "imputation: the parameters are not drawn",
        "parties/data/chained_equations.py",
        "random.integers(len(targets), size=len(targets))",
        "np.arange(len(targets))",
        f"{_IMPUTATION}::test_imputations_vary_with_the_uncertainty_of_the_parameters",
    ),
    Fault(
        "imputation: a gap counts as the reference level",
        "parties/data/census.py",
        "np.nan_to_num(np.column_stack([reference_level, values]))",
        "np.nan_to_num(np.column_stack([np.nan_to_num(reference_level, nan=1), values]))",
        f"{_OBSERVED}[rare level]",
    ),
    Fault(
        "imputation: a few donors fill a whole site",
        _IMPUTING,
        "guard.is_below(counts)",
        "guard.is_below(counts + 100)",
        f"{_OBSERVED}[few donors]",
    ),
    Fault(
        "imputation: leverage is taken over completed tables alone",
        _IMPUTING,
        "derived(filled_with_medians)",
        "derived(completed, 0)",
        f"{_IMPUTATION}::test_copies_of_an_outlier_do_not_hide_its_leverage",
    ),
]
