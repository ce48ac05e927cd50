"""What the front end's operator can set."""

from dataclasses import dataclass

from mpc_service.contract import limits


@dataclass(frozen=True)
class Settings:
    attempts: int = 5  # At a job, before an interruption fails it.
    patience: int = 3600  # Seconds that a queued job waits for a node that is offline.
    expiry: int = limits.REQUEST_SECONDS
    rate: int = 1200  # Requests a minute for each name.
