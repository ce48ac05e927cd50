"""The owner's page without a server or a browser."""

import re
from unittest import mock

from fastapi.testclient import TestClient
from markupsafe import Markup

from mpc_service.common.clock import SYSTEM_CLOCK
from parties.page import accounts
from parties.page.server import make_page_app

PASSWORD = "a long enough password"


def cheap_hashes():
    """Within this context a password costs a thousandth of its time. The context's value records the calls."""
    scrypt = accounts.hashlib.scrypt
    return mock.patch.object(
        accounts.hashlib, "scrypt", side_effect=lambda password, salt, **_: scrypt(password, salt=salt, n=2, r=1, p=1)
    )


def page_of(home, clock=SYSTEM_CLOCK):
    return TestClient(make_page_app(home, mock.Mock(), clock), base_url="http://127.0.0.1")


def log_in(http, account, password=PASSWORD):
    return http.post("/pages/login", data={"account": account, "secret": password})


def session(http, account, password=PASSWORD):
    """The headers of a new session."""
    return {"Authorization": f"Bearer {log_in(http, account, password).json()['token']}"}


def text_of(response):
    """What a reader sees of a page, on one line."""
    assert response.status_code == 200, response.text
    return Markup(re.sub(r"</(td|th|li|dt|dd)>|<br>", " ", response.text)).striptags()
