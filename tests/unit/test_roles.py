"""Who deals and who holds shares: the defaults, the roster's say, each node's own check, and an owner's consent."""

import json
from datetime import UTC, datetime
from pathlib import Path

import pytest
from support import oracles
from support.deployment import QUICK
from support.members import answer_of, enrolled, planned, planned_in, roster_of
from support.programs import call
from support.study_requests import KEY, mean_of, plans_of, send, shown, signers, text_of

from mpc_service.cli.contributing import _with_possible_roles
from mpc_service.client.mock_members import with_roles
from mpc_service.common import enrolment
from mpc_service.common.home import POLICY_DEFAULTS, Home, read_document
from mpc_service.contract.errors import InputError, JobError
from mpc_service.contract.job.contributions import Contributed, Terms
from mpc_service.contract.job.schema import Column, Schema
from mpc_service.contract.job.sections import Compute
from mpc_service.contract.members.roster import Roster
from mpc_service.contract.plan.roles import likely_core, roles_for
from mpc_service.contract.plan.topology import Roles
from mpc_service.contract.plan.trust import who_could_read
from mpc_service.contract.tasks import TASKS
from mpc_service.contract.validation.draft import Job
from mpc_service.contract.validation.plans import check_memory, check_plan
from mpc_service.contract.validation.roles import checked_roles
from mpc_service.contract.validation.signed_jobs import departure
from mpc_service.contract.validation.study import Study
from mpc_service.contract.wire.views import Checked, Node
from parties.node.describe import describe_request
from parties.node.policy import Policy, read_policy
from parties.node.record import record_of
from parties.node.studies import Studies
from parties.node.vault import Vault

SUMS = mean_of("a", privacy={"epsilon": 1})
PLAIN = Schema(rows=500, columns={name: Column(type="number", range=(0, 1)) for name in "xy"})
LINEAR = oracles.job("linear", holdout=0)
FEDERATED = oracles.private(LINEAR)
NINE = "abcdefghi"


@pytest.fixture(scope="module")
def members(tmp_path_factory):
    return enrolled(tmp_path_factory.mktemp("roles"), "abcd", "z")


@pytest.fixture
def homes(members):
    """What a test does to a policy is undone."""
    files = [home.path / name for home in members.values() for name in ("policy.yaml", POLICY_DEFAULTS)]
    before = {file: file.read_bytes() for file in files}
    yield members
    for file, content in before.items():
        file.write_bytes(content)


@pytest.fixture(scope="module")
def schema(members):
    return Vault(members["a"]).catalogue()["data"]


def computed(job=QUICK, **compute):
    return job | {"compute": compute}


@pytest.mark.parametrize(
    ("roster", "job", "parties", "dealer", "holders"),
    [
        ({"computing": "abc", "outside": "x"}, QUICK, "abc", "x", "abc"),
        ({"computing": NINE, "outside": "x"}, QUICK, NINE[:8], "x", NINE[:8]),
        ({"computing": NINE, "outside": "x"}, QUICK, NINE, "x", "ab"),
        ({"computing": "bc", "input_only": "a", "outside": "x"}, QUICK, "abc", "x", "bc"),
        ({"computing": "abcd"}, QUICK, "bcd", "d", "bc"),
        ({"computing": "abc"}, QUICK, "bc", "a", "bc"),
        ({"computing": "abc", "input_only": "z"}, QUICK, "cz", "b", "ca"),
        ({"computing": "abc", "default": "a"}, QUICK, "abc", "a", "bc"),
        ({"computing": "abc", "default": "a", "outside": "x"}, QUICK, "abc", "a", "bc"),
        ({"computing": "abc", "default": "a"}, computed(holders=["a", "c"]), "abc", "b", "ac"),
        ({"computing": "abc", "outside": "x"}, computed(dealer="b"), "abc", "b", "ac"),
        ({"computing": "abc", "outside": "x"}, computed(holders=["c", "a"]), "abc", "x", "ca"),
        ({"computing": "abc", "outside": "x"}, computed(holders=["b", "a"]), "ab", "x", "ab"),
        ({"computing": "abc", "default": "none"}, computed(dealer="c"), "abc", "c", "ab"),
        ({"computing": "ab"}, SUMS, "ab", None, "ab"),
        ({"computing": "abc", "default": "none"}, SUMS, "abc", None, "abc"),
        ({"computing": "ab", "input_only": "z", "outside": "x"}, computed(SUMS, dealer="none"), "abz", None, "ab"),
    ],
)
def test_a_job_gets_the_roles_that_it_asks_for_or_else_the_defaults(schema, roster, job, parties, dealer, holders):
    plan = planned(roster_of(**roster), schema, job, parties)
    assert plan.roles == Roles(dealer=dealer, holders=list(holders))
    is_announced = any("any two of those three" in note for note in plan.notes)
    is_default = not job.get("compute", {}).get("holders")
    assert is_announced == (is_default and holders != parties and not plan.only_sums)


