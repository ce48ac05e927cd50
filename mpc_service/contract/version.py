"""The version of this release. All members of a job must run the same one."""

from importlib.metadata import distributions

# The full package and the light client hold the same code under two names.
_INSTALLED = [*distributions(name="mpc-service"), *distributions(name="mpc-service-client")]
VERSION = _INSTALLED[0].version
