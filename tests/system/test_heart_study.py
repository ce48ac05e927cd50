"""The reference study at four hospitals that enforce the disclosure limits, against R on the pooled table."""

import numpy as np
import pandas as pd
import pytest
from support import programs
from support.r import run_r
from tableone import TableOne

from mpc_service.contract.results.study import StudyResult

pytestmark = pytest.mark.slow

SITES = ["cleveland", "hungarian", "switzerland", "va"]
ORACLE = """
heart$cp <- factor(heart$cp)
spline <- function(x, knot) {
  (pmax(x - knot, 0)^3 - pmax(x - 60, 0)^3 * (70 - knot) / 10 + pmax(x - 70, 0)^3 * (60 - knot) / 10) / 30^2
}
figures <- function(fit, covariance = vcov(fit)) cbind(coef(fit), sqrt(diag(covariance))[names(coef(fit))])
wald <- function(fit, pattern) {
  own <- grep(pattern, names(coef(fit)))
  drop(coef(fit)[own] %*% solve(vcov(fit)[own, own], coef(fit)[own]))
}
logistic <- function(formula, table = heart, ...) glm(formula, binomial, table, ...)
firth <- function(table) logistic(ill ~ exang + age, table, method = brglm2::brglmFit, type = "AS_mean")

crude <- logistic(ill ~ exang)
adjusted <- logistic(
  ill ~ exang + age + spline(age, 40) + spline(age, 50) + sex + relevel(cp, "4") + I(thalach / 10) + party
)
by_sex <- logistic(ill ~ exang * sex + age + party)
men <- names(coef(by_sex)) %in% c("exang", "exang:sex")

score <- fitted(logistic(exang ~ age + sex + cp + party))
heart$weight <- ifelse(heart$exang == 1, mean(heart$exang) / score, mean(1 - heart$exang) / (1 - score))
weighted <- glm(ill ~ exang, quasibinomial, heart, weights = weight)
bread <- summary(weighted)$cov.unscaled
meat <- crossprod(model.matrix(weighted) * heart$weight * (heart$ill - fitted(weighted)))

at_sites <- sapply(split(heart, heart$party), function(own) figures(firth(own))["exang", ])
pooled <- metafor::rma(at_sites[1, ], sei = at_sites[2, ], method = "DL")
severity <- MASS::polr(factor(num) ~ exang + age + sex, heart[heart$party != "hungarian", ], Hess = TRUE)

model <- ill ~ exang + age + sex + cp + thalach
left_out <- numeric(nrow(heart))
for (site in unique(heart$party)) {
  left_out[heart$party == site] <- predict(logistic(model, heart[heart$party != site, ]), heart[heart$party == site, ])
}

set.seed(1)
by_site <- split(heart[c("ill", "exang", "age", "oldpeak", "fbs")], heart$party)
imputations <- lapply(by_site, mice::mice, m = 20, printFlag = FALSE)
completed <- lapply(1:20, function(draw) do.call(rbind, lapply(imputations, mice::complete, draw)))
imputed <- summary(mice::pool(lapply(completed, logistic, formula = ill ~ exang + age + oldpeak + fbs)))

list(
  estimates = lapply(list(
    crude = figures(crude), adjusted = figures(adjusted), by_sex = figures(by_sex),
    weighted = figures(weighted, bread %*% meat %*% bread), sites = figures(firth(heart)),
    severity = figures(severity), validated = figures(logistic(model))
  ), unname),
  terms = list(`rcs(age)` = wald(adjusted, "age"), cp = wald(adjusted, "cp"), party = wald(adjusted, "^party")),
  men = c(sum(coef(by_sex)[men]), sqrt(sum(vcov(by_sex)[men, men]))),
  heterogeneity = c(pooled$beta, pooled$se, pooled$tau2, pooled$I2 / 100),
  validation = c(mean((heart$ill - plogis(left_out))^2), coef(glm(heart$ill ~ left_out, binomial))[[2]]),
  likelihood_ratio = anova(crude, adjusted)$Deviance[2],
  imputed = cbind(imputed$estimate, imputed$std.error)
)
"""


@pytest.fixture(scope="module")
def heart(reference):
    tables = [pd.read_csv(reference / f"data/heart/{site}.csv", na_values="?").assign(party=site) for site in SITES]
    table = pd.concat(tables, ignore_index=True).query("age >= 35").dropna(subset="exang")
    return table.assign(ill=1 * (table.num > 0))


