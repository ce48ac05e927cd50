"""The cohort's flow against pandas, and what the disclosure limits hide of it."""

import itertools

import numpy as np
import pandas as pd
import pytest
from support.cluster import secret
from support.disclosure import QUESTIONS, ROWS, TABLE, X, changed, run
from support.oracles import deal, job, private, statistics
from support.owners import run_approved
from support.sites import owners_with

from mpc_service.contract.privacy.disclosure_limits import HIDDEN
from mpc_service.contract.results.flow import FLOW
from mpc_service.contract.tasks.opening import disclosure_of, outputs_of, reconstruct
from parties.learning.disclosure.flow import Flow
from parties.learning.disclosure.guard import Guard
from parties.tensor import SecretTensor

ADULTS = {"column": "age", "at_least": 30}
COUNT = {"rows": {"kind": "count", "column": "x"}}
COMPLETE = "no needed value is missing"


def flow_of(result):
    return [(step.step, step.rows) for step in result.data.flow]


def test_a_regression_counts_its_rows_after_each_step_and_a_small_drop_is_a_breach(clusters):
    table = changed(range(0, ROWS, 8), x=np.nan)
    left = table[table.age >= 30]
    complete = left[left.weeks < left.age].dropna()
    first, second = deal(table, 1, 1)
    spec = job("linear", features=X, incomplete="drop", where=[ADULTS, "weeks < age"], holdout=0.2)
    plan = clusters(2).plan(spec, [pd.concat([first, complete[:2]]), second], duplicates="exact")
    result = run_approved(clusters(2), plan)
    assert flow_of(result) == [
        ("offered", ROWS + 2),
        ("age is at least 30", len(left) + 2),
        ("weeks < age", (left.weeks < left.age).sum() + 2),
        (COMPLETE, len(complete) + 2),
        ("not a duplicate", len(complete)),
    ]
    assert ("counts", "flow") in [(breach.limit, breach.term) for breach in result.disclosure.breaches]
    assert any("The cohort's flow" in line for line in disclosure_of(plan))


def test_a_rule_that_fits_one_person_looks_like_one_that_fits_nobody(enforcing):
    """The same rows are used both times. One row is dropped for its age the first time, and by the next rule then."""
    spec = statistics(COUNT, features=X, incomplete="drop", where=["not is_missing(x)", ADULTS, "weeks < 99"])
    table = changed(range(20, 30), x=np.nan)
    used = table.dropna().age.drop(0).ge(30).sum()
    opened = []
    for age, weeks in [(20, 5), (50, 100)]:
        table.loc[0, ["age", "weeks"]] = age, weeks
        plan = enforcing.plan(spec, deal(table, 1, 1))
        assert [rows for _, rows in flow_of(run_approved(enforcing, plan))] == [ROWS, ROWS - 10, None, used, used]
        opened.append({name: own.tolist() for name, own in reconstruct(plan, enforcing.shares).items()})
    assert opened[0] == opened[1]


def test_no_two_counts_that_are_shown_differ_by_a_few_rows(clusters):
    """Nor does any pattern prove a small drop: each is also that of drops which are all either none or large."""
    plan = clusters(2).plan(statistics(COUNT, where=[ADULTS] * 3), deal(TABLE, 1, 1))
    cases = [drops for drops in itertools.product(range(5), repeat=3) if sum(drops) <= 4]

    def program():
        guard = Guard(plan, owners_with(plan, least_count=2, enforces=True), print)
        by_case = [np.array([[*drops, 0, 0]] * 2) for drops in cases]
        flows = [
            Flow(plan, owners_with(plan, flow=own), secret([100, 0, sum(drops)], 0))
            for own, drops in zip(by_case, cases, strict=True)
        ]
        tested, possible = (SecretTensor.cat([getattr(own, name) for own in flows]) for name in ("tested", "possible"))
        is_small = guard.is_small(tested, possible).reshape(len(cases), -1)
        return [own.protected(guard, is_small[place]).counts for place, own in enumerate(flows)]

    shown = dict(zip(cases, map(tuple, clusters(2).compute(program)), strict=True))
    innocent = {flow for drops, flow in shown.items() if 1 not in drops}
    for drops, flow in shown.items():
        exact = 100 + sum(drops) - np.cumsum([0, *drops, 0, 0])
        assert all(found in (HIDDEN, count) for found, count in zip(flow, exact, strict=True))
        assert 1 not in -np.diff([count for count in (exact[0], *flow) if count != HIDDEN]) or sum(drops) == 1
        assert (flow[0] == HIDDEN) == (sum(drops) < 2)
        assert flow in innocent
    assert shown[2, 0, 2] == (104, HIDDEN, 102, 100, 100, 100)


@pytest.mark.slow
def test_dropped_rows_gives_no_hidden_count_back(enforcing):
    spec = job("linear", features=X, where=["weeks < 99"])
    result = run(enforcing, spec, changed([0], weeks=100))
    assert (result.data.dropped_rows, flow_of(result)[0]) == (None, ("offered", None))
    result = run(enforcing, spec)
    assert (result.data.dropped_rows, [rows for _, rows in flow_of(result)]) == (0, [ROWS] * 3)
    assert not any("flow" in warning for warning in result.warnings)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "aimed"),
    [
        ("rows", {"where": ["not (age == 77 and x > 0)"]}),
        ("columns", {"derive": {"z": "sqrt(76.5 * 9 - age * (8 + (x > 0)))"}, "incomplete": "drop"}),
    ],
)
def test_a_drop_that_is_aimed_by_several_columns_looks_the_same_for_one_row_and_for_none(enforcing, layout, aimed):
    spec = job("linear", features={"z": {"type": "number", "range": [0, 30]}} if "derive" in aimed else X, **aimed)
    for x in (1, -1):
        result = run(enforcing, spec, changed([0], age=77, x=x), layout)
        assert result.rows == ROWS - (x > 0)
        assert (result.data.dropped_rows, flow_of(result)[0][1]) == (None, None)


@pytest.mark.slow
@pytest.mark.parametrize(("layout", "start"), [("columns", "linked"), ("contributed", "offered or contributed")])
def test_rows_on_shares_have_one_step(enforcing, layout, start):
    features = X | {"weeks": QUESTIONS["weeks"]}
    (first, last) = flow_of(run(enforcing, statistics(COUNT, features=features, where=[ADULTS]), layout=layout))
    assert (first, last[1]) == ((start, ROWS), TABLE.age.ge(30).sum())
    assert last[0].startswith(f"age is at least 30; {COMPLETE}")


def test_too_few_rows_have_no_flow_even_if_the_owners_only_warn(clusters):
    plan = clusters(2).plan(statistics(COUNT, where=["weeks > 99"]), deal(changed([0], weeks=100), 1, 1))
    assert run_approved(clusters(2), plan).data is None
    assert not reconstruct(plan, clusters(2).shares)[FLOW].any()


def test_a_private_job_has_no_flow(clusters):
    plan = clusters(2).plan(private(statistics(COUNT, where=[ADULTS])), deal(TABLE, 1, 1))
    assert FLOW not in outputs_of(plan) and not any("flow" in line for line in disclosure_of(plan))
