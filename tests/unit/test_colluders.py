"""How many colluders a private job allows for, and the noise that each allowed coalition is left with."""

import itertools
import re
from fractions import Fraction
from random import Random
from unittest import mock

import numpy as np
import pytest
from scipy import stats
from support.cluster import plan_of
from support.oracles import job, private, statistics

from mpc_service.contract.errors import JobError
from mpc_service.contract.job.schema import Budget, Column, Schema
from mpc_service.contract.plan.topology import Roles
from mpc_service.contract.privacy.accounting import Release
from mpc_service.contract.privacy.charges import budget_conflict
from mpc_service.contract.privacy.coalitions import check_colluders, noise_parts, total_variance
from mpc_service.contract.privacy.guarantee import guarantee_of
from mpc_service.contract.privacy.mechanisms import releases_of
from mpc_service.contract.validation.draft import Job
from mpc_service.contract.validation.signed_jobs import departure
from mpc_service.contract.validation.study import Study
from mpc_service.frontend.planning.private_defaults import with_colluders
from parties.privacy.noise import NoiseSource

SCHEMA = Schema(rows=500, columns={name: Column(type="number", range=(0, 1)) for name in "xy"})
SUMS = private(statistics({"rows": {"kind": "count"}}))
ON_SHARES = private(job("logistic", training={"mode": "shared", "epochs": 1}, holdout=0))
# Each topology's job, owners, dealer and holders, and the most colluders that it allows. A member's name is a letter.
TOPOLOGIES = {
    "sums, all hold": (SUMS, "abcd", "z", "abcd", 3),
    "sums, two hold": (SUMS, "abcd", "z", "ab", 3),
    "sums, others hold": (SUMS, "abcd", "z", "uv", 3),
    "sums, an owner is named to deal": (SUMS, "abcd", "c", "ab", 3),
    "sums, no dealer": (SUMS, "abcd", None, "ab", 3),
    "sums, two owners alone": (SUMS, "ab", None, "ab", 1),
    "shares, all hold": (ON_SHARES, "abcd", "z", "abcd", 3),
    "shares, two hold": (ON_SHARES, "abcd", "z", "ab", 1),
    "shares, others hold": (ON_SHARES, "abcd", "z", "uv", 1),
    "shares, an owner deals": (ON_SHARES, "abcd", "c", "ab", 1),
}


def with_privacy(plan, **keys):
    privacy = plan.job.privacy.model_copy(update=keys)
    return plan.model_copy(update={"job": plan.job.model_copy(update={"privacy": privacy})})


def plan_in(topology, colluders=None):
    spec, owners, dealer, holders, _ = TOPOLOGIES[topology]
    plan = plan_of(spec, {owner: {"data": SCHEMA} for owner in owners})
    plan = plan.model_copy(update={"roles": Roles(dealer=dealer, holders=list(holders)), "notes": []})
    return with_colluders(with_privacy(plan, colluders=colluders))


def largest_coalitions(topology, colluders):
    """Those that docs/privacy.md allows, from the roles alone."""
    spec, owners, dealer, holders, _ = TOPOLOGIES[topology]
    if spec is ON_SHARES and holders != owners:
        core = {dealer, *holders}
        return [set(owners) - core | {member} for member in core]
    helpers = set(holders) - set(owners)
    coalitions = [helpers | set(some) for some in itertools.combinations(owners, colluders)]
    return coalitions if not dealer or dealer in owners else [*coalitions, helpers | {dealer}]


@pytest.mark.parametrize("topology", TOPOLOGIES)
def test_every_allowed_coalition_is_left_with_the_accounted_noise(topology):
    release = Release("gaussian", multiplier=3, sensitivity=2)
    for colluders in range(1, TOPOLOGIES[topology][-1] + 1):
        plan = plan_in(topology, colluders)
        parts = noise_parts(plan)
        assert tuple(parts) == plan.topology.nodes
        with mock.patch("os.urandom", Random(0).randbytes):
            drawn = {name: NoiseSource(release, part).draw((20_000,), 20) / 2**20 for name, part in parts.items()}
        assert sum(drawn.values()).var() == pytest.approx(36 * total_variance(plan), rel=0.04)
        for coalition in largest_coalitions(topology, colluders):
            assert sum(part for name, part in parts.items() if name not in coalition) == 1
            left = sum(noise for name, noise in drawn.items() if name not in coalition)
            assert left.var() > 36 * 0.96
            assert stats.kstest(left, stats.norm(scale=6).cdf).pvalue > 1e-6


def test_laplace_parts_that_a_coalition_lacks_add_up_to_laplace_noise():
    release = Release("laplace", multiplier=3, sensitivity=2)
    parts = noise_parts(plan_in("sums, no dealer", 2))
    with mock.patch("parties.privacy.noise.SystemRandom", return_value=Random(0)):
        left = sum(NoiseSource(release, parts[name]).draw((5000,), 10) for name in "cd") / 2**10
    assert stats.kstest(left, stats.laplace(scale=6).cdf).pvalue > 1e-6
    assert left.var() > 72 * 0.88


def test_a_plan_of_an_earlier_format_keeps_its_noise_and_its_words():
    plan = with_privacy(plan_in("sums, all hold"), colluders=None).model_copy(update={"format": 6, "roles": None})
    assert "colluders" not in plan.model_dump_json()
    assert list(noise_parts(plan).values()) == [Fraction(1, 4)] * 4 + [Fraction(3, 4)]
    guarantee = guarantee_of(plan)
    assert guarantee.statement.endswith("together with either the dealer or all the other parties.")
    assert guarantee.outside[2].startswith("The dealer together with a party, members who do not follow the protocol")


