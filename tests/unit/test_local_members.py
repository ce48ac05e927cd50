"""What a consortium on this machine refuses or sets up before it starts anything."""

import pandas as pd
import pytest

from mpc_service.client import Client
from mpc_service.client.local_members import LocalMembers
from mpc_service.common import enrolment
from mpc_service.common.home import Home
from mpc_service.contract.errors import InputError
from mpc_service.contract.members.identity import Identity
from parties.node.policy import read_policy


def test_a_home_in_which_a_node_runs_is_refused(tmp_path):
    north = Home(tmp_path / "north")
    enrolment.initialise(north, "north", "party", "127.0.0.1:7000")
    card = north.card()
    tables = dict.fromkeys(["north", "south"], pd.DataFrame({"a": [1, 2]}))
    with north.lock(), pytest.raises(InputError, match="is in use"), Client.local(tables, home=tmp_path):
        pass
    assert north.card() == card
    assert list(tmp_path.iterdir()) == [north.path]


def test_the_dealer_must_be_a_party_or_none(tmp_path):
    with pytest.raises(InputError, match="Choose from north, south, or none"):
        LocalMembers(dict.fromkeys(["north", "south"], tmp_path), "data", dealer="west")


@pytest.mark.parametrize(("parties", "computing"), [("abcdefgh", "abcdefgh"), ("abcdefghi", "abd")])
def test_with_a_dealer_only_the_default_core_of_many_parties_computes(tmp_path, parties, computing):
    members = LocalMembers(dict.fromkeys(parties, tmp_path), "data", dealer="d")
    members.home = tmp_path
    with members._cleanup:
        members._enrol()
    roster = Home(tmp_path / "h").roster()
    roster.check_complete()
    assert ([member.name for member in roster.computing], roster.default_dealer) == (list(computing), "d")
    assert not roster.having("dealer")
    policy = read_policy(Home(tmp_path / "h"))
    assert (policy.dealers, policy.holders, policy.disclosure) == (["any"], ["any"], "warn")


@pytest.mark.parametrize(("dealer", "accepted"), [(None, None), ("none", ["any"])])
def test_a_folder_of_an_earlier_release_accepts_other_roles_only_with_a_chosen_dealer(tmp_path, dealer, accepted):
    Home(tmp_path / "old").save_identity(Identity.create("old", "party", "127.0.0.1:7000"))
    members = LocalMembers(dict.fromkeys(["old", "new"], tmp_path), "data", dealer=dealer)
    members.home = tmp_path
    with members._cleanup:
        members._enrol()
    assert [read_policy(Home(tmp_path / name)).holders for name in ("old", "new")] == [accepted, ["any"]]