@pytest.mark.parametrize(
    ("roster", "job", "parties", "message"),
    [
        ({"computing": "ab"}, QUICK, "ab", "compute.dealer: this job needs a third member"),
        ({"computing": "ab", "input_only": "z"}, QUICK, "abz", "needs a third member"),
        ({"computing": "abc"}, computed(dealer="none"), "abc", "only noisy sums can run"),
        ({"computing": "abc", "default": "none"}, QUICK, "abc", "needs a dealer; choose from a, b, c"),
        ({"computing": "ab"}, computed(dealer="a"), "ab", "two parties besides the dealer"),
        ({"computing": "abc", "input_only": "z"}, computed(dealer="z"), "abz", "z is no member that can"),
        ({"computing": "abc", "input_only": "z"}, computed(holders=["a", "z"]), "abz", "choose from a, b, c"),
        ({"computing": "ab", "outside": "x"}, computed(holders=["a", "x"]), "ab", "x is no member that can"),
        ({"computing": "abcd", "outside": "x"}, computed(holders=["a", "b", "c"]), "abcd", "name two holders"),
    ],
)
def test_roles_that_cannot_be_are_refused_with_the_choices(schema, roster, job, parties, message):
    with pytest.raises(JobError, match=message):
        planned(roster_of(**roster), schema, job, parties)


def test_no_order_that_the_front_end_controls_moves_the_defaults(schema):
    roster = roster_of("abcd")
    plan = planned(roster, schema, QUICK, "abc")
    reordered = plan.model_copy(update={"rows": dict(reversed(plan.rows.items()))})
    assert roles_for(reordered, Roster(members=roster.members[::-1])) == plan.roles


@pytest.mark.parametrize(
    ("roles", "message"),
    [
        (Roles(dealer="a", holders=["a", "b"]), "also holds shares"),
        (Roles(dealer=None, holders=["a", "b"]), "needs a third member"),
        (Roles(dealer="d", holders=["c", "b", "a"]), "name two holders"),
    ],
)
def test_a_plan_with_unsound_roles_is_not_valid(homes, roles, message):
    with pytest.raises(JobError, match=message):
        check_plan(planned_in(homes, QUICK, "abc").model_copy(update={"roles": roles}))


@pytest.mark.parametrize("node", "abcz")
def test_the_front_end_cannot_change_the_roles_of_a_signed_job(homes, node):
    honest = planned_in(homes, QUICK, "abcz", key=KEY)
    assert answer_of(homes[node], honest).state == "approved"
    roles = Roles(dealer="a", holders=["b", "c"])
    changed = planned_in(homes, QUICK, "abcz", key=KEY).model_copy(update={"roles": roles})
    assert "do not trust the front end" in answer_of(homes[node], changed).reason

    plan = planned_in(homes, QUICK, "abcz", key=KEY)
    asking = plan.job.model_copy(update={"compute": Compute(dealer="a")})
    changed = plan.model_copy(update={"roles": roles, "job": asking})
    assert "changed compute after the job was signed" in answer_of(homes[node], changed).reason


