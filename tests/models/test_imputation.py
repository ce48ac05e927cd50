"""Multiple imputation: the pooling on shares against the same completed tables, and the owners' imputer."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from lifelines import NelsonAalenFitter
from scipy import stats
from support.imputation import TRUTH, completed_tables, inputs_of, rubin, with_gaps
from support.oracles import assert_pooled, deal, job
from support.owners import ask, policy, refusal_of, result_of, run_approved
from support.r import run_r

from mpc_service.contract.errors import JobError
from mpc_service.contract.job.design import SPAN
from mpc_service.contract.tasks.opening import disclosure_of
from mpc_service.contract.validation.draft import Job
from parties.data.chained_equations import ChainedEquations
from parties.data.encoding import encode_table
from parties.data.imputation import SiteImputer, label_predictors
from parties.node.requests import Requests
from parties.node.vault import Vault

WARD = {"ward": {"type": "category", "values": list("abc")}}
X = {"x": {"type": "number", "range": [-50, 50]}}
FEATURES = X | {"sex": {"type": "number", "range": [0, 1]}, "z": {"type": "number", "range": [-9, 9]}} | WARD


def imputed(kind="logistic", label=None, model=None, **data):
    return job(kind, label, model, **{"features": FEATURES, "incomplete": "multiple", "imputations": 3} | data)


def own_rows(cluster, plan, rank, secret):
    vault = Vault(cluster.homes[rank])
    return encode_table(plan, cluster.parties[rank], vault.read("data", vault.fingerprint("data")), secret).rows


def tables_of_the_job(cluster, plan):
    """Yield the raw inputs and the encoded label of each table that the owners completed in the last job."""
    secrets = [Requests(home).find(plan.id).split for home in cluster.homes[:-1]]
    imputers = [SiteImputer(plan, own_rows(cluster, plan, rank, secret), secret) for rank, secret in enumerate(secrets)]
    origins, units = np.array([(group.origin, group.unit) for group in plan.design.features]).T
    for number in range(plan.job.data.imputation_count):
        rows = np.concatenate([own.completed(number).encoded("training", slice(None)) for own in imputers])
        yield rows[:, : len(units)] * units + origins, rows[:, len(units) :]


def assert_rubins(model, names, pooled):
    assert_pooled(model, dict(zip(names, pooled.estimates, strict=True)), dict(zip(names, pooled.errors, strict=True)))
    assert [model.imputation.degrees_of_freedom[name] for name in names] == pytest.approx(
        pooled.degrees_of_freedom, 0.02
    )
    assert [np.ptp(model.intervals[name]) / 2 for name in names] == pytest.approx(pooled.margins, 0.02)
    assert model.log_likelihood is None


@pytest.mark.slow
def test_a_logistic_model_is_pooled_as_mice_pools_the_same_tables(enforcing):
    table = with_gaps(300, 0)
    table.loc[:5, "y"] = np.nan
    spec = imputed(model={"contrasts": {"gap": "ward=b - ward=c"}}, imputations=4, interactions=[["x", "sex"]])
    plan = enforcing.plan(spec, deal(table, 1, 1))
    result = run_approved(enforcing, plan)
    model = result.model

    tables = list(tables_of_the_job(enforcing, plan))
    fits = [sm.Logit(label[:, 1] / SPAN, sm.add_constant(inputs)).fit(disp=0) for inputs, label in tables]
    pooled = rubin([fit.params for fit in fits], [fit.cov_params() for fit in fits], 294 - 7)
    assert_rubins(model, ["intercept", *plan.design.input_names], pooled)
    assert all(inputs[:, 5] == pytest.approx(inputs[:, 0] * inputs[:, 1]) for inputs, _ in tables)
    assert (model.rows, result.data.imputed_cells) == (294, table[6:].isna().sum().sum())

    weights = np.array([0, 0, 0, 0, 1, -1, 0])
    gap = rubin([[fit.params @ weights] for fit in fits], [[[fit.t_test(weights).sd[0, 0] ** 2]] for fit in fits], 287)
    assert model.contrasts["gap"].standard_error == pytest.approx(gap.errors[0], 0.02)
    assert np.ptp(model.contrasts["gap"].interval) / 2 == pytest.approx(gap.margins[0], 0.02)

    increase = np.trace(np.linalg.solve(pooled.within[4:6, 4:6], pooled.between[4:6, 4:6])) / 2
    chi2 = pooled.estimates[4:6] @ np.linalg.solve(pooled.within[4:6, 4:6], pooled.estimates[4:6]) / (1 + increase)
    assert model.terms["ward"].chi2 == pytest.approx(chi2, 0.02)
    denominator = min(287, 4 + 2 * (1 + (2 / 3) / increase) ** 2)
    assert model.terms["ward"].p == pytest.approx(stats.f.sf(chi2 / 2, 2, denominator), 0.02)
    assert model.terms["x"].p == pytest.approx(model.p_values["x"])
    assert "draw x:sex towards 0" in " ".join(result.warnings)
    assert "passes the fit to each of the 4 completed tables takes" in " ".join(disclosure_of(plan))

    stacked = pd.concat(
        pd.DataFrame(inputs, columns=list("abcdef")).assign(y=label[:, 1] / SPAN, table=number)
        for number, (inputs, label) in enumerate(tables)
    )
    code = """fits <- lapply(split(d, d$table), function(own) glm(y ~ a + b + c + d + e + f, binomial, own))
    as.list(mice::pool(mice::as.mira(fits))$pooled[c("df", "fmi")])"""
    mice = run_r(code, d=stacked)
    assert list(model.imputation.degrees_of_freedom.values()) == pytest.approx(mice["df"], 0.02)
    assert list(model.imputation.missing_information.values()) == pytest.approx(mice["fmi"], abs=0.005)


@pytest.mark.slow
def test_a_linear_model_is_pooled_and_quoted(clusters):
    cluster = clusters(2)
    plan = cluster.plan(imputed("linear", features=X), deal(with_gaps(200, 1, is_binary=False), 1, 1))
    model = cluster.run(plan)[0].model
    unit, origin = plan.design.label.unit, plan.design.label.origin
    fits = [sm.OLS(y * unit + origin, sm.add_constant(x)).fit() for x, y in tables_of_the_job(cluster, plan)]
    pooled = rubin([fit.params for fit in fits], [fit.cov_params() for fit in fits], 198)
    assert_rubins(model, ["intercept", "x"], pooled)
    assert pooled.between[1, 1] > 0
    cluster.assert_cost_is_quoted(plan)


def test_gaps_get_whole_levels_that_follow_from_the_seed():
    table = with_gaps(150, 2)
    values = inputs_of(table).assign(y=table.y).to_numpy(float)
    first, again, second = (ChainedEquations(values).completed(seed) for seed in (1, 1, 2))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, second)
    assert np.array_equal(first[~np.isnan(values)], values[~np.isnan(values)])
    assert set(first[:, 1]) == {0, 1}
    assert set(map(tuple, first[:, 3:5])) == {(0, 0), (1, 0), (0, 1)}


def test_imputations_vary_with_the_uncertainty_of_the_parameters():
    """With 40 of 400 values, the mean's total variance is that of 40. Without drawn parameters it is a fifth of it."""
    random = np.random.default_rng(0)
    values = np.column_stack([np.append(random.normal(size=40), np.full(360, np.nan)), np.arange(400) % 2])
    equations = ChainedEquations(values)
    means = [equations.completed(seed)[:, 0].mean() for seed in range(100)]
    assert np.var(means) + 1 / 400 == pytest.approx(np.nanvar(values[:, 0]) / 40, rel=0.4)


