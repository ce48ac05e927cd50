"""What `serve --ray` refuses before it contacts any cluster."""

import os
import sys

import pytest
from support.cluster import enrol_with_data
from support.deployment import TABLE
from typer.testing import CliRunner

from mpc_service.contract.errors import InputError
from parties.cli.node import app
from parties.workers import on_ray


@pytest.mark.parametrize(
    ("options", "message"),
    [(["--ray=127.0.0.1:6379"], "Give --workers 2 or more"), (["--ray=local", "--workers=2"], "HOST:PORT")],
)
def test_options_that_cannot_work(tmp_path, monkeypatch, options, message):
    monkeypatch.setattr("parties.cli.node.start_logging", lambda: None)
    north = enrol_with_data(tmp_path, TABLE, TABLE)[0]
    with pytest.raises(InputError, match=message):
        CliRunner().invoke(app, ["serve", f"--home={north.path}", *options], catch_exceptions=False)


def test_there_is_no_mode_without_tls(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.delenv("RAY_USE_TLS", raising=False)
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(InputError, match="needs a cluster that uses TLS"):
        on_ray.connect("127.0.0.1:6379", "north")
    monkeypatch.setenv("RAY_USE_TLS", "1")
    with pytest.raises(InputError, match=r"mpc-service\[ray\]"):
        on_ray.connect("127.0.0.1:6379", "north")


@pytest.mark.parametrize(("other", "message"), [("south", "of another member"), (None, "--labels=mpc-party=north")])
def test_every_host_must_be_the_members_own(other, message):
    on_ray.check_labels(["north", "north"], "north")
    with pytest.raises(InputError, match=message):
        on_ray.check_labels(["north", other], "north")
