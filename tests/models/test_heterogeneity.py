"""Site heterogeneity, against R's fits at each site and metafor's meta-analysis of them."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
from support.cluster import enrol_with_data, plan_of
from support.oracles import NUMBER, job
from support.owners import policy, result_of
from support.r import run_r

from mpc_service.contract.errors import InputError, JobError
from mpc_service.contract.job.schema import Schema
from parties.data.encoding import encode_table
from parties.learning.local.heterogeneity import site_figures
from parties.learning.local.holding import Holding
from parties.node.policy import Policy
from parties.node.vault import Vault

FEATURES = {"x": {"type": "number"}, "z": {"type": "number"}, "ward": {"type": "category", "values": ["a", "b", "c"]}}
SURVIVAL = {"column": "weeks", "type": "survival", "event": "y"}
FIRTH = "glm(y ~ x + z + ward, binomial, own, method = brglm2::brglmFit, type = 'AS_mean')"


def sites(effects=(1.5, 0.2, -0.3), rows=(150, 90, 60)):
    """Each site's table. `z` has heavy tails, and the last site has nobody in ward c."""
    random = np.random.default_rng(0)
    tables = []
    for effect, count in zip(effects, rows, strict=True):
        table = pd.DataFrame({"x": random.integers(2, size=count), "z": 50 + random.standard_t(2, count).round(2)})
        table["ward"] = random.choice(list("abc")[: 2 if len(tables) == 2 else 3], count)
        score = effect * table.x + 0.2 * (table.z - 50).clip(-5, 5)
        table["y"] = 1 * (score + random.logistic(size=count) > 0.3)
        table["years"] = random.uniform(1, 3, count).round(2)
        table["visits"] = random.poisson(np.exp(score) * table.years)
        table["weeks"] = np.ceil(random.exponential(6 * np.exp(-score)))
        tables.append(table)
    return tables


def assert_as_in_r(found, fit, tables, term="x"):
    oracle = run_r(
        f"""rows <- sapply(split(table, table$site), function(own) {{
               fit <- {fit}; c(coef(fit)[['{term}']], sqrt(vcov(fit)['{term}', '{term}'])) }})
           pooled <- metafor::rma(rows[1, ], sei = rows[2, ], method = 'DL')
           with(pooled, list(estimate = beta[1], error = se, tau2 = tau2, i2 = I2 / 100, q = QE, sites = t(rows)))""",
        table=pd.concat([table.assign(site=place) for place, table in enumerate(tables)]),
    )
    assert abs(found.estimate - oracle["estimate"]) < 0.005 * oracle["error"]
    ours = [found.standard_error, found.tau2, found.i2, found.test.chi2]
    assert ours == pytest.approx([oracle[name] for name in ("error", "tau2", "i2", "q")], rel=0.002, abs=1e-9)
    return oracle


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "label", "keys", "data", "fit"),
    [
        ("logistic", None, {"firth": True}, {}, FIRTH),
        ("linear", NUMBER | {"column": "weeks"}, {"heterogeneity": "z"}, {}, "lm(weeks ~ x + z + ward, own)"),
        pytest.param(
            "poisson",
            NUMBER | {"column": "visits"},
            {},
            {"exposure": {"column": "years", "range": [1, 3]}},
            "glm(visits ~ x + z + ward + offset(log(years)), poisson, own)",
        ),
        ("cox", SURVIVAL, {"ties": "efron"}, {}, "survival::coxph(survival::Surv(weeks, y) ~ x + z + ward, own)"),
    ],
    ids=["firth", "linear", "poisson", "cox"],
)
def test_the_pooled_figures_are_those_of_metafor(clusters, kind, label, keys, data, fit):
    tables = sites()
    model = {"heterogeneity": "x"} | keys
    result, _ = clusters(3).train(job(kind, label, model, features=FEATURES, **data), tables)
    assert_as_in_r(result.model.heterogeneity, fit, tables, model["heterogeneity"])
    assert result.model.heterogeneity.sites is None


@pytest.mark.slow
def test_two_sites_are_pooled_only_if_their_estimates_may_be_shown(clusters):
    tables = sites()
    tables[2].loc[tables[2].x == 1, "y"] = 1
    spec = job("logistic", model={"heterogeneity": "x"}, features=FEATURES)
    result, _ = clusters(3).train(spec, tables)
    assert result.model.heterogeneity is None
    assert any("no meta-analysis of 'x'" in warning and "model.firth" in warning for warning in result.warnings)

    spec["model"]["site_estimates"] = True
    with policy(clusters(3), "site_estimates: true"):
        result = result_of(clusters(3), spec, tables)
    found = result.model.heterogeneity
    oracle = assert_as_in_r(found, "glm(y ~ x + z + ward, binomial, own)", tables[:2])
    shown = [[site.estimate, site.standard_error] for site in found.sites.values() if site]
    np.testing.assert_allclose(shown, oracle["sites"], rtol=1e-3)
    assert any("only 2 of the 3 sites" in warning for warning in result.warnings)