def test_the_label_is_among_the_predictors(clusters):
    random = np.random.default_rng(0)
    table = pd.DataFrame({"y": random.normal(size=200)})
    table["x"] = (table.y + random.normal(size=200) / 3).mask(np.arange(200) % 2 == 0)
    plan = clusters(2).plan(imputed("linear", features=X), [table, table])
    rows = SiteImputer(plan, own_rows(clusters(2), plan, 0, ""), "").completed(0).encoded("training", slice(None))
    assert np.corrcoef(rows.T)[0, 1] > 0.9


def test_a_time_predicts_as_its_event_and_its_cumulative_hazard(clusters):
    random = np.random.default_rng(0)
    table = with_gaps(80, 3).assign(stop=random.integers(11, 30, 80), start=random.integers(0, 15, 80) - 0.5)
    table["start"] = table.start.clip(0, table.stop - 0.5)
    label = {"column": "stop", "type": "survival", "event": "y", "start": "start", "range": [0, 40]}
    plan = clusters(2).plan(imputed("cox", label, features=X), [table, table])
    encoded = own_rows(clusters(2), plan, 0, "").encoded("training", slice(None))
    events, hazards = label_predictors(plan, encoded[:, 1:]).T
    fit = NelsonAalenFitter(nelson_aalen_smoothing=False).fit(table.stop, table.y, entry=table.start)
    expected = fit.cumulative_hazard_at_times(table.stop).to_numpy() - fit.cumulative_hazard_at_times(table.start)
    assert np.sort(hazards + 100 * events) == pytest.approx(np.sort(expected.to_numpy() + 100 * table.y))


