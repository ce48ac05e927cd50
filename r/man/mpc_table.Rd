\name{mpc_table}
\alias{mpc_table}
\alias{mpc_summary}
\alias{mpc_save}
\title{Get a result's other tables, print it, or save its report}
\description{
\code{mpc_table} gives one table as a data frame. \code{mpc_summary} prints the result as the command line does.
\code{mpc_save} writes the signed result, the report, its tables for Word and as CSV, and any model.
}
\usage{
mpc_table(x, name = NULL, analysis = NULL)
mpc_summary(x)
mpc_save(x, folder)
}
\arguments{
\item{x}{A data frame as \code{\link{mpc_fit}} or \code{\link{mpc_run}} returned it in this session.}
\item{name}{A table's name, such as \code{"terms"}. Without it, the names of the tables are returned.}
\item{analysis}{For a study, the name of the analysis.}
\item{folder}{Where to write the files.}
}
\value{A data frame or the tables' names; the summary's text, invisibly; the folder, invisibly.}
