"""What a consortium on this machine refuses before it starts anything."""

import pandas as pd
import pytest

from mpc_service.client import Client
from mpc_service.common import enrolment
from mpc_service.common.home import Home
from mpc_service.contract.errors import InputError


def test_a_home_in_which_a_node_runs_is_refused(tmp_path):
    north = Home(tmp_path / "north")
    enrolment.initialise(north, "north", "party", "127.0.0.1:7000")
    card = north.card()
    tables = dict.fromkeys(["north", "south"], pd.DataFrame({"a": [1, 2]}))
    with north.lock(), pytest.raises(InputError, match="is in use"), Client.local(tables, home=tmp_path):
        pass
    assert north.card() == card
    assert list(tmp_path.iterdir()) == [north.path]
