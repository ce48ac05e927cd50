"""What planning makes of a formula, and what a node checks of it by itself."""

import json
from unittest import mock

import numpy as np
import patsy
import pytest
from support.cluster import plan_of
from support.formulas import Owners, patients, regression, small_sets
from support.oracles import deal, statistics

from mpc_service.contract.errors import JobError
from mpc_service.contract.job.contributions import Contributed, Terms
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.privacy.row_sets import terms_of
from mpc_service.contract.validation.draft import Job
from mpc_service.contract.validation.formula_jobs import departure_from_formula
from mpc_service.contract.validation.plans import check_plan
from mpc_service.contract.validation.signed_jobs import departure, narrowing
from parties.data.encoding import encode_table
from parties.node import selections
from parties.node.policy import Policy

TABLE = patients()
BMI = "weight / `body height`^2"


@pytest.fixture(scope="module")
def owners(tmp_path_factory):
    return Owners(tmp_path_factory.mktemp("rows"), deal(TABLE, 1, 1))


@pytest.fixture(scope="module")
def linked(tmp_path_factory):
    first = ["age", "hiv", "weight"]
    return Owners(tmp_path_factory.mktemp("columns"), [TABLE[["id", *first]], TABLE.drop(columns=first)])


def test_terms_coefficients_and_references_have_their_names(owners):
    formula = "num > 0 ~ sex*rcs(age, [40, 50, 60]) + C(cp, ref=4) + I(cost/10) + cut(weight, [80]) + party + sex:ward"
    plan = owners.plan(regression(formula, features={"weight": {"type": "number", "range": [30, 130]}}))
    names = np.array(plan.design.input_names)
    assert {term: names[places].tolist() for term, places in plan.design.terms.items()} == {
        "sex": ["sex"],
        "rcs(age)": ["age", "age'"],
        "cp": ["cp=1", "cp=2", "cp=3"],
        "I(cost/10)": ["I(cost/10)"],
        "weight": ["weight=[80,130)"],
        "party": ["party=site1"],
        "sex:ward": ["sex:ward=icu", "sex:ward=west"],
        "sex:rcs(age)": ["sex:age", "sex:age'"],
    }
    assert plan.design.references == {"cp": "4", "weight": "[30,80)", "party": "site0"}
    assert set(plan.columns_of("site0")) == {"num", "sex", "age", "cp", "cost", "weight", "party", "ward"}
    assert owners.plan(plan.job.model_dump()).job == plan.job


@pytest.mark.slow
@pytest.mark.parametrize("terms", ["ward:age", "ward + ward:age", "C(cp):ward", "(age + sex):hiv", "ward*sex*C(cp)"])
def test_interactions_span_what_patsy_makes_of_them(owners, terms):
    plan = owners.plan(regression(f"cost ~ {terms}", "linear"))
    table = owners.checked(plan)
    raw = table.raw(np.arange(200))[:, :-1]
    left, right = plan.design.factor_columns
    ours = np.column_stack([np.ones(200), raw, raw[:, left] * raw[:, right]])
    theirs = np.asarray(patsy.dmatrix(terms, TABLE[:200]))
    ranks = [np.linalg.matrix_rank(matrix) for matrix in (ours, theirs, np.hstack([ours, theirs]))]
    assert ranks == [theirs.shape[1]] * 3
    assert ours.shape[1] == theirs.shape[1] + (terms == "C(cp):ward")  # R too leaves that one to be found redundant.


def test_the_label_follows_from_the_kind(owners):
    def label(formula, kind):
        return owners.plan(regression(formula, kind)).job.data.label

    assert label("hiv ~ age", "logistic").type == "binary"
    assert label("hiv ~ age", "linear").type == "number"
    assert label("num ~ age", "logistic").values == ["0", "1", "2", "3"]
    assert label("min(num, 2) ~ age", "poisson").range == (0, 2)
    assert label("ward ~ age", "trees").values == ["east", "icu", "west"]
    assert label("ifelse(num > 1, 'severe', 'mild') ~ age", "logistic").values == ["severe", "mild"]