@pytest.fixture(scope="module")
def out(reference, tmp_path_factory):
    folder = tmp_path_factory.mktemp("heart")
    for site in SITES:
        (folder / "home" / site).mkdir(parents=True, mode=0o700)
        (folder / "home" / site / "policy.yaml").write_text("auto_approve: all\ndisclosure: enforce")
    parties = [f"--party={site}={reference}/data/heart/{site}.csv" for site in SITES]
    study = reference / "jobs/heart-study.yaml"
    programs.call("mpc-service", "run", study, *parties, "--home=home", "--out=results", cwd=folder)
    return folder / "results"


@pytest.fixture(scope="module")
def study(out):
    return StudyResult.model_validate_json((out / "result.json").read_text())


@pytest.fixture(scope="module")
def oracle(heart):
    return run_r(ORACLE, heart=heart)


def figures(model):
    estimates = ({} if model.intercept is None else {"intercept": model.intercept}) | model.coefficients
    return np.array([[estimate, model.standard_errors[name]] for name, estimate in estimates.items()])


def assert_close(ours, expected, estimates=0.05, errors=0.02):
    """Each line has an estimate and its standard error."""
    ours, expected = np.atleast_2d(ours, expected)
    gaps = np.abs(ours - expected) / expected[:, 1:]
    print(f"largest gap {gaps[:, 0].max():.1e} standard errors; largest error in one {gaps[:, 1].max():.1e}")
    assert ours.shape == expected.shape
    assert (gaps.max(0) < [estimates, errors]).all(), (ours, expected)


def test_all_nine_analyses_come_with_one_report_under_the_limits_in_400_mb(study, out):
    assert (len(study.analyses), study.failures) == (9, {})
    assert all(result.disclosure.enforced for result in study.analyses.values())
    print({name: (result.cost.bytes / 1e6, result.cost.rounds) for name, result in study.analyses.items()})
    assert sum(result.cost.bytes for result in study.analyses.values()) <= 400e6
    assert study.title in (out / "report.html").read_text()


@pytest.mark.parametrize("name", ["crude", "adjusted", "by_sex", "weighted", "sites", "severity", "validated"])
def test_the_estimates_are_those_of_r(study, oracle, name):
    assert_close(figures(study.analyses[name].model), oracle["estimates"][name])


def test_the_tests_contrasts_and_validation_are_those_of_r(study, oracle):
    terms = study.analyses["adjusted"].model.terms
    assert {name: terms[name].chi2 for name in oracle["terms"]} == pytest.approx(oracle["terms"], rel=0.02)
    men = study.analyses["by_sex"].model.contrasts["men"]
    assert_close([men.estimate, men.standard_error], oracle["men"])
    sites = study.analyses["sites"].model.heterogeneity
    assert_close([sites.estimate, sites.standard_error], oracle["heterogeneity"][:2])
    assert [sites.tau2, sites.i2] == pytest.approx(oracle["heterogeneity"][2:], rel=0.02)
    metrics = study.analyses["validated"].metrics
    assert [metrics.brier, metrics.calibration_slope] == pytest.approx(oracle["validation"], rel=0.002)
    tests = {(test.smaller, test.larger): test.chi2 for test in study.likelihood_ratio_tests}
    assert tests["crude", "adjusted"] == pytest.approx(oracle["likelihood_ratio"], rel=0.002)


def test_the_imputation_is_that_of_mice_but_for_their_random_draws(study, oracle):
    assert_close(figures(study.analyses["imputed"].model), oracle["imputed"], estimates=0.75, errors=0.25)


def test_the_baseline_table_and_the_flow_are_those_of_the_pooled_table(study, heart):
    result = study.analyses["baseline"]
    rows = heart.dropna(subset=["thalach", "oldpeak"])
    assert [result.data.flow[0].rows, result.data.flow[-1].rows] == [920, len(rows)]
    names = ["age", "sex", "cp", "thalach", "oldpeak", "party"]
    expected = TableOne(rows, names, ["sex", "cp", "party"], groupby="exang", pval=True, smd=True)
    columns = result.statistics["table"].table.columns
    assert 0 < len(rows.query("cp == 1 and exang == 1")) < 5
    assert columns.pop("cp").test is None  # It would give that small cell back.
    for name, column in columns.items():
        assert column.test.p == pytest.approx(expected.htest_table.loc[name, "P-Value"], rel=0.02, abs=0), name
        assert column.smd == pytest.approx(abs(expected.smd_table.loc[name].iloc[0]), rel=0.02), name
