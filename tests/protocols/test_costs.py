"""Each protocol's stated cost against the frames that arrive, and the cost of whole steps and jobs.

The docstring of `parties.engine` defines the notation. A new statement needs an entry in `uses` below.
"""

import contextlib
import functools
import math
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable
from fractions import Fraction
from functools import partial
from typing import NamedTuple
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from ruamel.yaml import YAML
from support.cluster import mesh_of
from support.oracles import deal, job, private
from support.people import ONE_COLUMN, identifiers
from support.sweeps import slow_except

from mpc_service.contract.privacy.accounting import Release
from parties.engine import (
    approximate,
    approximate_tanh,
    arithmetic,
    bits,
    bounding,
    comparison,
    concurrency,
    fixed,
    functions,
    inputs,
    inverse,
    keys,
    logistic,
    lookup,
    ordering,
    permutation,
    ring32,
    search,
    series,
    tournament,
    widening,
)
from parties.engine.aggregation import SecureSum
from parties.engine.alignment import Alignment
from parties.engine.anchored_linkage import AnchoredLinkage
from parties.engine.bilinear import ELEMENTWISE, MATMUL
from parties.engine.deliveries import Deliveries, Item, wanted_for
from parties.engine.fixed import Fixed
from parties.engine.functions import SERIES, RangeReduction
from parties.engine.giving import give
from parties.engine.linkage import Linkage
from parties.engine.links import receive_array
from parties.engine.owned_rows import OwnedRows
from parties.engine.permutation import Factor, PrivatePermutation, Shuffle
from parties.engine.private import Private
from parties.engine.session import Session
from parties.engine.shared import Opening, Shared
from parties.engine.sorting import Key, SecretOrder
from parties.engine.storage import InputRows, MaskedRows
from parties.node.dry_run import dry_run
from parties.privacy import aggregated_mechanism, clipping, shared_clipping
from parties.privacy.aggregated_mechanism import AggregatedMechanism
from parties.privacy.mechanism import Mechanism
from parties.privacy.noise import NoiseSource
from parties.tensor import SecretTensor, computing
from parties.transport.streams import FRAME_BYTES, Inbox, unpack
from protocols import discovery

# The numbers of parties and of elements at which every statement is checked.
SETTINGS = [(2, 48), (3, 48), (3, 80)]
OWNER = 0  # The rank of the party that owns an input or a permutation.
DEALING = "with a dealing owner"
INPUT_ONLY = "with an input-only owner"
BACKWARD = "of the backward function"


class Cost(NamedTuple):
    rounds: int
    opened: int = 0
    dealt: int = 0
    from_owner: int = 0
    to_dealer: int = 0
    from_dealer: int = 0
    total: int | None = None


class Use(NamedTuple):
    """One call that exercises a statement, and the values of the names in its formula."""

    statement: tuple[str, str]
    call: Callable[[], object]
    names: dict[str, int]


def use(protocol, *arguments, qualifier="", call=None, **names):
    """The protocol on these arguments, unless another `call` is given."""
    return Use((discovery.name_of(protocol), qualifier), call or partial(protocol, *arguments), names)


def zeros(*shape):
    return np.zeros(shape, np.int64)


def fresh(session, *shape):
    return Shared(session, zeros(*shape))


def opened(value):
    arithmetic.open_masked(value)
    return value


def of_each(session, rows, *row_shape, only=None):
    """An array of zeros of which each owner, or `only` one, has that many rows."""
    counts = tuple(rows if only in (None, owner) else 0 for owner in range(len(session.topology.owners)))
    return Private("zeros", counts, row_shape, zeros(rows, *row_shape).__getitem__)


def real(session, *shape, scale=20, precision=20):
    return Fixed(fresh(session, *shape), scale, precision)


