"""Faults in what propensity weights and the meta-analysis of sites keep back."""

from planted import Fault

_HETEROGENEITY = "parties/learning/tasks/additions/heterogeneity.py"
_FEW_ROWS = "models/test_heterogeneity.py::test_an_estimate_that_rests_on_few_rows_is_never_shown"
_FEW_COMPARED = "models/test_heterogeneity.py::test_a_site_has_no_estimate_that_compares_a_few_of_its_rows"

FAULTS = [
    Fault(
        "sites: two are pooled though their estimates may not be shown",
        _HETEROGENEITY,
        "int = LEAST_SITES",
        "int = 2",
        "models/test_heterogeneity.py::test_two_sites_are_pooled_only_if_their_estimates_may_be_shown",
    ),
    Fault(
        "sites: an estimate from a few rows is shown",
        _HETEROGENEITY,
        "* has_estimate).sum().le(0)",
        "* has_estimate).sum().le(1)",
        _FEW_ROWS,
    ),
    Fault(
        "sites: an estimate may rest on a rare reference level",
        "parties/learning/local/heterogeneity.py",
        "counts[:1].tolist()",
        "counts[:0].tolist()",
        _FEW_COMPARED,
    ),
    Fault(
        "sites: a covariate may leave the estimate to one row",
        "parties/learning/local/heterogeneity.py",
        "MAX_LEVERAGE * freedom",
        "MAX_LEVERAGE",
        _FEW_COMPARED,
    ),
    Fault(
        "propensity: the balance of a small cell is shown",
        "parties/learning/evaluation/balance.py",
        "[0].le(0).at(0)",
        "[0].le(9).at(0)",
        "models/test_propensity.py::test_the_propensity_model_keeps_to_the_disclosure_limits",
    ),
    Fault(
        "propensity: a plan may hold another model than its job names",
        "mpc_service/contract/validation/propensity_jobs.py",
        "!= plan.propensity_job.model_dump(exclude=planned)",
        "!= wanted.model_dump(exclude=planned)",
        "models/test_propensity.py::test_an_owner_holds_the_propensity_model_to_its_job_and_to_the_policy",
    ),
]