def test_what_r_would_read_otherwise_is_refused_or_announced(tmp_path):
    table = TABLE.assign(status=TABLE.hiv + 1, smoker=np.where(TABLE.sex, "yes", "no"))
    owners = Owners(tmp_path, deal(table, 1, 1))

    def notes(formula, kind="logistic", **data):
        return " ".join(owners.plan(regression(formula, kind, **data)).notes)

    with pytest.raises(JobError, match="say which is the event, as in status == 2"):
        notes("Surv(age, status) ~ sex", "cox")
    assert "in the order 'east' < 'icu' < 'west'" in notes("ward ~ age", "ordinal")
    assert not notes(
        "ward ~ age", "ordinal", features={"ward": {"type": "category", "values": ["icu", "east", "west"]}}
    )
    assert "no party publishes 'true' for 'smoker'" in notes("hiv ~ age", where=["smoker != true"])
    assert not notes("hiv ~ age", where=["sex != true"])


WRONG = [
    (regression("hiv ~ sex + agee"), "(did you mean 'age'?) [character 13: hiv ~ sex + >>agee<<]"),
    (regression("hiv ~ bmj", derive={"bmi2": BMI, "bmji": BMI}), "did you mean 'bmji'"),
    (regression("hiv ~ z", derive={"z": "2 * wieght"}), "data.derive.z: there is no column 'wieght'"),
    (regression("hiv ~ age", where=["age > 1", "sexx == 1"]), "data.where.1: there is no column 'sexx'"),
    (regression("hiv ~ age", where=["age + 1"]), "a rule must be true or false"),
    (regression("hiv ~ age", where=["chol == 0"], missing=[0]), "a missing value passes no rule"),
    (regression("age + sex"), "label ~ terms"),
    (regression("hiv ~ age - 1"), "the intercept neither"),
    (regression("hiv ~ 0 + age"), "the intercept neither"),
    (regression("hiv ~ age^2"), "put arithmetic or a test in I()"),
    (regression("hiv ~ ."), "name each column"),
    (regression("hiv ~ age + (1 | ward)"), "random effects are not supported"),
    (regression("hiv ~ rcs(age, 4)"), "none are chosen from the data"),
    (regression("hiv ~ age + rcs(age, [40, 50, 60])"), "used in two forms"),
    (regression("hiv ~ hiv"), "is the label"),
    (regression("hiv ~ C(cp, ref=7)"), "the reference 7 is not among the levels"),
    (regression("hiv ~ age + strata(sex)"), "needs Surv(time, event)"),
    (regression("Surv(age, hiv) ~ sex"), "use kind: cox"),
    (regression("hiv ~ sex", "cox"), "needs Surv(time, event) before the ~"),
    (regression("hiv ~ admitted"), "use days() or year() of it"),
    (regression("hiv ~ age", where=["admitted != '2020-1-1'"]), 'one date, written like "2024-01-31"'),
    (regression("hiv ~ I(ward + 1)"), "column 'ward' is category at site0"),
    (regression("hiv ~ I(1 / (age - 77))"), "declare one, like 'I(1 / (age - 77))': {type: number, range"),
    (regression("hiv ~ age", derive={"sex": "cp > 1"}), "a party has a column of this name"),
    (regression("hiv ~ age", features={"agee": {"type": "number"}}), "'agee' is no party's column and no term"),
    (regression("hiv ~ age", label={"column": "sex", "type": "binary"}), "the formula names another label"),
    (regression("hiv ~ age", exclude=["sex"]), "data.exclude: the formula says"),
    (regression("hiv ~ " + "*".join(f"x{place}" for place in range(40))), "4 factors each"),
    (regression("hiv ~ age", derive={f"z{place}": "1+" * 400 + "age" for place in range(200)}), "100,000 characters"),
    (statistics({"n": {"kind": "count"}}) | {"formula": "hiv ~ age"}, "formula: this is for training a new model"),
]


