"""The faults in an owner's rows that are told only once the disclosure limits have passed."""

from typing import Literal

import numpy as np

from mpc_service.contract.errors import DataError, InputError, ServiceError
from mpc_service.contract.plan.changes import imputed_columns
from parties.engine.ring import Ring
from parties.learning.local.counts import donor_counts
from parties.learning.local.holding import Holding

Stage = Literal["rows", "donors", "answers"]

TEXT_WORDS = 128  # A longer message is cut short.


class AbsentOwnerError(InputError):
    """A fault in the rows of owners outside the core, who cannot raise it themselves. The message is the first one's.

    Attributes:
        messages: The public message of each owner that has a fault.
        owner: The first of them.
    """

    def __init__(self, messages: dict[str, str]) -> None:
        self.messages = messages
        self.owner = next(iter(messages))
        super().__init__(messages[self.owner])


def fault_at(own: Holding, stage: Stage) -> DataError | None:
    """Give what is wrong with the owner's rows as they were encoded, with its imputations' donors or with an answer."""
    if stage == "answers":
        return next(map(_as_fault, own.deferred_errors), None)
    if stage == "rows":
        return own.inputs.fault
    counts = zip(imputed_columns(own.plan), donor_counts(own), strict=True)
    if lacking := [repr(name) for name, count in counts if not count]:
        return DataError(
            f"no selected row has a value of {', '.join(lacking)}, and each site imputes from its own rows alone; "
            "leave out the column or this party"
        )
    return None


def _as_fault(error: Exception) -> DataError:
    """Only the text of a `ServiceError` may leave the node."""
    return DataError(str(error) if isinstance(error, ServiceError) else f"its input failed with {type(error).__name__}")


def fault_text(own: Holding, stage: Stage) -> Ring:
    """Give the public message of any fault as words, padded with zeros. Its private details stay behind."""
    fault = fault_at(own, stage)
    message = str(fault).encode() if fault else b""
    return np.frombuffer(message[: 8 * TEXT_WORDS].ljust(8 * TEXT_WORDS, b"\0"), "<i8")


def text_in(words: Ring) -> str:
    """Read the message that `fault_text` gave, which is empty if there was no fault."""
    return words.astype("<i8").tobytes().rstrip(b"\0").decode(errors="ignore")
