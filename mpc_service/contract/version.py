"""The release that this is. All members of a job must run the same."""

from importlib.metadata import version

VERSION = version("mpc-service")
