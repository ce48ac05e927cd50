"""Errors whose text is written for the analyst. The text of any other exception stays on the node where it arose."""


class ServiceError(Exception):
    """A failure with a message that names the cause and the mend, and holds nothing private."""


class InputError(ServiceError):
    """The job, a file or the call is wrong, and trying again unchanged cannot help."""


class JobError(InputError):
    """Faults in a job, each under the key that it concerns."""

    def __init__(self, *faults: tuple[str, str]) -> None:
        super().__init__("\n".join(f"{key}: {message}" for key, message in faults))
        self.faults = faults


class DataError(InputError):
    """A fault in an owner's data. The message holds no cell's value or place: `private` does, for the owner alone."""

    def __init__(self, message: str, private: str = "") -> None:
        super().__init__(message)
        self.private = private
