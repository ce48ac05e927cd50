"""What each role receives where an owner deals. Each check is also shown to fail once its protection is left out.

site0 and site1 hold the shares, site2 deals, and site3 only gives input.
"""

import contextlib
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support.cluster import recording
from support.oracles import job, private, statistics
from support.people import ONE_COLUMN, identifiers
from support.sweeps import slow_except
from support.traffic import FEATURES, JOBS, ROWS, constant, record, record_plan, repeated_words, uneven_kinds

from mpc_service.contract.plan.topology import Topology
from parties.engine import anchored_linkage, inputs, matcher
from parties.engine.aggregation import SecureSum
from parties.engine.anchored_linkage import AnchoredLinkage
from parties.engine.arithmetic import open_masked
from parties.engine.deliveries import Deliveries, Item
from parties.engine.owned_rows import OwnedRows
from parties.engine.permutation import Factor
from parties.engine.private import Private
from parties.engine.session import Session
from parties.engine.shared import Shared
from parties.engine.tags import Identifiers

# What has a structure, and follows from the plan or is signed. Permutations are checked by their own tests.
STRUCTURED = ("wanted", "receipt", "permutation", "hand")
# All that a dealing owner may receive: keys, the list of inputs, and what the job discloses to every owner in the core.
FOR_THE_DEALER = {"key", "seed", "wanted", "stop", "limits", "faults", "commitment"}


@pytest.fixture
def cluster(clusters):
    return clusters(4, dealer="site2")


def masked_part(view):
    return [(kind, data) for kind, data in view if not kind.startswith(STRUCTURED)]


def tags_of(node):
    return {tag for _, tag, data in node["received"] if data}