def test_the_front_end_cannot_add_a_party_to_a_stored_models():
    roster = roster_of("abcde", "z", outside="x")
    card = planned(roster, PLAIN, LINEAR | {"release": "none"}, "cde").model.card
    job = {"task": "evaluate", "model": {"id": card.id}, "data": {"parties": ["c"]}}
    plan = planned(roster, PLAIN, job, "cde", source=card)
    assert plan.roles.holders == ["c", "d", "e"]
    padded = plan.model_copy(update={"rows": plan.rows | {"z": 0}, "roles": Roles(dealer="x", holders=["c", "d"])})
    with pytest.raises(JobError, match="neither its job nor its model"):
        check_plan(padded)

    single = planned(roster, PLAIN, job, "cde", source=card.model_copy(update={"holders": []}))
    assert single.parties == ["c", "a"]
    with pytest.raises(JobError, match="neither its job nor its model"):
        checked_roles(single.model_copy(update={"rows": {"c": 500, "b": 0}}), roster, None)


def test_the_front_end_cannot_fill_in_another_mode():
    roster = roster_of("abcd")
    asked = Job.model_validate(FEDERATED)
    assert departure(asked, planned(roster, PLAIN, FEDERATED, "abcd")) is None
    on_shares = planned(roster, PLAIN, FEDERATED | {"training": {"mode": "shared"}}, "abcd")
    assert departure(asked, on_shares) == "training.mode"


@pytest.mark.parametrize("job", [QUICK, computed(dealer="b")])
def test_leaving_parties_out_does_not_move_the_core_of_a_signed_job(schema, job):
    roster = roster_of("abcde")
    usual = planned(roster, schema, job, "abcde")
    assert planned(roster, schema, job, "abcde", key=KEY).roles == usual.roles
    for parties in ("cde", "de"):
        roles = planned(roster, schema, job, parties, key=KEY).roles
        assert roles == Roles(dealer=usual.roles.dealer, holders=usual.roles.holders[:2])
    assert planned(roster_of("abcde", outside="x"), schema, QUICK, "cde", key=KEY).roles.holders == list("cde")


@pytest.mark.parametrize("job", [SUMS, computed(SUMS, dealer="none")])
def test_the_sums_of_a_signed_job_are_added_up_by_its_own_parties(schema, job):
    """Those holders can read no rows, and any others would see sums that are not theirs."""
    for parties in ("cde", "de"):
        assert set(planned(roster_of("abcde"), schema, job, parties, key=KEY).roles.holders) <= set(parties)


def with_contributions(plan, parties, **keys):
    terms = Terms(parties=list(parties), columns={name: {"type": "number", "range": [0, 1]} for name in "xy"}, **keys)
    rows = dict.fromkeys(parties, 0) | plan.rows
    job = plan.job.model_copy(update={"data": plan.job.data.model_copy(update={"parties": list(rows)})})
    return plan.model_copy(update={"job": job, "rows": rows, "contributed": Contributed.of(terms, [("0", 9)])})


@pytest.mark.parametrize(("job", "parties"), [(FEDERATED, "abz"), (LINEAR, "abc")])
def test_contributed_rows_do_not_give_a_signed_job_two_holders(job, parties):
    roster = roster_of("abc", "z", outside="x")
    plan = with_contributions(planned(roster, PLAIN, job, parties), "az", two_holders=True)
    with pytest.raises(JobError, match="because of the contributed rows"):
        checked_roles(plan, roster, Job.model_validate(job))
    assert checked_roles(plan, roster, Job.model_validate(computed(job, holders=["a", "b"]))).holders == ["a", "b"]