def session_uses(session, n):
    everyone = range(session.parties)
    shapes = [(n,)] * session.parties

    def at_parties(call):
        return (lambda: None) if session.is_dealer else call

    yield use(Session.__init__, call=lambda: start_again(session))
    yield use(Session.mask, session, (n,))
    yield use(Session.deal, session, partial(zeros, n), (n,))
    yield use(Session.open, call=at_parties(lambda: session.open("test", [zeros(n)])))
    yield use(Session.announce, call=at_parties(lambda: session.announce("test", zeros(n), shapes, everyone)))
    senders = everyone[1:]
    yield use(
        Session.hand_over,
        call=at_parties(lambda: session.hand_over("test", zeros(n), senders, 0)),
        senders=len(senders),
    )
    yield use(Session.pass_on, session, "test", partial(zeros, n), (n,), 0, everyone, recipients=session.parties - 1)
    yield use(Session.open_to_core, session, "test", zeros(n))
    yield use(Session.end_round, session)
    yield use(receive_array, call=partial(session.pass_on, "test", partial(zeros, n), (n,), 0, [1]))
    yield use(keys.agree_on_keys, session.mesh, False)
    yield use(SecureSum.shared, SecureSum(session), zeros(n))
    yield use(SecureSum.opened, SecureSum(session), zeros(n))
    yield use(SecureSum.wait_for_all, SecureSum(session))
    yield use(Session.publish_bit, session, "test", zeros(1))
    yield use(Session.send_to_dealer, session, "test", zeros(n), shapes)
    yield use(Session.reveal_from_dealer, session, partial(zeros, n), (n,), [0], recipients=1)
    yield use(Session.reveal_from_dealer, session, partial(zeros, n), (n,), everyone, recipients=session.parties)


def start_again(session):
    """Start a second session on the same links, and count its rounds with those of the first."""
    session.rounds += Session(session.mesh).rounds


