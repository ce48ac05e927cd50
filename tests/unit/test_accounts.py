"""The named accounts of the owner's page: their commands, their sessions, and what the log says of them."""

import hashlib
import json

import pandas as pd
import pytest
from support.cluster import enrol_with_data, plan_of
from support.oracles import statistics
from support.owner_page import PASSWORD, cheap_hashes, log_in, page_of, session
from support.owners import ask
from typer.testing import CliRunner

from mpc_service.contract.errors import InputError
from parties.cli.node import app
from parties.node import log
from parties.node.vault import Vault


@pytest.fixture
def home(tmp_path):
    table = pd.DataFrame({"age": range(20, 80)})
    north = enrol_with_data(tmp_path, table, table)[0]
    north.write("policy.yaml", b"auto_approve: none")
    return north


@pytest.fixture
def hashes():
    with cheap_hashes() as calls:
        yield calls


def run(home, *arguments, password=PASSWORD):
    typed = f"{password}\n{password}\n"
    return CliRunner().invoke(app, [*arguments, f"--home={home.path}"], input=typed, catch_exceptions=False).stdout


def logged(home, *events):
    return [entry.details for entry in log.verified(log.lines(home), home.card()) if entry.event in events]


def test_each_answer_is_logged_under_the_account_that_gave_it(home, hashes):
    run(home, "accounts", "add", "Ana")
    generated = run(home, "accounts", "add", "ben", "--generate").strip()
    assert run(home, "accounts", "list").split() == ["ana", "ben"]
    catalogues = dict.fromkeys(["north", "south"], Vault(home).catalogue())
    ask(home, plan_of(statistics({"age": {"kind": "mean", "column": "age"}}), catalogues))

    http = page_of(home)
    ana = session(http, " ANA ")
    ben = session(http, "ben", generated)
    http.post("/pages/requests/job-test/approve", headers=ana, data={"account": "ben", "by": "ben"})
    http.post("/pages/requests/job-test/reject", headers=ben, data={"reason": "No."})
    assert [entry["by"] for entry in logged(home, "approved", "rejected")] == [
        "the account ana, on the node's page",
        "the account ben, on the node's page",
    ]
    stored = b"".join(path.read_bytes() for path in home.path.iterdir() if path.is_file())
    assert PASSWORD.encode() not in stored and generated.encode() not in stored


def test_a_removal_or_a_new_password_ends_that_account_s_sessions_alone(home, hashes):
    for name in ("ana", "ben", "cem"):
        run(home, "accounts", "add", name)
    http = page_of(home)
    sessions = [session(http, name) for name in ("ana", "ben", "cem")]

    def statuses():
        return [http.get("/pages/", headers=headers).status_code for headers in sessions]

    assert statuses() == [200, 200, 200]
    run(home, "accounts", "password", "ana")  # Even the same password again.
    run(home, "accounts", "remove", "ben")
    assert statuses() == [401, 401, 200]
    assert log_in(http, "ben").status_code == 401
    run(home, "accounts", "add", "ben")
    assert statuses() == [401, 401, 200]
    changes = [(entry["account"], entry["change"]) for entry in logged(home, "account")]
    assert changes[3:] == [("ana", "new password"), ("ben", "removed"), ("ben", "added")]


def test_a_wrong_name_is_not_told_from_a_wrong_password(home, hashes):
    run(home, "accounts", "add", "ana")
    http = page_of(home)
    hashes.reset_mock()
    tries = [("ana", "wrong"), ("ben", PASSWORD), ("", PASSWORD), ("<b>\0", ""), ("ben", "")]
    answers = [log_in(http, name, password) for name, password in tries]
    assert len({(answer.status_code, answer.text) for answer in answers}) == 1 and answers[0].status_code == 401
    assert hashes.call_count == len(tries)  # So each takes as long.
    assert log_in(http, "ana").status_code == 429


def test_a_single_password_of_format_1_is_the_account_owner(home):
    hashed = hashlib.scrypt(PASSWORD.encode(), salt=b"00ff", n=2**15, r=8, p=3, maxmem=1 << 26).hex()
    home.write("password.json", json.dumps({"format": 1, "salt": "00ff", "hash": hashed}).encode())
    http = page_of(home)
    owner = session(http, "")
    with cheap_hashes():
        run(home, "accounts", "add", "ana")
        assert json.loads((home.path / "password.json").read_text())["format"] == 2
        assert http.get("/pages/", headers=owner).status_code == 200
        run(home, "password", password="another long password")
        assert http.get("/pages/", headers=owner).status_code == 401
        tries = [("", PASSWORD), ("", "another long password"), ("ana", PASSWORD)]
        assert [log_in(http, name, password).status_code for name, password in tries] == [401, 200, 200]


def test_wrong_commands_name_the_fix_and_change_nothing(home, hashes):
    with pytest.raises(InputError, match="accounts add NAME"):
        page_of(home)
    run(home, "accounts", "add", "ana")
    for arguments, password, fix in [
        (["add", "ANA"], PASSWORD, "accounts password ana"),
        (["add", "ana, on the node's page"], PASSWORD, "like ana.lopez"),
        (["add", "ben"], "short", "10 to 1,000 characters"),
        (["password", "ben"], PASSWORD, "accounts list"),
        (["remove", "ben"], PASSWORD, "accounts list"),
    ]:
        with pytest.raises(InputError, match=fix):
            run(home, "accounts", *arguments, password=password)
    assert run(home, "accounts", "list").split() == ["ana"] and len(logged(home, "account")) == 1
    home.write("password.json", b'{"format": 3}')
    with pytest.raises(InputError, match="damaged, or is of a later release"):
        run(home, "accounts", "list")
