# Checks the R package against R's own fits. test_r_package.py runs it in an empty folder.
library(mpcservice)
library(testthat)

set.seed(1)
n <- 400
rows <- data.frame(
  `body mass` = round(rlnorm(n, 3.2, 0.3), 1),
  visits = rpois(n, 3),
  ward = factor(sample(c("west", "east", "Zürich"), n, TRUE), c("west", "unused", "east", "Zürich")),
  grade = factor(sample(c(3, 1, 2), n, TRUE), c(3, 1, 2)),
  smoker = runif(n) < 0.4,
  check.names = FALSE
)
risk <- plogis(-2 + 0.05 * rows$`body mass` + 0.8 * rows$smoker + 0.7 * (rows$ward == "east"))
rows$state <- factor(ifelse(runif(n) < risk, "ill", "well"), c("well", "ill"))
for (column in names(rows)) rows[sample(n, 10), column] <- NA
rows$bed <- rep(c(1, 2, NA, NA), length.out = n)
client <- mpc_local(list(north = rows[1:200, ], south = rows[201:n, ]))

expect_close <- function(fit, oracle, intervals) {
  figures <- unname(coef(summary(oracle)))
  expect_equal(nrow(fit), nrow(figures))
  expect_lt(max(abs(fit$estimate - figures[, 1]) / figures[, 2]), 0.05)
  expect_lt(max(abs(fit$std.error / figures[, 2] - 1)), 0.02)
  expect_lt(max(abs(cbind(fit$conf.low, fit$conf.high) - intervals) / figures[, 2]), 0.05)
  expect_lt(max(abs(fit$p.value - figures[, 4])), 0.01)
}

test_that("a formula gives glm's fit, with factors, NA and a name with a space", {
  formula <- state ~ I(`body mass` / 10) + visits + ward + grade + smoker
  fit <- suppressWarnings(mpc_fit(client, formula, "logistic", data = list(where = ~ !visits %in% 7:20 & !bed %in% 1)))
  oracle <- glm(formula, binomial, rows, subset = !visits %in% 7:20 & !bed %in% 1)
  expect_identical(class(fit), "data.frame")
  expect_identical(fit$term, c(
    "(Intercept)", "I(`body mass`/10)", "visits", "ward=east", "ward=Zürich", "grade=1", "grade=2", "smoker"
  ))
  expect_close(fit, oracle, confint.default(oracle))
  expect_equal(fit$ratio.low, c(NA, exp(fit$conf.low[-1])))
  expect_equal(with(mpc_table(fit, "terms"), df[name == "ward"]), 2)
  expect_error(mpc_table(fit, "importances"), "Its tables are", class = "mpc_input_error")
  mpc_save(fit, "saved")
  expect_true(all(file.exists(file.path("saved", c("result.json", "report.html", "tables.docx")))))
})

test_that("a study's file gives one data frame, and its warnings are R's", {
  writeLines(c(
    "data: {holdout: 0}",
    "analyses:",
    "  dropped: {formula: '`body mass` ~ visits', model: {kind: linear}, data: {incomplete: drop}}",
    "  clamped: {task: statistics, statistics: {m: {kind: mean, column: visits}},",
    "            data: {features: {visits: {type: number, range: [0, 4]}}}}"
  ), "study.yaml")
  warnings <- capture_warnings(study <- mpc_run(client, "study.yaml"))
  expect_match(warnings, "^clamped: Values outside the range were clamped", all = FALSE)
  oracle <- lm(`body mass` ~ visits, rows)
  expect_identical(study$analysis, c("dropped", "dropped"))
  expect_close(study, oracle, confint(oracle))
  expect_equal(mpc_table(study, "statistics", "clamped")$value, mean(pmin(rows$visits, 4), na.rm = TRUE))
})

test_that("an error has the service's message and no traceback", {
  error <- expect_error(mpc_fit(client, state ~ vists, "logistic"), "did you mean 'visits'", class = "mpc_input_error")
  expect_false(grepl("Traceback|py_call", conditionMessage(error)))
  expect_error(mpc_fit(client, state ~ cut(visits, c(0, 2, 9))), "right = FALSE", class = "mpc_input_error")
  expect_error(mpc_fit(client, state ~ smoker + smoker:visits), "write factor(smoker)", fixed = TRUE)
  expect_error(mpc_local(rows), "named list")
  stays <- lapply(c(north = "days", south = "hours"), function(units) data.frame(stay = as.difftime(1, units = units)))
  expect_error(mpc_local(stays), "different units: days, hours")
  mpc_close(client)
  expect_error(mpc_fit(client, state ~ visits), "closed")
})

test_that("Cox regression has coxph's ties unless it is given others", {
  fit <- mpc_fit
  environment(fit) <- list2env(parent = environment(mpc_fit), list(
    session_of = identity, estimates_of = identity, call_python = function(...) list(...)[[6]]$model
  ))
  expect_identical(fit(list(), survival::Surv(day, died) ~ age), list(ties = "efron"))
  expect_identical(fit(list(), Surv(day, died) ~ age, model = list(ties = "breslow")), list(ties = "breslow"))
  expect_length(fit(list(), died ~ age), 0)
})

test_that("R's formulas are written in the service's language", {
  text <- mpcservice:::formula_text
  expect_identical(
    text(survival::Surv(day, died) ~ rcs(age, c(40, 50, 60)) + relevel(factor(cp), ref = "4") * `in`),
    'Surv(day, died) ~ rcs(age, [40, 50, 60]) + C(cp, ref="4")*`in`'
  )
  expect_identical(text(y ~ cut(x, c(-Inf, 1e-7, 2, Inf), right = FALSE)), "y ~ cut(x, [1e-07, 2])")
  expect_identical(
    text(~ a + b %in% 1:2 > 1 | is.na(c) & TRUE), "a + coalesce(b in [1, 2], false) > 1 or is_missing(c) and true"
  )
  expect_identical(
    text(y ~ pmax(a, 0.1) * factor(ifelse(b > 1, "yes", ifelse(b > 0, "no", NA)))),
    'y ~ max(a, 0.1)*C(ifelse(b > 1, "yes", ifelse(b > 0, "no", null)), ref="no")'
  )
  expect_identical(text(eval(bquote(~ x >= .(2 / 3)))), "x >= 0.66666666666666663")
  expect_identical(text(~ code == 1234567890123456), "code == 1234567890123456")
  expect_error(text(~ a / max(a, 1) > 1), "write pmax")
  expect_error(text(~ died == T), "Write TRUE")
  expect_error(text(y ~ I(a > 1):b), "write factor(I(a > 1))", fixed = TRUE)
})