def ring_uses(session, n):
    new = partial(fresh, session)
    half_open = Shared(session, zeros(n), Opening(zeros(n), zeros(n), 44))
    exp = SERIES["exp"][0]

    yield use(inputs.share_rows, session, of_each(session, n))
    yield use(inputs.delivered, session, of_each(session, n))
    yield use(inputs.share_known, session, OWNER, zeros(n))
    yield use(inputs.share_sum, session, of_each(session, 1, n))
    yield use(arithmetic.open_masked, new(n), is_half_open=False)
    yield use(arithmetic.open_masked, half_open, is_half_open=True)
    yield use(arithmetic.multiply, new(n), new(n), ELEMENTWISE, n_left=n, n_right=n)
    yield use(arithmetic.multiply, new(n // 8, 5), new(5, 8), MATMUL, n_left=n // 8 * 5, n_right=40)
    for k in (20, 32, 40):
        yield use(arithmetic.truncate, (new(n), k), k=k)
    for thresholds in (1, 3):
        yield use(comparison.below, new(n), zeros(thresholds), 44, thresholds=thresholds)
    yield use(comparison.below_as_xor_shares, new(n), zeros(3), 44, thresholds=3)
    yield use(comparison.from_xor_shares, session, np.zeros(n // 8, np.uint8), (n,), np.int64)
    for count in (3, 9):
        yield use(bits.all_of, session, np.zeros((n, count), np.uint8), inputs=count)
    yield use(bits.BitColumns.__init__, call=partial(bits.BitColumns, opened(new(n, 5))))
    columns = bits.BitColumns(new(n, 5))
    yield use(bits.BitColumns.read, columns, opened(new(3, 5)), opened(new(3, n)), np.int32, groups=3)
    yield use(arithmetic.product_term, new(n), new(n), ELEMENTWISE, n_left=n, n_right=n)
    once = partial(arithmetic.truncate, (new(n), 20))
    yield use(concurrency.together, session, once, lambda: [once(), once()])
    yield use(InputRows.fill, InputRows(session, of_each(session, n // 8, 8)), slice(session.parties * n // 8))
    yield use(comparison.select, comparison.Bit(session, zeros(n), zeros(n)), new(n))
    yield use(series.evaluate, exp, new(n), 20, terms=exp.terms)
    yield use(series.turns_of, new(n), 30)
    yield use(bounding.bounded, new(n), 1000)
    yield use(MaskedRows.append, MaskedRows(session, n // 8, 8), new(n // 8, 8))
    yield use(MaskedRows.weighted_sums, MaskedRows(session, 6, n // 2), 1, new(5, 2), n_weights=10)
    yield use(lookup.SecretTable.__init__, call=partial(lookup.SecretTable, new(n // 2, 2), 8))
    yield use(lookup.SecretTable.read, lookup.SecretTable(new(8 * n, 2), 8), new(8), new(1), buckets=8)
    yield use(lookup.selects_one, session, new(n))


def fixed_point_uses(session, n):
    new = partial(real, session)
    pending = partial(real, session, scale=40)
    precise = partial(real, session, scale=40, precision=40)

    yield use(Fixed.at, new(n), 10)
    yield use(Fixed.wrapped_into_range, new(n), 16)
    yield use(Fixed.settled, pending(n))
    yield use(Fixed.truncate_pending, pending(n))
    for scale, truncated in ((40, 0), (50, 1)):
        yield use(Fixed.__add__, new(n), new(n, scale=scale), truncated=truncated)
        yield use(Fixed.__sub__, new(n), new(n, scale=scale), truncated=truncated)
    for scale, truncated in ((40, 0), (50, 2)):
        yield use(fixed.concatenate, [new(n), new(n, scale=scale), new(n, scale=scale)], 0, truncated=truncated)
    yield use(Fixed.__mul__, new(n), new(n))
    yield use(Fixed.times, new(n), new(n), ELEMENTWISE)
    yield use(Fixed.times, precise(n), precise(n), ELEMENTWISE, qualifier="for two operands of 40 bits")
    yield use(Fixed.times, new(n), 0.3, ELEMENTWISE, qualifier="for a public factor")
    yield use(fixed.settle, [pending(n // 2), pending(n // 2)])
    for min_eigenvalue, steps in ((0.5, 3), (0.01, 6)):
        yield use(inverse.invert, precise(n // 8, n // 8), min_eigenvalue, 1, 1e-3, 1, n=(n // 8) ** 2, steps=steps)


def ordering_uses(session, n):
    new = partial(real, session)

    for thresholds in (1, 3):
        yield use(ordering.below, new(n), zeros(thresholds), thresholds=thresholds)
    yield use(ordering.negative, new(n))
    yield use(ordering.select, ordering.negative(new(n)), new(n))
    yield use(ordering.clamp, new(n), -1, 1)
    for m, levels in ((2, 1), (5, 3), (8, 3)):
        yield use(ordering.maximum, new(n, m), m=m, levels=levels)
        _, backward = ordering.maximum(new(n, m))
        yield use(ordering.maximum, call=partial(backward, new(n, 1)), qualifier=BACKWARD, m=m, levels=levels)
    yield use(tournament.largest_ratio, [fresh(session, n, 8), fresh(session, n, 8)])
    yield use(search.passed_edges, opened(fresh(session, 2, n // 2)), opened(fresh(session, 2, 4)), 44)
    for k, fields in ((2, 1), (3, 2)):
        stages = k * (k + 1) // 2
        comparators = (k * k - k + 4) * 2**k // 4 - 1
        yield use(ordering.sort_by_first, new(fields, n, 2**k), stages=stages, comparators=comparators, fields=fields)


def smooth_function_uses(session, n):
    new = partial(real, session)

    for function in (functions.sigmoid, functions.tanh, functions.exp):
        yield use(function, new(n))
    for function in (functions.reciprocal, functions.positive_reciprocal):
        yield use(function, new(n))
    for function in (functions.softmax, functions.log_softmax, functions.softmax_with_logs):
        yield use(function, new(n, 4))
    for terms in (20, 30):
        yield use(logistic.logistic, new(n, scale=40, precision=40), terms, terms=terms)
    yield use(logistic.sigmoid_and_derivative, new(n))
    for orders in (3, 10):
        yield use(RangeReduction.__init__, call=partial(RangeReduction, new(n), 0, orders), orders=orders)
    yield use(RangeReduction.power, RangeReduction(new(n)), 1)
    for method in (RangeReduction.reciprocal, RangeReduction.inv_sqrt, RangeReduction.sqrt, RangeReduction.log):
        yield use(method, RangeReduction(new(n)))


def approximate_uses(session, n):
    new = partial(real, session)

    def words():
        return Shared(session, np.zeros(n, np.int32))

    for scale, truncated in ((40, 0), (60, 1)):
        yield use(ring32.narrowed, [new(n, scale=scale)], 16, truncated=truncated)
    yield use(ring32.leading_bits, words(), 16)
    yield use(ring32.clamp_coarsely, words(), (0, 1 << 20), 16, np.int32)
    yield use(ring32.confined, new(n), -1, 1, 16)
    _, gate = ring32.confined(new(n), -1, 1, 16)
    yield use(ring32.confined, new(n), -1, 1, 16, gate, qualifier="with a gate")
    yield use(widening.widened, words())
    yield use(widening.lifted, opened(words()))
    yield use(widening.times_narrow, opened(words()), opened(fresh(session, n)))
    yield use(ring32.narrow_matmul, new(n // 8, 3), new(3, 8), 20, n_left=3 * n // 8, n_right=24)
    yield use(ring32.settle, [new(n // 2), new(n // 2)])
    yield use(ring32.rounded_sum, [new(n), new(n)], 16)
    for activation in (approximate.relu, approximate_tanh.tanh):
        yield use(activation, new(n))
        _, backward = activation(new(n))
        yield use(activation, call=partial(backward, new(n)), qualifier=BACKWARD)
    yield use(approximate.relu_gradient, new(n // 8, 3), new(3, 8), n_gradient=3 * n // 8, n_weight=24)
    yield use(approximate.scaled, new(n), 0.3)
    yield use(approximate.sigmoid, new(n), new(n))
    yield use(approximate.softmax, new(n, 4), new(n, 1))


def linkage_uses(session, n):
    order = np.arange(n)
    factor = Factor.draw(session, OWNER, n)
    yield use(Factor.apply, factor, fresh(session, n), n_kept=n)
    yield use(Factor.apply, factor, fresh(session, n), 5, n_kept=5)
    yield use(permutation.factorise, session, order, list(range(session.parties)))
    yield use(PrivatePermutation.known_to, session, OWNER, order)
    yield use(PrivatePermutation.of_owner, session, of_each(session, n, only=OWNER))
    for method in (PrivatePermutation.apply, PrivatePermutation.undo):
        yield use(method, PrivatePermutation.known_to(session, OWNER, order), fresh(session, n))

    matches = 7
    ids = identifiers([*map(str, range(matches))] + [""] * (n - matches))
    link = partial(Linkage, session, ids, ONE_COLUMN, [n] * session.parties)
    own = of_each(session, n, 1, only=OWNER)
    yield use(Linkage.__init__, call=link)
    yield use(Linkage.matched, link(), OWNER, own, n_matched=matches)
    yield use(Linkage.scattered, link(), OWNER, fresh(session, matches, 1))
    yield use(Linkage.strengths, link(), n=1)

    align = partial(Alignment, session, ids, ONE_COLUMN, [n] * session.parties, 0, 1)
    yield use(Alignment.__init__, call=align)
    for method in (Alignment.to_target, Alignment.to_source):
        yield use(method, align(), fresh(session, n, 1))


def owned_row_uses(session, n):
    parties = session.parties
    width = 4
    own = partial(OwnedRows, session, of_each(session, n // width, width))
    rows = parties * n // width
    yield use(OwnedRows.__init__, call=own)
    yield use(OwnedRows.times, own(), fresh(session, parties, width, 2), n=2 * rows, n_matrices=parties * width * 2)
    yield use(OwnedRows.transposed_times, own(), fresh(session, rows, 2), n=parties * width * 2, n_values=2 * rows)
    sizes = {"n": parties * 2 * width**2, "n_weights": 2 * rows, "width": width}
    yield use(OwnedRows.doubled_grams, own(), fresh(session, rows, 2), **sizes)


def sorting_uses(session, n):
    for digits in (1, 5):
        yield use(SecretOrder.__init__, call=partial(SecretOrder, [Key(fresh(session, n), 2 * digits)]), digits=digits)
    for method in (SecretOrder.apply, SecretOrder.undo):
        yield use(method, SecretOrder([Key(fresh(session, n), 2)]), fresh(session, n))
    for method in (Shuffle.apply, Shuffle.undo):
        yield use(method, Shuffle.draw(session, n), fresh(session, n))


def privacy_uses(session, n):
    def tensor(*shape, bits):
        return SecretTensor(real(session, *shape, scale=bits, precision=bits))

    release = Release("gaussian", 1, times=2)
    parts = [Fraction(1, 2)] * (session.parties + 1)
    by_name = dict(zip(session.topology.nodes, parts, strict=True))
    mechanism = Mechanism(release, by_name)
    yield use(NoiseSource.__init__, call=partial(NoiseSource, release, parts[0]))
    yield use(Mechanism.__init__, call=partial(Mechanism, release, by_name))
    yield use(clipping.clear_sum, [np.ones((n, 5))], [np.ones((n, 2))], np.arange(n), 1.0)
    yield use(clipping.clipped_words, np.ones(n), 1.0)
    yield use(Mechanism.noised, mechanism, tensor(n, bits=20))
    yield use(Mechanism.opened, mechanism, tensor(n, bits=20))
    with mock.patch.multiple(
        aggregated_mechanism, releases_of=lambda _: {"sum": release}, noise_parts=lambda _: by_name
    ):
        aggregated = AggregatedMechanism(None, "sum", SecureSum(session))
    yield use(AggregatedMechanism.opened, aggregated, zeros(n), 20)
    for widths in ([5, 1], [5, 3, 2], [4, 7, 2, 3]):
        activations = [tensor(n, width, bits=clipping.INPUT_PRECISION).masked() for width in widths[:-1]]
        gradients = [tensor(n, width, bits=clipping.OUTPUT_GRADIENT_PRECISION) for width in widths[1:]]
        sizes = {
            "layers": len(activations),
            "outputs": sum(widths[1:]),
            "weights": int(np.dot(widths[:-1], widths[1:])),
        }
        yield use(shared_clipping.shared_sum, activations, gradients, tensor(n, bits=0), 1.0, **sizes)


def uses(session, n):
    """Every use in turn. Preparing one's arguments may communicate, which is not counted."""
    yield from session_uses(session, n)
    yield from ring_uses(session, n)
    yield from fixed_point_uses(session, n)
    yield from ordering_uses(session, n)
    yield from smooth_function_uses(session, n)
    yield from approximate_uses(session, n)
    yield from linkage_uses(session, n)
    yield from owned_row_uses(session, n)
    yield from sorting_uses(session, n)
    yield from privacy_uses(session, n)


def dealing_owner_uses(session, n):
    dealing = partial(use, qualifier=DEALING)
    yield dealing(inputs.share_rows, session, of_each(session, n))
    yield dealing(inputs.share_sum, session, of_each(session, 1, n))
    owned = OwnedRows(session, of_each(session, n, 4))
    yield dealing(OwnedRows.doubled_grams, owned, fresh(session, 3 * n, 2), n=3 * 2 * 4**2, n_weights=6 * n, width=4)

    link = partial(AnchoredLinkage, session, identifiers([*"0123456"] + [""] * (n - 7)), ONE_COLUMN, [n] * 3, b"seed")
    yield dealing(AnchoredLinkage.__init__, call=link)
    yield dealing(AnchoredLinkage.matched, link(), 0, of_each(session, n, 1, only=0))
    yield dealing(AnchoredLinkage.scattered, link(), 0, fresh(session, 7, 1))


def input_only_uses(session, n):
    """The core collects while the owner gives, so each use is both calls. A late array is given in a second use."""
    giver = len(session.topology.core)
    giving = partial(use, qualifier=INPUT_ONLY)
    early, late = Item(name="early", shape=(n,)), Item(name="late", shape=(n,), is_late=True)

    def delivery(item, spool):
        if session.rank == giver:
            give(session, lambda *_: zeros(n).__getitem__, None, [])
        else:
            session.deliveries.collect(lambda: {giver: [item]}, spool, lambda: None)
            session.deliveries.need({giver: item}, known=(1.0, 2.0))

    def asking(item):
        return sum(len(wanted_for(session.topology, {giver: [item]}, rank)) for rank in range(1, giver + 1))

    yield giving(keys.mask_seeds, session.mesh, session.key_with)
    with tempfile.TemporaryFile() as spool:
        for protocol in (Deliveries.collect, give):
            yield giving(protocol, call=partial(delivery, early, spool), asking=asking(early))
        yield giving(Deliveries.need, call=partial(delivery, late, spool), known=2 + asking(late) / 8)


# For each qualifier that names a topology: the number of owners, of whom the third deals, and the uses.
OTHER_TOPOLOGIES = {DEALING: (3, dealing_owner_uses), INPUT_ONLY: (4, input_only_uses)}


class Arrival(NamedTuple):
    """A frame as it came off the wire, with the bytes of its payload by tag."""

    sender: str
    size: int
    by_tag: Counter


class Observation(NamedTuple):
    """What one node saw of one use."""

    statement: tuple[str, str]
    names: dict[str, int]
    rounds: int
    sent: int
    arrivals: list[Arrival]

    def frames_from(self, sender):
        return [arrival for arrival in self.arrivals if arrival.sender == sender]

    def payload_from(self, sender):
        return sum((arrival.by_tag for arrival in self.frames_from(sender)), Counter())


@contextlib.contextmanager
def watching_frames():
    """Collect each frame that this node reads."""
    arrivals = []
    read = Inbox._read

    def noted(sender, frames):
        for frame in frames:
            header, payload = unpack(frame)
            by_tag = Counter()
            for piece in header.pieces:
                by_tag[piece.tag] += piece.length
            assert by_tag.total() == len(payload)
            arrivals.append(Arrival(sender, len(frame), by_tag))
            yield frame

    with mock.patch.object(Inbox, "_read", lambda inbox, frames: read(inbox, noted(inbox._peer, frames))):
        yield arrivals


def observe(cluster, make_uses):
    """Run the uses in one session. For each, give the observations of all nodes, with the dealer's last."""

    topology = cluster.topology

    def task(home):
        observations = []
        with watching_frames() as arrivals, mesh_of(home, "costs", True, topology) as mesh:
            session = Session(mesh)
            with computing(session):
                for statement, call, names in make_uses(session):
                    mesh.flush()  # The dealer would otherwise put the messages of several uses in one frame.
                    arrivals.clear()
                    rounds_before = session.rounds
                    sent_before = mesh.sent
                    call()
                    mesh.flush()
                    rounds = session.rounds - rounds_before
                    observations.append(Observation(statement, names, rounds, mesh.sent - sent_before, list(arrivals)))
        return observations

    return list(zip(*cluster.on_nodes(task), strict=True))


@pytest.fixture(scope="module")
def observed(clusters):
    """observed(parties, n) has, for each statement, the observations of each of its uses."""

    @functools.cache
    def at(parties, n):
        by_statement = defaultdict(list)
        for nodes in observe(clusters(parties), partial(uses, n=n)):
            by_statement[nodes[0].statement].append(nodes)
        return dict(by_statement)

    return at


def assert_cost(cost, nodes, party_names):
    """Check every link in both directions, and that nothing was sent which did not arrive."""
    *parties, dealer = nodes
    assert [party.rounds for party in parties] == [cost.rounds] * len(parties)
    for sender, name in zip(nodes, [*party_names, "dealer"], strict=True):
        assert sender.sent == sum(node.payload_from(name).total() for node in nodes)
    if cost.total is not None:
        assert sum(node.sent for node in nodes) == cost.total
        return

    for rank, sender in enumerate(party_names):
        assert dealer.payload_from(sender).total() == cost.to_dealer
        for receiver in parties[:rank] + parties[rank + 1 :]:
            assert receiver.payload_from(sender).total() == cost.opened + (cost.from_owner if rank == OWNER else 0)
            is_silent_for_a_round = cost.from_owner > 0 and rank != OWNER
            frames = receiver.frames_from(sender) + dealer.frames_from(sender)
            assert len(frames) == (cost.rounds - 1 if is_silent_for_a_round else cost.rounds)

    from_dealer = [party.payload_from("dealer") for party in parties]
    assert [payload["deal"] for payload in from_dealer] == [0] * (len(parties) - 1) + [cost.dealt]
    assert sum(payload.total() - payload["deal"] for payload in from_dealer) == cost.from_dealer


@pytest.mark.parametrize("qualifier", OTHER_TOPOLOGIES)
def test_the_stated_costs_of_another_topology_cross_the_wire(clusters, qualifier):
    owners, make_uses = OTHER_TOPOLOGIES[qualifier]
    stated = {key: formula for key, formula in discovery.statements().items() if key[1] == qualifier}
    observations = observe(clusters(owners, dealer="site2"), partial(make_uses, n=48))
    assert {nodes[0].statement for nodes in observations} == stated.keys()
    for nodes in observations:
        leader = nodes[0]
        cost = eval(f"Cost({stated[leader.statement]})", {"Cost": Cost, "n": 48} | leader.names)
        assert (leader.rounds, sum(node.sent for node in nodes)) == (cost.rounds, cost.total), leader.statement


@pytest.mark.parametrize(
    "statement",
    [key for key in discovery.statements() if key[1] not in OTHER_TOPOLOGIES],
    ids=lambda key: " ".join(key).strip(),
)
def test_the_stated_cost_crosses_the_wire(clusters, observed, statement):
    formula = discovery.statements()[statement]
    for parties, n in SETTINGS:
        assert statement in observed(parties, n), "no use exercises this statement"
        for nodes in observed(parties, n)[statement]:
            names = {"n": n, "parties": parties, "pairs": parties * (parties - 1), "two": parties == 2} | nodes[0].names
            cost = eval(f"Cost({formula})", {"Cost": Cost} | names)
            assert_cost(cost, nodes, clusters(parties).parties)


def test_every_use_has_its_statement(observed):
    assert observed(*SETTINGS[0]).keys() - discovery.statements().keys() == set()


def test_every_public_function_that_communicates_states_its_cost():
    """An override, such as the cost model's, has the cost of the method that it overrides."""
    protocols = {
        function.name
        for function in discovery.communicating()
        if function.is_public
        and not function.is_override
        and function.name.startswith(discovery.PACKAGES_THAT_STATE_COSTS)
    }
    stating = {name for name, qualifier in discovery.statements() if qualifier in ("", *OTHER_TOPOLOGIES)}
    assert protocols - stating == set()


def test_the_search_of_the_source_finds_every_protocol_that_is_seen_to_communicate(observed):
    seen = set()
    for (name, _), observations in observed(*SETTINGS[0]).items():
        if any(node.sent for nodes in observations for node in nodes):
            seen.add(name)
    assert seen
    assert seen - {function.name for function in discovery.communicating()} == set()


def test_a_long_message_is_cut_into_frames_of_at_most_a_mebibyte(clusters):
    ((first, *_),) = observe(clusters(2), lambda session: [use(arithmetic.open_masked, fresh(session, 700_000))])
    sizes = [frame.size for frame in first.frames_from("site1")]
    payload = first.payload_from("site1").total()
    assert (first.rounds, payload, len(sizes)) == (1, 5_600_000, 6)
    assert max(sizes) <= FRAME_BYTES
    assert sum(sizes) < 1.001 * payload


NUMBERS = {name: {"type": "number", "range": [0, 255]} for name in "abcdef"}
TEN = {"column": "y", "type": "category", "values": list(range(10))}
TIMES = {"column": "t", "type": "survival", "event": "y", "range": [0, 255], "step": 16}
DESCENT, SHARED = {"epochs": 1, "batch_size": 128}, {"epochs": 1, "batch_size": 128, "mode": "shared"}


def arrays(*shape):
    return {"x": {"type": "array", "shape": list(shape), "range": [0, 255]}}


# The job, and the rounds and kilobytes on all links of its mean step, rounded up, for two parties with 1,280 rows.
# Newton's method makes few passes here, so its start and its standard errors are much of its mean step.
STEPS = {
    "784-128-128-10": (job("mlp", TEN, {"hidden": [128, 128]}, DESCENT, features=arrays(784)), 33, 7_977),
    "784-128-128-10 for seven epochs": (
        job("mlp", TEN, {"hidden": [128, 128]}, DESCENT | {"epochs": 7}, features=arrays(784)),
        31,
        7_174,
    ),
    "logistic by descent": (job("logistic", training=DESCENT, features=arrays(108)), 9, 73),
    "linear by descent": (job("linear", training=DESCENT, features=arrays(108)), 8, 17),
    "cnn": (job("cnn", TEN, training=DESCENT | {"batch_size": 32}, features=arrays(14, 14)), 64, 14_743),
    "private on shares": (private(job("mlp", TEN, {"hidden": [32]}, SHARED, features=arrays(108))), 39, 2_235),
    "federated": (private(job("mlp", TEN, {"hidden": [32]}, DESCENT, features=arrays(108))), 1, 92),
    "linear": (job("linear", features=NUMBERS), 33, 36),
    "logistic": (job("logistic", features=NUMBERS), 158, 1_891),
    "poisson": (job("poisson", {"column": "t", "type": "number", "range": [0, 255]}, features=NUMBERS), 193, 9_044),
    "cox": (job("cox", TIMES, features=NUMBERS), 501, 11_082),
    "trees": (job("trees", model={"trees": 3}, features=NUMBERS), 246, 15_840),
}


@pytest.mark.parametrize("name", slow_except(STEPS, "linear", "logistic by descent", "federated"))
def test_the_rounds_and_bytes_of_a_step_do_not_creep_up(clusters, name):
    spec, rounds, kilobytes = STEPS[name]
    random, features = np.random.default_rng(0), spec["data"]["features"]
    table = {own: random.integers(256, size=(640, *kind.get("shape", ()))) for own, kind in features.items()}
    table |= {"t": random.integers(256, size=640), "y": np.arange(640) % (10 if spec["data"]["label"] is TEN else 2)}
    usages = [outcome.usage for outcome in clusters(2).attempt(clusters(2).plan(spec, [table] * 2))]
    found = usages[0].training_rounds, sum(usage.training_bytes for usage in usages) / 1e3
    assert [math.ceil(own / usages[0].steps) for own in found] == [rounds, kilobytes]


@pytest.mark.slow
def test_the_heart_study_takes_at_most_600_rounds_and_14_megabytes(clusters, reference):
    spec = YAML().load(reference / "jobs/heart.yaml")
    plan = clusters(4).plan(spec, sorted((reference / "data/heart").glob("*.csv")))
    usages = [outcome.usage for outcome in clusters(4).attempt(plan)]
    assert usages[0].rounds <= 600
    assert sum(usage.bytes for usage in usages) <= 14e6


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["linear", "logistic"])
def test_a_dry_run_that_skips_chunks_counts_what_the_job_sends(clusters, kind):
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.normal(size=(14_000, 40))).add_prefix("x").assign(y=random.integers(2, size=14_000))
    plan = clusters(3).plan(job(kind, training={"iterations": 2}, holdout=0.01), deal(table, 3, 2, 1))
    usages, run = [outcome.usage for outcome in clusters(3).attempt(plan)], dry_run(plan)
    assert (run.rounds, run.bytes) == (usages[0].rounds, sum(usage.bytes for usage in usages))