def varied_tables():
    random = np.random.default_rng(0)
    gappy = pd.DataFrame({"a": random.random(ROWS), "b": [np.nan, 2e6] * (ROWS // 2), "y": [0, 1, None] * (ROWS // 3)})
    return [constant(0), constant(1e6, label=1), gappy.assign(g=random.integers(9, size=ROWS))[:-7]]


@pytest.mark.parametrize("kind", slow_except(["logistic", "network", "grouped"], "logistic"))
def test_each_role_sees_the_same_whatever_the_data_of_the_others(cluster, kind):
    fixed_parts = []
    for table in varied_tables():
        _, (*holders, dealer, giver) = record(cluster, kind, [table] * 4)
        for holder in holders:
            assert uneven_kinds(masked_part(holder["view"])) == []
            assert repeated_words(holder["view"]) == 0
        assert tags_of(dealer) <= FOR_THE_DEALER
        assert tags_of(giver) == {"wanted"}
        sizes = [[(name, len(data)) for name, data in node["view"]] for node in [*holders, dealer]]
        fixed_parts.append((sizes, giver["view"]))
    assert fixed_parts[0] == fixed_parts[1] == fixed_parts[2]


def without_givers_masks():
    drawn = Deliveries.mask_parts
    return mock.patch.object(Deliveries, "mask_parts", lambda *given: [part * 0 for part in drawn(*given)])


def without_dealers_masks():
    def in_the_clear(session, private, run):
        words = session.pass_on("own rows", lambda: -private.own(run), inputs._shape(private, run), 2, [1])
        return np.array(words)

    return mock.patch.object(inputs, "_dealt_negative", in_the_clear)


@pytest.mark.parametrize(
    ("fault", "kind"),
    slow_except(
        [(without_givers_masks, "rows from 3"), (without_dealers_masks, "own rows from 2")],
        (without_givers_masks, "rows from 3"),
    ),
)
def test_a_missing_mask_shows_at_a_holder(cluster, fault, kind):
    nodes = record_plan(cluster, cluster.plan(JOBS["logistic"], [constant(0)] * 4), fault)
    assert kind in uneven_kinds(masked_part(nodes[1]["view"]))


@pytest.mark.parametrize("has_mask", [True, False])
def test_the_weighted_share_that_a_holder_passes_on_does_not_complete_the_others(clusters, has_mask):
    """The second holder knows the public weights and its own share of the dealer's rows, and adds what it is sent."""
    rows = np.arange(24).reshape(8, 3)

    def program(session):
        owned = OwnedRows(session, Private("rows", (0, 0, 8), (3,), rows.__getitem__))
        weights = Shared(session, np.ones((8, 1), np.int64))
        (opening,) = open_masked(weights)
        no_mask = mock.patch.object(Session, "mask", lambda session, shape: session.streams[0].draw(shape) * 0)
        with recording() as received, contextlib.nullcontext() if has_mask else no_mask:
            owned.doubled_grams(weights)
        if session.rank != 1:
            return None
        (passed,) = (np.frombuffer(data, np.int64).reshape(8, 3) for _, tag, data in received if tag == "weighted")
        (piece,) = owned._pieces()
        return bool((passed + opening.masked * piece.known.share == opening.masked * rows).all())

    assert clusters(3, dealer="site2").in_session(program)[1] != has_mask


def test_a_masked_value_that_reaches_the_dealer_shows(cluster):
    def to_the_whole_core():
        return mock.patch.object(Item, "recipients", lambda *_: [0, 1, 2])

    nodes = record_plan(cluster, cluster.plan(JOBS["logistic"], [constant(0)] * 4), to_the_whole_core)
    assert tags_of(nodes[2]) - FOR_THE_DEALER == {"rows"}


@pytest.mark.slow
@pytest.mark.parametrize("is_sabotaged", [False, True])
def test_the_order_that_an_input_only_owner_sends_says_nothing_of_its_groups(cluster, is_sabotaged):
    """A holder knows the remainder and one factor. An order that sorted the rows by group would mostly rise."""
    plan = cluster.plan(JOBS["grouped"], [constant(0).assign(g=np.arange(ROWS) % 3)] * 4)
    identities = [mock.Mock(permutation=np.arange)] * 2
    streams = Deliveries.streams

    def faulty(deliveries, rank, item):
        return identities if item.kind == "permutation" and is_sabotaged else streams(deliveries, rank, item)

    holder = record_plan(cluster, plan, lambda: mock.patch.object(Deliveries, "streams", faulty))[0]
    orders = [np.frombuffer(data, np.int64) for _, tag, data in holder["received"] if tag == "permutation"]
    assert [sorted(order) for order in orders] == [list(range(ROWS))] * 2
    assert (np.mean(np.diff(orders) > 0) > 0.7) == is_sabotaged


def link_many_times(cluster, planted):
    """In each of 200 linkages only the first of each owner's four slots matches. Give what each node then knows."""

    def program(session):
        ids = identifiers(["common", *(f"{session.rank} {row}" for row in range(3))])
        tags, places_of = Identifiers.tags, matcher.places_of
        known = {"own tags": set(), "compared tags": set(), "slots": []}

        def noting_own(*given):
            made = tags(*given)
            known["own tags"] |= set(map(bytes, made))
            return made

        def noting_compared(*tables):
            known["compared tags"] |= {bytes(tag) for table in tables for tag in table}
            return places_of(*tables)

        with (
            planted(),
            mock.patch.object(Identifiers, "tags", noting_own),
            mock.patch.object(matcher, "places_of", noting_compared),
        ):
            for attempt in range(200):
                linkage = AnchoredLinkage(session, ids, ONE_COLUMN, [4] * 3, f"{session.rank} {attempt}".encode())
                assert linkage.matches == 1
                if session.is_party:  # Its best guess at the anchor's slot, from the place that was opened.
                    known["slots"].append(int(linkage._shuffle._factors[session.rank].order[linkage._places[0]]))
        return known

    return cluster.in_session(program)


def dealer_matches_all():
    return mock.patch.object(Topology, "matcher_of", lambda topology, *_: topology.dealer)


def without_shuffle():
    def identity(session, rank, count, seed):
        return Factor(session, rank, np.arange(count))

    return mock.patch.object(anchored_linkage, "_lasting_factor", identity)


@pytest.mark.parametrize(
    ("planted", "sees_own_tags", "guesses_slots"),
    [(contextlib.nullcontext, False, False), (dealer_matches_all, True, False), (without_shuffle, False, True)],
)
def test_no_owner_learns_which_of_its_rows_were_linked(clusters, planted, sees_own_tags, guesses_slots):
    nodes = link_many_times(clusters(3, dealer="site2"), planted)
    *holders, dealer = nodes
    assert dealer["own tags"] and dealer["compared tags"]
    assert [bool(node["own tags"] & node["compared tags"]) for node in nodes] == [False, False, sees_own_tags]
    chances = [stats.chisquare(np.bincount(holder["slots"], minlength=4)).pvalue for holder in holders]
    assert (min(chances) < 1e-9) == guesses_slots


@pytest.mark.slow
def test_a_dealing_owner_receives_the_same_whichever_of_its_rows_were_linked(clusters):
    cluster = clusters(3, dealer="site2")
    everyone = pd.DataFrame({"id": range(600)})
    spec = job("linear", {"column": "y", **FEATURES["b"]}, features=FEATURES, split="columns", id="id")
    views = []
    for linked in (everyone[:300], everyone[300:]):
        plan = cluster.plan(spec, [linked.assign(a=1), linked.assign(y=1), everyone.assign(b=1)])
        dealer = record_plan(cluster, plan)[2]
        assert tags_of(dealer) <= FOR_THE_DEALER | {"ids", "shuffle key", "matches"}
        assert uneven_kinds([(kind, data) for kind, data in dealer["view"] if kind.startswith("ids")]) == []
        is_random = ("ids", "shuffle key", "key", "commitment")
        views.append([(kind, len(data) if kind.startswith(is_random) else data) for kind, data in dealer["view"]])
    assert views[0] == views[1]


BINNED = FEATURES["a"] | {"bins": list(range(5000, 1_000_000, 5000))}
HISTOGRAM = statistics({"a": {"kind": "histogram", "column": "a"}}, features={"a": BINNED})
SUMS = {"federated": private(JOBS["network"]), "statistics": private(HISTOGRAM)}


@pytest.mark.parametrize(
    ("kind", "parties", "has_masks"),
    slow_except(
        [
            (kind, parties, has_masks)
            for kind, parties in [("federated", 2), ("federated", 4), ("statistics", 4)]
            for has_masks in (True, False)
        ],
        ("federated", 4, True),
        ("federated", 4, False),
    ),
)
def test_a_secure_sum_hides_each_owners_words_without_a_dealer(clusters, kind, parties, has_masks):
    """Without the pairwise masks, a summand is a small number, whose high bytes are all alike."""
    cluster = clusters(parties, dealer=None, holders=["site0", "site1"])
    plan = cluster.plan(SUMS[kind], [constant(3, label=1)] * parties)
    unmasked = mock.patch.object(SecureSum, "_masked", lambda _, own: np.array(own))
    leader, *_ = record_plan(cluster, plan, contextlib.nullcontext if has_masks else lambda: unmasked)
    sent = [(name, data) for name, data in leader["view"] if name.startswith(("summand", "noisy"))]
    assert bool(uneven_kinds(sent)) != has_masks
    assert {name[-1] for name, _ in sent} >= set(map(str, range(2, parties)))
