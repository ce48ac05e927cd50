"""A study on the owner's page, without a browser: its one request, its allowance and its record."""

from datetime import UTC, datetime, timedelta

import pytest
from support.owner_page import PASSWORD, cheap_hashes, page_of, session, text_of
from support.study_requests import KEY, asked, enrolled, logged, mean_of, plans_of, send, signers, states

from parties.node.studies import Studies
from parties.page.accounts import Accounts

MARKUP = '"><marquee>A & B'
ANALYSES = {"ages": mean_of("age"), "pay": mean_of("pay")}
BEA = "the account bea, on the node's page"


@pytest.fixture
def home(tmp_path):
    north = enrolled(tmp_path)["north"]
    north.write("policy.yaml", f"disclosure: enforce\n{signers(ana=KEY)}".encode())
    return north


@pytest.fixture
def http(home):
    with cheap_hashes():
        Accounts(home).add("bea", PASSWORD, "its operator")
        page = page_of(home)
        page.headers.update(session(page, "bea"))
    return page


def test_a_study_is_one_request_that_is_answered_once_it_is_whole(home, http):
    first, second = plans_of(home, ANALYSES, title=MARKUP, purpose=MARKUP).values()
    path = f"/pages/studies/{send(home, first).id}"
    assert "arriving" in text_of(http.get(path)) and "/approve" not in http.get(path).text
    assert http.post(f"{path}/approve").status_code == 409

    study = send(home, second)
    listed = http.get("/pages/")
    assert listed.text.count("href=") == 1 and f"{MARKUP} A study: ages, pay pending" in text_of(listed)
    assert http.get(path).text.count("/approve") == 1 and "signed with one of the `signers`" in text_of(http.get(path))
    assert "/approve" not in http.get(f"/pages/requests/{first.id}").text
    assert http.post(f"/pages/requests/{first.id}/approve").status_code == 409

    http.post(f"/pages/requests/{second.id}/reject", data={"reason": MARKUP})
    http.post(f"{path}/approve")
    assert states(home, study) == {"ages": "approved", "pay": "rejected"}
    record = text_of(http.get(f"/pages/records/{study.id}"))
    assert f"approved by {BEA}: ages" in record and f"rejected by {BEA}: pay" in record
    assert http.get(f"/pages/results/{first.id}").status_code == 404
    for page in ("/pages/", path, f"/pages/requests/{first.id}", f"/pages/records/{study.id}"):
        assert MARKUP in text_of(shown := http.get(page)) and "<marquee>" not in shown.text


def test_an_allowance_is_given_with_the_approval_and_withdrawn_under_the_account(home, http):
    study = asked(home, ANALYSES, KEY)
    path = f"/pages/studies/{study.id}"
    until = str(datetime.now(UTC).date() + timedelta(days=30))
    for wrong in ({"allow": "3"}, {"allow": "many", "until": until}, {"allow": "3", "until": "2001-01-01"}):
        assert http.post(f"{path}/approve", data=wrong).status_code == 409
    assert set(states(home, study).values()) == {"pending"}

    http.post(f"{path}/approve", data={"allow": "3", "until": until})
    assert f"ana may add up to 3 analyses on the approved columns until {until}" in text_of(http.get(path))
    assert {entry["by"] for entry in logged(home, "approved")} == {BEA}
    http.post(f"{path}/withdraw")
    allowance = Studies(home).find(study.id).allowance
    assert (allowance.granted_by, allowance.withdrawn_by) == (BEA, BEA) and "/withdraw" not in http.get(path).text


def test_no_page_but_the_login_answers_without_a_session(http):
    del http.headers["Authorization"]
    routes = http.app.openapi()["paths"]
    assert "/pages/records/{name}" in routes
    for path in routes.keys() - {"/pages/login", "/pages/logout"}:
        for method in routes[path]:
            assert http.request(method, path.format(job="a", study_id="a", name="a")).status_code == 401, path