@pytest.mark.parametrize("topology", TOPOLOGIES)
def test_the_default_is_the_most_and_more_are_refused(topology):
    _, owners, _, _, most = TOPOLOGIES[topology]
    plan = plan_in(topology)
    assert plan.job.privacy.colluders == most
    check_colluders(plan)
    is_capped = most < len(owners) - 1
    reason = "any two of .* could read the rows.*set this to 1, or make" if is_capped else f"set this to {most} or less"
    with pytest.raises(JobError, match=f"privacy.colluders: .*{reason}"):
        check_colluders(plan_in(topology, most + 1))
    is_noisy = topology in ("sums, no dealer", "sums, an owner is named to deal")
    assert any("privacy.colluders is 1" in note for note in plan.notes) == is_capped
    assert any("4 times the variance" in note and "privacy.colluders" in note for note in plan.notes) == is_noisy


def test_planning_refuses_as_many_colluders_as_parties():
    with pytest.raises(JobError, match=r"privacy.colluders: of the job's 2 parties"):
        plan_of(private(SUMS, colluders=2), {owner: {"data": SCHEMA} for owner in "ab"})


@pytest.mark.parametrize(
    ("topology", "colluders", "holds_against", "not_against"),
    [
        ("sums, two hold", 1, "either the dealer or any 1 of the parties.", "2 or more parties together, the dealer"),
        ("sums, others hold", 3, "or all the other parties, and u and v.", "The dealer together with a party, mem"),
        ("sums, no dealer", 2, "with any 2 of the parties.", "3 or more parties together, members"),
        ("sums, two owners alone", 1, "with all the other parties.", "Members who do not follow the protocol"),
        ("shares, an owner deals", 1, "any one of a, b, c, and any parties besides those.", "Any two of a, b, c"),
    ],
)
def test_the_guarantee_says_against_whom_it_holds(topology, colluders, holds_against, not_against):
    guarantee = guarantee_of(plan_in(topology, colluders))
    assert guarantee.statement.endswith(holds_against)
    assert guarantee.outside[2].startswith(not_against)


@pytest.mark.parametrize(
    ("terms", "topology", "colluders", "conflict"),
    [
        ({}, "sums, no dealer", 1, None),
        ({"epsilon": 5}, "sums, no dealer", 2, "allows for 3 colluders; set privacy.colluders"),
        ({"epsilon": 5}, "sums, no dealer", 3, None),
        ({"epsilon": 5}, "shares, an owner deals", 1, None),
        ({"epsilon": 5, "colluders": 1}, "sums, no dealer", 1, None),
        ({"colluders": 2}, "shares, all hold", 1, "allows for 2 colluders; set privacy.colluders"),
        ({"colluders": 9}, "sums, no dealer", 2, "allows for 3 colluders"),
        ({"colluders": 9}, "sums, no dealer", 3, None),
        ({"colluders": 2}, "shares, an owner deals", 1, "any two of a, b, c could read the rows.*make every party"),
    ],
)
def test_a_budget_sets_a_floor(terms, topology, colluders, conflict):
    why = budget_conflict(plan_in(topology, colluders), Budget(**terms))
    assert re.search(conflict, why or "") if conflict else why is None


def test_a_budget_without_a_floor_is_published_as_before():
    assert "colluders" not in Budget(epsilon=1).model_dump_json()
    assert Budget.model_validate_json(Budget(colluders=2).model_dump_json()).colluders == 2


def test_the_front_end_cannot_lower_the_colluders_of_a_signed_job():
    offers = {owner: {"data": SCHEMA} for owner in "abcd"}
    for spec, planned in ((SUMS, 3), (private(SUMS, colluders=2), 2)):
        plan = plan_of(spec, offers)
        assert plan.job.privacy.colluders == planned
        assert departure(Job.model_validate(spec), plan) is None
        assert departure(Job.model_validate(spec), with_privacy(plan, colluders=1)) == "privacy.colluders"


def test_a_study_passes_its_colluders_on():
    analysis = {"task": "statistics", "statistics": SUMS["statistics"]}
    study = Study(data={"dataset": "data"}, analyses={"one": analysis}, privacy={"epsilon": 1, "colluders": 2})
    assert study.job("one").privacy.colluders == 2


def test_the_noise_of_the_most_owners_fits_the_ring():
    """Each of 64 adds a whole variance, so a scale that is allowed with a dealer is refused."""
    plan = with_privacy(plan_in("sums, no dealer"), colluders=63)
    owners = [f"site{number}" for number in range(64)]
    sensitivity = releases_of(plan_in("sums, no dealer"))[name := next(iter(plan.noise.multipliers))].sensitivity

    def at_scale(scale, dealer):
        noise = plan.noise.model_copy(update={"multipliers": {name: scale / sensitivity}})
        roles = Roles(dealer=dealer, holders=owners[:2])
        return plan.model_copy(update={"rows": dict.fromkeys(owners, 500), "roles": roles, "noise": noise})

    releases_of(at_scale(1e6, "z"))
    with pytest.raises(JobError, match="nothing but noise"):
        releases_of(at_scale(1e6, None))
    largest = at_scale(9.8e5, None)
    release = releases_of(largest)[name]._replace(kind="gaussian")
    noise = sum(NoiseSource(release, part).draw((1000,), 32).astype(float) for part in noise_parts(largest).values())
    assert 12 * np.std(noise) < 2**61
