"""An allowance approves what the same signer adds within the approved study, and nothing else."""

from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest
from support.clock import ManualClock
from support.cluster import offer
from support.study_requests import KEY, TABLE, asked, enrolled, logged, mean_of, plans_of, send, shown, signers, text_of

from mpc_service.contract.errors import InputError, ServiceError
from mpc_service.contract.members import signing
from parties.node.allowances import _opens_columns
from parties.node.record import record_of
from parties.node.requests import Requests
from parties.node.studies import Studies

OTHER_KEY = signing.new_key()
POLICY = f"disclosure: enforce\n{signers(ana=KEY, ben=OTHER_KEY)}"
BASE = {"ages": mean_of("age"), "pays": mean_of("pay"), "gaps": mean_of("gappy", data={"incomplete": "impute"})}
MORE = {"more": mean_of("pay")}
TOMORROW = datetime.now(UTC).date() + timedelta(days=1)


@pytest.fixture
def north(tmp_path):
    home = enrolled(tmp_path)["north"]
    home.write("policy.yaml", POLICY.encode())
    return home


@pytest.fixture
def base(north):
    """The ID of an approved study, to which ana may add three analyses."""
    study = asked(north, BASE, KEY)
    Studies(north).approve(study.id, "Dr Who", allow=3, until=TOMORROW)
    return study.id


def test_additions_are_approved_up_to_the_number_and_one_that_ends_still_counts(north, base):
    first = asked(north, dict.fromkeys("ab", mean_of("age")), KEY, adds_to=base)
    assert first.state == "approved"
    assert logged(north, "approved")[-1]["by"] == f"the allowance for {base} from Dr Who"
    Requests(north).close([analysis.job for analysis in first.analyses])
    too_many = asked(north, dict.fromkeys("ab", mean_of("age")), KEY, adds_to=base)
    assert "has room for 1 more, and this adds 2" in shown(north, too_many)
    assert [asked(north, MORE, KEY, adds_to=base).state for _ in range(2)] == ["approved", "pending"]
    record = text_of(record_of(north, base))
    assert f"a of {first.id}" in record
    assert f"ana may add up to 3 analyses on the approved columns until {TOMORROW}" in record


def test_additions_that_come_at_once_never_pass_the_number(north, base):
    additions = [plans_of(north, MORE, KEY, adds_to=base)["more"] for _ in range(6)]
    with ThreadPoolExecutor(6) as pool:
        states = [study.state for study in pool.map(lambda plan: send(north, plan), additions)]
    assert sorted(states) == ["approved"] * 3 + ["pending"] * 3


def test_an_addition_beyond_what_was_approved_goes_to_the_owner_with_the_reason(north, base):
    rule = [{"column": "debt", "at_least": 0.5}]
    for reason, analysis, key, more in [
        ("did not approve the column debt", mean_of("debt"), KEY, {}),
        ("did not approve the column debt", mean_of("age", data={"where": rule}), KEY, {}),
        ("did not approve the column debt", mean_of("owed", data={"derive": {"owed": "debt * 2"}}), KEY, {}),
        ("did not approve a release to south", mean_of("age", release=["south"]), KEY, {}),
        ("by exactly the parties east, north, south", mean_of("age"), KEY, {"parties": ["north", "south", "east"]}),
        ("not signed with the key of ana", mean_of("age"), OTHER_KEY, {}),
        ("not signed with the key of ana", mean_of("age"), None, {}),
        ("could be subtracted from another", mean_of("gappy"), KEY, {}),
    ]:
        plans = plans_of(north, MORE | {"beyond": analysis}, key, adds_to=base, **more)
        study = send(north, *plans.values())
        assert [own.state for own in study.analyses] == ["pending", "pending"]
        assert reason in study.held
        Requests(north).close([own.job for own in study.analyses])
    assert "no allowance for study-other" in asked(north, MORE, KEY, adds_to="study-other").held
    assert Studies(north).find(base).allowance.used == 0


def test_a_column_is_allowed_only_on_the_terms_of_an_analysis_that_used_it(north):
    fit = {"formula": "pay ~ age", "model": {"kind": "linear"}}
    count = {"task": "statistics", "statistics": {"rows": {"kind": "count"}}}
    approved = {
        "ages": mean_of("age"),
        "debts": mean_of("debt", release=["north"]),
        "secret": fit | {"release": "none"},
    }
    three = {"parties": ["north", "south", "east"]}
    study = asked(north, approved | {"count": count}, KEY, **three)
    Studies(north).approve(study.id, "Dr Who", allow=9, until=TOMORROW)
    for reason, analysis in [
        ("the column debt", mean_of("debt")),
        ("the column pay", fit),
        ("exactly the parties north, south", mean_of("age", data={"parties": ["north", "south"]})),
    ]:
        assert reason in asked(north, {"more": analysis}, KEY, adds_to=study.id, **three).held
    assert (
        asked(north, {"debts": approved["debts"], "count": count}, KEY, adds_to=study.id, **three).state == "approved"
    )


