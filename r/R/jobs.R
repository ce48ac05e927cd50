# Runs formulas, jobs and studies, and gives their results as data frames.

mpc_fit <- function(client, formula, kind = NULL, data = list(), model = list(), dataset = NULL, key = NULL,
                    fingerprint = NULL, progress = interactive()) {
  session <- session_of(client)
  if (!(inherits(formula, "formula") && length(formula) == 3) && !is.character(formula)) {
    fail("Give a formula with two sides, such as ill ~ age + sex.")
  }
  if (is.data.frame(data)) fail("The rows are at the parties. data takes the keys of a job's data, as a list.")
  data <- with_defaults(data, list(holdout = 0, incomplete = "drop"))
  data <- with_factors(data, formula, client$levels)
  text <- formula_text(formula, client$logical_columns)
  if (grepl("^\\s*Surv\\s*\\(", text)) model <- with_defaults(model, list(ties = "efron"))
  keys <- job_keys(list(data = data, model = model))
  estimates_of(call_python("fit", session, text, kind, dataset, keys, key, fingerprint, progress))
}

mpc_run <- function(client, job, key = NULL, fingerprint = NULL, progress = interactive()) {
  job <- if (is.character(job)) path.expand(job) else job_keys(job)
  estimates_of(call_python("run", session_of(client), job, key, fingerprint, progress))
}

mpc_table <- function(x, name = NULL, analysis = NULL) {
  if (is.null(name)) return(as.character(call_python("table_names", outcome_of(x), analysis)))
  as_frame(call_python("table", outcome_of(x), name, analysis))
}

mpc_summary <- function(x) {
  text <- call_python("summary", outcome_of(x))
  cat(text)
  invisible(text)
}

mpc_save <- function(x, folder) {
  warn(call_python("save", outcome_of(x), path.expand(folder)))
  invisible(folder)
}

estimates_of <- function(outcome) {
  warn(call_python("warnings_of", outcome))
  structure(as_frame(call_python("estimates", outcome)), outcome = outcome)
}

outcome_of <- function(x) {
  outcome <- attr(x, "outcome")
  if (is.null(outcome) || reticulate::py_is_null_xptr(outcome)) {
    fail("Give the data frame as mpc_fit or mpc_run returned it in this session.")
  }
  outcome
}

with_defaults <- function(given, defaults) c(given, defaults[setdiff(names(defaults), names(given))])

# Declares the levels of the factors that the formulas use, so that the first is the reference, as it is in R.
with_factors <- function(data, formula, levels) {
  if (is.character(formula)) return(data)
  label <- if (is.name(formula[[2]])) as.character(formula[[2]]) else ""
  declared <- lapply(levels, function(values) list(type = "category", values = as.list(values)))
  if (label %in% names(levels)) data <- with_defaults(data, list(label = c(column = label, declared[[label]])))
  used <- setdiff(intersect(all.vars(formula), names(levels)), label)
  if (length(used)) data[["features"]] <- with_defaults(data[["features"]], declared[used])
  data
}

# Writes the formulas among a job's keys as texts. R cannot tell one value from a list of one, so the usual keys that
# take a list get one.
job_keys <- function(keys) {
  if (inherits(keys, "formula")) return(formula_text(keys))
  if (!is.list(keys)) return(keys)
  keys <- lapply(keys, job_keys)
  for (name in intersect(names(keys), c("where", "parties", "missing", "exclude", "columns", "hidden", "at"))) {
    if (is.atomic(keys[[name]])) keys[[name]] <- as.list(keys[[name]])
  }
  keys
}
