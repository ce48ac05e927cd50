"""The REST routes, with a module for each resource, and what they share: bodies, callers, problems and statuses."""
