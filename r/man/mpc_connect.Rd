\name{mpc_connect}
\alias{mpc_connect}
\alias{mpc_local}
\alias{mpc_close}
\title{Connect to a consortium, or start one on this machine}
\description{
\code{mpc_connect} makes a client of a front end. \code{mpc_local} starts a party for each data frame, and those parties
approve every job. They run until \code{mpc_close} is called or R ends.
}
\usage{
mpc_connect(url = NULL, token = NULL, ca = NULL)
mpc_local(parties, dataset = "data", ...)
mpc_close(client)
}
\arguments{
\item{url, token, ca}{The front end's URL, your token, and a file with its certificate. The defaults are the
environment variables \code{MPC_SERVICE_URL}, \code{MPC_SERVICE_TOKEN} and \code{MPC_SERVICE_CA}.}
\item{parties}{A named list of data frames.}
\item{dataset}{The name that the parties offer their rows under.}
\item{...}{Further arguments of Python's \code{Client.local}, such as \code{missing = "?"}.}
\item{client}{What \code{mpc_connect} or \code{mpc_local} returned.}
}
\value{A client for \code{\link{mpc_fit}} and \code{\link{mpc_run}}. \code{mpc_close} returns nothing.}
