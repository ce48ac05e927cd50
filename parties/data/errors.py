"""Faults in an owner's data, told one way to the owner and another to everyone else."""

from mpc_service.contract.errors import InputError


class DataError(InputError):
    """The message holds no cell's value or place. Those go in `private`, which stays on the owner's node."""

    def __init__(self, message: str, private: str = "") -> None:
        super().__init__(message)
        self.private = private