@pytest.mark.parametrize(
    ("roster", "job", "parties", "uploaded_to"),
    [
        (("abc", "z", "x"), computed(FEDERATED, dealer="x"), "abc", "az"),
        (("abc", "", None), FEDERATED, "ab", "ab"),
    ],
)
def test_nor_do_they_turn_its_sums_into_shares_that_owners_could_read(roster, job, parties, uploaded_to):
    computing, input_only, outside = roster
    roster = roster_of(computing, input_only, outside=outside)
    plan = with_contributions(planned(roster, PLAIN, job, parties), uploaded_to, two_holders=True)
    with pytest.raises(JobError, match="because of the contributed rows"):
        checked_roles(plan, roster, Job.model_validate(job))


def test_a_federated_model_goes_to_no_holder_that_its_release_leaves_out():
    roster = roster_of("abcde", "yz")
    assert planned(roster, PLAIN, FEDERATED | {"release": list("cde")}, "cde", key=KEY).roles.holders == ["c", "d"]
    with pytest.raises(JobError, match="a and b add up the gradients"):
        planned(roster, PLAIN, FEDERATED | {"release": ["y", "z"]}, "yz")


@pytest.mark.parametrize("compute", [{"holders": ["a", "c"]}, {"dealer": "c"}])
def test_contributed_rows_get_only_the_roles_that_their_terms_allow(compute):
    roster = roster_of("abc", outside="x")
    usual = with_contributions(planned(roster, PLAIN, LINEAR, "abc"), "ab")
    assert checked_roles(usual, roster, None).dealer == "x"
    assert "two_holders" not in usual.contributed.terms.model_dump_json()
    plan = planned(roster, PLAIN, computed(LINEAR, **compute), "abc")
    assert checked_roles(with_contributions(plan, "ab", two_holders=True), roster, None) == plan.roles
    with pytest.raises(JobError, match="contributors were promised"):
        checked_roles(with_contributions(plan, "ab"), roster, None)


@pytest.mark.parametrize(
    ("computing", "outside", "is_allowed"), [("ab", "x", False), ("abc", "x", True), ("ab", None, True)]
)
def test_new_terms_allow_two_holders_if_the_roster_does(computing, outside, is_allowed):
    members = roster_of(computing, "z", outside).nodes
    nodes = [Node.model_construct(name=own.name, role=own.role, input_only=own.input_only) for own in members]
    written = {"parties": ["a", "b"], "columns": {"x": {"type": "number", "range": [0, 1]}}}
    assert _with_possible_roles(Terms(**written), nodes).two_holders == is_allowed
    assert not _with_possible_roles(Terms(**written, two_holders=False), nodes).two_holders


def test_a_holder_that_is_no_party_counts_as_a_recipient_of_a_federated_model():
    plan = planned(roster_of("abcd"), PLAIN, computed(FEDERATED, holders=["a", "d"]), "ab")
    with pytest.raises(InputError, match="shows the model to 'd'"):
        Policy(recipients=["analyst", "a", "b"]).check(plan, "a", [])
    assert sum(line.startswith("To every party and to d too") for line in TASKS["train"].disclose(plan)) == 2


def test_the_workers_of_a_roster_without_a_dealer_are_its_parties():
    assert [member.name for member in roster_of("abc").workers(["b", "a"])] == ["b", "a"]


def test_a_propensity_model_and_a_studys_analyses_have_the_jobs_roles(schema):
    weighted = {"formula": "a ~ y", "data": {"weights": {"propensity": "y ~ dirty"}}, "model": {"kind": "linear"}}
    plan = planned(roster_of("abc"), schema, computed(weighted, dealer="a"), "abc")
    assert plan.propensity.topology == plan.topology
    assert plan.topology.dealer == "a"
    study = Study(compute={"dealer": "a"}, analyses={"shared": QUICK, "own": computed(dealer="b")})
    assert [job.compute.dealer for job in study.jobs().values()] == ["a", "b"]


