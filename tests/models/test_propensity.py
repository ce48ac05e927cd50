"""Propensity weights and their balance, against statsmodels and pandas on the pooled table."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from support.oracles import assert_pooled, deal
from support.owners import ask, policy, result_of

from mpc_service.contract.errors import InputError, JobError
from mpc_service.contract.tasks.additions import opens_stopping_bits
from mpc_service.contract.validation.plans import parse_plan

PROPENSITY = "treated ~ age + log(cost) + ward"


def cohort(rows=500):
    """Age and cost confound the treatment. Costs have a heavy tail, and some ages are missing."""
    random = np.random.default_rng(1)
    table = pd.DataFrame({"age": random.integers(20, 90, rows), "cost": random.lognormal(5, 1.5, rows).round(2) + 1})
    table["ward"] = random.choice(list("abc"), rows, p=[0.5, 0.4, 0.1])
    risk = (table.age - 55) / 25 + 0.3 * (np.log(table.cost) - 5)
    table["treated"] = 1 * (risk + (table.ward == "b") + random.logistic(size=rows) > 0.8)
    table["ill"] = 1 * (risk - 0.7 * table.treated + random.logistic(size=rows) > 0)
    table.loc[:11, "age"] = np.nan
    return table


def weighted(propensity=PROPENSITY, **data):
    declared = {"cost": {"type": "number", "range": [1, 1e5]}}
    data = {"weights": {"propensity": propensity}, "incomplete": "drop", "features": declared, **data}
    return {"formula": "ill ~ treated", "data": data, "model": {"kind": "logistic"}}


def standardised_difference(values, treated, weights, is_number):
    means = [np.average(values[treated == side], weights=weights[treated == side]) for side in (0, 1)]
    return (means[1] - means[0]) / np.sqrt(values.groupby(treated).var(ddof=int(is_number)).mean())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:cov_type not fully supported")
def test_the_weighted_fit_and_the_balance_are_those_of_the_pooled_table(clusters):
    with policy(clusters(2)):
        plan = clusters(2).plan(weighted(), deal(cohort(), 3, 2))
        result = result_of(clusters(2), weighted(), deal(cohort(), 3, 2))
    clusters(2).assert_cost_is_quoted(plan)

    table = cohort().dropna()
    score = smf.logit("treated ~ age + np.log(cost) + ward", table).fit(disp=0).predict(table)
    part = table.treated.mean()
    weights = np.where(table.treated, part / score, (1 - part) / (1 - score))
    fit = smf.glm("ill ~ treated", table, family=sm.families.Binomial(), var_weights=weights).fit(cov_type="HC0")
    assert_pooled(
        result.model, *(dict(zip(["intercept", "treated"], own, strict=True)) for own in (fit.params, fit.bse))
    )
    assert result.model.rows == len(table)
    assert result.model.effective_rows == pytest.approx(weights.sum() ** 2 / (weights**2).sum(), abs=1)

    inputs = {"age": table.age, "log(cost)": np.log(table.cost)}
    inputs |= {f"ward={ward}": 1.0 * (table.ward == ward) for ward in "bc"}
    assert list(result.model.balance) == list(inputs)
    for name, values in inputs.items():
        expected = [
            standardised_difference(values, table.treated, own, "=" not in name) for own in (weights**0, weights)
        ]
        assert list(dict(result.model.balance[name]).values()) == pytest.approx(expected, abs=1e-3)


@pytest.mark.slow
def test_the_propensity_model_keeps_to_the_disclosure_limits(clusters):
    table = cohort()
    table.loc[table.ward == "c", "treated"] = 1 * (np.arange((table.ward == "c").sum()) % 20 == 5)
    with policy(clusters(2)):
        balance = result_of(clusters(2), weighted(), deal(table, 1, 1)).model.balance
        assert [name for name, own in balance.items() if own.before is None] == ["ward=b", "ward=c"]

        table.loc[100, "ward"] = "d"
        wards = {"ward": {"type": "category", "values": list("abcd")}}
        with pytest.raises(InputError, match="disclosure limit 'cell': 'ward'"):
            result_of(clusters(2), weighted("treated ~ ward", features=wards), deal(table, 1, 1))


@pytest.mark.slow
def test_one_treatment_for_all_is_named_as_the_cause(clusters):
    with pytest.raises(InputError, match="treatment 'treated' is the same in all rows"):
        clusters(2).train(weighted("treated ~ age", where=["treated == 1"]), deal(cohort(), 1, 1))


def test_an_owner_holds_the_propensity_model_to_its_job_and_to_the_policy(clusters):
    plan = clusters(2).plan(weighted(), deal(cohort(), 1, 1))
    with policy(clusters(2), "columns: [ill, treated, age, ward]"):
        assert "cost" in ask(clusters(2).homes[0], plan).reason

    other = clusters(2).plan(weighted("treated ~ age"), deal(cohort(), 1, 1))
    for swapped in (other.propensity_job, None):
        with pytest.raises(JobError, match="propensity model"):
            parse_plan(plan.model_copy(update={"propensity_job": swapped}).model_dump_json())


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (weighted("treated ~ agee"), "data.weights.propensity.*did you mean 'age'"),
        (weighted("ward ~ age"), "more than two values"),
        (weighted(holdout=0.2), "for all the rows"),
        (weighted() | {"gate": 0.6}, "data.weights: the release gate"),
        (weighted() | {"model": {"kind": "logistic", "class_weight": "balanced"}}, "undo the balance"),
    ],
)
def test_weights_that_cannot_be_made_are_refused(clusters, spec, message):
    with pytest.raises((JobError, ValueError), match=message):
        clusters(2).plan(spec, deal(cohort(), 1, 1))


def test_a_fixed_number_of_passes_holds_for_the_propensity_model_too(clusters):
    plan = clusters(2).plan(weighted() | {"training": {"iterations": 12}}, deal(cohort(), 1, 1))
    assert plan.propensity.model.steps == 12 and not opens_stopping_bits(plan)