@pytest.mark.slow
def test_an_estimate_that_rests_on_few_rows_is_never_shown(clusters):
    tables = sites()
    tables[2]["x"] = 1 * (np.arange(60) < 4)
    spec = job(
        "linear", NUMBER | {"column": "weeks"}, {"heterogeneity": "x", "site_estimates": True}, features=FEATURES
    )
    with policy(clusters(3), "site_estimates: true", enforce=False):
        warned = result_of(clusters(3), spec, tables).model.heterogeneity
    assert (warned.test.df, warned.sites) == (2, None)
    with policy(clusters(3), "site_estimates: true"):
        enforced = result_of(clusters(3), spec, tables).model.heterogeneity
    assert (enforced.test.df, enforced.sites["site2"]) == (1, None)


@pytest.mark.parametrize(
    ("parties", "model", "message"),
    [
        (2, {"heterogeneity": "x"}, "give away each one's own estimate"),
        (3, {"heterogeneity": "ward"}, "several coefficients; name one, such as 'ward=b'"),
        (3, {"heterogeneity": "wardd"}, "did you mean 'ward'"),
        (3, {"heterogeneity": "x", "errors": "robust"}, "does not go with model.errors"),
        (3, {"site_estimates": True}, "needs this to name a term"),
    ],
)
def test_what_cannot_be_pooled_is_refused(clusters, parties, model, message):
    with pytest.raises((JobError, ValueError), match=message):
        clusters(parties).plan(job("logistic", model=model, features=FEATURES), sites()[:parties])


def wards(**counts):
    """A site with these numbers of rows by ward, of which every other one has `x`."""
    table = pd.DataFrame({"ward": np.repeat(list(counts), list(counts.values()))})
    return table.assign(x=np.arange(len(table)) % 2, y=np.random.default_rng(0).normal(size=len(table)).round(3))


def has_an_estimate_under_the_limits(folder, table, formula, term):
    """Whether a site with this table has an estimate. The other site has many rows of every sort."""
    homes = enrol_with_data(folder, table, pd.concat([table, wards(a=40, b=40, c=40)]).fillna(0))
    vaults = {home.path.name: Vault(home) for home in homes[:2]}
    model = {"kind": "linear", "heterogeneity": term, "site_estimates": True}
    data = {"holdout": 0, "features": {"ward": FEATURES["ward"]} if "ward" in formula else None}
    plan = plan_of({"formula": formula, "data": data, "model": model}, {n: v.catalogue() for n, v in vaults.items()})
    own = encode_table(plan, "north", vaults["north"].read("data", vaults["north"].fingerprint("data")), "secret")
    own = dataclasses.replace(own, least_count=5, enforces=True)
    return bool(site_figures(Holding("north", plan, own, b""))[2])


@pytest.mark.parametrize(
    ("table", "formula", "term", "has_estimate"),
    [
        (wards(a=3, b=30, c=30), "y ~ ward", "ward=b", False),
        (wards(a=30, b=30, c=1), "y ~ ward", "ward=b", True),
        (wards(a=6, b=30, c=30), "y ~ x*ward", "x", False),
        (wards(a=3, b=30, c=1), "y ~ x + ward", "x", True),
        # All rows that have x have z, but for one, so the estimate sets that row against the five without either.
        (wards(a=60).assign(x=[0] * 5 + [1] * 55, z=[0] * 6 + [1] * 54), "y ~ x + z", "x", False),
    ],
    ids=["a rare reference", "another rare level", "a rare cell", "rare covariates", "one row by a covariate"],
)
def test_a_site_has_no_estimate_that_compares_a_few_of_its_rows(tmp_path, table, formula, term, has_estimate):
    assert has_an_estimate_under_the_limits(tmp_path, table, formula, term) == has_estimate


@pytest.mark.parametrize("term", ["z", "z'", "rcs(z)"])
def test_a_spline_is_no_effect_to_pool(term):
    schema = Schema(rows=100, columns=dict.fromkeys("yz", {"type": "number", "range": [0, 100]}))  # noqa: RUF024
    spec = {"formula": "y ~ rcs(z, [40, 50, 60])", "model": {"kind": "linear", "heterogeneity": term}}
    with pytest.raises(JobError, match="is a spline or a part of one"):
        plan_of(spec, {site: {"data": schema} for site in "abc"})


def test_a_stored_model_does_not_ask_again_for_the_sites_estimates():
    schema = Schema(rows=100, columns=dict.fromkeys("yz", {"type": "number", "range": [0, 100]}))  # noqa: RUF024
    catalogues = {site: {"data": schema} for site in "abc"}
    model = {"kind": "linear", "heterogeneity": "z", "site_estimates": True}
    trained = plan_of({"formula": "y ~ z", "model": model}, catalogues)
    with pytest.raises(InputError, match="a site's own estimate"):
        Policy().check(trained, "a", [])
    card = trained.model.card
    Policy().check(plan_of({"task": "evaluate", "model": {"id": card.id}}, catalogues, source=card), "a", [])