def test_a_wrong_formula_or_expression_is_refused_with_its_cause(owners):
    for spec, cause in WRONG:
        with pytest.raises(JobError) as refusal:
            owners.plan(spec)
        assert cause in str(refusal.value), spec


def test_only_an_interaction_of_main_effects_spans_owners_and_contributed_rows_take_no_expression(linked):
    keys = {"split": "columns", "id": "id"}
    plan = linked.plan(regression("num > 0 ~ log(age)*sex + age:hiv", **keys))
    assert plan.owners == {"age": "site0", "hiv": "site0", "sex": "site1", "num": "site1"}
    for spec in (regression("hiv ~ age:sex", **keys), regression("hiv ~ sex", where=[f"{BMI} > 20"], **keys)):
        with pytest.raises(JobError, match="one party works out an expression"):
            linked.plan(spec)
    with pytest.raises(JobError, match="several parties"):
        check_plan(plan.model_copy(update={"owners": plan.owners | {"hiv": "site1"}}))

    questions = {"age": {"type": "number", "range": [0, 120]}, "hiv": {"type": "category", "values": [0, 1]}}
    contributed = Contributed.of(Terms(parties=["a", "b"], columns=questions), [("0" * 32, 50)])
    assert plan_of(regression("hiv ~ cut(age, [50])"), {"a": {}, "b": {}}, contributed=contributed).design.inputs == 1
    with pytest.raises(JobError, match="no expression can be worked out"):
        plan_of(regression("hiv ~ log(age)"), {"a": {}, "b": {}}, contributed=contributed)


HONEST = regression(
    "ill ~ sex*age + C(cp, ref=4) + log(chol) + ward:weight",
    derive={"ill": "num > 0"},
    where=["cost > 5"],
    features={"chol": {"type": "number", "missing": [0]}},
)


def tampered(plan, path, value):
    document = json.loads(plan.model_dump_json())
    section = document["job"]["data"]
    for key in path[:-1]:
        section = section[key]
    section[path[-1]] = value
    return Plan.model_validate(document)


@pytest.mark.parametrize(
    ("path", "value"),
    [
        (["features", "hiv"], {"type": "number", "range": [0, 1]}),
        (["features", "cp"], {"type": "category", "values": [1, 2, 3, 4]}),
        (["features", "age", "term"], "sex"),
        (["label", "column"], "hiv"),
        (["interactions"], []),
        (["interactions"], [["sex", "cp"]]),
        (["derive", "log(chol)"], "hiv * (age == 77)"),
        (["derive", "ward=icu:weight"], "hiv"),
    ],
)
def test_a_node_refuses_an_unsigned_plan_that_departs_from_its_formula(owners, path, value):
    plan = owners.plan(HONEST)
    with pytest.raises(JobError, match="formula"):
        check_plan(tampered(plan, path, value))


def test_a_node_finds_what_was_changed_or_narrowed_after_a_formula_was_signed(owners):
    asked = Job.model_validate(HONEST)
    honest = owners.plan(HONEST)

    def objection(plan):
        return departure(asked, plan) or narrowing(asked, plan.job, plan.columns_of("site0"), owners.schemas["site0"])

    assert objection(honest) is None
    for path, value, key in [
        (["derive", "ill"], "hiv > 0", "data.derive.ill"),
        (["where"], ["cost > 6"], "data.where"),
        (["operands", "cost", "missing"], [123.45], "data.operands.cost"),
        (["operands", "chol", "missing"], [], "data.operands.chol"),
        (["operands", "chol", "range"], [300, 301], "data.operands.chol.range"),
        (["features", "log(chol)", "range"], [5.8, 5.9], "data.features.log(chol).range"),
        (["features", "sex"], {"type": "category", "values": [0, 1]}, "data.features.sex.type"),
        (["features", "age", "bins"], [77], "data.features.age.bins"),
    ]:
        assert objection(tampered(honest, path, value)) == key
    fewer_levels = json.loads(json.dumps(HONEST))
    fewer_levels["data"]["operands"] = {"ward": {"values": ["east", "icu"]}}
    assert objection(owners.plan(fewer_levels)) == "data.operands.ward.values"


