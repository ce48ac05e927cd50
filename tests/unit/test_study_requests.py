"""A study is one request at a party: it is shown, approved, charged and rejected as a whole."""

import pytest
from support.cluster import offer, plan_of
from support.oracles import job
from support.owners import ask
from support.study_requests import TABLE, asked, enrolled, logged, mean_of, plans_of, send, shown, states, text_of

from mpc_service.contract.errors import InputError
from mpc_service.contract.job.schema import Budget
from parties.node.database import transaction
from parties.node.describe import describe_request
from parties.node.ledger import Ledger
from parties.node.record import record_of
from parties.node.requests import Requests
from parties.node.studies import Studies
from parties.node.vault import Vault

TWO = {"ages": mean_of("age"), "pays": mean_of("pay")}
NEAR = TWO | {"gaps": mean_of("gappy")}
ENFORCING = b"auto_approve: all\ndisclosure: enforce"


@pytest.fixture
def homes(tmp_path):
    homes = enrolled(tmp_path)
    homes["north"].write("policy.yaml", b"disclosure: enforce")
    return homes


@pytest.fixture
def north(homes):
    return homes["north"]


def single(home, spec, job_id):
    return plan_of(spec, dict.fromkeys(["north", "south"], Vault(home).catalogue()), job_id)


def test_a_study_is_shown_and_answered_only_when_all_its_plans_have_come(homes, north):
    first, second = plans_of(north, TWO, title="Pay\x1b[2J\nand age", purpose="Why\u202e", reference="E-1").values()
    study = send(north, first)
    assert study.state == "arriving"
    assert "age" not in shown(north, study)
    with pytest.raises(InputError, match="is arriving"):
        Studies(north).approve(study.id, "ana")
    assert ask(homes["dealer"], first).state == "approved"  # The dealer waits for nothing.

    assert send(north, second).state == "pending"
    told = shown(north, study)
    assert "Title: Pay\\x1b[2J and age\nPurpose: Why\\u202e\nReference: E-1" in told
    assert told.count("The job uses 60 of your 60 rows.") == told.count("No noise is added") == 1
    assert "mean: the mean of age" in told
    assert "mean: the mean of pay" in told
    assert [own.id for own in Studies(north).newest(5, pending=True)] == [study.id]
    assert Requests(north).newest(5, pending=True) == []
    with pytest.raises(InputError, match="as a whole"):
        Requests(north).approve(first.id, "ana")

    Studies(north).approve(study.id, "Dr Who")
    assert states(north, study) == {"ages": "approved", "pays": "approved"}
    assert [(own["analysis"], own["by"]) for own in logged(north, "approved")] == [(name, "Dr Who") for name in TWO]


def test_each_analysis_shows_its_formula_and_expressions_and_a_shared_rule_is_said_once(north):
    fit = {"formula": "pay ~ old", "data": {"derive": {"old": "age > 0.5"}}, "model": {"kind": "linear"}}
    told = shown(north, asked(north, TWO | {"fit": fit}, data={"dataset": "data", "where": ["debt < 0.9"]}))
    for words in ("Formula: pay ~ old", "old is derived as age > 0.5", "are used: debt < 0.9"):
        assert told.count(words) == 1


def test_nothing_joins_a_study_that_was_shown(north):
    plans = plans_of(north, NEAR)
    listed = {name: ["north", "south"] for name in TWO}

    def saying(name, **changes):
        return plans[name].model_copy(update={"study": plans[name].study.model_copy(update=changes)})

    study = send(north, saying("ages", analyses=listed))
    for other in (saying("pays", analyses=listed, purpose="Another"), plans["pays"]):
        with pytest.raises(InputError, match="disagree about the study"):
            send(north, other)
    assert send(north, saying("pays", analyses=listed)).state == "pending"
    with pytest.raises(InputError, match="awaits no such analysis"):
        send(north, saying("gaps", analyses=listed))
    Studies(north).approve(study.id, "ana")
    assert [own["analysis"] for own in logged(north, "approved")] == ["ages", "pays"]


