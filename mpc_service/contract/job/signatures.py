"""An analyst's signature on a job or a study, by which an owner checks who asks without trusting the front end."""

import secrets
import time
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field

from mpc_service.contract.members.signing import canonical, is_signed, sha256, sign

HEADER = "Job-Signature"
HEADER_PATTERN = r"^[0-9]{1,11}\.[0-9a-f]{32}\.[0-9a-f]{1,160}$"


class SignedJob(BaseModel):
    """The text of a job, or of a whole study, with its analyst's signature.

    The ID follows from what is signed, and a node runs each job's ID once, so a signature cannot be replayed.
    `is_study` is signed too, so neither kind of signature can pass for the other.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    text: str = Field(description="The job or the study in JSON, as the analyst sent it.")
    issued: Annotated[int, Field(ge=0, lt=10**11)]
    nonce: str
    signature: str
    is_study: bool = Field(False, exclude_if=lambda is_study: not is_study)

    @classmethod
    def create(cls, text: str, key: bytes, is_study: bool = False) -> Self:
        """Sign a text with a fresh nonce, as issued now."""
        unsigned = cls(text=text, issued=int(time.time()), nonce=secrets.token_hex(16), signature="", is_study=is_study)
        return unsigned.model_copy(update={"signature": sign(key, "job", unsigned._statement)})

    @classmethod
    def from_header(cls, text: str, header: str, is_study: bool = False) -> Self:
        """Put a request's body and its signature header together. This does not verify the signature."""
        issued, nonce, signature = header.split(".")
        return cls(text=text, issued=int(issued), nonce=nonce, signature=signature, is_study=is_study)

    @property
    def header(self) -> str:
        """The value of the HTTP header that carries the signature beside the job's text."""
        return f"{self.issued}.{self.nonce}.{self.signature}"

    @property
    def job_id(self) -> str:
        """The job's ID, which is a hash of all that is signed."""
        return f"job-{self._digest}"

    @property
    def study_id(self) -> str:
        """The study's ID, which is likewise a hash of all that is signed. Its jobs' IDs follow from it."""
        return f"study-{self._digest}"

    def is_signed_by(self, public_key: str) -> bool:
        """Tell whether the signature is valid under that public key."""
        return is_signed(public_key, "job", self._statement, self.signature)

    @property
    def _statement(self) -> dict[str, Any]:
        return self.model_dump(exclude={"signature"})

    @property
    def _digest(self) -> str:
        return sha256(canonical(self._statement))[:16]
