"""An analyst's signature on a job, which tells an owner who asks without the front end's word."""

import secrets
import time
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field

from mpc_service.contract.cards import Card, inherit
from mpc_service.contract.declarations import PARTY
from mpc_service.contract.job import Job, with_strata
from mpc_service.contract.levels import fold
from mpc_service.contract.signing import canonical, is_signed, sha256, sign

HEADER = "Job-Signature"
HEADER_PATTERN = r"^[0-9]{1,11}\.[0-9a-f]{32}\.[0-9a-f]{1,160}$"


class SignedJob(BaseModel):
    """The job's ID follows from what is signed, and a node runs each ID once, so a signature cannot be used again."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    text: str = Field(description="The job in JSON, as the analyst sent it.")
    issued: Annotated[int, Field(ge=0, lt=10**11)]
    nonce: str
    signature: str

    @classmethod
    def create(cls, text: str, key: bytes) -> Self:
        unsigned = cls(text=text, issued=int(time.time()), nonce=secrets.token_hex(16), signature="")
        return unsigned.model_copy(update={"signature": sign(key, "job", unsigned._statement)})

    @classmethod
    def from_header(cls, text: str, header: str) -> Self:
        issued, nonce, signature = header.split(".")
        return cls(text=text, issued=int(issued), nonce=nonce, signature=signature)

    @property
    def header(self) -> str:
        return f"{self.issued}.{self.nonce}.{self.signature}"

    @property
    def job_id(self) -> str:
        return f"job-{sha256(canonical(self._statement))[:16]}"

    def is_signed_by(self, public_key: str) -> bool:
        return is_signed(public_key, "job", self._statement, self.signature)

    @property
    def _statement(self) -> dict[str, Any]:
        return self.model_dump(exclude={"signature"})


def departure(asked: Job, planned: Job, stored: Card | None) -> str | None:
    """The first key at which a plan does more than fill in what the job left open, if there is one."""
    asked = inherit(asked, stored) if stored and not (asked.model and asked.model.examples) else with_strata(asked)
    wanted, given = (Job.model_validate(job.model_dump()).model_dump(exclude_none=True) for job in (asked, planned))
    features = given["data"].get("features", {})
    if {fold(name) for name in wanted["data"].pop("exclude")} & {fold(name) for name in features}:
        return "data.exclude"
    if asked.statistics:  # Their columns need no declaring, and the front end declares them.
        named = [
            name for statistic in asked.statistics.values() for name in [*statistic.measured, statistic.by] if name
        ]
        if set(map(fold, features)) != (set(map(fold, [*(asked.data.features or {}), *named])) or {PARTY}):
            return "data.features"
    elif asked.data.features and asked.data.features.keys() != features.keys():
        return "data.features"
    if asked.model and planned.model and asked.model.examples != planned.model.examples:
        return "model.examples"
    strata = wanted["data"].get("label", {}).get("strata", {})
    if strata.keys() != given["data"].get("label", {}).get("strata", {}).keys():
        return "model.strata"
    for feature in [*wanted["data"].get("features", {}).values(), *strata.values()]:
        if "values" not in feature and not feature.get("other"):  # It then follows from the schemas, as they do.
            feature.pop("other", None)
    return _difference(wanted, given)


def _difference(wanted: dict[str, Any], given: dict[str, Any]) -> str | None:
    for key, value in wanted.items():
        if isinstance(value, dict) and isinstance(given.get(key), dict):
            if inner := _difference(value, given[key]):
                return f"{key}.{inner}"
        elif canonical(value) != canonical(given.get(key)):  # To Python, 0 is False. To a job, it is not.
            return key
    return None