@pytest.mark.parametrize("case", ["rare level", "few donors"])
def test_the_limits_count_observed_values(enforcing, case):
    table = with_gaps(200, 4)
    if case == "rare level":  # Its copies would make it common.
        table["ward"] = table.ward.replace("a", np.nan)
        table.loc[[0, 1, 199], "ward"] = "a"
    else:
        table.loc[:99, "x"] = np.nan
        table.loc[:2, "x"] = [0.1, 0.2, 0.3]
    limit = {"rare level": "'cell': 'ward'", "few donors": "'donors': 'x'"}[case]
    assert limit in refusal_of(result_of, enforcing, imputed(features=X | WARD), deal(table, 1, 1))


@pytest.mark.slow
def test_copies_of_an_outlier_do_not_hide_its_leverage(enforcing):
    """A bootstrap sample can lack the outlier, so this looks for a table in which every imputation copies it."""
    table = with_gaps(200, 4)
    table["x"] /= 4
    table.loc[:99, "x"] = np.nan
    for first in range(40):
        own = table.copy()
        own.loc[first : first + 4, "x"] = [49, 0.1, 0.2, 0.3, 0.4]
        plan = enforcing.plan(imputed(features=X), deal(own, 1, 1))
        for home in enforcing.homes[:-1]:
            ask(home, plan)
        if all((inputs > 40).sum() > 2 for inputs, _ in tables_of_the_job(enforcing, plan)):
            break
    else:
        pytest.fail("no table has copies in every imputation")
    assert "'leverage': 'x'" in refusal_of(run_approved, enforcing, plan)


def test_a_column_that_a_site_lacks_is_refused(clusters):
    north, south = deal(with_gaps(200, 5), 1, 1)
    reason = "each site imputes from its own rows alone"
    for lacking in (south.drop(columns="x"), south.assign(x=np.nan)):
        with pytest.raises(JobError, match=f"'x' .*at site1.*{reason}"):
            clusters(2).plan(imputed(), [north, lacking])
    emptied = imputed(where=["z <= 0"]), [north, south.assign(x=south.x.mask(south.z <= 0))]
    with pytest.raises(Exception, match=f"no selected row has a value of 'x', and {reason}"):
        result_of(clusters(2), *emptied)
    with policy(clusters(2)) as cluster:
        assert "'donors': 'x'" in refusal_of(result_of, cluster, *emptied)


@pytest.mark.parametrize(
    ("spec", "reason"),
    [
        (imputed(imputations=2), "give 3 or more"),
        (imputed(incomplete="drop"), "data.imputations goes with multiple"),
        (imputed(holdout=0.2), "no fair metrics"),
        (imputed(group="family"), "no account of groups"),
        (imputed(weights="w"), "no account of weights"),
        (imputed("trees"), "this is for a regression"),
        (imputed(split="columns", id="id"), "needs a split by rows"),
        (imputed() | {"release": "none"}, "cannot stay as shares"),
        (imputed() | {"privacy": {"epsilon": 1}}, "private training lacks this"),
        ({"task": "statistics", "data": {"incomplete": "multiple"}, "statistics": {"n": {"kind": "count"}}}, "no use"),
    ],
)
def test_it_is_refused_where_it_does_not_apply(spec, reason):
    with pytest.raises(JobError, match=reason):
        Job.model_validate(spec)


@pytest.mark.data
def test_bias_and_coverage():
    """The bias is measured to 0.07 standard errors."""
    gaps, covered = [], []
    truth = np.array(list(TRUTH.values()))
    for seed in range(200):
        tables = completed_tables([with_gaps(400, seed)], 3, seed)
        fits = [sm.Logit(label, sm.add_constant(inputs)).fit(disp=0) for inputs, label in tables]
        pooled = rubin([fit.params for fit in fits], [fit.cov_params() for fit in fits], 394)
        gaps.append((pooled.estimates[1:] - truth) / pooled.errors[1:])
        covered.append(np.abs(pooled.estimates[1:] - truth) < pooled.margins[1:])
    print(f"bias in standard errors {np.mean(gaps, 0).round(2)}, coverage {np.mean(covered, 0)}")
    assert np.abs(np.mean(gaps, 0)).max() < 0.3
    assert np.mean(covered, 0).min() > 0.9
    assert 0.93 < np.mean(covered) < 0.975
