"""An owner's answers to the requests that a job makes of it."""

import contextlib
import json
import pickle
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
from support import answering
from support.cluster import enrol, offer, plan_of, saved
from support.varied_jobs import JOBS, tables_for

from mpc_service.common.home import Home
from mpc_service.contract.errors import DataError, JobError, ServiceError
from mpc_service.contract.models.cards import count_of
from mpc_service.contract.plan.topology import Roles
from parties.engine.cost_model import CountingSession
from parties.learning.inputs import Inputs
from parties.learning.local import counts, faults, site
from parties.learning.local.faults import AbsentOwnerError
from parties.learning.local.site import Site
from parties.learning.owners import Asked, Owners
from parties.learning.program import NodeInputs, compute
from parties.learning.progress import JobProgress
from parties.node.vault import Vault
from parties.tensor import computing
from parties.workers.hosts import WorkerLostError

NAMES = ["north", "south", "west"]
OUTSIDERS = Roles(dealer="dealer", holders=["first", "second"])


@pytest.fixture(scope="module")
def planned(tmp_path_factory):
    """Gives north's folder and the plan of a job in which every owner only gives input."""
    homes = {}
    with contextlib.ExitStack() as stack:
        for split in ("groups", "linked"):
            homes[split] = enrol(tmp_path_factory.mktemp(split), stack, dict.fromkeys(NAMES, "party"))
            for home, table in zip(homes[split], tables_for(split), strict=True):
                offer(home, "data", saved(home, table)[0], separator=",")

    def plan(name):
        own = homes.get(name, homes["groups"])
        made = plan_of(JOBS[name], {home.path.name: Vault(home).catalogue() for home in own})
        return own[0].path, made.model_copy(update={"roles": OUTSIDERS})

    return plan


def counted(plan, stops=False):
    with computing(session := CountingSession(plan.topology, stops=stops)):
        compute(plan, NodeInputs(), JobProgress(), contextlib.nullcontext())
    return session


def wanted_of_north(plan):
    """The name and the rows of each array that a dry run lists."""
    items = counted(plan).wanted[plan.topology.rank_of("north")]
    return [(item.name, item.shape[0]) for item in items if item.kind != "tags"]


@pytest.mark.slow
def test_an_owner_without_torch_gives_the_same_words_in_any_order(planned, tmp_path):
    folder, linked = planned("linked")
    catalogues = {name: Vault(Home(folder.with_name(name))).catalogue() for name in NAMES}
    released = linked.model.card.published(bytes(8 * count_of(linked.model.shape.values)))
    serving = {"task": "serve", "model": {"id": released.id}, "data": {"match": "approximate", "parties": NAMES[:2]}}
    lookups = plan_of(serving, catalogues, source=released).model_copy(update={"roles": OUTSIDERS})
    plans = [*map(planned, JOBS), (folder, lookups)]
    jobs = [(folder, plan.model_dump_json(), wanted_of_north(plan)) for folder, plan in plans]
    (tmp_path / "jobs").write_bytes(pickle.dumps(jobs))
    subprocess.run([sys.executable, answering.__file__, tmp_path / "jobs", tmp_path / "words"], check=True)

    for job, apart in zip(jobs, pickle.loads((tmp_path / "words").read_bytes()), strict=True):
        for name, words in answering.answers(*job, piecemeal=False).items():
            np.testing.assert_array_equal(apart[name], words, err_msg=name)
    requests = [json.loads(name) for _, _, wanted in jobs for name, _ in wanted]
    asked = {call["function"] for request in requests for call in [request["call"], *request["path"]]}
    listed = {*site.ARRAYS, *site.SLOTS, *site.DERIVATIONS}
    only_of_holders = {"encoded_inputs", "weight_and_label"}
    assert listed - asked - only_of_holders == {"contributed_shares", "upload_states", "model_words", "unlisted"}


def test_the_rounds_of_a_regression_do_not_grow_with_the_owners(planned):
    _, plan = planned("logistic")
    plans = [plan.model_copy(update={"rows": {f"site{n}": 1000 // count for n in range(count)}}) for count in (5, 50)]
    few, many = (counted(sized, stops=True).rounds for sized in plans)
    assert few == many


def test_an_owner_in_the_core_without_its_site_gives_no_zeros(planned):
    _, plan = planned("folds")
    plan = plan.model_copy(update={"roles": None})
    with (
        computing(CountingSession(plan.topology)),
        mock.patch("parties.tensor.is_dry_run", lambda: False),
        pytest.raises(JobError),
    ):
        Owners(plan).summed(Asked(counts.tallies, (3,), 0))


@pytest.mark.parametrize(
    "change",
    [
        {"call": {"function": "eval"}},
        {"call": {"function": "fault_at"}},
        {"path": [{"function": "tallies"}]},
        {"shape": [4]},
        {"precision": "many"},
    ],
    ids=str,
)
def test_a_request_that_is_not_listed_is_refused(planned, change):
    owner = Site("north", planned("folds")[1], Inputs(tallies=np.array([5, 6, 7])))
    request = {"path": [], "call": {"function": "tallies"}, "shape": [3], "precision": 0}
    assert owner.answer(json.dumps(request))(slice(0, 1)).tolist() == [[5, 6, 7]]
    with pytest.raises(ServiceError, match="must run one release"):
        owner.answer(json.dumps(request | change))(slice(0, 1))


def test_the_core_raises_the_public_text_of_an_absent_owners_fault(planned):
    _, plan = planned("folds")
    fault = DataError("'größe' has values that are no numbers", private="row 7 has 'tall'")
    sites = [Site(name, plan, Inputs(fault=fault if name == "south" else None)) for name in NAMES]

    def opened(*_):
        (item,) = session.wanted[plan.topology.rank_of("south")]
        words = np.concatenate([owner.answer(item.name)(slice(0, 1)) for owner in sites])
        assert words.shape == (3, faults.TEXT_WORDS)
        return words

    with (
        computing(session := CountingSession(plan.topology)),
        mock.patch("parties.tensor.opened_to_core", opened),
        pytest.raises(AbsentOwnerError) as raised,
    ):
        Owners(plan).raise_faults("rows")
    assert raised.value.messages == {"south": "'größe' has values that are no numbers"}


def test_an_absent_owner_defers_only_errors_that_would_come_again(planned):
    _, plan = planned("groups")
    name, rows = next((name, rows) for name, rows in wanted_of_north(plan) if "order_by_group" in name)
    site = Site("north", plan, Inputs(), defers_errors=True)
    with mock.patch.object(Site, "holding", side_effect=[MemoryError, WorkerLostError("died"), KeyError, ValueError]):
        for passing in (MemoryError, WorkerLostError):
            with pytest.raises(passing):
                site.answer(name)(slice(0, rows))
        for _ in range(2):
            assert site.answer(name)(slice(0, rows)).tolist() == list(range(rows))
    assert list(map(type, site.deferred_errors)) == [KeyError]
