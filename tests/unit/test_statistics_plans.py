"""Private statistics without a cluster: their plans, their choice of noise, and the coverage of their intervals."""

from fractions import Fraction
from random import Random

import numpy as np
import pytest
from support.cluster import plan_of
from support.oracles import private, statistics

from mpc_service.contract.errors import JobError
from mpc_service.contract.job.schema import Column, Schema
from mpc_service.contract.privacy.mechanisms import releases_of
from mpc_service.contract.results.statistics import intervals, simulated_noise
from mpc_service.contract.stats.tabulation import tabulations
from mpc_service.contract.validation.draft import Job
from mpc_service.contract.validation.signed_jobs import departure
from parties.engine.randomness import Stream
from parties.privacy.sampling import discrete_gaussian, laplace_part

COLUMNS = {
    "a": Column(type="number", range=(0, 100)),
    "b": Column(type="number", range=(0, 1)),
    "note": Column(type="text"),
    "scan": Column(type="array", range=(0, 1), shape=[4]),
    "ward": Column(type="category", values=["p", "q"]),
}
OFFERS = {party: {"data": Schema(rows=1000, columns=COLUMNS)} for party in ("north", "south", "west")}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["laplace", "gaussian"])
def test_intervals_cover_the_truth_19_times_in_20(kind):
    """With the noise that the nodes' samplers give."""
    random, trials = np.random.default_rng(0), 600
    a = 100 * random.beta(2, 5, 3000)
    b = (a / 200 + random.random(3000) / 2).clip(0, 1)
    x, y = a / 50 - 1, 2 * b - 1
    cases = {
        "count": ([3000], 3000),
        "mean": ([3000, x.sum()], a.mean()),
        "variance": ([3000, x.sum(), x @ x], a.var(ddof=1)),
        "correlation": ([3000, x.sum(), y.sum(), x @ x, y @ y, x @ y], np.corrcoef(a, b)[0, 1]),
        "quantiles": (np.histogram(a, 32, (0, 100))[0], np.quantile(a, 0.25)),
    }
    columns = {"count": None, "correlation": ["a", "b"]}
    plan = plan_of(
        private(statistics({name: {"kind": name, "column": columns.get(name, "a")} for name in cases})), OFFERS
    )
    for (sums, truth), table, release in zip(
        cases.values(), tabulations(plan).values(), releases_of(plan).values(), strict=True
    ):
        release, runs = release._replace(kind=kind), trials // (4 if table.is_histogram else 1)
        scale, cells, stream, coins = int(release.scale * 2**10), runs * table.cells, Stream(bytes(16)), Random(0)
        noise = sum(
            laplace_part(coins, scale, part, cells)
            if kind == "laplace"
            else discrete_gaussian(stream, int(scale * part**0.5), cells)
            for part in [Fraction(1, 3)] * 3 + [Fraction(2, 3)]
        )
        ends = intervals(table, sums + noise.reshape(runs, -1) / 2**10, simulated_noise(release, 5 / 3, table)[:4000])[
            :, 0
        ]
        covered = np.mean((ends[:, 0] <= truth) & (truth <= ends[:, 1]))
        assert 0.92 < covered <= (1 if table.is_histogram else 0.98), table.statistic


def test_the_noise_is_gaussian_only_with_a_delta_and_when_that_is_less():
    def kind(count, **privacy):
        asked = {f"mean {number}": {"kind": "mean", "column": "a"} for number in range(count)}
        return plan_of(private(statistics(asked), **privacy), OFFERS).noise.kind

    assert [kind(1, delta=1e-5), kind(10, delta=1e-5), kind(10)] == ["laplace", "gaussian", "laplace"]


@pytest.mark.parametrize(
    ("asked", "data", "message"),
    [
        ({"kind": "mean", "column": "note"}, {}, "features.note.range: .* no published range .* declare this"),
        ({"kind": "mean", "column": "c"}, {}, "no column 'c' at north"),
        ({"kind": "count", "by": "a"}, {}, "give it bins"),
        ({"kind": "mean", "column": "a"}, {"features": {"a": {"type": "category", "values": [1]}}}, "needs numbers"),
        ({"kind": "mean", "column": "a"}, {"features": {"scan": {"type": "array"}}}, "arrays have no statistics"),
        ({"kind": "count"}, {"holdout": 0.2}, "data.holdout: task: statistics has no use"),
    ],
)
def test_a_wrong_statistic_is_refused_with_the_mend(asked, data, message):
    with pytest.raises(JobError, match=message):
        plan_of(private(statistics({"it": asked}, **data)), OFFERS)


def test_the_analyst_hears_of_published_values_that_a_private_job_leaves_out():
    spec = statistics({"it": {"kind": "count"}}, features={"ward": {"type": "category", "values": ["p"]}})
    assert "the rows of north with 'q' are left out" in plan_of(private(spec), OFFERS).notes[0]


def test_the_front_end_can_declare_only_the_columns_of_the_statistics():
    asked, more = {"it": {"kind": "mean", "column": "a"}}, {"features": {"b": {"type": "number"}}}
    plans = [plan_of(private(statistics(asked, **data)), OFFERS) for data in ({}, more)]
    signed = Job.model_validate(private(statistics(asked)))
    assert [departure(signed, plan) for plan in plans] == [None, "data.features"]


def test_only_a_plan_of_an_earlier_format_may_choose_the_step_of_an_exact_curve():
    label = {"column": "a", "type": "survival", "event": "b"}
    asked, stepped = (statistics({"it": {"kind": "survival"}}, label=label | more) for more in ({}, {"step": 5}))
    plans = [plan_of(stepped, OFFERS).model_copy(update={"format": number}) for number in (2, 4)]
    assert [departure(Job.model_validate(asked), plan) for plan in plans] == [None, "data.label.step"]
