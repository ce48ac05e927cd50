# Writes R's formulas in the language of the service. Nothing in them is evaluated.

renamed_operators <- c("&" = "and", "&&" = "and", "|" = "or", "||" = "or", "%in%" = "in")
renamed_functions <- c(is.na = "is_missing", factor = "C", as.factor = "C", startsWith = "startswith")
tight_operators <- c(":", "^", "/", "*")
spaced_operators <- c("~", "+", "-", "==", "!=", "<", "<=", ">", ">=")
keywords <- c("and", "or", "not", "in", "true", "false", "null")

# A formula with one side, such as ~ age >= 35, is an expression.
formula_text <- function(formula) {
  if (is.character(formula)) return(formula)
  # Parsing it again brings out the brackets that a formula built by a program only implies.
  parsed <- str2lang(deparse1(formula, collapse = " "))
  written(if (length(parsed) == 2) parsed[[2]] else parsed)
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
    "%in%" = paste(written(parts[[1]]), "in", list_text(parts[2])),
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
  is_logical <- operator %in% c(names(renamed_operators), "~")
  texts <- vapply(parts, function(part) {
    # %in% binds more tightly in R than the service's in does.
    if (is_call_of(part, "%in%") && !is_logical) sprintf("(%s)", written(part)) else written(part)
  }, character(1))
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
  is_converted <- (is_call_of(given$x, "factor") || is_call_of(given$x, "as.factor")) && length(given$x) == 2
  call_text("C", list(if (is_converted) given$x[[2]] else given$x, ref = given$ref))
}

name_text <- function(name) {
  is_plain <- name == "." || (grepl("^[[:alpha:]_][[:alnum:]_.]*$", name) && !name %in% keywords)
  if (is_plain) name else sprintf("`%s`", gsub("`", "``", name, fixed = TRUE))
}

literal_text <- function(value) {
  if (is.null(value) || is.na(value)) return("null")
  if (is.logical(value)) return(tolower(value))
  if (is.character(value)) return(sprintf('"%s"', gsub('"', '""', value, fixed = TRUE)))
  sprintf("%.15g", value)
}

is_call_of <- function(node, name) is.call(node) && identical(node[[1]], as.name(name))
