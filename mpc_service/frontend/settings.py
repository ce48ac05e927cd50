"""What the front end's operator can set."""

from dataclasses import dataclass

from mpc_service.contract import limits


@dataclass(frozen=True)
class Settings:
    """The limits and timeouts of `mpc-service serve`, with their defaults."""

    attempts: int = 5  # How many attempts a job gets before an interruption fails it.
    patience: int = 3600  # Seconds that a queued job waits for a node that is offline.
    expiry: int = limits.REQUEST_SECONDS  # Seconds within which a job must be approved and started.
    rate: int = 1200  # Requests a minute for each token name.
    made_up: bool = False  # Whether the parties have mock tables, which every plan then says.
