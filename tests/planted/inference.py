"""Faults in a regression's tests, in the ordinal model and in the test of proportional hazards."""

from planted import Fault

_GLM = "parties/learning/glm"
_HYPOTHESES = "mpc_service/contract/models/hypotheses.py"
_TERMS = "models/test_terms_and_contrasts.py"
_POOLED = f"{_TERMS}::test_terms_and_contrasts_are_those_of_the_pooled_fit"
_ZPH = "models/test_proportional_hazards.py::test_each_statistic_is_that_of_cox_zph"

FAULTS = [
    Fault(
        "inference: a joint test lacks the clusters' correction",
        _HYPOTHESES,
        'opened["size"] / fit.correction',
        'opened["size"]',
        f"{_POOLED}[logistic-clustered]",
    ),
    Fault(
        "inference: a redundant column counts as a degree of freedom",
        _HYPOTHESES,
        "count = int(is_kept.sum())",
        "count = is_kept.size * bool(is_kept.any())",
        f"{_TERMS}::test_a_linear_model_tests_its_kept_columns_by_f",
    ),
    Fault(
        "inference: a singular covariance gives a statistic",
        f"{_GLM}/wald.py",
        "is_below.at(0) * is_above.at(0)",
        "is_above.at(0)",
        "protocols/test_wald.py::test_nearly_collinear_and_wide_blocks_keep_their_digits_and_a_singular_one_is_flagged",
    ),
    Fault(
        "inference: a rare class's threshold lacks its own curvature",
        f"{_GLM}/ordinal.py",
        "own_curvature = own_gradient * scaled_inverses",
        "own_curvature = own_gradient * scaled_inverses * 1.25",
        "models/test_ordinal.py::test_the_fit_is_that_of_polr_and_its_export_predicts_alike",
    ),
    Fault(
        "inference: the time scale counts the events at its own time",
        f"{_GLM}/risk_sets.py",
        "running_sums(steps) - steps",
        "running_sums(steps)",
        f"{_ZPH}[plain]",
    ),
]