def test_a_job_and_a_study_never_share_an_id(north):
    first, second = plans_of(north, TWO).values()
    study = send(north, first)
    for taken in (study.id, second.id):
        with pytest.raises(InputError, match="an ID is used once"):
            ask(north, single(north, mean_of("age", data={"dataset": "data"}), taken))
    later = plans_of(north, TWO)["ages"]
    ask(north, single(north, mean_of("age", data={"dataset": "data"}), later.study.id))
    with pytest.raises(InputError, match="an ID is used once"):
        send(north, later)


@pytest.mark.parametrize("ends_first", [False, True])
def test_an_analysis_that_ended_before_its_plan_came_is_not_awaited_and_cannot_come_later(north, ends_first):
    north.write("policy.yaml", ENFORCING)
    first, second = plans_of(north, TWO).values()
    if ends_first:
        Requests(north).close([second.id])
    study = send(north, first)
    if not ends_first:
        Requests(north).close([second.id])
    assert states(north, study) == {"ages": "approved", "pays": "ended"}
    with pytest.raises(InputError, match="awaits no such analysis"):
        send(north, second)


def test_an_analysis_that_the_policy_refuses_is_shown_as_such_and_the_rest_go_on(north):
    north.write("policy.yaml", b"columns: [age, pay]")
    study = asked(north, TWO | {"debts": mean_of("debt")})
    assert "debts is rejected, and will not run: its policy does not allow the column 'debt'" in shown(north, study)
    north.write("policy.yaml", b"columns: [age]")
    with pytest.raises(InputError, match="now refuses pays"):
        Studies(north).approve(study.id, "ana")
    assert logged(north, "approved") == []
    Requests(north).reject(study.analyses[1].job, "not pay", "ana")
    Studies(north).approve(study.id, "ana")
    assert states(north, study) == {"ages": "approved", "pays": "rejected", "debts": "rejected"}


def test_a_party_awaits_only_the_analyses_that_it_has_a_part_in(north):
    analyses = TWO | {"others": mean_of("age", data={"parties": ["south", "east"]})}
    plans = plans_of(north, analyses, parties=["north", "south", "east"])
    study = send(north, plans["ages"], plans["pays"])
    assert (study.state, len(study.analyses)) == ("pending", 2)


def test_a_rejection_spares_what_was_released_and_the_record_says_who_did_what(north):
    study = asked(north, TWO, purpose="To compare", reference="E-1")
    Studies(north).approve(study.id, "ana")
    Requests(north).record_release(study.analyses[0].job, "opened", recipients="analyst")
    Studies(north).reject(study.id, "second thoughts", "ben")
    assert states(north, study) == {"ages": "done", "pays": "rejected"}
    record = text_of(record_of(north, study.id))
    for fact in (
        "Purpose: To compare\nReference: E-1",
        "ages: age of 'data'",
        "ages: 60 of your 60.",
        "The receipt names: analyst, with a copy for each of north, south",
        "approved by ana: ages",
        "rejected by ben: pays.",
        "The dealer (dealer) together with any one party (north, south)",
    ):
        assert fact in record


def test_analyses_whose_rows_differ_by_a_few_keep_the_whole_study_from_the_policy(north):
    north.write("policy.yaml", ENFORCING)
    study = asked(north, NEAR)
    assert set(states(north, study).values()) == {"pending"}
    assert "THE ROWS OF ages, pays DIFFER FROM THOSE OF gaps BY ONLY 2." in shown(north, study)
    assert {answer.reason for answer in Requests(north).answers()} == {""}
    Requests(north).close([analysis.job for analysis in study.analyses])

    released = asked(north, TWO)
    assert released.state == "approved"
    Requests(north).record_release(released.analyses[0].job, "opened")
    Requests(north).close([analysis.job for analysis in released.analyses])
    later = asked(
        north, {"gaps": mean_of("gappy"), "few": mean_of("age", data={"where": [{"column": "age", "at_most": 0.5}]})}
    )
    assert states(north, later) == {"gaps": "pending", "few": "pending"}
    assert f"gaps: ITS ROWS DIFFER FROM THOSE OF {released.analyses[0].job} BY ONLY 2." in shown(north, later)


