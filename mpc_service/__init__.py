"""The analyst's side of mpc-service: the front end, its client and the command line."""