def test_a_folder_of_an_earlier_release_accepts_only_what_it_knew(tmp_path):
    homes = enrolled(tmp_path, "abc", outside="x", with_data="ab")
    (homes["a"].path / POLICY_DEFAULTS).unlink()
    assert answer_of(homes["a"], planned_in(homes, QUICK, "ab")).state == "approved"
    for job, advice in [
        (computed(dealer="c"), "write `dealers: [x, c]` in policy.yaml"),
        (computed(holders=["a", "c"]), "write `holders: [a, c]` in policy.yaml"),
        (computed(SUMS, dealer="none"), "write `dealers: [x, none]` in policy.yaml"),
    ]:
        assert advice in answer_of(homes["a"], planned_in(homes, job, "ab")).reason
        homes["a"].write("policy.yaml", f"auto_approve: all\n{advice.split('`')[1]}".encode())
        assert answer_of(homes["a"], planned_in(homes, job, "ab")).state == "approved"
        homes["a"].write("policy.yaml", b"auto_approve: all")


@pytest.mark.parametrize(
    ("policy", "job", "is_accepted"),
    [
        ("dealers: c\nholders: [a, b]", QUICK, True),
        ("dealers: [d, none]", QUICK, False),
        ("holders: [a, d]", QUICK, False),
        ("dealers: none", SUMS, True),
        ("dealers: c", computed(SUMS, dealer="none"), False),
    ],
)
def test_a_policy_lists_the_dealers_and_holders_that_it_accepts(homes, policy, job, is_accepted):
    homes["z"].write("policy.yaml", policy.encode())
    assert answer_of(homes["z"], planned_in(homes, job, "abcz")).state == ("pending" if is_accepted else "rejected")


def test_a_party_without_data_in_the_job_deals_at_once_but_is_asked_to_hold(homes):
    for name in "cd":
        homes[name].write("policy.yaml", b"datasets: [other]\nleast_rows: 10")
    plan = planned_in(homes, computed(dealer="c", holders=["a", "d"]), "ab")
    assert answer_of(homes["c"], plan).state == "approved"
    request = answer_of(homes["d"], plan)
    assert request.state == "pending"
    described = text_of(describe_request(homes["d"], request))
    assert "reads no table of yours" in described
    assert "Your node holds shares" in described
    assert "none of yours" in text_of(record_of(homes["c"], plan.id))

    homes["c"].write("policy.yaml", b"dealers: [d]")
    assert answer_of(homes["c"], planned_in(homes, computed(dealer="c"), "ab")).state == "rejected"


def test_a_holder_without_data_gets_a_whole_study_and_an_allowance_covers_only_its_roles(homes):
    def plans(**written):
        analyses = {"first": mean_of("a"), "second": mean_of("y")}
        return plans_of(homes["a"], analyses, KEY, parties="ab", roster=homes["a"].roster(), **written).values()

    roles = {"dealer": "c", "holders": ["a", "d"]}
    first = plans(compute=roles)
    assert [answer_of(homes["c"], plan).state for plan in first] == ["approved", "approved"]
    for home in (homes["a"], homes["d"]):
        home.write("policy.yaml", f"disclosure: enforce\n{signers(ana=KEY)}".encode())
        study = send(home, *first)
        assert shown(home, study).count("Any two of a, d and c together") == 1
        Studies(home).approve(study.id, "its owner", allow=9, until=datetime.now(UTC).date())
        assert send(home, *plans(compute=roles, adds_to=study.id)).state == "approved"
        other = send(home, *plans(compute=roles | {"dealer": "b"}, adds_to=study.id))
        assert "did not approve an analysis with b dealing and a, d holding" in other.held


def test_a_mock_gets_the_real_roles_under_its_own_dealers_name(schema):
    def mocked(job, parties):
        plan = planned(roster_of("abc", outside="x"), schema, job, parties)
        return with_roles(job, Checked(job=Job.of(plan.job), warnings=[], roles=plan.roles), ["x"]).get("compute")

    assert mocked(computed(dealer="x"), "abc") is None
    assert mocked(computed(holders=["c", "a"]), "ab") == {"dealer": "dealer", "holders": ["c", "a"]}
    assert mocked(computed(SUMS, dealer="none"), "ab") == {"dealer": "none", "holders": ["a", "b"]}


