"""Faults in the guarantees of the console and of the owner's page."""

from planted import Fault

FAULTS = [
    Fault(
        "accounts: a session outlives its account's password",
        "parties/page/login.py",
        "self._accounts.credentials().get(session.account) != session.credential",
        "session.account not in self._accounts.credentials()",
        "unit/test_accounts.py::test_a_removal_or_a_new_password_ends_that_account_s_sessions_alone",
    ),
    Fault(
        "accounts: a wrong name is refused sooner than a wrong password",
        "parties/page/accounts.py",
        "is_right = hmac.compare_digest(",
        "is_right = credential and hmac.compare_digest(",
        "unit/test_accounts.py::test_a_wrong_name_is_not_told_from_a_wrong_password",
    ),
    Fault(
        "accounts: the log does not say who answered",
        "parties/page/dependencies.py",
        '"the owner" if account == OWNER else f"the account {account}"',
        '"the owner"',
        "unit/test_accounts.py::test_each_answer_is_logged_under_the_account_that_gave_it",
    ),
    Fault(
        "pages: a study's title is markup on the owner's page",
        "parties/page/templates/record.html",
        "Record: {{ title }}",
        "Record: {{ title | safe }}",
        "unit/test_study_page.py::test_a_study_is_one_request_that_is_answered_once_it_is_whole",
    ),
    Fault(
        "pages: a study can be read and approved without a session",
        "parties/page/server.py",
        "dependencies=[Depends(require_session)]",
        "dependencies=[Depends(require_session)] if pages is routes else []",
        "unit/test_study_page.py::test_no_page_but_the_login_answers_without_a_session",
        symptom="^E +(assert |AssertionError|AttributeError)",
    ),
]