@pytest.mark.slow
def test_no_node_objects_to_an_honest_plan_of_a_signed_job(tmp_path):
    table = TABLE.astype({"weight": object, "hiv": object}).assign(code=np.resize(["0389", "389", "V10"], len(TABLE)))
    table.loc[:9, ["weight", "hiv"]] = "?"
    owners = Owners(tmp_path, deal(table, 1, 1))
    derive = {
        "bmi": BMI,
        "size": "ifelse(bmi < 25, 'slim', 'large')",
        "stay": "days(admitted, left)",
        "old": "age > 60",
    }
    stay = {"stay": {"type": "number", "range": [0, 100]}}
    wards = {"ward": {"type": "category", "values": ["west", "icu", "east"]}}
    for spec in [
        regression("hiv ~ 1"),
        regression("hiv ~ weight*size + rcs(stay, [5, 20, 40]) + C(old) + party", derive=derive, features=stay),
        regression("size ~ C(ward, ref='icu') + ward2", derive=derive | {"ward2": "code == '0389'"}, features=wards),
        regression("num ~ C(cp, ref=3):weight + size:age + cut(bmi, [25])", "ordinal", derive=derive),
        regression("visits ~ code + offset(log(weight))", "poisson", where=["party != 'x' and not is_missing(hiv)"]),
        regression(
            "Surv(age, age + stay, hiv) ~ sex + strata(ward)",
            "cox",
            derive=derive,
            features=wards,
            label={"type": "survival", "column": "age + stay", "start": "age", "event": "hiv", "range": [0, 200]},
        ),
        statistics({"t": {"kind": "table_one", "columns": ["bmi", "size", "weight"], "by": "old"}}, derive=derive),
    ]:
        asked, plan = Job.model_validate(spec), owners.plan(spec)
        assert departure(asked, plan) is None, spec
        assert narrowing(asked, plan.job, plan.columns_of("site0"), owners.schemas["site0"]) is None, spec
        assert encode_table(plan, "site0", owners.snapshots["site0"], "", enforced_count=5).tallies[0] > 150


def test_the_policy_and_the_differencing_memory_see_through_a_derived_column(owners):
    for keys in ({"derive": {"z": "startswith(id, 'P00')"}}, {"derive": {"z": "age"}, "where": ["id != 'P0007'"]}):
        plan = owners.plan(regression("hiv ~ z", **keys))
        assert Policy().identifiers_in(plan, "site0", owners.schemas["site0"]) == ["id"]

    def digest(formula="hiv ~ z", z="age", **data):
        plan = owners.plan(regression(formula, derive={"z": z}, **data))
        return selections._row_sets(plan, "site0", owners.checked(plan), "snapshot", False)[0].rules

    assert digest() == digest(z="age / 10") == digest("hiv ~ sex")
    # None of these takes a row out, so only the digest can make them wait for the owner, as one that did would.
    digests = [digest(), digest(z="ifelse(age == 77 and sex == 5, null, age)"), digest(z="sqrt(77 - age * hiv)")]
    for rule in ("z < 90", {"column": "z", "at_most": 90}):
        digests += [digest("hiv ~ sex", z, where=[rule]) for z in ("age", "age + hiv")]
    digests += [digest("hiv ~ sex", where=['ward != "389"'], verbatim=codes) for codes in (["ward"], [])]
    digests += [digest(z=f"hiv + {term}") for term in ("is_missing(age)", "is_missing(weight)")]
    assert len(set(digests)) == len(digests)