@pytest.mark.parametrize(("policy", "state"), [(ENFORCING, "approved"), (b"disclosure: enforce", "pending")])
def test_whoever_runs_all_the_parties_stands_in_for_an_owner_who_approves_everything(north, policy, state):
    north.write("policy.yaml", policy)
    assert send(north, *plans_of(north, NEAR).values(), stands_in=True).state == state


def test_rows_that_were_compared_on_another_table_approve_nothing(north):
    north.write("policy.yaml", ENFORCING)
    first, second = plans_of(north, TWO).values()
    send(north, first)
    TABLE[::-1].to_csv(path := north.path / "given.csv", index=False)
    offer(north, "data", path)
    assert "ages: your data set has changed" in send(north, second).held


def test_private_analyses_fit_the_budget_together_or_none_is_approved(north):
    def spent():
        with transaction(north) as database:
            return Ledger(database, north).account("data").spent

    def private(epsilon):
        features = {"age": {"type": "number", "range": [0, 1]}}
        analyses = dict.fromkeys(["first", "second"], mean_of("age", data={"features": features}))
        return asked(north, analyses, privacy={"epsilon": epsilon})

    Vault(north).set_budget("data", Budget(epsilon=1), "ana")
    refused = private(1.2)
    assert set(states(north, refused).values()) == {"rejected"}
    assert "charged epsilon 1.2 together, and the budget of 'data' has 1 left" in refused.analyses[0].reason

    first, second = private(0.6), private(0.6)
    assert "Together the analyses are charged epsilon 0.6 to 'data'. 1 of 1 is left" in shown(north, first)
    Studies(north).approve(first.id, "ana")
    with pytest.raises(InputError, match="Nothing was approved"):
        Studies(north).approve(second.id, "ana")
    assert set(states(north, second).values()) == {"pending"}
    assert spent() == pytest.approx(0.6, rel=0.01)


def test_a_study_that_spends_more_than_it_says_is_rejected(north):
    def understated(plan):
        budget = plan.study.budget.model_copy(update={"epsilon": 0.1})
        return plan.model_copy(update={"study": plan.study.model_copy(update={"budget": budget})})

    study = send(north, *map(understated, plans_of(north, TWO, privacy={"epsilon": 40}).values()))
    assert study.state == "rejected"
    assert "do not keep to the study's budget" in study.analyses[0].reason


def test_a_single_job_shows_what_its_analyst_says_of_it_as_text(north):
    spec = mean_of("age", data={"dataset": "data"}, title="Age\x07", purpose="One\nWho asks", reference="E-2")
    told = text_of(describe_request(north, ask(north, single(north, spec, "job-1"))))
    assert "Title: Age\\x07\nPurpose: One Who asks\nReference: E-2" in told
    assert "WITH TWO PARTIES, THE OTHER CAN TAKE ITS OWN PART" in told


def test_a_site_s_own_estimate_needs_the_policy_s_leave(north):
    label = {"column": "pay", "type": "number"}
    spec = job("linear", label, {"heterogeneity": "age", "site_estimates": True}, features={"age": {"type": "number"}})
    assert "a site's own estimate" in ask(north, single(north, spec, "job-1")).reason
    north.write("policy.yaml", b"site_estimates: true")
    assert ask(north, single(north, spec, "job-2")).state == "pending"


def test_an_owner_is_told_of_figures_that_can_be_solved_for_its_own_coefficient(north):
    fit = {"formula": "pay ~ age", "model": {"kind": "linear"}}
    for analysis, is_told in [
        (fit | {"model": {"kind": "linear", "heterogeneity": "age"}}, True),
        (fit | {"data": {"folds": "party"}, "by_party": True}, True),
        (fit | {"data": {"folds": 2}, "by_party": True}, False),
    ]:
        study = asked(north, {"fit": analysis}, parties=["north", "south", "east"])
        assert ("YOUR OWN COEFFICIENT" in shown(north, study)) == is_told
