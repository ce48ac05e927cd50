# Writes R's formulas in the language of the service. Nothing in them is evaluated.

renamed_operators <- c("&" = "and", "&&" = "and", "|" = "or", "||" = "or")
renamed_functions <- c(
  is.na = "is_missing", factor = "C", as.factor = "C", startsWith = "startswith", pmin = "min", pmax = "max",
  ceiling = "ceil"
)
tight_operators <- c(":", "^", "/", "*")
spaced_operators <- c("~", "+", "-", "==", "!=", "<", "<=", ">", ">=")
keywords <- c("and", "or", "not", "in", "true", "false", "null")
logical_calls <- c("==", "!=", "<", "<=", ">", ">=", "!", "%in%", "is.na", "startsWith", names(renamed_operators))

# A formula with one side, such as ~ age >= 35, is an expression.
formula_text <- function(formula, logical_columns = NULL) {
  if (is.character(formula)) return(formula)
  # Parsing it again brings out the brackets that a formula built by a program only implies.
  parsed <- str2lang(deparse1(formula, collapse = " ", control = c("keepNA", "showAttributes", "digits17")))
  if (length(parsed) == 2) return(written(parsed[[2]]))
  check_logical_terms(formula, logical_columns)
  parsed[[3]] <- with_references(parsed[[3]])
  written(parsed)
}

# The reference level of ifelse's texts is the lowest in R, and the first that is written in the service.
with_references <- function(node) {
  if (is_call_of(node, c("+", "*", ":", "("))) return(as.call(c(node[[1]], lapply(node[-1], with_references))))
  texts <- result_texts(node)
  if (length(texts)) call("relevel", node, ref = sort(texts)[1]) else node
}

result_texts <- function(node) {
  if (is_call_of(node, c("(", "I", "factor", "as.factor")) && length(node) == 2) return(result_texts(node[[2]]))
  if (!is_call_of(node, "ifelse")) return(NULL)
  unlist(lapply(node[-(1:2)], function(result) if (is.character(result)) result else result_texts(result)))
}

# R takes a logical for a factor, and the service takes it for a number. The two models are the same, unless an
# interaction needs a column for FALSE too.
check_logical_terms <- function(formula, logical_columns) {
  codings <- tryCatch(attr(stats::terms(formula), "factors"), error = function(error) NULL)
  for (variable in rownames(codings)) {
    if (any(codings[variable, ] == 2) && is_logical(str2lang(variable), logical_columns)) {
      fail(sprintf("In this interaction R has a column for FALSE too. To have that here, write factor(%s).", variable))
    }
  }
}

is_logical <- function(node, logical_columns) {
  if (is_call_of(node, c("(", "I"))) return(is_logical(node[[2]], logical_columns))
  if (is.name(node)) as.character(node) %in% logical_columns else is_call_of(node, logical_calls)
}

written <- function(node) {
  if (is.name(node)) return(name_text(as.character(node)))
  if (!is.call(node)) return(literal_text(node))
  head <- node[[1]]
  if (is_call_of(head, "::")) head <- head[[3]]
  head <- deparse1(head, backtick = FALSE)
  parts <- as.list(node)[-1]
  switch(head,
    "(" = sprintf("(%s)", written(parts[[1]])),
    "!" = paste("not", written(parts[[1]])),
    # A missing value is in no list in R, while the service's in leaves it missing.
    "%in%" = sprintf("coalesce(%s in %s, false)", written(parts[[1]]), list_text(parts[2])),
    min = ,
    max = fail(sprintf("R's %s is over all rows, which no formula can be here. Within a row, write p%s.", head, head)),
    c = list_text(parts),
    cut = cut_text(node),
    relevel = relevel_text(node),
    if (head %in% c(names(renamed_operators), tight_operators, spaced_operators)) {
      operation_text(head, parts)
    } else {
      call_text(if (head %in% names(renamed_functions)) renamed_functions[[head]] else head, parts)
    }
  )
}

operation_text <- function(operator, parts) {
  texts <- vapply(parts, written, character(1))
  if (length(texts) == 1) return(paste0(operator, texts))
  if (operator %in% tight_operators) return(paste(texts, collapse = operator))
  if (operator %in% names(renamed_operators)) operator <- renamed_operators[[operator]]
  paste(texts[1], operator, texts[2])
}

call_text <- function(name, parts) {
  texts <- vapply(parts, written, character(1))
  if (!is.null(names(parts))) texts <- paste0(names(parts), ifelse(nzchar(names(parts)), "=", ""), texts)
  sprintf("%s(%s)", name, paste(texts, collapse = ", "))
}

list_text <- function(parts) sprintf("[%s]", paste(item_texts(parts), collapse = ", "))

item_texts <- function(parts) {
  unlist(lapply(parts, function(part) {
    if (is_call_of(part, "c")) return(item_texts(as.list(part)[-1]))
    is_sequence <- is_call_of(part, ":") && is.numeric(part[[2]]) && is.numeric(part[[3]])
    if (is_sequence) vapply(part[[2]]:part[[3]], literal_text, character(1)) else written(part)
  }))
}

# The service's bins include their lower edge, and R's by default their upper one.
cut_text <- function(node) {
  given <- as.list(match.call(function(x, breaks, right, ...) NULL, node))[-1]
  if (!identical(given$right, FALSE) || length(given) != 3 || !is.call(given$breaks)) {
    fail("A bin includes its lower edge here. Write cut(x, c(-Inf, 40, 65, Inf), right = FALSE).")
  }
  edges <- item_texts(list(given$breaks))
  if (edges[1] != "-Inf" || edges[length(edges)] != "Inf") {
    fail("The outer bins are open here, so that cut drops no row. Start its breaks with -Inf, and end them with Inf.")
  }
  sprintf("cut(%s, [%s])", written(given$x), paste(edges[-c(1, length(edges))], collapse = ", "))
}

relevel_text <- function(node) {
  given <- as.list(match.call(function(x, ref) NULL, node))[-1]
  if (!is.character(given$ref)) fail('Name the reference level as a text, as in relevel(x, ref = "4").')
  is_converted <- is_call_of(given$x, c("factor", "as.factor")) && length(given$x) == 2
  call_text("C", list(if (is_converted) given$x[[2]] else given$x, ref = given$ref))
}

name_text <- function(name) {
  # The service ignores letter case, so it would take T for a column t.
  if (name %in% c("T", "F")) {
    fail(sprintf("Write %s for %s or, if you mean a column, %s.", as.logical(name), name, tolower(name)))
  }
  is_plain <- name == "." || (grepl("^[[:alpha:]_][[:alnum:]_.]*$", name) && !name %in% keywords)
  if (is_plain) name else sprintf("`%s`", gsub("`", "``", name, fixed = TRUE))
}

literal_text <- function(value) {
  if (is.null(value) || is.na(value)) return("null")
  if (is.logical(value)) return(tolower(value))
  if (is.character(value)) return(sprintf('"%s"', gsub('"', '""', value, fixed = TRUE)))
  short <- sprintf("%.15g", value)
  if (as.double(short) == value) short else sprintf("%.17g", value)
}

is_call_of <- function(node, names) is.call(node) && is.name(node[[1]]) && as.character(node[[1]]) %in% names