def test_a_holdout_by_a_tables_own_column_party_has_both_sides_remembered(tmp_path):
    owners = Owners(tmp_path, deal(TABLE.assign(party=["x"] + ["y"] * 399), 1, 1))
    plan = owners.plan(regression("cost ~ sex", "linear", holdout={"column": "party", "in": ["x"]}))
    home = mock.Mock(**{"card.return_value.name": "site0"})
    with mock.patch.multiple(selections, transaction=mock.MagicMock(), History=mock.Mock()):
        found = selections.own_selections(home, plan, owners.checked(plan), owners.snapshots["site0"], "snapshot")
    assert [own.rows.sum() for own in found] == [200, 199, 1]


def test_a_list_that_keeps_or_drops_missing_values_as_r_does_empties_its_levels(owners):
    def ruled_out(rule):
        plan = owners.plan(regression("cost ~ ward", "linear", where=[rule], incomplete="impute"))
        return next(term.ruled_out.tolist() for term in terms_of(plan) if term.name == "ward")

    strict = ruled_out('ward in ["icu", "west"]')
    assert strict == [True, False, False, True]  # The last is the level of missing values.
    assert ruled_out('coalesce(ward in ["icu", "west"], false)') == strict
    assert ruled_out('not coalesce(ward in ["east"], false)') == [True, False, False, False]
    assert not any(ruled_out('coalesce(ward in ["icu", "west"], true)'))


def test_a_test_can_be_a_factor_with_a_slope_for_each_level(owners):
    plan = owners.plan(regression("cost ~ C(age > 60) + C(age > 60):weight", "linear"))
    is_old, weight = TABLE.age[:200] > 60, TABLE.weight[:200]
    expected = np.column_stack([is_old, ~is_old * weight, is_old * weight])
    np.testing.assert_allclose(owners.checked(plan).raw(np.arange(200))[:, :-1], expected)
    assert departure_from_formula(plan.job) is None


@pytest.mark.parametrize(
    "trick",
    [
        "age == 77",
        "SECRET * (age == 77)",
        "sex + SECRET * (age == 77)",
        "sex == 1 or (age == 77 and SECRET == 1)",
        "age + 1000 * (age == 77)",
        "sex + (age + 100 * SECRET > 176)",
        "sex + SECRET / (age - 77.001)",
        "sex + SECRET * exp(-(age - 77)^2)",
        "SECRET * floor(age / 77 + 5)",
        "SECRET * min(age, 76)",
        "SECRET * ((age > 50) + (age > 50 and age < 77))",
        "sex + max(age + 100 * SECRET, 176)",
        "ifelse(age == 77 and SECRET == 1, null, weight)",
    ],
)
def test_an_expression_that_singles_one_person_out_is_refused_whatever_their_secret_is(owners, trick):
    for secret in ("hiv", "(1 - hiv)"):
        data = {"derive": {"z": trick.replace("SECRET", secret)}}
        features = {"z": {"type": "number", "range": [0, 1] if trick == "age == 77" else [-2000, 2000]}}
        assert small_sets(owners, regression("cost ~ z", "linear", features=features, **data)) == {"z"}


@pytest.mark.slow
def test_the_limits_also_cover_pairs_of_columns_close_knots_and_narrow_declarations(owners):
    by_both = {name: {"kind": "mean", "column": "cost", "by": name} for name in "ab"}
    assert small_sets(owners, statistics(by_both, derive={"a": "age > 50", "b": "age > 50 and age != 77"})) == {"a"}
    assert small_sets(owners, regression("hiv ~ rcs(age, [40, 50, 76, 78, 79])")) >= {"age'"}
    for secret in ("hiv", "(1 - hiv)"):
        derive = {"z": f"age + 100 * {secret}"}
        for declared in ({"type": "number", "range": [176, 177]}, {"type": "category", "values": [177], "other": True}):
            spec = statistics({"n": {"kind": "count"}}, derive=derive, features={"z": declared})
            assert small_sets(owners, spec) == {"z"}
        plan = owners.plan(
            regression("cost ~ z", "linear", derive=derive, features={"z": {"type": "number", "range": [0, 176]}})
        )
        offered, used, _ = encode_table(plan, "site0", owners.snapshots["site0"], "", enforced_count=5).changes
        assert offered[0] > 0  # So the result says "at most a few" were clamped, either way.
        assert used[0] == (secret == "hiv")