def test_an_addition_that_tells_the_sites_apart_goes_to_the_owner(north):
    def fit(formula, model=None, **more):
        return {"formula": formula, "model": {"kind": "linear"} | (model or {})} | more

    three = {"parties": ["north", "south", "east"]}
    count = {"task": "statistics", "statistics": {"rows": {"kind": "count"}}}
    adjusted = fit("pay ~ age + party")
    scored = {"by_party": True, "data": {"folds": 2}}
    study = asked(north, {"adjusted": adjusted, "scored": fit("pay ~ age", **scored)}, KEY, **three)
    Studies(north).approve(study.id, "Dr Who", allow=99, until=TOMORROW)
    for analysis in [
        fit("pay ~ age * party"),
        fit("age ~ party"),
        fit("pay ~ age", data={"where": ["party == 'north'"]}),
        fit("pay ~ age + here", data={"derive": {"here": "age * (party == 'north')"}}),
        fit("pay ~ age + party", {"contrasts": {"gap": "party=south - party=north"}}),
        fit("pay ~ age", data={"folds": "party"}),
        fit("pay ~ age", **scored),
        fit("pay ~ age", {"heterogeneity": "age"}),
        {"task": "statistics", "statistics": {"mean": {"kind": "mean", "column": "pay", "by": "party"}}},
        count | {"data": {"missing": ["south"]}},
    ]:
        added = asked(north, {"more": analysis}, KEY, adds_to=study.id, **three)
        assert "figures by site" in (added.held or ""), analysis
        Requests(north).close([added.analyses[0].job])
    covered = {"pooled": fit("age ~ pay"), "count": count}
    assert asked(north, covered, KEY, adds_to=study.id, **three).state == "approved"


def test_an_evaluation_opens_no_column_to_an_allowance(north):
    """Its owner agreed to a model's metrics, and not to any figure about the model's columns."""
    plan = plans_of(north, {"fit": {"formula": "pay ~ age", "model": {"kind": "linear"}}})["fit"]
    assert _opens_columns(plan)
    assert not _opens_columns(plan.model_copy(update={"job": plan.job.model_copy(update={"task": "evaluate"})}))


def test_an_allowance_holds_only_while_its_conditions_do(north, base):
    def held(**options):
        study = asked(north, MORE, KEY, adds_to=base, **options)
        assert study.state == "pending"
        return study.held

    clock = ManualClock()
    clock.advance(2 * 86_400)
    assert f"ended on {TOMORROW}" in held(clock=clock)
    north.write("policy.yaml", f"disclosure: enforce\n{signers(ana=OTHER_KEY)}".encode())
    assert "no longer in your policy" in held()
    north.write("policy.yaml", signers(ana=KEY).encode())
    assert "no longer enforces" in held()
    north.write("policy.yaml", POLICY.encode())
    Requests(north).reject(Studies(north).find(base).analyses[1].job, "not pay after all", "Dr Who")
    assert "did not approve the column pay" in held()
    TABLE[::-1].to_csv(path := north.path / "given.csv", index=False)
    offer(north, "data", path)
    assert "as that is now" in held()


def test_an_addition_does_not_run_once_the_limits_are_off_or_the_allowance_is_withdrawn(north, base):
    added = asked(north, MORE, KEY, adds_to=base).analyses[0].job
    assert Requests(north).authorised(added)
    north.write("policy.yaml", signers(ana=KEY).encode())
    with pytest.raises(InputError, match="no longer enforces"):
        Requests(north).authorised(added)
    north.write("policy.yaml", POLICY.encode())
    Studies(north).withdraw_allowance(base, "Dr No")
    with pytest.raises(ServiceError, match="has not approved"):
        Requests(north).authorised(added)
    assert "was withdrawn" in asked(north, MORE, KEY, adds_to=base).held
    assert logged(north, "revoked") == [{"study": base, "by": "Dr No"}]


def test_an_addition_does_not_run_once_its_key_or_its_column_or_its_study_is_taken_back(north, base):
    added = asked(north, MORE, KEY, adds_to=base)
    job = added.analyses[0].job
    north.write("policy.yaml", b"disclosure: enforce")
    with pytest.raises(InputError, match="no longer covers"):
        Requests(north).authorised(job)
    north.write("policy.yaml", POLICY.encode())
    Requests(north).reject(Studies(north).find(base).analyses[1].job, "not pay after all", "Dr Who")
    with pytest.raises(InputError, match="no longer covers"):
        Requests(north).authorised(job)
    Studies(north).reject(base, "none of it", "Dr No")
    assert Requests(north).find(job).state == "rejected"
    assert f"more of {added.id}: pay of 'data'" in text_of(record_of(north, base))  # It may have read the rows.


def test_the_record_names_the_analyst_and_the_purpose_of_each_addition(north, base):
    added = asked(north, MORE, OTHER_KEY, adds_to=base, purpose="To sell")
    Studies(north).approve(added.id, "Dr Who")
    record = text_of(record_of(north, base))
    assert f"{added.id}: ben, who signed" in record
    assert f"{added.id}: Purpose: To sell" in record


def test_a_restore_ends_every_allowance_since_its_count_may_be_too_low(north, base):
    Requests(north).close_all("its node was restored from a backup")
    assert not Studies(north).find(base).allowance.is_open


def test_an_allowance_that_cannot_be_given_approves_nothing(north):
    signed, unsigned = asked(north, MORE, KEY), asked(north, MORE)
    for study, terms, policy, fault in [
        (unsigned, (1, TOMORROW), POLICY, "signed with one of"),
        (signed, (1, TOMORROW), signers(ana=KEY), "disclosure: enforce"),
        (signed, (1, None), POLICY, "Give both"),
        (signed, (0, TOMORROW), POLICY, "1 to 1,000"),
        (signed, (1, TOMORROW - timedelta(days=2)), POLICY, "today or within"),
    ]:
        north.write("policy.yaml", policy.encode())
        with pytest.raises(InputError, match=fault):
            Studies(north).approve(study.id, "Dr Who", "", *terms)
    assert logged(north, "approved") == []
