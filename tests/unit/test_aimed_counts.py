"""What an analyst sees of a job whose expression is aimed at one person must not depend on that person's secret."""

import pytest
from support.formulas import Owners, patients, regression, small_sets
from support.oracles import deal, statistics

from mpc_service.contract.errors import JobError
from mpc_service.contract.privacy.aimed_counts import can_aim_incomplete_rows, can_aim_rules
from parties.data.encoding import encode_table

TABLE = patients()
PERSON = TABLE.iloc[0]
NUMBER = {"type": "number", "range": [-2000, 2000]}
AGE_IS_A_CODE = {"age": {"type": "number", "missing": [77]}}


@pytest.fixture(scope="module")
def worlds(tmp_path_factory):
    """The owners of two tables, which differ only in whether the person aged 77 has `hiv`."""
    other = TABLE.assign(hiv=[0, *TABLE.hiv[1:]])
    return [Owners(tmp_path_factory.mktemp("rows"), deal(table, 1, 1)) for table in (TABLE, other)]


def on(expression, features=None, **data):
    return regression("cost ~ z", "linear", derive={"z": expression}, features={"z": NUMBER} | (features or {}), **data)


def seen(owners, spec):
    """Which changes the result has as "at most a few", and which as more."""
    inputs = encode_table(owners.plan(spec), "site0", owners.snapshots["site0"], "", enforced_count=5)
    offered, used, _ = inputs.changes
    return (offered > 0).tolist(), (used >= 5).tolist(), inputs.fault


@pytest.mark.parametrize(
    "spec",
    [
        on("sqrt((76.5 - age) * hiv)"),
        on("ifelse(hiv == 1, sqrt(76.5 - age), weight)"),
        on("hiv / (age - 77)", {"hiv": {"type": "number", "missing": [0]}}),
        on("1 / ((age - 77) * hiv)", {"hiv": {"type": "number", "missing": [0]}}),
        on("ifelse(hiv == 1, age, weight)", AGE_IS_A_CODE, incomplete="impute"),
        on("sqrt(age * hiv - 77 + 1000 * (party == 'site1'))"),
        regression("cost ~ sex", "linear", where=["age != 77 or 1 / hiv > 0"]),
        on("coalesce(1 / (age - 77), 0) + hiv", {"hiv": {"type": "number", "missing": [0]}}),
        regression("weight ~ log((age - 77)^2 + (1 - hiv) + 1e-11 * cost)", "linear"),
        regression("Surv(hiv, abs(age - 77) + 0.5, sex) ~ cost", "cox"),
        statistics({"z": {"kind": "mean", "column": "z"}}, derive={"z": "(age - 77)^2 + (1 - hiv) + 1e-12"}),
    ],
)
def test_no_count_of_changed_values_and_no_fault_tells_the_secret(worlds, spec):
    assert seen(worlds[0], spec) == seen(worlds[1], spec)


@pytest.mark.parametrize(
    "spec",
    [
        on("sqrt((76.5 - age) * hiv)", incomplete="impute"),
        on("ifelse(hiv == 1, age, weight)", AGE_IS_A_CODE, incomplete="impute"),
        on(
            f"ifelse(age > 70, ifelse(cp == {PERSON.cp}, ifelse(ward == '{PERSON.ward}', "
            f"ifelse(sex == {PERSON.sex}, weight + 100 * hiv, weight), weight), weight), weight)"
        ),
    ],
)
def test_a_gap_or_a_branch_that_fits_one_person_is_refused_whatever_the_secret_is(worlds, spec):
    assert [small_sets(owners, spec) for owners in worlds] == [{"z"}, {"z"}]


def test_honest_expressions_keep_their_counts_of_zero_and_pass(worlds):
    spec = on("weight / `body height`^2", where=["age >= 30", "sex == 0 or sex == 1"])
    plan = worlds[0].plan(spec)
    assert not (can_aim_rules(plan) or can_aim_incomplete_rows(plan) or any(seen(worlds[0], spec)[0]))
    by_sex = "ifelse(sex == 1, ifelse(weight < 70, weight, age), ifelse(weight < 80, sqrt(cost), age))"
    assert not small_sets(worlds[0], on(by_sex, incomplete="impute"))


def test_a_derived_column_takes_no_code_for_a_missing_value(worlds):
    coded = {"z": NUMBER | {"missing": [177]}}
    derive = {"z": "age + 100 * hiv"}
    for formula in ("cost ~ z", "cost ~ I(z / 10)"):
        with pytest.raises(JobError, match="'z' is derived, and takes no codes"):
            worlds[0].plan(regression(formula, "linear", derive=derive, features=coded))
