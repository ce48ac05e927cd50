"""The noise in whole private jobs, against what each owner's ledger was charged for.

The jobs' rules select no row, so every true sum is 0 and all that a release holds is its noise.
"""

import contextlib
import itertools
import json
import random
from collections import defaultdict
from fractions import Fraction
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support.cluster import work
from support.oracles import NUMBER, job, private, statistics
from support.owners import contributed_plan
from support.sweeps import slow_except

from mpc_service.contract.job.contributions import Terms
from mpc_service.contract.privacy.accounting import Release
from mpc_service.contract.privacy.mechanisms import releases_of
from mpc_service.contract.tasks.opening import reconstruct
from parties.node.database import transaction
from parties.privacy.aggregated_mechanism import AggregatedMechanism
from parties.privacy.mechanism import Mechanism
from parties.privacy.noise import NoiseSource

UNLIKELY = 1e-7
NAMES = [f"x{place}" for place in range(60)]
TABLE = pd.DataFrame(np.random.default_rng(0).random((30, 60)).round(2), columns=NAMES)
TABLE = TABLE.assign(id=range(30), person=np.arange(30) // 3, y=np.arange(30) % 2, image=0)
UNIT_RANGE = {"type": "number", "range": [0, 1]}
NOBODY = {"where": [{"column": "y", "in": [7]}]}
DATA = NOBODY | {"features": dict.fromkeys(NAMES, UNIT_RANGE), "holdout": 0.3}
CLASSES = {"column": "y", "type": "category", "values": [0, 1, 2]}
LINKED = {"split": "columns", "id": "id"}
BINNED = {"x0": UNIT_RANGE | {"bins": [step / 100 for step in range(1, 100)]}, "x59": UNIT_RANGE}
TIMES = {"column": "x1", "type": "survival", "event": "y", "range": [0, 1], "step": 0.02}
KINDS = {
    kind: {"kind": kind, "column": "x59", "by": "x0"} for kind in ("count", "sum", "mean", "variance", "quantiles")
}
KINDS |= {"histogram": {"kind": "histogram", "column": "x0"}}
KINDS |= {"correlation": {"kind": "correlation", "column": ["x0", "x59"], "by": "x0"}}
IMAGE = {"image": {"type": "array", "shape": [4, 4], "range": [0, 1]}}


def trained(kind, mode, label=None, model=None, unit=None, batch=20, **data):
    training = {"mode": mode, "epochs": 2, "batch_size": batch, "learning_rate": 1e-6}
    return private(job(kind, label, model, training, **DATA | data), 2, **({"unit": unit} if unit else {}))


JOBS = {
    "statistics": private(statistics(KINDS | {"curve": {"kind": "survival"}}, label=TIMES, features=BINNED, **NOBODY)),
    "gaussian statistics": private(statistics(KINDS, features=BINNED, **NOBODY), 0.1, delta=1e-3),
    "statistics by person": private(statistics(KINDS, features=BINNED, **NOBODY), unit="person"),
    "linked statistics": private(statistics(KINDS, features=BINNED, **NOBODY, **LINKED)),
    "contributed statistics": private(statistics(KINDS, features=BINNED, **NOBODY)),
    "federated linear": trained("linear", "federated", NUMBER | {"range": [0, 1]}),
    "federated logistic by person": trained("logistic", "federated", unit="person"),
    "federated network": trained("mlp", "federated", CLASSES, {"hidden": [4]}),
    "federated cnn": trained(
        "cnn", "federated", model={"convolutions": [{"channels": 8, "kernel": 2}]}, features=IMAGE
    ),
    "shared linear": trained("linear", "shared", NUMBER | {"range": [0, 1]}),
    "shared network": trained("mlp", "shared", CLASSES, {"hidden": [4]}),
    "linked logistic": trained("logistic", "shared", **LINKED),
    "contributed logistic": trained("logistic", "shared"),
}


def planned(cluster, name):
    """The plan, and what the front end would send for it."""
    spec = JOBS[name]
    if name.startswith("contributed"):
        return contributed_plan(
            cluster, spec, TABLE, Terms(parties=cluster.parties, columns=dict.fromkeys([*NAMES, "y"], UNIT_RANGE))
        )
    if name.startswith("linked"):
        return cluster.plan(spec, [TABLE[["id", *NAMES[:30]]], TABLE[["id", "y", *NAMES[30:]]]]), b""
    tables = [{"image": np.zeros((30, 4, 4)), "y": TABLE.y.to_numpy()} if "cnn" in name else TABLE] * 2
    return cluster.plan(spec, tables), b""


@contextlib.contextmanager
def watching_noisy_sums():
    """Collect each mechanism that adds noise, with this node's words of the noisy sum and their fractional bits."""
    noisy = []
    on_shares, aggregated = Mechanism.noised, AggregatedMechanism.noised

    def watched_shares(mechanism, total, covers=Fraction(1)):
        number = (result := on_shares(mechanism, total, covers)).number
        noisy.append((mechanism, np.array(number.ring.share), number.scale - number.exponent))
        return result

    def watched_words(mechanism, own, precision):
        noisy.append((mechanism, aggregated(mechanism, own, precision), precision))
        return noisy[-1][1]

    with (
        mock.patch.object(Mechanism, "noised", watched_shares),
        mock.patch.object(AggregatedMechanism, "noised", watched_words),
    ):
        yield noisy


def noise_in(cluster, plan, words):
    """By release: its noisy sums, over the deviation that follows from what the ledger accounts for."""

    def task(home):
        with watching_noisy_sums() as noisy, mock.patch("parties.node.uploads._fetch", lambda *_: [words]):
            outcome = work(home, plan)
        assert not outcome.failure, outcome.failure
        return [(id(mechanism), own, scale) for mechanism, own, scale in noisy], outcome.share

    by_node, shares = zip(*cluster.on_nodes(task), strict=True)
    with transaction(cluster.homes[0]) as database:
        (events,) = database.execute("SELECT events FROM charges WHERE job = ?", [plan.id]).fetchone()
    charged = dict(zip(releases_of(plan), (Release(*event) for event in json.loads(events)), strict=True))
    names = dict(zip(dict.fromkeys(mechanism for mechanism, *_ in by_node[0]), charged, strict=True))
    found, opened = defaultdict(list), reconstruct(plan, [share for share in shares if share])
    for parts in zip(*by_node, strict=True):
        mechanism, _, scale = parts[0]
        release = charged[name := names[mechanism]]
        sums = np.ldexp(sum(own for _, own, _ in parts).astype(float), -scale).reshape(-1)
        if name in opened and name != "means":
            assert opened[name].reshape(-1) == pytest.approx(sums, abs=1e-5)
        # Each of two parties adds half of the accounted variance, and the dealer a third half.
        variance = 1.5 * (release.multiplier * release.sensitivity) ** 2 * (2 if release.kind == "laplace" else 1)
        found[name, release.kind] += list(sums / np.sqrt(variance))
    return found


def assert_standard(noise, kind):
    """Laplace noise has heavier tails, and so its mean square has at most the precision of half as many draws."""
    freedom = len(noise) / (2.5 if kind == "laplace" else 1)
    low, high = stats.chi2.ppf([UNLIKELY, 1 - UNLIKELY], freedom) / freedom
    assert low < np.mean(np.square(noise)) < high


@pytest.mark.parametrize("name", slow_except(JOBS, "statistics", "federated linear", "shared linear"))
def test_each_release_has_the_variance_that_was_charged_for(clusters, name):
    found = noise_in(clusters(2), *planned(clusters(2), name))
    for (_, kind), noise in found.items():
        assert_standard(noise, kind)
    assert_standard(everything := np.concatenate(list(found.values())), kind)
    assert len(everything) > 200


@pytest.mark.slow
@pytest.mark.parametrize("label", [None, NUMBER | {"range": [0, 1]}, CLASSES], ids=["binary", "number", "classes"])
def test_so_have_the_few_sums_of_a_private_evaluation_over_many_jobs(clusters, label):
    cluster, features = clusters(2), {"x0": UNIT_RANGE}
    kind = "linear" if label and label["type"] == "number" else "logistic"
    stored = cluster.store(job(kind, label, training={"epochs": 1}, features=features), [TABLE] * 2)
    spec, found = private({"task": "evaluate", "model": {"id": stored.card.id}, "data": NOBODY}), defaultdict(list)
    for _ in range(12):
        for key, noise in noise_in(cluster, cluster.plan(spec, [TABLE] * 2, source=stored.card), stored.words).items():
            found[key] += noise
    for (_, kind), noise in found.items():
        assert_standard(noise, kind)


def drawn_in(cluster, spec):
    """By node: the noise that it drew for a job's steps, in units of the accounted standard deviation."""
    plan = cluster.plan(spec, [TABLE] * len(cluster.parties))
    scale = releases_of(plan)["steps"].scale

    def task(home):
        drawn, draw = [], NoiseSource.draw

        def watched(source, shape, precision):
            words = draw(source, shape, precision)
            if source.release.times > 1:
                drawn.append(np.ldexp(words.reshape(-1), -precision).astype(np.float32))
            return words

        with mock.patch.object(NoiseSource, "draw", watched):
            outcome = work(home, plan)
        assert not outcome.failure, outcome.failure
        steps = drawn[-plan.model.steps :]  # The leader may have made a dry run first.
        return np.concatenate(steps) / scale if drawn else 0

    return dict(zip(cluster.names, cluster.on_nodes(task), strict=True))


@pytest.mark.parametrize(
    ("mode", "dealer", "holders", "colluders"),
    slow_except(
        [
            ("federated", "dealer", None, 1),
            ("federated", "site2", None, 1),
            ("federated", "site2", None, 2),
            ("federated", "dealer", ("site0", "spare"), 2),
            ("shared", "dealer", None, 1),
            ("shared", "site2", None, 1),
            ("shared", "dealer", ("site0", "spare"), 1),
        ],
        ("federated", "dealer", None, 1),
    ),
)
def test_the_nodes_outside_any_allowed_coalition_drew_the_accounted_noise(clusters, mode, dealer, holders, colluders):
    cluster = clusters(3, dealer, holders)
    spec = trained("mlp", mode, CLASSES, {"hidden": [32]}, batch=100, holdout=0)
    spec["privacy"]["colluders"] = colluders
    drawn = drawn_in(cluster, spec)

    core = set(cluster.topology.core)
    if mode == "shared" and not cluster.topology.all_hold_shares:
        coalitions = [set(drawn) - core | {member} for member in core]
    else:
        coalitions = [{"spare", *some} for some in itertools.combinations(cluster.parties, colluders)]
        coalitions += [{"spare", "dealer"}] if dealer == "dealer" else []
    for coalition in coalitions:
        left = sum(noise for name, noise in drawn.items() if name not in coalition)
        assert len(left) > 4000
        assert_standard(left, "gaussian")


@pytest.mark.slow
@pytest.mark.parametrize(("dealer", "expected"), [("dealer", 9 / 8), (None, 8 / 7)])
def test_eight_owners_who_allow_for_one_colluder_add_little_more_than_a_curator(clusters, dealer, expected):
    cluster = clusters(8, dealer, ["site0", "site1"])
    spec = trained("mlp", "federated", CLASSES, {"hidden": [128, 128]}, batch=30, holdout=0)
    spec["privacy"]["colluders"] = 1
    spec["training"]["epochs"] = 6
    plan = cluster.plan(spec, [TABLE] * 8)

    def task(home):
        sums, opened = [], AggregatedMechanism.opened
        with mock.patch.object(AggregatedMechanism, "opened", lambda *given: sums.append(opened(*given)) or sums[-1]):
            outcome = work(home, plan)
        assert not outcome.failure, outcome.failure
        steps = np.concatenate(sums[2:])
        return len(steps), np.mean(np.square(steps))

    count, variance = cluster.on_nodes(task)[7]
    assert count > 1_000_000  # The estimate's standard error is then below 0.0017.
    assert expected - 0.007 < variance / releases_of(plan)["steps"].scale ** 2 <= 1.15


def test_rows_that_the_rules_leave_out_add_nothing_to_a_federated_step(clusters):
    """They are worked on like any other, so this takes the noise away to see their part."""
    cluster, plan = clusters(2), clusters(2).plan(JOBS["federated logistic by person"], [TABLE] * 2)

    def task(home):
        sums = []
        with mock.patch.object(AggregatedMechanism, "noised", lambda _, own, precision: sums.append(own) or own):
            assert not work(home, plan).failure
        return np.concatenate([own.reshape(-1) for own in sums[: 2 + plan.model.steps]])

    assert not np.any(cluster.on_nodes(task)[:2])


def test_how_a_noisy_step_is_rounded_does_not_follow_from_what_the_dealer_knows(clusters):
    """With the same noise, inputs and dealer's keys, two runs differ only by the parties' renewal of their shares."""
    cluster = clusters(2)

    def weights():
        spec = private(job("logistic", training={"mode": "shared", "epochs": 3}, features=DATA["features"]), 50)
        plan = cluster.plan(spec, [TABLE] * 2)

        def task(home):
            is_dealer = home.path.name == "dealer"
            keys = mock.patch("os.urandom", random.Random(0).randbytes) if is_dealer else contextlib.nullcontext()
            with keys:
                return work(home, plan).share

        return reconstruct(plan, cluster.on_nodes(task)[:2])["weight:0"]

    with cluster.without_noise():
        first, second = weights(), weights()
    assert first == pytest.approx(second, abs=1e-2)
    assert (first != second).any()
