# Calls inst/python/mpcservice_bridge.py, and turns its failures and warnings into R's.

state <- new.env()

bridge <- function() {
  if (is.null(state$bridge)) {
    if (!reticulate::py_module_available("mpc_service")) {
      fail("R's Python has no mpc-service. Install it there, or set RETICULATE_PYTHON to a Python that has it.")
    }
    folder <- system.file("python", package = "mpcservice")
    state$bridge <- reticulate::import_from_path("mpcservice_bridge", folder)
  }
  state$bridge
}

# Calls a function of the bridge. A failure of the service becomes an error with just its own message.
call_python <- function(name, ...) {
  answer <- bridge()$attempt(name, list(...))
  if (!is.null(answer$error)) fail(answer$error, is_input = answer$is_input)
  answer$value
}

fail <- function(message, is_input = TRUE) {
  stop(errorCondition(message, class = c(if (is_input) "mpc_input_error", "mpc_error")))
}

warn <- function(messages) {
  for (message in messages) warning(warningCondition(message, class = "mpc_warning"))
}

# Makes a data frame of the bridge's columns, in which NaN stands for NA.
as_frame <- function(columns) {
  numbers <- lapply(lapply(columns$numbers, as.double), function(column) replace(column, is.nan(column), NA))
  data.frame(c(lapply(columns$texts, as.character), numbers), check.names = FALSE)
}
