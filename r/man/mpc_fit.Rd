\name{mpc_fit}
\alias{mpc_fit}
\alias{mpc_run}
\title{Run a formula, a job or a study}
\description{
Submits the work, waits for the owners' approval and for the result, and verifies it. A failure is an error of class
\code{mpc_error}, and also of \code{mpc_input_error} if trying again cannot help. Each warning of the result is a warning
of class \code{mpc_warning}.
}
\usage{
mpc_fit(client, formula, kind = NULL, data = list(), model = list(), dataset = NULL,
        key = NULL, fingerprint = NULL, progress = interactive())
mpc_run(client, job, key = NULL, fingerprint = NULL, progress = interactive())
}
\arguments{
\item{client}{From \code{\link{mpc_connect}} or \code{\link{mpc_local}}.}
\item{formula}{An R formula, or a text in the service's own language.}
\item{kind}{The model, such as \code{"linear"}, \code{"logistic"}, \code{"poisson"} or \code{"cox"}. The default is a
regression that suits the outcome.}
\item{data, model}{Lists with keys of a job's \code{data} and \code{model}. By default, all complete rows are fitted,
and Cox regression has Efron's ties.}
\item{dataset}{The data set's name, if the parties offer several.}
\item{job}{The path of a job's or a study's file, or a list of its keys.}
\item{key}{The path of a key to sign the job with.}
\item{fingerprint}{The fingerprint that the result's roster must have.}
\item{progress}{Whether to show progress.}
}
\value{
A data frame with a row for each coefficient, and the columns \code{term}, \code{estimate}, \code{std.error},
\code{conf.low}, \code{conf.high}, \code{p.value}, \code{ratio}, \code{ratio.low} and \code{ratio.high}. That of a study
has \code{analysis} first. The intervals are Wald's, at 95\%. \code{\link{mpc_table}} gives the result's other tables.
}
\examples{\dontrun{
client <- mpc_local(list(north = infert[c(TRUE, FALSE), ], south = infert[c(FALSE, TRUE), ]))
mpc_fit(client, case ~ age + spontaneous + education, "logistic")
mpc_close(client)
}}
