# Connections to a consortium, and local parties made from data frames.

mpc_connect <- function(url = NULL, token = NULL, ca = NULL) {
  # Python has its own copy of the environment, which Sys.setenv does not change.
  setting <- function(given, name) if (is.null(given) && nzchar(Sys.getenv(name))) Sys.getenv(name) else given
  new_client(call_python(
    "connect", setting(url, "MPC_SERVICE_URL"), setting(token, "MPC_SERVICE_TOKEN"), setting(ca, "MPC_SERVICE_CA")
  ))
}

mpc_local <- function(parties, dataset = "data", ...) {
  is_named <- !is.null(names(parties)) && all(nzchar(names(parties))) && !anyDuplicated(names(parties))
  if (is.data.frame(parties) || !is_named || !all(vapply(parties, is.data.frame, logical(1)))) {
    fail("Give a named list with a data frame for each party, such as list(north = a, south = b).")
  }
  check_time_units(parties)
  levels <- factor_levels(parties)
  tables <- Map(encode_frame, parties, names(parties))
  session <- call_python("start_local", tables, dataset, as.list(names(levels)), list(...))
  client <- new_client(session, levels, columns_that(is.logical, parties))
  reg.finalizer(client, mpc_close, onexit = TRUE)
  client
}

mpc_close <- function(client) {
  if (!is.null(client$session)) call_python("close", client$session)
  client$session <- NULL
  invisible()
}

print.mpc_client <- function(x, ...) {
  cat(if (is.null(x$session)) "<a closed mpc-service client>\n" else "<an mpc-service client>\n")
  invisible(x)
}

new_client <- function(session, levels = list(), logical_columns = NULL) {
  fields <- list(session = session, levels = levels, logical_columns = logical_columns)
  structure(list2env(fields, parent = emptyenv()), class = "mpc_client")
}

session_of <- function(client) {
  if (!inherits(client, "mpc_client") || is.null(client$session)) {
    fail("The client is closed, or is no client. Make one with mpc_connect or mpc_local.")
  }
  client$session
}

columns_that <- function(test, frames) unique(unlist(lapply(frames, function(frame) names(Filter(test, frame)))))

# A difftime travels as a bare number, and R chooses each one's units by its smallest value.
check_time_units <- function(frames) {
  for (column in columns_that(function(values) inherits(values, "difftime"), frames)) {
    found <- unique(unlist(lapply(frames, function(frame) attr(frame[[column]], "units"))))
    if (length(found) > 1) {
      fail(sprintf("The parties have '%s' in different units: %s. Set its units().", column, toString(found)))
    }
  }
}

# The levels of each factor that some row has, in the order that rbind would give them.
factor_levels <- function(frames) {
  sapply(columns_that(is.factor, frames), simplify = FALSE, function(column) {
    own <- lapply(frames, function(frame) frame[[column]])
    used <- unlist(lapply(own, function(values) unique(as.character(values))))
    setdiff(intersect(c(unlist(lapply(own, levels)), used), used), NA)
  })
}

# reticulate turns an integer's NA into a huge negative number, and a logical's into TRUE. So every column travels as
# the bytes of doubles, and one of texts as the places of its texts in a list.
encode_frame <- function(frame, party) {
  if (anyDuplicated(names(frame))) fail(sprintf("%s has two columns of one name. Rename one.", party))
  Map(function(values, column) {
    if (inherits(values, "POSIXt")) values <- format(values, "%Y-%m-%d %H:%M:%S")
    if (is.list(values) || NCOL(values) > 1) {
      fail(sprintf("%s's column '%s' is a list or a matrix. Give each of its parts a column.", party, column))
    }
    if (is.factor(values) || is.character(values) || inherits(values, c("Date", "integer64"))) {
      values <- enc2utf8(as.character(values))
      texts <- setdiff(values, NA)
      return(list(doubles = as_bytes(match(values, texts)), texts = as.list(texts)))
    }
    list(doubles = as_bytes(values))
  }, frame, names(frame))
}

as_bytes <- function(numbers) writeBin(as.double(numbers), raw())