def test_an_owner_is_told_which_members_could_read_its_rows(homes):
    roster = homes["a"].roster()
    request = answer_of(homes["z"], planned_in(homes, QUICK, "abcz"))
    described = text_of(describe_request(homes["z"], request))
    assert "Any two of a, b and c together could read all the rows" in described
    assert "or the two holders (a and b)" in described
    assert "Your node only gives its input" in described
    assert (
        "The dealer (c) together with any one party (a, b)" in who_could_read(planned_in(homes, QUICK, "ab"), roster)[0]
    )
    assert "no coalition could read the rows" in who_could_read(planned_in(homes, SUMS, "abz"), roster)[0]


def test_an_owner_outside_the_core_needs_little_memory(homes):
    plan = planned_in(homes, QUICK, "abcz")
    check_memory(plan, "z", 250_000_000)
    with pytest.raises(JobError, match=r"at least 0\.80 GB"):
        check_memory(plan, "c", 250_000_000)


def test_a_large_consortium_measures_only_the_links_of_its_default_core():
    assert likely_core(roster_of("abc", "z", outside="x")) == ["a", "b", "c", "x"]
    assert likely_core(roster_of(NINE, default="a")) == ["b", "c", "a"]
    assert likely_core(roster_of(NINE, default="none")) == ["a", "b"]


def test_the_fingerprint_covers_the_new_choices_and_is_otherwise_as_it_was():
    stored = Path(__file__).parents[1] / "stored" / "0e0a2c4" / "north" / "roster.json"
    roster = read_document(stored, Roster)
    assert json.loads(roster.model_dump_json()) == json.loads(stored.read_text())
    assert roster.fingerprint == "5cd75-8927b-b5d8c-98c6b-92e55-23cdc-f056e-a38b6"
    relayed, *others = [member.model_copy(update={"address": None}) for member in roster.members]
    variants = [
        Roster.model_construct(members=[relayed, *others]),
        Roster.model_construct(members=[relayed.model_copy(update={"input_only": True}), *others]),
        Roster.model_construct(members=[relayed, *others], default_dealer="north"),
        Roster.model_construct(members=[relayed, *others], default_dealer="none"),
    ]
    assert len({variant.fingerprint for variant in variants}) == len(variants)


@pytest.mark.slow
def test_owners_alone_enrol_and_one_of_them_only_gives_input(tmp_path):
    homes = {name: Home(tmp_path / name) for name in ("north", "south", "frontend", "small")}
    for port, (name, role) in enumerate([("north", "party"), ("south", "party"), ("frontend", "frontend")], 7000):
        enrolment.initialise(homes[name], name, role, f"10.0.0.1:{port}")
    small = f"--home={homes['small'].path}"
    assert "accepts no connections" in call(
        "mpc-party", "init", "small", "--input-only", "--address=a:1", small, status=2
    )
    call("mpc-party", "init", "small", "--input-only", small)
    file = tmp_path / "roster.json"

    def accept():
        enrolment.edit_roster(file, [home.path / "card.json" for home in homes.values()], [])
        return enrolment.accept(homes["small"], file, read_document(file, Roster).fingerprint)

    assert "input only" in accept()
    assert read_policy(homes["small"]).dealers == ["any"]
    assert "with one of: north, south, none" in call("mpc-party", "roster", "dealer", file, "small", status=2)
    call("mpc-party", "roster", "dealer", file, "north")
    assert "Default dealer: north (CHANGED)" in accept()
    assert "needs torch" in call("mpc-party", "audit", "model-1", small, status=2)

    call("mpc-party", "renew", "--computing", small)
    with pytest.raises(InputError, match="small has no address"):
        accept()
    enrolment.renew(homes["small"], None, 10, input_only=True)
    enrolment.renew(homes["south"], None, 10, input_only=True)
    with pytest.raises(InputError, match="two parties that are not input-only"):
        accept()