@pytest.mark.slow
def test_honest_expressions_pass_the_limits(owners):
    derive = {
        "bmi": BMI,
        "size": "ifelse(bmi < 25, 'normal', ifelse(bmi < 30, 'over', 'obese'))",
        "band": "ifelse(age > 75, 'old', ifelse(age > 60, 'old', 'young'))",  # A rare level, merged.
    }
    for formula, where in [
        ("num > 0 ~ rcs(age, [35, 50, 60, 76]) * sex + log(cost) + I(weight^2) + bmi + size + ward:chol", []),
        ("num > 0 or hiv == 1 ~ band + min(cost, 2000) + I(sex == 1 and cp == 2)", []),
        (
            "hiv ~ C(cp) + ward + cut(age, [40, 60]) + size",
            ["cp != 1 and ward not in ['icu']", "age >= 40", "size != 'over'"],
        ),
        ("hiv ~ ifelse(chol > 0, log(chol), null)", ["chol > 0"]),
    ]:
        spec = regression(formula, derive=derive, where=where)
        assert small_sets(owners, spec) == ({"size"} if len(where) > 1 else set()), formula


def test_undefined_and_unfit_values_are_counted_and_no_row_fails_a_job(owners):
    formula = "Surv(age - 40, hiv) ~ log(chol) + C(I(cp - 1))"
    features = {"I(cp - 1)": {"type": "category", "values": [0, 1, 2]}}
    plan = owners.plan(regression(formula, "cox", features=features, where=["1 / (cp - 1) > 0"], missing=[1000, 2.5]))
    table = owners.checked(plan)
    own = TABLE[:200]
    counts = {change.column: rows.sum() for change, rows in table.changes.items() if change.kind == "undefined"}
    selected = own[own.cp > 1]
    assert counts == {
        "1 / (cp - 1) > 0": (own.cp == 1).sum(),
        "log(chol)": (selected.chol == 0).sum(),
        "I(cp - 1)": (selected.cp == 4).sum(),
        "age - 40": (selected.age < 40).sum(),
    }
    assert table.fault is None
    assert table.usable.tolist() == (own.cp.isin([2, 3]) & (own.chol > 0) & (own.age >= 40)).tolist()


@pytest.mark.slow
def test_a_text_among_an_expressions_numbers_is_a_fault_but_under_privacy_only_drops_its_row(tmp_path):
    table = TABLE.astype({"weight": object})
    table.loc[3, "weight"] = "heavy"
    owners = Owners(tmp_path, deal(table, 1, 1))
    spec = regression("hiv ~ I(ifelse(age > 200, weight, age) - 31)", missing=[0.0001, 46])
    assert "'weight' holds text where an expression expects numbers" in str(owners.checked(owners.plan(spec)).fault)
    assert "'weight' holds text" in str(owners.checked(owners.plan(regression("weight != 80 ~ age"))).fault)
    checked = owners.checked(owners.plan(spec | {"privacy": {"epsilon": 1}}))
    assert checked.fault is None
    # Row 0 derives 46, and the job's codes are not for derived values.
    assert np.flatnonzero(~checked.usable).tolist() == sorted({3, *np.flatnonzero(TABLE.age[:200] == 46)})


def test_a_formula_that_leaves_the_holdout_to_the_default_is_told_so(owners):
    def is_told(**data):
        plan = owners.plan({"formula": "cost ~ age", "data": data, "model": {"kind": "linear"}})
        return any("20% of the rows are held out" in note for note in plan.notes)

    assert (is_told(), is_told(holdout=0.2), is_told(holdout=0)) == (True, False, False)
