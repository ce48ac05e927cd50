"""Faults in what an owner is promised of studies, allowances and the copies of results."""

from planted import Fault

_STUDIES = "unit/test_study_requests.py::test_"
_ALLOWANCES = "unit/test_allowances.py::test_"
_BEYOND = _ALLOWANCES + "an_addition_beyond_what_was_approved_goes_to_the_owner_with_the_reason"
_COPIES = (
    "system/test_study_owners.py::test_a_party_gets_a_copy_only_if_every_policy_names_it_and_keeps_only_the_true_one"
)

FAULTS = [
    Fault(
        "owners: a plan may change what is said of its study",
        "parties/node/arrivals.py",
        'elif known["terms"] != _terms(plan):',
        "elif False:",
        _STUDIES + "nothing_joins_a_study_that_was_shown",
    ),
    Fault(
        "owners: the policy approves a study whose rows differ by a few",
        "parties/node/study_decisions.py",
        "reasons = obstacles + near_rows",
        "reasons = obstacles",
        _STUDIES + "analyses_whose_rows_differ_by_a_few_keep_the_whole_study_from_the_policy",
    ),
    Fault(
        "owners: a study's analyses need fit the budget only one by one",
        "parties/node/ledger.py",
        "totals.get(dataset, 0) + charge_for",
        "charge_for",
        _STUDIES + "private_analyses_fit_the_budget_together_or_none_is_approved",
    ),
    Fault(
        "owners: an allowance is not counted",
        "parties/node/study_decisions.py",
        "        allowances.count(adds_to, plans)\n",
        "",
        _ALLOWANCES + "additions_that_come_at_once_never_pass_the_number",
    ),
    Fault(
        "owners: an allowance covers any column",
        "parties/node/allowances.py",
        "if further := sorted(",
        "if further := [] and sorted(",
        _BEYOND,
    ),
    Fault(
        "owners: an allowance lets one analysis's column go to another's recipients",
        "parties/node/allowances.py",
        "alike = [other for other in alike if terms_of(plan) <= terms_of(other)]",
        "alike = alike * any(terms_of(plan) <= terms_of(other) for other in alike)",
        _ALLOWANCES + "a_column_is_allowed_only_on_the_terms_of_an_analysis_that_used_it",
    ),
    Fault(
        "owners: an allowance covers a new figure of one site",
        "parties/node/allowances.py",
        "if _tells_sites_apart(plan):",
        "if _tells_sites_apart(plan) and not any(map(_tells_sites_apart, alike)):",
        _ALLOWANCES + "an_addition_that_tells_the_sites_apart_goes_to_the_owner",
    ),
    Fault(
        "owners: an allowance is for anyone's signature",
        "parties/node/allowances.py",
        "plan.signed and plan.signed.is_signed_by(allowance.key)",
        "plan.signed",
        _BEYOND,
    ),
    Fault(
        "owners: one party's leave is enough for a copy",
        "mpc_service/frontend/control.py",
        "return all(party in copied_to(entry)",
        "return any(party in copied_to(entry)",
        _COPIES,
    ),
]
